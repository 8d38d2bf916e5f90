//! The testbed's own tests, on a real cluster with no manager.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it works with real processes, in real time")]

mod cleanup;
mod cluster;
mod nodes;
mod proxy;

use std::process::ExitCode;

use shoal_testbed::harness::{self, Setup};

fn main() -> ExitCode {
    if std::env::var_os(cleanup::OWNER_VARIABLE).is_some() {
        return cleanup::own_a_cluster();
    }
    harness::run(Setup::NoManager, [cleanup::tests(), cluster::tests(), nodes::tests(), proxy::tests()])
}
