//! Runs pods: one watch for them all, and for each a small task that takes it through its life.

use std::collections::{HashMap, HashSet};
use std::future::pending;
use std::sync::Arc;

use anyhow::Result;
use kube::core::params::{DeleteParams, PostParams, Preconditions};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::behavior::Behavior;
use super::lifecycle::{Lifecycle, Step};
use super::pod::Pod;
use super::simulation::{RETRY_PAUSE, Simulation};
use crate::objects::status_code;
use crate::{Change, follow};

/// By UID. A task ends when its sender is dropped, but first finishes any request, so that none is broken off.
type Tasks = HashMap<String, watch::Sender<Arc<Pod>>>;

pub(super) async fn run(simulation: Arc<Simulation>) {
    let mut tasks = Tasks::new();
    let apply = |tasks: &mut Tasks, pod: Pod| match tasks.get(&pod.metadata.uid) {
        Some(latest) => drop(latest.send_replace(Arc::new(pod))),
        None => {
            let uid = pod.metadata.uid.clone();
            let (latest, versions) = watch::channel(Arc::new(pod));
            tasks.insert(uid, latest);
            tokio::spawn(tend(simulation.clone(), versions));
        }
    };
    follow(simulation.client.clone(), "/api/v1/pods", |change: Change<Pod>| match change {
        Change::Applied(pod) => apply(&mut tasks, pod),
        Change::Deleted(pod) => drop(tasks.remove(&pod.metadata.uid)),
        Change::Listed(pods) => {
            let listed: HashSet<_> = pods.iter().map(|pod| &pod.metadata.uid).collect();
            tasks.retain(|uid, _| listed.contains(uid));
            pods.into_iter().for_each(|pod| apply(&mut tasks, pod));
        }
    })
    .await;
}

/// What, besides a new version of the pod, calls for another look at it.
enum Wake {
    Never,
    At(Instant),
    WhenMachinesChange,
}

async fn tend(simulation: Arc<Simulation>, mut versions: watch::Receiver<Arc<Pod>>) {
    let mut lifecycle = Lifecycle::default();
    while versions.has_changed().is_ok() {
        let mut machines = simulation.machines_changed.subscribe();
        let pod = versions.borrow_and_update().clone();
        // Boxed, so that the many tasks at rest do not each hold room for a request.
        let wake = match Box::pin(advance(&simulation, &pod, &mut lifecycle)).await {
            Ok(wake) => wake,
            // The pod has changed or gone, and the watch is about to say so.
            Err(error) if matches!(status_code(&error), Some(404 | 409)) => Wake::Never,
            Err(error) => {
                tracing::debug!(pod.metadata.namespace, pod.metadata.name, "will write the pod again: {error:#}");
                sleep(RETRY_PAUSE).await;
                continue;
            }
        };
        let woken = async {
            match wake {
                Wake::Never => pending().await,
                Wake::At(time) => sleep_until(time).await,
                Wake::WhenMachinesChange => drop(machines.changed().await),
            }
        };
        tokio::select! {
            () = woken => {}
            _ = versions.changed() => {}
        }
    }
}

async fn advance(simulation: &Simulation, pod: &Pod, lifecycle: &mut Lifecycle) -> Result<Wake> {
    let Some(node) = &pod.spec.node_name else { return bind(simulation, pod).await };
    if simulation.machines.lock().has_ceded(pod) {
        return Ok(Wake::Never);
    }
    let health = simulation.machines.lock().by_name.get(node).map(|machine| (machine.silent, machine.is_healthy()));
    let Some((false, is_healthy)) = health else { return Ok(Wake::WhenMachinesChange) };
    // A node that is not ready starts nothing and vouches for nothing, but still lets pods go.
    if !is_healthy && pod.metadata.deletion_grace_period_seconds.is_none() {
        return Ok(Wake::WhenMachinesChange);
    }
    match lifecycle.next(pod, Instant::now()) {
        Step::Wait(until) => return Ok(until.map_or(Wake::Never, Wake::At)),
        Step::Report(state) => simulation.report(pod, &state).await?,
        Step::Remove => {
            let same_pod = Preconditions { uid: Some(pod.metadata.uid.clone()), resource_version: None };
            let at_once = DeleteParams::default().grace_period(0).preconditions(same_pod);
            simulation.write_pod(pod.collection().delete(&pod.metadata.name, &at_once)?).await?;
        }
    }
    Ok(Wake::Never)
}

async fn bind(simulation: &Simulation, pod: &Pod) -> Result<Wake> {
    let is_schedulable = pod.spec.scheduler_name == "default-scheduler"
        && pod.spec.scheduling_gates.is_empty()
        && pod.metadata.deletion_grace_period_seconds.is_none()
        && !pod.has_ended()
        && Behavior::of(pod).unwrap_or_default().schedules;
    if !is_schedulable {
        return Ok(Wake::Never);
    }
    let Some(node) = simulation.machines.lock().choose(pod) else { return Ok(Wake::WhenMachinesChange) };
    let name = &pod.metadata.name;
    let binding = serde_json::to_vec(&json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": name, "uid": pod.metadata.uid},
        "target": {"kind": "Node", "name": node},
    }))?;
    simulation
        .write_pod(pod.collection().create_subresource("binding", name, &PostParams::default(), binding)?)
        .await?;
    Ok(Wake::Never)
}
