//! A worker's process: it reports, follows grants, and confirms its permit, unless it is frozen, cut off or dead.

use std::rc::Rc;

use shoal_seams::Instant;

use super::{Env, FLEET, network::Message, objects::Objects, poison::Reconciles, rights::Rights, secs};
use crate::{
    Instance, MAX_COUNTER, ManagerLeaseRecord, Orders, Plan, Shard, ShardSet, Slot,
    handoff::{Action, Check, Follower, Grant, LoadReport, Profile, Report, ShardLoad, Stall, Versions},
};

/// A round of reads that the API server has answered, and that the worker has yet to see.
struct Answers {
    arrive: Instant,
    check: Check,
    plan: Option<(Rc<Plan>, Orders)>,
    lease: Option<ManagerLeaseRecord>,
}

pub struct Worker {
    index: usize,
    profile: Profile,
    follower: Follower,
    rights: Rights,
    pub reconciles: Reconciles,
    stalled_until: Instant,
    frozen_until: Instant,
    no_coordinator_until: Instant,
    no_server_until: Instant,
    answers: Option<Answers>,
    last_report: Report,
    next_check: Instant,
    next_report: Instant,
    next_load_report: Instant,
}

impl Worker {
    pub fn start(index: usize, env: &mut Env) -> Self {
        let profile = Profile {
            offers: if index == 0 { ShardSet::all_slots() } else { ShardSet::ALL },
            weight: if index % 4 == 3 { 2 } else { 1 },
            canary: Profile::canary_slots(if index % 20 == 19 { 5 } else { 0 }, &[]),
            ..Profile::new(format!("worker-{index}"), Instance(env.random.u64(..MAX_COUNTER)))
        };
        Self {
            index,
            follower: Follower::new(&profile, FLEET.into(), Slot::home("kube-system")),
            rights: Rights::new(),
            reconciles: Reconciles::default(),
            stalled_until: env.now,
            profile,
            frozen_until: env.perhaps_late(2, secs(15)),
            no_coordinator_until: env.now,
            no_server_until: env.now,
            answers: None,
            last_report: Report::default(),
            next_check: env.now,
            next_report: env.now,
            next_load_report: env.now,
        }
    }

    pub fn instance(&self) -> Instance {
        self.profile.instance
    }

    pub fn writable(&self, env: &Env) -> Objects {
        self.rights.writable(env)
    }

    /// Keeps it from the coordinators, and from the API server, until these times.
    pub fn cut_off(&mut self, from_coordinators: Instant, from_server: Instant) {
        (self.no_coordinator_until, self.no_server_until) = (from_coordinators, from_server);
    }

    /// Returns the process whose stream has closed, if this one's has.
    pub fn step(&mut self, env: &mut Env) -> Option<Instance> {
        let instance = self.instance();
        let has_left = self.last_report.leaving && self.last_report.holding.is_empty();
        // In a fleet of any size, something befalls some worker every few seconds.
        let mishap = env.fault_every(6 * env.scenario.workers.min(25) as u64).then(|| env.random.u8(..6));
        match mishap {
            _ if has_left || mishap == Some(0) => {
                *self = Self::start(self.index, env);
                return Some(instance);
            }
            Some(1) => self.frozen_until = env.within(secs(25)),
            Some(2) => self.no_server_until = env.within(secs(25)),
            Some(3) => self.follower.leave(),
            Some(both) => {
                self.no_coordinator_until = env.within(secs(25));
                if both == 4 {
                    self.no_server_until = self.no_coordinator_until;
                }
                return Some(instance);
            }
            None => {}
        }
        if self.frozen_until <= env.now {
            self.confirm(env);
            for (release, _, unsettled) in self.rights.releases.extract_if(.., |(_, ends, _)| *ends <= env.now) {
                self.follower.released(release, Versions::new(), unsettled);
            }
            if env.scenario.upgrades {
                self.upgrade(env);
            }
            if env.scenario.poison && self.sicken(env) {
                env.tally.deaths_by_poison += 1;
                *self = Self::start(self.index, env);
                return Some(instance);
            }
            self.report(env);
        }
        None
    }

