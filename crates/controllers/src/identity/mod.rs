//! Controllers that give pods, nodes and people their identity.

pub(crate) mod bootstrap;
mod config_map;
pub(crate) mod csr;
mod expiry_cleaner;
mod per_namespace;
mod pki;
pub(crate) mod pod_certificate_cleaner;
pub(crate) mod role_aggregation;
mod root_ca;
pub(crate) mod root_ca_publisher;
mod secret;
pub(crate) mod service_account;
pub(crate) mod token;
pub(crate) mod trust_bundle;
