mod canary;
mod containment;

use std::collections::BTreeMap;

use super::*;
use crate::{
    Layout, Namespaces, Slot,
    handoff::{FailingKind, Handoff, NamespaceLoad, Obstacle, ShardLoad, Versions},
};

const STEP: Duration = Duration::from_millis(100);

/// A leader whose every proposal is stored, and workers that obey at once.
struct Fleet {
    leader: Leader,
    now: Instant,
    sequence: u64,
    /// The workers that report, each with what it makes of an obedient report.
    workers: BTreeMap<u64, fn(&mut Report)>,
    granted_baselines: usize,
    namespaces: BTreeMap<String, NamespaceLoad>,
}

fn profile(worker: u64) -> Profile {
    let canary = if worker >= canary::CANARY { canary::share() } else { ShardSet::EMPTY };
    Profile { canary, ..Profile::new(format!("worker-{worker}"), Instance(worker)) }
}

impl Fleet {
    fn empty() -> Self {
        let now = Instant::now();
        let leader = Leader::new(Plan::new(Layout::default()), Timers::default(), now);
        Self { leader, now, sequence: 0, workers: BTreeMap::new(), granted_baselines: 0, namespaces: BTreeMap::new() }
    }

    fn of(count: u64) -> Self {
        let mut fleet = Self::empty();
        (1..=count).for_each(|worker| fleet.set(worker, |_| {}));
        fleet.run(6.0);
        assert!(fleet.settled());
        fleet
    }

    fn set(&mut self, worker: u64, behaviour: fn(&mut Report)) {
        self.workers.insert(worker, behaviour);
    }

    fn kill(&mut self, worker: u64) {
        self.workers.remove(&worker);
        self.leader.closed(Instance(worker), self.now);
    }

    fn run(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        while self.now < end {
            self.now += STEP;
            self.sequence += 1;
            for (worker, behaviour) in &self.workers {
                let grant = self.leader.grant(Instance(*worker)).unwrap_or_default();
                self.granted_baselines += grant.baselines.iter().map(|baseline| baseline.shards.len()).sum::<usize>();
                let clean = Baseline { shards: grant.releasing, versions: Versions::new() };
                let mut report = Report {
                    sequence: self.sequence,
                    epoch: grant.epoch,
                    revision: grant.revision,
                    condition: Condition::Active,
                    holding: grant.shards,
                    serving: grant.shards,
                    handoffs: vec![Handoff { revision: grant.revision, clean, unsettled: ShardSet::EMPTY }],
                    halted: grant.arrangement.halted,
                    ..Report::default()
                };
                behaviour(&mut report);
                self.leader.hear(&profile(*worker), report, self.now).unwrap();
                if self.sequence.is_multiple_of(10) {
                    let load_report = self.load_report(&grant);
                    self.leader.count(Instance(*worker), load_report);
                }
            }
            if let Some(plan) = self.leader.propose(self.now) {
                self.leader.stored(plan, self.now);
            }
        }
    }

    /// Each namespace counts wholly in its home slot.
    fn load_report(&self, grant: &Grant) -> LoadReport {
        let mut namespaces = self.namespaces.clone();
        namespaces.retain(|name, _| grant.shards.contains(Slot::home(name)));
        let mut shards: BTreeMap<_, _> = grant.shards.iter().map(|shard| (shard, ShardLoad::default())).collect();
        for (name, load) in &namespaces {
            shards.entry(Slot::home(name).into()).or_default().objects += load.objects;
        }
        LoadReport { revision: grant.revision, shards, namespaces }
    }

    fn fill(&mut self, namespace: &str, pods: u64) {
        self.namespaces.insert(namespace.into(), NamespaceLoad { pods, objects: pods, mislabelled: 0 });
    }

    fn request(&mut self, request: Request) -> Result<(), Refusal> {
        self.leader.request(request, self.now)
    }

    fn elect(&mut self, coordinator: &str, by_object: bool, split_above: Option<u64>) {
        let policy = Policy { coordinator: coordinator.into(), by_object, split_above };
        self.leader = Leader::new(self.leader.plan().in_next_term(), Timers::default(), self.now).with_policy(policy);
        self.run(3.0);
    }

    fn is_split(&self, namespace: &str) -> bool {
        self.leader.plan().layout().is_split(namespace)
    }

    fn enforce_fence(&mut self) {
        self.leader.fence_enforced(&self.leader.plan().fence());
        self.run(0.1);
    }

