//! An API server that loses its etcd, and lists that take longer than the fleet's patience with unserved shards.

use std::time::Duration;

use shoal_sharding::Timers;
use tokio::{join, time::sleep};

use crate::{faults::Injector, network::Impairment, scenario::millis, stock, trace::Landmark};

/// More than the minute after which the fleet gives up the Lease, and less than it then stays away.
const SLOW_LIST: Duration = Duration::from_secs(80);

impl Injector<'_> {
    pub async fn lose_etcd(&mut self, worker: &str) {
        let Self { cluster, fleet, user, .. } = *self;
        let hosts = match self.rng.u8(..3) {
            0 => vec![worker.to_owned()],
            1 => vec![worker.to_owned(), self.leader()],
            _ => fleet.hosts(""),
        };
        // A load balancer may take a while to notice.
        let unnoticed = if self.rng.bool() { millis(&mut self.rng, 0..12_000) } else { Duration::ZERO };
        hosts.iter().for_each(|host| cluster.network.strand(host, unnoticed));
        sleep(unnoticed + Timers::default().permit()).await;

        // Only a worker that has left both of its connections can see a Deployment, and write its status.
        let Some(namespace) = user.any_namespace() else { return };
        self.deploy(&namespace, "after-etcd");
        let is_served = || {
            let deployment = cluster.server.get("deployments", &namespace, "after-etcd");
            deployment.is_none_or(|it| it["status"]["observedGeneration"].is_number()) && fleet.check_serving().is_ok()
        };
        let served = self.until(|_| is_served().then_some(())).await;
        self.conclude(Landmark::StrandedConnectionsLeft, served.is_some(), format!("{hosts:?} are still stranded"));
    }

    pub async fn slow_lists(&mut self, worker: &str) {
        let Self { cluster, fleet, .. } = *self;
        let slow = [Impairment::SlowLists(self.pick(["pods", "pods", "replicasets", "services"]))];
        let (_, holder) = join!(cluster.network.impair(None, &slow, SLOW_LIST), async {
            fleet.kill(worker);
            sleep(SLOW_LIST).await;
            stock::holder(cluster)
        });
        fleet.start(worker);
        self.conclude(Landmark::SlowListsAwaited, holder == stock::FLEET, format!("{slow:?}: the Lease is {holder:?}"));
    }
}
