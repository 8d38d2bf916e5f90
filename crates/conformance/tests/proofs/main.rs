//! Proofs that cut across controllers. Each starts a cluster and managers of its own.

mod differential;
mod faults;
mod quiet;
mod scenarios;
mod script;
mod swap;
