//! What goes wrong, and what administrators do. Each fault returns once it is over.

use std::{ops::Range, rc::Rc, sync::Arc, time::Duration};

use http::Method;
use serde_json::Value;
use shoal_api::v1::{NamespaceName, RebalanceRequest, WorkerName};
use shoal_seams::Rng;
use shoal_sharding::Timers;
use tokio::{join, time::sleep};

use crate::{
    cluster::{Cluster, FLEET_NAMESPACE},
    fleet::{CANARY, COORDINATOR, Fleet, WORKER},
    kubelet,
    network::{
        Impairment::{self, *},
        Route::{Controllers, Grpc, Membership},
    },
    objects::{PLAN, collection},
    scenario::millis,
    user::User,
};

/// In milliseconds: mostly less than the silence that ends an epoch.
const BRIEF: Range<u64> = 100..4000;

/// In milliseconds: from less than any timer to more than every one.
const ANY_LENGTH: Range<u64> = 1000..17_000;

/// In milliseconds: how long the API server is away for a restore. The garbage collector counts on more than 5 s.
const RESTORE: Range<u64> = 5500..9000;

const NO_API_SERVER: [Impairment; 2] = [Cut(Controllers), Cut(Membership)];

const WATCHED: [&str; 7] = ["pods", "replicasets", "deployments", "statefulsets", "jobs", "services", "endpointslices"];

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    /// The process that makes one of the next few writes is killed before it sees the reply.
    CrashAfterWrite,
    Terminate,
    RollingRestart,
    ScaleOut,
    /// A worker replaces its controllers in place.
    Upgrade,
    /// A worker's writes are held up, and it may be killed meanwhile.
    HeldWrites,
    /// A worker's connections, or some of them, break or stall.
    Partition,
    /// A worker's controllers run on, while it can reach neither the plan nor a coordinator.
    MembershipStalls,
    /// The leading coordinator is killed, stopped or frozen.
    LeaderFails,
    /// The leading coordinator and a worker fall silent together, and never wake.
    HostDies,
    CoordinatorsDown,
    /// The fleet hands the cluster back to stock, and takes it over again.
    Takeover,
    ApiServerRestart,
    /// The API server that some processes use loses its etcd, and keeps their connections.
    ServerLosesEtcd,
    /// The API server's cache of one resource falls behind, while shards move.
    LaggingCache,
    /// A kind cannot be listed, by one worker or by any, while shards move.
    Unlistable,
    /// A worker is killed, and the lists of one kind take longer than shards may be unserved.
    SlowLists,
    /// No Secret or no ConfigMap can be listed, as when one cannot be decrypted, and every process is killed.
    Undecryptable,
    LaggingWatches,
    /// Watches fall behind, and then cannot resume.
    Compaction,
    /// etcd is restored to a time before some deletions, and perhaps before a handoff.
    Restore,
    /// Requests get 429 or 500, or lose their replies.
    Errors,
    UrlLimit,
    /// The plan, a Secret or the fence is deleted, and a worker is killed.
    FleetObjectDeleted,
    /// The fleet's Secrets, its fence or ConfigMaps fail or hang, and the leader and a worker are killed.
    DependencyFails,
    FalseLabels,
    RemovedLabels,
    Drain,
    Rebalance,
    /// A namespace is split, and perhaps merged again.
    Split,
    /// A namespace kills each worker that writes in it, until it is isolated.
    Poison,
    /// One worker's reconciles of one controller never end.
    Hang,
    /// A canary joins, and is killed.
    BadCanary,
}

