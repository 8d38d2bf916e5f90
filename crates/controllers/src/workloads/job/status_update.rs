//! A Job's next status, which counts each pod exactly once wherever a reconcile is cut short.
//!
//! A pod that has ended is first recorded by its UID, or its index. Then it loses its finalizer, and then the UID is
//! exchanged for a count. Each step needs only what the one before it stored. A finished Job is never counted again,
//! so the write that finishes it counts the last pods at once, and leaves their finalizers to [`super::orphans`].

use jiff::Timestamp;
use shoal_runtime::{
    Truth, Uid,
    kinds::{FailureAction, Job, JobStatus, Phase, Pod, WorkloadCondition},
};
use shoal_seams::HashSet;

use super::{
    finished_condition::{FinishedCondition, Outcome},
    policy,
    state::{SyncState, has_failed},
};
use crate::settings::{Features, Gate};

/// Stock's bound, which keeps the recorded UIDs under 20 kB.
const MAX_UNCOUNTED: usize = 500;

pub(super) struct StatusUpdate<'a> {
    pub status: JobStatus,
    /// The pods whose finalizer may go once `status` is stored.
    pub settled: Vec<&'a Pod>,
    /// The failures that this step deals with by a rule of the pod failure policy.
    pub ruled: Vec<(&'a Uid, FailureAction)>,
}

impl<'a> StatusUpdate<'a> {
    pub fn new(
        state: &SyncState<'a>,
        finished_condition: Option<&FinishedCondition>,
        features: Features,
        now: Timestamp,
    ) -> Self {
        let job = state.job;
        let mut status_update = Self { status: job.status.clone(), settled: Vec::new(), ruled: Vec::new() };
        status_update.describe(state);
        let tracked: HashSet<_> = state.tracked.iter().map(|pod| &pod.meta.uid).collect();
        status_update.count(|uid| !tracked.contains(uid));
        if !job.spec.suspend {
            status_update.status.start_time.get_or_insert(now);
        }

        let outcome = finished_condition.map(|finished_condition| finished_condition.outcome);
        match finished_condition {
            Some(finished_condition) if state.active.is_empty() && state.terminating.is_empty() => {
                status_update.record(state, outcome, usize::MAX);
                status_update.finish(finished_condition, now);
            }
            Some(finished_condition) => {
                status_update.record(state, outcome, MAX_UNCOUNTED);
                status_update.announce(finished_condition.outcome.interim_condition(), finished_condition, now);
            }
            None => {
                status_update.record(state, outcome, MAX_UNCOUNTED);
                status_update.follow_suspension(job, features, now);
            }
        }
        if job.index_count().is_some() {
            status_update.status.succeeded = state.succeeded;
        }
        status_update
    }

    fn describe(&mut self, state: &SyncState) {
        let status = &mut self.status;
        status.active = state.active.len() as u32;
        status.ready = Some(state.active.iter().filter(|pod| pod.is_ready()).count() as u32);
        status.terminating = Some(state.terminating.len() as u32);
        status.completed_indexes = state.completed_indexes.to_string();
        status.failed_indexes = state.job.spec.backoff_limit_per_index.map(|_| state.failed_indexes.to_string());
    }

    /// Exchanges the chosen UIDs for counts.
    fn count(&mut self, choose: impl Fn(&Uid) -> bool) {
        let JobStatus { uncounted_terminated_pods: uncounted, succeeded, failed, .. } = &mut self.status;
        for (uids, counter) in [(&mut uncounted.succeeded, succeeded), (&mut uncounted.failed, failed)] {
            *counter += uids.extract_if(.., |uid| choose(uid)).count() as u32;
        }
    }

    /// Records the pods whose outcome is known, for as long as fewer than `room` are uncounted.
    fn record(&mut self, state: &SyncState<'a>, outcome: Option<Outcome>, room: usize) {
        let (job, uncounted) = (state.job, &mut self.status.uncounted_terminated_pods);
        let is_over = outcome.is_some() || job.meta.is_terminating();
        for &pod in &state.tracked {
            let is_full = uncounted.succeeded.len() + uncounted.failed.len() >= room;
            // A failed Job's remaining pods fail with it.
            let failed = outcome == Some(Outcome::Failure) || has_failed(job, pod);
            let list = match pod.phase {
                _ if state.is_recorded(pod) => None,
                Phase::Succeeded => job.index_count().is_none().then_some(&mut uncounted.succeeded),
                _ if !is_over && (!failed || state.awaits_replacement(pod)) => continue,
                _ => (failed && state.failure_counts(pod)).then_some(&mut uncounted.failed),
            };
            match list {
                Some(_) if is_full => continue,
                Some(list) => list.push(pod.meta.uid.clone()),
                None => {}
            }
            self.settled.push(pod);
            if failed && pod.phase != Phase::Succeeded && !state.is_recorded(pod) {
                self.ruled.extend(policy::matched_action(job, pod).map(|action| (&pod.meta.uid, action)));
            }
        }
    }

    fn finish(&mut self, finished_condition: &FinishedCondition, now: Timestamp) {
        self.count(|_| true);
        self.settled.clear();
        self.announce(finished_condition.outcome.interim_condition(), finished_condition, now);
        self.announce(finished_condition.outcome.final_condition(), finished_condition, now);
        // The server wants a start, and no end before it, though another machine's clock may have set it.
        let start = *self.status.start_time.get_or_insert(now);
        self.status.completion_time = (finished_condition.outcome == Outcome::Success).then_some(now.max(start));
    }

    fn announce(&mut self, name: &str, finished_condition: &FinishedCondition, now: Timestamp) {
        if self.status.holding(name).is_none() {
            self.set_condition(name, Truth::True, &finished_condition.reason, &finished_condition.message, now);
        }
    }

    fn follow_suspension(&mut self, job: &Job, features: Features, now: Timestamp) {
        match (job.spec.suspend, job.status.holding(Job::SUSPENDED)) {
            _ if job.meta.is_terminating() => {}
            (true, None) => {
                self.set_condition(Job::SUSPENDED, Truth::True, "JobSuspended", "Job suspended", now);
                if features.has(Gate::MutableSchedulingDirectivesForSuspendedJobs) {
                    self.status.start_time = None;
                }
            }
            (false, Some(_)) => {
                self.set_condition(Job::SUSPENDED, Truth::False, "JobResumed", "Job resumed", now);
                self.status.start_time = Some(now);
            }
            _ => {}
        }
    }

    fn set_condition(&mut self, name: &str, status: Truth, reason: &str, message: &str, now: Timestamp) {
        let mut condition = WorkloadCondition::new(name, status, reason, message, now);
        condition.last_probe_time = condition.last_transition_time;
        match self.status.conditions.iter_mut().find(|existing| existing.name == name) {
            Some(existing) => *existing = condition,
            None => self.status.conditions.push(condition),
        }
    }
}
