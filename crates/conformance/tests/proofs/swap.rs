//! Swapping managers changes nothing, and each can roll back to the other's revisions.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use prost::Message;
use serde_json::{Value, json};
use shoal_conformance::workloads::{claim_templates, edit, service, spec, workload};
use shoal_conformance::{Action, Deed, Rig, Space, Step, is_chosen};
use shoal_testbed::fixtures::Json;
use shoal_testbed::{Manager, ManagerKind};

/// Each workload's controller, kind and name. All but the last have revisions.
const WORKLOADS: [(&str, &str, &str); 4] = [
    ("deployment", "Deployment", "web"),
    ("statefulset", "StatefulSet", "db"),
    ("daemonset", "DaemonSet", "agent"),
    ("job", "Job", "batch"),
];
const HISTORY: [&str; 2] = ["ReplicaSet", "ControllerRevision"];
const KEPT: [&str; 6] =
    ["ReplicaSet", "ControllerRevision", "Pod", "PersistentVolumeClaim", "Endpoints", "EndpointSlice"];

#[tokio::test(flavor = "multi_thread")]
async fn swapping_managers_changes_nothing() -> Result<()> {
    let rig = Rig::start().await?;
    rig.explain("shop", there_and_back(&rig).await)
}

async fn there_and_back(rig: &Rig) -> Result<()> {
    let stock = rig.start_manager(ManagerKind::Stock).await?;
    let shop = Space::create(rig, "shop").await?;
    shop.play(&[create(), update(2)]).await?;

    let shoal = swap(rig, &shop, stock, ManagerKind::Shoal).await.context("from stock to shoal")?;
    let twin = Space::create(rig, "twin").await?;
    twin.play(&[create(), update(2)]).await?;
    let (stocks, shoals) = (revision_data(rig, &shop).await?, revision_data(rig, &twin).await?);
    ensure!(stocks == shoals, "the revisions differ:\nstock: {stocks:#?}\nshoal: {shoals:#?}");
    shop.take(&update(3)).await?;
    undo(rig, &shop, 1).await.context("shoal, to a revision of stock's")?;

    let _stock = swap(rig, &shop, shoal, ManagerKind::Stock).await.context("from shoal to stock")?;
    undo(rig, &shop, 3).await.context("stock, to a revision of shoal's")?;
    shop.take(&update(4)).await.map(drop)
}

async fn swap(rig: &Rig, space: &Space<'_>, old: Manager, new: ManagerKind) -> Result<Manager> {
    rig.stop_manager(old).await?;
    let before = census(space, &KEPT);
    // Harmless changes, which show when the new manager has been over everything.
    let limit = spec(json!({"revisionHistoryLimit": if new == ManagerKind::Shoal { 11 } else { 12 }}));
    let nudges = revised().map(|(kind, name)| Action::Patch(kind, name, limit.clone()));
    let probe = [Action::Pod { origin: "batch", nth: 0, deed: Deed::FlipReadiness }];
    let manager = rig.start_manager(new).await?;
    space.take(&Step::of(nudges.chain(probe))).await?;
    let after = census(space, &KEPT);
    ensure!(before == after, "there were {before:#?}\nand there are {after:#?}");
    Ok(manager)
}

/// The first three revisions hold the first three versions.
async fn undo(rig: &Rig, space: &Space<'_>, revision: u32) -> Result<()> {
    let (before, kubectl) = (census(space, &HISTORY), rig.cluster().kubectl(space.name()));
    for (kind, name) in revised() {
        kubectl.run(&format!("rollout undo {kind}/{name} --to-revision={revision}")).await?;
        kubectl.run(&format!("rollout status {kind}/{name}")).await?;
    }
    space.take(&Step::of([])).await?;
    for pod in space.view().all("Pod").filter(|pod| !pod.name().starts_with("batch")) {
        let image = &pod["spec"]["containers"][0]["image"];
        ensure!(*image == format!("app:{revision}"), "{} runs {image}", pod.name());
    }
    let after = census(space, &HISTORY);
    ensure!(before == after, "there were {before:#?}\nand there are {after:#?}");
    Ok(())
}

