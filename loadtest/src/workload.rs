//! The load: Deployments with a Service each, dealt out over namespaces.

use std::num::NonZeroU32;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shoal_testbed::fixtures::{self, Json};
use shoal_testbed::{Cluster, Objects};

/// Enough that the manager, and not this client, sets the pace.
pub const REQUESTS_IN_FLIGHT: usize = 16;
const NAMESPACE_PREFIX: &str = "load-";

/// What simulated pods run before a rollout, and after it.
pub const IMAGES: [&str; 2] = [fixtures::IMAGE, "app:2"];

/// The size of the load.
#[derive(Clone, Copy, PartialEq, clap::Args, Serialize, Deserialize)]
pub struct Workload {
    /// How many simulated nodes
    #[arg(long, default_value = "100")]
    pub nodes: NonZeroU32,
    /// How many pods in all
    #[arg(long, default_value = "2000")]
    pub pods: NonZeroU32,
    /// How many pods to a Deployment
    #[arg(long, default_value = "10")]
    pub replicas: NonZeroU32,
    /// How many namespaces the Deployments are spread over
    #[arg(long, default_value = "20")]
    pub namespaces: NonZeroU32,
}

/// One Deployment, and as a rule a Service of the same name.
#[derive(Clone)]
pub struct App {
    pub namespace: String,
    pub name: String,
    pub replicas: u32,
    pub has_service: bool,
}

impl Workload {
    /// The last app gets the pods that are left over.
    pub fn apps(&self) -> Vec<App> {
        let (pods, replicas) = (self.pods.get(), self.replicas.get());
        let app = |index| App {
            namespace: format!("{NAMESPACE_PREFIX}{}", index % self.namespaces),
            name: format!("app-{index}"),
            replicas: replicas.min(pods - index * replicas),
            has_service: true,
        };
        (0..pods.div_ceil(replicas)).map(app).collect()
    }

    /// Creates the namespaces, and waits until the manager has made each fit for pods.
    pub async fn prepare(&self, cluster: &Cluster) -> Result<()> {
        for_each(0..self.namespaces.get(), |index| async move {
            let objects = cluster.objects(&format!("{NAMESPACE_PREFIX}{index}"));
            objects.create(fixtures::namespace(objects.namespace())).await?;
            objects.wait_for("serviceaccount", "default", |_| true).await.map(drop)
        })
        .await
    }
}

impl App {
    /// Its objects, with pods that run `image`.
    pub fn manifests(&self, image: &str) -> impl Iterator<Item = Value> + use<> {
        let deployment = fixtures::deployment(&self.name, self.replicas).with(running(&self.name, image));
        self.has_service.then(|| fixtures::service(&self.name)).into_iter().chain([deployment])
    }

    pub async fn create(&self, objects: &Objects, image: &str) -> Result<()> {
        for manifest in self.manifests(image) {
            objects.create(manifest).await?;
        }
        Ok(())
    }
}

/// The patch that has the pods of a workload called `name` run `image`.
pub fn running(name: &str, image: &str) -> Value {
    let mut template = fixtures::template(name);
    template["spec"]["containers"][0]["image"] = image.into();
    json!({"spec": {"template": template}})
}

pub async fn for_each<T, F>(items: impl IntoIterator<Item = T>, action: impl FnMut(T) -> F) -> Result<()>
where
    F: Future<Output = Result<()>>,
{
    futures::stream::iter(items).map(Ok).try_for_each_concurrent(REQUESTS_IN_FLIGHT, action).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pod_belongs_to_an_app() {
        let [nodes, pods, replicas, namespaces] = [1, 25, 10, 2].map(|count| NonZeroU32::new(count).unwrap());
        let apps = Workload { nodes, pods, replicas, namespaces }.apps();
        let layout: Vec<_> = apps.iter().map(|app| (app.namespace.as_str(), app.replicas)).collect();
        assert_eq!(layout, [("load-0", 10), ("load-1", 10), ("load-0", 5)]);
    }
}
