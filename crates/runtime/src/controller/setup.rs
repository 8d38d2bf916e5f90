//! How a controller says what it watches.

use std::{any::Any, sync::Arc, time::Duration};

use shoal_cache::{Coverage, Source};
use shoal_sharding::{Class, Layout, ShardSet};

use super::{Assembly, Key, queue::Line, runner::Inbox};
use crate::{
    Change, Decode, Discovery, Kind, Object, ObjectKey, Permission, Resource,
    authority::Authority,
    cache::{AllKinds, Anchor, AnyObject, Cache, Needs, Occasion, Trigger},
};

/// Which objects of a namespaced kind a worker keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Those in its own namespaces, and in the split ones.
    Share,
    /// All of them.
    Everywhere,
}

/// Declares a controller's caches and triggers.
///
/// A trigger maps a change to the keys that it may affect. It is called for our own writes too, and for every object
/// when shards are gained. It may read caches, and must be quick.
pub struct Setup<'a, K = ObjectKey> {
    pub(super) assembly: &'a mut Assembly,
    pub(super) inbox: Arc<Inbox<K>>,
    pub(super) needs: Needs,
}

impl<K: Key> Setup<'_, K> {
    /// The cache of kind `R`, which controllers share. It is synced before any key of this controller runs.
    pub fn cache<R: Resource>(&mut self) -> Cache<R> {
        let cache = self.declare(Source::typed::<R>(self.assembly.slot_label.as_ref()), Coverage::default());
        if R::KIND.class() == Class::Pod {
            self.needs.pods = Some(cache.table.clone());
        }
        cache
    }

    /// Has the cache hold what this controller's scope needs, as `wish` amends that.
    fn declare<R: Object>(&mut self, source: Source, wish: Coverage) -> Cache<R> {
        let coverage = Coverage { on_demand: wish.on_demand, ..self.inbox.scope.coverage().and(wish) };
        let table = self.assembly.table(source, coverage);
        if table.source.is_spread() && !self.needs.spread.iter().any(|known| Arc::ptr_eq(known, &table)) {
            self.needs.spread.push(table.clone());
        }
        Cache::new(table)
    }

    /// Has this controller's caches hold all of a split namespace, on the worker of its home slot, just while it has
    /// an `R` that passes `test`. The keys of that slot then wait until they do. Without such an object they run on
    /// whichever pods and workloads are there.
    ///
    /// `R` must be a kind that stays with the home slot, as all do but pods, workloads and ControllerRevisions.
    pub fn widen_for<R: Resource>(&mut self, test: fn(&R) -> bool) {
        let test = move |object: &dyn Object| (object as &dyn Any).downcast_ref().is_some_and(test);
        let table = self.cache::<R>().table;
        self.needs.anchors.push(Anchor { table, test: Arc::new(test) });
    }

    /// The cache of kind `R`, with `trigger` called for each of its changes.
    pub fn watch<R: Resource>(&mut self, trigger: impl Fn(Change<&R>, &Keys<K>) + Send + Sync + 'static) -> Cache<R> {
        let cache = self.cache::<R>();
        self.attach(cache, trigger)
    }

    /// Like [`Setup::watch`], for a trigger that reads `state`, such as another cache. It is lent a clone of its own.
    pub fn watch_with<R: Resource, S: Clone + Send + Sync + 'static>(
        &mut self,
        state: &S,
        trigger: impl Fn(&S, Change<&R>, &Keys<K>) + Send + Sync + 'static,
    ) -> Cache<R> {
        let state = state.clone();
        self.watch(move |change, keys| trigger(&state, change, keys))
    }

    /// Queues `key` whenever its shard begins to be served.
    pub fn start_with(&mut self, key: K) {
        let sink = self.key_sink();
        let start = move |shards| {
            sink.open(Occasion { shards, is_sweep: false }, "").iter().for_each(|keys| keys.add(key.clone()));
        };
        self.assembly.installing().starters.push(Box::new(start));
    }

    /// Like [`Setup::watch`], for a role's cache that stays empty until a reconcile [requires](Cache::require) it.
    pub fn watch_on_demand<R: Resource>(
        &mut self,
        trigger: impl Fn(Change<&R>, &Keys<K>) + Send + Sync + 'static,
    ) -> Cache<R> {
        let source = Source::typed::<R>(self.assembly.slot_label.as_ref());
        let cache = self.declare(source, Coverage { on_demand: true, ..Coverage::default() });
        self.attach(cache, trigger)
    }

    /// Like [`Setup::watch`], for a kind that is not a constant. `R` must stand for that kind, with that reach, and for
    /// no other.
    pub fn watch_kind<R: Decode>(
        &mut self,
        kind: Kind,
        reach: Reach,
        trigger: impl Fn(Change<&R>, &Keys<K>) + Send + Sync + 'static,
    ) -> Cache<R> {
        let wish = Coverage { everywhere: reach == Reach::Everywhere, ..Coverage::default() };
        let cache = self.declare(Source::late::<R>(kind), wish);
        self.attach(cache, trigger)
    }

    fn attach<R: Object>(
        &self,
        cache: Cache<R>,
        trigger: impl Fn(Change<&R>, &Keys<K>) + Send + Sync + 'static,
    ) -> Cache<R> {
        let with_keys = self.key_sink();
        cache.table.add_trigger(
            self.inbox.controller,
            Arc::new(move |_, change, occasion| {
                if let Some(change) = change.try_map(|object| (&**object as &dyn Any).downcast_ref::<R>())
                    && let Some(keys) = with_keys.open(occasion, &change.latest().meta().namespace)
                {
                    trigger(change, &keys);
                }
            }),
        );
        cache
    }

    /// The caches of every kind, with `trigger` called for each of their changes.
    pub fn watch_all_kinds(
        &mut self,
        trigger: impl Fn(Change<&AnyObject>, &Keys<K>) + Send + Sync + 'static,
    ) -> AllKinds {
        let (all_kinds, with_keys) = (self.all_kinds(), self.key_sink());
        let trigger: Trigger = Arc::new(move |table, change, occasion| {
            if let Some(keys) = with_keys.open(occasion, "")
                && let Some(owned) = change.try_map(|object| Some(AnyObject::new(table, object)))
                && let Some(change) = owned.try_map(Some)
            {
                trigger(change, &keys);
            }
        });
        all_kinds.0.triggers.write().push((self.inbox.controller, trigger));
        all_kinds
    }

    /// The caches of every kind.
    pub fn all_kinds(&mut self) -> AllKinds {
        self.assembly.installing().uses_all_kinds = true;
        self.assembly.may_read("*", "*");
        AllKinds(self.assembly.tables.clone())
    }

    /// The server's kinds. Asking for them also asks for the permission to read them all.
    pub fn discovery(&mut self) -> Discovery {
        self.assembly.may_read("*", "*");
        self.assembly.discovery.clone()
    }

    /// Asks for what no cache implies: live reads of another kind, or the writes of a controller with no account.
    pub fn require(&mut self, verbs: &[&str], kind: &Kind) {
        self.assembly.need(verbs.iter().map(|verb| Permission::new(verb, &kind.group, &kind.resource)));
    }

    fn key_sink(&self) -> KeySink<K> {
        KeySink { inbox: self.inbox.clone(), authority: self.assembly.writer.authority.clone() }
    }
}

