//! How far a cache has come, in resourceVersions.

use std::collections::HashMap;

use super::FeedId;
use crate::Version;

#[derive(Default)]
pub(crate) struct Progress {
    feeds: HashMap<FeedId, Position>,
    /// The newest version that the server's own watch cache is sure to reach: that of an event, an object or a list
    /// from that cache.
    reachable: Version,
    /// The version of the last consistent list. It comes from etcd, and the server's cache of a quiet kind may never
    /// get there.
    consistent: Version,
}

#[derive(Clone, Copy, Default)]
struct Position {
    seen: Version,
    /// The newest of our own writes that this feed is due to show.
    awaited: Version,
    resumable: bool,
}

impl Progress {
    /// The version from which a feed can watch on. `None` if it must list first.
    pub(crate) fn resume_point(&self, feed: &FeedId) -> Option<Version> {
        self.feeds.get(feed).filter(|position| position.resumable).map(|position| position.seen)
    }

    /// Whether a feed owes us the event for one of our own writes.
    pub(crate) fn is_behind(&self, feed: &FeedId) -> bool {
        self.feeds.get(feed).is_some_and(|position| position.awaited > position.seen)
    }

    /// A version that covers all that this cache has seen, and at which the server's cache can list at once.
    pub(crate) fn floor(&self) -> Option<Version> {
        self.reachable.known().filter(|&reachable| reachable >= self.consistent)
    }

    /// Whether the cache has yet to list.
    pub(crate) fn is_blank(&self) -> bool {
        self.feeds.is_empty()
    }

    /// Makes a feed list before it watches again.
    pub(crate) fn lose(&mut self, feed: &FeedId) {
        self.feeds.entry(feed.clone()).or_default().resumable = false;
    }

    pub(super) fn lose_all(&mut self, still_exists: impl Fn(&FeedId) -> bool) {
        self.feeds.retain(|feed, _| still_exists(feed));
        self.feeds.values_mut().for_each(|position| position.resumable = false);
    }

    pub(super) fn listed(&mut self, feed: &FeedId, version: Version, consistent: bool) {
        self.feeds.insert(feed.clone(), Position { seen: version, awaited: Version::NONE, resumable: true });
        let mark = if consistent { &mut self.consistent } else { &mut self.reachable };
        *mark = version.max(*mark);
    }

    pub(super) fn bookmarked(&mut self, feed: &FeedId, version: Version) {
        if let Some(position) = self.feeds.get_mut(feed) {
            position.seen = position.seen.max(version);
        }
    }

    pub(super) fn watched(&mut self, feed: &FeedId, version: Version) {
        self.bookmarked(feed, version);
        self.reachable = self.reachable.max(version);
    }

    /// Notes a write of ours, and says whether it is news. If the feed has passed it, the reply may be out of date.
    pub(super) fn wrote(&mut self, feed: &FeedId, version: Version) -> bool {
        self.reachable = self.reachable.max(version);
        self.feeds.get_mut(feed).is_some_and(|position| {
            position.awaited = position.awaited.max(version);
            version > position.seen
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consistent_list_gives_no_floor_until_an_object_passes_it() {
        let mut progress = Progress::default();
        progress.listed(&None, Version(10), true);
        progress.bookmarked(&None, Version(12));
        assert!(!progress.wrote(&None, Version(7)), "a write that changed nothing returns an old version");
        assert_eq!((progress.floor(), progress.resume_point(&None)), (None, Some(Version(12))));

        assert!(progress.wrote(&None, Version(13)));
        assert_eq!((progress.floor(), progress.is_behind(&None)), (Some(Version(13)), true));
        progress.watched(&None, Version(13));
        assert!(!progress.is_behind(&None));
    }
}
