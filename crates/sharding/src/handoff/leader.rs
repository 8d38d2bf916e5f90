//! The leading coordinator's side of the protocol: from reports and time to the next plan.
//!
//! A leader acts only on the plan that it knows to be stored. Its caller stores each proposal by compare-and-swap and
//! then calls [`Leader::stored`], so two leaders at once can delay each other but never disagree.

mod balance;
mod containment;
mod requests;
mod reshape;

use std::time::Duration;

use shoal_seams::Instant;

pub use self::{
    balance::Move,
    requests::{Refusal, Request},
    reshape::Policy,
};
use super::{
    Baseline, Condition, FailingKind, Grant, LoadReport, Profile, Report,
    failure_detector::{FailureDetector, NameTaken, Peer},
};
use crate::{
    Epoch, Fence, Hindrance, Instance, KubeVersion, Loads, MAX_COUNTER, Placement, Plan, Service, Shard, ShardSet,
    Timers,
};

/// Workers that start together become fit within this of each other, and then share one round of moves.
const GATHER_JOINERS: Duration = Duration::from_millis(150);

/// How long a fleet with no shard placed waits for workers that are still starting. Else the quickest would list the
/// whole cluster, only to give most of it away.
const GATHER_FOUNDERS: Duration = Duration::from_secs(2);

/// How long released shards wait for slower ones, so that their new owner lists once. Half of the second that a planned
/// move may take.
const GATHER_RELEASES: Duration = Duration::from_millis(500);

/// How the fleet is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overview {
    /// The shards that their owners report serving.
    pub served: ShardSet,
    /// The slots, and the roles that are placed or offered, which nobody serves.
    pub unserved: ShardSet,
    /// Nothing is unserved, no controller waits for a kind, and no move is pending.
    pub settled: bool,
    /// What all that means for the manager Lease.
    pub service: Service,
    /// The worst that holds up controllers.
    pub hindrance: Option<Hindrance>,
}

/// What the last proposal was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Proposed {
    /// The next plan, which carries out the first so many requests.
    Successor(usize),
    Rebuild,
}

/// A leading coordinator's state in the protocol.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Leader {
    plan: Plan,
    timers: Timers,
    detector: FailureDetector,
    /// When this leader learned that each shard's present placement was stored. By [`Shard::index`].
    placed_at: Vec<Instant>,
    /// For a shard that waits, the epoch which the fence must bar to end the wait early. By [`Shard::index`].
    awaits_bar: Vec<Option<Epoch>>,
    /// All that the fence is known to have been told, and what it is known to enforce.
    fence_told: Fence,
    fence_in_force: Fence,
    policy: Policy,
    servers: Option<KubeVersion>,
    loads: Loads,
    imbalance: balance::Imbalance,
    clocks: reshape::Clocks,
    containment: containment::Clocks,
    requests: Vec<Request>,
    proposed: Proposed,
    gathering_since: Option<Instant>,
    last_turn: Instant,
}

impl Leader {
    /// Leads from a plan that was stored by `now`. Every wait in it starts afresh.
    pub fn new(plan: Plan, timers: Timers, now: Instant) -> Self {
        Self {
            plan,
            timers,
            detector: FailureDetector::new(timers, now),
            placed_at: vec![now; Shard::COUNT],
            awaits_bar: vec![None; Shard::COUNT],
            fence_told: Fence::default(),
            fence_in_force: Fence::default(),
            policy: Policy::default(),
            servers: None,
            loads: Loads::default(),
            imbalance: balance::Imbalance::default(),
            clocks: reshape::Clocks::default(),
            containment: containment::Clocks::default(),
            requests: Vec::new(),
            proposed: Proposed::Successor(0),
            gathering_since: None,
            last_turn: now,
        }
    }

    /// Has it split namespaces of its own accord.
    #[must_use]
    pub fn with_policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// The last leader did not resign, so a worker may have died with it. `latency` is how long this one has taken from
    /// its election until now, which shows how slow the API server is.
    pub fn expect_deaths(&mut self, latency: Duration) {
        self.detector.expect_deaths(latency);
    }

