//! Which controllers there are, and which of them `--controllers` turns on.

use shoal_runtime::Registration;

/// What controllers take from the command line.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The certificates to publish in every namespace, as PEM.
    pub root_ca: Option<String>,
}

struct Entry {
    /// Stock's name, less its `-controller` suffix.
    name: &'static str,
    /// The older name that stock still accepts.
    alias: &'static str,
    register: fn(&Settings) -> Registration,
}

/// One line for each controller, under its area's comment.
#[rustfmt::skip]
const CONTROLLERS: &[Entry] = &[
    // Workloads

    // Network

    // Lifecycle

    // Nodes

    // Identity
];

/// `--controllers` names something that is no controller.
#[derive(Debug, thiserror::Error)]
#[error("--controllers names {0:?}, which is not a controller that shoal has; choose from: {names}", names = names())]
pub struct UnknownController(String);

fn names() -> String {
    CONTROLLERS.iter().map(|entry| entry.name).collect::<Vec<_>>().join(", ")
}

/// The controllers that `choices` turns on, in stock's syntax: `name` is on, `-name` is off, and `*` is all the rest.
pub fn select(choices: &[String], settings: &Settings) -> Result<Vec<Registration>, UnknownController> {
    let mut explicit = Vec::new();
    for choice in choices.iter().filter(|choice| *choice != "*") {
        let name = choice.strip_prefix('-').unwrap_or(choice);
        let short = name.strip_suffix("-controller").unwrap_or(name);
        let entry = CONTROLLERS.iter().find(|entry| entry.name == short || entry.alias == name);
        explicit.push((entry.ok_or_else(|| UnknownController(name.to_owned()))?.name, name == choice));
    }
    let rest = choices.iter().any(|choice| choice == "*");
    // As in stock, the first mention of a controller decides.
    let is_on = |entry: &&Entry| explicit.iter().find(|(name, _)| *name == entry.name).map_or(rest, |&(_, on)| on);
    Ok(CONTROLLERS.iter().filter(is_on).map(|entry| (entry.register)(settings)).collect())
}
