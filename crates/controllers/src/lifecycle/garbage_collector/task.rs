//! The collector's keys, and which shard acts for each.

use std::sync::Arc;

use shoal_runtime::{AnyObject, Key, Kind, Meta, ObjectKey, OwnerReference};
use shoal_sharding::{Class, Layout, Role, Shard};

/// Something to do about one object. Two shards may judge the same object, as each write names its version.
#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{kind} {object}")]
pub(super) struct Task {
    pub action: Action,
    pub kind: Arc<Kind>,
    pub object: ObjectKey,
    shard: Shard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Action {
    /// Look at its owners, and delete it or drop references to them.
    Judge,
    /// See to its dependents, and remove its `orphan` or `foregroundDeletion` finalizer.
    Finalize,
}

impl Task {
    pub(super) fn new(action: Action, object: &AnyObject, shard: Shard) -> Self {
        Self { action, kind: object.kind.clone(), object: object.meta().key(), shard }
    }
}

impl Key for Task {
    fn object(&self) -> &ObjectKey {
        &self.object
    }

    fn shard(&self) -> Option<Shard> {
        Some(self.shard)
    }
}

/// The shard to which an object belongs.
pub(super) fn shard_of(kind: &Kind, meta: &Meta, layout: &Layout) -> Shard {
    if kind.namespaced { meta.locate(kind, layout).slot.into() } else { Role::GarbageCollector.into() }
}

/// The shard that watches over one of an object's owner references. Only a workload's own slot sees it go, so that
/// slot acts for its dependents.
pub(super) fn responsible_shard(kind: &Kind, dependent: &Meta, reference: &OwnerReference, layout: &Layout) -> Shard {
    match Class::of(reference.group(), &reference.kind) {
        class @ (Class::ReplicaSet | Class::Job | Class::Workload) if kind.namespaced => {
            layout.workload_slot(class, &dependent.namespace, &reference.name).into()
        }
        _ => shard_of(kind, dependent, layout),
    }
}

/// Whether `owner` may go without the responsible shard seeing that. A reference does not tell a pod's slot, so that
/// shard is the dependent's own, which has the pod only while it widens the namespace.
pub(super) fn may_go_unseen(owner: &AnyObject, kind: &Kind, dependent: &Meta, layout: &Layout) -> bool {
    matches!(owner.kind.class(), Class::Pod | Class::ControllerRevision)
        && shard_of(&owner.kind, owner.meta(), layout) != shard_of(kind, dependent, layout)
}

#[cfg(test)]
mod tests {
    use shoal_sharding::Slot;

    use super::*;

    const DEPLOYMENTS: Kind = Kind::namespaced("apps", "v1", "Deployment", "deployments");
    const SECRETS: Kind = Kind::namespaced("", "v1", "Secret", "secrets");
    const VOLUMES: Kind = Kind::cluster_scoped("", "v1", "PersistentVolume", "persistentvolumes");

    fn responsible(kind: &Kind, namespace: &str, owner: &Kind) -> Shard {
        let reference = OwnerReference::controlling(owner, &Meta { name: "web".into(), ..Meta::default() });
        let dependent = Meta { namespace: namespace.into(), ..Meta::default() };
        responsible_shard(kind, &dependent, &reference, &Layout::splitting(["shop"]))
    }

    #[test]
    fn a_workload_s_slot_acts_for_its_dependents_in_a_split_namespace() {
        let family = Layout::splitting(["shop"]).workload_slot(Class::Workload, "shop", "web");
        assert_eq!(responsible(&SECRETS, "shop", &DEPLOYMENTS), family.into());
        assert_eq!(responsible(&SECRETS, "shop", &SECRETS), Slot::home("shop").into());
        assert_eq!(responsible(&SECRETS, "blog", &DEPLOYMENTS), Slot::home("blog").into());
    }

    #[test]
    fn the_role_acts_for_cluster_scoped_dependents_only() {
        assert_eq!(responsible(&VOLUMES, "", &DEPLOYMENTS), Role::GarbageCollector.into());
        assert_eq!(responsible(&SECRETS, "blog", &VOLUMES), Slot::home("blog").into());
    }
}
