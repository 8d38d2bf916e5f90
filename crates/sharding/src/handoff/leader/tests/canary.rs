use super::*;
use crate::handoff::Stall;

/// Workers from this number up are canaries.
pub(super) const CANARY: u64 = 100;

pub(super) fn share() -> ShardSet {
    Profile::canary_slots(2, &["shop".into()])
}

fn with_canary() -> Fleet {
    let mut fleet = Fleet::of(2);
    fleet.set(CANARY, |_| {});
    fleet.run(1.0);
    fleet
}

#[test]
fn a_canary_gets_its_slots_and_no_other_shard_moves() {
    let (before, mut fleet) = (Fleet::of(2), with_canary());
    assert_eq!(share(), [217, 250, 251, 252, 253, 254, 255].map(Slot).into_iter().collect());
    assert!([1, 2].iter().all(|worker| fleet.shards(*worker) == before.shards(*worker) - share()));
    fleet.fill("shop", 10_000);
    fleet.request(Request::Rebalance).unwrap();
    fleet.run(90.0);
    assert!(fleet.shards(CANARY) == share() && fleet.settled());
}

#[test]
fn a_canary_inherits_only_what_nobody_else_can_serve() {
    let mut fleet = with_canary();
    fleet.kill(1);
    fleet.run(12.0);
    assert_eq!(fleet.shards(CANARY), share());
    assert_eq!(fleet.request(Request::Drain("worker-2".into())), Err(Refusal::LastWorker("worker-2".into())));
    fleet.kill(2);
    fleet.run(12.0);
    assert_eq!(fleet.shards(CANARY), ShardSet::ALL);
    fleet.set(3, |_| {});
    fleet.run(1.0);
    assert_eq!(fleet.shards(CANARY), share());
}

#[test]
fn a_canary_that_dies_is_drained_until_it_is_undrained_and_no_namespace_is_blamed() {
    let mut fleet = with_canary();
    fleet.leader.working(Instance(CANARY), vec!["shop".into()]);
    fleet.kill(CANARY);
    fleet.run(100.0);
    fleet.set(CANARY, |_| {});
    fleet.run(1.0);
    assert!(fleet.shards(CANARY).is_empty() && fleet.settled());
    assert!(fleet.leader.plan().quarantine().isolations().is_empty());
    fleet.request(Request::Undrain("worker-100".into())).unwrap();
    fleet.run(1.0);
    assert_eq!(fleet.shards(CANARY), share());
}

#[test]
fn a_canary_that_was_only_frozen_goes_on() {
    let mut fleet = with_canary();
    fleet.set(CANARY, |report| report.sequence = 0);
    fleet.run(4.0);
    assert!(!fleet.leader.plan().drained().is_empty());
    fleet.set(CANARY, |_| {});
    fleet.run(15.0);
    assert_eq!(fleet.shards(CANARY), share());
}

#[test]
fn a_canary_that_stalls_is_drained() {
    let mut fleet = with_canary();
    fleet.set(CANARY, |report| report.stalls.push(Stall { shard: Some(Slot(255).into()), ..Stall::default() }));
    fleet.run(1.0);
    assert!(fleet.shards(CANARY).is_empty() && fleet.leader.plan().drained().iter().eq(["worker-100"]));
}
