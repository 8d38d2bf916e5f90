//! The EndpointSlice, whole, indexed by its manager and its Service.

use serde::{Deserialize, Serialize};

use super::endpoints::{Identity, Port, Target};
use crate::{Meta, Object, ObjectKey, Resource, Term, Text, TextMap, api_struct};

const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
const MANAGED_BY_LABEL: &str = "endpointslice.kubernetes.io/managed-by";

#[derive(Debug, Deserialize, Object, Resource)]
#[serde(rename_all = "camelCase")]
#[resource(namespaced("discovery.k8s.io", "v1", "EndpointSlice", "endpointslices"), home_only)]
#[object(index = Self::terms)]
pub struct EndpointSlice {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub address_type: AddressType,
    #[serde(default, deserialize_with = "super::list_or_null")]
    pub endpoints: Vec<Endpoint>,
    #[serde(default, deserialize_with = "super::list_or_null")]
    pub ports: Vec<Port>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AddressType {
    IPv4,
    IPv6,
    #[serde(rename = "FQDN")]
    Fqdn,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize), omit_none)]
pub struct Endpoint {
    pub addresses: Vec<Text>,
    pub conditions: Conditions,
    pub hostname: Option<Text>,
    pub target_ref: Option<Target>,
    pub node_name: Option<Text>,
    pub zone: Option<Text>,
    pub hints: Option<Hints>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}

/// Whose traffic an endpoint should take.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct Hints {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub for_zones: Vec<Hint>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub for_nodes: Vec<Hint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hint {
    pub name: Text,
}

/// The controllers that make slices. Each keeps to those that bear its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manager {
    Selector,
    Mirroring,
}

impl Manager {
    /// Stock's names, so that either side takes over the other's slices in place.
    fn name(self) -> &'static str {
        match self {
            Self::Selector => "endpointslice-controller.k8s.io",
            Self::Mirroring => "endpointslicemirroring-controller.k8s.io",
        }
    }

    /// `labels`, with those that make a slice this manager's and the Service's.
    pub fn claim(self, mut labels: TextMap, service: &Text) -> TextMap {
        labels.insert(MANAGED_BY_LABEL, self.name());
        labels.insert(SERVICE_NAME_LABEL, service.clone());
        labels
    }

    /// The Service of a slice, if the slice is this manager's.
    pub fn service_of(self, slice: &Meta) -> Option<ObjectKey> {
        let name = slice.labels.get(SERVICE_NAME_LABEL).filter(|name| !name.is_empty())?;
        (slice.labels.get(MANAGED_BY_LABEL) == Some(self.name())).then(|| ObjectKey::new(slice.namespace.clone(), name))
    }

    /// The term that finds this manager's slices for a Service.
    pub fn slices_of(self, service: &ObjectKey) -> Term {
        Term::new("service", &[self.name(), &service.namespace, &service.name])
    }
}

impl Endpoint {
    pub fn identity(&self) -> Identity<'_> {
        Identity::new(self.addresses.first().map_or("", Text::as_str), self.target_ref.as_ref())
    }

    pub fn is_ready(&self) -> bool {
        self.conditions.ready == Some(true)
    }

    pub fn is_serving(&self) -> bool {
        self.conditions.serving == Some(true)
    }
}

impl EndpointSlice {
    pub fn has_a_ready_endpoint(&self) -> bool {
        self.endpoints.iter().any(Endpoint::is_ready)
    }

    /// Whether it is one of the built-in controllers'.
    pub fn is_managed(&self) -> bool {
        self.claim().is_some()
    }

    fn claim(&self) -> Option<Term> {
        [Manager::Selector, Manager::Mirroring]
            .into_iter()
            .find_map(|manager| Some(manager.slices_of(&manager.service_of(&self.meta)?)))
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        terms.extend(self.claim());
    }
}
