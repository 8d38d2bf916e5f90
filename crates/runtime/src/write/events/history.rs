//! Remembers recent Events, so that a repeat raises a count, and a flood about one object is dropped.

use std::{hash::Hash, time::Duration};

use jiff::Timestamp;
use shoal_seams::HashMap;
use tokio::time::Instant;

use super::EventType;
use crate::Uid;

/// How many Events are remembered. It is stock's figure.
const CAPACITY: usize = 4096;

/// Stock's allowance for each object and type of Event: 25 at once, then one every five minutes.
const BURST: f64 = 25.0;
const REFILL: Duration = Duration::from_secs(300);

/// The Event object that stands for all equal occurrences.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Series {
    pub(super) first: Timestamp,
    pub(super) count: u32,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Topic {
    pub(super) component: &'static str,
    pub(super) uid: Uid,
    pub(super) event_type: EventType,
}

#[derive(Default)]
pub(super) struct History {
    /// How much of each topic's allowance was spent, and when.
    spent: Recent<Topic, (f64, Instant)>,
    series: Recent<(Topic, &'static str, String), Series>,
}

impl History {
    /// Counts an occurrence, and returns its series unless it is to be dropped.
    pub(super) fn note(
        &mut self,
        topic: Topic,
        reason: &'static str,
        message: &str,
        time: Timestamp,
        now: Instant,
    ) -> Option<Series> {
        let series = self.series.entry((topic.clone(), reason, message.to_owned()), Series { first: time, count: 0 });
        series.count = series.count.saturating_add(1);

        let (spent, at) = self.spent.entry(topic, (0.0, now));
        *spent = (*spent - (now - std::mem::replace(at, now)).div_duration_f64(REFILL)).max(0.0);
        (*spent + 1.0 <= BURST).then(|| {
            *spent += 1.0;
            *series
        })
    }

    /// Has the next such occurrence begin a new series.
    pub(super) fn forget(&mut self, topic: Topic, reason: &'static str, message: &str) {
        self.series.remove(&(topic, reason, message.to_owned()));
    }
}

/// A map that forgets what has not been used for a while, by keeping two generations.
#[derive(educe::Educe)]
#[educe(Default(bound(false)))]
struct Recent<K, V> {
    young: HashMap<K, V>,
    old: HashMap<K, V>,
}

impl<K: Eq + Hash, V> Recent<K, V> {
    fn entry(&mut self, key: K, default: V) -> &mut V {
        if self.young.len() >= CAPACITY / 2 {
            self.old = std::mem::take(&mut self.young);
        }
        let known = self.old.remove(&key);
        self.young.entry(key).or_insert(known.unwrap_or(default))
    }

    fn remove(&mut self, key: &K) {
        self.young.remove(key);
        self.old.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_are_counted_and_a_flood_is_dropped_for_its_own_object_only() {
        let (mut history, start, first) = (History::default(), Instant::now(), Timestamp::UNIX_EPOCH);
        let mut note = |uid: &str, message, now| {
            let topic = Topic { component: "test", uid: uid.into(), event_type: EventType::Warning };
            history.note(topic, "Failed", message, first, now).map(|series| series.count)
        };
        let counts: Vec<_> = (0..30).filter_map(|_| note("a", "same", start)).collect();
        assert_eq!(counts, (1..=25).collect::<Vec<_>>());
        assert_eq!(note("a", "other", start), None);
        assert_eq!(note("b", "same", start), Some(1));
        assert_eq!(note("a", "same", start + REFILL), Some(31));
    }

    #[test]
    fn history_is_bounded_and_keeps_what_is_in_use() {
        let mut recent = Recent::default();
        for key in 1..=10 * CAPACITY {
            recent.entry(key, 0);
            *recent.entry(0, 0) += 1;
        }
        assert!(recent.young.len() + recent.old.len() <= CAPACITY);
        assert_eq!(*recent.entry(0, 0), 10 * CAPACITY);
    }
}
