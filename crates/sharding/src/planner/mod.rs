//! Where each shard should be: consistent hashing with bounded loads, and no move that balance does not need.

mod ring;
#[cfg(test)]
mod tests;

use std::{cell::OnceCell, cmp::Reverse};

use crate::{Loads, Shard, ShardSet};

/// Above this many times its fair share, a worker is relieved.
const OVERLOADED: f64 = 1.15;

/// Relief goes on down to this, so that a load which hovers at the bound moves shards once.
const RELIEVED: f64 = 1.10;

/// A newcomer takes first only what leaves its donor this much.
const SPARED: f64 = 0.95;

/// Below this it takes even a shard that puts it above its share.
const UNDERLOADED: f64 = 0.9;

/// A worker that can be given shards.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate<'a> {
    pub name: &'a str,
    pub offers: ShardSet,
    /// What it has, or is about to get.
    pub has: ShardSet,
    pub weight: u32,
}

/// The shards that each candidate should have. Those that nobody has are placed, and a candidate with no slot takes its
/// share from the others. Nothing else moves.
pub(crate) fn assign(candidates: &[Candidate], loads: &Loads) -> Vec<ShardSet> {
    let mut board = Board::new(candidates, loads);
    let mut newcomers: Vec<usize> =
        board.workers().filter(|&worker| board.seats[worker].shards.slots().next().is_none()).collect();
    let homeless = board.seats.iter().fold(board.offered, |rest, seat| rest - seat.shards);
    // Roles go first, because fewer workers can take them.
    let mut homeless: Vec<Shard> = homeless.iter().collect();
    homeless.sort_by_key(|&shard| (matches!(shard, Shard::Slot(_)), Reverse(loads.of(shard))));
    homeless.into_iter().for_each(|shard| board.house(shard));

    while let Some(at) = (0..newcomers.len()).min_by(|&a, &b| board.lighter(newcomers[a], newcomers[b])) {
        match board.offering(newcomers[at]) {
            Some((shard, from)) => board.shift(shard, from, newcomers[at]),
            None => drop(newcomers.remove(at)),
        }
    }
    board.into_shards()
}

/// Whether some worker is overloaded, and [`relieve`] could help.
pub(crate) fn is_lopsided(candidates: &[Candidate], loads: &Loads) -> bool {
    let mut board = Board::new(candidates, loads);
    board.workers().any(|worker| board.ratio(worker) > OVERLOADED && board.lighten(worker))
}

/// The shards that each candidate has after few moves that relieve the overloaded, as far as that can be done.
pub(crate) fn relieve(candidates: &[Candidate], loads: &Loads) -> Vec<ShardSet> {
    let mut board = Board::new(candidates, loads);
    while board.lightest_first().into_iter().rev().any(|worker| board.ratio(worker) > RELIEVED && board.lighten(worker))
    {
    }
    board.into_shards()
}

#[derive(Clone, Copy)]
struct Seat {
    shards: ShardSet,
    load: f64,
    /// Its part of all loads, and of all shards.
    fair_load: f64,
    fair_count: f64,
}

/// An assignment that is being worked out.
struct Board<'a> {
    candidates: &'a [Candidate<'a>],
    loads: &'a Loads,
    offered: ShardSet,
    seats: Vec<Seat>,
    /// A settled fleet never needs the ring.
    preferences: OnceCell<Vec<Vec<usize>>>,
}

