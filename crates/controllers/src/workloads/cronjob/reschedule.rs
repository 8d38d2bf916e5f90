//! Keeps a new schedule from starting a run whose time had passed before it was set.
//!
//! Such a run looks missed. Stock's `updateCronJob` only puts it off, until anything else wakes the CronJob. No field
//! says since when a schedule holds, so a worker remembers the edits that it sees, and a new owner goes by the
//! `managedFields`. Where those would leave it in doubt, the worker that saw the edit keeps an Event alive that says
//! so. Without that Event, a missed run starts.

use std::time::Duration;

use jiff::Timestamp;
use shoal_runtime::{
    Context, EventType, Meta, Object, Query, Resource, Result, Text, api_struct,
    kinds::{CronJob, ScheduleEdit},
};

use super::timetable::Timetable;

const SKIPPED: &str = "SkippedPastRun";

/// The API server drops an Event an hour after its last change, by default.
const REMINDER: Duration = Duration::from_secs(20 * 60);

/// What a worker remembers of a CronJob's schedule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ScheduleMemo {
    schedule: (Text, Option<Text>),
    /// Runs up to this time are from before the schedule was set.
    set_at: Option<Timestamp>,
    edit: Option<ScheduleEdit>,
    /// The run that was due at the last look. If the next schedule has it too, it was truly missed.
    due: Option<Timestamp>,
}

impl ScheduleMemo {
    /// The memo after a look at `cron_job`, which has no `timetable` while it is to start nothing.
    ///
    /// As in stock, resuming starts the latest missed run of a schedule that was `set_while_suspended`.
    pub fn next(
        previous: Option<&Self>,
        cron_job: &CronJob,
        timetable: Option<&Timetable>,
        set_while_suspended: bool,
        now: Timestamp,
    ) -> Self {
        let schedule = (cron_job.spec.schedule.clone(), cron_job.spec.time_zone.clone());
        let due = timetable.and_then(|timetable| timetable.due(now)).map(|due| due.time);
        let edit = cron_job.schedule_edit;
        let set_at = match previous {
            Some(previous) if previous.schedule == schedule || set_while_suspended => previous.set_at,
            Some(previous) if due.is_some() && due == previous.due => previous.set_at,
            // The edit may be long past, if the controller was paused or its watch lagged.
            Some(previous) if previous.edit != edit => Some(edit.map_or(now, |edit| edit.time().min(now))),
            Some(_) => Some(now),
            None if set_while_suspended => None,
            None => match edit {
                Some(ScheduleEdit::At(time)) => Some(time),
                Some(ScheduleEdit::Possibly(_)) | None => None,
            },
        };
        Self { schedule, set_at, edit, due }
    }

    /// The `managedFields` may not show whether a due run is older than its schedule. A worker that saw the edit
    /// records that in an Event, and any other looks for that Event.
    pub async fn settle_doubt(&mut self, cron_job: &CronJob, cx: &Context) -> Result {
        let (Some(run), Some(ScheduleEdit::Possibly(edited))) = (self.due, self.edit) else { return Ok(()) };
        if edited < run {
            return Ok(());
        }
        if self.covers(run) && was_skipped(run, cron_job, cx).await? {
            self.set_at = Some(run);
        }
        if !self.covers(run) {
            cx.event(CronJob::KIND, &cron_job.meta, EventType::Normal, SKIPPED, skipping(run));
            cx.wake_after(REMINDER);
        }
        Ok(())
    }

    /// Whether the schedule held when the time of this run came.
    pub fn covers(&self, run: Timestamp) -> bool {
        self.set_at < Some(run)
    }
}

fn skipping(run: Timestamp) -> String {
    format!("Not starting the run of {run}, as the schedule was set after that time")
}

async fn was_skipped(run: Timestamp, cron_job: &CronJob, cx: &Context) -> Result<bool> {
    let fields = Some(format!("involvedObject.uid={},reason={SKIPPED}", cron_job.meta.uid));
    let events =
        cx.api::<Event>().list(&Query { fields, ..Query::in_namespace(cron_job.meta.namespace.clone()) }).await?;
    Ok(events.iter().any(|event| event.message.contains(&skipping(run))))
}

#[api_struct(derive(Object, Resource))]
#[resource(namespaced("", "v1", "Event", "events"))]
pub(super) struct Event {
    metadata: Meta,
    message: String,
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    use super::{ScheduleEdit::*, *};

    fn at(hour: i64) -> Timestamp {
        Timestamp::from_second(hour * 3600).unwrap()
    }

    /// Looks at a CronJob that last ran at 1:00, each time at an hour and with the hours of its schedule. Says whether
    /// the last look starts a run.
    fn starts(schedule_edit: Option<ScheduleEdit>, looks: &[(i64, &str)]) -> bool {
        let mut cron_job = CronJob { schedule_edit, ..CronJob::default() };
        cron_job.status.last_schedule_time = Some(at(1));
        let memo = looks.iter().fold(None, |memo, &(now, hours)| {
            cron_job.spec.schedule = format!("0 {hours} * * *").into();
            let timetable = Timetable::new(&cron_job, Some(TimeZone::UTC), Some(at(1)), at(now)).unwrap();
            Some(ScheduleMemo::next(memo.as_ref(), &cron_job, Some(&timetable), false, at(now)))
        });
        memo.is_some_and(|memo| memo.due.is_some_and(|run| memo.covers(run)))
    }

    #[test]
    fn an_edit_starts_only_later_runs_and_those_that_were_due_already() {
        assert!(!starts(None, &[(2, "1"), (6, "5"), (7, "5")]));
        assert!(!starts(None, &[(2, "1"), (6, "5"), (7, "5,23")]));
        assert!(starts(None, &[(2, "1"), (6, "5"), (29, "5")]));
        assert!(starts(None, &[(6, "5"), (7, "5,23")]));
    }

    #[test]
    fn an_edit_that_is_seen_late_keeps_the_runs_since() {
        let mut cron_job = CronJob::default();
        let mut look = |previous: Option<&ScheduleMemo>, now, schedule: &str, edit| {
            (cron_job.spec.schedule, cron_job.schedule_edit) = (schedule.into(), edit);
            let timetable = Timetable::new(&cron_job, Some(TimeZone::UTC), Some(at(1)), at(now)).unwrap();
            ScheduleMemo::next(previous, &cron_job, Some(&timetable), false, at(now))
        };
        let before = look(None, 2, "0 1 * * *", None);
        let after = look(Some(&before), 12, "0 11 * * *", Some(At(at(10))));
        assert!(after.due == Some(at(11)) && after.covers(at(11)));
    }

    #[test]
    fn a_new_owner_starts_a_missed_run_unless_the_schedule_is_newer() {
        assert!(starts(None, &[(7, "5")]));
        assert!(starts(Some(At(at(4))), &[(7, "5")]));
        assert!(starts(Some(Possibly(at(6))), &[(7, "1,5")]));
        assert!(!starts(Some(At(at(6))), &[(7, "1,5")]));
    }
}
