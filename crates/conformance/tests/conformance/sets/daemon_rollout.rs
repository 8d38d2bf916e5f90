//! How a DaemonSet replaces the pods of an older template.

use super::*;

const KIND: &str = "daemonset";

pub fn tests() -> Vec<Test> {
    tests![
        no_more_than_max_unavailable_nodes_lose_their_pod,
        a_surge_keeps_the_old_pod_until_the_new_one_is_available,
        a_surge_replaces_unready_pods_at_once,
        a_new_pod_counts_only_after_min_ready_seconds,
        on_delete_updates_only_the_pods_that_are_deleted,
    ]
}

fn limits(max_unavailable: Value, max_surge: Value) -> Value {
    json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": max_unavailable, "maxSurge": max_surge}}})
}

/// Waits until `old` pods run the first image and `new` ones another, sees that it stays so, and returns the new ones.
async fn stalls_at(t: &Context, old: usize, new: usize) -> Result<Vec<Value>> {
    let newer = eventually(&format!("there are {old} old pods and {new} new"), || async {
        let pods = t.wait_count("pods", "", old + new).await?;
        let newer: Vec<_> = pods.into_iter().filter(|pod| image(pod) != fixtures::IMAGE).collect();
        ensure!(newer.len() == new, "{} are new", newer.len());
        Ok(newer)
    })
    .await?;
    pods_stay(t).await?;
    Ok(newer)
}

async fn no_more_than_max_unavailable_nodes_lose_their_pod(t: Context) -> Result<()> {
    add_nodes(&t, ["a", "b", "c", "d"]).await?;
    // A percentage is rounded up.
    t.create(daemon_set(&t, limits(json!("30%"), json!(0)))).await?;
    rolled_out(&t, KIND, 4).await?;
    edit(&t, KIND, running(NEVER_READY)).await?;
    let new = stalls_at(&t, 2, 2).await?;
    wait_status(&t, KIND, json!({"updatedNumberScheduled": 2, "numberAvailable": 2, "numberUnavailable": 2})).await?;
    t.nodes().set_ready(t.namespace(), new[0].name(), true).await?;
    stalls_at(&t, 1, 3).await?;

    // Unready pods of an older template are replaced whatever the limit.
    edit(&t, KIND, running("app:3")).await?;
    assert_eq!(each(&rolled_out(&t, KIND, 4).await?, image), ["app:3"; 4]);
    Ok(())
}

async fn a_surge_keeps_the_old_pod_until_the_new_one_is_available(t: Context) -> Result<()> {
    add_nodes(&t, ["a", "b"]).await?;
    t.create(daemon_set(&t, limits(json!(0), json!(1)))).await?;
    rolled_out(&t, KIND, 2).await?;
    // The status counts a node by its oldest pod, and among those of one second their random names decide.
    tokio::time::sleep(Duration::from_secs(1)).await;
    edit(&t, KIND, running(NEVER_READY)).await?;
    let new = stalls_at(&t, 2, 1).await?;
    wait_status(&t, KIND, json!({"currentNumberScheduled": 2, "numberAvailable": 2})).await?;
    t.nodes().set_ready(t.namespace(), new[0].name(), true).await?;
    for pod in stalls_at(&t, 1, 2).await? {
        t.nodes().set_ready(t.namespace(), pod.name(), true).await?;
    }
    rolled_out(&t, KIND, 2).await.map(drop)
}

async fn a_surge_replaces_unready_pods_at_once(t: Context) -> Result<()> {
    add_nodes(&t, ["a", "b"]).await?;
    t.create(daemon_set(&t, limits(json!(0), json!(1)))).await?;
    for pod in rolled_out(&t, KIND, 2).await? {
        t.nodes().set_ready(t.namespace(), pod.name(), false).await?;
    }
    wait_status(&t, KIND, json!({"numberReady": 0})).await?;
    edit(&t, KIND, running(NEVER_READY)).await?;
    stalls_at(&t, 0, 2).await.map(drop)
}

async fn a_new_pod_counts_only_after_min_ready_seconds(t: Context) -> Result<()> {
    add_nodes(&t, ["a", "b"]).await?;
    t.create(daemon_set(&t, json!({"minReadySeconds": 3600}))).await?;
    wait_status(&t, KIND, json!({"numberReady": 2, "numberAvailable": 0, "numberUnavailable": 2})).await?;
    edit(&t, KIND, json!({"minReadySeconds": 2})).await?;
    rolled_out(&t, KIND, 2).await?;

    let start = std::time::Instant::now();
    edit(&t, KIND, running("app:2")).await?;
    rolled_out(&t, KIND, 2).await?;
    // Times are cut to whole seconds, so each of the two waits lasts at least one.
    assert!(start.elapsed() >= Duration::from_secs(2), "it took {:?}", start.elapsed());
    Ok(())
}

async fn on_delete_updates_only_the_pods_that_are_deleted(t: Context) -> Result<()> {
    add_nodes(&t, ["a", "b"]).await?;
    t.create(daemon_set(&t, json!({"updateStrategy": {"type": "OnDelete"}}))).await?;
    let old = rolled_out(&t, KIND, 2).await?;
    edit(&t, KIND, running("app:2")).await?;
    wait_status(&t, KIND, json!({"updatedNumberScheduled": 0, "numberAvailable": 2})).await?;
    stalls_at(&t, 2, 0).await?;
    t.delete("pod", old[0].name()).await?;
    stalls_at(&t, 1, 1).await?;
    wait_status(&t, KIND, json!({"updatedNumberScheduled": 1, "numberAvailable": 2})).await.map(drop)
}
