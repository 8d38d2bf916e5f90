//! The faults. Each returns once it is over, and leaves it to the rig to restart what it ended.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fastrand::Rng;
use serde::Serialize;
use shoal_testbed::fixtures::{self, Json};
use shoal_testbed::{Fault as Mishap, Injection, Laggard, Member, Requests, SeenRequest, Signal, eventually};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::rig::Rig;

const FLEET_NAMESPACE: &str = "kube-system";
/// Long enough for the churn to give every worker something to do.
const SPELL: Duration = Duration::from_secs(3);
/// Long enough for a request that was let go to be answered, and well within any timer.
const MOMENT: Duration = Duration::from_millis(500);
/// Within the 3 s for which an API server waits for its cache, and within the fence's margin.
const SERVER_LAG: Duration = Duration::from_secs(1);
/// One in this many requests fails during a storm. If all did, it would be an outage.
const STORM_ODDS: u8 = 2;
/// Two would do, but a kill from outside comes late, when the worker may be busy with another namespace.
const MOST_DEATHS_BY_POISON: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// A worker gets SIGKILL
    Kill,
    /// A worker gets SIGTERM
    Terminate,
    /// A worker gets SIGSTOP, and SIGCONT after every timeout
    Freeze,
    /// A worker is drained and undrained
    Drain,
    /// Each process is restarted in turn
    RollingRestart,
    /// A worker is killed, and its creates reach the API server after its shards have moved
    HeldCreate,
    /// Each worker that writes in a new namespace is killed, until that is isolated
    Poison,
    /// A worker is cut off from the coordinators
    CutCoordinator,
    /// A worker is cut off from the API server
    CutApi,
    /// A worker is cut off from both
    CutBoth,
    /// The leading coordinator gets SIGKILL
    KillLeader,
    /// The leading coordinator gets SIGSTOP, and SIGCONT after another has taken over
    FreezeLeader,
    /// Every coordinator is down for longer than a Lease lasts
    CoordinatorsDown,
    /// The API server is killed and started again
    ApiRestart,
    /// etcd is stopped and started again
    EtcdRestart,
    /// Shards move to and from a worker that uses a second API server, whose caches lag
    LaggingServer,
    /// The leader and a worker use a second API server, which loses its etcd and keeps its connections
    ServerLosesEtcd,
    /// Some of a worker's watches fall silent, while the next faults strike
    LaggingWatches,
    /// etcd is compacted, and watches that were behind cannot resume
    Compaction,
    /// etcd is restored from a snapshot that is older than a handoff
    Restore,
    /// Half of all requests get 429
    #[value(name = "storm-429")]
    #[serde(rename = "storm-429")]
    Storm429,
    /// Half of all requests get 500, and some writes lose their replies
    #[value(name = "storm-500")]
    #[serde(rename = "storm-500")]
    Storm500,
    /// The plan is deleted
    PlanDeleted,
    /// The clients' Secrets are deleted, and a worker restarts
    SecretsDeleted,
    /// The fence's policy and binding are deleted, and a worker is killed
    PolicyDeleted,
    /// The CA is deleted, which replaces every certificate, and a worker restarts
    CertificatesRotated,
    /// The fleet can write no ConfigMap, Secret or policy, and every process is killed and started again
    WebhookDown,
    /// The fleet can read none of its Secrets, and the leader and a worker are killed
    SecretsUnreadable,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

pub struct Striker<'a> {
    rig: &'a Rig,
    random: Rng,
    /// For how long watches lag.
    lag: Duration,
    /// The faults that go on while others strike.
    lingering: JoinSet<()>,
}

impl<'a> Striker<'a> {
    pub fn new(rig: &'a Rig, random: Rng, lag: Duration) -> Self {
        Self { rig, random, lag, lingering: JoinSet::new() }
    }

    /// Waits for the last faults to be over.
    pub async fn finish(self) {
        self.lingering.join_all().await;
    }

