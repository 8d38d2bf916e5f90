//! Deletions, finalizers and grace periods.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{context::*, fixtures::*, tests};

tests![
    a_deletion_checks_its_preconditions,
    some_kinds_answer_a_deletion_with_the_object,
    a_finalizer_keeps_an_object_until_it_is_removed,
    the_propagation_policy_becomes_a_finalizer,
    a_running_pod_has_a_grace_period_that_can_only_shrink,
    a_pod_that_does_not_run_is_marked_and_removed_at_once,
    a_pod_waits_for_both_its_kubelet_and_its_finalizers,
    a_collection_is_deleted_by_selector,
    a_namespace_takes_nothing_new_and_goes_when_finalized,
];

fn bound_pod(name: &str) -> Value {
    with(pod(name), json!({"spec": {"nodeName": "n1"}}))
}

fn grace(seconds: i64) -> Value {
    json!({"gracePeriodSeconds": seconds})
}

async fn a_deletion_checks_its_preconditions(t: Context) {
    let meta = t.create("configmaps", named("a")).await.unwrap()["metadata"].take();
    let delete = async |preconditions| t.delete("configmaps/a", json!({"preconditions": preconditions})).await;
    assert_eq!(refusal(delete(json!({"uid": "other", "resourceVersion": null})).await), "409 Conflict");
    assert_eq!(refusal(delete(json!({"uid": meta["uid"], "resourceVersion": "1"})).await), "409 Conflict");
    delete(json!({"uid": meta["uid"], "resourceVersion": meta["resourceVersion"]})).await.unwrap();
    assert_eq!(refusal(delete(json!({"uid": meta["uid"]})).await), "404 NotFound");
}

async fn some_kinds_answer_a_deletion_with_the_object(t: Context) {
    let service = with(named("a"), json!({"spec": {"ports": [{"port": 80}]}}));
    let cases = [
        ("replicasets", workload("a"), "Status"),
        ("leases", named("a"), "Status"),
        ("pods", pod("a"), "Pod"),
        ("serviceaccounts", named("a"), "ServiceAccount"),
        ("services", service, "Service"),
    ];
    for (resource, object, kind) in cases {
        t.create(resource, object).await.unwrap();
        assert_eq!(t.delete(&format!("{resource}/a"), Value::Null).await.unwrap()["kind"], kind);
    }
}

async fn a_finalizer_keeps_an_object_until_it_is_removed(t: Context) {
    let created = t.create("replicasets", with(workload("a"), finalizers(&["x.io/a"]))).await.unwrap();
    let mut watch = t.watch_after("replicasets", &created).await;
    let marked = t.delete("replicasets/a", Value::Null).await.unwrap();
    assert_has(&marked["metadata"], json!({"generation": 2, "deletionGracePeriodSeconds": 0}));
    assert!(marked["metadata"]["deletionTimestamp"].is_string());
    assert_eq!(t.delete("replicasets/a", Value::Null).await.unwrap(), marked);
    assert_eq!(refusal(t.patch(MERGE, "replicasets/a", finalizers(&["x.io/a", "x.io/b"])).await), "422 Invalid");

    let released = t.patch(MERGE, "replicasets/a", finalizers(&[])).await.unwrap();
    assert_eq!((&released["metadata"]["finalizers"], version(&released)), (&Value::Null, version(&marked)));
    assert_eq!(watch.expect("MODIFIED a").await, marked);
    assert_has(&watch.expect("DELETED a").await, finalizers(&["x.io/a"]));
}

async fn the_propagation_policy_becomes_a_finalizer(t: Context) {
    let delete =
        async |target, policy: Option<&str>| t.delete(target, json!({"propagationPolicy": policy})).await.unwrap();
    t.create("replicasets", workload("a")).await.unwrap();
    assert_has(&delete("replicasets/a", Some("Foreground")).await, finalizers(&["foregroundDeletion"]));
    assert_has(&delete("replicasets/a", None).await, finalizers(&["foregroundDeletion"]));
    let by_query = t.delete("replicasets/a?propagationPolicy=Orphan", Value::Null).await.unwrap();
    assert_has(&by_query, finalizers(&["orphan"]));
    delete("replicasets/a", Some("Background")).await;
    assert_eq!(refusal(t.get("replicasets/a").await), "404 NotFound");

    t.create("jobs", job("a")).await.unwrap();
    assert_has(&delete("jobs/a", None).await, finalizers(&["orphan"]));
}

