//! Keeps a workload from creating for a while, after admission has spoilt what it made.
//!
//! The queue's back-off cannot do this, since the spoilt object's own events run the key at once. Only the pace
//! depends on this memory.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use shoal_runtime::{Meta, Uid};
use tokio::time::Instant;

/// Someone must fix a rule first, so a hold starts long. It doubles up to stock's longest back-off.
const FIRST_HOLD: Duration = Duration::from_secs(10);
const LONGEST_HOLD: Duration = Duration::from_secs(1000);

#[derive(Default)]
pub(super) struct Holds(Mutex<HashMap<Uid, Hold>>);

struct Hold {
    /// An edit of the workload ends the hold.
    generation: i64,
    length: Duration,
    until: Instant,
}

impl Holds {
    pub(super) fn remaining(&self, owner: &Meta) -> Option<Duration> {
        let holds = self.0.lock();
        let hold = holds.get(&owner.uid).filter(|hold| hold.generation == owner.generation)?;
        hold.until.checked_duration_since(Instant::now())
    }

    /// Returns the length of the hold.
    pub(super) fn begin(&self, owner: &Meta) -> Duration {
        let (mut holds, now) = (self.0.lock(), Instant::now());
        holds.retain(|_, hold| now < hold.until + LONGEST_HOLD);
        let previous = holds.get(&owner.uid).filter(|hold| hold.generation == owner.generation);
        let length = previous.map_or(FIRST_HOLD, |hold| (hold.length * 2).min(LONGEST_HOLD));
        holds.insert(owner.uid.clone(), Hold { generation: owner.generation, length, until: now + length });
        length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_hold_doubles_until_the_workload_is_edited() {
        let (holds, mut owner) = (Holds::default(), Meta::default());
        assert_eq!(holds.begin(&owner), FIRST_HOLD);
        assert_eq!(holds.remaining(&owner), Some(FIRST_HOLD));
        tokio::time::advance(FIRST_HOLD * 2).await;
        assert_eq!(holds.remaining(&owner), None);
        assert_eq!(holds.begin(&owner), FIRST_HOLD * 2);

        owner.generation += 1;
        assert_eq!(holds.remaining(&owner), None);
        assert_eq!(holds.begin(&owner), FIRST_HOLD);
    }
}
