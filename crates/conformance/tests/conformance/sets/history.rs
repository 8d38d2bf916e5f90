//! The ControllerRevisions of both kinds of set.

use super::*;

/// The revision of [`rich_spec`], as stock stores it for a DaemonSet.
const RICH_DATA: &str = concat!(
    r#"{"spec":{"template":{"$patch":"replace","metadata":{"annotations":{"#,
    r#""note":"\u003ca\u003e \u0026 é 😀 \u2028\u2029 \"\\/ \b\f\n\t\u0001"},"labels":{"app":"web"}},"#,
    r#""spec":{"containers":[{"image":"app:1","imagePullPolicy":"IfNotPresent","name":"app","#,
    r#""resources":{"requests":{"cpu":"500m","memory":"1536Mi"}},"#,
    r#""terminationMessagePath":"/dev/termination-log","terminationMessagePolicy":"File"}],"#,
    r#""dnsPolicy":"ClusterFirst","initContainers":[{"image":"proxy:1","imagePullPolicy":"IfNotPresent","#,
    r#""name":"proxy","resources":{},"restartPolicy":"Always","#,
    r#""terminationMessagePath":"/dev/termination-log","terminationMessagePolicy":"File"}],"#,
    r#""nodeSelector":{"pool":"rich"},"restartPolicy":"Always","schedulerName":"default-scheduler","#,
    r#""securityContext":{},"terminationGracePeriodSeconds":30,"#,
    r#""tolerations":[{"effect":"NoExecute","key":"slow","operator":"Exists","tolerationSeconds":9007199254740993}],"#,
    r#""volumes":[{"emptyDir":{},"name":"scratch"}]}}}}"#,
);

pub fn tests() -> Vec<Test> {
    tests![
        a_stateful_set_stores_the_same_bytes_as_stock,
        a_daemon_set_stores_the_same_bytes_as_stock,
        undo_brings_a_revision_to_the_front,
        old_revisions_beyond_the_limit_are_deleted,
        a_revision_that_a_pod_uses_is_kept,
        a_taken_name_counts_as_a_collision,
        a_duplicate_revision_of_a_daemon_set_is_merged,
        a_revision_from_an_older_release_restarts_no_pod,
    ]
}

