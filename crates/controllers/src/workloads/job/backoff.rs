//! How long a Job waits after a failure before it creates another pod.
//!
//! The wait follows from the pods, so it survives a handoff. Only a failed pod that has since been deleted, as by an
//! eviction, has to be remembered: forgetting one merely shortens a wait, as a restart of stock does.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use shoal_runtime::{Context, Memory, ObjectKey, Uid, kinds::Phase};

use super::state::{SyncState, end_time, has_failed, is_tracked};

/// Stock's waits: ten seconds, doubling up to ten minutes.
const FIRST_WAIT: SignedDuration = SignedDuration::from_secs(10);
const MAX_WAIT: SignedDuration = SignedDuration::from_mins(10);

/// This many failures in a row reach the longest wait.
const MAX_STREAK: u32 = 7;

/// When a pod may be created after `failures` in a row, of which the last was at `last`.
pub(super) fn retry_time(failures: u32, last: Timestamp) -> Timestamp {
    let wait = MAX_WAIT.min(FIRST_WAIT * (1 << (failures.clamp(1, MAX_STREAK) - 1)));
    last.checked_add(wait).unwrap_or(Timestamp::MAX)
}

/// A Job's failures since its last success, the latest first.
#[derive(Clone, Debug, Default)]
pub(super) struct BackoffRecord {
    last_success: Option<Timestamp>,
    failures: Vec<(Timestamp, Uid)>,
}

impl BackoffRecord {
    pub fn retry_time(&self) -> Option<Timestamp> {
        self.failures.first().map(|&(last, _)| retry_time(self.failures.len() as u32, last))
    }

    pub fn updated(mut self, SyncState { job, pods, .. }: &SyncState) -> Self {
        let successes = pods.iter().filter(|pod| pod.phase == Phase::Succeeded);
        self.last_success = self.last_success.max(successes.map(|pod| end_time(pod)).max());
        // When the Job itself deletes a pod, it removes the finalizer first. Such a pod does not count as a failure.
        let new_failures: Vec<_> = (pods.iter())
            .filter(|pod| has_failed(job, pod) && (is_tracked(pod) || !pod.meta.is_terminating()))
            .filter(|pod| self.failures.iter().all(|(_, uid)| *uid != pod.meta.uid))
            .map(|pod| (end_time(pod), pod.meta.uid.clone()))
            .collect();
        self.failures.extend(new_failures);
        self.failures.retain(|&(time, _)| Some(time) > self.last_success);
        self.failures.sort_unstable_by(|a, b| b.cmp(a));
        self.failures.truncate(MAX_STREAK as usize);
        self
    }
}

/// The record of each Job that has failures.
#[derive(Default)]
pub(super) struct BackoffStore(Memory<BackoffRecord>);

impl BackoffStore {
    /// Brings a Job's record up to date, and returns when it lets a pod be created.
    pub fn retry_time(&self, state: &SyncState, cx: &Context) -> Option<Timestamp> {
        let job = &state.job.meta;
        let backoff_record = self.0.recall(job).map(Arc::unwrap_or_clone).unwrap_or_default().updated(state);
        let time = backoff_record.retry_time();
        match time {
            Some(_) => self.0.keep(cx, job, backoff_record),
            None => self.forget(&job.key()),
        }
        time
    }

    pub fn forget(&self, job: &ObjectKey) {
        self.0.forget(job);
    }
}
