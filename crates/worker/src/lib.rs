//! The worker: it joins a fleet, and runs an [`Engine`] for the shards that it is granted.
//!
//! It needs a coordinator only to gain or lose shards. Its right to write comes from its own reads of the API server.

mod census;
mod confirm;
mod inquiry;
mod link;
mod metrics;
mod seat;

use std::{collections::BTreeMap, sync::Arc};

use shoal_api::{Audience, Directory, split_manager_lease_key, v1};
use shoal_runtime::{Engine, EngineError, Health, Permission};
use shoal_sharding::{
    Instance, MAX_COUNTER, Slot, Timers,
    handoff::{Follower, Profile},
};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::{confirm::Confirmer, link::Link, seat::Seat};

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
    /// Its controllers, not yet running.
    pub engine: Engine,
    /// Their names, for `shoal workers`.
    pub controllers: Vec<String>,
    /// Its share of the load, against the weights of the others.
    pub weight: u32,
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
        ("get", "", "configmaps", own, directory.plan_name()),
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
        [permissions(&self.directory, &self.manager_lease), self.engine.permissions()].concat()
    }

    /// Serves until `shutdown`, then hands off its shards. If that fails, it gives up after about as long as its timer.
    pub async fn run(&self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        self.run_fencing(Vec::new(), shutdown).await
    }

    /// The same for a custom operator, whose fence must [cover](shoal_api::FenceHandle::cover) these resources.
    pub async fn run_fencing(&self, resources: Vec<String>, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let (instance, offers) = (Instance(fastrand::u64(..MAX_COUNTER)), self.engine.offers());
        let profile = Profile {
            offers,
            timers: self.timers,
            weight: self.weight,
            manager_lease: self.manager_lease.clone(),
            ..Profile::new(&self.name, instance)
        };
        self.engine.set_epoch_prefix(self.directory.epoch_prefix());
        let follower = Follower::new(&profile, self.directory.identity(), Slot::home(self.directory.namespace()));
        let seat = Arc::new(Seat::new(follower, self.engine.clone()));
        let mut hello = v1::Hello::new(&profile, self.controllers.clone());
        hello.protocol = self.directory.protocol();
        hello.fenced_resources = resources;
        hello.flags.extend(self.flags.clone());
        hello.lacks.extend(self.engine.lacks().iter().map(|(role, reason)| (role.name().into(), reason.clone())));

        // A task of its own, so that a busy engine cannot starve the heartbeat.
        let engine = self.engine.clone();
        let engine = AbortOnDropHandle::new(tokio::spawn(async move { engine.run().await }));
        let confirmer = Confirmer::new(self, &seat);
        let link = Link::new(self, &seat, hello);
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
            () = self.leave_after(shutdown, &seat, &link) => Ok(()),
            error = engine => Err(error.map_or_else(Error::from, Error::from)),
        };
        self.engine.revoke_permit();
        result
    }

    /// Returns when the worker should stop without the coordinator's farewell.
    async fn leave_after(&self, shutdown: impl Future<Output = ()>, seat: &Seat, link: &Link<'_>) {
        shutdown.await;
        if !seat.leave() {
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
