//! One spell of leadership, and the state that its tasks share.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{Mutex, MutexGuard};
use shoal_api::{
    Directory,
    v1::{self, coordinator_message::Body},
};
use shoal_seams::Instant;
use shoal_sharding::{
    Instance, KubeVersion, Orders, Plan, Timers,
    handoff::{FailingKind, Leader, Policy},
};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::{config::Coordinator, pki::ServerTls, session::Session};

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
    pub tls: Arc<ServerTls>,
    pub observed_versions: ObservedVersions,
}

impl State {
    /// What workers cannot list or watch, once for each kind and obstacle.
    pub fn failing_kinds(&self, now: Instant) -> Vec<v1::FailingKind> {
        let mut kinds = BTreeMap::<_, (FailingKind, Vec<String>)>::new();
        for (instance, session) in &self.sessions {
            for kind in self.leader.report(*instance, now).into_iter().flat_map(|report| &report.failing) {
                let (merged, workers) = kinds.entry((&kind.resource, kind.obstacle)).or_insert((kind.clone(), vec![]));
                merged.waiting.extend(kind.waiting.iter().cloned());
                workers.push(session.profile.name.clone());
                workers.sort();
            }
        }
        kinds.into_values().map(|(kind, workers)| v1::FailingKind { workers, ..kind.into() }).collect()
    }
}

/// What the API servers last said of their versions, beside the one for the plan.
#[derive(Default)]
pub(crate) struct ObservedVersions {
    pub newest: Option<KubeVersion>,
    /// Why some server's version may have been missed.
    pub blind_spot: Option<String>,
}

impl Term {
    pub fn new(coordinator: &Coordinator, plan: Plan, orders: Orders, tls: Arc<ServerTls>) -> Self {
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
            tls,
            observed_versions: ObservedVersions::default(),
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

    /// Tells the workers that the coordinator Lease has been renewed.
    pub fn announce_renewal(&self) {
        self.state().sessions.values().for_each(|session| session.offer(Body::Renewed(v1::Renewed {})));
    }

    /// Closes every stream.
    pub fn end(&self) {
        self.ended.cancel();
    }

    /// If the CA has changed, workers must connect again, so that no holder of an old certificate stays.
    pub fn set_tls(&self, tls: Arc<ServerTls>) {
        let mut state = self.state();
        if !Arc::ptr_eq(&tls, &state.tls) {
            state.tls = tls;
            state.leader.disturbed(Instant::now());
            state.sessions.values().for_each(Session::close);
        }
    }
}