    /// The stored plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Takes in a report. Returns whether it is more than a heartbeat.
    pub fn hear(&mut self, profile: &Profile, report: Report, now: Instant) -> Result<bool, NameTaken> {
        let epoch = report.epoch;
        let fit =
            |detector: &FailureDetector| detector.get(profile.instance).is_some_and(|peer| peer.is_fit(epoch, now));
        let was_fit = fit(&self.detector);
        let news = self.detector.hear(profile, report, now)?;
        if !was_fit && fit(&self.detector) && self.gathering_until(now).is_none() {
            self.gathering_since = Some(now);
        }
        Ok(news)
    }

    /// The end of the wait for others to follow a worker that has become fit, if that is still to come.
    fn gathering_until(&self, now: Instant) -> Option<Instant> {
        // To admit a worker takes a write of the plan, which is slow while they all list.
        let is_admitted = |peer: &Peer| self.plan.epoch_of(peer.profile.instance) == Some(peer.report.epoch);
        let is_starting =
            |peer: &Peer| peer.is_present(now) && (peer.report.condition == Condition::Starting || !is_admitted(peer));
        let awaits_founders = self.detector.peers().any(is_starting)
            && self.plan.select(|placement| placement != Placement::Free).is_empty();
        let until = self.gathering_since? + if awaits_founders { GATHER_FOUNDERS } else { GATHER_JOINERS };
        (until > now).then_some(until)
    }

    /// Takes in a worker's count of what it serves.
    pub fn count(&mut self, instance: Instance, load_report: LoadReport) {
        let owned = self.plan.epoch_of(instance).map(|epoch| self.plan.shards_of(epoch)).unwrap_or_default();
        for (shard, load) in load_report.shards.iter().filter(|(shard, _)| owned.contains(**shard)) {
            self.loads.record(*shard, load.objects, load.reconciles_per_minute);
        }
        if let Some(peer) = self.detector.get_mut(instance) {
            peer.load_report = load_report;
        }
    }

    /// The oldest API server has this version.
    pub fn servers_are(&mut self, version: KubeVersion) {
        self.servers = Some(version);
    }

    /// The stored fence says this. No epoch that it bars is of any use.
    pub fn fence_stored(&mut self, fence: &Fence) {
        self.fence_told = self.fence_told.tightened(fence);
    }

    /// Every API server enforces this.
    pub fn fence_enforced(&mut self, fence: &Fence) {
        self.fence_in_force = self.fence_in_force.tightened(fence);
    }

    /// A worker's stream has closed.
    pub fn closed(&mut self, instance: Instance, now: Instant) {
        self.detector.close(instance, now);
        self.detector.prune(&self.plan);
    }

    /// Something happened, such as losing the API server, that workers need time to recover from too.
    pub fn disturbed(&mut self, now: Instant) {
        self.detector.disturb(now);
    }

    /// The plan to store next, if anything should change. Call it after any news, and by [`Leader::next_turn`].
    pub fn propose(&mut self, now: Instant) -> Option<Plan> {
        let stalled = now > std::mem::replace(&mut self.last_turn, now) + self.timers.heartbeat_timeout() / 2;
        if stalled {
            self.detector.disturb(now);
        }
        if self.fit(&self.plan, now).next().is_none() {
            self.detector.desert(now);
        }
        if self.has_gone_back() {
            let mut rebuilt = self.plan.rebuilt(self.timers.permit());
            rebuilt.skip_to(self.fence_told.newest);
            self.proposed = Proposed::Rebuild;
            return Some(rebuilt);
        }
        let mut next = self.plan.successor();
        if let Some(version) = self.servers {
            next.set_kubernetes(version);
        }
        self.requests.iter().for_each(|request| self.carry_out(request, &mut next));
        self.end_moves(&mut next, now);
        self.end_epochs(&mut next, now);
        self.contain(&mut next, now);
        self.admit(&mut next, now);
        self.reshape(&mut next, now);
        let relieve = self.requests.contains(&Request::Rebalance) || self.needs_relief(now);
        self.place(&mut next, relieve, now);
        if next.same_assignments(&self.plan) {
            self.requests.clear();
            return None;
        }
        self.proposed = Proposed::Successor(self.requests.len());
        Some(next)
    }

