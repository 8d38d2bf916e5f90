//! The one way to fill partitions: a list of one namespace, or of many at once.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    sync::Arc,
    time::Duration,
};

use shoal_kinds::{Freshness, Text, Version};
use shoal_seams::{Instant, backoff::Backoff};
use shoal_sharding::{ShardSet, Slot};

use super::{EVERY_NAMESPACE, Floor, Reflector, barrier::Barrier};
use crate::{Completeness, Effect, Failure, Purpose, Request, Scope, Stored, Ticket};

/// With this many namespaces in the cluster, one long list costs less than many short ones.
pub const MOST_NAMESPACES: usize = 4096;

/// So it does with more than this many to list.
const MOST_GAINED: usize = 1024;

/// How many lists are under way for a gain: enough to keep a server busy, and few enough to leave room for writes.
const FOR_A_GAIN: usize = 4;

/// And how many when keys wait for them. Failing ones count, so that an overloaded server is not sent more.
const FOR_KEYS: usize = 32;

/// After this many failures, a namespace's list lets others have a turn.
const TRIES_PER_TURN: u32 = 8;

/// The search for leftovers lets the handoff's own lists and writes go first.
const LEFTOVERS_DELAY: Duration = Duration::from_secs(2);

/// How often to look for an optional kind that the server lacks. It is stock's period for looking for new kinds.
const ABSENCE_CHECK: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Lists {
    sent: BTreeMap<Scope, List>,
    waiting: BTreeMap<Text, Waiting>,
    /// The order of those that are urgent.
    urgent: VecDeque<Text>,
    /// What the lists must be, until all that are due are in.
    required: Option<Freshness>,
    /// The namespaces that have been listed for the assignment, while others have yet to be.
    pub(super) ahead: BTreeSet<Text>,
    /// One of those that are due has failed, or is overdue.
    pub(super) is_held_up: bool,
    /// Stands in for a list of the cluster.
    pub(super) barrier: Option<Barrier>,
    /// The slots that are listed by namespace, and the namespaces that were found for that.
    gained: ShardSet,
    names: Arc<BTreeSet<Text>>,
}

/// A namespace that waits its turn.
#[derive(Clone, Copy, Default)]
struct Waiting {
    is_due: bool,
    /// A key or a widened watch needs it.
    is_urgent: bool,
}

#[derive(Clone, Copy)]
struct List {
    serial: u64,
    freshness: Freshness,
    /// The newest version that the cache knew of when it was sent. etcd cannot be behind that, unless it was restored.
    newest_seen: Version,
    /// Whether the cache is not synced without it.
    is_due: bool,
    failures: u32,
}

impl List {
    const DUE: Self =
        Self { serial: 0, freshness: Freshness::ANY, newest_seen: Version::NONE, is_due: true, failures: 0 };
    const OPTIONAL: Self = Self { is_due: false, ..Self::DUE };
}

impl Lists {
    pub(super) fn require(&mut self, freshness: Freshness) {
        self.required = self.required.max(Some(freshness));
    }

    /// Says whether all the lists that are due are in.
    pub(super) fn finish(&mut self) -> bool {
        let is_done = self.barrier.is_none()
            && !self.sent.values().any(|list| list.is_due)
            && !self.waiting.values().any(|it| it.is_due);
        if is_done {
            (self.required, self.is_held_up) = (None, false);
            self.ahead.clear();
        }
        is_done
    }

    pub(super) fn are_failing(&self) -> bool {
        self.is_held_up || self.sent.iter().any(|(scope, list)| list.failures > 1 && *scope != Scope::Leftovers)
    }

    pub(super) fn note_overdue(&mut self, ticket: &Ticket) {
        self.is_held_up |= self.sent.values().any(|list| list.serial == ticket.serial && list.is_due);
    }

    /// Has `namespace` listed soon, unless a list of it is on its way.
    pub(super) fn await_namespace(&mut self, namespace: &Text) {
        if !self.sent.contains_key(&Scope::Namespace(namespace.clone()))
            && !mem::replace(&mut self.waiting.entry(namespace.clone()).or_default().is_urgent, true)
        {
            self.urgent.push_back(namespace.clone());
        }
    }

    pub(super) fn has_cluster(&self) -> bool {
        self.sent.contains_key(&Scope::Cluster)
    }

    /// Whether a list that is on its way may have objects of `namespace`.
    pub(super) fn covers(&self, namespace: &Text) -> bool {
        self.has_cluster() || self.sent.contains_key(&Scope::Namespace(namespace.clone()))
    }

