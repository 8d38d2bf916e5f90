//! The ResourceClaim, which asks for devices.

use serde::{Deserialize, Serialize};
use shoal_runtime::{Kind, Meta, Object, Resource, Term, Text, Uid, kinds::Toleration};

use super::devices::in_pool;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ResourceClaim {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: ResourceClaimSpec,
    pub status: ResourceClaimStatus,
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

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ResourceClaimStatus {
    pub allocation: Option<Allocation>,
    pub reserved_for: Vec<Consumer>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Allocation {
    devices: DeviceAllocation,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct DeviceAllocation {
    results: Vec<AllocatedDevice>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct AllocatedDevice {
    pub driver: Text,
    pub pool: Text,
    pub device: Text,
    pub tolerations: Vec<Toleration>,
}

/// An entry of `status.reservedFor`. It can be written back without loss.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Consumer {
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub api_group: Text,
    pub resource: Text,
    pub name: Text,
    pub uid: Uid,
}

impl Consumer {
    pub fn pod(pod: &Meta) -> Self {
        Self { api_group: Text::default(), resource: "pods".into(), name: pod.name.clone(), uid: pod.uid.clone() }
    }

    pub fn is_pod(&self) -> bool {
        self.api_group.is_empty() && self.resource == "pods"
    }
}

impl ResourceClaim {
    /// The devices that it holds.
    pub fn devices(&self) -> &[AllocatedDevice] {
        self.status.allocation.as_ref().map_or(&[], |allocation| &allocation.devices.results)
    }

    /// The term that finds the claims that are reserved for a consumer.
    pub fn reserved_for(consumer: &Uid) -> Term {
        Term::new("consumer", &[consumer.as_str()])
    }
}

impl Object for ResourceClaim {
    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn index(&self, terms: &mut Vec<Term>) {
        terms.extend(self.status.reserved_for.iter().map(|consumer| Self::reserved_for(&consumer.uid)));
        terms.extend(self.devices().iter().map(|held| in_pool(&held.driver, &held.pool)));
    }
}

impl Resource for ResourceClaim {
    const KIND: &'static Kind = &Kind::namespaced("resource.k8s.io", "v1", "ResourceClaim", "resourceclaims");
    const OPTIONAL: bool = true;
}
