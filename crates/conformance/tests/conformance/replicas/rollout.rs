//! How a Deployment moves from one template to the next.

use super::*;

pub fn tests() -> Vec<Test> {
    tests![
        a_rolling_update_stops_at_its_bounds_and_goes_on_pod_by_pod,
        a_rollout_can_be_overtaken,
        scaling_in_mid_rollout_keeps_the_proportions,
        recreate_waits_for_terminating_pods,
        a_paused_deployment_scales_but_does_not_roll,
        a_missed_deadline_is_reported_until_there_is_progress,
        a_rollback_to_a_bad_revision_misses_the_deadline_too,
    ]
}

fn bounds(surge: u32, unavailable: u32) -> Value {
    json!({"strategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}})
}

async fn make_ready(t: &Context, set: &Value, count: usize) -> Result<()> {
    let selector =
        format!("pod-template-hash={}", set["metadata"]["labels"]["pod-template-hash"].as_str().unwrap_or(""));
    for pod in t.list("pods", &selector).await?.iter().take(count) {
        t.wait_for("pod", pod.name(), |pod| pod["status"]["phase"] == "Running").await?;
        t.nodes().set_ready(t.namespace(), pod.name(), true).await?;
    }
    Ok(())
}

async fn a_rolling_update_stops_at_its_bounds_and_goes_on_pod_by_pod(t: Context) -> Result<()> {
    deploy(&t, 6, bounds(2, 1)).await?;
    edit(&t, running(NEVER_READY)).await?;
    let sets = settles_at(&t, &[5, 3]).await?;
    make_ready(&t, &sets[1], 1).await?;
    settles_at(&t, &[4, 4]).await?;

    let deployment = t.wait_for("deployment", "web", |it| it["status"]["updatedReplicas"] == 4).await?;
    let counts = ["replicas", "availableReplicas", "unavailableReplicas"].map(|count| &deployment["status"][count]);
    assert_eq!(counts, [8, 5, 3]);
    assert_eq!(deployment.condition("Available")["status"], "True");
    assert_eq!(
        deployment.condition("Progressing")["message"],
        format!("ReplicaSet \"{}\" is progressing.", sets[1].name())
    );
    Ok(())
}

async fn a_rollout_can_be_overtaken(t: Context) -> Result<()> {
    deploy(&t, 3, bounds(1, 1)).await?;
    edit(&t, running(NEVER_READY)).await?;
    wait_sizes(&t, &[2, 2]).await?;
    assert_eq!(annotation(&roll_to(&t, "app:3").await?, REVISION), "3");
    wait_sizes(&t, &[0, 0, 3]).await?;
    assert_eq!(t.count_writes("create", "pods")?, 8);
    Ok(())
}

async fn scaling_in_mid_rollout_keeps_the_proportions(t: Context) -> Result<()> {
    deploy(&t, 5, bounds(2, 1)).await?;
    edit(&t, running(NEVER_READY)).await?;
    wait_sizes(&t, &[4, 3]).await?;
    edit(&t, json!({"replicas": 12})).await?;
    let sets = settles_at(&t, &[8, 6]).await?;
    assert!(sets.iter().all(|set| annotation(set, "deployment.kubernetes.io/max-replicas") == "14"));
    edit(&t, json!({"replicas": 0})).await?;
    wait_sizes(&t, &[0, 0]).await.map(drop)
}

async fn recreate_waits_for_terminating_pods(t: Context) -> Result<()> {
    deploy(&t, 2, json!({"strategy": {"type": "Recreate"}})).await?;
    let slow = t.wait_count("pods", "", 2).await?.remove(0);
    t.patch("pod", slow.name(), json!({"metadata": {"annotations": {BEHAVIOR_ANNOTATION: "linger"}}})).await?;
    edit(&t, running("app:2")).await?;
    settles_at(&t, &[0]).await?;
    t.patch("pod", slow.name(), json!({"metadata": {"annotations": {BEHAVIOR_ANNOTATION: null}}})).await?;
    wait_sizes(&t, &[0, 2]).await?;
    wait_reason(&t, "Progressing", "NewReplicaSetAvailable").await.map(drop)
}

async fn a_paused_deployment_scales_but_does_not_roll(t: Context) -> Result<()> {
    deploy(&t, 1, json!({})).await?;
    t.kubectl("rollout pause deployment/web").await?;
    assert_eq!(wait_reason(&t, "Progressing", "DeploymentPaused").await?["status"], "Unknown");
    edit(&t, running("app:2").with(json!({"replicas": 2}))).await?;
    settles_at(&t, &[2]).await?;
    t.kubectl("rollout resume deployment/web").await?;
    wait_sizes(&t, &[0, 2]).await?;
    wait_reason(&t, "Progressing", "NewReplicaSetAvailable").await.map(drop)
}

async fn a_missed_deadline_is_reported_until_there_is_progress(t: Context) -> Result<()> {
    deploy(&t, 1, json!({})).await?;
    edit(&t, running(NEVER_READY).with(json!({"progressDeadlineSeconds": 2}))).await?;
    let progressing = wait_reason(&t, "Progressing", "ProgressDeadlineExceeded").await?;
    let new = wait_sizes(&t, &[1, 1]).await?.remove(1);
    assert_eq!(progressing["status"], "False");
    assert_eq!(progressing["message"], format!("ReplicaSet \"{}\" has timed out progressing.", new.name()));
    make_ready(&t, &new, 1).await?;
    wait_reason(&t, "Progressing", "NewReplicaSetAvailable").await.map(drop)
}

async fn a_rollback_to_a_bad_revision_misses_the_deadline_too(t: Context) -> Result<()> {
    t.create(fixtures::deployment("web", 1).with(json!({"spec": running(NEVER_READY)}))).await?;
    wait_sizes(&t, &[1]).await?;
    roll_to(&t, "app:2").await?;
    wait_reason(&t, "Progressing", "NewReplicaSetAvailable").await?;
    edit(&t, running(NEVER_READY).with(json!({"progressDeadlineSeconds": 2}))).await?;
    wait_reason(&t, "Progressing", "ProgressDeadlineExceeded").await.map(drop)
}
