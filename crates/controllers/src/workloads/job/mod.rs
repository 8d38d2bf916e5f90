//! Runs a Job's pods until enough have succeeded, or too many have failed.
//!
//! Each reconcile takes one step from what is stored, and its own writes trigger the next. A [`Roster`] says where
//! the Job stands, a [`Verdict`] whether it is over, [`Staffing`] which pods to add or remove, and a [`Ledger`] what
//! the status becomes.

mod backoff;
mod gang;
mod indexed;
mod indexes;
mod ledger;
mod metrics;
mod orphans;
mod policy;
mod roster;
mod staffing;
#[cfg(test)]
mod tests;
mod verdict;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, EventType, ObjectKey, Registration, Resource, Result, Scope, Selector, Text,
    kinds::{CompletionMode, FailureAction, Job, JobStatus, Pod},
};
use shoal_seams::Instant;
use shoal_sharding::Class;

use self::{
    backoff::Streaks,
    gang::Gangs,
    indexed::Assignment,
    ledger::Ledger,
    metrics::Action,
    roster::{FINALIZER, Roster, is_tracked},
    staffing::{BATCH, Staffing},
    verdict::Verdict,
};
use super::{
    Workload, claim,
    new_pod::NewPod,
    pod_control::{PodControl, delete_pods},
};
use crate::{
    Settings,
    settings::{Features, Gate},
};

/// How many finalizers one reconcile removes at a time. The runtime's own limit on requests is seldom higher.
const CONCURRENT_REMOVALS: usize = 64;

pub(crate) fn register(settings: &Settings) -> Registration {
    let features = settings.features;
    let remit = Remit { honours_managed_by: features.has(Gate::JobManagedBy) };
    let jobs = Registration::new(move |setup| {
        let jobs = setup.watch(move |change: Change<&Job>, keys| {
            keys.add_all(change.versions().find(|job| remit.runs(job)).map(|job| job.meta.key()));
        });
        let owners = jobs.clone();
        let pods = setup.watch(move |change: Change<&Pod>, keys| claim::wake_owners(change, keys, &owners));
        let gangs = features.has(Gate::WorkloadWithJob).then(|| Gangs::new(setup));
        Jobs { features, gangs, remit, jobs, control: PodControl::new(pods.clone()), pods, streaks: Streaks::default() }
    });
    jobs.and(orphans::register(remit))
}

impl Workload for Job {
    const CHILD_FINALIZER: Option<&'static str> = Some(FINALIZER);

    fn selector(&self) -> &Selector {
        &self.spec.selector
    }

    fn can_use(&self, pod: &Pod) -> bool {
        is_tracked(pod)
    }
}

/// Which Jobs are this controller's.
#[derive(Clone, Copy)]
struct Remit {
    honours_managed_by: bool,
}

impl Remit {
    fn covers(self, job: &Job) -> bool {
        !(self.honours_managed_by && job.is_managed_elsewhere())
    }

    fn runs(self, job: &Job) -> bool {
        self.covers(job) && !job.is_finished()
    }

    fn has_finished(self, job: &Job) -> bool {
        self.covers(job) && job.is_finished()
    }
}

struct Jobs {
    features: Features,
    remit: Remit,
    jobs: Cache<Job>,
    pods: Cache<Pod>,
    control: PodControl,
    streaks: Streaks,
    gangs: Option<Gangs>,
}

impl Controller for Jobs {
    const NAME: &'static str = "job";
    const ACCOUNT: Option<&'static str> = Some("job-controller");
    const SCOPE: Scope = Scope::Slot(Class::Job);
    const LONGEST_RETRY: Duration = Duration::from_secs(60);
    type Key = ObjectKey;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(job) = self.jobs.get(key).filter(|job| self.remit.runs(job)) else {
            self.control.forget(key);
            self.streaks.forget(key);
            return Ok(());
        };
        if job.spec.completion_mode == CompletionMode::Unknown {
            let message = "Skipped Job sync because completion mode is unknown";
            cx.event(Job::KIND, &job.meta, EventType::Warning, "UnknownCompletionMode", message);
            return Ok(());
        }
        let (started, mut action) = (Instant::now(), Action::Tracking);
        let result = self.step(&job, &mut action, cx).await;
        metrics::reconciled(&job, action, &result, started.elapsed());
        result
    }
}

impl Jobs {
    async fn step(&self, job: &Job, action: &mut Action, cx: &Context) -> Result {
        let (pods, now) = (self.claim(job, cx).await?, cx.now());
        let roster = Roster::new(job, &pods);
        if job.meta.is_terminating() || Verdict::of(&roster, now).is_some() {
            return self.account(&roster, now, cx).await;
        }

        let mut staffing = Staffing::new(&roster, self.streaks.retry_time(&roster, cx), now);
        let (group, grouped) = match self.group(&roster, cx).await {
            Ok(group) => (group, Ok(())),
            // With a status it would no longer be new, and would run with no group.
            Err(error) if roster.is_new() => return Err(error),
            Err(error) => {
                staffing.openings.clear();
                (None, Err(error))
            }
        };
        *action = Action::of(&staffing);
        staffing.retry_at.into_iter().chain(verdict::deadline(job, now)).for_each(|time| cx.wake_at(time));
        if staffing.surplus.is_empty() && staffing.openings.is_empty() {
            return self.account(&roster, now, cx).await.and(grouped);
        }
        // A refused pod must not keep the others from being counted.
        let staffed = self.staff(job, staffing, group, cx).await;
        let pods = self.claim(job, cx).await?;
        self.account(&Roster::new(job, &pods), now, cx).await.and(staffed).and(grouped)
    }

