//! The ResourceClaim, which asks for devices. A server may not offer it, so no controller may wait for its cache.

use serde::Deserialize;
use shoal_runtime::{Kind, Meta, Object, Resource, Text};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ResourceClaim {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: ResourceClaimSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ResourceClaimSpec {
    pub devices: DeviceClaim,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct DeviceClaim {
    pub requests: Vec<DeviceRequest>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct DeviceRequest {
    pub exactly: Option<DeviceChoice>,
    pub first_available: Vec<DeviceChoice>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct DeviceChoice {
    pub device_class_name: Text,
    pub allocation_mode: Text,
    pub count: i64,
}

impl Object for ResourceClaim {
    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Resource for ResourceClaim {
    const KIND: &'static Kind = &Kind::namespaced("resource.k8s.io", "v1", "ResourceClaim", "resourceclaims");
}
