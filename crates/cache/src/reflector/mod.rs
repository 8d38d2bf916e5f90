//! Keeps a store equal to this worker's share of one kind, as a state machine.
//!
//! `sync` decides what the share is, `lists` fills its partitions, and `watches` keeps them current. A watch never
//! waits for a list: the two run side by side, and the store keeps whichever word is newer. After a time of standing by,
//! `barrier` takes the place of the lists.

mod barrier;
mod floor;
mod lists;
mod sync;
#[cfg(test)]
mod tests;
mod trail;
mod watches;

use std::{collections::BTreeMap, mem::take, sync::Arc, time::Duration};

use floor::Floor;
use lists::Lists;
pub use lists::MOST_NAMESPACES;
use shoal_kinds::{Freshness, Meta, Text, Version};
use shoal_seams::Instant;
use sync::Demands;
use trail::Trail;
use watches::{Audit, Feed};

use crate::{
    Assignment, Change, Completeness, Coverage, Effect, End, FeedId, Input, Outcome, Progress, Purpose, Request, Share,
    Source, Store, Stored, Ticket, store::Removal,
};

/// The cache of one kind, and the only writer of its [`Store`].
pub struct Reflector {
    source: Arc<Source>,
    /// What the controllers need of it. It is settled before the first step.
    pub coverage: Coverage,
    /// The assignment that it follows, and a later one that waits for that one's lists.
    assignment: Assignment,
    next: Option<Assignment>,
    synced_to: u64,
    listed_for: u64,
    demands: Demands,
    share: Share,
    store: Store,
    feeds: BTreeMap<FeedId, Feed>,
    lists: Lists,
    audit: Option<Audit>,
    trail: Trail,
    /// Where the main watch is to begin next, if that is behind where it has come.
    replay_from: Option<Version>,
    floor: Floor,
    absent: bool,
    /// The serial of the last request.
    tickets: u64,
    effects: Vec<Effect>,
    filled: Vec<Text>,
}

impl Reflector {
    /// An empty cache, which asks for nothing until it has an assignment.
    pub fn new(source: Arc<Source>, coverage: Coverage) -> Self {
        Self {
            source,
            coverage,
            assignment: Assignment { serial: 0, ..Assignment::default() },
            next: None,
            synced_to: 0,
            listed_for: 0,
            demands: Demands::default(),
            share: Share::default(),
            store: Store::default(),
            feeds: BTreeMap::new(),
            lists: Lists::default(),
            audit: None,
            trail: Trail::default(),
            replay_from: None,
            floor: Floor::default(),
            absent: false,
            tickets: 0,
            effects: Vec::new(),
            filled: Vec::new(),
        }
    }

    /// Takes in what has happened, and returns what must be done about it.
    pub fn step(&mut self, input: Input, now: Instant) -> Outcome {
        let is_routine = matches!(input, Input::Observed(..) | Input::Written(_) | Input::Removed(_));
        let before = (!is_routine || self.lists.barrier.is_some()).then(|| self.progress());
        match input {
            Input::Assigned(assignment) => self.next = Some(assignment),
            Input::Needed(namespace, completeness) => self.need(namespace, completeness),
            Input::Busy(namespace) => self.hurry(namespace),
            Input::Released => self.set_wanted(false),
            Input::Review => self.review(now),
            Input::Listed(ticket, objects, version) => self.listed(ticket, objects, version, now),
            Input::Named(ticket, names, version) => self.named(ticket, names, version, now),
            Input::Version(ticket, version) => self.found_version(ticket, version),
            Input::Leftovers(ticket, names) => self.found_leftovers(ticket, &names),
            Input::Opened { ticket, excludes } => self.opened(ticket, excludes, now),
            Input::Observed(ticket, observation) => self.observed(ticket, observation, now),
            Input::Overdue(ticket) => self.lists.note_overdue(ticket),
            Input::Ended(ticket @ Ticket { purpose: Purpose::List(_), .. }, End::Failed(failure)) => {
                self.list_failed(ticket, failure);
            }
            Input::Ended(ticket, end) => self.watch_ended(ticket, end, now),
            Input::Written(object) => self.written(object),
            Input::Removed(meta) => self.removed(meta),
            Input::InDoubt(namespace) => self.doubt(namespace),
            Input::Read(object) => self.read(object),
            // Its watch may have ended before the last deletions.
            Input::Withdrawn => self.vanish(),
        }
        if let Some(before) = before {
            self.review_barrier();
            self.sync(now);
            self.send_lists();
            self.review_audit();
            if self.progress() != before {
                self.effects.push(Effect::Progressed);
            }
        }
        Outcome {
            changes: take(&mut self.store.changes),
            filled: take(&mut self.filled),
            effects: take(&mut self.effects),
        }
    }

    /// The objects.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Which objects are kept.
    pub fn share(&self) -> &Share {
        &self.share
    }

    /// The serial of the last assignment that it has caught up with.
    pub fn synced_to(&self) -> u64 {
        self.synced_to
    }

