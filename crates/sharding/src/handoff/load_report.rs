//! What a worker's shards cost it.

use std::collections::BTreeMap;

use crate::Shard;

/// A worker's count of what it serves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LoadReport {
    /// The revision whose layout it was counted under. Zero while the caches are still changing over.
    pub revision: u64,
    /// Each shard that it serves.
    pub shards: BTreeMap<Shard, ShardLoad>,
    /// The notable namespaces in them: the largest of each slot, and those that are split by name or mislabelled.
    pub namespaces: BTreeMap<String, NamespaceLoad>,
}

/// The cost of one shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ShardLoad {
    /// How many objects are cached for it.
    pub objects: u64,
    /// Its rate of reconciles since the last count.
    pub reconciles_per_minute: u64,
}

/// What some slots have of one namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct NamespaceLoad {
    /// How many pods.
    pub pods: u64,
    /// How many objects, pods included.
    pub objects: u64,
    /// How many of them bear a label that hides them from a slot that must see them.
    pub mislabelled: u64,
}

impl NamespaceLoad {
    /// Counts in what other slots have.
    pub fn add(&mut self, other: &Self) {
        self.pods = self.pods.saturating_add(other.pods);
        self.objects = self.objects.saturating_add(other.objects);
        self.mislabelled = self.mislabelled.saturating_add(other.mislabelled);
    }
}
