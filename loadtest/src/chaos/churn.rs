//! Keeps the fleet busy, and knows when its work is done.
//!
//! A workload is disturbed only once it has settled after the last time. So a manager whose watches lag has still seen
//! every pod that was taken from it before it scales down, and the checker can tell a needless delete.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::{Value, json};
use shoal_testbed::fixtures::{self, Json};
use shoal_testbed::{BEHAVIOR_ANNOTATION, Cascade, Cluster, Fleet, Objects, eventually, eventually_within};
use tokio::time::{sleep, timeout};

use super::recorder::Recorder;
use super::{NAMESPACE_PREFIX, disks};
use crate::workload::for_each;

/// Enough that each of three workers has some.
const NAMESPACES: u32 = 8;
/// Between two changes. It leaves one of two cores free under a debug build.
const PAUSE: Duration = Duration::from_millis(200);
const RESHAPE_PAUSE: Duration = Duration::from_secs(4);
/// A request to a server that is down may hang for much longer.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(3);
const MOST_REPLICAS: u32 = 4;
/// An attach that got no reply keeps its volume from other nodes for two minutes.
const ATTACH_PATIENCE: Duration = Duration::from_secs(180);

/// Each workload's kind, and its name, which is also its pods' `app` label.
const DEPLOYMENT: (&str, &str) = ("deployment", "web");
const STATEFUL_SET: (&str, &str) = ("statefulset", "db");
const JOB: &str = "batch";
const SERVICE: &str = DEPLOYMENT.1;
/// A ReplicaSet that exists to be deleted, and the `app` label of its dependents.
const OWNER: &str = "owner";
const OWNER_REPLICAS: u32 = 2;

/// How many changes of each kind were made.
pub type Tally = Mutex<BTreeMap<&'static str, u32>>;

fn namespace(index: u32) -> String {
    format!("{NAMESPACE_PREFIX}{index}")
}

pub fn any_namespace(random: &mut Rng) -> String {
    namespace(random.u32(..NAMESPACES))
}

fn stateful_set(retention: &str) -> Value {
    let spec = json!({
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": disks::claim_spec()}],
        "persistentVolumeClaimRetentionPolicy": {"whenScaled": retention, "whenDeleted": retention},
    });
    fixtures::deployment(STATEFUL_SET.1, 2).with(json!({"kind": "StatefulSet", "spec": spec}))
}

pub async fn prepare(cluster: &Cluster, recorder: &Recorder) -> Result<()> {
    for_each(0..NAMESPACES, |index| async move {
        let objects = cluster.objects(&namespace(index));
        objects.create(fixtures::namespace(objects.namespace())).await?;
        objects.wait_for("serviceaccount", "default", |_| true).await?;
        objects.create(fixtures::deployment(DEPLOYMENT.1, 2)).await?;
        objects.create(stateful_set(if index % 2 == 0 { "Delete" } else { "Retain" })).await?;
        objects.create(fixtures::service(SERVICE)).await.map(drop)
    })
    .await?;
    wait_settled(cluster, recorder).await
}

pub async fn run(cluster: &Cluster, recorder: &Recorder, mut random: Rng, tally: &Tally) -> Infallible {
    loop {
        let objects = cluster.objects(&any_namespace(&mut random));
        // It fails when the workload has not settled, and while a server is down.
        if let Ok(Ok(change)) = timeout(CHANGE_TIMEOUT, change(&objects, recorder, random.fork())).await {
            *tally.lock().entry(change).or_default() += 1;
        }
        sleep(PAUSE).await;
    }
}

/// Splits and merges namespaces.
pub async fn reshape(fleet: &Fleet, mut random: Rng, tally: &Tally) -> Infallible {
    let mut split = Vec::new();
    loop {
        let namespace = namespace(random.u32(..NAMESPACES / 2));
        let known = split.iter().position(|split| *split == namespace);
        let command = if known.is_some() { "merge" } else { "split" };
        // It fails while no coordinator can be reached.
        if fleet.cli().run_args(&[command, &namespace, "--no-wait"]).await.is_ok() {
            *tally.lock().entry(command).or_default() += 1;
            match known {
                Some(index) => drop(split.swap_remove(index)),
                None => split.push(namespace),
            }
        }
        sleep(RESHAPE_PAUSE).await;
    }
}

