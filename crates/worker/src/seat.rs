//! Joins the protocol's state machine to the engine. Each step and its actions happen under one lock, in order.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;
use shoal_runtime::{Engine, EngineStatus};
use shoal_sharding::{
    Epoch,
    handoff::{Action, Condition, Follower, Progress, Release, Report},
};
use tokio::{sync::Notify, task::JoinSet};

use crate::metrics;

pub(crate) struct Seat {
    engine: Engine,
    state: Mutex<State>,
    /// The next report may differ from the last.
    pub changed: Notify,
    /// The plan and the manager Lease should be read now.
    pub recheck: Notify,
}

struct State {
    follower: Follower,
    releases: JoinSet<()>,
    epoch: Epoch,
    logged: Condition,
}

impl Seat {
    pub fn new(follower: Follower, engine: Engine) -> Self {
        let state = State { follower, releases: JoinSet::new(), epoch: Epoch::default(), logged: Condition::Starting };
        Self { engine, state: Mutex::new(state), changed: Notify::new(), recheck: Notify::new() }
    }

    /// Asks the follower something that calls for no action.
    pub fn ask<T>(&self, question: impl FnOnce(&Follower) -> T) -> T {
        question(&self.state.lock().follower)
    }

    /// Takes one step of the protocol, and does what it calls for.
    pub fn step(self: &Arc<Self>, step: impl FnOnce(&mut Follower) -> Vec<Action>) {
        let mut state = self.state.lock();
        self.observe(&mut state);
        for action in step(&mut state.follower) {
            self.act(&mut state, action);
        }
        state.publish(&self.engine);
        self.changed.notify_one();
    }

    pub fn report(&self) -> Report {
        let mut state = self.state.lock();
        self.observe(&mut state);
        state.publish(&self.engine);
        state.follower.report(Instant::now())
    }

    /// Asks to be relieved. Returns whether the worker was ever admitted.
    pub fn leave(&self) -> bool {
        let mut state = self.state.lock();
        state.follower.leave();
        self.changed.notify_one();
        state.epoch != Epoch::default()
    }

    fn observe(&self, state: &mut State) {
        let EngineStatus { synced, serving } = *self.engine.status().borrow();
        state.follower.observe(Progress {
            synced,
            serving,
            halted: self.engine.halted(),
            quiet: self.engine.is_quiet(),
        });
    }

    fn act(self: &Arc<Self>, state: &mut State, action: Action) {
        match action {
            Action::Permit(Some(deadline)) => self.engine.permit_until(deadline.into()),
            Action::Permit(None) => self.engine.revoke_permit(),
            Action::Abandon(shards) => {
                state.releases.abort_all();
                if !shards.is_empty() {
                    tracing::warn!(shards = shards.len(), "this worker's epoch has ended: dropping its shards");
                    self.engine.abandon(shards);
                }
            }
            Action::Enter(epoch) => {
                tracing::info!(%epoch, "joined the fleet");
                state.epoch = epoch;
                self.recheck.notify_one();
            }
            Action::Sign(epoch) => self.engine.set_epoch(epoch.0),
            Action::Forget => self.engine.forget_caches(),
            Action::Pause(controllers) => self.engine.set_paused(controllers),
            Action::Arrange(arrangement) => self.engine.arrange(arrangement),
            Action::Release(release) => {
                tracing::info!(shards = release.shards.len(), "releasing shards");
                while state.releases.try_join_next().is_some() {}
                state.releases.spawn(self.clone().release(release));
            }
            Action::Acquire(shards, versions) => {
                tracing::info!(shards = shards.len(), handed_over = versions.is_some(), "acquiring shards");
                self.engine.acquire(shards, versions);
            }
        }
    }

    async fn release(self: Arc<Self>, release: Release) {
        let handoff = self.engine.release(release.shards).await;
        self.state.lock().follower.released(release, handoff.versions, handoff.unsettled);
        self.changed.notify_one();
    }
}

impl State {
    fn publish(&mut self, engine: &Engine) {
        let condition = self.follower.condition(Instant::now());
        metrics::publish(self.epoch, condition, self.follower.holding(), engine.status().borrow().serving);
        match (std::mem::replace(&mut self.logged, condition), condition) {
            (before, now) if before == now => {}
            (_, Condition::Active) => tracing::info!("active"),
            (_, Condition::Standby) => tracing::info!("standing by: the fleet does not hold the manager Lease"),
            (Condition::Active, Condition::Paused) => {
                tracing::warn!("paused: cannot confirm the plan and the manager Lease")
            }
            _ => {}
        }
    }
}
