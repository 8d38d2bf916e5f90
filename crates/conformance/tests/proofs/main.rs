//! Proofs that cut across controllers. Each starts a cluster and managers of its own.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it works with real processes, in real time")]

mod differential;
mod faults;
mod quiet;
mod scenarios;
mod script;
mod swap;
