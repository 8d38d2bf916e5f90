//! Writes that another client has built, under the rules of a reconcile's own.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use bytes::Bytes;
use http::{Method, Request, Response};

use super::{Priority, Session};
use crate::{Kind, Payload, Result, Text, cache::Tables, client::Reply};

/// Sends raw requests for one reconcile, from any task. None starts once the reconcile's grant has ended.
///
/// A request is sent once, since it may not be safe to repeat. It carries the epoch if it impersonates somebody.
pub struct Relay {
    session: Session,
    tables: Arc<Tables>,
    held_back: AtomicBool,
}

impl Relay {
    pub(crate) fn new(session: Session, tables: Arc<Tables>) -> Self {
        Self { session, tables, held_back: AtomicBool::new(false) }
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

    async fn exchange(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let target = Target::of(request.uri().path()).unwrap_or_default();
        let is_dry_run = request.uri().query().is_some_and(|query| query.contains("dryRun="));
        let is_deletion = request.method() == Method::DELETE;
        let priority = if target.subresource == "status" { Priority::Status } else { Priority::Normal };

        let mut write = self.session.begin()?;
        let reply = self.session.send_once(&mut write, &request.into(), priority, &target.namespace).await??;
        if let Some(payload) = Reply::payload(&reply).ok().filter(|_| reply.status().is_success() && !is_dry_run) {
            for table in self.tables.typed().iter().filter(|it| it.source.kind.is(&target.group, &target.resource)) {
                if let Some(object) =
                    (table.source.decode)(&payload).ok().filter(|_| is_of(&table.source.kind, &payload))
                {
                    table.record(object, is_deletion);
                }
            }
        }
        Ok(reply)
    }
}

/// A reply may be of another kind, such as a Scale or a Status. The watch then tells the cache.
fn is_of(kind: &Kind, payload: &Payload) -> bool {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Type {
        api_version: Text,
        kind: Text,
    }
    payload.json().is_ok_and(|it: Type| it.kind == kind.name && it.api_version == kind.api_version())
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