async fn change(objects: &Objects, recorder: &Recorder, mut random: Rng) -> Result<&'static str> {
    let (kind, name) = match random.u8(..14) {
        0 => return toggle_service(objects).await,
        1 | 2 => return turn_job_over(objects, &mut random).await,
        3..=6 => return turn_owner_over(objects, recorder, &mut random).await,
        7..=10 => STATEFUL_SET,
        _ => DEPLOYMENT,
    };
    let pods = settled_pods(objects, (kind, name)).await?;
    if (kind, name) == STATEFUL_SET {
        // If a set grows again while its claims are being collected, stock too may lose them. Attachments may lag.
        recorder.ask(|checker| checker.check_claims(objects.namespace())).await?;
    }
    match random.u8(..5) {
        0 => {
            let mut template = fixtures::template(name);
            template["spec"]["containers"][0]["image"] = format!("app:{}", random.u8(1..=4)).into();
            objects.patch(kind, name, json!({"spec": {"template": template}})).await.map(|_| "roll")
        }
        1 | 2 => {
            let replicas = random.u32(1..=MOST_REPLICAS);
            objects.patch(kind, name, json!({"spec": {"replicas": replicas}})).await.map(|_| "scale")
        }
        _ => objects.delete("pod", random.choice(&pods).context("it has no pod")?.name()).await.map(|()| "delete pod"),
    }
}

async fn toggle_service(objects: &Objects) -> Result<&'static str> {
    match objects.get_opt("service", SERVICE).await? {
        Some(_) => objects.delete("service", SERVICE).await.map(|()| "delete Service"),
        None => objects.create(fixtures::service(SERVICE)).await.map(|_| "create Service"),
    }
}

async fn turn_job_over(objects: &Objects, random: &mut Rng) -> Result<&'static str> {
    if let Some(job) = settled_job(objects).await? {
        return objects.delete("job", job.name()).await.map(|()| "delete Job");
    }
    let template = fixtures::template(JOB).with(json!({
        "metadata": {"annotations": {BEHAVIOR_ANNOTATION: "exit-0:1s"}},
        "spec": {"restartPolicy": "Never"},
    }));
    let job = json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": format!("{JOB}-{}", random.u16(..))},
        "spec": {"completions": random.u8(2..=4), "parallelism": 2, "template": template},
    });
    objects.create(job).await.map(|_| "create Job")
}

/// Takes the next step in the life of [`OWNER`]: it is created, or gets two ConfigMaps and is deleted at once.
async fn turn_owner_over(objects: &Objects, recorder: &Recorder, random: &mut Rng) -> Result<&'static str> {
    recorder.ask(|checker| checker.check_garbage(objects.namespace())).await?;
    let selector = format!("app={OWNER}");
    let maps = objects.list("configmaps", &selector).await?;
    let Some(owner) = objects.get_opt("replicaset", OWNER).await? else {
        // The next owner adopts the pods that were left as orphans.
        for map in &maps {
            objects.delete("configmap", map.name()).await?;
        }
        return objects.create(fixtures::replica_set(OWNER, OWNER_REPLICAS)).await.map(|_| "create owner");
    };
    ensure!(owner["status"]["readyReplicas"] == OWNER_REPLICAS, "{OWNER} has yet to make its pods");
    if maps.is_empty() {
        let survivor = objects.get(DEPLOYMENT.0, DEPLOYMENT.1).await?;
        for (name, owners) in [("one-owner", &[&owner][..]), ("two-owners", &[&owner, &survivor])] {
            let references = Value::from_iter(owners.iter().copied().map(fixtures::owner_reference));
            let metadata = json!({"name": name, "ownerReferences": references});
            objects.create(fixtures::config_map(OWNER).with(json!({"metadata": metadata}))).await?;
        }
    }
    let (cascade, change) = match random.u8(..3) {
        0 => (Cascade::Background, "delete owner"),
        1 => (Cascade::Foreground, "delete owner in the foreground"),
        _ => (Cascade::Orphan, "orphan"),
    };
    objects.delete_cascading("replicaset", OWNER, cascade).await.map(|()| change)
}

