use super::*;
use crate::{Role, handoff::Stall};

/// The slot of the namespace `shop`.
const SHOP: Slot = Slot(217);

fn stall(namespace: &str, blocks_thread: bool) -> Stall {
    let (controller, shard) = ("job".into(), Some(Slot::home(namespace).into()));
    Stall { controller, shard, namespace: namespace.into(), blocks_thread }
}

fn hangs_in_shop(report: &mut Report) {
    report.stalls.extend(report.holding.contains(SHOP).then(|| stall("shop", false)));
}

fn spins_in_shop(report: &mut Report) {
    report.stalls.extend(report.holding.contains(SHOP).then(|| stall("shop", true)));
}

impl Fleet {
    fn owner(&self, shard: impl Into<Shard>) -> u64 {
        let plan = self.leader.plan();
        plan.members()[&plan.placement(shard.into()).owner().unwrap()].instance.0
    }

    /// Kills the worker of `shop` while it works on these namespaces, and waits for the next owner.
    fn kill_in(&mut self, namespaces: &[&str]) {
        let worker = self.owner(SHOP);
        self.leader.working(Instance(worker), namespaces.iter().map(ToString::to_string).collect());
        self.kill(worker);
        self.run(0.5);
        self.enforce_fence();
        self.run(0.5);
    }

    fn isolated(&self) -> Vec<String> {
        self.grant_for_shop().arrangement.isolated.names().map(Into::into).collect()
    }

    fn grant_for_shop(&self) -> Grant {
        self.leader.grant(Instance(self.owner(SHOP))).unwrap()
    }
}

#[test]
fn a_worker_with_a_reconcile_that_hangs_hands_off_and_is_tried_again_much_later() {
    let mut fleet = Fleet::of(3);
    let sick = fleet.owner(SHOP);
    fleet.set(sick, hangs_in_shop);
    fleet.run(1.0);
    assert!(fleet.shards(sick).is_empty() && fleet.settled() && fleet.isolated().is_empty());
    assert_eq!(fleet.leader.stall(Instance(sick), fleet.now), Some(&stall("shop", false)));
    fleet.set(sick, |_| {});
    fleet.run(590.0);
    assert!(fleet.shards(sick).is_empty());
    fleet.run(15.0);
    assert!(!fleet.shards(sick).is_empty());
}

#[test]
fn a_worker_whose_thread_is_stuck_is_revoked_and_gets_nothing_while_it_stays_so() {
    let mut fleet = Fleet::of(3);
    fleet.set(1, |report| report.stalls.push(Stall { blocks_thread: true, ..Stall::default() }));
    fleet.run(20.0);
    assert_eq!((fleet.shards(2) | fleet.shards(3), fleet.isolated().len()), (ShardSet::ALL, 0));
}

#[test]
fn the_only_worker_keeps_what_has_stalled_and_that_counts_once() {
    let mut fleet = Fleet::of(1);
    fleet.set(1, hangs_in_shop);
    fleet.run(100.0);
    fleet.elect("next", false, None);
    assert_eq!((fleet.shards(1), fleet.isolated().len()), (ShardSet::ALL, 0));
}

#[test]
fn a_namespace_that_stalls_two_workers_is_isolated_and_they_go_on() {
    for behaviour in [hangs_in_shop as fn(&mut Report), spins_in_shop] {
        let mut fleet = Fleet::of(3);
        (1..=3).for_each(|worker| fleet.set(worker, behaviour));
        for _ in 0..400 {
            if fleet.leader.plan().quarantine().isolated().is_empty() {
                fleet.run(0.1);
            }
        }
        (1..=3).for_each(|worker| fleet.set(worker, |_| {}));
        assert_eq!(fleet.leader.plan().quarantine().failures.len(), 2);
        fleet.run(12.0);
        assert!(fleet.isolated() == ["shop"] && (1..=3).all(|worker| !fleet.shards(worker).is_empty()));
        assert_eq!(fleet.leader.plan().quarantine().isolations()["shop"].stalled_controller, "job");
    }
}

#[test]
fn an_heir_that_hangs_in_several_namespaces_is_blamed_itself() {
    let mut fleet = Fleet::of(3);
    fleet.kill_in(&[]);
    let heir = fleet.owner(SHOP);
    fleet.set(heir, |report| {
        let other = Stall { namespace: "other".into(), ..stall("shop", false) };
        report.stalls.extend([stall("shop", false), other].into_iter().filter(|_| report.holding.contains(SHOP)));
    });
    fleet.run(1.0);
    assert!(fleet.shards(heir).slots().next().is_none() && fleet.isolated().is_empty());
}

