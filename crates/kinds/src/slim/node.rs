//! The slim Node, which every worker keeps for the whole cluster.

use jiff::Timestamp;

use super::{AttachedVolume, Taint};
use crate::{
    Condition, Decode, Meta, Object, Resource, Term, Text, Truth,
    wire::{DecodeError, Payload, Wire, pb},
};

/// A Node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Object, Resource)]
#[resource(cluster_scoped("", "v1", "Node", "nodes"))]
#[object(index = Self::terms)]
pub struct Node {
    /// The metadata.
    pub meta: Meta,
    /// Whether the node is cordoned.
    pub unschedulable: bool,
    /// The taints.
    pub taints: Vec<Taint>,
    /// The address ranges of its pods, one for each IP family.
    pub pod_cidrs: Vec<Text>,
    /// The conditions.
    pub conditions: Vec<Condition>,
    /// When the kubelet last posted `Ready`, by its own clock. Compare it only for equality.
    pub heartbeat: Option<Timestamp>,
    /// `status.allocatable.cpu`, as a quantity's text. Empty when the node reports none.
    pub allocatable_cpu: Text,
    /// The volumes that the kubelet may mount.
    pub volumes_attached: Box<[AttachedVolume]>,
    /// The names of those that it has mounted, or is about to.
    pub volumes_in_use: Box<[Text]>,
}

impl Node {
    /// The condition of this type.
    pub fn condition(&self, name: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.name == name)
    }

    /// Whether the `Ready` condition holds.
    pub fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status == Truth::True)
    }

    /// The term that finds the Nodes with a volume among their [`Node::volumes_attached`].
    pub fn listing_volume(volume: &str) -> Term {
        Term::new("attached-volume", &[volume])
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        terms.extend(self.volumes_attached.iter().map(|volume| Self::listing_volume(&volume.name)));
    }
}

impl Decode for Node {
    const WIRE: Wire = Wire::Protobuf;

    fn decode(payload: &Payload) -> Result<Self, DecodeError> {
        let node: pb::Node = payload.protobuf()?;
        let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let taint = |taint: &pb::Taint| Taint {
            key: Text::from(&taint.key),
            value: Text::from(&taint.value),
            effect: Text::from(&taint.effect),
            time_added: super::time(taint.time_added),
        };
        let condition =
            |it: &pb::NodeCondition| super::condition(&it.r#type, &it.status, &it.reason, it.last_transition_time);
        // The server stores any text. Taken for `Unknown`, it would cost the Node its pods.
        let is_legible =
            |it: &&pb::NodeCondition| it.r#type != "Ready" || matches!(&it.status[..], b"True" | b"False" | b"Unknown");
        let ready = status.conditions.iter().find(|it| it.r#type == "Ready");
        let cpu =
            status.allocatable.into_iter().find(|amount| amount.resource == "cpu").and_then(|amount| amount.quantity);
        Ok(Self {
            meta: super::meta(node.metadata),
            unschedulable: spec.unschedulable,
            taints: spec.taints.iter().map(taint).collect(),
            pod_cidrs: spec.pod_cidrs.iter().map(Text::from).collect(),
            conditions: status.conditions.iter().filter(is_legible).map(condition).collect(),
            heartbeat: ready.and_then(|ready| super::time(ready.last_heartbeat_time)),
            allocatable_cpu: cpu.unwrap_or_default().text.into(),
            volumes_attached: status.volumes_attached.iter().map(AttachedVolume::decode).collect(),
            volumes_in_use: status.volumes_in_use.iter().map(super::text).collect(),
        })
    }
}
