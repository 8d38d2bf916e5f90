//! A leading coordinator's process: it stores plans, and keeps the fence and the manager Lease.

use shoal_seams::Instant;

use super::{Env, FLEET, Sabotage, network::Message, secs};
use crate::{
    Fence, Instance, Layout, LeaseInputs, ManagerLeaseKeeper, Orders, Plan,
    handoff::{Condition, Leader, LoadReport, Overview, Profile, Report},
};

pub struct Coordinator {
    pub leader: Leader,
    /// The version of the plan that it last stored or verified.
    version: u64,
    orders: Orders,
    /// It lives only while a synced worker is connected.
    keeper: Option<ManagerLeaseKeeper>,
    /// The fence that it has stored, and waits to see enforced.
    unconfirmed: Option<Fence>,
    frozen_until: Instant,
    steps_down: Option<Instant>,
    next_turn: Instant,
    next_verification: Instant,
    next_fence_check: Instant,
    next_renewal: Instant,
}

impl Coordinator {
    pub fn take_up(env: &mut Env) -> Self {
        Self::succeed(&Plan::new(Layout::default()), Orders::default(), env)
    }

    /// Takes over from what is stored, given the newest plan and orders `known` to have existed.
    fn succeed(known: &Plan, orders: Orders, env: &mut Env) -> Self {
        let plan = match &env.server.plan {
            Some(stored) if known.revision() == 0 || stored.revision() > known.revision() => {
                Plan::decode(&stored.encode()).unwrap()
            }
            _ => {
                env.tally.rebuilds += 1;
                known.rebuilt(env.timers.permit())
            }
        };
        if env.server.plan.is_none() {
            env.server.orders = orders;
        }
        let (plan, now) = (plan.in_next_term(), env.now);
        Self {
            version: env.server.store(&plan),
            leader: Leader::new(plan, env.timers, now),
            orders: env.server.orders.clone(),
            keeper: None,
            unconfirmed: None,
            frozen_until: now,
            steps_down: None,
            next_turn: now,
            next_verification: now + env.timers.period(),
            next_fence_check: now,
            next_renewal: now,
        }
    }

    /// It has lost the election, and goes on leading `until` it notices.
    pub fn deposed(self, until: Instant) -> Self {
        Self { steps_down: Some(until), ..self }
    }

    pub fn has_stepped_down(&self, now: Instant) -> bool {
        self.steps_down.is_some_and(|time| time <= now)
    }

    /// Whether the plan that it leads by is the stored one.
    pub fn is_current(&self, env: &Env) -> bool {
        env.server.plan.as_deref() == Some(self.leader.plan())
    }

    pub fn is_settled(&self, env: &Env) -> bool {
        self.is_current(env) && self.leader.overview(env.now).settled
    }

    pub fn hear(&mut self, profile: &Profile, report: Report, load_report: Option<LoadReport>, env: &mut Env) {
        let (instance, follows) = (profile.instance, (Some(report.epoch), report.revision));
        if env.now < self.frozen_until {
            return;
        }
        // A worker whose name is taken simply tries again.
        let Ok(news) = self.leader.hear(profile, report, env.now) else { return };
        if news {
            self.next_turn = env.now;
        }
        if let Some(load_report) = load_report {
            self.leader.count(instance, load_report);
        }
        if follows != (self.leader.plan().epoch_of(instance), self.leader.plan().revision()) {
            self.tell(instance, env);
        }
    }

    pub fn closed(&mut self, instance: Instance, now: Instant) {
        self.leader.closed(instance, now);
        self.next_turn = now;
    }

    pub fn step(&mut self, env: &mut Env) {
        if env.fault_every(120) {
            self.frozen_until = env.within(secs(15));
        }
        if self.frozen_until <= env.now {
            self.steer(env);
            self.keep_fence(env);
            self.keep_lease(env);
        }
    }

    fn tell(&self, instance: Instance, env: &mut Env) {
        if let Some(grant) = self.leader.grant(instance) {
            env.send(Message::Grant(instance, grant));
        }
    }

    fn steer(&mut self, env: &mut Env) {
        let careless = env.sabotaged(Sabotage::SkipCompareAndSwap);
        let mut doubtful = false;
        if self.next_turn <= env.now {
            match self.leader.propose(env.now) {
                Some(plan) if self.version == env.server.version || careless => self.store(plan, env),
                Some(_) => doubtful = true,
                None => self.next_turn = self.leader.next_turn(env.now),
            }
        }
        if doubtful || self.next_verification <= env.now {
            self.next_verification = env.now + env.timers.period();
            if self.is_current(env) {
                (self.version, self.orders) = (env.server.version, env.server.orders.clone());
            } else if !careless {
                let successor = Self::succeed(self.leader.plan(), self.orders.clone(), env);
                *self = Self { steps_down: self.steps_down, keeper: self.keeper.take(), ..successor };
            }
        }
    }

    fn store(&mut self, plan: Plan, env: &mut Env) {
        self.version = env.server.store(&plan);
        if !self.leader.plan().fence().covers(&plan.fence()) {
            self.next_fence_check = env.now;
            env.tally.failovers += usize::from(!plan.waiting().is_empty());
        }
        self.leader.stored(plan, env.now);
        if env.fault(30) {
            self.frozen_until = env.within(secs(15));
        } else {
            self.leader.plan().members().values().for_each(|member| self.tell(member.instance, env));
        }
    }

    fn keep_fence(&mut self, env: &mut Env) {
        if env.scenario.fence && self.unconfirmed.is_none() && self.next_fence_check <= env.now {
            self.next_fence_check = env.now + env.timers.silence();
            self.leader.fence_stored(&env.server.fence);
            let needed = self.leader.plan().fence();
            if !env.server.fence.covers(&needed) {
                let takes_effect = env.within(secs(1)).max(env.perhaps_late(4, secs(15)));
                env.server.edit_fence(env.server.fence.tightened(&needed), takes_effect);
            }
            self.unconfirmed = Some(env.server.fence.clone());
        }
        let confirmed = |it: &mut Fence| env.server.enforced.covers(it) || env.sabotaged(Sabotage::ClaimFenceEarly);
        if let Some(fence) = self.unconfirmed.take_if(confirmed) {
            self.leader.fence_enforced(&fence);
            self.next_turn = env.now;
        }
    }

    fn keep_lease(&mut self, env: &mut Env) {
        if env.now < self.next_renewal {
            return;
        }
        let mut reports =
            self.leader.plan().members().values().filter_map(|it| self.leader.report(it.instance, env.now));
        if !reports.any(|report| report.condition != Condition::Starting) {
            self.keeper = None;
            return;
        }
        let Overview { service, hindrance, .. } = self.leader.overview(env.now);
        let inputs = LeaseInputs { order: self.orders.lease, standby: false, timers: env.timers, service, hindrance };
        let keeper = self.keeper.get_or_insert_with(|| ManagerLeaseKeeper::new(FLEET.into()));
        if let Some(hold) = keeper.turn(env.server.lease.as_ref(), inputs, env.now) {
            keeper.note(&env.server.hold(&hold.holder, hold.duration, Some(hold.history)), env.now);
        }
        self.next_renewal = keeper.due().into_iter().fold(env.now + env.timers.period() * 7 / 8, Instant::min);
    }
}
