//! No text and no time may panic or hang, and a run is the first one after the time that it was asked for.

#![no_main]

use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use shoal_cron::Schedule;

libfuzzer_sys::fuzz_target!(|input: (i64, &str)| {
    let (second, text) = input;
    let Ok(schedule) = Schedule::parse(text, TimeZone::UTC) else { return };
    let anywhere = Timestamp::from_second(second % Timestamp::MAX.as_second()).unwrap_or_default();
    for time in [Timestamp::MIN, anywhere, Timestamp::MAX] {
        let Some(next) = schedule.next_after(time) else { continue };
        assert!(next > time);
        if !text.contains("@every") {
            assert_eq!(schedule.next_after(next - SignedDuration::from_nanos(1)), Some(next));
        }
    }
});
