//! Whether the version of Kubernetes that workers behave as suits the API servers.

use std::collections::BTreeMap;

use shoal_api::v1;
use shoal_controllers::CONTROLLERS;
use shoal_sharding::KubeVersion;

/// Some workers are newer than the oldest API server, or more than one version older.
#[derive(Debug, thiserror::Error)]
#[error("the API server is {servers}, and shoal behaves as {version} on {}", workers.join(", "))]
pub(super) struct Skew {
    servers: KubeVersion,
    version: KubeVersion,
    workers: Vec<String>,
}

impl Skew {
    /// The first that the fleet has, beside API servers of this version.
    pub(super) fn beside(servers: KubeVersion, status: &v1::FleetStatus) -> Option<Self> {
        let (version, workers) = behaviours(status).into_iter().find(|(version, _)| !version.suits(servers))?;
        Some(Self { servers, version, workers })
    }

    /// The same, for the version in its plan.
    pub(super) fn of(status: &v1::FleetStatus) -> Option<Self> {
        Self::beside(status.oldest_server.parse().ok()?, status)
    }
}

/// Each version that some workers behave as, with their names.
pub(super) fn behaviours(status: &v1::FleetStatus) -> BTreeMap<KubeVersion, Vec<String>> {
    let mut behaviours = BTreeMap::<_, Vec<_>>::new();
    for worker in &status.workers {
        if let Some(version) = behaviour(worker) {
            behaviours.entry(version).or_default().push(worker.name.clone());
        }
    }
    behaviours
}

/// A release that names no version has only the oldest. A custom operator has none.
fn behaviour(worker: &v1::WorkerStatus) -> Option<KubeVersion> {
    let is_stocks = |name: &String| CONTROLLERS.iter().any(|it| it.name == name);
    let replaces_stock = !worker.controllers.is_empty() && worker.controllers.iter().all(is_stocks);
    worker.kubernetes.parse().ok().or(replaces_stock.then_some(KubeVersion::OLDEST))
}

/// Each reason why some workers do not follow the plan's version, with their names.
pub(super) fn held_back(status: &v1::FleetStatus) -> BTreeMap<&str, Vec<&str>> {
    let mut reasons = BTreeMap::<_, Vec<_>>::new();
    for worker in status.workers.iter().filter(|worker| !worker.held_back.is_empty()) {
        reasons.entry(worker.held_back.as_str()).or_default().push(worker.name.as_str());
    }
    reasons
}

/// The versions in one line, unless none is known.
pub(super) fn summary(status: &v1::FleetStatus) -> Option<String> {
    let servers = match (status.oldest_server.as_str(), status.newest_server.as_str()) {
        ("", _) => None,
        (oldest, newest) if ["", oldest].contains(&newest) => Some(format!("the API servers are {oldest}")),
        (oldest, newest) => Some(format!("the API servers are going from {oldest} to {newest}")),
    };
    let versions = Vec::from_iter(behaviours(status).keys().map(ToString::to_string)).join(" and ");
    let workers = (!versions.is_empty()).then(|| format!("the workers behave as {versions}"));
    servers.into_iter().chain(workers).reduce(|servers, workers| format!("{servers}, and {workers}"))
}

#[test]
fn workers_may_trail_the_servers_by_one_version_and_an_operator_has_none() {
    let worker = |(name, version): (&str, &str)| v1::WorkerStatus {
        name: name.into(),
        kubernetes: version.into(),
        ..Default::default()
    };
    let workers = [("a", "1.35"), ("b", "1.36"), ("c", "1.35"), ("operator", "")].map(worker).to_vec();
    let status = |servers: &str| v1::FleetStatus {
        oldest_server: servers.into(),
        newest_server: "1.36".into(),
        workers: workers.clone(),
        ..Default::default()
    };
    let skew = |servers| Skew::of(&status(servers)).map(|skew| skew.to_string());
    assert_eq!([skew(""), skew("1.36")], [None, None]);
    assert_eq!(skew("1.35").unwrap(), "the API server is 1.35, and shoal behaves as 1.36 on b");
    assert_eq!(skew("1.37").unwrap(), "the API server is 1.37, and shoal behaves as 1.35 on a, c");
    assert_eq!(
        summary(&status("1.35")).unwrap(),
        "the API servers are going from 1.35 to 1.36, and the workers behave as 1.35 and 1.36"
    );
}

#[test]
fn a_worker_that_names_no_version_has_the_oldest_unless_it_is_an_operator() {
    let running = |name: &str| v1::WorkerStatus { controllers: vec![name.into()], ..Default::default() };
    assert_eq!(["job", "website"].map(|name| behaviour(&running(name))), [Some(KubeVersion::OLDEST), None]);
}
