//! Replays the objects' history, and objects to each create or delete that no spec called for.
//!
//! A manager's watch may lag by any amount, so it may act on any spec from the one that it last acknowledged in
//! `observedGeneration` to the newest. It must never miscount the pods that it, or an earlier owner, made or deleted.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use serde::Deserialize;
use shoal_sharding::Class;

use crate::chaos::churn::NAMESPACE_PREFIX;

/// The resources that are replayed, and their prefixes in etcd.
const RESOURCES: [(&str, &str); 9] = [
    ("pods", "pods/"),
    ("replicasets", "replicasets/"),
    ("deployments", "deployments/"),
    ("statefulsets", "statefulsets/"),
    ("controllerrevisions", "controllerrevisions/"),
    ("jobs", "jobs/"),
    ("services", "services/specs/"),
    ("endpoints", "services/endpoints/"),
    ("endpointslices", "endpointslices/"),
];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Verb {
    Create,
    /// The start of a graceful deletion, or a removal without one.
    Delete,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub resource: String,
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn parse(key: &str) -> Option<Self> {
        let (resource, rest) = RESOURCES.iter().find_map(|(name, prefix)| Some((*name, key.strip_prefix(prefix)?)))?;
        let (namespace, name) = rest.split_once('/')?;
        Some(Self { resource: resource.into(), namespace: namespace.into(), name: name.into() })
    }

    pub fn is_replayed(&self) -> bool {
        self.namespace.starts_with(NAMESPACE_PREFIX) && RESOURCES.iter().any(|(name, _)| *name == self.resource)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.resource, self.namespace, self.name)
    }
}

/// The few fields that are read of an object of any kind.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object {
    api_version: String,
    kind: String,
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    name: String,
    generation: u64,
    deletion_timestamp: Option<String>,
    owner_references: Vec<Owner>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Owner {
    api_version: String,
    kind: String,
    name: String,
    uid: String,
    controller: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    replicas: usize,
    parallelism: usize,
    completions: usize,
    template: Template,
    containers: Vec<Container>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Template {
    spec: PodSpec,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    containers: Vec<Container>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    image: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: u64,
    phase: String,
}

impl Object {
    fn controller(&self) -> Option<&Owner> {
        self.metadata.owner_references.iter().find(|owner| owner.controller)
    }

    fn image(&self) -> &str {
        let mut containers = self.spec.containers.iter().chain(&self.spec.template.spec.containers);
        containers.next().map_or("", |container| &container.image)
    }

    fn is_leaving(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    fn is_active(&self) -> bool {
        !self.is_leaving() && !["Succeeded", "Failed"].contains(&self.status.phase.as_str())
    }

    fn ordinal(&self) -> usize {
        self.metadata.name.rsplit('-').next().and_then(|ordinal| ordinal.parse().ok()).unwrap_or(usize::MAX)
    }

    /// The workload whose name decides its slot in a split namespace.
    fn family(&self) -> Option<(Class, String)> {
        let class = |api_version: &str, kind| Class::of(api_version.split_once('/').unwrap_or_default().0, kind);
        match class(&self.api_version, &self.kind) {
            Class::Other => None,
            Class::Pod | Class::ControllerRevision => {
                self.controller().map(|owner| (class(&owner.api_version, &owner.kind), owner.name.clone()))
            }
            own => Some((own, self.metadata.name.clone())),
        }
    }
}

/// A create or a delete.
pub struct Effect {
    pub verb: Verb,
    pub family: Option<(Class, String)>,
    pub objection: Option<String>,
}

#[derive(Default)]
pub struct Workloads {
    objects: HashMap<Key, Object>,
    /// By UID. They are kept when it goes, since a manager may not have seen that.
    owners: HashMap<String, Versions>,
}

/// The versions of a workload that its manager may be acting on, by generation.
#[derive(Default)]
struct Versions {
    specs: BTreeMap<u64, Object>,
    acknowledged: u64,
    is_gone: bool,
}

impl Versions {
    /// None if some of them are from before the history began.
    fn current(&self) -> Option<impl Iterator<Item = &Object> + Clone> {
        self.specs.contains_key(&self.acknowledged.max(1)).then(|| self.specs.values())
    }
}

impl Workloads {
    /// Takes in an object's next version, or its removal.
    pub fn apply(&mut self, key: &Key, new: Option<Object>) -> Option<Effect> {
        let old = match &new {
            Some(new) => self.objects.insert(key.clone(), new.clone()),
            None => self.objects.remove(key),
        };
        let object = new.as_ref().or(old.as_ref())?;
        if ["Deployment", "ReplicaSet", "StatefulSet", "Job", "Service"].contains(&object.kind.as_str()) {
            let versions = self.owners.entry(object.metadata.uid.clone()).or_default();
            let acknowledged = object.status.observed_generation;
            versions.specs.insert(object.metadata.generation, object.clone());
            versions.specs.retain(|&generation, _| generation >= acknowledged);
            (versions.acknowledged, versions.is_gone) = (acknowledged, new.is_none() || object.is_leaving());
        }
        let (verb, objection) = match &old {
            None => (Verb::Create, self.surplus(object)),
            Some(old) if !old.is_leaving() && new.as_ref().is_none_or(Object::is_leaving) => {
                (Verb::Delete, self.needless(old))
            }
            Some(_) => return None,
        };
        Some(Effect { verb, family: object.family(), objection })
    }

    fn children<'a>(&'a self, owner: &'a Owner) -> impl Iterator<Item = &'a Object> + Clone {
        self.objects.values().filter(|object| object.controller().is_some_and(|own| own.uid == owner.uid))
    }

    fn surplus(&self, created: &Object) -> Option<String> {
        let owner = created.controller()?;
        let mut specs = self.owners.get(&owner.uid)?.current()?.map(|version| &version.spec);
        let siblings = self.children(owner).filter(|child| child.kind == created.kind);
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

    fn needless(&self, deleted: &Object) -> Option<String> {
        let Some(owner) = deleted.controller() else {
            return (deleted.kind != "Endpoints").then(|| "it has no controller".into());
        };
        let mut versions = self.owners.get(&owner.uid).filter(|versions| !versions.is_gone)?.current()?;
        let least = versions.clone().map(|version| version.spec.replicas).min()?;
        let left = self.children(owner).filter(|child| child.kind == "Pod" && child.is_active()).count();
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
