//! A ResourceClaim with how much it takes of each device. Only reports on pools need that, so it is read live.

use std::collections::BTreeMap;

use super::resource_claim::{Allocation, ResourceClaim};
use crate::{Meta, Object, Quantity, Resource, Text, api_struct};

#[api_struct(derive(Debug, Object, Resource))]
#[resource(kind = ResourceClaim::KIND)]
pub struct AllocatedClaim {
    metadata: Meta,
    status: Status,
}

#[api_struct(derive(Debug))]
struct Status {
    allocation: Option<Allocation<DeviceShare>>,
}

/// A claim's hold on one device.
#[api_struct(derive(Debug))]
pub struct DeviceShare {
    pub driver: Text,
    pub pool: Text,
    pub device: Text,
    /// Such a claim only looks on, and keeps no other from the device.
    pub admin_access: bool,
    pub consumed_capacity: BTreeMap<Text, Quantity>,
}

impl AllocatedClaim {
    pub fn shares(&self) -> &[DeviceShare] {
        self.status.allocation.as_ref().map_or(&[], |allocation| &allocation.devices.results)
    }
}
