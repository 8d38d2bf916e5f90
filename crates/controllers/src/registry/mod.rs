//! Which controllers there are, and which of them `--controllers` turns on.

#[cfg(test)]
mod chart;
mod descriptor;
mod table;

use std::collections::BTreeSet;

use shoal_runtime::Registration;

pub use self::{descriptor::ControllerDescriptor, table::CONTROLLERS};
use crate::settings::{FlagError, Settings};

/// The controllers that `choices` turns on, in stock's syntax: `name` is on, `-name` is off, and `*` is all the rest
/// that are on by default.
pub fn select(choices: &[String], settings: &Settings) -> Result<Vec<Registration>, FlagError> {
    let mut selected = Vec::new();
    let has_cloud = settings.cloud.cloud_provider_endpoint.is_some();
    for (descriptor, is_named) in chosen(choices, has_cloud)? {
        let name = descriptor.name;
        let closed = descriptor.gates.iter().find(|gate| !settings.features.has(**gate));
        match closed {
            Some(gate) if is_named => tracing::warn!("{name} stays off, as the feature gate {gate:?} is off"),
            Some(_) => {}
            None if descriptor.needs_cloud && !has_cloud => {
                tracing::warn!("{name} stays off, as it needs a cloud: see --cloud-provider-endpoint");
            }
            None => {
                let registration = (descriptor.register)(settings)?;
                selected.extend(registration.map(|it| it.with_concurrency((descriptor.syncs)(settings))));
            }
        }
    }
    Ok(selected)
}

/// The names of the controllers that `choices` asks for, but for those that need a cloud.
pub fn chosen_without_a_cloud(choices: &[String]) -> Result<BTreeSet<&'static str>, FlagError> {
    Ok(chosen(choices, false)?.iter().filter(|(it, _)| !it.needs_cloud).map(|(it, _)| it.name).collect())
}

