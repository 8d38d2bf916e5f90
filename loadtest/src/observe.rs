//! Watches what the manager has made of each app, and judges whether that is all that it should be.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use shoal_testbed::{Change, follow};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::latency::Stopwatch;
use crate::workload::App;

/// Endpoints hold no more addresses than this.
const ENDPOINTS_CAPACITY: usize = 1000;

/// A current view of every app. It costs the API server four watches, the same under either manager.
pub struct Observer {
    deployments: Watched<Deployment>,
    pods: Watched<Pod>,
    slices: Watched<Slice>,
    endpoints: Watched<Endpoints>,
    pub stopwatch: Arc<Stopwatch>,
}

/// What a probe needs to know of a pod.
pub struct PodState {
    pub name: String,
    pub is_ready: bool,
}

impl Observer {
    pub fn start(client: kube::Client) -> Self {
        let stopwatch = Arc::new(Stopwatch::default());
        let (for_pods, for_slices) = (stopwatch.clone(), stopwatch.clone());
        let time_pod = move |pod: &Pod, is_new| {
            let Metadata { namespace, name, uid, .. } = &pod.metadata;
            if is_new {
                for_pods.created(namespace, name, uid);
            }
            if pod.is_ready() {
                for_pods.ready(uid);
            }
        };
        let time_slice =
            move |slice: &Slice, _| for_slices.published(slice.ready().map(|member| member.target_ref.uid.as_str()));
        Self {
            deployments: Watched::start(&client, "/apis/apps/v1/deployments", |_, _| {}),
            pods: Watched::start(&client, "/api/v1/pods", time_pod),
            slices: Watched::start(&client, "/apis/discovery.k8s.io/v1/endpointslices", time_slice),
            endpoints: Watched::start(&client, "/api/v1/endpoints", |_, _| {}),
            stopwatch,
        }
    }

    /// The pods of an app that are not terminating.
    pub fn pods(&self, app: &App) -> Vec<PodState> {
        let pods = self.pods.of(app).into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
        pods.map(|pod| PodState { name: pod.metadata.name.clone(), is_ready: pod.is_ready() }).collect()
    }

    /// How many pods of the whole cluster are ready.
    pub fn ready_pods(&self) -> usize {
        self.pods.index.lock().values().flat_map(HashMap::values).filter(|pod| pod.is_ready()).count()
    }

    /// Whether an app's slices send traffic to an endpoint that is `wanted`, by the names of its pod and its zone.
    pub fn publishes(&self, app: &App, wanted: impl Fn(&str, &str) -> bool) -> bool {
        self.slices.of(app).iter().any(|slice| slice.ready().any(|it| wanted(&it.target_ref.name, &it.zone)))
    }

    /// Waits until `holds`, and looks again the moment that a pod or a slice changes.
    pub async fn until(&self, holds: impl Fn() -> bool) {
        loop {
            let changes = (self.pods.changed.notified(), self.slices.changed.notified());
            if holds() {
                return;
            }
            tokio::select! {
                () = changes.0 => {}
                () = changes.1 => {}
            }
        }
    }

    /// Fails, saying what is missing, unless `app` is fully rolled out to `image` and published.
    pub fn check(&self, app: &App, image: &str) -> Result<()> {
        let state = AppState {
            deployments: self.deployments.of(app),
            pods: self.pods.of(app),
            slices: self.slices.of(app),
            endpoints: self.endpoints.of(app),
        };
        let published = || if app.has_service { state.check_published() } else { Ok(()) };
        let checked = state.check_rolled_out(app.replicas, image).and_then(|()| published());
        checked.map_err(|error| error.context(format!("{}/{}", app.namespace, app.name)))
    }
}

/// The objects of one kind, by namespace and `app` label and then by name.
type Index<T> = HashMap<(String, String), HashMap<String, Arc<T>>>;

struct Watched<T> {
    index: Arc<Mutex<Index<T>>>,
    changed: Arc<Notify>,
    _task: AbortOnDropHandle<Infallible>,
}

impl<T: Labelled + DeserializeOwned + Clone + Send + Sync + 'static> Watched<T> {
    /// `note` is shown each object that the watch brings, and told whether it is new.
    fn start(client: &kube::Client, path: &'static str, note: impl Fn(&T, bool) + Send + 'static) -> Self {
        let (index, changed) = (Arc::new(Mutex::new(Index::new())), Arc::new(Notify::new()));
        let (shared, signal) = (index.clone(), changed.clone());
        let task = tokio::spawn(follow(client.clone(), path, move |change: Change<T>| {
            let mut index = shared.lock();
            if let Change::Applied(object) = &change {
                let known = index.get(&object.key()).is_some_and(|app| app.contains_key(&object.metadata().name));
                note(object, !known);
            }
            apply(&mut index, change);
            signal.notify_waiters();
        }));
        Self { index, changed, _task: AbortOnDropHandle::new(task) }
    }

    fn of(&self, app: &App) -> Vec<Arc<T>> {
        let index = self.index.lock();
        index.get(&(app.namespace.clone(), app.name.clone())).into_iter().flat_map(HashMap::values).cloned().collect()
    }
}

fn apply<T: Labelled>(index: &mut Index<T>, change: Change<T>) {
    match change {
        Change::Listed(objects) => {
            index.clear();
            objects.into_iter().for_each(|object| apply(index, Change::Applied(object)));
        }
        Change::Applied(object) => {
            index.entry(object.key()).or_default().insert(object.metadata().name.clone(), Arc::new(object));
        }
        Change::Deleted(object) => {
            index.entry(object.key()).or_default().remove(&object.metadata().name);
        }
    }
}

