//! Where each shard should be: consistent hashing with bounded loads, and no move that balance does not need.
//!
//! A worker's fair share is the whole load, divided by weight. [`assign`] follows the workers that come and go.
//! [`relieve`] follows the load, and is for when [`is_lopsided`] has held for a while.

mod draft;
mod relief;
mod ring;
mod welcome;

use std::cmp::Reverse;

use self::{draft::Draft, ring::Ring};
use crate::{Loads, Shard, ShardSet};

/// The percentage of its fair share above which a worker is overloaded.
const TOLERATED: u64 = 115;

/// The percentage to which an overloaded worker is relieved, and up to which others are filled. The gap to
/// [`TOLERATED`] keeps a load that wavers from moving shards to and fro.
const COMFORTABLE: u64 = 110;

/// A worker that can be given shards.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate<'a> {
    pub name: &'a str,
    pub offers: ShardSet,
    /// What it has, or is about to get.
    pub has: ShardSet,
    /// Its capacity, relative to the others'. At least 1.
    pub weight: u32,
}

impl Candidate<'_> {
    fn keeps(&self) -> ShardSet {
        self.has & self.offers
    }

    /// One that is drained does not, though it may keep a role that nobody else can take.
    fn takes_slots(&self) -> bool {
        has_slot(self.offers)
    }

    fn is_newcomer(&self) -> bool {
        self.takes_slots() && !has_slot(self.keeps())
    }
}

fn has_slot(shards: ShardSet) -> bool {
    !(shards & ShardSet::all_slots()).is_empty()
}

/// The shards that each candidate should have. Those that nobody has are placed, and a candidate with no slot gets its
/// fair share. Nothing else moves, however uneven the load.
pub(crate) fn assign(candidates: &[Candidate], loads: &Loads) -> Vec<ShardSet> {
    let offered = candidates.iter().fold(ShardSet::EMPTY, |all, candidate| all | candidate.offers);
    let homeless = candidates.iter().fold(offered, |rest, candidate| rest - candidate.keeps());
    let newcomers: Vec<usize> = (0..candidates.len()).filter(|&worker| candidates[worker].is_newcomer()).collect();
    if homeless.is_empty() && newcomers.is_empty() {
        return candidates.iter().map(Candidate::keeps).collect();
    }

    let ring = Ring::new(candidates);
    let mut draft = Draft::new(candidates, loads, &ring);
    // Among equals the roles go first, because fewer workers can take them.
    let mut homeless: Vec<Shard> = homeless.roles().map(Shard::Role).chain(homeless.slots().map(Shard::Slot)).collect();
    homeless.sort_by_key(|&shard| Reverse(loads.of(shard)));
    for shard in homeless {
        if let Some(worker) = draft.best_home(shard, draft.workers().filter(|&worker| draft.offers(worker, shard))) {
            draft.give(shard, worker);
        }
    }
    welcome::welcome(&mut draft, &newcomers);
    draft.into_shards()
}

/// Whether some worker is overloaded, and [`relieve`] would help it. One that is stuck with a giant slot does not
/// count, or it would cost all the others their margin.
pub(crate) fn is_lopsided(candidates: &[Candidate], loads: &Loads) -> bool {
    let ring = Ring::new(candidates);
    let before = Draft::new(candidates, loads, &ring);
    let overloaded: Vec<usize> = before.workers().filter(|&worker| before.exceeds(worker, TOLERATED)).collect();
    if overloaded.is_empty() {
        return false;
    }
    let mut after = before.clone();
    relief::relieve(&mut after);
    overloaded.into_iter().any(|worker| after.load(worker) < before.load(worker))
}

/// The shards that each candidate should have so that none is far above its fair share, unless with a single slot.
pub(crate) fn relieve(candidates: &[Candidate], loads: &Loads) -> Vec<ShardSet> {
    let ring = Ring::new(candidates);
    let mut draft = Draft::new(candidates, loads, &ring);
    relief::relieve(&mut draft);
    draft.into_shards()
}

#[cfg(test)]
mod tests;
