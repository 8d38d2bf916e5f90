//! The controllers of the API server's own kinds: admission policies, and the versions in which objects are stored.

use shoal_testbed::harness::prelude::*;

use crate::{extensions::Widgets, identity::KEYED};

const POLICY: &str = "validatingadmissionpolicy";
const MIGRATION: &str = "storageversionmigration";

pub fn tests() -> Vec<Test> {
    let mut all = tests![each_generation_of_a_policy_is_checked];
    all.extend(KEYED.of(tests![
        a_migration_stores_each_object_afresh,
        #[shoal_only]
        a_migration_of_an_unknown_kind_fails,
        a_server_s_storage_versions_go_with_its_lease,
    ]));
    all
}

async fn each_generation_of_a_policy_is_checked(t: Context) -> Result<()> {
    let name = t.unique("policy");
    let rule = json!({"apiGroups": ["apps"], "apiVersions": ["v1"], "resources": ["replicasets", "deployments"], "operations": ["CREATE"]});
    let sound = json!({"expression": "object.spec.template.spec.containers.all(c, c.image != params.data.banned)"});
    let spec = json!({
        "paramKind": {"apiVersion": "v1", "kind": "ConfigMap"},
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [sound],
    });
    let policy = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicy"});
    t.create(policy.with(json!({"metadata": {"name": name}, "spec": spec}))).await?;
    let checked = async |generation: u64| {
        let mut policy =
            t.wait_for(POLICY, &name, |policy| policy["status"]["observedGeneration"] == generation).await?;
        anyhow::Ok(policy["status"]["typeChecking"].take())
    };
    ensure!(checked(1).await? == json!({}));

    let faulty = json!({"expression": "true &&\n object.spec.paused", "messageExpression": "string(params.date)"});
    t.patch(POLICY, &name, json!({"spec": {"validations": [sound, faulty]}})).await?;
    let paused = "ERROR: <input>:2:13: undefined field 'paused'\n |  object.spec.paused\n | ............^\n";
    let date = "ERROR: <input>:1:14: undefined field 'date'\n | string(params.date)\n | .............^\n";
    let expected = json!([
        {"fieldRef": "spec.validations[1].expression", "warning": format!("apps/v1, Kind=ReplicaSet: {paused}")},
        {
            "fieldRef": "spec.validations[1].messageExpression",
            "warning": format!("apps/v1, Kind=Deployment: {date}\napps/v1, Kind=ReplicaSet: {date}"),
        },
    ]);
    let checking = checked(2).await?;
    ensure!(checking["expressionWarnings"] == expected, "{checking}");

    t.patch(POLICY, &name, json!({"spec": {"validations": [sound]}})).await?;
    ensure!(checked(3).await?["expressionWarnings"].is_null());
    t.delete(POLICY, &name).await
}

async fn migrate(t: &Context, group: &str, version: &str, resource: &str) -> Result<String> {
    let migration = json!({
        "apiVersion": "storagemigration.k8s.io/v1alpha1",
        "kind": "StorageVersionMigration",
        "metadata": {"name": t.unique(version)},
        "spec": {"resource": {"group": group, "version": version, "resource": resource}},
    });
    Ok(t.create(migration).await?.name().to_owned())
}

