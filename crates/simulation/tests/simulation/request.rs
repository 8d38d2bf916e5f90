//! What a request to the API server asks for, and who sent it.

use std::fmt;

use http::{Method, Uri};
use shoal_seams::Instant;

use crate::{cluster::FLEET_NAMESPACE, network::Process};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Write,
}

pub struct Request {
    pub process: Process,
    pub sent: Instant,
    pub method: Method,
    pub uri: Uri,
    pub verb: Verb,
    /// Empty for discovery.
    pub resource: String,
    pub namespace: Option<String>,
    /// Whether it is a controller's, and so carries an epoch.
    pub impersonates: bool,
}

impl Request {
    pub fn new<B>(process: &Process, request: &http::Request<B>) -> Self {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let segments = Vec::from_iter(uri.path().split('/'));
        let (namespace, rest) = match &segments[..] {
            ["", "api", _, rest @ ..] | ["", "apis", _, _, rest @ ..] => match rest {
                ["namespaces", _, "status" | "finalize"] => (None, rest),
                ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (Some((*namespace).to_owned()), rest),
                _ => (None, rest),
            },
            _ => (None, &[][..]),
        };
        let verb = match rest {
            _ if method != Method::GET => Verb::Write,
            [_] if uri.query().is_some_and(|query| query.contains("watch=")) => Verb::Watch,
            [_] => Verb::List,
            _ => Verb::Get,
        };
        let resource = rest.first().copied().unwrap_or_default().to_owned();
        let impersonates = request.headers().contains_key("impersonate-user");
        Self { process: process.clone(), sent: Instant::now(), method, uri, verb, resource, namespace, impersonates }
    }

    pub fn asks_for(&self, parameter: &str) -> bool {
        self.uri.query().is_some_and(|query| query.contains(parameter))
    }

    /// Whether it writes to anything but an Event or one of the fleet's own objects.
    pub fn changes_the_cluster(&self) -> bool {
        self.verb == Verb::Write
            && self.namespace.as_deref() != Some(FLEET_NAMESPACE)
            && self.resource != "events"
            && !self.resource.starts_with("validatingadmissionpolic")
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.process.host, self.method, self.uri)
    }
}
