//! Reads the three metrics APIs. Values are in thousandths, and errors are in stock's words.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, de::DeserializeOwned};
use shoal_runtime::{
    Context, Discovery, Error, Kind, Meta, ObjectKey, Result, Selector, Text, api_struct,
    kinds::{
        Quantity,
        autoscaler::{MetricName, Reference},
    },
};
use shoal_seams::HashMap;

use crate::policy::{group_of, resolve};

/// Stock asks for this version also in 1.37, which defines `v1`.
const POD_METRICS: &Kind = &Kind::namespaced("metrics.k8s.io", "v1beta1", "PodMetrics", "pods");
const CUSTOM_GROUP: &str = "custom.metrics.k8s.io";
const EXTERNAL_GROUP: &str = "external.metrics.k8s.io";

/// In order of preference. They differ in nothing that is read here.
const CUSTOM_VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];

/// One pod's value.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sample {
    pub value: i64,
    /// When the span over which it was measured began. Only resource metrics say.
    pub since: Timestamp,
}

/// By the name of the pod.
pub(super) type Samples = HashMap<Text, Sample>;

pub(super) struct Sources<'a> {
    pub cx: &'a Context,
    pub discovery: &'a Discovery,
    pub namespace: &'a Text,
}

#[derive(Deserialize)]
struct List<T> {
    items: Option<Vec<T>>,
}

#[api_struct]
struct PodMetrics {
    metadata: Meta,
    timestamp: Option<Timestamp>,
    window: Text,
    containers: Option<Vec<ContainerMetrics>>,
}

#[api_struct]
struct ContainerMetrics {
    name: Text,
    usage: Option<BTreeMap<Text, Quantity>>,
}

#[api_struct]
struct MetricValue {
    described_object: Reference,
    value: Quantity,
}

impl PodMetrics {
    /// The use of one container, or with an empty name of all. `None` if any of those has not reported it.
    fn sample(&self, resource: &str, container: &str) -> Option<Sample> {
        let counted = self.containers.iter().flatten().filter(|it| container.is_empty() || it.name == container);
        let values: Option<Vec<_>> = counted.map(|it| Some(it.usage.as_ref()?.get(resource)?.milli())).collect();
        let window = self.window.parse::<SignedDuration>().unwrap_or_default();
        let since = self.timestamp.and_then(|end| end.checked_sub(window).ok()).unwrap_or_default();
        Some(Sample { value: values?.into_iter().reduce(i64::saturating_add)?, since })
    }
}

impl Sources<'_> {
    pub(super) async fn resource(&self, resource: &str, container: &str, pods: &Selector) -> Result<Samples> {
        let read = self.list(POD_METRICS, "", "", &[("labelSelector", &pods.to_string())]).await;
        let items: Vec<PodMetrics> = at_least_one("resource", POD_METRICS, "", read)?;
        Ok(items.iter().filter_map(|pod| Some((pod.metadata.name.clone(), pod.sample(resource, container)?))).collect())
    }

    pub(super) async fn pods(&self, metric: &MetricName, pods: &Selector) -> Result<Samples> {
        let values = self.custom("pods", "*", &metric.name, metric, &pods.to_string()).await?;
        let sample =
            |it: MetricValue| (it.described_object.name, Sample { value: it.value.milli(), ..Sample::default() });
        Ok(values.into_iter().map(sample).collect())
    }

    pub(super) async fn object(&self, metric: &MetricName, object: &Reference) -> Result<i64> {
        let values = match kind_of(self.discovery, object).await? {
            // Whatever the name, an autoscaler sees only its own namespace.
            kind if kind.is("", "namespaces") => self.custom("metrics", &metric.name, "", metric, "").await?,
            kind => self.custom(&kind.to_string(), &object.name, &metric.name, metric, "").await?,
        };
        match values.as_slice() {
            [only] => Ok(only.value.milli()),
            _ => Err(Error::failed(format!(
                "unable to fetch metrics from custom metrics API: the custom metrics API server returned {} results \
                 when we asked for exactly one",
                values.len()
            ))),
        }
    }

    /// The sum of all the series that match.
    pub(super) async fn external(&self, metric: &MetricName) -> Result<i64> {
        let kind = kind(EXTERNAL_GROUP, "v1beta1", &metric.name);
        let read = self.list(&kind, "", "", &[("labelSelector", &series(metric)?)]).await;
        let values: Vec<MetricValue> = at_least_one("external", &kind, "", read)?;
        Ok(values.iter().map(|it| it.value.milli()).fold(0, i64::saturating_add))
    }

    async fn custom(
        &self,
        resource: &str,
        name: &str,
        subresource: &str,
        metric: &MetricName,
        objects: &str,
    ) -> Result<Vec<MetricValue>> {
        let parameters = [("labelSelector", objects), ("metricLabelSelector", &series(metric)?)];
        for version in CUSTOM_VERSIONS {
            let kind = kind(CUSTOM_GROUP, version, resource);
            match self.list(&kind, name, subresource, &parameters).await {
                Err(error) if is_unserved(&error) => {}
                read => return at_least_one("custom", &kind, name, read),
            }
        }
        Err(Error::failed(format!(
            "unable to fetch metrics from custom metrics API: no custom metrics API ({CUSTOM_GROUP}) registered"
        )))
    }

    async fn list<T: DeserializeOwned>(
        &self,
        kind: &Kind,
        name: &str,
        subresource: &str,
        parameters: &[(&str, &str)],
    ) -> Result<Vec<T>> {
        let key = ObjectKey::new(self.namespace.clone(), name);
        let list: List<T> = self.cx.api_for(kind).read_json(&key, subresource, parameters).await?;
        Ok(list.items.unwrap_or_default())
    }
}

