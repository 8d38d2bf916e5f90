//! What one reconcile may do besides reading caches.

use std::{any::TypeId, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use shoal_sharding::{Layout, Shard};
use tokio::time::Instant;

use super::queue::Agenda;
use crate::{
    Api, EventType, Kind, Meta, Relay, Resource, Result,
    authority::Grant,
    cache::Tables,
    kinds::Metadata,
    write::{Session, Sink},
};

/// How long a write may be put off. A pod's change can be put off twice, by its ReplicaSet and its Deployment, and
/// must show within a second. With no such wait, a roll of 2,000 pods takes 14,700 writes instead of 11,300.
const COALESCING_WINDOW: Duration = Duration::from_millis(450);

/// The same while writes queue for the server. Each that is outdated on arrival then holds up one that matters.
/// With only the shorter window, that roll takes 13,000 writes.
const BACKLOGGED_WINDOW: Duration = Duration::from_secs(8);

/// Longer waits are cut to this, so that no sum of times can overflow. The reconcile then asks again.
pub(super) const LONGEST_SLEEP: Duration = Duration::from_secs(24 * 60 * 60);

/// One reconcile's way to the API server. Its writes belong to the grant under which the reconcile began, and none
/// starts after that has ended.
pub struct Context {
    pub(super) session: Session,
    pub(super) grant: Grant,
    tables: Arc<Tables>,
    deferring_since: Option<Instant>,
    agenda: Mutex<Agenda>,
}

impl Context {
    pub(super) fn new(session: Session, grant: Grant, tables: Arc<Tables>, deferring_since: Option<Instant>) -> Self {
        Self { session, grant, tables, deferring_since, agenda: Mutex::default() }
    }

    /// The time on the wall clock.
    pub fn now(&self) -> Timestamp {
        shoal_seams::now()
    }

    /// A source of randomness. It is unfit for secrets.
    pub fn rng(&self) -> shoal_seams::Rng {
        shoal_seams::rng()
    }

    /// Live reads and writes of kind `K`. Writes go through to the cache of `K`, if there is one.
    pub fn api<K: Resource>(&self) -> Api<'_, K> {
        let table = self.tables.of_type(TypeId::of::<K>());
        Api::new(&self.session, table.map_or(K::KIND, |table| table.source.served()), table.cloned())
    }

    /// The same for a kind that is known only at run time. Writes go through to [`AllKinds`](crate::AllKinds).
    pub fn api_for<'a>(&'a self, kind: &'a Kind) -> Api<'a, Metadata> {
        let table = self.tables.of_kind(kind).filter(|table| table.source.served().version == kind.version);
        Api::new(&self.session, kind, table)
    }

    /// A way to send requests that another client has built.
    pub fn relay(&self) -> Relay {
        Relay::new(self.session.sibling(), self.tables.clone())
    }

    /// Runs `action`, which changes something outside the cluster, unless a write could not start now. It is dropped
    /// when the shard leaves, as no handoff waits for it, and no fence stops it. `what` names it in a shadow's report.
    pub async fn act<T>(&self, what: &str, action: impl Future<Output = T>) -> Result<T> {
        self.session.act(what, action).await
    }

    /// Runs `work`, and drops it if the shard leaves first. However long it takes, that counts as no stall. So use it
    /// to wait for a lock that another reconcile may hold across a request.
    pub async fn while_served<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.session.while_granted(work).await
    }

    /// If this reconcile fails, the key is not backed off: it runs again only on a trigger, or when it asks to.
    pub fn forgo_back_off(&self) {
        self.agenda.lock().forgoes_back_off = true;
    }

    /// Records an Event about an object. It is written later, after more urgent writes, or dropped under overload.
    pub fn event(
        &self,
        kind: &Kind,
        about: &Meta,
        event_type: EventType,
        reason: &'static str,
        message: impl Into<String>,
    ) {
        self.session.event(kind, about, event_type, reason, message.into());
    }

    /// Runs this key again after `delay` at the latest, however this reconcile ends. The request lapses if the key
    /// runs sooner, so each reconcile must make its own.
    pub fn wake_after(&self, delay: Duration) {
        self.wake(Instant::now() + delay.min(LONGEST_SLEEP));
    }

    /// Like [`Context::wake_after`], for a time on the wall clock.
    pub fn wake_at(&self, time: Timestamp) {
        self.wake_after(time.duration_since(self.now()).try_into().unwrap_or(Duration::ZERO));
    }

    /// Asks whether to put off a write that is likely to be outdated soon, such as the status of a rollout under way.
    ///
    /// On `true`, skip the write: the key runs again within half a second of first being put off, and the answer is
    /// then `false`. That takes up to eight seconds while other writes wait for an overloaded server. Ask only when
    /// there is something to write, and never for a write that completes a rollout or withdraws an endpoint.
    #[must_use]
    pub fn defer(&self) -> bool {
        self.defer_within(if self.session.writer.throttle.is_backlogged() {
            BACKLOGGED_WINDOW
        } else {
            COALESCING_WINDOW
        })
    }

    /// Like [`Context::defer`], but never for longer than half a second. It is for a write that somebody waits for.
    #[must_use]
    pub fn defer_briefly(&self) -> bool {
        self.defer_within(COALESCING_WINDOW)
    }

    fn defer_within(&self, window: Duration) -> bool {
        let since = self.deferring_since.unwrap_or(self.started());
        let open = self.started() < since + window;
        if open {
            self.agenda.lock().deferring_since = Some(since);
            // The backlog may clear sooner.
            self.wake((since + window).min(self.started() + COALESCING_WINDOW));
        }
        open
    }

    /// Whether this is a [shadow](crate::Engine::shadow), whose writes are reported instead of sent.
    pub fn is_shadow(&self) -> bool {
        self.session.writer.sink == Sink::Report
    }

    /// The shard that this reconcile acts for.
    pub fn shard(&self) -> Shard {
        self.grant.shard
    }

    /// Which namespaces are split.
    pub fn layout(&self) -> Arc<Layout> {
        self.session.writer.authority.layout()
    }

    pub(super) fn started(&self) -> Instant {
        self.session.started
    }

    pub(super) fn agenda(&self) -> Agenda {
        *self.agenda.lock()
    }

    fn wake(&self, time: Instant) {
        let wake = &mut self.agenda.lock().wake;
        *wake = Some(wake.map_or(time, |earlier| earlier.min(time)));
    }
}
