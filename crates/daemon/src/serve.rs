//! The long-running commands: a coordinator, a worker, or both.
//!
//! Whatever can be wrong with the command line is found before the first request to the API server.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Error, Result, anyhow, ensure};
use shoal_api::{Directory, LeaderAddress, MANAGER_NAMESPACE};
use shoal_coordinator::Coordinator;
use shoal_runtime::{Client, ClientOptions, Health, Permission, ops};
use shoal_sharding::{Plan, Timers, handoff::Profile};
use shoal_worker::{EngineThread, Worker};
use tokio::{
    net::{TcpListener, UdpSocket},
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    controller_set::ControllerSetBuilder,
    flags::{Advertised, CoordinatorFlags, FleetFlags, ProcessFlags, ShardBy, WorkerFlags},
    observe::{self, Release},
    secure::{self, Pages, SecurePort},
};

/// The server takes what precedes the slash as the field manager of our writes. Tools such as Argo CD key on stock's.
const USER_AGENT: &str = concat!("kube-controller-manager/shoal-", env!("CARGO_PKG_VERSION"));

/// What a coordinator and a worker in one process share.
struct Process {
    name: String,
    timers: Timers,
    client: Client,
    directory: Directory,
    health: Health,
    release: Release,
}

/// `shoal standalone` takes stock's place, and so its port. A worker or a shadow opens none unless it is asked to.
pub fn default_secure_port(replaces_stock: bool) -> u16 {
    if replaces_stock { secure::STOCK_PORT } else { 0 }
}

pub async fn run(
    fleet: &FleetFlags,
    flags: ProcessFlags,
    coordinator: Option<CoordinatorFlags>,
    worker: Option<WorkerFlags>,
) -> Result<()> {
    let stop = stop_on_signal()?;
    let options = ClientOptions { user_agent: USER_AGENT.into(), ..fleet.client_options() };
    let (timers, client) = (flags.timers()?, Client::connect(&options).await?);
    // A call that hangs must leave time for another before the timer runs out.
    let directory = fleet.directory(&client, timers.permit() / 2);
    let directory = if flags.shadow { directory.into_shadow() } else { directory };
    ensure!(
        !flags.shadow || directory.namespace() != MANAGER_NAMESPACE,
        "a shadow writes in its own namespace, so give it one with --namespace"
    );
    let (health, release) = (Health::default(), Release::default());
    let process = Process { name: flags.name(), timers, client, directory, health, release };

    observe::identify(&process.directory, &process.name, coordinator.is_some(), worker.is_some());
    let traces = worker.as_ref().map(|flags| flags.observe.start(&process.directory, &process.name)).transpose()?;
    let Process { client, directory, health, release, .. } = &process;
    let _redial =
        AbortOnDropHandle::new(tokio::spawn(client.clone().redial_when_stuck(directory.probe_path(), timers)));
    let builder = match &worker {
        Some(flags) => {
            let thread = EngineThread::start(options).await?;
            thread.redial_when_stuck(directory, timers);
            Some(ControllerSetBuilder::new(thread, directory, health, fleet, flags)?)
        }
        None => None,
    };
    let default_port = default_secure_port(coordinator.is_some() && !flags.shadow);
    let secure = match &worker {
        Some(flags) => {
            let pages = Pages::new(flags.values.clone(), release.clone());
            SecurePort::bind(&flags.secure, default_port, health.clone(), pages).await?
        }
        None => None,
    };
    let _secure = secure.map(|port| AbortOnDropHandle::new(tokio::spawn(port.serve())));
    let coordinator = match coordinator {
        Some(flags) => Some(process.coordinator(flags).await?),
        None => None,
    };
    let _probes = match flags.metrics_listen {
        Some(address) => {
            let serve = ops::Listener::bind(address).await?.serve(process.health.clone());
            Some(AbortOnDropHandle::new(tokio::spawn(serve)))
        }
        None => None,
    };

    tracing::info!(name = process.name, version = env!("CARGO_PKG_VERSION"), "starting");
    let needed: Vec<_> = coordinator.iter().flat_map(|(coordinator, _)| coordinator.permissions()).collect();
    let preflight = async {
        match worker.zip(builder) {
            Some((flags, builder)) => Ok(Some((process.worker(flags, &builder, needed).await?, builder))),
            None => client.preflight(&needed, health).await.map(|()| None).map_err(Error::from),
        }
    };
    let Some(worker) = stop.run_until_cancelled(preflight).await.transpose()? else { return Ok(()) };
    if flags.shadow {
        rule_out_a_real_fleet(&process.directory).await?;
    }

    // The coordinator outlives the worker, whose handoff may need it. If either fails, the other stops in good order.
    let worker_done = CancellationToken::new();
    let work = async {
        let _done = worker_done.drop_guard_ref();
        let Some((worker, builder)) = &worker else {
            stop.cancelled().await;
            return Ok(());
        };
        let successor = async |servers| {
            let former = worker.controllers.borrow().made_for;
            builder.next(servers, former).await.map_err(|error| error.to_string())
        };
        worker.run(successor, stop.cancelled()).await
    };
    let coordinate = async {
        let Some((coordinator, listener)) = coordinator else { return Ok(()) };
        let _stop = stop.drop_guard_ref();
        coordinator.run(listener, worker_done.cancelled()).await
    };
    let (worked, coordinated) = tokio::join!(work, coordinate);
    if let Some(traces) = traces.flatten() {
        traces.flush().await;
    }
    coordinated?;
    Ok(worked?)
}