    /// The last proposal was stored by `now`.
    pub fn stored(&mut self, plan: Plan, now: Instant) {
        let changed: ShardSet = Shard::all().filter(|&s| plan.placement(s) != self.plan.placement(s)).collect();
        match std::mem::replace(&mut self.proposed, Proposed::Successor(0)) {
            // Even the waits that it leaves as they were start again, and nobody knows whom they are for.
            Proposed::Rebuild => {
                self.placed_at.fill(now);
                self.awaits_bar.fill(None);
            }
            Proposed::Successor(requests) => {
                self.requests.drain(..requests.min(self.requests.len()));
                for shard in changed.iter() {
                    let former = self.plan.placement(shard).owner().and_then(|owner| self.plan.members().get(&owner));
                    let fenced = former.filter(|_| shard.is_fenced());
                    self.awaits_bar[shard.index()] = fenced.map(|former| former.write_epoch);
                    self.placed_at[shard.index()] = now;
                }
            }
        }

        // Under another layout a slot has objects that its last owner never wrote.
        let reshaped = plan.layout() != self.plan.layout();
        let outdated = if reshaped { ShardSet::ALL } else { changed };
        let baselines: Vec<Baseline> = self.baselines().filter(|_| !reshaped).collect();
        for peer in self.detector.peers_mut() {
            let epoch = plan.epoch_of(peer.profile.instance);
            let gained = changed & plan.select(|placement| Some(placement) == epoch.map(Placement::Owned));
            peer.baselines.iter_mut().for_each(|baseline| baseline.shards = baseline.shards - outdated);
            let new = baselines.iter().filter(|baseline| !(baseline.shards & gained).is_empty());
            peer.baselines
                .extend(new.map(|baseline| Baseline { shards: baseline.shards & gained, ..baseline.clone() }));
        }
        self.detector.prune(&plan);
        self.plan = plan;
    }

    /// When time alone may next change what [`Leader::propose`] says.
    pub fn next_turn(&self, now: Instant) -> Instant {
        let failures = self.detector.deadlines(&self.plan, now).into_iter().map(|(_, deadline)| deadline);
        let longest_timer = self.longest_timer();
        let shards = Shard::all().filter_map(|shard| self.due(shard, longest_timer));
        let pending = failures.chain(shards).chain(self.gathering_until(now)).filter(|time| *time > now);
        pending.fold(now + self.timers.heartbeat(), Instant::min)
    }

    /// What to tell a worker, if it is a member.
    pub fn grant(&self, instance: Instance) -> Option<Grant> {
        let epoch = self.plan.epoch_of(instance)?;
        let shards = self.plan.select(|placement| placement == Placement::Owned(epoch));
        Some(Grant {
            epoch,
            write_epoch: self.plan.members().get(&epoch)?.write_epoch,
            revision: self.plan.revision(),
            shards,
            newer_roles: self.plan.newer_roles_of(epoch),
            releasing: self.plan.shards_of(epoch) - shards,
            baselines: self.detector.get(instance).map(|peer| peer.baselines.clone()).unwrap_or_default(),
            arrangement: self.plan.arrangement(),
            probation: self.probation(shards),
        })
    }

    /// The latest report of a worker that is connected and not silent.
    pub fn report(&self, instance: Instance, now: Instant) -> Option<&Report> {
        self.detector.get(instance).filter(|peer| peer.is_present(now)).map(|peer| &peer.report)
    }