    fn shards(&self, worker: u64) -> ShardSet {
        self.leader.grant(Instance(worker)).unwrap_or_default().shards
    }

    fn members(&self) -> usize {
        self.leader.plan().members().len()
    }

    fn waiting(&self) -> ShardSet {
        self.leader.plan().waiting()
    }

    fn settled(&self) -> bool {
        self.leader.overview(self.now).settled
    }
}

#[test]
fn a_settled_fleet_writes_nothing() {
    let mut fleet = Fleet::of(3);
    assert_eq!(fleet.leader.plan().revision(), 2, "one write to admit, and one to grant");
    fleet.run(20.0);
    assert_eq!(fleet.leader.plan().revision(), 2);
}

#[test]
fn a_joiner_gets_its_shards_in_one_grant_with_their_baselines() {
    let mut fleet = Fleet::of(3);
    fleet.set(4, |_| {});
    fleet.run(1.0);
    assert!(fleet.settled());
    assert_eq!(fleet.leader.plan().revision(), 5, "admit, begin the moves, end them");
    assert_eq!(fleet.granted_baselines, fleet.shards(4).len());
}

#[test]
fn a_worker_gets_nothing_until_it_has_synced() {
    let mut fleet = Fleet::of(1);
    fleet.set(2, |report| report.condition = Condition::Starting);
    fleet.run(20.0);
    assert!(fleet.shards(2).is_empty() && !fleet.settled());
    assert_eq!(fleet.leader.plan().newest_epoch(), Epoch(2));
}

#[test]
fn a_shard_does_not_move_until_its_owner_answers_the_request() {
    let mut fleet = Fleet::of(1);
    fleet.set(1, |report| report.revision = 2);
    fleet.set(2, |_| {});
    fleet.run(3.0);
    assert!(fleet.shards(2).is_empty());
}

#[test]
fn a_write_of_unknown_outcome_delays_only_its_shard() {
    let mut fleet = Fleet::of(1);
    fleet.set(2, |_| {});
    fleet.run(1.0);
    let slot = fleet.shards(1).slots().next().unwrap();
    fleet.set(1, |report| {
        report.leaving = true;
        report.handoffs[0].unsettled = report.handoffs[0].clean.shards.slots().take(1).collect();
    });
    fleet.run(1.0);
    assert_eq!(fleet.waiting().slots().collect::<Vec<Slot>>(), [slot]);
    assert_eq!((fleet.members(), fleet.shards(2).len()), (1, Shard::COUNT - 1));
}

#[test]
fn the_last_worker_to_leave_frees_everything() {
    let mut fleet = Fleet::of(1);
    fleet.set(1, |report| report.leaving = true);
    fleet.run(0.3);
    assert_eq!(fleet.leader.plan().select(|placement| placement == Placement::Free).len(), Shard::COUNT);
    assert_eq!(fleet.members(), 0);
}

#[test]
fn a_crashed_workers_shards_wait_out_the_timer_and_go_to_its_replacement() {
    let mut fleet = Fleet::of(3);
    let before = [1, 2, 3].map(|worker| fleet.shards(worker));
    fleet.kill(3);
    fleet.set(4, |_| {});
    fleet.run(10.5);
    assert_eq!((fleet.waiting(), fleet.leader.overview(fleet.now).unserved), (before[2], before[2]));
    fleet.run(7.0);
    assert_eq!([1, 2, 4].map(|worker| fleet.shards(worker)), before);
}

#[test]
fn a_silent_worker_is_revoked_after_three_seconds_and_a_paused_one_after_five() {
    let faults: [fn(&mut Report); 2] = [|report| report.sequence = 0, |report| report.condition = Condition::Paused];
    for (fault, seconds) in faults.into_iter().zip([3.0, 5.0]) {
        let mut fleet = Fleet::of(3);
        let shards = fleet.shards(3);
        fleet.set(3, fault);
        fleet.run(seconds - 0.2);
        assert!(fleet.waiting().is_empty());
        fleet.run(0.4);
        assert_eq!(fleet.waiting(), shards);
    }
}

#[test]
fn nobody_is_revoked_while_nobody_can_take_over_nor_by_the_first_to_recover() {
    let mut fleet = Fleet::of(3);
    (1..=3).for_each(|worker| fleet.set(worker, |report| report.condition = Condition::Paused));
    fleet.run(30.0);
    fleet.set(1, |_| {});
    fleet.run(4.0);
    assert_eq!(fleet.leader.plan().revision(), 2);
}

