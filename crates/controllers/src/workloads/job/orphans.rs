//! Removes the tracking finalizer from pods that no Job is going to count: their Job has finished or is gone, or they
//! have no controller.

use std::{sync::Arc, time::Duration};

use shoal_runtime::{
    Cache, Change, Context, Controller, Error, Key, Keys, Meta, ObjectKey, Registration, Resource, Result, Scope, Uid,
    kinds::{Job, Pod},
};
use shoal_sharding::{Class, Shard, Slot};

use super::{JobFilter, Jobs, metrics, state::is_tracked, untrack};

pub(super) fn register(filter: JobFilter) -> Registration {
    Registration::new(move |setup| {
        let jobs = setup.watch(move |change: Change<&Job>, keys| match change {
            // After a handoff the pods are replayed too, and queue their own keys.
            Change::Existing(_) => {}
            Change::Added(job) | Change::Updated { new: job, .. } if !filter.has_finished(job) => {}
            _ => keys.add(OrphanKey::of_job(change.latest().meta.key(), &change.latest().meta.uid, keys)),
        });
        let pods = setup.watch_with(&jobs, move |jobs, change: Change<&Pod>, keys| {
            metrics::pod_changed(change, || keys.serves(&OrphanKey::of_pod(&change.latest().meta, keys)));
            let Some(Pod { meta, .. }) = change.after().filter(|pod| is_tracked(pod)) else { return };
            match (meta.controller(), meta.controller_key(Job::KIND)) {
                (None, _) => keys.add(OrphanKey::uncontrolled(&meta.namespace)),
                (Some(owner), Some(key)) => {
                    if jobs.get(&key).is_none_or(|job| job.meta.uid != owner.uid || filter.has_finished(&job)) {
                        keys.add(OrphanKey::of_job(key, &owner.uid, keys));
                    }
                }
                // Another kind of controller has borrowed the finalizer, and it is theirs to remove.
                (Some(_), None) => {}
            }
        });
        Orphans { filter, jobs, pods }
    })
}

/// The pods of one Job, or those of a namespace that have no controller.
#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{key}")]
struct OrphanKey {
    key: ObjectKey,
    job: Option<Uid>,
    slot: Slot,
}

impl OrphanKey {
    fn of_job(key: ObjectKey, uid: &Uid, keys: &Keys<Self>) -> Self {
        Self { slot: keys.layout().workload_slot(Class::Job, &key.namespace, &key.name), key, job: Some(uid.clone()) }
    }

    fn of_pod(pod: &Meta, keys: &Keys<Self>) -> Self {
        match pod.controller().zip(pod.controller_key(Job::KIND)) {
            Some((owner, key)) => Self::of_job(key, &owner.uid, keys),
            None => Self::uncontrolled(&pod.namespace),
        }
    }

    fn uncontrolled(namespace: &str) -> Self {
        Self { key: ObjectKey::new(namespace, ""), job: None, slot: Slot::home(namespace) }
    }
}

impl Key for OrphanKey {
    fn object(&self) -> &ObjectKey {
        &self.key
    }

    fn shard(&self) -> Option<Shard> {
        Some(self.slot.into())
    }
}

struct Orphans {
    filter: JobFilter,
    jobs: Cache<Job>,
    pods: Cache<Pod>,
}

impl Controller<OrphanKey> for Orphans {
    const NAME: &'static str = "job-orphan-pod";
    const ACCOUNT: Option<&'static str> = Jobs::ACCOUNT;
    const SCOPE: Scope = Scope::Keyed(None);
    const LONGEST_RETRY: Duration = Duration::from_secs(60);

    async fn reconcile(&self, OrphanKey { key, job, .. }: &OrphanKey, cx: &Context) -> Result {
        let namespace = key.namespace.clone();
        let mut pods = match job {
            Some(uid) => self.pods.controlled_by(&Meta { namespace, uid: uid.clone(), ..Meta::default() }),
            None => self.pods.uncontrolled(&namespace),
        };
        pods.retain(|pod| is_tracked(pod));
        match job {
            Some(uid) if !pods.is_empty() && !self.has_let_go(key, uid, cx).await? => Ok(()),
            _ => untrack(cx, &pods.iter().map(Arc::as_ref).collect::<Vec<_>>()).await.1,
        }
    }
}

impl Orphans {
    async fn has_let_go(&self, key: &ObjectKey, uid: &Uid, cx: &Context) -> Result<bool> {
        if let Some(job) = self.jobs.get(key).filter(|job| job.meta.uid == *uid) {
            return Ok(self.filter.has_finished(&job));
        }
        // A pod can arrive before its Job, and without the finalizer its outcome would be lost.
        match cx.api::<Job>().get(key).await? {
            Some(job) if job.meta.uid == *uid => Err(Error::stale("the cache lacks a pod's Job")),
            _ => Ok(true),
        }
    }
}
