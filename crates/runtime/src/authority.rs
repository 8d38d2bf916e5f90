//! What this worker owns, and so may write for, right now.
//!
//! A write starts only while its grant stands and the permit has not run out. Writes are counted until their replies
//! are in the cache, so that a shard is handed over, or served again, only when none is under way.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use shoal_cache::{Assignment, Order, Ownership, Territory};
use shoal_seams::HashMap;
use shoal_sharding::{Layout, Shard, ShardSet, Slot};
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::{Error, Kind, Meta, Monitor, ObjectKey, Result, Text};

/// The server works on no request for longer than this, so a write that got no answer cannot land later.
const DOUBT: Duration = Duration::from_secs(60);

/// How long the name of a create in doubt is kept for the next. By then a watch has shown the object, if it exists.
const NAME_LIFETIME: Duration = Duration::from_secs(600);

/// Among the paused controllers, stands for every writer.
const EVERYONE: &str = "*";

/// One of an engine's controllers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ControllerId(pub(crate) usize);

impl ControllerId {
    /// The engine as a whole, which has every typed cache that is not blocked.
    pub(crate) const ALL: Self = Self(0);
}

pub(crate) struct Authority {
    state: Mutex<State>,
    pub(crate) assignment: watch::Sender<Assignment>,
    /// Has the controllers look at whether they are paused.
    pub(crate) pauses: watch::Sender<()>,
    pub(crate) monitor: Monitor,
}

impl Default for Authority {
    fn default() -> Self {
        let state = State::default();
        let assignment = watch::Sender::new(state.ownership.assignment().clone());
        Self { state: Mutex::new(state), assignment, pauses: watch::Sender::default(), monitor: Monitor::default() }
    }
}

#[derive(Default)]
struct State {
    ownership: Ownership,
    /// For each controller, the serial that all of its caches have synced to.
    synced_to: Vec<u64>,
    /// The same for the busy namespaces, which are listed ahead of the rest.
    ahead: HashMap<Text, Vec<u64>>,
    epoch_prefix: String,
    epoch: u64,
    paused: BTreeSet<String>,
    grants: HashMap<Lane, CancellationToken>,
    /// Events and labels are in no lane.
    writes: HashMap<Option<Lane>, Writes>,
    reconciles: BTreeMap<Shard, u64>,
}

/// The unit in which the right to write begins and ends: a role, or a slot's work in the namespaces of one home.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Lane {
    shard: Shard,
    home: Option<Slot>,
}

/// The writes of one lane. They can outlive its grant.
#[derive(Default)]
struct Writes {
    under_way: usize,
    in_doubt_until: Option<Instant>,
    doubtful_names: Vec<DoubtfulName>,
}

impl Writes {
    fn is_unsettled(&self, now: Instant) -> bool {
        self.under_way > 0 || self.in_doubt_until.is_some_and(|until| until > now)
    }

    fn is_spent(&self, now: Instant) -> bool {
        !self.is_unsettled(now) && self.doubtful_names.iter().all(|doubtful| doubtful.expires <= now)
    }
}

/// A name whose creation may or may not have happened.
struct DoubtfulName {
    /// The collection and the prefix that it came from.
    origin: String,
    name: Text,
    expires: Instant,
}

/// The right to write for a shard. Once ended it stays so, even if the shard comes back.
#[derive(Clone)]
pub(crate) struct Grant {
    pub(crate) shard: Shard,
    /// The home slot of the key's namespace, unless the shard is a role.
    pub(crate) home: Option<Slot>,
    /// Whether that namespace is split, and the shard is its home.
    pub(crate) is_split_home: bool,
    pub(crate) ended: CancellationToken,
}

impl Grant {
    pub(crate) fn stands(&self) -> bool {
        !self.ended.is_cancelled()
    }
}

impl State {
    fn is_paused(&self, controller: &str) -> bool {
        self.paused.contains(EVERYONE) || self.paused.contains(controller)
    }

    fn served(&self, ControllerId(at): ControllerId) -> Territory {
        self.ownership.served(self.synced_to.get(at).copied().unwrap_or(0))
    }

    /// A role's work is of the whole cluster, so it gains nothing from one namespace's lists.
    fn served_in(&self, controller: ControllerId, namespace: &str) -> Territory {
        let everywhere = self.served(controller);
        let serial = self.ahead.get(namespace).and_then(|serials| serials.get(controller.0));
        let Some(Territory { shards, homes }) = serial.map(|&serial| self.ownership.served(serial)) else {
            return everywhere;
        };
        Territory { shards: everywhere.shards | (shards & ShardSet::all_slots()), homes: everywhere.homes | homes }
    }

