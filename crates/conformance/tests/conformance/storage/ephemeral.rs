//! The claims that are made for pods.

use super::*;

pub fn tests() -> Vec<Test> {
    tests![a_pod_s_claim_comes_and_goes_with_it, a_claim_of_the_same_name_is_left_alone]
}

fn pod_with_scratch(t: &Context) -> Value {
    let metadata = json!({"labels": {"use": "scratch"}, "annotations": {"example.com/note": "kept"}});
    let template = json!({"metadata": metadata, "spec": claim(t, "", request("3Gi"))["spec"]});
    pod_with("web", vec![json!({"name": "tmp", "ephemeral": {"volumeClaimTemplate": template}})])
}

async fn a_pod_s_claim_comes_and_goes_with_it(t: Context) -> Result<()> {
    let pod = t.create(on_node(pod_with_scratch(&t), "node-0")).await?;
    let claim = t.wait_for("pvc", "web-tmp", |_| true).await?;
    let owner = fixtures::owner_reference(&pod).with(json!({"controller": true}));
    ensure!(claim["metadata"]["ownerReferences"] == json!([owner]), "{claim}");
    ensure!(claim["metadata"]["labels"] == json!({"use": "scratch"}), "{claim}");
    ensure!(annotation(&claim, "example.com/note") == "kept", "{claim}");
    ensure!(claim["spec"] == pod["spec"]["volumes"][0]["ephemeral"]["volumeClaimTemplate"]["spec"], "{claim}");

    // The pod waits for its claim, which must not wait for the pod.
    t.delete_cascading("pod", "web", Cascade::Foreground).await?;
    t.wait_gone("pod", "web").await?;
    t.wait_gone("pvc", "web-tmp").await
}

async fn a_claim_of_the_same_name_is_left_alone(t: Context) -> Result<()> {
    t.create(claim(&t, "web-tmp", json!({}))).await?;
    let pod = t.create(on_node(pod_with_scratch(&t), "node-0")).await?;
    let event = format!(
        "Warning FailedBinding ephemeral volume tmp: PVC {0}/web-tmp was not created for pod {0}/web \
         (pod is not owner)",
        t.namespace()
    );
    expect_event(&t, "pod", "web", &event).await?;
    t.delete("pvc", "web-tmp").await?;
    t.wait_for("pvc", "web-tmp", |claim| claim["metadata"]["ownerReferences"][0]["uid"] == pod.uid()).await.map(drop)
}
