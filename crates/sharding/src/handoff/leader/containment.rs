//! Keeps a failure from spreading: a stalled worker loses its shards, and a namespace that fails twice is isolated.
//!
//! The first failure is taken for the worker's own, and makes its shards suspects. Their next owners say which
//! namespace they are working on, so the second failure has a name. Nothing here bears on safety.
//!
//! A canary's failure is taken for its build's. It is drained, so that it does not come back with each restart.

use std::{collections::BTreeMap, time::Duration};

use shoal_seams::Instant;

use super::Leader;
use crate::{
    Epoch, Instance, Isolation, Placement, Plan, Shard, ShardSet, Slot,
    handoff::{Condition, Probation, Stall, failure_detector::Peer},
};

/// A shard is a suspect until it has been served for so many stalls' time: enough to stall again, and be seen to.
const STALLS_SUSPECTED: u32 = 2;

/// Ten minutes by default, as for a worker that cannot list.
const PATIENCES_SHUNNED: u32 = 10;

/// The first retry is after a minute, as two ordinary deaths in a row can isolate an innocent namespace. Each retry
/// may cost a worker, so the wait then grows quickly, to about an hour.
const BACK_OFF_FACTOR: u32 = 4;
const BACK_OFF_STEPS: u32 = 3;

/// The clocks of containment. A new leader starts them again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Clocks {
    /// For each failure, since when its shards have been served.
    served_since: BTreeMap<Epoch, Instant>,
    /// Since when each namespace has been isolated, or served on trial.
    isolations: BTreeMap<String, (Isolation, Instant)>,
    /// The workers that are spared work for a stall, and until when.
    shunned: BTreeMap<Instance, (Stall, Instant)>,
}

impl Leader {
    /// Takes in the namespaces on probation that a worker is working on, the latest last.
    pub fn working(&mut self, instance: Instance, namespaces: Vec<String>) {
        if let Some(peer) = self.detector.get_mut(instance) {
            peer.working = namespaces;
        }
    }

    /// What is stalled on a worker, or else the stall for which it is spared work.
    pub fn stall(&self, instance: Instance, now: Instant) -> Option<&Stall> {
        let present = self.report(instance, now).and_then(|report| report.stalls.first());
        present.or_else(|| self.containment.shunned.get(&instance).map(|(stall, _)| stall))
    }

    /// When an isolated namespace is served again.
    pub fn retry_at(&self, namespace: &str) -> Option<Instant> {
        let (isolation, since) = self.containment.isolations.get(namespace).filter(|(it, _)| !it.retrying)?;
        Some(*since + self.back_off(isolation))
    }

    pub(super) fn shuns(&self, peer: &Peer) -> bool {
        self.containment.shunned.contains_key(&peer.profile.instance)
    }

    pub(super) fn forgive(&mut self, epoch: Epoch) {
        if let Some(member) = self.plan.members().get(&epoch) {
            self.containment.shunned.remove(&member.instance);
        }
    }

    pub(super) fn probation(&self, shards: ShardSet) -> Probation {
        let (quarantine, slots) = (self.plan.quarantine(), shards & ShardSet::all_slots());
        let [once, twice] = quarantine.suspects();
        Probation { slots: once & slots, thorough: !(twice & slots).is_empty(), namespaces: quarantine.retrying() }
    }

    /// Call it once `next` lacks the epochs that have failed.
    pub(super) fn contain(&mut self, next: &mut Plan, now: Instant) {
        self.expire(next, now);
        // One that is heard from again was only frozen or cut off.
        for Peer { profile, .. } in self.detector.peers().filter(|peer| peer.is_present(now)) {
            if profile.is_canary() && next.quarantine().failures.iter().any(|it| it.dead == Some(profile.instance)) {
                next.set_drained(&profile.name, false);
            }
            next.quarantine_mut().acquit(profile.instance);
        }
        for epoch in Vec::from_iter(self.plan.members().keys().copied()) {
            if next.members().contains_key(&epoch) {
                self.judge_stalls(epoch, next, now);
            } else {
                self.judge_failure(epoch, next, now);
            }
        }
    }

    fn judge_failure(&self, epoch: Epoch, next: &mut Plan, now: Instant) {
        let Some(member) = self.plan.members().get(&epoch) else { return };
        let (shards, peer) = (self.plan.shards_of(epoch), self.detector.get(member.instance));
        // One that has lost the API server, is on its way out or stands by has not failed of its work.
        let has_other_cause =
            |Peer { report, .. }: &Peer| report.leaving || report.cut_off || report.condition != Condition::Active;
        let is_alive = |peer: &Peer| peer.is_present(now) && peer.report.blocked().is_none();
        if shards.is_empty() || peer.is_some_and(|peer| has_other_cause(peer) || is_alive(peer)) {
            return;
        }
        let is_blocked = peer.is_some_and(|peer| peer.report.blocked().is_some());
        next.quarantine_mut().record(epoch, shards, (!is_blocked).then_some(member.instance));
        let Some(peer) = peer else { return };
        if peer.profile.is_canary() {
            return next.set_drained(&member.name, true);
        }
        let retrying = self.plan.quarantine().retrying();
        let culprit = match peer.report.blocked().filter(|stall| stall.shard.is_some()) {
            Some(stall) => self.is_repeat(epoch, stall, 1).then_some((&stall.namespace, stall.controller.as_str())),
            None => peer.working.iter().rfind(|it| retrying.contains(it)).or(peer.working.last()).map(|it| (it, "")),
        };
        if let Some((namespace, controller)) = culprit.filter(|(namespace, _)| !namespace.is_empty()) {
            next.quarantine_mut().isolate(namespace, epoch, &member.name, controller);
        }
    }

