//! From an object's metadata to its slot.
//!
//! The answer never depends on a label, and it is a stored format: every release must give the same one.

use serde::{Deserialize, Serialize};

use crate::{Namespaces, ShardSet, Slot};

/// A name has at most 253 characters, so a Deployment's name is cut to this length to make room for a hyphen and a
/// ten-character template hash. Hashing no more than this keeps such a family together.
const MAX_STEM: usize = 242;

/// The characters that stock's template hashes are spelled with.
const TEMPLATE_HASH_ALPHABET: &[u8] = b"456789bcdf";

/// A shorter suffix is more likely a word, such as the one in `web-db`. One hash in 400,000 is shorter, and its
/// ReplicaSet merely lives in another slot than its Deployment.
const TEMPLATE_HASH_LENGTH: std::ops::RangeInclusive<usize> = 5..=10;

/// A CronJob names its Jobs by the minutes since 1970, which have eight digits from 1989 to 2160.
const SCHEDULE_TIME_LENGTH: usize = 8;

/// What decides how objects of a kind spread over the slots of a split namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Follows the workload that controls it.
    Pod,
    /// Follows the workload that controls it.
    ControllerRevision,
    /// Hashes by its name less the template hash.
    ReplicaSet,
    /// Hashes by its name less the schedule time.
    Job,
    /// Any other workload: hashes by its name.
    Workload,
    /// Stays with the namespace's home slot.
    Other,
}

impl Class {
    /// The class of `kind` in API `group`.
    pub fn of(group: &str, kind: &str) -> Self {
        match (group, kind) {
            ("", "Pod") => Self::Pod,
            ("apps", "ControllerRevision") => Self::ControllerRevision,
            ("apps", "ReplicaSet") => Self::ReplicaSet,
            ("batch", "Job") => Self::Job,
            ("", "ReplicationController")
            | ("apps", "Deployment" | "StatefulSet" | "DaemonSet")
            | ("batch", "CronJob") => Self::Workload,
            _ => Self::Other,
        }
    }

    fn is_workload(self) -> bool {
        matches!(self, Self::ReplicaSet | Self::Job | Self::Workload)
    }

    /// Whether a workload in any slot may adopt an object of this class that has no controller.
    fn is_adoptable(self) -> bool {
        matches!(self, Self::Pod | Self::ControllerRevision | Self::ReplicaSet)
    }

    fn stem(self, name: &str) -> &str {
        let generated = |suffix: &str| match self {
            Self::ReplicaSet => {
                TEMPLATE_HASH_LENGTH.contains(&suffix.len())
                    && suffix.bytes().all(|byte| TEMPLATE_HASH_ALPHABET.contains(&byte))
            }
            Self::Job => suffix.len() == SCHEDULE_TIME_LENGTH && suffix.bytes().all(|byte| byte.is_ascii_digit()),
            _ => false,
        };
        let stem = name.rsplit_once('-').filter(|(_, suffix)| generated(suffix)).map_or(name, |(stem, _)| stem);
        stem.get(..MAX_STEM).unwrap_or(stem)
    }
}

/// What places a namespaced object.
#[derive(Clone, Copy, Debug)]
pub struct Identity<'a, Owners> {
    /// The class of the object's kind.
    pub class: Class,
    /// The object's namespace.
    pub namespace: &'a str,
    /// The object's name.
    pub name: &'a str,
    /// The object's owner references, as [`OwnerIdentity`] items. They are read only in a split namespace.
    pub owners: Owners,
}

/// What placement reads of an owner reference.
#[derive(Clone, Copy, Debug)]
pub struct OwnerIdentity<'a> {
    /// The class of the owner's kind.
    pub class: Class,
    /// The owner's name.
    pub name: &'a str,
    /// Whether this owner is the controller.
    pub controller: bool,
}

/// Where an object lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// The slot that acts for the object.
    pub slot: Slot,
    /// Other slots must see the object too, so it bears no label and every worker keeps it.
    pub shared: bool,
}

impl Location {
    /// The slot label that the object should bear.
    pub fn label(self) -> Option<Slot> {
        (!self.shared).then_some(self.slot)
    }
}

/// Which namespaces are split, so that their workloads spread over all slots.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Layout {
    split: Namespaces,
}

/// A layout, and how far a change to it has come.
///
/// Before namespaces are split or merged, every worker halts in them. The layout then changes, and the workers watch
/// them unfiltered until their labels are right again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Arrangement {
    /// Where objects live.
    pub layout: Layout,
    /// No slot may act in a namespace that has one of these as its home.
    pub halted: ShardSet,
    /// The namespaces whose labels may follow an earlier layout.
    pub relabelling: Namespaces,
    /// The namespaces that no slot may list or reconcile, as they have killed or stalled workers.
    pub isolated: Namespaces,
}

impl Layout {
    /// The layout in which just these namespaces are split.
    pub fn splitting(namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { split: namespaces.into_iter().collect() }
    }

    /// Whether `namespace` is split.
    pub fn is_split(&self, namespace: &str) -> bool {
        self.split.contains(namespace)
    }

    /// The split namespaces.
    pub fn split(&self) -> &Namespaces {
        &self.split
    }

    /// Their names, in order. [`Namespaces::ALL`] may be one.
    pub fn split_namespaces(&self) -> impl Iterator<Item = &str> {
        self.split.names()
    }

    /// The slot of a workload, which its name alone decides.
    pub fn workload_slot(&self, class: Class, namespace: &str, name: &str) -> Slot {
        if self.is_split(namespace) { spread(namespace, class.stem(name)) } else { Slot::home(namespace) }
    }

