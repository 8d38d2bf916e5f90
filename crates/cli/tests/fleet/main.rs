//! Fleets of real processes, on one real cluster.
//!
//! Each test has a fleet of its own, kept in the test's namespace. Those whose fleets run controllers act on the whole
//! cluster, and so run alone.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it works with real processes, in real time")]

mod admin;
mod bad_input;
mod batch;
mod canary;
mod chart;
mod chart_values;
mod containment;
mod coordinators;
mod credentials;
#[cfg(feature = "demo")]
mod demo;
mod dependencies;
mod emulation;
mod everywhere;
mod exclusion;
mod failing_kinds;
mod fence;
mod garbage;
mod hosts;
mod installers;
mod keys;
mod kubeadm;
mod label_faults;
mod labels;
mod membership;
mod migration;
mod monitoring;
mod moves;
mod nodes;
mod observe;
mod operating;
mod orders;
mod plan;
mod prometheus;
mod reshaping;
mod rig;
mod root_ca;
mod secure_port;
mod security;
mod sets;
mod split;
mod stock;
mod stock_flags;
mod storage;
mod versions;
mod watches;
mod workloads;

use shoal_testbed::harness::{self, Setup};

fn main() -> std::process::ExitCode {
    if std::env::args().nth(1).as_deref() == Some(containment::faulty_worker::FLAG) {
        return std::process::Termination::report(containment::faulty_worker::main());
    }
    let modules = [
        admin::tests(),
        bad_input::tests(),
        batch::tests(),
        canary::tests(),
        chart::tests(),
        chart_values::tests(),
        containment::tests(),
        coordinators::tests(),
        credentials::tests(),
        #[cfg(feature = "demo")]
        demo::tests(),
        dependencies::tests(),
        emulation::tests(),
        everywhere::tests(),
        exclusion::tests(),
        failing_kinds::tests(),
        fence::tests(),
        garbage::tests(),
        hosts::tests(),
        installers::tests(),
        label_faults::tests(),
        labels::tests(),
        kubeadm::tests(),
        keys::tests(),
        membership::tests(),
        migration::tests(),
        monitoring::tests(),
        moves::tests(),
        nodes::tests(),
        observe::tests(),
        operating::tests(),
        orders::tests(),
        plan::tests(),
        prometheus::tests(),
        reshaping::tests(),
        root_ca::tests(),
        secure_port::tests(),
        security::tests(),
        sets::tests(),
        split::tests(),
        stock::tests(),
        storage::tests(),
        versions::tests(),
        watches::tests(),
        workloads::tests(),
        stock_flags::tests(),
    ];
    harness::run(Setup::NoManager, modules)
}
