//! A controller's keys: each waits once, runs alone, and is run again if it was triggered meanwhile.

use std::{collections::BTreeMap, time::Duration};

use shoal_seams::HashMap;
use tokio::time::Instant;

use super::Key;
use crate::{Text, backoff::doubled, fair::FairQueue, metrics::queues::QueueMetrics};

/// Where stock's back-off for a key that fails begins. Any trigger still runs the key at once.
const FIRST_RETRY: Duration = Duration::from_millis(5);

/// A key that found a cache behind is looked at again within these bounds, in case no trigger comes.
const FIRST_RECHECK: Duration = Duration::from_millis(10);
const LONGEST_RECHECK: Duration = Duration::from_secs(1);

/// How a reconcile ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Done,
    Stale,
    Failed,
    /// It did not begin, as a partition that it needs had yet to be listed, or its namespace had to wait its turn.
    Postponed,
    /// The key's shard is not served here.
    Dropped,
}

/// Where a key is in its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyState {
    /// It runs on its next trigger.
    Idle,
    /// It runs after this long, or on a trigger before then.
    Scheduled(Duration),
    /// It is in line.
    Queued,
    /// It is being reconciled.
    Running,
}

/// What a reconcile asks of the queue.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Agenda {
    pub(super) wake: Option<Instant>,
    /// When the key first put off a write that it is still putting off.
    pub(super) deferring_since: Option<Instant>,
    pub(super) forgoes_back_off: bool,
}

/// Where a key waits. The two lines take turns, so that news does not wait for a sweep, nor starves it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Line {
    News,
    /// For the first pass over the objects of a gain.
    Sweep,
}

pub(super) struct Queue<K> {
    /// By [`Line`]. A key that has moved to the news leaves its old place behind, to be passed over.
    lines: [FairQueue<K>; 2],
    last_served: Line,
    entries: HashMap<K, Entry>,
    timers: BTreeMap<Timer, K>,
    timers_set: u64,
    longest_retry: Duration,
    metrics: QueueMetrics,
}

/// A time, and a number to tell apart the timers that share it.
type Timer = (Instant, u64);

#[derive(Default)]
struct Entry {
    phase: Phase,
    timer: Option<Timer>,
    failures: u32,
    /// How many back-offs it has begun since it last succeeded, and when the latest ends.
    back_offs: u32,
    retry: Option<Instant>,
    rechecks: u32,
    deferring_since: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
enum Phase {
    /// Only its timer keeps it here.
    #[default]
    Idle,
    Waiting {
        since: Instant,
        line: Line,
    },
    Running {
        triggered: bool,
        /// When a trigger that came meanwhile wants it run again.
        due: Option<Instant>,
    },
}

/// The gauge is shared with the queue that takes this one's place.
impl<K> Drop for Queue<K> {
    fn drop(&mut self) {
        let waiting = self.entries.values().filter(|entry| matches!(entry.phase, Phase::Waiting { .. }));
        self.metrics.depth.sub(waiting.count() as i64);
    }
}

impl<K: Key> Queue<K> {
    pub(super) fn new(name: &str, longest_retry: Duration) -> Self {
        Self {
            lines: Default::default(),
            last_served: Line::Sweep,
            entries: HashMap::default(),
            timers: BTreeMap::new(),
            timers_set: 0,
            longest_retry,
            metrics: QueueMetrics::new(name),
        }
    }

    fn add(&mut self, key: K, now: Instant) -> bool {
        self.add_to(Line::News, key, now)
    }

    /// Asks for `key` to run, and says whether that put it in line.
    pub(super) fn add_to(&mut self, line: Line, key: K, now: Instant) -> bool {
        let entry = self.entries.entry(key.clone()).or_default();
        match &mut entry.phase {
            Phase::Idle => {
                entry.phase = Phase::Waiting { since: now, line };
                self.metrics.depth.inc();
                self.metrics.adds.inc();
            }
            Phase::Waiting { line: present @ Line::Sweep, .. } if line == Line::News => *present = line,
            Phase::Waiting { .. } => return false,
            Phase::Running { triggered, .. } => {
                *triggered = true;
                return false;
            }
        }
        self.lines[line as usize].push(key.object().namespace.clone(), key);
        true
    }

    /// Asks for `key` to run by `time`. A run that starts sooner is enough.
    pub(super) fn add_by(&mut self, key: K, time: Instant) {
        let entry = self.entries.entry(key.clone()).or_default();
        match &mut entry.phase {
            Phase::Idle if entry.timer.is_none_or(|(earlier, _)| time < earlier) => self.set_timer(key, time),
            Phase::Idle | Phase::Waiting { .. } => {}
            Phase::Running { due, .. } => *due = Some(due.map_or(time, |earlier| earlier.min(time))),
        }
    }

