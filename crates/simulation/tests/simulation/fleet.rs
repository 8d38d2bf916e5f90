//! Starts and stops the real coordinators and workers, each put together as the `shoal` binary does it.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::Rc,
    sync::{Arc, LazyLock},
    time::Duration,
};

use shoal_api::{Audience, Directory, LeaderAddress, v1::admin_client::AdminClient};
use shoal_controllers::Settings;
use shoal_coordinator::{Coordinator, STOCK_LEASE};
use shoal_runtime::{Client, Engine, EngineOptions, Health};
use shoal_sharding::{FleetName, ShardSet, Slot, Timers, handoff::Profile};
use shoal_worker::{ControllerSet, Worker};
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
};
use tokio_util::sync::CancellationToken;
use tonic::{Status, transport::Channel};
use tracing::Instrument;

use crate::{
    cluster::{Cluster, FLEET_NAMESPACE},
    containment, grpc,
    network::{Process, Route},
    objects::stored_plan,
    scenario::Scenario,
    transport,
};

const CONTROLLERS: [&str; 7] =
    ["deployment", "replicaset", "statefulset", "job", "garbage-collector", "namespace", "endpointslice"];

static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::default);

pub const COORDINATOR: &str = "coordinator";
pub const WORKER: &str = "worker";
pub const CANARY: &str = "worker-canary";

pub struct Fleet {
    cluster: Arc<Cluster>,
    /// Each host, with the process that was last started on it.
    hosts: RefCell<BTreeMap<String, Option<Rc<Running>>>>,
}

struct Running {
    process: Process,
    sigterm: CancellationToken,
    /// Has a worker replace its controllers, as for another version of Kubernetes.
    upgrade: Notify,
    /// A worker's present controllers.
    controllers: RefCell<Option<watch::Receiver<ControllerSet>>>,
}

impl Fleet {
    pub fn new(cluster: &Arc<Cluster>, scenario: &Scenario) -> Self {
        let fleet = Self { cluster: cluster.clone(), hosts: RefCell::default() };
        for (role, count) in [(COORDINATOR, scenario.coordinators), (WORKER, scenario.workers)] {
            (0..count).for_each(|_| drop(fleet.add_host(role)));
        }
        fleet
    }

    pub fn add_host(&self, role: &str) -> String {
        let host = format!("{role}-{}", self.hosts(role).len());
        self.hosts.borrow_mut().insert(host.clone(), None);
        host
    }

    pub fn hosts(&self, role: &str) -> Vec<String> {
        self.hosts.borrow().keys().filter(|host| host.starts_with(role)).cloned().collect()
    }

    pub fn start_all(self: &Rc<Self>) {
        self.hosts("").iter().for_each(|host| self.start(host));
    }

    /// Starts a process on `host`, unless one runs there.
    pub fn start(self: &Rc<Self>, host: &str) {
        if self.running(host).is_some() {
            return;
        }
        tracing::info!(host, "starting");
        let (sigterm, upgrade, controllers) = Default::default();
        let running = Rc::new(Running { process: Process::new(host), sigterm, upgrade, controllers });
        self.hosts.borrow_mut().insert(host.to_owned(), Some(running.clone()));
        let fleet = self.clone();
        let life = async move {
            let Process { host, ended } = &running.process;
            let main = async {
                if host.starts_with(WORKER) { fleet.work(&running).await } else { fleet.coordinate(&running).await }
            };
            let exit = ended.run_until_cancelled(main).await;
            running.process.kill();
            running.controllers.take();
            fleet.cluster.judge(exit.unwrap_or(Ok(())).map_err(|error| format!("{host} has exited: {error}")));
        };
        tokio::task::spawn_local(life.instrument(tracing::info_span!("process", host)));
    }

    pub fn kill(&self, host: &str) {
        tracing::info!(host, "SIGKILL");
        self.running(host).inspect(|running| running.process.kill());
    }

    /// Returns once the process has exited.
    pub async fn terminate(&self, host: &str) {
        tracing::info!(host, "SIGTERM");
        if let Some(running) = self.running(host) {
            running.sigterm.cancel();
            running.process.ended.cancelled().await;
        }
    }

    pub fn upgrade(&self, host: &str) {
        self.running(host).inspect(|running| running.upgrade.notify_one());
    }

    /// The host that is named in the coordinator Lease.
    pub fn leader(&self) -> Option<String> {
        let lease = self.cluster.server.get("leases", FLEET_NAMESPACE, "shoal-coordinator")?;
        Some(lease["spec"]["holderIdentity"].as_str()?.split_once('@')?.0.to_owned())
    }

    /// The worker that serves the home slots of the most namespaces.
    pub fn busiest_worker(&self) -> String {
        let homes = Vec::from_iter(self.cluster.server.list("namespaces").iter().map(|it| Slot::home(it.name())));
        let load = |host: &String| {
            let serving = self.serving(host);
            homes.iter().filter(|home| serving.contains(**home)).count()
        };
        self.hosts(WORKER).into_iter().max_by_key(load).expect("every scenario has workers")
    }