    /// The same for one namespace, which may have been listed ahead of the rest.
    pub fn synced_in(&self, namespace: &str) -> u64 {
        let is_followed = || self.position(&self.share.feed_of(namespace)).is_some();
        let is_ahead = self.lists.ahead.contains(namespace) && !self.coverage.everywhere && is_followed();
        if is_ahead { self.assignment.serial } else { self.synced_to }
    }

    /// How far it has come.
    pub fn progress(&self) -> Progress {
        Progress {
            synced_to: self.synced_to,
            listed_for: self.listed_for,
            ahead: self.lists.ahead.len(),
            is_failing: self.is_failing() || self.lists.are_failing(),
            is_blocked: self.lists.is_held_up && self.is_syncing(),
        }
    }

    /// Whether the server was last found to lack the kind. A cache that is not in use has stopped looking.
    pub fn is_absent(&self) -> bool {
        self.absent
    }

    /// Since when `namespace` has been this complete, if it is. An empty name stands for the whole cluster.
    pub fn complete_since(&self, namespace: &str, needed: Completeness) -> Option<Instant> {
        self.store.partitions.get(namespace).map_or(self.store.rest, |partition| partition.state).since(needed)
    }

    /// The version to report to the next owner, if the server's cache can list at one that covers our writes.
    pub fn handoff_version(&self) -> Option<Version> {
        match self.floor.raise(Freshness::ANY) {
            Freshness::ANY | Freshness::Consistent => None,
            Freshness::NotOlderThan(version) => self.feeds.contains_key(&None).then_some(version),
        }
    }

    /// The copy of a listed object to pass on, if any. An unchanged one is shared with the store, to keep the peak low.
    pub fn sift(&self, object: Stored) -> Option<Stored> {
        let meta = object.meta();
        let cached = self.store.named(&meta.namespace, &meta.name);
        match cached.filter(|cached| Some(cached.meta().resource_version) == meta.resource_version.known()) {
            Some(cached) => Some(cached.clone()),
            None => (self.share.keeps(&self.source, meta) || self.is_stray(meta)).then_some(object),
        }
    }

    fn written(&mut self, object: Stored) {
        let (meta, version) = (object.meta(), object.meta().resource_version);
        self.floor.reach(version);
        // A role may write anywhere, and no event is owed for a namespace that the watch may exclude.
        if self.share.is_foreign(&meta.namespace) || !self.await_event(meta) {
            // If the watch has passed the write, the reply may be out of date.
        } else if self.share.keeps(&self.source, meta) {
            self.store.observe(object);
        } else {
            self.store.tombstone(meta, Change::Vanished, self.tickets);
        }
    }

    fn removed(&mut self, meta: &Meta) {
        match self.store.named(&meta.namespace, &meta.name).filter(|known| known.meta().uid == meta.uid).cloned() {
            // No event will come to lift the tombstone of an object that the filter hides.
            Some(known) if self.share.hides(&self.source, known.meta()) => {
                self.store.mark_gone(meta, self.tickets);
                self.store.forget(known.meta(), Change::Deleted);
            }
            _ => self.store.tombstone(meta, Change::Deleted, self.tickets),
        }
    }

    /// A live read counts if no watch shows the object, or has yet to.
    fn read(&mut self, object: Stored) {
        let meta = object.meta();
        if self.share.hides(&self.source, meta) || meta.resource_version > self.horizon(&meta.namespace) {
            self.take_in(object);
        }
    }

    /// Drops all that the main watch has brought, and tells the triggers.
    fn vanish(&mut self) {
        for namespace in
            Vec::from_iter(self.store.partitions.keys().filter(|it| self.share.feed_of(it).is_none()).cloned())
        {
            self.store.replace(&namespace, Vec::new(), Version::NONE);
            self.store.partition(&namespace).departures.clear();
        }
    }

    fn take_in(&mut self, object: Stored) {
        if self.share.keeps(&self.source, object.meta()) {
            self.store.observe(object);
        } else if !self.share.is_foreign(&object.meta().namespace) {
            self.depart(object.meta(), Change::Vanished);
        }
    }

    /// Drops an object, so that no list which is on its way can bring it back.
    fn depart(&mut self, meta: &Meta, removal: Removal) {
        self.store.forget(meta, removal);
        if self.lists.covers(&meta.namespace) {
            let departure = self.store.partition(&meta.namespace).departures.entry(meta.name.clone()).or_default();
            *departure = meta.resource_version.max(*departure);
        }
    }

    /// Whether an object's slot label is wrong, and no relabelling accounts for that.
    pub fn is_stray(&self, meta: &Meta) -> bool {
        self.source.is_stray(meta, &self.share.layout) && !self.share.relabelling.contains(&meta.namespace)
    }

    /// Asks for a request, and returns the serial of its ticket.
    fn start(&mut self, purpose: Purpose, delay: Duration, request: Request) -> u64 {
        self.tickets += 1;
        self.effects.push(Effect::Start(Ticket { purpose, serial: self.tickets }, delay, Box::new(request)));
        self.tickets
    }
}

/// Stands for the whole cluster.
const EVERY_NAMESPACE: Text = Text::new_static("");
