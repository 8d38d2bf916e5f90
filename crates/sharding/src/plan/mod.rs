//! The plan: which workers belong to the fleet, and where each shard is.
//!
//! A worker is told only what a stored plan says. What a newer release wrote and this one does not know is carried
//! along unchanged.

mod fence;
mod profile;
mod quarantine;
mod size;
mod splits;
mod stored;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use serde::{Deserialize, Serialize};

pub use self::{
    fence::Fence,
    profile::Profile,
    quarantine::{Isolation, Quarantine},
    size::{MAX_ORDERS_BYTES, PlanFull},
    splits::{SplitRequest, SplitState},
    stored::DecodePlanError,
};
use crate::{Arrangement, KubeVersion, Layout, Shard, ShardSet};

/// The highest epoch, term or revision that is believed. Every JSON reader holds it exactly, and counting on from it
/// cannot overflow.
pub const MAX_COUNTER: u64 = 1 << 53;

/// Fields that only a newer release knows.
type Unknown = BTreeMap<String, serde_json::Value>;

/// Names one membership of one worker. Epochs only grow, and zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Epoch(pub u64);

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A random number that tells a worker's process from earlier ones of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Instance(pub u64);

/// A worker whose epoch is live.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    /// The worker's name.
    pub name: String,
    /// The worker's process.
    pub instance: Instance,
    /// How long the worker may go on writing after it last saw itself in the plan.
    pub timer: Duration,
    /// The epoch that its writes carry: its own, or a later one if that had to be fenced off.
    pub write_epoch: Epoch,
    /// The manager Lease that it acts under. Empty if the plan does not say.
    pub manager_lease: String,
    unknown: Unknown,
}

/// Where a shard is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Placement {
    /// Nobody acts for it, and it can be granted at once.
    #[default]
    Free,
    /// Granted to a worker.
    Owned(Epoch),
    /// Its owner has been asked to release it. A move is never called off, though it may end elsewhere.
    Moving {
        /// The owner.
        from: Epoch,
        /// Where it is meant to go, if there is such a worker.
        to: Option<Epoch>,
        /// The revision that began the move. Only a report from then on shows that it is released.
        since: u64,
    },
    /// A former owner may still write, for this long after the plan that said so was stored.
    Waiting(Duration),
}

