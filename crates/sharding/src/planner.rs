//! Where each shard should be: consistent hashing with bounded loads, and no move that balance does not need.
//!
//! The ring only breaks ties, so a release may change it without moving a shard. Each shard counts as one unit of load.

use std::{
    cell::LazyCell,
    cmp::Reverse,
    hash::{Hash, Hasher},
};

use hashring::HashRing;

use crate::{Shard, ShardSet};

/// The bound on load does the balancing. These only have to give neighbouring shards different second choices.
const VIRTUAL_NODES: u8 = 32;

/// A worker that can be given shards.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate<'a> {
    pub name: &'a str,
    pub offers: ShardSet,
    /// What it has, or is about to get.
    pub has: ShardSet,
}

/// The shards that each candidate should have. Loads differ by at most one, as far as offers allow.
pub(crate) fn assign(candidates: &[Candidate]) -> Vec<ShardSet> {
    let mut assigned: Vec<ShardSet> = candidates.iter().map(|candidate| candidate.has & candidate.offers).collect();
    let offered = candidates.iter().fold(ShardSet::EMPTY, |all, candidate| all | candidate.offers);
    let homeless = assigned.iter().fold(offered, |rest, kept| rest - *kept);
    // A settled fleet never needs the ring.
    let preferences = LazyCell::new(|| preferences(candidates));

    // Roles go first, because fewer workers can take them.
    for shard in homeless.roles().map(Shard::Role).chain(homeless.slots().map(Shard::Slot)) {
        let fair_share = offered.len() / candidates.len();
        let able =
            preferences[shard.index()].iter().copied().filter(|&worker| candidates[worker].offers.contains(shard));
        // All workers below their share tie, and a tie goes to the first on the ring.
        if let Some(worker) = able.min_by_key(|&worker| (assigned[worker].len() + 1).max(fair_share)) {
            assigned[worker].insert(shard);
        }
    }

    while let Some((from, to)) = widest_gap(candidates, &assigned) {
        let rank = |shard: &Shard| preferences[shard.index()].iter().position(|&worker| worker == to);
        let Some(shard) = (assigned[from] & candidates[to].offers).iter().min_by_key(rank) else { break };
        assigned[from].remove(shard);
        assigned[to].insert(shard);
    }
    assigned
}

/// The heaviest and the lightest worker between which a move would improve the balance.
fn widest_gap(candidates: &[Candidate], assigned: &[ShardSet]) -> Option<(usize, usize)> {
    let mut heaviest_first: Vec<usize> = (0..assigned.len()).collect();
    heaviest_first.sort_by_cached_key(|&worker| Reverse(assigned[worker].len()));
    heaviest_first.iter().rev().find_map(|&to| {
        let mut heavier = heaviest_first.iter().take_while(|&&from| assigned[from].len() > assigned[to].len() + 1);
        heavier.find(|&&from| !(assigned[from] & candidates[to].offers).is_empty()).map(|&from| (from, to))
    })
}

/// A point on the ring. It hashes explicit bytes, as a derived `Hash` may differ between platforms.
#[derive(Clone, Copy, PartialEq)]
struct Point<'a> {
    name: &'a str,
    replica: u8,
}

impl Hash for Point<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&[self.name.as_bytes(), &[self.replica]].concat());
    }
}

#[derive(Clone, Copy)]
struct VirtualNode<'a> {
    worker: usize,
    point: Point<'a>,
}

impl Hash for VirtualNode<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.point.hash(state);
    }
}

/// For each shard, the workers in the order in which a walk round the ring meets them.
fn preferences(candidates: &[Candidate]) -> Vec<Vec<usize>> {
    let nodes = candidates.iter().enumerate().flat_map(|(worker, candidate)| {
        (0..VIRTUAL_NODES).map(move |replica| VirtualNode { worker, point: Point { name: candidate.name, replica } })
    });
    let mut ring = HashRing::new();
    ring.batch_add(nodes.collect());
    // `get_with_replicas` would copy the ring for each shard.
    let circle: Vec<VirtualNode> = ring.clone().into_iter().collect();
    let walk = |shard: Shard| {
        let first = ring.get(&Point { name: &shard.to_string(), replica: 0 });
        let start = first.and_then(|first| circle.iter().position(|node| node.point == first.point)).unwrap_or(0);
        let mut met = vec![false; candidates.len()];
        let workers = circle[start..].iter().chain(&circle[..start]).map(|node| node.worker);
        workers.filter(|&worker| !std::mem::replace(&mut met[worker], true)).take(candidates.len()).collect()
    };
    Shard::all().map(walk).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Role, Slot};

    fn names(count: usize) -> Vec<String> {
        (0..count).map(|n| format!("worker-{n}")).collect()
    }

    fn replan(names: &[String], before: &[ShardSet]) -> Vec<ShardSet> {
        let candidates = names.iter().enumerate().map(|(n, name)| Candidate {
            name,
            offers: Shard::all().collect(),
            has: before.get(n).copied().unwrap_or_default(),
        });
        let after = assign(&candidates.collect::<Vec<_>>());
        let loads: Vec<usize> = after.iter().map(ShardSet::len).collect();
        assert_eq!(loads.iter().sum::<usize>(), Shard::COUNT);
        assert_eq!(after.iter().fold(ShardSet::EMPTY, |all, one| all | *one).len(), Shard::COUNT);
        assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1, "{loads:?}");
        after
    }

    #[test]
    fn a_joiner_takes_its_share_and_nothing_else_moves() {
        let mut before = replan(&names(1), &[]);
        for count in 2..=24 {
            let after = replan(&names(count), &before);
            assert!(before.iter().zip(&after).all(|(had, has)| (*has - *had).is_empty()), "at {count}");
            assert_eq!(replan(&names(count), &after), after);
            before = after;
        }
    }

    #[test]
    fn only_a_leavers_shards_move() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut names = names(24);
        let mut before = replan(&names, &[]);
        while names.len() > 1 {
            let leaver = random.usize(..names.len());
            names.remove(leaver);
            before.remove(leaver);
            let after = replan(&names, &before);
            assert!(before.iter().zip(&after).all(|(had, has)| (*had - *has).is_empty()), "at {}", names.len());
            before = after;
        }
    }

    #[test]
    fn more_workers_than_shards_get_one_or_none() {
        assert!(replan(&names(Shard::COUNT + 2), &[]).iter().all(|shards| shards.len() <= 1));
    }

    #[test]
    fn a_role_goes_only_to_a_worker_that_offers_it() {
        let slots = ShardSet::all_slots();
        let plain = Candidate { name: "plain", offers: slots, has: Shard::all().collect() };
        let offers = slots | [Role::NodeLifecycle].into_iter().collect();
        let assigned = assign(&[plain, Candidate { name: "able", offers, has: ShardSet::EMPTY }]);
        assert_eq!(assigned[0].roles().count(), 0);
        assert_eq!(assigned[1].roles().collect::<Vec<_>>(), [Role::NodeLifecycle]);
        assert_eq!(assign(&[]), []);
    }

    #[test]
    fn the_ring_is_the_same_on_every_platform() {
        let assigned = replan(&names(3), &[]);
        let owners = (0..12).map(|slot| assigned.iter().position(|shards| shards.contains(Slot(slot))).unwrap());
        assert_eq!(owners.collect::<Vec<_>>(), [2, 0, 2, 0, 2, 1, 0, 0, 0, 2, 2, 1]);
    }
}
