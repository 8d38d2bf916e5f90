//! A request about objects, taken apart.

use std::{collections::BTreeMap, str::FromStr, sync::Arc};

use http::{HeaderMap, HeaderName, Method, header, request::Parts};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::{
    Status,
    kinds::{Kind, VERSION},
    object::key,
    status::Result,
};

/// Who sent a request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sender {
    /// Whom the handle stands for. See [`ApiServer::as_user`](crate::ApiServer::as_user).
    pub user: String,
    /// The `Impersonate-User` header.
    pub impersonated: Option<String>,
    /// The `Impersonate-Extra-*` headers, by their decoded keys. A worker's epoch is one.
    pub extra: BTreeMap<String, String>,
    /// The `User-Agent` header.
    pub user_agent: String,
}

/// How a write was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verb {
    /// `POST`.
    Create,
    /// `PUT`.
    Update,
    /// `PATCH`, which as an apply may create.
    Patch,
    /// `DELETE`, of an object or of a collection.
    Delete,
}

pub(crate) struct Request {
    /// None for a read.
    pub verb: Option<Verb>,
    pub kind: &'static Kind,
    /// Empty for all namespaces, and for a cluster-scoped kind.
    pub namespace: String,
    /// Empty for the collection.
    pub name: String,
    pub subresource: Option<&'static str>,
    pub content_type: String,
    pub sender: Arc<Sender>,
    query: BTreeMap<String, String>,
}

impl Request {
    pub fn parse(head: &Parts, user: &str) -> Result<Self> {
        let segments: Vec<_> = head.uri.path().split('/').skip(1).collect();
        let (group, rest) = match segments.as_slice() {
            ["api", VERSION, rest @ ..] => ("", rest),
            ["apis", group, VERSION, rest @ ..] => (*group, rest),
            _ => return Err(Status::no_such_path()),
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, next, ..] if !matches!(*next, "status" | "finalize") => (*namespace, &rest[2..]),
            _ => ("", rest),
        };
        let [resource, name, subresource] = std::array::from_fn(|index| rest.get(index).copied().unwrap_or_default());
        let kind = Kind::find(group, resource).ok_or_else(Status::no_such_path)?;
        let subresource = kind.subresources.iter().copied().find(|known| *known == subresource);
        let fits_scope = if namespace.is_empty() { !kind.namespaced || name.is_empty() } else { kind.namespaced };
        if !fits_scope || rest.len() > 2 + usize::from(subresource.is_some()) {
            return Err(Status::no_such_path());
        }
        let verb = match head.method {
            Method::GET => None,
            _ if kind.namespaced && namespace.is_empty() => return Err(Status::method_not_allowed()),
            Method::POST => Some(Verb::Create),
            Method::PUT => Some(Verb::Update),
            Method::PATCH => Some(Verb::Patch),
            Method::DELETE => Some(Verb::Delete),
            _ => return Err(Status::method_not_allowed()),
        };
        Ok(Self {
            verb,
            kind,
            namespace: decoded(namespace),
            name: decoded(name),
            subresource,
            content_type: header(&head.headers, &header::CONTENT_TYPE).unwrap_or_default().to_owned(),
            sender: Arc::new(Sender::new(user, &head.headers)),
            query: form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect(),
        })
    }

    pub fn key(&self) -> String {
        key(&self.namespace, &self.name)
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn flag(&self, name: &str) -> bool {
        matches!(self.parameter(name), Some("true" | "1"))
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse =
            |text: &str| text.parse().map_err(|_| Status::bad_request(format_args!("invalid {name}: {text:?}")));
        self.parameter(name).map(parse).transpose()
    }
}

impl Sender {
    fn new(user: &str, headers: &HeaderMap) -> Self {
        let extra = headers.iter().filter_map(|(name, value)| {
            Some((decoded(name.as_str().strip_prefix("impersonate-extra-")?), value.to_str().ok()?.to_owned()))
        });
        Self {
            user: user.to_owned(),
            impersonated: header(headers, &HeaderName::from_static("impersonate-user")).map(str::to_owned),
            extra: extra.collect(),
            user_agent: header(headers, &header::USER_AGENT).unwrap_or_default().to_owned(),
        }
    }
}

pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// An empty body is null.
pub(crate) fn parse_body(body: &[u8]) -> Result<Value> {
    if body.is_empty() { Ok(Value::Null) } else { serde_json::from_slice(body).map_err(Status::bad_request) }
}

fn decoded(text: &str) -> String {
    if text.contains('%') { percent_decode_str(text).decode_utf8_lossy().into_owned() } else { text.to_owned() }
}
