//! One spell of leadership: the state that its tasks share, and the loop that turns reports into stored plans.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use parking_lot::{Mutex, MutexGuard};
use shoal_api::{
    Directory,
    v1::{self, coordinator_message::Body},
};
use shoal_seams::Instant;
use shoal_sharding::{
    Instance, Orders, Plan, Timers,
    handoff::{Leader, Policy},
};
use tokio::{
    sync::{Notify, watch},
    time::timeout_at,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Coordinator, Error, metrics,
    pki::Trust,
    session::Session,
    store::{Finding, PlanStore},
    versions::Survey,
};

pub(crate) struct Term {
    pub directory: Directory,
    pub policy: Policy,
    pub standby: bool,
    pub timers: Timers,
    /// A worker has news that may change the plan.
    pub news: Notify,
    /// A worker has begun to wait for the manager Lease.
    pub lease_wanted: Notify,
    /// The stored plan calls for a tighter fence.
    pub epoch_ended: Notify,
    /// Ticks whenever the leader has nothing more to store.
    pub turns: watch::Sender<()>,
    pub ended: CancellationToken,
    state: Mutex<State>,
}

pub(crate) struct State {
    pub leader: Leader,
    pub sessions: BTreeMap<Instance, Session>,
    pub manager_leases: Vec<v1::ManagerLease>,
    pub orders: Orders,
    /// The serial of the orders under which the manager Lease is being kept.
    pub orders_followed: u64,
    /// Why the admission fence is not in force.
    pub fence_lack: Option<String>,
    /// How often the stored plan has turned out to be another, which voids all that the leader was asked.
    pub replacements: u64,
    pub trust: Arc<Trust>,
    pub survey: Survey,
}

impl Term {
    pub fn new(coordinator: &Coordinator, plan: Plan, orders: Orders, trust: Arc<Trust>) -> Self {
        let Coordinator { shard_by_object: by_object, split_above, standby, .. } = *coordinator;
        let policy = Policy { coordinator: coordinator.identity.name.clone(), by_object, split_above };
        let state = State {
            leader: Leader::new(plan, coordinator.timers, Instant::now()).with_policy(policy.clone()),
            sessions: BTreeMap::new(),
            manager_leases: Vec::new(),
            orders,
            orders_followed: 0,
            fence_lack: Some("the admission fence is not confirmed yet".into()),
            replacements: 0,
            trust,
            survey: Survey::default(),
        };
        Self {
            directory: coordinator.directory.clone(),
            policy,
            standby,
            timers: coordinator.timers,
            news: Notify::new(),
            lease_wanted: Notify::new(),
            epoch_ended: Notify::new(),
            turns: watch::Sender::new(()),
            ended: CancellationToken::new(),
            state: Mutex::new(state),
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
        let mut handoffs = metrics::Handoffs::default();
        loop {
            let proposal = self.state().leader.propose(Instant::now());
            let doubtful = match proposal {
                Some(plan) if store.write(&plan).await => {
                    self.adopt(plan);
                    // The next plan may follow at once, and a handoff is timed from this one.
                    metrics::publish(&self.state(), &mut handoffs, Instant::now());
                    continue;
                }
                doubtful => doubtful,
            };
            if doubtful.is_some() || verify_at <= Instant::now() {
                let retry = doubtful.is_some();
                self.verify(store, doubtful).await?;
                self.follow(store.orders());
                verify_at = Instant::now() + self.timers.period();
                if retry {
                    continue;
                }
            }
            self.turns.send_replace(());
            let wake = {
                let (state, now) = (self.state(), Instant::now());
                metrics::publish(&state, &mut handoffs, now);
                metrics::publish_orders(&state.orders, self.standby);
                state.leader.next_turn(now).min(verify_at)
            };
            timeout_at(wake, self.news.notified()).await.ok();
        }
    }

    /// Returns once the leader's plan is known to be the stored one.
    async fn verify(&self, store: &mut PlanStore<'_>, proposal: Option<Plan>) -> Result<(), Error> {
        let known = self.state().leader.plan().clone();
        loop {
            match (store.verify(&known, proposal.as_ref()).await?, &proposal) {
                (Finding::Proposal, Some(proposal)) => self.adopt(proposal.clone()),
                // The write was refused, and the next would be too if it followed at once.
                (Finding::Unchanged, Some(_)) => tokio::time::sleep(self.timers.heartbeat()).await,
                (Finding::Touched, _) | (Finding::Unchanged | Finding::Proposal, None) => {}
                (Finding::Replaced(plan), _) => {
                    let mut state = self.state();
                    state.leader = Leader::new(*plan, self.timers, Instant::now()).with_policy(self.policy.clone());
                    state.replacements += 1;
                    self.epoch_ended.notify_one();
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

    fn adopt(&self, plan: Plan) {
        let State { leader, sessions, .. } = &mut *self.state();
        log_changes(leader.plan(), &plan);
        if !leader.plan().fence().covers(&plan.fence()) {
            self.epoch_ended.notify_one();
        }
        leader.stored(plan, Instant::now());
        sessions.values_mut().for_each(|session| session.update(leader));
    }

    fn follow(&self, orders: &Orders) {
        let mut state = self.state();
        if state.orders != *orders {
            tracing::info!(lease = ?orders.lease, paused = ?orders.paused, "following new orders");
            state.orders.clone_from(orders);
            state.sessions.values().for_each(|session| session.send(Body::Recheck(v1::Recheck {})));
            self.lease_wanted.notify_one();
        }
    }
}

fn log_changes(before: &Plan, after: &Plan) {
    metrics::MOVES.inc_by((after.moving() - before.moving()).len() as u64);
    if let Some(version) = after.kubernetes().filter(|version| before.kubernetes() != Some(*version)) {
        tracing::info!(%version, "the API servers' oldest version is in the plan");
    }
    for namespace in before.layout().split().differences(after.layout().split()).names() {
        tracing::info!(namespace, split = after.layout().is_split(namespace), "the layout has changed");
    }
    for (epoch, member) in before.members().iter().filter(|(epoch, _)| !after.members().contains_key(epoch)) {
        match (before.shards_of(*epoch) & after.waiting()).len() {
            0 => tracing::info!(worker = ?member.name, %epoch, "a worker left"),
            shards => {
                tracing::warn!(worker = ?member.name, %epoch, shards, "a worker failed: its shards wait until it can no longer write");
                metrics::REVOCATIONS.inc();
            }
        }
    }
    for (epoch, member) in after.members().iter().filter(|(epoch, _)| !before.members().contains_key(epoch)) {
        tracing::info!(worker = ?member.name, %epoch, "a worker joined");
    }
}
