//! What a worker says of itself when it joins.

use super::Instance;
use crate::{ShardSet, Slot, Timers};

/// What a worker is. Only its offers can change while its process lives.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Profile {
    /// The worker's name, which decides its place on the ring.
    pub name: String,
    /// The process.
    pub instance: Instance,
    /// The shards that it can run.
    pub offers: ShardSet,
    /// Its timers, which may differ from the coordinator's.
    pub timers: Timers,
    /// Its share of the load, against the weights of the others.
    pub weight: u32,
    /// If there are any, it is a canary: it gets these slots, and otherwise only what no other worker can serve.
    pub canary: ShardSet,
    /// The Lease that the fleet must hold for it to act.
    pub manager_lease: String,
}

impl Profile {
    /// A worker that can run every shard, with default settings.
    pub fn new(name: impl Into<String>, instance: Instance) -> Self {
        let (offers, timers, manager_lease) = (ShardSet::ALL, Timers::default(), "kube-controller-manager".into());
        Self { name: name.into(), instance, offers, timers, weight: 1, canary: ShardSet::EMPTY, manager_lease }
    }

    /// The slots of a canary: a share of all, rounded up, and the homes of some namespaces.
    pub fn canary_slots(percent: u8, namespaces: &[String]) -> ShardSet {
        // From the top, as `default`, `kube-system` and `kube-node-lease` are all near the bottom.
        let share = (0..=u8::MAX).rev().map(Slot).take((Slot::COUNT * usize::from(percent)).div_ceil(100));
        share.chain(namespaces.iter().map(|namespace| Slot::home(namespace))).collect()
    }

    pub(crate) fn is_canary(&self) -> bool {
        !self.canary.is_empty()
    }
}
