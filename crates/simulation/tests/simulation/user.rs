//! Somebody who makes, scales, rolls and deletes things, and waits for nothing to settle.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use http::Method;
use serde_json::{Value, json};
use shoal_apiserver::Object;
use shoal_seams::{Instant, Rng};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    cluster::Cluster,
    manifests,
    objects::{LABELLED, SLOT_LABEL, collection, controller, count, is_active, path},
    scenario::{Size, millis},
};

const NAMESPACE_PREFIX: &str = "team-";

/// Names are used again, so that a new object meets what its namesake has left.
const DEPLOYMENTS: [&str; 2] = ["web", "api"];
const STATEFUL_SET: &str = "db";

const MOST_REPLICAS: usize = 3;

/// The races are in the moments after a fault. Changes at other times would only make a run longer.
const HURRY: Duration = Duration::from_millis(1500);

pub struct User<'a> {
    cluster: &'a Cluster,
    rng: RefCell<Rng>,
    /// A namespace's name is never used again: a `deletecollection` that was held up would empty the new one.
    namespaces_made: Cell<usize>,
    hurried: Notify,
}

impl<'a> User<'a> {
    pub fn new(cluster: &'a Cluster, rng: Rng) -> Self {
        Self { cluster, rng: RefCell::new(rng), namespaces_made: Cell::new(0), hurried: Notify::new() }
    }

    pub fn populate(&self, size: Size) {
        let namespaces = [(); 3].map(|()| self.create_namespace());
        for namespace in &namespaces {
            self.create("deployments", namespace, manifests::deployment(DEPLOYMENTS[0], 2));
            self.create_any(namespace);
        }
        self.create("services", &namespaces[0], manifests::service(DEPLOYMENTS[0]));
        match size {
            Size::Small => {}
            Size::ManyPods => drop(self.create("deployments", &namespaces[0], manifests::deployment("large", 22))),
            Size::ManyObjects => {
                for namespace in [(); 12].map(|()| self.create_namespace()) {
                    for index in 0..25 {
                        self.create(
                            "configmaps",
                            &namespace,
                            manifests::object("v1", "ConfigMap", &format!("c{index}")),
                        );
                    }
                }
            }
            Size::ManyNamespaces => {
                for index in 0..4100 {
                    let namespace = manifests::object("v1", "Namespace", &format!("empty-{index}"));
                    self.cluster.write(Method::POST, "/api/v1/namespaces", namespace);
                }
            }
        }
    }

    /// Leaves a pod in a namespace that no list of namespaces shows. Returns the pod's owner.
    pub fn force_a_namespace_away(&self) -> Option<Arc<Object>> {
        let name = format!("forced-{}", self.cluster.scenario.seed);
        self.cluster.write(Method::POST, "/api/v1/namespaces", manifests::object("v1", "Namespace", &name));
        let owner = self.create("secrets", &name, manifests::object("v1", "Secret", "owner"))?;
        self.create("pods", &name, manifests::owned_by(&owner, manifests::pod("leftover")));
        let path = format!("/api/v1/namespaces/{name}");
        let mut namespace = self.cluster.write(Method::DELETE, &path, Value::Null)?.to_json();
        namespace["spec"]["finalizers"] = json!([]);
        self.cluster.write(Method::PUT, &format!("{path}/finalize"), namespace);
        assert!(self.cluster.server.get("namespaces", "", &name).is_none(), "{name} is still there");
        Some(owner)
    }

    /// Makes a change now and then, and many after [`User::hurry`].
    pub async fn work(&self) -> Infallible {
        loop {
            if timeout(millis(&mut self.rng(), 500..6000), self.hurried.notified()).await.is_ok() {
                let until = Instant::now() + HURRY;
                while Instant::now() < until {
                    self.change();
                    sleep(millis(&mut self.rng(), 0..500)).await;
                }
            }
            self.change();
        }
    }

    pub fn hurry(&self) {
        self.hurried.notify_one();
    }

    /// One of the user's namespaces.
    pub fn any_namespace(&self) -> Option<String> {
        let mut namespaces = self.cluster.server.list("namespaces");
        namespaces.retain(|namespace| namespace.name().starts_with(NAMESPACE_PREFIX) && !namespace.is_terminating());
        self.rng().choice(namespaces).map(|namespace| namespace.name().to_owned())
    }

    /// Makes a Secret that owns a ConfigMap. No controller but the garbage collector caches either.
    pub fn create_owner(&self, namespace: &str) -> Option<Arc<Object>> {
        let name = format!("owner-{}", self.rng().u16(..));
        let owner = self.create("secrets", namespace, manifests::object("v1", "Secret", &name))?;
        self.create("configmaps", namespace, manifests::owned_by(&owner, manifests::object("v1", "ConfigMap", &name)));
        Some(owner)
    }

