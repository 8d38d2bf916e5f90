//! Keeps the slot labels true: stamps objects that lack one, and removes one that hides an object from its owner.
//!
//! Labels are only an index, so all of this is done in idle time, at a limited rate, and may fail.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use shoal_sharding::{Layout, ShardSet, Slot};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout_at},
};

use super::{Actor, Api, EventType, Patch, Priority, Session};
use crate::{
    Error, Meta, Object, ObjectKey, Result, Uid, Version,
    cache::{Source, Stored, Table},
    engine::Env,
    kinds::Metadata,
    metrics,
};

/// A new object is left alone for this long, so that its stamp does not collide with its creator's next write.
const SETTLING: Duration = Duration::from_secs(5);

/// Fifty a second costs the server about a tenth of a core, and labels 100,000 pods on four workers in ten minutes.
const INTERVAL: Duration = Duration::from_millis(20);

/// An object that is younger than this, and than the worker, has been through the admission rules that are in force.
const FRESH: Duration = Duration::from_secs(600);

/// How long a stray waits after its label could not be removed.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Labeler {
    strays: Mutex<Backlog<Stored>>,
    unstamped: Mutex<Backlog<ObjectKey>>,
    arrived: Notify,
}

/// Objects in the order in which they are due, each once.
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

impl<T> Default for Backlog<T> {
    fn default() -> Self {
        Self { chores: VecDeque::new(), queued: HashSet::new() }
    }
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
    /// Has the objects of `table` stamped as they appear.
    pub(crate) fn attach(env: &Arc<Env>, table: &Arc<Table>) {
        let (env, weak_table) = (Arc::downgrade(env), Arc::downgrade(table));
        table.add_trigger(Arc::new(move |table, change, shards| {
            if let Some(object) =
                change.clone().after().filter(|object| table.source.claimed_slot(object.meta()).is_none())
                && let Some((env, table)) = env.upgrade().zip(weak_table.upgrade())
                && wanted_stamp(&table.source, &*object, &env.authority.layout(), shards & env.authority.serving())
                    .is_some()
            {
                env.labeler.unstamped.lock().push(&table, &object.meta().uid, object.meta().key(), SETTLING);
                env.labeler.arrived.notify_one();
            }
        }));
    }

    /// Looks at the label of an object that has arrived, ours or not. Its owner may be unable to see it.
    pub(crate) fn inspect(&self, table: &Arc<Table>, object: &Stored, layout: &Layout) {
        if table.source.is_stray(object.meta(), layout) {
            self.strays.lock().push(table, &object.meta().uid, object.clone(), Duration::ZERO);
            self.arrived.notify_one();
        }
    }

    pub(crate) async fn run(env: Arc<Env>) {
        let session = Session::new(env.clone(), Arc::new(Actor::new("shoal", None, None)), None);
        let (labeler, started) = (&env.labeler, Timestamp::now());
        loop {
            let next_write = Instant::now() + INTERVAL;
            let stray = labeler.strays.lock().pop_due();
            if let Some(Chore { table, uid, object, .. }) = stray {
                if let Err(error) = unlabel(&session, &table, object.meta()).await {
                    let refreshed = refresh(&session, &table, object.meta()).await;
                    tracing::debug!(%error, ?refreshed, object = %object.meta().key(), "a wrong slot label stays");
                    labeler.strays.lock().push(&table, &uid, object, RETRY);
                }
                sleep_until(next_write).await;
                continue;
            }
            let unstamped = labeler.unstamped.lock().pop_due();
            match unstamped {
                Some(chore) if stamp(&session, &chore, started).await => sleep_until(next_write).await,
                Some(_) => tokio::task::coop::consume_budget().await,
                None => labeler.until_due().await,
            }
        }
    }

    async fn until_due(&self) {
        let due = [self.strays.lock().next_due(), self.unstamped.lock().next_due()].into_iter().flatten().min();
        match due {
            Some(due) => drop(timeout_at(due, self.arrived.notified()).await),
            None => self.arrived.notified().await,
        }
    }
}

/// The label to give an object, if it has none and giving it one falls to `shards`.
fn wanted_stamp(source: &Source, object: &dyn Object, layout: &Layout, shards: ShardSet) -> Option<Slot> {
    let meta = object.meta();
    let eligible = object.accepts_stamp() && !meta.is_terminating() && source.claimed_slot(meta).is_none();
    meta.locate(&source.kind, layout).label().filter(|&slot| eligible && shards.contains(slot))
}

/// Says whether a request was sent. After a failure, the object's next change brings it back here.
async fn stamp(session: &Session, Chore { table, object: key, .. }: &Chore<ObjectKey>, started: Timestamp) -> bool {
    let authority = &session.env.authority;
    let Some(object) = table.read().store.get(key).cloned() else { return false };
    let Some(slot) = wanted_stamp(&table.source, &*object, &authority.layout(), authority.serving()) else {
        return false;
    };
    let (meta, api) = (object.meta(), || api(session, table, Priority::Idle));
    let stamped = async {
        // A stamp is an update like any other. A newer admission rule could rewrite the spec, and so restart pods.
        // A slice runs none, and its generation counts changes of labels too.
        if !table.source.kind.is("discovery.k8s.io", "endpointslices")
            && meta.creation_timestamp < Some(started.max(Timestamp::now() - FRESH))
            && api().dry_run().patch(meta, labelling(table, Some(slot))).await?.meta.generation != meta.generation
        {
            return Err(Error::failed("admission would change its spec"));
        }
        api().patch(meta, labelling(table, Some(slot))).await
    };
    match stamped.await {
        Ok(_) => metrics::LABEL_WRITES.with_label_values(&["stamp"]).inc(),
        Err(error) => tracing::debug!(%error, object = %key, "an object was not stamped"),
    }
    true
}

async fn unlabel(session: &Session, table: &Arc<Table>, meta: &Meta) -> Result {
    // No watch of ours may show this object's newer versions, and removing the label is right for any of them.
    let any_version = Meta { resource_version: Version::NONE, ..meta.clone() };
    let unlabelled = match api(session, table, Priority::Normal).patch(&any_version, labelling(table, None)).await {
        Err(error) if error.is_not_found() => return Ok(()),
        result => result?,
    };
    if table.source.is_stray(&unlabelled.meta, &session.env.authority.layout()) {
        return Err(Error::failed("admission has put it back"));
    }
    metrics::LABEL_WRITES.with_label_values(&["remove"]).inc();
    let message = "Removed a slot label that hid this object from the worker that serves it".to_owned();
    session.env.recorder.record(
        &session.actor,
        &table.source.kind,
        meta,
        EventType::Warning,
        "WrongSlotLabel",
        message,
    );
    Ok(())
}

/// Reads a stray that must stay one, since no watch of its owner shows what becomes of it.
async fn refresh(session: &Session, table: &Table, meta: &Meta) -> Result {
    let (source, key) = (&table.source, meta.key());
    if table.read().store.get(&key).is_none() {
        return Ok(());
    }
    let payload = session.read(&key.namespace, session.env.client.fetch(&source.kind, source.wire, &key)).await?;
    match payload.as_ref().map(source.decode).transpose()?.filter(|current| current.meta().uid == meta.uid) {
        Some(current) if source.is_stray(current.meta(), &session.env.authority.layout()) => table.adopt_stray(current),
        Some(_) => {}
        None => table.record_removal(meta),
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
