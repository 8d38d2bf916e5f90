//! Notices the Nodes that fail, and says so in their conditions, their taints and their pods.
//!
//! It has three parts. This one keeps each Node's taints and deprecated labels in step with its conditions. The
//! [`monitor`] listens to heartbeats, and decides which Nodes are emptied when. [`readiness`] runs in every slot.

mod arrivals;
mod heartbeats;
mod labels;
mod monitor;
mod readiness;
mod taints;
mod zones;

use jiff::Timestamp;
use serde_json::{Value, json};
use shoal_runtime::{Cache, Context, Controller, ObjectKey, Patch, Registration, Result, Role, Scope, kinds::Node};

use super::ACCOUNT;
use crate::Settings;

pub(crate) fn register(settings: &Settings) -> Registration {
    Registration::new(|setup| NodeLifecycle { nodes: setup.watch_primary_if(|change| change.after().is_some()) })
        .and(monitor::register(settings.nodes.clone()))
        .and(readiness::register())
}

struct NodeLifecycle {
    nodes: Cache<Node>,
}

impl Controller for NodeLifecycle {
    const NAME: &'static str = "node-lifecycle";
    const ACCOUNT: Option<&'static str> = ACCOUNT;
    const SCOPE: Scope = Scope::Role(Role::NodeLifecycle);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        if let Some(node) = self.nodes.get(key)
            && let Some(patch) = correction(&node, cx.now())
        {
            cx.api::<Node>().patch(&node.meta, Patch::Merge(patch)).await?;
        }
        Ok(())
    }
}

/// The one patch that puts a Node right, if it needs any.
fn correction(node: &Node, now: Timestamp) -> Option<Value> {
    let mut patch = Value::Null;
    if let Some(taints) = taints::corrected(node, now) {
        patch["spec"]["taints"] = json!(taints);
    }
    for (key, value) in labels::outdated(&node.meta.labels) {
        patch["metadata"]["labels"][key] = value.into();
    }
    (!patch.is_null()).then_some(patch)
}
