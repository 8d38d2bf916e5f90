//! The worker: it joins a fleet, and runs an [`Engine`](shoal_runtime::Engine) for the shards that it is granted.
//!
//! It needs a coordinator only to gain or lose shards. Its right to write comes from its own reads of the API server.

mod confirm;
mod controller_set;
mod driver;
mod engine_thread;
mod inquiry;
mod link;
mod load;
mod metrics;
mod upgrade;
mod watchdog;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use shoal_api::{Audience, Directory, split_manager_lease_key};
use shoal_runtime::{EngineError, Health, Permission};
use shoal_sharding::{
    Instance, KubeVersion, MAX_COUNTER, ShardSet, Slot, Timers,
    handoff::{Follower, Profile},
};
use tokio::{runtime::Handle, sync::watch, time::timeout};

use crate::{confirm::Confirmer, driver::Driver, link::Link};
pub use crate::{controller_set::ControllerSet, engine_thread::EngineThread};

/// A worker must stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The coordinator would not let it join.
    #[error("the coordinator refuses this worker: {0}")]
    Refused(String),
    /// The controllers cannot go on.
    #[error(transparent)]
    Engine(#[from] EngineError),
    /// The engine's task panicked.
    #[error("the controllers stopped: {0}")]
    Crashed(#[from] tokio::task::JoinError),
    /// A controller spins or is deadlocked.
    #[error("the controllers' thread has been stuck for {0:?}")]
    Stuck(Duration),
}

/// A worker that has yet to run.
pub struct Worker {
    /// Its name, which no other live worker may have.
    pub name: String,
    /// The fleet's objects.
    pub directory: Directory,
    /// The [key](shoal_api::manager_lease_key) of the Lease that the fleet must hold for it to act.
    pub manager_lease: String,
    /// Its timers.
    pub timers: Timers,
    /// Its controllers, not yet running. Those that replace them are sent here.
    pub controllers: watch::Sender<ControllerSet>,
    /// Where they run: an [`EngineThread`]'s, or in a simulation the caller's own.
    pub executor: Handle,
    /// Its share of the load, against the weights of the others.
    pub weight: u32,
    /// If it is a canary, [its slots](Profile::canary_slots).
    pub canary: ShardSet,
    /// The flags that all workers should share, for `shoal status` to show where they do not.
    pub flags: BTreeMap<String, String>,
    /// Where it says what keeps it from working.
    pub health: Health,
}

/// The rights that a worker needs besides those of its controllers.
pub fn permissions(directory: &Directory, manager_lease: &str) -> Vec<Permission> {
    let (own, fleet, leases) = (directory.namespace(), directory.fleet(), "coordination.k8s.io");
    let (lease_namespace, lease) = split_manager_lease_key(manager_lease);
    let needed = [
        ("get", leases, "leases", own, fleet.object_name("coordinator")),
        ("get", leases, "leases", own, directory.plan_name()),
        ("get", "", "secrets", own, Audience::Worker.secret_name(fleet)),
        ("get", leases, "leases", lease_namespace, lease.into()),
        ("patch", leases, "leases", lease_namespace, lease.into()),
    ];
    let needed = needed.map(|(verb, group, resource, namespace, name)| {
        Permission::new(verb, group, resource).in_namespace(namespace).named(name)
    });
    needed.into()
}

impl Worker {
    /// The rights that it and its controllers need.
    pub fn permissions(&self) -> Vec<Permission> {
        [permissions(&self.directory, &self.manager_lease), self.controllers.borrow().engine.permissions()].concat()
    }

    /// Serves until `shutdown`, then hands off its shards. If that fails, it gives up after about as long as its timer.
    ///
    /// Given the plan's version of Kubernetes, `successor` returns the controllers to change to, if the present ones do
    /// not suit it, or else why there are none.
    pub async fn run(
        &self,
        successor: impl AsyncFn(KubeVersion) -> Result<Option<ControllerSet>, String>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        self.serve(Vec::new(), successor, shutdown).await
    }

    /// The same for a custom operator, whose fence must [cover](shoal_api::FenceHandle::cover) these resources.
    pub async fn run_fencing(&self, resources: Vec<String>, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        self.serve(resources, async |_| Ok(None), shutdown).await
    }

    async fn serve(
        &self,
        fenced_resources: Vec<String>,
        successor: impl AsyncFn(KubeVersion) -> Result<Option<ControllerSet>, String>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let profile = Profile {
            timers: self.timers,
            weight: self.weight,
            canary: self.canary,
            manager_lease: self.manager_lease.clone(),
            ..Profile::new(&self.name, Instance(shoal_seams::rng().u64(..MAX_COUNTER)))
        };
        let follower = Follower::new(&profile, self.directory.identity(), Slot::home(self.directory.namespace()));
        let driver = Arc::new(Driver::new(follower, self.controllers.clone(), self.directory.epoch_prefix()));
        let confirmer = Confirmer::new(self, &driver);
        let link = Link::new(self, &driver, profile, fenced_resources);
        let membership = async {
            // A renewal is recognised by the read before it, and joining prompts one.
            let first = confirmer.check().await;
            tokio::select! {
                result = link.run() => result,
                never = confirmer.run(first) => match never {},
            }
        };
        let result = tokio::select! {
            result = membership => result,
            () = self.leave_after(shutdown, &driver, &link) => Ok(()),
            error = upgrade::run(&driver, &self.executor, self.timers, successor) => Err(error),
            error = watchdog::run(&driver, &self.executor, self.timers) => Err(error),
        };
        driver.engine().revoke_permit();
        result
    }

    /// Returns when the worker should stop without the coordinator's farewell.
    async fn leave_after(&self, shutdown: impl Future<Output = ()>, driver: &Driver, link: &Link<'_>) {
        shutdown.await;
        if !driver.leave() {
            return;
        }
        tracing::info!("handing off");
        // A standby takes over from a leader that resigned within one period, and the next gives time to reach it.
        if timeout(self.timers.period() * 2, link.reached()).await.is_ok() {
            tokio::time::sleep(self.timers.permit()).await;
        }
        tracing::warn!("stopping without a handoff: this worker's shards will be taken as after a crash");
    }
}
