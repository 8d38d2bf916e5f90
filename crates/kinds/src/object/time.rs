//! Times as the API server has them. Use it as `#[serde(with = "shoal_runtime::time")]` on an `Option<Timestamp>`.
//!
//! The server takes any date up to 9999-12-31, which people write for "never", but a [`Timestamp`] ends 26 hours
//! sooner. The server keeps only whole seconds, so each later second is held as one nanosecond of the last second that
//! a `Timestamp` has. Such a time compares as it should, and is written back as it came.

use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::Offset};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Text;

/// The first and the last second with a year of four digits. The server prints others, but cannot read them back.
const FIRST_SECOND: i64 = -62_167_219_200;
const LAST_SECOND: i64 = 253_402_300_799;

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// The time so long after 1970, or else the nearest that can be written back.
pub(crate) fn from_unix(second: i64, nanosecond: i32) -> Option<Timestamp> {
    let (second, last_held) = (second.clamp(FIRST_SECOND, LAST_SECOND), Timestamp::MAX.as_second());
    match second - last_held {
        ..0 => Timestamp::new(second, nanosecond).ok(),
        excess => Timestamp::new(last_held, excess.try_into().ok()?).ok(),
    }
}

fn parse(text: &str) -> Option<Timestamp> {
    if let Ok(time) = text.parse::<Timestamp>() {
        return from_unix(time.as_second(), time.subsec_nanosecond());
    }
    // The server prints every time in UTC.
    let second = match text.strip_suffix('Z')?.parse::<DateTime>() {
        Ok(time) => time.duration_since(EPOCH).as_secs(),
        Err(_) if text.starts_with('-') => FIRST_SECOND,
        Err(_) => text.split_once('-')?.0.parse::<u64>().is_ok_and(|year| year > 9999).then_some(LAST_SECOND)?,
    };
    from_unix(second, 0)
}

/// Reads a time. Go's zero time, 0001-01-01, comes as `null`.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Timestamp>, D::Error> {
    let read = |text: Text| parse(&text).ok_or_else(|| de::Error::custom(format_args!("{text:?} is not a time")));
    Option::<Text>::deserialize(deserializer)?.map(read).transpose()
}

/// Writes a time.
pub fn serialize<S: Serializer>(time: &Option<Timestamp>, serializer: S) -> Result<S::Ok, S::Error> {
    match time {
        Some(time) if time.as_second() == Timestamp::MAX.as_second() => {
            let excess = time.subsec_nanosecond();
            let last_held = Offset::UTC.to_datetime(*time - SignedDuration::from_nanos(excess.into()));
            let time = last_held.saturating_add(SignedDuration::from_secs(excess.into()));
            serializer.collect_str(&format_args!("{time:.0}Z"))
        }
        _ => time.serialize(serializer),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json, value::Serializer};

    use super::*;

    fn written_back(time: &str) -> Value {
        serialize(&deserialize(json!(time)).unwrap(), Serializer).unwrap()
    }

    #[test]
    fn every_year_of_four_digits_keeps_its_spelling_and_its_order() {
        let times = [
            "0000-01-01T00:00:00Z",
            "0001-01-01T00:00:01Z",
            "2026-01-15T12:00:00.000001Z",
            "9999-12-30T21:59:59Z",
            "9999-12-30T22:00:00Z",
            "9999-12-30T22:00:01Z",
            "9999-12-31T23:59:59Z",
        ];
        assert_eq!(times.map(written_back), times);
        assert!(times.map(parse).is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn any_other_year_becomes_the_nearest() {
        assert_eq!(written_back("10000-01-01T22:59:59Z"), "9999-12-31T23:59:59Z");
        assert_eq!(written_back("-0001-12-31T01:00:00Z"), "0000-01-01T00:00:00Z");
        assert_eq!(from_unix(i64::MAX, 0), parse("9999-12-31T23:59:59Z"));
        assert_eq!(serialize(&Some(Timestamp::MAX), Serializer).unwrap(), "9999-12-31T23:59:59Z");
    }

    #[test]
    fn null_is_no_time_and_other_text_is_an_error() {
        assert_eq!(deserialize(Value::Null).unwrap(), None);
        assert!(["", "Z", "soon", "2026-13-01T00:00:00Z"].into_iter().all(|text| deserialize(json!(text)).is_err()));
    }
}
