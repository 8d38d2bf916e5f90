//! Which objects to keep: what the assignment gives, and what keys need beyond that.

use std::{collections::BTreeMap, mem, time::Duration};

use shoal_kinds::{Freshness, Text};
use shoal_seams::Instant;
use shoal_sharding::{Class, ShardSet};

use super::{
    Reflector,
    trail::{AFTER_A_FAILURE, AFTER_A_HANDOFF},
};
use crate::{Assignment, Completeness, Effect, FeedId, Share, Stored};

/// Each stray costs its owner a live read. This many between two reviews cost more than a watch of their namespace.
const MANY_STRAYS: u32 = 20;

/// To list by namespace is not worth it for a kind of which a worker has fewer objects than this, or fewer in a
/// namespace on average. Of pods, a newcomer expects many, and in a running fleet of ReplicaSets too.
pub(super) const FEWEST_OBJECTS: usize = 100;
const FEWEST_PER_NAMESPACE: usize = 5;

/// How long after its list an empty partition is kept. Without it, a key that runs often would list it as often.
const KEPT_EMPTY: Duration = Duration::from_secs(600);

/// What has been asked for beyond the assignment.
#[derive(Default)]
pub(super) struct Demands {
    /// The namespaces to keep whole, each with whether it was needed since the last review.
    whole: BTreeMap<Text, bool>,
    /// How many of our objects have turned up as strays since the last review.
    strays: BTreeMap<Text, u32>,
    /// Whether an on-demand cache is in use.
    wanted: bool,
}

impl Reflector {
    /// Notes that the lists are in, and takes up the next assignment. Lists run to their end first, so that a series of
    /// moves cannot keep a worker from ever serving.
    pub(super) fn sync(&mut self, now: Instant) {
        loop {
            if self.lists.finish() && self.is_syncing() {
                self.synced_to = self.assignment.serial;
            }
            let (is_syncing, serial) = (self.is_syncing(), self.assignment.serial);
            match self.next.take_if(|next| !is_syncing || next.reset_at > serial) {
                Some(next) => self.follow(next, now),
                None => return,
            }
        }
    }

    pub(super) fn is_syncing(&self) -> bool {
        self.synced_to < self.assignment.serial
    }

    fn follow(&mut self, assignment: Assignment, now: Instant) {
        let is_reset = self.synced_to < assignment.reset_at;
        if is_reset {
            self.adopt_share(Share::default(), ShardSet::EMPTY);
            (self.floor, self.trail, self.replay_from) = Default::default();
        }
        let (gained, reported) = assignment.gain_since(self.synced_to, &self.source.id());
        let is_concerned = self.coverage.concerns(&self.source, gained);
        let is_warm = is_concerned && assignment.is_warm && assignment.serial == self.synced_to + 1;
        self.lists.ahead.clear();
        // A role may call for no list at all, and says nothing new of the server.
        if gained.slots().next().is_none() && !is_reset && self.listed_for > 0 {
            self.listed_for = assignment.serial;
        }
        if is_concerned {
            self.lists.require(reported);
            if self.source.kind.namespaced && gained.slots().next().is_some() && !is_warm {
                self.look_back(
                    if assignment.versions.is_some() { AFTER_A_HANDOFF } else { AFTER_A_FAILURE },
                    reported,
                    now,
                );
            }
        } else if self.feeds.is_empty() && (is_reset || !assignment.held.is_empty()) {
            // While nothing is served, a list that is behind is no worse than a watch that is.
            self.lists.require(Freshness::Consistent);
        }
        let earlier = mem::replace(&mut self.assignment, assignment);
        self.reshare(if is_concerned && !is_warm { gained } else { ShardSet::EMPTY });
        if is_warm {
            self.catch_up(now);
        }
        if earlier.relabelling != self.assignment.relabelling {
            // The labels that are still wrong when a relabelling ends make strays.
            let strays = Vec::from_iter(self.store.all().filter(|object| self.is_stray(object.meta())).cloned());
            self.effects.extend(strays.into_iter().map(Effect::Stray));
        }
    }

    /// The one request: a key needs `namespace` this complete.
    pub(super) fn need(&mut self, namespace: &Text, needed: Completeness) {
        if namespace.is_empty() {
            return self.set_wanted(true);
        }
        if needed == Completeness::Whole {
            self.widen(namespace);
        }
        let is_coming = self.lists.has_cluster() && self.share.width(&self.source, &None) >= needed;
        let can_be_met = self.share.listable(&self.source, namespace) >= needed;
        if self.complete_since(namespace, needed).is_none() && can_be_met && !is_coming {
            self.lists.await_namespace(namespace);
        }
    }

    pub(super) fn set_wanted(&mut self, wanted: bool) {
        if mem::replace(&mut self.demands.wanted, wanted) != wanted && self.coverage.on_demand {
            self.lists.require(Freshness::Consistent);
            self.reshare(ShardSet::EMPTY);
        }
    }

    /// Has the label of an object that has arrived removed if it is wrong. Its owner may be unable to see it.
    pub(super) fn inspect(&mut self, object: &Stored) {
        let meta = object.meta();
        if !self.is_stray(meta) {
            return;
        }
        self.effects.push(Effect::Stray(object.clone()));
        if self.share.keeps(&self.source, meta) {
            let met = self.demands.strays.entry(meta.namespace.clone()).or_default();
            *met = met.saturating_add(1);
        }
    }

