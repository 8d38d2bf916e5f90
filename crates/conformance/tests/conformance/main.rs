//! Black-box tests that see the manager through the API server alone. `SHOAL_MANAGER` picks `shoal` or `stock`.
//!
//! A test counts only once it passes against stock. To add an area, add a module and list its tests below.

mod identity;
mod kubectl;
mod node_lifecycle;

use std::process::ExitCode;

use shoal_testbed::harness::{self, Setup};

fn main() -> ExitCode {
    #[rustfmt::skip]
    let areas = [
        identity::tests(),
        kubectl::tests(),
        node_lifecycle::tests(),
    ];
    harness::run(Setup::FromEnvironment, areas)
}
