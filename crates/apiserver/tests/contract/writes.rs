//! Creations, updates and patches.

use serde_json::{Value, json};

use crate::{context::*, fixtures::*, tests};

tests![
    a_creation_gets_its_identity_from_the_server,
    a_creation_is_refused_for_its_name_namespace_or_owners,
    a_write_that_changes_nothing_keeps_its_version,
    a_version_or_a_uid_is_a_precondition,
    a_dry_run_stores_nothing,
    status_and_spec_are_written_apart,
    some_metadata_is_written_with_the_status,
    the_generation_counts_what_each_kind_says,
    a_strategic_patch_merges_lists_by_key,
    an_apply_at_version_one_only_creates,
    a_binding_assigns_a_pod_once,
    workloads_get_their_defaults,
    a_job_gets_its_selector_and_labels,
    services_and_slices_get_their_defaults,
];

async fn a_creation_gets_its_identity_from_the_server(t: Context) {
    let meta =
        json!({"generateName": "web-", "uid": "mine", "generation": 7, "deletionTimestamp": "2030-01-01T00:00:00Z"});
    let set = with(workload("web"), json!({"metadata": meta, "status": {"replicas": 3}}));
    let set = with(set, json!({"metadata": {"name": null}}));
    let (a, b) = (t.create("replicasets", set.clone()).await.unwrap(), t.create("replicasets", set).await.unwrap());

    let meta = json!({"namespace": t.namespace, "generation": 1, "deletionTimestamp": null});
    assert_has(&a, json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": meta, "status": {"replicas": 0}}));
    assert!(name(&a).starts_with("web-") && name(&a).len() == 9 && name(&a) != name(&b));
    assert!(a["metadata"]["uid"] != b["metadata"]["uid"] && version(&a) < version(&b));
    assert_eq!(a["metadata"]["creationTimestamp"].as_str().unwrap().len(), "2030-01-01T00:00:00Z".len());
    assert_eq!(t.get(&format!("replicasets/{}", name(&a))).await, Ok(a));
}

async fn a_creation_is_refused_for_its_name_namespace_or_owners(t: Context) {
    t.create("configmaps", named("a")).await.unwrap();
    let create = async |meta| refusal(t.create("configmaps", json!({"metadata": meta})).await);
    assert_eq!(create(json!({"name": "a"})).await, "409 AlreadyExists");
    assert_eq!(create(json!({})).await, "422 Invalid");
    assert_eq!(create(json!({"name": "b", "namespace": "default"})).await, "400 BadRequest");
    assert_eq!(create(json!({"name": "b", "resourceVersion": "5"})).await, "500");
    assert_eq!(create(json!({"name": "b", "ownerReferences": [owner("x"), owner("y")]})).await, "422 Invalid");
    assert_eq!(create(json!(3)).await, "400 BadRequest");
    assert_eq!(refusal(t.create("/api/v1/namespaces/missing/configmaps", named("a")).await), "404 NotFound");
}

async fn a_write_that_changes_nothing_keeps_its_version(t: Context) {
    let created = t.create("replicasets", workload("a")).await.unwrap();
    let mut watch = t.watch_after("replicasets", &created).await;
    let nothing = json!({"metadata": {"finalizers": [], "labels": {"absent": null}}, "spec": {"replicas": null}});
    assert_eq!(t.put("replicasets/a", created.clone()).await.unwrap(), created);
    assert_eq!(t.put("replicasets/a/status", created.clone()).await.unwrap(), created);
    assert_eq!(t.patch(MERGE, "replicasets/a", nothing).await.unwrap(), created);
    t.create("replicasets", workload("end")).await.unwrap();
    watch.expect("ADDED end").await;
}

async fn a_version_or_a_uid_is_a_precondition(t: Context) {
    let stale = t.create("configmaps", named("a")).await.unwrap();
    t.patch(MERGE, "configmaps/a", json!({"data": {"k": "1"}})).await.unwrap();
    let edit = |meta| with(named("a"), json!({"metadata": meta, "data": {"k": "2"}}));
    let at_old_version = edit(json!({"resourceVersion": version(&stale).to_string()}));
    let of_a_namesake = edit(json!({"uid": "other"}));

    assert_eq!(refusal(t.put("configmaps/a", at_old_version.clone()).await), "409 Conflict");
    assert_eq!(refusal(t.put("configmaps/a", of_a_namesake.clone()).await), "409 Conflict");
    assert_eq!(refusal(t.patch(MERGE, "configmaps/a", at_old_version.clone()).await), "409 Conflict");
    assert_eq!(refusal(t.patch(MERGE, "configmaps/a", of_a_namesake.clone()).await), "422 Invalid");
    assert_eq!(refusal(t.patch(MERGE, "configmaps/a", with(at_old_version, of_a_namesake)).await), "409 Conflict");
    assert_eq!(refusal(t.put("configmaps/a", named("b")).await), "400 BadRequest");
    let unconditional = t.put("configmaps/a", edit(json!({}))).await.unwrap();
    assert_has(&unconditional, json!({"metadata": {"uid": stale["metadata"]["uid"]}, "data": {"k": "2"}}));

    t.delete("configmaps/a", Value::Null).await.unwrap();
    assert_eq!(refusal(t.patch(MERGE, "configmaps/a", stale.clone()).await), "404 NotFound");
    assert_eq!(refusal(t.put("configmaps/a", named("a")).await), "404 NotFound");
    assert_eq!(refusal(t.put("configmaps/a", stale).await), "404 NotFound");
}

async fn a_dry_run_stores_nothing(t: Context) {
    let created = t.create("configmaps", named("a")).await.unwrap();
    let imagined = t.create("configmaps?dryRun=All", named("b")).await.unwrap();
    assert_has(&imagined, json!({"metadata": {"name": "b", "resourceVersion": null}}));
    assert_eq!(refusal(t.create("configmaps?dryRun=All", named("a")).await), "409 AlreadyExists");
    let patched = t.patch(MERGE, "configmaps/a?dryRun=All", json!({"data": {"k": "v"}})).await.unwrap();
    assert_eq!((&patched["data"]["k"], version(&patched)), (&json!("v"), version(&created)));
    t.delete("configmaps/a?dryRun=All", Value::Null).await.unwrap();
    t.delete("configmaps/a", json!({"dryRun": ["All"]})).await.unwrap();
    assert_eq!((t.names("configmaps").await, t.get("configmaps/a").await), (vec!["a".to_owned()], Ok(created)));
}

async fn status_and_spec_are_written_apart(t: Context) {
    t.create("replicasets", workload("a")).await.unwrap();
    let both = |count: u32| json!({"spec": {"replicas": count}, "status": {"replicas": count}});
    let scaled = t.patch(MERGE, "replicasets/a", both(2)).await.unwrap();
    assert_has(&scaled, json!({"metadata": {"generation": 2}, "spec": {"replicas": 2}, "status": {"replicas": 0}}));
    let reported = t.patch(MERGE, "replicasets/a/status", both(3)).await.unwrap();
    assert_has(&reported, json!({"metadata": {"generation": 2}, "spec": {"replicas": 2}, "status": {"replicas": 3}}));
    // shoal sends no spec with a status.
    let bare = json!({"metadata": reported["metadata"], "status": {"replicas": 4}});
    let reported = t.put("replicasets/a/status", bare).await.unwrap();
    assert_has(&reported, json!({"spec": scaled["spec"], "status": {"replicas": 4}}));
    assert_eq!(refusal(t.patch(MERGE, "serviceaccounts/default/status", json!({})).await), "404 NotFound");
}

async fn some_metadata_is_written_with_the_status(t: Context) {
    let meta = json!({"labels": {"k": "v"}, "annotations": {"k": "v"}, "ownerReferences": [owner("x")]});
    let cases = [
        ("replicasets", workload("a"), json!({})),
        ("statefulsets", workload("a"), json!({})),
        ("jobs", job("a"), json!({})),
        ("deployments", workload("a"), json!({"labels": null})),
        ("pods", pod("a"), json!({"ownerReferences": null})),
    ];
    for (resource, object, ignored) in cases {
        t.create(resource, object).await.unwrap();
        let written = t.patch(MERGE, &format!("{resource}/a/status"), json!({"metadata": meta})).await.unwrap();
        assert_has(&written["metadata"], with(meta.clone(), ignored.clone()));
        assert_has(&written["metadata"], ignored);
        assert_eq!(written["metadata"]["generation"], 1, "{resource}");
    }
}

async fn the_generation_counts_what_each_kind_says(t: Context) {
    let slice = with(named("a"), json!({"addressType": "IPv4"}));
    let cases = [
        ("deployments", workload("a"), json!({"spec": {"replicas": 2}}), json!([1, 2, 3])),
        ("statefulsets", workload("a"), json!({"spec": {"replicas": 2}}), json!([1, 1, 2])),
        ("jobs", job("a"), json!({"spec": {"parallelism": 2}}), json!([1, 1, 2])),
        ("pods", pod("a"), json!({"spec": {"activeDeadlineSeconds": 2}}), json!([1, 1, 2])),
        ("endpointslices", slice, json!({"endpoints": [{"addresses": ["10.0.0.1"]}]}), json!([2, 2, 3])),
        ("leases", named("a"), json!({"spec": {"holderIdentity": "b"}}), json!([null, null, null])),
    ];
    for (resource, object, content, wanted) in cases {
        t.create(resource, object).await.unwrap();
        let mut generations = Vec::new();
        for patch in [labelled("a", json!({"k": "v"})), json!({"metadata": {"annotations": {"k": "v"}}}), content] {
            let patched = t.patch(MERGE, &format!("{resource}/a"), patch).await.unwrap();
            generations.push(patched["metadata"]["generation"].clone());
        }
        assert_eq!(json!(generations), wanted, "{resource}");
    }
}

async fn a_strategic_patch_merges_lists_by_key(t: Context) {
    t.create("pods", with(pod("a"), finalizers(&["x.io/a"]))).await.unwrap();
    let of_type = |names: &[&str]| Value::from_iter(names.iter().map(|name| json!({"type": name})));
    let report = async |status| t.patch(STRATEGIC, "pods/a/status", json!({"status": status})).await.unwrap();
    let [a, b, c, d] = ["A", "B", "C", "D"].map(|name| json!({"type": name, "status": "True", "reason": "Was"}));
    report(json!({"conditions": [a, b]})).await;

    let merged = report(json!({"conditions": [{"type": "B", "status": "False", "reason": null}, c]})).await;
    assert_has(&merged["status"]["conditions"], json!([a, {"type": "B", "status": "False", "reason": null}, c]));
    assert_has(&report(json!({"conditions": [d]})).await["status"]["conditions"], of_type(&["D", "A", "B", "C"]));
    let order = of_type(&["C", "B", "A", "D"]);
    let ordered = report(json!({"$setElementOrder/conditions": order, "conditions": [b]})).await;
    assert_has(&ordered["status"]["conditions"], order);
    assert_has(
        &t.patch(STRATEGIC, "pods/a", finalizers(&["x.io/b"])).await.unwrap(),
        finalizers(&["x.io/b", "x.io/a"]),
    );
    assert_has(&t.patch(MERGE, "pods/a", finalizers(&["x.io/c"])).await.unwrap(), finalizers(&["x.io/c"]));
}

async fn an_apply_at_version_one_only_creates(t: Context) {
    let apply = async |version: Option<&str>, data| {
        let meta = json!({"name": "a", "resourceVersion": version});
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, "data": data});
        t.patch(APPLY, "configmaps/a?fieldManager=test", object).await
    };
    assert!(version(&apply(Some("1"), json!({"k": "1"})).await.unwrap()) > 1);
    assert_eq!(refusal(apply(Some("1"), json!({"k": "2"})).await), "409 Conflict");
    assert_eq!(apply(None, json!({"k": "3"})).await.unwrap()["data"], json!({"k": "3"}));
}

