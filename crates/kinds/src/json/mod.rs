//! The kinds that come as JSON, each with only the fields that controllers read. One type is one watch.

#![allow(missing_docs, reason = "types and fields have the API's names; a comment says what its reference does not")]

pub mod allocated_claim;
pub mod autoscaler;
mod claim_template;
mod controller_revision;
mod cron_job;
mod csi_driver;
pub mod daemon_set;
mod deployment;
pub mod described_slice;
pub mod devices;
pub mod disruption_budget;
pub mod endpoint_slice;
pub mod endpoints;
mod int_or_percent;
mod job;
mod namespace;
pub mod persistent_volume;
pub mod persistent_volume_claim;
pub mod pod_group;
mod pod_template;
pub mod pool_status_request;
mod replica_set;
pub mod resource_claim;
pub mod resource_quota;
pub mod scheduling;
pub mod service;
pub mod service_cidr;
mod standard_condition;
pub mod stateful_set;
mod storage_class;
pub mod volume_attachment;
mod volume_attributes_class;
mod workload_condition;

pub use claim_template::{ClaimTemplate, ResourceClaimTemplate};
pub use controller_revision::{ControllerRevision, RevisionData};
pub use cron_job::{ConcurrencyPolicy, CronJob, CronJobStatus, JobReference, ScheduleEdit};
pub use csi_driver::CsiDriver;
pub use daemon_set::DaemonSet;
pub use deployment::{Deployment, DeploymentStatus};
pub use int_or_percent::IntOrPercent;
pub use job::{CompletionMode, ExitCodes, FailureAction, FailureRule, Job, JobStatus};
pub use namespace::{Namespace, NamespaceCondition};
pub use persistent_volume::PersistentVolume;
pub use persistent_volume_claim::PersistentVolumeClaim;
pub use pod_template::PodTemplate;
pub use replica_set::{REPLICA_FAILURE, ReplicaSet, ReplicaSetStatus, ReplicationController};
pub use resource_claim::ResourceClaim;
use serde::{Deserialize, Deserializer};
pub use standard_condition::StandardCondition;
pub use stateful_set::StatefulSet;
pub use storage_class::StorageClass;
pub use volume_attachment::VolumeAttachment;
pub use volume_attributes_class::VolumeAttributesClass;
pub use workload_condition::WorkloadCondition;

fn list_or_null<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
