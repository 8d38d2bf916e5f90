//! The coordinator. Any number may run; the one that holds the coordinator Lease keeps the plan, the certificates and the
//! manager Lease, and serves gRPC.
//!
//! The election only avoids wasted work. Safety rests on the plan's compare-and-swap, so it survives two leaders.

mod admin;
mod election;
mod fence;
mod manager;
mod metrics;
mod namespaces;
mod pki;
mod server;
mod session;
mod store;
mod term;
mod versions;

use std::{convert::Infallible, io, pin::pin, sync::Arc, time::Duration};

use futures::Stream;
use shoal_api::{ClusterError, Directory, LeaderAddress, MANAGER_NAMESPACE};
use shoal_runtime::{Client, Health, Permission};
use shoal_sharding::{DecodePlanError, Timers};
use tokio::{net::TcpListener, sync::watch};
use tonic::transport::server::TcpIncoming;

use crate::{election::Election, pki::Pki, store::PlanStore, term::Term};
pub use crate::{fence::Fencing, server::Connection};

/// The name of stock's Lease, and so the usual manager Lease.
pub const STOCK_LEASE: &str = "kube-controller-manager";

/// A coordinator must stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Only a newer release may touch the plan.
    #[error("ConfigMap {0} holds a plan that was left alone, because {1}")]
    Plan(String, DecodePlanError),
    /// The API server gave an answer that no retry will change.
    #[error(transparent)]
    Cluster(ClusterError),
    /// This machine cannot make keys or certificates.
    #[error("cannot make the fleet's certificates: {0}")]
    Certificates(String),
    /// The gRPC server failed.
    #[error("cannot serve gRPC: {0}")]
    Serve(String),
}

/// A coordinator that has yet to run.
pub struct Coordinator {
    /// Its connection to the API server.
    pub client: Client,
    /// The fleet's objects.
    pub directory: Directory,
    /// Its name, and the address at which others reach its listener.
    pub identity: LeaderAddress,
    /// The timers of its election.
    pub timers: Timers,
    /// How long certificates last. They are replaced after two thirds of this.
    pub certificate_lifetime: Duration,
    /// How a former owner is stopped.
    pub fencing: Fencing,
    /// Leave even a free manager Lease alone, until a takeover.
    pub standby: bool,
    /// Split every namespace.
    pub shard_by_object: bool,
    /// Split a namespace that has more pods than this.
    pub split_above: Option<u64>,
    /// Where it says whether it can reach the API server.
    pub health: Health,
}

/// The rights that a coordinator of this fleet cannot do without.
pub fn permissions(directory: &Directory) -> Vec<Permission> {
    let (own, leases) = (directory.namespace(), "coordination.k8s.io");
    let own_leases =
        ["coordinator", "manager"].map(|name| (leases, "leases", own, directory.fleet().object_name(name)));
    let stock_lease = (!directory.is_shadow()).then(|| (leases, "leases", MANAGER_NAMESPACE, STOCK_LEASE.to_owned()));
    let secrets = directory.secret_names().map(|name| ("", "secrets", own, name));
    let objects = own_leases.into_iter().chain(stock_lease).chain([("", "configmaps", own, directory.plan_name())]);
    let permissions = objects.chain(secrets).flat_map(|(group, resource, namespace, name)| {
        ["get", "create", "patch"]
            .map(|verb| Permission::new(verb, group, resource).in_namespace(namespace).named(&name))
    });
    permissions.collect()
}

impl Coordinator {
    /// The rights that it cannot do without.
    pub fn permissions(&self) -> Vec<Permission> {
        permissions(&self.directory)
    }

    /// Stands for election and leads, again and again, until `shutdown`. It then releases its Lease.
    pub async fn run(&self, listener: TcpListener, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        self.run_on(TcpIncoming::from(listener).with_nodelay(Some(true)), shutdown).await
    }

    /// The same, for connections of any kind.
    pub async fn run_on(
        &self,
        incoming: impl Stream<Item = io::Result<impl Connection>>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        metrics::clear();
        let (current, terms) = watch::channel(None);
        let mut election = Election::new(self);
        let candidacy = async {
            loop {
                let victory = election.campaign().await?;
                tracing::info!("leading the fleet");
                metrics::LEADER.set(1);
                tokio::select! {
                    Err(error) = self.lead(victory.first_ever, &current) => return Err::<Infallible, _>(error),
                    () = election.keep(victory) => tracing::warn!("lost the coordinator Lease"),
                }
                end_term(&current);
            }
        };
        let result = tokio::select! {
            Err(error) = candidacy => Err(error),
            error = server::serve(incoming, terms) => Err(error),
            () = pin!(shutdown) => Ok(()),
        };
        // First, so that workers do not come straight back to this process.
        election.resign().await;
        end_term(&current);
        result
    }

    async fn lead(&self, first_ever: bool, current: &watch::Sender<Option<Arc<Term>>>) -> Result<Infallible, Error> {
        let (mut store, mut pki) = (PlanStore::new(self), Pki::new(self));
        // The plan goes first: if it is a newer release's, so are the certificates.
        let plan = store.take_up(first_ever).await?;
        let trust = pki.establish().await?;
        let fence = if self.directory.is_shadow() { None } else { self.directory.fence().read().await.ok() };
        let term = Arc::new(Term::new(self, plan, store.orders().clone(), trust));
        // Also with the timer: an earlier leader's policy may bar the epochs that this one would give out.
        fence.iter().for_each(|stored| term.state().leader.fence_stored(&stored.fence));
        current.send_replace(Some(term.clone()));
        tokio::select! {
            result = term.steer(&mut store) => result,
            result = pki.rotate(&term) => result,
            never = manager::keep(self, &term) => Ok(never),
            never = fence::keep(self, &term) => Ok(never),
            never = versions::follow(self, &term) => Ok(never),
            never = namespaces::prune(&self.directory, &term) => Ok(never),
        }
    }
}

fn end_term(current: &watch::Sender<Option<Arc<Term>>>) {
    if let Some(term) = current.send_replace(None) {
        term.end();
    }
    metrics::clear();
}
