//! Starts a CronJob's Jobs on schedule, and deletes the old ones.

mod reschedule;
mod runs;
mod timetable;

use std::sync::{Arc, LazyLock};

use jiff::Timestamp;
use parking_lot::Mutex;
use shoal_runtime::{
    Cache, Change, Class, Context, Controller, Deletion, Error, EventType, Memory, Meta, ObjectKey, Propagation,
    Registration, Resource, Result, Scope,
    kinds::{ConcurrencyPolicy, CronJob, CronJobStatus, Job},
    metrics::{Histogram, doubling, histogram},
};
use shoal_seams::HashSet;

use self::{reschedule::ScheduleMemo, timetable::Timetable};
use crate::requests::WithSpec;

static CREATION_SKEW: LazyLock<Histogram> = LazyLock::new(|| {
    let help = "[STABLE] From a run's scheduled time until its Job was created.";
    histogram("cronjob_controller_job_creation_skew_duration_seconds", help, &doubling(1.0, 10))
});

pub(crate) fn register() -> Registration {
    Registration::new(|setup| {
        // Exported from the start, as in stock.
        LazyLock::force(&CREATION_SKEW);
        setup.require(&["list"], reschedule::Event::KIND);
        let set_while_suspended = SetWhileSuspended::default();
        let cron_jobs = setup.watch_with(&set_while_suspended, |edits, change: Change<&CronJob>, keys| {
            let key = change.latest().meta.key();
            match change {
                Change::Updated { old, new }
                    if old.meta.generation == new.meta.generation && old.status == new.status =>
                {
                    return;
                }
                Change::Updated { old, new }
                    if old.spec.schedule == new.spec.schedule && old.spec.time_zone == new.spec.time_zone =>
                {
                    false
                }
                Change::Updated { new, .. } if new.spec.suspend => edits.lock().insert(key.clone()),
                _ => edits.lock().remove(&key),
            };
            keys.add(key);
        });
        let jobs = setup.watch(|change: Change<&Job>, keys| match change {
            Change::Existing(_) => {}
            Change::Updated { old, new }
                if old.is_finished() == new.is_finished() && old.meta.controller() == new.meta.controller() => {}
            _ => keys.add_all(change.versions().filter_map(|job| job.meta.controller_key(CronJob::KIND))),
        });
        CronJobs { cron_jobs, jobs, set_while_suspended, schedules: Memory::default() }
    })
}

/// The CronJobs whose last change of schedule left them suspended, until their next reconcile. That may see only the
/// state after they were resumed.
type SetWhileSuspended = Arc<Mutex<HashSet<ObjectKey>>>;

struct CronJobs {
    cron_jobs: Cache<CronJob>,
    jobs: Cache<Job>,
    set_while_suspended: SetWhileSuspended,
    schedules: Memory<ScheduleMemo>,
}

impl Controller for CronJobs {
    const NAME: &'static str = "cronjob";
    const ACCOUNT: Option<&'static str> = Some("cronjob-controller");
    const SCOPE: Scope = Scope::Slot(Class::Workload);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let set_while_suspended = self.set_while_suspended.lock().remove(key);
        let Some(cron_job) = self.cron_jobs.get(key) else {
            self.schedules.forget(key);
            return Ok(());
        };
        let (jobs, now) = (self.jobs.controlled_by(&cron_job.meta), cx.now());
        let (status, pending_events) = runs::review(&cron_job, &jobs, now);
        let mut sync = CronJobSync { cx, cache: &self.jobs, cron_job: &cron_job, status, pending_events };

        // A bad schedule is not retried. The edit that corrects it queues the key.
        let timetable = sync.timetable(now).unwrap_or_else(|notice| {
            sync.pending_events.push(notice);
            None
        });
        let previous = self.schedules.recall(&cron_job.meta);
        let mut memo = ScheduleMemo::next(previous.as_deref(), &cron_job, timetable.as_ref(), set_while_suspended, now);
        memo.settle_doubt(&cron_job, cx).await?;
        self.schedules.keep(cx, &cron_job.meta, memo.clone());

        sync.forget_missing(&jobs).await?;
        let started = match &timetable {
            Some(timetable) => sync.start_due_run(timetable, &memo, now).await,
            None => Ok(()),
        };
        if sync.status != cron_job.status {
            cx.api::<CronJob>().update_status(&cron_job.meta, &sync.status).await?;
        }
        std::mem::take(&mut sync.pending_events).into_iter().for_each(|notice| sync.tell(notice));
        // Old Jobs are deleted only after the status is stored. Until it records a run, only that run's Job keeps it
        // from starting again.
        let mut result = started;
        for job in runs::expired(&cron_job, &jobs) {
            result = result.and(sync.delete(&job.meta).await);
        }
        result
    }
}

/// An Event about the CronJob.
#[derive(Debug)]
struct PendingEvent {
    event_type: EventType,
    reason: &'static str,
    message: String,
}

impl PendingEvent {
    fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { event_type: EventType::Normal, reason, message: message.into() }
    }

    fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { event_type: EventType::Warning, reason, message: message.into() }
    }
}

/// One reconcile of one CronJob.
struct CronJobSync<'a> {
    cx: &'a Context,
    cache: &'a Cache<Job>,
    cron_job: &'a CronJob,
    status: CronJobStatus,
    /// Recorded once the status is stored, so that a retry does not repeat them.
    pending_events: Vec<PendingEvent>,
}

