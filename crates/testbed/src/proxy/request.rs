//! What a request means to the API server, and how a fault picks the requests that it hits.

use http::Method;
use http::request::Parts;
use tokio::time::Instant;

/// A request that reached the proxy.
#[derive(Clone, Debug)]
pub struct SeenRequest {
    /// When it arrived.
    pub received: Instant,
    /// As in RBAC: `get`, `list`, `watch`, `create`, `update`, `patch`, `delete` or `deletecollection`.
    pub verb: &'static str,
    /// The path and query.
    pub uri: String,
    /// The plural, with any subresource: `pods` or `deployments/status`. Empty for a path such as `/readyz`.
    pub resource: String,
    /// Empty for a request that is not within a namespace.
    pub namespace: String,
    /// Empty for a collection, and so for a create.
    pub name: String,
    /// Whom it impersonates.
    pub impersonated_user: Option<String>,
    /// The HTTP version that the client spoke.
    pub version: http::Version,
    /// The API server's answer. None while it is awaited, and if the request was never forwarded.
    pub upstream_code: Option<u16>,
}

impl SeenRequest {
    pub(super) fn parse(head: &Parts) -> Self {
        let segments: Vec<_> = head.uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
        let within_group = match segments.as_slice() {
            ["api", _, rest @ ..] | ["apis", _, _, rest @ ..] => rest,
            _ => &[],
        };
        let (namespace, target) = match within_group {
            // As in the audit log, a Namespace counts as being within itself.
            ["namespaces", name] | ["namespaces", name, "status" | "finalize"] => (*name, within_group),
            ["namespaces", name, rest @ ..] => (*name, rest),
            _ => ("", within_group),
        };
        let (resource, name) = match target {
            [] => (String::new(), ""),
            [resource] => ((*resource).to_owned(), ""),
            [resource, name] => ((*resource).to_owned(), *name),
            [resource, name, subresource, ..] => (format!("{resource}/{subresource}"), *name),
        };
        let is_collection = !resource.is_empty() && name.is_empty();
        let watches =
            head.uri.query().is_some_and(|query| query.split('&').any(|p| p == "watch=true" || p == "watch=1"));
        Self {
            received: Instant::now(),
            verb: match head.method {
                Method::POST => "create",
                Method::PUT => "update",
                Method::PATCH => "patch",
                Method::DELETE if is_collection => "deletecollection",
                Method::DELETE => "delete",
                _ if watches => "watch",
                _ if is_collection => "list",
                _ => "get",
            },
            uri: head.uri.path_and_query().map_or("/", |target| target.as_str()).to_owned(),
            resource,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            impersonated_user: head.headers.get("impersonate-user").and_then(|v| v.to_str().ok()).map(str::to_owned),
            version: head.version,
            upstream_code: None,
        }
    }

    /// Whether it asks for a change.
    pub fn is_write(&self) -> bool {
        !matches!(self.verb, "get" | "list" | "watch")
    }
}

type Condition = Box<dyn Fn(&SeenRequest) -> bool + Send + Sync>;

/// A choice of requests. Each method narrows it.
#[derive(Default)]
#[must_use]
pub struct Requests(Vec<Condition>);

impl Requests {
    /// Every request.
    pub fn all() -> Self {
        Self::default()
    }

    /// Those that ask for a change.
    pub fn writes() -> Self {
        Self::all().when(SeenRequest::is_write)
    }

    /// Those with this verb on this resource, such as `create` and `pods`.
    pub fn to(verb: &'static str, resource: &str) -> Self {
        Self::all().verb(verb).resource(resource)
    }

    /// Only with this verb.
    pub fn verb(self, verb: &'static str) -> Self {
        self.when(move |request| request.verb == verb)
    }

    /// Only on this resource. `pods` does not cover `pods/status`.
    pub fn resource(self, resource: &str) -> Self {
        let resource = resource.to_owned();
        self.when(move |request| request.resource == resource)
    }

    /// Only within this namespace.
    pub fn namespace(self, namespace: &str) -> Self {
        let namespace = namespace.to_owned();
        self.when(move |request| request.namespace == namespace)
    }

    /// Only on behalf of this user.
    pub fn impersonating(self, user: &str) -> Self {
        let user = Some(user.to_owned());
        self.when(move |request| request.impersonated_user == user)
    }

    /// Only those that `condition` accepts.
    pub fn when(mut self, condition: impl Fn(&SeenRequest) -> bool + Send + Sync + 'static) -> Self {
        self.0.push(Box::new(condition));
        self
    }

    pub(super) fn include(&self, request: &SeenRequest) -> bool {
        self.0.iter().all(|condition| condition(request))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_read_as_the_api_server_reads_them() {
        for (method, uri, expected) in [
            ("GET", "/readyz", ["get", "", "", ""]),
            ("GET", "/apis/apps/v1", ["get", "", "", ""]),
            ("GET", "/api/v1/pods?limit=5", ["list", "pods", "", ""]),
            ("GET", "/api/v1/namespaces?a=b&watch=true", ["watch", "namespaces", "", ""]),
            ("GET", "/api/v1/namespaces/a", ["get", "namespaces", "a", "a"]),
            ("PUT", "/api/v1/namespaces/a/finalize", ["update", "namespaces/finalize", "a", "a"]),
            ("POST", "/api/v1/namespaces/a/pods", ["create", "pods", "a", ""]),
            ("DELETE", "/api/v1/namespaces/a/pods", ["deletecollection", "pods", "a", ""]),
            ("DELETE", "/api/v1/nodes/n", ["delete", "nodes", "", "n"]),
            ("PATCH", "/apis/apps/v1/namespaces/a/deployments/d/status", ["patch", "deployments/status", "a", "d"]),
        ] {
            let (head, ()) = http::Request::builder().method(method).uri(uri).body(()).unwrap().into_parts();
            let seen = SeenRequest::parse(&head);
            assert_eq!([seen.verb, &seen.resource, &seen.namespace, &seen.name], expected, "{method} {uri}");
        }
    }
}
