//! How far a cache has come, in resourceVersions.

use shoal_seams::HashMap;
use tokio::time::Instant;

use super::FeedId;
use crate::{Text, Version};

#[derive(Default)]
pub(crate) struct Progress {
    feeds: HashMap<FeedId, Position>,
    /// How far the watches had come of namespaces that are no longer widened, or the lists of gained ones, until the main feed is there too.
    horizons: HashMap<Text, Version>,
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
    /// The newest version at which the main feed has left something to this one.
    owed: Version,
    /// The version of its last list, unless it must make another.
    listed: Option<Version>,
    /// Whether the server can still go on from `seen`.
    resumable: bool,
    /// Since when no label has kept anything from this feed, at its present width.
    unfiltered_since: Option<Instant>,
}

impl Progress {
    /// The version from which a feed can watch on, if there is one.
    pub(crate) fn resume_point(&self, feed: &FeedId) -> Option<Version> {
        self.feeds.get(feed).filter(|position| position.resumable).map(|position| position.seen)
    }

    /// The version of a feed's last list. `None` if it must make another.
    pub(crate) fn listed_at(&self, feed: &FeedId) -> Option<Version> {
        self.feeds.get(feed)?.listed
    }

    /// Whether no feed must list.
    pub(crate) fn is_listed(&self) -> bool {
        self.feeds.values().all(|position| position.listed.is_some())
    }

    /// Since when the cache has had all that it keeps of a feed's objects, whatever their labels.
    pub(crate) fn unfiltered_since(&self, feed: &FeedId) -> Option<Instant> {
        self.feeds.get(feed)?.unfiltered_since
    }

    /// The version up to which the cache knows what has happened in `namespace`, whose source is `feed`.
    pub(super) fn horizon(&self, feed: &FeedId, namespace: &str) -> Version {
        let seen = self.feeds.get(feed).map_or(Version::NONE, |position| position.seen);
        self.horizons.get(namespace).map_or(seen, |&horizon| horizon.max(seen))
    }

    /// Whether an event is one that the namespace's own watch had shown, before it was narrowed.
    pub(super) fn is_repeat(&self, namespace: &str, version: Version) -> bool {
        self.horizons.get(namespace).is_some_and(|&horizon| version <= horizon)
    }

    /// Whether a feed owes us the event for one of our own writes.
    pub(crate) fn is_behind(&self, feed: &FeedId) -> bool {
        self.feeds.get(feed).is_some_and(|position| position.awaited > position.seen)
    }

    /// Whether a feed has yet to show our write that made `version`.
    pub(super) fn owes(&self, feed: &FeedId, version: Version) -> bool {
        self.feeds.get(feed).is_some_and(|position| position.seen < version && version <= position.awaited)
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
        let position = self.feeds.entry(feed.clone()).or_default();
        (position.listed, position.resumable) = (None, false);
    }

    /// Makes a feed list. It can go on watching meanwhile.
    pub(crate) fn relist(&mut self, feed: &FeedId) {
        self.feeds.entry(feed.clone()).or_default().listed = None;
    }

    /// Makes a feed list for objects that it has not shown so far. A new one starts where the main feed is.
    pub(super) fn widen(&mut self, feed: &FeedId) {
        let resumable = self.resume_point(&None).is_some();
        let seen = self.horizon(&None, feed.as_deref().unwrap_or_default());
        let position = self.feeds.entry(feed.clone()).or_insert(Position { seen, resumable, ..Position::default() });
        (position.listed, position.unfiltered_since) = (None, None);
    }

    /// Ends a feed. The main one takes over, and lists if it has passed something that this one has yet to show.
    pub(super) fn narrow(&mut self, feed: &FeedId) {
        match (self.feeds.remove(feed), feed, self.feeds.get_mut(&None)) {
            (Some(wide), Some(namespace), Some(main)) => {
                main.listed = main.listed.filter(|_| wide.listed.is_some() && wide.seen >= wide.owed);
                if wide.seen > main.seen {
                    self.horizons.insert(namespace.clone(), wide.seen);
                }
            }
            _ => self.horizons.clear(),
        }
    }