    /// Sets the slot labels of some objects of one namespace to whatever `label` gives.
    pub fn tamper_with_labels(&self, label: impl Fn(&mut Rng) -> Option<String>) {
        let rng = &mut self.rng();
        let Some(pod) = self.any("pods") else { return };
        let odds = rng.u8(1..=3);
        for resource in LABELLED {
            for object in self.cluster.server.list(resource) {
                if object.namespace() == pod.namespace() && rng.u8(..odds) == 0 {
                    self.patch(resource, &object, json!({"metadata": {"labels": {SLOT_LABEL: label(rng)}}}));
                }
            }
        }
    }

    pub fn delete(&self, resource: &str, object: &Object, options: &str) {
        self.cluster.write(Method::DELETE, &format!("{}?{options}", path(resource, object)), Value::Null);
    }

    /// Deletes a pod that a ReplicaSet or a StatefulSet must replace.
    fn delete_pod(&self) -> Option<()> {
        let mut pods = self.cluster.server.list("pods");
        pods.retain(|pod| {
            pod.namespace().starts_with(NAMESPACE_PREFIX)
                && is_active(pod)
                && controller(pod).is_none_or(|owner| owner["kind"] != "Job")
        });
        let options = if self.rng().u8(..3) == 0 { "" } else { "gracePeriodSeconds=0" };
        self.delete("pods", &*self.rng().choice(pods)?, options);
        Some(())
    }

    /// Does nothing if what it picks does not exist.
    fn change(&self) -> Option<()> {
        let mut rng = self.rng();
        let scalable = if rng.u8(..3) == 0 { "statefulsets" } else { "deployments" };
        match rng.u8(..40) {
            0..12 => self.delete_pod()?,
            12..20 => {
                let workload = self.any(scalable)?;
                let least = count(&workload["spec"]["replicas"]).saturating_sub(MOST_REPLICAS);
                self.patch(scalable, &workload, json!({"spec": {"replicas": least + rng.usize(..=MOST_REPLICAS)}}));
            }
            20..24 => {
                let workload = self.any(scalable).filter(|it| count(&it["spec"]["replicas"]) <= MOST_REPLICAS)?;
                let template = json!({"spec": {"containers": manifests::containers(rng.u8(1..=3))}});
                self.patch(scalable, &workload, json!({"spec": {"template": template}}));
            }
            24..32 => drop(self.create_any(&self.any_namespace()?)),
            32..38 => {
                let resource = rng.choice(["deployments", "statefulsets", "jobs", "services", "secrets"])?;
                // Pods that are orphaned and adopted again would leave the checks no way to count them.
                let policies =
                    ["Background", "Foreground", if resource == "deployments" { "Orphan" } else { "Background" }];
                self.delete(resource, &*self.any(resource)?, &format!("propagationPolicy={}", rng.choice(policies)?));
            }
            38 => drop(self.create_any(&self.create_namespace())),
            _ => drop(self.cluster.write(
                Method::DELETE,
                &format!("/api/v1/namespaces/{}", self.any_namespace()?),
                Value::Null,
            )),
        }
        Some(())
    }

    fn create_any(&self, namespace: &str) -> Option<Arc<Object>> {
        let mut rng = self.rng();
        let (name, replicas) = (rng.choice(DEPLOYMENTS)?, rng.usize(1..=MOST_REPLICAS));
        match rng.u8(..10) {
            0 | 1 => self.create("deployments", namespace, manifests::deployment(name, replicas)),
            2..5 => {
                let policy = rng.choice(["OrderedReady", "Parallel"])?;
                self.create("statefulsets", namespace, manifests::stateful_set(STATEFUL_SET, replicas, policy))
            }
            5 | 6 => self.create("jobs", namespace, manifests::job(&format!("batch-{}", rng.u16(..)), replicas)),
            7 => self.create("services", namespace, manifests::service(rng.choice([name, STATEFUL_SET])?)),
            8 => self.create("pods", namespace, manifests::pod(&format!("bare-{}", rng.u16(..)))),
            _ => self.create_owner(namespace),
        }
    }

    fn create_namespace(&self) -> String {
        let index = self.namespaces_made.replace(self.namespaces_made.get() + 1);
        // With the seed in its name, a namespace has another home slot in each run.
        let name = format!("{NAMESPACE_PREFIX}{}-{index}", self.cluster.scenario.seed);
        self.cluster.write(Method::POST, "/api/v1/namespaces", manifests::object("v1", "Namespace", &name));
        name
    }

    fn create(&self, resource: &str, namespace: &str, manifest: Value) -> Option<Arc<Object>> {
        self.cluster.write(Method::POST, &collection(resource, namespace), manifest)
    }

    fn patch(&self, resource: &str, object: &Object, patch: Value) {
        self.cluster.write(Method::PATCH, &path(resource, object), patch);
    }

    fn any(&self, resource: &str) -> Option<Arc<Object>> {
        let mut objects = self.cluster.server.list(resource);
        objects.retain(|object| object.namespace().starts_with(NAMESPACE_PREFIX) && !object.is_terminating());
        self.rng().choice(objects)
    }

    fn rng(&self) -> Rng {
        self.rng.borrow_mut().fork()
    }
}
