//! A worker's controllers, which know only what the follower's actions have told them.

use std::collections::BTreeMap;

use shoal_seams::Instant;

use super::{
    Env, Sabotage,
    ledger::{self, COUNT, Objects, View, Write},
    secs,
};
use crate::{
    Arrangement, Epoch, Instance, Shard, ShardSet, Slot,
    handoff::{Action, Progress, Release, Versions},
};

const RESOURCE: &str = "deployments";

pub struct Engine {
    instance: Instance,
    permit: Option<Instant>,
    epoch: Epoch,
    paused: bool,
    arrangement: Arrangement,
    /// For each object, its shard under that layout and its home slot.
    places: Vec<(Shard, Option<Slot>)>,
    acquired: ShardSet,
    serving: ShardSet,
    /// What was handed over with the shards that are not listed yet.
    baselines: BTreeMap<Shard, u64>,
    views: BTreeMap<usize, View>,
    /// Each with when it stops waiting for writes in flight, and the newest version listed of its objects.
    releases: Vec<(Release, Instant, u64)>,
}

impl Engine {
    pub fn new(instance: Instance) -> Self {
        let arrangement = Arrangement::default();
        Self {
            instance,
            permit: None,
            epoch: Epoch::default(),
            paused: false,
            places: (0..COUNT).map(|object| ledger::locate(object, &arrangement.layout)).collect(),
            arrangement,
            acquired: ShardSet::EMPTY,
            serving: ShardSet::EMPTY,
            baselines: BTreeMap::new(),
            views: BTreeMap::new(),
            releases: Vec::new(),
        }
    }

    pub fn act(&mut self, action: Action, env: &mut Env) {
        self.notice_lapse(env.now);
        match action {
            Action::Permit(deadline) => {
                let stretch = if env.sabotaged(Sabotage::OutlastPermit) { env.timers.permit() } else { secs(0) };
                self.permit = deadline.map(|deadline| deadline + stretch);
            }
            Action::Abandon(shards) => {
                self.releases.clear();
                self.drop_shards(shards);
            }
            Action::Forget => self.forget(),
            Action::Sign(epoch) => self.epoch = epoch,
            Action::Arrange(arrangement) => self.arrange(arrangement, env),
            Action::Release(release) => {
                let views = self.views.iter().filter(|(object, _)| release.shards.contains(self.places[**object].0));
                let listed = views.map(|(_, view)| view.version).max().unwrap_or(0);
                self.releases.push((release, env.within(secs(2)), listed));
                self.drop_shards(release.shards);
            }
            Action::Acquire(shards, versions) => {
                self.acquired = self.acquired | shards;
                let version = versions.and_then(|versions| versions.get(RESOURCE).copied());
                self.baselines.extend(version.iter().flat_map(|&version| shards.iter().map(move |it| (it, version))));
            }
            Action::Pause(controllers) => self.paused = !controllers.is_empty(),
            Action::Enter(_) => {}
        }
    }

    /// Lists what it has acquired, as stale as it is allowed to, and sends some writes.
    pub fn work(&mut self, env: &mut Env) {
        self.notice_lapse(env.now);
        let Some(permit) = self.permit else { return };
        if self.serving != self.acquired && !env.fault(2) {
            let unlisted = self.acquired - std::mem::replace(&mut self.serving, self.acquired);
            self.list(unlisted, env);
        }
        for object in ledger::members(self.active()) {
            if !self.paused && env.random.u8(..4) == 0 {
                let (shard, view) = (self.places[object].0, self.views[&object]);
                let lands = env.perhaps_late(4, secs(1)).max(env.perhaps_late(150, secs(20)));
                let (author, epoch, sent) = (self.instance, self.epoch, env.now);
                let write = Write { object, shard, author, epoch, view, sent, permit, lands, is_orphaned: false };
                env.ledger.in_flight.push(write);
            }
        }
    }

