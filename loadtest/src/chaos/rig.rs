//! A cluster, and a fleet in which each process can be parted from any other.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shoal_testbed::{
    Audit, Cluster, ClusterOptions, Fleet, FleetOptions, FleetStatus, Gate, Identity, MemberRole, MemberSpec, Nodes,
    NodesOptions, Proxy, SHORT_TIMERS, eventually, eventually_within,
};
use tokio_util::task::AbortOnDropHandle;

use super::recorder::Recorder;
use super::{Options, churn, disks};

const COORDINATORS: usize = 2;
const WORKERS: usize = 3;
const SHORT_LEASE: Duration = Duration::from_secs(6);
const DEFAULT_LEASE: Duration = Duration::from_secs(15);
/// The minute for which a write may be in doubt, and the wait for the next halt after that.
const RESHAPE_PATIENCE: Duration = Duration::from_secs(100);
/// Kills in a row can have an innocent namespace isolated. This outlasts its second back-off, and not its third.
const LEASES_ISOLATED: u32 = 20;

pub struct Rig {
    pub fleet: Fleet,
    /// One before the API server for each member, by its name.
    pub proxies: BTreeMap<String, Proxy>,
    /// One before each coordinator.
    pub gates: Vec<Gate>,
    /// The longest of the fleet's timers.
    pub lease: Duration,
    /// The flags that set it, for either manager.
    pub timer_flags: Vec<String>,
    pub has_policy: bool,
    reshapes: bool,
    pub recorder: Recorder,
    _nodes: Nodes,
    _disks: AbortOnDropHandle<Infallible>,
    pub cluster: Cluster,
}

impl Rig {
    pub async fn start(binary: PathBuf, options: &Options) -> Result<Self> {
        let api_server_args = vec!["--storage-media-type=application/json".into()];
        let cluster =
            Cluster::start(ClusterOptions { audit: Audit::Writes, api_server_args, ..Default::default() }).await?;
        let recorder = Recorder::start(&cluster, options.splits || options.shards_by_object()).await?;
        let nodes = Nodes::start(&cluster, NodesOptions::default()).await?;
        disks::prepare(&cluster.objects("")).await?;
        let disks = AbortOnDropHandle::new(tokio::spawn(disks::run(cluster.objects(""))));

        let mut fleet = FleetOptions { coordinators: 0, workers: 0, ..FleetOptions::new(binary) };
        fleet.coordinator_args = vec![format!("--fence={}", options.fence), format!("--shard-by={}", options.shard_by)];
        let timer_flags = if options.real_timers { Vec::new() } else { SHORT_TIMERS.map(String::from).into() };
        fleet.coordinator_args.extend(timer_flags.clone());
        fleet.worker_args.extend(timer_flags.clone());
        let fleet = Fleet::spawn(&cluster, fleet)?;
        let coordinators = (0..COORDINATORS).map(|index| MemberSpec::coordinator(format!("coordinator-{index}")));
        let workers = (0..WORKERS).map(|index| MemberSpec::worker(format!("worker-{index}")));
        let (mut proxies, mut gates) = (BTreeMap::new(), Vec::new());
        for mut spec in coordinators.chain(workers) {
            if spec.role == MemberRole::Coordinator {
                gates.push(Gate::before_coordinator(&mut spec).await?);
            }
            let proxy = Proxy::start(&cluster, &Identity::member(&spec.name)).await?;
            spec.kubeconfig = Some(proxy.kubeconfig().into());
            proxies.insert(spec.name.clone(), proxy);
            fleet.add(spec)?;
        }
        fleet.wait_all_serving().await?;
        let lease = if options.real_timers { DEFAULT_LEASE } else { SHORT_LEASE };
        Ok(Self {
            fleet,
            proxies,
            gates,
            lease,
            timer_flags,
            has_policy: options.has_policy(),
            reshapes: options.splits,
            recorder,
            _nodes: nodes,
            _disks: disks,
            cluster,
        })
    }

    pub fn proxy(&self, member: &str) -> Result<&Proxy> {
        self.proxies.get(member).with_context(|| format!("{member} has no proxy"))
    }

    /// Starts again whatever was told to end, other than a canary. Fails if anything ended by itself.
    pub async fn restart_ended(&self) -> Result<()> {
        self.cluster.etcd().check()?;
        self.cluster.api_server().check()?;
        for member in self.fleet.members() {
            let has_ended = !member.process().is_running();
            member.process().check()?;
            if has_ended && self.proxies.contains_key(member.name()) {
                self.fleet.restart(member.name()).await?;
            }
        }
        Ok(())
    }

    /// The same, and then waits until every worker serves.
    pub async fn heal(&self) -> Result<()> {
        self.restart_ended().await?;
        if self.reshapes {
            self.wait_reshaped().await?;
        }
        self.fleet.wait_all_serving().await.map(drop)
    }

    /// Shards must be served again as soon as ever, but a split or a merge may first have to outwait a write in doubt.
    async fn wait_reshaped(&self) -> Result<()> {
        let reaches = async |goal: fn(&FleetStatus) -> bool| {
            let status = self.fleet.status().await?;
            ensure!(goal(&status), "it is {status:?}");
            Ok(())
        };
        eventually("every shard is served", || reaches(|status| status.unserved == 0)).await?;
        eventually_within(RESHAPE_PATIENCE, "splits and merges go on", || reaches(|status| status.settled)).await
    }

    /// Fails unless the fleet, left alone, finishes all its work.
    pub async fn finish(&self) -> Result<()> {
        eventually_within(self.lease * LEASES_ISOLATED, "no namespace is isolated", || async {
            let isolated = self.fleet.status().await?.isolated;
            ensure!(isolated.iter().all(|it| it.retrying), "{isolated:?}");
            Ok(())
        })
        .await?;
        churn::wait_settled(&self.cluster, &self.recorder).await?;
        self.heal().await
    }
}
