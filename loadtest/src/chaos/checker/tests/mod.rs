//! Each violation is planted next to the nearest history that is in order.

mod attachments;
mod claims;
mod garbage;

use serde_json::json;
use shoal_testbed::fixtures::{self, Json};

use super::*;

const NAMESPACE: &str = "chaos-0";
const STOCK: &str = "system:kube-controller-manager";

/// A history and its audit log, with a minute between two writes unless `pace` is changed. Epoch 1 owns everything at first.
struct Run {
    checker: Checker,
    requests: Vec<AuditEvent>,
    now: Timestamp,
    pace: SignedDuration,
    epoch: u64,
    user: &'static str,
}

impl Run {
    fn new() -> Self {
        let (now, pace) = (Timestamp::UNIX_EPOCH, SignedDuration::from_mins(1));
        let mut run = Self { checker: Checker::new(false), requests: vec![], now, pace, epoch: 1, user: "shoal:a" };
        run.plan(json!({"epoch": 1}), Some(1));
        run
    }

    fn store(&mut self, key: String, value: Option<Value>) -> &mut Self {
        self.now += self.pace;
        let value = value.map(|value| value.to_string().into_bytes());
        self.checker.see(&Stored { revision: self.checker.revision() + 1, key, value }, self.now);
        self
    }

    fn plan(&mut self, worker: Value, owner: Option<u64>) -> &mut Self {
        let shards: Value = Slot::all().map(|slot| (slot.0.to_string(), json!({"owner": owner}))).collect();
        let plan = json!({"workers": [worker], "shards": shards}).to_string();
        self.store(PLAN_KEY.into(), Some(json!({"metadata": {"annotations": {"shoal.dev/plan": plan}}})))
    }

    fn put(&mut self, object: Value) -> &mut Self {
        let (key, namespace) = (key(&object), namespace(&object));
        self.store(key, Some(object.with(json!({"metadata": {"namespace": namespace}}))))
    }

    fn log_about(&mut self, verb: &str, object: &Value) -> &mut AuditEvent {
        let request = self.log(verb, &resource(object), object.name(), 200).requests.last_mut().unwrap();
        request.namespace = namespace(object).into();
        request
    }

    /// The manager creates an object of any kind.
    fn make(&mut self, object: Value) -> &mut Self {
        self.put(object.clone()).log_about("create", &object);
        self
    }

    /// Somebody who is no manager deletes one.
    fn erase(&mut self, object: &Value) -> &mut Self {
        self.store(key(object), None)
    }

    /// The manager deletes one, as this user.
    fn delete_as(&mut self, user: &str, object: &Value) -> &mut Self {
        self.erase(object).log_about("delete", object).impersonated_user = Some(user.into());
        self
    }

    fn lease(&mut self, holder: &str) -> &mut Self {
        self.store(MANAGER_LEASE_KEY.into(), Some(json!({"spec": {"holderIdentity": holder}})))
    }

    /// Stores the workload `w`.
    fn set(&mut self, kind: &str, replicas: u32, generation: u64, observed: u64) -> &mut Self {
        self.put(workload(kind, replicas, generation, observed))
    }

    fn log(&mut self, verb: &str, resource: &str, name: &str, code: u16) -> &mut Self {
        let [verb, resource, namespace, name, user] = [verb, resource, NAMESPACE, name, self.user].map(String::from);
        let (received, answered, epoch) = (self.now, self.now, Some(self.epoch));
        let request =
            AuditEvent { verb, resource, namespace, name, user, code, received, answered, epoch, ..Default::default() };
        self.requests.push(request);
        self
    }

    fn create(&mut self, owner: &str, ordinals: std::ops::Range<u32>) -> &mut Self {
        for pod in ordinals.map(|ordinal| pod(owner, ordinal)) {
            self.put(pod.clone()).log("create", "pods", pod.name(), 201);
        }
        self
    }

    fn remove(&mut self, name: &str) -> &mut Self {
        self.store(format!("pods/{NAMESPACE}/{name}"), None)
    }

    fn delete(&mut self, name: &str) -> &mut Self {
        self.remove(name).log("delete", "pods", name, 200)
    }

    /// The kind of each violation so far.
    fn found(&self) -> String {
        let violations = self.checker.judge(&self.requests).violations;
        violations.iter().map(|violation| violation.split(':').next().unwrap()).collect::<Vec<_>>().join(", ")
    }
}

fn resource(object: &Value) -> String {
    format!("{}s", object["kind"].as_str().unwrap().to_lowercase())
}

