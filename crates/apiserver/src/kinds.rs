//! The kinds that are served. They are few, since the garbage collector of every simulated worker watches each one.

use std::fmt;

pub(crate) struct Kind {
    pub group: &'static str,
    pub name: &'static str,
    /// The plural, which no other kind has.
    pub resource: &'static str,
    pub namespaced: bool,
    pub subresources: &'static [&'static str],
    /// JSON pointers to the parts of which a change raises `metadata.generation`. With none, there is no generation.
    pub generation: &'static [&'static str],
    /// What a field selector may name, beside `metadata.name` and `metadata.namespace`.
    pub fields: &'static [&'static str],
    /// Whether a deletion is answered with the object, rather than with a `Status`.
    pub returns_deleted: bool,
}

/// Every kind is served in this version alone.
pub(crate) const VERSION: &str = "v1";

pub(crate) const POLICIES: &str = "validatingadmissionpolicies";
pub(crate) const BINDINGS: &str = "validatingadmissionpolicybindings";

const ADMISSION: &str = "admissionregistration.k8s.io";

const fn plain(group: &'static str, name: &'static str, resource: &'static str) -> Kind {
    Kind {
        group,
        name,
        resource,
        namespaced: true,
        subresources: &[],
        generation: &[],
        fields: &[],
        returns_deleted: false,
    }
}

const fn with_status(group: &'static str, name: &'static str, resource: &'static str) -> Kind {
    Kind { subresources: &["status"], ..plain(group, name, resource) }
}

const fn workload(group: &'static str, name: &'static str, resource: &'static str) -> Kind {
    Kind { generation: &["/spec"], ..with_status(group, name, resource) }
}

/// Sorted by group.
pub(crate) static KINDS: &[Kind] = &[
    plain("", "ConfigMap", "configmaps"),
    plain("", "Endpoints", "endpoints"),
    Kind { fields: &["involvedObject.name", "involvedObject.uid", "reason"], ..plain("", "Event", "events") },
    Kind { namespaced: false, subresources: &["finalize", "status"], ..plain("", "Namespace", "namespaces") },
    Kind { namespaced: false, ..with_status("", "Node", "nodes") },
    Kind { returns_deleted: true, ..with_status("", "PersistentVolumeClaim", "persistentvolumeclaims") },
    Kind {
        subresources: &["binding", "status"],
        fields: &["spec.nodeName", "status.phase"],
        returns_deleted: true,
        ..workload("", "Pod", "pods")
    },
    Kind { fields: &["type"], ..plain("", "Secret", "secrets") },
    Kind { returns_deleted: true, ..plain("", "ServiceAccount", "serviceaccounts") },
    Kind { returns_deleted: true, ..with_status("", "Service", "services") },
    Kind { namespaced: false, ..workload(ADMISSION, "ValidatingAdmissionPolicy", POLICIES) },
    Kind {
        namespaced: false,
        generation: &["/spec"],
        ..plain(ADMISSION, "ValidatingAdmissionPolicyBinding", BINDINGS)
    },
    plain("apps", "ControllerRevision", "controllerrevisions"),
    Kind { generation: &["/spec", "/metadata/annotations"], ..workload("apps", "Deployment", "deployments") },
    workload("apps", "ReplicaSet", "replicasets"),
    workload("apps", "StatefulSet", "statefulsets"),
    workload("batch", "Job", "jobs"),
    plain("coordination.k8s.io", "Lease", "leases"),
    Kind {
        generation: &["/endpoints", "/ports", "/metadata/labels"],
        ..plain("discovery.k8s.io", "EndpointSlice", "endpointslices")
    },
];

impl Kind {
    pub fn find(group: &str, resource: &str) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.resource == resource && kind.group == group)
    }

    pub fn api_version(&self) -> String {
        if self.group.is_empty() { VERSION.to_owned() } else { format!("{}/{VERSION}", self.group) }
    }

    pub fn has_status(&self) -> bool {
        self.subresources.contains(&"status")
    }

    pub fn deletes_collections(&self) -> bool {
        self.resource != "namespaces"
    }
}

/// As error messages spell it: `replicasets.apps`.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.group.is_empty() { f.write_str(self.resource) } else { write!(f, "{}.{}", self.resource, self.group) }
    }
}