    pub async fn strike(&mut self, fault: Fault) -> Result<()> {
        let Rig { fleet, cluster, lease, .. } = self.rig;
        let mut workers = fleet.workers();
        workers.sort_by(|a, b| a.name().cmp(b.name()));
        let victim = self.random.choice(workers).context("no worker is running")?;
        let (process, proxy) = (victim.process(), self.rig.proxy(victim.name())?);
        let from_coordinators = || self.rig.gates.iter().map(|gate| gate.cut(&process)).collect::<Vec<_>>();
        let objects = cluster.objects(FLEET_NAMESPACE);

        match fault {
            Fault::Kill => self.kill(&victim).await?,
            Fault::Terminate => drop(process.terminate().await?),
            Fault::Freeze => {
                process.signal(Signal::STOP)?;
                self.outlast(&victim, Vec::new()).await?;
                process.signal(Signal::CONT)?;
            }
            Fault::Drain => self.drain_and_undrain(&victim).await?,
            Fault::RollingRestart => {
                for name in self.rig.proxies.keys() {
                    fleet.terminate(name).await?;
                    self.rig.heal().await?;
                }
            }
            Fault::HeldCreate => self.hold_a_create().await?,
            Fault::Poison => self.poison().await?,
            Fault::CutCoordinator => self.outlast(&victim, from_coordinators()).await?,
            Fault::CutApi => self.outlast(&victim, vec![proxy.cut()]).await?,
            Fault::CutBoth => {
                self.outlast(&victim, from_coordinators().into_iter().chain([proxy.cut()]).collect()).await?;
            }
            Fault::KillLeader => {
                self.leader().await?.process().kill().await?;
                self.leader().await?;
            }
            Fault::FreezeLeader => {
                let frozen = self.leader().await?;
                frozen.process().signal(Signal::STOP)?;
                eventually("another coordinator leads", || async {
                    ensure!(fleet.leader().await?.name() != frozen.name(), "the frozen one does");
                    Ok(())
                })
                .await?;
                sleep(SPELL).await;
                frozen.process().signal(Signal::CONT)?;
            }
            Fault::CoordinatorsDown => {
                for coordinator in fleet.coordinators() {
                    coordinator.process().kill().await?;
                }
                sleep(*lease + SPELL).await;
            }
            Fault::ApiRestart => {
                cluster.stop_api_server().await?;
                cluster.start_api_server().await?;
            }
            Fault::EtcdRestart => cluster.restart_etcd().await?,
            Fault::LaggingServer => {
                let laggard = Laggard::start(cluster, SERVER_LAG).await?;
                proxy.route_to(laggard.url());
                sleep(SPELL).await;
                self.drain_and_undrain(&victim).await?;
                sleep(SPELL).await;
                proxy.route_to(cluster.url());
                sleep(MOMENT).await;
                laggard.process().check()?;
            }
            Fault::ServerLosesEtcd => {
                let (server, leader) = (Laggard::start(cluster, Duration::ZERO).await?, self.leader().await?);
                let proxies = [proxy, self.rig.proxy(leader.name())?];
                proxies.iter().for_each(|proxy| proxy.route_to(server.url()));
                sleep(SPELL).await;
                proxies.iter().for_each(|proxy| proxy.route_new_connections_to(cluster.url()));
                server.lose_etcd();
                sleep(*lease).await;
                fleet.wait_all_serving().await?;
            }
            Fault::LaggingWatches => {
                let choices: [&[&str]; 3] =
                    [&["pods"], &["replicasets", "statefulsets", "jobs"], &["pods", "replicasets"]];
                let kinds = self.random.choice(choices).unwrap_or_default();
                let watches = || Requests::all().when(move |request| kinds.contains(&request.resource.as_str()));
                let stalls = [proxy.inject(watches(), Mishap::Stall), proxy.stall_watches(watches())];
                let lag = self.lag;
                self.lingering.spawn(async move {
                    sleep(lag).await;
                    drop(stalls);
                });
            }
            Fault::Compaction => {
                let _behind = proxy.stall_watches(Requests::all());
                sleep(SPELL).await;
                cluster.compact(self.rig.recorder.catch_up().await?).await?;
                // The API server's own cache outlives a compaction, so the proxy answers as it would without one.
                let open = proxy.open_watches(Requests::all());
                let _gone = proxy.inject_first(open, Requests::all().verb("watch"), Mishap::Status(410));
                proxy.drop_watches(Requests::all());
                sleep(SPELL).await;
            }
            Fault::Restore => {
                let snapshot = cluster.snapshot_etcd().await?;
                process.terminate().await?;
                self.rig.heal().await?;
                sleep(SPELL).await;
                cluster.stop_api_server().await?;
                self.rig.recorder.across(cluster.restore_etcd(&snapshot)).await?;
                cluster.start_api_server().await?;
            }
            Fault::Storm429 => self.storm(&[Mishap::Status(429)]).await,
            Fault::Storm500 => self.storm(&[Mishap::Status(500), Mishap::LoseReply]).await,
            Fault::PlanDeleted => self.delete_until_back("lease", &["shoal-plan"]).await?,
            Fault::SecretsDeleted => {
                self.delete_until_back("secret", &["shoal-worker-tls", "shoal-admin-tls", "shoal-viewer-tls"]).await?;
                process.terminate().await?;
            }
            Fault::PolicyDeleted => {
                let kinds = ["validatingadmissionpolicybinding", "validatingadmissionpolicy"];
                for kind in kinds {
                    objects.delete(kind, "shoal-fence").await?;
                }
                self.kill(&victim).await?;
                for kind in kinds {
                    objects.wait_for(kind, "shoal-fence", |_| true).await?;
                }
            }
            Fault::CertificatesRotated => {
                let old = objects.get("secret", "shoal-worker-tls").await?;
                self.delete_until_back("secret", &["shoal-ca"]).await?;
                objects.wait_for("secret", "shoal-worker-tls", |new| new["data"] != old["data"]).await?;
                process.terminate().await?;
            }
            Fault::WebhookDown => {
                let _down = self.fail_fleet_objects(|request| request.is_write() && request.resource != "leases");
                for member in fleet.members() {
                    member.process().kill().await?;
                }
                self.rig.heal().await?;
            }
            Fault::SecretsUnreadable => {
                let _unreadable = self.fail_fleet_objects(|request| request.resource == "secrets");
                self.leader().await?.process().kill().await?;
                self.kill(&victim).await?;
            }
        }
        Ok(())
    }

