//! The Job.

use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{PodTemplate, WorkloadCondition, pod_group::SchedulingPolicy};
use crate::{Meta, Object, Opaque, Resource, Selector, Text, Truth, Uid, api_struct};

/// The value of `managedBy` that means the built-in controller.
const BUILT_IN_MANAGER: &str = "kubernetes.io/job-controller";

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced("batch", "v1", "Job", "jobs"), labelled)]
pub struct Job {
    pub meta: Meta,
    pub spec: JobSpec,
    pub status: JobStatus,
}

#[api_struct(derive(Clone, Debug))]
pub struct JobSpec {
    pub parallelism: u32,
    /// Without a number, the pods share a work queue, and the first success means that it is empty.
    pub completions: Option<u32>,
    pub completion_mode: CompletionMode,
    pub active_deadline_seconds: Option<i64>,
    pub backoff_limit: u32,
    pub backoff_limit_per_index: Option<u32>,
    pub max_failed_indexes: Option<u32>,
    pub pod_failure_policy: Option<Policy<FailureRule>>,
    pub success_policy: Option<Policy<SuccessRule>>,
    pub pod_replacement_policy: Text,
    pub suspend: bool,
    pub ttl_seconds_after_finished: Option<u32>,
    pub managed_by: Option<Text>,
    pub selector: Selector,
    pub template: PodTemplate<Membership>,
    pub scheduling: Option<Opaque<Scheduling>>,
}

/// Whether a template names its pods' group itself.
#[api_struct(derive(Clone, Copy, Debug))]
pub struct Membership {
    pub scheduling_group: Option<IgnoredAny>,
}

/// What a Job asks of its pods' group.
#[api_struct(derive(Clone, Copy, Debug))]
pub struct Scheduling {
    pub scheduling_policy: SchedulingPolicy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum CompletionMode {
    #[default]
    NonIndexed,
    Indexed,
    /// One from a later release.
    #[serde(other)]
    Unknown,
}

/// Rules, of which the first that matches decides.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Policy<Rule> {
    pub rules: Option<Vec<Rule>>,
}

#[api_struct(derive(Clone, Debug))]
pub struct FailureRule {
    pub action: FailureAction,
    pub on_exit_codes: Option<ExitCodes>,
    pub on_pod_conditions: Option<Vec<ConditionPattern>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum FailureAction {
    #[default]
    Count,
    Ignore,
    FailIndex,
    FailJob,
    /// One from a later release, whose rule is skipped.
    #[serde(other)]
    Unknown,
}

#[api_struct(derive(Clone, Debug))]
pub struct ExitCodes {
    pub container_name: Option<Text>,
    pub operator: Text,
    pub values: Vec<i32>,
}

#[api_struct(derive(Clone, Debug))]
pub struct ConditionPattern {
    #[serde(rename = "type")]
    pub name: Text,
    pub status: Truth,
}

#[api_struct(derive(Clone, Debug))]
pub struct SuccessRule {
    pub succeeded_indexes: Option<String>,
    pub succeeded_count: Option<u32>,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct JobStatus {
    pub conditions: Vec<WorkloadCondition>,
    pub start_time: Option<Timestamp>,
    pub completion_time: Option<Timestamp>,
    pub active: u32,
    pub ready: Option<u32>,
    pub terminating: Option<u32>,
    pub succeeded: u32,
    pub failed: u32,
    pub completed_indexes: String,
    pub failed_indexes: Option<String>,
    pub uncounted_terminated_pods: Uncounted,
}

/// Pods that have ended, and join the counters once they have lost their finalizer.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct Uncounted {
    pub succeeded: Vec<Uid>,
    pub failed: Vec<Uid>,
}

impl<Rule> Policy<Rule> {
    /// The rules with their positions, which messages quote.
    pub fn numbered(&self) -> impl Iterator<Item = (usize, &Rule)> {
        self.rules.iter().flatten().enumerate()
    }
}

impl JobStatus {
    /// The condition of this type, if it holds.
    pub fn holding(&self, name: &str) -> Option<&WorkloadCondition> {
        self.conditions.iter().find(|condition| condition.name == name && condition.status == Truth::True)
    }

    /// The `Complete` or `Failed` condition, once the Job has finished.
    pub fn ending(&self) -> Option<&WorkloadCondition> {
        self.holding(Job::COMPLETE).or_else(|| self.holding(Job::FAILED))
    }
}

impl Job {
    // The types of its conditions.
    pub const COMPLETE: &str = "Complete";
    pub const FAILED: &str = "Failed";
    pub const SUCCESS_CRITERIA_MET: &str = "SuccessCriteriaMet";
    pub const FAILURE_TARGET: &str = "FailureTarget";
    pub const SUSPENDED: &str = "Suspended";

    pub fn is_finished(&self) -> bool {
        self.status.ending().is_some()
    }

    /// Whether `managedBy` leaves the Job and its pods to some other controller.
    pub fn is_managed_elsewhere(&self) -> bool {
        self.spec.managed_by.as_ref().is_some_and(|manager| manager != BUILT_IN_MANAGER)
    }

    /// How many indexes there are, if the Job is Indexed.
    pub fn index_count(&self) -> Option<u32> {
        self.spec.completions.filter(|_| self.spec.completion_mode == CompletionMode::Indexed)
    }

    /// Whether a terminating pod keeps its place until it has ended, rather than counting as failed at once.
    pub fn waits_for_terminating_pods(&self) -> bool {
        self.spec.pod_replacement_policy == "Failed" || self.spec.pod_failure_policy.is_some()
    }
}
