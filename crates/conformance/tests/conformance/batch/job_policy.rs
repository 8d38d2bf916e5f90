//! A Job's pod failure policy and pod replacement policy.

use super::*;

pub fn tests() -> Vec<Test> {
    tests![
        the_first_rule_that_matches_an_exit_code_decides,
        a_pod_condition_can_be_ignored_or_fatal,
        the_failed_replacement_policy_waits_for_the_pod_to_end,
    ]
}

async fn the_first_rule_that_matches_an_exit_code_decides(t: Context) -> Result<()> {
    let rules = json!([
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [5]}},
        {"action": "Count", "onExitCodes": {"operator": "In", "values": [5, 6]}},
        {"action": "FailJob", "onExitCodes": {"containerName": "app", "operator": "NotIn", "values": [1]}},
    ]);
    t.create(job("", json!({"podFailurePolicy": {"rules": rules}}))).await?;
    for exit_code in [5, 6, 1] {
        fail_long_ago(&t, &wait_running(&t, 1).await?[0], exit_code).await?;
    }
    let last = wait_running(&t, 1).await?.remove(0);
    fail(&t, &last, 42).await?;

    let failed = wait_ending(&t, "Failed", "PodFailurePolicy").await?;
    assert_eq!(counts(&failed), [0, 3]);
    let pod = format!("{}/{}", t.namespace(), last.name());
    let message = format!("Container app for pod {pod} failed with exit code 42 matching FailJob rule at index 2");
    assert_eq!(failed.condition("Failed")["message"], message);
    Ok(())
}

async fn a_pod_condition_can_be_ignored_or_fatal(t: Context) -> Result<()> {
    let rules = json!([
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {"action": "FailJob", "onPodConditions": [{"type": "Misconfigured"}]},
    ]);
    t.create(job("", json!({"backoffLimit": 0, "podFailurePolicy": {"rules": rules}}))).await?;
    let mut last = Value::Null;
    for name in ["DisruptionTarget", "Misconfigured"] {
        last = wait_running(&t, 1).await?.remove(0);
        let mut conditions = last["status"]["conditions"].as_array().cloned().unwrap_or_default();
        // With no time, the disruption controller would take it for stale, and clear it.
        conditions.push(json!({"type": name, "status": "True", "lastTransitionTime": hours_ago(0)}));
        t.patch_status("pod", last.name(), json!({"status": {"conditions": conditions}})).await?;
        fail_long_ago(&t, &last, 1).await?;
    }
    let failed = wait_ending(&t, "Failed", "PodFailurePolicy").await?;
    assert_eq!(counts(&failed), [0, 1]);
    let pod = format!("{}/{}", t.namespace(), last.name());
    let message = format!("Pod {pod} has condition Misconfigured matching FailJob rule at index 1");
    assert_eq!(failed.condition("Failed")["message"], message);
    Ok(())
}

async fn the_failed_replacement_policy_waits_for_the_pod_to_end(t: Context) -> Result<()> {
    t.create(job("linger", json!({"podReplacementPolicy": "Failed"}))).await?;
    let first = wait_running(&t, 1).await?.remove(0);
    t.delete("pod", first.name()).await?;
    wait_status(&t, json!({"active": 0, "terminating": 1, "failed": 0})).await?;
    stays_at(&t, "pods", 1).await?;

    fail_long_ago(&t, &first, 1).await?;
    wait_status(&t, json!({"active": 1, "terminating": 0, "failed": 1})).await?;
    t.wait_gone("pod", first.name()).await?;
    stop_lingering(&t, &wait_running(&t, 1).await?[0]).await
}
