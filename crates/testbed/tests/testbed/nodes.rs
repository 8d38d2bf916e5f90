//! The simulated nodes, whose every write the real API server validates.

use std::net::IpAddr;

use shoal_testbed::harness::prelude::*;

/// Many times what the nodes take to act.
const A_WHILE: Duration = Duration::from_secs(1);

pub fn tests() -> Vec<Test> {
    tests![
        a_pod_runs_with_both_addresses_and_goes_when_deleted,
        directives_hold_a_pod_back_until_they_are_removed,
        a_pod_exits_as_its_image_says,
        a_crashing_pod_is_restarted,
        a_test_steers_a_pod,
        a_readiness_gate_counts,
        a_silent_node_does_nothing_until_it_resumes,
        a_node_reports_the_conditions_that_it_is_given,
        #[alone]
        the_real_scheduler_can_bind_instead,
    ]
}

fn behaving(name: &str, behavior: &str) -> Value {
    fixtures::pod(name).with(annotated(behavior))
}

fn annotated(behavior: &str) -> Value {
    json!({"metadata": {"annotations": {BEHAVIOR_ANNOTATION: behavior}}})
}

fn is_ready(object: &Value) -> bool {
    object.condition("Ready")["status"] == "True"
}

fn container(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

async fn stays(t: &Context, pod: &str, wanted: impl Fn(&Value) -> bool) -> Result<()> {
    t.wait_for("pod", pod, &wanted).await?;
    consistently(A_WHILE, &format!("pod {pod} stays as it is"), || async {
        let pod = t.get("pod", pod).await?;
        ensure!(wanted(&pod), "its status is {}", pod["status"]);
        Ok(())
    })
    .await
}

async fn a_pod_runs_with_both_addresses_and_goes_when_deleted(t: Context) -> Result<()> {
    let init = json!([{"name": "setup", "image": "a"}, {"name": "sidecar", "image": "b", "restartPolicy": "Always"}]);
    t.create(fixtures::pod("web").with(json!({"spec": {"initContainers": init}}))).await?;
    let pod = t.wait_for("pod", "web", is_ready).await?;
    let address = |index: usize| serde_json::from_value::<IpAddr>(pod["status"]["podIPs"][index]["ip"].clone());
    assert!(address(0)?.is_ipv4() && address(1)?.is_ipv6());
    let row = t.kubectl("get pod web --no-headers").await?;
    assert_eq!(row.split_whitespace().take(4).collect::<Vec<_>>(), ["web", "2/2", "Running", "0"]);

    t.delete("pod", "web").await?;
    t.wait_gone("pod", "web").await
}

async fn directives_hold_a_pod_back_until_they_are_removed(t: Context) -> Result<()> {
    t.create(behaving("web", "unscheduled")).await?;
    stays(&t, "web", |pod| pod["spec"]["nodeName"].is_null()).await?;
    t.patch("pod", "web", annotated("pending")).await?;
    stays(&t, "web", |pod| container(pod)["state"]["waiting"].is_object()).await?;
    t.patch("pod", "web", annotated("never-ready")).await?;
    stays(&t, "web", |pod| pod["status"]["phase"] == "Running" && !is_ready(pod)).await?;
    t.patch("pod", "web", annotated("ready-after:1ms,linger")).await?;
    t.wait_for("pod", "web", is_ready).await?;
    t.delete("pod", "web").await?;
    stays(&t, "web", is_ready).await?;
    t.patch("pod", "web", annotated("")).await?;
    t.wait_gone("pod", "web").await
}

async fn a_pod_exits_as_its_image_says(t: Context) -> Result<()> {
    for (name, code, phase) in [("good", 0, "Succeeded"), ("bad", 3, "Failed")] {
        t.kubectl(&format!("run {name} --restart=Never --image=sim/exit-{code}:200ms")).await?;
        let pod = t.wait_for("pod", name, |pod| pod["status"]["phase"] == phase).await?;
        assert_eq!(container(&pod)["state"]["terminated"]["exitCode"], code);
        assert!(!is_ready(&pod));
    }
    Ok(())
}

async fn a_crashing_pod_is_restarted(t: Context) -> Result<()> {
    t.create(behaving("web", "exit-1")).await?;
    let pod = t.wait_for("pod", "web", |pod| container(pod)["restartCount"].as_u64() >= Some(2)).await?;
    assert_eq!(pod["status"]["phase"], "Running");
    assert_eq!(container(&pod)["lastState"]["terminated"]["exitCode"], 1);
    Ok(())
}

async fn a_test_steers_a_pod(t: Context) -> Result<()> {
    t.create(fixtures::pod("web")).await?;
    t.nodes().set_ready(t.namespace(), "web", false).await?;
    stays(&t, "web", |pod| !is_ready(pod)).await?;
    t.nodes().crash_pod(t.namespace(), "web", 2).await?;
    t.nodes().set_ready(t.namespace(), "web", true).await?;
    stays(&t, "web", |pod| is_ready(pod) && container(pod)["restartCount"] == 1).await?;
    t.nodes().fail_pod(t.namespace(), "web", 7).await?;
    stays(&t, "web", |pod| pod["status"]["phase"] == "Failed" && container(pod)["state"]["terminated"]["exitCode"] == 7)
        .await
}

async fn a_readiness_gate_counts(t: Context) -> Result<()> {
    t.create(fixtures::pod("web").with(json!({"spec": {"readinessGates": [{"conditionType": "a.io/open"}]}}))).await?;
    stays(&t, "web", |pod| container(pod)["ready"] == true && !is_ready(pod)).await?;
    let open = json!({"status": {"conditions": [{"type": "a.io/open", "status": "True"}]}});
    t.kubectl(&format!("patch pod web --subresource=status --patch={open}")).await?;
    t.wait_for("pod", "web", is_ready).await.map(drop)
}

async fn a_silent_node_does_nothing_until_it_resumes(t: Context) -> Result<()> {
    let node = t.add_node("quiet").await?;
    let leases = t.within("kube-node-lease");
    let lease = leases.get("lease", &node).await?;
    t.nodes().silence(&node)?;
    let lost = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    t.patch_status("node", &node, lost).await?;
    t.create(fixtures::pod("web").with(json!({"spec": {"nodeName": node}}))).await?;
    stays(&t, "web", |pod| pod["status"]["phase"] == "Pending").await?;

    t.nodes().resume(&node).await?;
    assert_ne!(leases.get("lease", &node).await?["spec"]["renewTime"], lease["spec"]["renewTime"]);
    t.wait_for("node", &node, is_ready).await?;
    t.wait_for("pod", "web", is_ready).await.map(drop)
}

async fn a_node_reports_the_conditions_that_it_is_given(t: Context) -> Result<()> {
    let name = t.add_node("full").await?;
    t.nodes().set_condition(&name, "DiskPressure", true).await?;
    let node = t.get("node", &name).await?;
    assert_eq!(node.condition("DiskPressure")["status"], "True");
    assert!(is_ready(&node));
    Ok(())
}

async fn the_real_scheduler_can_bind_instead(t: Context) -> Result<()> {
    t.nodes().set_binding(false);
    let outcome = async {
        // With no manager, nothing removes the taint that a new node gets.
        t.create(fixtures::pod("web").with(json!({"spec": {"tolerations": [{"operator": "Exists"}]}}))).await?;
        stays(&t, "web", |pod| pod["spec"]["nodeName"].is_null()).await?;
        let _scheduler = t.cluster().spawn_scheduler()?;
        t.wait_event("pod", "web", "Scheduled").await?;
        t.wait_for("pod", "web", is_ready).await.map(drop)
    }
    .await;
    t.nodes().set_binding(true);
    outcome
}
