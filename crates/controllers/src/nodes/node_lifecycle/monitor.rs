//! Goes over all Nodes in each period: marks the silent ones `Unknown`, then starts the evictions that their zones
//! allow.
//!
//! All that it remembers are clocks. A new holder of the role starts them again, which can only make it act later.

use std::{sync::Arc, time::Duration};

use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, EventType, Meta, ObjectKey, Patch, Priority, Registration, Resource, Result,
    Scope, Tenure, Uid,
    kinds::{Node, Taint},
};
use shoal_seams::{HashMap, Instant};
use shoal_sharding::Role;

use super::{
    arrivals::Arrivals,
    heartbeats::{Heartbeat, Pulse, is_unknown, unknown_status},
    taints,
    zones::{EVICTIONS, Gauges, Pace, ROUNDS, Survey, Zone},
};
use crate::{
    nodes::{ACCOUNT, all_nodes, announce_status},
    requests::try_all,
    settings::NodeSettings,
};

/// Stock looks this often for a Node to empty, which bounds a zone's rate.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

pub(super) fn register(settings: NodeSettings) -> Registration {
    Registration::new(move |setup| {
        let arrivals =
            Arc::new(Arrivals::new(settings.node_monitor_period.saturating_add(settings.node_monitor_grace_period)));
        let for_trigger = arrivals.clone();
        let nodes = setup.watch(move |change: Change<&Node>, keys| {
            if let Change::Added(node) = change {
                for_trigger.add(node.meta.clone());
            }
            keys.add_all(change.before().is_none().then(all_nodes));
        });
        Monitor { settings, nodes, leases: setup.cache(), arrivals, vigil: Tenure::default() }
    })
}

struct Monitor {
    settings: NodeSettings,
    nodes: Cache<Node>,
    leases: Cache<Heartbeat>,
    arrivals: Arc<Arrivals>,
    vigil: Tenure<Vigil>,
}

struct Vigil {
    began: Instant,
    last_round: Option<Instant>,
    /// From the start of one round to that of the next.
    pause: Duration,
    nodes: HashMap<Uid, (Arc<Node>, Pulse)>,
    /// When each zone last emptied a Node, or was last halted.
    turns: HashMap<String, Instant>,
    is_outage: bool,
    gauges: Gauges,
}

impl Default for Vigil {
    fn default() -> Self {
        Self {
            began: Instant::now(),
            last_round: None,
            pause: Duration::ZERO,
            nodes: HashMap::default(),
            turns: HashMap::default(),
            is_outage: false,
            gauges: Gauges::default(),
        }
    }
}

impl Controller for Monitor {
    const NAME: &'static str = "node-monitor";
    const ACCOUNT: Option<&'static str> = ACCOUNT;
    const SCOPE: Scope = Scope::Role(Role::NodeLifecycle);
    /// Stock's period.
    const LONGEST_RETRY: Duration = Duration::from_secs(5);
    type Key = ObjectKey;

    async fn reconcile(&self, _: &ObjectKey, cx: &Context) -> Result {
        let (mut vigil, now) = (self.vigil.enter(cx).await, Instant::now());
        let (mut started, mut outcome) = (vigil.last_round.unwrap_or(now), Ok(()));
        if now - started >= vigil.pause {
            self.listen(&mut vigil, now, cx);
            (started, vigil.last_round, vigil.pause) = (now, Some(now), self.settings.node_monitor_period);
            let marked = self.mark_silent(&mut vigil, now, cx).await;
            outcome = self.pace_evictions(&mut vigil, now, cx).await.and(marked);
            ROUNDS.with_label_values::<&str>(&[]).observe(now.elapsed().as_secs_f64());
        }
        cx.wake_after(vigil.pause.saturating_sub(started.elapsed()));
        outcome
    }
}

impl Monitor {
    fn listen(&self, vigil: &mut Vigil, now: Instant, cx: &Context) {
        let announce = |meta: &Meta, reason, what: String| {
            cx.event(Node::KIND, meta, EventType::Normal, reason, format!("Node {} event: {what}", meta.name));
        };
        for meta in self.arrivals.take() {
            announce(&meta, "RegisteredNode", format!("Registered Node {} in Controller", meta.name));
        }
        let mut known = std::mem::take(&mut vigil.nodes);
        for node in self.nodes.all() {
            let (meta, lease) = (&node.meta, self.leases.get(&Heartbeat::key(&node)));
            let mut pulse = known.remove(&meta.uid).map_or_else(|| Pulse::new(&node, lease.as_deref(), now), |it| it.1);
            pulse.listen(&node, lease.as_deref(), now);
            vigil.nodes.insert(meta.uid.clone(), (node, pulse));
        }
        for (node, _) in known.values() {
            announce(&node.meta, "RemovingNode", format!("Removing Node {} from Controller", node.meta.name));
        }
    }

