//! Real coordinators, workers and controllers on one thread and a paused clock, over an API server in memory.
//!
//! A seed decides the [`scenario`], what the [`user`] does, every latency and every choice of tokio's, so it replays
//! exactly. The [`checks`] judge each write as it is stored, and the cluster once it has settled.

mod checks;
mod cluster;
mod containment;
mod dependencies;
mod failover;
mod faults;
mod fleet;
mod grpc;
mod kubelet;
mod manifests;
mod network;
mod objects;
mod request;
mod runner;
mod scenario;
mod stock;
mod trace;
mod transport;
mod user;
mod world;

use std::collections::BTreeSet;

use crate::{faults::Fault, scenario::Scenario, trace::Landmark};

#[test]
fn the_promises_hold() {
    let chosen = runner::chosen_seeds();
    let seeds = chosen.clone().unwrap_or_else(|| (0..100).collect());
    let scenarios = Vec::from_iter(seeds.into_iter().map(Scenario::from_seed));
    let reached: BTreeSet<_> = runner::run_all(&scenarios, |trace| trace.landmarks).into_iter().flatten().collect();
    let missed = Vec::from_iter(Landmark::ALL.iter().filter(|landmark| !reached.contains(landmark)));
    assert!(chosen.is_some() || missed.is_empty(), "the seeds are too tame: none has reached {missed:?}");
}

#[test]
fn with_no_other_fault_the_fleet_does_just_what_the_manual_says() {
    let alone = |seed, fault| Scenario { faults: vec![(Default::default(), fault)], ..Scenario::from_seed(seed) };
    let seeds = runner::chosen_seeds().unwrap_or_else(|| (0..4).collect());
    for (fault, landmark) in [
        (Fault::Poison, Landmark::PoisonIsolated),
        (Fault::Hang, Landmark::StalledWorkerRelieved),
        (Fault::ServerLosesEtcd, Landmark::StrandedConnectionsLeft),
        (Fault::SlowLists, Landmark::SlowListsAwaited),
        (Fault::Takeover, Landmark::TakenOverFromStock),
    ] {
        let runs =
            runner::run_all(&Vec::from_iter(seeds.iter().map(|seed| alone(*seed, fault))), |trace| trace.landmarks);
        assert!(runs.iter().all(|reached| reached.contains(&landmark)), "{fault:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in runner::chosen_seeds().unwrap_or_else(|| (0..3).collect()) {
        let runs = runner::run_all(&[seed, seed].map(Scenario::from_seed), |trace| trace.lines);
        let difference = runs[0].iter().zip(&runs[1]).find(|(first, second)| first != second);
        assert_eq!((difference, runs[0].len()), (None, runs[1].len()), "seed {seed}");
    }
}

#[test]
#[ignore = "it takes a run for each write"]
fn the_promises_hold_after_a_crash_at_each_write() {
    for seed in runner::chosen_seeds().unwrap_or_else(|| vec![0]) {
        let calm = Scenario { faults: Vec::new(), ..Scenario::from_seed(seed) };
        let writes = runner::run_all(std::slice::from_ref(&calm), |trace| trace.writes_until_settled)[0];
        let crashes = (1..=writes).map(|write| Scenario { crash_after: Some(write), ..calm.clone() });
        let runs = runner::run_all(&Vec::from_iter(crashes), |trace| trace.landmarks);
        assert!(runs.iter().all(|reached| reached.contains(&Landmark::CrashAfterWrite)), "seed {seed}");
    }
}
