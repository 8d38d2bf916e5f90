//! Each shard's order of preference among the workers.
//!
//! The ring only breaks ties, so a release may change it without moving a shard.

use std::{
    cell::OnceCell,
    hash::{Hash, Hasher},
};

use hashring::HashRing;

use super::Candidate;
use crate::Shard;

/// The bound on load does the balancing. These only have to give neighbouring shards different second choices.
const VIRTUAL_NODES: u8 = 32;

/// Works out only what it is asked, as most turns move few shards or none.
pub(super) struct Ring<'a> {
    candidates: &'a [Candidate<'a>],
    circle: OnceCell<Circle<'a>>,
    /// By [`Shard::index`], then by worker.
    ranks: Vec<OnceCell<Vec<usize>>>,
}

impl<'a> Ring<'a> {
    pub fn new(candidates: &'a [Candidate<'a>]) -> Self {
        Self { candidates, circle: OnceCell::new(), ranks: vec![OnceCell::new(); Shard::COUNT] }
    }

    /// How many other workers a walk round the ring from `shard` meets before `worker`.
    pub fn rank(&self, shard: Shard, worker: usize) -> usize {
        let walk = || self.circle.get_or_init(|| Circle::new(self.candidates)).ranks(shard);
        self.ranks[shard.index()].get_or_init(walk)[worker]
    }
}

struct Circle<'a> {
    ring: HashRing<VirtualNode<'a>>,
    /// The worker at each place. `get_with_replicas` would copy the whole ring for each shard.
    workers: Vec<usize>,
    /// The place of each replica of each worker.
    places: Vec<[usize; VIRTUAL_NODES as usize]>,
}

impl<'a> Circle<'a> {
    fn new(candidates: &[Candidate<'a>]) -> Self {
        let nodes = candidates.iter().enumerate().flat_map(|(worker, &Candidate { name, .. })| {
            (0..VIRTUAL_NODES).map(move |replica| VirtualNode { worker, point: Point { name, replica } })
        });
        let mut ring = HashRing::new();
        ring.batch_add(nodes.collect());
        let (mut workers, mut places) = (Vec::new(), vec![[0; VIRTUAL_NODES as usize]; candidates.len()]);
        for VirtualNode { worker, point } in ring.clone() {
            places[worker][usize::from(point.replica)] = workers.len();
            workers.push(worker);
        }
        Self { ring, workers, places }
    }

    fn ranks(&self, shard: Shard) -> Vec<usize> {
        let first = self.ring.get(&Point { name: &shard.to_string(), replica: 0 });
        let start = first.map_or(0, |node| self.places[node.worker][usize::from(node.point.replica)]);
        let count = self.places.len();
        let (mut ranks, mut met) = (vec![count; count], 0);
        for &worker in self.workers[start..].iter().chain(&self.workers[..start]) {
            if ranks[worker] == count {
                ranks[worker] = met;
                met += 1;
            } else if met == count {
                break;
            }
        }
        ranks
    }
}

/// A point on the ring. It hashes explicit bytes, as a derived `Hash` may differ between platforms.
#[derive(Clone, Copy)]
struct Point<'a> {
    name: &'a str,
    replica: u8,
}

impl Hash for Point<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self.name.as_bytes());
        state.write(&[self.replica]);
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