pub(super) async fn kind_of(discovery: &Discovery, reference: &Reference) -> Result<Kind> {
    let Reference { api_version, kind, .. } = reference;
    let unknown = || Error::failed(format!("no matches for kind {kind:?} in group {:?}", group_of(api_version)));
    resolve(discovery, api_version, kind).await?.ok_or_else(unknown)
}

/// A server that lacks an object or a metric says so. A bare answer means that the whole version is not served.
pub(super) fn is_unserved(error: &Error) -> bool {
    error.status().is_some_and(|status| status.code == 404 && status.message.is_empty())
}

/// Stock's client puts a resource's name in lower case, and adapters have come to expect that.
fn kind(group: &'static str, version: &'static str, resource: &str) -> Kind {
    Kind { resource: resource.to_lowercase().into(), ..Kind::namespaced(group, version, "MetricValue", "") }
}

fn series(metric: &MetricName) -> Result<String> {
    let Some(selector) = &metric.selector else { return Ok(String::new()) };
    let selector = serde_json::from_str::<Selector>(selector.raw().get());
    Ok(selector.map_err(|error| Error::failed(format!("the metric's selector is invalid: {error}")))?.to_string())
}

fn at_least_one<T>(api: &str, kind: &Kind, name: &str, read: Result<Vec<T>>) -> Result<Vec<T>> {
    let error = match read {
        Ok(items) if items.is_empty() => {
            return Err(Error::failed(format!("no metrics returned from {api} metrics API")));
        }
        Err(error) if error.is_failure() => error,
        read => return read,
    };
    // For an API that is missing or down, the server gives only a code. These are the words that users search for.
    let asked = format!("get {kind} {name}");
    let cause = match error.status().filter(|status| status.message.is_empty()).map(|status| status.code) {
        Some(404) => format!("the server could not find the requested resource ({})", asked.trim_end()),
        Some(503) => format!("the server is currently unable to handle the request ({})", asked.trim_end()),
        _ => error.to_string(),
    };
    Err(Error::failed(format!("unable to fetch metrics from {api} metrics API: {cause}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_has_a_sample_only_if_every_container_that_counts_has_one() {
        let pod: PodMetrics = serde_json::from_value(json!({
            "timestamp": "1970-01-01T00:02:00Z",
            "window": "1m0.5s",
            "containers": [
                {"name": "app", "usage": {"cpu": "100000001n", "memory": "1Ki"}},
                {"name": "proxy", "usage": {"cpu": "20m"}},
            ],
        }))
        .unwrap();
        let asked = [("cpu", ""), ("cpu", "proxy"), ("memory", "app"), ("memory", ""), ("cpu", "other")];
        let values = asked.map(|(resource, container)| pod.sample(resource, container).map(|sample| sample.value));
        assert_eq!(values, [Some(121), Some(20), Some(1_024_000), None, None]);
        assert_eq!(pod.sample("cpu", "").unwrap().since.as_millisecond(), 59_500);
    }
}