async fn a_running_pod_has_a_grace_period_that_can_only_shrink(t: Context) {
    let second =
        |pod: &Value, field| pod["metadata"][field].as_str().unwrap().parse::<Timestamp>().unwrap().as_second();
    let mut watch = t.watch_after("pods", &t.create("pods", bound_pod("a")).await.unwrap()).await;
    let marked = t.delete("pods/a", Value::Null).await.unwrap();
    assert_has(&marked["metadata"], json!({"deletionGracePeriodSeconds": 30, "generation": 2}));
    assert!(second(&marked, "deletionTimestamp") >= second(&marked, "creationTimestamp") + 30);
    assert_eq!(t.delete("pods/a", Value::Null).await.unwrap(), marked);
    assert_eq!(t.delete("pods/a", grace(60)).await.unwrap(), marked);
    let hurried = t.delete("pods/a", grace(25)).await.unwrap();
    assert_eq!(second(&hurried, "deletionTimestamp"), second(&marked, "deletionTimestamp") - 5);

    t.delete("pods/a?gracePeriodSeconds=0", Value::Null).await.unwrap();
    for (outline, seconds) in [("MODIFIED a", 30), ("MODIFIED a", 25), ("MODIFIED a", 0), ("DELETED a", 0)] {
        assert_eq!(watch.expect(outline).await["metadata"]["deletionGracePeriodSeconds"], seconds);
    }
}

async fn a_pod_that_does_not_run_is_marked_and_removed_at_once(t: Context) {
    t.create("pods", pod("unbound")).await.unwrap();
    t.create("pods", bound_pod("finished")).await.unwrap();
    let finished = t.patch(MERGE, "pods/finished/status", json!({"status": {"phase": "Succeeded"}})).await.unwrap();
    let mut watch = t.watch_after("pods", &finished).await;
    for name in ["unbound", "finished"] {
        let reply = t.delete(&format!("pods/{name}"), grace(30)).await.unwrap();
        assert_eq!(watch.expect(&format!("MODIFIED {name}")).await["metadata"]["deletionGracePeriodSeconds"], 0);
        assert_eq!(watch.expect(&format!("DELETED {name}")).await, reply);
    }
}

async fn a_pod_waits_for_both_its_kubelet_and_its_finalizers(t: Context) {
    for name in ["a", "b"] {
        t.create("pods", with(bound_pod(name), finalizers(&["x.io/a"]))).await.unwrap();
        t.delete(&format!("pods/{name}"), Value::Null).await.unwrap();
    }
    t.patch(MERGE, "pods/a", finalizers(&[])).await.unwrap();
    t.delete("pods/b", grace(0)).await.unwrap();
    assert_eq!(t.names("pods").await, ["a", "b"]);
    t.delete("pods/a", grace(0)).await.unwrap();
    t.patch(MERGE, "pods/b", finalizers(&[])).await.unwrap();
    assert!(t.names("pods").await.is_empty());
}

async fn a_collection_is_deleted_by_selector(t: Context) {
    t.create("configmaps", labelled("gone", json!({"k": "v"}))).await.unwrap();
    t.create("configmaps", with(labelled("held", json!({"k": "v"})), finalizers(&["x.io/a"]))).await.unwrap();
    t.create("configmaps", named("other")).await.unwrap();
    let reply = t.delete("configmaps?labelSelector=k=v", json!({"propagationPolicy": "Background"})).await.unwrap();
    assert_has(&reply, json!({"items": [named("gone"), named("held")]}));
    let [held, other] = [json!(0), Value::Null].map(|grace| json!({"metadata": {"deletionGracePeriodSeconds": grace}}));
    assert_has(&t.get("configmaps").await.unwrap(), json!({"items": [held, other]}));
}

async fn a_namespace_takes_nothing_new_and_goes_when_finalized(t: Context) {
    let (path, spec) = (format!("namespaces/{}", t.namespace), json!({"finalizers": ["kubernetes"]}));
    let active = labelled(&t.namespace, json!({"kubernetes.io/metadata.name": t.namespace}));
    assert_has(&t.get(&path).await.unwrap(), with(active, json!({"spec": spec, "status": {"phase": "Active"}})));
    t.create("configmaps", named("old")).await.unwrap();
    let marked = t.delete(&path, Value::Null).await.unwrap();
    assert_has(&marked, json!({"metadata": {"deletionGracePeriodSeconds": null}, "status": {"phase": "Terminating"}}));
    assert_eq!(t.delete(&path, Value::Null).await.unwrap(), marked);

    // The real server's admission reads Namespaces from a cache.
    until("creations are refused", async || t.create("configmaps?dryRun=All", named("new")).await.is_err()).await;
    assert_eq!(refusal(t.create("configmaps", named("new")).await), "403 Forbidden NamespaceTerminating");
    t.patch(MERGE, "configmaps/old", json!({"data": {"k": "v"}})).await.unwrap();

    let finalized = with(marked, json!({"spec": {"finalizers": []}}));
    assert_eq!(t.put(&path, finalized.clone()).await.unwrap()["spec"], spec);
    t.put(&format!("{path}/finalize"), finalized).await.unwrap();
    assert_eq!(refusal(t.get(&path).await), "404 NotFound");
    assert_eq!(t.names("configmaps").await, ["old"]);
    let update = async || t.patch(MERGE, "configmaps/old", json!({"data": {"k": "w"}})).await;
    until("updates are refused", async || update().await.is_err()).await;
    assert_eq!(refusal(update().await), "404 NotFound");
}
