//! The coordinator's metrics. Those that describe the fleet are zero on any coordinator but the leader.

use std::{collections::BTreeMap, sync::LazyLock, time::Duration};

use prometheus::{IntCounter, IntGauge};
use shoal_api::{split_manager_lease_key, v1};
use shoal_runtime::metrics::{HistogramVec, IntGaugeVec, gauges, histograms, register};
use shoal_seams::Instant;
use shoal_sharding::{KubeVersion, LeaseOrder, Namespaces, Orders, Shard, ShardSet};

use crate::{config::STOCK_LEASE, term::State};

/// A planned move takes a fraction of a second, the fence a second or two, and the timer 11 s by default.
const SECONDS: &[f64] = &[0.05, 0.1, 0.25, 0.5, 1.0, 1.5, 2.5, 5.0, 10.0, 15.0, 30.0, 60.0];

const MOVE: &str = "move";
const FAILOVER: &str = "failover";

macro_rules! metrics {
    ($type:ty, $all:ident: $($constant:ident = $name:literal, $help:literal;)*) => {
        $(pub(crate) static $constant: LazyLock<$type> =
            LazyLock::new(|| register(<$type>::new($name, $help)));)*
        static $all: &[&LazyLock<$type>] = &[$(&$constant),*];
    };
}

metrics! { IntGauge, GAUGES:
    LEADER = "shoal_coordinator_leader", "1 on the leading coordinator.";
    MANAGER_LEASE = "shoal_manager_lease_held", "1 while the fleet holds the manager Lease.";
    LEASE_WANTED = "shoal_manager_lease_wanted", "1 unless the fleet was told to stand by, or to hand back.";
    FENCE_WANTED = "shoal_fence_wanted", "1 unless the coordinator has --fence=timer.";
    PAUSED = "shoal_controllers_paused", "Controllers that are paused by order. All of them count as one.";
    FENCE = "shoal_fence_in_force", "1 while the admission fence is known to be in force.";
    CERTIFICATES_STUCK = "shoal_certificates_stuck", "1 while the leader cannot read, repair or replace a certificate's Secret.";
    SPLIT = "shoal_namespaces_split", "Namespaces that are split by name.";
    WORKERS = "shoal_workers", "Workers whose epochs are live.";
    SKEWED = "shoal_workers_skewed", "Workers that are newer than the oldest API server, or over one version older.";
    STALLED = "shoal_workers_stalled", "Workers that have stalled, now or so lately that they are spared work.";
    UNSERVED = "shoal_shards_unserved", "Shards that could be served and are not.";
    MOVING = "shoal_shards_moving", "Shards that their owners have been asked to release.";
    WAITING = "shoal_shards_waiting", "Shards that are waiting for the fence or the timer to stop a former owner.";
}

metrics! { IntCounter, COUNTERS:
    PLAN_WRITES = "shoal_plan_writes_total", "Versions of the plan that this coordinator stored.";
    PLAN_REBUILDS = "shoal_plan_rebuilds_total", "Times that this coordinator found the plan missing or damaged.";
    FENCE_WRITES = "shoal_fence_writes_total", "Times that this coordinator tightened or repaired the fence.";
    MOVES = "shoal_shard_moves_total", "Planned moves that this coordinator began.";
    REVOCATIONS = "shoal_worker_revocations_total", "Workers whose epochs ended with shards that had to wait.";
}

static MASTER: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    gauges("leader_election_master_status", "1 on the leading coordinator, while the fleet holds the Lease.", &["name"])
});
static KUBERNETES: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "1 for the version of the oldest API server, and for each that some worker behaves as.";
    gauges("shoal_kubernetes_version_info", help, &["of", "version"])
});
static ISOLATED: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help =
        "1 for each namespace that is not served, as it has killed or stalled workers, and 0 while it is retried.";
    gauges("shoal_namespace_isolated", help, &["name"])
});
static FAILING: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    let help = "Workers that cannot list or watch a kind, with the controllers that wait for it.";
    gauges("shoal_kind_failing", help, &["resource", "obstacle", "waiting"])
});
static HANDOFFS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "From the plan that takes a shard from its owner until another serves it.";
    histograms("shoal_handoff_duration_seconds", help, &["kind"], SECONDS)
});
static FENCINGS: LazyLock<HistogramVec> = LazyLock::new(|| {
    histograms("shoal_fence_duration_seconds", "From an edit of the fence until it is in force.", &[], SECONDS)
});

/// Zeroes the gauges, and makes every metric visible before its first event.
pub(crate) fn clear() {
    GAUGES.iter().for_each(|gauge| gauge.set(0));
    COUNTERS.iter().for_each(|counter| counter.inc_by(0));
    for kind in [MOVE, FAILOVER] {
        HANDOFFS.with_label_values(&[kind]);
    }
    FENCINGS.with_label_values::<&str>(&[]);
    KUBERNETES.reset();
    ISOLATED.reset();
    FAILING.reset();
    publish_leases(&[], false);
}