fn namespace(object: &Value) -> &'static str {
    if ["PersistentVolume", "VolumeAttachment", "Node"].iter().any(|kind| object["kind"] == *kind) {
        ""
    } else {
        NAMESPACE
    }
}

fn key(object: &Value) -> String {
    let prefix = if object["kind"] == "Node" { "minions".into() } else { resource(object) };
    format!("{prefix}/{}/{}", namespace(object), object.name()).replace("//", "/")
}

/// Its name is also its UID.
fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "uid": name}, "spec": spec})
}

/// What a check of the end state says, which is nothing if it passes.
fn complaint(verdict: Result<()>) -> String {
    verdict.err().map(|error| error.to_string()).unwrap_or_default()
}

fn workload(kind: &str, replicas: u32, generation: u64, observed: u64) -> Value {
    fixtures::deployment("w", replicas).with(json!({
        "kind": kind,
        "metadata": {"uid": kind, "generation": generation},
        "status": {"observedGeneration": observed},
    }))
}

fn owned_by(kind: &str) -> Value {
    json!([{"apiVersion": "apps/v1", "kind": kind, "name": "w", "uid": kind, "controller": true}])
}

fn pod(owner: &str, ordinal: u32) -> Value {
    fixtures::pod(&format!("w-{ordinal}")).with(json!({"metadata": {"ownerReferences": owned_by(owner)}}))
}

#[test]
fn a_pod_beyond_every_size_that_the_manager_may_know_is_surplus() {
    for kind in ["ReplicaSet", "StatefulSet"] {
        assert_eq!(Run::new().set(kind, 2, 1, 0).create(kind, 0..2).found(), "");
        assert_eq!(Run::new().set(kind, 2, 1, 0).create(kind, 0..3).found(), "surplus");
        assert_eq!(Run::new().set(kind, 3, 1, 1).set(kind, 1, 2, 1).create(kind, 0..3).found(), "");
        assert_eq!(Run::new().set(kind, 3, 1, 1).set(kind, 1, 2, 2).create(kind, 0..2).found(), "surplus");
    }
}

#[test]
fn a_terminating_pod_may_be_replaced_once() {
    let mut run = Run::new();
    run.set("ReplicaSet", 1, 1, 1).create("ReplicaSet", 0..1);
    run.put(pod("ReplicaSet", 0).with(json!({"metadata": {"deletionTimestamp": "now"}})));
    assert_eq!(run.create("ReplicaSet", 1..2).found(), "");
    assert_eq!(run.remove("w-0").create("ReplicaSet", 2..3).found(), "surplus");
}

