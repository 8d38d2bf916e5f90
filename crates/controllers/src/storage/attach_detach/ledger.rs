//! Where disks are attached, as the cluster-scoped objects tell it.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;
use shoal_runtime::{Cache, Change, Key, Keys, ObjectKey, Setup, Text, kinds::Node};

use super::plan::Mount;
use crate::kinds::{CsiDriver, PersistentVolume, VolumeAttachment, persistent_volume::Disk};

/// A kubelet's word that it leaves attaching to the manager.
const MANAGED: &str = "volumes.kubernetes.io/controller-managed-attach-detach";

/// An administrator's word that a node is shut down.
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// Queues the keys that answer for a disk.
type Wake<K> = fn(&Ledger, &Text, &Keys<K>);

#[derive(Clone)]
pub(super) struct Ledger {
    pub nodes: Cache<Node>,
    pub volumes: Cache<PersistentVolume>,
    attachments: Cache<VolumeAttachment>,
    drivers: Cache<CsiDriver>,
    /// A worker that did not see a Node's deletion takes its disks for unmounted, as stock does after a restart.
    abandoned: Arc<Mutex<Vec<Abandoned>>>,
}

/// A disk that was mounted when its Node was deleted. For one with no attachment, this is the only record of that.
struct Abandoned {
    disk: Text,
    node: Text,
}

pub(super) fn is_managed(node: &Node) -> bool {
    node.meta.annotations.contains(MANAGED)
}

pub(super) fn lists(node: &Node, disk: &str) -> bool {
    node.volumes_attached.iter().any(|entry| entry.name == disk)
}

fn is_out_of_service(node: &Node) -> bool {
    node.taints.iter().any(|taint| taint.key == OUT_OF_SERVICE)
}

fn mount_on(node: &Node, disk: &str) -> Mount {
    match node.volumes_in_use.iter().any(|name| name == disk) && !is_out_of_service(node) {
        false => Mount::None,
        true if node.is_ready() => Mount::Live,
        true => Mount::InDoubt,
    }
}

/// The key that a CSI volume's attachment has.
pub(super) fn attachment_key(disk: &str, node: &str) -> Option<ObjectKey> {
    Disk::csi_parts(disk).map(|(driver, handle)| VolumeAttachment::key(driver, handle, node))
}

impl Ledger {
    pub(super) fn watch<K: Key>(setup: &mut Setup<K>, wake: Wake<K>) -> Self {
        let this = Self {
            nodes: setup.cache(),
            volumes: setup.cache(),
            attachments: setup.cache(),
            drivers: setup.cache(),
            abandoned: Arc::default(),
        };
        let [for_nodes, for_volumes, for_attachments, for_drivers] = [(); 4].map(|()| this.clone());
        setup.watch(move |change: Change<&Node>, keys| {
            for_nodes.disks_affected_by(change).into_iter().for_each(|disk| wake(&for_nodes, disk, keys));
            for_nodes.disks_recovered_by(change).iter().for_each(|disk| wake(&for_nodes, disk, keys));
        });
        setup.watch(move |change: Change<&PersistentVolume>, keys| {
            change.versions().filter_map(PersistentVolume::disk).for_each(|disk| wake(&for_volumes, &disk.name, keys));
        });
        setup.watch(move |change: Change<&VolumeAttachment>, keys| {
            if let Some(disk) = for_attachments.disk_affected_by(change) {
                wake(&for_attachments, &disk, keys);
            }
        });
        setup.watch(move |change: Change<&CsiDriver>, keys| {
            if !matches!(change, Change::Existing(_)) {
                for_drivers.disks_of(&change.latest().meta.name).iter().for_each(|disk| wake(&for_drivers, disk, keys));
            }
        });
        this
    }

