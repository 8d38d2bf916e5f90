//! One kind's cache, whatever its Rust type: the store, what feeds it, and who is told of its changes.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use shoal_seams::HashMap;
use shoal_sharding::{Shard, ShardSet, Slot};
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use super::{
    Change, FeedId, Progress, Share, Source, Store, Stored, Width,
    lag::Lag,
    searches::{Searches, StraySearch},
    store::Farewell,
};
use crate::{Meta, ObjectKey, Text, Uid, Version, metrics::caches::CacheMetrics};

/// Each stray costs its owner a live read. This many between two reviews cost more than a watch of their namespace.
const MANY_STRAYS: u32 = 20;

/// Is told of each change, with the shards whose keys it should queue. It must not block.
pub(crate) type Trigger = Arc<dyn Fn(&Table, &Change<Stored>, ShardSet) + Send + Sync>;

pub(crate) struct Table {
    pub(crate) source: Source,
    state: RwLock<State>,
    triggers: RwLock<Vec<Trigger>>,
    /// The objects for which a request of ours is under way that will remove them.
    removals: Mutex<Vec<(Uid, ObjectKey)>>,
    /// Has the informer look at which namespaces to widen.
    pub(crate) demand: Notify,
    metrics: CacheMetrics,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) store: Store,
    pub(crate) share: Arc<Share>,
    pub(crate) progress: Progress,
    lag: Lag,
    /// The serial of the last view that the cache has caught up with.
    pub(crate) synced_to: u64,
    /// Whether the last list found that the server lacks the kind.
    pub(crate) absent: bool,
    /// Whether namespaces were listed one by one, which misses those whose Namespace is gone, and nothing has looked since.
    pub(crate) may_lack_leftovers: bool,
    /// Whether the main feed's last watch has failed, and no other has opened since.
    pub(crate) is_failing: bool,
    waiters: HashMap<ObjectKey, Vec<oneshot::Sender<()>>>,
    /// Those who wait for a namespace to be listed whole.
    list_waiters: HashMap<Text, Vec<oneshot::Sender<()>>>,
    stray_searches: Searches,
    /// How many of our objects have lately turned up as strays, by namespace.
    pub(crate) strays_met: HashMap<Text, u32>,
}

/// What a watch event turned out to mean.
pub(crate) enum Observation {
    Applied(Stored),
    Deleted(Stored),
    /// The object left the filter at `version`, and a live read found it as `current`.
    Hidden {
        version: Version,
        current: Stored,
    },
    /// Something happened in a namespace for which another feed is the source.
    Foreign(Stored),
    /// Nothing but that the watch has come this far.
    Bookmark(Version),
}

impl Table {
    pub(crate) fn new(source: Source) -> Self {
        let metrics = CacheMetrics::new(source.kind.to_string());
        let (state, triggers, removals, demand) = Default::default();
        Self { source, state, triggers, removals, demand, metrics }
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }

    pub(crate) fn add_trigger(&self, trigger: Trigger) {
        self.triggers.write().push(trigger);
    }

    pub(crate) fn drop_triggers(&self) {
        self.triggers.write().clear();
    }

    /// Shows the triggers every object, except in namespaces whose home is not in `homes`, for the sake of `shards`.
    pub(crate) fn replay(&self, shards: ShardSet, homes: ShardSet) {
        let shown = |object: &&Stored| {
            let namespace = &object.meta().namespace;
            namespace.is_empty() || homes.contains(Slot::home(namespace))
        };
        let existing: Vec<_> = self.read().store.all().filter(shown).cloned().map(Change::Existing).collect();
        self.announce(&existing, shards);
    }

    /// Forgets all that the server has said, and tells nobody.
    pub(crate) fn wipe(&self) {
        self.edit(|state| *state = State { synced_to: state.synced_to, ..State::default() });
    }

