//! Takes a controller's keys from its queue and reconciles them.

use std::{collections::hash_map::Entry, panic::AssertUnwindSafe, pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use shoal_seams::HashMap;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep_until, timeout},
};
use tracing::Instrument;

use super::{
    Context, Controller, Key, Scope,
    context::LONGEST_SLEEP,
    journal::Journal,
    queue::{Agenda, Line, Outcome, Queue},
    shadow::Withheld,
};
use crate::{
    Error, ObjectKey, Result, Text,
    authority::ControllerId,
    cache::Tables,
    error::Remedy,
    metrics::{self, queues::ReconcileMetrics},
    monitor::Pass,
    traces::Span,
    write::{Actor, Session, Writer},
};

/// How long a key whose write met a conflict is held back for its cache to move. Running it sooner would only send
/// the same write. The bound is for an object that the cache never shows.
const LONGEST_HOLD: Duration = Duration::from_secs(2);

/// A shadow looks again at a key once its withheld write is twice as old, within these bounds. Mostly another
/// manager's write is a trigger first.
const FIRST_REVISIT: Duration = Duration::from_secs(30);
const LONGEST_REVISIT: Duration = Duration::from_secs(600);

/// A controller's queue, as its triggers and its runner share it.
pub(super) struct Inbox<K> {
    pub(super) controller: ControllerId,
    pub(super) scope: Scope,
    pub(super) queue: Mutex<Queue<K>>,
    pub(super) journal: Mutex<Journal<K>>,
    pub(super) withheld: Mutex<Withheld<K>>,
    arrived: Notify,
    metrics: ReconcileMetrics,
}

impl<K: Key> Inbox<K> {
    pub(super) fn new(controller: ControllerId, name: &str, scope: Scope, longest_retry: Duration) -> Self {
        Self {
            controller,
            scope,
            queue: Mutex::new(Queue::new(name, longest_retry)),
            journal: Mutex::default(),
            withheld: Mutex::default(),
            arrived: Notify::new(),
            metrics: ReconcileMetrics::new(name),
        }
    }

    fn add(&self, key: K, line: Line) {
        if self.queue.lock().add_to(line, key, Instant::now()) {
            self.arrived.notify_one();
        }
    }

    pub(super) fn add_after(&self, key: K, delay: Duration, line: Line) {
        if delay.is_zero() {
            return self.add(key, line);
        }
        self.queue.lock().add_by(key, Instant::now() + delay.min(LONGEST_SLEEP));
        self.arrived.notify_one();
    }
}

pub(super) struct Runner<K, C> {
    pub(super) name: &'static str,
    pub(super) controller: C,
    pub(super) writer: Arc<Writer>,
    pub(super) tables: Arc<Tables>,
    pub(super) actor: Arc<Actor>,
    pub(super) inbox: Arc<Inbox<K>>,
}

struct Report<K> {
    key: K,
    outcome: Outcome,
    agenda: Agenda,
    /// Fires when the cache that was behind has moved.
    caught_up: Option<oneshot::Receiver<()>>,
}

impl<K: Key, C: Controller<K>> Runner<K, C> {
    /// Runs for ever. Reconciles are polled by this one task, so dropping it stops them all.
    pub(super) async fn run(self, concurrency: usize) {
        let (mut running, mut held) = (FuturesUnordered::new(), FuturesUnordered::new());
        // The rest is kept for the other namespaces, however slow this one's reconciles are.
        let namespace_limit = (concurrency - concurrency.div_ceil(4)).max(1);
        let mut busy = HashMap::<Text, usize>::default();
        let mut pauses = self.writer.authority.pauses.subscribe();
        loop {
            let concurrency = if self.writer.authority.is_paused(self.actor.controller) { 0 } else { concurrency };
            let timer = {
                let mut queue = self.inbox.queue.lock();
                while running.len() < concurrency
                    && let Some((key, deferring_since)) = queue.start_where(Instant::now(), |namespace| {
                        namespace.is_empty() || busy.get(namespace).is_none_or(|&keys| keys < namespace_limit)
                    })
                {
                    *busy.entry(key.object().namespace.clone()).or_default() += 1;
                    running.push(self.reconcile(key, deferring_since));
                }
                queue.next_timer().filter(|_| running.len() < concurrency)
            };
            tokio::select! {
                Some(mut report) = running.next() => {
                    if let Entry::Occupied(mut keys) = busy.entry(report.key.object().namespace.clone()) {
                        *keys.get_mut() -= 1;
                        if *keys.get() == 0 {
                            keys.remove();
                        }
                    }
                    match report.caught_up.take() {
                        Some(caught_up) => held.push(timeout(LONGEST_HOLD, caught_up).map(|_| report)),
                        None => self.finish(report),
                    }
                }
                Some(report) = held.next() => self.finish(report),
                _ = pauses.changed() => {}
                () = self.inbox.arrived.notified() => {}
                () = async { sleep_until(timer.unwrap_or_else(Instant::now)).await }, if timer.is_some() => {}
            }
            // Reconciles with nothing to write never wait, and thousands in a row would keep the thread.
            tokio::task::coop::consume_budget().await;
        }
    }

    fn finish(&self, Report { key, outcome, agenda, .. }: Report<K>) {
        self.inbox.queue.lock().finish(key, outcome, agenda, Instant::now());
    }

