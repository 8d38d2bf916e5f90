//! The value of each of a worker's flags, given or not, spelt as Go prints it.

use std::{collections::BTreeMap, num::NonZeroUsize, time::Duration};

use clap::{Arg, ArgAction, ArgMatches, Command, parser::ValueSource};
use serde_json::Value;

/// By the flags' names. A flag that was not given and has no default is null.
#[derive(Clone, Default)]
pub struct FlagValues(BTreeMap<String, Value>);

impl FlagValues {
    /// Those of the subcommand that was chosen. A hidden flag, such as one that has no effect, counts only if given.
    pub fn new(command: &Command, matches: &ArgMatches) -> Self {
        let Some((name, matches)) = matches.subcommand() else { return Self::default() };
        let own = command.find_subcommand(name).into_iter().flat_map(Command::get_arguments);
        let is_given = |arg: &Arg| matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
        let shown = command.get_arguments().chain(own).filter(|arg| !arg.is_hide_set() || is_given(arg));
        Self(shown.filter_map(|arg| Some((arg.get_long()?.to_owned(), value(arg, matches)))).collect())
    }

    pub(super) fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    pub(super) fn set(&mut self, name: &str, value: Value) {
        self.0.insert(name.into(), value);
    }

    pub(super) fn texts(&self) -> impl Iterator<Item = (&str, String)> {
        self.0.iter().map(|(name, value)| (name.as_str(), text(value)))
    }
}

fn value(arg: &Arg, matches: &ArgMatches) -> Value {
    fn typed<T: Copy + Send + Sync + 'static>(matches: &ArgMatches, id: &str) -> Option<T> {
        matches.try_get_one(id).ok().flatten().copied()
    }
    let id = arg.get_id().as_str();
    let words = matches.try_get_raw(id).ok().flatten().into_iter().flatten();
    let mut words = words.map(|word| Value::from(without_credentials(&word.to_string_lossy())));
    if matches!(arg.get_action(), ArgAction::Append) {
        return words.filter(|word| *word != "").collect();
    }
    (typed::<bool>(matches, id).map(Value::from))
        .or_else(|| typed(matches, id).map(go_duration).map(Value::from))
        .or_else(|| typed::<f64>(matches, id).map(number))
        .or_else(|| typed::<i32>(matches, id).map(Value::from))
        .or_else(|| typed::<u8>(matches, id).map(Value::from))
        .or_else(|| typed::<u32>(matches, id).map(Value::from))
        .or_else(|| typed::<usize>(matches, id).map(Value::from))
        .or_else(|| typed(matches, id).map(NonZeroUsize::get).map(Value::from))
        .or_else(|| words.next())
        .unwrap_or_default()
}

/// Go prints a whole number with no point.
fn number(value: f64) -> Value {
    if value.fract() == 0.0 { (value as i64).into() } else { value.into() }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(text)).join(",")),
        other => other.to_string(),
    }
}

/// A URL may hold a password, which a caller who may only monitor must not learn.
fn without_credentials(word: &str) -> String {
    match word.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1))) {
        Some((scheme, address)) => format!("{scheme}://CLASSIFIED@{address}"),
        None => word.into(),
    }
}

/// As `time.Duration` prints.
fn go_duration(duration: Duration) -> String {
    let (seconds, nanos) = (duration.as_secs(), f64::from(duration.subsec_nanos()));
    let rest = ((seconds % 60) as f64 * 1e9 + nanos) / 1e9;
    match seconds {
        3600.. => format!("{}h{}m{rest}s", seconds / 3600, seconds / 60 % 60),
        60.. => format!("{}m{rest}s", seconds / 60),
        0 if nanos >= 1e6 => format!("{}ms", nanos / 1e6),
        0 if nanos >= 1e3 => format!("{}µs", nanos / 1e3),
        0 if nanos > 0.0 => format!("{nanos}ns"),
        _ => format!("{rest}s"),
    }
}

#[cfg(test)]
impl FlagValues {
    pub(super) fn of_worker(flags: &str) -> Self {
        let command = <crate::command::Arguments as clap::CommandFactory>::command();
        Self::new(&command, &command.clone().get_matches_from(format!("shoal worker {flags}").split_whitespace()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_spelt_as_go_prints_them() {
        let values = FlagValues::of_worker(
            "--controllers=*,-job --node-monitor-period=90.5s --kube-api-qps=50.0 --max-endpoints-per-slice=0x10 \
             --allocate-node-cidrs=T --profiling=false --master=https://me:secret@localhost:6443",
        );
        let texts = BTreeMap::from_iter(values.texts());
        for (flag, text) in [
            ("controllers", "[*,-job]"),
            ("node-monitor-period", "1m30.5s"),
            ("kube-api-qps", "50"),
            ("max-endpoints-per-slice", "16"),
            ("allocate-node-cidrs", "true"),
            ("profiling", "false"),
            ("master", "https://CLASSIFIED@localhost:6443"),
            ("cluster-signing-duration", "8760h0m0s"),
            ("tls-cipher-suites", "[]"),
            ("concurrent-job-syncs", ""),
        ] {
            assert_eq!(texts[flag], text, "--{flag}");
        }
        assert!(!texts.contains_key("contention-profiling"));
    }

    #[test]
    fn short_durations_have_smaller_units() {
        let texts = [0, 7, 1_500, 250_000_000, 1_100_000_000].map(|nanos| go_duration(Duration::from_nanos(nanos)));
        assert_eq!(texts, ["0s", "7ns", "1.5µs", "250ms", "1.1s"]);
    }
}