#[test]
fn a_role_that_hangs_everywhere_moves_once() {
    let mut fleet = Fleet::of(3);
    for worker in 1..=3 {
        fleet.set(worker, |report| {
            let stall = Stall { shard: Some(Role::Storage.into()), ..Stall::default() };
            report.stalls.extend(report.holding.contains(Role::Storage).then_some(stall));
        });
    }
    fleet.run(200.0);
    let revision = fleet.leader.plan().revision();
    fleet.run(200.0);
    assert_eq!(fleet.leader.plan().revision(), revision);
    assert!((1..=3).all(|worker| !fleet.shards(worker).is_empty()));
}

#[test]
fn a_death_puts_just_its_slots_on_probation_and_not_for_long() {
    let mut fleet = Fleet::of(3);
    let lost = fleet.shards(fleet.owner(SHOP)) & ShardSet::all_slots();
    fleet.kill_in(&[]);
    let grant = fleet.grant_for_shop();
    assert_eq!((grant.probation.slots, grant.probation.thorough), (grant.shards & lost, false));
    fleet.run(31.0);
    assert!(fleet.grant_for_shop().probation.is_empty());
}

#[test]
fn a_worker_that_leaves_or_loses_the_api_server_casts_no_suspicion() {
    let ends: [fn(&mut Report); 2] = [|report| report.leaving = true, |report| report.cut_off = true];
    for end in ends {
        let mut fleet = Fleet::of(3);
        fleet.set(1, end);
        fleet.run(15.0);
        assert!(fleet.shards(1).is_empty() && fleet.leader.plan().quarantine().failures.is_empty());
    }
}

#[test]
fn two_deaths_with_nothing_under_way_isolate_nothing() {
    let mut fleet = Fleet::of(4);
    fleet.kill_in(&[]);
    fleet.kill_in(&[]);
    assert!(fleet.isolated().is_empty() && fleet.grant_for_shop().probation.thorough);
}

#[test]
fn the_second_death_isolates_the_latest_namespace_and_each_retry_waits_longer() {
    let mut fleet = Fleet::of(5);
    fleet.kill_in(&[]);
    fleet.kill_in(&["blog", "shop"]);
    fleet.run(12.0);
    assert!(fleet.isolated() == ["shop"] && fleet.leader.overview(fleet.now).unserved.is_empty());

    fleet.elect("next", false, None);
    fleet.run(55.0);
    assert_eq!(fleet.isolated(), ["shop"]);
    fleet.run(5.0);
    assert!(fleet.isolated().is_empty() && fleet.grant_for_shop().probation.namespaces.contains("shop"));

    fleet.kill_in(&["shop", "blog"]);
    fleet.run(235.0);
    assert_eq!(fleet.isolated(), ["shop"]);
    fleet.run(70.0);
    assert_eq!(*fleet.leader.plan().quarantine(), Default::default());
}

#[test]
fn a_worker_that_was_only_cut_off_clears_the_namespace_when_it_is_back() {
    let mut fleet = Fleet::of(3);
    fleet.kill_in(&[]);
    let heir = fleet.owner(SHOP);
    fleet.kill_in(&["shop"]);
    assert_eq!(fleet.isolated(), ["shop"]);
    fleet.set(heir, |_| {});
    fleet.run(0.1);
    let quarantine = fleet.leader.plan().quarantine();
    assert_eq!((quarantine.isolations().len(), quarantine.failures.len()), (0, 1));
}

#[test]
fn an_administrator_can_have_it_retried_at_once() {
    let mut fleet = Fleet::of(3);
    assert_eq!(fleet.request(Request::Retry("shop".into())), Err(Refusal::NotIsolated("shop".into())));
    fleet.kill_in(&[]);
    fleet.kill_in(&["shop"]);
    fleet.request(Request::Retry("shop".into())).unwrap();
    fleet.run(0.1);
    assert!(fleet.isolated().is_empty());
}

#[test]
fn suspects_go_to_the_leaders_own_process_only_if_there_is_no_other() {
    let mut fleet = Fleet::of(3);
    fleet.elect("worker-1", false, None);
    fleet.run(5.0);
    let (own, lost) = (fleet.shards(1), fleet.shards(2) & ShardSet::all_slots());
    fleet.kill(2);
    fleet.run(12.0);
    assert_eq!(((fleet.shards(1) & lost), fleet.shards(1) & own), (ShardSet::EMPTY, own));
    fleet.kill(3);
    fleet.run(12.0);
    assert_eq!(fleet.shards(1), ShardSet::ALL);
}