impl Fault {
    /// Those that have the most ways to go come up most often.
    const WEIGHTS: [(Self, usize); 34] = [
        (Self::Kill, 2),
        (Self::CrashAfterWrite, 3),
        (Self::Terminate, 2),
        (Self::RollingRestart, 1),
        (Self::ScaleOut, 1),
        (Self::Upgrade, 1),
        (Self::HeldWrites, 3),
        (Self::Partition, 3),
        (Self::MembershipStalls, 2),
        (Self::LeaderFails, 2),
        (Self::HostDies, 2),
        (Self::CoordinatorsDown, 1),
        (Self::Takeover, 1),
        (Self::ApiServerRestart, 1),
        (Self::ServerLosesEtcd, 2),
        (Self::LaggingCache, 2),
        (Self::Unlistable, 4),
        (Self::SlowLists, 1),
        (Self::Undecryptable, 1),
        (Self::LaggingWatches, 2),
        (Self::Compaction, 2),
        (Self::Restore, 2),
        (Self::Errors, 3),
        (Self::UrlLimit, 1),
        (Self::FleetObjectDeleted, 2),
        (Self::DependencyFails, 2),
        (Self::FalseLabels, 4),
        (Self::RemovedLabels, 1),
        (Self::Drain, 3),
        (Self::Rebalance, 1),
        (Self::Split, 5),
        (Self::Poison, 1),
        (Self::Hang, 1),
        (Self::BadCanary, 1),
    ];

    pub fn any(rng: &mut Rng) -> Self {
        let all = Self::WEIGHTS.into_iter().flat_map(|(fault, weight)| std::iter::repeat_n(fault, weight));
        rng.choice(Vec::from_iter(all)).expect("there are faults")
    }
}

pub struct Injector<'a> {
    pub cluster: &'a Arc<Cluster>,
    pub fleet: &'a Rc<Fleet>,
    pub user: &'a User<'a>,
    pub rng: Rng,
}