    /// The lanes whose writes pass `test`.
    fn lanes(&mut self, test: impl Fn(&Writes) -> bool) -> Territory {
        let now = Instant::now();
        self.writes.retain(|_, writes| !writes.is_spent(now));
        let lanes = || self.writes.iter().filter(|(_, writes)| test(writes)).filter_map(|(&lane, _)| lane);
        Territory {
            shards: lanes().map(|lane| lane.shard).collect(),
            homes: lanes().filter_map(|it| it.home).collect(),
        }
    }
}

impl Authority {
    pub(crate) fn order(&self, order: Order) {
        self.step(&mut self.state.lock(), order);
    }

    /// Takes the serial that each controller's caches have synced to. Returns what each served before, and serves now,
    /// and whether to ask again.
    ///
    /// One controller comes further each time, and the engine as a whole comes last. Each is then shown all that it has
    /// gained, and to do that for all at once would keep the thread from urgent work.
    pub(crate) fn advance(&self, mut synced_to: Vec<u64>) -> (Vec<(Territory, Territory)>, bool) {
        let (mut state, controllers) = (self.state.lock(), (0..synced_to.len()).map(ControllerId));
        let before = Vec::from_iter(controllers.clone().map(|controller| state.served(controller)));
        // One with no caches has come as far as there is to go.
        synced_to.iter_mut().for_each(|serial| *serial = state.ownership.assignment().serial.min(*serial));
        // A cache that recovers is no longer passed over, and may still have lists to make.
        state.synced_to.resize(synced_to.len(), 0);
        let mut further = (0..synced_to.len()).rev().filter(|&at| synced_to[at] > state.synced_to[at]);
        let (next, is_more_to_come) = (further.next().map(|at| (at, synced_to[at])), further.next().is_some());
        synced_to.clone_from(&state.synced_to);
        next.into_iter().for_each(|(at, serial)| synced_to[at] = serial);
        let (busy, settled_to) = (state.lanes(|writes| writes.under_way > 0), synced_to[ControllerId::ALL.0]);
        let order = Order::Advance { synced_to: synced_to.iter().copied().min().unwrap_or(0), settled_to, busy };
        state.ahead.retain(|_, serials| serials.iter().zip(&synced_to).any(|(ahead, all)| ahead > all));
        state.synced_to = synced_to;
        self.step(&mut state, order);
        (before.into_iter().zip(controllers.map(|controller| state.served(controller))).collect(), is_more_to_come)
    }

    /// The same for one namespace. Returns the controllers that serve more there.
    pub(crate) fn advance_in(&self, namespace: &Text, synced_to: Vec<u64>) -> Vec<ControllerId> {
        let (mut state, controllers) = (self.state.lock(), (0..synced_to.len()).map(ControllerId));
        let before = Vec::from_iter(controllers.clone().map(|controller| state.served_in(controller, namespace)));
        let latest = state.ownership.assignment().serial;
        let serials = state.ahead.entry(namespace.clone()).or_insert_with(|| vec![0; synced_to.len()]);
        serials.iter_mut().zip(synced_to).for_each(|(serial, now)| *serial = now.min(latest).max(*serial));
        controllers.filter(|&controller| state.served_in(controller, namespace) != before[controller.0]).collect()
    }

    /// Whether an object is in a shard that waits for lists, and its namespace has not been listed ahead.
    pub(crate) fn awaits_lists(&self, kind: &Kind, meta: &Meta) -> bool {
        let state = self.state.lock();
        let waiting = state.ownership.listing();
        !waiting.is_empty() && {
            let waiting = waiting - state.served_in(ControllerId::ALL, &meta.namespace).shards;
            waiting.contains(meta.locate(kind, &state.ownership.assignment().layout).slot)
        }
    }

    fn step(&self, State { ownership, grants, .. }: &mut State, order: Order) {
        ownership.step(order, Instant::now());
        let served = ownership.served(u64::MAX);
        grants.extract_if(|lane, _| !served.contains(lane.shard, lane.home)).for_each(|(_, ended)| ended.cancel());
        if *self.assignment.borrow() != *ownership.assignment() {
            self.assignment.send_replace(ownership.assignment().clone());
        }
    }

    pub(crate) fn ask<T>(&self, question: impl FnOnce(&Ownership) -> T) -> T {
        question(&self.state.lock().ownership)
    }

    pub(crate) fn served(&self, controller: ControllerId) -> Territory {
        self.state.lock().served(controller)
    }

    pub(crate) fn served_in(&self, controller: ControllerId, namespace: &str) -> Territory {
        self.state.lock().served_in(controller, namespace)
    }

