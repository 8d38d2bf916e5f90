//! A CronJob's Jobs: what they are called, what the status says of them, and which are too old to keep.
//!
//! A Job's name comes from its scheduled time, and is the lock that keeps a run from starting twice.

use std::sync::Arc;

use jiff::{Timestamp, tz::TimeZone};
use shoal_runtime::{
    Meta, OwnerReference, Resource, Text,
    kinds::{CronJob, CronJobStatus, Job, JobReference},
};
use smol_str::{ToSmolStr, format_smolstr};

use super::PendingEvent;

const SCHEDULED_TIME: &str = "batch.kubernetes.io/cronjob-scheduled-timestamp";

pub(super) fn job_name(cron_job: &CronJob, time: Timestamp) -> Text {
    format_smolstr!("{}-{}", cron_job.meta.name, time.as_second() / 60)
}

/// The metadata of the Job for the run at `time`.
pub(super) fn job_meta(cron_job: &CronJob, time: Timestamp, zone: Option<&TimeZone>) -> Meta {
    let template = &cron_job.spec.job_template.meta;
    let mut annotations = template.annotations.clone();
    match zone.map(|zone| zone.to_offset(time)).filter(|offset| !offset.is_zero()) {
        Some(offset) => annotations.insert(SCHEDULED_TIME, time.display_with_offset(offset).to_smolstr()),
        None => annotations.insert(SCHEDULED_TIME, time.to_smolstr()),
    };
    Meta {
        name: job_name(cron_job, time),
        namespace: cron_job.meta.namespace.clone(),
        labels: template.labels.clone(),
        annotations,
        owner_references: vec![OwnerReference::controlling(CronJob::KIND, &cron_job.meta)],
        ..Meta::default()
    }
}

/// Notes that `job` is the run at `time`.
pub(super) fn record(status: &mut CronJobStatus, job: &Job, time: Timestamp) {
    status.last_schedule_time = Some(time);
    if !job.is_finished() && !is_listed(status, job) {
        status.active.push(JobReference {
            api_version: Job::KIND.api_version(),
            kind: Job::KIND.name.clone(),
            namespace: job.meta.namespace.clone(),
            name: job.meta.name.clone(),
            uid: job.meta.uid.clone(),
            resource_version: job.meta.resource_version.to_smolstr(),
        });
    }
}

/// The status that the CronJob's own `jobs` call for, and what to tell the user.
pub(super) fn review(cron_job: &CronJob, jobs: &[Arc<Job>], now: Timestamp) -> (CronJobStatus, Vec<PendingEvent>) {
    let (mut status, mut pending_events) = (cron_job.status.clone(), Vec::new());
    // A reconcile created these Jobs, and was interrupted before it wrote the status.
    let is_unrecorded = |&time: &Timestamp| cron_job.status.last_schedule_time < Some(time) && time <= now;
    let mut unrecorded: Vec<_> =
        jobs.iter().filter_map(|job| Some((scheduled_time(cron_job, job).filter(is_unrecorded)?, job))).collect();
    unrecorded.sort_by_key(|&(time, _)| time);
    unrecorded.into_iter().for_each(|(time, job)| record(&mut status, job, time));

    for job in jobs {
        let name = &job.meta.name;
        match (job.status.ending(), is_listed(&status, job)) {
            (Some(ending), true) => {
                status.active.retain(|active| active.uid != job.meta.uid);
                let message = format!("Saw completed job: {name}, condition: {}", ending.name);
                pending_events.push(PendingEvent::normal("SawCompletedJob", message));
            }
            (None, false) if !job.meta.is_terminating() => {
                let message = format!("Saw a job that the controller did not create or forgot: {name}");
                pending_events.push(PendingEvent::warning("UnexpectedJob", message));
            }
            _ => {}
        }
        if job.status.holding(Job::COMPLETE).is_some() {
            status.last_successful_time = status.last_successful_time.max(job.status.completion_time);
        }
    }
    (status, pending_events)
}

