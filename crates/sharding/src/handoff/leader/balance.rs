//! Where the shards belong, and when an imbalance has lasted long enough to be worth a move.

use std::collections::BTreeMap;

use shoal_seams::Instant;

use super::Leader;
use crate::{
    Epoch, Loads, Placement, Plan, Shard, ShardSet,
    handoff::failure_detector::Peer,
    planner::{self, Candidate},
};

/// A move that would relieve an overloaded worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    /// What would move.
    pub shard: Shard,
    /// Its owner.
    pub from: Epoch,
    /// Its next owner.
    pub to: Epoch,
}

/// How long the fleet has been lopsided.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Imbalance {
    lopsided_since: Option<Instant>,
    next_weighing: Option<Instant>,
}

impl Leader {
    /// The load of each shard, as workers have reported it.
    pub fn loads(&self) -> &Loads {
        &self.loads
    }

    /// How many objects its owner last counted in `shard`.
    pub fn objects(&self, shard: Shard) -> u64 {
        let owner = self.plan.placement(shard).owner().and_then(|owner| self.plan.members().get(&owner));
        let load = owner.and_then(|owner| self.detector.get(owner.instance)?.load_report.shards.get(&shard));
        load.map_or(0, |load| load.objects)
    }

    /// The moves that [`Request::Rebalance`](super::Request::Rebalance) would make.
    pub fn relief(&self, now: Instant) -> Vec<Move> {
        let moves = self.targets(&self.plan, true, now).into_iter();
        let moves = moves.filter_map(|(shard, to)| Some(Move { shard, from: self.plan.placement(shard).owner()?, to }));
        moves.filter(|it| it.from != it.to).collect()
    }

    /// Whether some worker has been overloaded for so long that it is no spike.
    pub(super) fn needs_relief(&mut self, now: Instant) -> bool {
        if self.imbalance.next_weighing <= Some(now) {
            // A worker that is still listing has counted nothing, and would pass for idle.
            let at_rest = (self.plan.moving() | self.plan.waiting()).is_empty()
                && !self.fit(&self.plan, now).any(|(_, peer)| peer.is_listing());
            let (epochs, candidates) = self.candidates(&self.plan, now);
            let is_weighed = |epoch: &Epoch| epochs.contains(epoch) || self.plan.shards_of(*epoch).is_empty();
            let lopsided =
                at_rest && self.plan.members().keys().all(is_weighed) && planner::is_lopsided(&candidates, &self.loads);
            let lopsided_since = lopsided.then(|| self.imbalance.lopsided_since.unwrap_or(now));
            self.imbalance = Imbalance { lopsided_since, next_weighing: Some(now + self.timers.silence()) };
        }
        self.imbalance.lopsided_since.take_if(|since| now >= *since + self.timers.patience()).is_some()
    }

    /// Where the shards belong among the fit workers. Those that cannot move yet are counted as if they could, so that
    /// a failed worker's replacement waits for its shards instead of taking everybody else's.
    pub(super) fn targets(&self, plan: &Plan, relieve: bool, now: Instant) -> BTreeMap<Shard, Epoch> {
        let (epochs, mut candidates) = self.candidates(plan, now);
        let mut assigned = planner::assign(&candidates, &self.loads);
        if relieve {
            candidates.iter_mut().zip(assigned).for_each(|(candidate, has)| candidate.has = has);
            assigned = planner::relieve(&candidates, &self.loads);
        }
        let assigned = epochs.into_iter().zip(assigned);
        let assigned = assigned.chain(self.canaries(plan, now));
        assigned.flat_map(|(epoch, shards)| shards.iter().map(move |shard| (shard, epoch))).collect()
    }

    /// The slots that are set aside for each canary. Of two that want a slot, the later has it.
    fn canaries<'a>(&'a self, plan: &'a Plan, now: Instant) -> impl Iterator<Item = (Epoch, ShardSet)> {
        let able = self.fit(plan, now).filter(move |(_, peer)| !self.is_spared(plan, peer, now));
        able.map(|(epoch, peer)| (epoch, peer.profile.canary & peer.profile.offers))
    }

    fn is_spared(&self, plan: &Plan, peer: &Peer, now: Instant) -> bool {
        plan.drained().contains(&peer.profile.name) || peer.is_shunned(now) || self.shuns(peer)
    }

    fn candidates<'a>(&'a self, plan: &'a Plan, now: Instant) -> (Vec<Epoch>, Vec<Candidate<'a>>) {
        let heading = |shard: Shard| match (self.plan.placement(shard), plan.placement(shard)) {
            (_, Placement::Owned(owner)) => Some(owner),
            (Placement::Moving { to, .. }, _) => to,
            _ => None,
        };
        let mut has = BTreeMap::<Epoch, ShardSet>::new();
        for (shard, epoch) in Shard::all().filter_map(|shard| Some((shard, heading(shard)?))) {
            has.entry(epoch).or_default().insert(shard);
        }
        let is_drained = |peer: &Peer| peer.profile.is_canary() || self.is_spared(plan, peer, now);
        let set_aside = self.canaries(plan, now).fold(ShardSet::EMPTY, |all, (_, slots)| all | slots);
        // One that has only stumbled still counts, until it is revoked.
        let willing = self.detector.members(plan).filter(|(_, peer)| !is_drained(peer) && !peer.report.leaving);
        let covered = willing
            .map(|(epoch, peer)| if peer.is_fit(epoch, now) { peer.profile.offers } else { plan.shards_of(epoch) })
            .fold(ShardSet::EMPTY, |all, offers| all | offers);
        // A namespace that kills the leader's own process takes the leader's knowledge of its name along.
        let is_own = |peer: &Peer| peer.profile.name == self.policy.coordinator;
        let has_others = self.fit(plan, now).any(|(_, peer)| !is_own(peer) && !is_drained(peer));
        let suspects =
            if has_others { plan.quarantine().suspects()[0] & ShardSet::all_slots() } else { ShardSet::EMPTY };
        self.fit(plan, now)
            .map(|(epoch, peer)| {
                let (has, profile) = (has.get(&epoch).copied().unwrap_or_default(), &peer.profile);
                let offers = if is_drained(peer) { profile.offers - covered } else { profile.offers };
                let offers = if is_own(peer) { offers - suspects } else { offers } - set_aside;
                (epoch, Candidate { name: &profile.name, offers, has, weight: profile.weight })
            })
            .unzip()
    }
}
