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
    policy,
    roster::{Roster, has_failed},
    verdict::{Outcome, Verdict},
};
use crate::settings::{Features, Gate};

/// Stock's bound, which keeps the recorded UIDs under 20 kB.
const MOST_UNCOUNTED: usize = 500;

pub(super) struct Ledger<'a> {
    pub status: JobStatus,
    /// The pods whose finalizer may go once `status` is stored.
    pub settled: Vec<&'a Pod>,
    /// The failures that this step deals with by a rule of the pod failure policy.
    pub ruled: Vec<(&'a Uid, FailureAction)>,
}

impl<'a> Ledger<'a> {
    pub fn new(roster: &Roster<'a>, verdict: Option<&Verdict>, features: Features, now: Timestamp) -> Self {
        let job = roster.job;
        let mut ledger = Self { status: job.status.clone(), settled: Vec::new(), ruled: Vec::new() };
        ledger.describe(roster);
        let tracked: HashSet<_> = roster.tracked.iter().map(|pod| &pod.meta.uid).collect();
        ledger.count(|uid| !tracked.contains(uid));
        if !job.spec.suspend {
            ledger.status.start_time.get_or_insert(now);
        }

        let outcome = verdict.map(|verdict| verdict.outcome);
        match verdict {
            Some(verdict) if roster.active.is_empty() && roster.terminating.is_empty() => {
                ledger.record(roster, outcome, usize::MAX);
                ledger.finish(verdict, now);
            }
            Some(verdict) => {
                ledger.record(roster, outcome, MOST_UNCOUNTED);
                ledger.announce(verdict.outcome.interim_condition(), verdict, now);
            }
            None => {
                ledger.record(roster, outcome, MOST_UNCOUNTED);
                ledger.follow_suspension(job, features, now);
            }
        }
        if job.index_count().is_some() {
            ledger.status.succeeded = roster.succeeded;
        }
        ledger
    }

    fn describe(&mut self, roster: &Roster) {
        let status = &mut self.status;
        status.active = roster.active.len() as u32;
        status.ready = Some(roster.active.iter().filter(|pod| pod.is_ready()).count() as u32);
        status.terminating = Some(roster.terminating.len() as u32);
        status.completed_indexes = roster.completed_indexes.to_string();
        status.failed_indexes = roster.job.spec.backoff_limit_per_index.map(|_| roster.failed_indexes.to_string());
    }

    /// Exchanges the chosen UIDs for counts.
    fn count(&mut self, choose: impl Fn(&Uid) -> bool) {
        let JobStatus { uncounted_terminated_pods: uncounted, succeeded, failed, .. } = &mut self.status;
        for (uids, counter) in [(&mut uncounted.succeeded, succeeded), (&mut uncounted.failed, failed)] {
            *counter += uids.extract_if(.., |uid| choose(uid)).count() as u32;
        }
    }

    /// Records the pods whose outcome is known, for as long as fewer than `room` are uncounted.
    fn record(&mut self, roster: &Roster<'a>, outcome: Option<Outcome>, room: usize) {
        let (job, uncounted) = (roster.job, &mut self.status.uncounted_terminated_pods);
        let is_over = outcome.is_some() || job.meta.is_terminating();
        for &pod in &roster.tracked {
            let is_full = uncounted.succeeded.len() + uncounted.failed.len() >= room;
            // A failed Job's remaining pods fail with it.
            let failed = outcome == Some(Outcome::Failure) || has_failed(job, pod);
            let list = match pod.phase {
                _ if roster.is_recorded(pod) => None,
                Phase::Succeeded => job.index_count().is_none().then_some(&mut uncounted.succeeded),
                _ if !is_over && (!failed || roster.awaits_replacement(pod)) => continue,
                _ => (failed && roster.failure_counts(pod)).then_some(&mut uncounted.failed),
            };
            match list {
                Some(_) if is_full => continue,
                Some(list) => list.push(pod.meta.uid.clone()),
                None => {}
            }
            self.settled.push(pod);
            if failed && pod.phase != Phase::Succeeded && !roster.is_recorded(pod) {
                self.ruled.extend(policy::matched_action(job, pod).map(|action| (&pod.meta.uid, action)));
            }
        }
    }

    fn finish(&mut self, verdict: &Verdict, now: Timestamp) {
        self.count(|_| true);
        self.settled.clear();
        self.announce(verdict.outcome.interim_condition(), verdict, now);
        self.announce(verdict.outcome.final_condition(), verdict, now);
        // The server wants a start, and no end before it, though another machine's clock may have set it.
        let start = *self.status.start_time.get_or_insert(now);
        self.status.completion_time = (verdict.outcome == Outcome::Success).then_some(now.max(start));
    }

    fn announce(&mut self, name: &str, verdict: &Verdict, now: Timestamp) {
        if self.status.holding(name).is_none() {
            self.set_condition(name, Truth::True, &verdict.reason, &verdict.message, now);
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
