//! How a controller's recent keys last fared. It is only ever shown to people: no reconcile depends on it.

use std::time::Duration;

use shoal_seams::HashMap;
use tokio::time::Instant;

use super::Key;
use crate::{Error, error::Remedy};

/// The keys of this many of the latest reconciles are always remembered, and at most twice as many besides those that
/// are failing. That costs a busy controller about 200 kB.
const REMEMBERED: usize = 800;

/// A webhook's refusal can be of any length.
const LONGEST_ERROR: usize = 1000;

const FAILED: &str = "failed";

/// A reconcile that has ended.
#[derive(Clone, Debug)]
pub struct PastReconcile {
    /// When.
    pub ended: Instant,
    /// How long it took.
    pub took: Duration,
    /// `done`, `failed`, `stale` (a cache was behind) or `dropped` (it could no longer write).
    pub outcome: &'static str,
    /// What ended it early.
    pub error: Option<Box<str>>,
}

pub(super) struct Page {
    pub(super) last: PastReconcile,
    /// The last failure before `last`.
    earlier_failure: Option<Box<PastReconcile>>,
    /// How many reconciles had ended with this one.
    serial: u64,
}

impl Page {
    pub(super) fn last_failure(&self) -> Option<&PastReconcile> {
        if self.last.outcome == FAILED { Some(&self.last) } else { self.earlier_failure.as_deref() }
    }
}

pub(super) struct Journal<K> {
    pub(super) pages: HashMap<K, Page>,
    pub(super) reconciles: u64,
    prune_at: usize,
}

impl<K> Default for Journal<K> {
    fn default() -> Self {
        Self { pages: HashMap::default(), reconciles: 0, prune_at: 2 * REMEMBERED }
    }
}

impl<K: Key> Journal<K> {
    pub(super) fn record(&mut self, key: &K, started: Instant, error: Option<&Error>) {
        let outcome = match error.map(|error| &error.remedy) {
            None => "done",
            Some(Remedy::BackOff) => FAILED,
            Some(Remedy::CatchUp(_)) => "stale",
            Some(Remedy::LetGo) => "dropped",
        };
        let error = error.map(|error| error.to_string().chars().take(LONGEST_ERROR).collect());
        let ended = Instant::now();
        let last = PastReconcile { ended, took: ended - started, outcome, error };
        self.reconciles += 1;
        if let Some(page) = self.pages.get_mut(key) {
            page.serial = self.reconciles;
            let before = std::mem::replace(&mut page.last, last);
            if before.outcome == FAILED {
                page.earlier_failure = Some(Box::new(before));
            }
            return;
        }
        self.pages.insert(key.clone(), Page { last, earlier_failure: None, serial: self.reconciles });
        if self.pages.len() >= self.prune_at {
            // A failing key stays in the queue too, and comes back here when it is retried.
            let horizon = self.reconciles.saturating_sub(REMEMBERED as u64);
            self.pages.retain(|_, page| page.serial > horizon || page.last.outcome == FAILED);
            self.prune_at = self.pages.len() + REMEMBERED;
        }
    }

    pub(super) fn forget(&mut self, key: &K) {
        self.pages.remove(key);
    }
}

#[test]
fn it_stays_small_and_keeps_what_is_recent_or_failing() {
    let (mut journal, now) = (Journal::default(), Instant::now());
    let key = |number: usize| crate::ObjectKey::new("shop", number.to_string());
    journal.record(&key(0), now, Some(&Error::failed("é".repeat(5000))));
    (1..10_000).for_each(|number| journal.record(&key(number), now, None));
    assert!(journal.pages.len() <= 2 * REMEMBERED + 1);
    assert!((10_000 - REMEMBERED..10_000).all(|number| journal.pages.contains_key(&key(number))));

    journal.record(&key(0), now, None);
    let page = &journal.pages[&key(0)];
    assert_eq!(page.last.outcome, "done");
    assert_eq!(page.last_failure().unwrap().error.as_deref(), Some("é".repeat(LONGEST_ERROR).as_str()));
}
