//! One spell of leadership: the state that its tasks share, and the loop that turns reports into stored plans.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Instant};

use parking_lot::{Mutex, MutexGuard};
use shoal_api::v1;
use shoal_sharding::{Instance, Placement, Plan, Timers, handoff::Leader};
use tokio::{sync::Notify, time::timeout_at};
use tokio_util::sync::CancellationToken;

use crate::{
    Coordinator, Error, metrics,
    pki::Trust,
    session::Session,
    store::{Finding, PlanStore},
};

pub(crate) struct Term {
    pub leader_name: String,
    pub timers: Timers,
    /// A worker has news that may change the plan.
    pub news: Notify,
    /// A worker has begun to wait for the manager Lease.
    pub lease_wanted: Notify,
    pub ended: CancellationToken,
    state: Mutex<State>,
}

pub(crate) struct State {
    pub leader: Leader,
    pub sessions: BTreeMap<Instance, Session>,
    pub manager_leases: Vec<v1::ManagerLease>,
    pub trust: Arc<Trust>,
}

impl Term {
    pub fn new(coordinator: &Coordinator, plan: Plan, trust: Arc<Trust>) -> Self {
        let leader = Leader::new(plan, coordinator.timers, Instant::now());
        Self {
            leader_name: coordinator.identity.name.clone(),
            timers: coordinator.timers,
            news: Notify::new(),
            lease_wanted: Notify::new(),
            ended: CancellationToken::new(),
            state: Mutex::new(State { leader, sessions: BTreeMap::new(), manager_leases: Vec::new(), trust }),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Closes every stream.
    pub fn end(&self) {
        self.ended.cancel();
    }

    /// Changes the CA. Workers must then connect again, so that no holder of an old certificate stays.
    pub fn replace_trust(&self, trust: Arc<Trust>) {
        let mut state = self.state();
        state.trust = trust;
        state.leader.disturbed(Instant::now());
        state.sessions.values().for_each(Session::close);
    }

    /// Stores each plan that the leader proposes, and only then tells the workers.
    pub async fn steer(&self, store: &mut PlanStore<'_>) -> Result<Infallible, Error> {
        let mut verify_at = Instant::now() + self.timers.period();
        loop {
            let proposal = self.state().leader.propose(Instant::now());
            let doubtful = match proposal {
                Some(plan) if store.write(&plan).await => {
                    self.state().adopt(plan);
                    continue;
                }
                doubtful => doubtful,
            };
            if doubtful.is_some() || verify_at <= Instant::now() {
                self.verify(store, doubtful).await?;
                verify_at = Instant::now() + self.timers.period();
            }
            let wake = {
                let (state, now) = (self.state(), Instant::now());
                metrics::publish(&state.leader, now);
                state.leader.next_turn(now).min(verify_at)
            };
            timeout_at(wake.into(), self.news.notified()).await.ok();
        }
    }

    /// Returns once the leader's plan is known to be the stored one.
    async fn verify(&self, store: &mut PlanStore<'_>, proposal: Option<Plan>) -> Result<(), Error> {
        let known = self.state().leader.plan().clone();
        loop {
            match (store.verify(&known, proposal.as_ref()).await?, &proposal) {
                (Finding::Proposal, Some(proposal)) => self.state().adopt(proposal.clone()),
                // The write was refused, and the next would be too if it followed at once.
                (Finding::Unchanged, Some(_)) => tokio::time::sleep(self.timers.heartbeat()).await,
                (Finding::Unchanged | Finding::Proposal, None) => {}
                (Finding::Replaced(plan), _) => {
                    let mut state = self.state();
                    state.leader = Leader::new(*plan, self.timers, Instant::now());
                    state.sessions.values().for_each(Session::close);
                }
                (Finding::Unknown, _) => {
                    tokio::time::sleep(self.timers.period()).await;
                    self.state().leader.disturbed(Instant::now());
                    continue;
                }
            }
            return Ok(());
        }
    }
}

impl State {
    fn adopt(&mut self, plan: Plan) {
        log_membership(self.leader.plan(), &plan);
        self.leader.stored(plan, Instant::now());
        self.sessions.values_mut().for_each(|session| session.update(&self.leader));
    }
}

fn log_membership(before: &Plan, after: &Plan) {
    for (epoch, member) in before.members().iter().filter(|(epoch, _)| !after.members().contains_key(epoch)) {
        let waiting = after.select(|placement| matches!(placement, Placement::Waiting(_)));
        match (before.shards_of(*epoch) & waiting).len() {
            0 => tracing::info!(worker = ?member.name, %epoch, "a worker left"),
            shards => {
                tracing::warn!(worker = ?member.name, %epoch, shards, "a worker's shards must wait out the timer");
                metrics::REVOCATIONS.inc();
            }
        }
    }
    for (epoch, member) in after.members().iter().filter(|(epoch, _)| !before.members().contains_key(epoch)) {
        tracing::info!(worker = ?member.name, %epoch, "a worker joined");
    }
}