impl<'a> Board<'a> {
    fn new(candidates: &'a [Candidate<'a>], loads: &'a Loads) -> Self {
        let offered = candidates.iter().fold(ShardSet::EMPTY, |all, candidate| all | candidate.offers);
        // One that can take no slot, as when it is drained, is owed no share.
        let weight = |candidate: &Candidate| {
            if candidate.offers.slots().next().is_some() { f64::from(candidate.weight) } else { 0.0 }
        };
        let (weights, total) = (candidates.iter().map(weight).sum::<f64>().max(1.0), loads.total(offered) as f64);
        let seat = |candidate: &Candidate| {
            let (shards, part) =
                (candidate.has & candidate.offers, |whole: f64| (whole * weight(candidate) / weights).max(0.5));
            Seat {
                shards,
                load: loads.total(shards) as f64,
                fair_load: part(total),
                fair_count: part(offered.len() as f64),
            }
        };
        Self { candidates, loads, offered, seats: candidates.iter().map(seat).collect(), preferences: OnceCell::new() }
    }

    fn into_shards(self) -> Vec<ShardSet> {
        self.seats.into_iter().map(|seat| seat.shards).collect()
    }

    fn workers(&self) -> std::ops::Range<usize> {
        0..self.seats.len()
    }

    fn load(&self, shard: Shard) -> f64 {
        self.loads.of(shard) as f64
    }

    /// A worker's load over its fair share.
    fn ratio(&self, worker: usize) -> f64 {
        self.ratio_with(worker, 0.0)
    }

    fn ratio_with(&self, worker: usize, more: f64) -> f64 {
        (self.seats[worker].load + more) / self.seats[worker].fair_load
    }

    fn lighter(&self, a: usize, b: usize) -> std::cmp::Ordering {
        self.ratio(a).total_cmp(&self.ratio(b))
    }

    fn lightest_first(&self) -> Vec<usize> {
        let mut workers: Vec<usize> = self.workers().collect();
        workers.sort_by(|&a, &b| self.lighter(a, b));
        workers
    }

    fn ring(&self, shard: Shard) -> &[usize] {
        &self.preferences.get_or_init(|| ring::preferences(self.candidates))[shard.index()]
    }

    fn give(&mut self, shard: Shard, to: usize) {
        self.seats[to].load += self.load(shard);
        self.seats[to].shards.insert(shard);
    }

    fn shift(&mut self, shard: Shard, from: usize, to: usize) {
        self.seats[from].load -= self.load(shard);
        self.seats[from].shards.remove(shard);
        self.give(shard, to);
    }

    /// Gives a shard to the first worker on the ring that stays within its share, or else to the one that exceeds it least.
    fn house(&mut self, shard: Shard) {
        let load = self.load(shard);
        let excess = |worker: usize| {
            let (seat, by_load) = (&self.seats[worker], self.ratio_with(worker, load));
            let by_count = (seat.shards.len() + 1) as f64 / seat.fair_count;
            // Empty slots are where the next namespaces land, so they spread by number.
            let is_empty = load == 1.0;
            (is_empty && by_load > RELIEVED, if is_empty && by_load <= RELIEVED { by_count } else { by_load }.max(1.0))
        };
        let able = self.ring(shard).iter().copied().filter(|&worker| self.candidates[worker].offers.contains(shard));
        if let Some(worker) =
            able.min_by(|&a, &b| excess(a).partial_cmp(&excess(b)).unwrap_or(std::cmp::Ordering::Equal))
        {
            self.give(shard, worker);
        }
    }

    /// The next shard for a newcomer, and its donor. Going by the ring gives it large and small ones alike.
    fn offering(&self, to: usize) -> Option<(Shard, usize)> {
        let seat = &self.seats[to];
        let has_its_number = seat.shards.len() as f64 >= seat.fair_count;
        let whole_share = seat.fair_load.ceil() / seat.fair_load;
        let stretch = if self.ratio(to) < UNDERLOADED { OVERLOADED } else { whole_share };
        let donors = self.lightest_first();
        [(SPARED, whole_share), (0.0, whole_share), (0.0, stretch)].into_iter().find_map(|(least_left, most_taken)| {
            donors.iter().rev().take_while(|&&from| from != to).find_map(|&from| {
                let suits = |shard: &Shard| {
                    let (load, taken) = (self.load(*shard), self.ratio_with(to, self.load(*shard)));
                    let left = (self.seats[from].load - load + 1.0) / self.seats[from].fair_load;
                    taken <= most_taken
                        && taken < self.ratio(from)
                        && left >= least_left
                        && !(has_its_number && load == 1.0)
                };
                let rank = |shard: &Shard| self.ring(*shard).iter().position(|&worker| worker == to);
                let shard =
                    (self.seats[from].shards & self.candidates[to].offers).iter().filter(suits).min_by_key(rank)?;
                Some((shard, from))
            })
        })
    }

    /// Takes load off a worker, by one move if that can be, and says whether it did.
    fn lighten(&mut self, from: usize) -> bool {
        let simple = self.shedding(from).filter(|(shard, _)| self.ratio_with(from, -self.load(*shard)) <= RELIEVED);
        // Many small moves are a last resort, for a worker whose large shards fit nowhere.
        if let Some((shard, to)) = simple.or_else(|| self.shedding(from).filter(|(shard, _)| self.load(*shard) > 1.0)) {
            self.shift(shard, from, to);
            return true;
        }
        self.ratio(from) > OVERLOADED
            && (self.displace(from) || self.shedding(from).map(|(shard, to)| self.shift(shard, from, to)).is_some())
    }

    /// The smallest shard that relieves a worker, or else the largest, among those that another has room for.
    fn shedding(&self, from: usize) -> Option<(Shard, usize)> {
        let receivers = self.lightest_first();
        let receiver = |shard: Shard| {
            let has_room = |&to: &usize| {
                self.candidates[to].offers.contains(shard) && self.ratio_with(to, self.load(shard)) <= RELIEVED
            };
            Some((shard, receivers.iter().copied().filter(|&to| to != from).find(has_room)?))
        };
        let (enough, too_small): (Vec<_>, Vec<_>) = self.seats[from]
            .shards
            .iter()
            .filter_map(receiver)
            .partition(|(shard, _)| self.ratio_with(from, -self.load(*shard)) <= RELIEVED);
        let load = |(shard, _): &(Shard, usize)| self.loads.of(*shard);
        enough.into_iter().min_by_key(load).or_else(|| too_small.into_iter().max_by_key(load))
    }

    /// Moves a large shard to a worker that first has to make room for it.
    fn displace(&mut self, from: usize) -> bool {
        let mut shards: Vec<Shard> = self.seats[from].shards.iter().filter(|&shard| self.load(shard) > 1.0).collect();
        shards.sort_by_key(|&shard| self.loads.of(shard));
        // The largest stays, if need be as the worker's only slot.
        shards.pop();
        let (before, worst) = (self.seats.clone(), self.ratio(from));
        for (shard, to) in shards.into_iter().flat_map(|shard| (0..before.len()).map(move |to| (shard, to))) {
            if to != from && self.candidates[to].offers.contains(shard) {
                self.shift(shard, from, to);
                while let Some((shard, next)) = self.shedding(to).filter(|_| self.ratio(to) > RELIEVED) {
                    self.shift(shard, to, next);
                }
                if self.ratio(to) < worst && (self.ratio(to) <= RELIEVED || self.seats[to].shards.len() == 1) {
                    return true;
                }
                self.seats.clone_from(&before);
            }
        }
        false
    }
}
