//! Tells a pod that has yet to start of its FlexVolumes, which stock might attach and shoal does not.

use shoal_runtime::{
    Cache, Change, Context, Controller, EventType, Registration, Resource, Result, Scope, Text,
    kinds::{InlineSource, PersistentVolume, PersistentVolumeClaim, Phase, Pod, persistent_volume::Backend},
};

use super::{ACCOUNT, desired_state::scheduled_node};
use crate::{
    pods::SlotKey,
    storage::{beside, volume_of},
};

pub(super) fn register() -> Registration {
    Registration::new(|setup| FlexVolumeWarnings {
        claims: setup.cache(),
        volumes: setup.cache(),
        pods: setup.watch(|change: Change<&Pod>, keys| {
            let arrived = change.after().filter(|pod| is_starting(pod) && !change.before().is_some_and(is_starting));
            keys.add_all(arrived.map(|pod| SlotKey::of_pod(pod, keys.layout())));
        }),
    })
}

struct FlexVolumeWarnings {
    pods: Cache<Pod>,
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
}

fn is_starting(pod: &Pod) -> bool {
    let has_volumes = !(pod.claim_volumes.is_empty() && pod.inline_volumes.is_empty());
    has_volumes && pod.phase == Phase::Pending && scheduled_node(pod).is_some()
}

impl Controller<SlotKey> for FlexVolumeWarnings {
    const NAME: &'static str = "persistentvolume-attach-detach-limits";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const SCOPE: Scope = Scope::Keyed(None);

    async fn reconcile(&self, SlotKey { object: key, .. }: &SlotKey, cx: &Context) -> Result {
        let Some(pod) = self.pods.get(key) else { return Ok(()) };
        let warn = |volume: &Text| {
            let message =
                format!("shoal runs no FlexVolume driver, so it cannot attach volume \"{volume}\" if that needs one");
            cx.event(Pod::KIND, &pod.meta, EventType::Warning, "UnsupportedVolume", message);
        };
        pod.inline_volumes.iter().filter(|it| it.source == InlineSource::Flex).for_each(|volume| warn(&volume.name));
        let claims = pod.volume_claims().filter_map(|claim| self.claims.get(&beside(&pod.meta, &claim)));
        let volumes = claims.filter_map(|claim| volume_of(&claim, &self.volumes));
        volumes.filter(|volume| volume.backend == Backend::Flex).for_each(|volume| warn(&volume.meta.name));
        Ok(())
    }
}