/// For each kind, how many objects there have ever been, and the names and UIDs of those there are.
fn census(space: &Space, kinds: &[&'static str]) -> BTreeMap<&'static str, (usize, BTreeSet<String>)> {
    let view = space.view();
    let present = |kind| view.all(kind).map(|object| format!("{} {}", object.name(), object.uid())).collect();
    kinds.iter().map(|&kind| (kind, (space.made(kind), present(kind)))).collect()
}

fn workloads() -> impl Iterator<Item = (&'static str, &'static str)> {
    WORKLOADS.into_iter().filter(|(controller, ..)| is_chosen(controller)).map(|(_, kind, name)| (kind, name))
}

fn revised() -> impl Iterator<Item = (&'static str, &'static str)> {
    workloads().filter(|(kind, _)| *kind != "Job")
}

fn create() -> Step {
    let workloads = workloads().map(|(kind, name)| {
        let fields = match kind {
            "Deployment" => json!({"replicas": 3}),
            "StatefulSet" => {
                json!({"replicas": 2, "serviceName": "headless", "volumeClaimTemplates": claim_templates()})
            }
            "Job" => json!({"completions": 9, "parallelism": 2, "completionMode": "Indexed"}),
            _ => json!({}),
        };
        workload(kind, name, 1, fields).with(rich(1))
    });
    let services = [
        service("front").with(spec(json!({"ipFamilyPolicy": "RequireDualStack"}))),
        service("headless").with(spec(json!({"clusterIP": "None"}))),
    ];
    Step::of(workloads.chain(services).map(Action::Create))
}

fn update(version: u32) -> Step {
    let rollouts = revised().map(|(kind, name)| Action::Patch(kind, name, rich(version)));
    let relabel = json!({"metadata": {"labels": {"version": version.to_string()}}});
    let others =
        [Action::Patch("Service", "front", relabel), Action::Pod { origin: "batch", nth: 0, deed: Deed::Succeed }];
    Step::of(rollouts.chain(others))
}

/// A version of the template with all that two encoders might write differently.
fn rich(version: u32) -> Value {
    let awkward = "a < b && c > d, \"naïve\" 世界 🐟 \u{2028}\u{2029} \\ / \t\n\r\u{1}\u{8}\u{c}\u{7f}";
    let app = edit(version)["spec"]["template"]["spec"]["containers"][0].clone().with(json!({
        "command": ["sh", "-c", "sort < in > out 2>&1"],
        "env": [
            {"name": "TEXT", "value": awkward},
            {"name": "EMPTY", "value": ""},
            {"name": "CPUS", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}},
        ],
        "resources": {"requests": {"cpu": "0.25", "memory": "1.5Gi"}, "limits": {"cpu": 1, "memory": "2e9"}},
        "readinessProbe": {"httpGet": {"path": "/ready?a=1&b=2", "port": "http"}},
        "securityContext": {"capabilities": {}, "runAsUser": 0, "privileged": false},
        "volumeMounts": [{"name": "scratch", "mountPath": "/tmp/é"}],
    }));
    let template = json!({
        "metadata": {"annotations": {"note": awkward, "Zebra": "", "json": "{\"b\":1,\"a\":[]}"}},
        "spec": {
            "containers": [app, {"name": "helper", "image": "helper:1", "resources": {}}],
            "initContainers": [
                {"name": "setup", "image": "setup:1"},
                {"name": "sidecar", "image": "sidecar:1", "restartPolicy": "Always"},
            ],
            "affinity": {},
            "securityContext": {"supplementalGroups": [2147483647, 0]},
            "tolerations": [{"key": "a", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 9007199254740993u64}],
            "volumes": [
                {"name": "scratch", "emptyDir": {}},
                {"name": "memory", "emptyDir": {"medium": "Memory", "sizeLimit": "1024Mi"}},
                {"name": "settings", "configMap": {"name": "settings", "optional": true}},
                {"name": "facts", "projected": {"sources": [{"downwardAPI": {}}]}},
            ],
        },
    });
    edit(version).with(spec(json!({"template": template})))
}

/// The stored bytes of each ControllerRevision, by owner and number. A reply in JSON would have encoded them afresh.
async fn revision_data(rig: &Rig, space: &Space<'_>) -> Result<BTreeMap<String, String>> {
    let mut all = BTreeMap::new();
    for revision in space.view().all("ControllerRevision") {
        let path = format!("/apis/apps/v1/namespaces/{}/controllerrevisions/{}", space.name(), revision.name());
        let request = http::Request::get(path).header("accept", "application/vnd.kubernetes.protobuf");
        let reply = rig.cluster().client().send(request.body(Vec::new().into())?).await?;
        let reply = reply.into_body().collect_bytes().await?;
        let envelope = Envelope::decode(reply.strip_prefix(b"k8s\0").context("the reply is not protobuf")?)?;
        let data = envelope.revision.and_then(|revision| revision.data).context("the revision has no data")?;
        let owner = &revision["metadata"]["ownerReferences"][0]["name"];
        all.insert(format!("{owner} {}", revision["revision"]), data.raw);
    }
    Ok(all)
}

#[derive(Message)]
struct Envelope {
    #[prost(message, tag = "2")]
    revision: Option<Revision>,
}

#[derive(Message)]
struct Revision {
    #[prost(message, tag = "2")]
    data: Option<RawExtension>,
}

#[derive(Message)]
struct RawExtension {
    #[prost(string, tag = "1")]
    raw: String,
}
