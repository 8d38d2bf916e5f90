//! The objects that are replayed, with the few fields that are read of them.

use std::collections::HashMap;
use std::fmt;

use serde::Deserialize;

use crate::chaos::NAMESPACE_PREFIX;

/// The resources that are replayed, and their prefixes in etcd.
const RESOURCES: [(&str, &str); 14] = [
    ("pods", "pods/"),
    ("replicasets", "replicasets/"),
    ("deployments", "deployments/"),
    ("statefulsets", "statefulsets/"),
    ("controllerrevisions", "controllerrevisions/"),
    ("jobs", "jobs/"),
    ("services", "services/specs/"),
    ("endpoints", "services/endpoints/"),
    ("endpointslices", "endpointslices/"),
    ("configmaps", "configmaps/"),
    ("persistentvolumeclaims", "persistentvolumeclaims/"),
    ("persistentvolumes", "persistentvolumes/"),
    ("volumeattachments", "volumeattachments/"),
    ("nodes", "minions/"),
];

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub resource: String,
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn parse(key: &str) -> Option<Self> {
        let (resource, rest) = RESOURCES.iter().find_map(|(name, prefix)| Some((*name, key.strip_prefix(prefix)?)))?;
        let (namespace, name) = rest.split_once('/').unwrap_or(("", rest));
        Some(Self { resource: resource.into(), namespace: namespace.into(), name: name.into() })
    }

    pub fn is_replayed(&self) -> bool {
        (self.namespace.is_empty() || self.namespace.starts_with(NAMESPACE_PREFIX))
            && RESOURCES.iter().any(|(name, _)| *name == self.resource)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{} {}", self.resource, self.name),
            namespace => write!(f, "{} {namespace}/{}", self.resource, self.name),
        }
    }
}

/// All that is stored, at one revision.
#[derive(Default)]
pub struct Objects(HashMap<Key, Object>);

impl Objects {
    /// Takes in an object's next version, or its removal, and returns the last one.
    pub fn replace(&mut self, key: &Key, new: Option<Object>) -> Option<Object> {
        match new {
            Some(new) => self.0.insert(key.clone(), new),
            None => self.0.remove(key),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Object> + Clone {
        self.0.values()
    }

    pub fn of_kind<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Object> + Clone {
        self.all().filter(move |object| object.kind == kind)
    }

    pub fn get(&self, resource: &str, namespace: &str, name: &str) -> Option<&Object> {
        self.0.get(&Key { resource: resource.into(), namespace: namespace.into(), name: name.into() })
    }

    pub fn with_uid(&self, uid: &str) -> Option<&Object> {
        self.all().find(|object| object.metadata.uid == uid)
    }
}

/// An object of any kind.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object {
    pub api_version: String,
    pub kind: String,
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub generation: u64,
    deletion_timestamp: Option<String>,
    finalizers: Vec<String>,
    pub owner_references: Vec<Owner>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    controller: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub replicas: usize,
    pub parallelism: usize,
    pub completions: usize,
    template: Template,
    pub volume_claim_templates: Vec<Object>,
    pub persistent_volume_claim_retention_policy: Retention,
    containers: Vec<Container>,
    pub volumes: Vec<Volume>,
    /// Of a pod or an attachment.
    pub node_name: String,
    /// Of a claim.
    pub volume_name: String,
    /// Of a PersistentVolume.
    pub claim_ref: Metadata,
    /// Of an attachment.
    pub source: Source,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Template {
    spec: PodSpec,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct PodSpec {
    containers: Vec<Container>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Container {
    image: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Retention {
    pub when_scaled: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub persistent_volume_claim: Option<ClaimSource>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSource {
    pub claim_name: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Source {
    pub persistent_volume_name: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: u64,
    pub phase: String,
    /// Of a Node.
    pub volumes_attached: Vec<AttachedVolume>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct AttachedVolume {
    pub name: String,
}

impl Object {
    pub fn controller(&self) -> Option<&Owner> {
        self.metadata.owner_references.iter().find(|owner| owner.controller)
    }

    pub fn image(&self) -> &str {
        let mut containers = self.spec.containers.iter().chain(&self.spec.template.spec.containers);
        containers.next().map_or("", |container| &container.image)
    }

    pub fn is_leaving(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether it has been deleted, and waits for this finalizer.
    pub fn awaits(&self, finalizer: &str) -> bool {
        self.is_leaving() && self.metadata.finalizers.iter().any(|own| own == finalizer)
    }

    pub fn has_ended(&self) -> bool {
        ["Succeeded", "Failed"].contains(&self.status.phase.as_str())
    }

    pub fn is_active(&self) -> bool {
        !self.is_leaving() && !self.has_ended()
    }

    pub fn ordinal(&self) -> usize {
        self.metadata.name.rsplit('-').next().and_then(|ordinal| ordinal.parse().ok()).unwrap_or(usize::MAX)
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Metadata { namespace, name, .. } = &self.metadata;
        Key { resource: self.kind.clone(), namespace: namespace.clone(), name: name.clone() }.fmt(f)
    }
}
