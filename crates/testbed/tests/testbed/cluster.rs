//! The control plane, its identities and its audit log.

use shoal_testbed::harness::prelude::*;
use shoal_testbed::{Cluster, ClusterOptions, Identity, Objects};

pub fn tests() -> Vec<Test> {
    tests![
        a_user_may_do_only_what_rbac_grants,
        services_can_be_dual_stack,
        custom_resources_are_reached_by_any_of_their_names,
        the_audit_log_tells_the_managers_writes_from_others,
        a_bad_flag_is_reported_with_the_servers_words,
        #[alone]
        objects_and_nodes_outlive_a_restart_of_both_servers,
    ]
}

async fn a_user_may_do_only_what_rbac_grants(t: Context) -> Result<()> {
    let reader = Objects::new(t.cluster().client_for(&Identity::user("reader"))?, t.namespace());
    assert_eq!(reader.list("pods", "").await.err().as_ref().and_then(status_code), Some(403));
    t.kubectl("create role reader --verb=list --resource=pods").await?;
    t.kubectl("create rolebinding reader --role=reader --user=reader").await?;
    eventually("the grant takes effect", || reader.list("pods", "")).await.map(drop)
}

async fn services_can_be_dual_stack(t: Context) -> Result<()> {
    let service = fixtures::service("web").with(json!({"spec": {"ipFamilyPolicy": "RequireDualStack"}}));
    assert_eq!(t.create(service).await?["spec"]["ipFamilies"], json!(["IPv4", "IPv6"]));
    Ok(())
}

async fn custom_resources_are_reached_by_any_of_their_names(t: Context) -> Result<()> {
    t.create_crd(json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "widgets.example.com"},
        "spec": {
            "group": "example.com",
            "scope": "Namespaced",
            "names": {"kind": "Widget", "plural": "widgets", "shortNames": ["wi"]},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}],
        },
    }))
    .await?;
    let widget = t.create(json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}})).await?;
    for kind in ["Widget", "widget", "widgets", "wi", "widgets.example.com"] {
        assert_eq!(t.get(kind, "w").await?, widget);
    }
    assert!(t.get_opt("widgets.example.org", "w").await.is_err());
    Ok(())
}

async fn the_audit_log_tells_the_managers_writes_from_others(t: Context) -> Result<()> {
    let manager = Objects::new(t.cluster().client_for(&Identity::member("worker"))?, t.namespace());
    t.create(fixtures::config_map("users")).await?;
    manager.create(fixtures::config_map("managers")).await?;
    manager.create(fixtures::config_map("users")).await.err().context("a name was taken twice")?;
    eventually("both writes are logged", || async {
        let mut writes: Vec<_> = t.manager_writes()?.into_iter().map(|write| (write.name, write.code)).collect();
        writes.sort();
        ensure!(writes == [("managers".into(), 201), ("users".into(), 409)], "they are {writes:?}");
        Ok(())
    })
    .await?;
    assert_eq!(t.count_writes("create", "configmaps")?, 1);
    Ok(())
}

async fn a_bad_flag_is_reported_with_the_servers_words(_: Context) -> Result<()> {
    let options = ClusterOptions { api_server_args: vec!["--no-such-flag".into()], ..ClusterOptions::default() };
    let error = Cluster::start(options).await.err().context("it started")?.to_string();
    assert!(error.contains("kube-apiserver ended unexpectedly") && error.contains("--no-such-flag"), "{error}");
    Ok(())
}

async fn objects_and_nodes_outlive_a_restart_of_both_servers(t: Context) -> Result<()> {
    let before = t.create(fixtures::config_map("kept")).await?;
    t.cluster().stop_api_server().await?;
    assert!(t.get("configmap", "kept").await.is_err());
    t.cluster().restart_etcd().await?;
    t.cluster().start_api_server().await?;

    assert_eq!(t.get("configmap", "kept").await?, before);
    t.create(fixtures::pod("after")).await?;
    t.wait_for("pod", "after", |pod| pod["status"]["phase"] == "Running").await.map(drop)
}