    async fn claim(&self, job: &Job, cx: &Context) -> Result<Vec<Arc<Pod>>> {
        claim::claim(cx, job, claim::candidates(&self.pods, &job.meta)).await
    }

    /// The PodGroup that new pods join.
    async fn group(&self, roster: &Roster<'_>, cx: &Context) -> Result<Option<Text>> {
        match &self.gangs {
            // Boxed, so that a feature which is off does not add to the size of every reconcile.
            Some(gangs) => Box::pin(gangs.provide(roster, cx)).await,
            None => Ok(None),
        }
    }

    async fn staff(&self, job: &Job, staffing: Staffing<'_>, group: Option<Text>, cx: &Context) -> Result {
        let Staffing { surplus, openings, .. } = staffing;
        if !surplus.is_empty() {
            // The finalizer goes first, or the deletion would count as a failure.
            let (dismissed, untracked) = untrack(cx, &surplus).await;
            return delete_pods(cx, job, &dismissed).await.and(untracked);
        }
        let mut pod = NewPod::from_template(job, &job.spec.template)?;
        if !pod.meta.has_finalizer(FINALIZER) {
            pod.meta.finalizers.push(FINALIZER.into());
        }
        if let Some(group) = group {
            pod.edit_spec(|spec| spec["schedulingGroup"] = json!({"podGroupName": group}))?;
        }
        let fill = |pod, opening: Option<Assignment>| match opening {
            Some(assignment) => assignment.apply(job, pod),
            None => Ok(pod),
        };
        self.control.create(cx, job, &pod, openings, fill).await
    }

    /// Stores the status, and then does what had to wait for that.
    async fn account(&self, roster: &Roster<'_>, now: Timestamp, cx: &Context) -> Result {
        let (job, verdict) = (roster.job, Verdict::of(roster, now));
        let Ledger { status, mut settled, ruled } = Ledger::new(roster, verdict.as_ref(), self.features, now);
        if status != job.status {
            if status.conditions == job.status.conditions && cx.defer() {
                return Ok(());
            }
            cx.api::<Job>().update_status(&job.meta, &status).await?;
            announce(job, &status, cx);
            metrics::progressed(job, &status);
        }
        settled.truncate(BATCH);
        let (released, untracked) = untrack(cx, &settled).await;
        for (uid, action) in ruled {
            // The status has no trace of an ignored failure, so a running Job meets it again while the finalizer stays.
            let recurs = action == FailureAction::Ignore
                && status.ending().is_none()
                && !released.iter().any(|pod| pod.meta.uid == *uid);
            if !recurs {
                metrics::failure_handled(action);
            }
        }
        if verdict.is_some() {
            let active: Vec<_> = roster.pods.iter().filter(|pod| pod.is_active()).cloned().collect();
            delete_pods(cx, job, &active).await?;
        }
        untracked
    }
}

/// Records the Events for the change from the Job's status to `status`.
fn announce(job: &Job, status: &JobStatus, cx: &Context) {
    let event = |event_type, reason, message: &str| cx.event(Job::KIND, &job.meta, event_type, reason, message);
    match [&job.status, status].map(|status| status.holding(Job::SUSPENDED).is_some()) {
        [false, true] => event(EventType::Normal, "Suspended", "Job suspended"),
        [true, false] => event(EventType::Normal, "Resumed", "Job resumed"),
        _ => {}
    }
    if let Some(failed) = status.holding(Job::FAILED) {
        event(EventType::Warning, verdict::known_reason(&failed.reason), &failed.message);
    } else if status.holding(Job::COMPLETE).is_some() {
        if job.spec.completions.is_some_and(|completions| status.succeeded > completions) {
            let message = "Too many succeeded pods running after completion count reached";
            event(EventType::Warning, "TooManySucceededPods", message);
        }
        event(EventType::Normal, "Completed", "Job completed");
    }
}

/// Removes the finalizer from `pods`. Returns those that are then without it, and the gravest error.
///
/// Each removal is conditional on the pod being as it was seen, so none takes an outcome with it.
async fn untrack(cx: &Context, pods: &[&Pod]) -> (Vec<Arc<Pod>>, Result) {
    let (api, mut removals) = (&cx.api::<Pod>(), Vec::with_capacity(pods.len()));
    for &pod in pods {
        removals.push(async move {
            if is_tracked(pod) { api.remove_finalizer(&pod.meta, FINALIZER).await } else { Ok(Arc::new(pod.clone())) }
        });
    }
    let (mut untracked, mut errors) = (Vec::new(), Vec::new());
    let mut removals = stream::iter(removals).buffer_unordered(CONCURRENT_REMOVALS);
    while let Some(result) = removals.next().await {
        match result {
            Ok(pod) => untracked.push(pod),
            Err(error) if error.is_not_found() => {}
            Err(error) => errors.push(error),
        }
    }
    (untracked, errors.into_iter().max_by_key(|error| error.is_failure()).map_or(Ok(()), Err))
}
