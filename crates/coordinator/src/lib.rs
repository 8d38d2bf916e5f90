//! The coordinator. Any number may run; the one that holds the coordinator Lease keeps the plan, the certificates and the
//! manager Lease, and serves gRPC.
//!
//! The election only avoids wasted work. Safety rests on the plan's compare-and-swap, so it survives two leaders.

mod admin;
mod authorizer;
mod config;
mod election;
mod error;
mod fence;
mod manager_lease;
mod metrics;
mod namespaces;
mod pki;
mod planning;
mod run;
mod server;
mod session;
mod store;
mod streams;
mod term;
#[cfg(test)]
mod testing;
mod versions;

pub use crate::{
    config::{Coordinator, Fencing, STOCK_LEASE, permissions},
    error::Error,
    server::Connection,
};
