//! Goes over all Nodes in each period: marks the silent ones `Unknown`, then starts the evictions that their zones
//! allow.
//!
//! It remembers only timers. A new holder of the role starts them again, which can only make it act later.

use std::{sync::Arc, time::Duration};

use serde_json::json;
use shoal_runtime::{
    Cache, Change, Context, Controller, EventType, Meta, ObjectKey, Patch, Priority, Registration, Resource, Result,
    Role, Scope, Tenure, Uid,
    kinds::{Node, Taint},
};
use shoal_seams::{HashMap, Instant};

use super::{
    arrivals::Arrivals,
    heartbeats::{Heartbeat, NodeHealth, is_unknown, unknown_status},
    taints,
    zones::{EVICTIONS, EvictionRate, Gauges, ROUNDS, Zone, ZoneStates},
};
use crate::{
    nodes::{ACCOUNT, all_nodes, announce_status},
    requests::try_all,
    settings::NodeSettings,
};

/// Stock looks this often for a Node to empty, which bounds a zone's rate.
const MIN_PAUSE: Duration = Duration::from_millis(100);

pub(super) fn register(settings: NodeSettings) -> Registration {
    Registration::new(move |setup| {
        let arrivals =
            Arc::new(Arrivals::new(settings.node_monitor_period.saturating_add(settings.node_monitor_grace_period)));
        let nodes = setup.watch_with(&arrivals, |arrivals, change: Change<&Node>, keys| {
            if let Change::Added(node) = change {
                arrivals.add(node.meta.clone());
            }
            keys.add_all(change.before().is_none().then(all_nodes));
        });
        Monitor { settings, nodes, leases: setup.cache(), arrivals, state: Tenure::default() }
    })
}

struct Monitor {
    settings: NodeSettings,
    nodes: Cache<Node>,
    leases: Cache<Heartbeat>,
    arrivals: Arc<Arrivals>,
    state: Tenure<MonitorState>,
}

#[derive(educe::Educe)]
#[educe(Default)]
struct MonitorState {
    #[educe(Default = Instant::now())]
    began: Instant,
    last_round: Option<Instant>,
    /// From the start of one round to that of the next.
    pause: Duration,
    nodes: HashMap<Uid, (Arc<Node>, NodeHealth)>,
    /// When each zone last emptied a Node, or was last halted.
    turns: HashMap<String, Instant>,
    is_outage: bool,
    gauges: Gauges,
}

impl Controller for Monitor {
    const NAME: &'static str = "node-monitor";
    const ACCOUNT: Option<&'static str> = ACCOUNT;
    const SCOPE: Scope = Scope::Role(Role::NodeLifecycle);
    /// Stock's period.
    const LONGEST_RETRY: Duration = Duration::from_secs(5);

    async fn reconcile(&self, _: &ObjectKey, cx: &Context) -> Result {
        let (mut state, now) = (self.state.enter(cx).await, Instant::now());
        let (mut started, mut outcome) = (state.last_round.unwrap_or(now), Ok(()));
        if now - started >= state.pause {
            self.listen(&mut state, now, cx);
            (started, state.last_round, state.pause) = (now, Some(now), self.settings.node_monitor_period);
            let marked = self.mark_silent(&mut state, now, cx).await;
            outcome = self.pace_evictions(&mut state, now, cx).await.and(marked);
            ROUNDS.with_label_values::<&str>(&[]).observe(now.elapsed().as_secs_f64());
        }
        cx.wake_after(state.pause.saturating_sub(started.elapsed()));
        outcome
    }
}

impl Monitor {
    fn listen(&self, state: &mut MonitorState, now: Instant, cx: &Context) {
        let announce = |meta: &Meta, reason, what: String| {
            cx.event(Node::KIND, meta, EventType::Normal, reason, format!("Node {} event: {what}", meta.name));
        };
        for meta in self.arrivals.take() {
            announce(&meta, "RegisteredNode", format!("Registered Node {} in Controller", meta.name));
        }
        let mut known = std::mem::take(&mut state.nodes);
        for node in self.nodes.all() {
            let (meta, lease) = (&node.meta, self.leases.get(&Heartbeat::key(&node)));
            let mut node_health =
                known.remove(&meta.uid).map_or_else(|| NodeHealth::new(&node, lease.as_deref(), now), |it| it.1);
            node_health.listen(&node, lease.as_deref(), now);
            state.nodes.insert(meta.uid.clone(), (node, node_health));
        }
        for (node, _) in known.values() {
            announce(&node.meta, "RemovingNode", format!("Removing Node {} from Controller", node.meta.name));
        }
    }

