//! The writes that a [shadow](crate::Engine::shadow) would make, and that nobody else has made yet.

use shoal_seams::HashMap;
use tokio::time::Instant;

use super::Key;

/// A write that a shadow's controller wants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WithheldWrite {
    /// The key whose reconcile wants it, as logs spell it.
    pub key: String,
    /// Its method and path. The body is not kept, as it may hold a secret.
    pub request: String,
    /// Since when each reconcile of the key has wanted it.
    pub since: Instant,
}

/// The first write of each key's last reconcile. A reconcile goes no further, as the rest would depend on the reply.
#[derive(educe::Educe)]
#[educe(Default(bound(false)))]
pub(super) struct Withheld<K>(HashMap<K, (String, Instant)>);

impl<K: Key> Withheld<K> {
    /// Returns since when the key has wanted this write, unless it is news.
    pub(super) fn note(&mut self, key: &K, request: String, now: Instant) -> Option<Instant> {
        let since = self.0.get(key).filter(|(wanted, _)| *wanted == request).map(|(_, since)| *since);
        if since.is_none() {
            self.0.insert(key.clone(), (request, now));
        }
        since
    }

    pub(super) fn forget(&mut self, key: &K) {
        self.0.remove(key);
    }

    /// Those of the keys that are `wanted`, the oldest first.
    pub(super) fn oldest_first(&self, wanted: impl Fn(&K) -> bool) -> Vec<WithheldWrite> {
        let writes = self.0.iter().filter(|(key, _)| wanted(key)).map(|(key, (request, since))| WithheldWrite {
            key: key.to_string(),
            request: request.clone(),
            since: *since,
        });
        let mut writes: Vec<_> = writes.collect();
        writes.sort_by_key(|write| write.since);
        writes
    }
}

#[test]
fn a_write_ages_only_while_it_stays_the_same() {
    let (mut withheld, start) = (Withheld::default(), Instant::now());
    let later = start + std::time::Duration::from_secs(1);
    let [web, db] = ["web", "db"].map(|name| crate::ObjectKey::new("shop", name));
    assert_eq!([&web, &db].map(|key| withheld.note(key, "POST /pods".into(), start)), [None, None]);
    assert_eq!(withheld.note(&web, "POST /pods".into(), later), Some(start));
    assert_eq!(withheld.note(&db, "PUT /db".into(), later), None);
    let ages = |withheld: &Withheld<_>| withheld.oldest_first(|_| true).iter().map(|it| it.since).collect::<Vec<_>>();
    assert_eq!(ages(&withheld), [start, later]);
    withheld.forget(&web);
    assert_eq!(ages(&withheld), [later]);
}
