//! The kinds that come as JSON, each with only the fields that controllers read. One type is one watch.

pub(crate) mod autoscaler;
mod controller_revision;
mod cron_job;
pub(crate) mod daemon_set;
mod deployment;
pub(crate) mod disruption_budget;
pub(crate) mod endpoint_slice;
pub(crate) mod endpoints;
mod int_or_percent;
mod job;
mod namespace;
pub(crate) mod persistent_volume_claim;
mod pod_template;
mod replica_set;
pub(crate) mod resource_claim;
pub(crate) mod resource_quota;
pub(crate) mod scheduling;
pub(crate) mod service;
pub(crate) mod stateful_set;
mod workload_condition;

pub(crate) use controller_revision::{ControllerRevision, RevisionData};
pub(crate) use cron_job::{ConcurrencyPolicy, CronJob, CronJobStatus, JobReference};
pub(crate) use daemon_set::DaemonSet;
pub(crate) use deployment::{Deployment, DeploymentStatus};
pub(crate) use int_or_percent::IntOrPercent;
pub(crate) use job::{CompletionMode, ExitCodes, FailureAction, FailureRule, Job, JobStatus};
pub(crate) use namespace::{Namespace, NamespaceCondition};
pub(crate) use persistent_volume_claim::PersistentVolumeClaim;
pub(crate) use pod_template::PodTemplate;
pub(crate) use replica_set::{REPLICA_FAILURE, ReplicaSet, ReplicaSetStatus, ReplicationController};
pub(crate) use stateful_set::StatefulSet;
pub(crate) use workload_condition::WorkloadCondition;
