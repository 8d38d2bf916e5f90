//! The five fields together, and the search for the next instant at which a wall clock matches them.

use jiff::{
    SignedDuration, Timestamp,
    civil::{Date, DateTime, Time},
    tz::TimeZone,
};

use crate::{
    Error,
    field::{self, Field},
};

/// Stock gives up on a schedule after this many years, which reaches the next 29 February.
const YEARS_SEARCHED: i16 = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Calendar {
    minute: Field,
    hour: Field,
    day: Field,
    month: Field,
    weekday: Field,
}

impl Calendar {
    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        let fields: Vec<_> = text.split_whitespace().collect();
        let [minute, hour, day, month, weekday] = fields[..] else {
            return Err(Error(format!("expected exactly 5 fields, found {}", fields.len())));
        };
        Ok(Self {
            minute: Field::parse(minute, &field::MINUTE)?,
            hour: Field::parse(hour, &field::HOUR)?,
            day: Field::parse(day, &field::DAY)?,
            month: Field::parse(month, &field::MONTH)?,
            weekday: Field::parse(weekday, &field::WEEKDAY)?,
        })
    }

    /// The first matching instant that is not before `start`, a whole second.
    pub(crate) fn first_from(&self, mut start: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let last_year = zone.to_datetime(start).year() + YEARS_SEARCHED;
        // Between two transitions the wall clock runs evenly, so each stretch is searched as if it never ended.
        loop {
            let offset = zone.to_offset(start);
            let found = offset.to_timestamp(self.first_on_clock(offset.to_datetime(start), last_year)?).ok()?;
            match zone.following(start).next().map(|transition| transition.timestamp()) {
                Some(transition) if start < transition && transition <= found => start = transition,
                _ => return Some(found),
            }
        }
    }

    fn first_on_clock(&self, start: DateTime, last_year: i16) -> Option<DateTime> {
        // Rounds up to a whole minute, as the seconds are dropped below.
        let start = start.checked_add(SignedDuration::from_secs(59)).ok()?;
        std::iter::successors(Some(start.date()), |date| date.tomorrow().ok())
            .take_while(|date| date.year() <= last_year)
            .filter(|&date| self.allows(date))
            .find_map(|date| {
                let earliest = if date == start.date() { start.time() } else { Time::midnight() };
                Some(date.to_datetime(self.first_time_from(earliest)?))
            })
    }

    fn first_time_from(&self, earliest: Time) -> Option<Time> {
        let (hour, minute) = match self.minute.first_from(earliest.minute()) {
            Some(minute) if self.hour.allows(earliest.hour()) => (earliest.hour(), minute),
            _ => (self.hour.first_from(earliest.hour() + 1)?, self.minute.first_from(0)?),
        };
        Time::new(hour, minute, 0, 0).ok()
    }

    /// As in every cron, either of the two day fields is enough when both are restricted.
    fn allows(&self, date: Date) -> bool {
        let (day, weekday) = (self.day.allows(date.day()), self.weekday.allows(date.weekday().to_sunday_zero_offset()));
        self.month.allows(date.month())
            && if self.day.is_wildcard || self.weekday.is_wildcard { day && weekday } else { day || weekday }
    }
}
