//! ClusterRoles that gather the rules of others.

use shoal_testbed::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![an_aggregate_follows_the_roles_that_it_selects, the_built_in_roles_are_filled]
}

fn rules(verbs: &[&str]) -> Value {
    verbs.iter().map(|verb| json!({"apiGroups": [""], "resources": ["pods"], "verbs": [verb]})).collect()
}

async fn an_aggregate_follows_the_roles_that_it_selects(t: Context) -> Result<()> {
    let labels = |team: &str| json!({t.namespace(): team});
    let role = |suffix: &str, team: &str, verbs: &[&str]| {
        let metadata = json!({"name": t.unique(suffix), "labels": labels(team)});
        json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": metadata, "rules": rules(verbs)})
    };
    let selecting = |teams: &[&str]| {
        let selectors: Vec<_> = teams.iter().map(|team| json!({"matchLabels": labels(team)})).collect();
        json!({"aggregationRule": {"clusterRoleSelectors": selectors}})
    };
    let wait_rules = async |suffix: &str, verbs: &[&str]| {
        let wanted = if verbs.is_empty() { Value::Null } else { rules(verbs) };
        t.wait_for("clusterrole", &t.unique(suffix), |role| role["rules"] == wanted).await
    };

    t.create(role("outer", "none", &[]).with(selecting(&["inner"]))).await?;
    t.create(role("inner", "inner", &["delete"]).with(selecting(&["b", "a"]))).await?;
    for part in [role("y", "a", &["list", "get"]), role("x", "a", &["watch"]), role("z", "b", &["get"])] {
        t.create(part).await?;
    }
    let inner = wait_rules("inner", &["get", "watch", "list"]).await?;
    let mut managers = inner["metadata"]["managedFields"].as_array().into_iter().flatten();
    ensure!(managers.any(|it| it["manager"] == "clusterrole-aggregation-controller" && it["operation"] == "Apply"));
    wait_rules("outer", &["get", "watch", "list"]).await?;

    t.patch("clusterrole", &t.unique("inner"), json!({"rules": rules(&["escalate"])})).await?;
    wait_rules("inner", &["get", "watch", "list"]).await?;
    t.patch("clusterrole", &t.unique("y"), json!({"metadata": {"labels": null}})).await?;
    wait_rules("outer", &["get", "watch"]).await?;
    t.delete("clusterrole", &t.unique("x")).await?;
    t.delete("clusterrole", &t.unique("z")).await?;
    wait_rules("outer", &[]).await.map(drop)
}

async fn the_built_in_roles_are_filled(t: Context) -> Result<()> {
    let viewing = t.get("clusterrole", "system:aggregate-to-view").await?["rules"][0].take();
    t.wait_for("clusterrole", "admin", |admin| admin["rules"].as_array().is_some_and(|it| it.contains(&viewing)))
        .await?;
    Ok(())
}
