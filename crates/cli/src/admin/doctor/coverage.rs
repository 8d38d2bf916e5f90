//! Whether the workers run every controller that they should.

use std::collections::BTreeSet;

use shoal_api::v1;
use shoal_controllers::{CONTROLLERS, ControllerDescriptor, settings::Features};

use super::parity;
use crate::admin::skew::behaviours;

/// Stock runs it only with `--allocate-node-cidrs`.
pub(in crate::admin) const NODE_IPAM: &str = "node-ipam";

/// The controllers that stock or some worker runs, each with the workers that do not.
pub(in crate::admin) fn missing_controllers(
    status: &v1::FleetStatus,
    nodes_have_ranges: bool,
) -> Vec<(&str, Vec<&str>)> {
    let mut expected: BTreeSet<&str> =
        status.workers.iter().flat_map(|it| &it.controllers).map(String::as_str).collect();
    if parity::replaces_stock(status) {
        let defaults = behaviours(status).into_keys().next().map(Features::of).unwrap_or_default();
        let is_usual = |it: &&ControllerDescriptor| it.by_default && it.gates.iter().all(|gate| defaults.has(*gate));
        let usual = CONTROLLERS.iter().filter(is_usual).map(|it| it.name);
        expected.extend(usual.filter(|name| *name != NODE_IPAM || nodes_have_ranges));
    }
    let reachable = || status.workers.iter().filter(|worker| worker.state != "Unreachable");
    let missing = expected.into_iter().filter_map(|name| {
        let lacking = reachable().filter(|worker| !worker.controllers.iter().any(|it| it == name));
        let lacking: Vec<_> = lacking.map(|worker| worker.name.as_str()).collect();
        (!lacking.is_empty()).then_some((name, lacking))
    });
    missing.collect()
}

#[test]
fn what_stock_would_run_depends_on_the_version_that_the_workers_behave_as() {
    let expects_device_taints = |version: &str| {
        let status = v1::FleetStatus {
            manager_leases: vec![v1::ManagerLease {
                name: shoal_coordinator::STOCK_LEASE.into(),
                ..Default::default()
            }],
            workers: vec![v1::WorkerStatus { kubernetes: version.into(), ..Default::default() }],
            ..Default::default()
        };
        missing_controllers(&status, false).iter().any(|(name, _)| *name == "device-taint-eviction")
    };
    assert_eq!(["1.35", "1.36"].map(expects_device_taints), [false, true]);
}