impl CronJobSync<'_> {
    /// Drops the active Jobs that no longer exist. The cache may merely be behind, so the server is asked.
    async fn forget_missing(&mut self, jobs: &[Arc<Job>]) -> Result {
        for active in std::mem::take(&mut self.status.active) {
            let key = ObjectKey::new(self.cron_job.meta.namespace.clone(), active.name.clone());
            if jobs.iter().any(|job| job.meta.uid == active.uid)
                || self.cx.api::<Job>().get(&key).await?.is_some_and(|job| job.meta.uid == active.uid)
            {
                self.status.active.push(active);
            } else {
                self.pending_events
                    .push(PendingEvent::normal("MissingJob", format!("Active job went missing: {}", active.name)));
            }
        }
        Ok(())
    }

    async fn start_due_run(&mut self, timetable: &Timetable, memo: &ScheduleMemo, now: Timestamp) -> Result {
        if let Some(next) = timetable.next(now) {
            self.cx.wake_at(next);
        }
        let Some(due) = timetable.due(now).filter(|due| memo.covers(due.time)) else { return Ok(()) };
        if due.many_missed {
            let message =
                "too many missed start times. Set or decrease .spec.startingDeadlineSeconds or check clock skew";
            self.pending_events.push(PendingEvent::warning("TooManyMissedTimes", message));
        }

        let meta = runs::job_meta(self.cron_job, due.time, timetable.zone.as_ref());
        if self.status.active.iter().any(|active| active.name == meta.name) {
            return Ok(());
        }
        match self.cron_job.spec.concurrency_policy {
            ConcurrencyPolicy::Forbid if !self.status.active.is_empty() => {
                let message = "Not starting job because prior execution is running and concurrency policy is Forbid";
                self.pending_events.push(PendingEvent::normal("JobAlreadyActive", message));
                return Ok(());
            }
            ConcurrencyPolicy::Replace => self.delete_active().await?,
            ConcurrencyPolicy::Allow | ConcurrencyPolicy::Forbid => {}
        }
        let job = match self.cache.get(&meta.key()) {
            None => self.create(meta, due.time).await?,
            // An earlier run in the same minute has already created a Job of this name.
            Some(job) if job.meta.is_controlled_by(&self.cron_job.meta.uid) => job,
            Some(_) => return Ok(()),
        };
        runs::record(&mut self.status, &job, due.time);
        Ok(())
    }

    /// The timetable, unless the CronJob is to start nothing.
    fn timetable(&mut self, now: Timestamp) -> Result<Option<Timetable>, PendingEvent> {
        let CronJob { meta, spec, .. } = self.cron_job;
        if meta.is_terminating() {
            return Ok(None);
        }
        let zone = timetable::named_zone(self.cron_job)?;
        if spec.suspend {
            return Ok(None);
        }
        if spec.schedule.contains("TZ") {
            let message = format!(
                "CRON_TZ or TZ used in schedule {:?} is not officially supported, \
                 see https://kubernetes.io/docs/concepts/workloads/controllers/cron-jobs/ for more details",
                spec.schedule
            );
            self.pending_events.push(PendingEvent::warning("UnsupportedSchedule", message));
        }
        Timetable::new(self.cron_job, zone, self.status.last_schedule_time, now).map(Some)
    }

    async fn create(&self, meta: Meta, due: Timestamp) -> Result<Arc<Job>> {
        let created =
            self.cx.api::<Job>().create(meta, &WithSpec { spec: &self.cron_job.spec.job_template.spec }).await;
        match &created {
            Ok(job) => {
                let skew = job.meta.creation_timestamp.unwrap_or(due).duration_since(due);
                CREATION_SKEW.observe(skew.as_secs_f64());
                self.tell(PendingEvent::normal("SuccessfulCreate", format!("Created job {}", job.meta.name)));
            }
            Err(error) if error.is_namespace_terminating() => {}
            Err(error) => self.complain("FailedCreate", "Error creating job", error),
        }
        created
    }

    async fn delete_active(&mut self) -> Result {
        while let Some(active) = self.status.active.last() {
            let namespace = self.cron_job.meta.namespace.clone();
            self.delete(&Meta { namespace, name: active.name.clone(), uid: active.uid.clone(), ..Meta::default() })
                .await?;
            self.status.active.pop();
        }
        Ok(())
    }

    async fn delete(&self, job: &Meta) -> Result {
        let how = Deletion { propagation: Some(Propagation::Background), ..Deletion::default() };
        let deleted = self.cx.api::<Job>().delete(job, how).await;
        match &deleted {
            Ok(()) => self.tell(PendingEvent::normal("SuccessfulDelete", format!("Deleted job {}", job.name))),
            Err(error) => self.complain("FailedDelete", "Deleted job", error),
        }
        deleted
    }

    fn complain(&self, reason: &'static str, action: &str, error: &Error) {
        if error.is_failure() {
            self.tell(PendingEvent::warning(reason, format!("{action}: {error}")));
        }
    }

    fn tell(&self, PendingEvent { event_type, reason, message }: PendingEvent) {
        self.cx.event(CronJob::KIND, &self.cron_job.meta, event_type, reason, message);
    }
}