    /// How the fleet is doing.
    pub fn overview(&self, now: Instant) -> Overview {
        let present = || self.detector.peers().filter(|peer| peer.is_present(now));
        let fit: Vec<_> = self.fit(&self.plan, now).collect();
        let served = self.served(now);
        let placed = ShardSet::all_slots() | self.plan.select(|placement| placement.owner().is_some());
        let unserved = present().fold(placed, |all, peer| all | peer.profile.offers) - served;
        let at_rest = |(shard, target): (Shard, Epoch)| self.plan.placement(shard) == Placement::Owned(target);
        let failing = || present().filter(|peer| !peer.report.holding.is_empty()).flat_map(|peer| &peer.report.failing);
        let active = fit.iter().filter(|(_, peer)| peer.report.condition == Condition::Active);
        let service = if unserved.is_empty() {
            Service::Whole
        } else if active.fold(unserved, |rest, (_, peer)| rest - peer.report.holding).is_empty() {
            Service::Listing
        } else {
            Service::Lacking
        };
        let settled = unserved.is_empty()
            && !failing().any(FailingKind::blocks)
            && fit.len() == self.plan.members().len()
            && fit.len() == present().count()
            && self.plan.splits().pending().is_empty()
            && !self.has_requests()
            && self.targets(&self.plan, false, now).into_iter().all(at_rest);
        Overview { served, unserved, settled, service, hindrance: failing().filter_map(FailingKind::hindrance).max() }
    }

    fn served(&self, now: Instant) -> ShardSet {
        self.detector
            .members(&self.plan)
            .filter(|(epoch, peer)| peer.is_present(now) && peer.report.epoch == *epoch)
            .fold(ShardSet::EMPTY, |all, (epoch, peer)| all | (peer.report.serving & self.plan.shards_of(epoch)))
    }

