//! Boils the engine's counts down to what the coordinator needs, which must not grow with the number of namespaces.

use std::{cmp::Reverse, collections::BTreeMap};

use shoal_api::v1;
use shoal_runtime::Engine;
use shoal_seams::Instant;
use shoal_sharding::{
    Layout, Shard, Slot,
    handoff::{LoadReport, NamespaceLoad, ShardLoad},
};

/// Enough to tell why a slot is hot. When these are split, the next largest come up.
const LARGEST_OF_A_SLOT: usize = 3;

#[derive(Default)]
pub(crate) struct LoadReporter {
    /// Each shard's count of reconciles, and when that was taken.
    reconciles: BTreeMap<Shard, (u64, Instant)>,
}

impl LoadReporter {
    pub fn take(&mut self, engine: &Engine, revision: u64, layout: &Layout) -> v1::Load {
        let (counts, earlier, now) = (engine.load(), std::mem::take(&mut self.reconciles), Instant::now());
        let mut report =
            LoadReport { revision: if engine.is_arranged() { revision } else { 0 }, ..LoadReport::default() };
        for (shard, count) in counts.shards {
            let (before, then) = earlier.get(&shard).copied().unwrap_or((count.reconciles, now));
            // Over a moment, a rate says nothing.
            let minutes = (now - then).as_secs_f64().max(1.0) / 60.0;
            let reconciles_per_minute = (count.reconciles.saturating_sub(before) as f64 / minutes) as u64;
            report.shards.insert(shard, ShardLoad { objects: count.objects, reconciles_per_minute });
            self.reconciles.insert(shard, (count.reconciles, now));
        }

        let (mut namespaces, mut named) = (counts.namespaces, [0; Slot::COUNT]);
        namespaces.sort_by_key(|it| Reverse((it.mislabelled, it.pods, it.objects)));
        for it in namespaces {
            let named = &mut named[usize::from(Slot::home(&it.name).0)];
            let split_by_name = layout.is_split(&it.name) && !layout.split().is_all();
            if split_by_name || *named < LARGEST_OF_A_SLOT {
                *named += usize::from(!split_by_name);
                let load = NamespaceLoad { pods: it.pods, objects: it.objects, mislabelled: it.mislabelled };
                report.namespaces.insert(it.name, load);
            }
        }

        let mut load = v1::Load::from(report);
        for (slot, residents) in counts.residents {
            let mut residents = Vec::from_iter(residents);
            residents.sort_by_key(|(_, objects)| Reverse(*objects));
            let namespaces = residents.into_iter().take(LARGEST_OF_A_SLOT).map(|(name, _)| name.into()).collect();
            load.residents.insert(slot.to_string(), v1::Residents { namespaces });
        }
        load
    }
}
