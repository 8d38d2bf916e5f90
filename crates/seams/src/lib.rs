//! The clocks, the randomness and the hashing that a fleet's processes use. A simulation takes all of them over for its
//! thread, so that a seed replays exactly. The lints forbid the ambient ones.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "this crate wraps them")]

pub mod backoff;

use std::{
    cell::{Cell, RefCell},
    hash::{BuildHasher, DefaultHasher, Hasher, RandomState},
};

pub use fastrand::Rng;
use jiff::Timestamp;
/// The one monotonic clock. It stands still while tokio is paused.
pub use tokio::time::Instant;

/// A map whose order follows from the simulation's seed. Make one with `default`.
pub type HashMap<K, V> = std::collections::HashMap<K, V, Hashing>;

/// A set whose order follows from the simulation's seed. Make one with `default`.
pub type HashSet<T> = std::collections::HashSet<T, Hashing>;

thread_local! {
    static SIMULATION: Cell<Option<Simulation>> = const { Cell::new(None) };
    static RNG: RefCell<Rng> = RefCell::new(Rng::with_seed(RandomState::new().hash_one(())));
}

#[derive(Clone, Copy)]
struct Simulation {
    seed: u64,
    began: (Instant, Timestamp),
}

/// From now on, this thread's randomness and hashing follow from `seed`, and its wall clock moves from `start` in step
/// with [`Instant`]. Call it inside the paused runtime.
pub fn simulate(seed: u64, start: Timestamp) {
    SIMULATION.set(Some(Simulation { seed, began: (Instant::now(), start) }));
    RNG.set(Rng::with_seed(seed));
}

/// The time on the wall clock. A reconcile asks its `Context` instead.
pub fn now() -> Timestamp {
    SIMULATION.get().map_or_else(Timestamp::now, |Simulation { began: (instant, time), .. }| time + instant.elapsed())
}

/// A new source of randomness, for names and jitter. It is unfit for secrets.
pub fn rng() -> Rng {
    RNG.with_borrow_mut(Rng::fork)
}

/// SipHash with a key that nobody outside the process knows, so that names cannot be chosen to collide.
#[derive(Clone, Copy, Debug)]
pub struct Hashing(u64);

impl Default for Hashing {
    fn default() -> Self {
        // A simulation draws nothing here: a static map is made only in the first run of a process.
        Self(SIMULATION.get().map_or_else(|| rng().u64(..), |simulation| simulation.seed))
    }
}

impl BuildHasher for Hashing {
    type Hasher = DefaultHasher;

    fn build_hasher(&self) -> DefaultHasher {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(self.0);
        hasher
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_seed_gives_the_same_numbers_orders_and_times_again() {
        let run = async |seed| {
            simulate(seed, Timestamp::UNIX_EPOCH);
            tokio::time::sleep(Duration::from_secs(90)).await;
            (rng().u64(..), Vec::from_iter(HashSet::from_iter(0..64)), now().as_second())
        };
        let (first, other, again) = (run(1).await, run(2).await, run(1).await);
        assert_eq!((&first, first.2), (&again, 90));
        assert!(first.0 != other.0 && first.1 != other.1);
    }
}
