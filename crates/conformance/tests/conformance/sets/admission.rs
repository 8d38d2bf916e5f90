//! Sets whose creations are refused or rewritten. Stock creates without end in most of these cases.

use shoal_testbed::Rewriter;

use super::*;

pub fn tests() -> Vec<Test> {
    tests![
        a_refused_pod_is_retried_ever_more_slowly,
        a_rewritten_image_restarts_no_pod,
        #[shoal_only]
        a_pod_that_is_rewritten_out_of_its_set_is_not_made_again,
        #[shoal_only]
        a_daemon_pod_that_loses_its_node_is_not_made_again,
        #[shoal_only]
        a_rewritten_revision_is_made_once,
        #[shoal_only]
        revisions_that_cannot_be_recognised_are_not_made_without_end,
    ]
}

const REVISED_IMAGE: &str = "/data/spec/template/spec/containers/0/image";

fn set(path: &str, value: Value) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

/// Creates a set of one pod in a namespace of its own, in which `resource` is rewritten.
async fn start(t: &Context, kind: &str, resource: &str, patch: Value) -> Result<(Objects, Rewriter)> {
    let space = space_for(t, kind).await?;
    let rule = Rewriter::install(t.cluster(), space.namespace(), resource, patch).await?;
    space.create(set_of_one(&space, kind, json!({}))).await?;
    Ok((space, rule))
}

/// How often the manager has tried to create one of `resource`.
fn attempts(t: &Context, space: &Objects, resource: &str) -> Result<usize> {
    let creations = t.cluster().audit()?.events(|it| {
        it.is_from_manager() && it.verb == "create" && it.resource == resource && it.namespace == space.namespace()
    })?;
    Ok(creations.len())
}

/// Waits for the first attempt, and sees that there are never more than `most`.
async fn attempts_stay_within(t: &Context, space: &Objects, resource: &str, most: usize) -> Result<()> {
    eventually("there is an attempt", || async {
        ensure!(attempts(t, space, resource)? > 0, "there is none");
        Ok(())
    })
    .await?;
    consistently(A_WHILE * 2, "the attempts are few", || async {
        let count = attempts(t, space, resource)?;
        ensure!(count <= most, "there are {count}");
        Ok(())
    })
    .await
}

async fn a_refused_pod_is_retried_ever_more_slowly(t: Context) -> Result<()> {
    for kind in KINDS {
        let space = space_for(&t, kind).await?;
        space.create(set_of_one(&space, kind, json!({"template": {"spec": {"priorityClassName": "missing"}}}))).await?;
        // Twenty doublings of the first delay would take over an hour. Changes to the set add a few attempts.
        attempts_stay_within(&t, &space, "pods", 20).await?;
    }
    Ok(())
}

async fn a_rewritten_image_restarts_no_pod(t: Context) -> Result<()> {
    for kind in KINDS {
        let (space, rule) = start(&t, kind, "pods", json!([set("/spec/containers/0/image", json!("mirror"))])).await?;
        assert_eq!(each(&rolled_out(&space, kind, 1).await?, image), ["mirror"]);
        pods_stay(&space).await?;
        rule.remove().await?;
    }
    Ok(())
}

/// The set makes one pod, and is then on hold until it is edited.
async fn check_hold(t: &Context, kind: &str, change: Value) -> Result<()> {
    let (space, rule) = start(t, kind, "pods", json!([change])).await?;
    attempts_stay_within(t, &space, "pods", 1).await?;
    wait_message(&space, kind, "FailedCreate", "an admission rule rewrote").await?;
    space.wait_count("pods", "", 0).await?;
    rule.remove().await?;
    edit(&space, kind, running("app:2")).await?;
    rolled_out(&space, kind, 1).await.map(drop)
}

async fn a_pod_that_is_rewritten_out_of_its_set_is_not_made_again(t: Context) -> Result<()> {
    for kind in KINDS {
        check_hold(&t, kind, set("/metadata/labels/app", json!("other"))).await?;
    }
    Ok(())
}

async fn a_daemon_pod_that_loses_its_node_is_not_made_again(t: Context) -> Result<()> {
    check_hold(&t, "daemonset", set("/spec/affinity", json!({}))).await
}

async fn a_rewritten_revision_is_made_once(t: Context) -> Result<()> {
    for kind in KINDS {
        let (space, rule) = start(&t, kind, "controllerrevisions", json!([set(REVISED_IMAGE, json!("other"))])).await?;
        assert_eq!(each(&rolled_out(&space, kind, 1).await?, image), ["app:1"]);
        attempts_stay_within(&t, &space, "controllerrevisions", 1).await?;
        rule.remove().await?;
    }
    Ok(())
}

async fn revisions_that_cannot_be_recognised_are_not_made_without_end(t: Context) -> Result<()> {
    let patch = json!([set(REVISED_IMAGE, json!("other")), set("/metadata/annotations", json!({}))]);
    let (space, rule) = start(&t, "statefulset", "controllerrevisions", patch).await?;
    wait_message(&space, "statefulset", "FailedCreate", "names for a revision").await?;
    attempts_stay_within(&t, &space, "controllerrevisions", 8).await?;
    rule.remove().await?;
    edit(&space, "statefulset", running("app:2")).await?;
    rolled_out(&space, "statefulset", 1).await.map(drop)
}
