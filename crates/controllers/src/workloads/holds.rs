//! Keeps a workload from creating for a while, after admission has mutated its last object so that it cannot be used.
//!
//! The queue's back-off cannot do this, since that object's own events queue the key at once. Losing this state only
//! makes a retry come sooner.

use std::time::Duration;

use shoal_runtime::{Context, Memory, Meta, ObjectKey};
use shoal_seams::Instant;

/// Someone must fix the admission rule, so the first hold is long. That fix triggers no reconcile, so a hold doubles
/// only up to a Job's longest retry, which is the shortest of any workload's.
const FIRST_HOLD: Duration = Duration::from_secs(10);
const MAX_HOLD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Holds(Memory<Hold>);

struct Hold {
    /// An edit of the workload ends the hold.
    generation: i64,
    length: Duration,
    until: Instant,
}

impl Holds {
    pub(super) fn remaining(&self, owner: &Meta) -> Option<Duration> {
        self.0.recall(owner)?.remaining(owner.generation, Instant::now())
    }

    /// Puts `owner` on hold, and has it woken when that ends.
    pub(super) fn begin(&self, cx: &Context, owner: &Meta) {
        let hold = Hold::after(self.0.recall(owner).as_deref(), owner.generation, Instant::now());
        cx.wake_after(hold.length);
        self.0.keep(cx, owner, hold);
    }

    pub(super) fn forget(&self, owner: &ObjectKey) {
        self.0.forget(owner);
    }
}

impl Hold {
    fn after(previous: Option<&Self>, generation: i64, now: Instant) -> Self {
        let previous = previous.filter(|hold| hold.generation == generation && now < hold.until + MAX_HOLD);
        let length = previous.map_or(FIRST_HOLD, |hold| (hold.length * 2).min(MAX_HOLD));
        Self { generation, length, until: now + length }
    }

    fn remaining(&self, generation: i64, now: Instant) -> Option<Duration> {
        (self.generation == generation && now < self.until).then(|| self.until - now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_doubles_until_the_workload_is_edited() {
        let now = Instant::now();
        let first = Hold::after(None, 1, now);
        assert_eq!(first.remaining(1, now), Some(FIRST_HOLD));
        assert_eq!([first.remaining(1, first.until), first.remaining(2, now)], [None; 2]);
        assert_eq!(Hold::after(Some(&first), 2, now).length, FIRST_HOLD);

        let holds = std::iter::successors(Some(first), |hold| Some(Hold::after(Some(hold), 1, hold.until)));
        assert_eq!(holds.take(5).map(|hold| hold.length.as_secs()).collect::<Vec<_>>(), [10, 20, 40, 60, 60]);
    }
}