    /// Fails unless every slot is served by the worker that the plan names, and the plan is at rest.
    pub fn check_serving(&self) -> Result<(), String> {
        let served = self.hosts(WORKER).iter().fold(ShardSet::EMPTY, |all, host| all | self.serving(host));
        let unserved = (ShardSet::all_slots() - served).len();
        if unserved > 0 {
            return Err(format!("{unserved} slots are unserved"));
        }
        let plan = stored_plan(&self.cluster.server).ok_or("there is no plan")?;
        let is_served =
            |(epoch, member): (_, &shoal_sharding::Member)| plan.shards_of(epoch) == self.serving(&member.name);
        let is_at_rest = (plan.moving() | plan.waiting()).is_empty()
            && plan.splits().pending().is_empty()
            && plan.splits().relabelling().is_empty()
            && plan.quarantine().isolated().is_empty()
            && plan.members().iter().map(|(epoch, member)| (*epoch, member)).all(is_served);
        if is_at_rest { Ok(()) } else { Err(format!("the plan is not at rest: {}", plan.encode())) }
    }

    /// Calls the leader as an admin command does. That may well fail while faults strike.
    pub async fn administer<T>(&self, call: impl AsyncFnOnce(AdminClient<Channel>) -> Result<T, Status>) {
        let (_, directory) = self.connect(&Process::new("admin"));
        let outcome = match directory.dial(Audience::Admin).await {
            Ok(channel) => call(AdminClient::new(channel)).await.map(drop).map_err(|status| status.to_string()),
            Err(error) => Err(error.to_string()),
        };
        tracing::info!(?outcome, "an admin command has ended");
    }

    fn running(&self, host: &str) -> Option<Rc<Running>> {
        self.hosts.borrow().get(host)?.clone().filter(|running| !running.process.ended.is_cancelled())
    }

    fn serving(&self, host: &str) -> ShardSet {
        let controllers = self.running(host).and_then(|running| running.controllers.borrow().clone());
        controllers.map_or(ShardSet::EMPTY, |it| it.borrow().engine.status().borrow().serving)
    }

    fn connect(&self, process: &Process) -> (Client, Directory) {
        let client = transport::client(&self.cluster, process, Route::Membership);
        let timeout = Timers::default().permit() / 2;
        let directory = Directory::new(client.kube(), FLEET_NAMESPACE.into(), FleetName::default(), timeout);
        (client, directory.with_connector(grpc::connector(&self.cluster, process)))
    }

    async fn coordinate(&self, Running { process, sigterm, .. }: &Running) -> Result<(), String> {
        let (scenario, (client, directory)) = (&self.cluster.scenario, self.connect(process));
        let redial = client.clone().redial_when_stuck(directory.probe_path(), Timers::default());
        let coordinator = Coordinator {
            client,
            directory,
            identity: LeaderAddress { name: process.host.to_string(), address: format!("{}:7443", process.host) },
            timers: Timers::default(),
            certificate_lifetime: Duration::from_hours(24),
            fencing: scenario.fencing,
            standby: false,
            shard_by_object: scenario.shard_by_object,
            split_above: scenario.split_above,
            health: Health::default(),
        };
        let incoming = grpc::listen(&self.cluster.network, process);
        tokio::select! {
            exit = coordinator.run_on(incoming, sigterm.cancelled()) => exit.map_err(|error| error.to_string()),
            never = redial => match never {},
        }
    }

    async fn work(&self, Running { process, sigterm, upgrade, controllers }: &Running) -> Result<(), String> {
        let (client, health) = (transport::client(&self.cluster, process, Route::Controllers), Health::default());
        let options = EngineOptions { label_objects: self.cluster.scenario.label_objects, ..Default::default() };
        let build = || {
            let selected = shoal_controllers::select(&CONTROLLERS.map(String::from), &SETTINGS);
            let mut selected = selected.expect("these controllers need no flags");
            selected.push(containment::hanger(&self.cluster, &process.host));
            ControllerSet::from(Engine::start(client.clone(), options.clone(), selected, health.clone()))
        };
        let (membership, directory) = self.connect(process);
        let [first, second] =
            [membership, client.clone()].map(|it| it.redial_when_stuck(directory.probe_path(), Timers::default()));
        let worker = Worker {
            name: process.host.to_string(),
            directory,
            manager_lease: STOCK_LEASE.into(),
            timers: Timers::default(),
            controllers: watch::Sender::new(build()),
            executor: Handle::current(),
            weight: 1,
            canary: Profile::canary_slots(if process.host.starts_with(CANARY) { 25 } else { 0 }, &[]),
            flags: BTreeMap::new(),
            health: health.clone(),
        };
        controllers.replace(Some(worker.controllers.subscribe()));
        let successor = async |_| {
            upgrade.notified().await;
            Ok(Some(build()))
        };
        let exit = tokio::select! {
            exit = worker.run(successor, sigterm.cancelled()) => exit,
            never = first => match never {},
            never = second => match never {},
        };
        match exit {
            // A leader that cannot store a plan keeps the name of a dead worker. The next process tries again.
            Ok(()) | Err(shoal_worker::Error::Refused(_)) => Ok(()),
            Err(error) => Err(error.to_string()),
        }
    }
}
