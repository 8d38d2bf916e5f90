//! Finds out from the API server which pods on a node want a disk, whatever their namespaces and slot labels.

use shoal_runtime::{
    Cache, Context, ObjectKey, Query, Result, Text,
    kinds::{PersistentVolume, PersistentVolumeClaim, Pod, persistent_volume::VolumePhase},
};

use crate::storage::{beside, has_stopped};

pub(super) async fn find(disk: &Text, node: &str, volumes: &Cache<PersistentVolume>, cx: &Context) -> Result<Vec<Pod>> {
    let search = Search { disk, volumes, cx };
    let on_node = Query { fields: Some(format!("spec.nodeName={node}")), ..Query::default() };
    let mut holders = Vec::new();
    for pod in cx.api::<Pod>().list(&on_node).await? {
        if !has_stopped(&pod) && search.is_held_by(&pod).await? {
            holders.push(pod);
        }
    }
    Ok(holders)
}

struct Search<'a> {
    disk: &'a Text,
    volumes: &'a Cache<PersistentVolume>,
    cx: &'a Context,
}

impl Search<'_> {
    async fn is_held_by(&self, pod: &Pod) -> Result<bool> {
        if pod.inline_disks().any(|(_, disk)| disk.name == *self.disk) {
            return Ok(true);
        }
        for claim in pod.volume_claims().collect::<Vec<_>>() {
            if self.is_behind(&beside(&pod.meta, &claim)).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_for_disk(&self, volume: &PersistentVolume) -> bool {
        volume.disk().is_some_and(|disk| disk.name == *self.disk)
    }

    /// Whether the disk is behind a claim. The cache is believed only if it shows the claim bound to another disk.
    async fn is_behind(&self, claim: &ObjectKey) -> Result<bool> {
        let known = self.volumes.indexed(PersistentVolume::naming_claim(claim));
        let was_behind = known.iter().any(|volume| self.is_for_disk(volume));
        if !was_behind && known.iter().any(|volume| volume.status.phase == VolumePhase::Bound) {
            return Ok(false);
        }
        // A pod keeps its disk when the claim is deleted from under it.
        let Some(claim) = self.cx.api::<PersistentVolumeClaim>().get(claim).await? else { return Ok(was_behind) };
        if claim.spec.volume_name.is_empty() {
            return Ok(false);
        }
        let volume = ObjectKey::cluster_scoped(claim.spec.volume_name.clone());
        Ok(match self.cx.api::<PersistentVolume>().get(&volume).await? {
            Some(volume) => self.is_for_disk(&volume),
            // Likewise when the volume is. Any disk that has none may have been that one.
            None => claim.was_bound() && !self.volumes.has_indexed(PersistentVolume::on_disk(self.disk)),
        })
    }
}