    /// Widens a namespace in which strays keep coming.
    pub(super) fn widen_if_troubled(&mut self, namespace: &Text) {
        if self.demands.strays.get(namespace).is_some_and(|&met| met >= MANY_STRAYS) {
            self.widen(namespace);
            self.send_lists();
        }
    }

    /// Narrowing reopens the main watch, so it is done for many namespaces at once.
    pub(super) fn review(&mut self, now: Instant) {
        self.demands.strays.clear();
        self.store.age_gone();
        let widened = self.demands.whole.len();
        self.demands.whole.retain(|_, needed| mem::take(needed));
        if self.demands.whole.len() < widened {
            self.reshare(ShardSet::EMPTY);
        }
        // No event says that a namespace is gone. To forget an empty one costs only another list.
        let (position, lists, share) = (self.position(&None), &self.lists, &self.share);
        self.store.partitions.retain(|namespace, partition| {
            if !lists.covers(namespace) {
                partition.departures.clear();
            }
            let is_ahead = Some(partition.version) > position;
            let is_recent =
                partition.state.since(Completeness::Unfiltered).is_some_and(|since| now < since + KEPT_EMPTY);
            !partition.is_empty()
                || is_ahead
                || is_recent
                || lists.covers(namespace)
                || share.feed_of(namespace).is_some()
        });
    }

    fn widen(&mut self, namespace: &Text) {
        self.demands.whole.insert(namespace.clone(), true);
        let width = self.share.width(&self.source, &self.share.feed_of(namespace));
        if self.share.widen(&self.source, namespace) {
            self.fit(Some(namespace.clone()), width < Completeness::Whole);
        }
    }

    fn reshare(&mut self, gained: ShardSet) {
        let is_unused = self.coverage.on_demand && !self.demands.wanted;
        let mut share =
            if is_unused { Share::default() } else { Share::new(&self.source, self.coverage, &self.assignment) };
        for namespace in self.demands.whole.keys() {
            share.widen(&self.source, namespace);
        }
        self.adopt_share(share, gained);
    }

    /// Changes what is kept, and lists whatever that adds. Every partition is listed that `gained` may have objects in.
    fn adopt_share(&mut self, share: Share, gained: ShardSet) {
        let (source, old) = (self.source.clone(), mem::replace(&mut self.share, share));
        let width = |share: &Share, feed: &FeedId| share.width(&source, feed);
        let ended = Vec::from_iter(old.feeds().filter(|feed| width(&self.share, feed) == Completeness::Unlisted));
        ended.iter().for_each(|feed| self.end_feed(feed));
        if !self.share.has_same_basis(&old) || old.feeds().any(|feed| width(&self.share, &feed) < width(&old, &feed)) {
            self.shrink();
        }
        if width(&self.share, &None) == Completeness::Unlisted {
            return self.forget_everything();
        }

        let grows = !gained.is_empty() || width(&self.share, &None) > width(&old, &None);
        let by_namespace = self.suits_lists_by_namespace(&old, gained);
        // The main watch may be in the midst of passing over a namespace that now falls to it.
        let is_outdated = old.query(&source, &None) != self.share.query(&source, &None) || !ended.is_empty();
        self.fit_main(grows, is_outdated);
        if grows {
            self.resend_lists();
            if by_namespace { self.list_names(gained) } else { self.list_cluster(Duration::ZERO) }
        }
        for namespace in Vec::from_iter(self.share.feeds().flatten()) {
            let (feed, before) = (Some(namespace.clone()), width(&old, &old.feed_of(&namespace)));
            self.fit(feed.clone(), !gained.is_empty() || width(&self.share, &feed) > before);
        }
    }

    fn shrink(&mut self) {
        let Self { store, share, source, .. } = self;
        store.retain(|meta| share.keeps(source, meta));
        store.rest.cap(share.width(source, &None));
        store.partitions.retain(|namespace, partition| {
            partition.state.cap(share.listable(source, namespace));
            !share.is_foreign(namespace)
        });
    }

    fn forget_everything(&mut self) {
        self.cancel_lists();
        (self.store, self.absent) = Default::default();
    }

    /// For a list of the whole cluster the server reads every object, however few the filter lets through, and it does
    /// so for each heir of a worker at once. By namespace, it reads only what changes hands.
    fn suits_lists_by_namespace(&self, old: &Share, gained: ShardSet) -> bool {
        let (width, Assignment { held, layout, relabelling, .. }) =
            (self.share.width(&self.source, &None), &self.assignment);
        let has_the_rest = match self.feeds.get(&None) {
            None => (*held - gained).slots().next().is_none(),
            Some(_) => {
                self.position(&None).is_some() && !self.lists.has_cluster() && old.width(&self.source, &None) == width
            }
        };
        let is_newcomer = !self.feeds.contains_key(&None) && self.assignment.versions.is_some();
        let is_plentiful = || {
            let namespaces = self.store.partitions.values().filter(|partition| !partition.is_empty()).count();
            self.store.count() >= FEWEST_OBJECTS.max(FEWEST_PER_NAMESPACE * namespaces)
        };
        !gained.is_empty()
            && width < Completeness::Whole
            && !layout.split().is_all()
            && relabelling.is_empty()
            && has_the_rest
            && (self.source.kind.class() == Class::Pod
                || is_plentiful()
                || (is_newcomer && self.source.kind.is("apps", "replicasets")))
    }
}