#[test]
fn when_most_workers_fail_at_once_they_get_time_to_return() {
    let mut fleet = Fleet::of(3);
    fleet.kill(2);
    fleet.kill(3);
    fleet.run(5.0);
    assert_eq!(fleet.members(), 3);
    fleet.run(1.0);
    assert_eq!(fleet.members(), 1);
}

#[test]
fn a_leader_that_has_stalled_waits_for_the_fleet() {
    let mut fleet = Fleet::of(3);
    fleet.now += Duration::from_secs(60);
    fleet.workers.remove(&3);
    fleet.run(4.5);
    assert_eq!(fleet.leader.plan().revision(), 2);
    fleet.run(1.0);
    assert_eq!(fleet.members(), 2);
}

#[test]
fn a_new_leader_waits_briefly_for_the_rest_once_half_have_come_if_the_last_has_died_and_the_server_is_quick() {
    let cases = [(3, Some(50), 0.85), (2, Some(50), 0.85), (1, Some(50), 5.0), (3, Some(1000), 2.75), (3, None, 5.0)];
    for (present, latency_ms, seconds) in cases {
        let mut fleet = Fleet::of(4);
        fleet.leader = Leader::new(fleet.leader.plan().clone(), Timers::default(), fleet.now);
        latency_ms.into_iter().for_each(|latency| fleet.leader.expect_deaths(Duration::from_millis(latency)));
        fleet.workers.retain(|worker, _| *worker <= present);
        fleet.run(seconds - 0.2);
        assert_eq!(fleet.members(), 4);
        fleet.run(0.4);
        assert_eq!(fleet.members(), present as usize);
    }
}

#[test]
fn a_new_leader_waits_while_workers_keep_coming() {
    let mut fleet = Fleet::of(6);
    fleet.leader = Leader::new(fleet.leader.plan().clone(), Timers::default(), fleet.now);
    fleet.leader.expect_deaths(Duration::ZERO);
    fleet.workers.retain(|worker, _| *worker <= 3);
    for worker in 4..=6 {
        fleet.run(0.6);
        fleet.set(worker, |_| {});
    }
    fleet.run(6.0);
    assert_eq!(fleet.leader.plan().revision(), 2);
}

#[test]
fn a_worker_that_dies_in_the_first_second_is_revoked_as_quickly_as_any() {
    let mut fleet = Fleet::empty();
    (1..=3).for_each(|worker| fleet.set(worker, |_| {}));
    fleet.run(0.6);
    let shards = fleet.shards(3);
    fleet.kill(3);
    fleet.run(0.3);
    assert!(!shards.is_empty() && fleet.waiting() == shards);
}

#[test]
fn a_plan_that_went_back_is_rebuilt() {
    let mut fleet = Fleet::of(2);
    fleet.set(1, |report| report.revision += 1);
    fleet.run(0.1);
    assert_eq!((fleet.members(), fleet.waiting().len()), (0, Shard::COUNT));
}

#[test]
fn a_name_belongs_to_one_live_worker() {
    let mut fleet = Fleet::of(1);
    let twin = Profile { instance: Instance(9), ..profile(1) };
    let report = Report { sequence: 1, ..Report::default() };
    assert!(fleet.leader.hear(&twin, report.clone(), fleet.now).is_err());
    fleet.kill(1);
    assert!(fleet.leader.hear(&twin, report, fleet.now).is_ok());
}

#[test]
fn the_fence_ends_the_wait_but_for_the_roles_that_allocate() {
    let mut fleet = Fleet::of(2);
    let (before, lost) = (fleet.leader.plan().fence(), fleet.shards(2));
    fleet.kill(2);
    fleet.run(0.7);
    fleet.leader.fence_enforced(&before);
    fleet.run(0.1);
    assert_eq!(fleet.waiting(), lost, "that fence still admits the worker");
    fleet.enforce_fence();
    assert_eq!(fleet.waiting(), lost.iter().filter(|shard| !shard.is_fenced()).collect());
}

#[test]
fn a_write_of_unknown_outcome_is_fenced_off_while_its_worker_stays() {
    let mut fleet = Fleet::of(1);
    fleet.set(1, |report| report.handoffs[0].unsettled = report.handoffs[0].clean.shards.slots().take(1).collect());
    fleet.set(2, |_| {});
    fleet.run(1.0);
    let grant = fleet.leader.grant(Instance(1)).unwrap();
    assert!(fleet.waiting().len() == 1 && grant.epoch == Epoch(1) && grant.write_epoch == Epoch(3));
    fleet.enforce_fence();
    assert!(fleet.waiting().is_empty());
}

