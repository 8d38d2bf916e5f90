//! A Deployment's old ReplicaSets, and going back to one.

use super::*;

const ROLLBACK_TO: &str = "deprecated.deployment.rollback.to";
const CAUSE: &str = "kubernetes.io/change-cause";

pub fn tests() -> Vec<Test> {
    tests![
        a_template_that_returns_revives_its_replica_set,
        history_beyond_the_limit_is_deleted,
        an_annotation_asks_for_a_rollback,
    ]
}

async fn a_template_that_returns_revives_its_replica_set(t: Context) -> Result<()> {
    deploy(&t, 1, running("app:a")).await?;
    for image in ["app:b", "app:a", "app:b", "app:a"] {
        roll_to(&t, image).await?;
    }
    let sets = wait_sizes(&t, &[0, 1]).await?;
    let past = |set| [annotation(set, REVISION), annotation(set, "deployment.kubernetes.io/revision-history")];
    assert_eq!(sets.iter().map(past).collect::<Vec<_>>(), [["4", "2"], ["5", "1,3"]]);
    t.wait_for("deployment", "web", |deployment| annotation(deployment, REVISION) == "5").await.map(drop)
}

async fn history_beyond_the_limit_is_deleted(t: Context) -> Result<()> {
    deploy(&t, 1, json!({"revisionHistoryLimit": 1})).await?;
    for image in ["app:2", "app:3"] {
        roll_to(&t, image).await?;
    }
    assert_eq!(annotation(&wait_sizes(&t, &[0, 1]).await?[0], REVISION), "2");
    edit(&t, json!({"revisionHistoryLimit": 0, "paused": true})).await?;
    wait_sizes(&t, &[1]).await.map(drop)
}

async fn an_annotation_asks_for_a_rollback(t: Context) -> Result<()> {
    let annotate = async |annotations: Value| {
        t.patch("deployment", "web", json!({"metadata": {"annotations": annotations}})).await?;
        t.wait_for("deployment", "web", |deployment| annotation(deployment, ROLLBACK_TO).is_empty()).await
    };
    t.create(fixtures::deployment("web", 1).with(json!({"metadata": {"annotations": {CAUSE: "first"}}}))).await?;
    let first = t.wait_rolled_out("web").await?;
    t.patch("deployment", "web", json!({"metadata": {"annotations": {CAUSE: "second"}}, "spec": running("app:2")}))
        .await?;
    t.wait_rolled_out("web").await?;

    for (revision, reason) in
        [("7", "DeploymentRollbackRevisionNotFound"), ("2", "DeploymentRollbackTemplateUnchanged")]
    {
        assert_eq!(annotation(&annotate(json!({ROLLBACK_TO: revision})).await?, CAUSE), "second");
        assert_eq!(t.wait_event("deployment", "web", reason).await?["type"], "Warning");
    }
    let restored = annotate(json!({ROLLBACK_TO: "0"})).await?;
    assert_eq!((&restored["spec"], annotation(&restored, CAUSE)), (&first["spec"], "first"));
    let event = t.wait_event("deployment", "web", "DeploymentRollback").await?;
    assert_eq!(event["message"], "Rolled back deployment \"web\" to revision 1");
    Ok(())
}
