//! Keeps slot labels from hiding objects. It removes a label that names the wrong slot, and after a split or a merge
//! each object's owner corrects its label instead. An object that has no label is never given one.
//!
//! Labels are only an index, so this is done at a limited rate, and may fail.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use shoal_cache::{Input, Ownership, Source, Stored};
use shoal_seams::HashSet;
use shoal_sharding::{Class, ShardSet, Slot};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout_at},
};

use crate::{
    Error, Meta, ObjectKey, Result, Uid, Version,
    authority::{Authority, ControllerId},
    cache::Table,
    kinds::Metadata,
    metrics,
    write::{Actor, Api, EventType, Patch, Priority, Session, Writer},
};

/// The source of its Events. No controller has this name, so it is paused only with all of them.
const NAME: &str = "shoal";

/// Fifty a second costs the server about a tenth of a core, and relabels 100,000 pods on four workers in ten minutes.
const INTERVAL: Duration = Duration::from_millis(20);

/// An object that is younger than this, and than the worker, has been through the admission rules that are in force.
const FRESH: Duration = Duration::from_secs(600);

/// How long an object waits after its wrong label could not be removed or corrected.
const RETRY: Duration = Duration::from_secs(1);

/// The same where admission would use the occasion to change its spec, which lasts until somebody sees to it.
const RETRY_OF_BLOCKED: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(crate) struct Labeler {
    strays: Mutex<Backlog<Stored>>,
    /// Ours, with labels from before a split or a merge.
    outdated: Mutex<Backlog<ObjectKey>>,
    /// Those of them that admission would rewrite.
    blocked: Mutex<Backlog<ObjectKey>>,
    arrived: Notify,
}

#[derive(Debug)]
enum Correction {
    Done,
    WouldChangeSpec,
}

/// Objects in the order in which they are due, each once.
#[derive(educe::Educe)]
#[educe(Default(bound(false)))]
struct Backlog<T> {
    chores: VecDeque<Chore<T>>,
    queued: HashSet<Uid>,
}

struct Chore<T> {
    due: Instant,
    table: Arc<Table>,
    uid: Uid,
    object: T,
}

impl<T> Backlog<T> {
    fn push(&mut self, table: &Arc<Table>, uid: &Uid, object: T, delay: Duration) {
        if self.queued.insert(uid.clone()) {
            self.chores.push_back(Chore {
                due: Instant::now() + delay,
                table: table.clone(),
                uid: uid.clone(),
                object,
            });
        }
    }

    fn pop_due(&mut self) -> Option<Chore<T>> {
        let chore = self.chores.pop_front_if(|chore| chore.due <= Instant::now())?;
        self.queued.remove(&chore.uid);
        Some(chore)
    }

    fn next_due(&self) -> Option<Instant> {
        self.chores.front().map(|chore| chore.due)
    }
}

impl Labeler {
    /// Has the labels in `table` corrected while their namespace is being relabelled.
    pub(crate) fn attach(self: &Arc<Self>, authority: &Arc<Authority>, table: &Arc<Table>) {
        let (labeler, authority, shared) = (Arc::downgrade(self), authority.clone(), Arc::downgrade(table));
        table.add_trigger(
            ControllerId::ALL,
            Arc::new(move |table, change, occasion| {
                if let Some(object) = change.clone().after()
                    && is_outdated(&authority, &table.source, object.meta(), occasion.shards)
                    && let Some((labeler, table)) = labeler.upgrade().zip(shared.upgrade())
                {
                    labeler.outdated.lock().push(&table, &object.meta().uid, object.meta().key(), RETRY);
                    labeler.arrived.notify_one();
                }
            }),
        );
    }

    /// Has a stray's label removed.
    pub(crate) fn unlabel(&self, table: &Arc<Table>, stray: Stored) {
        self.strays.lock().push(table, &stray.meta().uid, stray.clone(), Duration::ZERO);
        self.arrived.notify_one();
    }

