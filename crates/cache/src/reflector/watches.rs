//! The watches that keep partitions current, and their recovery from whatever ends them.

use std::time::Duration;

use shoal_kinds::{Freshness, Meta, Text, Version};
use shoal_seams::{Instant, backoff::Backoff};
use shoal_sharding::ShardSet;

use super::Reflector;
use crate::{Change, Completeness, Effect, End, Failure, FeedId, Observation, Purpose, Request, Ticket};

/// A watch that ends sooner than this did not work, and is reopened only after a back-off.
const HEALTHY: Duration = Duration::from_secs(1);

/// The lists that a handoff waits for go before the audit.
const AUDIT_DELAY: Duration = Duration::from_secs(1);

/// One watch, across all of its connections.
#[derive(Default)]
pub(super) struct Feed {
    watch: Watch,
    /// How far it has come.
    seen: Version,
    /// It has shown all of the present share only after this version, so an older list will not do.
    since: Version,
    /// The newest of our own writes that it is due to show.
    awaited: Version,
    /// The newest event that the main watch has left to this one.
    owed: Version,
    /// How many connections in a row have not worked.
    failures: u32,
    is_failing: bool,
    /// Whether its present connection began behind `seen`, and has yet to get there.
    replays: bool,
}

#[derive(Clone, Copy, Default)]
enum Watch {
    /// There is no version to watch from. A list gives one.
    #[default]
    Unlisted,
    /// It has been asked for. It opens, or fails as an open one does.
    Opening { serial: u64 },
    /// When it ends it is asked for again from `seen`. If the server no longer has that, it is unlisted.
    Open { serial: u64, at: Instant, excludes: bool },
}

/// What the last audit was for. Each change calls for another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Audit {
    slots: ShardSet,
    since: Version,
    lasting: bool,
}

impl Reflector {
    /// Whether a deletion must be confirmed by a live read. An object that leaves a label filter arrives as deleted,
    /// and to believe that of a pod would have it replaced.
    pub fn doubts(&self, meta: &Meta) -> bool {
        self.share.filter(&self.source, &meta.namespace).is_some()
            && !meta.is_finalized()
            && meta.resource_version.known().is_none_or(|version| version > self.watched_since(&None))
            && self.share.keeps(&self.source, meta)
            && !self.store.has_tombstone(meta)
    }

    /// Whether a watch owes us the event for one of our own writes.
    pub fn is_behind(&self, feed: &FeedId) -> bool {
        self.feeds.get(feed).is_some_and(|feed| feed.awaited > feed.seen)
    }

    /// Whether the watch of `namespace` has yet to show our write that made `version`.
    pub fn owes(&self, namespace: &str, version: Version) -> bool {
        self.feeds
            .get(&self.share.feed_of(namespace))
            .is_some_and(|feed| feed.seen < version && version <= feed.awaited)
    }

    /// Whether the main watch has failed, and no other has opened since.
    pub fn is_failing(&self) -> bool {
        self.feeds.get(&None).is_some_and(|feed| feed.is_failing)
    }

    /// The version from which a feed can watch on, if there is one.
    pub(super) fn position(&self, feed: &FeedId) -> Option<Version> {
        self.feeds.get(feed).filter(|feed| !matches!(feed.watch, Watch::Unlisted)).map(|feed| feed.seen)
    }

    pub(super) fn newest_watched(&self) -> Version {
        self.feeds.values().map(|feed| feed.seen).max().unwrap_or_default()
    }

    pub(super) fn watched_since(&self, feed: &FeedId) -> Version {
        self.feeds.get(feed).map_or(Version::NONE, |feed| feed.since)
    }

    /// The version up to which all is known that has happened in `namespace`.
    pub(super) fn horizon(&self, namespace: &str) -> Version {
        let seen = self.feeds.get(&self.share.feed_of(namespace)).map_or(Version::NONE, |feed| feed.seen);
        seen.max(self.store.version_of(namespace))
    }

    /// Notes a write of ours, and says whether its event has yet to come.
    pub(super) fn await_event(&mut self, meta: &Meta) -> bool {
        let Some(feed) = self.feeds.get_mut(&self.share.feed_of(&meta.namespace)) else { return false };
        feed.awaited = feed.awaited.max(meta.resource_version);
        meta.resource_version > self.horizon(&meta.namespace)
    }

