//! Admission rules that rewrite what a Deployment makes. Stock creates without end in each of these cases.

use shoal_testbed::Rewriter;

use super::*;

pub fn tests() -> Vec<Test> {
    tests![
        #[shoal_only]
        a_replica_set_with_a_rewritten_template_is_made_once,
        #[shoal_only]
        a_replica_set_that_is_rewritten_out_of_its_deployment_is_not_made_again,
        #[shoal_only]
        a_pod_that_is_rewritten_out_of_its_replica_set_is_not_made_again,
    ]
}

async fn rewrite(t: &Context, resource: &str, path: &str, value: &str) -> Result<Rewriter> {
    let patch = json!([{"op": "add", "path": path, "value": value}]);
    Rewriter::install(t.cluster(), t.namespace(), resource, patch).await
}

async fn a_replica_set_with_a_rewritten_template_is_made_once(t: Context) -> Result<()> {
    let rule = rewrite(&t, "replicasets", "/spec/template/spec/containers/0/image", "mirror").await?;
    deploy(&t, 1, json!({})).await?;
    settles_at(&t, &[1]).await?;
    assert_eq!(t.count_writes("create", "replicasets")?, 1);
    rule.remove().await
}

async fn a_replica_set_that_is_rewritten_out_of_its_deployment_is_not_made_again(t: Context) -> Result<()> {
    check_hold(&t, "replicasets", ("Progressing", "ReplicaSetCreateError")).await
}

async fn a_pod_that_is_rewritten_out_of_its_replica_set_is_not_made_again(t: Context) -> Result<()> {
    check_hold(&t, "pods", ("ReplicaFailure", "FailedCreate")).await
}

/// One of `resource` is made, and then no more until the Deployment is edited.
async fn check_hold(t: &Context, resource: &str, (condition, reason): (&str, &str)) -> Result<()> {
    let rule = rewrite(t, resource, "/metadata/labels/app", "other").await?;
    t.create(fixtures::deployment("web", 3)).await?;
    let message = &wait_reason(t, condition, reason).await?["message"];
    assert!(message.as_str().is_some_and(|message| message.contains("an admission rule rewrote")), "{message}");
    tokio::time::sleep(A_WHILE).await;
    assert_eq!(t.count_writes("create", resource)?, 1);
    rule.remove().await?;
    roll_to(t, "app:2").await.map(drop)
}
