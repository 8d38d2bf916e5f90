//! Simulated nodes: they stand in for the kubelets and the scheduler, and run nothing.

mod behavior;
mod lifecycle;
mod machine;
mod placement;
mod pod;
mod pods;
mod simulation;
mod status;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::core::params::DeleteParams;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

pub use self::behavior::BEHAVIOR_ANNOTATION;
pub use self::machine::NodeSpec;
use self::placement::Machine;
pub(crate) use self::simulation::Simulation;
pub(crate) use self::status::State;
use crate::{Cluster, Identity};

/// Who the simulation is to the API server.
pub(crate) const USER: &str = "testbed:nodes";
/// Enough to keep an API server busy.
const REGISTRATIONS_IN_FLIGHT: usize = 16;

/// How to start [`Nodes`].
#[derive(Clone, Debug)]
pub struct NodesOptions {
    /// How many, named from `node-0`. Three by default.
    pub count: usize,
    /// Over how many zones they are spread, named from `zone-0`. Three by default.
    pub zones: usize,
    /// How often each renews its Lease. By default 10 s, like a kubelet.
    pub heartbeat: Duration,
}

impl Default for NodesOptions {
    fn default() -> Self {
        Self { count: 3, zones: 3, heartbeat: Duration::from_secs(10) }
    }
}

/// A cluster's simulated nodes. They stop when this is dropped.
///
/// Left alone, they bind each pod, make it running and ready in one write, and finish its graceful deletion. A pod can
/// ask for something else with [`BEHAVIOR_ANNOTATION`]. The methods that steer a pod wait until it is bound.
pub struct Nodes {
    simulation: Arc<Simulation>,
    heartbeat: Duration,
    heartbeats: Mutex<HashMap<String, AbortOnDropHandle<()>>>,
    _watches: [AbortOnDropHandle<()>; 2],
}

impl Nodes {
    /// Registers the nodes, and starts to run pods.
    pub async fn start(cluster: &Cluster, options: NodesOptions) -> Result<Self> {
        let simulation = Arc::new(Simulation::new(cluster.client_for(&Identity::superuser(USER))?));
        let watches =
            [tokio::spawn(machine::follow_nodes(simulation.clone())), tokio::spawn(pods::run(simulation.clone()))];
        let nodes = Self {
            simulation,
            heartbeat: options.heartbeat,
            heartbeats: Mutex::default(),
            _watches: watches.map(AbortOnDropHandle::new),
        };
        let specs = (0..options.count).map(|index| NodeSpec {
            zone: index.checked_rem(options.zones).map(|zone| format!("zone-{zone}")),
            ..NodeSpec::new(format!("node-{index}"))
        });
        futures::stream::iter(specs)
            .map(Ok)
            .try_for_each_concurrent(REGISTRATIONS_IN_FLIGHT, |spec| nodes.add(spec))
            .await?;
        nodes.set_binding(true);
        Ok(nodes)
    }

    /// The names of the nodes.
    pub fn names(&self) -> Vec<String> {
        self.simulation.machines.lock().by_name.keys().cloned().collect()
    }

    /// Registers one more node.
    pub async fn add(&self, spec: NodeSpec) -> Result<()> {
        machine::register(&self.simulation, &spec).await?;
        let heartbeat = tokio::spawn(machine::keep_beating(self.simulation.clone(), spec.name.clone(), self.heartbeat));
        self.heartbeats.lock().insert(spec.name, AbortOnDropHandle::new(heartbeat));
        Ok(())
    }

    /// Stops a node, and deletes its Node if that still exists. Its pods stay as they are.
    pub async fn remove(&self, node: &str) -> Result<()> {
        self.heartbeats.lock().remove(node);
        self.simulation.change_machines(|machines| machines.by_name.remove(node));
        Api::<Node>::all(self.simulation.client.clone()).delete_opt(node, &DeleteParams::default()).await?;
        Ok(())
    }

    /// Turns the binding of pods on or off. Turn it off to leave that to a real scheduler.
    pub fn set_binding(&self, binding: bool) {
        self.simulation.change_machines(|machines| machines.binding = binding);
    }

    /// Makes a node report a condition, such as `Ready` or `DiskPressure`.
    pub async fn set_condition(&self, node: &str, condition: &str, holds: bool) -> Result<()> {
        self.change(node, |machine| machine.conditions.insert(condition.to_owned(), holds))?;
        machine::report(&self.simulation, node, &[(condition.to_owned(), holds)].into()).await
    }

    /// Makes a node send nothing more: no heartbeat, no pod status, no end to a graceful deletion.
    pub fn silence(&self, node: &str) -> Result<()> {
        self.change(node, |machine| machine.silent = true)
    }

    /// Brings a silent node back.
    pub async fn resume(&self, node: &str) -> Result<()> {
        self.change(node, |machine| machine.silent = false)?;
        machine::beat(&self.simulation, node).await
    }

    /// Makes a pod run, ready or not.
    pub async fn set_ready(&self, namespace: &str, pod: &str, ready: bool) -> Result<()> {
        self.simulation.steer(namespace, pod, State::Running { ready }).await
    }

    /// Ends a pod as `Succeeded`, whatever its restart policy.
    pub async fn succeed_pod(&self, namespace: &str, pod: &str) -> Result<()> {
        self.simulation.steer(namespace, pod, State::Ended(0)).await
    }

    /// Ends a pod as `Failed`, whatever its restart policy.
    pub async fn fail_pod(&self, namespace: &str, pod: &str, exit_code: i32) -> Result<()> {
        ensure!(exit_code != 0, "a pod cannot fail with exit code 0");
        self.simulation.steer(namespace, pod, State::Ended(exit_code)).await
    }

    /// Adds one to a pod's restart counts, and leaves it unready until [`set_ready`](Self::set_ready).
    pub async fn crash_pod(&self, namespace: &str, pod: &str, exit_code: i32) -> Result<()> {
        self.simulation.steer(namespace, pod, State::Crashed(exit_code)).await
    }

    /// Goes on binding and removing the pods of these images, but leaves it to the caller to run them.
    pub(crate) fn cede(&self, images: impl IntoIterator<Item = String>) -> Arc<Simulation> {
        self.simulation.change_machines(|machines| machines.ceded_images.extend(images));
        self.simulation.clone()
    }

    fn change<T>(&self, node: &str, change: impl FnOnce(&mut Machine) -> T) -> Result<T> {
        let changed = self.simulation.change_machines(|machines| machines.by_name.get_mut(node).map(change));
        changed.with_context(|| format!("there is no simulated node called {node}"))
    }
}
