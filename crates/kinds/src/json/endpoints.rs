//! Endpoints, whole, and the parts that they share with EndpointSlices.

use serde::Serialize;

use crate::{Meta, Object, Resource, Text, api_struct};

#[api_struct(derive(Debug, Object, Resource))]
#[resource(namespaced("", "v1", "Endpoints", "endpoints"), home_only)]
pub struct Endpoints {
    pub meta: Meta,
    pub subsets: Vec<Subset>,
}

/// Each of the addresses offers each of the ports.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct Subset {
    pub addresses: Vec<Address>,
    pub not_ready_addresses: Vec<Address>,
    pub ports: Vec<Port>,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize), omit_none)]
pub struct Address {
    pub ip: Text,
    pub hostname: Option<Text>,
    pub node_name: Option<Text>,
    pub target_ref: Option<Target>,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize), omit_none)]
pub struct Port {
    pub name: Text,
    pub port: i32,
    pub protocol: Text,
    pub app_protocol: Option<Text>,
}

/// The object behind an address, which is usually a pod.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct Target {
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub api_version: Text,
    pub kind: Text,
    pub namespace: Text,
    pub name: Text,
    pub uid: Text,
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub resource_version: Text,
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub field_path: Text,
}

/// Tells one address or endpoint from another: pods on the host's network share an IP, but not a UID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity<'a> {
    pub ip: &'a str,
    pub uid: &'a str,
}

impl<'a> Identity<'a> {
    pub fn new(ip: &'a str, target: Option<&'a Target>) -> Self {
        Self { ip, uid: target.map_or("", |target| &target.uid) }
    }
}

impl Address {
    pub fn identity(&self) -> Identity<'_> {
        Identity::new(&self.ip, self.target_ref.as_ref())
    }
}

impl Subset {
    /// Each address, and whether it is ready. The ready ones come first.
    pub fn members(&self) -> impl Iterator<Item = (&Address, bool)> {
        let ready = self.addresses.iter().map(|address| (address, true));
        ready.chain(self.not_ready_addresses.iter().map(|address| (address, false)))
    }
}

impl Endpoints {
    /// The label, and its value, on the Endpoints that come from a selector.
    pub const MANAGED_BY: (&str, &str) = ("endpoints.kubernetes.io/managed-by", "endpoint-controller");

    /// Whether they come from a selector.
    pub fn is_managed(&self) -> bool {
        let (label, manager) = Self::MANAGED_BY;
        self.meta.labels.get(label) == Some(manager)
    }

    /// Whether these are the lock of an old client's leader election, and have nothing to do with a Service.
    pub fn is_election_lock(&self) -> bool {
        self.meta.annotations.contains("control-plane.alpha.kubernetes.io/leader")
    }
}
