//! What is peculiar to single kinds, and matters even where only their metadata is known.

use shoal_sharding::Class;

use super::{Kind, Meta};

impl Kind {
    /// Whether this version of an object is its last, as nothing is left to keep it in storage. A Namespace has more
    /// finalizers, in its spec.
    pub fn is_gone(&self, meta: &Meta) -> bool {
        meta.is_finalized() && !self.is("", "namespaces")
    }

    /// The namespace in which nodes renew objects of this kind, which is most of the traffic of a quiet cluster.
    pub fn heartbeat_namespace(&self) -> Option<&'static str> {
        self.is("coordination.k8s.io", "leases").then_some("kube-node-lease")
    }

    /// Whether its objects add kinds to the API server.
    pub fn defines_kinds(&self) -> bool {
        self.is("apiextensions.k8s.io", "customresourcedefinitions") || self.is("apiregistration.k8s.io", "apiservices")
    }

    /// Whether the server gives an object that is created with no labels those of its pods.
    pub fn inherits_labels(&self) -> bool {
        self.class() == Class::Job
    }
}
