//! Takes a command line that was written for stock.
//!
//! Each of its flags is honoured, accepted with one warning, or refused by name. None is dropped in silence.

mod foreign;
#[cfg(test)]
mod tests;

use std::ffi::OsString;

use clap::{ArgMatches, Args, Command, FromArgMatches, parser::ValueSource};
use shoal_controllers::settings::{FeatureFlags, go};
use shoal_sharding::KubeVersion;

use self::foreign::FOREIGN;
use crate::secure::SecureFlags;

/// The declarations of the flags that shoal takes only because stock does.
pub fn foreign_flags() -> impl Iterator<Item = clap::Arg> {
    FOREIGN.iter().map(foreign::Flag::arg)
}

/// Whether the flag of this name sets up the secure port.
pub fn is_for_the_secure_port(name: &str) -> bool {
    SecureFlags::augment_args(Command::new("serving")).get_arguments().any(|arg| arg.get_long() == Some(name))
}

/// Rewrites the spellings that Go allows and clap does not.
pub(crate) fn respell(words: impl IntoIterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    words.into_iter().filter_map(|word| {
        let Some(flag) = word.to_str().filter(|word| word.starts_with("--")) else { return Some(word) };
        let (name, rest) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
        let value = rest.strip_prefix('=').and_then(|value| go::boolean(value).ok());
        match (name, value) {
            ("--help" | "--version", Some(wanted)) => wanted.then(|| name.into()),
            ("--version", _) if rest == "=raw" => Some(name.into()),
            _ => Some((name.replace('_', "-") + rest).into()),
        }
    })
}

/// Judges a worker's flags. Returns a warning for each that will have no effect, or else why one is refused.
pub(crate) fn review(matches: &ArgMatches, default_port: u16) -> Result<Vec<String>, String> {
    let is_given = |id: &str| matches.value_source(id) == Some(ValueSource::CommandLine);
    let mut warnings = Vec::new();
    for flag in FOREIGN.iter().filter(|flag| is_given(flag.name)) {
        warnings.extend(flag.judge(matches)?);
    }
    warnings.extend(review_gates(&FeatureFlags::from_arg_matches(matches).map_err(|error| error.to_string())?)?);

    if is_given("kube_api_burst") && !is_given("kube_api_qps") {
        warnings.push(no_effect("kube-api-burst", "there is no fixed rate without --kube-api-qps"));
    }
    if matches.get_one::<u16>("secure_port").copied().unwrap_or(default_port) == 0 {
        let serving = SecureFlags::augment_args(Command::new("serving"));
        let idle =
            serving.get_arguments().filter(|arg| arg.get_id() != "secure_port" && is_given(arg.get_id().as_str()));
        warnings.extend(idle.filter_map(clap::Arg::get_long).map(|name| no_effect(name, "--secure-port is 0")));
    }
    Ok(warnings)
}

fn review_gates(gates: &FeatureFlags) -> Result<Option<String>, String> {
    // What no version allows need not wait for the server's.
    if KubeVersion::supported().all(|servers| gates.resolve(servers).is_err()) {
        gates.resolve(KubeVersion::NEWEST).map_err(|error| error.to_string())?;
    }
    let others = Vec::from_iter(gates.others()).join(", ");
    Ok((!others.is_empty())
        .then(|| format!("--feature-gates has no effect for {others}: shoal has no controller that asks")))
}

fn no_effect(flag: &str, reason: &str) -> String {
    format!("--{flag} has no effect: {reason}")
}
