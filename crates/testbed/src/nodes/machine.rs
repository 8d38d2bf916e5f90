//! A simulated node as the API server sees it: its Node, its conditions and its Lease.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::core::Request;
use kube::core::params::{Patch, PatchParams, PostParams};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::placement::{Machine, Machines, Node};
use super::simulation::{Simulation, now, status_patch};
use crate::{Change, follow};

const NODES: &str = "/api/v1/nodes";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
/// A kubelet's default.
const LEASE_SECONDS: u32 = 40;

/// A node to simulate.
#[derive(Clone, Debug)]
pub struct NodeSpec {
    /// Its name, which is also its `kubernetes.io/hostname` label.
    pub name: String,
    /// Its `topology.kubernetes.io/zone` label.
    pub zone: Option<String>,
    /// More labels.
    pub labels: BTreeMap<String, String>,
    /// Its capacity, all of it allocatable.
    pub allocatable: BTreeMap<String, String>,
    /// Keeps off it the pods that have no node selector or affinity, so that a test can break it and hurt no other.
    pub reserved: bool,
}

impl NodeSpec {
    /// A node in no zone, with 32 CPUs, 256 GiB and room for 110 pods.
    pub fn new(name: impl Into<String>) -> Self {
        let allocatable = [("cpu", "32"), ("memory", "256Gi"), ("pods", "110")];
        Self {
            name: name.into(),
            zone: None,
            labels: BTreeMap::new(),
            allocatable: allocatable.map(|(resource, amount)| (resource.into(), amount.into())).into(),
            reserved: false,
        }
    }

    /// It has no address, so the API server has nothing to dial for logs or exec.
    fn to_node(&self, conditions: &BTreeMap<String, bool>) -> Value {
        let mut labels =
            json!({"kubernetes.io/hostname": self.name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"});
        if let Some(zone) = &self.zone {
            labels["topology.kubernetes.io/region"] = json!("testbed");
            labels["topology.kubernetes.io/zone"] = json!(zone);
        }
        for (key, value) in &self.labels {
            labels[key] = json!(value);
        }
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self.name, "labels": labels},
            "status": {
                "capacity": self.allocatable,
                "allocatable": self.allocatable,
                "conditions": to_conditions(conditions),
                "nodeInfo": {"kubeletVersion": "v1.34.3", "operatingSystem": "linux", "architecture": "amd64"},
            },
        })
    }
}

fn to_conditions(conditions: &BTreeMap<String, bool>) -> Value {
    let now = now();
    let to_condition = |(kind, holds): (&String, &bool)| {
        json!({
            "type": kind,
            "status": if *holds { "True" } else { "False" },
            "reason": "Simulated",
            "message": null,
            "lastHeartbeatTime": now,
            "lastTransitionTime": now,
        })
    };
    conditions.iter().map(to_condition).collect()
}

pub(super) async fn register(simulation: &Simulation, spec: &NodeSpec) -> Result<()> {
    let conditions = ["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"];
    let conditions = conditions.map(|kind| (kind.to_owned(), kind == "Ready")).into();
    let request =
        Request::new(NODES).create(&PostParams::default(), serde_json::to_vec(&spec.to_node(&conditions))?)?;
    let node = simulation.send(request).await.with_context(|| format!("cannot register node {}", spec.name))?;
    let machine = Machine { node, reserved: spec.reserved, silent: false, conditions };
    simulation.change_machines(|machines| machines.by_name.insert(spec.name.clone(), machine));
    beat(simulation, &spec.name).await
}

pub(super) async fn report(simulation: &Simulation, name: &str, conditions: &BTreeMap<String, bool>) -> Result<()> {
    let patch = json!({"status": {"conditions": to_conditions(conditions)}});
    simulation.send::<IgnoredAny>(status_patch(&Request::new(NODES), name, patch)?).await.map(drop)
}

/// Renews a node's Lease, unless it is silent, and corrects a manager that has given up on the node.
pub(super) async fn beat(simulation: &Simulation, name: &str) -> Result<()> {
    let (uid, correction) = match simulation.machines.lock().by_name.get(name) {
        Some(Machine { node, silent: false, conditions, .. }) => {
            (node.metadata.uid.clone(), node.is_presumed_lost().then(|| conditions.clone()))
        }
        _ => return Ok(()),
    };
    let lease = Patch::Apply(json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}]},
        "spec": {
            "holderIdentity": name,
            "leaseDurationSeconds": LEASE_SECONDS,
            "renewTime": format!("{:.6}", jiff::Timestamp::now()),
        },
    }));
    let request = Request::new(LEASES).patch(name, &PatchParams::apply("kubelet").force(), &lease)?;
    simulation.send::<IgnoredAny>(request).await?;
    match correction {
        Some(conditions) => report(simulation, name, &conditions).await,
        None => Ok(()),
    }
}

pub(super) async fn keep_beating(simulation: Arc<Simulation>, name: String, period: Duration) {
    // Nodes that registered together must not all beat together.
    sleep(period.mul_f64(fastrand::f64())).await;
    loop {
        if let Err(error) = beat(&simulation, &name).await {
            tracing::debug!(node = name, "missed a heartbeat: {error:#}");
        }
        sleep(period).await;
    }
}

/// Keeps each machine's copy of its Node current. A machine whose Node is deleted stops for good.
pub(super) async fn follow_nodes(simulation: Arc<Simulation>) {
    let apply = |machines: &mut Machines, node: Node| {
        if let Some(machine) = machines.by_name.get_mut(&node.metadata.name) {
            machine.node = node;
        }
    };
    follow(simulation.client.clone(), NODES, |change: Change<Node>| {
        simulation.change_machines(|machines| match change {
            Change::Listed(nodes) => nodes.into_iter().for_each(|node| apply(machines, node)),
            Change::Applied(node) => apply(machines, node),
            Change::Deleted(node) => machines.by_name.retain(|_, kept| kept.node.metadata.uid != node.metadata.uid),
        });
    })
    .await;
}
