//! The slim Pod.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use smol_str::format_smolstr;

use super::{ClaimOrigin, Demands, InlineDisk, InlineSource, InlineVolume, PodResourceClaim};
use crate::{
    Condition, Decode, Meta, Object, Resource, Term, Text, Truth,
    wire::{DecodeError, Payload, Wire, pb},
};

/// A Pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Object, Resource)]
#[resource(namespaced("", "v1", "Pod", "pods"), labelled)]
#[object(index = Self::terms)]
pub struct Pod {
    /// The metadata.
    pub meta: Meta,
    /// Empty until the pod is scheduled.
    pub node_name: Text,
    /// The one node that its required affinity asks for by name, as a daemon pod's does. Empty if there is none.
    pub requested_node: Text,
    /// The tolerations that can apply to a `NoExecute` taint, in their order.
    pub eviction_tolerations: Arc<[super::Toleration]>,
    /// The volumes that name a PersistentVolumeClaim.
    pub claim_volumes: Vec<ClaimVolume>,
    /// The other volumes that need something of a controller.
    pub inline_volumes: Box<[InlineVolume]>,
    /// `spec.resourceClaims`, joined with their statuses, and then the claim for its extended resources.
    pub resource_claims: Box<[PodResourceClaim]>,
    /// The PodGroup that `spec.schedulingGroup` names. Empty if there is none.
    pub pod_group: Text,
    /// `spec.hostname`.
    pub hostname: Text,
    /// `spec.subdomain`.
    pub subdomain: Text,
    /// `spec.restartPolicy`.
    pub restart_policy: RestartPolicy,
    /// The regular containers.
    pub containers: Vec<Container>,
    /// The init containers, sidecars among them.
    pub init_containers: Vec<Container>,
    /// What it asks of the cluster.
    pub demands: Arc<Demands>,
    /// When its node first took it on.
    pub start_time: Option<Timestamp>,
    /// `status.phase`.
    pub phase: Phase,
    /// Whether `status.reason` says that the kubelet evicted the pod.
    pub evicted: bool,
    /// Whether the kubelet says that a container of any kind is running.
    pub has_running_container: bool,
    /// The conditions.
    pub conditions: Vec<Condition>,
    /// The addresses, the primary one first.
    pub ips: Vec<Text>,
}

/// A volume that names a PersistentVolumeClaim.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClaimVolume {
    /// The volume's name within the pod.
    pub name: Text,
    /// The claim's name.
    pub claim: Text,
}

/// A container's spec, joined with its status.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Container {
    /// The name.
    pub name: Text,
    /// Whether its own restart policy is `Always`, which makes an init container a sidecar.
    pub always_restarts: bool,
    /// The ports that have a name. A Service finds no other through the pod.
    pub named_ports: Vec<ContainerPort>,
    /// How often it was restarted.
    pub restart_count: i32,
    /// How it ended, unless it is waiting or running.
    pub exit: Option<Exit>,
}

/// The end of a container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Exit {
    /// The exit code.
    pub code: i32,
    /// When it ended.
    pub at: Option<Timestamp>,
}

/// A named port of a container.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ContainerPort {
    /// The name.
    pub name: Text,
    /// The number.
    pub port: i32,
    /// `TCP`, `UDP` or `SCTP`.
    pub protocol: Text,
}

/// Where a pod is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// Not all of its containers have started.
    #[default]
    Pending,
    /// Started, and not finished.
    Running,
    /// Finished well.
    Succeeded,
    /// Finished badly.
    Failed,
    /// Nobody can tell.
    Unknown,
}

/// When a pod's containers are restarted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RestartPolicy {
    /// Whenever they exit.
    #[default]
    Always,
    /// When they fail.
    OnFailure,
    /// Not at all.
    Never,
}

impl Pod {
    /// The term that finds the pods on a node.
    pub fn on_node(node: &str) -> Term {
        Term::new("node", &[node])
    }

    /// The term that finds the pods of a PodGroup, finished ones too.
    pub fn in_group(namespace: &str, group: &str) -> Term {
        Term::new("pod-group", &[namespace, group])
    }