    fn is_overdue(&self, node: &Node, pulse: &Pulse, now: Instant) -> bool {
        let grace = match node.condition("Ready") {
            Some(_) => self.settings.node_monitor_grace_period,
            None => self.settings.node_startup_grace_period,
        };
        !is_unknown(node) && pulse.silence(now) > grace
    }

    async fn mark_silent(&self, vigil: &mut Vigil, now: Instant, cx: &Context) -> Result {
        let overdue = vigil.nodes.values_mut().filter(|(node, pulse)| self.is_overdue(node, pulse, now));
        try_all(overdue.map(|(node, pulse)| self.mark(node, pulse, now, cx)).collect()).await.map(drop)
    }

    /// Either watch may lag. The Lease is read live, and a newer status makes the patch conflict.
    async fn mark(&self, node: &Node, pulse: &mut Pulse, now: Instant, cx: &Context) -> Result {
        let lease = cx.api::<Heartbeat>().get(&Heartbeat::key(node)).await?;
        pulse.listen(node, lease.as_ref(), Instant::now());
        if self.is_overdue(node, pulse, now) {
            let patch = Patch::Strategic(unknown_status(node, cx.now()));
            cx.api::<Node>().with_priority(Priority::Normal).patch_status(&node.meta, patch).await?;
            tracing::info!(node = %node.meta.name, silence = ?pulse.silence(now), "marked a silent Node as Unknown");
            if node.is_ready() {
                announce_status(cx, node, "NodeNotReady");
            }
        }
        Ok(())
    }

    async fn pace_evictions(&self, vigil: &mut Vigil, now: Instant, cx: &Context) -> Result {
        // Several heartbeats long, and yet over well before the first of the Nodes that fell silent is marked.
        let lately = self.settings.node_monitor_grace_period / 2;
        let pulse = |node: &Node| vigil.nodes.get(&node.meta.uid).map(|(_, pulse)| pulse);
        let nodes = self.nodes.all();
        let survey = Survey::of(&nodes, |node| pulse(node).is_some_and(|pulse| pulse.was_heard_within(lately, now)));
        vigil.gauges.show(&survey);
        vigil.turns.retain(|name, _| survey.zones.contains_key(name));
        match (std::mem::replace(&mut vigil.is_outage, survey.is_outage()), survey.is_outage()) {
            (false, true) => tracing::warn!("no Node is ready, so evictions are called off"),
            (true, false) => tracing::info!("a Node is ready again, so evictions resume"),
            _ => {}
        }

        let mut due = Vec::new();
        for name in survey.zones.keys() {
            vigil.turns.entry(name.clone()).or_insert(vigil.began);
        }
        for (name, turn) in &mut vigil.turns {
            let Some(zone) = survey.zones.get(name) else { continue };
            match survey.pace(zone, &self.settings) {
                // Nodes then have one interval in which to come back, once evictions resume.
                Pace::Halted => *turn = now,
                Pace::Every(interval) if !zone.waiting.is_empty() => {
                    let previous = (turn.elapsed() >= interval).then(|| std::mem::replace(turn, Instant::now()));
                    let next = now.elapsed().saturating_add(interval.saturating_sub(turn.elapsed()));
                    vigil.pause = vigil.pause.min(next.max(SHORTEST_PAUSE));
                    if let Some(previous) = previous {
                        due.push(async move {
                            empty_next(name, zone, cx).await.inspect_err(|error| {
                                // A Node that has just changed or gone does not cost its zone the turn.
                                if matches!(error.code(), Some(404 | 409)) && !error.is_in_doubt() {
                                    *turn = previous;
                                }
                            })
                        });
                    }
                }
                Pace::Every(_) | Pace::Doubtful => {}
            }
        }
        if survey.is_outage() {
            let spare = |node| Some(set_taints(node, taints::without_eviction(node)?, cx));
            return try_all(nodes.iter().map(Arc::as_ref).filter_map(spare).collect()).await.map(drop);
        }
        try_all(due).await.map(drop)
    }
}

/// Starts one eviction. A Node that may not be tainted holds up no other.
async fn empty_next(name: &str, zone: &Zone, cx: &Context) -> Result {
    let mut outcome = Ok(());
    for node in &zone.waiting {
        match set_taints(node, taints::with_eviction(node, cx.now()), cx).await {
            Ok(()) => {
                tracing::info!(node = %node.meta.name, "started to evict a failed Node's pods");
                EVICTIONS.with_label_values(&[name]).inc();
                break;
            }
            Err(error) if error.is_refusal() => outcome = Err(error),
            // The write may have landed, so no other Node may follow it.
            Err(error) => return Err(error),
        }
    }
    outcome
}

async fn set_taints(node: &Node, taints: Vec<Taint>, cx: &Context) -> Result {
    cx.api::<Node>().patch(&node.meta, Patch::Merge(json!({"spec": {"taints": taints}}))).await.map(drop)
}