    /// Notes that the main feed has ignored an event, as `wide` is the source for its namespace.
    pub(super) fn left_to(&mut self, wide: &FeedId, version: Version) {
        if let Some(position) = self.feeds.get_mut(wide) {
            position.owed = position.owed.max(version);
        }
    }

    /// The watch goes on from `version`, even if it had come further.
    pub(super) fn listed(&mut self, feed: &FeedId, version: Version, consistent: bool, filtered: bool) {
        if feed.is_none() {
            self.feeds.values_mut().for_each(|position| position.owed = position.owed.max(version));
        }
        let position = self.feeds.entry(feed.clone()).or_default();
        *position = Position {
            seen: version,
            awaited: Version::NONE,
            listed: Some(version),
            resumable: true,
            unfiltered_since: (!filtered).then(|| position.unfiltered_since.unwrap_or_else(Instant::now)),
            ..*position
        };
        self.mark(version, consistent);
    }

    /// Gives a main feed that has never listed a version to watch from.
    pub(crate) fn start_at(&mut self, version: Version) {
        let position = self.feeds.entry(None).or_default();
        (position.seen, position.resumable) = (version, true);
        self.mark(version, true);
    }

    /// Notes a list of one of the main feed's namespaces.
    pub(super) fn listed_namespace(&mut self, namespace: &Text, version: Version, consistent: bool) {
        self.horizons.insert(namespace.clone(), version);
        self.mark(version, consistent);
    }

    fn mark(&mut self, version: Version, consistent: bool) {
        let mark = if consistent { &mut self.consistent } else { &mut self.reachable };
        *mark = version.max(*mark);
    }

    pub(super) fn bookmarked(&mut self, feed: &FeedId, version: Version) {
        if let Some(position) = self.feeds.get_mut(feed) {
            position.seen = position.seen.max(version);
            if feed.is_none() && position.listed.is_some() {
                self.horizons.retain(|_, horizon| *horizon > version);
            }
        }
    }

    pub(super) fn watched(&mut self, feed: &FeedId, version: Version) {
        self.bookmarked(feed, version);
        self.reached(version);
    }

    /// Notes the version of an object.
    pub(super) fn reached(&mut self, version: Version) {
        self.reachable = self.reachable.max(version);
    }

    /// Notes a write of ours, and says whether it is news. If the feed has passed it, the reply may be out of date.
    pub(super) fn wrote(&mut self, feed: &FeedId, version: Version) -> bool {
        self.reached(version);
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
        progress.listed(&None, Version(10), true, false);
        progress.bookmarked(&None, Version(12));
        assert!(!progress.wrote(&None, Version(7)), "a write that changed nothing returns an old version");
        assert_eq!((progress.floor(), progress.resume_point(&None)), (None, Some(Version(12))));

        assert!(progress.wrote(&None, Version(13)));
        assert_eq!((progress.floor(), progress.is_behind(&None)), (Some(Version(13)), true));
        progress.watched(&None, Version(13));
        assert!(!progress.is_behind(&None));
    }

    #[test]
    fn a_namespace_is_narrowed_with_no_list_unless_an_event_would_be_lost() {
        let shop = Some("shop".into());
        for (left_at, lists) in [(12, false), (13, true)] {
            let mut progress = Progress::default();
            progress.listed(&None, Version(10), false, true);
            progress.widen(&shop);
            assert_eq!((progress.resume_point(&shop), progress.is_listed()), (Some(Version(10)), false));
            progress.listed(&shop, Version(12), false, false);
            progress.left_to(&shop, Version(left_at));
            progress.narrow(&shop);
            assert_eq!(progress.is_listed(), !lists);
            assert!(progress.is_repeat("shop", Version(12)) && !progress.is_repeat("blog", Version(12)));
        }
    }
}
