//! Slows the replacement of pods that keep failing on one node, as when its kubelet rejects them.
//!
//! Losing this state only makes a retry come sooner. After a handoff the delays start again from the shortest.

use std::time::Duration;

use parking_lot::Mutex;
use shoal_runtime::{Context, Memory, Meta, ObjectKey, Text};
use shoal_seams::{HashMap, Instant};

/// Stock's figures.
const FIRST_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(15 * 60);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30 * 60);

#[derive(Default)]
pub(super) struct FailureBackoff(Memory<Mutex<Retries>>);

/// One set's last retry on each node.
#[derive(Default)]
struct Retries {
    /// An edit of the set may have fixed the cause, so it resets the back-off.
    generation: i64,
    by_node: HashMap<Text, Retry>,
}

struct Retry {
    at: Instant,
    delay: Duration,
}

impl FailureBackoff {
    /// Counts a retry on `node` if one is allowed, and otherwise has the set woken when it is.
    pub fn may_retry(&self, cx: &Context, set: &Meta, node: &Text) -> bool {
        let retry = |retries: &mut Retries| {
            retries.retry(set.generation, node, Instant::now()).map_err(|wait| cx.wake_after(wait)).is_ok()
        };
        if let Some(retries) = self.0.recall(set) {
            return retry(&mut retries.lock());
        }
        let mut retries = Retries::default();
        let is_allowed = retry(&mut retries);
        self.0.keep(cx, set, retries.into());
        is_allowed
    }

    pub fn forget(&self, set: &ObjectKey) {
        self.0.forget(set);
    }
}

impl Retries {
    /// Counts a retry on `node`, or says how long it is until one is allowed.
    fn retry(&mut self, generation: i64, node: &Text, now: Instant) -> Result<(), Duration> {
        if self.generation != generation {
            *self = Self { generation, ..Self::default() };
        }
        let is_recent = |retry: &Retry| now - retry.at <= FORGOTTEN_AFTER;
        let delay = match self.by_node.get(node).filter(|last| is_recent(last)) {
            Some(last) if now < last.at + last.delay => return Err(last.at + last.delay - now),
            Some(last) => MAX_DELAY.min(last.delay * 2),
            None => FIRST_DELAY,
        };
        // Nodes come and go, so the map is swept before it grows.
        if self.by_node.len() == self.by_node.capacity() {
            self.by_node.retain(|_, retry| is_recent(retry));
        }
        self.by_node.insert(node.clone(), Retry { at: now, delay });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_limit_and_is_forgotten() {
        let (mut retries, node, mut now) = (Retries::default(), "a".into(), Instant::now());
        let mut delays = Vec::new();
        for pause in [Duration::ZERO; 12].into_iter().chain([FORGOTTEN_AFTER]) {
            now += pause;
            retries.retry(1, &node, now).unwrap();
            let delay = retries.retry(1, &node, now).unwrap_err();
            delays.push(delay.as_secs());
            now += delay;
        }
        assert_eq!(delays, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 900, 900, 1]);
    }

    #[test]
    fn each_node_and_generation_has_its_own() {
        let (mut retries, now) = (Retries::default(), Instant::now());
        for (generation, node) in [(1, "a"), (1, "b"), (2, "a")] {
            assert_eq!(retries.retry(generation, &node.into(), now), Ok(()));
        }
    }
}
