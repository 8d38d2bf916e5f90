//! What each shard costs its owner, in units of one cached object.

use std::collections::BTreeMap;

use crate::{Shard, ShardSet};

/// A minute of samples, at one every five seconds.
const SAMPLES: usize = 12;

/// So one reconcile a second weighs as much as twenty objects.
const RECONCILES_PER_MINUTE_PER_OBJECT: u64 = 3;

/// The load of each shard: 1, plus its objects, plus the work that it has caused for most of the last minute.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Loads(BTreeMap<Shard, History>);

/// Figures saturate at 32 bits, so that no sum of loads overflows, whatever a worker reports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct History {
    objects: u32,
    /// Reconciles per minute, the newest first.
    work: [u32; SAMPLES],
    /// The lower median of `work`, which a spike has to fill more than half the samples to raise.
    usual_work: u32,
}

impl Loads {
    /// The load of a shard that has no objects and no work, or has not been measured.
    pub(crate) const EMPTY: u64 = 1;

    /// Takes in a measurement. One is expected about every five seconds for each shard that is served.
    pub fn record(&mut self, shard: Shard, objects: u64, reconciles_per_minute: u64) {
        let saturate = |figure| u32::try_from(figure).unwrap_or(u32::MAX);
        let history = self.0.entry(shard).or_default();
        history.objects = saturate(objects);
        history.work.rotate_right(1);
        history.work[0] = saturate(reconciles_per_minute);
        let mut sorted = history.work;
        sorted.sort_unstable();
        history.usual_work = sorted[(SAMPLES - 1) / 2];
    }

    /// The load of one shard. It is at least 1.
    pub fn of(&self, shard: Shard) -> u64 {
        let measured =
            |it: &History| u64::from(it.objects) + u64::from(it.usual_work) / RECONCILES_PER_MINUTE_PER_OBJECT;
        Self::EMPTY + self.0.get(&shard).map_or(0, measured)
    }

    /// The load of several shards together.
    pub fn total(&self, shards: ShardSet) -> u64 {
        shards.iter().map(|shard| self.of(shard)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Slot;

    const SHARD: Shard = Shard::Slot(Slot(7));

    #[test]
    fn objects_count_at_once() {
        let mut loads = Loads::default();
        assert_eq!(loads.total(ShardSet::all_slots()), 256);
        loads.record(SHARD, 100, 0);
        loads.record(SHARD, 40, 0);
        assert_eq!((loads.of(SHARD), loads.total(ShardSet::all_slots())), (41, 296));
    }

    #[test]
    fn work_counts_once_it_has_lasted_more_than_half_a_minute() {
        let mut loads = Loads::default();
        let mut after = |samples, work| {
            (0..samples).for_each(|_| loads.record(SHARD, 0, work));
            loads.of(SHARD)
        };
        assert_eq!(after(6, 60_000), 1);
        assert_eq!(after(12, 60), 21);
        assert_eq!(after(6, 60_000), 21);
        assert_eq!(after(1, 60_000), 20_001);
        assert_eq!(after(6, 0), 1);
    }

    #[test]
    fn absurd_figures_do_not_overflow() {
        let mut loads = Loads::default();
        Shard::all().cycle().take(Shard::COUNT * SAMPLES).for_each(|shard| loads.record(shard, u64::MAX, u64::MAX));
        assert_eq!(loads.total(ShardSet::ALL), loads.of(SHARD) * Shard::COUNT as u64);
    }
}
