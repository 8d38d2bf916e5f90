//! One kind's reflector behind a lock. Each step tells the triggers, wakes the keys that wait, and leaves the requests to
//! the informer.

use std::{mem, sync::Arc};

use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};
use shoal_cache::{Change, Completeness, Coverage, Effect, Input, Outcome, Reflector, Source, Stored, Territory};
use shoal_seams::{HashMap, Instant};
use shoal_sharding::{ShardSet, Slot, handoff::Obstacle};
use tokio::sync::{Notify, oneshot};

use super::lag::Lag;
use crate::{Meta, ObjectKey, Text, Uid, Version, authority::ControllerId, metrics::caches::CacheMetrics};

/// Is told of each change. It must not block.
pub(crate) type Trigger = Arc<dyn Fn(&Table, &Change<Stored>, Occasion) + Send + Sync>;

/// Why a trigger is called.
#[derive(Clone, Copy)]
pub(crate) struct Occasion {
    /// The shards whose keys it should queue.
    pub(crate) shards: ShardSet,
    /// It is shown every object of a gain, most of which need nothing.
    pub(crate) is_sweep: bool,
}

pub(crate) struct Table {
    pub(crate) source: Arc<Source>,
    state: RwLock<State>,
    triggers: RwLock<Vec<(ControllerId, Trigger)>>,
    /// The objects for which a request of ours is under way that will remove them.
    removals: Mutex<Vec<(Uid, ObjectKey)>>,
    has_effects: Notify,
    /// Why its last request failed.
    pub(crate) failure: Mutex<Option<(Obstacle, String)>>,
    metrics: CacheMetrics,
}

struct State {
    reflector: Reflector,
    /// Those that the informer has yet to carry out.
    effects: Vec<Effect>,
    lag: Lag,
    /// Who waits for an object to change, or with no name for a namespace to be listed. Dropping a sender wakes them.
    waiters: HashMap<ObjectKey, Vec<oneshot::Sender<()>>>,
}

impl Table {
    pub(crate) fn new(source: Source, coverage: Coverage) -> Self {
        let (metrics, source) = (CacheMetrics::new(source.kind.to_string()), Arc::new(source));
        let (effects, lag, waiters, triggers, removals, has_effects, failure) = Default::default();
        let state = RwLock::new(State { reflector: Reflector::new(source.clone(), coverage), effects, lag, waiters });
        Self { source, state, triggers, removals, has_effects, failure, metrics }
    }

