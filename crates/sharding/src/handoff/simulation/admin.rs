//! A restless administrator, who drains, splits, hands the cluster back and forth, and tampers with the plan.

use shoal_seams::Instant;

use super::{Env, FLEET, Sabotage, coordinator::Coordinator, objects::SPLITTABLE, secs, worker::Worker};
use crate::{LeaseOrder, Namespaces, Plan, handoff::Request};

#[derive(Default)]
pub struct Admin {
    /// When a handback that has yet to release the Lease was ordered.
    handing_back: Option<Instant>,
    wants_the_fleet: bool,
}

impl Admin {
    /// Orders a takeover as soon as it can.
    pub fn want_the_fleet(&mut self) {
        self.wants_the_fleet = true;
    }

    pub fn step(&mut self, env: &mut Env, coordinators: &mut [Option<Coordinator>; 2], workers: &[Worker]) {
        let [coordinator, deposed] = coordinators;
        if env.scenario.stock && env.server.plan.is_some() {
            self.order(env);
            self.release(env, coordinator.as_ref());
        }
        if env.scenario.plan_loss && env.fault_every(90) {
            env.server.delete_plan();
        }
        let Some(coordinator) = coordinator else { return };
        if env.scenario.plan_loss && env.fault_every(45) && coordinator.is_current(env) && deposed.is_none() {
            roll_back(env, workers);
        }
        if env.fault_every(6) {
            // A refusal changes nothing.
            coordinator.leader.request(any_request(env), env.now).ok();
        }
    }

    fn order(&mut self, env: &mut Env) {
        let serial = env.server.orders.serial + 1;
        let order = if std::mem::take(&mut self.wants_the_fleet) || env.fault_every(20) {
            LeaseOrder::Takeover(serial)
        } else if env.fault_every(50) {
            LeaseOrder::Handback
        } else {
            return;
        };
        (env.server.orders.serial, env.server.orders.lease) = (serial, Some(order));
        env.server.version += 1;
        self.handing_back = (order == LeaseOrder::Handback).then_some(env.now);
    }

    /// Ends a handback, once the leader vouches that every worker has stopped, or the timer does.
    fn release(&mut self, env: &mut Env, coordinator: Option<&Coordinator>) {
        let vouches = |Coordinator { leader, .. }: &Coordinator| {
            let reports = || leader.plan().members().values().map(|member| leader.report(member.instance, env.now));
            leader.plan().waiting().is_empty()
                && reports().all(|report| report.is_some_and(|report| report.orders >= env.server.orders.serial))
        };
        let stopped = |since: &mut Instant| {
            *since + env.timers.permit() + secs(1) <= env.now
                || coordinator.is_some_and(vouches)
                || env.sabotaged(Sabotage::HandBackEarly)
        };
        let is_ours = env.server.lease.as_ref().is_some_and(|lease| lease.record.holder == FLEET);
        if self.handing_back.take_if(stopped).is_some() && is_ours && env.server.orders.hand_back() {
            env.server.hold("", secs(1), None);
        }
    }
}

fn any_request(env: &mut Env) -> Request {
    let worker = format!("worker-{}", env.random.usize(..env.scenario.workers));
    let namespace = SPLITTABLE[env.random.usize(..SPLITTABLE.len())].to_owned();
    match env.random.u8(..16) {
        0..2 => Request::Drain(worker),
        2..5 => Request::Undrain(worker),
        5..9 => Request::Split(namespace),
        9..12 => Request::Merge(namespace),
        12 => Request::Split(Namespaces::ALL.into()),
        13..15 => Request::Merge(Namespaces::ALL.into()),
        _ => Request::Rebalance,
    }
}

/// Puts back a copy that revives no ended epoch of a running worker. One that had missed the end could not tell.
fn roll_back(env: &mut Env, workers: &[Worker]) {
    let Some(current) = env.server.plan.clone() else { return };
    let revives = |copy: &Plan| {
        let mut instances = workers.iter().map(Worker::instance);
        instances.any(|it| copy.epoch_of(it).is_some_and(|epoch| current.epoch_of(it) != Some(epoch)))
    };
    let copies = env.server.history.iter().filter(|copy| copy.revision() < current.revision() && !revives(copy));
    if let Some(copy) = env.random.choice(copies.cloned().collect::<Vec<_>>()) {
        env.server.roll_back(copy);
    }
}
