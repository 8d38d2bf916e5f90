//! The worker's side of the protocol: from grants and reads to what its controllers may do.
//!
//! A follower never goes back to an older epoch or revision, so a deposed leader cannot return a shard to it.

use std::{collections::BTreeSet, time::Duration};

use shoal_seams::Instant;

use super::{Baseline, Condition, Grant, Handoff, Probation, Profile, Report, Stall, Versions, permit::Permit};
use crate::{Arrangement, Epoch, Instance, LeaseRecord, Orders, Plan, ShardSet, Slot};

/// What the worker must do, in order and before anything else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Start no write after this time, or none at all.
    Permit(Option<Instant>),
    /// Drop these shards at once, and forget any release under way.
    Abandon(ShardSet),
    /// Drop every cache, which may hold versions from before a restore of etcd.
    Forget,
    /// This is the worker's epoch from now on.
    Enter(Epoch),
    /// Write under this epoch.
    Sign(Epoch),
    /// Have just these controllers do nothing.
    Pause(BTreeSet<String>),
    /// Place objects by this layout, and halt where it says.
    Arrange(Arrangement),
    /// Take these suspects up by turns.
    Suspect(Probation),
    /// Finish with these shards, then call [`Follower::released`].
    Release(Release),
    /// List these shards and serve them. Without versions, the list must be consistent.
    Acquire(ShardSet, Option<Versions>),
}

/// How far the worker's controllers have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Progress {
    /// The cluster-wide caches have synced.
    pub synced: bool,
    /// The shards that are listed and being reconciled.
    pub serving: ShardSet,
    /// The home slots in whose namespaces no write can land any more.
    pub halted: ShardSet,
    /// No write at all is under way or in doubt.
    pub quiet: bool,
}

/// A release that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Release {
    /// The shards to release.
    pub shards: ShardSet,
    epoch: Epoch,
    revision: u64,
    /// Of a shard that it never listed, a worker cannot say what the owner before it wrote.
    listed: ShardSet,
}

/// A round of reads. A worker has one at a time, so that each sees a state no older than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    started: Instant,
    epoch: Epoch,
    write_epoch: Epoch,
}

/// A worker's state in the protocol.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Follower {
    instance: Instance,
    /// The slot of the fleet's own namespace.
    fleet_home: Slot,
    permit: Permit,
    silence: Duration,
    sequence: u64,
    epoch: Epoch,
    write_epoch: Epoch,
    revision: u64,
    revoked: bool,
    progress: Progress,
    orders: Orders,
    /// The resourceVersions at which the plan and the manager Lease were last read.
    versions: [u64; 3],
    leaving: bool,
    /// Its controllers are paused, so that others can take their place.
    suspended: bool,
    arrangement: Arrangement,
    probation: Probation,
    stalls: Vec<Stall>,
    granted: ShardSet,
    releasing: ShardSet,
    handoffs: Vec<Handoff>,
}

impl Follower {
    /// A worker that has yet to join. The manager Lease is the fleet's when its holder is `identity`, and the worker
    /// that holds `fleet_home` renews it when no coordinator does.
    pub fn new(profile: &Profile, identity: String, fleet_home: Slot) -> Self {
        Self {
            instance: profile.instance,
            fleet_home,
            permit: Permit::new(profile.timers.permit(), identity),
            silence: profile.timers.silence(),
            sequence: 0,
            epoch: Epoch::default(),
            write_epoch: Epoch::default(),
            revision: 0,
            revoked: false,
            progress: Progress::default(),
            orders: Orders::default(),
            versions: [0; 3],
            leaving: false,
            suspended: false,
            arrangement: Arrangement::default(),
            probation: Probation::default(),
            stalls: Vec::new(),
            granted: ShardSet::EMPTY,
            releasing: ShardSet::EMPTY,
            handoffs: Vec::new(),
        }
    }

    /// Takes in the state of the caches.
    pub fn observe(&mut self, progress: Progress) {
        self.progress = progress;
    }

    /// Takes in what has stood still for too long.
    pub fn observe_stalls(&mut self, stalls: Vec<Stall>) {
        self.stalls = stalls;
    }

    /// Asks to be relieved of every shard.
    pub fn leave(&mut self) {
        self.leaving = true;
    }

    /// Pauses every controller with a view to [`Follower::change_controllers`], or calls that off.
    pub fn suspend(&mut self, suspended: bool) -> Vec<Action> {
        (self.suspended, self.progress.quiet) = (suspended, false);
        vec![self.pause()]
    }

