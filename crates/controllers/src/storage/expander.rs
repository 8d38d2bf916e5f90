//! Tells a claim that has outgrown its volume who is to expand it. The work is always a CSI resizer's.

use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, Error, EventType, ObjectKey, Patch, Registration, Resource, Result, Scope,
    kinds::{
        PersistentVolume, PersistentVolumeClaim,
        persistent_volume::{Backend, Disk},
        persistent_volume_claim::ClaimPhase,
    },
};

use super::volume_of;

/// Names the driver whose resizer is to expand a volume of an in-tree kind.
const RESIZER: &str = "volume.kubernetes.io/storage-resizer";

pub(crate) fn register() -> Registration {
    Registration::new(|setup| Expander {
        volumes: setup.cache(),
        claims: setup.watch(|change: Change<&PersistentVolumeClaim>, keys| {
            // The resizer's progress updates to the claim need no new reconcile.
            let asked_before =
                change.before().filter(|old| wants_more(old)).map(|old| old.spec.resources.requests.storage);
            let is_news = |new: &&PersistentVolumeClaim| asked_before < Some(new.spec.resources.requests.storage);
            keys.add_all(change.after().filter(|new| wants_more(new)).filter(is_news).map(|new| new.meta.key()));
        }),
    })
}

struct Expander {
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
}

fn wants_more(claim: &PersistentVolumeClaim) -> bool {
    claim.status.phase == ClaimPhase::Bound && claim.spec.resources.requests.storage > claim.status.capacity.storage
}

impl Controller for Expander {
    const NAME: &'static str = "persistentvolume-expander";
    const ACCOUNT: Option<&'static str> = Some("expand-controller");
    const COMPONENT: &'static str = "volume_expand";
    const SCOPE: Scope = Scope::Home;

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(claim) = self.claims.get(key).filter(|claim| wants_more(claim)) else { return Ok(()) };
        let volume = volume_of(&claim, &self.volumes).ok_or_else(|| Error::stale("the claim's volume is not known"))?;
        let (event_type, reason, message) = match &volume.backend {
            Backend::Disk(Disk { migration: Some(migration), .. }) => {
                if claim.meta.annotations.get(RESIZER) != Some(migration.driver) {
                    let patch = Patch::Merge(json!({"metadata": {"annotations": {RESIZER: migration.driver}}}));
                    cx.api::<PersistentVolumeClaim>().patch_status(&claim.meta, patch).await?;
                }
                let plugin = migration.plugin;
                let message =
                    format!("CSI migration enabled for {plugin}; waiting for external resizer to expand the pvc");
                (EventType::Normal, "ExternalExpanding", message)
            }
            Backend::Flex => {
                let message = "shoal runs no FlexVolume driver, so it cannot expand this volume";
                (EventType::Warning, "VolumeResizeFailed", message.to_owned())
            }
            _ => {
                let message = "waiting for an external controller to expand this PVC";
                (EventType::Normal, "ExternalExpanding", message.to_owned())
            }
        };
        cx.event(PersistentVolumeClaim::KIND, &claim.meta, event_type, reason, message);
        Ok(())
    }
}