async fn a_binding_assigns_a_pod_once(t: Context) {
    t.create("pods", pod("a")).await.unwrap();
    let binding = with(named("a"), json!({"target": {"name": "n1"}}));
    t.create("pods/a/binding", binding.clone()).await.unwrap();
    let status = json!({"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "True"}]});
    assert_has(&t.get("pods/a").await.unwrap(), json!({"spec": {"nodeName": "n1"}, "status": status}));
    assert_eq!(refusal(t.create("pods/a/binding", binding).await), "409 Conflict");
}

async fn workloads_get_their_defaults(t: Context) {
    let spec = async |resource, object| t.create(resource, object).await.unwrap()["spec"].take();
    let template = json!({"spec": {"restartPolicy": "Always", "terminationGracePeriodSeconds": 30}});
    assert_has(&spec("pods", pod("a")).await, template["spec"].clone());
    assert_has(&spec("replicasets", workload("a")).await, json!({"replicas": 1, "template": template}));
    let deployment = json!({
        "replicas": 1,
        "revisionHistoryLimit": 10,
        "progressDeadlineSeconds": 600,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}},
        "template": template,
    });
    assert_has(&spec("deployments", workload("a")).await, deployment);
    let recreating = json!({"strategy": {"type": "Recreate", "rollingUpdate": null}});
    assert_has(&spec("deployments", with(workload("b"), json!({"spec": recreating}))).await, recreating);
    let stateful_set = json!({
        "replicas": 1,
        "revisionHistoryLimit": 10,
        "podManagementPolicy": "OrderedReady",
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}},
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain", "whenScaled": "Retain"},
    });
    assert_has(&spec("statefulsets", workload("a")).await, stateful_set);
}