    fn is_overdue(&self, node: &Node, node_health: &NodeHealth, now: Instant) -> bool {
        let grace = match node.condition("Ready") {
            Some(_) => self.settings.node_monitor_grace_period,
            None => self.settings.node_startup_grace_period,
        };
        !is_unknown(node) && node_health.silence(now) > grace
    }

    async fn mark_silent(&self, state: &mut MonitorState, now: Instant, cx: &Context) -> Result {
        let overdue = state.nodes.values_mut().filter(|(node, node_health)| self.is_overdue(node, node_health, now));
        try_all(overdue.map(|(node, node_health)| self.mark(node, node_health, now, cx)).collect()).await.map(drop)
    }

    /// Either watch may lag. The Lease is read live, and a newer status makes the patch conflict.
    async fn mark(&self, node: &Node, node_health: &mut NodeHealth, now: Instant, cx: &Context) -> Result {
        let lease = cx.api::<Heartbeat>().get(&Heartbeat::key(node)).await?;
        node_health.listen(node, lease.as_ref(), Instant::now());
        if self.is_overdue(node, node_health, now) {
            let patch = Patch::Strategic(unknown_status(node, cx.now()));
            cx.api::<Node>().with_priority(Priority::Normal).patch_status(&node.meta, patch).await?;
            tracing::info!(node = %node.meta.name, silence = ?node_health.silence(now), "marked a silent Node as Unknown");
            if node.is_ready() {
                announce_status(cx, node, "NodeNotReady");
            }
        }
        Ok(())
    }

    async fn pace_evictions(&self, state: &mut MonitorState, now: Instant, cx: &Context) -> Result {
        // Several heartbeats long, and yet over well before the first of the Nodes that fell silent is marked.
        let lately = self.settings.node_monitor_grace_period / 2;
        let node_health = |node: &Node| state.nodes.get(&node.meta.uid).map(|(_, node_health)| node_health);
        let nodes = self.nodes.all();
        let zone_states = ZoneStates::of(&nodes, |node| {
            node_health(node).is_some_and(|node_health| node_health.was_heard_within(lately, now))
        });
        state.gauges.show(&zone_states);
        state.turns.retain(|name, _| zone_states.zones.contains_key(name));
        match (std::mem::replace(&mut state.is_outage, zone_states.is_outage()), zone_states.is_outage()) {
            (false, true) => tracing::warn!("no Node is ready, so evictions are called off"),
            (true, false) => tracing::info!("a Node is ready again, so evictions resume"),
            _ => {}
        }

        let mut due = Vec::new();
        for name in zone_states.zones.keys() {
            state.turns.entry(name.clone()).or_insert(state.began);
        }
        for (name, turn) in &mut state.turns {
            let Some(zone) = zone_states.zones.get(name) else { continue };
            match zone_states.eviction_rate(zone, &self.settings) {
                // Nodes then have one interval in which to come back, once evictions resume.
                EvictionRate::Halted => *turn = now,
                EvictionRate::Every(interval) if !zone.waiting.is_empty() => {
                    let previous = (turn.elapsed() >= interval).then(|| std::mem::replace(turn, Instant::now()));
                    let next = now.elapsed().saturating_add(interval.saturating_sub(turn.elapsed()));
                    state.pause = state.pause.min(next.max(MIN_PAUSE));
                    if let Some(previous) = previous {
                        due.push(async move {
                            empty_next(name, zone, cx).await.inspect_err(|error| {
                                // A Node that has just changed or gone does not count against its zone's eviction rate.
                                if matches!(error.code(), Some(404 | 409)) && !error.is_in_doubt() {
                                    *turn = previous;
                                }
                            })
                        });
                    }
                }
                EvictionRate::Every(_) | EvictionRate::Doubtful => {}
            }
        }
        if zone_states.is_outage() {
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
