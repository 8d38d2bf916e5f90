//! Keeps a deleted PodGroup while a pod that has not finished is in it. Admission gives each group the finalizer.
//!
//! A key is a namespace, so that one live list of its pods clears all the groups that are waiting.

use std::time::Duration;

use futures::future::join_all;
use shoal_runtime::{
    Cache, Change, Context, Controller, ObjectKey, Query, Registration, Result, Scope,
    kinds::{Pod, pod_group::PodGroup},
};

use crate::requests::WithSpec;

const FINALIZER: &str = "scheduling.k8s.io/podgroup-protection";

/// How many groups one reconcile releases, all at once. The live list that cleared them is thus never old.
const BATCH: usize = 128;

/// A pod that only the live list showed may come and go with no trigger, if a watch is lost meanwhile.
const RECHECK: Duration = Duration::from_secs(10);

pub(crate) fn register() -> Registration {
    Registration::new(|setup| {
        setup.widen_for(is_waiting);
        let groups = setup.watch(|change: Change<&PodGroup>, keys| {
            if change.versions().any(is_waiting) {
                keys.add(ObjectKey::cluster_scoped(change.latest().meta.namespace.clone()));
            }
        });
        let pods = setup.watch_with(&groups, |groups, change: Change<&Pod>, keys| {
            if let Some(pod) = change.before().filter(|pod| !pod.pod_group.is_empty() && !pod.is_finished())
                && change.after().is_none_or(Pod::is_finished)
                && let Some(group) = groups.get(&ObjectKey::new(pod.meta.namespace.clone(), pod.pod_group.clone()))
                && is_waiting(&group)
            {
                keys.add(ObjectKey::cluster_scoped(pod.meta.namespace.clone()));
            }
        });
        PodGroupProtection { groups, pods }
    })
}

fn is_waiting(group: &PodGroup) -> bool {
    group.meta.is_terminating() && group.meta.has_finalizer(FINALIZER)
}

struct PodGroupProtection {
    groups: Cache<PodGroup>,
    pods: Cache<Pod>,
}

impl Controller for PodGroupProtection {
    const NAME: &'static str = "podgroup-protection";
    const ACCOUNT: Option<&'static str> = Some("podgroup-protection-controller");
    const SCOPE: Scope = Scope::Home;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let mut due = self.groups.in_namespace(&key.name);
        due.retain(|group| is_waiting(group) && !self.is_known_to_be_used(group));
        if due.is_empty() {
            return Ok(());
        }
        // A group that cannot be written must not keep the others out of every batch.
        cx.rng().shuffle(&mut due);
        due.truncate(BATCH);

        let fields = Some("status.phase!=Succeeded,status.phase!=Failed".into());
        let unfinished = cx.api::<Pod>().list(&Query { fields, ..Query::in_namespace(key.name.clone()) }).await?;
        let (used, unused): (Vec<_>, Vec<_>) =
            due.iter().partition(|group| unfinished.iter().any(|pod| pod.pod_group == group.meta.name));
        if !used.is_empty() {
            cx.wake_after(RECHECK);
        }
        let releases: Vec<_> = unused.into_iter().map(|group| release(group, cx)).collect();
        join_all(releases).await.into_iter().collect()
    }
}

impl PodGroupProtection {
    fn is_known_to_be_used(&self, group: &PodGroup) -> bool {
        self.pods.indexed(Pod::in_group(&group.meta.namespace, &group.meta.name)).iter().any(|pod| !pod.is_finished())
    }
}

/// Stock's role may update a group, but not patch it.
async fn release(group: &PodGroup, cx: &Context) -> Result {
    let mut meta = group.meta.clone();
    meta.finalizers.retain(|finalizer| finalizer != FINALIZER);
    cx.api::<PodGroup>().update(&meta, &WithSpec { spec: &group.spec }).await.map(drop)
}
