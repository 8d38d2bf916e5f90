//! Which nodes a DaemonSet's pods go to, and which of them stay.

use super::*;

const KIND: &str = "daemonset";

pub fn tests() -> Vec<Test> {
    tests![
        each_node_gets_a_pod_that_asks_for_it,
        pods_follow_nodes_and_their_labels,
        required_affinity_chooses_the_nodes,
        a_node_name_in_the_template_chooses_one_node,
        taints_keep_pods_off_or_drive_them_away,
        the_taints_of_a_troubled_node_are_tolerated,
        finished_pods_are_replaced,
        pods_that_keep_failing_are_replaced_ever_more_slowly,
        the_oldest_of_two_pods_on_a_node_stays,
        an_unscheduled_pod_goes_with_its_node,
        orphans_are_adopted_and_relabelled_pods_released,
        a_refused_pod_is_reported_and_retried,
        #[alone]
        the_real_scheduler_binds_the_pods,
    ]
}

fn pod_spec(spec: Value) -> Value {
    json!({"template": {"spec": spec}})
}

fn required(terms: Value) -> Value {
    json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}})
}

fn by_name(operator: &str, node: &str) -> Value {
    json!({"matchFields": [{"key": "metadata.name", "operator": operator, "values": [node]}]})
}

async fn taint(t: &Context, node: &str, key: &str, effect: &str) -> Result<Value> {
    t.patch("node", node, json!({"spec": {"taints": [{"key": key, "value": "yes", "effect": effect}]}})).await
}

/// Waits until there is one pod on each of `nodes` and no other, and returns them in that order.
async fn wait_placed(t: &Context, nodes: &[&String]) -> Result<Vec<Value>> {
    eventually(&format!("the pods are on {nodes:?}"), || async {
        let mut pods = t.list("pods", "app=web").await?;
        pods.sort_by_key(|pod| pod["spec"]["nodeName"].to_string());
        let found = each(&pods, |pod| string(&pod["spec"]["nodeName"]));
        ensure!(found == nodes, "they are on {found:?}");
        Ok(pods)
    })
    .await
}