#[derive(Deserialize)]
struct AppState {
    deployments: Vec<Arc<Deployment>>,
    pods: Vec<Arc<Pod>>,
    slices: Vec<Arc<Slice>>,
    endpoints: Vec<Arc<Endpoints>>,
}

impl AppState {
    fn check_rolled_out(&self, replicas: u32, image: &str) -> Result<()> {
        let [deployment] = self.deployments.as_slice() else { bail!("there is no Deployment") };
        let status = &deployment.status;
        ensure!(
            status.observed_generation == deployment.metadata.generation
                && [status.replicas, status.updated_replicas, status.available_replicas] == [replicas; 3],
            "the Deployment, at generation {}, has {status:?}",
            deployment.metadata.generation
        );
        let current = self.pods.iter().filter(|pod| pod.spec.containers.iter().all(|c| c.image == image)).count();
        ensure!(
            [self.pods.len(), current] == [replicas as usize; 2],
            "{current} of {} pods run {image}",
            self.pods.len()
        );
        Ok(())
    }

    fn check_published(&self) -> Result<()> {
        let running = sorted(self.pods.iter().map(|pod| &pod.status.ip));
        let members = || self.slices.iter().flat_map(|slice| slice.endpoints.iter().flatten());
        let in_slices = sorted(members().flat_map(|member| &member.addresses));
        ensure!(in_slices == running, "the EndpointSlices have {in_slices:?}, and the pods {running:?}");
        ensure!(members().all(|member| member.conditions.ready), "an EndpointSlice has a pod as not ready");
        let subsets = self.endpoints.iter().flat_map(|endpoints| &endpoints.subsets);
        let in_endpoints = sorted(subsets.flat_map(|subset| &subset.addresses).map(|address| &address.ip));
        let is_complete = in_endpoints.len() == running.len().min(ENDPOINTS_CAPACITY)
            && in_endpoints.iter().all(|address| running.binary_search(address).is_ok());
        ensure!(is_complete, "the Endpoints have {in_endpoints:?}, and the pods {running:?}");
        Ok(())
    }
}

fn sorted<'a>(addresses: impl Iterator<Item = &'a String>) -> Vec<&'a String> {
    let mut addresses: Vec<_> = addresses.collect();
    addresses.sort_unstable();
    addresses
}

trait Labelled {
    fn metadata(&self) -> &Metadata;

    fn key(&self) -> (String, String) {
        (self.metadata().namespace.clone(), self.metadata().labels.app.clone())
    }
}

/// Declares the few fields that are read of each object. Any may be missing.
macro_rules! slim {
    ($($name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty),* })*) => {$(
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct $name { $($(#[$attribute])* $field: $type),* }
    )*};
}

slim! {
    Metadata {
        namespace: String, name: String, uid: String, generation: u64, labels: Labels, deletion_timestamp: Option<String>
    }
    Labels { app: String }

    Deployment { metadata: Metadata, status: DeploymentStatus }
    DeploymentStatus { observed_generation: u64, replicas: u32, updated_replicas: u32, available_replicas: u32 }

    Pod { metadata: Metadata, spec: PodSpec, status: PodStatus }
    PodSpec { containers: Vec<Container> }
    Container { image: String }
    PodStatus { #[serde(rename = "podIP")] ip: String, conditions: Vec<Condition> }
    Condition { r#type: String, status: String }

    Slice { metadata: Metadata, endpoints: Option<Vec<Member>> }
    Member { addresses: Vec<String>, conditions: MemberConditions, zone: String, target_ref: Target }
    Target { name: String, uid: String }
    MemberConditions { ready: bool }

    Endpoints { metadata: Metadata, subsets: Vec<Subset> }
    Subset { addresses: Vec<Address> }
    Address { ip: String }
}

impl Pod {
    fn is_ready(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.r#type == "Ready" && condition.status == "True")
    }
}

impl Slice {
    fn ready(&self) -> impl Iterator<Item = &Member> {
        self.endpoints.iter().flatten().filter(|member| member.conditions.ready)
    }
}

macro_rules! labelled {
    ($($kind:ty),*) => {$(
        impl Labelled for $kind {
            fn metadata(&self) -> &Metadata {
                &self.metadata
            }
        }
    )*};
}

labelled!(Deployment, Pod, Slice, Endpoints);

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn finished() -> Value {
        json!({
            "deployments": [{
                "metadata": {"generation": 2},
                "status": {"observedGeneration": 2, "replicas": 1, "updatedReplicas": 1, "availableReplicas": 1},
            }],
            "pods": [{"spec": {"containers": [{"image": "new"}]}, "status": {"podIP": "a"}}],
            "slices": [{"endpoints": [{"addresses": ["a"], "conditions": {"ready": true}}]}, {"endpoints": null}],
            "endpoints": [{"subsets": [{"addresses": [{"ip": "a"}]}]}],
        })
    }

    fn check(state: Value) -> Result<()> {
        let state = serde_json::from_value::<AppState>(state).unwrap();
        state.check_rolled_out(1, "new").and_then(|()| state.check_published())
    }

    #[test]
    fn any_work_left_undone_is_noticed() {
        check(finished()).unwrap();
        let pod = finished()["pods"][0].take();
        for (pointer, value) in [
            ("/deployments/0/status/observedGeneration", json!(1)),
            ("/deployments/0/status/availableReplicas", json!(0)),
            ("/pods", json!([pod, pod])),
            ("/pods/0/spec/containers/0/image", json!("old")),
            ("/slices/0/endpoints/0/conditions/ready", json!(false)),
            ("/slices/1/endpoints", json!([{"addresses": ["gone"], "conditions": {"ready": true}}])),
            ("/endpoints/0/subsets", json!([])),
        ] {
            let mut state = finished();
            *state.pointer_mut(pointer).unwrap() = value;
            assert!(check(state).is_err(), "{pointer}");
        }
    }
}
