//! A worker that is alive, and does not get on with its work.

use std::time::Duration;

use crate::{Shard, Timers};

/// Work that has stood still for [`Timers::stall`], and not for want of the API server.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stall {
    /// The controller of the reconcile that is stuck. Empty if the thread is stuck outside any.
    pub controller: String,
    /// That reconcile's shard.
    pub shard: Option<Shard>,
    /// Its namespace. Empty for a role's.
    pub namespace: String,
    /// It keeps the thread that all controllers share, so the worker can neither serve nor hand off.
    pub blocks_thread: bool,
}

impl Timers {
    /// How long work must stand still to count as stalled: as long as stock's standby waits for a leader that hangs.
    pub fn stall(self) -> Duration {
        self.lease()
    }
}
