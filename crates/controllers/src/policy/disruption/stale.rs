//! Withdraws a pod's `DisruptionTarget` condition when the deletion that it announced never came.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use shoal_runtime::{Cache, Change, Context, Controller, Patch, Registration, Result, Scope, Setup, Truth, kinds::Pod};

use crate::pods::SlotKey;

const DISRUPTION_TARGET: &str = "DisruptionTarget";

/// Stock's time for the deletion to follow.
const STALE_AFTER: SignedDuration = SignedDuration::from_mins(2);

pub(super) fn register() -> Registration {
    Registration::new(|setup: &mut Setup<SlotKey>| StaleTargets {
        pods: setup.watch(|change: Change<&Pod>, keys| {
            keys.add_all(
                change.after().filter(|pod| stale_at(pod).is_some()).map(|pod| SlotKey::of_pod(pod, keys.layout())),
            );
        }),
    })
}

/// A kubelet may take any time to end a pod, so its own condition never goes stale.
fn stale_at(pod: &Pod) -> Option<Timestamp> {
    let condition = pod.condition(DISRUPTION_TARGET).filter(|_| pod.is_active())?;
    let applies = condition.status == Truth::True && condition.reason != "TerminationByKubelet";
    condition.since.unwrap_or_default().checked_add(STALE_AFTER).ok().filter(|_| applies)
}

struct StaleTargets {
    pods: Cache<Pod>,
}

impl Controller<SlotKey> for StaleTargets {
    const NAME: &'static str = "stale-pod-disruption";
    const ACCOUNT: Option<&'static str> = super::ACCOUNT;
    const SCOPE: Scope = Scope::Keyed(None);

    async fn reconcile(&self, SlotKey { object: key, .. }: &SlotKey, cx: &Context) -> Result {
        let Some((stale_at, pod)) = self.pods.get(key).and_then(|pod| Some((stale_at(&pod)?, pod))) else {
            return Ok(());
        };
        let now = shoal_seams::now();
        if now < stale_at {
            cx.wake_at(stale_at);
            return Ok(());
        }
        let withdrawn = json!({
            "type": DISRUPTION_TARGET, "status": "False", "lastTransitionTime": now,
            "reason": null, "message": null, "lastProbeTime": null, "observedGeneration": pod.meta.generation,
        });
        let patch = Patch::Strategic(json!({"status": {"conditions": [withdrawn]}}));
        cx.api::<Pod>().patch_status(&pod.meta, patch).await.map(drop)
    }
}
