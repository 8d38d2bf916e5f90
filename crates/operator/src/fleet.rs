//! One worker of an operator's fleet.

use std::{collections::BTreeSet, fmt::Display, sync::Arc, time::Duration};

use futures::TryFuture;
use kube::runtime::controller::Action;
use shoal_api::{Directory, root_cause};
use shoal_runtime::{Client, ClientOptions, Engine, EngineOptions, Health, Permission, Registration, ops};
use shoal_sharding::{Timers, handoff::Profile};
use shoal_worker::{EngineThread, Worker};
use tokio::{
    runtime::Handle,
    signal::unix::{SignalKind, signal},
    sync::{oneshot, watch},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tower::BoxError;

use crate::{Controller, Options, Watchable, client::Identity, reconciler};

const FIRST_CONTACT: Duration = Duration::from_secs(15);

/// A worker cannot start, or must stop. The message gives the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn of(cause: impl Display) -> Self {
        Self(cause.to_string())
    }
}

/// This process's part in a fleet.
#[must_use]
pub struct Fleet {
    options: Options,
    client: kube::Client,
    /// The connections behind `client`.
    connections: Client,
    permissions: Vec<Permission>,
    controllers: Vec<Registration>,
    written: BTreeSet<String>,
    runtime: Handle,
}

impl Fleet {
    /// Reaches the API server. Reconciles will run on the Tokio runtime that calls this.
    pub async fn connect(options: Options) -> Result<Self, Error> {
        let connections = Client::connect(&client_options(&options)).await.map_err(Error::of)?;
        let plain = connections.kube();
        let identity = tokio::time::timeout(FIRST_CONTACT, Identity::ask(plain.clone(), &options.fleet)).await;
        let identity = identity.map_err(BoxError::from).and_then(|identity| identity);
        let identity =
            identity.map_err(|error| Error(format!("cannot reach the API server: {}", root_cause(&*error))))?;
        Ok(Self {
            client: identity.client(plain),
            connections,
            permissions: identity.permissions,
            controllers: Vec::new(),
            written: BTreeSet::new(),
            runtime: Handle::current(),
            options,
        })
    }

    /// The client that reconciles must write with.
    ///
    /// A write that a reconcile awaits does not start once its shard has left, and is fenced if its kind is
    /// [declared](Controller::writes). One from any other task, even a task that the reconcile spawned, is an ordinary
    /// request.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// Adds a controller, with the three arguments of [`kube::runtime::Controller::run`].
    ///
    /// A reconcile is dropped at its next `await` when its shard leaves. One that panics is retried with a back-off.
    pub fn with<K: Watchable, Data: Send + Sync + 'static, F>(
        mut self,
        mut controller: Controller<K>,
        reconcile: impl Fn(Arc<K>, Arc<Data>) -> F + Send + Sync + 'static,
        error_policy: impl Fn(Arc<K>, &F::Error, Arc<Data>) -> Action + Send + Sync + 'static,
        context: Arc<Data>,
    ) -> Self
    where
        F: TryFuture<Ok = Action, Error: Display> + Send + 'static,
    {
        self.written.append(&mut controller.written);
        let confines = (self.runtime.clone(), self.options.reconcile_timeout);
        self.controllers.push(reconciler::register(controller, reconcile, error_policy, context, confines));
        self
    }

    /// Serves until SIGTERM or SIGINT, and then hands off.
    pub async fn run(self) -> Result<(), Error> {
        self.run_until(async {
            match (signal(SignalKind::terminate()), signal(SignalKind::interrupt())) {
                (Ok(mut terminate), Ok(mut interrupt)) => tokio::select! {
                    _ = terminate.recv() => {}
                    _ = interrupt.recv() => {}
                },
                // The signals then end the process, which the fleet takes for a crash.
                _ => std::future::pending().await,
            }
        })
        .await
    }

    /// Serves until `shutdown`, and then hands off.
    pub async fn run_until(self, shutdown: impl Future<Output = ()> + Send + 'static) -> Result<(), Error> {
        let (dropped, (report, outcome)) = (CancellationToken::new(), oneshot::channel());
        let _stop_when_dropped = dropped.clone().drop_guard();
        let serve = move || {
            let stop = async { dropped.run_until_cancelled(shutdown).await.unwrap_or(()) };
            report.send(shoal_runtime::executor().map_err(Error::of).and_then(|it| it.block_on(self.serve(stop)))).ok();
        };
        std::thread::Builder::new().name("shoal".to_owned()).spawn(serve).map_err(Error::of)?;
        outcome.await.map_err(|_| Error::of("the worker's thread panicked"))?
    }

    async fn serve(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let Self { options, mut permissions, controllers, written, connections, runtime, .. } = self;
        let (lease, deadline) = (options.leader_elect_lease_duration, options.leader_elect_renew_deadline);
        let timers = Timers::new(lease, deadline, options.leader_elect_retry_period);
        let timers = timers.map_err(|error| Error(format!("{error}; correct the --leader-elect-* flags")))?;
        // Connections of its own, which no reconcile's thread drives.
        let (client, health) =
            (Client::connect(&client_options(&options)).await.map_err(Error::of)?, Health::default());
        let thread = EngineThread::start(client_options(&options)).await.map_err(Error::of)?;
        let directory = Directory::new(client.kube(), options.namespace, options.fleet.clone(), timers.permit() / 2);
        let _redials = [(client, Handle::current()), (connections, runtime)].map(|(client, runtime)| {
            AbortOnDropHandle::new(runtime.spawn(client.redial_when_stuck(directory.probe_path(), timers)))
        });
        thread.redial_when_stuck(&directory, timers);
        let engine = EngineOptions { fleet: options.fleet, ..Default::default() };
        let worker = Worker {
            name: options.name.unwrap_or_else(|| format!("{}-{:08x}", directory.fleet(), shoal_seams::rng().u32(..))),
            manager_lease: directory.private_lease(),
            directory,
            timers,
            controllers: watch::Sender::new(
                Engine::start(thread.client.clone(), engine, controllers, health.clone()).into(),
            ),
            executor: thread.executor.clone(),
            weight: options.weight,
            canary: Profile::canary_slots(options.canary_percent.unwrap_or(0), &options.canary_namespaces),
            flags: Default::default(),
            health: health.clone(),
        };
        let _probes = match options.metrics_listen {
            Some(address) => {
                let listener = ops::Listener::bind(address).await.map_err(Error::of)?;
                Some(AbortOnDropHandle::new(tokio::spawn(listener.serve(health.clone()))))
            }
            None => None,
        };
        permissions.extend(worker.permissions());
        let mut stop = std::pin::pin!(stop);
        tokio::select! {
            checked = thread.preflight(permissions, &health) => checked.map_err(Error::of)?,
            () = &mut stop => return Ok(()),
        }
        worker.run_fencing(written.into_iter().collect(), stop).await.map_err(Error::of)
    }
}

fn client_options(options: &Options) -> ClientOptions {
    let (kubeconfig, context) = (options.kubeconfig.clone(), options.context.clone());
    let user_agent = format!("{}/shoal-{}", options.fleet, env!("CARGO_PKG_VERSION"));
    ClientOptions { kubeconfig, context, server: None, user_agent }
}