    /// The next key to run in a namespace that `has_room`, and since when it has been putting off a write.
    pub(super) fn start_where(
        &mut self,
        now: Instant,
        has_room: impl Fn(&Text) -> bool,
    ) -> Option<(K, Option<Instant>)> {
        while let Some(timer) = self.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            let key = timer.remove();
            self.add(key, now);
        }
        let turns = if self.last_served == Line::News { [Line::Sweep, Line::News] } else { [Line::News, Line::Sweep] };
        let key = turns.into_iter().find_map(|line| self.pop(line, &has_room))?;
        let entry = self.entries.get_mut(&key)?;
        let running = Phase::Running { triggered: false, due: None };
        if let Phase::Waiting { since, .. } = std::mem::replace(&mut entry.phase, running) {
            self.metrics.waited.observe((now - since).as_secs_f64());
        }
        // Each reconcile says anew when it wants to run again.
        if let Some(timer) = entry.timer.take() {
            self.timers.remove(&timer);
        }
        self.metrics.depth.dec();
        Some((key, entry.deferring_since))
    }

    fn pop(&mut self, line: Line, has_room: impl Fn(&Text) -> bool) -> Option<K> {
        loop {
            let key = self.lines[line as usize].pop_where(&has_room)?;
            if self
                .entries
                .get(&key)
                .is_some_and(|it| matches!(it.phase, Phase::Waiting { line: own, .. } if own == line))
            {
                self.last_served = line;
                return Some(key);
            }
        }
    }

    pub(super) fn finish(&mut self, key: K, outcome: Outcome, agenda: Agenda, now: Instant) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let Phase::Running { triggered, due } = std::mem::take(&mut entry.phase) else { return };
        let next_wait = |count: &mut u32, first, longest| {
            let wait = doubled(first, *count, longest);
            *count = count.saturating_add(1);
            Some(now + wait)
        };
        let retry = match outcome {
            Outcome::Done | Outcome::Dropped => {
                *entry = Entry { timer: entry.timer, ..Entry::default() };
                None
            }
            Outcome::Postponed => Some(now),
            Outcome::Stale => next_wait(&mut entry.rechecks, FIRST_RECHECK, LONGEST_RECHECK),
            Outcome::Failed => {
                self.metrics.retries.inc();
                entry.failures = entry.failures.saturating_add(1);
                // Only a back-off that has run out doubles. Otherwise a few busy seconds would cost minutes.
                if entry.retry.is_none_or(|time| time <= now) {
                    entry.retry = next_wait(&mut entry.back_offs, FIRST_RETRY, self.longest_retry);
                }
                entry.retry.filter(|_| !agenda.forgoes_back_off)
            }
        };
        entry.deferring_since = entry.deferring_since.or(agenda.deferring_since);