    pub(crate) fn layout(&self) -> Arc<Layout> {
        self.ask(|ownership| ownership.assignment().layout.clone())
    }

    pub(crate) fn is_paused(&self, controller: &str) -> bool {
        self.state.lock().is_paused(controller)
    }

    pub(crate) fn count_reconcile(&self, shard: Shard) {
        *self.state.lock().reconciles.entry(shard).or_default() += 1;
    }

    /// How many reconciles have begun for each shard.
    pub(crate) fn reconciles(&self) -> BTreeMap<Shard, u64> {
        self.state.lock().reconciles.clone()
    }

    pub(crate) fn set_paused(&self, controllers: BTreeSet<String>) {
        self.state.lock().paused = controllers;
        self.pauses.send_replace(());
    }

    pub(crate) fn set_epoch_prefix(&self, prefix: String) {
        self.state.lock().epoch_prefix = prefix;
    }

    pub(crate) fn set_epoch(&self, epoch: u64) {
        self.state.lock().epoch = epoch;
    }

    /// The grant for a reconcile of `key`, which `place` puts in a shard.
    pub(crate) fn grant(
        &self,
        controller: ControllerId,
        key: &ObjectKey,
        place: impl FnOnce(&Layout) -> Option<Shard>,
    ) -> Option<Grant> {
        let mut state = self.state.lock();
        let layout = &state.ownership.assignment().layout;
        let shard = place(layout)?;
        let home = matches!(shard, Shard::Slot(_)).then(|| key.home());
        let is_split_home = home.map(Shard::from) == Some(shard) && layout.is_split(key.territory());
        let is_isolated = home.is_some() && state.ownership.assignment().isolated.contains(key.territory());
        if is_isolated || !state.served_in(controller, &key.namespace).contains(shard, home) {
            return None;
        }
        Some(Grant { shard, home, is_split_home, ended: state.grants.entry(Lane { shard, home }).or_default().clone() })
    }

    /// The shards with a write under way.
    pub(crate) fn busy(&self) -> ShardSet {
        self.state.lock().lanes(|writes| writes.under_way > 0).shards
    }

    /// Where a write may still land.
    pub(crate) fn unsettled(&self) -> Territory {
        self.state.lock().lanes(|writes| writes.is_unsettled(Instant::now()))
    }

    /// Whether no write at all may still land.
    pub(crate) fn is_quiet(&self) -> bool {
        !self.state.lock().writes.values().any(|writes| writes.is_unsettled(Instant::now()))
    }

    /// The epoch to send, if a request of `controller` may leave at this instant.
    pub(crate) fn clearance(&self, grant: Option<&Grant>, controller: &str) -> Result<String> {
        let state = self.state.lock();
        if state.ownership.deadline().is_none_or(|deadline| deadline <= Instant::now())
            || !grant.is_none_or(Grant::stands)
        {
            Err(Error::revoked())
        } else if state.is_paused(controller) {
            Err(Error::stale("the controller is paused"))
        } else {
            Ok(format!("{}{}", state.epoch_prefix, state.epoch))
        }
    }

    /// Counts a write as under way. It must be called before [`Authority::clearance`].
    pub(crate) fn track(&self, grant: Option<&Grant>) -> Tracked<'_> {
        let lane = grant.map(|grant| Lane { shard: grant.shard, home: grant.home });
        let tracked = Tracked { authority: self, lane, in_doubt: false };
        tracked.with_writes(|writes| writes.under_way += 1);
        tracked
    }
}

/// One write, from before its first attempt until its reply is in the cache.
pub(crate) struct Tracked<'a> {
    authority: &'a Authority,
    lane: Option<Lane>,
    /// Whether an attempt may have been stored, or may yet be, without our knowing.
    pub(crate) in_doubt: bool,
}

impl Tracked<'_> {
    /// Keeps a name for the next create from the same `origin`, which then cannot make a second object.
    pub(crate) fn leave_name(&self, origin: String, name: Text) {
        let expires = Instant::now() + NAME_LIFETIME;
        self.with_writes(|writes| writes.doubtful_names.push(DoubtfulName { origin, name, expires }));
    }

    pub(crate) fn take_name(&self, origin: &str) -> Option<Text> {
        self.with_writes(|writes| {
            writes.doubtful_names.retain(|doubtful| doubtful.expires > Instant::now());
            let at = writes.doubtful_names.iter().position(|doubtful| doubtful.origin == origin)?;
            Some(writes.doubtful_names.swap_remove(at).name)
        })
    }

    fn with_writes<T>(&self, edit: impl FnOnce(&mut Writes) -> T) -> T {
        edit(self.authority.state.lock().writes.entry(self.lane).or_default())
    }
}