    pub(crate) async fn run(self: Arc<Self>, writer: Arc<Writer>) {
        let (session, started) =
            (Session::new(writer, Arc::new(Actor::new(NAME, NAME, None)), None), shoal_seams::now());
        loop {
            let next_write = Instant::now() + INTERVAL;
            let authority = &session.writer.authority;
            if authority.is_paused(NAME) || authority.ask(Ownership::deadline).is_none() {
                sleep(RETRY).await;
                continue;
            }
            let stray = self.strays.lock().pop_due();
            let next_own = || self.own().find_map(|backlog| backlog.lock().pop_due());
            let sent = if let Some(stray) = stray {
                self.free(&session, stray).await
            } else if let Some(own) = next_own() {
                self.correct(&session, own, started).await
            } else {
                self.until_due().await;
                false
            };
            if sent { sleep_until(next_write).await } else { tokio::task::coop::consume_budget().await }
        }
    }

    /// Removes a stray's label. Says whether a request was sent.
    async fn free(&self, session: &Session, Chore { table, uid, object, .. }: Chore<Stored>) -> bool {
        let (authority, meta) = (&session.writer.authority, object.meta());
        if !table.source.is_stray(meta, &authority.layout()) {
            return false;
        }
        if is_relabelling(authority, meta) {
            self.outdated.lock().push(&table, &uid, meta.key(), RETRY);
            return false;
        }
        // Other workers may be ahead of this one, and have labelled it for the next layout.
        if !authority.served(ControllerId::ALL).homes.contains(Slot::home(&meta.namespace)) {
            self.strays.lock().push(&table, &uid, object, RETRY);
            return false;
        }
        if let Err(error) = unlabel(session, &table, meta).await {
            let refreshed = refresh(session, &table, meta).await;
            tracing::debug!(%error, ?refreshed, object = %meta.key(), "a wrong slot label stays");
            self.strays.lock().push(&table, &uid, object, RETRY);
        }
        true
    }

    /// Gives one of our objects the label that the new layout calls for. Says whether a request was sent.
    async fn correct(&self, session: &Session, chore: Chore<ObjectKey>, started: Timestamp) -> bool {
        let (Chore { table, uid, object: key, .. }, authority) = (chore, &session.writer.authority);
        let Some(object) = table.read().store().get(&key).cloned() else { return false };
        let (meta, api) = (object.meta(), || api(session, &table, Priority::Idle));
        if !is_outdated(authority, &table.source, meta, ShardSet::ALL) {
            return false;
        }
        let slot = meta.locate(&table.source.kind, &authority.layout()).label().filter(|_| deserves_a_label(meta));
        let corrected = async {
            // This is an update like any other. A newer admission rule could rewrite the spec, and so restart pods.
            if table.source.kind.class() != Class::ControllerRevision
                && meta.creation_timestamp < Some(started.max(shoal_seams::now() - FRESH))
                && api().dry_run().patch(meta, labelling(&table, slot)).await?.meta.generation != meta.generation
            {
                return Ok(Correction::WouldChangeSpec);
            }
            api().patch(meta, labelling(&table, slot)).await.map(|_| Correction::Done)
        };
        match corrected.await {
            Ok(Correction::Done) => {
                metrics::LABEL_WRITES.with_label_values(&[if slot.is_some() { "correct" } else { "remove" }]).inc();
            }
            Ok(Correction::WouldChangeSpec) => {
                let message = "The split or merge of this namespace cannot finish, because admission would change this \
                    object's spec when its slot label is corrected. Update the object, or exempt it from that rule.";
                session.event(&table.source.kind, meta, EventType::Warning, "SlotLabelBlocked", message.into());
                self.blocked.lock().push(&table, &uid, key, RETRY_OF_BLOCKED);
            }
            Err(error) => {
                tracing::debug!(%error, object = %key, "a slot label was not corrected");
                self.outdated.lock().push(&table, &uid, key, RETRY);
            }
        }
        true
    }

    /// The backlogs of our own objects, the most pressing first.
    fn own(&self) -> impl Iterator<Item = &Mutex<Backlog<ObjectKey>>> {
        [&self.outdated, &self.blocked].into_iter()
    }

