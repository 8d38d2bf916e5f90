use super::*;

fn set(replicas: u32, generation: u64, when_scaled: &str) -> Value {
    workload("StatefulSet", replicas, generation, generation).with(json!({"spec": {
        "volumeClaimTemplates": [{"metadata": {"name": "data"}}],
        "persistentVolumeClaimRetentionPolicy": {"whenScaled": when_scaled},
    }}))
}

fn claim(ordinal: u32, volume: &str) -> Value {
    let phase = if volume.is_empty() { "Pending" } else { "Bound" };
    object("PersistentVolumeClaim", &format!("data-w-{ordinal}"), json!({"volumeName": volume}))
        .with(json!({"status": {"phase": phase}}))
}

fn volume(name: &str, ordinal: u32, phase: &str) -> Value {
    let claim = format!("data-w-{ordinal}");
    object("PersistentVolume", name, json!({"claimRef": {"namespace": NAMESPACE, "name": claim, "uid": claim}}))
        .with(json!({"status": {"phase": phase}}))
}

/// One replica, whose claim is bound to the volume `a`.
fn bound() -> Run {
    let mut run = Run::new();
    run.put(set(1, 1, "Delete")).make(claim(0, "")).put(volume("a", 0, "Bound")).put(claim(0, "a"));
    assert_eq!(run.found(), "");
    run
}

#[test]
fn a_claim_beyond_the_replicas_is_surplus() {
    assert_eq!(bound().make(claim(1, "")).found(), "surplus");
    assert_eq!(bound().put(set(2, 2, "Delete")).make(claim(1, "")).found(), "");
}

#[test]
fn a_claim_may_go_only_with_its_replica_and_if_the_policy_says_so() {
    let of_a_former_pod = claim(1, "").with(json!({"metadata": {"ownerReferences": owned_by("Pod")}}));
    for (replicas, policy, expected) in [(1, "Delete", ""), (2, "Delete", "needless"), (1, "Retain", "needless")] {
        let mut run = Run::new();
        run.put(set(2, 1, policy)).make(of_a_former_pod.clone()).put(set(replicas, 2, policy));
        assert_eq!(run.delete_as(COLLECTOR, &of_a_former_pod).found(), expected);
    }
}

#[test]
fn a_volume_is_bound_to_one_claim() {
    for (volume, expected) in [("b", ""), ("a", "misbound")] {
        assert_eq!(bound().put(set(2, 2, "Delete")).make(claim(1, "")).put(claim(1, volume)).found(), expected);
    }
    assert_eq!(bound().put(volume("a", 1, "Bound")).found(), "misbound");
    assert_eq!(bound().erase(&claim(0, "a")).put(volume("a", 1, "Bound")).found(), "misbound");
}

#[test]
fn a_claim_keeps_its_volume_while_it_exists() {
    let freed = |name| object("PersistentVolume", name, json!({}));
    assert_eq!(bound().put(volume("a", 0, "Released")).found(), "misbound");
    assert_eq!(bound().erase(&claim(0, "a")).put(volume("a", 0, "Released")).found(), "");
    assert_eq!(bound().put(freed("a")).found(), "misbound");
    assert_eq!(bound().put(volume("spare", 0, "Bound")).put(freed("spare")).found(), "");
    assert_eq!(bound().put(claim(0, "a").with(json!({"status": {"phase": "Lost"}}))).found(), "misbound");
}

#[test]
fn in_the_end_each_replica_has_one_claim_with_one_volume() {
    let verdict = |run: &mut Run| complaint(run.checker.check_claims(NAMESPACE));
    assert_eq!(verdict(&mut bound()), "");
    assert!(verdict(bound().put(set(2, 2, "Delete"))).contains("data-w-1 is missing"));
    assert!(verdict(bound().put(set(2, 2, "Delete")).put(claim(1, ""))).contains("is Pending"));
    assert!(verdict(bound().put(set(0, 2, "Delete"))).contains("has yet to go"));
    assert_eq!(verdict(bound().put(set(0, 2, "Retain"))), "");
    assert!(verdict(bound().put(volume("b", 0, "Bound"))).contains("is named by"));
    assert!(verdict(bound().put(volume("b", 1, "Bound"))).contains("should be Released"));
    assert_eq!(verdict(bound().put(volume("b", 1, "Released"))), "");
}