async fn each_node_gets_a_pod_that_asks_for_it(t: Context) -> Result<()> {
    let [a, b] = add_nodes(&t, ["a", "b"]).await?;
    let brief = json!({"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5});
    let set = t.create(daemon_set(&t, pod_spec(json!({"hostNetwork": true, "tolerations": [brief]})))).await?;
    rolled_out(&t, KIND, 2).await?;
    let pod = &wait_placed(&t, &[&a, &b]).await?[0];
    let revision = &t.wait_count("controllerrevisions", "", 1).await?[0];

    assert_eq!(pod["spec"]["affinity"], required(json!([by_name("In", &a)])));
    assert_eq!([label(pod, HASH_LABEL), label(pod, "pod-template-generation")], [label(revision, HASH_LABEL), "1"]);
    assert_eq!((&pod["metadata"]["generateName"], owners(pod)), (&json!("web-"), &controlled_by(&set)));
    let lasting =
        |key, effect| json!({"key": format!("node.kubernetes.io/{key}"), "operator": "Exists", "effect": effect});
    let executing = ["unreachable", "not-ready"].map(|key| lasting(key, "NoExecute"));
    let scheduling = ["disk-pressure", "memory-pressure", "pid-pressure", "unschedulable", "network-unavailable"];
    let tolerations: Value = executing.into_iter().chain(scheduling.map(|key| lasting(key, "NoSchedule"))).collect();
    assert_eq!(pod["spec"]["tolerations"], tolerations);

    let status = json!({
        "observedGeneration": 1, "desiredNumberScheduled": 2, "currentNumberScheduled": 2, "numberMisscheduled": 0,
        "numberReady": 2, "numberAvailable": 2, "updatedNumberScheduled": 2,
    });
    assert_eq!(t.get(KIND, "web").await?["status"], status);
    let event = wait_message(&t, KIND, "SuccessfulCreate", pod.name()).await?;
    assert_eq!(event["source"]["component"], "daemonset-controller");
    assert_eq!(t.count_writes("create", "pods")?, 2);
    Ok(())
}

async fn pods_follow_nodes_and_their_labels(t: Context) -> Result<()> {
    t.create(daemon_set(&t, json!({}))).await?;
    rolled_out(&t, KIND, 0).await?;
    let [a, b, c] = add_nodes(&t, ["a", "b", "c"]).await?;
    let pods = wait_placed(&t, &[&a, &b, &c]).await?;

    t.patch("node", &a, json!({"metadata": {"labels": {"pool": null}}})).await?;
    wait_placed(&t, &[&b, &c]).await?;
    wait_message(&t, KIND, "SuccessfulDelete", pods[0].name()).await?;

    t.nodes().remove(&b).await?;
    let status = json!({"desiredNumberScheduled": 1, "numberReady": 1, "numberMisscheduled": 0});
    prodding(&t, &t, KIND, wait_status(&t, KIND, status)).await.map(drop)
}

async fn required_affinity_chooses_the_nodes(t: Context) -> Result<()> {
    let [a, b, c] = add_nodes(&t, ["a", "b", "c"]).await?;
    for (node, cores) in [(&a, "4"), (&b, "16")] {
        t.patch("node", node, json!({"metadata": {"labels": {"cores": cores}}})).await?;
    }
    let cores = |operator: &str, values: &[&str]| json!({"matchExpressions": [{"key": "cores", "operator": operator, "values": values}]});
    let affinity = |terms| pod_spec(json!({"affinity": required(terms)}));
    t.create(daemon_set(&t, affinity(json!([cores("Gt", &["8"]), by_name("In", &c)])))).await?;
    let pods = wait_placed(&t, &[&b, &c]).await?;
    assert_eq!(pods[0]["spec"]["affinity"], required(json!([by_name("In", &b)])));

    edit(&t, KIND, affinity(json!([cores("Exists", &[]).with(by_name("NotIn", &b))]))).await?;
    wait_placed(&t, &[&a]).await.map(drop)
}

async fn a_node_name_in_the_template_chooses_one_node(t: Context) -> Result<()> {
    let [_, b] = add_nodes(&t, ["a", "b"]).await?;
    t.create(daemon_set(&t, pod_spec(json!({"nodeName": b})))).await?;
    rolled_out(&t, KIND, 1).await?;
    wait_placed(&t, &[&b]).await.map(drop)
}

async fn taints_keep_pods_off_or_drive_them_away(t: Context) -> Result<()> {
    let [a, b, c] = add_nodes(&t, ["a", "b", "c"]).await?;
    let toleration = json!({"key": "known", "value": "yes"});
    t.create(daemon_set(&t, pod_spec(json!({"tolerations": [toleration]})))).await?;
    let pods = wait_placed(&t, &[&a, &b, &c]).await?;

    taint(&t, &a, "known", "NoExecute").await?;
    taint(&t, &b, "strange", "NoSchedule").await?;
    taint(&t, &c, "strange", "NoExecute").await?;
    wait_status(&t, KIND, json!({"desiredNumberScheduled": 1, "numberMisscheduled": 1})).await?;
    assert_eq!(each(&wait_placed(&t, &[&a, &b]).await?, Json::uid), each(&pods[..2], Json::uid));

    t.delete("pod", pods[1].name()).await?;
    wait_placed(&t, &[&a]).await?;
    pods_stay(&t).await?;
    taint(&t, &b, "strange", "PreferNoSchedule").await?;
    wait_placed(&t, &[&a, &b]).await.map(drop)
}

async fn the_taints_of_a_troubled_node_are_tolerated(t: Context) -> Result<()> {
    let [a] = add_nodes(&t, ["a"]).await?;
    t.nodes().set_condition(&a, "DiskPressure", true).await?;
    let taints = ["disk-pressure", "unschedulable"];
    let taints = taints.map(|key| json!({"key": format!("node.kubernetes.io/{key}"), "effect": "NoSchedule"}));
    t.patch("node", &a, json!({"spec": {"unschedulable": true, "taints": taints}})).await?;
    t.create(daemon_set(&t, json!({}))).await?;
    rolled_out(&t, KIND, 1).await.map(drop)
}

async fn finished_pods_are_replaced(t: Context) -> Result<()> {
    let [a, b] = add_nodes(&t, ["a", "b"]).await?;
    t.create(daemon_set(&t, json!({}))).await?;
    let pods = wait_placed(&t, &[&a, &b]).await?;
    t.nodes().fail_pod(t.namespace(), pods[0].name(), 1).await?;
    t.nodes().succeed_pod(t.namespace(), pods[1].name()).await?;
    for (pod, node, reason, event_type, [state, verb]) in [
        (&pods[0], &a, "FailedDaemonPod", "Warning", ["failed", "kill"]),
        (&pods[1], &b, "SucceededDaemonPod", "Normal", ["succeeded", "delete"]),
    ] {
        let name = format!("{}/{}", t.namespace(), pod.name());
        let message = format!("Found {state} daemon pod {name} on node {node}, will try to {verb} it");
        assert_eq!(wait_message(&t, KIND, reason, &message).await?["type"], event_type);
        t.wait_gone("pod", pod.name()).await?;
    }
    wait_placed(&t, &[&a, &b]).await.map(drop)
}

async fn pods_that_keep_failing_are_replaced_ever_more_slowly(t: Context) -> Result<()> {
    let [a] = add_nodes(&t, ["a"]).await?;
    t.create(daemon_set(&t, json!({}))).await?;
    let start = std::time::Instant::now();
    for _ in 0..3 {
        let pod = &wait_placed(&t, &[&a]).await?[0];
        t.nodes().fail_pod(t.namespace(), pod.name(), 1).await?;
        t.wait_gone("pod", pod.name()).await?;
    }
    assert!(start.elapsed() >= Duration::from_secs(1 + 2), "it took {:?}", start.elapsed());
    rolled_out(&t, KIND, 1).await.map(drop)
}

async fn the_oldest_of_two_pods_on_a_node_stays(t: Context) -> Result<()> {
    let [a] = add_nodes(&t, ["a"]).await?;
    t.create(daemon_set(&t, json!({}))).await?;
    let first = rolled_out(&t, KIND, 1).await?.remove(0);
    // Within one second, the name decides.
    let second = json!({"metadata": {"name": "web-zzzzzz"}, "spec": {"nodeName": a}});
    t.create(fixtures::pod("web").with(second)).await?;
    t.wait_gone("pod", "web-zzzzzz").await?;
    assert_eq!(each(&t.list("pods", "").await?, Json::uid), [first.uid()]);
    Ok(())
}

async fn an_unscheduled_pod_goes_with_its_node(t: Context) -> Result<()> {
    let [a] = add_nodes(&t, ["a"]).await?;
    t.create(daemon_set(&t, running("sim/unscheduled"))).await?;
    wait_status(&t, KIND, json!({"currentNumberScheduled": 1, "numberUnavailable": 1})).await?;
    pods_stay(&t).await?;
    t.nodes().remove(&a).await?;
    prodding(&t, &t, KIND, rolled_out(&t, KIND, 0)).await.map(drop)
}

async fn orphans_are_adopted_and_relabelled_pods_released(t: Context) -> Result<()> {
    add_nodes(&t, ["a"]).await?;
    let set = t.create(daemon_set(&t, json!({}))).await?;
    let pod = rolled_out(&t, KIND, 1).await?.remove(0);
    let revision = t.list("controllerrevisions", "").await?.remove(0);
    for (kind, object) in [("pod", &pod), ("controllerrevision", &revision)] {
        t.patch(kind, object.name(), json!({"metadata": {"ownerReferences": null}})).await?;
        t.wait_for(kind, object.name(), |it| it.uid() == object.uid() && *owners(it) == controlled_by(&set)).await?;
    }
    t.kubectl(&format!("label pod {} app=other --overwrite", pod.name())).await?;
    t.wait_for("pod", pod.name(), |pod| owners(pod).is_null()).await?;
    rolled_out(&t, KIND, 1).await.map(drop)
}

async fn a_refused_pod_is_reported_and_retried(t: Context) -> Result<()> {
    add_nodes(&t, ["a", "b"]).await?;
    t.create(daemon_set(&t, pod_spec(json!({"serviceAccountName": "late"})))).await?;
    wait_message(&t, KIND, "FailedCreate", "Error creating: pods ").await?;
    wait_status(&t, KIND, json!({"desiredNumberScheduled": 2, "numberUnavailable": 2})).await?;
    t.kubectl("create serviceaccount late").await?;
    rolled_out(&t, KIND, 2).await.map(drop)
}

async fn the_real_scheduler_binds_the_pods(t: Context) -> Result<()> {
    t.nodes().set_binding(false);
    let outcome = async {
        let _scheduler = t.cluster().spawn_scheduler()?;
        let [a, b] = add_nodes(&t, ["a", "b"]).await?;
        t.kubectl(&format!("cordon {b}")).await?;
        t.create(daemon_set(&t, json!({}))).await?;
        for pod in wait_placed(&t, &[&a, &b]).await? {
            t.wait_event("pod", pod.name(), "Scheduled").await?;
        }

        // No node has room for these, so they stay unbound, and still count as their nodes' pods.
        let greedy = json!({"name": "app", "image": "app:2", "resources": {"requests": {"cpu": "1000"}}});
        edit(&t, KIND, pod_spec(json!({"containers": [greedy]}))).await?;
        wait_status(&t, KIND, json!({"updatedNumberScheduled": 1, "numberAvailable": 1})).await?;
        pods_stay(&t).await?;

        edit(&t, KIND, running("app:3")).await?;
        ensure!(each(&rolled_out(&t, KIND, 2).await?, image) == ["app:3"; 2]);
        wait_placed(&t, &[&a, &b]).await.map(drop)
    }
    .await;
    t.nodes().set_binding(true);
    outcome
}
