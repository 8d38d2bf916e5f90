//! Whether a Job has succeeded or failed. The outcome is stored as a condition before any pod is stopped for it, and
//! never changes afterwards.

use jiff::{SignedDuration, Timestamp};
use shoal_runtime::{
    Text,
    kinds::{Job, Phase, Pod, RestartPolicy},
};

use super::{
    policy,
    state::{SyncState, has_failed},
};

const POD_FAILURE_POLICY: &str = "PodFailurePolicy";
const BACKOFF_LIMIT_EXCEEDED: &str = "BackoffLimitExceeded";
const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";
const MAX_FAILED_INDEXES_EXCEEDED: &str = "MaxFailedIndexesExceeded";
const FAILED_INDEXES: &str = "FailedIndexes";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Success,
    Failure,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FinishedCondition {
    pub outcome: Outcome,
    pub reason: Text,
    pub message: Text,
}

impl Outcome {
    /// The condition that announces the outcome while pods are still to be stopped.
    pub fn interim_condition(self) -> &'static str {
        match self {
            Self::Success => Job::SUCCESS_CRITERIA_MET,
            Self::Failure => Job::FAILURE_TARGET,
        }
    }

    pub fn final_condition(self) -> &'static str {
        match self {
            Self::Success => Job::COMPLETE,
            Self::Failure => Job::FAILED,
        }
    }

    fn because(self, reason: &str, message: impl Into<Text>) -> Option<FinishedCondition> {
        Some(FinishedCondition { outcome: self, reason: reason.into(), message: message.into() })
    }
}

impl FinishedCondition {
    /// Several may apply at once. The order is stock's.
    pub fn of(state: &SyncState, now: Timestamp) -> Option<Self> {
        let stored = [Outcome::Success, Outcome::Failure].into_iter().find_map(|outcome| {
            let condition = state.job.status.holding(outcome.interim_condition())?;
            outcome.because(&condition.reason, condition.message.clone())
        });
        stored.or_else(|| failure(state, now)).or_else(|| success(state))
    }
}

/// The reason for a failed Job's Event. Someone else may have stored the condition, with a reason of their own.
pub(super) fn known_reason(reason: &str) -> &'static str {
    let known =
        [POD_FAILURE_POLICY, BACKOFF_LIMIT_EXCEEDED, DEADLINE_EXCEEDED, MAX_FAILED_INDEXES_EXCEEDED, FAILED_INDEXES];
    known.into_iter().find(|known| *known == reason).unwrap_or(Job::FAILED)
}

/// When the Job's time is up. The clock stands still while it is suspended, and starts afresh when it is resumed.
pub(super) fn deadline(job: &Job, now: Timestamp) -> Option<Timestamp> {
    let allowed = job.spec.active_deadline_seconds.filter(|_| !job.spec.suspend)?;
    let start = job.status.start_time.filter(|_| job.status.holding(Job::SUSPENDED).is_none());
    start.unwrap_or(now).checked_add(SignedDuration::from_secs(allowed)).ok()
}

fn failure(state: &SyncState, now: Timestamp) -> Option<FinishedCondition> {
    let (job, failed_indexes) = (state.job, state.failed_indexes.len());
    let mut failed_pods = state.tracked.iter().filter(|pod| has_failed(job, pod));
    let restarts: u64 = state.active.iter().chain(&state.terminating).map(|pod| restarts_in_place(pod)).sum();

    if let Some(message) = failed_pods.find_map(|pod| policy::fatal_failure(job, pod)) {
        Outcome::Failure.because(POD_FAILURE_POLICY, message)
    } else if state.failed > job.spec.backoff_limit || restarts >= job.spec.backoff_limit.max(1).into() {
        Outcome::Failure.because(BACKOFF_LIMIT_EXCEEDED, "Job has reached the specified backoff limit")
    } else if deadline(job, now).is_some_and(|deadline| deadline <= now) {
        Outcome::Failure.because(DEADLINE_EXCEEDED, "Job was active longer than specified deadline")
    } else if job.spec.max_failed_indexes.is_some_and(|most| failed_indexes > most) {
        let message = "Job has exceeded the specified maximal number of failed indexes";
        Outcome::Failure.because(MAX_FAILED_INDEXES_EXCEEDED, message)
    } else if failed_indexes > 0 && Some(failed_indexes + state.succeeded) >= job.index_count() {
        Outcome::Failure.because(FAILED_INDEXES, "Job has failed indexes")
    } else {
        None
    }
}

fn success(state: &SyncState) -> Option<FinishedCondition> {
    if let Some(position) = policy::success_rule_met(state.job, &state.completed_indexes) {
        Outcome::Success.because("SuccessPolicy", format!("Matched rules at index {position}"))
    } else if state.active.is_empty() && state.succeeded >= state.job.spec.completions.unwrap_or(1) {
        Outcome::Success.because("CompletionsReached", "Reached expected number of succeeded pods")
    } else {
        None
    }
}

/// A pod that restarts its containers never fails, so its restarts count against the back-off limit instead.
fn restarts_in_place(pod: &Pod) -> u64 {
    if pod.restart_policy != RestartPolicy::OnFailure || pod.phase == Phase::Unknown {
        return 0;
    }
    pod.containers.iter().chain(&pod.init_containers).map(|it| u64::try_from(it.restart_count).unwrap_or(0)).sum()
}