/// Waits until every workload, Job, Service, claim and attachment is as the specs say, and no garbage is left.
pub async fn wait_settled(cluster: &Cluster, recorder: &Recorder) -> Result<()> {
    for index in 0..NAMESPACES {
        let objects = &cluster.objects(&namespace(index));
        eventually(&format!("{} settles", objects.namespace()), || async move {
            settled_pods(objects, STATEFUL_SET).await?;
            settled_job(objects).await?;
            check_service(objects, &settled_pods(objects, DEPLOYMENT).await?).await?;
            let namespace = objects.namespace();
            recorder.ask(|checker| checker.check_claims(namespace).and(checker.check_garbage(namespace))).await
        })
        .await?;
    }
    eventually_within(ATTACH_PATIENCE, "attachments settle", || recorder.ask(|checker| checker.check_attachments()))
        .await
}

async fn settled_pods(objects: &Objects, (kind, name): (&str, &str)) -> Result<Vec<Value>> {
    let workload = objects.get(kind, name).await?;
    let (spec, status) = (&workload["spec"], &workload["status"]);
    ensure!(
        status["observedGeneration"] == workload["metadata"]["generation"]
            && status["currentRevision"] == status["updateRevision"]
            && ["replicas", "updatedReplicas", "availableReplicas"]
                .iter()
                .all(|count| status[count] == spec["replicas"]),
        "{kind} {name} wants {} replicas at generation {}, and has {status}",
        spec["replicas"],
        workload["metadata"]["generation"],
    );
    let pods = objects.list("pods", &format!("app={name}")).await?;
    ensure!(spec["replicas"] == pods.len(), "{kind} {name} wants {} pods, and has {}", spec["replicas"], pods.len());
    for pod in &pods {
        let is_current = pod["spec"]["containers"][0]["image"] == spec["template"]["spec"]["containers"][0]["image"];
        let serves = pod.condition("Ready")["status"] == "True" && pod["metadata"]["deletionTimestamp"].is_null();
        ensure!(is_current && serves, "pod {} is outdated, unready or terminating", pod.name());
    }
    Ok(pods)
}

/// The namespace's Job, if it has one. Fails unless that is complete, and no other Job has left pods behind.
async fn settled_job(objects: &Objects) -> Result<Option<Value>> {
    let job = objects.list("jobs", "").await?.pop();
    let mut wanted = 0;
    if let Some(job) = &job {
        let (completions, status) = (&job["spec"]["completions"], &job["status"]);
        let is_done = job.condition("Complete")["status"] == "True" && status["succeeded"] == *completions;
        ensure!(is_done, "Job {} wants {completions} completions, and has {status}", job.name());
        wanted = completions.as_u64().unwrap_or_default();
    }
    let pods = objects.list("pods", &format!("app={JOB}")).await?;
    ensure!(pods.len() as u64 == wanted, "there are {} pods of Jobs, and should be {wanted}", pods.len());
    Ok(job)
}

async fn check_service(objects: &Objects, pods: &[Value]) -> Result<()> {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    fn sorted<'a>(addresses: impl Iterator<Item = &'a Value>) -> Vec<&'a str> {
        let mut addresses: Vec<_> = addresses.filter_map(Value::as_str).collect();
        addresses.sort_unstable();
        addresses
    }
    let slices = objects.list("endpointslices", "").await?;
    let endpoints = objects.get_opt("endpoints", SERVICE).await?;
    if objects.get_opt("service", SERVICE).await?.is_none() {
        ensure!(slices.is_empty(), "an EndpointSlice has outlived its Service");
        ensure!(endpoints.is_none(), "the Endpoints have outlived their Service");
        return Ok(());
    }
    let running = sorted(pods.iter().map(|pod| &pod["status"]["podIP"]));
    let members = || slices.iter().flat_map(|slice| items(&slice["endpoints"]));
    let in_slices = sorted(members().flat_map(|member| items(&member["addresses"])));
    ensure!(in_slices == running, "the EndpointSlices have {in_slices:?}, and the pods {running:?}");
    ensure!(members().all(|member| member["conditions"]["ready"] == true), "an EndpointSlice has a pod as not ready");
    let subsets = endpoints.iter().flat_map(|endpoints| items(&endpoints["subsets"]));
    let in_endpoints = sorted(subsets.flat_map(|subset| items(&subset["addresses"])).map(|address| &address["ip"]));
    ensure!(in_endpoints == running, "the Endpoints have {in_endpoints:?}, and the pods {running:?}");
    Ok(())
}
