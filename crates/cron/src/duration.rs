//! Go's syntax for durations, such as `1h30m` or `-1.5s`, with Go's limits.

use jiff::SignedDuration;

/// Further digits of a fraction are worth less than a nanosecond, even of an hour.
const FRACTION_DIGITS: usize = 18;

pub(crate) fn parse(text: &str) -> Option<SignedDuration> {
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
    if rest == "0" {
        return Some(SignedDuration::ZERO);
    }
    let is_numeric = |letter: char| letter.is_ascii_digit() || letter == '.';
    let mut nanoseconds: i128 = 0;
    loop {
        let (amount, tail) = rest.split_at(rest.find(|letter| !is_numeric(letter))?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        nanoseconds = nanoseconds.checked_add(term(amount, unit)?)?;
        rest = tail;
        if rest.is_empty() {
            return (sign * nanoseconds).try_into().ok().map(SignedDuration::from_nanos);
        }
    }
}

/// The nanoseconds in `amount`, which holds only digits and points, of `unit`.
fn term(amount: &str, unit: &str) -> Option<i128> {
    let unit: i128 = match unit {
        "ns" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
        "ms" => 1_000_000,
        "s" => 1_000_000_000,
        "m" => 60_000_000_000,
        "h" => 3_600_000_000_000,
        _ => return None,
    };
    let (whole, fraction) = amount.split_once('.').unwrap_or((amount, ""));
    if (whole.is_empty() && fraction.is_empty()) || fraction.contains('.') {
        return None;
    }
    let fraction = fraction.get(..FRACTION_DIGITS).unwrap_or(fraction);
    let value = |digits: &str| if digits.is_empty() { Some(0) } else { digits.parse::<u64>().ok().map(i128::from) };
    Some(value(whole)? * unit + value(fraction)? * unit / 10_i128.pow(fraction.len() as u32))
}