    /// Where an object lives.
    pub fn locate<'a, Owners>(&self, object: Identity<'a, Owners>) -> Location
    where
        Owners: Iterator<Item = OwnerIdentity<'a>> + Clone,
    {
        let Identity { class, namespace, name, mut owners } = object;
        if !self.is_split(namespace) {
            return Location { slot: Slot::home(namespace), shared: false };
        }
        let slot_of = |owner: OwnerIdentity| spread(namespace, owner.class.stem(owner.name));
        let controller = owners.clone().find(|owner| owner.controller);
        let slot =
            hashed_name(class, name, controller).map_or_else(|| Slot::home(namespace), |it| spread(namespace, it));
        let owned_from_elsewhere = owners.any(|owner| match owner.class {
            Class::Other => false,
            // Their slots depend on their own owners, which a reference does not tell.
            Class::Pod | Class::ControllerRevision => true,
            Class::ReplicaSet | Class::Job | Class::Workload => slot_of(owner) != slot,
        });
        Location { slot, shared: owned_from_elsewhere || (class.is_adoptable() && controller.is_none()) }
    }

    /// Why an object lives where it does, for people.
    pub fn explain<'a, Owners>(&self, object: &Identity<'a, Owners>) -> String
    where
        Owners: Iterator<Item = OwnerIdentity<'a>> + Clone,
    {
        let (namespace, controller) = (object.namespace, object.owners.clone().find(|owner| owner.controller));
        let is_dependent = matches!(object.class, Class::Pod | Class::ControllerRevision);
        let leader = controller.filter(|owner| is_dependent && owner.class.is_workload());
        match (hashed_name(object.class, object.name, controller), leader) {
            _ if !self.is_split(namespace) => format!("{namespace} is not split, so all of it is in its home slot"),
            (Some(stem), Some(leader)) => {
                format!("it follows its controller {}, which hashes as {namespace}/{stem}", leader.name)
            }
            (Some(stem), None) => format!("{namespace} is split, and it hashes as {namespace}/{stem}"),
            (None, _) if is_dependent => {
                format!("no workload controls it, so it stays in the home slot of {namespace}")
            }
            (None, _) => format!("its kind stays in the home slot of {namespace}"),
        }
    }
}

/// What places an object in a split namespace, unless it stays in the home slot.
fn hashed_name<'a>(class: Class, name: &'a str, controller: Option<OwnerIdentity<'a>>) -> Option<&'a str> {
    match (class, controller) {
        (Class::Pod | Class::ControllerRevision, Some(owner)) if owner.class.is_workload() => {
            Some(owner.class.stem(owner.name))
        }
        (Class::Pod, Some(_)) => Some(name),
        (Class::Pod | Class::ControllerRevision | Class::Other, _) => None,
        (Class::ReplicaSet | Class::Job | Class::Workload, _) => Some(class.stem(name)),
    }
}

fn spread(namespace: &str, stem: &str) -> Slot {
    Slot::of([namespace, "/", stem].concat().as_bytes())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn locate(class: Class, name: &str, controller: Option<(Class, &str)>) -> Location {
        let owners = controller.map(|(class, name)| OwnerIdentity { class, name, controller: true }).into_iter();
        Layout::splitting(["shop"]).locate(Identity { class, namespace: "shop", name, owners })
    }

    fn alone(slot: Slot) -> Location {
        Location { slot, shared: false }
    }

    #[test]
    fn a_whole_namespace_lives_in_its_home_slot() {
        let pod = Identity { class: Class::Pod, namespace: "blog", name: "bare", owners: std::iter::empty() };
        assert_eq!(Layout::splitting(["shop"]).locate(pod), alone(Slot::home("blog")));
    }

    /// The expected slots come from the reference implementation of XXH3.
    #[test]
    fn workload_slots_are_pinned() {
        assert_eq!(["web", "cart"].map(|name| locate(Class::Workload, name, None).slot.0), [83, 116]);
    }

    #[test]
    fn a_family_stays_together() {
        let long = "a".repeat(253);
        for (deployment, set) in [("web-db", "web-db-5d4f8c7b9"), (&long, &format!("{}-5d4f8c7b9f", &long[..242]))] {
            let family = locate(Class::Workload, deployment, None);
            assert_eq!(locate(Class::ReplicaSet, set, Some((Class::Workload, deployment))), family);
            assert_eq!(locate(Class::Pod, "any", Some((Class::ReplicaSet, set))), family);
        }
        let family = locate(Class::Workload, "backup", None);
        assert_eq!(locate(Class::Job, "backup-29960640", Some((Class::Workload, "backup"))), family);
    }

    #[test]
    fn numbered_jobs_spread() {
        let slots: BTreeSet<_> = (0..50).map(|n| locate(Class::Job, &format!("job-{n}"), None).slot).collect();
        assert!(slots.len() > 40, "{slots:?}");
    }

    #[test]
    fn orphaning_shares_a_replica_set_without_moving_it() {
        let slot = locate(Class::Workload, "web", None).slot;
        assert_eq!(locate(Class::ReplicaSet, "web-5d4f8c7b9", None), Location { slot, shared: true });
    }

    #[test]
    fn pods_without_a_workload() {
        assert_eq!(locate(Class::Pod, "bare", None), Location { slot: Slot::home("shop"), shared: true });
        assert_eq!(locate(Class::Pod, "db-0", Some((Class::Other, "db"))), alone(spread("shop", "db-0")));
    }

    #[test]
    fn a_dependent_of_a_workload_in_another_slot_is_shared() {
        assert!(locate(Class::ReplicaSet, "cart", Some((Class::Workload, "web"))).shared);
        let config = locate(Class::Other, "settings", Some((Class::Workload, "web")));
        assert_eq!(config, Location { slot: Slot::home("shop"), shared: true });
    }
}