    /// Changes what is kept. With `relist`, every feed must list. Returns the feeds that must be started afresh.
    pub(crate) fn reshare(&self, share: Share, relist: bool) -> Vec<FeedId> {
        self.edit(|State { store, share: current, progress, .. }| {
            let (source, old) = (&self.source, std::mem::replace(current, Arc::new(share)));
            let rebased = !current.has_same_basis(&old);
            let narrowed: Vec<_> = old.feeds().filter(|feed| current.width(source, feed).is_none()).collect();
            let mut restarts = Vec::new();
            for feed in current.feeds() {
                let grows = current.width(source, &feed) > old.width(source, &feed);
                if grows {
                    progress.widen(&feed);
                } else if relist {
                    progress.relist(&feed);
                }
                let refiltered = current.query(source, &feed) != old.query(source, &feed);
                // The main feed may be in the midst of passing over a namespace that now falls to it.
                if grows || relist || refiltered || (feed.is_none() && !narrowed.is_empty()) {
                    restarts.push(feed);
                }
            }
            narrowed.iter().for_each(|feed| progress.narrow(feed));
            if rebased || old.feeds().any(|feed| current.width(source, &feed) < old.width(source, &feed)) {
                store.retain(|meta| current.keeps(source, meta));
            }
            restarts
        })
    }

    pub(crate) fn apply_list(&self, feed: &FeedId, mut objects: Vec<Stored>, version: Version, consistent: bool) {
        self.edit(
            |State { store, share, progress, list_waiters, stray_searches, absent, may_lack_leftovers, .. }| {
                let covers = |namespace: &Text| share.feed_of(namespace) == *feed;
                // The share may have shrunk since they arrived.
                objects.retain(|object| covers(&object.meta().namespace) && share.keeps(&self.source, object.meta()));
                store.replace(objects, version, |key| covers(&key.namespace));
                progress.listed(feed, version, consistent, share.width(&self.source, feed) == Some(Width::Filtered));
                if feed.is_none() {
                    (*stray_searches, *may_lack_leftovers) = (Searches::default(), false);
                }
                list_waiters.retain(|namespace, _| !covers(namespace));
                *absent = false;
            },
        );
    }

    /// Takes in an unfiltered list of one of the main feed's namespaces, which leaves no stray to search for.
    pub(crate) fn apply_namespace_list(
        &self,
        namespace: &Text,
        objects: Vec<Stored>,
        version: Version,
        consistent: bool,
    ) {
        self.edit(|State { store, share, progress, stray_searches, .. }| {
            if share.feed_of(namespace).is_none() {
                store.replace(objects, version, |key| key.namespace == *namespace);
                progress.listed_namespace(namespace, version, consistent);
                stray_searches.skip(namespace);
            }
        });
    }

    /// Has the main feed count as listed, unless its watch has expired meanwhile. It goes back to the `oldest` of the
    /// lists, since it may have passed the deletion of an object that had yet to arrive.
    pub(crate) fn end_namespace_lists(&self, oldest: Option<Version>) -> bool {
        self.edit(|State { share, progress, may_lack_leftovers, .. }| {
            *may_lack_leftovers = true;
            let filtered = share.width(&self.source, &None) == Some(Width::Filtered);
            let version = progress.resume_point(&None).map(|seen| oldest.map_or(seen, |oldest| oldest.min(seen)));
            version.inspect(|&version| progress.listed(&None, version, true, filtered)).is_some()
        })
    }

    /// As good as an empty list, for a kind that the server lacks, or of which it has too few to matter.
    pub(crate) fn apply_nothing(&self, feed: &FeedId, absent: bool) {
        self.edit(|state| {
            state.store.retain(|_| false);
            state.progress.listed(feed, Version::NONE, true, false);
            state.absent = absent;
        });
    }

    pub(crate) fn apply_event(&self, feed: &FeedId, observation: Observation) {
        self.edit(|state| {
            let (version, object) = match &observation {
                Observation::Bookmark(version) => return state.progress.bookmarked(feed, *version),
                Observation::Hidden { version, current } => (*version, current),
                Observation::Applied(it) | Observation::Deleted(it) | Observation::Foreign(it) => {
                    (it.meta().resource_version, it)
                }
            };
            let (meta, source) = (object.meta(), state.share.feed_of(&object.meta().namespace));
            if source != *feed {
                state.progress.left_to(&source, version);
            } else if state.progress.is_repeat(&meta.namespace, version) {
                // The cache has moved on from this.
            } else if matches!(observation, Observation::Deleted(_)) {
                state.see_off(meta, Change::Deleted);
                if state.store.in_namespace(&meta.namespace).next().is_none() {
                    state.stray_searches.forget(&meta.namespace);
                }
            } else if !matches!(observation, Observation::Foreign(_)) {
                state.take_in(&self.source, object.clone());
            }
            state.progress.watched(feed, version);
            state.prune_departures(feed);
        });
    }