impl Placement {
    /// The one worker that may act for the shard.
    pub fn owner(self) -> Option<Epoch> {
        match self {
            Self::Owned(owner) | Self::Moving { from: owner, .. } => Some(owner),
            Self::Free | Self::Waiting(_) => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Entry {
    placement: Placement,
    unknown: Unknown,
}

/// Which workers belong to a fleet, and where each shard is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    term: u64,
    revision: u64,
    newest_epoch: Epoch,
    members: BTreeMap<Epoch, Member>,
    /// By [`Shard::index`].
    shards: Vec<Entry>,
    /// Roles that only a newer release knows.
    newer_roles: BTreeMap<String, Entry>,
    splits: SplitState,
    drained: BTreeSet<String>,
    quarantine: Quarantine,
    kubernetes: Option<KubeVersion>,
    migrated_term: Option<u64>,
    unknown: Unknown,
}

impl Plan {
    /// The plan of a fleet that has never had a worker.
    pub fn new(layout: Layout) -> Self {
        Self {
            term: 0,
            revision: 0,
            newest_epoch: Epoch::default(),
            members: BTreeMap::new(),
            shards: vec![Entry::default(); Shard::COUNT],
            newer_roles: BTreeMap::new(),
            splits: SplitState::of(layout),
            drained: BTreeSet::new(),
            quarantine: Quarantine::default(),
            kubernetes: None,
            migrated_term: None,
            unknown: Unknown::default(),
        }
    }

    /// Replaces a plan that was lost, of which this is the last known version. Anybody may hold anything, so every
    /// epoch ends and every shard waits out the longest known timer.
    #[must_use]
    pub fn rebuilt(&self, timer: Duration) -> Self {
        let timer = self.longest_timer().unwrap_or_default().max(timer);
        let mut plan = self.successor();
        plan.members.clear();
        plan.placements_mut().for_each(|placement| *placement = Placement::Waiting(timer));
        plan
    }

    /// What a new leader stores first, so that the next write of any earlier leader fails.
    #[must_use]
    pub fn in_next_term(&self) -> Self {
        Self { term: self.term + 1, ..self.successor() }
    }

    /// An earlier release's plan, ready to be stored where this release keeps it. No counter falls below that of the
    /// `present` plan there.
    #[must_use]
    pub fn migrated(&self, present: Option<&Self>) -> Self {
        let present = present.unwrap_or(self);
        Self {
            term: self.term.max(present.term),
            revision: self.revision.max(present.revision),
            newest_epoch: self.newest_epoch.max(present.newest_epoch),
            migrated_term: Some(self.term),
            ..self.clone()
        }
    }

    /// Whether this descends from the `former` release's plan, and that release has not led since.
    pub fn is_migrated_from(&self, former: &Self) -> bool {
        self.migrated_term == Some(former.term)
    }

    /// The manager Leases that the workers act under.
    pub fn manager_leases(&self) -> BTreeSet<&str> {
        self.members.values().map(|member| member.manager_lease.as_str()).filter(|key| !key.is_empty()).collect()
    }

    /// How many times a leader has taken up the plan.
    pub fn term(&self) -> u64 {
        self.term
    }

    /// Grows with each version that is stored.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The highest epoch ever given out.
    pub fn newest_epoch(&self) -> Epoch {
        self.newest_epoch
    }

    /// Which namespaces are split.
    pub fn layout(&self) -> &Layout {
        &self.splits.layout
    }

    /// Which should be, and how far that has come.
    pub fn splits(&self) -> &SplitState {
        &self.splits
    }

    /// Which namespaces are isolated, and why.
    pub fn quarantine(&self) -> &Quarantine {
        &self.quarantine
    }

    /// What workers are told of namespaces.
    pub fn arrangement(&self) -> Arrangement {
        self.splits.arrangement(self.quarantine.isolated())
    }

    /// The longest that any present or former worker may go on writing after it last read the plan.
    pub fn longest_timer(&self) -> Option<Duration> {
        let waits = self.shards.iter().filter_map(|entry| match entry.placement {
            Placement::Waiting(timer) => Some(timer),
            _ => None,
        });
        self.members.values().map(|member| member.timer).chain(waits).max()
    }

    /// The names of the workers that are to have only what no other can serve.
    pub fn drained(&self) -> &BTreeSet<String> {
        &self.drained
    }

    /// The oldest version that an API server has or emulates, once a leader has found that out.
    pub fn kubernetes(&self) -> Option<KubeVersion> {
        self.kubernetes
    }

    /// The fence that bars every epoch that has ended.
    pub fn fence(&self) -> Fence {
        Fence { newest: self.newest_epoch, live: self.members.values().map(|member| member.write_epoch).collect() }
    }

    /// The workers whose epochs are live.
    pub fn members(&self) -> &BTreeMap<Epoch, Member> {
        &self.members
    }

    /// The live epoch of a process.
    pub fn epoch_of(&self, instance: Instance) -> Option<Epoch> {
        self.members.iter().find(|(_, member)| member.instance == instance).map(|(epoch, _)| *epoch)
    }

    /// Where `shard` is.
    pub fn placement(&self, shard: Shard) -> Placement {
        self.shards[shard.index()].placement
    }

    /// The shards whose placement passes `test`.
    pub fn select(&self, test: impl Fn(Placement) -> bool) -> ShardSet {
        Shard::all().filter(|shard| test(self.placement(*shard))).collect()
    }

    /// The shards for which a former owner may still write.
    pub fn waiting(&self) -> ShardSet {
        self.select(|placement| matches!(placement, Placement::Waiting(_)))
    }

    /// The shards that their owners are releasing.
    pub fn moving(&self) -> ShardSet {
        self.select(|placement| matches!(placement, Placement::Moving { .. }))
    }

    /// The shards that `epoch` may act for.
    pub fn shards_of(&self, epoch: Epoch) -> ShardSet {
        self.select(|placement| placement.owner() == Some(epoch))
    }

    pub(crate) fn newer_roles_of(&self, epoch: Epoch) -> Vec<String> {
        let owned = self.newer_roles.iter().filter(|(_, entry)| entry.placement == Placement::Owned(epoch));
        owned.map(|(name, _)| name.clone()).collect()
    }

    pub(crate) fn successor(&self) -> Self {
        Self { revision: self.revision + 1, ..self.clone() }
    }

    pub(crate) fn same_assignments(&self, other: &Self) -> bool {
        (&self.members, &self.shards, &self.splits, &self.drained, &self.quarantine, self.kubernetes)
            == (&other.members, &other.shards, &other.splits, &other.drained, &other.quarantine, other.kubernetes)
    }

    pub(crate) fn splits_mut(&mut self) -> &mut SplitState {
        &mut self.splits
    }

    pub(crate) fn quarantine_mut(&mut self) -> &mut Quarantine {
        &mut self.quarantine
    }

    pub(crate) fn set_kubernetes(&mut self, version: KubeVersion) {
        self.kubernetes = Some(version);
    }

    pub(crate) fn set_drained(&mut self, name: &str, drained: bool) {
        if drained {
            self.drained.insert(name.to_owned())
        } else {
            self.drained.remove(name)
        };
    }

    /// Makes sure that no epoch up to `epoch` is given out.
    pub(crate) fn skip_to(&mut self, epoch: Epoch) {
        self.newest_epoch = self.newest_epoch.max(epoch);
    }

    pub(crate) fn place(&mut self, shard: Shard, placement: Placement) {
        self.shards[shard.index()].placement = placement;
    }

    /// Gives a worker an epoch above every other, and above the one that it `knows`.
    pub(crate) fn admit(&mut self, profile: &Profile, knows: Epoch) {
        self.newest_epoch = Epoch(self.newest_epoch.max(knows).0 + 1);
        let member = Member {
            name: profile.name.clone(),
            instance: profile.instance,
            timer: profile.timers.permit(),
            write_epoch: self.newest_epoch,
            manager_lease: profile.manager_lease.clone(),
            unknown: Unknown::default(),
        };
        self.members.insert(self.newest_epoch, member);
    }

    /// Has a worker write under a new epoch, so that the fence can bar what it has sent so far. It keeps its shards.
    pub(crate) fn renew_write_epoch(&mut self, epoch: Epoch) {
        if let Some(member) = self.members.get_mut(&epoch) {
            self.newest_epoch.0 += 1;
            member.write_epoch = self.newest_epoch;
        }
    }

    /// Ends an epoch. Whatever it still has waits out its timer.
    pub(crate) fn revoke(&mut self, epoch: Epoch) {
        let Some(member) = self.members.remove(&epoch) else { return };
        for placement in self.placements_mut().filter(|placement| placement.owner() == Some(epoch)) {
            *placement = Placement::Waiting(member.timer);
        }
    }

    fn placements_mut(&mut self) -> impl Iterator<Item = &mut Placement> {
        self.shards.iter_mut().chain(self.newer_roles.values_mut()).map(|entry| &mut entry.placement)
    }
}