    /// Has the main watch begin by replaying the last `span`, or with none of its own from what the last owner reported.
    /// The store ignores those events. They only name the namespaces that are [busy](crate::Input::Busy).
    pub(super) fn look_back(&mut self, span: Duration, reported: Freshness, now: Instant) {
        self.replay_from = match (self.position(&None), reported) {
            (None, Freshness::NotOlderThan(version)) => Some(version),
            (None, Freshness::Consistent) => None,
            (Some(_), _) => self.trail.before(span, now),
        };
    }

    /// Reopens the main watch for the same share. It has missed nothing, so a replay calls for no other audit.
    pub(super) fn reopen_main(&mut self) {
        let feed = self.feeds.entry(None).or_default();
        let missed_since = std::mem::replace(&mut feed.since, feed.seen);
        self.audit.iter_mut().filter(|audit| audit.since == missed_since).for_each(|audit| audit.since = feed.seen);
        self.open(&None, Duration::ZERO);
    }

    /// Fits the main watch to a new share. It goes on from where it is, and stays open if it hides nothing new.
    pub(super) fn fit_main(&mut self, grows: bool, is_outdated: bool) {
        let feed = self.feeds.entry(None).or_default();
        if grows {
            feed.since = feed.seen;
        }
        match feed.watch {
            Watch::Unlisted => {}
            Watch::Open { excludes: false, .. } if !is_outdated && self.replay_from.is_none() => {}
            _ if grows || is_outdated => self.open(&None, Duration::ZERO),
            _ => {}
        }
    }

    /// Fits a widened namespace's watch to a new share. A new one starts where the main watch is.
    pub(super) fn fit(&mut self, id: FeedId, grows: bool) {
        let namespace = id.clone().unwrap_or_default();
        let is_new = !self.feeds.contains_key(&id);
        let start = self.position(&None).filter(|_| is_new).map(|seen| seen.max(self.store.version_of(&namespace)));
        self.feeds.entry(id.clone()).or_default();
        if let Some(start) = start {
            self.watch_from(&id, start);
        }
        if let Some(feed) = self.feeds.get_mut(&id).filter(|_| grows) {
            feed.since = feed.seen;
        }
        if grows || (is_new && (start.is_none() || self.is_syncing() || self.lists.has_cluster())) {
            self.list_namespace(&namespace, Duration::ZERO);
        }
    }

    /// Ends a watch. The main one takes over, after a list if it has passed something that this one had yet to show.
    pub(super) fn end_feed(&mut self, id: &FeedId) {
        let (position, main_since) = (self.position(id), self.watched_since(&None));
        self.effects.push(Effect::Cancel(Purpose::Watch(id.clone())));
        let (Some(ended), Some(namespace), true) = (self.feeds.remove(id), id, self.feeds.contains_key(&None)) else {
            return;
        };
        self.floor.pass(ended.seen);
        let partition = self.store.partition(namespace);
        partition.version = partition.version.max(ended.seen);
        if position < Some(ended.owed.max(main_since)) {
            partition.state.cap(Completeness::Unlisted);
            self.list_namespace(namespace, Duration::ZERO);
        } else if self.lists.covers(namespace) {
            self.list_namespace(namespace, Duration::ZERO);
        }
    }

    /// Notes that all is known of a feed's objects up to `version`, and watches from there unless it is watching.
    pub(super) fn watch_from(&mut self, id: &FeedId, version: Version) {
        let Some(feed) = self.feeds.get_mut(id) else { return };
        let goes_on = !matches!(feed.watch, Watch::Unlisted);
        (feed.since, feed.seen) = (version, if goes_on { feed.seen.max(version) } else { version });
        if !goes_on {
            feed.awaited = Version::NONE;
            self.open(id, Duration::ZERO);
        }
    }

    pub(super) fn stop_watching(&mut self, id: &FeedId) {
        self.feeds.insert(id.clone(), Feed::default());
        self.effects.push(Effect::Cancel(Purpose::Watch(id.clone())));
    }

    pub(super) fn opened(&mut self, ticket: &Ticket, excludes: bool, now: Instant) {
        if let Some((_, feed)) = self.feed_of(ticket) {
            (feed.watch, feed.is_failing) = (Watch::Open { serial: ticket.serial, at: now, excludes }, false);
        }
    }

