//! Deletes a Node whose machine is gone, and taints one whose machine is shut down.

use std::time::Duration;

use serde_json::json;
use shoal_cloud::{CallError, Provider, v1::machine::State};
use shoal_runtime::{
    Cache, Change, Context, Controller, Deletion, Error, EventType, ObjectKey, Patch, Registration, Resource, Result,
    Role, Scope, kinds::Taint,
};

use super::cloud_node::CloudNode;
use crate::{Settings, settings::FlagError};

const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";

pub(crate) fn register(settings: &Settings) -> Result<Option<Registration>, FlagError> {
    let period = settings.nodes.node_monitor_period;
    Ok(super::provider(&settings.cloud)?.map(|provider| {
        Registration::new(move |setup| {
            let nodes = setup.watch_primary_if(|change: Change<&CloudNode>| {
                let state = |node: &CloudNode| (node.is_ready(), is_tainted(node));
                !matches!(change, Change::Updated { old, new } if state(old) == state(new))
            });
            CloudNodeLifecycle { nodes, provider, period }
        })
    }))
}

struct CloudNodeLifecycle {
    nodes: Cache<CloudNode>,
    provider: Provider,
    period: Duration,
}

impl Controller for CloudNodeLifecycle {
    const NAME: &'static str = "cloud-node-lifecycle";
    const ACCOUNT: Option<&'static str> = Some("node-controller");
    const COMPONENT: &'static str = "cloud-node-lifecycle-controller";
    const SCOPE: Scope = Scope::Role(Role::Cloud);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(node) = self.nodes.get(key) else { return Ok(()) };
        if node.is_ready() {
            return set_taint(&node, false, cx).await;
        }
        cx.wake_after(self.period);
        cx.forgo_back_off();
        match self.provider.call(async |mut cloud| cloud.get_machine(node.describe()).await).await {
            Ok(machine) => match machine.state() {
                State::Gone => delete(&node, cx).await,
                State::ShutDown => set_taint(&node, true, cx).await,
                State::Running | State::Unknown => Ok(()),
            },
            Err(CallError::Unimplemented) => Ok(()),
            Err(error) => {
                let message = format!("Cannot tell whether the machine of node {key} exists: {error}");
                cx.event(CloudNode::KIND, &node.meta, EventType::Warning, "CheckingMachineFailed", message);
                Err(Error::failed(error))
            }
        }
    }
}

fn is_tainted(node: &CloudNode) -> bool {
    node.spec.taints.iter().any(|taint| taint.key == SHUTDOWN_TAINT)
}

async fn set_taint(node: &CloudNode, wanted: bool, cx: &Context) -> Result {
    if is_tainted(node) == wanted {
        return Ok(());
    }
    let taint = || Taint { key: SHUTDOWN_TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() };
    let others = node.spec.taints.iter().filter(|taint| taint.key != SHUTDOWN_TAINT).cloned();
    let taints: Vec<_> = others.chain(wanted.then(taint)).collect();
    cx.api::<CloudNode>().patch(&node.meta, Patch::Merge(json!({"spec": {"taints": taints}}))).await.map(drop)
}

async fn delete(node: &CloudNode, cx: &Context) -> Result {
    if node.meta.is_terminating() {
        return Ok(());
    }
    let (name, event) = (&node.meta.name, |event_type, reason, message| {
        cx.event(CloudNode::KIND, &node.meta, event_type, reason, message)
    });
    // It may have become ready while the provider was being asked.
    let deleted =
        cx.api::<CloudNode>().delete(&node.meta, Deletion { only_if_unchanged: true, ..Deletion::default() }).await;
    match &deleted {
        Ok(()) => event(
            EventType::Normal,
            "DeletingNode",
            format!("Deleting node {name} because it does not exist in the cloud provider"),
        ),
        Err(error) if error.is_failure() => {
            event(EventType::Warning, "DeletingNodeFailed", format!("Failed deleting node {name}: {error}"))
        }
        Err(_) => {}
    }
    deleted
}
