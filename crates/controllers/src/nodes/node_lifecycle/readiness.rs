//! Marks the pods of a silent Node as not ready, as their kubelet cannot. Each slot handles its own pods.
//!
//! It goes by the Node's condition and not by its change, so a worker finishes what another began.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, Error, EventType, Keys, Memory, ObjectKey, Patch, Priority, Registration,
    Resource, Result, Scope, Truth,
    kinds::{Node, Pod},
};

use super::heartbeats::is_unknown;
use crate::{
    nodes::ACCOUNT,
    pods::{SlotKey, slot_of},
    requests::try_all,
};

pub(super) fn register() -> Registration {
    Registration::new(|setup| {
        let this = Readiness { pods: setup.cache(), nodes: setup.cache(), marked: Arc::default() };
        setup.watch_with(&this, |this, change: Change<&Pod>, keys| match change.after() {
            Some(pod) => this.inspect(pod, keys),
            None => this.marked.forget(&change.latest().meta.key()),
        });
        setup.watch_with(&this, |this, change: Change<&Node>, keys| {
            if let Some(node) = change.after().filter(|node| is_unknown(node)) {
                this.pods.indexed(Pod::on_node(&node.meta.name)).iter().for_each(|pod| this.inspect(pod, keys));
            }
        });
        this
    })
}

#[derive(Clone)]
struct Readiness {
    pods: Cache<Pod>,
    nodes: Cache<Node>,
    /// For each pod, the start of the silence that it was marked for. A kubelet that comes back may report on its
    /// pods before its Node, and must not be fought.
    marked: Arc<Memory<Option<Timestamp>>>,
}

fn silent_since(node: &Node) -> Option<Timestamp> {
    node.condition("Ready")?.since
}

impl Readiness {
    fn needs_mark(&self, pod: &Pod, node: &Node) -> bool {
        is_unknown(node)
            && pod.condition("Ready").is_some_and(|ready| ready.status != Truth::False)
            && self.marked.recall(&pod.meta).is_none_or(|since| *since != silent_since(node))
    }

    /// A key stands for all of one slot's pods on one Node, which then share a live read.
    fn inspect(&self, pod: &Pod, keys: &Keys<SlotKey>) {
        let object = ObjectKey::cluster_scoped(pod.node_name.clone());
        if self.nodes.get(&object).is_some_and(|node| self.needs_mark(pod, &node)) {
            keys.add(SlotKey { object, slot: slot_of(pod, keys.layout()) });
        }
    }

    async fn mark(&self, pod: &Pod, node: &Node, cx: &Context) -> Result {
        let ready = json!({"type": "Ready", "status": "False", "lastTransitionTime": cx.now()});
        let patch = Patch::Strategic(json!({"status": {"conditions": [ready]}}));
        // Services send the pod traffic until this is done.
        cx.api::<Pod>().with_priority(Priority::Urgent).patch_status(&pod.meta, patch).await?;
        self.marked.keep(cx, &pod.meta, silent_since(node));
        cx.event(Pod::KIND, &pod.meta, EventType::Warning, "NodeNotReady", "Node is not ready");
        Ok(())
    }
}

impl Controller<SlotKey> for Readiness {
    const NAME: &'static str = "node-pod-readiness";
    const ACCOUNT: Option<&'static str> = ACCOUNT;
    const SCOPE: Scope = Scope::Keyed(None);
    /// Stock tries again each time that it looks at the nodes.
    const LONGEST_RETRY: Duration = Duration::from_secs(5);

    async fn reconcile(&self, key: &SlotKey, cx: &Context) -> Result {
        let Some(node) = self.nodes.get(&key.object) else { return Ok(()) };
        let (mut pods, layout) = (self.pods.indexed(Pod::on_node(&node.meta.name)), cx.layout());
        pods.retain(|pod| slot_of(pod, &layout) == key.slot && self.needs_mark(pod, &node));
        if pods.is_empty() {
            return Ok(());
        }
        if !cx.api::<Node>().get(&key.object).await?.is_some_and(|live| is_unknown(&live)) {
            return Err(Error::stale("the Node has come back"));
        }
        try_all(pods.iter().map(|pod| self.mark(pod, &node, cx)).collect()).await.map(drop)
    }
}
