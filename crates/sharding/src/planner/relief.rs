//! Takes load off the workers that have too much.
//!
//! The fewest moves are NP-hard to find, so this is greedy. Each step lightens an overloaded worker, and leaves every
//! other comfortable, or lighter than that one was. So it ends, and where it has ended it has no step to take.

use std::cmp::Reverse;

use super::{COMFORTABLE, TOLERATED, draft::Draft};
use crate::Shard;

/// How many workers are asked to make room for one shard. It bounds the search in a large fleet.
const HOSTS_ASKED: usize = 8;

pub(super) fn relieve(draft: &mut Draft) {
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for worker in draft.heaviest_first() {
            while draft.exceeds(worker, COMFORTABLE)
                && (make_room(draft, worker) || shed(draft, worker) || share_the_excess(draft, worker))
            {
                moved = true;
            }
        }
    }
}

fn takers(draft: &Draft, shard: Shard, from: usize) -> impl Iterator<Item = usize> {
    draft.workers().filter(move |&to| to != from && draft.offers(to, shard))
}

fn takers_with_room(draft: &Draft, shard: Shard, from: usize) -> impl Iterator<Item = usize> {
    takers(draft, shard, from).filter(move |&to| draft.has_room(to, shard))
}

fn fits_elsewhere(draft: &Draft, shard: Shard, from: usize) -> bool {
    takers_with_room(draft, shard, from).next().is_some()
}

/// Moves one shard to a worker with room: the smallest that makes `from` comfortable, or else the largest.
fn shed(draft: &mut Draft, from: usize) -> bool {
    let excess = draft.load(from).saturating_sub(draft.share(from, COMFORTABLE));
    let movable = draft.spare(from).iter().filter(|&shard| fits_elsewhere(draft, shard, from));
    let best = movable.min_by_key(|&shard| (Reverse(draft.size(shard).min(excess)), draft.size(shard)));
    let next = best.and_then(|shard| Some((shard, draft.best_home(shard, takers_with_room(draft, shard, from))?)));
    next.map(|(shard, to)| draft.transfer(shard, from, to)).is_some()
}

/// When the shards that fit nowhere are by themselves too much for `from`, moves one of them to a worker that sheds
/// smaller ones in turn. This comes first, as it may spare `from` the loss of all its small shards.
fn make_room(draft: &mut Draft, from: usize) -> bool {
    let mut bulky: Vec<Shard> = draft.shards(from).iter().filter(|&it| !fits_elsewhere(draft, it, from)).collect();
    let bulk = bulky.iter().map(|&shard| draft.size(shard)).sum();
    if bulk <= draft.share(from, COMFORTABLE) {
        return false;
    }
    bulky.retain(|&shard| draft.spare(from).contains(shard));
    bulky.sort_by_key(|&shard| draft.size(shard));
    bulky.dedup_by_key(|shard| draft.size(*shard));
    let bulk_level = draft.level(from, bulk);

    let attempt = |shard: Shard, host: usize| {
        let mut trial = draft.clone();
        trial.transfer(shard, from, host);
        while trial.exceeds(host, COMFORTABLE) && shed(&mut trial, host) {}
        let alone = trial.shards(host).len() == 1 && trial.level(host, trial.load(host)) < bulk_level;
        let helped = trial.load(from) < draft.load(from) && (alone || !trial.exceeds(host, COMFORTABLE));
        helped.then_some(trial)
    };
    let success = bulky.into_iter().find_map(|shard| {
        let size = draft.size(shard);
        let mut hosts: Vec<usize> = takers(draft, shard, from)
            .filter(|&host| match draft.shards(host).iter().map(|it| draft.size(it)).filter(|&it| it >= size).sum() {
                0 => draft.level(host, size) < bulk_level,
                staying => staying + size <= draft.share(host, COMFORTABLE),
            })
            .collect();
        hosts.sort_by_cached_key(|&host| draft.level_with(host, shard));
        hosts.into_iter().take(HOSTS_ASKED).find_map(|host| attempt(shard, host))
    });
    success.map(|trial| *draft = trial).is_some()
}

/// When nobody can be kept comfortable, makes the move that lowers the peak most, if by more than loads waver.
fn share_the_excess(draft: &mut Draft, from: usize) -> bool {
    let worthwhile = draft.level(from, draft.load(from).saturating_sub(draft.share(from, TOLERATED - COMFORTABLE)));
    let moves = draft.spare(from).iter().flat_map(|shard| takers(draft, shard, from).map(move |to| (shard, to)));
    let peak = |&(shard, to): &(Shard, usize)| {
        draft.level_with(to, shard).max(draft.level(from, draft.load(from) - draft.size(shard)))
    };
    let best = moves.min_by_key(peak).filter(|best| peak(best) < worthwhile);
    best.map(|(shard, to)| draft.transfer(shard, from, to)).is_some()
}
