//! Answers the API server's requests for discovery and for metrics.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::Outage;
use crate::fixtures::Json;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Api {
    pub group: &'static str,
    pub version: &'static str,
    kind: &'static str,
    /// For discovery, where clients take an empty list for a failure.
    resource: &'static str,
}

impl Api {
    pub const RESOURCE: Self =
        Self { group: "metrics.k8s.io", version: "v1beta1", kind: "PodMetrics", resource: "pods" };
    pub const CUSTOM: Self =
        Self { group: "custom.metrics.k8s.io", version: "v1beta2", kind: "MetricValue", resource: "pods/load" };
    pub const EXTERNAL: Self =
        Self { group: "external.metrics.k8s.io", version: "v1beta1", kind: "ExternalMetricValue", resource: "load" };
    pub const ALL: [Self; 3] = [Self::RESOURCE, Self::CUSTOM, Self::EXTERNAL];

    pub fn service_name(self) -> String {
        format!("{}.{}", self.version, self.group)
    }

    fn api_version(self) -> String {
        format!("{}/{}", self.group, self.version)
    }
}

/// What a request asks, within its namespace.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Question {
    api: Api,
    path: String,
    label_selector: String,
    metric_label_selector: String,
}

impl Question {
    pub fn new(api: Api, path: &str, label_selector: &str, metric_label_selector: &str) -> Self {
        let [path, label_selector, metric_label_selector] =
            [path, label_selector, metric_label_selector].map(String::from);
        Self { api, path, label_selector, metric_label_selector }
    }
}

/// By namespace.
pub(super) type Feeds = HashMap<String, Feed>;

#[derive(Default)]
pub(super) struct Feed {
    pub items: HashMap<Question, Vec<Value>>,
    pub outage: Option<Outage>,
    pub requests: usize,
}

type Reply = Response<Full<Bytes>>;

pub(super) async fn serve(listener: TcpListener, acceptor: TlsAcceptor, feeds: Arc<Mutex<Feeds>>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let (handshake, feeds) = (acceptor.accept(stream), feeds.clone());
        let service = service_fn(move |request: Request<Incoming>| {
            let reply = answer(request.uri(), &mut feeds.lock());
            async move {
                match reply {
                    Some(reply) => Ok::<_, Infallible>(reply),
                    None => std::future::pending().await,
                }
            }
        });
        connections.spawn(async move {
            let stream = TokioIo::new(handshake.await?);
            auto::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await
        });
        while connections.try_join_next().is_some() {}
    }
    tracing::error!("the metrics APIs have stopped");
}

/// `None` is no answer at all.
fn answer(uri: &Uri, feeds: &mut Feeds) -> Option<Reply> {
    let path = percent_encoding::percent_decode_str(uri.path()).decode_utf8_lossy();
    let within = |api: Api| Some((api, path.strip_prefix("/apis/")?.strip_prefix(&api.api_version())?));
    let Some((api, rest)) = Api::ALL.into_iter().find_map(within) else { return Some(not_found(uri)) };
    let Some((namespace, path)) = rest.strip_prefix("/namespaces/").and_then(|rest| rest.split_once('/')) else {
        return Some(if rest.is_empty() { discovery(api) } else { not_found(uri) });
    };
    let parameters: HashMap<_, _> = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).collect();
    let parameter = |name: &str| parameters.get(name).map_or("", |value| &**value);
    let question = Question::new(api, path, parameter("labelSelector"), parameter("metricLabelSelector"));

    let (feed, now) = (feeds.entry(namespace.to_owned()).or_default(), Timestamp::now());
    feed.requests += 1;
    Some(match (feed.outage, feed.items.get(&question)) {
        (Some(Outage::Silence), _) => return None,
        (Some(Outage::Unavailable), _) => reply(StatusCode::SERVICE_UNAVAILABLE, "text/plain", "service unavailable"),
        (Some(Outage::Garbage), _) => reply(StatusCode::OK, "application/json", "<html>"),
        (None, None) => not_found(uri),
        (None, Some(items)) => {
            let items: Value = items.iter().map(|item| item.clone().with(json!({"timestamp": now}))).collect();
            let list = json!({"apiVersion": api.api_version(), "kind": format!("{}List", api.kind), "items": items});
            reply(StatusCode::OK, "application/json", list)
        }
    })
}

fn discovery(api: Api) -> Reply {
    let resource =
        json!({"name": api.resource, "singularName": "", "kind": api.kind, "namespaced": true, "verbs": ["get"]});
    let list = json!({
        "apiVersion": "v1", "kind": "APIResourceList", "groupVersion": api.api_version(), "resources": [resource],
    });
    reply(StatusCode::OK, "application/json", list)
}

fn not_found(uri: &Uri) -> Reply {
    tracing::debug!("the metrics APIs have nothing for {uri}");
    let status = json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure", "code": 404, "reason": "NotFound",
        "message": "no such metric",
    });
    reply(StatusCode::NOT_FOUND, "application/json", status)
}

fn reply(status: StatusCode, content_type: &'static str, body: impl ToString) -> Reply {
    let mut reply = Response::new(Full::from(body.to_string()));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}
