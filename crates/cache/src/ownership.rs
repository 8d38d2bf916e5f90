//! What this worker owns, as one value. It takes each shard from acquired, through listed, to served, and back.
//!
//! A shard is served only under a permit, and only from caches that have been listed, or have caught up with etcd, under
//! that same permit. A namespace that was split or merged is served only from consistent lists that began under the new
//! layout. Each controller is served as soon as its own caches allow.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use shoal_kinds::{Freshness, Version};
use shoal_seams::Instant;
use shoal_sharding::{Arrangement, Layout, Namespaces, Shard, ShardSet, Slot};

/// A worker that finds the manager Lease free stands by for less than this, and would list only to catch up at once.
const BRIEFEST_STANDBY: Duration = Duration::from_secs(1);

/// For each resource, a resourceVersion that covers all of a previous owner's writes. A resource that is missing is
/// listed consistently. So to merge several reports, keep the resources that all of them have, at their greatest.
pub type Versions = BTreeMap<String, u64>;

/// What the caches must hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    /// Grows by one each time that the caches must list.
    pub serial: u64,
    /// The shards to keep the objects of.
    pub held: ShardSet,
    /// Which namespaces are split.
    pub layout: Arc<Layout>,
    /// Where labels may follow an earlier layout.
    pub relabelling: Arc<Namespaces>,
    /// The namespaces that no slot lists or acts in.
    pub isolated: Arc<Namespaces>,
    /// A cache that has not synced to this serial is from before the server's versions went back.
    pub reset_at: u64,
    /// The shards that `serial` lists for, and what their previous owners reported.
    pub(crate) gained: ShardSet,
    pub(crate) versions: Option<Arc<Versions>>,
    /// Those shards were cached under the serial before, and only what others have lately written may be missing.
    pub(crate) is_warm: bool,
}

/// The first holds nothing, and has the cluster-scoped kinds listed.
impl Default for Assignment {
    fn default() -> Self {
        let (held, layout, relabelling, isolated, reset_at, gained, versions, is_warm) = Default::default();
        Self { serial: 1, held, layout, relabelling, isolated, reset_at, gained, versions, is_warm }
    }
}

impl Assignment {
    /// What a cache that has synced to an earlier serial must list for, and how recent its lists must be.
    pub(crate) fn gain_since(&self, synced_to: u64, cache: &str) -> (ShardSet, Freshness) {
        let reported = || Version(*self.versions.as_ref()?.get(cache)?).known();
        match self.serial.saturating_sub(synced_to) {
            0 => (ShardSet::EMPTY, Freshness::ANY),
            1 => (self.gained, reported().map_or(Freshness::Consistent, Freshness::NotOlderThan)),
            _ => (self.held, Freshness::Consistent),
        }
    }
}

/// Some shards, and for their slots some namespaces, which are named by their home slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Territory {
    /// The shards.
    pub shards: ShardSet,
    /// The homes.
    pub homes: ShardSet,
}

impl Territory {
    /// Whether it has the work of `shard` in the namespaces of `home`. A role's work has no home.
    pub fn contains(&self, shard: Shard, home: Option<Slot>) -> bool {
        self.shards.contains(shard) && home.is_none_or(|home| self.homes.contains(home))
    }
}

/// Something that bears on ownership.
#[derive(Clone, Debug)]
pub enum Order {
    /// Take on shards, with what their last owners reported.
    Acquire(ShardSet, Option<Versions>),
    /// Stop serving shards, and go on caching them until their report is made.
    Leave(ShardSet),
    /// Stop caching shards that were left.
    Forget(ShardSet),
    /// Let writes start until then.
    Permit(Instant),
    /// Serve nothing until the next permit.
    Revoke,
    /// Keep the caches warm until then, as the permit is all that is lacking.
    StandBy(Instant),
    /// Follow a step of a split or a merge.
    Arrange(Arrangement),
    /// The server's versions have gone back, so nothing that is cached can be trusted.
    Reset,
    /// Only this has anything served.
    Advance {
        /// The serial that every cache has synced to.
        synced_to: u64,
        /// The same, but for the caches that are blocked.
        settled_to: u64,
        /// Where writes are under way.
        busy: Territory,
    },
}