impl Setup<'_> {
    /// The cache of the kind that the keys name. Each change to an object queues its own key.
    pub fn watch_primary<R: Resource>(&mut self) -> Cache<R> {
        self.watch_primary_if(|_| true)
    }

    /// Like [`Setup::watch_primary`], for only the changes that `matter`.
    pub fn watch_primary_if<R: Resource>(&mut self, matter: fn(Change<&R>) -> bool) -> Cache<R> {
        self.watch(move |change, keys| keys.add_all(matter(change).then(|| change.latest().meta().key())))
    }
}

struct KeySink<K> {
    inbox: Arc<Inbox<K>>,
    authority: Arc<Authority>,
}

impl<K> KeySink<K> {
    /// `None` while none of `shards` is served in `namespace`, so that filling the caches runs no trigger.
    fn open(&self, Occasion { shards, is_sweep }: Occasion, namespace: &str) -> Option<Keys<'_, K>> {
        let shards = shards & self.authority.served_in(self.inbox.controller, namespace).shards;
        (!shards.is_empty()).then(|| Keys { inbox: &self.inbox, shards, is_sweep, layout: self.authority.layout() })
    }
}

/// Where a trigger puts keys.
pub struct Keys<'a, K = ObjectKey> {
    inbox: &'a Inbox<K>,
    shards: ShardSet,
    is_sweep: bool,
    layout: Arc<Layout>,
}

impl<K: Key> Keys<'_, K> {
    /// Queues `key`, if its shard is served here.
    pub fn add(&self, key: K) {
        self.add_after(key, Duration::ZERO);
    }

    /// Like [`Keys::add`], but lets the changes of the next `delay` share the run.
    pub fn add_after(&self, key: K, delay: Duration) {
        if self.serves(&key) {
            self.inbox.add_after(key, delay, if self.is_sweep { Line::Sweep } else { Line::News });
        }
    }

    /// Whether `key`'s shard is served here. Several workers may see one change, and only one of them should count it.
    pub fn serves(&self, key: &K) -> bool {
        self.inbox.scope.shard(key, &self.layout).is_some_and(|shard| self.shards.contains(shard))
    }

    /// Queues each of `keys`.
    pub fn add_all(&self, keys: impl IntoIterator<Item = K>) {
        keys.into_iter().for_each(|key| self.add(key));
    }

    /// Which namespaces are split.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }
}