    /// The condition of this type.
    pub fn condition(&self, name: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.name == name)
    }

    /// The `Ready` condition, if it holds.
    pub fn ready_condition(&self) -> Option<&Condition> {
        self.condition("Ready").filter(|ready| ready.status == Truth::True)
    }

    /// Whether the `Ready` condition holds.
    pub fn is_ready(&self) -> bool {
        self.ready_condition().is_some()
    }

    /// When the pod has been, or will have been, ready for `min_ready`. `None` if it is not ready, or does not say
    /// since when.
    pub fn available_at(&self, min_ready: Duration) -> Option<Timestamp> {
        let ready = self.ready_condition()?;
        if min_ready.is_zero() { Some(Timestamp::MIN) } else { ready.since?.checked_add(min_ready).ok() }
    }

    /// Whether the pod has finished, well or badly.
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Whether the pod counts as a replica: neither finished nor terminating.
    pub fn is_active(&self) -> bool {
        !self.is_finished() && !self.meta.is_terminating()
    }

    /// The init containers that keep running beside the regular ones.
    pub fn sidecars(&self) -> impl Iterator<Item = &Container> + Clone {
        self.init_containers.iter().filter(|container| container.always_restarts)
    }

    /// The term that finds the pods with a PersistentVolumeClaim among their [`Pod::volume_claims`].
    pub fn using_volume_claim(namespace: &str, claim: &str) -> Term {
        Term::new("volume-claim", &[namespace, claim])
    }

    /// The term that finds the pods with a disk among their [`Pod::inline_disks`].
    pub fn using_disk(disk: &str) -> Term {
        Term::new("disk", &[disk])
    }

    /// The names of the PersistentVolumeClaims that the pod names, or that are to be made for it.
    pub fn volume_claims(&self) -> impl Iterator<Item = Text> {
        let named = self.claim_volumes.iter().map(|volume| volume.claim.clone());
        named.chain(self.ephemeral_volumes().map(|(_, claim)| claim))
    }

    /// The name of each ephemeral volume, with that of its claim.
    pub fn ephemeral_volumes(&self) -> impl Iterator<Item = (&Text, Text)> {
        let volumes = self.inline_volumes.iter().filter(|volume| volume.source == InlineSource::Ephemeral);
        volumes.map(|volume| (&volume.name, format_smolstr!("{}-{}", self.meta.name, volume.name)))
    }

    /// The name of each inline disk within the pod, with the disk.
    pub fn inline_disks(&self) -> impl Iterator<Item = (&Text, &InlineDisk)> {
        self.inline_volumes.iter().filter_map(|volume| match &volume.source {
            InlineSource::Disk(disk) => Some((&volume.name, disk)),
            InlineSource::Ephemeral | InlineSource::Flex => None,
        })
    }

    fn index_volumes(&self, terms: &mut Vec<Term>) {
        terms.extend(self.volume_claims().map(|claim| Self::using_volume_claim(&self.meta.namespace, &claim)));
        terms.extend(self.inline_disks().map(|(_, disk)| Self::using_disk(&disk.name)));
    }

    /// The term that finds the pods that use a ResourceClaim.
    pub fn using_resource_claim(namespace: &str, claim: &str) -> Term {
        Term::new("resource-claim", &[namespace, claim])
    }

    /// The term that finds the pods that name a ResourceClaimTemplate.
    pub fn using_claim_template(namespace: &str, template: &str) -> Term {
        Term::new("resource-claim-template", &[namespace, template])
    }

    fn index_resource_claims(&self, terms: &mut Vec<Term>) {
        for entry in &self.resource_claims {
            terms.extend(entry.claim().map(|claim| Self::using_resource_claim(&self.meta.namespace, claim)));
            if let ClaimOrigin::Template { template, .. } = &entry.origin {
                terms.push(Self::using_claim_template(&self.meta.namespace, template));
            }
        }
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        if !self.node_name.is_empty() {
            terms.push(Self::on_node(&self.node_name));
        }
        if !self.pod_group.is_empty() {
            terms.push(Self::in_group(&self.meta.namespace, &self.pod_group));
        }
        self.index_volumes(terms);
        self.index_resource_claims(terms);
    }
}

impl Decode for Pod {
    const WIRE: Wire = Wire::Protobuf;