        let wake = retry.into_iter().chain(agenda.wake).filter(|_| outcome != Outcome::Dropped).chain(due).min();
        if triggered {
            self.add(key, now);
        } else if let Some(wake) = wake {
            self.set_timer(key, wake);
        } else {
            self.entries.remove(&key);
        }
    }

    fn set_timer(&mut self, key: K, time: Instant) {
        self.timers_set += 1;
        let timer = (time, self.timers_set);
        if let Some(replaced) = self.entries.get_mut(&key).and_then(|entry| entry.timer.replace(timer)) {
            self.timers.remove(&replaced);
        }
        self.timers.insert(timer, key);
    }

    /// Every key that it holds, with its state and its failures since it last succeeded.
    pub(super) fn survey(&self, now: Instant) -> impl Iterator<Item = (&K, KeyState, u32)> {
        self.entries.iter().map(move |(key, entry)| {
            let state = match (entry.phase, entry.timer) {
                (Phase::Running { .. }, _) => KeyState::Running,
                (Phase::Idle, Some((time, _))) if time > now => KeyState::Scheduled(time - now),
                _ => KeyState::Queued,
            };
            (key, state, entry.failures)
        })
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.timers.first_key_value().map(|(&(time, _), _)| time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ObjectKey;

    const LONGEST_RETRY: Duration = Duration::from_secs(60);

    impl Queue<ObjectKey> {
        fn start(&mut self, now: Instant) -> Option<(ObjectKey, Option<Instant>)> {
            self.start_where(now, |_| true)
        }
    }

    fn key() -> ObjectKey {
        ObjectKey::new("shop", "web")
    }

    /// Runs the key, which must be due, and returns how long it then waits.
    fn run(queue: &mut Queue<ObjectKey>, now: &mut Instant, outcome: Outcome) -> Option<Duration> {
        let (key, _) = queue.start(*now).unwrap();
        queue.finish(key, outcome, Agenda::default(), *now);
        let next = queue.next_timer()?;
        Some(next - std::mem::replace(now, next))
    }

    #[test]
    fn triggers_merge_and_none_is_lost() {
        let (mut queue, now) = (Queue::new("test", LONGEST_RETRY), Instant::now());
        assert_eq!([queue.add(key(), now), queue.add(key(), now)], [true, false]);
        assert!(queue.start(now).is_some());

        queue.add(key(), now);
        assert!(queue.start(now).is_none(), "a key never runs twice at once");
        queue.finish(key(), Outcome::Done, Agenda::default(), now);
        assert_eq!(run(&mut queue, &mut { now }, Outcome::Done), None);
        assert!(queue.entries.is_empty());
    }

    #[test]
    fn news_takes_turns_with_a_sweep_and_each_key_runs_once() {
        let (mut queue, now) = (Queue::new("test", LONGEST_RETRY), Instant::now());
        let key = |name| ObjectKey::new("shop", name);
        assert!(["a", "b", "c", "d", "e"].iter().all(|name| queue.add_to(Line::Sweep, key(*name), now)));
        assert!(["e", "c"].iter().all(|name| queue.add(key(*name), now)));
        let order = Vec::from_iter(std::iter::from_fn(|| queue.start(now)).map(|(key, _)| key));
        assert_eq!(order, ["e", "a", "c", "b", "d"].map(key));
    }

    #[test]
    fn failures_back_off_and_waiting_for_a_cache_does_not_add_to_that() {
        let (mut queue, mut now) = (Queue::new("test", LONGEST_RETRY), Instant::now());
        queue.add(key(), now);
        let mut waits =
            |outcome, times| (0..times).map(|_| run(&mut queue, &mut now, outcome).unwrap()).collect::<Vec<_>>();
        assert_eq!(waits(Outcome::Failed, 3), [5, 10, 20].map(Duration::from_millis));
        assert_eq!(waits(Outcome::Stale, 50).last(), Some(&LONGEST_RECHECK));
        assert_eq!(waits(Outcome::Failed, 1), [Duration::from_millis(40)]);
        assert_eq!(waits(Outcome::Failed, 50).last(), Some(&LONGEST_RETRY));
    }

    #[test]
    fn a_key_that_fails_on_many_triggers_waits_no_longer_than_it_has_been_failing() {
        let (mut queue, start) = (Queue::new("test", LONGEST_RETRY), Instant::now());
        for now in (1..=20).map(|tick| start + Duration::from_millis(200) * tick) {
            queue.add(key(), now);
            queue.start(now);
            queue.finish(key(), Outcome::Failed, Agenda::default(), now);
            assert!(queue.next_timer().is_some_and(|retry| now < retry && retry - now <= now - start));
        }
    }

    #[test]
    fn a_deferral_lasts_until_a_reconcile_ends_without_one() {
        let (mut queue, start) = (Queue::new("test", LONGEST_RETRY), Instant::now());
        let later = start + Duration::from_secs(1);
        queue.add(key(), start);
        queue.start(start);
        queue.finish(
            key(),
            Outcome::Done,
            Agenda { wake: Some(later), deferring_since: Some(start), ..Agenda::default() },
            start,
        );
        assert_eq!(queue.start(start), None);
        assert_eq!(queue.start(later), Some((key(), Some(start))));

        queue.finish(key(), Outcome::Done, Agenda { wake: Some(later), ..Agenda::default() }, later);
        assert_eq!(queue.start(later), Some((key(), None)));
    }

    #[test]
    fn delayed_triggers_merge_into_the_earliest_and_none_is_lost() {
        let (mut queue, now) = (Queue::new("test", LONGEST_RETRY), Instant::now());
        let at = |seconds| now + Duration::from_secs(seconds);
        [3, 2, 4].into_iter().for_each(|seconds| queue.add_by(key(), at(seconds)));
        assert_eq!([queue.start(at(1)), queue.start(at(2))], [None, Some((key(), None))]);

        queue.add_by(key(), at(5));
        queue.finish(key(), Outcome::Done, Agenda::default(), at(2));
        assert_eq!(queue.next_timer(), Some(at(5)));
        assert_eq!(run(&mut queue, &mut at(5), Outcome::Done), None);
        assert!(queue.entries.is_empty());
    }

    #[test]
    fn a_key_of_a_lost_shard_leaves_nothing_behind() {
        let (mut queue, now) = (Queue::new("test", LONGEST_RETRY), Instant::now());
        queue.add(key(), now);
        queue.start(now);
        queue.finish(key(), Outcome::Dropped, Agenda { wake: Some(now), ..Agenda::default() }, now);
        assert!(queue.entries.is_empty() && queue.timers.is_empty());
    }
}
