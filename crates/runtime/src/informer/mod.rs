//! Carries out what each cache's reflector asks for, and tells it what comes of that.

mod audit;
mod discovery;
mod exclusion;
mod failure;
mod list;
mod watch;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use exclusion::{Excluded, Exclusion};
use parking_lot::Mutex;
use shoal_cache::{Completeness, Effect, End, Failure, Input, Order, Request, Stored, Ticket};
use shoal_seams::Instant;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{MissedTickBehavior, interval_at, sleep},
};

use crate::{
    ApiError, Client, Decode, Payload, Query, Text,
    authority::Authority,
    cache::{Anchor, Table, Tables},
    client::{self, Reply},
    kinds::Metadata,
    labeler::Labeler,
    metrics,
};

/// So a namespace is narrowed 30 to 60 s after its last anchor has gone.
const REVIEW: Duration = Duration::from_secs(30);

/// How many namespaces are listed ahead at a time. If more are busy, to hurry them all would only crowd the server.
const MOST_BUSY: usize = 128;

/// What the informers of one engine share.
pub(crate) struct Informers {
    pub(crate) client: Client,
    pub(crate) authority: Arc<Authority>,
    pub(crate) tables: Arc<Tables>,
    pub(crate) labeler: Arc<Labeler>,
    /// Is told whenever a cache has come further, or fails.
    pub(crate) progressed: Arc<Notify>,
    pub(crate) watch_silence: Duration,
}

/// Sends the requests of one cache.
struct Informer {
    shared: Arc<Informers>,
    table: Arc<Table>,
    resource: String,
    /// Whether a controller has declared it.
    is_typed: bool,
    /// Of other workers' namespaces.
    exclusion: Mutex<Exclusion>,
    /// When the server's last `Retry-After` ends.
    not_before: Mutex<Option<Instant>>,
}

impl Informers {
    /// Feeds `table` for ever. It keeps a namespace widened for as long as that has one of the `anchors`.
    pub(crate) async fn run(self: Arc<Self>, table: Arc<Table>, anchors: Vec<Anchor>) {
        let (resource, (exclusion, not_before)) = (table.source.kind.to_string(), Default::default());
        let (shared, is_typed) = (self.clone(), self.tables.is_typed(&table));
        let informer = Arc::new(Informer { shared, table: table.clone(), resource, is_typed, exclusion, not_before });
        let (mut tasks, mut requests) = (JoinSet::new(), BTreeMap::new());
        let (mut assignment, mut reviews) =
            (self.tables.assignment.clone(), interval_at(Instant::now() + REVIEW, REVIEW));
        assignment.mark_changed();
        reviews.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Ok(()) = assignment.changed() => {
                    let assignment = assignment.borrow_and_update().clone();
                    table.step(Input::Assigned(assignment));
                }
                effects = table.effects() => for effect in effects {
                    let mut replaced = None;
                    match effect {
                        Effect::Start(ticket, delay, request) => {
                            let purpose = ticket.purpose.clone();
                            replaced = requests.insert(purpose, tasks.spawn(informer.clone().send(ticket, delay, request)));
                        }
                        Effect::Cancel(purpose) => replaced = requests.remove(&purpose),
                        Effect::Stray(object) => self.labeler.unlabel(&table, object),
                        Effect::WentBack => self.reset(&table),
                        Effect::Progressed => {
                            let is_well = !table.read().progress().is_failing;
                            table.failure.lock().take_if(|_| is_well);
                            self.progressed.notify_one();
                        }
                    }
                    replaced.inspect(|task| task.abort());
                },
                Some(ended) = tasks.join_next() => match ended {
                    Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                    _ => requests.retain(|_, task| !task.is_finished()),
                },
                _ = reviews.tick() => {
                    table.step(Input::Review);
                    for namespace in anchors.iter().flat_map(Anchor::namespaces) {
                        table.step(Input::Needed(&namespace, Completeness::Whole));
                    }
                }
            }
        }
    }

    /// The worker's Lease shows a restore only if the snapshot is older than the last renewal that it has read.
    fn reset(&self, table: &Table) {
        // A discovered kind may be an aggregated API's, whose versions say nothing of etcd.
        let is_under_way = table.read().synced_to() < self.tables.assignment.borrow().reset_at;
        if self.tables.is_typed(table) && !is_under_way {
            tracing::warn!(resource = %table.source.kind, "resourceVersions have gone back: emptying every cache");
            self.authority.order(Order::Reset);
        }
    }
}