#[test]
fn a_fence_that_knows_more_than_the_plan_has_it_rebuilt_above_that() {
    let mut fleet = Fleet::of(2);
    fleet.leader.fence_stored(&Fence { newest: Epoch(9), live: [Epoch(9)].into() });
    fleet.run(1.0);
    fleet.enforce_fence();
    assert_eq!(fleet.leader.plan().members().keys().collect::<Vec<_>>(), [&Epoch(10), &Epoch(11)]);
    assert_eq!(fleet.waiting(), ShardSet::ALL);
}

#[test]
fn a_drained_worker_serves_only_when_no_other_can() {
    let mut fleet = Fleet::of(2);
    assert_eq!(fleet.request(Request::Drain("nobody".into())), Err(Refusal::NoSuchWorker("nobody".into())));
    fleet.request(Request::Drain("worker-1".into())).unwrap();
    assert_eq!(fleet.request(Request::Drain("worker-2".into())), Err(Refusal::LastWorker("worker-2".into())));
    fleet.run(1.0);
    assert!(fleet.settled() && fleet.shards(1).is_empty());
    fleet.kill(2);
    fleet.run(12.0);
    assert_eq!(fleet.shards(1), ShardSet::ALL);
    fleet.set(3, |_| {});
    fleet.run(1.0);
    assert!(fleet.shards(1).is_empty());
    fleet.request(Request::Undrain("worker-1".into())).unwrap();
    fleet.run(1.0);
    assert!(fleet.settled() && fleet.shards(1).len().abs_diff(fleet.shards(3).len()) <= 1);
}

#[test]
fn an_imbalance_is_relieved_on_request_or_once_it_has_lasted() {
    for asked in [false, true] {
        let mut fleet = Fleet::of(2);
        fleet.set(3, |report| report.condition = Condition::Starting);
        let before = fleet.shards(1);
        let names = (0..40).map(|n| format!("ns-{n}")).filter(|name| before.contains(Slot::home(name)));
        names.for_each(|name| fleet.fill(&name, 500));
        fleet.run(55.0);
        assert_eq!(fleet.shards(1), before);
        let foreseen: ShardSet = fleet.leader.relief(fleet.now).iter().map(|it| it.shard).collect();
        if asked {
            fleet.request(Request::Rebalance).unwrap();
        }
        fleet.run(if asked { 1.0 } else { 15.0 });
        assert!(!foreseen.is_empty() && fleet.shards(1) == before - foreseen);
    }
}

#[test]
fn a_split_waits_for_every_owner_to_halt_and_for_its_labels() {
    let mut fleet = Fleet::of(2);
    assert_eq!(fleet.request(Request::Merge("shop".into())), Err(Refusal::NotSplit("shop".into())));
    fleet.namespaces.insert("shop".into(), NamespaceLoad { pods: 1, objects: 1, mislabelled: 1 });
    fleet.set(2, |report| report.halted = ShardSet::EMPTY);
    fleet.request(Request::Split("shop".into())).unwrap();
    fleet.run(9.0);
    assert!(!fleet.is_split("shop") && fleet.leader.plan().splits().halted_since().is_some());
    fleet.run(2.0);
    assert_eq!(fleet.leader.plan().splits().halted_since(), None, "the namespace is served meanwhile");
    fleet.set(2, |_| {});
    fleet.run(25.0);
    assert!(fleet.is_split("shop") && fleet.leader.plan().splits().relabelling().contains("shop"));
    fleet.fill("shop", 1);
    fleet.run(2.0);
    assert!(fleet.leader.plan().splits().relabelling().is_empty());
}

#[test]
fn a_size_that_hovers_at_the_threshold_splits_once() {
    let mut fleet = Fleet::of(2);
    fleet.elect("a", false, Some(100));
    for (pods, seconds, split) in
        [(100, 3.0, false), (101, 3.0, true), (50, 65.0, true), (49, 55.0, true), (49, 9.0, false)]
    {
        fleet.fill("shop", pods);
        fleet.run(seconds);
        assert_eq!(fleet.is_split("shop"), split, "at {pods} pods");
    }
}

