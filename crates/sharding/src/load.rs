//! What each shard costs its worker, in objects.

use std::collections::VecDeque;

use crate::{Shard, ShardSet};

/// A minute's worth. Their median ignores a spike that is shorter than half of that.
const SAMPLES: usize = 12;

/// A worker can hold about twenty times as many objects as it can reconcile in a second.
const RECONCILES_PER_MINUTE_PER_OBJECT: u64 = 3;

/// The load of every shard: 1, plus its objects, plus its sustained work.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Loads(Vec<History>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct History {
    load: u64,
    work: VecDeque<u64>,
}

impl Default for Loads {
    fn default() -> Self {
        Self(vec![History::default(); Shard::COUNT])
    }
}

impl Loads {
    /// Takes in a count by the shard's owner.
    pub fn record(&mut self, shard: Shard, objects: u64, reconciles_per_minute: u64) {
        let History { load, work } = &mut self.0[shard.index()];
        work.push_front(reconciles_per_minute);
        work.resize(SAMPLES, 0);
        let sustained = *Vec::from(work.clone()).select_nth_unstable(SAMPLES / 2 - 1).1;
        *load = objects.saturating_add(sustained / RECONCILES_PER_MINUTE_PER_OBJECT);
    }

    /// The load of one shard.
    pub fn of(&self, shard: Shard) -> u64 {
        self.0[shard.index()].load.saturating_add(1)
    }

    /// The load of several.
    pub fn total(&self, shards: ShardSet) -> u64 {
        shards.iter().map(|shard| self.of(shard)).fold(0, u64::saturating_add)
    }
}

#[test]
fn work_counts_only_once_it_has_lasted() {
    let (mut loads, shard) = (Loads::default(), Shard::from(crate::Slot(0)));
    let seen = [(); 7].map(|()| {
        loads.record(shard, 10, 600);
        loads.of(shard)
    });
    assert_eq!(seen, [11, 11, 11, 11, 11, 11, 211]);
}