    async fn until_due(&self) {
        let stray = self.strays.lock().next_due();
        match self.own().filter_map(|backlog| backlog.lock().next_due()).chain(stray).min() {
            Some(due) => drop(timeout_at(due, self.arrived.notified()).await),
            None => self.arrived.notified().await,
        }
    }
}

/// Whether an object's label follows an earlier layout, and it falls to those of `shards` that we serve to correct that.
fn is_outdated(authority: &Authority, source: &Source, meta: &Meta, shards: ShardSet) -> bool {
    if !is_relabelling(authority, meta) {
        return false;
    }
    let (layout, served) = (authority.layout(), authority.served(ControllerId::ALL));
    source.is_stray(meta, &layout)
        && (shards & served.shards).contains(meta.locate(&source.kind, &layout).slot)
        && served.homes.contains(Slot::home(&meta.namespace))
}

fn is_relabelling(authority: &Authority, meta: &Meta) -> bool {
    authority.ask(|ownership| ownership.assignment().relabelling.contains(&meta.namespace))
}

/// Whether an object is here to stay, and is one that a workload's controller makes. Any other loses its label.
fn deserves_a_label(meta: &Meta) -> bool {
    !meta.is_terminating()
        && meta.controller().is_some_and(|owner| Class::of(owner.group(), &owner.kind) != Class::Other)
}

async fn unlabel(session: &Session, table: &Arc<Table>, meta: &Meta) -> Result {
    // A watch that has been reopened with a wider filter repeats labels that were corrected long ago.
    let current = api(session, table, Priority::Normal).get(&meta.key()).await?.filter(|it| it.meta.uid == meta.uid);
    match current {
        Some(current) if table.source.is_stray(&current.meta, &session.writer.authority.layout()) => {}
        Some(_) => return Ok(()),
        None => {
            table.step(Input::Removed(meta));
            return Ok(());
        }
    }
    // No watch of ours may show this object's newer versions, and removing the label is right for any of them.
    let any_version = Meta { resource_version: Version::NONE, ..meta.clone() };
    let unlabelled = match api(session, table, Priority::Normal).patch(&any_version, labelling(table, None)).await {
        Err(error) if error.is_not_found() => return Ok(()),
        result => result?,
    };
    if table.source.is_stray(&unlabelled.meta, &session.writer.authority.layout()) {
        return Err(Error::failed("admission has put it back"));
    }
    metrics::LABEL_WRITES.with_label_values(&["remove"]).inc();
    let message = "Removed a slot label that hid this object from the worker that serves it";
    session.event(&table.source.kind, meta, EventType::Warning, "WrongSlotLabel", message.into());
    Ok(())
}

/// Reads a stray that must stay one, since no watch of its owner shows what becomes of it.
async fn refresh(session: &Session, table: &Table, meta: &Meta) -> Result {
    let (source, key) = (&table.source, meta.key());
    if table.read().store().get(&key).is_none() {
        return Ok(());
    }
    let payload = session.read(&key.namespace, session.writer.client.fetch(&source.kind, source.wire, &key)).await?;
    match payload.as_ref().map(source.decode).transpose()?.filter(|current| current.meta().uid == meta.uid) {
        Some(current) if source.is_stray(current.meta(), &session.writer.authority.layout()) => {
            table.step(Input::Read(current))
        }
        Some(_) => {}
        None => table.step(Input::Removed(meta)),
    }
    Ok(())
}

fn api<'a>(session: &'a Session, table: &'a Arc<Table>, priority: Priority) -> Api<'a, Metadata> {
    Api::new(session, &table.source.kind, Some(table.clone())).with_priority(priority)
}

fn labelling(table: &Table, slot: Option<Slot>) -> Patch {
    let label = table.source.slot_label.as_deref().unwrap_or_default();
    Patch::Merge(json!({"metadata": {"labels": {label: slot.map(|slot| slot.to_string())}}}))
}