    pub(super) fn observed(&mut self, ticket: &Ticket, observation: Observation, now: Instant) {
        let Some((id, feed)) = self.feed_of(ticket) else { return };
        let (version, object) = match &observation {
            Observation::Bookmark(version) => (*version, None),
            Observation::Hidden { version, current } => (*version, Some(current)),
            Observation::Applied(it) | Observation::Deleted(it) | Observation::NotFound(it) => {
                (it.meta().resource_version, Some(it))
            }
        };
        let Feed { since, seen, .. } = *feed;
        (feed.seen, feed.replays) = (seen.max(version), feed.replays && version < seen);
        if id.is_none() {
            self.trail.mark(seen, now);
        }
        let Some(object) = object else { return };
        let meta = object.meta();
        self.floor.reach(version);

        let source = self.share.feed_of(&meta.namespace);
        if source != *id {
            self.feeds.entry(source).and_modify(|widened| widened.owed = widened.owed.max(version));
        } else if version.known().is_some_and(|version| version <= since.max(self.store.version_of(&meta.namespace))) {
            // A list has shown this, or what came of it.
        } else if matches!(observation, Observation::Applied(_) | Observation::Hidden { .. }) {
            self.inspect(object);
            self.take_in(object.clone());
            self.widen_if_troubled(&meta.namespace);
        } else if !self.share.is_foreign(&meta.namespace) {
            if matches!(observation, Observation::NotFound(_)) {
                self.store.mark_gone(meta, self.tickets);
            }
            self.depart(meta, Change::Deleted);
        }
    }

    pub(super) fn watch_ended(&mut self, ticket: &Ticket, end: End, now: Instant) {
        let Some((id, feed)) = self.feed_of(ticket) else { return };
        let has_worked = end == End::Wasteful || matches!(feed.watch, Watch::Open { at, .. } if now >= at + HEALTHY);
        feed.failures = if has_worked { 0 } else { feed.failures.saturating_add(1) };
        feed.is_failing |= matches!(end, End::Failed(_));
        let delay = Backoff::reconnect().after(feed.failures);
        if feed.replays || !matches!(end, End::Failed(Failure::Expired | Failure::Absent)) {
            if id.is_none() {
                self.miss_barrier(delay);
            }
            return self.open(id, delay);
        }
        (feed.watch, feed.since) = (Watch::Unlisted, feed.seen);
        // The events that would confirm them are lost, perhaps to a restore that has raised every version.
        match id {
            _ if !self.store.remembers_removals() => {}
            Some(namespace) => self.store.partition(namespace).is_in_doubt = true,
            None => self.lists.require(Freshness::Consistent),
        }
        match id {
            Some(namespace) => self.list_namespace(namespace, delay),
            None => self.list_cluster(delay),
        }
    }

    /// A stray's label hides it from its owner. So it falls to the worker whose label it bears to remove that, and the
    /// main watch does not show it if the lists were by namespace, or if the watch leaves out the stray's namespace.
    pub(super) fn review_audit(&mut self) {
        let slots = self.share.filter(&self.source, &Text::default()).filter(|_| !self.share.layout.split().is_all());
        match (slots, self.feeds.get(&None)) {
            (Some(slots), Some(&Feed { watch: Watch::Open { excludes: lasting, .. }, since, .. }))
                if !self.is_syncing() =>
            {
                let audit = Some(Audit { slots, since, lasting });
                if std::mem::replace(&mut self.audit, audit) != audit {
                    self.start(Purpose::Audit, AUDIT_DELAY, Request::Audit { slots, lasting });
                }
            }
            (Some(_), _) => {}
            (None, _) => self.effects.extend(self.audit.take().map(|_| Effect::Cancel(Purpose::Audit))),
        }
    }

    fn open(&mut self, id: &FeedId, delay: Duration) {
        let Some(feed) = self.feeds.get(id) else { return };
        let earlier = self.replay_from.take_if(|_| id.is_none()).filter(|&version| version < feed.seen);
        let (from, is_brief) = (earlier.unwrap_or(feed.seen), id.is_none() && self.lists.barrier.is_some());
        let request = Request::Watch { query: self.share.query(&self.source, id), from, is_brief };
        let serial = self.start(Purpose::Watch(id.clone()), delay, request);
        let feed = self.feeds.entry(id.clone()).or_default();
        (feed.watch, feed.replays) = (Watch::Opening { serial }, earlier.is_some());
    }

    /// The feed whose present watch has this ticket.
    fn feed_of<'t>(&mut self, ticket: &'t Ticket) -> Option<(&'t FeedId, &mut Feed)> {
        let Purpose::Watch(id) = &ticket.purpose else { return None };
        let feed = self.feeds.get_mut(id)?;
        let (Watch::Opening { serial } | Watch::Open { serial, .. }) = feed.watch else { return None };
        (serial == ticket.serial).then_some((id, feed))
    }
}
