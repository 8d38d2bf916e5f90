//! Plain JSON requests to the API server, for the commands that look at more than the fleet's own objects.

use std::time::Duration;

use http::{
    Method,
    header::{ACCEPT, CONTENT_TYPE},
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use shoal_api::{ClusterError, root_cause};
use tokio::time::timeout;

/// For one object. A command with nothing to talk to says so within 5 s.
pub const GET_TIMEOUT: Duration = Duration::from_secs(3);

/// For a list, or a write that passes through webhooks. The server itself gives up after a minute.
const LIST_TIMEOUT: Duration = Duration::from_secs(65);

const PAGE: usize = 500;

const JSON: &str = "application/json";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[derive(Clone, Copy)]
pub struct Resource<'a> {
    /// Such as `v1` or `apps/v1`.
    pub api_version: &'a str,
    pub plural: &'a str,
}

impl<'a> Resource<'a> {
    pub const PODS: Self = Self::new("v1", "pods");

    pub const fn new(api_version: &'a str, plural: &'a str) -> Self {
        Self { api_version, plural }
    }

    /// The path of those in `namespace`, or of all.
    pub fn path(self, namespace: Option<&str>) -> String {
        let root = if self.api_version.contains('/') { "apis" } else { "api" };
        let within = namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        format!("/{root}/{}{within}/{}", self.api_version, self.plural)
    }
}

/// Which objects to list.
#[derive(Clone, Copy, Default)]
pub struct Filter<'a> {
    pub namespace: Option<&'a str>,
    pub labels: &'a str,
    pub fields: &'a str,
    pub only_metadata: bool,
}

#[derive(Clone)]
pub struct Cluster(pub kube::Client);

impl Cluster {
    /// Whatever is at `path`, if anything.
    pub async fn get(&self, path: &str) -> Result<Option<Value>, ClusterError> {
        self.send(Method::GET, path, JSON, None, GET_TIMEOUT).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<Option<Value>, ClusterError> {
        self.send(Method::POST, path, JSON, Some(body), LIST_TIMEOUT).await
    }

    /// Sends a merge patch. Returns the result, unless the object is gone.
    pub async fn patch(&self, path: &str, body: &Value) -> Result<Option<Value>, ClusterError> {
        self.send(Method::PATCH, path, JSON, Some(body), LIST_TIMEOUT).await
    }

    /// Lists a page at a time, and holds on to only what `keep` makes of each object.
    pub async fn list<T>(
        &self,
        resource: Resource<'_>,
        filter: Filter<'_>,
        mut keep: impl FnMut(Value) -> Option<T>,
    ) -> Result<Vec<T>, ClusterError> {
        let (mut kept, mut token) = (Vec::new(), String::new());
        loop {
            let [labels, fields, from] =
                [filter.labels, filter.fields, &token].map(|it| utf8_percent_encode(it, NON_ALPHANUMERIC));
            let collection = resource.path(filter.namespace);
            let path =
                format!("{collection}?limit={PAGE}&labelSelector={labels}&fieldSelector={fields}&continue={from}");
            let accept = if filter.only_metadata { METADATA_LIST } else { JSON };
            let mut page = self.send(Method::GET, &path, accept, None, LIST_TIMEOUT).await?.unwrap_or_default();
            if let Some(Value::Array(items)) = page.get_mut("items").map(Value::take) {
                kept.extend(items.into_iter().filter_map(&mut keep));
            }
            token = text(&page["metadata"]["continue"]).to_owned();
            if token.is_empty() {
                return Ok(kept);
            }
        }
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        accept: &str,
        body: Option<&Value>,
        patience: Duration,
    ) -> Result<Option<Value>, ClusterError> {
        let what = || path.split('?').next().unwrap_or(path).to_owned();
        let unavailable = |cause: String| ClusterError::Unavailable(what(), cause);
        let content = if method == Method::PATCH { "application/merge-patch+json" } else { JSON };
        let request = http::Request::builder().method(method).uri(path).header(ACCEPT, accept);
        let request = request.header(CONTENT_TYPE, content).body(body.map(Value::to_string).unwrap_or_default().into());
        match timeout(patience, self.0.request(request.map_err(|error| unavailable(error.to_string()))?)).await {
            Ok(Ok(value)) => Ok(Some(value)),
            Ok(Err(kube::Error::Api(status))) => match status.code {
                404 => Ok(None),
                400 | 401 | 403 | 422 => Err(ClusterError::Refused(what(), status.message)),
                _ => Err(ClusterError::Failed(what(), status.message)),
            },
            Ok(Err(error)) => Err(unavailable(root_cause(&error))),
            Err(_) => Err(unavailable(format!("no answer within {patience:?}"))),
        }
    }
}

/// The string that `value` is, or an empty one.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The items of the list that `value` is, or none.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A container's command and arguments.
pub fn words(container: &Value) -> Vec<&str> {
    items(&container["command"]).iter().chain(items(&container["args"])).map(text).collect()
}