    /// Takes in one of our objects from a live read, if the watch does not show it or has yet to.
    pub(crate) fn adopt(&self, object: Stored) {
        self.edit(|state| {
            let meta = object.meta();
            // A feed that has just been widened has yet to list what its predecessor hid.
            let feed = state.share.feed_of(&meta.namespace);
            let unseen = feed.is_some()
                && state.progress.unfiltered_since(&feed).is_none()
                && self.source.is_stray(meta, &state.share.layout);
            if unseen || state.share.hides(&self.source, meta) || state.is_news(meta) {
                state.take_in(&self.source, object);
            }
        });
    }

    /// Takes in the reply to a write of ours.
    pub(crate) fn record(&self, object: Stored) {
        self.edit(|State { store, share, progress, lag, .. }| {
            let (meta, version) = (object.meta(), object.meta().resource_version);
            // A role may write anywhere, and no event is owed for a namespace that the watch may exclude.
            if share.is_foreign(&meta.namespace) {
                return progress.reached(version);
            }
            let feed = share.feed_of(&meta.namespace);
            let is_news = progress.wrote(&feed, version);
            lag.wrote(feed, version, progress, &self.metrics);
            if !is_news || progress.is_repeat(&meta.namespace, version) {
                return;
            }
            if share.keeps(&self.source, meta) { store.observe(object) } else { store.bury(meta, Change::Vanished) }
        });
    }

    /// Notes that the server has told us that an object is gone.
    pub(crate) fn record_removal(&self, meta: &Meta) {
        self.edit(|State { store, share, .. }| {
            let Some(known) = store.get(&meta.key()).filter(|known| known.meta().uid == meta.uid).cloned() else {
                return;
            };
            // No event will come for an object that the filter hides.
            if share.hides(&self.source, known.meta()) {
                store.forget(known.meta(), Change::Deleted);
            } else {
                store.bury(meta, Change::Deleted);
            }
        });
    }

