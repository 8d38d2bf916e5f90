//! Lists and watches.

use serde_json::{Value, json};

use crate::{context::*, fixtures::*, tests};

tests![
    a_missing_object_differs_from_a_missing_path,
    label_selectors_filter_a_list,
    field_selectors_exclude_namespaces_and_find_the_pods_of_a_node,
    pages_show_one_revision,
    a_list_is_as_fresh_as_it_asks,
    a_watch_replays_what_followed_its_version,
    a_watch_from_zero_begins_with_what_there_is,
    an_object_that_leaves_a_filter_is_deleted_as_it_was,
    a_bookmark_shows_what_the_filter_hid,
    a_quiet_cache_moves_only_if_etcd_reports_progress,
    a_watch_from_the_future_is_silent,
];

async fn a_missing_object_differs_from_a_missing_path(t: Context) {
    let missing = json!({"code": 404, "reason": "NotFound", "message": r#"replicasets.apps "a" not found"#});
    assert_has(&t.get("replicasets/a").await.unwrap_err(), missing);
    let unserved = json!({"code": 404, "message": "the server could not find the requested resource"});
    assert_has(&t.get("widgets/a").await.unwrap_err(), unserved);
}

async fn label_selectors_filter_a_list(t: Context) {
    for (name, labels) in [("c", json!({})), ("b", json!({"x.io/k": "2", "j": "1"})), ("a", json!({"x.io/k": "1"}))] {
        t.create("configmaps", labelled(name, labels)).await.unwrap();
    }
    let cases = [
        ("", "abc"),
        ("x.io/k=1", "a"),
        ("x.io/k==2", "b"),
        ("x.io/k!=1", "bc"),
        ("x.io/k", "ab"),
        ("!x.io/k", "c"),
        ("x.io/k+in+(1,+2),!j", "a"),
        ("x.io/k+notin+(2,3)", "ac"),
    ];
    for (selector, wanted) in cases {
        assert_eq!(t.names(&format!("configmaps?labelSelector={selector}")).await.concat(), wanted, "{selector}");
    }
    assert_eq!(refusal(t.get("configmaps?labelSelector=k+in+1").await), "400 BadRequest");
}

async fn field_selectors_exclude_namespaces_and_find_the_pods_of_a_node(t: Context) {
    let (other, mark) = (t.beside(t.server.clone(), "-other").await, &t.namespace);
    let on = |name, node| with(pod(name), json!({"metadata": {"labels": {"test": mark}}, "spec": {"nodeName": node}}));
    t.create("pods", on("a", "n1")).await.unwrap();
    other.create("pods", on("b", "n1")).await.unwrap();
    other.create("pods", on("c", "")).await.unwrap();

    let excluding = format!("metadata.namespace!={mark},metadata.namespace!=default");
    for (selector, wanted) in [(&*excluding, "bc"), ("metadata.name=a", "a"), ("spec.nodeName=", "c")] {
        let all = format!("/api/v1/pods?labelSelector=test={mark}&fieldSelector={selector}");
        assert_eq!(t.names(&all).await.concat(), wanted, "{selector}");
    }
    assert_eq!(t.names("pods?fieldSelector=spec.nodeName=n1").await, ["a"]);
    assert_eq!(refusal(t.get("pods?fieldSelector=spec.hostname=a").await), "400 BadRequest");
    assert_eq!(refusal(t.get("nodes?fieldSelector=metadata.namespace!=a").await), "400 BadRequest");
}

async fn pages_show_one_revision(t: Context) {
    for name in ["a", "b", "c"] {
        t.create("configmaps", named(name)).await.unwrap();
    }
    let first = t.get("configmaps?limit=2").await.unwrap();
    assert_has(&first, json!({"kind": "ConfigMapList", "items": [named("a"), named("b")]}));
    assert!(first["items"][0]["kind"].is_null());
    assert_eq!(t.names("configmaps?limit=2&resourceVersion=0").await, ["a", "b", "c"]);

    t.delete("configmaps/c", Value::Null).await.unwrap();
    t.create("configmaps", named("d")).await.unwrap();
    let token = first["metadata"]["continue"].as_str().unwrap();
    let last = t.get(&format!("configmaps?limit=2&continue={token}")).await.unwrap();
    assert_has(&last, json!({"items": [named("c")], "metadata": {"continue": null}}));
    assert_eq!(version(&last), version(&first));
}

async fn a_list_is_as_fresh_as_it_asks(t: Context) {
    let written = version(&t.create("leases", named("a")).await.unwrap());
    let of_another_kind = version(&t.create("configmaps", named("b")).await.unwrap());
    let not_older_than = |floor| format!("leases?resourceVersionMatch=NotOlderThan&resourceVersion={floor}");
    for (target, floor) in [(not_older_than(written), written), ("leases".to_owned(), of_another_kind)] {
        let list = t.get(&target).await.unwrap();
        assert_has(&list, json!({"items": [named("a")]}));
        assert!(version(&list) >= floor);
    }
    assert_eq!(refusal(t.get(&not_older_than(1 << 40)).await), "504 Timeout ResourceVersionTooLarge");
}

async fn a_watch_replays_what_followed_its_version(t: Context) {
    let created = t.create("configmaps", named("a")).await.unwrap();
    let patched = t.patch(MERGE, "configmaps/a", json!({"data": {"k": "v"}})).await.unwrap();
    let mut watch = t.watch_after("configmaps", &created).await;
    t.beside(t.server.clone(), "-other").await.create("configmaps", named("elsewhere")).await.unwrap();
    t.delete("configmaps/a", Value::Null).await.unwrap();
    t.create("configmaps", named("b")).await.unwrap();

    assert_eq!(watch.expect("MODIFIED a").await, patched);
    let deleted = watch.expect("DELETED a").await;
    assert_eq!(deleted["data"], patched["data"]);
    assert!(version(&patched) < version(&deleted) && version(&deleted) < version(&watch.expect("ADDED b").await));
}

async fn a_watch_from_zero_begins_with_what_there_is(t: Context) {
    t.create("configmaps", named("a")).await.unwrap();
    let patched = t.patch(MERGE, "configmaps/a", json!({"data": {"k": "v"}})).await.unwrap();
    // Such a watch takes the cache as it is, so wait for that.
    t.get(&format!("configmaps?resourceVersion={}", version(&patched))).await.unwrap();
    let mut watch = t.watch("configmaps", "timeoutSeconds=1&resourceVersion=0").await;
    assert_eq!(watch.expect("ADDED a").await, patched);
    assert_eq!(watch.next().await, None);
}

async fn an_object_that_leaves_a_filter_is_deleted_as_it_was(t: Context) {
    let relabel = async |slot| t.patch(MERGE, "configmaps/a", labelled("a", json!({"slot": slot}))).await.unwrap();
    let created = t.create("configmaps", named("a")).await.unwrap();
    let mut watch =
        t.watch("configmaps", &format!("resourceVersion={}&labelSelector=slot+in+(1,2)", version(&created))).await;
    let [_, entered, moved, left, _] =
        [relabel("0").await, relabel("1").await, relabel("2").await, relabel("3").await, relabel("4").await];
    t.create("configmaps", labelled("end", json!({"slot": "1"}))).await.unwrap();

    assert_eq!(watch.expect("ADDED a").await, entered);
    assert_eq!(watch.expect("MODIFIED a").await, moved);
    let stamp = json!({"metadata": {"resourceVersion": version(&left).to_string()}});
    assert_eq!(watch.expect("DELETED a").await, with(moved, stamp));
    watch.expect("ADDED end").await;
}

async fn a_bookmark_shows_what_the_filter_hid(t: Context) {
    let start = version(&t.create("configmaps", named("a")).await.unwrap());
    let query = format!("resourceVersion={start}&labelSelector=none&timeoutSeconds=5");
    let mut plain = t.watch("configmaps", &query).await;
    let mut marked = t.watch("configmaps", &format!("{query}&allowWatchBookmarks=true")).await;
    let hidden = t.create("configmaps", named("b")).await.unwrap();

    assert!(version(&marked.expect("BOOKMARK").await) >= version(&hidden));
    while let Some((event_type, _)) = marked.next().await {
        assert_eq!(event_type, "BOOKMARK");
    }
    assert_eq!(plain.next().await, None);
}

async fn a_quiet_cache_moves_only_if_etcd_reports_progress(t: Context) {
    // No other test touches Secrets.
    let last = version(&t.create("secrets", named("a")).await.unwrap());
    let query = format!("resourceVersion={last}&timeoutSeconds=4&allowWatchBookmarks=true");
    let elsewhere = version(&t.create("configmaps", named("a")).await.unwrap());
    assert_eq!(t.watch("secrets", &query).await.next().await, None, "a bookmark came with no news");

    assert!(version(&t.get("secrets").await.unwrap()) >= elsewhere);
    let later = version(&t.create("configmaps", named("b")).await.unwrap());
    let fresh = format!("secrets?resourceVersionMatch=NotOlderThan&resourceVersion={later}");
    let (list, mut unversioned) = tokio::join!(t.get(&fresh), t.watch("secrets", ""));
    if t.server.has_progress_requests() {
        assert!(version(&list.unwrap()) >= later);
        unversioned.expect("ADDED a").await;
        assert!(version(&t.watch("secrets", &query).await.expect("BOOKMARK").await) >= later);
    } else {
        assert_eq!(refusal(list), "504 Timeout ResourceVersionTooLarge");
        assert_eq!(unversioned.expect("ERROR").await["code"], 504);
        assert_eq!(version(&t.get("secrets?resourceVersion=0").await.unwrap()), last);
    }
}

async fn a_watch_from_the_future_is_silent(t: Context) {
    let mut watch = t.watch("configmaps", "resourceVersion=1000000000&timeoutSeconds=4&allowWatchBookmarks=true").await;
    t.create("configmaps", named("a")).await.unwrap();
    assert_eq!(watch.next().await, None);
}
