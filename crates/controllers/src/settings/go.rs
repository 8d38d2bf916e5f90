//! Flags and values as Go programs read them, so that a command line written for stock means the same here.

use std::{convert::Infallible, num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::{Arg, ArgAction};
use ipnet::IpNet;

/// A file, or none if the flag is empty. The alias hides the `Option` from clap, which would refuse an empty value.
pub type OptionalFile = Option<PathBuf>;

/// Address ranges. The alias hides the `Vec` from clap, as a repeated flag replaces them and does not add to them.
pub type Cidrs = Vec<IpNet>;

/// Makes a switch take `=true` or `=false`, and any other flag take the next word even if it starts with a dash.
pub fn conventions(arg: Arg) -> Arg {
    let has_default = arg.get_default_values().iter().any(|value| !value.is_empty());
    match arg.get_action() {
        ArgAction::SetTrue => {
            let switch = arg.action(ArgAction::Set).value_name("BOOL").value_parser(boolean);
            let switch = switch.num_args(0..=1).require_equals(true).default_missing_value("true");
            if has_default { switch } else { switch.default_value("false") }
        }
        ArgAction::Set | ArgAction::Append if !arg.is_positional() && !arg.is_require_equals_set() => {
            arg.allow_hyphen_values(true).hide_default_value(!has_default)
        }
        _ => arg,
    }
}

/// Parses what `strconv.ParseBool` does.
pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err("use true or false"),
    }
}

/// Parses a whole number with Go's prefixes and underscores. A leading zero means octal.
pub fn integer<N: TryFrom<i64>>(text: &str) -> Result<N, &'static str> {
    const USAGE: &str = "use a whole number in this flag's range";
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text).to_ascii_lowercase().replace('_', "");
    let (radix, digits) = [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8)]
        .into_iter()
        .find_map(|(prefix, radix)| Some((radix, unsigned.strip_prefix(prefix).filter(|rest| !rest.is_empty())?)))
        .unwrap_or((10, &unsigned));
    let size = u32::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+')).ok_or(USAGE)?;
    N::try_from(if text.starts_with('-') { -i64::from(size) } else { i64::from(size) }).map_err(|_| USAGE)
}

/// Parses a whole number above zero.
pub fn count(text: &str) -> Result<NonZeroUsize, &'static str> {
    integer(text).ok().and_then(NonZeroUsize::new).ok_or("use a whole number above 0")
}

/// Parses a finite number that is not negative.
pub fn number(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (0.0..=1e9).contains(number)).ok_or("use a number from 0 up, such as 0.1")
}

/// Parses a duration that may be zero.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    // Go's own limit, which also keeps any sum with the present time in range.
    const LONGEST: Duration = Duration::from_nanos(i64::MAX.unsigned_abs());
    let parsed = text.parse::<kube::core::Duration>().ok().filter(|parsed| !parsed.is_negative());
    parsed.map(Duration::from).filter(|parsed| *parsed <= LONGEST).ok_or("use a duration, such as 0s, 500ms or 1m30s")
}

/// Parses a duration above zero.
pub fn period(text: &str) -> Result<Duration, &'static str> {
    duration(text).ok().filter(|period| !period.is_zero()).ok_or("use a positive duration, such as 500ms or 1m30s")
}

/// Parses an [`OptionalFile`].
pub fn file(text: &str) -> Result<OptionalFile, Infallible> {
    Ok((!text.is_empty()).then(|| text.into()))
}

/// Parses [`Cidrs`] that are separated by commas, and clears their host bits.
pub fn cidrs(text: &str) -> Result<Cidrs, &'static str> {
    let ranges = text.trim().split_terminator(',').map(|range| range.trim().parse().map(|range: IpNet| range.trunc()));
    ranges.collect::<Result<_, _>>().map_err(|_| "use address ranges, such as 10.244.0.0/16,fd00:10:244::/56")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_take_gos_bases() {
        for (text, value) in [("0", 0), ("-12", -12), ("+7", 7), ("0x1F", 31), ("010", 8), ("0b11", 3), ("1_000", 1000)]
        {
            assert_eq!(integer::<i32>(text), Ok(value), "{text}");
        }
        for text in ["", "-", "0x", "08", "++1", "--1", "1.0", "2147483648"] {
            assert!(integer::<i32>(text).is_err(), "{text}");
        }
        assert!(count("0").is_err() && count("-1").is_err());
    }

    #[test]
    fn numbers_and_durations_out_of_range_are_refused() {
        assert_eq!((duration("0"), duration("1.5h")), (Ok(Duration::ZERO), Ok(Duration::from_secs(5400))));
        assert!(["", "5", "-1s", "0s", "1d", "9999999h"].into_iter().all(|text| period(text).is_err()));
        assert!(["", "-1", "NaN", "inf"].into_iter().all(|text| number(text).is_err()));
    }

    #[test]
    fn ranges_lose_their_host_bits() {
        let ranges: Vec<_> = cidrs("10.244.1.1/16, fd00::1/56").unwrap().iter().map(IpNet::to_string).collect();
        assert_eq!(ranges, ["10.244.0.0/16", "fd00::/56"]);
        assert!(cidrs("10.244.0.0").is_err());
    }
}
