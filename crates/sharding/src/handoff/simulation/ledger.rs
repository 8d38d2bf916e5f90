//! The objects of the cluster, the writes on their way to them, and the judge of those that land.
//!
//! The rule is that a write must rest on a view that has every write by anybody else. So a late write shows either
//! when it lands, or when the successor that missed it acts.

use std::time::Duration;

use shoal_seams::Instant;

use super::server::Server;
use crate::{Class, Epoch, Instance, Layout, Role, Shard, Slot, Timers};

/// A set of objects, one bit each: first one for each role, then Deployments.
pub type Objects = u64;

pub const COUNT: usize = Objects::BITS as usize;
pub const ALL: Objects = Objects::MAX;

/// The namespaces that are split and merged. Half of the Deployments are in them, and the rest have one each.
pub const SPLITTABLE: [&str; 2] = ["shop", "bank"];

/// The timer allows a write this long after its permit to land.
const MARGIN: Duration = Duration::from_secs(1);

pub fn members(objects: Objects) -> impl Iterator<Item = usize> {
    (0..COUNT).filter(move |object| (objects >> object) & 1 == 1)
}

/// The shard of an object under `layout`, and the home slot of its namespace.
pub fn locate(object: usize, layout: &Layout) -> (Shard, Option<Slot>) {
    if let Some(&role) = Role::ALL.get(object) {
        return (role.into(), None);
    }
    let namespace = SPLITTABLE.get(object % 4).map_or_else(|| format!("team-{object}"), |&name| name.to_owned());
    (layout.workload_slot(Class::Workload, &namespace, &format!("app-{object}")).into(), Some(Slot::home(&namespace)))
}

/// A promise that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// Two workers could each have had a write of one object admitted at the same moment.
    TwoOwners,
    /// A former owner's write was admitted after its successor had listed the object.
    LateWrite,
    /// A list at the versions that were handed over lacked a write that had already landed.
    StaleBaseline,
    TogetherWithStock,
    Unsettled,
}

/// A worker's knowledge of an object.
#[derive(Clone, Copy)]
pub struct View {
    /// It has every write up to this version.
    pub version: u64,
    /// The cluster's version when it was listed, which is later if a baseline was trusted.
    pub listed_at: u64,
}

#[derive(Clone, Copy)]
pub struct Write {
    pub object: usize,
    pub shard: Shard,
    pub author: Instance,
    pub epoch: Epoch,
    pub view: View,
    pub sent: Instant,
    /// The end of the permit under which it was sent.
    pub permit: Instant,
    pub lands: Instant,
    /// The controllers that sent it have been replaced, so to their successors it is a stranger's.
    pub is_orphaned: bool,
}

/// What happened, to show that a run was not too tame to mean anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub changes_of_writer: usize,
    pub writes_on_baselines: usize,
    pub writes_barred: usize,
    pub unsettled_releases: usize,
    pub layouts_followed: usize,
    pub changes_of_controllers: usize,
    pub takeovers: usize,
    pub rebuilds: usize,
}

pub struct Ledger {
    pub version: u64,
    /// For each object, the version of its last write and the author, who is nobody for stock or an orphaned write.
    last: [(u64, Option<Instance>); COUNT],
    /// For each object, the version of the last write by anybody but that author.
    last_by_another: [u64; COUNT],
    pub in_flight: Vec<Write>,
    stock_acted: Option<Instant>,
    pub tally: Tally,
}

impl Ledger {
    pub fn new() -> Self {
        let (last, last_by_another) = ([(0, None); COUNT], [0; COUNT]);
        Self { version: 0, last, last_by_another, in_flight: Vec::new(), stock_acted: None, tally: Tally::default() }
    }

    /// The version of the last write of `object`, if that was by `author`.
    pub fn own_write(&self, object: usize, author: Instance) -> Option<u64> {
        Some(self.last[object]).filter(|(_, by)| *by == Some(author)).map(|(version, _)| version)
    }

    pub fn change_controllers(&mut self, worker: Instance) {
        self.in_flight.iter_mut().for_each(|write| write.is_orphaned |= write.author == worker);
        self.tally.changes_of_controllers += 1;
    }

    pub fn stock_writes(&mut self, now: Instant) {
        self.stock_acted = Some(now);
        (0..COUNT).for_each(|object| self.record(object, None));
    }

    pub fn land(&mut self, server: &Server, timers: Timers, now: Instant) -> Result<(), Violation> {
        for write in self.in_flight.extract_if(.., |write| write.lands <= now).collect::<Vec<_>>() {
            if write.shard.is_fenced() && !server.enforced.admits(write.epoch) {
                self.tally.writes_barred += 1;
            } else if !self.is_beyond_the_promise(&write, server, timers) {
                self.judge(&write)?;
                self.record(write.object, Some(write.author).filter(|_| !write.is_orphaned));
            }
        }
        Ok(())
    }

    /// The timer cannot stop a write that is held up for longer than its margin. Only the fence does, and not once the
    /// fleet has had to go on without it, or has left the cluster to stock.
    fn is_beyond_the_promise(&self, write: &Write, server: &Server, timers: Timers) -> bool {
        let timed_out = |ended| ended + timers.permit() <= write.lands;
        write.lands > write.permit + MARGIN
            && (server.ended(write.author, write.epoch).is_some_and(timed_out) || self.stock_acted > Some(write.sent))
    }

    fn judge(&mut self, write: &Write) -> Result<(), Violation> {
        let (version, author) = self.last[write.object];
        let foreign = if author == Some(write.author) { self.last_by_another[write.object] } else { version };
        self.tally.writes_on_baselines += usize::from(write.view.version < write.view.listed_at);
        self.tally.takeovers += usize::from(author.is_none() && version > 0 && write.object == COUNT - 1);
        if foreign > write.view.listed_at {
            Err(Violation::LateWrite)
        } else if foreign > write.view.version {
            Err(Violation::StaleBaseline)
        } else {
            Ok(())
        }
    }

    fn record(&mut self, object: usize, author: Option<Instance>) {
        self.version += 1;
        let (version, former) = std::mem::replace(&mut self.last[object], (self.version, author));
        if former != author {
            self.last_by_another[object] = version;
            self.tally.changes_of_writer += 1;
        }
    }
}
