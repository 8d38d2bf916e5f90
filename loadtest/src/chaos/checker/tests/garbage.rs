use super::*;

fn owner(name: &str) -> Value {
    object("ConfigMap", name, json!({}))
}

fn leaving(name: &str, finalizer: &str) -> Value {
    owner(name).with(json!({"metadata": {"deletionTimestamp": "now", "finalizers": [finalizer]}}))
}

fn dependent(owners: &[&str]) -> Value {
    let references = Value::from_iter(owners.iter().map(|name| fixtures::owner_reference(&owner(name))));
    owner("dependent").with(json!({"metadata": {"ownerReferences": references}}))
}

/// The owners `a` and `b`, and a dependent of some of them. A second passes between two writes.
fn family(owners: &[&str]) -> Run {
    let mut run = Run { pace: SignedDuration::from_secs(1), ..Run::new() };
    run.put(owner("a")).put(owner("b")).put(dependent(owners));
    run
}

fn collect(run: &mut Run) -> String {
    run.delete_as(COLLECTOR, &dependent(&[])).found()
}

#[test]
fn a_dependent_is_collected_only_once_every_owner_is_gone() {
    assert_eq!(collect(&mut family(&["a"])), "needless");
    assert_eq!(collect(family(&["a"]).erase(&owner("a"))), "");
    assert_eq!(collect(family(&["a", "b"]).erase(&owner("a"))), "needless");
    assert_eq!(collect(family(&["a", "b"]).erase(&owner("a")).erase(&owner("b"))), "");
    let namesake = owner("a").with(json!({"metadata": {"uid": "another"}}));
    assert_eq!(collect(family(&["a"]).erase(&owner("a")).put(namesake)), "");
}

#[test]
fn an_owner_that_is_leaving_counts_as_gone_only_in_the_foreground() {
    assert_eq!(collect(family(&["a"]).put(leaving("a", "foregroundDeletion"))), "");
    assert_eq!(collect(family(&["a"]).put(leaving("a", "example.com/other"))), "needless");
}

#[test]
fn a_controller_may_delete_what_the_collector_may_not() {
    for (user, expected) in [("replicaset-controller", ""), (COLLECTOR, "needless")] {
        let mut run = Run::new();
        run.set("ReplicaSet", 1, 1, 1).create("ReplicaSet", 0..1).set("ReplicaSet", 0, 2, 1);
        assert_eq!(run.delete_as(user, &pod("ReplicaSet", 0)).found(), expected);
    }
}

#[test]
fn an_orphan_stays_whether_or_not_its_reference_was_removed() {
    let orphaning = || {
        let mut run = family(&["a"]);
        run.put(leaving("a", "orphan"));
        run
    };
    assert_eq!(collect(&mut orphaning()), "needless");
    assert_eq!(collect(orphaning().erase(&owner("a"))), "needless");
    assert_eq!(collect(orphaning().put(dependent(&[])).erase(&owner("a"))), "needless");
    let late = dependent(&["a"]).with(json!({"metadata": {"uid": "late"}}));
    assert_eq!(collect(orphaning().erase(&owner("a")).put(late)), "");

    let slow = || Run { pace: SignedDuration::from_secs(10), ..orphaning() };
    assert_eq!(collect(slow().put(dependent(&[])).erase(&owner("a"))), "needless");
    assert_eq!(collect(slow().erase(&owner("a"))), "", "the search for it was given up");
}

#[test]
fn in_the_end_no_garbage_is_left() {
    let verdict = |run: &mut Run| complaint(run.checker.check_garbage(NAMESPACE));
    assert_eq!(verdict(&mut family(&["a", "b"])), "");
    assert!(verdict(family(&["a"]).erase(&owner("a"))).contains("refers to ConfigMap a"));
    assert!(verdict(family(&["a", "b"]).erase(&owner("b"))).contains("refers to ConfigMap b"));
    for finalizer in ["orphan", "foregroundDeletion"] {
        assert!(verdict(family(&["a"]).put(leaving("b", finalizer))).contains("waits for its dependents"));
    }
}
