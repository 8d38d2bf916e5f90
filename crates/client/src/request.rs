//! A request that can be sent more than once.

use std::{fmt::Display, time::Duration};

use bytes::Bytes;
use http::{
    HeaderName, HeaderValue, Method,
    header::{ACCEPT, CONTENT_TYPE},
};
use kube::client::Body;
use serde::Serialize;
use shoal_kinds::{Freshness, Kind, Query, Version, Wire, wire::encode_body};

use crate::ApiError;

/// Admission webhooks may take 30 s, and the server gives up on a write after 34 s.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(35);

/// The server gives up on a list after a minute.
const LIST_TIMEOUT: Duration = Duration::from_secs(65);

/// The server ends each watch after a time in this range, which spreads watches over restarted servers.
const WATCH_SECONDS: std::ops::Range<u32> = 300..600;

/// The media type.
pub const JSON: &str = "application/json";

/// A request to the API server.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its method.
    pub method: Method,
    /// The path, and the query so far.
    target: String,
    headers: Vec<(HeaderName, HeaderValue)>,
    body: Bytes,
    pub(crate) timeout: Duration,
}

/// One that another client has built.
impl From<http::Request<Bytes>> for Request {
    fn from(request: http::Request<Bytes>) -> Self {
        let (head, body) = request.into_parts();
        let headers = head.headers.iter().map(|(name, value)| (name.clone(), value.clone())).collect();
        let target = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
        Self { method: head.method, target, headers, body, timeout: DEFAULT_TIMEOUT }
    }
}

impl Request {
    /// One with no query and no body.
    pub fn new(method: Method, path: String, accept: &'static str) -> Self {
        let headers = vec![(ACCEPT, HeaderValue::from_static(accept))];
        Self { method, target: path, headers, body: Bytes::new(), timeout: DEFAULT_TIMEOUT }
    }

    /// A request about all the objects that `query` matches.
    pub fn collection(method: Method, kind: &Kind, query: &Query, accept: &'static str) -> Self {
        Self::new(method, kind.path(&query.namespace, "", ""), accept)
            .query_if("labelSelector", query.labels.as_ref())
            .query_if("fieldSelector", query.fields.as_ref())
            .query_if("limit", query.limit)
            .timeout(LIST_TIMEOUT)
    }

    /// A list of them.
    pub fn list(kind: &Kind, query: &Query, wire: Wire, freshness: Freshness) -> Self {
        let list = Self::collection(Method::GET, kind, query, wire.accept_list());
        match freshness {
            Freshness::NotOlderThan(version) => {
                list.query("resourceVersion", version).query("resourceVersionMatch", "NotOlderThan")
            }
            Freshness::Consistent => list,
        }
    }

    /// A watch of them, with bookmarks.
    pub fn watch(kind: &Kind, query: &Query, wire: Wire, from: Version) -> Self {
        Self::watch_for(kind, query, wire, from, shoal_seams::rng().u32(WATCH_SECONDS))
    }

    /// The same, which the server ends after this many `seconds`.
    pub fn watch_for(kind: &Kind, query: &Query, wire: Wire, from: Version, seconds: u32) -> Self {
        Self::collection(Method::GET, kind, query, wire.accept())
            .query("watch", true)
            .query("allowWatchBookmarks", true)
            .query_if("resourceVersion", from.known())
            .query("timeoutSeconds", seconds)
    }

    /// Adds a parameter.
    pub fn query(mut self, name: &str, value: impl Display) -> Self {
        self.target.push(if self.target.contains('?') { '&' } else { '?' });
        self.target.push_str(name);
        self.target.push('=');
        self.target.extend(form_urlencoded::byte_serialize(value.to_string().as_bytes()));
        self
    }

    /// Adds a parameter, if it has a value.
    pub fn query_if(self, name: &str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.query(name, value),
            None => self,
        }
    }

    /// Adds a header.
    pub fn header(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.headers.push((name, value));
        self
    }

    /// Whether it has this header.
    pub fn has_header(&self, name: &HeaderName) -> bool {
        self.headers.iter().any(|(own, _)| own == name)
    }

    /// Sets the body, as JSON.
    pub fn body(mut self, content_type: &'static str, body: &impl Serialize) -> Result<Self, ApiError> {
        self.body = encode_body(body).map_err(|error| ApiError::Unsendable(error.to_string()))?.into();
        Ok(self.header(CONTENT_TYPE, HeaderValue::from_static(content_type)))
    }

    /// Sets how long to wait for the reply to begin, and then for each part of it.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The method and the path.
    pub fn outline(&self) -> String {
        format!("{} {}", self.method, self.target.split_once('?').map_or(&*self.target, |(path, _)| path))
    }

    pub(crate) fn to_http(&self) -> Result<http::Request<Body>, ApiError> {
        let body = if self.body.is_empty() { Body::empty() } else { self.body.clone().into() };
        let mut request = http::Request::builder()
            .method(&self.method)
            .uri(&self.target)
            .body(body)
            .map_err(|error| ApiError::Unsendable(error.to_string()))?;
        for (name, value) in &self.headers {
            request.headers_mut().append(name, value.clone());
        }
        Ok(request)
    }
}
