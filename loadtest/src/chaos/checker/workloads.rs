//! Objects to each pod and ReplicaSet that is created or deleted although no spec called for that.
//!
//! A manager's watch may lag by any amount, so it may act on any spec from the one that it last acknowledged in
//! `observedGeneration` to the newest. It must never miscount the pods that it, or an earlier owner, made or deleted.

use std::collections::{BTreeMap, HashMap};

use super::object::{Object, Objects, Owner};

#[derive(Default)]
pub struct Workloads {
    /// By UID. They are kept when it goes, since a manager may not have seen that.
    versions: HashMap<String, Versions>,
}

/// The versions of a workload that its manager may be acting on, by generation.
#[derive(Default)]
struct Versions {
    specs: BTreeMap<u64, Object>,
    acknowledged: u64,
    is_gone: bool,
}

impl Workloads {
    pub fn see(&mut self, object: &Object, is_removed: bool) {
        if ["Deployment", "ReplicaSet", "StatefulSet", "Job"].contains(&object.kind.as_str()) {
            let versions = self.versions.entry(object.metadata.uid.clone()).or_default();
            let acknowledged = object.status.observed_generation;
            versions.specs.insert(object.metadata.generation, object.clone());
            versions.specs.retain(|&generation, _| generation >= acknowledged);
            (versions.acknowledged, versions.is_gone) = (acknowledged, is_removed || object.is_leaving());
        }
    }

    /// The versions that a manager may be acting on. None if some of them are from before the history began.
    pub fn current(&self, uid: &str) -> Option<impl Iterator<Item = &Object> + Clone> {
        let Versions { specs, acknowledged, .. } = self.versions.get(uid)?;
        specs.contains_key(acknowledged.max(&1)).then(|| specs.values())
    }

    pub fn surplus(&self, created: &Object, objects: &Objects) -> Option<String> {
        let owner = created.controller()?;
        let mut specs = self.current(&owner.uid)?.map(|version| &version.spec);
        let siblings = children(objects, owner, &created.kind);
        let count = |wanted: &dyn Fn(&Object) -> bool| siblings.clone().filter(|sibling| wanted(sibling)).count();
        let (active, most) = (count(&Object::is_active), specs.clone().map(|spec| spec.replicas).max()?);
        let why = match (created.kind.as_str(), owner.kind.as_str()) {
            ("Pod", "ReplicaSet") if active > most => format!("{active} pods, and wants at most {most}"),
            ("Pod", "StatefulSet") if created.ordinal() >= most => format!("at most {most} replicas"),
            ("Pod", "Job") => {
                let (spec, done) = (specs.next()?, count(&|pod| pod.status.phase == "Succeeded"));
                (active > spec.parallelism || active + done > spec.completions).then(|| {
                    format!("{active} of {} pods active, and {done} of {} done", spec.parallelism, spec.completions)
                })?
            }
            ("ReplicaSet", "Deployment") if count(&|set| set.image() == created.image()) > 1 => {
                "a ReplicaSet for this template already".into()
            }
            _ => return None,
        };
        Some(format!("{} {} has {why}", owner.kind, owner.name))
    }

    pub fn needless(&self, deleted: &Object, objects: &Objects) -> Option<String> {
        let owner = deleted.controller()?;
        if self.versions.get(&owner.uid)?.is_gone {
            return None;
        }
        let mut versions = self.current(&owner.uid)?;
        let least = versions.clone().map(|version| version.spec.replicas).min()?;
        let left = children(objects, owner, "Pod").filter(|pod| pod.is_active()).count();
        let why = match (deleted.kind.as_str(), owner.kind.as_str()) {
            ("Pod", _) if !deleted.is_active() => return None,
            ("Pod", "ReplicaSet") if left < least => format!("is left with {left} pods, and wants at least {least}"),
            ("Pod", "StatefulSet")
                if deleted.ordinal() < least && versions.all(|set| set.image() == deleted.image()) =>
            {
                "wants this pod as it is".into()
            }
            ("Pod", "Job") => "still needs it".into(),
            ("ReplicaSet", _) if deleted.spec.replicas > 0 => "has not scaled it down".into(),
            _ => return None,
        };
        Some(format!("{} {} {why}", owner.kind, owner.name))
    }
}

fn children<'a>(objects: &'a Objects, owner: &'a Owner, kind: &'a str) -> impl Iterator<Item = &'a Object> + Clone {
    objects.of_kind(kind).filter(|object| object.controller().is_some_and(|own| own.uid == owner.uid))
}
