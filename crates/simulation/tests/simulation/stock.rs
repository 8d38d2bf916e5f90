//! A stand-in for kube-controller-manager that runs no controller. It competes for the manager Lease, tells the checker
//! for how long the real one would act, and replaces one pod at the last moment.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::Method;
use serde_json::json;
use shoal_api::ORDERS_KEY;
use shoal_apiserver::Object;
use shoal_coordinator::STOCK_LEASE;
use shoal_seams::{Instant, Rng};
use shoal_sharding::{LeaseOrder, Orders};
use tokio::{join, time::sleep};

use crate::{
    cluster::{Cluster, FLEET_NAMESPACE},
    faults::Injector,
    network::Impairment::StalledWatches,
    objects::{PLAN, collection, controller, count, find_owner, is_active, path, text},
    trace::Landmark,
    user::User,
};

/// The fleet's name in the manager Lease.
pub const FLEET: &str = "shoal:kube-system/shoal-plan";
const STOCK: &str = "stock";

/// Stock's defaults.
const LEASE_SECONDS: u64 = 15;
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(2);

fn lease(cluster: &Cluster) -> Option<Arc<Object>> {
    cluster.server.get("leases", FLEET_NAMESPACE, STOCK_LEASE)
}

pub fn holder(cluster: &Cluster) -> String {
    lease(cluster).map(|lease| text(&lease["spec"]["holderIdentity"]).to_owned()).unwrap_or_default()
}

/// Takes the Lease once it is free or has expired, and renews it until somebody else is named there.
async fn compete(cluster: &Cluster) -> Infallible {
    let (mut seen, mut since, mut has_led) = (lease(cluster), Instant::now(), false);
    loop {
        sleep(RETRY_PERIOD).await;
        let Some(lease) = lease(cluster) else { continue };
        if seen.replace(lease.clone()).is_none_or(|seen| seen["spec"] != lease["spec"]) {
            since = Instant::now();
        }
        let has_expired = since.elapsed() > Duration::from_secs(count(&lease["spec"]["leaseDurationSeconds"]) as u64);
        let holder = text(&lease["spec"]["holderIdentity"]);
        let may_hold = if has_led { holder == STOCK } else { holder.is_empty() || has_expired };
        if may_hold {
            let now = format!("{:.6}", shoal_seams::now());
            let spec = json!({"holderIdentity": STOCK, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now});
            cluster.write(Method::PATCH, &path("leases", &lease), json!({"spec": spec}));
            // Its next renewal begins after one period, and it stops once that has failed until the deadline.
            cluster.checker.lock().stock_acts_until = Some(Instant::now() + RETRY_PERIOD + RENEW_DEADLINE);
            has_led = true;
        }
    }
}

/// Edits the orders as an admin command does, if there is a plan and `order` gives one.
fn give(cluster: &Cluster, order: impl FnOnce(&Orders) -> Option<LeaseOrder>) -> Option<()> {
    let plan = cluster.server.get("leases", FLEET_NAMESPACE, PLAN)?;
    let mut orders: Orders =
        serde_json::from_str(text(&plan["metadata"]["annotations"][ORDERS_KEY])).unwrap_or_default();
    orders.serial += 1;
    orders.lease = Some(order(&orders)?);
    tracing::info!(?orders);
    let annotations = json!({ORDERS_KEY: json!(orders).to_string()});
    cluster.write(Method::PATCH, &path("leases", &plan), json!({"metadata": {"annotations": annotations}})).map(drop)
}

pub fn end_handback(cluster: &Cluster) {
    give(cluster, |orders| orders.hand_back().then_some(LeaseOrder::Takeover(orders.serial)));
}

/// Follows the order of a takeover. The workers see a pod go, but not its replacement until about `lag` after they are
/// active again.
async fn replace_a_pod_unseen(cluster: &Cluster, user: &User<'_>, mut rng: Rng, lag: Duration) -> Option<()> {
    sleep(RENEW_DEADLINE - RETRY_PERIOD).await;
    let mut pods = cluster.server.list("pods");
    pods.retain(|pod| is_active(pod) && controller(pod).is_some_and(|owner| owner["kind"] == "ReplicaSet"));
    let pod = rng.choice(pods)?;
    user.delete("pods", &pod, "gracePeriodSeconds=0");
    sleep(RETRY_PERIOD / 2).await;

    cluster.checker.lock().stock_acts_until.filter(|until| Instant::now() < *until)?;
    let stall = cluster.network.impair(None, &[StalledWatches("pods")], RENEW_DEADLINE + lag);
    join!(stall, async { replace(cluster, &pod) }).1
}

fn replace(cluster: &Cluster, pod: &Object) -> Option<()> {
    let set = find_owner(&cluster.server, pod.namespace(), controller(pod)?).filter(|set| !set.is_terminating())?;
    let mut pods = cluster.server.list("pods");
    pods.retain(|pod| is_active(pod) && controller(pod).is_some_and(|owner| owner["uid"] == set.uid()));
    if pods.len() < count(&set["spec"]["replicas"]) {
        let template = &set["spec"]["template"];
        let metadata = json!({
            "name": format!("{}-{}", set.name(), pod.version()), "labels": template["metadata"]["labels"],
            "ownerReferences": pod["metadata"]["ownerReferences"],
        });
        let replacement = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]});
        cluster.write(Method::POST, &collection("pods", pod.namespace()), replacement);
    }
    Some(())
}

impl Injector<'_> {
    pub async fn hand_back_and_take_over(&mut self, stocks_turn: Duration) {
        let Self { cluster, user, .. } = *self;
        let rng = self.rng.fork();
        let goes_to = async |next: &str| self.until(|_| (holder(cluster) == next).then_some(())).await.is_some();
        let story = async {
            give(cluster, |_| Some(LeaseOrder::Handback));
            let is_handed_back = goes_to(STOCK).await;
            sleep(stocks_turn).await;
            user.hurry();
            end_handback(cluster);
            is_handed_back && join!(goes_to(FLEET), replace_a_pod_unseen(cluster, user, rng, stocks_turn)).0
        };
        let is_complete = tokio::select! {
            is_complete = story => is_complete,
            never = compete(cluster) => match never {},
        };
        self.conclude(Landmark::TakenOverFromStock, is_complete, format!("the Lease is {:?}", holder(cluster)));
    }
}
