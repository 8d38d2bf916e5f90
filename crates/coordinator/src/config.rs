//! What a coordinator is given, and the rights that it needs.

use std::time::Duration;

use shoal_api::{Directory, LeaderAddress, MANAGER_NAMESPACE};
use shoal_runtime::{Client, Health, Permission};
use shoal_sharding::Timers;

/// The name of stock's Lease, and so the usual manager Lease.
pub const STOCK_LEASE: &str = "kube-controller-manager";

/// The `/readyz` check that says why a leader cannot serve workers.
pub(crate) const LEADING: &str = "leading";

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

/// How a former owner is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fencing {
    /// By an admission policy, or where that cannot be had, by the timer.
    Admission {
        /// How long after an edit the API servers that were not asked are taken to enforce it.
        margin: Duration,
    },
    /// By the timer alone.
    Timer,
}

/// The rights that a coordinator of this fleet cannot do without.
pub fn permissions(directory: &Directory) -> Vec<Permission> {
    let (own, leases) = (directory.namespace(), "coordination.k8s.io");
    let own_leases =
        ["coordinator", "manager", "plan"].map(|name| (leases, "leases", own, directory.fleet().object_name(name)));
    let stock_lease = (!directory.is_shadow()).then(|| (leases, "leases", MANAGER_NAMESPACE, STOCK_LEASE.to_owned()));
    let secrets = directory.secret_names().map(|name| ("", "secrets", own, name));
    let permissions =
        own_leases.into_iter().chain(stock_lease).chain(secrets).flat_map(|(group, resource, namespace, name)| {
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
}
