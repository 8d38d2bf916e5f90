//! A node's way into the cluster, which takes five controllers in turn.

use shoal_testbed::{Objects, harness::prelude::*};

use super::{
    KEYED,
    approval::{MAY_ASK, MAY_HAVE_ANY, grant},
    bootstrap::{SECRET, token},
    requests::{Applicant, KUBELET_CLIENT, csr},
    who_is,
};

const STARTUP_TAINT: &str = "node.kubernetes.io/not-ready";

pub fn tests() -> Vec<Test> {
    KEYED.of(tests![a_node_joins_as_a_kubelet_does])
}

async fn a_node_joins_as_a_kubelet_does(t: Context) -> Result<()> {
    let (name, group) = (t.unique("node"), "system:bootstrappers:joining");
    let mut agent = fixtures::deployment("agent", 0).with(json!({"kind": "DaemonSet", "spec": {"replicas": null}}));
    agent["spec"]["template"]["spec"]["nodeSelector"] = json!({"joined": t.namespace()});
    t.create(agent).await?;
    t.create(token("joiner", json!({"usage-bootstrap-authentication": "true", "auth-extra-groups": group}))).await?;
    grant(&t, MAY_ASK, "Group", group).await?;
    grant(&t, MAY_HAVE_ANY, "Group", group).await?;

    let newcomer = Objects::new(t.cluster().client_with_token(&format!("joiner.{SECRET}"))?, "");
    let applicant = Applicant::node(&name, &[])?;
    eventually("the token takes effect", || newcomer.create(csr(&name, KUBELET_CLIENT, &applicant.request))).await?;
    let kubelet = applicant.log_in(&t, &name).await?;
    ensure!(who_is(&kubelet).await?["username"] == format!("system:node:{name}"));

    let report = |ready: &str| {
        let condition = json!({"type": "Ready", "status": ready, "lastHeartbeatTime": jiff::Timestamp::now()});
        json!({"status": {"conditions": [condition]}})
    };
    let metadata = json!({"name": name, "labels": {"joined": t.namespace()}});
    kubelet.create(report("False").with(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}))).await?;
    let is_tainted =
        |node: &Value| node["spec"]["taints"].as_array().into_iter().flatten().any(|it| it["key"] == STARTUP_TAINT);
    let node = t.wait_for("node", &name, |node| node["spec"]["podCIDR"].is_string()).await?;
    ensure!(
        node["spec"]["podCIDR"].as_str().is_some_and(|cidr| cidr.starts_with("10.244.")) && is_tainted(&node),
        "{node}"
    );
    ensure!(t.list("pods", "").await?.is_empty(), "a pod was made for a node that is not ready");

    kubelet.patch_status("node", &name, report("True")).await?;
    t.wait_for("node", &name, |node| !is_tainted(node)).await?;
    let pod = t.wait_count("pods", "app=agent", 1).await?.remove(0);
    let terms = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    ensure!(terms["nodeSelectorTerms"][0]["matchFields"][0]["values"] == json!([name]), "{pod}");
    t.delete("node", &name).await
}
