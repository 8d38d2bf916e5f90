//! The ResourceClaim, which asks for devices.

use serde::{Deserialize, Serialize};

use super::{
    devices::{DeviceId, in_pool},
    pod_group::PodGroup,
};
use crate::{Kind, Meta, Object, Pod, Resource, Term, Text, Toleration, Uid, api_struct};

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced("resource.k8s.io", "v1", "ResourceClaim", "resourceclaims"), optional)]
#[object(index = Self::terms)]
pub struct ResourceClaim {
    pub meta: Meta,
    pub spec: ResourceClaimSpec,
    pub status: ResourceClaimStatus,
}

#[api_struct(derive(Clone, Debug))]
pub struct ResourceClaimSpec {
    pub devices: DeviceClaim,
}

#[api_struct(derive(Clone, Debug))]
pub struct DeviceClaim {
    pub requests: Vec<DeviceRequest>,
}

#[api_struct(derive(Clone, Debug))]
pub struct DeviceRequest {
    pub exactly: Option<DeviceChoice>,
    pub first_available: Vec<DeviceChoice>,
}

#[api_struct(derive(Clone, Debug))]
pub struct DeviceChoice {
    pub device_class_name: Text,
    pub allocation_mode: Text,
    pub count: i64,
}

#[api_struct(derive(Clone, Debug))]
pub struct ResourceClaimStatus {
    pub allocation: Option<Allocation>,
    pub reserved_for: Vec<Consumer>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, bound = "D: Default + Deserialize<'de>")]
pub struct Allocation<D = AllocatedDevice> {
    pub devices: DeviceAllocation<D>,
}

#[api_struct(derive(Clone, Debug))]
pub struct DeviceAllocation<D> {
    pub results: Vec<D>,
}

#[api_struct(derive(Clone, Debug))]
pub struct AllocatedDevice {
    pub driver: Text,
    pub pool: Text,
    pub device: Text,
    pub tolerations: Vec<Toleration>,
}

impl AllocatedDevice {
    pub fn id(&self) -> DeviceId<'_> {
        DeviceId { driver: &self.driver, pool: &self.pool, device: &self.device }
    }
}

/// An entry of `status.reservedFor`. It can be written back without loss.
#[api_struct(derive(Clone, Debug, PartialEq, Serialize))]
pub struct Consumer {
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub api_group: Text,
    pub resource: Text,
    pub name: Text,
    pub uid: Uid,
}

impl Consumer {
    pub fn new(kind: &Kind, object: &Meta) -> Self {
        let (name, uid) = (object.name.clone(), object.uid.clone());
        Self { api_group: kind.group.clone(), resource: kind.resource.clone(), name, uid }
    }

    pub fn is(&self, kind: &Kind) -> bool {
        kind.is(&self.api_group, &self.resource)
    }
}

/// Whether the pods of a PodGroup may use its claims, as `DRAWorkloadResourceClaims` lets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupSharing {
    Off,
    On,
}

impl ResourceClaim {
    /// Whether its controller is the pod, or the pod's group.
    pub fn was_made_for(&self, pod: &Pod, sharing: GroupSharing) -> bool {
        self.meta.controller().is_some_and(|owner| {
            owner.uid == pod.meta.uid
                || (sharing == GroupSharing::On && owner.is(PodGroup::KIND) && owner.name == pod.pod_group)
        })
    }

    /// Whether it is reserved for the pod, or for the pod's group.
    pub fn is_reserved_for(&self, pod: &Pod, sharing: GroupSharing) -> bool {
        self.status.reserved_for.iter().any(|consumer| {
            consumer.uid == pod.meta.uid
                || (sharing == GroupSharing::On && consumer.is(PodGroup::KIND) && consumer.name == pod.pod_group)
        })
    }

    /// The devices that it holds.
    pub fn devices(&self) -> &[AllocatedDevice] {
        self.status.allocation.as_ref().map_or(&[], |allocation| &allocation.devices.results)
    }

    /// The term that finds the claims that are reserved for a consumer.
    pub fn reserved_for(consumer: &Uid) -> Term {
        Term::new("consumer", &[consumer.as_str()])
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        terms.extend(self.status.reserved_for.iter().map(|consumer| Self::reserved_for(&consumer.uid)));
        terms.extend(self.devices().iter().map(|held| in_pool(&held.driver, &held.pool)));
    }
}