    pub(crate) fn read(&self) -> MappedRwLockReadGuard<'_, Reflector> {
        RwLockReadGuard::map(self.state.read(), |state| &state.reflector)
    }

    /// Has it hold what one more controller needs.
    pub(crate) fn cover(&self, more: Coverage) {
        let coverage = &mut self.state.write().reflector.coverage;
        *coverage = coverage.and(more);
    }

    /// The only way to change the cache.
    pub(crate) fn step(&self, input: Input) {
        let changes = {
            let State { reflector, effects, lag, waiters } = &mut *self.state.write();
            let written = if let Input::Written(object) = &input { Some(object.clone()) } else { None };
            let before = reflector.store().count();
            let Outcome { changes, filled, effects: more } = reflector.step(input, Instant::now());
            if !more.is_empty() {
                effects.extend(more);
                self.has_effects.notify_one();
            }
            for namespace in filled {
                if namespace.is_empty() {
                    waiters.retain(|key, _| !key.name.is_empty());
                }
                waiters.remove(&ObjectKey::new(namespace, ""));
            }
            self.metrics.size.add(reflector.store().count() as i64 - before as i64);
            lag.review(written, reflector, &self.metrics);
            if !waiters.is_empty() {
                changes.iter().for_each(|change| drop(waiters.remove(&change.clone().latest().meta().key())));
            }
            changes
        };
        // The lock is free by now, as triggers read caches.
        let occasion = Occasion { shards: ShardSet::ALL, is_sweep: false };
        for change in &changes {
            self.triggers.read().iter().for_each(|(_, trigger)| trigger(self, change, occasion));
        }
    }

    /// Waits for effects that call for I/O.
    pub(crate) async fn effects(&self) -> Vec<Effect> {
        self.has_effects.notified().await;
        mem::take(&mut self.state.write().effects)
    }

    pub(crate) fn add_trigger(&self, owner: ControllerId, trigger: Trigger) {
        self.triggers.write().push((owner, trigger));
    }

    pub(crate) fn drop_triggers(&self) {
        self.triggers.write().clear();
    }

    /// Shows one controller's triggers every object, or those of one `namespace`, but for those outside `territory`.
    pub(crate) fn replay(&self, controller: ControllerId, territory: Territory, namespace: Option<&str>) {
        let triggers = self.triggers.read();
        let triggers = Vec::from_iter(triggers.iter().filter(|(owner, _)| *owner == controller));
        if triggers.is_empty() {
            return;
        }
        let is_everywhere = territory.homes == ShardSet::all_slots();
        let is_shown = |object: &&Stored| {
            let namespace = &object.meta().namespace;
            is_everywhere || namespace.is_empty() || territory.homes.contains(Slot::home(namespace))
        };
        let objects: Vec<_> = match namespace {
            Some(namespace) => self.read().store().in_namespace(namespace).filter(is_shown).cloned().collect(),
            None => self.read().store().all().filter(is_shown).cloned().collect(),
        };
        let occasion = Occasion { shards: territory.shards, is_sweep: namespace.is_none() };
        for change in objects.into_iter().map(Change::Existing) {
            triggers.iter().for_each(|(_, trigger)| trigger(self, &change, occasion));
        }
    }

    /// Asks for `namespace` to be this complete. Unless it is already, the result fires once it has next been listed.
    pub(crate) fn require(&self, namespace: &Text, needed: Completeness) -> Option<oneshot::Receiver<()>> {
        let is_unmet = |reflector: &Reflector| reflector.complete_since(namespace, needed).is_none();
        if !is_unmet(&self.read()) {
            return None;
        }
        let listed = self.wait_while(ObjectKey::new(namespace.clone(), ""), is_unmet);
        self.step(Input::Needed(namespace, needed));
        Some(listed)
    }

    /// Fires once the cache has something else under `key` than the version `seen`.
    pub(crate) fn moved_past(&self, key: ObjectKey, seen: Option<Version>) -> oneshot::Receiver<()> {
        self.wait_while(key.clone(), |it| it.store().get(&key).map(|object| object.meta().resource_version) <= seen)
    }

    fn wait_while(&self, key: ObjectKey, condition: impl FnOnce(&Reflector) -> bool) -> oneshot::Receiver<()> {
        let ((sender, receiver), mut state) = (oneshot::channel(), self.state.write());
        if condition(&state.reflector) {
            // Those who have given up are swept out before the map would grow.
            if state.waiters.len() == state.waiters.capacity() {
                state.waiters.retain(|_, waiters| waiters.iter().any(|waiter| !waiter.is_closed()));
            }
            let waiters = state.waiters.entry(key).or_default();
            if waiters.len() == waiters.capacity() {
                waiters.retain(|waiter| !waiter.is_closed());
            }
            waiters.push(sender);
        }
        receiver
    }

    /// Takes in the reply to a write. Some kinds answer an immediate deletion with the object as it was.
    pub(crate) fn record(&self, object: Stored, is_deletion: bool) {
        if self.source.kind.is_gone(object.meta()) || (is_deletion && !object.meta().is_terminating()) {
            self.step(Input::Removed(object.meta()));
        } else {
            self.step(Input::Written(object));
        }
    }

    /// Marks an object as being removed by us, for as long as the result is held.
    pub(crate) fn expect_removal(&self, meta: &Meta) -> ExpectedRemoval<'_> {
        self.removals.lock().push((meta.uid.clone(), meta.key()));
        ExpectedRemoval { table: self, uid: meta.uid.clone() }
    }

    pub(crate) fn is_being_removed(&self, meta: &Meta) -> bool {
        self.removals.lock().iter().any(|(uid, _)| *uid == meta.uid)
    }

    /// The cached objects of a namespace that are so marked.
    pub(super) fn being_removed(&self, namespace: &str) -> Vec<Stored> {
        let (reflector, removals) = (self.read(), self.removals.lock());
        let keys = removals.iter().map(|(_, key)| key).filter(|key| key.namespace == namespace);
        keys.filter_map(|key| reflector.store().get(key).cloned()).collect()
    }

    /// Whether the watch has yet to show a removal that we made in `shards`. A cluster-scoped object may be anyone's.
    pub(crate) fn awaits_removal(&self, shards: ShardSet) -> bool {
        let (reflector, kind) = (self.read(), &self.source.kind);
        let slot = |object: &Stored| object.meta().locate(kind, &reflector.share().layout).slot;
        reflector.store().tombstones().any(|object| !kind.namespaced || shards.contains(slot(object)))
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.metrics.size.sub(self.state.get_mut().reflector.store().count() as i64);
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
