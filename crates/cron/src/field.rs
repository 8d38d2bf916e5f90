//! One of a schedule's five fields: a list of values and ranges, each with an optional step.

use crate::Error;

/// The values that a field may hold.
pub(crate) struct Domain {
    what: &'static str,
    min: u64,
    max: u64,
    /// The names of the values from `min` upwards.
    names: &'static [&'static str],
}

pub(crate) const MINUTE: Domain = Domain { what: "minute", min: 0, max: 59, names: &[] };
pub(crate) const HOUR: Domain = Domain { what: "hour", min: 0, max: 23, names: &[] };
pub(crate) const DAY: Domain = Domain { what: "day of the month", min: 1, max: 31, names: &[] };
pub(crate) const MONTH: Domain = Domain {
    what: "month",
    min: 1,
    max: 12,
    names: &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"],
};
pub(crate) const WEEKDAY: Domain =
    Domain { what: "day of the week", min: 0, max: 6, names: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"] };

/// The values that a field allows. There may be none: `,` is a valid field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Field {
    bits: u64,
    /// Whether it was written with `*` or `?` and no step. For the two day fields, that differs from a full range.
    pub(crate) is_wildcard: bool,
}

impl Field {
    pub(crate) fn parse(text: &str, domain: &Domain) -> Result<Self, Error> {
        text.split(',').filter(|item| !item.is_empty()).try_fold(Self::default(), |field, item| {
            let item = domain.item(item).map_err(|why| Error(format!("bad {} {item:?}: {why}", domain.what)))?;
            Ok(Self { bits: field.bits | item.bits, is_wildcard: field.is_wildcard || item.is_wildcard })
        })
    }

    pub(crate) fn allows(self, value: i8) -> bool {
        self.bits >> value & 1 == 1
    }

    /// The least allowed value that is not below `value`.
    pub(crate) fn first_from(self, value: i8) -> Option<i8> {
        let rest = self.bits >> value;
        (rest != 0).then(|| value + rest.trailing_zeros() as i8)
    }
}

impl Domain {
    fn item(&self, text: &str) -> Result<Field, String> {
        let (range, step) = match text.split_once('/') {
            Some((range, step)) => {
                (range, Some(number(step).filter(|&step| step > 0).ok_or("a step must be a positive number")?))
            }
            None => (text, None),
        };
        let (low, high) = range.split_once('-').map_or((range, None), |(low, high)| (low, Some(high)));
        let is_star = matches!(low, "*" | "?");
        let (first, last) = match high {
            // Whatever follows `*-` is ignored.
            _ if is_star => (self.min, self.max),
            Some(high) => (self.value(low)?, self.value(high)?),
            None if step.is_some() => (self.value(low)?, self.max),
            None => (self.value(low)?, self.value(low)?),
        };
        if first > last {
            return Err("a range must not run backwards".into());
        }
        let step = step.unwrap_or(1);
        let values = (first..=last).filter(|value| (value - first).is_multiple_of(step));
        Ok(Field { bits: values.fold(0, |bits, value| bits | 1 << value), is_wildcard: is_star && step == 1 })
    }

    fn value(&self, text: &str) -> Result<u64, String> {
        // Go lowers each character to exactly one, so `FRİ` is Friday.
        let lowered = text.chars().filter_map(|letter| letter.to_lowercase().next());
        let named = (self.min..).zip(self.names).find(|(_, name)| name.chars().eq(lowered.clone()));
        (named.map(|(value, _)| value))
            .or_else(|| number(text))
            .filter(|value| (self.min..=self.max).contains(value))
            .ok_or_else(|| format!("values run from {} to {}", self.min, self.max))
    }
}

/// A number that is not negative and fits Go's `int`.
fn number(text: &str) -> Option<u64> {
    text.parse::<i64>().ok()?.try_into().ok()
}