    fn fit<'a>(&'a self, plan: &'a Plan, now: Instant) -> impl Iterator<Item = (Epoch, &'a Peer)> {
        self.detector.members(plan).filter(move |(epoch, peer)| peer.is_fit(*epoch, now))
    }

    /// Either another leader has taken over, and the next write fails, or an old copy of the plan was put back.
    fn has_gone_back(&self) -> bool {
        let ahead = |(epoch, peer): (Epoch, &Peer)| {
            (peer.report.epoch, peer.report.revision) > (epoch, self.plan.revision())
                || (peer.report.epoch == epoch && peer.report.condition == Condition::Revoked)
        };
        self.fence_told.newest > self.plan.newest_epoch() || self.detector.members(&self.plan).any(ahead)
    }

    /// A rebuilt plan cannot know the timers of former owners, so any worker's counts.
    fn longest_timer(&self) -> Duration {
        self.detector.peers().map(|peer| peer.profile.timers.permit()).max().unwrap_or_default()
    }

    /// When a shard that waits is free, or one that moves stops waiting for others.
    fn due(&self, shard: Shard, longest_timer: Duration) -> Option<Instant> {
        let is_barred = || self.awaits_bar[shard.index()].is_some_and(|epoch| !self.fence_in_force.admits(epoch));
        let delay = match self.plan.placement(shard) {
            Placement::Waiting(_) if is_barred() => Duration::ZERO,
            Placement::Waiting(timer) => Timers::outlasting(timer.max(longest_timer)),
            Placement::Moving { .. } => GATHER_RELEASES,
            Placement::Free | Placement::Owned(_) => return None,
        };
        Some(self.placed_at[shard.index()] + delay)
    }

    /// The former owner of a moving shard, once it has let go.
    fn releaser(&self, shard: Shard) -> Option<&Peer> {
        let Placement::Moving { from, since, .. } = self.plan.placement(shard) else { return None };
        let peer = self.detector.get(self.plan.members().get(&from)?.instance)?;
        let Report { epoch, revision, holding, .. } = peer.report;
        (epoch == from && revision >= since && !holding.contains(shard)).then_some(peer)
    }

    /// What the owners of moving shards have said about these very moves.
    fn baselines(&self) -> impl Iterator<Item = Baseline> {
        self.detector.members(&self.plan).flat_map(move |(epoch, peer)| {
            peer.report.handoffs.iter().map(move |handoff| {
                let asked = self.plan.splits().changed_at()..=handoff.revision;
                let answered = self.plan.select(
                    |at| matches!(at, Placement::Moving { from, since, .. } if from == epoch && asked.contains(&since)),
                );
                Baseline { shards: handoff.clean.shards & answered, versions: handoff.clean.versions.clone() }
            })
        })
    }

    /// Frees the shards that have been released, or have waited long enough.
    fn end_moves(&self, next: &mut Plan, now: Instant) {
        let longest_timer = self.longest_timer();
        let moving = self.plan.moving();
        let all_released = moving.iter().all(|shard| self.releaser(shard).is_some());
        for shard in Shard::all() {
            let due = self.due(shard, longest_timer).is_some_and(|due| due <= now);
            if let Some(peer) = self.releaser(shard).filter(|_| due || all_released) {
                let unsettled = peer.report.handoffs.iter().any(|handoff| handoff.unsettled.contains(shard));
                let (waiting, epoch) = (Placement::Waiting(peer.profile.timers.permit()), peer.report.epoch);
                if unsettled && next.members().get(&epoch) == self.plan.members().get(&epoch) {
                    next.renew_write_epoch(epoch);
                }
                next.place(shard, if unsettled { waiting } else { Placement::Free });
            } else if due && !moving.contains(shard) {
                next.place(shard, Placement::Free);
            }
        }
    }

    /// Removes the workers that have failed, and those that are leaving and have nothing left.
    fn end_epochs(&self, next: &mut Plan, now: Instant) {
        for (epoch, _) in self.detector.deadlines(&self.plan, now).into_iter().filter(|(_, deadline)| *deadline <= now)
        {
            next.revoke(epoch);
        }
        for (epoch, _) in self.plan.members().iter().filter(|(_, member)| !self.fence_told.admits(member.write_epoch)) {
            next.revoke(*epoch);
        }
        for (epoch, _) in self.detector.members(&self.plan).filter(|(_, peer)| peer.report.leaving) {
            if next.shards_of(epoch).is_empty() {
                next.revoke(epoch);
            }
        }
    }

    fn admit(&self, next: &mut Plan, now: Instant) {
        for Peer { profile, report, .. } in self.detector.peers().filter(|peer| peer.is_present(now)) {
            match next.epoch_of(profile.instance) {
                Some(_) => {}
                None if report.leaving => {}
                // No fleet counts this far, and to go on from there would leave no epochs for anybody else.
                None if report.epoch.0 > MAX_COUNTER / 4 && report.epoch > next.newest_epoch() => {}
                None if next.has_room_for(profile).is_err() => {}
                None => next.admit(profile, report.epoch),
            }
        }
    }

    /// Grants free shards, and begins the moves that leavers and balance call for.
    fn place(&self, next: &mut Plan, relieve: bool, now: Instant) {
        let gathered = relieve || self.gathering_until(now).is_none();
        let targets = self.targets(next, relieve, now);
        let gives = |(epoch, peer): &(Epoch, &Peer)| peer.report.leaving || (gathered && peer.is_fit(*epoch, now));
        let givers: Vec<Epoch> = self.detector.members(&self.plan).filter(gives).map(|(epoch, _)| epoch).collect();
        for shard in Shard::all() {
            match (next.placement(shard), targets.get(&shard).copied()) {
                (Placement::Free, Some(to)) if gathered || self.releaser(shard).is_some() => {
                    next.place(shard, Placement::Owned(to));
                }
                (Placement::Owned(from), to) if to != Some(from) && givers.contains(&from) => {
                    next.place(shard, Placement::Moving { from, to, since: next.revision() });
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests;