    /// Fails the requests that every member makes for the fleet's own objects, as far as `among` picks them.
    fn fail_fleet_objects(&self, among: fn(&SeenRequest) -> bool) -> Vec<Injection> {
        let requests = || Requests::all().when(move |request| request.name.starts_with("shoal-") && among(request));
        self.rig.proxies.values().map(|proxy| proxy.inject(requests(), Mishap::Status(500))).collect()
    }

    async fn leader(&self) -> Result<Member> {
        eventually("a coordinator leads", || self.rig.fleet.leader()).await
    }

    async fn kill(&self, victim: &Member) -> Result<()> {
        victim.process().kill().await?;
        self.wait_replaced(victim).await
    }

    async fn wait_replaced(&self, victim: &Member) -> Result<()> {
        eventually(&format!("others serve the shards of {}", victim.name()), || async {
            let status = self.rig.fleet.status().await?;
            let holds_some = status.workers.iter().any(|worker| worker.name == victim.name() && worker.shards > 0);
            ensure!(status.unserved == 0 && !holds_some, "it is {status:?}");
            Ok(())
        })
        .await
    }

    /// Keeps up `cuts` until every timer has run out, and others serve the victim's shards.
    async fn outlast(&self, victim: &Member, cuts: Vec<Injection>) -> Result<()> {
        sleep(self.rig.lease).await;
        self.wait_replaced(victim).await?;
        drop(cuts);
        Ok(())
    }