/// After a handback a Lease may bear the fleet's name until another takes it, though no worker acts.
pub(crate) fn publish_leases(leases: &[v1::ManagerLease], handed_back: bool) {
    MANAGER_LEASE.set((!leases.is_empty() && leases.iter().all(|lease| lease.held)).into());
    MASTER.reset();
    for lease in leases {
        MASTER.with_label_values(&[split_manager_lease_key(&lease.name).1]).set((lease.held && !handed_back).into());
    }
    // Only workers know the Lease's name, and they tell only the leader.
    if leases.is_empty() {
        MASTER.with_label_values(&[STOCK_LEASE]).set(0);
    }
}

pub(crate) fn publish_orders(orders: &Orders, standby: bool) {
    LEASE_WANTED.set(orders.lease.map_or(!standby, |order| order != LeaseOrder::Handback).into());
    PAUSED.set(orders.paused.len() as i64);
}

pub(crate) fn publish_versions(state: &State, servers: KubeVersion) {
    let workers = state.sessions.values().filter_map(|session| session.hello.kubernetes.parse::<KubeVersion>().ok());
    SKEWED.set(workers.clone().filter(|version| !version.suits(servers)).count() as i64);
    KUBERNETES.reset();
    for (of, version) in workers.map(|version| ("workers", version)).chain([("servers", servers)]) {
        KUBERNETES.with_label_values(&[of, &version.to_string()]).set(1);
    }
}

pub(crate) fn fenced_after(wait: Duration) {
    FENCINGS.with_label_values::<&str>(&[]).observe(wait.as_secs_f64());
}

pub(crate) fn publish(state: &State, handoffs: &mut Handoffs, now: Instant) {
    let (plan, overview) = (state.leader.plan(), state.leader.overview(now));
    let (moving, waiting) = (plan.moving(), plan.waiting());
    WORKERS.set(plan.members().len() as i64);
    SPLIT.set(plan.layout().split_namespaces().filter(|name| *name != Namespaces::ALL).count() as i64);
    UNSERVED.set(overview.unserved.len() as i64);
    MOVING.set(moving.len() as i64);
    WAITING.set(waiting.len() as i64);
    STALLED.set(plan.members().values().filter_map(|member| state.leader.stall(member.instance, now)).count() as i64);
    ISOLATED.reset();
    for (namespace, isolation) in plan.quarantine().isolations() {
        ISOLATED.with_label_values(&[namespace]).set((!isolation.retrying).into());
    }
    FAILING.reset();
    for v1::FailingKind { resource, obstacle, waiting, workers, .. } in state.failing_kinds(now) {
        FAILING.with_label_values(&[resource, obstacle, waiting.join(",")]).set(workers.len() as i64);
    }

    // A fleet that stands by serves nothing, however well its shards move.
    if !state.manager_leases.iter().any(|lease| lease.held) {
        return handoffs.0.clear();
    }
    for (kind, took) in handoffs.follow(moving, waiting, overview.served, now) {
        HANDOFFS.with_label_values(&[kind]).observe(took.as_secs_f64());
    }
}

/// The shards that are between owners: why, and since when.
#[derive(Default)]
pub(crate) struct Handoffs(BTreeMap<Shard, (&'static str, Instant)>);

impl Handoffs {
    /// Returns the handoffs that have ended.
    fn follow(
        &mut self,
        moving: ShardSet,
        waiting: ShardSet,
        served: ShardSet,
        now: Instant,
    ) -> Vec<(&'static str, Duration)> {
        for shard in moving.iter() {
            self.0.entry(shard).or_insert((MOVE, now));
        }
        for shard in waiting.iter() {
            self.0.entry(shard).or_insert((FAILOVER, now)).0 = FAILOVER;
        }
        // The old owner of a moving shard may still be serving it.
        let arrived = served - moving;
        let ended = self.0.extract_if(.., |shard, _| arrived.contains(*shard));
        ended.map(|(_, (kind, since))| (kind, now - since)).collect()
    }
}

#[test]
fn a_handoff_lasts_until_the_shard_is_served_and_a_move_can_end_as_a_failover() {
    let [a, b] = [1, 2].map(|slot| ShardSet::from_iter([shoal_sharding::Slot(slot)]));
    let (mut handoffs, start, none) = (Handoffs::default(), Instant::now(), ShardSet::EMPTY);
    let second = Duration::from_secs(1);
    assert_eq!(handoffs.follow(a | b, none, a | b, start), []);
    assert_eq!(handoffs.follow(none, b, a, start + second), [(MOVE, second)]);
    assert_eq!(handoffs.follow(none, none, a, start + second * 2), []);
    assert_eq!(handoffs.follow(none, none, a | b, start + second * 3), [(FAILOVER, second * 3)]);
}
