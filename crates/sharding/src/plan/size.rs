//! How large a plan may get. The API server takes 256 KiB of annotations on one object.
//!
//! Only new workers, drains and namespaces are ever refused. Room is set aside for all that follows from them, so that
//! no failover finds the plan full.

use std::collections::BTreeSet;

use super::{Entry, Epoch, Plan, Profile, Quarantine, SplitState, quarantine::MAX_QUARANTINE_BYTES};
use crate::Shard;

const KIB: usize = 1024;

/// What the orders may take. That leaves 8 KiB for other tools' annotations.
pub const MAX_ORDERS_BYTES: usize = 8 * KIB;

const MAX_PLAN_BYTES: usize = 240 * KIB;

/// Half, so that namespaces cannot keep workers from joining.
const MAX_NAMESPACE_BYTES: usize = MAX_PLAN_BYTES / 2;

/// A shard that moves, with every counter at its highest, and a share of the plan's own counters.
const BYTES_PER_SHARD: usize = 100;

/// A `writeEpoch`.
const GROWTH_PER_WORKER: usize = 30;

/// A namespace can be in `split`, `wishes` and `relabelling` at once.
const MENTIONS_PER_NAMESPACE: usize = 3;

/// Their punctuation, and the longest wish.
const BYTES_PER_NAMESPACE: usize = 40;

/// The plan would outgrow its Lease.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanFull {
    /// It names too many namespaces.
    #[error(
        "the plan has {} KiB for the names of split and merged namespaces, and {} would not fit: split every \
         namespace with --shard-by=object, or fewer by name",
        MAX_NAMESPACE_BYTES / KIB, .0
    )]
    Namespaces(usize),
    /// It names too many workers.
    #[error(
        "the plan has {} KiB, and {} workers and drained names would not fit: run fewer workers, give them shorter \
         names, or undrain those that are gone",
        MAX_PLAN_BYTES / KIB, .0
    )]
    Workers(usize),
}

impl Plan {
    /// Whether it can be stored now, and whatever becomes of its workers and namespaces.
    pub fn fits(&self) -> Result<(), PlanFull> {
        let SplitState { layout, wishes, relabelling, .. } = &self.splits;
        let names = wishes.keys().map(String::as_str).chain(layout.split().names()).chain(relabelling.names());
        let names = BTreeSet::from_iter(names);
        let namespaces: usize = names.iter().map(|it| it.len() * MENTIONS_PER_NAMESPACE + BYTES_PER_NAMESPACE).sum();
        if namespaces > MAX_NAMESPACE_BYTES {
            return Err(PlanFull::Namespaces(names.len()));
        }
        let mut rest = Self { splits: SplitState::default(), quarantine: Quarantine::default(), ..self.clone() };
        rest.shards.fill(Entry::default());
        for (epoch, member) in &mut rest.members {
            member.write_epoch = *epoch;
        }
        let reserved = Shard::COUNT * BYTES_PER_SHARD + self.members.len() * GROWTH_PER_WORKER + MAX_QUARANTINE_BYTES;
        if rest.encode().len() + reserved + namespaces > MAX_PLAN_BYTES {
            return Err(PlanFull::Workers(self.members.len() + self.drained.len()));
        }
        Ok(())
    }

    /// Whether it would still fit with this worker as a member.
    pub fn has_room_for(&self, profile: &Profile) -> Result<(), PlanFull> {
        if self.epoch_of(profile.instance).is_some() {
            return Ok(());
        }
        let mut plan = self.clone();
        plan.admit(profile, Epoch::default());
        plan.fits()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Instance, Layout, MAX_COUNTER, Placement, SplitRequest};

    fn splitting(count: usize, length: usize) -> Plan {
        Plan::new(Layout::splitting((0..count).map(|number| format!("{number:0length$}"))))
    }

    /// Admits workers with names as long as the chart's, until there is no room.
    fn fill(plan: &mut Plan) {
        let profile = |number| Profile::new(format!("shoal-worker-{number:016}"), Instance(MAX_COUNTER - number));
        for profile in (0..).map(profile) {
            if plan.has_room_for(&profile).is_err() {
                return;
            }
            plan.admit(&profile, Epoch::default());
        }
    }

    #[test]
    fn the_documented_numbers_fit_together() {
        assert_eq!(splitting(500, 63).fits(), Ok(()));
        assert_eq!(splitting(1100, 27).fits(), Err(PlanFull::Namespaces(1100)));
        let mut plan = splitting(1000, 27);
        fill(&mut plan);
        assert!(plan.members.len() >= 500, "{}", plan.members.len());
    }

    #[test]
    fn a_full_plan_can_be_stored_whatever_happens_next() {
        let mut plan = splitting(536, 63);
        (plan.revision, plan.newest_epoch) = (MAX_COUNTER / 2, Epoch(MAX_COUNTER / 2));
        fill(&mut plan);
        let (epoch, since) = (plan.newest_epoch, plan.revision);
        for member in Vec::from_iter(plan.members.keys().copied()) {
            plan.renew_write_epoch(member);
        }
        Shard::all().for_each(|shard| plan.place(shard, Placement::Moving { from: epoch, to: Some(epoch), since }));
        plan.splits.wishes.values_mut().for_each(|wish| *wish = SplitRequest::Above(u64::MAX));
        plan.splits.relabelling = plan.layout().split().clone();
        (plan.splits.halted_since, plan.splits.changed_at) = (Some(since), since);
        assert_eq!(plan.fits(), Ok(()));
        assert!(plan.encode().len() <= MAX_PLAN_BYTES, "{}", plan.encode().len());
    }
}