    async fn drain_and_undrain(&self, victim: &Member) -> Result<()> {
        let cli = self.rig.fleet.cli();
        cli.run_args(&["drain", victim.name()]).await?;
        sleep(MOMENT).await;
        cli.run_args(&["undrain", victim.name()]).await.map(drop)
    }

    /// The victim is whichever worker first creates a pod.
    async fn hold_a_create(&self) -> Result<()> {
        let mut holds = Vec::new();
        for worker in self.rig.fleet.workers() {
            holds.push((self.rig.proxy(worker.name())?.inject(Requests::to("create", "pods"), Mishap::Hold), worker));
        }
        let first_hit = || async { holds.iter().position(|(hold, _)| hold.hits() > 0).context("none has") };
        let index = eventually("a worker creates a pod", first_hit).await?;
        let (hold, victim) = holds.swap_remove(index);
        drop(holds);

        victim.process().kill().await?;
        // The timer cannot stop a request that is held for longer than it runs.
        if self.rig.has_policy {
            self.wait_replaced(&victim).await?;
        }
        sleep(MOMENT).await;
        hold.lift();
        sleep(MOMENT).await;
        Ok(())
    }

    /// No write in the namespace gets through, so each of its owners tries to give it a ServiceAccount.
    async fn poison(&mut self) -> Result<()> {
        let (rig, name) = (self.rig, format!("poison-{:08x}", self.random.u32(..)));
        let mut holds = Vec::new();
        for worker in rig.fleet.workers() {
            let hold = rig.proxy(worker.name())?.inject(Requests::writes().namespace(&name), Mishap::Hold);
            holds.push((worker.name().to_owned(), hold, 0));
        }
        let objects = rig.cluster.objects(&name);
        objects.create(fixtures::namespace(&name)).await?;
        for deaths in 0.. {
            let next = eventually("a worker writes there, or it is isolated", || async {
                let writer = holds.iter().position(|(_, hold, handled)| hold.hits() > *handled);
                ensure!(writer.is_some() || rig.fleet.status().await?.isolates(&name), "neither has happened");
                Ok(writer)
            });
            let Some(index) = next.await? else { break };
            ensure!(deaths < MOST_DEATHS_BY_POISON, "{name} has killed {deaths} workers, and is not isolated");
            let (worker, hold, handled) = &mut holds[index];
            rig.fleet.kill(worker).await?;
            sleep(MOMENT).await;
            *handled = hold.hits();
            rig.fleet.restart(worker).await?;
        }
        drop(holds);
        rig.fleet.cli().run_args(&["retry", &name]).await?;
        // A write that was held back may have made the first, but only a worker can make another.
        let account = objects.wait_for("serviceaccount", "default", |_| true).await?;
        objects.delete("serviceaccount", "default").await?;
        objects.wait_for("serviceaccount", "default", |new| new.uid() != account.uid()).await.map(drop)
    }

    async fn storm(&mut self, mishaps: &[Mishap]) {
        let mut injections = Vec::new();
        for proxy in self.rig.proxies.values() {
            for &mishap in mishaps {
                let random = parking_lot::Mutex::new(self.random.fork());
                let among = if mishap == Mishap::LoseReply { Requests::writes() } else { Requests::all() };
                injections.push(proxy.inject(among.when(move |_| random.lock().u8(..STORM_ODDS) == 0), mishap));
            }
        }
        sleep(self.rig.lease).await;
    }

    async fn delete_until_back(&self, kind: &str, names: &[&str]) -> Result<()> {
        let objects = self.rig.cluster.objects(FLEET_NAMESPACE);
        let mut deleted = Vec::new();
        for name in names {
            deleted.push(objects.get(kind, name).await?);
            objects.delete(kind, name).await?;
        }
        for old in deleted {
            objects.wait_for(kind, old.name(), |new| new.uid() != old.uid()).await?;
        }
        Ok(())
    }
}