#[test]
fn coordinators_with_other_flags_undo_nothing() {
    let mut fleet = Fleet::of(2);
    fleet.fill("shop", 200);
    fleet.elect("a", false, Some(100));
    fleet.elect("b", false, Some(1000));
    fleet.run(65.0);
    assert!(fleet.is_split("shop"));
    fleet.request(Request::Merge("shop".into())).unwrap();
    fleet.run(1.0);
    fleet.elect("a", false, Some(100));
    assert!(!fleet.is_split("shop"), "an administrator's word stands");

    fleet.elect("a", true, None);
    fleet.elect("b", false, None);
    assert!(fleet.is_split(Namespaces::ALL));
    fleet.elect("a", false, None);
    assert!(!fleet.is_split("shop"));
}

#[test]
fn a_worker_that_is_cut_off_is_revoked_unless_all_are() {
    let mut fleet = Fleet::of(3);
    fleet.set(3, |report| report.cut_off = true);
    fleet.run(0.2);
    assert!(!fleet.waiting().is_empty());

    let mut fleet = Fleet::of(3);
    fleet.set(1, |report| report.cut_off = true);
    fleet.run(0.1);
    (2..=3).for_each(|worker| fleet.set(worker, |report| report.cut_off = true));
    fleet.run(30.0);
    assert!(fleet.waiting().is_empty());
}

#[test]
fn a_worker_that_cannot_list_is_relieved_before_the_fleet_would_let_go() {
    let mut fleet = Fleet::of(2);
    fleet.set(1, |report| report.serving = ShardSet::EMPTY);
    fleet.run(29.0);
    assert!(!fleet.shards(1).is_empty());
    fleet.run(3.0);
    assert!(fleet.settled() && fleet.shards(2) == ShardSet::ALL);
    fleet.set(1, |_| {});
    fleet.run(600.0);
    assert!(fleet.settled() && !fleet.shards(1).is_empty());
}

#[test]
fn a_slow_list_is_judged_by_those_of_the_others() {
    for quickest in [25.0, 45.0] {
        let mut fleet = Fleet::of(4);
        fleet.request(Request::Drain(profile(4).name)).unwrap();
        fleet.run(2.0);
        let shares = |fleet: &Fleet| [1, 2, 3].map(|worker| fleet.shards(worker));
        let before = shares(&fleet);
        (1..=3).for_each(|worker| fleet.set(worker, |report| report.serving = ShardSet::EMPTY));
        fleet.run(quickest);
        fleet.set(1, |_| {});
        fleet.run(10.0);
        fleet.set(2, |_| {});
        fleet.run(1.0);
        // A quick list says nothing of a long one.
        fleet.set(2, |report| report.serving = ShardSet::EMPTY);
        fleet.run(1.0);
        fleet.set(2, |_| {});
        fleet.run(quickest + 7.0);
        assert_eq!(shares(&fleet), before);
        fleet.run(3.0);
        assert!(fleet.settled() && fleet.shards(3).is_empty() && !fleet.shards(2).is_empty());
    }
}

fn failing(resource: &str, obstacle: Obstacle, waiting: &[&str]) -> Vec<FailingKind> {
    let waiting = waiting.iter().map(ToString::to_string).collect();
    vec![FailingKind { resource: resource.into(), obstacle, cause: String::new(), waiting }]
}

#[test]
fn a_failing_kind_moves_shards_only_to_a_worker_that_has_it() {
    let cannot_watch = |report: &mut Report| report.failing = failing("configmaps", Obstacle::Slow, &[]);
    for (other, is_relieved) in [(cannot_watch as fn(&mut Report), false), (|_| {}, true)] {
        let mut fleet = Fleet::of(2);
        fleet.set(1, |report| report.failing = failing("configmaps", Obstacle::Slow, &["root-ca"]));
        fleet.set(2, other);
        fleet.run(35.0);
        assert_eq!(fleet.shards(1).is_empty(), is_relieved);
        assert!(fleet.leader.overview(fleet.now).unserved.is_empty());
    }
}

#[test]
fn a_joiner_gets_no_shard_until_it_has_the_kinds_that_the_others_have() {
    let mut fleet = Fleet::of(1);
    fleet.set(2, |report| report.failing = failing("nodes", Obstacle::Slow, &["daemonset"]));
    fleet.run(20.0);
    assert!(fleet.shards(2).is_empty());
    fleet.set(2, |_| {});
    fleet.run(7.0);
    assert!(fleet.settled() && !fleet.shards(2).is_empty());
}

