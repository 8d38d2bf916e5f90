//! Which controllers there are, and which of them `--controllers` turns on.

use std::num::NonZeroUsize;

use shoal_runtime::Registration;

/// What controllers take from the command line.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The certificates to publish in every namespace, as PEM.
    pub root_ca: Option<String>,
    /// How many finished pods the cluster may have before the oldest are deleted. `None` is no limit.
    pub terminated_pod_threshold: Option<NonZeroUsize>,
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
    Entry { name: "replicaset", alias: "replicaset", register: crate::workloads::replicaset::register },
    Entry { name: "replicationcontroller", alias: "replicationcontroller", register: crate::workloads::replicaset::register_replication_controllers },
    Entry { name: "deployment", alias: "deployment", register: crate::workloads::deployment::register },
    Entry { name: "statefulset", alias: "statefulset", register: crate::workloads::statefulset::register },
    Entry { name: "daemonset", alias: "daemonset", register: crate::workloads::daemonset::register },

    // Network
    Entry { name: "endpoints", alias: "endpoint", register: crate::network::endpoints::register },
    Entry { name: "endpointslice", alias: "endpointslice", register: crate::network::endpointslice::register },
    Entry { name: "endpointslice-mirroring", alias: "endpointslicemirroring", register: crate::network::mirroring::register },

    // Lifecycle
    Entry { name: "garbage-collector", alias: "garbagecollector", register: crate::lifecycle::garbage_collector::register },
    Entry { name: "namespace", alias: "namespace", register: crate::lifecycle::namespace::register },
    Entry { name: "pod-garbage-collector", alias: "podgc", register: crate::lifecycle::pod_garbage_collector::register },

    // Nodes
    Entry { name: "node-lifecycle", alias: "nodelifecycle", register: crate::nodes::node_lifecycle::register },

    // Identity
    Entry { name: "serviceaccount", alias: "serviceaccount", register: crate::identity::service_account::register },
    Entry { name: "root-ca-certificate-publisher", alias: "root-ca-cert-publisher", register: crate::identity::root_ca_publisher::register },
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

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(choices: &str) -> Result<Vec<&'static str>, UnknownController> {
        let choices: Vec<_> = choices.split_terminator(',').map(str::to_owned).collect();
        Ok(select(&choices, &Settings::default())?.iter().map(Registration::name).collect())
    }

    #[test]
    fn a_star_is_every_controller_under_its_listed_name() {
        assert_eq!(selected("*").unwrap().join(", "), names());
        assert!(selected("").unwrap().is_empty());
    }

    #[test]
    fn each_of_stock_s_spellings_works() {
        for spelling in ["node-lifecycle", "node-lifecycle-controller", "nodelifecycle"] {
            assert_eq!(selected(spelling).unwrap(), ["node-lifecycle"]);
            let rest = selected(&format!("*,-{spelling}")).unwrap();
            assert!(rest.len() == CONTROLLERS.len() - 1 && !rest.contains(&"node-lifecycle"));
        }
    }

    #[test]
    fn the_first_mention_decides() {
        assert_eq!(selected("serviceaccount,-serviceaccount").unwrap(), ["serviceaccount"]);
        assert!(selected("-serviceaccount,serviceaccount").unwrap().is_empty());
    }

    #[test]
    fn an_unknown_name_is_refused_with_the_choices() {
        let error = selected("*,-nodelifecycles").unwrap_err().to_string();
        assert!(error.contains(r#""nodelifecycles""#) && error.contains("serviceaccount"), "{error}");
    }
}