    /// Marks an object as being removed by us, for as long as the result is held.
    pub(crate) fn expect_removal(&self, meta: &Meta) -> ExpectedRemoval<'_> {
        self.removals.lock().push((meta.uid.clone(), meta.key()));
        ExpectedRemoval { table: self, uid: meta.uid.clone() }
    }

    /// The cached objects of a namespace that are so marked.
    pub(super) fn being_removed(&self, namespace: &str) -> Vec<Stored> {
        let (state, removals) = (self.read(), self.removals.lock());
        let keys = removals.iter().map(|(_, key)| key).filter(|key| key.namespace == namespace);
        keys.filter_map(|key| state.store.get(key).cloned()).collect()
    }

    /// Whether we have removed an object, or are doing so.
    pub(crate) fn is_our_removal(&self, meta: &Meta) -> bool {
        let under_way = self.removals.lock().iter().any(|(uid, _)| *uid == meta.uid);
        under_way || self.read().store.is_buried(meta)
    }

    /// Fires once the cache has something else under `key` than the version `seen`.
    pub(crate) fn moved_past(&self, key: ObjectKey, seen: Option<Version>) -> oneshot::Receiver<()> {
        // Dropping the sender is the signal.
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state.write();
        if state.store.get(&key).map(|object| object.meta().resource_version) <= seen {
            state.waiters.retain(|_, waiters| waiters.iter().any(|waiter| !waiter.is_closed()));
            state.waiters.entry(key).or_default().push(sender);
        }
        receiver
    }

    /// Since when the cache has held every object of `namespace`, whichever its slot.
    pub(crate) fn whole_since(&self, namespace: &Text) -> Option<Instant> {
        let State { share, progress, .. } = &*self.read();
        let feed = share.feed_of(namespace);
        progress.unfiltered_since(&feed).filter(|_| share.width(&self.source, &feed) == Some(Width::Whole))
    }

    /// Fires once `namespace` has next been listed.
    pub(crate) fn next_list(&self, namespace: &Text) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state.write();
        let waiters = state.list_waiters.entry(namespace.clone()).or_default();
        waiters.retain(|waiter| !waiter.is_closed());
        waiters.push(sender);
        receiver
    }

    /// Counts a stray of ours, and has its namespace widened if they keep coming.
    pub(crate) fn meet_stray(&self, namespace: &Text) {
        let mut state = self.state.write();
        let met = state.strays_met.entry(namespace.clone()).or_default();
        *met = met.saturating_add(1);
        if *met == MANY_STRAYS {
            self.demand.notify_one();
        }
    }

    /// The namespaces in which strays keep coming.
    pub(crate) fn troubled(&self) -> Vec<Text> {
        let state = self.read();
        state.strays_met.iter().filter(|(_, met)| **met >= MANY_STRAYS).map(|(it, _)| it.clone()).collect()
    }

    /// The search for strays in `namespace` since the last list.
    pub(crate) fn stray_search(&self, namespace: &Text) -> StraySearch {
        let State { store, stray_searches, .. } = &mut *self.state.write();
        stray_searches.sweep(|namespace| store.in_namespace(namespace).next().is_some());
        stray_searches.of(namespace)
    }

    /// Whether `namespace` has been searched for strays since the last list.
    pub(crate) fn is_searched(&self, namespace: &Text) -> bool {
        self.read().stray_searches.is_done(namespace)
    }

    /// Whether the watch has yet to show a removal that we made in `shards`.
    pub(crate) fn awaits_removal(&self, shards: ShardSet) -> bool {
        let state = self.read();
        state
            .store
            .buried()
            .any(|object| self.shard_of(&state, object.meta()).is_none_or(|shard| shards.contains(shard)))
    }

    /// The slot of an object. A cluster-scoped one has none.
    pub(crate) fn shard_of(&self, state: &State, meta: &Meta) -> Option<Shard> {
        self.source.kind.namespaced.then(|| meta.locate(&self.source.kind, &state.share.layout).slot.into())
    }

    /// Changes the state, and tells the triggers once the lock is free, as they read caches.
    pub(crate) fn edit<T>(&self, edit: impl FnOnce(&mut State) -> T) -> T {
        let (result, changes) = {
            let mut state = self.state.write();
            let before = state.store.len();
            let result = edit(&mut state);
            let State { store, progress, lag, .. } = &mut *state;
            self.metrics.size.add(store.len() as i64 - before as i64);
            lag.review(progress, &self.metrics);
            let changes = std::mem::take(&mut state.store.changes);
            if !state.waiters.is_empty() {
                for change in &changes {
                    state.waiters.remove(&change.clone().latest().meta().key());
                }
            }
            (result, changes)
        };
        self.announce(&changes, ShardSet::ALL);
        result
    }

    fn announce(&self, changes: &[Change<Stored>], shards: ShardSet) {
        let triggers = self.triggers.read();
        for change in changes {
            triggers.iter().for_each(|trigger| trigger(self, change, shards));
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.metrics.size.sub(self.state.get_mut().store.len() as i64);
    }
}

impl State {
    fn take_in(&mut self, source: &Source, object: Stored) {
        if self.share.keeps(source, object.meta()) {
            self.store.observe(object);
        } else {
            self.see_off(object.meta(), Change::Vanished);
        }
    }

    /// Whether the watch has yet to reach this version of an object.
    fn is_news(&self, meta: &Meta) -> bool {
        meta.resource_version > self.progress.horizon(&self.share.feed_of(&meta.namespace), &meta.namespace)
    }

    fn see_off(&mut self, meta: &Meta, farewell: Farewell) {
        self.store.forget(meta, farewell);
        if self.progress.listed_at(&self.share.feed_of(&meta.namespace)).is_none() {
            let departure = self.store.departed.entry(meta.key()).or_default();
            *departure = meta.resource_version.max(*departure);
        }
    }

    /// A departure is remembered until the watch that follows the list has passed it.
    fn prune_departures(&mut self, feed: &FeedId) {
        let Self { store, share, progress, .. } = self;
        if !store.departed.is_empty() && progress.listed_at(feed).is_some() {
            store.departed.retain(|key, departure| {
                share.feed_of(&key.namespace) != *feed || *departure > progress.horizon(feed, &key.namespace)
            });
        }
    }
}

pub(crate) struct ExpectedRemoval<'a> {
    table: &'a Table,
    uid: Uid,
}

