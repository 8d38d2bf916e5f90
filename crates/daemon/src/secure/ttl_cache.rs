//! Remembers the API server's answers for a while, so that a scrape need not cost it a request.

use std::{collections::HashMap, hash::Hash, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A process has a handful of scrapers. The bound is for callers that make up a new token or path each time.
const CAPACITY: usize = 1024;

pub(super) struct TtlCache<K, V>(Mutex<HashMap<K, (Instant, V)>>);

impl<K: Eq + Hash, V: Clone> TtlCache<K, V> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.0.lock().get(key).filter(|(expiry, _)| Instant::now() < *expiry).map(|(_, value)| value.clone())
    }

    /// Returns `value`.
    pub fn keep(&self, key: K, value: V, lifetime: Duration) -> V {
        let mut entries = self.0.lock();
        if entries.len() == CAPACITY {
            entries.clear();
        }
        entries.insert(key, (Instant::now() + lifetime, value.clone()));
        value
    }
}

#[tokio::test(start_paused = true)]
async fn answers_expire_and_their_number_is_bounded() {
    let (ttl_cache, second) = (TtlCache::new(), Duration::from_secs(1));
    (0..=CAPACITY).for_each(|key| ttl_cache.keep(key, (), second));
    assert!(ttl_cache.0.lock().len() <= CAPACITY && ttl_cache.get(&CAPACITY).is_some());
    tokio::time::advance(second).await;
    assert!(ttl_cache.get(&CAPACITY).is_none());
}
