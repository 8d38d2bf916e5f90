//! Each shard's order of preference among workers. It only breaks ties, so a release may change it without moving a shard.

use std::hash::{Hash, Hasher};

use hashring::HashRing;

use super::Candidate;
use crate::Shard;

/// The bound on load does the balancing. These only have to give neighbouring shards different second choices.
const VIRTUAL_NODES: u8 = 32;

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
pub(super) fn preferences(candidates: &[Candidate]) -> Vec<Vec<usize>> {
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
