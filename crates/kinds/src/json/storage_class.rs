//! The StorageClass.

use super::persistent_volume::ReclaimPolicy;
use crate::{Meta, Object, Resource, Text, api_struct};

const DEFAULT_ANNOTATIONS: [&str; 2] =
    ["storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class"];

#[api_struct(derive(Debug, Object, Resource))]
#[resource(cluster_scoped("storage.k8s.io", "v1", "StorageClass", "storageclasses"))]
pub struct StorageClass {
    pub meta: Meta,
    pub provisioner: Text,
    pub reclaim_policy: ReclaimPolicy,
    pub mount_options: Vec<Text>,
    volume_binding_mode: Text,
}

impl StorageClass {
    pub fn is_default(&self) -> bool {
        DEFAULT_ANNOTATIONS.iter().any(|key| self.meta.annotations.get(key) == Some("true"))
    }

    /// Whether the scheduler chooses its claims' volumes, once they have a pod.
    pub fn delays_binding(&self) -> bool {
        self.volume_binding_mode == "WaitForFirstConsumer"
    }
}