async fn a_migration_stores_each_object_afresh(t: Context) -> Result<()> {
    let widgets = Widgets::new(&t);
    let kind = widgets.kind();
    widgets.define(&t, "Namespaced").await?;
    let mut before = Vec::new();
    for name in ["a", "b", "c"] {
        before.push(t.create(widgets.widget(name)).await?);
    }
    let v1 = t.get("crd", &kind).await?["spec"]["versions"][0].take();
    let versions = [v1.clone().with(json!({"storage": false})), v1.with(json!({"name": "v2"}))];
    t.patch("crd", &kind, json!({"spec": {"versions": versions}})).await?;
    let is_rewritten =
        |old: &Value, new: &Value| old["metadata"]["resourceVersion"] != new["metadata"]["resourceVersion"];
    eventually("the server stores the new version", || async {
        ensure!(is_rewritten(&before[0], &t.patch(&kind, "a", json!({})).await?));
        Ok(())
    })
    .await?;

    let (resource, group) = kind.split_once('.').context("a kind with no group")?;
    let name = migrate(&t, group, "v2", resource).await?;
    t.wait_for(MIGRATION, &name, |it| it["status"]["resourceVersion"].is_string()).await?;
    // Stock waits until its cache of the kind has passed that version, which on an old etcd takes a write.
    t.create(widgets.widget("later")).await?;
    let done = t.wait_for(MIGRATION, &name, |it| it.condition("Succeeded")["status"] == "True").await?;
    let running = done.condition("Running");
    ensure!(running["status"] == "False" && running["reason"] == "StorageVersionMigrationInProgress", "{done}");
    ensure!(done.condition("Succeeded")["reason"] == "StorageVersionMigrationSucceeded", "{done}");
    for old in &before {
        let new = t.get(&kind, old.name()).await?;
        ensure!(is_rewritten(old, &new) && new["metadata"]["generation"] == 1, "{new}");
    }
    t.delete("crd", &kind).await
}

/// Stock leaves such a migration with no status.
async fn a_migration_of_an_unknown_kind_fails(t: Context) -> Result<()> {
    for (version, resource) in [("v1", "unicorns"), ("v9", "secrets")] {
        let name = migrate(&t, "", version, resource).await?;
        let migration = t.wait_for(MIGRATION, &name, |it| it.condition("Failed")["status"] == "True").await?;
        let failed = migration.condition("Failed");
        ensure!(failed["reason"] == "StorageVersionMigrationFailed", "{failed}");
        ensure!(failed["message"] == "resource does not exist in discovery", "{failed}");
    }
    Ok(())
}

async fn a_server_s_storage_versions_go_with_its_lease(t: Context) -> Result<()> {
    const KIND: &str = "storageversions";
    let (system, name) = (t.within("kube-system"), "example.com.gadgets");
    for (server, identity) in [("old", "kube-apiserver"), ("new", "kube-apiserver"), ("impostor", "other")] {
        let metadata = json!({"name": t.unique(server), "labels": {"apiserver.kubernetes.io/identity": identity}});
        let spec = json!({"leaseDurationSeconds": 3600, "renewTime": "2999-01-01T00:00:00.000000Z"});
        system
            .create(
                json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}),
            )
            .await?;
    }
    let entries = [("old", "v1"), ("new", "v2"), ("impostor", "v2"), ("unknown", "v2")].map(|(server, version)| {
        json!({"apiServerID": t.unique(server), "encodingVersion": version, "decodableVersions": ["v1", "v2"], "servedVersions": ["v2"]})
    });
    let object = json!({"apiVersion": "internal.apiserver.k8s.io/v1alpha1", "kind": "StorageVersion", "metadata": {"name": name}});
    t.create(object).await?;
    t.patch_status(KIND, name, json!({"status": {"storageVersions": entries}})).await?;
    let wait_left = async |left: &[Value], common: Value, reason: &str| {
        let version = t.wait_for(KIND, name, |it| it["status"]["storageVersions"] == json!(left)).await?;
        let agreed = version.condition("AllEncodingVersionsEqual")["reason"] == reason;
        ensure!(agreed && version["status"]["commonEncodingVersion"] == common, "{version}");
        Ok(())
    };
    wait_left(&entries[..2], Value::Null, "CommonEncodingVersionUnset").await?;
    system.delete("lease", &t.unique("old")).await?;
    wait_left(&entries[1..2], json!("v2"), "CommonEncodingVersionSet").await?;
    system.delete("lease", &t.unique("new")).await?;
    t.wait_gone(KIND, name).await?;
    t.get(KIND, "core.pods").await.map(drop)
}
