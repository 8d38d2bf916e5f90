//! The templates from which claims are made for pods.

use serde::{Deserialize, de::IgnoredAny};

use crate::{Meta, Object, Opaque, OwnerReference, Pod, Resource};

/// What an ephemeral volume and a ResourceClaimTemplate both hold.
#[derive(Debug, Deserialize)]
pub struct ClaimTemplate {
    #[serde(default)]
    metadata: Meta,
    pub spec: Opaque<IgnoredAny>,
}

impl ClaimTemplate {
    /// The metadata of a pod's claim, less its name.
    pub fn meta_for(&self, pod: &Meta) -> Meta {
        Meta {
            namespace: pod.namespace.clone(),
            labels: self.metadata.labels.clone(),
            annotations: self.metadata.annotations.clone(),
            owner_references: vec![OwnerReference::controlling(Pod::KIND, pod)],
            ..Meta::default()
        }
    }
}

#[derive(Debug, Deserialize, Object, Resource)]
#[resource(namespaced("resource.k8s.io", "v1", "ResourceClaimTemplate", "resourceclaimtemplates"), optional)]
pub struct ResourceClaimTemplate {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: ClaimTemplate,
}
