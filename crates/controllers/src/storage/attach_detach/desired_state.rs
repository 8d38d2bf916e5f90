//! Which of this worker's pods want which disks.

use std::sync::Arc;

use serde::Serialize;
use shoal_runtime::{
    Cache, Change, Keys, ObjectKey, Setup, Text,
    kinds::{CsiDriver, InlineDisk, InlineVolumeSpec, Node, PersistentVolume, PersistentVolumeClaim, Pod},
};

use super::actual_state::is_managed;
use crate::{
    pods::{SlotKey, has_moved, slot_of},
    storage::{beside, claim_of, has_stopped, uses_claim},
};

/// A pod that wants a disk.
pub(super) struct DiskUser {
    pub pod: Arc<Pod>,
    /// The name of the PersistentVolume, or of the pod's inline volume.
    pub volume: Text,
    /// Set for an inline cloud disk.
    pub inline_spec: Option<Box<InlineVolumeSpec>>,
    pub exclusive: bool,
}

/// How a VolumeAttachment tells its driver of the disk.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Source<'a> {
    PersistentVolumeName(&'a Text),
    InlineVolumeSpec(&'a InlineVolumeSpec),
}

impl DiskUser {
    pub(super) fn source(&self) -> Source<'_> {
        self.inline_spec.as_deref().map_or(Source::PersistentVolumeName(&self.volume), Source::InlineVolumeSpec)
    }
}

#[derive(Clone)]
pub(super) struct DesiredState {
    pods: Cache<Pod>,
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
}

/// The node on which a pod wants its disks.
pub(super) fn scheduled_node(pod: &Pod) -> Option<&Text> {
    Some(&pod.node_name).filter(|node| !node.is_empty() && !has_stopped(pod))
}

impl DesiredState {
    pub(super) fn watch(setup: &mut Setup<SlotKey>, volumes: Cache<PersistentVolume>) -> Self {
        let this = Self { pods: setup.cache(), claims: setup.cache(), volumes };
        setup.watch_with(&this, |this, change: Change<&Pod>, keys| {
            if change.before().and_then(scheduled_node) != change.after().and_then(scheduled_node)
                || has_moved(change, keys.layout())
            {
                this.wake_for_pod(change.latest(), keys);
            }
        });
        setup.watch_with(&this, |this, change: Change<&PersistentVolumeClaim>, keys| {
            if change.before().map(|old| old.status.phase) != change.after().map(|new| new.status.phase) {
                this.wake_for_claim(&change.latest().meta.key(), keys);
            }
        });
        setup.watch_with(&this, |this, change: Change<&Node>, keys| {
            let matters = match change {
                Change::Added(_) => true,
                Change::Updated { old, new } => is_managed(old) != is_managed(new),
                Change::Existing(_) | Change::Deleted(_) | Change::Vanished(_) => false,
            };
            if matters {
                let pods = this.pods.indexed(Pod::on_node(&change.latest().meta.name));
                pods.iter().for_each(|pod| this.wake_for_pod(pod, keys));
            }
        });
        setup.watch_with(&this, |this, change: Change<&CsiDriver>, keys| {
            // Whether a driver attaches at all is fixed for as long as its CSIDriver exists.
            if !matches!(change, Change::Existing(_) | Change::Updated { .. }) {
                this.pods.all().iter().for_each(|pod| wake_for_inline_disks(pod, keys));
            }
        });
        this
    }

    fn wake_for_pod(&self, pod: &Pod, keys: &Keys<SlotKey>) {
        wake_for_inline_disks(pod, keys);
        pod.volume_claims().for_each(|claim| self.wake_for_claim(&beside(&pod.meta, &claim), keys));
    }

    fn wake_for_claim(&self, claim: &ObjectKey, keys: &Keys<SlotKey>) {
        let volumes = self.volumes.indexed(PersistentVolume::naming_claim(claim));
        let disks = volumes.iter().filter_map(|volume| volume.disk());
        keys.add_all(disks.map(|disk| SlotKey::at_home(ObjectKey::new(claim.namespace.clone(), disk.name.clone()))));
    }

    /// The pods of a key's namespace that want its disk.
    pub(super) fn users(&self, ObjectKey { namespace, name: disk }: &ObjectKey) -> Vec<DiskUser> {
        let mut users = Vec::new();
        for volume in self.volumes.indexed(PersistentVolume::on_disk(disk)) {
            let claim = claim_of(&volume, &self.claims).filter(|claim| claim.meta.namespace == *namespace);
            let Some(claim) = claim else { continue };
            let exclusive = volume.disk().is_some_and(|disk| disk.exclusive);
            let pods = self.pods.indexed(Pod::using_volume_claim(namespace, &claim.meta.name));
            let user = |pod: Arc<Pod>| DiskUser { pod, volume: volume.meta.name.clone(), inline_spec: None, exclusive };
            users.extend(pods.into_iter().filter(|pod| uses_claim(pod, &claim.meta)).map(user));
        }
        for pod in self.pods.indexed(Pod::using_disk(disk)).iter().filter(|pod| pod.meta.namespace == *namespace) {
            let user = |(volume, InlineDisk { spec, .. }): (&Text, &InlineDisk)| DiskUser {
                pod: pod.clone(),
                volume: volume.clone(),
                inline_spec: spec.clone(),
                exclusive: spec.as_ref().is_some_and(|spec| spec.is_exclusive()),
            };
            users.extend(pod.inline_disks().find(|(_, it)| it.name == *disk).map(user));
        }
        users.retain(|user| scheduled_node(&user.pod).is_some());
        users
    }
}

fn wake_for_inline_disks(pod: &Pod, keys: &Keys<SlotKey>) {
    keys.add_all(pod.inline_disks().map(|(_, disk)| inline_key(pod, &disk.name, keys)));
}

/// The key that attaches a pod's inline disk.
pub(super) fn inline_key(pod: &Pod, disk: &Text, keys: &Keys<SlotKey>) -> SlotKey {
    SlotKey { object: beside(&pod.meta, disk), slot: slot_of(pod, keys.layout()) }
}