    /// A reconcile that hangs leaves its worker able to hand off.
    fn judge_stalls(&mut self, epoch: Epoch, next: &mut Plan, now: Instant) {
        let Some(member) = self.plan.members().get(&epoch).cloned() else { return };
        let is_owned = |shard| self.plan.placement(shard) == Placement::Owned(epoch);
        let reported = self.report(member.instance, now).into_iter().flat_map(|report| &report.stalls);
        let stalls = Vec::from_iter(reported.filter(|it| !it.blocks_thread && it.shard.is_some_and(is_owned)).cloned());
        // When several namespaces hang together, the worker is the likelier cause.
        let needed = if stalls.iter().all(|stall| stall.namespace == stalls[0].namespace) { 1 } else { 2 };
        let is_canary = self.detector.get(member.instance).is_some_and(|peer| peer.profile.is_canary());
        for stall in stalls {
            next.quarantine_mut().record(epoch, stall.shard.into_iter().collect(), None);
            if !is_canary && self.is_repeat(epoch, &stall, needed) {
                if !stall.namespace.is_empty() {
                    next.quarantine_mut().isolate(&stall.namespace, epoch, &member.name, &stall.controller);
                }
                Vec::from_iter(self.failed_before(epoch, stall.shard)).into_iter().for_each(|it| self.forgive(it));
            } else {
                let until = now + self.timers.patience() * PATIENCES_SHUNNED;
                self.containment.shunned.insert(member.instance, (stall, until));
                if is_canary {
                    next.set_drained(&member.name, true);
                }
            }
        }
    }

    /// Whether what has stalled under `epoch` has failed under so many others, or is being retried.
    fn is_repeat(&self, epoch: Epoch, stall: &Stall, needed: usize) -> bool {
        self.failed_before(epoch, stall.shard).count() >= needed
            || self.plan.quarantine().isolations().contains_key(&stall.namespace)
    }

    fn failed_before(&self, epoch: Epoch, shard: Option<Shard>) -> impl Iterator<Item = Epoch> {
        let failures = self.plan.quarantine().failures.iter().filter(move |failure| failure.epoch != epoch);
        failures.filter(move |it| shard.is_some_and(|shard| it.shards.contains(shard))).map(|failure| failure.epoch)
    }

    /// Clears the suspects that have behaved, retries isolated namespaces, and forgets those that have passed.
    fn expire(&mut self, next: &mut Plan, now: Instant) {
        let Clocks { served_since, isolations, mut shunned } = std::mem::take(&mut self.containment);
        shunned.retain(|instance, (_, until)| *until > now && self.plan.epoch_of(*instance).is_some());
        self.containment.shunned = shunned;
        let quarantine = self.plan.quarantine();
        if quarantine.failures.is_empty() && quarantine.isolations.is_empty() {
            return;
        }

        let stalls = self.detector.members(&self.plan).flat_map(|(_, peer)| &peer.report.stalls);
        let (served, stalled): (_, ShardSet) = (self.served(now), stalls.filter_map(|stall| stall.shard).collect());
        for failure in quarantine.failures.iter().filter(|failure| (failure.shards & stalled).is_empty()) {
            let is_served = ((failure.shards & ShardSet::all_slots()) - served).is_empty();
            let Some(since) = served_since.get(&failure.epoch).copied().or(is_served.then_some(now)) else { continue };
            self.containment.served_since.insert(failure.epoch, since);
            if now >= since + self.timers.stall() * STALLS_SUSPECTED {
                next.quarantine_mut().failures.retain(|it| it.epoch != failure.epoch);
            }
        }

        for (namespace, isolation) in &quarantine.isolations {
            let is_timed = !isolation.retrying || served.contains(Slot::home(namespace));
            let known = isolations.get(namespace).filter(|(known, _)| known == isolation && is_timed);
            let since = known.map_or(now, |(_, since)| *since);
            self.containment.isolations.insert(namespace.clone(), (isolation.clone(), since));
            if isolation.retrying && now >= since + self.timers.patience() {
                next.quarantine_mut().isolations.remove(namespace);
            } else if now >= since + self.back_off(isolation) {
                next.quarantine_mut().retry(namespace);
            }
        }
    }

    fn back_off(&self, isolation: &Isolation) -> Duration {
        self.timers.patience() * BACK_OFF_FACTOR.pow(isolation.times.saturating_sub(1).min(BACK_OFF_STEPS))
    }
}