/// What this worker owns, and how far it has come with each part.
#[derive(Debug, Default)]
pub struct Ownership {
    deadline: Option<Instant>,
    /// The caches follow what is acquired until then, even with no permit. A worker that is out of touch for longer may
    /// miss a restore of etcd, and must list again.
    warm_until: Option<Instant>,
    standing_by_since: Option<Instant>,
    acquired: ShardSet,
    /// Roles that wait until the slots which came with them are served, as their lists are of the whole cluster.
    deferred: Vec<(ShardSet, Option<Versions>)>,
    leaving: ShardSet,
    /// Shards, each served from the caches that have synced to its serial.
    gains: Vec<(u64, ShardSet)>,
    /// The homes of split or merged namespaces, likewise.
    moves: Vec<(u64, ShardSet)>,
    /// The homes that the arrangement halts.
    halted: ShardSet,
    /// Where service has stopped. It resumes only once the replies to the last writes there are in the caches.
    stopped: Territory,
    /// No slots were listed since the layout changed, and no previous owner's report covers what others wrote before.
    layout_unlisted: bool,
    settled_to: u64,
    assignment: Assignment,
}

impl Ownership {
    /// Follows an order.
    pub fn step(&mut self, order: Order, now: Instant) {
        // This process may have been frozen past the deadline, with no chance to notice.
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.revoke();
        }
        self.warm_until.take_if(|until| *until <= now);
        match order {
            Order::Acquire(shards, versions) => self.acquire(shards, versions),
            Order::Leave(shards) => {
                self.stop(shards);
                self.deferred.iter_mut().for_each(|(roles, _)| *roles = *roles - shards);
                self.leaving = self.leaving | (shards & self.acquired);
                self.acquired = self.acquired - shards;
            }
            Order::Forget(shards) => {
                self.leaving = self.leaving - shards;
                self.assignment.held = self.assignment.held & (self.acquired | self.leaving);
            }
            Order::Permit(until) | Order::StandBy(until) if until <= now => {}
            Order::Permit(deadline) => self.permit(deadline),
            Order::StandBy(until) => self.stand_by(until, now),
            Order::Revoke => self.revoke(),
            Order::Arrange(arrangement) => self.arrange(arrangement),
            Order::Reset => {
                self.distrust();
                self.warm_until = None;
                self.assignment.reset_at = self.demand_lists(self.acquired, None);
                self.gains.extend(self.deadline.map(|_| (self.assignment.serial, self.acquired)));
            }
            Order::Advance { synced_to, settled_to, busy } => {
                self.settled_to = settled_to;
                self.advance(synced_to, busy);
            }
        }
    }

    /// What the caches must hold.
    pub fn assignment(&self) -> &Assignment {
        &self.assignment
    }

    /// Until when writes may start.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// What a controller may act on once its caches have synced to this serial.
    pub fn served(&self, synced_to: u64) -> Territory {
        Territory {
            shards: union(&self.gains, |serial| serial <= synced_to) - self.stopped.shards,
            homes: ShardSet::all_slots() - self.stopped.homes - union(&self.moves, |serial| serial > synced_to),
        }
    }

    /// The shards that wait for lists.
    pub fn listing(&self) -> ShardSet {
        union(&self.gains, |serial| serial > self.settled_to)
    }

    /// The homes that the arrangement halts.
    pub fn halted(&self) -> ShardSet {
        self.halted
    }

    /// The homes whose namespaces a cache that is not blocked may still hold as an earlier layout had it.
    pub fn rearranging(&self) -> ShardSet {
        union(&self.moves, |serial| serial > self.settled_to)
    }

    /// Whether anything waits for writes to end.
    pub fn awaits_writes(&self) -> bool {
        !(self.stopped.shards & union(&self.gains, |_| true)).is_empty() || self.stopped.homes != self.halted
    }

    fn permit(&mut self, deadline: Instant) {
        let previous = self.deadline;
        self.deadline = previous.max(Some(deadline));
        if previous.is_none() && !self.acquired.is_empty() {
            // Others may have acted meanwhile.
            self.gain(self.acquired, None);
            self.assignment.is_warm = self.warm_until.is_some();
        }
        (self.warm_until, self.standing_by_since) = (self.deadline, None);
    }

    fn stand_by(&mut self, until: Instant, now: Instant) {
        if !self.is_caching() {
            if now < *self.standing_by_since.get_or_insert(now) + BRIEFEST_STANDBY {
                return;
            }
            self.gain(self.acquired, None);
        }
        self.warm_until = Some(until);
    }

    /// Whether what is acquired is listed at once. If not, all of it is listed when that changes.
    fn is_caching(&self) -> bool {
        self.deadline.is_some() || self.warm_until.is_some()
    }

    fn acquire(&mut self, shards: ShardSet, versions: Option<Versions>) {
        let mut gained = self.deferred.iter().fold(shards - self.acquired, |new, (roles, _)| new - *roles);
        let roles = gained - ShardSet::all_slots();
        if !roles.is_empty() && roles != gained {
            self.deferred.push((roles, self.deadline.and(versions.clone())));
            gained = gained - roles;
        }
        self.acquired = self.acquired | gained;
        if self.is_caching() {
            self.gain(gained, versions);
        }
    }

    fn revoke(&mut self) {
        self.deadline = None;
        self.distrust();
    }

    /// Neither the caches nor what last owners reported cover what others may write, or have written, since.
    fn distrust(&mut self) {
        self.deferred.iter_mut().for_each(|(_, versions)| *versions = None);
        self.stop(ShardSet::ALL);
    }

    fn arrange(&mut self, Arrangement { layout, halted, relabelling, isolated }: Arrangement) {
        let moved = self.assignment.layout.split().differences(layout.split()).homes();
        (self.assignment.layout, self.assignment.relabelling) = (Arc::new(layout), Arc::new(relabelling));
        (self.halted, self.stopped.homes) = (halted, self.stopped.homes | halted | moved);
        self.layout_unlisted |= !moved.is_empty();
        let slots = self.acquired & ShardSet::all_slots();
        if !moved.is_empty() && !slots.is_empty() && self.is_caching() {
            let serial = self.demand_lists(slots, None);
            self.moves.push((serial, moved));
        }
        self.isolate(isolated);
    }

    /// Stops the homes of the namespaces that are isolated or let back in, and lists the latter anew.
    fn isolate(&mut self, isolated: Namespaces) {
        let former = std::mem::replace(&mut self.assignment.isolated, Arc::new(isolated));
        let Assignment { isolated, layout, .. } = &self.assignment;
        let changed = former.differences(isolated);
        let back = Namespaces::from_iter(changed.names().filter(|name| former.contains(name)));
        let is_spread = back.names().any(|name| layout.is_split(name));
        let slots = self.acquired & if is_spread { ShardSet::all_slots() } else { back.homes() };
        self.stopped.homes = self.stopped.homes | changed.homes();
        if !slots.is_empty() && self.is_caching() {
            let serial = self.demand_lists(slots, None);
            self.moves.push((serial, back.homes()));
        }
    }

    fn advance(&mut self, synced_to: u64, busy: Territory) {
        self.stopped.shards = self.stopped.shards & busy.shards;
        self.stopped.homes = self.stopped.homes & (busy.homes | self.halted);
        self.moves.retain(|(serial, _)| *serial > synced_to);
        let listed = union(&self.gains, |serial| serial <= synced_to);
        self.gains.retain(|(serial, shards)| *serial > synced_to && !shards.is_empty());
        let all_listed = self.gains.iter().all(|(serial, _)| *serial <= self.settled_to);
        self.gains.push((synced_to, listed));
        if let Some((roles, versions)) = self.deferred.pop_if(|_| all_listed) {
            self.acquire(roles, versions);
        }
    }

    fn gain(&mut self, shards: ShardSet, versions: Option<Versions>) {
        if !shards.is_empty() {
            let serial = self.demand_lists(shards, versions);
            self.gains.extend(self.deadline.map(|_| (serial, shards)));
        }
    }

    fn demand_lists(&mut self, shards: ShardSet, versions: Option<Versions>) -> u64 {
        let distrusted = shards.slots().next().is_some() && std::mem::take(&mut self.layout_unlisted);
        let assignment = &mut self.assignment;
        (assignment.held, assignment.gained, assignment.is_warm) = (self.acquired | self.leaving, shards, false);
        assignment.versions = versions.filter(|_| !distrusted).map(Arc::new);
        assignment.serial += 1;
        assignment.serial
    }

    fn stop(&mut self, shards: ShardSet) {
        self.stopped.shards = self.stopped.shards | shards;
        self.gains.iter_mut().for_each(|(_, gained)| *gained = *gained - shards);
    }
}

fn union(sets: &[(u64, ShardSet)], wanted: impl Fn(u64) -> bool) -> ShardSet {
    sets.iter().filter(|(serial, _)| wanted(*serial)).fold(ShardSet::EMPTY, |all, (_, set)| all | *set)
}

#[cfg(test)]
mod tests;
