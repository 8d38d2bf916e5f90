//! Controllers that remove what is no longer wanted.

pub(crate) mod garbage_collector;
pub(crate) mod namespace;
pub(crate) mod pod_garbage_collector;

use crate::requests::{gather, try_all};