    async fn reconcile(&self, key: K, deferring_since: Option<Instant>) -> Report<K> {
        let Some(grant) =
            self.writer.authority.grant(self.inbox.controller, key.object(), |layout| C::SCOPE.shard(&key, layout))
        else {
            self.inbox.journal.lock().forget(&key);
            self.inbox.withheld.lock().forget(&key);
            return Report { key, outcome: Outcome::Dropped, agenda: Agenda::default(), caught_up: None };
        };
        let session =
            Session::new(self.writer.clone(), self.actor.clone(), Some((key.object().clone(), grant.clone())));
        if let caught_up @ Some(_) = session.require_partitions() {
            return Report { key, outcome: Outcome::Postponed, agenda: Agenda::default(), caught_up };
        }
        let (monitor, namespace) = (&self.writer.authority.monitor, namespace_to_blame(C::SCOPE, key.object()));
        let pass = match monitor.suspects.enter(self.name, grant.shard, namespace) {
            Ok(pass) => pass,
            Err(turn) => {
                return Report { key, outcome: Outcome::Postponed, agenda: Agenda::default(), caught_up: Some(turn) };
            }
        };
        self.writer.authority.count_reconcile(grant.shard);
        let (stopwatch, mut traced) = (self.inbox.metrics.start(), Span::reconcile(self.name, &key, grant.shard));
        let trace_id = traced.as_ref().and_then(Span::trace).map(tracing::field::display);
        let span = tracing::info_span!("reconcile", controller = self.name, %key, shard = %grant.shard, trace_id);
        let cx = Context::new(session, grant, self.tables.clone(), deferring_since);
        let reconcile = AssertUnwindSafe(async { self.controller.reconcile(&key, &cx).await });
        let reconcile = Span::around(traced.as_ref(), reconcile.catch_unwind());
        let subject = (self.actor.controller, cx.grant.shard, namespace.clone());
        let ended = {
            let reconcile = pin!(reconcile.instrument(span.clone()));
            Pass::run(pass, || cx.session.park(), pin!(monitor.reconciles.watch(subject, &cx.grant.ended, reconcile)))
                .await
        };
        let result = match ended {
            Some(ended) => ended.unwrap_or_else(|_| Err(Error::failed("the reconcile panicked"))),
            None => Err(Error::revoked()),
        };

        self.inbox.journal.lock().record(&key, cx.started(), result.as_ref().err());
        let (outcome, label, caught_up) = match self.note_withheld(&key, &cx, result) {
            Ok(()) => (Outcome::Done, "done", None),
            Err(error) => {
                if error.is_failure() {
                    traced.iter_mut().for_each(|traced| traced.fail(&error));
                    tracing::warn!(parent: &span, %error, "the reconcile failed, and will be retried");
                } else {
                    tracing::debug!(parent: &span, %error, "the reconcile was cut short");
                }
                match error.remedy {
                    Remedy::BackOff => (Outcome::Failed, "failed", None),
                    Remedy::CatchUp(caught_up) => (Outcome::Stale, "stale", caught_up),
                    Remedy::LetGo => (Outcome::Dropped, "dropped", None),
                }
            }
        };
        self.inbox.metrics.finish(stopwatch, label);
        traced.iter_mut().for_each(|traced| traced.set("shoal.outcome", label.to_owned()));
        Report { key, outcome, agenda: cx.agenda(), caught_up }
    }

    /// Records what a shadow's reconcile would write. To withhold that is all that it can do, so it counts as done.
    fn note_withheld(&self, key: &K, cx: &Context, result: Result) -> Result {
        let mut withheld = self.inbox.withheld.lock();
        let Some(request) = cx.session.withheld.get() else {
            if result.is_ok() && cx.agenda().deferring_since.is_none() {
                withheld.forget(key);
            }
            return result;
        };
        let since = withheld.note(key, request.clone(), Instant::now());
        if since.is_none() {
            metrics::WITHHELD_WRITES.with_label_values(&[self.actor.controller]).inc();
        }
        cx.wake_after(since.map_or(FIRST_REVISIT, |since| since.elapsed().clamp(FIRST_REVISIT, LONGEST_REVISIT)));
        Ok(())
    }
}

/// Only a home's key can name a Namespace. Another that is cluster-scoped, such as a Node's, has none to blame.
fn namespace_to_blame(scope: Scope, key: &ObjectKey) -> &Text {
    if scope == Scope::Home { key.territory() } else { &key.namespace }
}

#[test]
fn a_node_is_not_put_on_probation_for_the_namespace_of_its_name() {
    use shoal_sharding::{Slot, handoff::Probation};

    let (suspects, slot) = (crate::Suspects::default(), Slot(1));
    suspects.set_probation(Probation { slots: [slot].into_iter().collect(), ..Probation::default() });
    let waits = |scope, namespace: &str| {
        suspects.enter("any", slot.into(), namespace_to_blame(scope, &ObjectKey::new(namespace, "shop"))).is_err()
    };
    assert_eq!(
        [waits(Scope::Keyed(None), ""), waits(Scope::Home, ""), waits(Scope::Keyed(None), "blog")],
        [false, true, true]
    );
}
