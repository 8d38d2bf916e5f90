//! What the simulation's tasks share: the machines, and a bounded way to write.

use std::time::Duration;

use anyhow::{Result, ensure};
use kube::core::params::{GetParams, Patch, PatchParams};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{Semaphore, watch};

use super::placement::Machines;
use super::pod::Pod;
use super::status::{self, State};
use crate::eventually;

/// Enough to keep an API server busy, and well within the streams that it allows on one connection.
const POD_WRITES_IN_FLIGHT: usize = 32;
/// Keeps tasks from spinning while the API server is down, and adds little once it is back.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Simulation {
    pub client: kube::Client,
    pub(super) machines: Mutex<Machines>,
    /// Wakes the pods that wait for a node to take them, or to come back.
    pub machines_changed: watch::Sender<()>,
    pod_writes: Semaphore,
}

impl Simulation {
    pub fn new(client: kube::Client) -> Self {
        Self {
            client,
            machines: Mutex::default(),
            machines_changed: watch::Sender::new(()),
            pod_writes: Semaphore::new(POD_WRITES_IN_FLIGHT),
        }
    }

    pub(super) fn change_machines<T>(&self, change: impl FnOnce(&mut Machines) -> T) -> T {
        let result = change(&mut self.machines.lock());
        self.machines_changed.send_replace(());
        result
    }

    pub async fn write_pod(&self, request: http::Request<Vec<u8>>) -> Result<()> {
        let _permit = self.pod_writes.acquire().await?;
        self.client.request_text(request).await?;
        Ok(())
    }

    pub(super) async fn report(&self, pod: &Pod, state: &State) -> Result<()> {
        let patch = status::patch(pod, state, &now());
        self.write_pod(status_patch(&pod.collection(), &pod.metadata.name, patch)?).await
    }

    /// Reports a state for a pod, as soon as it is bound.
    pub async fn steer(&self, namespace: &str, name: &str, state: State) -> Result<()> {
        let pods = kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
        // Repeats when the pod changes between the read and the write.
        eventually(&format!("pod {name} becomes {state:?}"), || async {
            let pod: Pod = self.send(pods.get(name, &GetParams::default())?).await?;
            ensure!(pod.spec.node_name.is_some(), "it is bound to no node");
            ensure!(!pod.has_ended(), "it has already ended");
            self.report(&pod, &state).await
        })
        .await
    }

    pub async fn send<T: DeserializeOwned>(&self, request: http::Request<Vec<u8>>) -> Result<T> {
        Ok(self.client.request(request).await?)
    }
}

pub(super) fn status_patch(
    collection: &kube::core::Request,
    name: &str,
    patch: Value,
) -> Result<http::Request<Vec<u8>>> {
    Ok(collection.patch_subresource("status", name, &PatchParams::default(), &Patch::Strategic(patch))?)
}

/// The time, as the API writes it.
pub(super) fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
