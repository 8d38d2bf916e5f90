//! Evicts the pods that do not, or no longer, tolerate their Node's `NoExecute` taints. Each slot handles its own pods.

mod deadline;

use std::sync::{Arc, LazyLock};

use deadline::{Countdown, Rules};
use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, Error, Keys, Memory, ObjectKey, Patch, Registration, Result, Scope,
    kinds::{Node, Pod, Taint},
    metrics,
};

use super::{
    eviction::{Evictor, is_evicted},
    toleration_operators,
};
use crate::{
    Settings,
    pods::{SlotKey, slot_of},
};

static EVICTOR: Evictor = Evictor {
    event_reason: "TaintManagerEviction",
    condition_reason: "DeletionByTaintManager",
    condition_message: "Taint manager: deleting due to NoExecute taint",
    deletions: LazyLock::new(|| {
        metrics::counters("taint_eviction_controller_pod_deletions_total", "Pods deleted for a Node's taint.", &[])
    }),
};

pub(crate) fn register(settings: &Settings) -> Registration {
    let rules =
        Rules { operators: toleration_operators(settings.features), grace: settings.nodes.node_monitor_grace_period };
    Registration::new(move |setup| {
        let this = TaintEviction { pods: setup.cache(), nodes: setup.cache(), countdowns: Arc::default(), rules };
        setup.watch_with(&this, TaintEviction::on_pod_change);
        setup.watch_with(&this, TaintEviction::on_node_change);
        this
    })
}

#[derive(Clone)]
struct TaintEviction {
    pods: Cache<Pod>,
    nodes: Cache<Node>,
    /// Kept for the Event when an eviction is cancelled, and for a `timeAdded` that could not be written to the Node.
    countdowns: Arc<Memory<Countdown>>,
    rules: Rules,
}

fn evicting_taints(node: Option<&Node>) -> impl Iterator<Item = &Taint> {
    node.into_iter().flat_map(deadline::evicting_taints)
}

impl TaintEviction {
    fn node_of(&self, pod: &Pod) -> Option<Arc<Node>> {
        self.nodes.get(&ObjectKey::cluster_scoped(pod.node_name.clone()))
    }

    fn on_pod_change(&self, change: Change<&Pod>, keys: &Keys<SlotKey>) {
        match change.after() {
            Some(pod) if evicting_taints(self.node_of(pod).as_deref()).next().is_some() => {
                keys.add(SlotKey::of_pod(pod, keys.layout()));
            }
            Some(_) => {}
            None => self.countdowns.forget(&change.latest().meta.key()),
        }
    }

    fn on_node_change(&self, change: Change<&Node>, keys: &Keys<SlotKey>) {
        if evicting_taints(change.before()).ne(evicting_taints(change.after())) {
            let pods = self.pods.indexed(Pod::on_node(&change.latest().meta.name));
            keys.add_all(pods.iter().map(|pod| SlotKey::of_pod(pod, keys.layout())));
        }
    }

    /// `kubectl taint` gives a taint no date, and without one the next worker would start counting again.
    async fn date_taints(&self, node: &Node, taints: Vec<Taint>, cx: &Context) -> Result {
        match cx.api::<Node>().patch(&node.meta, Patch::Merge(json!({"spec": {"taints": taints}}))).await {
            Err(error) if error.is_failure() => {
                tracing::warn!(%error, "cannot date a Node's taint, so a handoff would restart the pod's toleration");
                Ok(())
            }
            patched => patched.map(drop),
        }
    }
}

impl Controller<SlotKey> for TaintEviction {
    const NAME: &'static str = "taint-eviction";
    const ACCOUNT: Option<&'static str> = super::ACCOUNT;
    const COMPONENT: &'static str = "taint-eviction-controller";
    const SCOPE: Scope = Scope::Keyed(None);

    async fn reconcile(&self, key: &SlotKey, cx: &Context) -> Result {
        let is_ours = |pod: &Arc<Pod>| slot_of(pod, &cx.layout()) == key.slot && !is_evicted(pod);
        let Some(pod) = self.pods.get(&key.object).filter(is_ours) else { return Ok(()) };
        let (earlier, now) = (self.countdowns.recall(&pod.meta), cx.now());
        let count = |node: &Node| Countdown::of(&pod, node, earlier.as_deref(), self.rules, now);

        let Some((countdown, node)) = self.node_of(&pod).and_then(|node| Some((count(&node)?, node))) else {
            if earlier.is_some() {
                self.countdowns.forget(&key.object);
                EVICTOR.announce(cx, &pod, format!("Cancelling deletion of Pod {key}"));
            }
            return Ok(());
        };
        if now < countdown.deadline {
            cx.wake_at(countdown.deadline);
            if let Some(taints) = countdown.dated_taints(&node, earlier.as_deref()) {
                self.date_taints(&node, taints, cx).await?;
            }
            self.countdowns.keep(cx, &pod.meta, countdown);
            return Ok(());
        }
        let live = cx.api::<Node>().get(&node.meta.key()).await?;
        if live.and_then(|node| count(&node)).is_none_or(|countdown| now < countdown.deadline) {
            return Err(Error::stale("the Node's taints have changed"));
        }
        EVICTOR.evict(cx, &pod, format!("Marking for deletion Pod {key}")).await
    }
}
