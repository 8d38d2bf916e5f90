//! A shoal fleet as real processes, driven through its command line alone.

use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Member, MemberRole, MemberSpec};
use crate::{Cli, Cluster, Kubelet, eventually};

/// How to start a [`Fleet`].
#[derive(Clone, Debug)]
pub struct FleetOptions {
    /// The `shoal` binary.
    pub binary: PathBuf,
    /// A custom operator to run as the workers, instead of `shoal worker`.
    pub operator: Option<PathBuf>,
    /// How many coordinators, named from `coordinator-0`.
    pub coordinators: usize,
    /// How many workers, named from `worker-0`.
    pub workers: usize,
    /// Its `--fleet`.
    pub name: String,
    /// Its `--namespace`.
    pub namespace: String,
    /// More flags for every coordinator.
    pub coordinator_args: Vec<String>,
    /// More flags for every worker.
    pub worker_args: Vec<String>,
}

impl FleetOptions {
    const DEFAULT_NAME: &str = "shoal";
    const DEFAULT_NAMESPACE: &str = "kube-system";

    /// Gives the coordinators the `--shard-by` that `SHOAL_SHARD_BY` names, if it is set.
    #[must_use]
    pub fn sharded_as_chosen(mut self) -> Self {
        let chosen = std::env::var("SHOAL_SHARD_BY").ok().filter(|unit| !unit.is_empty());
        self.coordinator_args.extend(chosen.map(|unit| format!("--shard-by={unit}")));
        self
    }

    /// One coordinator and three workers, with default settings.
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self {
            binary: binary.into(),
            operator: None,
            coordinators: 1,
            workers: 3,
            name: Self::DEFAULT_NAME.into(),
            namespace: Self::DEFAULT_NAMESPACE.into(),
            coordinator_args: Vec::new(),
            worker_args: Vec::new(),
        }
    }

    /// Defaults are left out, so that it is shoal's own that get tested.
    pub(super) fn identifying_flags(&self) -> Vec<String> {
        [("fleet", &self.name, Self::DEFAULT_NAME), ("namespace", &self.namespace, Self::DEFAULT_NAMESPACE)]
            .into_iter()
            .filter(|(_, value, default)| value != default)
            .map(|(flag, value, _)| format!("--{flag}={value}"))
            .collect()
    }
}

/// What `shoal status` says.
#[derive(Clone, Debug, Deserialize)]
pub struct FleetStatus {
    /// Whether every shard that can be placed is being served, with no move pending.
    pub settled: bool,
    /// How many shards could be served and are not.
    pub unserved: usize,
    /// The workers that the coordinator knows.
    pub workers: Vec<WorkerStatus>,
    /// The namespaces that have killed or stalled workers. An older release names none.
    #[serde(default)]
    pub isolated: Vec<IsolatedNamespace>,
}

impl FleetStatus {
    /// Whether `namespace` is isolated, and not being retried.
    pub fn isolates(&self, namespace: &str) -> bool {
        self.isolated.iter().any(|it| it.namespace == namespace && !it.retrying)
    }
}

/// One namespace in a [`FleetStatus`].
#[derive(Clone, Debug, Deserialize)]
pub struct IsolatedNamespace {
    /// Its name.
    pub namespace: String,
    /// Whether it is served again, on trial.
    pub retrying: bool,
}

/// One worker in a [`FleetStatus`].
#[derive(Clone, Debug, Deserialize)]
pub struct WorkerStatus {
    /// Its name.
    pub name: String,
    /// How many shards it holds.
    pub shards: usize,
}

/// What `shoal locate` says.
#[derive(Clone, Debug, Deserialize)]
pub struct Location {
    /// The name of the worker that serves the slot.
    pub worker: String,
    /// The slot.
    pub slot: u16,
}

/// Running coordinators and workers.
pub struct Fleet {
    members: Mutex<Vec<Member>>,
    /// What runs the members instead, if they are pods.
    kubelet: Option<Arc<Kubelet>>,
    options: FleetOptions,
    cluster: Cluster,
}

impl Fleet {
    /// Starts the members, and waits until the fleet has settled with every worker serving.
    pub async fn start(cluster: &Cluster, options: FleetOptions) -> Result<Self> {
        let fleet = Self::spawn(cluster, options)?;
        fleet.wait_all_serving().await?;
        Ok(fleet)
    }

    /// Starts the members and does not wait, which suits a fleet that will stand by.
    pub fn spawn(cluster: &Cluster, options: FleetOptions) -> Result<Self> {
        let coordinators = (0..options.coordinators).map(|n| MemberSpec::coordinator(format!("coordinator-{n}")));
        let workers = (0..options.workers).map(|n| MemberSpec::worker(format!("worker-{n}")));
        let fleet = Self { members: Mutex::default(), kubelet: None, options, cluster: cluster.clone() };
        for spec in coordinators.chain(workers) {
            fleet.add(spec)?;
        }
        Ok(fleet)
    }

    /// The fleet whose members are the chart's pods. `options` only say how to reach it.
    pub fn of_pods(cluster: &Cluster, kubelet: Arc<Kubelet>, options: FleetOptions) -> Self {
        Self { members: Mutex::default(), kubelet: Some(kubelet), options, cluster: cluster.clone() }
    }

