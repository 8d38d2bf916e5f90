//! Tells a claim with delayed binding which pods it is waiting for. This runs where the pods are cached, so that the
//! binder's role needs none.

use std::time::Duration;

use shoal_runtime::{
    Cache, Change, Context, Controller, EventType, ObjectKey, Registration, Resource, Result, Scope,
    kinds::{PersistentVolumeClaim, Pod, StorageClass},
};

use super::{
    ACCOUNT, COMPONENT, Inventory,
    claim::{Decision, judge},
};
use crate::storage::{beside, has_stopped};

pub(super) fn register(reminder: Duration) -> Registration {
    Registration::new(move |setup| {
        setup.widen_for(PersistentVolumeClaim::is_looking);
        let claims = setup.watch_primary_if(|change| change.after().is_some_and(PersistentVolumeClaim::is_looking));
        let inventory = Inventory { claims, volumes: setup.cache(), classes: setup.cache() };
        setup.watch_with(&inventory, |inventory, change: Change<&StorageClass>, keys| {
            keys.add_all(inventory.claims_concerned(change.latest()))
        });
        let pods = setup.watch(|change: Change<&Pod>, keys| {
            if let Change::Added(pod) = change {
                keys.add_all(pod.volume_claims().map(|claim| beside(&pod.meta, &claim)));
            }
        });
        Consumers { inventory, pods, reminder }
    })
}

struct Consumers {
    inventory: Inventory,
    pods: Cache<Pod>,
    reminder: Duration,
}

impl Controller for Consumers {
    const NAME: &'static str = "persistentvolume-binder-consumers";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const COMPONENT: &'static str = COMPONENT;
    const SCOPE: Scope = Scope::Home;
    /// Stock's period.
    const LONGEST_RETRY: Duration = Duration::from_secs(15);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(claim) = self.inventory.claims.get(key) else { return Ok(()) };
        if !matches!(judge(&claim, &self.inventory.candidates(&claim)), Decision::AwaitConsumer) {
            return Ok(());
        }
        let pods = self.pods.indexed(Pod::using_volume_claim(&key.namespace, &key.name));
        let unscheduled = pods.iter().filter(|pod| pod.node_name.is_empty() && !has_stopped(pod));
        let mut names: Vec<_> = unscheduled.map(|pod| pod.meta.name.as_str()).collect();
        names.sort_unstable();
        let (reason, message) = match names[..] {
            [] => ("WaitForFirstConsumer", "waiting for first consumer to be created before binding".to_owned()),
            [pod] => ("WaitForPodScheduled", format!("waiting for pod {pod} to be scheduled")),
            _ => ("WaitForPodScheduled", format!("waiting for pods {} to be scheduled", names.join(","))),
        };
        cx.event(PersistentVolumeClaim::KIND, &claim.meta, EventType::Normal, reason, message);
        cx.wake_after(self.reminder);
        Ok(())
    }
}
