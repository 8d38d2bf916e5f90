//! A ResourceClaim with how much it takes of each device. Only reports on pools need that, so it is read live.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::resource_claim::{Allocation, ResourceClaim};
use crate::{Meta, Object, Quantity, Resource, Text};

#[derive(Debug, Default, Deserialize, Object, Resource)]
#[serde(default)]
#[resource(kind = ResourceClaim::KIND)]
pub struct AllocatedClaim {
    metadata: Meta,
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    allocation: Option<Allocation<DeviceShare>>,
}

/// A claim's hold on one device.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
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
