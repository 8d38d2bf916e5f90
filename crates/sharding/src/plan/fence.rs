//! The fence: which epochs may still create and delete.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Epoch;

/// Admits the epochs that are live, and those that are too new to have been heard of. So a join needs no edit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fence {
    /// Every later epoch is admitted.
    pub newest: Epoch,
    /// The only others that are.
    pub live: BTreeSet<Epoch>,
}

impl Fence {
    /// Whether a write under `epoch` passes.
    pub fn admits(&self, epoch: Epoch) -> bool {
        epoch > self.newest || self.live.contains(&epoch)
    }

    /// The fence that bars whatever either does. As this is the only edit, a deposed leader can undo nothing.
    #[must_use]
    pub fn tightened(&self, other: &Self) -> Self {
        let live = self.live.union(&other.live).copied().filter(|&epoch| self.admits(epoch) && other.admits(epoch));
        Self { newest: self.newest.max(other.newest), live: live.collect() }
    }

    /// Whether it bars every epoch that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let unheard_of = other.newest.0.saturating_sub(self.newest.0);
        let live_among_them = other.live.iter().filter(|&&epoch| epoch > self.newest).count();
        self.live.iter().all(|&epoch| other.admits(epoch)) && live_among_them as u64 >= unheard_of
    }
}

#[test]
fn tightening_and_covering_agree_with_what_is_admitted() {
    let mut random = shoal_seams::Rng::with_seed(1);
    let mut any = || {
        let newest = random.u64(..6);
        Fence { newest: Epoch(newest), live: (1..=newest).filter(|_| random.bool()).map(Epoch).collect() }
    };
    let mut epochs = (1..8).map(Epoch);
    for _ in 0..500 {
        let (a, b) = (any(), any());
        let both = a.tightened(&b);
        assert!(epochs.clone().all(|epoch| both.admits(epoch) == (a.admits(epoch) && b.admits(epoch))));
        assert_eq!(a.covers(&b), epochs.clone().all(|epoch| b.admits(epoch) || !a.admits(epoch)), "{a:?} {b:?}");
    }
    assert!(epochs.all(|epoch| Fence::default().admits(epoch)));
}
