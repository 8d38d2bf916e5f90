//! Writes that another client has built, under the rules of a reconcile's own.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use shoal_sharding::FENCE_REFUSAL;
use shoal_telemetry::root_cause;

use super::{Priority, Session, session::IMPERSONATE_USER};
use crate::{ApiError, Error, Meta, Payload, Result, Text, cache::Table, metrics, wire::Encoding};

/// The server gives up on a write after 34 s.
const TIMEOUT: Duration = Duration::from_secs(35);

/// Sends raw requests for one reconcile, from any task. None starts once the reconcile's grant has ended.
///
/// A request is sent once, since it may not be safe to repeat. It carries the epoch if it impersonates somebody.
pub struct Relay {
    session: Session,
    held_back: AtomicBool,
}

impl Relay {
    pub(crate) fn new(session: Session) -> Self {
        Self { session, held_back: AtomicBool::new(false) }
    }

    /// Whether a write was stopped by a pause, the timer or the fence. The key should then run again.
    pub fn has_held_back(&self) -> bool {
        self.held_back.load(Ordering::Relaxed)
    }

    /// Sends a write. Its reply goes into the caches.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let reply = self.exchange(request).await;
        self.held_back.fetch_or(reply.as_ref().is_err_and(|error| !error.is_failure()), Ordering::Relaxed);
        reply
    }

    async fn exchange(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>> {
        let Self { session, .. } = self;
        let target = Target::of(request.uri().path()).unwrap_or_default();
        let is_target = |table: &&std::sync::Arc<Table>| table.source.kind.is(&target.group, &target.resource);
        let tables: Vec<_> = session.env.typed_tables().iter().filter(is_target).collect();
        let is_dry_run = request.uri().query().is_some_and(|query| query.contains("dryRun="));
        let is_deletion = request.method() == Method::DELETE;

        let mut write = session.begin(&target.namespace).await?;
        let priority = if target.subresource == "status" { Priority::Status } else { Priority::Normal };
        let admission = session.admit(request.method(), priority, &target.namespace).await?;
        let epoch = HeaderValue::try_from(session.clearance()?).map_err(Error::failed)?;
        if request.headers().contains_key(IMPERSONATE_USER) {
            request.headers_mut().insert(session.env.epoch_header.clone(), epoch);
        }
        write.in_doubt = true;
        let is_refused = |reply: &Result<Response<_>>| reply.as_ref().is_ok_and(|it| it.status() == 429);
        let reply = admission.write(self.transmit(request), is_refused).await?;
        let says = |text| String::from_utf8_lossy(reply.body()).contains(text);
        // A webhook that fails has stopped the write.
        write.in_doubt = reply.status().is_server_error() && !says("webhook");

        if reply.status() == StatusCode::FORBIDDEN && says(FENCE_REFUSAL) {
            metrics::FENCED_WRITES.inc();
            return Err(Error::stale("the fence does not admit this worker's epoch"));
        }
        if reply.status().is_success() && !is_dry_run {
            tables.into_iter().for_each(|table| record(table, reply.body(), is_deletion));
        }
        Ok(reply)
    }

    async fn transmit(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let exchange = async {
            let reply = self.session.env.client.kube().send(request.map(Into::into)).await?;
            let (head, body) = reply.into_parts();
            Ok::<_, kube::Error>(Response::from_parts(head, body.collect().await?.to_bytes()))
        };
        match tokio::time::timeout(TIMEOUT, exchange).await {
            Ok(reply) => reply.map_err(|error| ApiError::NoReply(root_cause(&error).to_string()).into()),
            Err(_) => Err(ApiError::NoReply(format!("timed out after {TIMEOUT:?}")).into()),
        }
    }
}

fn json(body: &Bytes) -> Option<Payload> {
    Payload::unwrap_envelope(Encoding::Json, body.clone()).ok()
}

/// A reply may be of another kind, such as a Scale or a Status. The watch then tells the cache.
fn record(table: &Table, body: &Bytes, is_deletion: bool) {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Type {
        api_version: Text,
        kind: Text,
    }
    let kind = &table.source.kind;
    let is_ours = |it: Type| it.kind == kind.name && it.api_version == kind.api_version();
    let payload = json(body).filter(|_| serde_json::from_slice(body).is_ok_and(is_ours));
    // A Namespace has more finalizers, in its spec.
    let is_gone =
        |meta: &Meta| (meta.is_finalized() && !kind.is("", "namespaces")) || (is_deletion && !meta.is_terminating());
    match payload.and_then(|payload| (table.source.decode)(&payload).ok()) {
        Some(object) if is_gone(object.meta()) => table.record_removal(object.meta()),
        Some(object) => table.record(object),
        None => {}
    }
}

/// What a path is about.
#[derive(Debug, Default, PartialEq)]
struct Target {
    group: Text,
    namespace: Text,
    resource: Text,
    subresource: Text,
}

impl Target {
    fn of(path: &str) -> Option<Self> {
        let segments: Vec<_> = path.split('/').collect();
        let (group, rest) = match segments.as_slice() {
            ["", "api", _, rest @ ..] => ("", rest),
            ["", "apis", group, _, rest @ ..] => (*group, rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            ["namespaces", _, "status" | "finalize"] => ("", rest),
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            _ => ("", rest),
        };
        let [group, namespace, resource, subresource] =
            [group, namespace, rest.first()?, rest.get(2).unwrap_or(&"")].map(Text::from);
        Some(Self { group, namespace, resource, subresource })
    }
}

#[test]
fn a_path_gives_its_namespace_and_resource() {
    let parts = |path| Target::of(path).map(|it| [it.group, it.namespace, it.resource, it.subresource].join(" "));
    assert_eq!(parts("/apis/a.io/v1/namespaces/shop/sites/web/status").unwrap(), "a.io shop sites status");
    assert_eq!(parts("/api/v1/namespaces/shop/pods").unwrap(), " shop pods ");
    assert_eq!(parts("/api/v1/namespaces/shop").unwrap(), "  namespaces ");
    assert_eq!(parts("/api/v1/namespaces/shop/finalize").unwrap(), "  namespaces finalize");
    assert_eq!([parts("/version"), parts("/apis/a.io/v1")], [None, None]);
}