#[test]
fn only_what_stock_might_do_better_counts_against_the_lease() {
    let cases = [
        ((|_| {}) as fn(&mut Report), Service::Whole, None),
        (|report| report.serving = ShardSet::EMPTY, Service::Listing, None),
        (|report| report.failing = failing("pods", Obstacle::Slow, &["job"]), Service::Whole, Some(Hindrance::Slight)),
        (|report| report.failing = failing("configmaps", Obstacle::Failed, &["root-ca"]), Service::Whole, None),
        (|report| report.failing = failing("pods", Obstacle::Failed, &["job"]), Service::Whole, Some(Hindrance::Grave)),
        (|report| (report.condition, report.serving) = (Condition::Paused, ShardSet::EMPTY), Service::Lacking, None),
    ];
    for (behaviour, service, hindrance) in cases {
        let mut fleet = Fleet::of(1);
        fleet.set(1, behaviour);
        fleet.run(1.0);
        let overview = fleet.leader.overview(fleet.now);
        assert_eq!((overview.service, overview.hindrance), (service, hindrance));
    }
}

#[test]
fn a_worker_with_only_a_role_does_not_show_that_slots_can_be_listed() {
    let mut fleet = Fleet::of(3);
    let before = fleet.shards(1);
    (1..=2).for_each(|worker| fleet.set(worker, |report| report.serving = ShardSet::EMPTY));
    fleet.set(3, |report| {
        report.holding = Shard::all().last().into_iter().collect();
        report.serving = report.holding;
    });
    fleet.run(45.0);
    assert_eq!(fleet.shards(1), before);
}

#[test]
fn an_absurd_epoch_uses_up_no_others() {
    let mut fleet = Fleet::of(1);
    fleet.set(2, |report| report.epoch = Epoch(MAX_COUNTER / 2));
    fleet.run(1.0);
    assert_eq!((fleet.members(), fleet.leader.plan().newest_epoch()), (1, Epoch(1)));
}

#[test]
fn a_merge_outlasts_a_leader_that_splits_by_size() {
    let mut fleet = Fleet::of(2);
    fleet.fill("shop", 500);
    for request in [Request::Split("shop".into()), Request::Merge("shop".into())] {
        fleet.request(request).unwrap();
        fleet.run(3.0);
    }
    fleet.elect("other", false, Some(100));
    assert!(!fleet.is_split("shop"));
}

#[test]
fn a_new_fleet_waits_a_while_for_workers_that_are_starting() {
    let founded = |laggard| {
        let mut fleet = Fleet::empty();
        fleet.set(1, |_| {});
        fleet.set(2, laggard);
        fleet.run(1.0);
        assert!(fleet.shards(1).is_empty());
        fleet
    };

    for laggard in
        [|report| report.condition = Condition::Starting, |report| report.epoch = Epoch(0)] as [fn(&mut Report); 2]
    {
        let mut slow = founded(laggard);
        slow.set(2, |_| {});
        slow.run(0.4);
        assert!(slow.settled() && !slow.shards(2).is_empty());
        assert_eq!(slow.granted_baselines, 0, "nothing has changed hands");

        let mut stuck = founded(laggard);
        stuck.run(1.5);
        assert_eq!(stuck.shards(1), ShardSet::ALL);
    }
}

#[test]
fn a_worker_that_is_still_listing_does_not_pass_for_idle() {
    let mut fleet = Fleet::of(2);
    let before = fleet.shards(1);
    (1..=2).for_each(|worker| fleet.set(worker, |report| report.serving = ShardSet::EMPTY));
    fleet.run(80.0);
    fleet.set(1, |_| {});
    let names = (0..40).map(|n| format!("ns-{n}")).filter(|name| before.contains(Slot::home(name)));
    names.for_each(|name| fleet.fill(&name, 500));
    fleet.run(75.0);
    assert_eq!(fleet.shards(1), before);
}

#[test]
fn the_servers_version_takes_one_revision_moves_no_shard_and_outlasts_its_leader() {
    let (mut fleet, version) = (Fleet::of(2), KubeVersion::v1(36));
    let mut expected = fleet.leader.plan().successor();
    expected.set_kubernetes(version);
    fleet.leader.servers_are(version);
    fleet.run(1.0);
    assert_eq!(*fleet.leader.plan(), expected);
    fleet.leader = Leader::new(expected.rebuilt(STEP).in_next_term(), Timers::default(), fleet.now);
    fleet.run(1.0);
    assert_eq!(fleet.leader.plan().kubernetes(), Some(version));
}
