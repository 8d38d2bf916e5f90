//! What a worker may write, going only by what its follower's actions have said.

use shoal_seams::Instant;

use super::{
    Env, Sabotage,
    objects::{self, COUNT, Objects},
    secs,
};
use crate::{
    Epoch, Layout, Shard, ShardSet, Slot,
    handoff::{Action, Progress, Release},
};

pub struct Rights {
    permit: Option<Instant>,
    epoch: Epoch,
    paused: bool,
    shards: ShardSet,
    halted: ShardSet,
    /// For each object, its shard and its home slot.
    places: Vec<(Shard, Option<Slot>)>,
    /// Each with when it ends, and the shards that it leaves unsettled.
    pub releases: Vec<(Release, Instant, ShardSet)>,
    /// Writes of unknown outcome: to what, under which epoch, and until when the timer allows for them.
    in_doubt: Vec<(Objects, Epoch, Instant)>,
}

impl Rights {
    pub fn new() -> Self {
        let (permit, epoch, paused, shards, halted, releases, in_doubt) = Default::default();
        Self { permit, epoch, paused, shards, halted, places: places(&Layout::default()), releases, in_doubt }
    }

    pub fn act(&mut self, action: Action, env: &mut Env) {
        match action {
            Action::Permit(deadline) => {
                let stretch = if env.sabotaged(Sabotage::OutlastPermit) { env.timers.permit() } else { secs(0) };
                self.permit = deadline.map(|deadline| deadline + stretch);
            }
            Action::Sign(epoch) => self.epoch = epoch,
            Action::Pause(controllers) => self.paused = !controllers.is_empty(),
            Action::Arrange(arrangement) => {
                let former = std::mem::replace(&mut self.places, places(&arrangement.layout));
                env.tally.layouts_followed += usize::from(former != self.places);
                self.halted = arrangement.halted;
            }
            Action::Acquire(shards, _) => self.shards = self.shards | shards,
            Action::Release(release) => {
                let unsettled: ShardSet = release.shards.iter().filter(|_| env.fault(200)).collect();
                let last_write = self.permit.map(|permit| (self.active(unsettled, env.now), self.epoch, permit));
                self.in_doubt.extend(last_write.filter(|(objects, ..)| *objects != 0));
                env.tally.unsettled_releases += usize::from(!unsettled.is_empty());
                self.releases.push((release, env.perhaps_late(2, secs(2)), unsettled));
                self.shards = self.shards - release.shards;
            }
            Action::Abandon(shards) => (self.shards, self.releases) = (self.shards - shards, Vec::new()),
            Action::Forget | Action::Enter(_) | Action::Suspect(_) => {}
        }
    }

    pub fn progress(&self, now: Instant) -> Progress {
        let quiet = self.in_doubt.iter().all(|(.., until)| *until <= now);
        let only_if = |condition, shards| if condition { shards } else { ShardSet::EMPTY };
        let serving = only_if(self.permit > Some(now), self.shards);
        Progress { synced: true, serving, halted: only_if(quiet, self.halted), quiet }
    }

    /// The objects to which a write of its could be admitted now.
    pub fn writable(&self, env: &Env) -> Objects {
        let unfenced = self.select(|shard, _| !shard.is_fenced());
        let in_doubt =
            self.in_doubt.iter().filter(|(.., until)| env.now < *until).map(|&(objects, epoch, _)| (objects, epoch));
        let writes = in_doubt.chain([(self.active(self.shards, env.now), self.epoch)]);
        let admitted = |(objects, epoch)| if env.server.enforced.admits(epoch) { objects } else { objects & unfenced };
        writes.map(admitted).fold(0, |all, objects| all | objects)
    }

    /// The objects of `shards` for which it may start a write.
    fn active(&self, shards: ShardSet, now: Instant) -> Objects {
        if self.paused || self.permit <= Some(now) {
            return 0;
        }
        self.select(|shard, home| shards.contains(shard) && !home.is_some_and(|home| self.halted.contains(home)))
    }

    fn select(&self, test: impl Fn(Shard, Option<Slot>) -> bool) -> Objects {
        let selected = self.places.iter().enumerate().filter(|(_, (shard, home))| test(*shard, *home));
        selected.map(|(object, _)| 1_u64 << object).sum()
    }
}

fn places(layout: &Layout) -> Vec<(Shard, Option<Slot>)> {
    (0..COUNT).map(|object| objects::locate(object, layout)).collect()
}
