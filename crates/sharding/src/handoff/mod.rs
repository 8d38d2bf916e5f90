//! How shards change hands: the coordinator's side ([`Leader`]) and the worker's ([`Follower`]).
//!
//! Each message states all that its sender knows, so any may be lost, late or repeated. At most one worker acts for a
//! shard, because a shard gets a new owner in only three ways:
//!
//! - its owner reports, at a revision that asked for it, that it has let go;
//! - the fence bars the epoch that its owner wrote under; or
//! - its owner's epoch has been out of the stored plan for longer than that worker's timer.

mod contact;
mod failing_kind;
mod failure_detector;
mod follower;
mod leader;
mod load_report;
mod permit;
#[cfg(test)]
mod simulation;
mod stall;
mod turnstile;

use std::collections::BTreeMap;

pub use self::{
    contact::Contact,
    failing_kind::{FailingKind, Obstacle},
    failure_detector::NameTaken,
    follower::{Action, Check, Follower, Progress, Release},
    leader::{Leader, Move, Overview, Policy, Refusal, Request},
    load_report::{LoadReport, NamespaceLoad, ShardLoad},
    stall::Stall,
    turnstile::{Admission, Probation, Turnstile, Working},
};
pub use crate::plan::Profile;
use crate::{Arrangement, Epoch, ShardSet};

/// For each resource, a resourceVersion that a list must not be older than.
pub type Versions = BTreeMap<String, u64>;

/// Whether a worker can act.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Condition {
    /// Its cluster-wide caches have not synced.
    #[default]
    Starting,
    /// It is well, but the manager Lease is not the fleet's.
    Standby,
    /// It may write.
    Active,
    /// It cannot confirm the plan or the manager Lease.
    Paused,
    /// It found its epoch gone from the plan, and needs another.
    Revoked,
}

/// What a worker tells the leader.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Report {
    /// Grows with each report of a process.
    pub sequence: u64,
    /// The newest epoch that it was given.
    pub epoch: Epoch,
    /// The newest revision that it has followed in that epoch.
    pub revision: u64,
    /// Whether it can act.
    pub condition: Condition,
    /// It has lost [`Contact`] with the API server, or has not read the plan for as long as it may be silent.
    pub cut_off: bool,
    /// It wants to hand off everything and exit.
    pub leaving: bool,
    /// The shards that it may act for, including those that it is still releasing.
    pub holding: ShardSet,
    /// The shards that it has listed and is reconciling, with every controller that waits for no failing kind.
    pub serving: ShardSet,
    /// The kinds that it cannot list or watch.
    pub failing: Vec<FailingKind>,
    /// Finished releases that the plan does not show yet.
    pub handoffs: Vec<Handoff>,
    /// The home slots in whose namespaces it has halted, with no write left that could land.
    pub halted: ShardSet,
    /// The serial of the orders that it has carried out.
    pub orders: u64,
    /// What has stood still for too long.
    pub stalls: Vec<Stall>,
}

impl Report {
    /// The stall that keeps all of its controllers from running, if there is one.
    pub fn blocked(&self) -> Option<&Stall> {
        self.stalls.iter().find(|stall| stall.blocks_thread)
    }
}

/// How a release ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Handoff {
    /// The revision that asked for it.
    pub revision: u64,
    /// The shards that were left in a known state.
    pub clean: Baseline,
    /// The shards with a write of unknown outcome, which must wait out the timer.
    pub unsettled: ShardSet,
}

/// A list that is not older than `versions` shows every write of the last owner of `shards`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Baseline {
    /// The shards that this is true of.
    pub shards: ShardSet,
    /// The oldest versions that will do.
    pub versions: Versions,
}

/// What the leader tells a worker: its part of a stored plan.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Grant {
    /// The worker's epoch.
    pub epoch: Epoch,
    /// The epoch for its writes to carry.
    pub write_epoch: Epoch,
    /// The plan's revision.
    pub revision: u64,
    /// The shards to serve. Any other is to be released.
    pub shards: ShardSet,
    /// More roles to serve, which the worker's release knows and the leader's does not.
    pub newer_roles: Vec<String>,
    /// The shards whose handoff the leader still waits for.
    pub releasing: ShardSet,
    /// What spares new shards a consistent list.
    pub baselines: Vec<Baseline>,
    /// Which namespaces are split.
    pub arrangement: Arrangement,
    /// What it must take up by turns.
    pub probation: Probation,
}