impl Injector<'_> {
    pub async fn inject(&mut self, fault: Fault) {
        let Self { cluster, fleet, user, .. } = *self;
        let (network, worker) = (&cluster.network, &self.pick(fleet.hosts(WORKER)));
        let (brief, any_length) = (millis(&mut self.rng, BRIEF), millis(&mut self.rng, ANY_LENGTH));
        // So that the fault meets work that is under way.
        user.hurry();
        sleep(millis(&mut self.rng, 0..500)).await;
        tracing::info!(?fault, worker);
        match fault {
            Fault::Kill => self.kill(worker, brief).await,
            Fault::CrashAfterWrite => {
                *cluster.writes_until_crash.lock() = Some(self.rng.usize(1..10));
                sleep(brief).await;
                fleet.start_all();
            }
            Fault::Terminate => self.restart(worker, brief).await,
            Fault::RollingRestart => {
                for host in fleet.hosts("") {
                    self.restart(&host, brief / 4).await;
                    sleep(brief / 2).await;
                }
            }
            Fault::ScaleOut => fleet.start(&fleet.add_host(WORKER)),
            Fault::Upgrade => fleet.upgrade(worker),
            Fault::HeldWrites => {
                let (ending, hold) = (self.rng.u8(..3), network.impair(Some(worker), &[HeldWrites], any_length));
                join!(hold, async {
                    sleep(brief / 2).await;
                    match ending {
                        0 => self.drain(worker, any_length).await,
                        1 => self.kill(worker, any_length).await,
                        _ => fleet.upgrade(worker),
                    }
                });
            }
            Fault::Partition => {
                let how: fn(_) -> _ = if self.rng.bool() { Cut } else { Stall };
                let routes = self.pick([&[Grpc][..], &[Controllers, Membership], &[Controllers, Membership, Grpc]]);
                network.impair(Some(worker), &Vec::from_iter(routes.iter().copied().map(how)), any_length).await;
            }
            Fault::MembershipStalls => {
                let (timer, stalls) = (Timers::default().permit(), [Stall(Membership), Stall(Grpc)]);
                join!(network.impair(Some(worker), &stalls, timer + brief), async {
                    sleep(timer - brief / 2).await;
                    user.hurry();
                });
            }
            Fault::LeaderFails => {
                let leader = &self.leader();
                match self.rng.u8(..3) {
                    0 => self.kill(leader, any_length).await,
                    1 => self.restart(leader, brief).await,
                    _ => network.impair(Some(leader), &[Stall(Membership), Stall(Grpc)], any_length).await,
                }
            }
            Fault::HostDies => {
                let leader = &self.leader();
                let silence = [Stall(Controllers), Stall(Membership), Stall(Grpc)];
                let die = async |host: &str| {
                    join!(network.impair(Some(host), &silence, any_length + brief), async {
                        sleep(any_length).await;
                        self.kill(host, brief).await;
                    })
                };
                join!(die(leader), die(worker));
            }
            Fault::Takeover => self.hand_back_and_take_over(any_length).await,
            Fault::ServerLosesEtcd => self.lose_etcd(worker).await,
            Fault::SlowLists => self.slow_lists(worker).await,
            Fault::Undecryptable => {
                let (outage, hosts) = ([FailingLists(self.pick(["secrets", "configmaps"]))], fleet.hosts(""));
                join!(
                    network.impair(None, &outage, any_length + brief),
                    futures::future::join_all(hosts.iter().map(|host| self.kill(host, brief)))
                );
            }
            Fault::CoordinatorsDown => {
                futures::future::join_all(fleet.hosts(COORDINATOR).iter().map(|it| self.kill(it, any_length))).await;
            }
            Fault::ApiServerRestart => {
                network.impair(None, &NO_API_SERVER, any_length / 2).await;
                cluster.server.compact();
            }
            Fault::LaggingCache => {
                let resource = Some(self.pick(["pods", "pods", "replicasets", "statefulsets", "jobs"]));
                cluster.server.set_cache_lag(resource, brief / 2);
                self.drain(worker, brief).await;
                cluster.server.set_cache_lag(resource, cluster.scenario.cache_lag);
            }
            Fault::Unlistable => {
                let how: fn(_) -> _ = if self.rng.bool() { FailingLists } else { HeldLists };
                let resource = if self.rng.bool() { self.pick(WATCHED) } else { self.pick(["namespaces", "nodes"]) };
                let (impairment, host) = ([how(resource)], self.pick(fleet.hosts(WORKER)));
                let (host, is_killed) = (self.rng.bool().then_some(&*host), self.rng.bool());
                join!(network.impair(host, &impairment, any_length), async {
                    if is_killed {
                        self.kill(worker, brief).await
                    } else {
                        self.drain(worker, brief).await
                    }
                    user.hurry();
                });
            }
            Fault::LaggingWatches => {
                let stalls = [StalledWatches("pods"), StalledWatches(self.pick(WATCHED))];
                network.impair(Some(worker), &stalls[self.rng.usize(..2)..], any_length).await;
            }
            Fault::Compaction => {
                let (stalls, instant) = (WATCHED.map(StalledWatches), Duration::from_millis(10));
                join!(network.impair(Some(worker), &stalls, brief + instant), async {
                    sleep(brief).await;
                    cluster.server.compact();
                    user.hurry();
                    network.impair(Some(worker), &[Cut(Controllers)], instant).await;
                });
            }
            Fault::Restore => self.restore(worker).await,
            Fault::Errors => {
                let errors = self.pick([&[Errors(429)][..], &[Errors(500), LostReplies], &[LostReplies]]);
                network.impair(None, errors, any_length / 2).await;
            }
            Fault::UrlLimit => network.impair(None, &[UrlLimit(self.rng.usize(100..400))], any_length).await,
            Fault::FleetObjectDeleted => {
                let own = |resource, name| format!("{}/{name}", collection(resource, FLEET_NAMESPACE));
                let policy = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/shoal-fence".to_owned();
                let paths =
                    [own("leases", PLAN), own("secrets", "shoal-ca"), own("secrets", "shoal-worker-tls"), policy];
                cluster.write(Method::DELETE, &self.pick(paths), Value::Null);
                self.kill(worker, brief).await;
            }
            Fault::DependencyFails => {
                let resource = self.pick(["secrets", "secrets", "configmaps", "validatingadmissionpolicies"]);
                let outage = [self.pick([FleetObjectsFail, FleetObjectsHang, FleetWritesFail])(resource)];
                if self.rng.bool() {
                    let secret = self.pick(["shoal-ca", "shoal-worker-tls"]);
                    let path = format!("{}/{secret}", collection("secrets", FLEET_NAMESPACE));
                    cluster.write(Method::DELETE, &path, Value::Null);
                }
                let leader = &self.leader();
                join!(
                    network.impair(None, &outage, any_length + brief),
                    self.kill(leader, brief),
                    self.kill(worker, brief / 2)
                );
            }
            Fault::FalseLabels => user.tamper_with_labels(|rng| Some(rng.u8(..).to_string())),
            Fault::RemovedLabels => user.tamper_with_labels(|_| None),
            Fault::Drain => self.drain(worker, brief).await,
            Fault::Rebalance => {
                fleet.administer(async |mut admin| admin.rebalance(RebalanceRequest::default()).await).await
            }
            Fault::Poison => self.poison().await,
            Fault::Hang => self.hang().await,
            Fault::BadCanary => {
                let canary = fleet.add_host(CANARY);
                fleet.start(&canary);
                sleep(any_length).await;
                user.hurry();
                self.kill(&canary, brief).await;
            }
            Fault::Split => {
                let namespace = NamespaceName { name: user.any_namespace().unwrap_or_default() };
                fleet.administer(async |mut admin| admin.split(namespace.clone()).await).await;
                if self.rng.bool() {
                    sleep(any_length / 2).await;
                    user.hurry();
                    fleet.administer(async |mut admin| admin.merge(namespace).await).await;
                }
            }
        }
    }

    pub fn leader(&mut self) -> String {
        self.fleet.leader().unwrap_or_else(|| self.pick(self.fleet.hosts(COORDINATOR)))
    }

    async fn kill(&self, host: &str, downtime: Duration) {
        self.fleet.kill(host);
        sleep(downtime).await;
        self.fleet.start(host);
    }

    async fn restart(&self, host: &str, downtime: Duration) {
        self.fleet.terminate(host).await;
        sleep(downtime).await;
        self.fleet.start(host);
    }

    async fn drain(&self, worker: &str, time: Duration) {
        let name = WorkerName { name: worker.to_owned() };
        self.fleet.administer(async |mut admin| admin.drain(name.clone()).await).await;
        sleep(time).await;
        self.user.hurry();
        self.fleet.administer(async |mut admin| admin.undrain(name).await).await;
    }

    async fn restore(&mut self, worker: &str) {
        let Self { cluster, user, .. } = *self;
        let owner = user.any_namespace().and_then(|namespace| user.create_owner(&namespace));
        sleep(millis(&mut self.rng, 0..1000)).await;
        let (snapshot, known) = (cluster.server.snapshot(), cluster.checker.lock().snapshot());
        owner.inspect(|owner| user.delete("secrets", owner, "propagationPolicy=Background"));
        // The youngest snapshots are newer than the last renewal of the Lease that a worker has read.
        let age = millis(&mut self.rng, 200..6000);
        if self.rng.u8(..3) == 0 {
            self.drain(worker, age).await
        } else {
            sleep(age).await
        }

        let (downtime, bump) = (millis(&mut self.rng, RESTORE), self.pick([0, 1_000_000]));
        cluster.network.impair(None, &NO_API_SERVER, downtime).await;
        tracing::info!(bump, "restoring etcd");
        cluster.server.restore(&snapshot, bump);
        cluster.checker.lock().restore(known);
        kubelet::resync(cluster);
        // An owner that no cache shows yet must not be taken for deleted.
        cluster.network.impair(None, &[FailingLists("secrets")], Duration::from_secs(20)).await;
    }

    pub fn pick<T>(&mut self, choices: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>) -> T {
        self.rng.choice(choices).expect("there is a choice")
    }
}
