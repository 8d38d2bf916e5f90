//! The slim kinds. They come as protobuf and keep only what controllers read, so they can be patched but never
//! written back whole.

mod csi_migration;
mod demands;
mod lease;
mod metadata;
mod node;
mod pod;
mod resource_claim;
mod taint;
mod volume;

use bytes::Bytes;
pub use csi_migration::{Csi, InlineVolumeSpec, Migration, SecretReference};
pub use demands::{ContainerDemands, Demands, Requirements, Resizing, Stage};
use jiff::Timestamp;
pub use lease::Lease;
pub use metadata::Metadata;
pub use node::Node;
pub use pod::{ClaimVolume, Container, ContainerPort, Exit, Phase, Pod, RestartPolicy};
pub use resource_claim::{ClaimOrigin, PodResourceClaim};
pub use taint::{Operators, Taint, Toleration};
pub use volume::{AttachedVolume, FibreChannel, InlineDisk, InlineSource, InlineVolume, Iscsi};

use crate::{Condition, Meta, OwnerReference, Text, Truth, Uid, Version, wire::pb};

fn text(bytes: &Bytes) -> Text {
    String::from_utf8_lossy(bytes).into()
}

/// Go's zero time comes as an empty message.
fn time(time: Option<pb::Time>) -> Option<Timestamp> {
    time.filter(|time| time.seconds != 0).and_then(|time| crate::time::from_unix(time.seconds, time.nanos))
}

fn condition(name: &Bytes, status: &[u8], reason: &Bytes, since: Option<pb::Time>) -> Condition {
    let status = match status {
        b"True" => Truth::True,
        b"False" => Truth::False,
        _ => Truth::Unknown,
    };
    Condition { name: text(name), status, reason: text(reason), since: time(since) }
}

/// Whether a controller might read this annotation. Other people's can be large, and so can kubectl's.
fn is_control_annotation(key: &[u8]) -> bool {
    let domain = key.split(|&byte| byte == b'/').next().unwrap_or_default();
    domain.ends_with(b"kubernetes.io") && domain != b"kubectl.kubernetes.io"
}

fn meta(meta: Option<pb::ObjectMeta>) -> Meta {
    let meta = meta.unwrap_or_default();
    let pair = |entry: &pb::Entry| (text(&entry.key), text(&entry.value));
    let owner = |owner: &pb::OwnerReference| OwnerReference {
        api_version: text(&owner.api_version),
        kind: text(&owner.kind),
        name: text(&owner.name),
        uid: Uid(text(&owner.uid)),
        controller: owner.controller,
        block_owner_deletion: owner.block_owner_deletion,
    };
    Meta {
        name: meta.name.into(),
        generate_name: meta.generate_name.into(),
        namespace: meta.namespace.into(),
        uid: Uid(meta.uid.into()),
        resource_version: Version::parse(&meta.resource_version),
        generation: meta.generation,
        creation_timestamp: time(meta.creation_timestamp),
        deletion_timestamp: time(meta.deletion_timestamp),
        deletion_grace_period_seconds: meta.deletion_grace_period_seconds,
        labels: meta.labels.iter().map(pair).collect(),
        slot_labels: Default::default(),
        annotations: meta.annotations.iter().filter(|entry| is_control_annotation(&entry.key)).map(pair).collect(),
        owner_references: meta.owner_references.iter().map(owner).collect(),
        finalizers: meta.finalizers.iter().map(Text::from).collect(),
    }
    .with_slot_labels_set_apart()
}
