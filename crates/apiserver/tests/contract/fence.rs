//! The fence, as the coordinator writes it.

use std::time::Duration;

use serde_json::{Value, json};
use shoal_api::{Directory, FenceHandle};
use shoal_sharding::{Epoch, FENCE_REFUSAL, Fence};

use crate::{context::*, fixtures::*, tests};

tests![
    the_fence_bars_creations_and_deletions_by_former_epochs,
    an_operators_fence_bars_every_write_to_its_resources,
    a_fence_can_be_tightened_and_suspended,
];

fn directory(t: &Context) -> Directory {
    Directory::new(t.client.clone(), t.namespace.clone(), "fleet".parse().unwrap(), Duration::from_secs(30))
}

fn fence(newest: u64, live: &[u64]) -> Fence {
    Fence { newest: Epoch(newest), live: live.iter().copied().map(Epoch).collect() }
}

async fn enforce(handle: &FenceHandle<'_>, fence: &Fence) {
    assert!(handle.write(&handle.read().await.unwrap(), fence).await.unwrap());
    until("the fence is enforced", async || handle.is_enforced(fence).await.unwrap()).await;
}

/// A worker of the fleet in namespace `of`, with every right.
fn worker(t: &Context, of: &str, epoch: u64) -> Context {
    let header = format!("impersonate-extra-{}", directory(t).fleet().epoch_key().replace('/', "%2f"));
    t.with("impersonate-user", "worker")
        .with("impersonate-group", "system:masters")
        .with(&header, &format!("{of}/{epoch}"))
}

#[track_caller]
fn assert_fenced(reply: Reply) {
    let status = reply.expect_err("the fence let a write through");
    assert!(status["code"] == 403 && status["message"].as_str().unwrap().contains(FENCE_REFUSAL), "{status}");
}

async fn the_fence_bars_creations_and_deletions_by_former_epochs(t: Context) {
    enforce(&directory(&t).fence(), &fence(5, &[2, 4])).await;
    let (live, unheard_of, barred) =
        (worker(&t, &t.namespace, 4), worker(&t, &t.namespace, 6), worker(&t, &t.namespace, 5));
    for (name, sender) in [("a", &live), ("b", &unheard_of), ("c", &worker(&t, "elsewhere", 5)), ("d", &t)] {
        sender.create("pods", pod(name)).await.unwrap();
    }
    assert_fenced(barred.create("pods", pod("e")).await);
    assert_fenced(barred.create("replicasets", workload("e")).await);
    assert_fenced(barred.delete("pods/a", Value::Null).await);
    assert_fenced(barred.delete("pods", Value::Null).await);

    // Admission comes before storage finds the name taken, but after a deletion has read its object.
    assert_fenced(barred.create("pods", pod("a")).await);
    assert_eq!(refusal(barred.delete("pods/e", Value::Null).await), "404 NotFound");

    barred.patch(MERGE, "pods/a", labelled("a", json!({"k": "v"}))).await.unwrap();
    barred.create("configmaps", named("a")).await.unwrap();
    live.delete("pods/b", Value::Null).await.unwrap();
    assert_eq!(t.names("pods").await, ["a", "c", "d"]);
}

async fn an_operators_fence_bars_every_write_to_its_resources(t: Context) {
    let (directory, barred) = (directory(&t), worker(&t, &t.namespace, 1));
    let mut handle = directory.fence();
    handle.cover(["deployments.apps"]);
    enforce(&handle, &fence(1, &[])).await;
    t.create("deployments", workload("a")).await.unwrap();
    assert_fenced(barred.patch(MERGE, "deployments/a", json!({"spec": {"replicas": 2}})).await);
    assert_fenced(barred.patch(MERGE, "deployments/a/status", json!({"status": {"replicas": 2}})).await);
    barred.create("pods", pod("a")).await.unwrap();
}

async fn a_fence_can_be_tightened_and_suspended(t: Context) {
    let (directory, worker) = (directory(&t), worker(&t, &t.namespace, 1));
    let (handle, loose, tight) = (directory.fence(), fence(1, &[1]), fence(2, &[2]));
    assert!(!handle.is_enforced(&loose).await.unwrap());
    enforce(&handle, &loose).await;
    assert!(!handle.write(&handle.read().await.unwrap(), &loose).await.unwrap(), "what is stored is what was sent");
    worker.create("pods", pod("a")).await.unwrap();

    enforce(&handle, &tight).await;
    assert!(!handle.is_enforced(&loose).await.unwrap());
    assert_fenced(worker.create("pods", pod("b")).await);

    handle.suspend().await.unwrap();
    until("the fence is suspended", async || !handle.is_enforced(&tight).await.unwrap()).await;
    worker.create("pods", pod("b")).await.unwrap();
}