    /// Ends the list that `ticket` is for, and returns the newest version that was known when it was sent.
    pub(super) fn take_newest_seen(&mut self, ticket: &Ticket) -> Option<Version> {
        self.take(ticket).map(|(_, list)| list.newest_seen)
    }

    /// The list that `ticket` is for, unless that has been replaced.
    fn take(&mut self, ticket: &Ticket) -> Option<(Scope, List)> {
        let Purpose::List(scope) = &ticket.purpose else { return None };
        self.sent.get(scope).filter(|list| list.serial == ticket.serial)?;
        self.sent.remove_entry(scope)
    }
}

impl Reflector {
    pub(super) fn list_cluster(&mut self, delay: Duration) {
        // It takes over from the lists by namespace, but for the widened ones.
        let (lists, share) = (&mut self.lists, &self.share);
        lists.waiting.retain(|namespace, _| share.feed_of(namespace).is_some());
        lists.urgent.retain(|namespace| share.feed_of(namespace).is_some());
        for (scope, list) in &mut lists.sent {
            list.is_due &= matches!(scope, Scope::Namespace(namespace) if share.feed_of(namespace).is_some());
        }
        lists.barrier = None;
        [Scope::Names, Scope::Leftovers, Scope::Version].into_iter().for_each(|scope| self.cancel(scope));
        self.send(Scope::Cluster, List::DUE, delay);
    }

    pub(super) fn list_names(&mut self, gained: ShardSet) {
        self.lists.gained = gained;
        self.cancel(Scope::Leftovers);
        self.send(Scope::Names, List::DUE, Duration::ZERO);
    }

    pub(super) fn ask_version(&mut self) {
        if !self.lists.sent.contains_key(&Scope::Version) {
            self.send(Scope::Version, List::OPTIONAL, Duration::ZERO);
        }
    }

    /// Lists a namespace, in place of any list of it that is on its way.
    pub(super) fn list_namespace(&mut self, namespace: &Text, delay: Duration) {
        let scope = Scope::Namespace(namespace.clone());
        // A list of the cluster that is due no longer covers a namespace that has just been widened.
        let list = List { is_due: self.is_syncing(), ..List::DUE };
        if self.lists.sent.contains_key(&scope) || !delay.is_zero() {
            self.send(scope, list, delay);
        } else {
            self.lists.waiting.entry(namespace.clone()).or_default().is_due |= list.is_due;
            if self.share.feed_of(namespace).is_some() {
                self.lists.await_namespace(namespace);
            }
        }
    }

    /// Lists a namespace ahead of the rest. Only the kinds with a slot label are so large that it is worth overtaking a
    /// list of the cluster.
    pub(super) fn hurry(&mut self, namespace: &Text) {
        let is_worth_it = self.source.is_spread() || (self.source.kind.namespaced && !self.lists.has_cluster());
        let is_lacking =
            self.is_syncing() && !self.lists.ahead.contains(namespace) && !self.share.is_foreign(namespace);
        // A watch that began after the list would miss what happened in between.
        if is_worth_it && is_lacking && self.position(&None).is_some() {
            self.lists.await_namespace(namespace);
        }
    }

    /// Has keys that need all of `namespace` wait for a consistent list of it.
    pub(super) fn doubt(&mut self, namespace: &Text) {
        if self.share.listable(&self.source, namespace) > Completeness::Unlisted && !self.share.is_foreign(namespace) {
            let partition = self.store.partition(namespace);
            partition.state.cap(Completeness::Filtered);
            partition.is_in_doubt = true;
            self.list_namespace(namespace, Duration::ZERO);
            self.lists.await_namespace(namespace);
        }
    }

    /// The lists that are on their way were asked for, and are sifted, for a smaller share.
    pub(super) fn resend_lists(&mut self) {
        let of_namespaces = self.lists.sent.extract_if(.., |scope, _| matches!(scope, Scope::Namespace(_)));
        Vec::from_iter(of_namespaces).into_iter().for_each(|(scope, list)| self.send(scope, list, Duration::ZERO));
    }

    pub(super) fn cancel_lists(&mut self) {
        let sent = mem::take(&mut self.lists).sent.into_keys();
        self.effects.extend(sent.map(|scope| Effect::Cancel(Purpose::List(scope))));
    }