    /// Ends a suspension, if no write of the old controllers can land and they have no release to finish. They must then
    /// never run again. Returns the actions that give new controllers, which know nothing yet, the same shards.
    pub fn change_controllers(&mut self) -> Option<Vec<Action>> {
        if !(self.suspended && self.progress.quiet && self.releasing.is_empty()) {
            return None;
        }
        self.suspended = false;
        [self.progress.serving, self.progress.halted] = [ShardSet::EMPTY; 2];
        Some(vec![
            Action::Sign(self.write_epoch),
            self.pause(),
            Action::Arrange(self.arrangement.clone()),
            Action::Suspect(self.probation.clone()),
            Action::Acquire(self.granted, None),
            Action::Permit(self.permit.deadline()),
        ])
    }

    /// Follows a grant, unless it has followed a newer one.
    pub fn follow(&mut self, grant: Grant) -> Vec<Action> {
        let mut actions = Vec::new();
        if grant.epoch > self.epoch {
            actions = self.drop_everything();
            // A worker that was away cannot tell whether etcd was restored meanwhile.
            actions.extend((self.epoch != Epoch::default()).then_some(Action::Forget));
            actions.push(Action::Enter(grant.epoch));
            self.write_epoch = Epoch::default();
            (self.epoch, self.revoked) = (grant.epoch, false);
        } else if self.is_contradicted_by(&grant) {
            self.revoked = true;
            return self.drop_everything();
        } else if grant.epoch < self.epoch || grant.revision <= self.revision || self.revoked {
            return actions;
        }
        self.revision = grant.revision;
        actions.extend(self.sign(grant.write_epoch));
        self.handoffs.retain(|handoff| !((handoff.clean.shards | handoff.unsettled) & grant.releasing).is_empty());
        if grant.probation != self.probation {
            self.probation = grant.probation.clone();
            actions.push(Action::Suspect(grant.probation));
        }
        if grant.arrangement != self.arrangement {
            self.progress.halted = ShardSet::EMPTY;
            self.arrangement = grant.arrangement.clone();
            actions.push(Action::Arrange(grant.arrangement));
        }
        let (lost, gained) = (self.granted - grant.shards, grant.shards - self.granted);
        if !lost.is_empty() {
            let (epoch, revision, listed) = (self.epoch, self.revision, lost & self.progress.serving);
            actions.push(Action::Release(Release { shards: lost, epoch, revision, listed }));
        }
        if !gained.is_empty() {
            actions.push(Action::Acquire(gained, common_versions(gained, &grant.baselines)));
        }
        self.granted = grant.shards;
        self.releasing = self.releasing | lost;
        self.progress.serving = self.progress.serving - lost - gained;
        actions
    }

    /// Takes in the end of a release.
    pub fn released(&mut self, release: Release, versions: Versions, unsettled: ShardSet) {
        if release.epoch == self.epoch && !self.revoked {
            self.releasing = self.releasing - release.shards;
            let clean = Baseline { shards: release.listed - unsettled, versions };
            self.handoffs.push(Handoff { revision: release.revision, clean, unsettled: unsettled & release.shards });
        }
    }

    /// Call before sending the reads of a round, or a renewal.
    pub fn begin_check(&self, now: Instant) -> Check {
        Check { started: now, epoch: self.epoch, write_epoch: self.write_epoch }
    }

    /// Takes in the resourceVersions of the plan and the manager Lease, and the count of that Lease's writes, before what
    /// they say. One that has gone back shows that etcd was restored. The worker then gives up its epoch, which has the
    /// leader rebuild the plan.
    pub fn read_versions(&mut self, versions: [Option<u64>; 3]) -> Vec<Action> {
        let mut went_back = false;
        for (known, version) in self.versions.iter_mut().zip(versions) {
            went_back |= version.is_some_and(|version| version < std::mem::replace(known, version));
        }
        if !went_back {
            return Vec::new();
        }
        self.revoked = self.epoch != Epoch::default();
        self.drop_everything().into_iter().chain([Action::Forget]).collect()
    }

    /// Takes in the orders that were stored with a plan, before that plan.
    pub fn read_orders(&mut self, orders: &Orders) -> Vec<Action> {
        if *orders == self.orders {
            return Vec::new();
        }
        (self.orders, self.progress.quiet) = (orders.clone(), false);
        self.permit.hand_back(orders.hand_back());
        vec![self.pause(), Action::Permit(self.permit.deadline())]
    }

