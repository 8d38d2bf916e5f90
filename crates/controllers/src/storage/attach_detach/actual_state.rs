//! Where disks are attached, as the cluster-scoped objects tell it.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;
use shoal_runtime::{
    Cache, Change, Key, Keys, ObjectKey, Resource, Setup, Text,
    kinds::{CsiDriver, Node, PersistentVolume, VolumeAttachment, persistent_volume::Disk},
};

use super::plan::Mount;

/// A kubelet sets this when it leaves attaching to the controller.
const MANAGED: &str = "volumes.kubernetes.io/controller-managed-attach-detach";

/// An administrator sets this taint on a node that is shut down.
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

#[derive(Clone)]
pub(super) struct ActualState {
    pub nodes: Cache<Node>,
    pub volumes: Cache<PersistentVolume>,
    pub attachments: Cache<VolumeAttachment>,
    drivers: Cache<CsiDriver>,
    /// A worker that did not see a Node's deletion takes its disks for unmounted, as stock does after a restart.
    ///
    /// Triggers write these, so they are tied to no grant. None is evidence for a detach: one only delays it, or points
    /// at an attachment that is cached now. A Node that exists, as after a restore, overrules them.
    orphans: Arc<Mutex<Vec<Orphan>>>,
}

/// A disk on a node, whose Node or PersistentVolume has been deleted. An attachment does not name its disk, so nothing
/// else may lead from one to the other.
struct Orphan {
    disk: Text,
    node: Text,
    /// Whether it was mounted when the Node was deleted.
    mounted: bool,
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

pub(super) fn is_of(attachment: &VolumeAttachment, disk: &str) -> bool {
    attachment_key(disk, &attachment.spec.node_name).is_some_and(|key| key.name == attachment.meta.name)
}

impl ActualState {
    /// `wake` queues the keys that reconcile a disk.
    pub(super) fn watch<K: Key>(
        setup: &mut Setup<K>,
        wake: impl Fn(&Self, &Text, &Keys<K>) + Clone + Send + Sync + 'static,
    ) -> Self {
        let this = Self {
            nodes: setup.cache(),
            volumes: setup.cache(),
            attachments: setup.cache(),
            drivers: setup.cache(),
            orphans: Arc::default(),
        };
        this.follow(setup, wake.clone(), Self::on_node);
        this.follow(setup, wake.clone(), Self::on_volume);
        this.follow(setup, wake.clone(), Self::on_attachment);
        this.follow(setup, wake, Self::on_driver);
        this
    }

    /// `affected` takes in a change, and returns the disks that it concerns.
    fn follow<K: Key, R: Resource>(
        &self,
        setup: &mut Setup<K>,
        wake: impl Fn(&Self, &Text, &Keys<K>) + Send + Sync + 'static,
        affected: fn(&Self, Change<&R>) -> Vec<Text>,
    ) {
        setup.watch_with(self, move |this, change: Change<&R>, keys| {
            affected(this, change).iter().for_each(|disk| wake(this, disk, keys));
        });
    }

    fn on_node(&self, change: Change<&Node>) -> Vec<Text> {
        let mut disks: Vec<_> = disks_affected_by(change).into_iter().cloned().collect();
        let node = change.latest();
        if change.after().is_none() {
            let orphan = |disk: &Text| {
                let mounted = mount_on(node, disk) != Mount::None;
                let is_attached = match Disk::csi_parts(disk) {
                    Some(_) => self.attachment(disk, &node.meta.name).is_some(),
                    None => mounted && lists(node, disk),
                };
                is_attached.then(|| Orphan { disk: disk.clone(), node: node.meta.name.clone(), mounted })
            };
            let orphans: Vec<_> = disks.iter().filter_map(orphan).collect();
            self.orphans.lock().extend(orphans);
            return disks;
        }
        // A Node that is created again reports its own mounts. If another Node newly lists the disk, the worker that
        // owns the disk has already stopped waiting for the unmount.
        let is_newly_listed = |disk: &str| lists(node, disk) && change.before().is_some_and(|old| !lists(old, disk));
        self.orphans.lock().retain_mut(|it| {
            let has_returned = it.node == node.meta.name;
            if has_returned && std::mem::take(&mut it.mounted) {
                disks.push(it.disk.clone());
            }
            Disk::csi_parts(&it.disk).is_some() || !(has_returned || is_newly_listed(&it.disk))
        });
        disks
    }

    fn on_volume(&self, change: Change<&PersistentVolume>) -> Vec<Text> {
        if let (Some(disk), None) = (change.latest().disk(), change.after()) {
            let attachments = self.attachments.indexed(VolumeAttachment::of_volume(&change.latest().meta.name));
            let nodes = attachments.iter().filter(|it| is_of(it, &disk.name)).map(|it| it.spec.node_name.clone());
            self.orphans.lock().extend(nodes.map(|node| Orphan { disk: disk.name.clone(), node, mounted: false }));
        }
        change.versions().filter_map(PersistentVolume::disk).map(|disk| disk.name.clone()).collect()
    }