/// The finished Jobs beyond the history limits. Those that started first go first.
pub(super) fn expired<'a>(cron_job: &CronJob, jobs: &'a [Arc<Job>]) -> Vec<&'a Job> {
    let beyond = |(ending, limit): (&str, Option<usize>)| {
        let mut ended: Vec<&Job> =
            jobs.iter().map(Arc::as_ref).filter(|job| job.status.holding(ending).is_some()).collect();
        ended.sort_by_key(|job| (job.status.start_time.unwrap_or(Timestamp::MAX), &job.meta.name));
        ended.truncate(limit.map_or(0, |limit| ended.len().saturating_sub(limit)));
        ended
    };
    let limits = [
        (Job::COMPLETE, cron_job.spec.successful_jobs_history_limit),
        (Job::FAILED, cron_job.spec.failed_jobs_history_limit),
    ];
    limits.into_iter().flat_map(beyond).filter(|job| !job.meta.is_terminating()).collect()
}

/// The run that `job` was made for. One that a user started by hand has none.
fn scheduled_time(cron_job: &CronJob, job: &Job) -> Option<Timestamp> {
    let time = job.meta.annotations.get(SCHEDULED_TIME)?.parse().ok()?;
    (job.meta.name == job_name(cron_job, time)).then_some(time)
}

fn is_listed(status: &CronJobStatus, job: &Job) -> bool {
    status.active.iter().any(|active| active.uid == job.meta.uid)
}

#[cfg(test)]
mod tests {
    use shoal_runtime::{Truth, kinds::WorkloadCondition};

    use super::*;

    fn minute(number: i64) -> Timestamp {
        Timestamp::from_second(number * 60).unwrap()
    }

    /// The Job of the run at minute `number`.
    fn run(cron_job: &CronJob, number: i64, ending: Option<&str>) -> Arc<Job> {
        let mut job = Job { meta: job_meta(cron_job, minute(number), None), ..Job::default() };
        job.meta.uid = number.to_string().as_str().into();
        job.status.start_time = Some(minute(number));
        job.status.conditions.extend(ending.map(|it| WorkloadCondition::new(it, Truth::True, "", "", minute(number))));
        Arc::new(job)
    }

    #[test]
    fn runs_that_were_started_but_not_stored_are_recorded_once() {
        let mut cron_job = CronJob::default();
        cron_job.status.last_schedule_time = Some(minute(1));
        let jobs = [run(&cron_job, 3, Some(Job::FAILED)), run(&cron_job, 2, None)];
        let (status, pending_events) = review(&cron_job, &jobs, minute(4));
        assert_eq!(status.last_schedule_time, Some(minute(3)));
        assert_eq!(status.active.iter().map(|active| active.uid.as_str()).collect::<Vec<_>>(), ["2"]);
        assert!(pending_events.is_empty());

        cron_job.status = status;
        assert_eq!(review(&cron_job, &jobs, minute(4)).0, cron_job.status);
    }

    #[test]
    fn a_copy_of_a_job_under_another_name_is_no_run() {
        let cron_job = CronJob::default();
        let mut copy = run(&cron_job, 2, None);
        Arc::make_mut(&mut copy).meta.name = "again".into();
        let (status, pending_events) = review(&cron_job, &[copy], minute(4));
        assert_eq!((status, pending_events[0].reason), (CronJobStatus::default(), "UnexpectedJob"));
    }

    #[test]
    fn each_history_limit_keeps_the_latest_jobs_of_its_ending() {
        let mut cron_job = CronJob::default();
        (cron_job.spec.successful_jobs_history_limit, cron_job.spec.failed_jobs_history_limit) = (Some(1), Some(2));
        let (good, bad) = (Some(Job::COMPLETE), Some(Job::FAILED));
        let jobs = [(6, good), (1, None), (3, good), (2, good), (4, bad), (5, bad)];
        let jobs = jobs.map(|(number, ending)| run(&cron_job, number, ending));
        assert_eq!(expired(&cron_job, &jobs).iter().map(|job| job.meta.uid.as_str()).collect::<Vec<_>>(), ["2", "3"]);
    }
}
