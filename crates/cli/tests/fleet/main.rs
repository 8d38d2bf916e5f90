//! Fleets of real processes, on one real cluster.
//!
//! Each test has a fleet of its own, kept in the test's namespace. Those whose fleets run controllers act on the whole
//! cluster, and so run alone.

mod admin;
mod bad_input;
mod batch;
mod coordinators;
mod demo;
mod garbage;
mod keys;
mod kubeadm;
mod labels;
mod membership;
mod nodes;
mod plan;
mod rig;
mod secure_port;
mod security;
mod sets;
mod split;
mod stock;
mod stock_flags;
mod storage;
mod watches;
mod workloads;

use shoal_testbed::harness::{self, Setup};

fn main() -> std::process::ExitCode {
    let modules = [
        admin::tests(),
        bad_input::tests(),
        batch::tests(),
        coordinators::tests(),
        demo::tests(),
        garbage::tests(),
        labels::tests(),
        kubeadm::tests(),
        keys::tests(),
        membership::tests(),
        nodes::tests(),
        plan::tests(),
        secure_port::tests(),
        security::tests(),
        sets::tests(),
        split::tests(),
        stock::tests(),
        storage::tests(),
        watches::tests(),
        workloads::tests(),
        stock_flags::tests(),
    ];
    harness::run(Setup::NoManager, modules)
}