#[test]
fn a_job_is_held_to_its_parallelism_and_its_completions() {
    let start = || {
        let mut run = Run::new();
        run.put(workload("Job", 0, 1, 0).with(json!({"spec": {"parallelism": 2, "completions": 3}})));
        run.create("Job", 0..2);
        run
    };
    let done = |ordinal| pod("Job", ordinal).with(json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(start().create("Job", 2..3).found(), "surplus");
    assert_eq!(start().put(done(0)).put(done(1)).create("Job", 2..3).found(), "");
    assert_eq!(start().put(done(0)).put(done(1)).create("Job", 2..4).found(), "surplus");
    assert_eq!(start().delete("w-0").found(), "needless");
    assert_eq!(start().store(format!("jobs/{NAMESPACE}/w"), None).delete("w-0").found(), "");
}

#[test]
fn a_second_replica_set_for_one_template_is_surplus() {
    let set = |name: &str| {
        fixtures::replica_set(name, 0)
            .with(json!({"metadata": {"uid": name, "ownerReferences": owned_by("Deployment")}}))
    };
    let mut run = Run::new();
    assert_eq!(run.set("Deployment", 1, 1, 1).put(set("a")).found(), "");
    assert_eq!(run.put(set("b")).found(), "surplus");
}

#[test]
fn only_the_managers_delete_of_a_wanted_pod_is_needless() {
    for kind in ["ReplicaSet", "StatefulSet"] {
        let mut run = Run::new();
        run.set(kind, 3, 1, 1).create(kind, 0..3);
        assert_eq!(run.remove("w-0").create(kind, 0..1).found(), "");
        assert_eq!(run.set(kind, 2, 2, 1).delete("w-2").found(), "");
        assert_eq!(run.delete("w-0").found(), "needless");
    }
}

#[test]
fn a_stateful_set_may_replace_an_outdated_pod() {
    let mut rolled = workload("StatefulSet", 1, 2, 1);
    rolled["spec"]["template"]["spec"]["containers"][0]["image"] = "new".into();
    let mut run = Run::new();
    assert_eq!(run.set("StatefulSet", 1, 1, 1).create("StatefulSet", 0..1).put(rolled).delete("w-0").found(), "");
}

#[test]
fn an_owner_may_write_until_the_next_is_named_and_again_when_the_shard_is_back() {
    let mut run = Run::new();
    run.set("ReplicaSet", 9, 1, 1);
    assert_eq!(run.plan(json!({"epoch": 2}), None).create("ReplicaSet", 0..1).found(), "");
    assert_eq!(run.plan(json!({"epoch": 2}), Some(2)).create("ReplicaSet", 1..2).found(), "not the owner");
    run.set("ReplicaSet", 0, 2, 1);
    assert_eq!(run.delete("w-0").found(), "not the owner, not the owner");
    assert_eq!(run.plan(json!({"epoch": 1}), Some(1)).delete("w-1").found(), "not the owner, not the owner");
}

#[test]
fn a_worker_that_is_given_a_new_epoch_keeps_its_shards() {
    let mut run = Run::new();
    run.set("ReplicaSet", 9, 1, 1).plan(json!({"epoch": 1, "writeEpoch": 5}), Some(1)).create("ReplicaSet", 0..1);
    run.epoch = 5;
    assert_eq!(run.create("ReplicaSet", 1..2).found(), "");
    assert_eq!(run.checker.judge(&run.requests).creates, 2);
}

#[test]
fn a_former_owners_harmless_writes_are_counted() {
    let mut run = Run::new();
    run.log("create", "events", "early", 201).plan(json!({"epoch": 2}), Some(2));
    run.log("create", "events", "late", 201).log("update", "pods", "a", 200).log("update", "pods", "a", 409);
    run.log("create", "pods", "b", 403).requests.last_mut().unwrap().message = format!("denied: {FENCE_REFUSAL} 2");
    let Findings { harmless, violations, .. } = run.checker.judge(&run.requests);
    assert_eq!(harmless, Harmless { fenced: 1, conflicts: 1, late_events: 1, late_updates: 1 });
    assert!(violations.is_empty(), "{violations:?}");
}

#[test]
fn a_former_owner_may_delete_only_what_the_fence_leaves_out() {
    let map = fixtures::config_map("map").with(json!({"metadata": {"ownerReferences": owned_by("ReplicaSet")}}));
    let mut run = Run::new();
    run.put(map.clone()).put(pod("ReplicaSet", 0)).plan(json!({"epoch": 2}), Some(2));
    assert_eq!(run.delete_as(COLLECTOR, &map).found(), "");
    assert_eq!(run.delete("w-0").found(), "not the owner");
}

#[test]
fn each_manager_writes_only_in_its_turn_and_only_the_fleet_is_judged() {
    let turns =
        [("shoal:a", "", "out of turn"), ("stock", "out of turn", ""), ("shoal:a (taking over)", "out of turn", "")];
    for (holder, of_the_fleet, of_stock) in turns {
        for (user, expected) in [("shoal:a", of_the_fleet), (STOCK, of_stock)] {
            let mut run = Run { user, ..Run::new() };
            assert_eq!(run.set("ReplicaSet", 1, 1, 1).lease(holder).create("ReplicaSet", 0..1).found(), expected);
        }
    }
    let mut run = Run { user: STOCK, ..Run::new() };
    assert_eq!(run.set("ReplicaSet", 1, 1, 1).lease("stock").create("ReplicaSet", 0..2).found(), "");
}

#[test]
fn a_restore_forgets_later_pods_and_earlier_sizes_but_no_violation() {
    let mut run = Run::new();
    run.set("ReplicaSet", 1, 1, 1).create("ReplicaSet", 0..2);
    let value = Some(workload("ReplicaSet", 1, 3, 2).to_string().into_bytes());
    run.checker.begin(1, &[Stored { revision: 1, key: format!("replicasets/{NAMESPACE}/w"), value }], run.now);
    assert_eq!(run.create("ReplicaSet", 2..4).found(), "surplus");
    assert_eq!(run.set("ReplicaSet", 3, 4, 4).create("ReplicaSet", 4..5).found(), "surplus");
    assert_eq!(run.create("ReplicaSet", 5..6).found(), "surplus, surplus");
}

#[test]
fn a_create_that_the_history_lacks_is_not_passed_over() {
    assert_eq!(Run::new().log("create", "pods", "unseen", 201).found(), "unchecked");
    assert_eq!(Run::new().log("create", "serviceaccounts", "default", 201).found(), "");
    assert_eq!(Run { user: STOCK, ..Run::new() }.log("create", "pods", "", 201).found(), "");
}