    fn on_attachment(&self, change: Change<&VolumeAttachment>) -> Vec<Text> {
        if let Change::Updated { old, new } = change
            && (&old.status, old.meta.is_terminating()) == (&new.status, new.meta.is_terminating())
        {
            return Vec::new();
        }
        let (attachment, is_gone) = (change.latest(), change.after().is_none());
        let volume =
            self.volumes.get(&ObjectKey::cluster_scoped(attachment.spec.source.persistent_volume_name.clone()));
        let is_its = |it: &Orphan| it.node == attachment.spec.node_name && is_of(attachment, &it.disk);
        let disk = (self.orphans.lock().iter().find(|it| is_its(it)).map(|it| it.disk.clone()))
            .or_else(|| attachment.inline_disk())
            .or_else(|| Some(volume?.disk()?.name.clone()));
        if is_gone {
            self.orphans.lock().retain(|it| !is_its(it));
        }
        match disk {
            Some(disk) => vec![disk],
            // Its name can be checked against a disk, but not read back. A pod may have been waiting for it to go.
            None if is_gone => {
                self.disks_of(&attachment.spec.attacher).into_iter().filter(|disk| is_of(attachment, disk)).collect()
            }
            None => Vec::new(),
        }
    }

    fn on_driver(&self, change: Change<&CsiDriver>) -> Vec<Text> {
        match change {
            Change::Existing(_) => Vec::new(),
            _ => self.disks_of(&change.latest().meta.name),
        }
    }

    /// Whether the disk was mounted when the Node was deleted.
    pub(super) fn is_abandoned(&self, disk: &str, node: &str) -> bool {
        self.orphans.lock().iter().any(|it| it.mounted && it.disk == disk && it.node == node)
    }

    /// Gives up waiting for a deleted Node to unmount a disk.
    pub(super) fn write_off(&self, disk: &str, node: &str) {
        self.orphans.lock().retain(|it| it.disk != disk || it.node != node);
    }

    fn disks_of(&self, driver: &str) -> Vec<Text> {
        let volumes = self.volumes.all();
        let disks = volumes.iter().filter_map(|volume| Some(&volume.disk()?.name));
        disks.filter(|disk| Disk::csi_parts(disk).is_some_and(|(its, _)| its == driver)).cloned().collect()
    }

    /// The namespaces whose home slots reconcile a disk. The claims there may be gone, and the namespaces too.
    pub(super) fn namespaces_claiming(&self, disk: &str) -> impl Iterator<Item = Text> + use<> {
        let volumes = self.volumes.indexed(PersistentVolume::on_disk(disk)).into_iter();
        volumes.filter_map(|volume| Some(volume.spec.claim_ref.as_ref()?.namespace.clone())).filter(|it| !it.is_empty())
    }

    pub(super) fn is_unclaimed(&self, disk: &str) -> bool {
        self.namespaces_claiming(disk).next().is_none()
    }

    /// The CSIDriver that says that a disk is mounted without being attached.
    pub(super) fn attachless_driver(&self, disk: &str) -> Option<Arc<CsiDriver>> {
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
    pub(super) fn nodes_with(&self, disk: &str) -> Vec<Text> {
        let volumes = self.volumes.indexed(PersistentVolume::on_disk(disk));
        let terms = volumes.iter().map(|volume| VolumeAttachment::of_volume(&volume.meta.name));
        let attachments =
            terms.chain([VolumeAttachment::of_inline_disk(disk)]).flat_map(|term| self.attachments.indexed(term));
        let listing = self.nodes.indexed(Node::listing_volume(disk)).into_iter().map(|node| node.meta.name.clone());
        let mut nodes: Vec<_> =
            listing.chain(attachments.map(|attachment| attachment.spec.node_name.clone())).collect();
        nodes.extend(self.orphans.lock().iter().filter(|it| it.disk == disk).map(|it| it.node.clone()));
        nodes
    }

    /// The nodes that a disk's driver has yet to detach it from, even if its PersistentVolume went before this worker
    /// came. That takes a hash for each of the driver's leaving attachments.
    pub(super) fn leaving(&self, disk: &str) -> Vec<Text> {
        let Some((driver, _)) = Disk::csi_parts(disk) else { return Vec::new() };
        let leaving = self.attachments.indexed(VolumeAttachment::leaving(driver));
        leaving.iter().filter(|it| is_of(it, disk)).map(|it| it.spec.node_name.clone()).collect()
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

fn disks_affected_by<'a>(change: Change<&'a Node>) -> BTreeSet<&'a Text> {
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
    disks.retain(|disk| Disk::is_name(disk));
    disks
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
