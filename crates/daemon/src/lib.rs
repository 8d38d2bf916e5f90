//! The long-running side of `shoal`: it takes stock's flags, opens the secure port, sets up logs and traces, and starts
//! a coordinator, a worker or both.

#![allow(
    clippy::disallowed_methods,
    clippy::disallowed_types,
    reason = "no simulation runs the logs, the flags or the secure port"
)]

pub mod alias;
mod command;
mod controller_set;
mod flags;
mod observe;
mod secure;
mod serve;
pub mod stock;

pub use command::{Daemon, check_worker_flag, parse};
pub use flags::{FleetFlags, USUAL_NAMESPACE, namespace, object_name};
pub use observe::logs_are_json;
pub use serve::stop_on_signal;

/// For requests that no controller sends.
const USER_AGENT: &str = concat!("shoal/", env!("CARGO_PKG_VERSION"));
