//! Which run of a CronJob is due, and when the next one is.

use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use shoal_cron::Schedule;
use shoal_runtime::kinds::CronJob;

use super::PendingEvent;

/// More missed runs than this suggest a wrong clock. It is stock's figure.
const MANY_MISSED: i64 = 100;

pub(super) struct Timetable {
    schedule: Schedule,
    /// The one that the spec names.
    pub zone: Option<TimeZone>,
    /// The last run, or else the CronJob's creation.
    since: Timestamp,
    starting_deadline: Option<SignedDuration>,
}

/// The latest run whose time has come. Earlier ones are never made up for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Due {
    pub time: Timestamp,
    pub many_missed: bool,
}

/// The zone that `spec.timeZone` names, if it names one.
pub(super) fn named_zone(cron_job: &CronJob) -> Result<Option<TimeZone>, PendingEvent> {
    let load = |name| {
        shoal_cron::time_zone(name)
            .map_err(|error| PendingEvent::warning("UnknownTimeZone", format!("invalid timeZone: {name:?}: {error}")))
    };
    cron_job.spec.time_zone.as_deref().map(load).transpose()
}

impl Timetable {
    /// Without a `zone`, times are this machine's, as with stock.
    pub fn new(
        cron_job: &CronJob,
        zone: Option<TimeZone>,
        last_run: Option<Timestamp>,
        now: Timestamp,
    ) -> Result<Self, PendingEvent> {
        let text = &cron_job.spec.schedule;
        let schedule = Schedule::parse(text, zone.clone().unwrap_or_else(TimeZone::system)).map_err(|error| {
            PendingEvent::warning("UnparseableSchedule", format!("unparseable schedule: {text:?} : {error}"))
        })?;
        let since = last_run.or(cron_job.meta.creation_timestamp).unwrap_or_default();
        if schedule.next_after(since.min(now)).is_none() {
            // Stock's way of saying that it never fires.
            let cause = "time difference between two schedules is less than 1 second";
            return Err(PendingEvent::warning("InvalidSchedule", format!("invalid schedule: {text} : {cause}")));
        }
        let starting_deadline = cron_job.spec.starting_deadline_seconds.map(SignedDuration::from_secs);
        Ok(Self { schedule, zone, since, starting_deadline })
    }

    /// The run to start now, unless it is past the starting deadline.
    pub fn due(&self, now: Timestamp) -> Option<Due> {
        let window_opens = self.starting_deadline.and_then(|deadline| now.checked_sub(deadline).ok());
        self.latest_between(window_opens.map_or(self.since, |opens| opens.max(self.since)), now)
    }

    /// The first run after `now`. Those of `@every` stay in step with the last one.
    pub fn next(&self, now: Timestamp) -> Option<Timestamp> {
        let latest = self.latest_between(self.since, now).map_or(self.since, |due| due.time);
        self.schedule.next_after(latest).filter(|&next| next > now).or_else(|| self.schedule.next_after(now))
    }

    /// It does not iterate over every missed run. Like stock's `mostRecentScheduleTime`, this takes the gap between the
    /// first two for the period, and looks at the last two periods only. So both pass over the same stale runs of an
    /// uneven schedule, and a change of manager starts none.
    fn latest_between(&self, start: Timestamp, now: Timestamp) -> Option<Due> {
        let after = |time: Timestamp| self.schedule.next_after(time).filter(|&next| next <= now);
        let first = after(start)?;
        let Some(second) = after(first) else { return Some(Due { time: first, many_missed: false }) };
        let period = second.duration_since(first).as_secs();
        let periods = now.duration_since(first).as_secs().checked_div(period)?;
        let recently = first.checked_add(SignedDuration::from_secs((periods - 1) * period)).ok()?;
        let time = std::iter::successors(after(recently), |&time| after(time)).last()?;
        Some(Due { time, many_missed: periods >= MANY_MISSED })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> Timestamp {
        format!("2026-01-15T{time}Z").parse().unwrap()
    }

    fn timetable(schedule: &str, last_run: Timestamp, deadline: Option<i64>) -> Result<Timetable, PendingEvent> {
        let mut cron_job = CronJob::default();
        (cron_job.spec.schedule, cron_job.spec.starting_deadline_seconds) = (schedule.into(), deadline);
        Timetable::new(&cron_job, Some(TimeZone::UTC), Some(last_run), at("12:00"))
    }

    #[test]
    fn only_the_latest_run_within_the_deadline_is_due() {
        for (schedule, deadline, now, due, next) in [
            ("@hourly", None, "01:59:59", None, "02:00"),
            ("@hourly", None, "02:00", Some("02:00"), "03:00"),
            ("@hourly", None, "07:30", Some("07:00"), "08:00"),
            ("@hourly", Some(1801), "07:30", Some("07:00"), "08:00"),
            ("@hourly", Some(1799), "07:30", None, "08:00"),
            ("@hourly", Some(i64::MAX), "07:30", Some("07:00"), "08:00"),
            ("@every 50m", None, "04:00", Some("03:30"), "04:20"),
            ("0 2,3,20 * * *", None, "15:00", None, "20:00"),
        ] {
            let timetable = timetable(schedule, at("01:00"), deadline).unwrap();
            let found = (timetable.due(at(now)).map(|due| due.time), timetable.next(at(now)));
            assert_eq!(found, (due.map(at), Some(at(next))), "{schedule} at {now}");
        }
    }

    #[test]
    fn more_than_a_hundred_missed_runs_are_many() {
        let due = |last_run| timetable("* * * * *", last_run, None).unwrap().due(at("01:41")).unwrap();
        assert!(!due(at("00:01")).many_missed && due(at("00:00")).many_missed);
        assert_eq!(due(Timestamp::UNIX_EPOCH).time, at("01:41"));
    }

    #[test]
    fn nothing_is_due_after_a_last_run_at_the_end_of_time() {
        assert_eq!(timetable("@hourly", Timestamp::MAX, None).unwrap().due(at("12:00")), None);
    }

    #[test]
    fn what_the_api_server_would_not_have_stored_gets_stock_s_reason() {
        assert_eq!(timetable("often", at("01:00"), None).err().unwrap().reason, "UnparseableSchedule");
        let mut cron_job = CronJob::default();
        cron_job.spec.time_zone = Some("Mars/Olympus".into());
        let notice = named_zone(&cron_job).unwrap_err();
        assert_eq!(notice.reason, "UnknownTimeZone");
        assert_eq!(notice.message, r#"invalid timeZone: "Mars/Olympus": unknown time zone Mars/Olympus"#);
    }
}