    /// The releases that have ended, each with its versions and its unsettled shards.
    pub fn finish_releases(&mut self, env: &mut Env) -> Vec<(Release, Versions, ShardSet)> {
        let mut finished = Vec::new();
        for (release, patience, listed) in std::mem::take(&mut self.releases) {
            let in_flight = self.in_flight(env).filter(|_| !env.sabotaged(Sabotage::ReleaseEarly));
            let unsettled = in_flight.map(|write| write.shard).collect::<ShardSet>() & release.shards;
            if !unsettled.is_empty() && env.now < patience {
                self.releases.push((release, patience, listed));
                continue;
            }
            let written = (0..COUNT).filter_map(|object| env.ledger.own_write(object, self.instance));
            let version = written.filter(|_| !env.sabotaged(Sabotage::UnderstateBaseline)).fold(listed, u64::max);
            env.ledger.tally.unsettled_releases += usize::from(!unsettled.is_empty());
            finished.push((release, [(RESOURCE.into(), version)].into(), unsettled));
        }
        finished
    }

    pub fn progress(&self, env: &Env) -> Progress {
        let in_flight = self.in_flight(env).filter(|_| !env.sabotaged(Sabotage::HaltEarly));
        let busy: ShardSet = in_flight.filter_map(|write| self.places[write.object].1).collect();
        let quiet = self.in_flight(env).next().is_none() || env.sabotaged(Sabotage::ChangeEarly);
        Progress { synced: true, serving: self.serving, halted: self.arrangement.halted - busy, quiet }
    }

    /// The objects for which a write that it sent now would be admitted.
    pub fn writable(&self, env: &Env) -> Objects {
        if self.permit.is_none_or(|deadline| deadline <= env.now) {
            0
        } else if env.server.enforced.admits(self.epoch) {
            self.active()
        } else {
            let unfenced = ledger::members(self.active()).filter(|&object| !self.places[object].0.is_fenced());
            unfenced.map(|object| 1_u64 << object).sum()
        }
    }

    fn active(&self) -> Objects {
        let halted = |object: usize| self.places[object].1.is_some_and(|home| self.arrangement.halted.contains(home));
        self.views.keys().filter(|&&object| !halted(object)).map(|object| 1_u64 << object).sum()
    }

    fn in_flight<'a>(&'a self, env: &'a Env) -> impl Iterator<Item = &'a Write> {
        env.ledger.in_flight.iter().filter(|write| write.author == self.instance)
    }

    fn list(&mut self, shards: ShardSet, env: &Env) {
        let listed_at = env.ledger.version;
        for (object, (shard, _)) in self.places.iter().enumerate().filter(|(_, (shard, _))| shards.contains(*shard)) {
            let version = self.baselines.get(shard).copied().unwrap_or(listed_at);
            self.views.entry(object).or_insert(View { version, listed_at });
        }
        self.baselines.clear();
    }

    /// The namespaces whose layout changes are listed afresh.
    fn arrange(&mut self, arrangement: Arrangement, env: &mut Env) {
        if arrangement.layout != self.arrangement.layout {
            let places: Vec<_> = (0..COUNT).map(|object| ledger::locate(object, &arrangement.layout)).collect();
            self.views.retain(|&object, _| places[object] == self.places[object]);
            self.places = places;
            self.baselines.clear();
            self.list(self.serving, env);
            env.ledger.tally.layouts_followed += 1;
        }
        self.arrangement = arrangement;
    }

    fn drop_shards(&mut self, shards: ShardSet) {
        (self.acquired, self.serving) = (self.acquired - shards, self.serving - shards);
        self.baselines.retain(|shard, _| !shards.contains(*shard));
        self.views.retain(|&object, _| !shards.contains(self.places[object].0));
    }

    /// Anybody may have acted while it had no permit.
    fn notice_lapse(&mut self, now: Instant) {
        if self.permit.is_none_or(|deadline| deadline <= now) {
            self.permit = None;
            self.forget();
        }
    }

    fn forget(&mut self) {
        self.serving = ShardSet::EMPTY;
        self.baselines.clear();
        self.views.clear();
    }
}
