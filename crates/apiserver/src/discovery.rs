//! The paths that hold no objects: the version, readiness, discovery, and the reviews of one's own rights.

use bytes::Bytes;
use http::{
    HeaderValue, Method, Response,
    header::{ACCEPT, ETAG, IF_NONE_MATCH},
    request::Parts,
};
use serde_json::{Value, json};

use crate::{
    Body, Status,
    encoding::Form,
    kinds::{KINDS, Kind, VERSION},
    request::header,
    status::Result,
};

/// The kinds never change.
const KINDS_ETAG: &str = "\"kinds\"";

/// The reply, if the path is one of these.
pub(crate) fn serve(head: &Parts) -> Option<Result<Response<Body>>> {
    let reply = |code, document: Value| Form::default().reply(code, Bytes::from(document.to_string()));
    Some(Ok(match (&head.method, head.uri.path()) {
        (&Method::GET, "/version") => reply(200, json!({"major": "1", "minor": "36", "gitVersion": "v1.36.2"})),
        (&Method::GET, "/readyz") => Response::new(Bytes::from("ok").into()),
        (&Method::GET, "/api" | "/apis") if header(&head.headers, &IF_NONE_MATCH) == Some(KINDS_ETAG) => {
            Form::default().reply(304, Bytes::new())
        }
        (&Method::GET, path @ ("/api" | "/apis")) => {
            if !header(&head.headers, &ACCEPT).is_some_and(|accept| accept.contains("as=APIGroupDiscoveryList")) {
                return Some(Err(Status::not_modelled("discovery that is not aggregated")));
            }
            let groups = groups().filter(|kinds| kinds[0].group.is_empty() == (path == "/api"));
            let mut response = reply(200, json!({"items": groups.map(aggregated).collect::<Value>()}));
            response.headers_mut().insert(ETAG, HeaderValue::from_static(KINDS_ETAG));
            response
        }
        (&Method::GET, path) if path.ends_with(VERSION) => {
            let api_version = path.strip_prefix("/api/").or(path.strip_prefix("/apis/"))?;
            let kinds = groups().find(|kinds| kinds[0].api_version() == api_version)?;
            let list = |kind: &Kind| json!({"name": kind.resource, "kind": kind.name, "namespaced": kind.namespaced});
            reply(200, json!({"groupVersion": api_version, "resources": kinds.iter().map(list).collect::<Value>()}))
        }
        (&Method::POST, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews") => {
            reply(201, json!({"status": {"allowed": true}}))
        }
        (&Method::POST, "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews") => {
            let everything = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"]});
            reply(201, json!({"status": {"resourceRules": [everything]}}))
        }
        _ => return None,
    }))
}

fn groups() -> impl Iterator<Item = &'static [Kind]> {
    KINDS.chunk_by(|a, b| a.group == b.group)
}

fn aggregated(kinds: &[Kind]) -> Value {
    let resources = kinds.iter().map(|kind| {
        let mut verbs = vec!["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"];
        verbs.retain(|&verb| verb != "deletecollection" || kind.deletes_collections());
        let scope = if kind.namespaced { "Namespaced" } else { "Cluster" };
        json!({"resource": kind.resource, "responseKind": {"kind": kind.name}, "scope": scope, "verbs": verbs})
    });
    let version = json!({"version": VERSION, "freshness": "Current", "resources": resources.collect::<Value>()});
    json!({"metadata": {"name": kinds[0].group}, "versions": [version]})
}