    fn decode(payload: &Payload) -> Result<Self, DecodeError> {
        let pod: pb::Pod = payload.protobuf()?;
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let condition =
            |it: &pb::PodCondition| super::condition(&it.r#type, &it.status, &it.reason, it.last_transition_time);
        let meta = super::meta(pod.metadata);
        let inline_volumes = spec.volumes.iter().filter_map(|it| InlineVolume::decode(it, &meta.namespace)).collect();
        Ok(Self {
            meta,
            demands: Demands::shared(&spec, &status),
            start_time: super::time(status.start_time),
            node_name: spec.node_name.into(),
            requested_node: spec.affinity.and_then(requested_node).unwrap_or_default(),
            eviction_tolerations: super::taint::eviction_tolerations(&spec.tolerations),
            claim_volumes: claim_volumes(&spec.volumes),
            inline_volumes,
            resource_claims: PodResourceClaim::decode_all(&spec.resource_claims, &status),
            pod_group: spec.scheduling_group.map(|group| group.pod_group_name.into()).unwrap_or_default(),
            hostname: spec.hostname.into(),
            subdomain: spec.subdomain.into(),
            restart_policy: match spec.restart_policy.as_str() {
                "OnFailure" => RestartPolicy::OnFailure,
                "Never" => RestartPolicy::Never,
                _ => RestartPolicy::Always,
            },
            containers: containers(&spec.containers, &status.container_statuses),
            init_containers: containers(&spec.init_containers, &status.init_container_statuses),
            phase: match status.phase.as_str() {
                "Pending" | "" => Phase::Pending,
                "Running" => Phase::Running,
                "Succeeded" => Phase::Succeeded,
                "Failed" => Phase::Failed,
                _ => Phase::Unknown,
            },
            evicted: status.reason == "Evicted",
            has_running_container: has_running_container(&status),
            conditions: status.conditions.iter().map(condition).collect(),
            ips: status.pod_ips.iter().map(|address| Text::from(&address.ip)).collect(),
        })
    }
}

fn requested_node(affinity: pb::Affinity) -> Option<Text> {
    let mut fields = affinity.node_affinity?.required?.terms.into_iter().flat_map(|term| term.match_fields);
    match fields.find(|field| field.key == "metadata.name" && field.operator == "In")?.values.as_slice() {
        [name] => Some(super::text(name)),
        _ => None,
    }
}

fn claim_volumes(volumes: &[pb::Volume]) -> Vec<ClaimVolume> {
    let claim_volume = |volume: &pb::Volume| {
        let pb::volume_source::Kind::PersistentVolumeClaim(source) = volume.source.as_ref()?.kind.as_ref()? else {
            return None;
        };
        Some(ClaimVolume { name: super::text(&volume.name), claim: super::text(&source.claim_name) })
    };
    let mut volumes: Vec<_> = volumes.iter().filter_map(claim_volume).collect();
    volumes.shrink_to_fit();
    volumes
}

fn has_running_container(status: &pb::PodStatus) -> bool {
    let all = [&status.container_statuses, &status.init_container_statuses, &status.ephemeral_container_statuses];
    all.into_iter().flatten().filter_map(|status| status.state.as_ref()).any(|state| state.running.is_some())
}

fn containers(specs: &[pb::Container], statuses: &[pb::ContainerStatus]) -> Vec<Container> {
    let port = |port: &pb::ContainerPort| ContainerPort {
        name: Text::from(&port.name),
        port: port.container_port,
        protocol: Text::from(&port.protocol),
    };
    let container = |spec: &pb::Container| {
        let status = statuses.iter().find(|status| status.name == spec.name);
        let mut named_ports: Vec<_> = spec.ports.iter().filter(|port| !port.name.is_empty()).map(port).collect();
        named_ports.shrink_to_fit();
        Container {
            name: Text::from(&spec.name),
            always_restarts: spec.restart_policy == "Always",
            named_ports,
            restart_count: status.map_or(0, |status| status.restart_count),
            exit: status
                .and_then(|status| status.state?.terminated)
                .map(|ended| Exit { code: ended.exit_code, at: super::time(ended.finished_at) }),
        }
    };
    specs.iter().map(container).collect()
}
