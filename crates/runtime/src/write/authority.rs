//! What this worker may write for, right now.
//!
//! A write starts only while its grant stands and the permit has not run out. Writes are counted until their replies
//! are in the cache, so that a shard is handed over, or served again, only when none is under way.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use shoal_seams::HashMap;
use shoal_sharding::{Layout, Namespaces, Shard, ShardSet, Slot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{Error, ObjectKey, Result, Text};

/// The server works on no request for longer than this, so a write that got no answer cannot land later.
const DOUBT: Duration = Duration::from_secs(60);

/// How long the name of a create in doubt is kept for the next. By then a watch has shown the object, if it exists.
const NAME_LIFETIME: Duration = Duration::from_secs(600);

/// Among the paused controllers, stands for every writer.
const EVERYONE: &str = "*";

#[derive(Default)]
pub(crate) struct Authority(Mutex<State>);

#[derive(Default)]
struct State {
    deadline: Option<Instant>,
    epoch_prefix: String,
    epoch: u64,
    layout: Arc<Layout>,
    relabelling: Arc<Namespaces>,
    serving: ShardSet,
    /// The home slots of the namespaces in which no slot may act.
    halted: ShardSet,
    paused: BTreeSet<String>,
    grants: HashMap<Lane, CancellationToken>,
    /// Events and labels are in no lane.
    ledgers: HashMap<Option<Lane>, Ledger>,
    reconciles: BTreeMap<Shard, u64>,
}

/// The unit in which the right to write begins and ends: a role, or a slot's work in the namespaces of one home.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Lane {
    shard: Shard,
    home: Option<Slot>,
}

/// Outlives a grant, as its writes can.
#[derive(Default)]
struct Ledger {
    under_way: usize,
    in_doubt_until: Option<Instant>,
    doubtful_names: Vec<DoubtfulName>,
}

impl Ledger {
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
    /// The key's namespace, if that is split and the shard is its home.
    pub(crate) split_home: Option<Text>,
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

    fn allows(&self, lane: Lane) -> bool {
        self.serving.contains(lane.shard) && lane.home.is_none_or(|home| !self.halted.contains(home))
    }

    fn end_disallowed_grants(&mut self) {
        let mut grants = std::mem::take(&mut self.grants);
        grants.extract_if(|&lane, _| !self.allows(lane)).for_each(|(_, ended)| ended.cancel());
        self.grants = grants;
    }
}

impl Authority {
    pub(crate) fn serving(&self) -> ShardSet {
        self.0.lock().serving
    }

    pub(crate) fn layout(&self) -> Arc<Layout> {
        self.0.lock().layout.clone()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.0.lock().deadline
    }

    pub(crate) fn relabelling(&self) -> Arc<Namespaces> {
        self.0.lock().relabelling.clone()
    }

    pub(crate) fn halted(&self) -> ShardSet {
        self.0.lock().halted
    }

    pub(crate) fn is_paused(&self, controller: &str) -> bool {
        self.0.lock().is_paused(controller)
    }

    /// How many reconciles have begun for each shard.
    pub(crate) fn reconciles(&self) -> BTreeMap<Shard, u64> {
        self.0.lock().reconciles.clone()
    }

    pub(crate) fn set_layout(&self, layout: Arc<Layout>, relabelling: Arc<Namespaces>) {
        let mut state = self.0.lock();
        (state.layout, state.relabelling) = (layout, relabelling);
    }

    pub(crate) fn set_halted(&self, homes: ShardSet) {
        let mut state = self.0.lock();
        state.halted = homes;
        state.end_disallowed_grants();
    }

    pub(crate) fn set_paused(&self, controllers: BTreeSet<String>) {
        self.0.lock().paused = controllers;
    }

    pub(crate) fn set_epoch_prefix(&self, prefix: String) {
        self.0.lock().epoch_prefix = prefix;
    }

    pub(crate) fn set_epoch(&self, epoch: u64) {
        self.0.lock().epoch = epoch;
    }

    pub(crate) fn set_deadline(&self, deadline: Option<Instant>) {
        self.0.lock().deadline = deadline;
    }

    pub(crate) fn begin_grants(&self, shards: ShardSet) {
        let mut state = self.0.lock();
        state.serving = state.serving | shards;
    }

    pub(crate) fn end_grants(&self, shards: ShardSet) {
        let mut state = self.0.lock();
        state.serving = state.serving - shards;
        state.end_disallowed_grants();
    }

    /// The grant for a reconcile of `key`, which `place` puts in a shard.
    pub(crate) fn grant(&self, key: &ObjectKey, place: impl FnOnce(&Layout) -> Option<Shard>) -> Option<Grant> {
        let mut state = self.0.lock();
        let shard = place(&state.layout)?;
        let home = matches!(shard, Shard::Slot(_)).then(|| key.home());
        let lane = Some(Lane { shard, home }).filter(|&lane| state.allows(lane))?;
        *state.reconciles.entry(shard).or_default() += 1;
        let is_split_home = home.map(Shard::from) == Some(shard) && state.layout.is_split(key.territory());
        let split_home = is_split_home.then(|| key.territory().clone());
        Some(Grant { shard, home, split_home, ended: state.grants.entry(lane).or_default().clone() })
    }

    /// The shards with a write under way.
    pub(crate) fn busy(&self) -> ShardSet {
        self.lanes_where(|ledger| ledger.under_way > 0).map(|lane| lane.shard).collect()
    }

    /// The homes in whose namespaces a slot has a write under way.
    pub(crate) fn busy_homes(&self) -> ShardSet {
        self.lanes_where(|ledger| ledger.under_way > 0).filter_map(|lane| lane.home).collect()
    }

