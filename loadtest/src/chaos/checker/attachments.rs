//! A volume is attached to one node at a time, and stays there while its pod does. Every volume is `ReadWriteOnce`.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};

use super::object::{Object, Objects};

pub const ATTACHMENT: &str = "VolumeAttachment";

/// A pod may come to a node between a manager's last look and its detach, and a real kubelet would not start it. This
/// is more than the longest timer, for which the detach may be tried.
const LONGEST_DETACH: SignedDuration = SignedDuration::from_secs(15);

#[derive(Default)]
pub struct Attachments {
    /// When each pod and each attachment came to its node, by UID.
    arrivals: HashMap<String, Timestamp>,
}

impl Attachments {
    pub fn see(&mut self, object: &Object, now: Timestamp) {
        if !object.spec.node_name.is_empty() {
            self.arrivals.entry(object.metadata.uid.clone()).or_insert(now);
        }
    }

    pub fn forget(&mut self, object: &Object) {
        self.arrivals.remove(&object.metadata.uid);
    }

    pub fn needless(&self, deleted: &Object, objects: &Objects, now: Timestamp) -> Option<String> {
        let attached = self.arrivals.get(&deleted.metadata.uid)?;
        let was_seen = |came: &Timestamp| came < attached || now.duration_since(*came) > LONGEST_DETACH;
        let mut users = uses(objects).filter(|(_, place)| *place == place_of(deleted));
        let (pod, _) = users.find(|(pod, _)| self.arrivals.get(&pod.metadata.uid).is_some_and(was_seen))?;
        Some(format!("{pod} uses it on {}", pod.spec.node_name))
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place<'a> {
    volume: &'a str,
    node: &'a str,
}

fn place_of(attachment: &Object) -> Place<'_> {
    Place { volume: &attachment.spec.source.persistent_volume_name, node: &attachment.spec.node_name }
}

/// Each volume of each pod that is on a node, and has not stopped.
fn uses(objects: &Objects) -> impl Iterator<Item = (&Object, Place<'_>)> {
    let pods = objects.of_kind("Pod").filter(|pod| !pod.spec.node_name.is_empty() && pod.is_active());
    pods.flat_map(move |pod| {
        pod.spec.volumes.iter().filter_map(move |volume| {
            let name = &volume.persistent_volume_claim.as_ref()?.claim_name;
            let claim = objects.get("persistentvolumeclaims", &pod.metadata.namespace, name)?;
            Some((pod, Place { volume: &claim.spec.volume_name, node: &pod.spec.node_name }))
        })
    })
}

/// An attachment that is being deleted still counts, since its driver has not let go yet.
pub fn surplus(created: &Object, objects: &Objects) -> Option<String> {
    let own = place_of(created);
    let mut places = objects.of_kind(ATTACHMENT).map(place_of);
    let other = places.find(|other| other.volume == own.volume && other.node != own.node)?;
    Some(format!("{} is still attached to {}", own.volume, other.node))
}

/// Fails unless the attachments, and the Nodes' lists of them, are just those that pods need.
pub fn check_settled(objects: &Objects) -> Result<()> {
    let needed = BTreeSet::from_iter(uses(objects).map(|(_, place)| place));
    let attached = BTreeSet::from_iter(objects.of_kind(ATTACHMENT).map(place_of));
    let listed = BTreeSet::from_iter(objects.of_kind("Node").flat_map(|node| {
        // An entry is `kubernetes.io/csi/DRIVER^HANDLE`, and each volume's handle is its name.
        let volumes = node.status.volumes_attached.iter().filter_map(|entry| entry.name.rsplit('^').next());
        volumes.map(|volume| Place { volume, node: &node.metadata.name })
    }));
    for (what, found) in [("attachments", attached), ("Nodes' volumesAttached", listed)] {
        let (missing, extra) = (Vec::from_iter(needed.difference(&found)), Vec::from_iter(found.difference(&needed)));
        ensure!(missing.is_empty() && extra.is_empty(), "the {what} lack {missing:?}, and should not have {extra:?}");
    }
    Ok(())
}