/// Each controller that is asked for, and whether by name.
fn chosen(choices: &[String], has_cloud: bool) -> Result<Vec<(&'static ControllerDescriptor, bool)>, FlagError> {
    let mut explicit = Vec::new();
    // As in stock, `--controllers=` is an empty list.
    for choice in choices.iter().filter(|choice| !matches!(choice.as_str(), "*" | "")) {
        let name = choice.strip_prefix('-').unwrap_or(choice);
        let Some(descriptor) = CONTROLLERS.iter().find(|it| it.answers_to(name)) else {
            let names = CONTROLLERS.iter().map(|it| it.name).collect::<Vec<_>>().join(", ");
            return Err(FlagError::new("controllers", format!("{name:?} is no controller (choose from: {names})")));
        };
        explicit.push((descriptor.name, name == choice));
    }
    let rest = choices.iter().any(|choice| choice == "*");
    // As in stock, the first mention of a controller decides.
    let decide =
        |descriptor: &'static ControllerDescriptor| match explicit.iter().find(|(name, _)| *name == descriptor.name) {
            Some(&(_, on)) => on.then_some((descriptor, true)),
            None => (rest && (descriptor.by_default || (has_cloud && descriptor.needs_cloud)))
                .then_some((descriptor, false)),
        };
    Ok(CONTROLLERS.iter().filter_map(decide).collect())
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use clap::Args;

    use super::*;

    fn words(choices: &str) -> Vec<String> {
        choices.split(',').map(str::to_owned).collect()
    }

    fn selected(choices: &str, flags: &[&str]) -> Result<Vec<&'static str>, FlagError> {
        let settings = Settings::parse(flags.iter().copied());
        Ok(select(&words(choices), &settings)?.iter().map(Registration::name).collect())
    }

    fn asked(choices: &str) -> Vec<&'static str> {
        chosen(&words(choices), false).unwrap().iter().map(|(descriptor, _)| descriptor.name).collect()
    }

    #[test]
    fn every_controller_registers_once_under_the_name_in_its_row() {
        let settings = Settings::default();
        for ControllerDescriptor { name, register, .. } in CONTROLLERS {
            assert_eq!(CONTROLLERS.iter().filter(|other| other.answers_to(name)).count(), 1, "{name}");
            assert!(register(&settings).unwrap().is_none_or(|registration| registration.name() == *name), "{name}");
        }
    }

    #[test]
    fn the_docs_give_each_controller_s_state() {
        let rows = include_str!("../../../../docs/controllers.md").split("\n## ").next().unwrap_or_default().lines();
        for descriptor in CONTROLLERS {
            let rows: Vec<_> = rows.clone().filter(|row| row.contains(&format!("`{}`", descriptor.name))).collect();
            let [row] = rows[..] else { panic!("{} is in {} rows", descriptor.name, rows.len()) };
            assert!(row.contains("| Works"), "{}", descriptor.name);
        }
    }

    #[test]
    fn a_star_leaves_out_what_is_off_by_default_or_behind_a_closed_gate() {
        assert!(!asked("*").contains(&"token-cleaner") && asked("*,tokencleaner").contains(&"token-cleaner"));
        assert!(asked("").is_empty());
        assert!(selected("device-taint-eviction", &[]).unwrap().is_empty());
    }

    #[test]
    fn the_cloud_controllers_run_just_when_there_is_a_provider() {
        const CLOUD: [&str; 3] = ["service-lb", "node-route", "cloud-node-lifecycle"];
        let cloud =
            |choices, flags: &[&str]| selected(choices, flags).unwrap().iter().filter(|it| CLOUD.contains(it)).count();
        let provider = ["--cloud-provider-endpoint=unix:///cloud.sock", "--cluster-cidr=10.0.0.0/16"];
        assert_eq!([cloud("*,service-lb", &[]), cloud("*", &provider), cloud("*,-route", &provider)], [0, 3, 2]);
        let error = selected("*", &["--cloud-provider-endpoint=cloud:443"]).unwrap_err().to_string();
        assert!(error.ends_with("correct --cloud-provider-endpoint"), "{error}");
    }

    #[test]
    fn each_of_stock_s_spellings_works() {
        for spelling in ["node-lifecycle", "node-lifecycle-controller", "nodelifecycle"] {
            assert_eq!(selected(spelling, &[]).unwrap(), ["node-lifecycle"]);
            let rest = asked(&format!("*,-{spelling}"));
            assert!(rest.len() == asked("*").len() - 1 && !rest.contains(&"node-lifecycle"));
        }
    }

    #[test]
    fn the_first_mention_decides() {
        assert_eq!(asked("serviceaccount,-serviceaccount"), ["serviceaccount"]);
        assert!(asked("-serviceaccount,serviceaccount").is_empty());
    }

    #[test]
    fn an_unknown_name_is_refused_with_the_choices() {
        let error = selected("*,-nodelifecycles", &[]).unwrap_err().to_string();
        assert!([r#""nodelifecycles""#, "serviceaccount", "--controllers"].iter().all(|it| error.contains(it)));
    }

    #[test]
    fn a_controller_s_own_flags_can_turn_it_off_or_stop_start_up() {
        assert!(selected("garbage-collector", &["--enable-garbage-collector=false"]).unwrap().is_empty());
        let error = selected("*", &["--root-ca-file=/no/such/file"]).unwrap_err().to_string();
        assert!(error.ends_with("correct --root-ca-file"), "{error}");
    }

    #[test]
    fn each_syncs_flag_reaches_the_one_controller_that_it_names() {
        let command = Settings::augment_args(clap::Command::new("shoal"));
        let flags = command.get_arguments().filter_map(|arg| arg.get_long()).filter(|flag| flag.ends_with("-syncs"));
        let mut count = 0;
        for flag in flags {
            let settings = Settings::parse([format!("--{flag}=7").as_str()]);
            let reached = CONTROLLERS.iter().filter(|it| (it.syncs)(&settings) == NonZeroUsize::new(7));
            let reached: Vec<_> = reached.map(|it| it.name).collect();
            let [controller] = reached[..] else { panic!("--{flag} reaches {reached:?}") };
            let squeeze = |name: &str| name.replace('-', "");
            let expected = match squeeze(flag).replace("concurrent", "").trim_end_matches("syncs") {
                "rc" => "replicationcontroller",
                "gc" => "garbagecollector",
                "endpoint" => "endpoints",
                "service" => "servicelb",
                "serviceendpoint" => "endpointslice",
                "mirroringserviceendpoint" => "endpointslicemirroring",
                name => name,
            }
            .to_owned();
            assert_eq!(squeeze(controller), expected);
            count += 1;
        }
        assert_eq!(count, 22);
    }
}
