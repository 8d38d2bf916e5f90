//! The identity of a kind, and its paths on the API server.

use std::fmt::{self, Write};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use shoal_sharding::Class;

use super::Text;

/// Names from owner references are arbitrary text, and must stay within their one segment of a path.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':');

/// One version of one kind of object.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kind {
    /// The API group, which is empty for the core group.
    pub group: Text,
    /// The API version within the group, such as `v1`.
    pub version: Text,
    /// The kind's name, such as `ReplicaSet`.
    pub name: Text,
    /// The name in paths, such as `replicasets`.
    pub resource: Text,
    /// Whether its objects live in namespaces.
    pub namespaced: bool,
}

impl Kind {
    /// A kind whose objects live in namespaces.
    pub const fn namespaced(
        group: &'static str,
        version: &'static str,
        name: &'static str,
        resource: &'static str,
    ) -> Self {
        let mut kind = Self::cluster_scoped(group, version, name, resource);
        kind.namespaced = true;
        kind
    }

    /// A kind whose objects live outside namespaces.
    pub const fn cluster_scoped(
        group: &'static str,
        version: &'static str,
        name: &'static str,
        resource: &'static str,
    ) -> Self {
        Self {
            group: Text::new_static(group),
            version: Text::new_static(version),
            name: Text::new_static(name),
            resource: Text::new_static(resource),
            namespaced: false,
        }
    }

    /// The `apiVersion` of its objects, such as `apps/v1`.
    pub fn api_version(&self) -> Text {
        match self.group.as_str() {
            "" => self.version.clone(),
            group => smol_str::format_smolstr!("{group}/{}", self.version),
        }
    }

    /// How its objects spread over the slots of a split namespace.
    pub fn class(&self) -> Class {
        Class::of(&self.group, &self.name)
    }

    /// Whether this is some version of `resource` in `group`.
    pub fn is(&self, group: &str, resource: &str) -> bool {
        self.group == group && self.resource == resource
    }

    /// The path of a collection, an object or a subresource. Empty parts are left out.
    pub fn path(&self, namespace: &str, name: &str, subresource: &str) -> String {
        let mut path = String::with_capacity(128);
        path.push_str(if self.group.is_empty() { "/api" } else { "/apis" });
        let [scope, namespace] =
            if self.namespaced && !namespace.is_empty() { ["namespaces", namespace] } else { [""; 2] };
        for segment in [&self.group, &self.version, scope, namespace, &self.resource, name, subresource] {
            if !segment.is_empty() {
                // Writing to a `String` cannot fail.
                let _ = write!(path, "/{}", utf8_percent_encode(segment, SEGMENT));
            }
        }
        path
    }
}

/// As kubectl spells it: `pods`, `deployments.apps`.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group.as_str() {
            "" => f.write_str(&self.resource),
            group => write!(f, "{}.{group}", self.resource),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_follow_the_scope() {
        let sets = Kind::namespaced("apps", "v1", "ReplicaSet", "replicasets");
        assert_eq!(sets.path("", "", ""), "/apis/apps/v1/replicasets");
        assert_eq!(sets.path("shop", "web", "status"), "/apis/apps/v1/namespaces/shop/replicasets/web/status");
        assert_eq!(Kind::cluster_scoped("", "v1", "Node", "nodes").path("shop", "a", ""), "/api/v1/nodes/a");
    }

    #[test]
    fn a_name_stays_in_its_segment() {
        let pods = Kind::namespaced("", "v1", "Pod", "pods");
        assert_eq!(pods.path("a", "../b?c#d e", ""), "/api/v1/namespaces/a/pods/..%2Fb%3Fc%23d%20e");
    }
}
