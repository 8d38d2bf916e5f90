//! An assignment in the making, with each worker's load kept beside its shards. Workers are known by their position.

use std::{cmp::Reverse, ops::Range};

use super::{COMFORTABLE, Candidate, has_slot, ring::Ring};
use crate::{Loads, Shard, ShardSet};

/// A load for each unit of weight, in fixed point. It lets workers of different weights be compared.
pub(super) type Level = u128;

#[derive(Clone)]
pub(super) struct Draft<'a> {
    candidates: &'a [Candidate<'a>],
    pub ring: &'a Ring<'a>,
    /// By [`Shard::index`].
    sizes: Vec<u64>,
    hands: Vec<Hand>,
    total_load: u64,
    total_empty: u64,
    total_weight: u64,
}

#[derive(Clone, Default)]
struct Hand {
    shards: ShardSet,
    load: u64,
    /// How many of the shards are empty. They weigh next to nothing, but new namespaces will land in them.
    empty: u64,
}

impl<'a> Draft<'a> {
    pub fn new(candidates: &'a [Candidate<'a>], loads: &Loads, ring: &'a Ring<'a>) -> Self {
        let offered = candidates.iter().fold(ShardSet::EMPTY, |all, candidate| all | candidate.offers);
        let sharing = candidates.iter().filter(|candidate| candidate.takes_slots() || !has_slot(offered));
        let mut draft = Self {
            candidates,
            ring,
            sizes: Shard::all().map(|shard| loads.of(shard)).collect(),
            hands: vec![Hand::default(); candidates.len()],
            total_load: loads.total(offered),
            total_empty: offered.iter().map(|shard| u64::from(loads.of(shard) == Loads::EMPTY)).sum(),
            total_weight: sharing.map(|candidate| u64::from(candidate.weight.max(1))).sum(),
        };
        for (worker, candidate) in candidates.iter().enumerate() {
            candidate.keeps().iter().for_each(|shard| draft.give(shard, worker));
        }
        draft
    }

    pub fn into_shards(self) -> Vec<ShardSet> {
        self.hands.into_iter().map(|hand| hand.shards).collect()
    }

    pub fn workers(&self) -> Range<usize> {
        0..self.hands.len()
    }

    pub fn heaviest_first(&self) -> Vec<usize> {
        let mut workers: Vec<usize> = self.workers().collect();
        workers.sort_by_cached_key(|&worker| Reverse(self.level(worker, self.load(worker))));
        workers
    }

    pub fn size(&self, shard: Shard) -> u64 {
        self.sizes[shard.index()]
    }

    pub fn is_empty(&self, shard: Shard) -> bool {
        self.size(shard) == Loads::EMPTY
    }

    pub fn offers(&self, worker: usize, shard: Shard) -> bool {
        self.candidates[worker].offers.contains(shard)
    }

    pub fn shards(&self, worker: usize) -> ShardSet {
        self.hands[worker].shards
    }

    /// What `worker` may give away. It keeps its last slot, or it would be a newcomer at the next turn.
    pub fn spare(&self, worker: usize) -> ShardSet {
        let slots = self.shards(worker) & ShardSet::all_slots();
        if slots.len() == 1 { self.shards(worker) - slots } else { self.shards(worker) }
    }

    pub fn load(&self, worker: usize) -> u64 {
        self.hands[worker].load
    }

    /// The level of `worker` if it had `load`.
    pub fn level(&self, worker: usize, load: u64) -> Level {
        (u128::from(load) << u32::BITS) / self.weight(worker)
    }

    /// The level of `worker` if it were given `shard`.
    pub fn level_with(&self, worker: usize, shard: Shard) -> Level {
        self.level(worker, self.load(worker) + self.size(shard))
    }

    /// A percentage of the fair share of `worker`, rounded down.
    pub fn share(&self, worker: usize, percent: u64) -> u64 {
        self.part(worker, self.total_load * percent) / 100
    }

    pub fn exceeds(&self, worker: usize, percent: u64) -> bool {
        self.load(worker) > self.share(worker, percent)
    }

    /// Whether `worker` would be comfortable with `shard` too.
    pub fn has_room(&self, worker: usize, shard: Shard) -> bool {
        self.load(worker) + self.size(shard) <= self.share(worker, COMFORTABLE)
    }

    /// How many more empty shards would give `worker` its share of them, rounded down. Negative if it has more.
    pub fn lacks_empty(&self, worker: usize) -> i128 {
        i128::from(self.part(worker, self.total_empty)) - i128::from(self.hands[worker].empty)
    }

    /// Where `shard` is best put: with the least loaded worker or, if it is empty, with one that has room and few such.
    pub fn best_home(&self, shard: Shard, among: impl Iterator<Item = usize>) -> Option<usize> {
        among.min_by_key(|&worker| {
            let empty = self.is_empty(shard);
            let by_load = (!empty || !self.has_room(worker, shard)).then(|| self.level_with(worker, shard));
            let crowded = empty && self.lacks_empty(worker) <= 0;
            let by_count = crowded.then(|| self.level(worker, self.hands[worker].empty + 1));
            (by_load, by_count, self.ring.rank(shard, worker))
        })
    }

    pub fn give(&mut self, shard: Shard, to: usize) {
        self.hands[to].shards.insert(shard);
        self.hands[to].load += self.size(shard);
        self.hands[to].empty += u64::from(self.is_empty(shard));
    }

    pub fn transfer(&mut self, shard: Shard, from: usize, to: usize) {
        self.hands[from].shards.remove(shard);
        self.hands[from].load -= self.size(shard);
        self.hands[from].empty -= u64::from(self.is_empty(shard));
        self.give(shard, to);
    }

    fn weight(&self, worker: usize) -> u128 {
        self.candidates[worker].weight.max(1).into()
    }

    /// The part of `whole` that is due to `worker` by its weight.
    fn part(&self, worker: usize, whole: u64) -> u64 {
        let part = u128::from(whole) * self.weight(worker) / u128::from(self.total_weight);
        u64::try_from(part).unwrap_or(whole)
    }
}