    /// Sends the lists of namespaces whose turn has come.
    pub(super) fn send_lists(&mut self) {
        loop {
            let Lists { sent, waiting, urgent, .. } = &mut self.lists;
            let next = match sent.keys().filter(|scope| matches!(scope, Scope::Namespace(_))).count() {
                ..FOR_A_GAIN => urgent.pop_front().or_else(|| waiting.keys().next().cloned()),
                FOR_A_GAIN..FOR_KEYS => urgent.pop_front(),
                _ => None,
            };
            let Some(namespace) = next else { return };
            let list = List { is_due: waiting.remove(&namespace).is_some_and(|it| it.is_due), ..List::DUE };
            self.send(Scope::Namespace(namespace), list, Duration::ZERO);
        }
    }

    /// The main watch shows all that is in a namespace which is made after this.
    pub(super) fn named(&mut self, ticket: &Ticket, names: Vec<Text>, version: Option<Version>, now: Instant) {
        let Some(_) = self.lists.take(ticket) else { return };
        // In a split namespace, any slot may have objects. A widened one is listed for its own watch.
        let is_gained = |name: &&Text| self.lists.gained.contains(Slot::home(name)) || self.share.layout.is_split(name);
        let is_fed = |name: &&Text| self.share.feed_of(name).is_none() && !self.share.is_foreign(name);
        let gained = Vec::from_iter(names.iter().filter(is_gained).filter(is_fed).cloned());
        if names.len() >= MOST_NAMESPACES || gained.len() > MOST_GAINED {
            return self.list_cluster(Duration::ZERO);
        }
        if let Some(version) = version {
            self.watch_from(&None, version);
        }
        self.store.rest.set(self.share.width(&self.source, &None), now);
        for namespace in gained {
            // It may have been hurried.
            match self.lists.sent.get_mut(&Scope::Namespace(namespace.clone())) {
                _ if self.lists.ahead.contains(&namespace) => {}
                Some(list) => list.is_due = true,
                None => self.list_namespace(&namespace, Duration::ZERO),
            }
        }
        self.lists.names = Arc::new(names.into_iter().collect());
        self.send(Scope::Leftovers, List::OPTIONAL, LEFTOVERS_DELAY);
    }

    pub(super) fn found_leftovers(&mut self, ticket: &Ticket, namespaces: &[Text]) {
        let Some(_) = self.lists.take(ticket) else { return };
        self.lists.names = Arc::default();
        namespaces.iter().for_each(|namespace| self.list_namespace(namespace, Duration::ZERO));
    }

    pub(super) fn listed(&mut self, ticket: &Ticket, objects: Vec<Stored>, version: Version, now: Instant) {
        let Some((scope, list)) = self.lists.take(ticket) else { return };
        let namespace = if let Scope::Namespace(namespace) = &scope { namespace } else { &EVERY_NAMESPACE };
        let feed = self.share.feed_of(namespace);
        let is_before = |other| version.known().is_some_and(|version| version < other);
        if list.freshness == Freshness::Consistent && is_before(list.newest_seen) {
            self.effects.push(Effect::WentBack);
            if scope != Scope::Cluster {
                return self.list_cluster(Backoff::reconnect().after(1));
            }
            // What is newer than this list is from a future that has been lost.
            self.vanish();
            self.floor = Floor::default();
            self.stop_watching(&None);
        } else if is_before(self.watched_since(&feed)) {
            // The watch would not show what has happened since. The server's cache is as far behind for the other lists.
            self.lists.require(Freshness::Consistent);
            return self.send(scope, list, Duration::ZERO);
        }
        self.floor.listed(version, list.freshness);
        self.fill(&scope, list, objects, version, now);
        if scope == Scope::Cluster || feed.is_some() {
            self.watch_from(&feed, version);
        }
        (self.absent, self.listed_for) = (false, self.assignment.serial);
        self.filled.push(namespace.clone());
        if self.is_syncing() && scope != Scope::Cluster && self.position(&feed).is_some() {
            self.lists.ahead.insert(namespace.clone());
        }
        self.widen_if_troubled(namespace);
    }