impl Informer {
    async fn send(self: Arc<Self>, ticket: Ticket, delay: Duration, request: Box<Request>) {
        let delay = self.retry_after().max(delay.mul_f64(0.75));
        if !delay.is_zero() {
            // So that a fleet does not retry in step.
            sleep(delay.mul_f64(1.0 + shoal_seams::rng().f64() / 2.0)).await;
        }
        // Boxed, so that a watch which lasts for minutes takes no room for a list.
        let end = match *request {
            Request::List { query, freshness } => Box::pin(self.list(&ticket, &query, freshness)).await.err(),
            Request::Leftovers { query, existing } => {
                Box::pin(self.list_leftovers(&ticket, &query, &existing)).await.err()
            }
            Request::Names { with_version } => Box::pin(self.list_names(&ticket, with_version)).await.err(),
            Request::Version => {
                let found = Box::pin(self.present_version()).await;
                found.map(|version| self.table.step(Input::Version(&ticket, version))).err()
            }
            Request::Watch { query, from, is_brief } => {
                let end = self.watch(&ticket, &query, from, is_brief).await;
                return self.table.step(Input::Ended(&ticket, end));
            }
            Request::Audit { slots, lasting } => return Box::pin(self.audit(slots, lasting)).await,
        };
        if let Some(error) = end {
            let failure = self.classify("list", &error, matches!(error.code(), Some(410 | 504)));
            if matches!(failure, Failure::Broken | Failure::Throttled) {
                metrics::LIST_FAILURES.with_label_values(&[&self.resource]).inc();
            }
            self.table.step(Input::Ended(&ticket, End::Failed(failure)));
        }
    }

    fn means_absent(&self, error: &ApiError) -> bool {
        self.table.source.optional && error.code() == Some(404)
    }

    fn is_foreign(&self, namespace: &str) -> bool {
        self.table.read().share().is_foreign(namespace)
    }

    /// Sends the `request` for `query`, less as many of the `unwanted` namespaces as a selector can name.
    async fn send_excluding(
        &self,
        query: &Query,
        exclusion: &Mutex<Exclusion>,
        (existing, unwanted): (Option<Vec<Text>>, impl Fn(&str) -> bool),
        request: impl Fn(&Query) -> client::Request,
    ) -> Result<(Reply, Excluded), ApiError> {
        let spans_namespaces = self.table.source.kind.namespaced && query.namespace.is_empty();
        loop {
            let excluded = if spans_namespaces {
                let existing = existing.clone().or_else(|| self.shared.tables.namespaces());
                exclusion.lock().choose(existing, &unwanted, Instant::now())
            } else {
                Excluded::default()
            };
            let request = request(&Query { fields: excluded.added_to(query.fields.as_deref()), ..query.clone() });
            match self.shared.client.send(&request).await {
                Ok(reply) => return Ok((reply, excluded)),
                Err(error) if exclusion.lock().failed(&excluded, &error, Instant::now()) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Has the namespace of an event listed first, if it is being gained. Other kinds, such as Leases, change all the time.
    fn note_work(&self, object: &Stored) {
        let (Informers { authority, tables, progressed, .. }, meta) = (&*self.shared, object.meta());
        if self.is_typed
            && !meta.namespace.is_empty()
            && authority.awaits_lists(&self.table.source.kind, meta)
            && tables.busy.lock().len() < MOST_BUSY
            && tables.busy.lock().insert(meta.namespace.clone())
        {
            progressed.notify_one();
        }
    }

    fn count_waste(&self, object: &Stored, payload: &Payload) {
        if self.is_foreign(&object.meta().namespace) {
            self.exclusion.lock().wasted(&object.meta().namespace, payload.size());
        }
    }

    fn decode(&self, payload: &Payload) -> Option<Stored> {
        let report = |error: &_| {
            let object = Metadata::decode(payload).map(|object| object.meta.key()).unwrap_or_default();
            tracing::error!(resource = self.resource, %object, %error, "skipping an object that cannot be decoded");
            metrics::UNDECODABLE.with_label_values(&[&self.resource]).inc();
        };
        (self.table.source.decode)(payload).inspect_err(report).ok()
    }
}
