//! The events, as they befall a fleet.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use shoal_sharding::Slot;
use shoal_testbed::fixtures::Json;
use shoal_testbed::{Cluster, Fleet, FleetOptions, Gate, Identity, Injection, MemberSpec, Signal, StockOptions};
use tokio::time::sleep;

use super::{BASELINE, Event, Options, Probes, REST, Trial, takeover, until};

/// The worker that every event befalls.
const VICTIM: &str = "victim";
const COORDINATORS: usize = 2;

pub struct FleetRig {
    fleet: Fleet,
    /// All that stands between the victim and the rest, the API server's first.
    gates: Vec<Gate>,
    cluster: Cluster,
    stock: StockOptions,
}

/// The name of each shard's worker.
struct Owners(HashMap<String, String>);

impl Owners {
    fn of(&self, namespace: &str) -> Option<&str> {
        self.0.get(&Slot::home(namespace).0.to_string()).map(String::as_str)
    }
}

impl FleetRig {
    pub async fn start(cluster: &Cluster, binary: PathBuf, options: &Options) -> Result<Self> {
        let fleet = FleetOptions {
            coordinators: 0,
            workers: usize::from(options.workers) - 1,
            coordinator_args: [options.manager_arg.as_slice(), &options.coordinator_arg].concat(),
            worker_args: options.manager_arg.clone(),
            ..FleetOptions::new(binary)
        };
        let fleet = Fleet::spawn(cluster, fleet)?;
        let (gate, kubeconfig) = cluster.gate_for(&Identity::member(VICTIM)).await?;
        fleet.add(MemberSpec { kubeconfig: Some(kubeconfig), ..MemberSpec::worker(VICTIM) })?;
        let mut gates = vec![gate];
        for index in 0..COORDINATORS {
            let mut spec = MemberSpec::coordinator(format!("coordinator-{index}"));
            gates.push(Gate::before_coordinator(&mut spec).await?);
            fleet.add(spec)?;
        }
        fleet.wait_all_serving().await?;
        Ok(Self { fleet, gates, cluster: cluster.clone(), stock: options.stock() })
    }

    /// Leaves the fleet as it found it.
    pub async fn measure(&self, event: Event, probes: &Probes) -> Result<Trial> {
        if event == Event::Takeover {
            let (rig, settled) = ((&self.cluster, &self.fleet), self.wait_settled(true));
            let waits = takeover::measure(rig, self.stock.clone(), probes, settled).await?;
            return Ok(Trial::new(event, &waits, |_| true));
        }
        // A worker that comes back mostly gets the shards that it had.
        let usual = self.owners().await?;
        if event == Event::Added {
            self.fleet.terminate(VICTIM).await?;
            self.wait_settled(false).await?;
        }
        sleep(REST).await;

        let (before, mut cuts) = (self.owners().await?, Vec::new());
        let waits =
            probes.during(|namespace| usual.of(namespace) == Some(VICTIM), self.cause(event, &mut cuts)).await?;
        let after = self.owners().await?;
        self.undo(event).await?;
        Ok(Trial::new(event, &waits, |namespace| before.of(namespace) != after.of(namespace)))
    }

    /// Returns once every shard is served again.
    async fn cause(&self, event: Event, cuts: &mut Vec<Injection>) -> Result<()> {
        let victim = self.fleet.member(VICTIM)?.process();
        match event {
            Event::Baseline => sleep(BASELINE).await,
            Event::Stopped => drop(victim.terminate().await?),
            Event::Added => drop(self.fleet.restart(VICTIM).await?),
            Event::Drained => drop(self.fleet.cli().run_args(&["drain", VICTIM]).await?),
            Event::Killed => victim.kill().await?,
            Event::Frozen => victim.signal(Signal::STOP)?,
            Event::CutOff => cuts.extend(self.gates.iter().map(|gate| gate.cut(&victim))),
            Event::CutOffFromApi => cuts.push(self.gates[0].cut(&victim)),
            Event::CoordinatorKilled => self.fleet.leader().await?.process().kill().await?,
            Event::Takeover => bail!("a takeover befalls no one worker"),
            Event::HostDied => {
                let host = [self.fleet.leader().await?.process(), victim];
                host.iter().try_for_each(|process| process.signal(Signal::STOP))?;
                self.wait_settled(false).await?;
                for process in host {
                    process.kill().await?;
                }
            }
        }
        self.wait_settled(matches!(event, Event::Baseline | Event::Added | Event::CoordinatorKilled)).await
    }

    async fn undo(&self, event: Event) -> Result<()> {
        match event {
            Event::Drained => drop(self.fleet.cli().run_args(&["undrain", VICTIM]).await?),
            Event::Frozen | Event::CutOff | Event::CutOffFromApi => self.fleet.kill(VICTIM).await?,
            _ => {}
        }
        for member in self.fleet.members() {
            member.process().check()?;
            if !member.process().is_running() {
                self.fleet.restart(member.name()).await?;
            }
        }
        self.wait_settled(true).await
    }

    async fn wait_settled(&self, with_victim: bool) -> Result<()> {
        until("the fleet settles", || async {
            let status = self.fleet.status().await?;
            // A victim that can only reach the coordinator stays as a member with no shards, so the fleet is not settled.
            let is_whole = if with_victim { status.settled } else { status.unserved == 0 };
            let serves = status.workers.iter().any(|worker| worker.name == VICTIM && worker.shards > 0);
            ensure!(is_whole && serves == with_victim, "it is {status:?}");
            Ok(())
        })
        .await
    }

    async fn owners(&self) -> Result<Owners> {
        #[derive(Deserialize)]
        struct Row {
            shard: String,
            worker: String,
        }
        let rows: Vec<Row> = serde_json::from_str(&self.fleet.cli().run("shards -o json").await?)?;
        Ok(Owners(rows.into_iter().map(|row| (row.shard, row.worker)).collect()))
    }

    /// Ends the fleet, and takes away its fence, for which stock's writes would otherwise pay, and its Lease.
    pub async fn remove(self) -> Result<()> {
        for member in self.fleet.members() {
            member.process().kill().await?;
        }
        let objects = self.cluster.objects("kube-system");
        for kind in ["validatingadmissionpolicybindings", "validatingadmissionpolicies"] {
            for object in objects.list(kind, "shoal.dev/fleet").await? {
                objects.delete(kind, object.name()).await?;
            }
        }
        objects.delete("lease", "kube-controller-manager").await
    }
}
