//! Stock's stable and beta metrics of Jobs.

use std::{sync::LazyLock, time::Duration};

use shoal_runtime::{
    Change, Result,
    kinds::{CompletionMode, FailureAction, Job, JobStatus, Pod},
    metrics::{HistogramVec, IntCounterVec, counters, doubling, histograms},
};
use smol_str::ToSmolStr;

use super::{pod_changes::PodChanges, state::is_tracked};

const SYNC_LABELS: &[&str] = &["completion_mode", "result", "action"];

static SYNCS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counters("job_controller_job_syncs_total", "[STABLE] Reconciles of running Jobs.", SYNC_LABELS));
static SYNC_SECONDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let buckets = doubling(0.004, 15);
    histograms("job_controller_job_sync_duration_seconds", "[STABLE] How long they took.", SYNC_LABELS, &buckets)
});
static JOBS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters(
        "job_controller_jobs_finished_total",
        "[STABLE] Jobs that finished.",
        &["completion_mode", "result", "reason"],
    )
});
static PODS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counters(
        "job_controller_job_pods_finished_total",
        "[STABLE] Pods that a Job has counted.",
        &["completion_mode", "result"],
    )
});
static FAILURES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "[BETA] Failed pods that matched a rule of a pod failure policy.";
    counters("job_controller_pod_failures_handled_by_failure_policy_total", help, &["action"])
});
static FINALIZERS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "[BETA] Pods that ended with the tracking finalizer, and those of them that lost it.";
    counters("job_controller_terminated_pods_tracking_finalizer_total", help, &["event"])
});

/// What a reconcile sets out to do.
#[derive(Clone, Copy, derive_more::Display)]
#[display(rename_all = "snake_case")]
pub(super) enum Action {
    Tracking,
    PodsCreated,
    PodsDeleted,
}

impl Action {
    pub fn of(pod_changes: &PodChanges) -> Self {
        match (pod_changes.surplus.is_empty(), pod_changes.to_create.is_empty()) {
            (false, _) => Self::PodsDeleted,
            (true, false) => Self::PodsCreated,
            (true, true) => Self::Tracking,
        }
    }
}

pub(super) fn reconciled(job: &Job, action: Action, result: &Result, took: Duration) {
    let result = if result.as_ref().is_err_and(|it| it.is_failure()) { "error" } else { "success" };
    let action = action.to_smolstr();
    let labels = [mode(job), result, action.as_str()];
    SYNCS.with_label_values(&labels).inc();
    SYNC_SECONDS.with_label_values(&labels).observe(took.as_secs_f64());
}

/// Counts the change from the Job's status to the `stored` one.
pub(super) fn progressed(job: &Job, stored: &JobStatus) {
    let (mode, before) = (mode(job), &job.status);
    for (result, now, then) in
        [("succeeded", stored.succeeded, before.succeeded), ("failed", stored.failed, before.failed)]
    {
        PODS.with_label_values(&[mode, result]).inc_by(now.saturating_sub(then).into());
    }
    if let Some(ending) = stored.ending() {
        let result = if ending.name == Job::COMPLETE { "succeeded" } else { "failed" };
        JOBS.with_label_values(&[mode, result, ending.reason.as_str()]).inc();
    }
}

pub(super) fn failure_handled(action: FailureAction) {
    if action != FailureAction::Unknown {
        FAILURES.with_label_values(&[format!("{action:?}")]).inc();
    }
}

/// Counts a pod that begins or ceases to wait for its Job to count it, if that pod `is_served` here.
pub(super) fn pod_changed(change: Change<&Pod>, is_served: impl FnOnce() -> bool) {
    let waits = |pod: &Pod| pod.is_finished() && is_tracked(pod);
    let event = match (change.before().is_some_and(waits), change.after().is_some_and(waits)) {
        // The shard's former owner has counted it.
        _ if matches!(change, Change::Existing(_)) => return,
        (false, true) => "add",
        (true, false) => "delete",
        _ => return,
    };
    if is_served() {
        FINALIZERS.with_label_values(&[event]).inc();
    }
}

fn mode(job: &Job) -> &'static str {
    if job.spec.completion_mode == CompletionMode::Indexed { "Indexed" } else { "NonIndexed" }
}
