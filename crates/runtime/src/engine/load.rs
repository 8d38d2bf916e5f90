//! What a worker holds and does, for the planner and for admins.

use std::{collections::BTreeMap, sync::Arc};

use shoal_cache::Ownership;
use shoal_sharding::{Class, Shard, Slot};

use crate::{
    Text,
    authority::{Authority, ControllerId},
    cache::Table,
};

/// An engine's load. An object counts only where its own slot is served, so sums over workers are exact.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// Every served shard.
    pub shards: BTreeMap<Shard, ShardCounts>,
    /// Every namespace with objects, in order.
    pub namespaces: Vec<NamespaceCounts>,
    /// How many objects each namespace has in each slot.
    pub residents: BTreeMap<Slot, BTreeMap<Text, u64>>,
}

/// The load of one shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShardCounts {
    /// Its objects in the typed caches. A role has none.
    pub objects: u64,
    /// The reconciles that this engine has begun for it, ever.
    pub reconciles: u64,
}

/// The part of one namespace that is in served slots.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NamespaceCounts {
    /// The namespace.
    pub name: String,
    /// Its pods.
    pub pods: u64,
    /// Its objects in the typed caches, pods included.
    pub objects: u64,
    /// Those whose label hides them from a slot that must see them. From a split or a merge until the namespace has
    /// been listed anew, every object counts, as those of other slots may be on their way here.
    pub mislabelled: u64,
}

impl Load {
    /// Counts those of `tables` that hold the objects of slots.
    pub(super) fn count(authority: &Authority, tables: &[Arc<Table>]) -> Self {
        let rearranging = authority.ask(Ownership::rearranging);
        let (layout, reconciles) = (authority.layout(), authority.reconciles());
        let empty = |shard| ShardCounts { objects: 0, reconciles: reconciles.get(&shard).copied().unwrap_or(0) };
        let mut shards: BTreeMap<_, _> =
            authority.served(ControllerId::ALL).shards.iter().map(|shard| (shard, empty(shard))).collect();
        let mut namespaces = BTreeMap::<Text, NamespaceCounts>::new();
        let mut residents = BTreeMap::<Slot, BTreeMap<Text, u64>>::new();
        for table in tables.iter().filter(|table| table.source.kind.namespaced && table.read().coverage.slots) {
            let (source, state) = (&table.source, table.read());
            for meta in state.store().all().map(|object| object.meta()) {
                let slot = meta.locate(&source.kind, &layout).slot;
                let Some(shard) = shards.get_mut(&slot.into()) else { continue };
                shard.objects += 1;
                *residents.entry(slot).or_default().entry(meta.namespace.clone()).or_default() += 1;
                let namespace = namespaces.entry(meta.namespace.clone()).or_default();
                namespace.objects += 1;
                namespace.pods += u64::from(source.kind.class() == Class::Pod);
                namespace.mislabelled += u64::from(source.is_stray(meta, &layout));
            }
        }
        let finish = |(name, counts): (Text, NamespaceCounts)| NamespaceCounts {
            mislabelled: if rearranging.contains(Slot::home(&name)) { counts.objects } else { counts.mislabelled },
            name: name.into(),
            ..counts
        };
        Self { shards, namespaces: namespaces.into_iter().map(finish).collect(), residents }
    }
}
