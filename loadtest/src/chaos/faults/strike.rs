//! Injects one fault. Each returns once it is over, and leaves it to the rig to restart what it ended.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use parking_lot::Mutex;
use shoal_testbed::{
    Fault as Mishap, FleetStatus, Injection, Laggard, Member, Requests, Signal, Stock, StockOptions, eventually,
};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Fault;
use crate::chaos::rig::Rig;

pub(super) const FLEET_NAMESPACE: &str = "kube-system";
/// Long enough for the churn to give every worker something to do.
pub(super) const SPELL: Duration = Duration::from_secs(3);
/// Long enough for a request that was let go to be answered, and well within any timer.
pub(super) const MOMENT: Duration = Duration::from_millis(500);
/// Within the 3 s for which an API server waits for its cache, and within the fence's margin.
const SERVER_LAG: Duration = Duration::from_secs(1);
/// One in this many requests fails during a storm. If all did, it would be an outage.
const STORM_ODDS: u8 = 2;
/// More than can have been on their way when a manager stopped.
const PODS_AS_PROOF: u64 = 5;

/// The faults that go on while others strike.
pub struct Lingering {
    duration: Duration,
    tasks: Mutex<JoinSet<()>>,
}

impl Lingering {
    pub fn new(duration: Duration) -> Self {
        Self { duration, tasks: Mutex::default() }
    }

    fn keep(&self, injections: Vec<Injection>) {
        let over = sleep(self.duration);
        self.tasks.lock().spawn(async move {
            over.await;
            drop(injections);
        });
    }

    /// Waits for the last of them to be over.
    pub async fn finish(self) {
        self.tasks.into_inner().join_all().await;
    }
}

pub struct Strike<'a> {
    pub rig: &'a Rig,
    pub lingering: &'a Lingering,
    /// The worker that it hits, if it hits one.
    pub victim: Member,
    pub random: Rng,
    /// Whether no other fault strikes meanwhile. One that does may excuse the fleet from all but safety and recovery.
    pub is_alone: bool,
}