impl Drop for ExpectedRemoval<'_> {
    fn drop(&mut self) {
        let mut removals = self.table.removals.lock();
        if let Some(at) = removals.iter().position(|(uid, _)| *uid == self.uid) {
            removals.swap_remove(at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cache::Coverage,
        kinds::{Metadata, Pod},
    };

    fn object(name: &str, version: u64) -> Stored {
        let (name, uid, resource_version) = (name.into(), name.into(), Version(version));
        Arc::new(Metadata { meta: Meta { name, namespace: "shop".into(), uid, resource_version, ..Meta::default() } })
    }

    fn share(table: &Table) -> Share {
        let coverage = Coverage { slots: true, ..Coverage::default() };
        Share::new(&table.source, coverage, ShardSet::from_iter([Slot::home("shop")]), Arc::default())
    }

    /// A table that has listed `a` at version 5.
    fn listed() -> Table {
        let table = Table::new(Source::typed::<Pod>(Some(&"shoal.dev/slot".into())));
        table.reshare(share(&table), true);
        table.apply_list(&None, vec![object("a", 1)], Version(5), false);
        table
    }

    fn names(table: &Table) -> Vec<String> {
        table.read().store.in_namespace(&"shop".into()).map(|object| object.meta().name.to_string()).collect()
    }

    #[test]
    fn an_older_list_does_not_undo_what_was_watched_meanwhile() {
        let table = listed();
        table.reshare(share(&table), true);
        assert_eq!(table.read().progress.resume_point(&None), Some(Version(5)));
        let events = || {
            [
                Observation::Applied(object("a", 7)),
                Observation::Deleted(object("a", 8)),
                Observation::Applied(object("b", 9)),
            ]
        };
        events().into_iter().for_each(|event| table.apply_event(&None, event));
        table.apply_list(&None, vec![object("a", 1)], Version(6), false);
        for event in events() {
            assert_eq!(names(&table), ["b"]);
            table.apply_event(&None, event);
        }
        assert!(table.read().store.departed.is_empty());
    }

    #[test]
    fn an_object_that_was_passed_over_during_a_list_arrives_with_its_slot() {
        let table = listed();
        let meta = Meta { namespace: "blog".into(), ..object("theirs", 7).meta().clone() };
        let theirs: Stored = Arc::new(Metadata { meta });
        table.reshare(share(&table), true);
        table.apply_event(&None, Observation::Applied(theirs.clone()));
        table.apply_list(&None, Vec::new(), Version(7), false);

        let (coverage, both) = (Coverage { slots: true, ..Coverage::default() }, ["shop", "blog"].map(Slot::home));
        table.reshare(Share::new(&table.source, coverage, both.into_iter().collect(), Arc::default()), true);
        table.apply_list(&None, vec![theirs], Version(7), false);
        assert_eq!(table.read().store.in_namespace(&"blog".into()).count(), 1);
    }

    #[test]
    fn widening_disturbs_no_other_feed_and_narrowing_brings_nothing_back() {
        let (table, shop) = (listed(), Some(Text::from("shop")));
        let restarts = table.reshare(share(&table).whole_in(&table.source, shop.clone()), false);
        assert_eq!(restarts, std::slice::from_ref(&shop));
        table.record(object("ours", 7));
        table.apply_list(&shop, vec![object("a", 1)], Version(5), false);
        table.apply_event(&shop, Observation::Deleted(object("a", 9)));

        table.reshare(share(&table), false);
        table.apply_event(&None, Observation::Applied(object("a", 8)));
        assert_eq!((names(&table), table.read().progress.is_listed()), (vec!["ours".to_owned()], true));
    }

    #[test]
    fn a_loss_of_slots_reopens_only_the_watches_whose_filter_it_changes() {
        for (label, restarts) in [(Some("shoal.dev/slot".into()), vec![None]), (None, vec![])] {
            let table = Table::new(Source::typed::<Pod>(label.as_ref()));
            let (coverage, both) = (Coverage { slots: true, ..Coverage::default() }, ["shop", "blog"].map(Slot::home));
            table.reshare(Share::new(&table.source, coverage, both.into_iter().collect(), Arc::default()), true);
            assert_eq!(table.reshare(share(&table), false), restarts);
        }
    }

    #[test]
    fn a_wiped_table_believes_lower_versions() {
        let table = listed();
        table.record(object("b", 9));
        table.wipe();
        table.reshare(share(&table), false);
        assert_eq!((table.read().progress.floor(), table.read().progress.resume_point(&None)), (None, None));
        table.apply_list(&None, vec![object("a", 1)], Version(2), true);
        assert_eq!(names(&table), ["a"]);
    }
}
