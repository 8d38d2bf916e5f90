//! Splitting and merging namespaces.
//!
//! The layout changes only while every worker that owns a slot says that it has halted in the namespaces concerned, and
//! no former owner can write. So no object has an owner under each of two layouts.

use std::collections::BTreeMap;

use shoal_seams::Instant;

use super::Leader;
use crate::{
    Epoch, Namespaces, Plan, ShardSet, SplitRequest,
    handoff::{NamespaceLoad, failure_detector::Peer},
};

/// After a halt that had to be called off, the namespaces are served for this many timers before the next.
const TIMERS_BETWEEN_HALTS: u32 = 2;

/// A coordinator's own say in which namespaces are split. It only ever adds to what the plan has, except where the
/// plan shows that it was this coordinator's doing. So coordinators that disagree do not take turns.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Policy {
    /// The coordinator's name.
    pub coordinator: String,
    /// Split every namespace.
    pub by_object: bool,
    /// Split a namespace that has more pods than this.
    pub split_above: Option<u64>,
}

/// The clocks of reshaping. A new leader starts them again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Clocks {
    halt: Option<(u64, Instant)>,
    next_halt: Option<Instant>,
    small_since: BTreeMap<String, Instant>,
}

impl Leader {
    /// What the workers last said of the namespaces that they find notable, summed.
    pub fn namespaces(&self) -> BTreeMap<&str, NamespaceLoad> {
        let mut sums = BTreeMap::<&str, NamespaceLoad>::new();
        for (name, load) in self.detector.members(&self.plan).flat_map(|(_, peer)| &peer.load_report.namespaces) {
            sums.entry(name).or_default().add(load);
        }
        sums
    }

    pub(super) fn reshape(&mut self, next: &mut Plan, now: Instant) {
        self.apply_policy(next, now);
        if self.is_counted(now) {
            let namespaces = self.namespaces();
            let mislabelled = || namespaces.iter().filter(|(_, load)| load.mislabelled > 0).map(|(name, _)| *name);
            next.splits_mut().keep_relabelling(|name| mislabelled().any(|it| it == name || name == Namespaces::ALL));
        }
        let (pending, revision) = (next.splits().pending(), next.revision());
        if pending.is_empty() {
            return;
        }
        let none_waits = (self.plan.waiting() | next.waiting()).slots().next().is_none();
        match next.splits().halted_since() {
            _ if none_waits && self.slot_owners().next().is_none() => next.splits_mut().change(revision),
            None => {
                let able = |(epoch, peer): (Epoch, Option<&Peer>)| peer.is_some_and(|peer| peer.is_fit(epoch, now));
                if none_waits && self.slot_owners().all(able) && self.clocks.next_halt <= Some(now) {
                    next.splits_mut().set_halted(Some(revision));
                }
            }
            Some(since) => {
                let homes = pending.homes();
                let has_halted = |(epoch, peer): (Epoch, Option<&Peer>)| {
                    let report = peer.map(|peer| &peer.report);
                    report.is_some_and(|it| it.epoch == epoch && it.revision >= since && (homes - it.halted).is_empty())
                };
                self.clocks.halt.take_if(|(halt, _)| *halt != since);
                let (_, began) = *self.clocks.halt.get_or_insert((since, now));
                if none_waits && self.slot_owners().all(has_halted) {
                    next.splits_mut().change(revision);
                } else if now >= began + self.timers.permit() {
                    next.splits_mut().set_halted(None);
                    self.clocks.next_halt = Some(now + self.timers.permit() * TIMERS_BETWEEN_HALTS);
                }
            }
        }
    }

    fn apply_policy(&mut self, next: &mut Plan, now: Instant) {
        let Policy { coordinator, by_object, split_above } = &self.policy;
        match (next.splits().wishes().get(Namespaces::ALL), by_object) {
            (None, true) => next.splits_mut().wish(Namespaces::ALL, Some(SplitRequest::By(coordinator.clone()))),
            (Some(SplitRequest::By(name)), false) if name == coordinator => {
                next.splits_mut().wish(Namespaces::ALL, None)
            }
            (Some(_), _) | (None, false) => {}
        }
        if !self.is_counted(now) || next.splits().wanted().split().is_all() {
            return self.clocks.small_since.clear();
        }

        let namespaces = self.namespaces();
        let pods = |name: &str| namespaces.get(name).map_or(0, |load| load.pods);
        for name in namespaces.keys().filter(|name| split_above.is_some_and(|limit| pods(name) > limit)) {
            if !next.splits().wishes().contains_key(*name) {
                let mut grown = next.clone();
                grown.splits_mut().wish(name, split_above.map(SplitRequest::Above));
                if grown.fits().is_err() {
                    break;
                }
                *next = grown;
            }
        }
        // Half of the size that split it, so that no rollout or daily cycle takes it back and forth.
        let is_small = |(name, wish): &(&String, &SplitRequest)| match wish {
            SplitRequest::Above(limit) => pods(name) < split_above.unwrap_or(u64::MAX).min(*limit).div_ceil(2),
            SplitRequest::Split | SplitRequest::Whole | SplitRequest::By(_) => false,
        };
        let since = |name: &String| self.clocks.small_since.get(name).copied().unwrap_or(now);
        let small =
            next.splits().wishes().iter().filter(is_small).map(|(name, _)| (name.clone(), since(name))).collect();
        self.clocks.small_since = small;
        for (name, _) in self.clocks.small_since.iter().filter(|(_, since)| now >= **since + self.timers.patience()) {
            next.splits_mut().wish(name, None);
        }
    }

    /// Whether the workers' last counts cover each slot once, under the present layout.
    pub fn is_counted(&self, now: Instant) -> bool {
        let mut counted = ShardSet::EMPTY;
        for (epoch, peer) in self.detector.members(&self.plan) {
            let slots = peer.load_report.shards.keys().copied().collect::<ShardSet>() & ShardSet::all_slots();
            let is_fresh = peer.is_present(now) && peer.load_report.revision >= self.plan.splits().changed_at().max(1);
            let is_valid = is_fresh && (slots - self.plan.shards_of(epoch)).is_empty();
            if !is_valid && !slots.is_empty() {
                return false;
            }
            counted = counted | slots;
        }
        counted == ShardSet::all_slots()
    }

    fn slot_owners(&self) -> impl Iterator<Item = (Epoch, Option<&Peer>)> {
        let owners =
            self.plan.members().iter().filter(|(epoch, _)| self.plan.shards_of(**epoch).slots().next().is_some());
        owners.map(|(epoch, member)| (*epoch, self.detector.get(member.instance)))
    }
}
