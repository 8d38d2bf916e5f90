//! Fleets of real processes, on one real cluster.
//!
//! Each test has a fleet of its own, kept in the test's namespace. Those whose fleets run controllers act on the whole
//! cluster, and so run alone.

mod admin;
mod bad_input;
mod coordinators;
mod garbage;
mod membership;
mod plan;
mod rig;
mod security;
mod sets;

use shoal_testbed::harness::{self, Setup};

fn main() -> std::process::ExitCode {
    let modules = [
        admin::tests(),
        bad_input::tests(),
        coordinators::tests(),
        garbage::tests(),
        membership::tests(),
        plan::tests(),
        security::tests(),
        sets::tests(),
    ];
    harness::run(Setup::NoManager, modules)
}
