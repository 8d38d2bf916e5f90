//! The parts of a Pod that a simulated node reads.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, PodReadinessGate, Toleration};
use serde::Deserialize;
use serde::de::IgnoredAny;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Pod {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub annotations: BTreeMap<String, String>,
    /// Set exactly when the pod is terminating.
    pub deletion_grace_period_seconds: Option<i64>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    pub node_name: Option<String>,
    pub scheduler_name: String,
    pub scheduling_gates: Vec<IgnoredAny>,
    pub node_selector: BTreeMap<String, String>,
    pub affinity: Affinity,
    pub tolerations: Vec<Toleration>,
    pub restart_policy: RestartPolicy,
    pub readiness_gates: Vec<PodReadinessGate>,
    pub init_containers: Vec<Container>,
    pub containers: Vec<Container>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Affinity {
    pub node_affinity: NodeAffinity,
}

#[derive(Clone, Default, Deserialize)]
pub(super) struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: Option<NodeSelector>,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Eq)]
pub(super) enum RestartPolicy {
    #[default]
    Always,
    OnFailure,
    Never,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Container {
    pub name: String,
    pub image: String,
    /// `Always` makes an init container a sidecar.
    pub restart_policy: Option<RestartPolicy>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Status {
    pub phase: Phase,
    pub conditions: Vec<Condition>,
    pub start_time: Option<String>,
    #[serde(rename = "podIP")]
    pub pod_ip: Option<String>,
    pub container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ContainerStatus {
    pub restart_count: u32,
}

impl Pod {
    pub fn collection(&self) -> kube::core::Request {
        kube::core::Request::new(format!("/api/v1/namespaces/{}/pods", self.metadata.namespace))
    }

    pub fn condition(&self, kind: &str) -> Option<bool> {
        self.status.conditions.iter().find(|found| found.kind == kind).map(|found| found.status == "True")
    }

    pub fn has(&self, condition: &str) -> bool {
        self.condition(condition) == Some(true)
    }

    pub fn gates_are_open(&self) -> bool {
        self.spec.readiness_gates.iter().all(|gate| self.has(&gate.condition_type))
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }

    pub fn restarts(&self) -> u32 {
        self.status.container_statuses.first().map_or(0, |container| container.restart_count)
    }
}
