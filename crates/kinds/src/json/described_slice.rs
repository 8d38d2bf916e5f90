//! A ResourceSlice with all that it says of its devices. That is large and seldom needed, so it is read live.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::devices::{ResourcePool, ResourceSlice};
use crate::{Meta, Object, Quantity, Resource, Taint, Text, api_struct};

#[derive(Debug, Deserialize, Object, Resource)]
#[resource(kind = ResourceSlice::KIND)]
pub struct DescribedSlice {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: DescribedSliceSpec,
}

#[api_struct(derive(Debug))]
pub struct DescribedSliceSpec {
    pub pool: ResourcePool,
    pub node_name: Option<Text>,
    pub devices: Vec<DescribedDevice>,
    /// What the partitions of the pool's hardware draw on.
    pub shared_counters: Vec<CounterSet>,
    /// The attribute that says which type of partition a device is.
    pub partition_type_attribute: Option<Text>,
}

/// The names of attributes and capacities are `DOMAIN/NAME`, or a bare `NAME` in the driver's domain.
#[api_struct(derive(Debug))]
pub struct DescribedDevice {
    pub name: Text,
    pub attributes: BTreeMap<Text, Attribute>,
    pub capacity: BTreeMap<Text, Amount>,
    pub taints: Vec<Taint>,
    pub consumes_counters: Vec<CounterSet>,
    pub allow_multiple_allocations: bool,
}

/// At most one of these is set.
#[api_struct(derive(Debug))]
pub struct Attribute {
    pub bool: Option<bool>,
    pub int: Option<i64>,
    pub string: Option<Text>,
    pub version: Option<Text>,
}

#[api_struct(derive(Debug))]
pub struct Amount {
    pub value: Quantity,
}

/// What a set of counters holds, or what a device takes from it.
#[api_struct(derive(Debug))]
pub struct CounterSet {
    #[serde(alias = "counterSet")]
    pub name: Text,
    pub counters: BTreeMap<Text, Amount>,
}
