//! The real leader and followers in a hostile world, replayed from a seed.
//!
//! Messages are lost, late and repeated; processes crash and freeze; two coordinators lead at once; the plan is deleted.
//! What a worker may do is tracked from its [`Action`]s alone, as its controllers would see it.

use std::time::{Duration, Instant};

use super::*;
use crate::{Layout, LeaseRecord, Plan, Shard, Slot};

const FLEET: &str = "fleet";
const WORKERS: usize = 4;
const STEP: Duration = Duration::from_millis(250);

struct Worker {
    profile: Profile,
    follower: Follower,
    frozen_until: Instant,
    permit: Option<Instant>,
    acquired: ShardSet,
    releases: Vec<Release>,
    /// Reads that the API server has answered, and that the worker has yet to see.
    answers: Option<(Check, Option<Plan>, LeaseRecord)>,
}

enum Message {
    Report { coordinator: usize, profile: Profile, report: Report },
    Grant { instance: Instance, grant: Grant },
}

struct World {
    random: fastrand::Rng,
    now: Instant,
    hostile: bool,
    plan: Option<Plan>,
    plan_version: u64,
    lease: LeaseRecord,
    /// Each with the version of the plan that it last stored.
    coordinators: [Option<(Leader, u64)>; 2],
    workers: Vec<Worker>,
    network: Vec<Message>,
    /// The last write to each shard: its resourceVersion and its author.
    last_writes: Vec<Option<(u64, Instance)>>,
    version: u64,
    changes_of_writer: usize,
    baselines_used: usize,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut world = Self {
            random: fastrand::Rng::with_seed(seed),
            now: Instant::now(),
            hostile: true,
            plan: Some(Plan::new(Layout::default())),
            plan_version: 0,
            lease: LeaseRecord { holder: FLEET.into(), renewal: 0, duration: Timers::default().lease() },
            coordinators: [None, None],
            workers: Vec::new(),
            network: Vec::new(),
            last_writes: vec![None; Shard::COUNT],
            version: 0,
            changes_of_writer: 0,
            baselines_used: 0,
        };
        world.workers = (0..WORKERS).map(|index| world.start_worker(index)).collect();
        world
    }

    fn start_worker(&mut self, index: usize) -> Worker {
        let profile = Profile {
            offers: if index == 0 { ShardSet::all_slots() } else { Shard::all().collect() },
            ..Profile::new(format!("worker-{index}"), Instance(self.random.u64(..crate::MAX_COUNTER)))
        };
        let follower = Follower::new(&profile, FLEET.into(), Slot(0));
        let (frozen_until, acquired) = (self.now, ShardSet::EMPTY);
        Worker { profile, follower, frozen_until, permit: None, acquired, releases: Vec::new(), answers: None }
    }

    /// True once in `odds` times, until the faults stop.
    fn fault(&mut self, odds: u32) -> bool {
        self.hostile && self.random.u32(..odds) == 0
    }

    fn step(&mut self) {
        self.now += STEP;
        self.lease.renewal += 1;
        if self.fault(500) {
            self.store(None);
        }
        (0..self.coordinators.len()).for_each(|index| self.run_coordinator(index));
        (0..WORKERS).for_each(|index| self.run_worker(index));
        self.deliver();
        self.write();
    }

    fn store(&mut self, plan: Option<Plan>) -> u64 {
        self.plan = plan;
        self.plan_version += 1;
        self.plan_version
    }

    fn run_coordinator(&mut self, index: usize) {
        if self.fault(150) || (index == 0 && self.coordinators[0].is_none()) {
            let timers = Timers::default();
            let plan = self.plan.clone().unwrap_or_else(|| Plan::new(Layout::default()).rebuilt(timers.permit()));
            let plan = plan.in_next_term();
            self.coordinators[index] = Some((Leader::new(plan.clone(), timers, self.now), self.store(Some(plan))));
        }
        let Some((mut leader, mut version)) = self.coordinators[index].take() else { return };
        let proposal = leader.propose(self.now);
        // A deposed leader finds out when it writes, and otherwise only in its own time.
        if version != self.plan_version && (proposal.is_some() || !self.hostile || self.fault(20)) {
            return;
        }
        if let Some(plan) = proposal {
            version = self.store(Some(Plan::decode(&plan.encode()).unwrap()));
            if self.fault(30) {
                return;
            }
            leader.stored(plan, self.now);
        }
        for instance in self.workers.iter().map(|worker| worker.profile.instance) {
            self.network.extend(leader.grant(instance).map(|grant| Message::Grant { instance, grant }));
        }
        self.coordinators[index] = Some((leader, version));
    }

    fn run_worker(&mut self, index: usize) {
        let report = self.workers[index].follower.report(self.now);
        if self.fault(400) || (report.leaving && report.holding.is_empty()) {
            let instance = self.workers[index].profile.instance;
            self.coordinators.iter_mut().flatten().for_each(|(leader, _)| leader.closed(instance, self.now));
            self.workers[index] = self.start_worker(index);
            return;
        }
        let (freeze, leave, hang_up, slow) = (self.fault(200), self.fault(150), self.fault(100), self.fault(3));
        let worker = &mut self.workers[index];
        if freeze {
            worker.frozen_until = self.now + Duration::from_secs(self.random.u64(..25));
        }
        if self.now < worker.frozen_until {
            return;
        }
        if leave {
            worker.follower.leave();
        }
        for (coordinator, state) in self.coordinators.iter_mut().enumerate() {
            match state {
                Some((leader, _)) if hang_up => leader.closed(worker.profile.instance, self.now),
                _ => self.network.push(Message::Report {
                    coordinator,
                    profile: worker.profile.clone(),
                    report: report.clone(),
                }),
            }
        }
        if slow {
            return;
        }
        for release in std::mem::take(&mut worker.releases) {
            worker.acquired = worker.acquired - release.shards;
            worker.follower.released(release, [("pods".into(), self.version)].into(), ShardSet::EMPTY);
        }
        worker.follower.observe(Progress { synced: true, serving: worker.acquired, ..Progress::default() });
        let Some((check, plan, lease)) = worker.answers.take() else {
            worker.answers = Some((worker.follower.begin_check(self.now), self.plan.clone(), self.lease.clone()));
            return;
        };
        let mut actions = plan.map(|plan| worker.follower.read_plan(check, &plan)).unwrap_or_default();
        actions.push(worker.follower.read_lease(check, Some(lease)).0);
        self.apply(index, actions);
    }

    fn deliver(&mut self) {
        self.random.shuffle(&mut self.network);
        for message in std::mem::take(&mut self.network) {
            let (lost, late, repeated) = (self.fault(5), self.fault(3), self.fault(5));
            match &message {
                _ if lost || late => {}
                Message::Report { coordinator, profile, report } => {
                    if let Some((leader, _)) = &mut self.coordinators[*coordinator] {
                        // A refused worker simply tries again.
                        leader.hear(profile, report.clone(), self.now).ok();
                    }
                }
                Message::Grant { instance, grant } => {
                    let awake =
                        |worker: &Worker| worker.profile.instance == *instance && worker.frozen_until <= self.now;
                    if let Some(index) = self.workers.iter().position(awake) {
                        let actions = self.workers[index].follower.follow(grant.clone());
                        self.apply(index, actions);
                    }
                }
            }
            if late || repeated {
                self.network.push(message);
            }
        }
    }

    fn apply(&mut self, index: usize, actions: Vec<Action>) {
        let worker = &mut self.workers[index];
        for action in actions {
            match action {
                Action::Permit(deadline) => worker.permit = deadline,
                Action::Abandon(shards) => worker.acquired = worker.acquired - shards,
                Action::Release(release) => worker.releases.push(release),
                Action::Acquire(shards, versions) => {
                    worker.acquired = worker.acquired | shards;
                    let Some(versions) = versions else { continue };
                    let newest = shards.iter().filter_map(|shard| self.last_writes[shard.index()]).max();
                    assert!(newest.is_none_or(|(newest, _)| newest <= versions["pods"]), "a stale baseline");
                    self.baselines_used += 1;
                }
                Action::Enter(_) => worker.releases.clear(),
                Action::Arrange(_) | Action::Forget | Action::Sign(_) | Action::Pause(_) => {}
            }
        }
    }

    /// Every worker that may write does so, even a frozen one: it could wake at any moment.
    fn write(&mut self) {
        self.version += 1;
        let mut written = ShardSet::EMPTY;
        for worker in self.workers.iter().filter(|worker| worker.permit.is_some_and(|deadline| self.now < deadline)) {
            assert_eq!(written & worker.acquired, ShardSet::EMPTY, "two owners");
            written = written | worker.acquired;
            for shard in worker.acquired.iter() {
                let before = self.last_writes[shard.index()].replace((self.version, worker.profile.instance));
                self.changes_of_writer += usize::from(before.is_some_and(|(_, by)| by != worker.profile.instance));
            }
        }
    }

    fn is_settled(&self) -> bool {
        let all_written =
            self.last_writes.iter().all(|write| write.is_some_and(|(version, _)| version == self.version));
        all_written && self.coordinators.iter().flatten().any(|(leader, _)| leader.overview(self.now).settled)
    }
}

#[test]
fn no_shard_has_two_owners_and_the_fleet_settles_once_the_faults_stop() {
    let (mut changes_of_writer, mut baselines_used) = (0, 0);
    for seed in 0..5 {
        println!("seed {seed}");
        let mut world = World::new(seed);
        (0..600).for_each(|_| world.step());
        world.hostile = false;
        let settles = (0..240).any(|_| {
            world.step();
            world.is_settled()
        });
        assert!(settles, "not settled after a minute of calm");
        changes_of_writer += world.changes_of_writer;
        baselines_used += world.baselines_used;
    }
    assert!(changes_of_writer > 1000 && baselines_used > 10, "too tame: {changes_of_writer}, {baselines_used}");
}
