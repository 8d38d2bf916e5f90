//! A fresh cluster with simulated nodes, and the manager that runs on it.

use std::fmt;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use parking_lot::Mutex;
use shoal_testbed::{
    Audit, Cluster, ClusterOptions, Fleet, FleetOptions, Manager, Nodes, NodesOptions, Stock, StockOptions,
};

use crate::measure::Metered;

/// How many keys each of tuned stock's controllers works on at once. It allows no more for EndpointSlices.
const TUNED_SYNCS: u32 = 50;
const TUNED_CONTROLLERS: [&str; 10] = [
    "daemonset",
    "deployment",
    "endpoint",
    "gc",
    "job",
    "namespace",
    "rc",
    "replicaset",
    "service-endpoint",
    "statefulset",
];

/// Stock gives up on a node after five of its default heartbeats.
const MISSED_HEARTBEATS: u32 = 5;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Contender {
    /// A coordinator and --workers, with default settings
    Shoal,
    /// kube-controller-manager with 5,000 requests a second and 50 syncs a controller
    Stock,
    /// kube-controller-manager as it comes
    DefaultStock,
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

#[derive(Clone, clap::Args)]
pub struct LocalOptions {
    /// How many shoal workers, beside one coordinator
    #[arg(long, default_value = "3")]
    workers: NonZeroUsize,
    /// How often each node renews its Lease; the manager waits for five of these
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = clap::value_parser!(u32).range(1..=3600))]
    heartbeat: u32,
    /// One more flag for stock; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    stock_arg: Vec<String>,
    /// One more flag for shoal's workers; may be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    worker_arg: Vec<String>,
}

pub struct Local {
    manager: Mutex<Option<Arc<Manager>>>,
    pub nodes: Nodes,
    pub cluster: Cluster,
    /// The manager that is being measured.
    pub contender: Contender,
    binary: Option<PathBuf>,
    options: LocalOptions,
}

impl Local {
    /// Starts the cluster under `first`, and waits until that serves.
    pub(super) async fn start(
        options: &LocalOptions,
        nodes: NonZeroU32,
        contender: Contender,
        first: Contender,
    ) -> Result<Self> {
        let binary = if contender == Contender::Shoal { Some(crate::measure::binary().await?) } else { None };
        eprintln!("Starting a cluster of {nodes} nodes for {contender}");
        let cluster = Cluster::start(ClusterOptions { audit: Audit::Writes, ..ClusterOptions::default() }).await?;
        let (count, heartbeat) = (nodes.get().try_into()?, Duration::from_secs(options.heartbeat.into()));
        let nodes = Nodes::start(&cluster, NodesOptions { count, heartbeat, ..NodesOptions::default() }).await?;
        let local = Self { manager: Mutex::default(), nodes, cluster, contender, binary, options: options.clone() };
        local.spawn(first)?;
        if let Manager::Shoal(fleet) = &*local.manager()? {
            fleet.wait_all_serving().await?;
        }
        local.cluster.objects("default").wait_for("serviceaccount", "default", |_| true).await?;
        Ok(local)
    }

    /// Starts a manager, and does not wait for it.
    pub fn spawn(&self, contender: Contender) -> Result<()> {
        let LocalOptions { workers, heartbeat, stock_arg, worker_arg } = &self.options;
        let grace = format!("--node-monitor-grace-period={}s", heartbeat * MISSED_HEARTBEATS);
        let flags = |own: &[String]| std::iter::once(&grace).chain(own).cloned().collect::<Vec<_>>();
        let manager = if let Some(binary) = self.binary.as_ref().filter(|_| contender == Contender::Shoal) {
            let fleet =
                FleetOptions { workers: workers.get(), worker_args: flags(worker_arg), ..FleetOptions::new(binary) };
            Manager::Shoal(Fleet::spawn(&self.cluster, fleet)?)
        } else {
            let is_tuned = contender == Contender::Stock;
            let tuned = TUNED_CONTROLLERS.iter().filter(|_| is_tuned);
            let args = tuned.map(|name| format!("--concurrent-{name}-syncs={TUNED_SYNCS}")).chain(flags(stock_arg));
            let stock = StockOptions { lift_rate_limit: is_tuned, args: args.collect(), ..StockOptions::default() };
            Manager::Stock(Stock::spawn(&self.cluster, stock)?)
        };
        *self.manager.lock() = Some(Arc::new(manager));
        Ok(())
    }

    /// Kills the manager, and removes its Leases and plan, so that the next one has nobody to wait out.
    pub async fn remove_manager(&self) -> Result<()> {
        let manager = self.manager.lock().take();
        for process in manager.iter().flat_map(|manager| manager.processes()).filter(|process| process.is_running()) {
            process.kill().await?;
        }
        let objects = self.cluster.objects("kube-system");
        for (kind, name) in [
            ("lease", "kube-controller-manager"),
            ("lease", "shoal-coordinator"),
            ("lease", "shoal-plan"),
            ("validatingadmissionpolicybinding", "shoal-fence"),
            ("validatingadmissionpolicy", "shoal-fence"),
        ] {
            if objects.get_opt(kind, name).await?.is_some() {
                objects.delete(kind, name).await?;
            }
        }
        Ok(())
    }

    pub fn manager(&self) -> Result<Arc<Manager>> {
        self.manager.lock().clone().context("no manager is running")
    }

    pub(super) fn metered(&self) -> Vec<Metered> {
        self.manager().map(|manager| Metered::all_of(&manager)).unwrap_or_default()
    }

    /// Fails if any process has crashed.
    pub(super) fn check(&self) -> Result<()> {
        self.cluster.etcd().check()?;
        self.cluster.api_server().check()?;
        self.manager().map_or(Ok(()), |manager| manager.check())
    }
}
