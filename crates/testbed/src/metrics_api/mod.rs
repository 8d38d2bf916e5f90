//! The three metrics APIs that autoscalers read, served on loopback and aggregated by the real API server.

mod server;

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use self::server::{Api, Feeds, Question};
use crate::fixtures::Json;
use crate::{Cluster, Objects, eventually};

/// The name of the Service, in `kube-system`, through which the API server finds this one.
const SERVICE: &str = "testbed-metrics";

/// How the metrics APIs fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// They answer 503, in plain text.
    Unavailable,
    /// They answer 200, with something that is no JSON.
    Garbage,
    /// They never answer.
    Silence,
}

/// Serves `metrics.k8s.io`, `custom.metrics.k8s.io` and `external.metrics.k8s.io`.
///
/// A value is given only to a request with exactly the selectors that it was set for. Other requests get a 404.
pub struct MetricsApi {
    feeds: Arc<Mutex<Feeds>>,
    objects: Objects,
    port: u16,
    _server: AbortOnDropHandle<()>,
}

impl MetricsApi {
    /// Listens on loopback, and [registers](Self::register).
    pub async fn start(cluster: &Cluster) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (port, feeds) = (listener.local_addr()?.port(), Arc::<Mutex<Feeds>>::default());
        let server = server::serve(listener, Arc::new(cluster.authority().server_tls()?).into(), feeds.clone());
        let objects = cluster.objects("kube-system");
        let api = Self { feeds, objects, port, _server: AbortOnDropHandle::new(tokio::spawn(server)) };
        let spec = json!({"type": "ExternalName", "externalName": "localhost"});
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": SERVICE}, "spec": spec});
        api.objects.create(service).await?;
        api.register().await?;
        Ok(api)
    }

    /// Creates the APIServices, and waits until they are available.
    pub async fn register(&self) -> Result<()> {
        let register = async |api: Api| {
            let spec = json!({
                "group": api.group, "version": api.version, "groupPriorityMinimum": 100, "versionPriority": 100,
                "service": {"namespace": self.objects.namespace(), "name": SERVICE, "port": self.port},
                "insecureSkipTLSVerify": true,
            });
            let name = api.service_name();
            let object = json!({"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "spec": spec});
            self.objects.create(object.with(json!({"metadata": {"name": name}}))).await?;
            self.objects.wait_for("apiservice", &name, |it| it.condition("Available")["status"] == "True").await
        };
        try_join_all(Api::ALL.map(register)).await.map(drop)
    }

    /// Deletes the APIServices, and waits until the API server has forgotten them. Only for a test that runs alone.
    pub async fn unregister(&self) -> Result<()> {
        for api in Api::ALL {
            self.objects.delete("apiservice", &api.service_name()).await?;
        }
        eventually("the metrics APIs are gone", || async {
            let groups = self.objects.client().list_api_groups().await?.groups;
            ensure!(groups.iter().all(|group| Api::ALL.iter().all(|api| api.group != group.name)), "some are listed");
            Ok(())
        })
        .await
    }

    /// Sets what the pods of a selector use, measured just now: `{"POD": {"CONTAINER": {"cpu": "100m"}}}`.
    pub fn set_usage(&self, namespace: &str, pods: &str, usage: &Value) {
        let container = |(name, usage)| json!({"name": name, "usage": usage});
        let pod = |(name, containers)| {
            json!({
                "metadata": {"namespace": namespace, "name": name},
                "window": "0s",
                "containers": entries(containers).map(container).collect::<Value>(),
            })
        };
        self.set(namespace, Question::new(Api::RESOURCE, "pods", pods, ""), entries(usage).map(pod));
    }

    /// Sets a custom metric of the pods of a selector: `{"POD": "10"}`.
    pub fn set_pods_metric(&self, namespace: &str, metric: &str, pods: &str, values: &Value) {
        let value = |(pod, value)| json!({"describedObject": {"kind": "Pod", "name": pod}, "value": value});
        let question = Question::new(Api::CUSTOM, &format!("pods/*/{metric}"), pods, "");
        self.set(namespace, question, entries(values).map(value));
    }

    /// Sets a custom metric of one object. `path` is `RESOURCE/NAME/METRIC`, or `metrics/METRIC` for the namespace.
    pub fn set_object_metric(&self, namespace: &str, path: &str, series: &str, value: &str) {
        self.set(namespace, Question::new(Api::CUSTOM, path, "", series), [json!({"value": value})]);
    }

    /// Sets the value of each series of an external metric that a selector matches.
    pub fn set_external_metric(&self, namespace: &str, metric: &str, series: &str, values: &[&str]) {
        let values = values.iter().map(|value| json!({"metricName": metric, "value": value}));
        self.set(namespace, Question::new(Api::EXTERNAL, metric, series, ""), values);
    }

    /// Begins or ends an outage for one namespace. Discovery goes on working.
    pub fn set_outage(&self, namespace: &str, outage: Option<Outage>) {
        self.feeds.lock().entry(namespace.to_owned()).or_default().outage = outage;
    }

    /// How many requests about a namespace have arrived.
    pub fn requests(&self, namespace: &str) -> usize {
        self.feeds.lock().get(namespace).map_or(0, |feed| feed.requests)
    }

    fn set(&self, namespace: &str, question: Question, items: impl IntoIterator<Item = Value>) {
        self.feeds.lock().entry(namespace.to_owned()).or_default().items.insert(question, items.into_iter().collect());
    }
}

fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}
