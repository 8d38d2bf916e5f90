//! The kinds that come as JSON, each with only the fields that controllers read. One type is one watch.

mod controller_revision;
pub(crate) mod daemon_set;
pub(crate) mod endpoint_slice;
pub(crate) mod endpoints;
mod int_or_percent;
mod namespace;
pub(crate) mod persistent_volume_claim;
#[allow(dead_code, reason = "not every part has a caller yet")]
mod pod_template;
#[allow(dead_code, reason = "not every part has a caller yet")]
mod replica_set;
pub(crate) mod scheduling;
pub(crate) mod service;
pub(crate) mod stateful_set;
#[allow(dead_code, reason = "not every part has a caller yet")]
mod workload_condition;

pub(crate) use controller_revision::{ControllerRevision, RevisionData};
pub(crate) use daemon_set::DaemonSet;
pub(crate) use int_or_percent::IntOrPercent;
pub(crate) use namespace::{Namespace, NamespaceCondition};
pub(crate) use persistent_volume_claim::PersistentVolumeClaim;
pub(crate) use pod_template::PodTemplate;
#[allow(unused_imports, reason = "not every part has a caller yet")]
pub(crate) use replica_set::{ReplicaSet, ReplicaSetStatus, ReplicationController};
pub(crate) use stateful_set::StatefulSet;
pub(crate) use workload_condition::WorkloadCondition;
