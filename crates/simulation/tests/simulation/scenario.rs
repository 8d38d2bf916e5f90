//! What a seed decides before a run begins.
//!
//! Each seed has only some of the conditions and faults. A race that needs two of them is then not crowded out by the rest.

use std::{fmt, ops::Range, time::Duration};

use shoal_coordinator::Fencing;
use shoal_seams::Rng;

use crate::{failover::Event, faults::Fault};

/// Within how many milliseconds the faults begin. Most last for seconds, so they overlap.
const STORM: u64 = 12_000;

/// In some runs, the last faults wait this many milliseconds: time for bookmarks, and for namespaces to be narrowed.
const LULL: Range<u64> = 30_000..90_000;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub coordinators: usize,
    pub workers: usize,
    pub fencing: Fencing,
    pub shard_by_object: bool,
    pub split_above: Option<u64>,
    pub label_objects: bool,
    pub size: Size,
    /// A Namespace was forced away, and has left a pod behind.
    pub has_leftovers: bool,
    /// Lists are often seconds old when they arrive.
    pub slow_lists: bool,
    /// Writes take long enough for a handoff to meet them.
    pub slow_writes: bool,
    /// How far the API server's caches are behind etcd.
    pub cache_lag: Duration,
    /// Each with when it begins.
    pub faults: Vec<(Duration, Fault)>,
    /// The process that makes this write, counted from 1 over the whole fleet, is killed before it sees the reply.
    pub crash_after: Option<usize>,
    /// The run only times this, on a network that has no slow messages.
    pub timed_event: Option<Event>,
}

/// What the cluster holds. The caches go about each size in another way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Small,
    /// One namespace has enough pods to be split for its size, or widened for its strays.
    ManyPods,
    /// A dozen more namespaces have ConfigMaps, which only namespace exclusion keeps from other workers.
    ManyObjects,
    /// There are too many namespaces to list one by one, or to name in a selector.
    ManyNamespaces,
}

impl Scenario {
    pub fn from_seed(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let size = match seed % 500 {
            499 => Size::ManyNamespaces,
            n if n % 25 == 24 => Size::ManyObjects,
            n if n % 10 == 7 => Size::ManyPods,
            _ => Size::Small,
        };
        let mut faults =
            Vec::from_iter((0..rng.usize(2..=5)).map(|_| (millis(&mut rng, 0..STORM), Fault::any(&mut rng))));
        if seed % 8 == 5 {
            let lull = millis(&mut rng, LULL);
            faults.extend([(); 2].map(|()| (lull + millis(&mut rng, 0..STORM / 2), Fault::any(&mut rng))));
        }
        if seed % 6 == 2 {
            // It begins so much earlier that the others strike both before and after the fleet is back.
            let lead = millis(&mut rng, 0..STORM * 2);
            faults.iter_mut().for_each(|(start, _)| *start += lead);
            faults.push((Duration::ZERO, Fault::Takeover));
        }
        let fence = Fencing::Admission { margin: Duration::from_millis(1250) };
        Self {
            seed,
            coordinators: rng.usize(1..=2),
            workers: if rng.u8(..4) == 0 { 3 } else { 2 },
            fencing: if rng.u8(..5) == 0 { Fencing::Timer } else { fence },
            shard_by_object: rng.u8(..4) == 0,
            split_above: (size == Size::ManyPods && rng.bool()).then_some(20),
            label_objects: rng.u8(..10) != 0,
            size,
            has_leftovers: seed % 3 == 1,
            slow_lists: rng.bool(),
            slow_writes: rng.u8(..3) == 0,
            cache_lag: if rng.bool() { millis(&mut rng, 1..200) } else { Duration::ZERO },
            faults,
            crash_after: None,
            timed_event: None,
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {}", self.seed)?;
        self.crash_after.iter().try_for_each(|write| write!(f, ", with a crash after write {write}"))
    }
}

/// Some time in a range of milliseconds.
pub fn millis(rng: &mut Rng, range: Range<u64>) -> Duration {
    Duration::from_millis(rng.u64(range))
}
