//! Controllers that look after the API server's own kinds.

pub(crate) mod migrator;
pub(crate) mod policy_status;
pub(crate) mod storage_versions;
