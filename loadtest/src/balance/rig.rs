//! A cluster with a fleet, and the steps that the workloads share.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use shoal_testbed::{
    Audit, AuditEvent, AuditMark, Cluster, ClusterOptions, Fleet, FleetOptions, Nodes, NodesOptions, fixtures,
};
use tokio::time::sleep;

use super::Options;
use crate::measure::is_manager_write;
use crate::observe::Observer;
use crate::workload::{App, for_each};

/// Some waits run the `shoal` command each time, which must not become a load of its own.
const POLL: Duration = Duration::from_millis(500);

pub struct Rig<'a> {
    pub options: &'a Options,
    observer: Observer,
    pub fleet: Fleet,
    _nodes: Nodes,
    pub cluster: Cluster,
}

/// What `shoal shards` says, by shard.
pub struct Placement(pub BTreeMap<String, Placed>);

#[derive(Deserialize)]
pub struct Placed {
    shard: String,
    /// Empty if it has none.
    pub worker: String,
    pub load: u64,
}

impl Placement {
    /// Each shard that has another owner in `later`: as it was, and as it is.
    pub fn moves<'a>(&'a self, later: &'a Self) -> impl Iterator<Item = (&'a Placed, &'a Placed)> {
        self.0.iter().filter_map(|(shard, was)| Some((was, later.0.get(shard).filter(|is| is.worker != was.worker)?)))
    }

    /// The load of each shard of each worker.
    pub fn loads(&self) -> BTreeMap<&str, Vec<u64>> {
        let mut loads = BTreeMap::<_, Vec<_>>::new();
        for placed in self.0.values().filter(|placed| !placed.worker.is_empty()) {
            loads.entry(placed.worker.as_str()).or_default().push(placed.load);
        }
        loads
    }

    /// The load of `worker` over the mean of so many `workers`.
    pub fn share(&self, worker: &str, workers: usize) -> f64 {
        let loads = self.loads();
        let own: u64 = loads.get(worker).into_iter().flatten().sum();
        own as f64 * workers as f64 / loads.values().flatten().sum::<u64>() as f64
    }
}

/// Deals `pods` out to Deployments of at most `replicas`, whose names begin with `stem`.
pub fn apps(namespace: &str, stem: &str, pods: u32, replicas: NonZeroU32) -> impl Iterator<Item = App> + use<> {
    let (namespace, stem, replicas) = (namespace.to_owned(), stem.to_owned(), replicas.get());
    (0..pods.div_ceil(replicas)).map(move |index| App {
        namespace: namespace.clone(),
        name: format!("{stem}-{index}"),
        replicas: replicas.min(pods - index * replicas),
        has_service: true,
    })
}

impl<'a> Rig<'a> {
    pub async fn start(options: &'a Options, binary: &Path, workers: usize) -> Result<Self> {
        let count = options.nodes.get().try_into()?;
        eprintln!("Starting a cluster of {count} nodes, and {workers} workers");
        let cluster = Cluster::start(ClusterOptions { audit: Audit::Writes, ..ClusterOptions::default() }).await?;
        let nodes = Nodes::start(&cluster, NodesOptions { count, ..NodesOptions::default() }).await?;
        let fleet = FleetOptions { workers, worker_args: options.worker_arg.clone(), ..FleetOptions::new(binary) };
        let fleet = Fleet::start(&cluster, fleet).await?;
        Ok(Self { options, observer: Observer::start(cluster.client()), fleet, _nodes: nodes, cluster })
    }

    /// Creates `apps` and their namespaces, and waits until they run.
    pub async fn deploy(&self, apps: &[App]) -> Result<()> {
        eprintln!("Creating {} pods in {} Deployments", apps.iter().map(|app| app.replicas).sum::<u32>(), apps.len());
        let namespaces: BTreeSet<&str> = apps.iter().map(|app| app.namespace.as_str()).collect();
        for_each(namespaces, |namespace| async move {
            let objects = self.cluster.objects(namespace);
            objects.create(fixtures::namespace(namespace)).await?;
            objects.wait_for("serviceaccount", "default", |_| true).await.map(drop)
        })
        .await?;
        for_each(apps, |app| async move { app.create(&self.cluster.objects(&app.namespace), fixtures::IMAGE).await })
            .await?;
        self.wait_running(apps, fixtures::IMAGE).await
    }

    pub async fn wait_running(&self, apps: &[App], image: &str) -> Result<()> {
        for app in apps {
            self.until(async || self.observer.check(app, image)).await?;
        }
        Ok(())
    }

    /// Waits until the fleet has written no object for the quiet period.
    pub async fn wait_quiet(&self) -> Result<()> {
        let quiet_period = Duration::from_secs(self.options.quiet_period.into());
        let (mut mark, mut quiet_since) = (self.mark()?, Instant::now());
        self.until(async || {
            if !self.writes_since(std::mem::replace(&mut mark, self.mark()?))?.is_empty() {
                quiet_since = Instant::now();
            }
            ensure!(quiet_since.elapsed() >= quiet_period, "the fleet still writes");
            Ok(())
        })
        .await
    }

    /// Has the fleet relieve its overloaded workers now, so that it has no cause to during a measurement.
    pub async fn rebalance(&self) -> Result<()> {
        self.wait_quiet().await?;
        self.fleet.cli().run("rebalance").await?;
        self.fleet.wait_settled().await.map(drop)
    }

    pub async fn placement(&self) -> Result<Placement> {
        let shards: Vec<Placed> = self.ask("shards").await?;
        Ok(Placement(shards.into_iter().map(|placed| (placed.shard.clone(), placed)).collect()))
    }

    pub async fn ask<T: DeserializeOwned>(&self, command: &str) -> Result<T> {
        let answer = self.fleet.cli().run(&format!("{command} -o json")).await?;
        serde_json::from_str(&answer).with_context(|| format!("cannot read what `shoal {command}` printed"))
    }

    pub fn mark(&self) -> Result<AuditMark> {
        self.cluster.audit()?.mark()
    }

    /// The fleet's writes, but for its Leases, plan and fence, and for the requests that store nothing.
    pub fn writes_since(&self, mark: AuditMark) -> Result<Vec<AuditEvent>> {
        let is_upkeep = |event: &AuditEvent| {
            event.resource == "leases" || event.resource.starts_with("validatingadmissionpolic") || event.is_question()
        };
        self.cluster.audit()?.events_since(mark, |event| is_manager_write(event) && !is_upkeep(event))
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.options.timeout.into())
    }

    /// Tries `check` until it passes. Fails at once if a process has crashed.
    pub async fn until(&self, mut check: impl AsyncFnMut() -> Result<()>) -> Result<()> {
        let deadline = Instant::now() + self.timeout();
        while let Err(error) = check().await {
            if Instant::now() > deadline {
                return Err(error.context("gave up at --timeout"));
            }
            sleep(POLL).await;
            self.cluster.etcd().check()?;
            self.cluster.api_server().check()?;
            self.fleet.members().iter().try_for_each(|member| member.process().check())?;
        }
        Ok(())
    }
}

/// As [`Fleet`] names them.
pub fn worker_name(index: usize) -> String {
    format!("worker-{index}")
}
