//! How recent a list must be, so that the cache does not go back.

use shoal_kinds::{Freshness, Version};

#[derive(Default)]
pub(super) struct Floor {
    /// The newest version that the server's own watch cache is sure to reach: that of an event, an object or a list
    /// from that cache.
    reachable: Version,
    /// The newest of the others, such as a consistent list's. The server's cache of a quiet kind may never get there.
    beyond: Version,
}

impl Floor {
    pub(super) fn reachable(&self) -> Version {
        self.reachable
    }

    pub(super) fn reach(&mut self, version: Version) {
        self.reachable = self.reachable.max(version);
    }

    pub(super) fn pass(&mut self, version: Version) {
        self.beyond = self.beyond.max(version);
    }

    pub(super) fn listed(&mut self, version: Version, freshness: Freshness) {
        match (version.known(), freshness) {
            // An aggregated server that does not count in numbers can only be listed consistently.
            (None, _) => self.pass(Version(u64::MAX)),
            (Some(version), Freshness::Consistent) => self.pass(version),
            (Some(version), Freshness::NotOlderThan(_)) => self.reach(version),
        }
    }

    /// What a list must be in order to show all that has been seen, and to meet `required`.
    pub(super) fn raise(&self, required: Freshness) -> Freshness {
        match required.max(Freshness::NotOlderThan(self.reachable)) {
            Freshness::NotOlderThan(version) if version < self.beyond => Freshness::Consistent,
            freshness => freshness,
        }
    }
}