    /// Takes in the stored plan. One that is missing or unreadable confirms nothing, and needs no call.
    pub fn read_plan(&mut self, check: Check, plan: &Plan) -> Vec<Action> {
        // A read that began before the epoch was granted may be older than the epoch.
        if check.epoch != self.epoch || self.epoch == Epoch::default() || self.revoked {
            return Vec::new();
        }
        // A restore has undone the grant of its write epoch, which the fence could then never bar.
        let went_back = plan.members().get(&self.epoch).is_some_and(|member| member.write_epoch < check.write_epoch);
        if went_back || plan.epoch_of(self.instance) != Some(self.epoch) {
            self.revoked = true;
            return self.drop_everything();
        }
        self.permit.confirm_plan(check.started);
        let sign = plan.members().get(&self.epoch).and_then(|member| self.sign(member.write_epoch));
        sign.into_iter().chain([Action::Permit(self.permit.deadline())]).collect()
    }

    /// Takes in the manager Lease, as read or as just renewed. Also returns whether this worker should renew it.
    pub fn read_lease(&mut self, check: Check, lease: Option<LeaseRecord>) -> (Action, bool) {
        let neglected = self.permit.read_lease(check.started, lease);
        (Action::Permit(self.permit.deadline()), neglected && self.granted.contains(self.fleet_home))
    }

    /// Whether the worker can act.
    pub fn condition(&self, now: Instant) -> Condition {
        if self.revoked {
            Condition::Revoked
        } else if !self.progress.synced {
            Condition::Starting
        } else if self.permit.deadline().is_some_and(|deadline| now < deadline) {
            Condition::Active
        } else if self.permit.stands_by(now) {
            Condition::Standby
        } else {
            Condition::Paused
        }
    }

    /// Until when the worker stands by without another read, if it does now.
    pub fn stands_by_until(&self, now: Instant) -> Option<Instant> {
        self.permit.plan_deadline().filter(|_| self.condition(now) == Condition::Standby)
    }

    /// The shards that the worker may act for.
    pub fn holding(&self) -> ShardSet {
        self.granted | self.releasing
    }

    /// The revision that it follows, and what that says of splits.
    pub fn arrangement(&self) -> (u64, Arrangement) {
        (self.revision, self.arrangement.clone())
    }

    /// The next report to send.
    pub fn report(&mut self, now: Instant) -> Report {
        self.sequence += 1;
        let is_blocked = self.stalls.iter().any(|stall| stall.blocks_thread);
        Report {
            sequence: self.sequence,
            epoch: self.epoch,
            revision: self.revision,
            condition: self.condition(now),
            cut_off: self.permit.plan_age(now).is_some_and(|age| age > self.silence),
            leaving: self.leaving,
            holding: self.holding(),
            serving: if is_blocked { ShardSet::EMPTY } else { self.progress.serving & self.granted },
            failing: Vec::new(),
            handoffs: self.handoffs.clone(),
            halted: self.progress.halted & self.arrangement.halted,
            orders: if self.progress.quiet || !self.orders.stop_everything() { self.orders.serial } else { 0 },
            stalls: self.stalls.clone(),
        }
    }

    /// A restore has taken the plan back, and it has come to the same revision by another way. Neither side would move.
    fn is_contradicted_by(&self, grant: &Grant) -> bool {
        (grant.epoch, grant.revision, self.revoked) == (self.epoch, self.revision, false)
            && (grant.shards != self.granted || grant.arrangement != self.arrangement)
    }

    fn pause(&self) -> Action {
        Action::Pause(if self.suspended { [Orders::ALL.to_owned()].into() } else { self.orders.paused.clone() })
    }

    fn sign(&mut self, write_epoch: Epoch) -> Option<Action> {
        (write_epoch > self.write_epoch).then(|| {
            self.write_epoch = write_epoch;
            Action::Sign(write_epoch)
        })
    }

    fn drop_everything(&mut self) -> Vec<Action> {
        let actions = vec![Action::Permit(None), Action::Abandon(self.holding())];
        self.permit.forget_plan();
        self.handoffs.clear();
        [self.granted, self.releasing, self.progress.serving] = [ShardSet::EMPTY; 3];
        actions
    }
}

