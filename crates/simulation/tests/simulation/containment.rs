//! A namespace that kills whichever worker writes in it, and a controller that hangs on one worker.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shoal_api::v1::NamespaceName;
use shoal_runtime::{Context, Controller, ObjectKey, Registration, Scope, kinds::Deployment};
use shoal_seams::Instant;
use shoal_sharding::{Class, Namespaces, Plan};
use tokio::time::sleep;

use crate::{
    cluster::Cluster,
    faults::Injector,
    manifests,
    objects::{collection, stored_plan},
    request::Request,
    trace::Landmark,
};

/// Time for two failovers by the timer, or for a stall.
const LONGEST: Duration = Duration::from_secs(45);

const POLL: Duration = Duration::from_millis(500);

/// What makes workers fail at present.
#[derive(Default)]
pub struct Hazards {
    /// Each poisonous namespace, once for every worker that it has killed.
    deaths: Mutex<Vec<String>>,
    poisonous: Mutex<BTreeSet<String>>,
    hanging_hosts: Mutex<BTreeSet<String>>,
}

impl Hazards {
    /// Kills the sender of a request that touches poison, before that leaves. Says whether it did.
    pub fn kill(&self, request: &Request) -> bool {
        let namespace = request.namespace.as_ref().filter(|it| self.poisonous.lock().contains(*it));
        let Some(namespace) = namespace.filter(|_| request.impersonates && request.changes_the_cluster()) else {
            return false;
        };
        tracing::info!(host = %request.process.host, namespace, "dying of poison");
        self.deaths.lock().push(namespace.clone());
        request.process.kill();
        true
    }
}

/// Has a key for each Deployment, and never finishes it on a host that hangs.
struct Hanger {
    cluster: Arc<Cluster>,
    host: String,
}

pub fn hanger(cluster: &Arc<Cluster>, host: &str) -> Registration {
    let hanger = Hanger { cluster: cluster.clone(), host: host.into() };
    Registration::new(|setup| {
        setup.watch_primary::<Deployment>();
        hanger
    })
}

impl Controller for Hanger {
    const NAME: &'static str = "hanger";
    const ACCOUNT: Option<&'static str> = None;
    const SCOPE: Scope = Scope::Slot(Class::Workload);

    async fn reconcile(&self, _: &ObjectKey, _: &Context) -> shoal_runtime::Result {
        if self.cluster.hazards.hanging_hosts.lock().contains(&self.host) {
            std::future::pending().await
        }
        Ok(())
    }
}

impl Injector<'_> {
    pub async fn poison(&mut self) {
        let (Self { cluster, fleet, user, .. }, hazards) = (&*self, &self.cluster.hazards);
        let Some(namespace) = user.any_namespace() else { return };
        hazards.poisonous.lock().insert(namespace.clone());
        self.deploy(&namespace, "poison");
        let isolated = self.until(|plan| Some(plan.quarantine().isolated()).filter(|it| !it.is_empty())).await;
        hazards.poisonous.lock().remove(&namespace);

        let deaths = hazards.deaths.lock().iter().filter(|it| **it == namespace).count();
        // Split, it is in the slots of every worker, and each slot may kill twice.
        let is_split = stored_plan(&cluster.server).is_some_and(|plan| plan.layout().is_split(&namespace));
        let most = if is_split { 2 * cluster.scenario.workers } else { 2 };
        let is_contained = (2..=most).contains(&deaths) && isolated == Some(Namespaces::from_iter([&namespace]));
        self.conclude(Landmark::PoisonIsolated, is_contained, format!("{namespace} killed {deaths}: {isolated:?}"));
        if cluster.scenario.seed % 2 == 0 {
            fleet.administer(async |mut admin| admin.retry(NamespaceName { name: namespace }).await).await;
        }
    }

    pub async fn hang(&mut self) {
        let (host, hanging) = (self.fleet.busiest_worker(), &self.cluster.hazards.hanging_hosts);
        hanging.lock().insert(host.clone());
        let namespaces = self.cluster.server.list("deployments");
        let namespaces = BTreeSet::from_iter(namespaces.iter().map(|it| it.namespace()));
        // In a split namespace, a few names are needed to meet a given worker.
        for (namespace, index) in namespaces.iter().flat_map(|it| (0..4).map(move |index| (it, index))) {
            self.deploy(namespace, &format!("hang-{index}"));
        }
        let is_relieved = |plan: &Plan| {
            let mut members = plan.members().iter();
            members.any(|(epoch, it)| it.name == host && plan.shards_of(*epoch).is_empty()).then_some(())
        };
        let relieved = self.until(is_relieved).await;
        hanging.lock().remove(&host);
        self.conclude(Landmark::StalledWorkerRelieved, relieved.is_some(), format!("{host} keeps its shards"));
    }

    pub fn deploy(&self, namespace: &str, name: &str) {
        self.cluster.write(http::Method::POST, &collection("deployments", namespace), manifests::deployment(name, 0));
    }

    /// Waits a while for the plan to show something, and meanwhile starts again whatever dies.
    pub async fn until<T>(&self, shown: impl Fn(&Plan) -> Option<T>) -> Option<T> {
        let give_up = Instant::now() + LONGEST;
        while Instant::now() < give_up {
            sleep(POLL).await;
            if let Some(found) = stored_plan(&self.cluster.server).and_then(|plan| shown(&plan)) {
                return Some(found);
            }
            self.fleet.start_all();
        }
        None
    }

    /// Another fault may excuse the fleet. With none, it must do exactly right.
    pub fn conclude(&self, landmark: Landmark, is_reached: bool, otherwise: String) {
        if is_reached {
            self.cluster.trace.lock().landmarks.insert(landmark);
        } else if self.cluster.scenario.faults.len() == 1 {
            self.cluster.judge(Err(otherwise));
        }
    }
}
