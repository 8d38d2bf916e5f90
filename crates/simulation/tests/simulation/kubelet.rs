//! The scheduler and the kubelets: pods are bound, become ready, finish if they are a Job's, and stop when deleted.

use std::sync::Arc;

use http::Method;
use serde_json::{Value, json};
use shoal_apiserver::Object;
use tokio::time::sleep;

use crate::{
    cluster::Cluster,
    manifests,
    objects::{path, phase},
    scenario::millis,
};

const NODES: [&str; 2] = ["node-0", "node-1"];

enum Step {
    Bind,
    Start,
    Exit,
    Kill,
    Remove,
}

pub fn start(cluster: &Arc<Cluster>) {
    for node in NODES {
        cluster.write(Method::POST, "/api/v1/nodes", manifests::object("v1", "Node", node));
    }
    cluster.observe(|cluster, commit| {
        commit.after.iter().filter(|_| commit.resource == "pods").for_each(|pod| attend(cluster, pod));
    });
}

/// Looks at every pod again, as after a restore.
pub fn resync(cluster: &Arc<Cluster>) {
    cluster.server.list("pods").iter().for_each(|pod| attend(cluster, pod));
}

/// Takes a pod's next step after a moment, unless it has changed by then. Each change brings it here again.
fn attend(cluster: &Arc<Cluster>, pod: &Arc<Object>) {
    let Some(step) = next_step(pod) else { return };
    let (cluster, pod) = (cluster.clone(), pod.clone());
    tokio::spawn(async move {
        let longest = if matches!(step, Step::Exit) { 1500 } else { 300 };
        sleep(millis(&mut shoal_seams::rng(), 5..longest)).await;
        if cluster.server.get("pods", pod.namespace(), pod.name()).is_some_and(|now| Arc::ptr_eq(&now, &pod)) {
            take(step, &cluster, &pod);
        }
    });
}

fn next_step(pod: &Object) -> Option<Step> {
    let (has_ended, runs_once) =
        (["Succeeded", "Failed"].contains(&phase(pod)), pod["spec"]["restartPolicy"] == "Never");
    match (pod.is_terminating(), has_ended) {
        (true, false) if runs_once => Some(Step::Kill),
        (true, _) => (pod["metadata"]["deletionGracePeriodSeconds"] != 0).then_some(Step::Remove),
        (false, true) => None,
        (false, false) if pod["spec"]["nodeName"].is_null() => Some(Step::Bind),
        (false, false) if phase(pod) != "Running" => Some(Step::Start),
        (false, false) => runs_once.then_some(Step::Exit),
    }
}

fn take(step: Step, cluster: &Cluster, pod: &Object) {
    let (path, mut rng) = (path("pods", pod), shoal_seams::rng());
    let report = |phase: &str, mut status: Value| {
        let (ready, now) = (if phase == "Running" { "True" } else { "False" }, format!("{:.0}", shoal_seams::now()));
        status["phase"] = phase.into();
        status["conditions"] = json!([{"type": "Ready", "status": ready, "lastTransitionTime": now}]);
        cluster.write(Method::PATCH, &format!("{path}/status"), json!({"status": status}))
    };
    match step {
        Step::Bind => cluster.write(Method::PATCH, &path, json!({"spec": {"nodeName": rng.choice(NODES)}})),
        Step::Start => {
            let address = format!("10.{}.{}.{}", rng.u8(..), rng.u8(..), rng.u8(1..255));
            report("Running", json!({"podIP": address, "podIPs": [{"ip": address}]}))
        }
        // A Job waits ten seconds after a failure, and twice as long after the next.
        Step::Exit => report(if rng.u8(..20) == 0 { "Failed" } else { "Succeeded" }, json!({})),
        Step::Kill => report("Failed", json!({})),
        Step::Remove => cluster.write(Method::DELETE, &format!("{path}?gracePeriodSeconds=0"), Value::Null),
    };
}