/// The versions at which one list serves all of `shards`. Each must have a baseline, and a resource counts only if
/// every former owner vouches for it.
fn common_versions(shards: ShardSet, baselines: &[Baseline]) -> Option<Versions> {
    let relevant = || baselines.iter().filter(|baseline| !(baseline.shards & shards).is_empty());
    if !relevant().fold(shards, |rest, baseline| rest - baseline.shards).is_empty() {
        return None;
    }
    relevant().map(|baseline| baseline.versions.clone()).reduce(|merged, other| {
        let newest = |(resource, version): (String, u64)| other.get(&resource).map(|v| (resource, version.max(*v)));
        merged.into_iter().filter_map(newest).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Layout, LeaseOrder};

    fn slots(slots: impl IntoIterator<Item = u8>) -> ShardSet {
        slots.into_iter().map(Slot).collect()
    }

    fn grant(epoch: u64, revision: u64, shards: ShardSet) -> Grant {
        Grant { epoch: Epoch(epoch), write_epoch: Epoch(epoch), revision, shards, ..Grant::default() }
    }

    fn holder_of(shards: ShardSet) -> Follower {
        let profile = Profile { offers: shards, ..Profile::new("a", Instance(1)) };
        let mut follower = Follower::new(&profile, "fleet".into(), Slot(0));
        follower.follow(grant(1, 5, shards));
        follower
    }

    fn versions<const N: usize>(pairs: [(&str, u64); N]) -> Versions {
        pairs.into_iter().map(|(resource, version)| (resource.to_owned(), version)).collect()
    }

    #[test]
    fn a_shard_is_held_until_its_release_ends_and_an_old_grant_cannot_return_it() {
        let mut follower = holder_of(slots(0..3));
        follower.observe(Progress { synced: true, serving: slots([0, 1]), ..Progress::default() });
        let [Action::Release(release)] = follower.follow(grant(1, 6, slots([0])))[..] else { panic!() };
        assert_eq!(follower.holding(), slots(0..3));
        follower.released(release, versions([("pods", 9)]), ShardSet::EMPTY);
        assert_eq!(follower.follow(grant(1, 5, slots(0..3))), []);
        let report = follower.report(Instant::now());
        assert_eq!(report.holding, slots([0]));
        assert_eq!(report.handoffs[0].clean.shards, slots([1]), "slot 2 was never listed");
    }

    #[test]
    fn a_new_epoch_starts_with_no_permit_and_none_of_the_old_shards() {
        let actions = holder_of(slots([0])).follow(grant(2, 1, slots([1])));
        assert_eq!(actions[..3], [Action::Permit(None), Action::Abandon(slots([0])), Action::Forget]);
        assert_eq!(actions[3..], [Action::Enter(Epoch(2)), Action::Sign(Epoch(2)), Action::Acquire(slots([1]), None)]);
    }

    #[test]
    fn a_write_epoch_only_grows_and_costs_no_shard() {
        let mut follower = holder_of(slots([0]));
        assert_eq!(
            follower.follow(Grant { write_epoch: Epoch(4), ..grant(1, 6, slots([0])) }),
            [Action::Sign(Epoch(4))]
        );
        assert_eq!(follower.follow(grant(1, 7, slots([0]))), []);
    }

    #[test]
    fn another_grant_at_the_same_revision_ends_the_epoch() {
        let mut follower = holder_of(slots([0]));
        assert_eq!(follower.follow(grant(1, 5, slots([0]))), []);
        assert_eq!(follower.follow(grant(1, 5, slots([0, 1]))), [Action::Permit(None), Action::Abandon(slots([0]))]);
        assert_eq!(follower.condition(Instant::now()), Condition::Revoked);
    }

    #[test]
    fn a_plan_that_has_lost_the_write_epoch_ends_the_epoch() {
        let (mut follower, mut plan, now) = (holder_of(slots([0])), Plan::new(Layout::default()), Instant::now());
        plan.admit(&Profile::new("a", Instance(1)), Epoch::default());
        let early = follower.begin_check(now);
        follower.follow(Grant { write_epoch: Epoch(4), ..grant(1, 6, slots([0])) });
        follower.read_plan(early, &plan);
        assert_ne!(follower.condition(now), Condition::Revoked);
        follower.read_plan(follower.begin_check(now), &plan);
        assert_eq!(follower.condition(now), Condition::Revoked);
    }

    #[test]
    fn a_version_that_goes_back_ends_the_epoch_and_the_caches() {
        let mut follower = holder_of(slots([0]));
        assert_eq!(
            [[Some(5), Some(9), Some(2)], [Some(5), None, None]].map(|versions| follower.read_versions(versions)),
            [[], []]
        );
        let actions = follower.read_versions([Some(5), Some(8), Some(2)]);
        assert_eq!(actions, [Action::Permit(None), Action::Abandon(slots([0])), Action::Forget]);
        assert_eq!(follower.condition(Instant::now()), Condition::Revoked);
    }

    #[test]
    fn a_handback_is_acknowledged_once_no_write_can_land() {
        let (mut follower, mut orders) = (holder_of(slots([0])), Orders::default());
        (orders.serial, orders.lease) = (3, Some(LeaseOrder::Handback));
        follower.observe(Progress { quiet: true, ..Progress::default() });
        assert!(follower.read_orders(&orders).contains(&Action::Permit(None)));
        assert_eq!(follower.report(Instant::now()).orders, 0);
        follower.observe(Progress { quiet: true, ..Progress::default() });
        assert_eq!(follower.report(Instant::now()).orders, 3);
    }

    #[test]
    fn controllers_are_changed_only_when_the_old_ones_have_ended_their_writes_and_releases() {
        let (mut follower, mut orders) = (holder_of(slots(0..2)), Orders::default());
        let change_when_quiet = |follower: &mut Follower| {
            follower.observe(Progress { quiet: true, ..Progress::default() });
            follower.change_controllers()
        };
        let pause = |controller: &str| Action::Pause([controller.to_owned()].into());
        assert_eq!(change_when_quiet(&mut follower), None, "they may begin another write");
        assert_eq!(follower.suspend(true), [pause(Orders::ALL)]);
        assert_eq!(follower.change_controllers(), None, "they were quiet before the pause");

        orders.paused.insert("job".into());
        assert!(follower.read_orders(&orders).contains(&pause(Orders::ALL)));
        let [Action::Release(release)] = follower.follow(grant(1, 6, slots([0])))[..] else { panic!() };
        assert_eq!(change_when_quiet(&mut follower), None);
        follower.released(release, Versions::new(), ShardSet::EMPTY);
        let actions = change_when_quiet(&mut follower).unwrap();
        assert_eq!(actions[..2], [Action::Sign(Epoch(1)), pause("job")]);
        assert_eq!(actions[4..], [Action::Acquire(slots([0]), None), Action::Permit(None)]);
    }

    #[test]
    fn only_a_read_that_began_in_an_epoch_can_end_it() {
        let (mut follower, now, empty) = (holder_of(slots([0])), Instant::now(), Plan::new(Layout::default()));
        let early = follower.begin_check(now);
        follower.follow(grant(2, 9, slots([0])));
        assert_eq!(follower.read_plan(early, &empty), []);
        let actions = follower.read_plan(follower.begin_check(now), &empty);
        assert_eq!(actions, [Action::Permit(None), Action::Abandon(slots([0]))]);
        assert_eq!(follower.follow(grant(2, 10, slots([0]))), []);
        assert_eq!(follower.condition(now), Condition::Revoked);
    }

    #[test]
    fn only_the_holder_of_the_fleets_namespace_renews_a_neglected_lease() {
        for (shards, expected) in [(slots([0]), true), (slots([1]), false)] {
            let mut follower = holder_of(shards);
            let check = follower.begin_check(Instant::now());
            let lease = Some(LeaseRecord { holder: "fleet".into(), ..LeaseRecord::default() });
            assert!(!follower.read_lease(check, lease.clone()).1);
            assert_eq!(follower.read_lease(check, lease).1, expected);
        }
    }

    #[test]
    fn one_list_serves_several_baselines_only_if_they_cover_every_shard() {
        let baselines = [
            Baseline { shards: slots([0]), versions: versions([("pods", 5), ("jobs", 7)]) },
            Baseline { shards: slots([1]), versions: versions([("pods", 8)]) },
        ];
        assert_eq!(common_versions(slots([0, 1]), &baselines), Some(versions([("pods", 8)])));
        assert_eq!(common_versions(slots([0]), &baselines), Some(versions([("pods", 5), ("jobs", 7)])));
        assert_eq!(common_versions(slots([0, 2]), &baselines), None);
    }
}