    /// The shards with a write that may still land.
    pub(crate) fn unsettled(&self) -> ShardSet {
        self.lanes_where(|ledger| ledger.is_unsettled(Instant::now())).map(|lane| lane.shard).collect()
    }

    /// The homes in whose namespaces a slot's write may still land.
    pub(crate) fn unsettled_homes(&self) -> ShardSet {
        self.lanes_where(|ledger| ledger.is_unsettled(Instant::now())).filter_map(|lane| lane.home).collect()
    }

    /// Whether no write at all may still land.
    pub(crate) fn is_quiet(&self) -> bool {
        !self.0.lock().ledgers.values().any(|ledger| ledger.is_unsettled(Instant::now()))
    }

    /// The epoch to send, if a request of `controller` may leave at this instant.
    pub(super) fn clearance(&self, grant: Option<&Grant>, controller: &str) -> Result<String> {
        let state = self.0.lock();
        if state.deadline.is_none_or(|deadline| deadline <= Instant::now()) || !grant.is_none_or(Grant::stands) {
            Err(Error::revoked())
        } else if state.is_paused(controller) {
            Err(Error::stale("the controller is paused"))
        } else {
            Ok(format!("{}{}", state.epoch_prefix, state.epoch))
        }
    }

    /// Counts a write as under way. It must be called before [`Authority::clearance`].
    pub(super) fn track(&self, grant: Option<&Grant>) -> Tracked<'_> {
        let lane = grant.map(|grant| Lane { shard: grant.shard, home: grant.home });
        let tracked = Tracked { authority: self, lane, in_doubt: false };
        tracked.with_ledger(|ledger| ledger.under_way += 1);
        tracked
    }

    fn lanes_where(&self, test: fn(&Ledger) -> bool) -> impl Iterator<Item = Lane> {
        let (mut state, now) = (self.0.lock(), Instant::now());
        state.ledgers.retain(|_, ledger| !ledger.is_spent(now));
        let lanes = state.ledgers.iter().filter(|(_, ledger)| test(ledger)).filter_map(|(&lane, _)| lane);
        lanes.collect::<Vec<_>>().into_iter()
    }
}

/// One write, from before its first attempt until its reply is in the cache.
pub(super) struct Tracked<'a> {
    authority: &'a Authority,
    lane: Option<Lane>,
    /// Whether an attempt may have been stored, or may yet be, without our knowing.
    pub(super) in_doubt: bool,
}

impl Tracked<'_> {
    /// Keeps a name for the next create from the same `origin`, which then cannot make a second object.
    pub(super) fn leave_name(&self, origin: String, name: Text) {
        let expires = Instant::now() + NAME_LIFETIME;
        self.with_ledger(|ledger| ledger.doubtful_names.push(DoubtfulName { origin, name, expires }));
    }

    pub(super) fn take_name(&self, origin: &str) -> Option<Text> {
        self.with_ledger(|ledger| {
            ledger.doubtful_names.retain(|doubtful| doubtful.expires > Instant::now());
            let at = ledger.doubtful_names.iter().position(|doubtful| doubtful.origin == origin)?;
            Some(ledger.doubtful_names.swap_remove(at).name)
        })
    }

    fn with_ledger<T>(&self, edit: impl FnOnce(&mut Ledger) -> T) -> T {
        edit(self.authority.0.lock().ledgers.entry(self.lane).or_default())
    }
}

impl Drop for Tracked<'_> {
    fn drop(&mut self) {
        self.with_ledger(|ledger| {
            ledger.under_way -= 1;
            // A late Event or label does no harm.
            if self.in_doubt && self.lane.is_some() {
                ledger.in_doubt_until = Some(Instant::now() + DOUBT);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grant_in(authority: &Authority, namespace: &str) -> Option<Grant> {
        authority.grant(&ObjectKey::new(namespace, "web"), |_| Some(Slot(1).into()))
    }

    fn may_write(authority: &Authority, grant: Option<&Grant>) -> bool {
        authority.clearance(grant, "job").is_ok()
    }

    fn serving() -> (Authority, ShardSet, Grant) {
        let (authority, shards) = (Authority::default(), ShardSet::from_iter([Slot(1)]));
        authority.set_deadline(Some(Instant::now() + Duration::from_secs(10)));
        authority.begin_grants(shards);
        let grant = grant_in(&authority, "shop").unwrap();
        (authority, shards, grant)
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
        authority.end_grants(shards);
        assert!(grant_in(&authority, "shop").is_none());
        authority.begin_grants(shards);
        assert!(!may_write(&authority, Some(&grant)));
        assert!(may_write(&authority, Some(&grant_in(&authority, "shop").unwrap())));
    }

    #[tokio::test(start_paused = true)]
    async fn a_halt_ends_the_grants_in_its_own_namespaces_only() {
        let ((authority, _, shop), home) = (serving(), ShardSet::from_iter([Slot::home("shop")]));
        let (blog, write) = (grant_in(&authority, "blog").unwrap(), authority.track(Some(&shop)));
        authority.set_halted(home);
        assert!(!shop.stands() && blog.stands() && grant_in(&authority, "shop").is_none());
        assert_eq!((authority.unsettled_homes(), authority.is_quiet()), (home, false));
        drop(write);
        authority.set_halted(ShardSet::EMPTY);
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
        assert_eq!((authority.busy(), authority.unsettled()), (ShardSet::EMPTY, shards));
        tokio::time::advance(DOUBT).await;
        assert!(authority.unsettled().is_empty());
    }
}
