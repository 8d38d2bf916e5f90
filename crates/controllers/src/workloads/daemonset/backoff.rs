//! Slows the replacement of pods that keep failing on one node, as when its kubelet rejects them.
//!
//! Only the pace depends on this memory. After a handoff the delays start again from the shortest.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use shoal_runtime::{Meta, Text, Uid};
use tokio::time::Instant;

/// Stock's figures.
const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(15 * 60);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30 * 60);

#[derive(Default)]
pub(super) struct FailureBackoff(Mutex<Memory>);

#[derive(Default)]
struct Memory {
    /// By set, generation and node: an edit of the set may be the cure, and gets a fresh start.
    retries: HashMap<(Uid, i64, Text), Retry>,
    swept: Option<Instant>,
}

struct Retry {
    at: Instant,
    delay: Duration,
}

impl FailureBackoff {
    /// Counts a retry on `node`, or says how long it is until one is allowed.
    pub fn retry(&self, set: &Meta, node: &Text, now: Instant) -> Result<(), Duration> {
        let mut memory = self.0.lock();
        let is_recent = |retry: &Retry| now - retry.at <= FORGOTTEN_AFTER;
        if memory.swept.is_none_or(|swept| now - swept > FORGOTTEN_AFTER) {
            memory.retries.retain(|_, retry| is_recent(retry));
            memory.swept = Some(now);
        }
        let key = (set.uid.clone(), set.generation, node.clone());
        let delay = match memory.retries.get(&key).filter(|last| is_recent(last)) {
            Some(last) if now < last.at + last.delay => return Err(last.at + last.delay - now),
            Some(last) => LONGEST_DELAY.min(last.delay * 2),
            None => FIRST_DELAY,
        };
        memory.retries.insert(key, Retry { at: now, delay });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_limit_and_is_forgotten() {
        let (backoff, set, node, mut now) = (FailureBackoff::default(), Meta::default(), "a".into(), Instant::now());
        let mut delays = Vec::new();
        for pause in [Duration::ZERO; 12].into_iter().chain([FORGOTTEN_AFTER]) {
            now += pause;
            backoff.retry(&set, &node, now).unwrap();
            let delay = backoff.retry(&set, &node, now).unwrap_err();
            delays.push(delay.as_secs());
            now += delay;
        }
        assert_eq!(delays, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 900, 900, 1]);
    }

    #[test]
    fn each_node_and_generation_has_its_own() {
        let (backoff, set, now) = (FailureBackoff::default(), Meta::default(), Instant::now());
        let edited = Meta { generation: 2, ..set.clone() };
        for (set, node) in [(&set, "a"), (&set, "b"), (&edited, "a")] {
            assert_eq!(backoff.retry(set, &node.into(), now), Ok(()));
        }
    }
}
