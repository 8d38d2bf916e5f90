//! The kinds that come as JSON, each with only the fields that controllers read. One type is one watch.

pub(crate) mod endpoint_slice;
pub(crate) mod endpoints;
mod namespace;
#[allow(dead_code, reason = "not every part has a caller yet")]
mod pod_template;
#[allow(dead_code, reason = "not every part has a caller yet")]
mod replica_set;
pub(crate) mod service;
#[allow(dead_code, reason = "not every part has a caller yet")]
mod workload_condition;

pub(crate) use namespace::{Namespace, NamespaceCondition};
pub(crate) use pod_template::PodTemplate;
#[allow(unused_imports, reason = "not every part has a caller yet")]
pub(crate) use replica_set::{ReplicaSet, ReplicaSetStatus, ReplicationController};
pub(crate) use workload_condition::WorkloadCondition;
