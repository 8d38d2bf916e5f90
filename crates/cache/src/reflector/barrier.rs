//! Brings a warm cache past all that another manager has written, with no list of a large kind.
//!
//! A consistent list of one object gives etcd's version, and has the server's own cache brought up to it. Ours is fresh
//! once its watch has passed that version. A quiet or filtered watch shows that only by a bookmark, which the server
//! sends once a minute and 2 s before a watch ends (`nextBookmarkTime`). So the watch is reopened for just 3 s.
//! Namespaces with work to do cannot wait that long, and are listed ahead as in any gain.

use std::{collections::BTreeSet, time::Duration};

use shoal_kinds::{Freshness, Version};
use shoal_seams::Instant;
use shoal_sharding::{Class, Slot};

use super::{Reflector, sync::FEWEST_OBJECTS, trail::AFTER_A_FAILURE};
use crate::{Effect, Scope, Ticket};

/// After this many brief watches the kind is listed. An aggregated server may send no bookmarks at all.
const WATCHES: u8 = 3;

/// The dozens of small kinds are listed over this long. All at once, they would hold up the first writes.
const SPREAD: Duration = Duration::from_secs(1);

/// The cache is not synced until its main watch has passed this.
#[derive(Clone, Copy, Default)]
pub(super) struct Barrier {
    /// `None` until the server has said.
    version: Option<Version>,
    watches_ended: u8,
}

impl Reflector {
    /// Begins to catch up. The share is as it was, and the lists that are required are consistent.
    pub(super) fn catch_up(&mut self, now: Instant) {
        if !self.feeds.contains_key(&None) {
            return;
        }
        // Nobody has been removing wrong labels, so a filter may have come to hide something.
        let Self { store, share, source, .. } = self;
        for (namespace, partition) in &mut store.partitions {
            partition.state.cap(share.width(source, &share.feed_of(namespace)));
        }
        self.resend_lists();
        Vec::from_iter(self.share.feeds().flatten()).iter().for_each(|it| self.list_namespace(it, Duration::ZERO));

        let class = self.source.kind.class();
        let is_large = class == Class::Pod || self.store.count() >= FEWEST_OBJECTS;
        let is_followed = self.position(&None).is_some() && !self.lists.has_cluster() && !self.is_failing();
        if is_large && is_followed {
            self.lists.barrier = Some(Barrier::default());
            self.ask_version();
        } else if class == Class::Other {
            let Slot(hash) = Slot::home(&self.source.id());
            self.list_cluster(SPREAD * u32::from(hash) / u32::from(u8::MAX));
        } else {
            self.list_cluster(Duration::ZERO);
        }
        if is_followed && class != Class::Other {
            // The last manager stopped some seconds before its Lease had been waited out.
            self.look_back(AFTER_A_FAILURE, Freshness::Consistent, now);
        }
        if self.lists.barrier.is_some() || self.replay_from.is_some() {
            self.reopen_main();
        }
    }

    pub(super) fn found_version(&mut self, ticket: &Ticket, version: Version) {
        let Some(newest_seen) = self.lists.take_newest_seen(ticket) else { return };
        match version.known() {
            Some(version) if version >= newest_seen => {
                self.floor.pass(version);
                self.lists.barrier.iter_mut().for_each(|barrier| barrier.version = barrier.version.or(Some(version)));
            }
            went_back => {
                self.effects.extend(went_back.map(|_| Effect::WentBack));
                self.list_cluster(Duration::ZERO);
            }
        }
    }

    /// The main watch has ended short of the barrier, if there is one.
    pub(super) fn miss_barrier(&mut self, delay: Duration) {
        let Some(barrier) = &mut self.lists.barrier else { return };
        barrier.watches_ended += 1;
        if barrier.watches_ended < WATCHES {
            // A bookmark comes only if the server's cache has moved past all that the watch replays, which this sees to.
            self.ask_version();
        } else {
            self.list_cluster(delay);
        }
    }

    pub(super) fn review_barrier(&mut self) {
        let position = self.position(&None);
        if self.lists.barrier.take_if(|it| it.version.is_some() && it.version <= position).is_none() {
            return;
        }
        self.cancel(Scope::Version);
        self.listed_for = self.assignment.serial;
        // No watch has shown what became of the strays.
        let hidden = self.store.all().map(|it| it.meta()).filter(|meta| self.share.hides(&self.source, meta));
        for namespace in BTreeSet::from_iter(hidden.map(|meta| meta.namespace.clone())) {
            self.list_namespace(&namespace, Duration::ZERO);
        }
    }
}
