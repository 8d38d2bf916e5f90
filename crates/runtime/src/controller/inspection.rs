//! A look into a controller's queue and journal, for somebody who asks why nothing is happening.

use std::sync::Arc;

use shoal_seams::HashMap;
use shoal_sharding::{Layout, ShardSet};
use tokio::time::Instant;

use super::{Key, KeyState, PastReconcile, WithheldWrite, runner::Inbox};
use crate::{ObjectKey, authority::Authority};

/// The queue of a controller, or of one of its parts.
#[derive(Clone, Debug, Default)]
pub struct QueueReport {
    /// The name of its [`Registration`](crate::Registration).
    pub controller: &'static str,
    /// Its [`Controller::NAME`](crate::Controller::NAME).
    pub name: &'static str,
    /// How many keys are in line.
    pub waiting: u64,
    /// How many are being reconciled.
    pub running: u64,
    /// How many have failed, and not succeeded since.
    pub failing: u64,
    /// How many reconciles have ended.
    pub reconciles: u64,
    /// The keys that were asked for, if they are queued or were reconciled lately.
    pub keys: Vec<KeyReport>,
    /// What a shadow would write, the oldest first.
    pub withheld: Vec<WithheldWrite>,
}

/// One key of a queue.
#[derive(Clone, Debug)]
pub struct KeyReport {
    /// The object that it is about.
    pub object: ObjectKey,
    /// The key, as logs spell it.
    pub key: String,
    /// Where it is in the queue.
    pub state: KeyState,
    /// How often it has failed since it last succeeded.
    pub failures: u32,
    /// Its last reconcile.
    pub last: Option<PastReconcile>,
    /// The last one that failed.
    pub last_failure: Option<PastReconcile>,
}

type Look = dyn Fn(&[ObjectKey], &Authority) -> QueueReport + Send + Sync;

/// Reports on one inbox, whatever the type of its keys.
pub(crate) struct Inspector(Box<Look>);

impl Inspector {
    pub(super) fn new<K: Key>(controller: &'static str, name: &'static str, inbox: Arc<Inbox<K>>) -> Self {
        Self(Box::new(move |objects, authority| QueueReport {
            controller,
            name,
            ..look(&inbox, objects, authority.served(inbox.controller).shards, &authority.layout())
        }))
    }

    /// Keys of shards that are not served are left out: they are only waiting to be dropped.
    pub(crate) fn report(&self, objects: &[ObjectKey], authority: &Authority) -> QueueReport {
        (self.0)(objects, authority)
    }
}

fn look<K: Key>(inbox: &Inbox<K>, objects: &[ObjectKey], serving: ShardSet, layout: &Layout) -> QueueReport {
    let is_served = |key: &K| inbox.scope.shard(key, layout).is_some_and(|shard| serving.contains(shard));
    let (mut report, mut found) = (QueueReport::default(), HashMap::default());
    for (key, state, failures) in inbox.queue.lock().survey(Instant::now()).filter(|(key, ..)| is_served(key)) {
        report.waiting += u64::from(state == KeyState::Queued);
        report.running += u64::from(state == KeyState::Running);
        report.failing += u64::from(failures > 0);
        if objects.contains(key.object()) {
            found.insert(key.clone(), (state, failures));
        }
    }
    let journal = inbox.journal.lock();
    for key in journal.pages.keys().filter(|key| objects.contains(key.object()) && is_served(key)) {
        found.entry(key.clone()).or_insert((KeyState::Idle, 0));
    }
    let keys = found.into_iter().map(|(key, (state, failures))| {
        let page = journal.pages.get(&key);
        KeyReport {
            object: key.object().clone(),
            key: key.to_string(),
            state,
            failures,
            last: page.map(|page| page.last.clone()),
            last_failure: page.and_then(|page| page.last_failure().cloned()),
        }
    });
    let withheld = inbox.withheld.lock().oldest_first(is_served);
    QueueReport { reconciles: journal.reconciles, keys: keys.collect(), withheld, ..report }
}