    pub fn follow(&mut self, grant: Grant, env: &mut Env) {
        if self.frozen_until.max(self.no_coordinator_until) <= env.now {
            self.drive(env, |follower| follower.follow(grant));
        }
    }

    fn drive(&mut self, env: &mut Env, step: impl FnOnce(&mut Follower) -> Vec<Action>) {
        self.follower.observe(self.rights.progress(env.now));
        for action in step(&mut self.follower) {
            if matches!(action, Action::Enter(_)) {
                self.next_check = env.now;
            }
            self.reconciles.act(&action);
            self.rights.act(action, env);
        }
    }

    /// Returns whether it has died.
    fn sicken(&mut self, env: &mut Env) -> bool {
        let serving = self.rights.progress(env.now).serving;
        if env.fault_every(60) {
            let (shard, blocks_thread) = (serving.iter().next(), env.random.bool());
            let stall = Stall { controller: "job".into(), shard, namespace: "before".into(), blocks_thread };
            self.follower.observe_stalls(vec![stall]);
            self.stalled_until = env.within(secs(25));
            env.tally.stalls += 1;
        } else if self.stalled_until <= env.now {
            self.follower.observe_stalls(Vec::new());
        }
        self.reconciles.step(self.instance(), serving, env)
    }

    fn upgrade(&mut self, env: &mut Env) {
        if env.fault_every(10) {
            self.drive(env, |follower| follower.suspend(true));
        }
        self.follower.observe(self.rights.progress(env.now));
        if let Some(actions) = self.follower.change_controllers() {
            self.rights = Rights::new();
            // Other controllers may have other roles.
            self.profile.offers =
                if self.index > 1 && env.random.bool() { ShardSet::all_slots() } else { ShardSet::ALL };
            self.drive(env, |_| actions);
            env.tally.changes_of_controllers += 1;
        }
    }

    fn confirm(&mut self, env: &mut Env) {
        if self.answers.is_none() && self.next_check.max(self.no_server_until) <= env.now {
            self.next_check = env.now + env.timers.period();
            self.answers = Some(Answers {
                arrive: env.perhaps_late(4, secs(1)).max(env.perhaps_late(40, secs(12))),
                check: self.follower.begin_check(env.now),
                plan: env.server.plan.clone().map(|plan| (plan, env.server.orders.clone())),
                lease: env.server.lease.clone(),
            });
        }
        let Some(Answers { check, plan, lease, .. }) = self.answers.take_if(|it| it.arrive <= env.now) else { return };
        let mut neglected = false;
        self.drive(env, |follower| {
            let mut actions = Vec::new();
            if let Some((plan, orders)) = &plan {
                actions.extend(follower.read_orders(orders));
                actions.extend(follower.read_plan(check, plan));
            }
            let (permit, renew) = follower.read_lease(check, lease.clone().map(|lease| lease.record));
            neglected = renew && plan.is_some();
            actions.into_iter().chain([permit]).collect()
        });
        if neglected && lease == env.server.lease {
            let check = self.follower.begin_check(env.now);
            let renewed = env.server.hold(FLEET, env.timers.lease(), None);
            self.drive(env, |follower| vec![follower.read_lease(check, Some(renewed.record)).0]);
        }
    }

    fn report(&mut self, env: &mut Env) {
        self.follower.observe(self.rights.progress(env.now));
        let report = self.follower.report(env.now);
        self.last_report.sequence = report.sequence;
        if self.no_coordinator_until <= env.now && (report != self.last_report || self.next_report <= env.now) {
            let load_report = (self.next_load_report <= env.now).then(|| self.load_report(report.serving, env.now));
            env.send(Message::Report(self.profile.clone(), report.clone(), load_report));
            self.next_report = env.now + env.timers.heartbeat();
        }
        self.last_report = report;
    }

    /// A few shards are far heavier than the rest.
    fn load_report(&mut self, serving: ShardSet, now: Instant) -> LoadReport {
        self.next_load_report = now + secs(5);
        let load = |shard: Shard| ShardLoad { objects: 500 / (shard.index() as u64 + 5), reconciles_per_minute: 0 };
        let shards = serving.iter().map(|shard| (shard, load(shard))).collect();
        LoadReport { revision: self.follower.arrangement().0, shards, ..LoadReport::default() }
    }
}
