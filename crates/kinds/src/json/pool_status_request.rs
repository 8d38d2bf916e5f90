//! The ResourcePoolStatusRequest, which asks once how many of a driver's devices are free.

use serde::{Deserialize, Serialize};

use super::StandardCondition;
use crate::{Meta, Object, Quantity, Resource, Text, api_struct};

#[derive(Debug, Deserialize, Object, Resource)]
#[resource(cluster_scoped("resource.k8s.io", "v1alpha3", "ResourcePoolStatusRequest", "resourcepoolstatusrequests"))]
#[resource(optional)]
pub struct PoolStatusRequest {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: PoolQuery,
    /// Once set, it cannot be changed.
    pub status: Option<PoolReport>,
}

#[api_struct(derive(Debug))]
pub struct PoolQuery {
    pub driver: Text,
    pub pool_name: Option<Text>,
    /// The most pools to report on. The server gives it a default.
    pub limit: Option<usize>,
    /// For the pools whose slices name no such attribute.
    pub default_partition_type_attribute: Option<Text>,
}

#[api_struct(derive(Debug, Serialize))]
pub struct PoolReport {
    /// With those beyond the limit.
    pub pool_count: usize,
    #[serde(skip_deserializing)]
    pub pools: Vec<PoolStatus>,
    pub conditions: Vec<StandardCondition>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolStatus {
    pub driver: Text,
    pub pool_name: Text,
    pub generation: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<Text>,
    pub resource_slice_count: usize,
    pub total_devices: usize,
    pub allocated_devices: usize,
    pub unavailable_devices: usize,
    pub available_devices: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub partition_summary: Vec<PartitionStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shareable_summary: Option<ShareableStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub validation_error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct PartitionStatus {
    pub attribute: Text,
    #[serde(rename = "type")]
    pub name: Text,
    pub total: usize,
    /// How many more would fit, if no partition of another type were taken.
    pub allocatable: usize,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ShareableStatus {
    pub fully_available_devices: usize,
    pub partially_available_devices: usize,
    pub capacity: Vec<CapacityStatus>,
}

#[derive(Clone, Debug, Serialize)]
pub struct CapacityStatus {
    pub name: Text,
    pub total: Quantity,
    pub consumed: Quantity,
    pub available: Quantity,
}
