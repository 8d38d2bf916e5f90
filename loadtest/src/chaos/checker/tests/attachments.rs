use super::*;

const CONTROLLER: &str = "system:serviceaccount:kube-system:attachdetach-controller";

fn attachment(node: &str) -> Value {
    object("VolumeAttachment", node, json!({"nodeName": node, "source": {"persistentVolumeName": "disk"}}))
}

fn user(name: &str, node: &str) -> Value {
    object("Pod", name, json!({"nodeName": node, "volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}))
}

fn node(name: &str, volumes: &[&str]) -> Value {
    let entries = volumes.iter().map(|volume| json!({"name": format!("kubernetes.io/csi/driver^{volume}")}));
    let status = json!({"volumesAttached": Value::from_iter(entries)});
    json!({"kind": "Node", "metadata": {"name": name}, "status": status})
}

/// The pod `first` has the volume on node `a`. A second passes between two writes.
fn attached() -> Run {
    let mut run = Run { pace: SignedDuration::from_secs(1), ..Run::new() };
    run.put(object("PersistentVolume", "disk", json!({"claimRef": {"namespace": NAMESPACE}})));
    run.put(object("PersistentVolumeClaim", "data", json!({"volumeName": "disk"})));
    run.put(user("first", "a")).make(attachment("a")).put(node("a", &["disk"]));
    assert_eq!(run.found(), "");
    run
}

#[test]
fn a_second_attachment_is_surplus_until_the_first_is_gone() {
    let leaving = attachment("a").with(json!({"metadata": {"deletionTimestamp": "now"}}));
    assert_eq!(attached().make(attachment("b")).found(), "surplus");
    assert_eq!(attached().put(leaving).make(attachment("b")).found(), "surplus");
    assert_eq!(attached().erase(&attachment("a")).make(attachment("b")).found(), "");
}

#[test]
fn an_attachment_stays_while_its_pod_runs_on_that_node() {
    let detach = |run: &mut Run| run.delete_as(CONTROLLER, &attachment("a")).found();
    assert_eq!(detach(&mut attached()), "needless");
    assert_eq!(detach(attached().remove("first")), "");
    assert_eq!(detach(attached().put(user("first", "a").with(json!({"status": {"phase": "Succeeded"}})))), "");
    assert_eq!(detach(attached().put(user("second", "b")).remove("first")), "");
}

#[test]
fn only_a_pod_that_has_just_come_may_lose_its_attachment() {
    for (seconds, expected) in [(1, ""), (20, "needless")] {
        let mut run = attached();
        run.remove("first").put(user("second", "a")).pace = SignedDuration::from_secs(seconds);
        assert_eq!(run.delete_as(CONTROLLER, &attachment("a")).found(), expected);
    }
}

#[test]
fn an_attachment_is_written_by_its_claims_home_slot_or_the_storage_role() {
    let shards = json!({Slot::home(NAMESPACE).0.to_string(): {"owner": 2}, "storage": {"owner": 3}});
    let plan = json!({"workers": [{"epoch": 1}, {"epoch": 2}, {"epoch": 3}], "shards": shards}).to_string();
    for (epoch, expected) in [(1, "not the owner"), (2, ""), (3, "")] {
        let mut run = Run { epoch, ..attached() };
        run.store(PLAN_KEY.into(), Some(json!({"metadata": {"annotations": {"shoal.dev/plan": plan}}})));
        assert_eq!(run.remove("first").delete_as(CONTROLLER, &attachment("a")).found(), expected);
    }
}

#[test]
fn in_the_end_volumes_are_attached_and_listed_just_where_pods_need_them() {
    let verdict = |run: &mut Run| complaint(run.checker.check_attachments());
    assert_eq!(verdict(&mut attached()), "");
    assert!(verdict(attached().erase(&attachment("a"))).starts_with("the attachments lack [Place"));
    assert!(verdict(attached().remove("first")).starts_with("the attachments lack [], and should not have [Place"));
    assert!(verdict(attached().put(node("a", &[]))).starts_with("the Nodes' volumesAttached lack [Place"));
    assert!(verdict(attached().put(node("b", &["disk"]))).starts_with("the Nodes' volumesAttached lack []"));
}