/// A shadow that came to lead a real fleet would refuse all of its workers.
async fn rule_out_a_real_fleet(directory: &Directory) -> Result<()> {
    let stored = match directory.read_plan().await? {
        None => directory.read_former_plan().await.unwrap_or_default(),
        stored => stored,
    };
    let plan = stored.and_then(|stored| stored.plan.ok());
    ensure!(
        plan.iter().flat_map(Plan::manager_leases).all(|lease| lease == directory.private_lease()),
        "fleet {} in namespace {} is no shadow: give the shadow another --namespace",
        directory.fleet(),
        directory.namespace()
    );
    Ok(())
}

/// Cancelled by SIGTERM or SIGINT. A second signal ends the process at once.
pub fn stop_on_signal() -> Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let stopping = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if stopping.is_cancelled() {
                std::process::exit(1);
            }
            stopping.cancel();
        }
    });
    Ok(stop)
}

impl Process {
    /// Waits for the API server, and makes sure that it allows what the worker needs and what is `needed` besides.
    async fn worker(
        &self,
        flags: WorkerFlags,
        builder: &ControllerSetBuilder,
        mut needed: Vec<Permission>,
    ) -> Result<Worker> {
        let manager_lease = flags.manager_lease(&self.directory);
        needed.extend(shoal_worker::permissions(&self.directory, &manager_lease));
        let version = self.client.await_version(&self.health).await?;
        let controllers = watch::Sender::new(builder.first(version, &needed).await?);
        observe::show_controllers(controllers.subscribe(), &self.health);
        self.release.follow(controllers.subscribe(), flags.settings.feature_flags);
        Ok(Worker {
            name: self.name.clone(),
            directory: self.directory.clone(),
            manager_lease,
            timers: self.timers,
            controllers,
            executor: builder.thread.executor.clone(),
            weight: flags.weight,
            canary: Profile::canary_slots(flags.canary_percent.unwrap_or(0), &flags.canary_namespaces),
            flags: flags.given,
            health: self.health.clone(),
        })
    }

    async fn coordinator(&self, flags: CoordinatorFlags) -> Result<(Coordinator, TcpListener)> {
        let listener = TcpListener::bind(flags.listen).await.map_err(|error| {
            anyhow!("cannot listen on {}: {error}; free that address, or choose another with --listen", flags.listen)
        })?;
        let bound = listener.local_addr()?;
        let address = match &flags.advertise_address {
            Some(Advertised { host, port }) => format!("{host}:{}", port.unwrap_or(bound.port())),
            None if bound.ip().is_unspecified() => {
                let outward = match outward_address(self.client.server().host().unwrap_or_default(), bound).await {
                    // The API server, or a proxy for it, is on this machine. No other could reach us at that address.
                    Some(local) if local.ip().is_loopback() => named_address(&host_name(), bound).await.or(Some(local)),
                    outward => outward,
                };
                outward.context("cannot tell this machine's address; give it with --advertise-address")?.to_string()
            }
            None => bound.to_string(),
        };
        let coordinator = Coordinator {
            client: self.client.clone(),
            directory: self.directory.clone(),
            identity: LeaderAddress { name: self.name.clone(), address },
            timers: self.timers,
            certificate_lifetime: flags.certificate_lifetime,
            fencing: flags.fencing(),
            standby: flags.standby,
            shard_by_object: flags.shard_by == ShardBy::Object,
            split_above: flags.split_above,
            health: self.health.clone(),
        };
        Ok((coordinator, listener))
    }
}

/// A wildcard address, narrowed to the one from which this machine reaches the API server.
async fn outward_address(api_server: &str, bound: SocketAddr) -> Option<SocketAddr> {
    let host = api_server.trim_matches(['[', ']']);
    let server = tokio::net::lookup_host((host, 443)).await.ok()?.find(|server| server.is_ipv4() || bound.is_ipv6())?;
    let any: SocketAddr =
        if server.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() };
    // Connecting a UDP socket only picks a route. Nothing is sent.
    let socket = UdpSocket::bind(any).await.ok()?;
    socket.connect(server).await.ok()?;
    Some(SocketAddr::new(socket.local_addr().ok()?.ip(), bound.port()))
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A wildcard address, narrowed to one of this machine's that `host` stands for, other than loopback.
async fn named_address(host: &str, bound: SocketAddr) -> Option<SocketAddr> {
    let is_ours = |address: &SocketAddr| std::net::UdpSocket::bind((address.ip(), 0)).is_ok();
    let addresses = tokio::net::lookup_host((host, bound.port())).await.ok()?;
    addresses.filter(|address| !address.ip().is_loopback() && (address.is_ipv4() || bound.is_ipv6())).find(is_ours)
}

#[tokio::test]
async fn a_name_for_loopback_or_for_another_machine_is_not_advertised() {
    for host in ["127.0.1.1", "192.0.2.1"] {
        assert_eq!(named_address(host, (Ipv4Addr::UNSPECIFIED, 7443).into()).await, None);
    }
}

#[tokio::test]
async fn a_wildcard_becomes_the_address_that_leads_to_the_api_server() {
    let outward = outward_address("127.0.0.1", (Ipv4Addr::UNSPECIFIED, 7443).into()).await;
    assert_eq!(outward, Some((Ipv4Addr::LOCALHOST, 7443).into()));
}
