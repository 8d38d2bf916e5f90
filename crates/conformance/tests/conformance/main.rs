//! Black-box tests that see the manager through the API server alone. `SHOAL_MANAGER` picks `shoal` or `stock`.
//!
//! A test counts only once it passes against stock. To add an area, add a module and list its tests below.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it works with real processes, in real time")]

mod api;
mod batch;
mod deletion_faults;
mod extensions;
mod field_managers;
mod garbage_collector;
mod identity;
mod kubectl;
mod namespace;
mod network;
mod nodes;
mod pod_garbage_collector;
mod policy;
mod profiles;
mod replicas;
mod sets;
mod storage;
mod workloads;

use std::process::ExitCode;

use shoal_testbed::harness::{self, Setup};

fn main() -> ExitCode {
    #[rustfmt::skip]
    let areas = [
        batch::tests(),
        api::tests(),
        field_managers::tests(),
        deletion_faults::tests(),
        garbage_collector::tests(),
        identity::tests(),
        kubectl::tests(),
        namespace::tests(),
        network::tests(),
        nodes::tests(),
        pod_garbage_collector::tests(),
        policy::tests(),
        replicas::tests(),
        sets::tests(),
        storage::tests(),
        workloads::tests(),
    ];
    harness::run(Setup::FromEnvironment, areas.map(|tests| profiles::SHARED.of(tests)))
}
