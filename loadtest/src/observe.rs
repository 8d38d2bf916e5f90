//! Watches what the manager has made of each app, and judges whether that is all that it should be.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use shoal_testbed::{Change, Cluster, follow};
use tokio_util::task::AbortOnDropHandle;

use crate::workload::App;

/// A current view of every app. It costs the API server four watches, the same under either manager.
pub struct Observer {
    deployments: Watched<Deployment>,
    pods: Watched<Pod>,
    slices: Watched<Slice>,
    endpoints: Watched<Endpoints>,
}

impl Observer {
    pub fn start(cluster: &Cluster) -> Self {
        Self {
            deployments: Watched::start(cluster, "/apis/apps/v1/deployments"),
            pods: Watched::start(cluster, "/api/v1/pods"),
            slices: Watched::start(cluster, "/apis/discovery.k8s.io/v1/endpointslices"),
            endpoints: Watched::start(cluster, "/api/v1/endpoints"),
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
    _task: AbortOnDropHandle<Infallible>,
}

impl<T: Labelled + DeserializeOwned + Clone + Send + Sync + 'static> Watched<T> {
    fn start(cluster: &Cluster, path: &'static str) -> Self {
        let index = Arc::new(Mutex::new(Index::new()));
        let shared = index.clone();
        let task = tokio::spawn(follow(cluster.client(), path, move |change| apply(&mut shared.lock(), change)));
        Self { index, _task: AbortOnDropHandle::new(task) }
    }

    fn of(&self, app: &App) -> Vec<Arc<T>> {
        let index = self.index.lock();
        index.get(&(app.namespace.clone(), app.name.clone())).into_iter().flat_map(HashMap::values).cloned().collect()
    }
}

fn apply<T: Labelled>(index: &mut Index<T>, change: Change<T>) {
    let key = |object: &T| (object.metadata().namespace.clone(), object.metadata().labels.app.clone());
    match change {
        Change::Listed(objects) => {
            index.clear();
            objects.into_iter().for_each(|object| apply(index, Change::Applied(object)));
        }
        Change::Applied(object) => {
            index.entry(key(&object)).or_default().insert(object.metadata().name.clone(), Arc::new(object));
        }
        Change::Deleted(object) => {
            index.entry(key(&object)).or_default().remove(&object.metadata().name);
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
        ensure!(in_endpoints == running, "the Endpoints have {in_endpoints:?}, and the pods {running:?}");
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
    Metadata { namespace: String, name: String, generation: u64, labels: Labels }
    Labels { app: String }

    Deployment { metadata: Metadata, status: DeploymentStatus }
    DeploymentStatus { observed_generation: u64, replicas: u32, updated_replicas: u32, available_replicas: u32 }

    Pod { metadata: Metadata, spec: PodSpec, status: PodStatus }
    PodSpec { containers: Vec<Container> }
    Container { image: String }
    PodStatus { #[serde(rename = "podIP")] ip: String }

    Slice { metadata: Metadata, endpoints: Option<Vec<Member>> }
    Member { addresses: Vec<String>, conditions: MemberConditions }
    MemberConditions { ready: bool }

    Endpoints { metadata: Metadata, subsets: Vec<Subset> }
    Subset { addresses: Vec<Address> }
    Address { ip: String }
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
