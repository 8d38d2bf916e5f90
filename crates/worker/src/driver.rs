//! Joins the protocol's state machine to the engine. Each step and its actions happen under one lock, in order.

use std::sync::Arc;

use parking_lot::Mutex;
use shoal_runtime::{Engine, EngineStatus};
use shoal_seams::Instant;
use shoal_sharding::{
    Epoch, KubeVersion, ShardSet,
    handoff::{Action, Condition, Follower, Progress, Release, Report, Stall},
};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
};

use crate::{ControllerSet, metrics};

pub(crate) struct Driver {
    /// It is replaced only under the lock of `state`.
    controllers: watch::Sender<ControllerSet>,
    epoch_prefix: String,
    state: Mutex<State>,
    /// The version of Kubernetes in the last plan that had one.
    pub kubernetes: watch::Sender<Option<KubeVersion>>,
    /// The next report may differ from the last.
    pub changed: Notify,
    /// The plan and the manager Lease should be read now.
    pub recheck: Notify,
    /// The leader cannot work with this worker, as when it is of another release.
    pub is_refused: watch::Sender<bool>,
}

struct State {
    follower: Follower,
    releases: JoinSet<()>,
    epoch: Epoch,
    logged: Condition,
    /// The controllers that wait to take over.
    successor: Option<ControllerSet>,
    /// Why the controllers do not suit the plan's version of Kubernetes.
    held_back: Option<String>,
    /// What keeps the controllers' thread, if that is stuck.
    blocked: Option<Stall>,
}

/// The wait of the next controllers to take over. To drop it calls the change off.
pub(crate) struct Replacement<'a>(&'a Arc<Driver>);

impl Driver {
    pub fn new(follower: Follower, controllers: watch::Sender<ControllerSet>, epoch_prefix: String) -> Self {
        controllers.borrow().engine.set_epoch_prefix(epoch_prefix.clone());
        let state = Mutex::new(State {
            follower,
            releases: JoinSet::new(),
            epoch: Epoch::default(),
            logged: Condition::Starting,
            successor: None,
            held_back: None,
            blocked: None,
        });
        let (kubernetes, changed, recheck, is_refused) = Default::default();
        Self { controllers, epoch_prefix, state, kubernetes, changed, recheck, is_refused }
    }

    pub fn engine(&self) -> Engine {
        self.controllers.borrow().engine.clone()
    }

    pub fn held_back(&self) -> Option<String> {
        self.state.lock().held_back.clone()
    }

    /// Returns whether that is news.
    pub fn set_held_back(&self, reason: Option<&str>) -> bool {
        self.changed.notify_one();
        std::mem::replace(&mut self.state.lock().held_back, reason.map(str::to_owned)).as_deref() != reason
    }

    pub fn set_blocked(&self, blocked: Option<Stall>) {
        self.state.lock().blocked = blocked;
    }

    pub fn name_successor<'a>(self: &'a Arc<Self>, controllers: ControllerSet) -> Replacement<'a> {
        controllers.engine.set_epoch_prefix(self.epoch_prefix.clone());
        self.state.lock().successor = Some(controllers);
        Replacement(self)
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
        if let Some(until) = state.follower.stands_by_until(Instant::now()) {
            self.engine().stand_by_until(until);
        }
        state.publish(&self.engine());
        self.changed.notify_one();
    }

    pub fn report(&self) -> Report {
        let mut state = self.state.lock();
        self.observe(&mut state);
        state.publish(&self.engine());
        let stalls = state.blocked.clone().map_or_else(|| self.engine().monitor().reconciles.stalls(), |it| vec![it]);
        state.follower.observe_stalls(stalls);
        let failing = self.engine().status().borrow().failing.clone();
        Report { failing, ..state.follower.report(Instant::now()) }
    }

    /// Asks to be relieved. Returns whether the worker was ever admitted.
    pub fn leave(&self) -> bool {
        let mut state = self.state.lock();
        state.follower.leave();
        self.changed.notify_one();
        state.epoch != Epoch::default()
    }

    fn observe(&self, state: &mut State) {
        let engine = self.engine();
        let EngineStatus { synced, serving, halted, .. } = *engine.status().borrow();
        state.follower.observe(Progress { synced, serving, halted, quiet: engine.is_quiet() });
    }

    fn act(self: &Arc<Self>, state: &mut State, action: Action) {
        let engine = self.engine();
        match action {
            Action::Permit(Some(deadline)) => engine.permit_until(deadline),
            Action::Permit(None) => engine.revoke_permit(),
            Action::Abandon(shards) => {
                state.releases.abort_all();
                if !shards.is_empty() {
                    tracing::warn!(shards = shards.len(), "this worker's epoch has ended: dropping its shards");
                    engine.abandon(shards);
                }
            }
            Action::Enter(epoch) => {
                tracing::info!(%epoch, "joined the fleet");
                state.epoch = epoch;
                self.recheck.notify_one();
            }
            Action::Sign(epoch) => engine.set_epoch(epoch.0),
            Action::Forget => {
                engine.forget_caches();
                state.successor.iter().for_each(|successor| successor.engine.forget_caches());
            }
            Action::Pause(controllers) => engine.set_paused(controllers),
            Action::Arrange(arrangement) => engine.arrange(arrangement),
            Action::Suspect(probation) => engine.monitor().suspects.set_probation(probation),
            Action::Release(release) => {
                tracing::info!(shards = release.shards.len(), "releasing shards");
                while state.releases.try_join_next().is_some() {}
                state.releases.spawn(self.clone().release(release));
            }
            Action::Acquire(shards, versions) => {
                tracing::info!(shards = shards.len(), handed_over = versions.is_some(), "acquiring shards");
                engine.acquire(shards, versions);
            }
        }
    }

    async fn release(self: Arc<Self>, release: Release) {
        let handoff = self.engine().release(release.shards).await;
        self.state.lock().follower.released(release, handoff.versions, handoff.unsettled);
        self.changed.notify_one();
    }
}

impl Replacement<'_> {
    /// Has the next controllers take over, if the follower allows that by now.
    pub fn complete(&self) -> bool {
        let (driver, mut state) = (self.0, self.0.state.lock());
        driver.observe(&mut state);
        let Some(actions) = state.follower.change_controllers() else { return false };
        if let Some(successor) = state.successor.take() {
            let version = successor.version.map(tracing::field::display);
            tracing::info!(version, "changing to the controllers of another version of Kubernetes");
            // That ends their grants, and so frees what they remember.
            driver.controllers.send_replace(successor).engine.abandon(ShardSet::ALL);
        }
        actions.into_iter().for_each(|action| driver.act(&mut state, action));
        state.held_back = None;
        true
    }
}

impl Drop for Replacement<'_> {
    fn drop(&mut self) {
        self.0.state.lock().successor = None;
        self.0.step(|follower| follower.suspend(false));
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