impl Drop for Tracked<'_> {
    fn drop(&mut self) {
        self.with_writes(|writes| {
            writes.under_way -= 1;
            // A late Event or label does no harm.
            if self.in_doubt && self.lane.is_some() {
                writes.in_doubt_until = Some(Instant::now() + DOUBT);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use shoal_sharding::Arrangement;

    use super::*;

    fn serve(authority: &Authority, shards: ShardSet) {
        authority.order(Order::Acquire(shards, None));
        authority.advance(vec![u64::MAX]);
    }

    fn halt(authority: &Authority, halted: ShardSet) {
        authority.order(Order::Arrange(Arrangement { halted, ..Arrangement::default() }));
        authority.advance(vec![u64::MAX]);
    }

    fn grant_in(authority: &Authority, namespace: &str) -> Option<Grant> {
        authority.grant(ControllerId::ALL, &ObjectKey::new(namespace, "web"), |_| Some(Slot(1).into()))
    }

    fn may_write(authority: &Authority, grant: Option<&Grant>) -> bool {
        authority.clearance(grant, "job").is_ok()
    }

    fn serving() -> (Authority, ShardSet, Grant) {
        let (authority, shards) = (Authority::default(), ShardSet::from_iter([Slot(1)]));
        authority.order(Order::Permit(Instant::now() + Duration::from_secs(10)));
        serve(&authority, shards);
        let grant = grant_in(&authority, "shop").unwrap();
        (authority, shards, grant)
    }

    #[tokio::test(start_paused = true)]
    async fn controllers_begin_one_at_a_time_and_the_engine_last() {
        let (authority, ..) = serving();
        authority.order(Order::Acquire(ShardSet::from_iter([Slot(2)]), None));
        let turns = [(); 3].map(|()| {
            let (_, is_more_to_come) = authority.advance(vec![u64::MAX; 3]);
            ([0, 1, 2].map(|id| authority.served(ControllerId(id)).shards.contains(Slot(2))), is_more_to_come)
        });
        assert_eq!(turns, [([false, false, true], true), ([false, true, true], true), ([true; 3], false)]);
    }

    #[tokio::test(start_paused = true)]
    async fn nothing_leaves_after_the_deadline() {
        let (authority, _, grant) = serving();
        assert!(may_write(&authority, Some(&grant)));
        tokio::time::advance(Duration::from_secs(10)).await;
        assert!(!may_write(&authority, Some(&grant)) && !may_write(&authority, None));
    }

    #[tokio::test(start_paused = true)]
    async fn a_shard_that_returns_does_not_revive_its_old_grant() {
        let (authority, shards, grant) = serving();
        authority.order(Order::Leave(shards));
        assert!(grant_in(&authority, "shop").is_none());
        serve(&authority, shards);
        assert!(!may_write(&authority, Some(&grant)));
        assert!(may_write(&authority, Some(&grant_in(&authority, "shop").unwrap())));
    }

    #[tokio::test(start_paused = true)]
    async fn a_halt_ends_the_grants_in_its_own_namespaces_only() {
        let ((authority, _, shop), home) = (serving(), ShardSet::from_iter([Slot::home("shop")]));
        let (blog, write) = (grant_in(&authority, "blog").unwrap(), authority.track(Some(&shop)));
        halt(&authority, home);
        assert!(!shop.stands() && blog.stands() && grant_in(&authority, "shop").is_none());
        assert_eq!((authority.unsettled().homes, authority.is_quiet()), (home, false));
        drop(write);
        halt(&authority, ShardSet::EMPTY);
        assert!(authority.is_quiet() && !shop.stands() && grant_in(&authority, "shop").is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_paused_controller_is_held_back_without_failing() {
        let (authority, _, grant) = serving();
        for (paused, held_back) in [("cronjob", false), ("job", true), (EVERYONE, true)] {
            authority.set_paused([paused.to_owned()].into());
            let failure = authority.clearance(Some(&grant), "job").err().map(|error| error.is_failure());
            assert_eq!(failure, held_back.then_some(false));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_unanswered_write_unsettles_its_shard_until_it_cannot_land() {
        let (authority, shards, grant) = serving();
        let mut write = authority.track(Some(&grant));
        write.in_doubt = true;
        assert_eq!(authority.busy(), shards);
        drop(write);
        assert_eq!((authority.busy(), authority.unsettled().shards), (ShardSet::EMPTY, shards));
        tokio::time::advance(DOUBT).await;
        assert!(authority.unsettled().shards.is_empty());
    }
}