    /// Starts one more member, or one in the place of a namesake that has ended. Does not wait.
    pub fn add(&self, spec: MemberSpec) -> Result<Member> {
        ensure!(self.kubelet.is_none(), "a fleet of pods grows only by scaling its Deployments");
        let mut members = self.members.lock();
        let is_taken = members.iter().any(|member| member.name() == spec.name && member.process().is_running());
        ensure!(!is_taken, "{} is already running", spec.name);
        let member = Member::spawn(&self.cluster, &self.options, spec)?;
        members.retain(|old| old.name() != member.name());
        members.push(member.clone());
        Ok(member)
    }

    /// Starts or stops the last workers, one at a time, until `count` serve.
    pub async fn resize(&self, count: usize) -> Result<()> {
        loop {
            match self.workers().len() {
                running if running < count => drop(self.add(MemberSpec::worker(format!("worker-{running}")))?),
                running if running > count => drop(self.terminate(&format!("worker-{}", running - 1)).await?),
                _ => return Ok(()),
            }
            self.wait_all_serving().await?;
        }
    }

    /// Every member, including any that have ended.
    pub fn members(&self) -> Vec<Member> {
        match &self.kubelet {
            Some(kubelet) => kubelet.containers().into_iter().filter_map(Member::in_pod).collect(),
            None => self.members.lock().clone(),
        }
    }

    /// The workers that are running.
    pub fn workers(&self) -> Vec<Member> {
        self.running(MemberRole::Worker)
    }

    /// The coordinators that are running.
    pub fn coordinators(&self) -> Vec<Member> {
        self.running(MemberRole::Coordinator)
    }

    /// The member called `name`.
    pub fn member(&self, name: &str) -> Result<Member> {
        let found = self.members().into_iter().find(|member| member.name() == name);
        found.with_context(|| format!("the fleet has no member called {name}"))
    }

    /// Ends a member with SIGKILL.
    pub async fn kill(&self, name: &str) -> Result<()> {
        self.member(name)?.process().kill().await
    }

    /// Ends a member with SIGTERM, and says how it went.
    pub async fn terminate(&self, name: &str) -> Result<ExitStatus> {
        self.member(name)?.process().terminate().await
    }

    /// Starts a member again as before but on new ports, first ending it with SIGTERM if it still runs.
    pub async fn restart(&self, name: &str) -> Result<Member> {
        let member = self.member(name)?;
        if member.process().is_running() {
            member.process().terminate().await?;
        }
        if self.kubelet.is_none() {
            return self.add(member.spec);
        }
        eventually(&format!("the kubelet restarts {name}"), || async {
            Some(self.member(name)?).filter(|member| member.process().is_running()).context("it has not yet")
        })
        .await
    }

    /// The `shoal` command, aimed at this fleet as an administrator.
    pub fn cli(&self) -> Cli {
        self.cluster.cli(&self.options.binary, &self.options.identifying_flags())
    }

    /// Runs `shoal status`.
    pub async fn status(&self) -> Result<FleetStatus> {
        self.ask(&["status"]).await
    }

    /// Runs `shoal locate` for a namespace.
    pub async fn locate(&self, namespace: &str) -> Result<Location> {
        self.ask(&["locate", &format!("namespace/{namespace}")]).await
    }

    /// The running coordinator that holds the fleet's Lease. Fails while there is none.
    pub async fn leader(&self) -> Result<Member> {
        let name = format!("{}-coordinator", self.options.name);
        let lease = self.cluster.objects(&self.options.namespace).get("lease", &name).await?;
        let holder = lease["spec"]["holderIdentity"].as_str().unwrap_or_default();
        // The longest match, because `coordinator-1` is also how `coordinator-10` starts.
        let named = self.members().into_iter().filter(|member| holder.starts_with(member.name()));
        named
            .max_by_key(|member| member.name().len())
            .filter(|member| member.process().is_running())
            .with_context(|| format!("Lease {name} is held by {holder:?}, which is no running coordinator"))
    }

    /// Waits until the fleet has settled, with no shard left on a worker that has ended.
    pub async fn wait_settled(&self) -> Result<FleetStatus> {
        self.settle_with(&[]).await
    }

    /// Like [`wait_settled`](Self::wait_settled), and also until every running worker holds shards.
    pub async fn wait_all_serving(&self) -> Result<FleetStatus> {
        self.settle_with(&self.workers()).await
    }

    async fn settle_with(&self, serving: &[Member]) -> Result<FleetStatus> {
        let settled = eventually("the fleet settles", || async {
            // A member that crashed ends the wait at once.
            if let Err(crash) = self.members().iter().try_for_each(|member| member.process().check()) {
                return Ok(Err(crash));
            }
            let status = self.status().await?;
            let serves = |member: &Member| status.workers.iter().any(|w| w.name == member.name() && w.shards > 0);
            let dead_serve = self.members().iter().any(|member| !member.process().is_running() && serves(member));
            ensure!(status.settled && !dead_serve && serving.iter().all(serves), "it is {status:?}");
            Ok(Ok(status))
        });
        settled.await.map_err(|error| {
            let tail = |member: &Member| format!("\n--- {} ---\n{}", member.name(), member.process().log_tail(""));
            anyhow::anyhow!("{error:#}{}", self.members().iter().map(tail).collect::<String>())
        })?
    }

    fn running(&self, role: MemberRole) -> Vec<Member> {
        self.members().into_iter().filter(|member| member.role() == role && member.process().is_running()).collect()
    }

    async fn ask<T: DeserializeOwned>(&self, args: &[&str]) -> Result<T> {
        let answer = self.cli().run_args(&[args, &["-o", "json"]].concat()).await?;
        serde_json::from_str(&answer).with_context(|| format!("`shoal {}` printed {answer:?}", args.join(" ")))
    }
}