    fn fill(&mut self, scope: &Scope, list: List, objects: Vec<Stored>, version: Version, now: Instant) {
        let mut listed: BTreeMap<Text, Vec<Stored>> = match scope {
            Scope::Namespace(namespace) => [(namespace.clone(), Vec::new())].into(),
            _ => self.store.partitions.keys().map(|namespace| (namespace.clone(), Vec::new())).collect(),
        };
        for object in objects {
            self.inspect(&object);
            if self.share.keeps(&self.source, object.meta()) {
                listed.entry(object.meta().namespace.clone()).or_default().push(object);
            }
        }
        let main_width = self.share.width(&self.source, &None);
        for (namespace, objects) in listed {
            let completeness = match scope {
                Scope::Namespace(own) => (*own == namespace).then(|| self.share.listable(&self.source, own)),
                _ => self.share.feed_of(&namespace).is_none().then_some(main_width),
            };
            // A list of the namespace itself may have overtaken this one.
            let is_overtaken = version.known().is_some_and(|version| version < self.store.version_of(&namespace));
            if let Some(completeness) = completeness.filter(|_| !is_overtaken) {
                if list.freshness == Freshness::Consistent {
                    self.store.overrule(&namespace, &objects, list.serial);
                }
                self.store.replace(&namespace, objects, version);
                let partition = self.store.partition(&namespace);
                partition.is_in_doubt &= *scope == Scope::Cluster;
                partition.state.set(if partition.is_in_doubt { Completeness::Filtered } else { completeness }, now);
            }
        }
        if *scope == Scope::Cluster {
            self.store.rest.set(main_width, now);
        }
    }

    pub(super) fn list_failed(&mut self, ticket: &Ticket, failure: Failure) {
        let Some((scope, list)) = self.lists.take(ticket) else { return };
        let failures = list.failures.saturating_add(1);
        let is_lag = failure == Failure::Expired && list.freshness != Freshness::Consistent;
        self.lists.is_held_up |= list.is_due && !is_lag && scope != Scope::Names;
        match (failure, &scope) {
            // This server's cache cannot reach the floor, but etcd is always past it.
            (Failure::Expired, Scope::Cluster | Scope::Namespace(_)) if is_lag => {
                self.lists.require(Freshness::Consistent);
                self.send(scope, list, Duration::ZERO);
            }
            (Failure::Absent, Scope::Cluster) => {
                self.cancel_lists();
                self.stop_watching(&None);
                (self.store, self.floor, self.absent) = (Default::default(), Default::default(), true);
                self.send(scope, List { freshness: Freshness::Consistent, ..List::OPTIONAL }, ABSENCE_CHECK);
            }
            (_, Scope::Names | Scope::Version) => self.list_cluster(Duration::ZERO),
            (Failure::Broken | Failure::Expired | Failure::Absent, Scope::Namespace(namespace))
                if list.is_due && self.share.feed_of(namespace).is_none() =>
            {
                self.list_cluster(Duration::ZERO);
            }
            (_, Scope::Namespace(namespace)) if self.share.is_foreign(namespace) => {}
            (_, Scope::Namespace(namespace)) if failures == TRIES_PER_TURN => {
                self.lists.waiting.insert(namespace.clone(), Waiting { is_due: list.is_due, is_urgent: false });
                self.lists.await_namespace(namespace);
            }
            _ => self.send(scope, List { failures, ..list }, Backoff::reconnect().after(failures)),
        }
    }

    fn send(&mut self, scope: Scope, list: List, delay: Duration) {
        let is_in_doubt = matches!(&scope, Scope::Namespace(namespace) if self.store.is_in_doubt(namespace));
        let required = if is_in_doubt { Freshness::Consistent } else { self.lists.required.unwrap_or(Freshness::ANY) };
        let freshness = self.floor.raise(list.freshness.max(required));
        let query = |feed| self.share.query(&self.source, &feed);
        let request = match &scope {
            Scope::Cluster => Request::List { query: query(None), freshness },
            Scope::Namespace(namespace) => Request::List { query: query(Some(namespace.clone())), freshness },
            Scope::Names => Request::Names { with_version: self.position(&None).is_none() },
            Scope::Version => Request::Version,
            Scope::Leftovers => Request::Leftovers { query: query(None), existing: self.lists.names.clone() },
        };
        let serial = self.start(Purpose::List(scope.clone()), delay, request);
        let newest_seen = self.floor.reachable().max(self.newest_watched());
        self.lists.sent.insert(scope, List { serial, freshness, newest_seen, ..list });
    }

    pub(super) fn cancel(&mut self, scope: Scope) {
        if self.lists.sent.remove(&scope).is_some() {
            self.effects.push(Effect::Cancel(Purpose::List(scope)));
        }
    }
}
