//! Stands in for a CSI driver, and for an administrator who keeps a few volumes in stock.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use shoal_testbed::Objects;
use shoal_testbed::fixtures::Json;
use tokio::time::{sleep, timeout};

const DRIVER: &str = "disk.example.com";
/// So few that claims compete for them.
const SPARE_VOLUMES: usize = 3;
/// Between two looks. An attach or a detach takes up to this long, so pods often move before it has ended.
const PAUSE: Duration = Duration::from_millis(500);
/// A request to a server that is down may hang for much longer.
const TIMEOUT: Duration = Duration::from_secs(10);

/// The spec of a claim that any of the volumes fits.
pub fn claim_spec() -> Value {
    json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}})
}

/// Leaves the nodes' attachments to the manager, as kubelets do.
pub async fn prepare(objects: &Objects) -> Result<()> {
    let managed = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
    for node in objects.list("nodes", "").await? {
        objects.patch("node", node.name(), json!({"metadata": {"annotations": managed}})).await?;
    }
    Ok(())
}

/// It remembers nothing of the cluster, so a restore of etcd cannot confuse it.
pub async fn run(objects: Objects) -> Infallible {
    let mut made = 0;
    loop {
        // It fails while a server is down, and when the manager has just changed an object.
        timeout(TIMEOUT, tend(&objects, &mut made)).await.ok();
        sleep(PAUSE).await;
    }
}

async fn tend(objects: &Objects, made: &mut u64) -> Result<()> {
    let volumes = objects.list("persistentvolumes", "").await?;
    for _ in volumes.iter().filter(|volume| volume["spec"]["claimRef"].is_null()).count()..SPARE_VOLUMES {
        *made += 1;
        objects.create(volume(&format!("disk-{made}"))).await?;
    }
    let attachments = objects.list("volumeattachments", "").await?;
    for attachment in &attachments {
        answer(objects, attachment).await?;
    }
    for volume in volumes.iter().filter(|volume| volume["status"]["phase"] == "Released") {
        let is_attached = attachments.iter().any(|it| it["spec"]["source"]["persistentVolumeName"] == volume.name());
        if !is_attached && volume["metadata"]["deletionTimestamp"].is_null() {
            objects.delete("persistentvolume", volume.name()).await?;
        }
    }
    Ok(())
}

fn volume(name: &str) -> Value {
    let csi = json!({"driver": DRIVER, "volumeHandle": name});
    let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "csi": csi});
    json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
}

/// Does what external-attacher does.
async fn answer(objects: &Objects, attachment: &Value) -> Result<()> {
    const KIND: &str = "volumeattachment";
    let (name, metadata) = (attachment.name(), &attachment["metadata"]);
    let finalizers = |list| json!({"metadata": {"resourceVersion": metadata["resourceVersion"], "finalizers": list}});
    if metadata["deletionTimestamp"].is_string() {
        objects.patch(KIND, name, finalizers(Value::Null)).await?;
    } else if attachment["status"]["attached"] != true {
        objects.patch(KIND, name, finalizers(json!([format!("external-attacher/{DRIVER}")]))).await?;
        objects.patch_status(KIND, name, json!({"status": {"attached": true}})).await?;
    }
    Ok(())
}
