//! One kind's cache, whatever its Rust type: the store, what feeds it, and who is told of its changes.

use std::{collections::HashMap, sync::Arc};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use prometheus::IntGauge;
use shoal_sharding::{Shard, ShardSet};
use tokio::{
    sync::{OnceCell, oneshot},
    time::Instant,
};

use super::{Change, FeedId, Progress, Share, Source, Store, Stored};
use crate::{Meta, ObjectKey, Text, Uid, Version, metrics};

/// Is told of each change, with the shards whose keys it should queue. It must not block.
pub(crate) type Trigger = Arc<dyn Fn(&Table, &Change<Stored>, ShardSet) + Send + Sync>;

/// The search for strays in one namespace: when it found some, if it did.
pub(crate) type StraySearch = Arc<OnceCell<Option<Instant>>>;

pub(crate) struct Table {
    pub(crate) source: Source,
    state: RwLock<State>,
    triggers: RwLock<Vec<Trigger>>,
    /// The objects for which a request of ours is under way that will remove them.
    removals: Mutex<Vec<Uid>>,
    size: IntGauge,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) store: Store,
    pub(crate) share: Share,
    pub(crate) progress: Progress,
    /// The serial of the last view that the cache has caught up with.
    pub(crate) synced_to: u64,
    /// Whether the last list found that the server lacks the kind.
    pub(crate) absent: bool,
    waiters: HashMap<ObjectKey, Vec<oneshot::Sender<()>>>,
    stray_searches: HashMap<Text, StraySearch>,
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
    /// Nothing but that the watch has come this far.
    Bookmark(Version),
}

impl Table {
    pub(crate) fn new(source: Source) -> Self {
        let size = metrics::CACHE_OBJECTS.with_label_values(&[source.kind.to_string()]);
        Self { source, state: RwLock::default(), triggers: RwLock::default(), removals: Mutex::default(), size }
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }

    pub(crate) fn add_trigger(&self, trigger: Trigger) {
        self.triggers.write().push(trigger);
    }

    /// Shows every object to the triggers, for the sake of `shards`.
    pub(crate) fn replay(&self, shards: ShardSet) {
        let existing: Vec<_> = self.read().store.all().cloned().map(Change::Existing).collect();
        self.announce(&existing, shards);
    }

    /// Changes what is kept. With `relist`, every feed must list before it watches again.
    pub(crate) fn reshare(&self, share: Share, relist: bool) {
        self.edit(|state| {
            if relist || !share.has_same_feeds(&state.share) {
                let feeds = share.feeds(&self.source);
                state.progress.lose_all(|feed| feeds.iter().any(|(id, _)| id == feed));
            }
            if share != state.share {
                state.store.retain(|meta| share.keeps(&self.source, meta));
                state.share = share;
            }
        });
    }

    pub(crate) fn apply_list(&self, feed: &FeedId, objects: Vec<Stored>, version: Version, consistent: bool) {
        self.edit(|State { store, share, progress, stray_searches, absent, .. }| {
            store.replace(objects, version, |key| share.feed_of(&key.namespace) == *feed);
            progress.listed(feed, version, consistent);
            stray_searches.clear();
            *absent = false;
        });
    }

    /// Takes in that the server lacks the kind, which is as good as an empty list.
    pub(crate) fn apply_absence(&self, feed: &FeedId) {
        self.edit(|state| {
            state.store.retain(|_| false);
            state.progress.listed(feed, Version::NONE, true);
            state.absent = true;
        });
    }

    pub(crate) fn apply_event(&self, feed: &FeedId, observation: Observation) {
        self.edit(|state| match observation {
            Observation::Applied(object) => {
                state.progress.watched(feed, object.meta().resource_version);
                state.take_in(&self.source, object);
            }
            Observation::Deleted(object) => {
                let meta = object.meta();
                state.progress.watched(feed, meta.resource_version);
                state.store.forget(meta, Change::Deleted);
                if state.store.in_namespace(&meta.namespace).next().is_none() {
                    state.stray_searches.remove(&meta.namespace);
                }
            }
            Observation::Hidden { version, current } => {
                state.progress.watched(feed, version);
                state.take_in(&self.source, current);
            }
            Observation::Bookmark(version) => state.progress.bookmarked(feed, version),
        });
    }

    /// Takes in one of our objects that the watch does not show.
    pub(crate) fn adopt_stray(&self, object: Stored) {
        self.edit(|state| state.take_in(&self.source, object));
    }

    /// Takes in the reply to a write of ours.
    pub(crate) fn record(&self, object: Stored) {
        self.edit(|State { store, share, progress, .. }| {
            let meta = object.meta();
            if !progress.wrote(&share.feed_of(&meta.namespace), meta.resource_version) {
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
    pub(crate) fn expect_removal(&self, uid: &Uid) -> ExpectedRemoval<'_> {
        self.removals.lock().push(uid.clone());
        ExpectedRemoval { table: self, uid: uid.clone() }
    }

    /// Whether we have removed an object, or are doing so.
    pub(crate) fn is_our_removal(&self, meta: &Meta) -> bool {
        let under_way = self.removals.lock().contains(&meta.uid);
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

    /// The search for strays in `namespace` since the last list.
    pub(crate) fn stray_search(&self, namespace: &Text) -> StraySearch {
        self.state.write().stray_searches.entry(namespace.clone()).or_default().clone()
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
    pub(crate) fn edit(&self, edit: impl FnOnce(&mut State)) {
        let changes = {
            let mut state = self.state.write();
            let before = state.store.len();
            edit(&mut state);
            self.size.add(state.store.len() as i64 - before as i64);
            let changes = std::mem::take(&mut state.store.changes);
            if !state.waiters.is_empty() {
                for change in &changes {
                    state.waiters.remove(&change.clone().latest().meta().key());
                }
            }
            changes
        };
        self.announce(&changes, ShardSet::ALL);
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
        self.size.sub(self.state.get_mut().store.len() as i64);
    }
}

impl State {
    fn take_in(&mut self, source: &Source, object: Stored) {
        if self.share.keeps(source, object.meta()) {
            self.store.observe(object);
        } else {
            self.store.forget(object.meta(), Change::Vanished);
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
        if let Some(at) = removals.iter().position(|uid| *uid == self.uid) {
            removals.swap_remove(at);
        }
    }
}
