//! Runs a Job's pods until enough have succeeded, or too many have failed.
//!
//! Each reconcile takes one step from what is stored, and its own writes trigger the next. A [`SyncState`] says where
//! the Job stands, a [`FinishedCondition`] whether it is over, [`PodChanges`] which pods to add or remove, and a
//! [`StatusUpdate`] what the status becomes.

mod backoff;
mod finished_condition;
mod gang;
mod indexed;
mod indexes;
mod metrics;
mod orphans;
mod pod_changes;
mod policy;
mod state;
mod status_update;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::json;
use shoal_runtime::{
    Cache, Change, Class, Context, Controller, EventType, ObjectKey, Registration, Resource, Result, Scope, Selector,
    Text,
    kinds::{CompletionMode, FailureAction, Job, JobStatus, Pod},
};
use shoal_seams::Instant;

use self::{
    backoff::BackoffStore,
    finished_condition::FinishedCondition,
    gang::Gangs,
    indexed::Assignment,
    metrics::Action,
    pod_changes::{BATCH, PodChanges},
    state::{FINALIZER, SyncState, is_tracked},
    status_update::StatusUpdate,
};
use super::{
    Workload, controller_ref,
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
    let filter = JobFilter { honours_managed_by: features.has(Gate::JobManagedBy) };
    let jobs = Registration::new(move |setup| {
        let jobs = setup.watch(move |change: Change<&Job>, keys| {
            keys.add_all(change.versions().find(|job| filter.runs(job)).map(|job| job.meta.key()));
        });
        let pods = setup.watch_with(&jobs, controller_ref::wake_owners);
        let gangs = features.has(Gate::WorkloadWithJob).then(|| Gangs::new(setup));
        Jobs {
            features,
            gangs,
            filter,
            jobs,
            control: PodControl::new(pods.clone()),
            pods,
            backoff_store: BackoffStore::default(),
        }
    });
    jobs.and(orphans::register(filter))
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
struct JobFilter {
    honours_managed_by: bool,
}

impl JobFilter {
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
    filter: JobFilter,
    jobs: Cache<Job>,
    pods: Cache<Pod>,
    control: PodControl,
    backoff_store: BackoffStore,
    gangs: Option<Gangs>,
}

impl Controller for Jobs {
    const NAME: &'static str = "job";
    const ACCOUNT: Option<&'static str> = Some("job-controller");
    const SCOPE: Scope = Scope::Slot(Class::Job);
    const LONGEST_RETRY: Duration = Duration::from_secs(60);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(job) = self.jobs.get(key).filter(|job| self.filter.runs(job)) else {
            self.control.forget(key);
            self.backoff_store.forget(key);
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
        let state = SyncState::new(job, &pods);
        if job.meta.is_terminating() || FinishedCondition::of(&state, now).is_some() {
            return self.account(&state, now, cx).await;
        }

        let mut pod_changes = PodChanges::new(&state, self.backoff_store.retry_time(&state, cx), now);
        let (group, grouped) = match self.group(&state, cx).await {
            Ok(group) => (group, Ok(())),
            // Only a Job with no status gets a group, so none is written until the group exists.
            Err(error) if state.is_new() => return Err(error),
            Err(error) => {
                pod_changes.to_create.clear();
                (None, Err(error))
            }
        };
        *action = Action::of(&pod_changes);
        pod_changes
            .retry_at
            .into_iter()
            .chain(finished_condition::deadline(job, now))
            .for_each(|time| cx.wake_at(time));
        if pod_changes.surplus.is_empty() && pod_changes.to_create.is_empty() {
            return self.account(&state, now, cx).await.and(grouped);
        }
        // A refused pod must not keep the others from being counted.
        let managed = self.manage_pods(job, pod_changes, group, cx).await;
        let pods = self.claim(job, cx).await?;
        self.account(&SyncState::new(job, &pods), now, cx).await.and(managed).and(grouped)
    }

    async fn claim(&self, job: &Job, cx: &Context) -> Result<Vec<Arc<Pod>>> {
        controller_ref::claim(cx, job, controller_ref::candidates(&self.pods, &job.meta)).await
    }

    /// The PodGroup that new pods join.
    async fn group(&self, state: &SyncState<'_>, cx: &Context) -> Result<Option<Text>> {
        match &self.gangs {
            // Boxed, so that a feature which is off does not add to the size of every reconcile.
            Some(gangs) => Box::pin(gangs.provide(state, cx)).await,
            None => Ok(None),
        }
    }

    async fn manage_pods(&self, job: &Job, pod_changes: PodChanges<'_>, group: Option<Text>, cx: &Context) -> Result {
        let PodChanges { surplus, to_create, .. } = pod_changes;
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
        self.control.create(cx, job, &pod, to_create, fill).await
    }

    /// Stores the status, and then does what had to wait for that.
    async fn account(&self, state: &SyncState<'_>, now: Timestamp, cx: &Context) -> Result {
        let (job, finished_condition) = (state.job, FinishedCondition::of(state, now));
        let StatusUpdate { status, mut settled, ruled } =
            StatusUpdate::new(state, finished_condition.as_ref(), self.features, now);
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
            // The status does not record an ignored failure, so each reconcile sees it again until the pod's finalizer
            // is removed.
            let recurs = action == FailureAction::Ignore
                && status.ending().is_none()
                && !released.iter().any(|pod| pod.meta.uid == *uid);
            if !recurs {
                metrics::failure_handled(action);
            }
        }
        if finished_condition.is_some() {
            let active: Vec<_> = state.pods.iter().filter(|pod| pod.is_active()).cloned().collect();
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
        event(EventType::Warning, finished_condition::known_reason(&failed.reason), &failed.message);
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
/// Each removal is conditional on the pod being as it was seen, so a pod that has just ended is not lost before it is
/// counted.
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
