//! One kind: its objects in etcd, and its watch cache.
//!
//! The cache is a log of changes, each with the instant at which it arrives from etcd. What the cache holds at any
//! instant is etcd with the later changes undone, so no task has to move anything.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use shoal_seams::Instant;

use crate::{Object, Status, selector::Filter, status::Result, watch::Watcher};

pub(crate) type Objects = BTreeMap<String, Arc<Object>>;

#[derive(Default)]
pub(crate) struct Table {
    /// What etcd holds.
    pub objects: Objects,
    pub lag: Duration,
    pub watchers: Vec<Watcher>,
    /// The revision after which the log is complete.
    oldest: u64,
    /// In the order of both revisions and arrivals.
    log: Vec<Arc<Change>>,
}

/// A write or, with neither object, etcd's notice that the kind has had none up to this revision.
pub(crate) struct Change {
    pub revision: u64,
    pub arrival: Instant,
    pub before: Option<Arc<Object>>,
    pub after: Option<Arc<Object>>,
    departed: OnceLock<Option<Arc<Object>>>,
}

impl Change {
    /// That of the object that was written.
    pub fn key(&self) -> Option<&String> {
        self.before.as_ref().or(self.after.as_ref()).map(|object| &object.key)
    }

    /// What a `DELETED` event shows: the object as it was before, with the version of the change.
    pub fn departed(&self) -> Option<&Arc<Object>> {
        let stamp = |before: &Arc<Object>| Arc::new(Object::new(before.kind, before.to_json(), self.revision));
        self.departed.get_or_init(|| self.before.as_ref().map(stamp)).as_ref()
    }
}

impl Table {
    /// Starts over from `objects`, as after a restart of the server.
    pub fn reset(&mut self, objects: Objects, revision: u64) {
        *self = Self { objects, lag: self.lag, oldest: revision, ..Self::default() };
    }

    /// Stores a change, and sends it on its way to the cache and the watches.
    pub fn record(&mut self, revision: u64, before: Option<Arc<Object>>, after: Option<Arc<Object>>) -> Arc<Change> {
        match (&before, &after) {
            (_, Some(after)) => self.objects.insert(after.key.clone(), after.clone()),
            (Some(before), None) => self.objects.remove(&before.key),
            (None, None) => None,
        };
        // A shorter lag lets nothing overtake.
        let arrival = Instant::now() + self.lag;
        let arrival = self.log.last().map_or(arrival, |last| last.arrival.max(arrival));
        let change = Arc::new(Change { revision, arrival, before, after, departed: OnceLock::new() });
        self.watchers.retain(|watcher| watcher.offer(&change));
        self.log.push(change.clone());
        change
    }

    /// When the cache reaches `wanted`, if a change that takes it there is on its way.
    pub fn arrival_of(&self, wanted: u64) -> Option<Instant> {
        if wanted <= self.oldest {
            return Some(Instant::now());
        }
        self.log.get(self.log.partition_point(|change| change.revision < wanted)).map(|change| change.arrival)
    }

    /// How far the cache has come at `instant`.
    pub fn cached_revision(&self, instant: Instant) -> u64 {
        let arrived = self.log.partition_point(|change| change.arrival <= instant);
        self.log[..arrived].last().map_or(self.oldest, |change| change.revision)
    }

    /// Forgets the changes that have arrived.
    pub fn compact(&mut self) {
        self.oldest = self.cached_revision(Instant::now());
        self.log.retain(|change| change.revision > self.oldest);
    }

    pub fn changes_after(&self, revision: u64) -> Result<&[Arc<Change>]> {
        if revision < self.oldest {
            return Err(Status::expired(revision, self.oldest));
        }
        Ok(&self.log[self.log.partition_point(|change| change.revision <= revision)..])
    }

    /// The objects that matched `filter` at `revision`, by key.
    pub fn select(&self, filter: &Filter, revision: u64) -> Result<Vec<Arc<Object>>> {
        let mut undone = BTreeMap::new();
        for change in self.changes_after(revision)? {
            if let Some(key) = change.key() {
                undone.entry(key).or_insert(&change.before);
            }
        }
        let stored = self.objects.range(filter.prefix.clone()..).take_while(|(key, _)| key.starts_with(&filter.prefix));
        let unchanged = stored.filter(|(key, _)| !undone.contains_key(key)).map(|(_, object)| object);
        let all = unchanged.chain(undone.values().copied().flatten());
        let mut selected: Vec<_> = all.filter(|object| filter.matches(object)).cloned().collect();
        selected.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(selected)
    }
}
