//! All that the processes of a run share: the API server, the network, and the record of what they did.

use std::{sync::Arc, time::Duration};

use http::Method;
use parking_lot::Mutex;
use serde_json::Value;
use shoal_apiserver::{ApiServer, Commit, Object};
use shoal_seams::Instant;
use tokio::sync::SetOnce;

use crate::{
    checks::Checker,
    containment::Hazards,
    network::Network,
    request::Request,
    scenario::Scenario,
    trace::{Landmark, Trace},
};

/// The user whose requests come from a process of the fleet.
pub const FLEET_USER: &str = "shoal";

/// Where the fleet keeps its own objects.
pub const FLEET_NAMESPACE: &str = "kube-system";

pub struct Cluster {
    pub scenario: Scenario,
    pub server: ApiServer,
    pub network: Network,
    pub hazards: Hazards,
    pub checker: Mutex<Checker>,
    pub trace: Mutex<Trace>,
    /// How many more of the fleet's writes until the process that makes one is killed.
    pub writes_until_crash: Mutex<Option<usize>>,
    /// The request that the API server is handling.
    arriving: Mutex<Option<Arc<Request>>>,
    last_write: Mutex<Instant>,
    violation: SetOnce<String>,
}

impl Cluster {
    pub fn new(scenario: &Scenario) -> Arc<Self> {
        let server = ApiServer::new();
        server.set_cache_lag(None, scenario.cache_lag);
        let cluster = Arc::new(Self {
            scenario: scenario.clone(),
            checker: Mutex::new(Checker::new(server.clone())),
            server,
            network: Network::default(),
            hazards: Hazards::default(),
            trace: Mutex::default(),
            writes_until_crash: Mutex::new(scenario.crash_after),
            arriving: Mutex::default(),
            last_write: Mutex::new(Instant::now()),
            violation: SetOnce::new(),
        });
        cluster.observe(|cluster, commit| cluster.committed(commit));
        cluster
    }

    /// Shows `observer` each write as it is stored.
    pub fn observe(self: &Arc<Self>, observer: impl Fn(&Arc<Self>, &Commit) + Send + Sync + 'static) {
        let cluster = Arc::downgrade(self);
        self.server.observe(move |commit| cluster.upgrade().iter().for_each(|cluster| observer(cluster, commit)));
    }

    /// A write from outside the fleet. It may lose a race with the fleet, but must be well formed.
    pub fn write(&self, method: Method, path: &str, body: Value) -> Option<Arc<Object>> {
        match self.server.send(method, path, body) {
            Err(status) if ![403, 404, 409].contains(&status.code) => panic!("{path}: {status}"),
            result => result.ok(),
        }
    }

    /// Takes in a request as it leaves its process.
    pub fn sent(&self, request: &Request) {
        if request.changes_the_cluster() {
            *self.last_write.lock() = Instant::now();
        }
        let verdict = self.checker.lock().sent(request);
        self.judge(verdict);
    }

    /// Takes in a write that the API server is about to handle.
    pub fn arrives(&self, request: &Arc<Request>) {
        *self.arriving.lock() = Some(request.clone());
    }

    fn committed(&self, commit: &Commit) {
        let request = self.arriving.lock().clone().filter(|_| commit.sender.user == FLEET_USER);
        self.trace.lock().committed(commit, request.as_deref());
        let verdict = self.checker.lock().committed(commit, request.as_deref());
        self.judge(verdict);

        let mut countdown = self.writes_until_crash.lock();
        if let Some((request, left)) = request.zip(*countdown) {
            *countdown = left.checked_sub(1).filter(|left| *left > 0);
            if countdown.is_none() {
                tracing::info!(host = %request.process.host, "crashing after a write");
                self.trace.lock().landmarks.insert(Landmark::CrashAfterWrite);
                request.process.kill();
            }
        }
    }

    /// For how long the fleet has sent no write, other than of Events and its own objects.
    pub fn quiet_for(&self) -> Duration {
        self.last_write.lock().elapsed()
    }

    /// From now on, the fleet has no cause to write.
    pub fn settled(&self) {
        tracing::info!("settled");
        *self.writes_until_crash.lock() = None;
        self.checker.lock().is_settled = true;
        self.trace.lock().settled();
    }

    /// Ends the run if a promise was broken.
    pub fn judge(&self, verdict: Result<(), String>) {
        if let Err(violation) = verdict {
            tracing::error!("{violation}");
            self.violation.set(format!("at {:.3}: {violation}", shoal_seams::now())).ok();
        }
    }

    /// The first promise to be broken.
    pub async fn violation(&self) -> String {
        self.violation.wait().await.clone()
    }
}
