//! Where a Job stands: its stored status, together with the pods that the status does not reflect yet.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use shoal_runtime::{
    Truth, Uid,
    kinds::{FailureAction, Job, Phase, Pod, WorkloadCondition},
};
use shoal_seams::{HashMap, HashSet};

use super::{
    indexed::{FailureCounts, index_of},
    indexes::Indexes,
    policy,
};

/// Keeps a pod in storage until the Job's status has its outcome.
pub(super) const FINALIZER: &str = "batch.kubernetes.io/job-tracking";

pub(super) fn is_tracked(pod: &Pod) -> bool {
    pod.meta.has_finalizer(FINALIZER)
}

/// When a pod ended, by the best evidence that it has. The order is that of stock's `getFinishedTime`.
pub(super) fn end_time(pod: &Pod) -> Timestamp {
    let mut containers = pod.containers.iter().chain(pod.sidecars());
    let all_exited = containers.try_fold(None, |latest, container| Some(latest.max(Some(container.exit?.at?))));
    let unready = || pod.condition("Ready").filter(|ready| ready.status == Truth::False)?.since;
    let grace = SignedDuration::from_secs(pod.meta.deletion_grace_period_seconds.unwrap_or(0));
    let deleted = || pod.meta.deletion_timestamp?.checked_sub(grace).ok();
    all_exited.flatten().or_else(unready).or_else(deleted).or(pod.meta.creation_timestamp).unwrap_or_default()
}

/// A deleted pod may never reach a final phase, so it has failed already unless the Job says to wait for it.
pub(super) fn has_failed(job: &Job, pod: &Pod) -> bool {
    if pod.meta.is_terminating() && job.status.holding(Job::SUCCESS_CRITERIA_MET).is_some() {
        // The Job has stopped it, having no more need of it.
        return false;
    }
    pod.phase == Phase::Failed
        || (pod.meta.is_terminating() && pod.phase != Phase::Succeeded && !job.waits_for_terminating_pods())
}

pub(super) struct SyncState<'a> {
    pub job: &'a Job,
    pub pods: &'a [Arc<Pod>],
    pub active: Vec<&'a Pod>,
    /// Deleted, and not yet ended.
    pub terminating: Vec<&'a Pod>,
    /// The pods that bear the finalizer.
    pub tracked: Vec<&'a Pod>,
    /// The pods in `status.uncountedTerminatedPods`.
    recorded: HashSet<&'a Uid>,
    /// What the counters will be once all that has happened is counted.
    pub succeeded: u32,
    pub failed: u32,
    pub completed_indexes: Indexes,
    pub failed_indexes: Indexes,
    /// With a back-off limit per index: the failed pod of each index that awaits a replacement. It alone knows the
    /// index's failure count, so it keeps its finalizer until the replacement has taken that over.
    pub awaiting_replacement: HashMap<u32, &'a Pod>,
}

impl<'a> SyncState<'a> {
    pub fn new(job: &'a Job, pods: &'a [Arc<Pod>]) -> Self {
        let those = |pick: fn(&Pod) -> bool| pods.iter().map(Arc::as_ref).filter(|pod| pick(pod)).collect();
        let uncounted = &job.status.uncounted_terminated_pods;
        let mut state = Self {
            job,
            pods,
            active: those(Pod::is_active),
            terminating: those(|pod| pod.meta.is_terminating() && !pod.is_finished()),
            tracked: those(is_tracked),
            recorded: uncounted.succeeded.iter().chain(&uncounted.failed).collect(),
            succeeded: job.status.succeeded + uncounted.succeeded.len() as u32,
            failed: job.status.failed + uncounted.failed.len() as u32,
            completed_indexes: Indexes::default(),
            failed_indexes: Indexes::default(),
            awaiting_replacement: HashMap::default(),
        };
        state.succeeded += state.unrecorded().filter(|pod| pod.phase == Phase::Succeeded).count() as u32;
        state.failed +=
            state.unrecorded().filter(|pod| has_failed(job, pod) && state.failure_counts(pod)).count() as u32;
        if let Some(count) = job.index_count() {
            state.settle_indexes(count);
        }
        state
    }

    /// Whether no manager has begun the Job. Each of these signs can disappear again, so all are checked.
    pub fn is_new(&self) -> bool {
        let status = &self.job.status;
        self.pods.is_empty()
            && status.start_time.is_none()
            && (status.succeeded, status.failed) == (0, 0)
            && WorkloadCondition::find(&status.conditions, Job::SUSPENDED).is_none()
    }

    pub fn is_recorded(&self, pod: &Pod) -> bool {
        self.recorded.contains(&pod.meta.uid)
    }

    /// Whether this pod's failure would add to `status.failed`.
    pub fn failure_counts(&self, pod: &Pod) -> bool {
        let belongs = self.job.index_count().is_none() || index_of(self.job, pod).is_some();
        belongs && policy::action(self.job, pod) != FailureAction::Ignore
    }

    pub fn awaits_replacement(&self, pod: &Pod) -> bool {
        let last = index_of(self.job, pod).and_then(|index| self.awaiting_replacement.get(&index));
        last.is_some_and(|last| last.meta.uid == pod.meta.uid)
    }

    fn unrecorded(&self) -> impl Iterator<Item = &'a Pod> {
        self.tracked.iter().copied().filter(|pod| !self.is_recorded(pod))
    }

    /// The API server refuses an index that is both completed and failed, so its first outcome stands.
    fn settle_indexes(&mut self, count: u32) {
        let job = self.job;
        let failed_before = Indexes::parse(job.status.failed_indexes.as_deref().unwrap_or_default(), count);
        let successes =
            self.unrecorded().filter(|pod| pod.phase == Phase::Succeeded).filter_map(|pod| index_of(job, pod));
        self.completed_indexes = Indexes::parse(&job.status.completed_indexes, count)
            .with(successes.filter(|&index| !failed_before.contains(index)));
        self.succeeded = self.completed_indexes.len();

        let Some(limit) = job.spec.backoff_limit_per_index else { return };
        let failures = (self.tracked.iter().copied().filter(|pod| has_failed(job, pod)))
            .filter_map(|pod| Some((index_of(job, pod)?, pod)))
            .filter(|&(index, _)| !self.completed_indexes.contains(index));
        let is_final = |pod| match policy::action(job, pod) {
            FailureAction::FailIndex => true,
            FailureAction::Ignore => false,
            _ => FailureCounts::before(pod).counted >= limit,
        };
        self.failed_indexes =
            failed_before.with(failures.clone().filter(|(_, pod)| is_final(pod)).map(|(index, _)| index));

        let taken = self.failed_indexes.with(self.active.iter().filter_map(|pod| index_of(job, pod)));
        let mut waiting: Vec<_> = failures.filter(|&(index, _)| !taken.contains(index)).collect();
        // Of one index's pods, the map keeps the last.
        waiting.sort_by_cached_key(|(_, pod)| (FailureCounts::before(pod).total(), end_time(pod)));
        self.awaiting_replacement = waiting.into_iter().collect();
    }
}