impl Strike<'_> {
    pub async fn inject(mut self, fault: Fault) -> Result<()> {
        let (Rig { fleet, cluster, lease, gates, .. }, victim) = (self.rig, &self.victim.clone());
        let (process, proxy) = (victim.process(), self.rig.proxy(victim.name())?);
        let from_coordinators = || gates.iter().map(|gate| gate.cut(&process)).collect::<Vec<_>>();
        let objects = cluster.objects(FLEET_NAMESPACE);

        match fault {
            Fault::Kill => self.kill(victim).await?,
            Fault::Terminate => drop(process.terminate().await?),
            Fault::Freeze => {
                process.signal(Signal::STOP)?;
                self.outlast(victim, Vec::new()).await?;
                process.signal(Signal::CONT)?;
            }
            Fault::Drain => self.drain_and_undrain(victim).await?,
            Fault::RollingRestart => {
                for name in self.rig.proxies.keys() {
                    fleet.terminate(name).await?;
                    self.rig.heal().await?;
                }
            }
            Fault::HeldCreate => self.hold_a_create().await?,
            Fault::Poison => self.poison().await?,
            Fault::Stall => self.stall().await?,
            Fault::CanaryDies => self.kill_a_canary().await?,
            Fault::CutCoordinator => self.outlast(victim, from_coordinators()).await?,
            Fault::CutApi => self.outlast(victim, vec![proxy.cut()]).await?,
            Fault::CutBoth => {
                self.outlast(victim, from_coordinators().into_iter().chain([proxy.cut()]).collect()).await?;
            }
            Fault::KillLeader => {
                self.leader().await?.process().kill().await?;
                self.leader().await?;
            }
            Fault::FreezeLeader => {
                let frozen = self.leader().await?;
                frozen.process().signal(Signal::STOP)?;
                self.wait_deposed(&frozen).await?;
                sleep(SPELL).await;
                frozen.process().signal(Signal::CONT)?;
            }
            Fault::HostDies => {
                // Its kernel closes no connection, as it would for a process that is killed.
                let leader = self.leader().await?;
                let host = [leader.process(), process];
                host.iter().try_for_each(|process| process.signal(Signal::STOP))?;
                self.wait_deposed(&leader).await?;
                self.wait_replaced(victim).await?;
                for process in host {
                    process.kill().await?;
                }
            }
            Fault::CoordinatorsDown => {
                let coordinators = fleet.coordinators();
                for coordinator in &coordinators {
                    coordinator.process().kill().await?;
                }
                sleep(*lease + SPELL).await;
                // Another fault may be waiting for a leader.
                for coordinator in &coordinators {
                    fleet.restart(coordinator.name()).await?;
                }
            }
            Fault::Takeover => self.hand_back_and_take_over().await?,
            Fault::ApiRestart => {
                cluster.stop_api_server().await?;
                cluster.start_api_server().await?;
            }
            Fault::EtcdRestart => cluster.restart_etcd().await?,
            Fault::LaggingServer => {
                let laggard = Laggard::start(cluster, SERVER_LAG).await?;
                proxy.route_to(laggard.url());
                sleep(SPELL).await;
                self.drain_and_undrain(victim).await?;
                sleep(SPELL).await;
                proxy.route_to(cluster.url());
                sleep(MOMENT).await;
                laggard.process().check()?;
            }
            Fault::ServerLosesEtcd => self.lose_etcd().await?,
            Fault::LaggingWatches => {
                let choices: [&[&str]; 3] =
                    [&["pods"], &["replicasets", "statefulsets", "jobs"], &["pods", "replicasets"]];
                let kinds = self.random.choice(choices).unwrap_or_default();
                let watches = || Requests::all().when(move |request| kinds.contains(&request.resource.as_str()));
                let stalls = [proxy.inject(watches(), Mishap::Stall), proxy.stall_watches(watches())];
                self.lingering.keep(stalls.into());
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
                    self.delete(kind, &["shoal-fence"]).await?;
                }
                self.kill(victim).await?;
                for kind in kinds {
                    objects.wait_for(kind, "shoal-fence", |_| true).await?;
                }
            }
            Fault::CertificatesRotated => {
                let old = objects.wait_for("secret", "shoal-worker-tls", |_| true).await?;
                self.delete_until_back("secret", &["shoal-ca"]).await?;
                objects.wait_for("secret", "shoal-worker-tls", |new| new["data"] != old["data"]).await?;
                process.terminate().await?;
            }
            Fault::WebhookDown => self.break_webhook().await?,
            Fault::SecretsUnreadable => self.hide_secrets().await?,
            Fault::Unlistable => self.break_config_maps().await?,
            Fault::ServerUnready => self.break_readyz().await?,
            Fault::SlowLists => self.slow_lists().await?,
        }
        Ok(())
    }

    /// Does what an administrator would, who tries again only if another fault may be in the way.
    pub(super) async fn insist<T, F>(&self, what: &str, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        if self.is_alone { attempt().await } else { eventually(what, attempt).await }
    }

    pub(super) async fn leader(&self) -> Result<Member> {
        eventually("a coordinator leads", || self.rig.fleet.leader()).await
    }

    async fn wait_deposed(&self, leader: &Member) -> Result<()> {
        eventually("another coordinator leads", || async {
            ensure!(self.rig.fleet.leader().await?.name() != leader.name(), "the frozen one does");
            Ok(())
        })
        .await
    }

    pub(super) async fn kill_everything(&self) -> Result<()> {
        for name in self.rig.proxies.keys() {
            self.rig.fleet.kill(name).await?;
        }
        Ok(())
    }

    /// Waits until a manager has made some more of the pods that the churn asks for.
    pub(super) async fn wait_for_pods(&self) -> Result<()> {
        let created = || self.rig.recorder.ask(|checker| Ok(checker.pods_created()));
        let before = created().await?;
        eventually("pods are created", || async {
            let made = created().await? - before;
            ensure!(made >= PODS_AS_PROOF, "{made} have been");
            Ok(())
        })
        .await
    }

    pub(super) async fn kill(&self, victim: &Member) -> Result<()> {
        victim.process().kill().await?;
        self.wait_replaced(victim).await
    }

    pub(super) async fn wait_replaced(&self, victim: &Member) -> Result<()> {
        eventually(&format!("others serve the shards of {}", victim.name()), || async {
            let status = self.rig.fleet.status().await?;
            let holds_some = shards_of(&status, victim.name()) > Some(0);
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
        let [drain, undrain] = ["drain", "undrain"].map(|command| [command, victim.name()]);
        self.insist("the worker is drained", || cli.run_args(&drain)).await?;
        sleep(MOMENT).await;
        self.insist("the worker is undrained", || cli.run_args(&undrain)).await.map(drop)
    }

    async fn hand_back_and_take_over(&self) -> Result<()> {
        let Rig { fleet, cluster, timer_flags, .. } = self.rig;
        let options = StockOptions { lift_rate_limit: true, args: timer_flags.clone(), ..StockOptions::default() };
        let stock = Stock::spawn(cluster, options)?;
        fleet.cli().run("handback --no-wait").await?;
        eventually("stock leads", || async { stock.has_led().then_some(()).context("it does not") }).await?;
        self.wait_for_pods().await?;
        // The workers have no signing keys.
        fleet.cli().run("takeover --force").await?;
        eventually("stock exits", || async { stock.process().exit_status().context("it still runs") }).await.map(drop)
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
}

/// How many shards a worker holds, if the leader knows it.
pub(super) fn shards_of(status: &FleetStatus, worker: &str) -> Option<usize> {
    status.workers.iter().find(|it| it.name == worker).map(|it| it.shards)
}
