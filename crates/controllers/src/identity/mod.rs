//! Controllers that give pods and people their identity.

mod furnish;
pub(crate) mod root_ca_publisher;
pub(crate) mod service_account;