    fn disks_affected_by<'a>(&self, change: Change<&'a Node>) -> BTreeSet<&'a Text> {
        let listed = |node: &'a Node| node.volumes_attached.iter().map(|entry| &entry.name);
        let standing = |node: &Node| (node.is_ready(), is_out_of_service(node));
        let mut disks = BTreeSet::new();
        match change {
            Change::Updated { old, new } if standing(old) == standing(new) => {
                if old.volumes_attached != new.volumes_attached {
                    disks.extend(differences(listed(old), listed(new)));
                }
                if old.volumes_in_use != new.volumes_in_use {
                    disks.extend(differences(old.volumes_in_use.iter(), new.volumes_in_use.iter()));
                }
            }
            _ => disks.extend(change.versions().flat_map(|node| listed(node).chain(node.volumes_in_use.iter()))),
        }
        if let Change::Deleted(node) | Change::Vanished(node) = change {
            let mounted = node.volumes_in_use.iter().filter(|_| !is_out_of_service(node));
            let attached = mounted.filter(|disk| match Disk::csi_parts(disk) {
                Some(_) => self.attachment(disk, &node.meta.name).is_some(),
                None => lists(node, disk),
            });
            let abandoned: Vec<_> =
                attached.map(|disk| Abandoned { disk: disk.clone(), node: node.meta.name.clone() }).collect();
            self.abandoned.lock().extend(abandoned);
        }
        disks.retain(|disk| Disk::is_name(disk));
        disks
    }

    /// A Node that returns speaks for its own mounts again.
    fn disks_recovered_by(&self, change: Change<&Node>) -> Vec<Text> {
        let Change::Added(node) = change else { return Vec::new() };
        self.abandoned.lock().extract_if(.., |it| it.node == node.meta.name).map(|it| it.disk).collect()
    }

    pub(super) fn is_abandoned(&self, disk: &str, node: &str) -> bool {
        self.abandoned.lock().iter().any(|it| it.disk == disk && it.node == node)
    }

    /// Gives up waiting for a deleted Node to unmount a disk.
    pub(super) fn write_off(&self, disk: &str, node: &str) {
        self.abandoned.lock().retain(|it| it.disk != disk || it.node != node);
    }

    fn disk_affected_by(&self, change: Change<&VolumeAttachment>) -> Option<Text> {
        let attachment = change.latest();
        if change.after().is_none() {
            self.abandoned.lock().retain(|it| attachment_key(&it.disk, &it.node) != Some(attachment.meta.key()));
        }
        if let Change::Updated { old, new } = change
            && (&old.status, old.meta.is_terminating()) == (&new.status, new.meta.is_terminating())
        {
            return None;
        }
        let volume = ObjectKey::cluster_scoped(attachment.spec.source.persistent_volume_name.clone());
        Some(self.volumes.get(&volume)?.disk()?.name.clone())
    }

    fn disks_of(&self, driver: &str) -> Vec<Text> {
        let volumes = self.volumes.all();
        let disks = volumes.iter().filter_map(|volume| Some(&volume.disk()?.name));
        disks.filter(|disk| Disk::csi_parts(disk).is_some_and(|(its, _)| its == driver)).cloned().collect()
    }

    /// The namespaces whose home slots answer for a disk. The claims there may be gone, and the namespaces too.
    pub(super) fn namespaces_claiming(&self, disk: &str) -> impl Iterator<Item = Text> + use<> {
        let volumes = self.volumes.indexed(PersistentVolume::on_disk(disk)).into_iter();
        volumes.filter_map(|volume| Some(volume.spec.claim_ref.as_ref()?.namespace.clone())).filter(|it| !it.is_empty())
    }

    pub(super) fn is_unclaimed(&self, disk: &str) -> bool {
        self.namespaces_claiming(disk).next().is_none()
    }

    /// The CSIDriver that says that a disk is mounted without being attached.
    pub(super) fn waiver(&self, disk: &str) -> Option<Arc<CsiDriver>> {
        let (driver, _) = Disk::csi_parts(disk)?;
        self.drivers.get(&ObjectKey::cluster_scoped(driver)).filter(|driver| !driver.spec.attach_required)
    }

    pub(super) fn node(&self, name: &Text) -> Option<Arc<Node>> {
        self.nodes.get(&ObjectKey::cluster_scoped(name.clone()))
    }

    /// An attachment under any other name is somebody else's.
    pub(super) fn attachment(&self, disk: &str, node: &str) -> Option<Arc<VolumeAttachment>> {
        self.attachments.get(&attachment_key(disk, node)?)
    }

    /// The nodes that list a disk, or may have an attachment of it.
    pub(super) fn whereabouts(&self, disk: &str) -> Vec<Text> {
        let volumes = self.volumes.indexed(PersistentVolume::on_disk(disk));
        let attachments =
            volumes.iter().flat_map(|it| self.attachments.indexed(VolumeAttachment::of_volume(&it.meta.name)));
        let listing = self.nodes.indexed(Node::listing_volume(disk)).into_iter().map(|node| node.meta.name.clone());
        let mut nodes: Vec<_> =
            listing.chain(attachments.map(|attachment| attachment.spec.node_name.clone())).collect();
        nodes.extend(self.abandoned.lock().iter().filter(|it| it.disk == disk).map(|it| it.node.clone()));
        nodes
    }

    /// `node` is the Node called `name`, if there is one.
    pub(super) fn mount(&self, disk: &str, name: &str, node: Option<&Node>) -> Mount {
        match node {
            Some(node) => mount_on(node, disk),
            None if self.is_abandoned(disk, name) => Mount::InDoubt,
            None => Mount::None,
        }
    }
}

fn differences<'a>(old: impl Iterator<Item = &'a Text>, new: impl Iterator<Item = &'a Text>) -> BTreeSet<&'a Text> {
    &old.collect::<BTreeSet<_>>() ^ &new.collect()
}

#[cfg(test)]
mod tests {
    use shoal_runtime::{Condition, kinds::Taint};

    use super::*;

    #[test]
    fn a_mount_is_in_doubt_on_an_unready_node_and_void_on_one_out_of_service() {
        let mount = |(disk, ready, taint): (&str, bool, &str)| {
            let node = Node {
                volumes_in_use: [Text::from("used")].into(),
                conditions: vec![Condition { name: "Ready".into(), status: ready.into(), ..Condition::default() }],
                taints: vec![Taint { key: taint.into(), ..Taint::default() }],
                ..Node::default()
            };
            mount_on(&node, disk)
        };
        let cases = [("used", true, ""), ("used", false, ""), ("used", true, OUT_OF_SERVICE), ("idle", false, "")];
        assert_eq!(cases.map(mount), [Mount::Live, Mount::InDoubt, Mount::None, Mount::None]);
    }
}
