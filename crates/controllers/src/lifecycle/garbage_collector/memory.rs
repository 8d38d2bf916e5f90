//! Bounds what the collector remembers, in size and in time.

use std::hash::Hash;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use shoal_runtime::AllKinds;
use shoal_seams::HashMap;

/// At least this many entries are kept.
const REMEMBERED: usize = 8192;

/// State that is dropped whenever the caches are, since a restore of etcd brings deleted objects back with their UIDs.
///
/// Triggers write it, and keys of several shards read it, so it cannot be tied to one shard's grant.
#[derive(Default)]
pub(super) struct UntilRestore<T>(Mutex<(u64, T)>);

impl<T: Default> UntilRestore<T> {
    pub(super) fn lock(&self, caches: &AllKinds) -> MappedMutexGuard<'_, T> {
        let (generation, mut state) = (caches.generation(), self.0.lock());
        if state.0 != generation {
            *state = (generation, T::default());
        }
        MutexGuard::map(state, |(_, content)| content)
    }
}

/// A map of the latest entries. When the newer half is full, the older is dropped.
#[derive(educe::Educe)]
#[educe(Default(bound(false)))]
pub(super) struct Recent<K, V> {
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
}

impl<K: Eq + Hash, V: Copy> Recent<K, V> {
    pub(super) fn insert(&mut self, key: K, value: V) {
        if self.newer.len() == REMEMBERED {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(key, value);
    }

    pub(super) fn get(&self, key: &K) -> Option<V> {
        self.newer.get(key).or_else(|| self.older.get(key)).copied()
    }

    pub(super) fn remove(&mut self, key: &K) {
        self.newer.remove(key);
        self.older.remove(key);
    }
}

#[test]
fn only_the_oldest_entries_are_dropped() {
    let mut recent = Recent::default();
    (0..=2 * REMEMBERED).for_each(|n| recent.insert(n, ()));
    recent.remove(&(REMEMBERED + 1));
    assert_eq!([REMEMBERED - 1, REMEMBERED, REMEMBERED + 1].map(|n| recent.get(&n)), [None, Some(()), None]);
}