/// A template with all that two JSON encoders might spell differently.
pub fn rich_spec() -> Value {
    json!({"template": {
        "metadata": {"annotations": {"note": "<a> & é 😀 \u{2028}\u{2029} \"\\/ \u{8}\u{c}\n\t\u{1}"}},
        "spec": {
            "nodeSelector": {"pool": "rich"},
            "containers": [{"name": "app", "image": "app:1", "resources": {"requests": {"cpu": 0.5, "memory": "1.5Gi"}}}],
            "initContainers": [{"name": "proxy", "image": "proxy:1", "restartPolicy": "Always", "resources": {"limits": {}}}],
            "tolerations": [
                {"key": "slow", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": (1_i64 << 53) + 1},
            ],
            "volumes": [{"name": "scratch", "emptyDir": {}}],
        },
    }})
}

/// A namespace with one running pod of a set of this kind.
async fn start(t: &Context, kind: &str, spec: Value) -> Result<Objects> {
    let space = space_for(t, kind).await?;
    space.create(set_of_one(&space, kind, spec)).await?;
    rolled_out(&space, kind, 1).await?;
    Ok(space)
}

async fn roll(t: &Objects, kind: &str, image: &str) -> Result<Value> {
    edit(t, kind, running(image)).await?;
    Ok(rolled_out(t, kind, 1).await?.remove(0))
}

/// Waits until the revisions have these numbers and images, and returns them in that order.
async fn wait_history(t: &Objects, wanted: &[(i64, &str)]) -> Result<Vec<Value>> {
    eventually(&format!("the history is {wanted:?}"), || async {
        let mut revisions = t.list("controllerrevisions", "app=web").await?;
        let number = |revision: &Value| revision["revision"].as_i64().unwrap_or_default();
        revisions.sort_by_key(number);
        let found = each(&revisions, |revision| (number(revision), image(&revision["data"]["spec"]["template"])));
        ensure!(found == wanted, "it is {found:?}");
        Ok(revisions)
    })
    .await
}

/// A new object like a stored revision.
fn copy_of(revision: &Value, name: &str) -> Value {
    revision
        .clone()
        .with(json!({"metadata": {"name": name, "uid": null, "resourceVersion": null, "managedFields": null}}))
}

/// Checks the one revision of a set of [`rich_spec`], and returns it. A JSON reply would spell the data anew.
async fn check_rich_revision(t: &Context, set: Value, data: &str) -> Result<Value> {
    let cause = json!({"kubernetes.io/change-cause": "first"});
    let set = t.create(set.with(json!({"metadata": {"annotations": cause}}))).await?;
    let revision = t.wait_count("controllerrevisions", "app=web", 1).await?.remove(0);
    assert_eq!((&revision["revision"], owners(&revision)), (&json!(1), &controlled_by(&set)));
    assert_eq!(revision["metadata"]["annotations"], set["metadata"]["annotations"]);

    let path = format!("/apis/apps/v1/namespaces/{}/controllerrevisions/{}", t.namespace(), revision.name());
    let request = http::Request::get(path).header("accept", "application/vnd.kubernetes.protobuf");
    let reply = t.client().send(request.body(Vec::new().into())?).await?.into_body().collect_bytes().await?;
    let reply = String::from_utf8_lossy(&reply);
    // In the message, the data is followed by the tag of the revision's number.
    assert!(reply.contains(&format!("{data}\u{18}")), "{reply}");
    Ok(revision)
}

async fn a_stateful_set_stores_the_same_bytes_as_stock(t: Context) -> Result<()> {
    // Here stock's numbers go through floats.
    let data = RICH_DATA.replace("9007199254740993", "9007199254740992");
    let revision = check_rich_revision(&t, stateful_set(0, rich_spec()), &data).await?;
    assert_eq!([revision.name(), label(&revision, "controller.kubernetes.io/hash")], ["web-7d55b5949b", "7d55b5949b"]);
    Ok(())
}

async fn a_daemon_set_stores_the_same_bytes_as_stock(t: Context) -> Result<()> {
    let revision = check_rich_revision(&t, daemon_set(&t, rich_spec()), RICH_DATA).await?;
    assert_eq!(revision.name(), format!("web-{}", label(&revision, HASH_LABEL)));
    Ok(())
}

async fn undo_brings_a_revision_to_the_front(t: Context) -> Result<()> {
    for kind in KINDS {
        let space = start(&t, kind, json!({})).await?;
        let first = space.list("pods", "").await?.remove(0);
        roll(&space, kind, "app:2").await?;
        let kubectl = t.cluster().kubectl(space.namespace());
        kubectl.run(&format!("rollout undo {kind}/web")).await?;
        kubectl.run(&format!("rollout status {kind}/web --timeout=60s")).await?;
        let pod = &rolled_out(&space, kind, 1).await?[0];
        assert_eq!([image(pod), label(pod, HASH_LABEL)], ["app:1", label(&first, HASH_LABEL)]);
        wait_history(&space, &[(2, "app:2"), (3, "app:1")]).await?;
    }
    Ok(())
}

async fn old_revisions_beyond_the_limit_are_deleted(t: Context) -> Result<()> {
    for kind in KINDS {
        let space = start(&t, kind, json!({"revisionHistoryLimit": 1})).await?;
        for image in ["app:2", "app:3"] {
            roll(&space, kind, image).await?;
        }
        wait_history(&space, &[(2, "app:2"), (3, "app:3")]).await?;
        edit(&space, kind, json!({"revisionHistoryLimit": 0})).await?;
        wait_history(&space, &[(3, "app:3")]).await?;
    }
    Ok(())
}

async fn a_revision_that_a_pod_uses_is_kept(t: Context) -> Result<()> {
    for kind in KINDS {
        let space = start(&t, kind, json!({"revisionHistoryLimit": 0, "updateStrategy": {"type": "OnDelete"}})).await?;
        for (number, image) in [(2, "app:2"), (3, "app:3")] {
            edit(&space, kind, running(image)).await?;
            wait_history(&space, &[(1, "app:1"), (number, image)]).await?;
        }
    }
    Ok(())
}

async fn a_taken_name_counts_as_a_collision(t: Context) -> Result<()> {
    for kind in KINDS {
        let space = start(&t, kind, running("app:1").with(json!({"revisionHistoryLimit": 0}))).await?;
        let first = wait_history(&space, &[(1, "app:1")]).await?.remove(0);
        roll(&space, kind, "app:2").await?;
        let second = wait_history(&space, &[(2, "app:2")]).await?.remove(0);
        let foreign = json!({"metadata": {"labels": null, "ownerReferences": null}});
        space.create(copy_of(&second, first.name()).with(foreign)).await?;

        assert_eq!(image(&roll(&space, kind, "app:1").await?), "app:1");
        assert_ne!(wait_history(&space, &[(3, "app:1")]).await?[0].name(), first.name());
        wait_status(&space, kind, json!({"collisionCount": 1})).await?;
    }
    Ok(())
}

async fn a_duplicate_revision_of_a_daemon_set_is_merged(t: Context) -> Result<()> {
    let space = start(&t, "daemonset", json!({})).await?;
    let pod = space.list("pods", "").await?.remove(0);
    let original = wait_history(&space, &[(1, "app:1")]).await?.remove(0);
    let newer = json!({"metadata": {"labels": {HASH_LABEL: "twin"}}, "revision": 2});
    space.create(copy_of(&original, "web-twin").with(newer)).await?;
    prodding(&t, &space, "daemonset", wait_history(&space, &[(2, "app:1")])).await?;
    space.wait_for("pod", pod.name(), |pod| label(pod, HASH_LABEL) == "twin").await?;
    pods_stay(&space).await
}

/// Before 1.34, a template's metadata was stored with a null `creationTimestamp`.
async fn a_revision_from_an_older_release_restarts_no_pod(t: Context) -> Result<()> {
    let space = start(&t, "statefulset", json!({})).await?;
    let mut old = wait_history(&space, &[(1, "app:1")]).await?.remove(0);
    old["data"]["spec"]["template"]["metadata"]["creationTimestamp"] = Value::Null;
    old["metadata"] = json!({"name": "web-old", "labels": {"app": "web"}});
    t.create(old).await?;
    let labels = json!({HASH_LABEL: "web-old", "statefulset.kubernetes.io/pod-name": "web-0"});
    let pod = t.create(fixtures::pod("web").with(json!({"metadata": {"name": "web-0", "labels": labels}}))).await?;
    t.wait_for("pod", "web-0", |pod| pod.condition("Ready")["status"] == "True").await?;

    t.create(stateful_set(1, json!({}))).await?;
    assert_eq!(each(&rolled_out(&t, "statefulset", 1).await?, Json::uid), [pod.uid()]);
    assert_eq!(each(&t.list("controllerrevisions", "").await?, Json::name), ["web-old"]);
    Ok(())
}