async fn a_job_gets_its_selector_and_labels(t: Context) {
    let bare = t.create("jobs", job("a")).await.unwrap();
    let uid = &bare["metadata"]["uid"];
    let labels = json!({
        "batch.kubernetes.io/controller-uid": uid,
        "batch.kubernetes.io/job-name": "a",
        "controller-uid": uid,
        "job-name": "a",
    });
    let spec = json!({
        "completions": 1,
        "parallelism": 1,
        "backoffLimit": 6,
        "completionMode": "NonIndexed",
        "podReplacementPolicy": "TerminatingOrFailed",
        "suspend": false,
        "selector": {"matchLabels": {"batch.kubernetes.io/controller-uid": uid}},
        "template": {"metadata": {"labels": labels}},
    });
    assert_has(&bare, json!({"metadata": {"labels": labels}, "spec": spec}));

    let own = json!({"metadata": {"labels": {"k": "v"}}, "spec": {"parallelism": 2}});
    let own = t.create("jobs", with(job("b"), own)).await.unwrap();
    assert_has(&own, json!({"metadata": {"labels": {"job-name": null}}, "spec": {"completions": null}}));
}

async fn services_and_slices_get_their_defaults(t: Context) {
    let service = async |name, ip: Option<&str>| {
        let spec = json!({"spec": {"clusterIP": ip, "ports": [{"port": 80}]}});
        t.create("services", with(named(name), spec)).await.unwrap()["spec"].take()
    };
    let (a, b, headless) = (service("a", None).await, service("b", None).await, service("c", Some("None")).await);
    assert_has(&a, json!({"type": "ClusterIP", "clusterIPs": [a["clusterIP"]], "ipFamilies": ["IPv4"]}));
    assert_has(&a["ports"], json!([{"protocol": "TCP", "targetPort": 80}]));
    assert_ne!(a["clusterIP"], b["clusterIP"]);
    assert_has(&headless, json!({"clusterIP": "None", "clusterIPs": ["None"]}));

    let slice = with(named("a"), json!({"addressType": "IPv4", "ports": [{"port": 80}]}));
    assert_has(&t.create("endpointslices", slice).await.unwrap(), json!({"ports": [{"name": "", "protocol": "TCP"}]}));
}
