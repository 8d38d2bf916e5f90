//! One test's namespace, and plain HTTP to it. A target such as `pods/web/status?dryRun=All` stands for its full path.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response};
use http_body_util::BodyExt;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::server::Server;

pub const MERGE: &str = "application/merge-patch+json";
pub const STRATEGIC: &str = "application/strategic-merge-patch+json";
pub const APPLY: &str = "application/apply-patch+yaml";

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Context {
    pub server: Server,
    pub client: kube::Client,
    pub namespace: String,
    headers: Vec<(String, String)>,
}

/// The object, or the `Status` of a refusal.
pub type Reply = Result<Value, Value>;

impl Context {
    pub async fn enter(server: Server, namespace: String) -> Self {
        let t = Self { client: server.client(), server, namespace, headers: Vec::new() };
        t.create("namespaces", json!({"metadata": {"name": t.namespace}})).await.unwrap();
        // The real server admits no pod without it.
        t.create("serviceaccounts", json!({"metadata": {"name": "default"}})).await.unwrap();
        t
    }

    /// The same on another server, or in another namespace.
    pub async fn beside(&self, server: Server, suffix: &str) -> Self {
        Self::enter(server, format!("{}{suffix}", self.namespace)).await
    }

    /// The same, with a header on every request.
    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut t = self.clone();
        t.headers.push((name.to_owned(), value.to_owned()));
        t
    }

    pub async fn get(&self, target: &str) -> Reply {
        self.exchange(Method::GET, target, Value::Null).await
    }

    pub async fn create(&self, target: &str, object: Value) -> Reply {
        self.exchange(Method::POST, target, object).await
    }

    pub async fn put(&self, target: &str, object: Value) -> Reply {
        self.exchange(Method::PUT, target, object).await
    }

    pub async fn patch(&self, content_type: &str, target: &str, patch: Value) -> Reply {
        self.with("content-type", content_type).exchange(Method::PATCH, target, patch).await
    }

    pub async fn delete(&self, target: &str, options: Value) -> Reply {
        self.exchange(Method::DELETE, target, options).await
    }

    /// The names in a list.
    pub async fn names(&self, target: &str) -> Vec<String> {
        self.get(target).await.unwrap()["items"].as_array().unwrap().iter().map(|item| name(item).to_owned()).collect()
    }

    /// Watches a collection with these parameters.
    pub async fn watch(&self, collection: &str, query: &str) -> Watch {
        let response = self.send(Method::GET, &format!("{collection}?watch=true&{query}"), Value::Null).await;
        assert_eq!(response.status(), 200);
        Watch { body: response.into_body(), unread: Vec::new() }
    }

    /// Watches the changes that follow the one which made `object`.
    pub async fn watch_after(&self, collection: &str, object: &Value) -> Watch {
        self.watch(collection, &format!("resourceVersion={}", version(object))).await
    }

    pub async fn send(&self, method: Method, target: &str, body: Value) -> Response<Body> {
        let mut request = http::Request::builder().method(method).uri(self.path(target));
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        let body = if body.is_null() { Body::empty() } else { body.to_string().into_bytes().into() };
        timeout(PATIENCE, self.client.send(request.body(body).unwrap())).await.expect("no reply").unwrap()
    }

    async fn exchange(&self, method: Method, target: &str, body: Value) -> Reply {
        let response = self.send(method, target, body).await;
        let is_success = response.status().is_success();
        let document = serde_json::from_slice(&whole(response).await).unwrap();
        if is_success { Ok(document) } else { Err(document) }
    }

    fn path(&self, target: &str) -> String {
        let root = match target.split(['/', '?']).next().unwrap() {
            "" => return target.to_owned(),
            "namespaces" | "nodes" => return format!("/api/v1/{target}"),
            "controllerrevisions" | "deployments" | "replicasets" | "statefulsets" => "/apis/apps/v1",
            "endpointslices" => "/apis/discovery.k8s.io/v1",
            "jobs" => "/apis/batch/v1",
            "leases" => "/apis/coordination.k8s.io/v1",
            _ => "/api/v1",
        };
        format!("{root}/namespaces/{}/{target}", self.namespace)
    }
}

/// A watch in JSON.
pub struct Watch {
    body: Body,
    unread: Vec<u8>,
}

impl Watch {
    /// The next event's type and object, unless the watch has ended or broken.
    pub async fn next(&mut self) -> Option<(String, Value)> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let mut event: Value = serde_json::from_slice(self.unread.drain(..=end).as_slice()).unwrap();
                return Some((event["type"].as_str().unwrap().to_owned(), event["object"].take()));
            }
            let frame = timeout(PATIENCE, self.body.frame()).await.expect("the watch is silent")?.ok()?;
            self.unread.extend(frame.into_data().unwrap_or_default());
        }
    }

    /// The object of the next event, which must be as in `outline`: `ADDED web`.
    pub async fn expect(&mut self, outline: &str) -> Value {
        let (event_type, object) = self.next().await.expect("the watch has ended");
        assert_eq!(format!("{event_type} {}", name(&object)).trim(), outline, "{object}");
        object
    }
}

pub async fn whole(response: Response<Body>) -> Bytes {
    response.into_body().collect_bytes().await.unwrap()
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

/// The code, the reason and any cause that shoal acts on: `403 Forbidden NamespaceTerminating`.
#[track_caller]
pub fn refusal(reply: Reply) -> String {
    let status = reply.expect_err("the request was not refused");
    let cause = status["details"]["causes"][0]["reason"].as_str().filter(|cause| !cause.starts_with("FieldValue"));
    let [reason, cause] = [status["reason"].as_str(), cause].map(Option::unwrap_or_default);
    format!("{} {reason} {cause}", status["code"]).trim().to_owned()
}

/// Asserts that `actual` has all that `wanted` has. A null stands for a missing field.
#[track_caller]
pub fn assert_has(actual: &Value, wanted: Value) {
    fn has(actual: &Value, wanted: &Value) -> bool {
        match (actual, wanted) {
            (_, Value::Object(wanted)) => wanted.iter().all(|(name, wanted)| has(&actual[name], wanted)),
            (Value::Array(actual), Value::Array(wanted)) => {
                actual.len() == wanted.len() && actual.iter().zip(wanted).all(|(actual, wanted)| has(actual, wanted))
            }
            _ => actual == wanted,
        }
    }
    assert!(has(actual, &wanted), "wanted {wanted}\nin {actual}");
}

pub async fn until(what: &str, holds: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds().await {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        sleep(Duration::from_millis(50)).await;
    }
}
