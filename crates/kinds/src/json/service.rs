//! The slim Service, indexed so that a pod finds the Services that select it.

use serde::{Deserialize, Serialize};
use shoal_sharding::is_slot_label;

use super::endpoint_slice::AddressType;
use crate::{Meta, Object, Resource, Selector, Term, Text, TextMap, api_struct};

/// The annotations that ask for topology-aware hints. The deprecated one comes first, as it decides if both are there.
const TOPOLOGY_ANNOTATIONS: [&str; 2] =
    ["service.kubernetes.io/topology-aware-hints", "service.kubernetes.io/topology-mode"];

#[api_struct(derive(Debug, Object, Resource))]
#[resource(namespaced("", "v1", "Service", "services"))]
#[object(index = Self::terms)]
pub struct Service {
    pub meta: Meta,
    pub spec: ServiceSpec,
    pub status: ServiceStatus,
}

#[api_struct(derive(Debug))]
pub struct ServiceStatus {
    pub load_balancer: LoadBalancerStatus,
}

#[api_struct(derive(Debug))]
pub struct LoadBalancerStatus {
    pub ingress: Vec<Ingress>,
}

#[api_struct(derive(Debug, PartialEq, Serialize))]
pub struct Ingress {
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub ip: Text,
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub hostname: Text,
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub ip_mode: Text,
}

#[api_struct(derive(Debug, PartialEq))]
pub struct ServiceSpec {
    #[serde(rename = "type")]
    pub service_type: Text,
    #[serde(deserialize_with = "plain_selector")]
    pub selector: Option<ServiceSelector>,
    #[serde(rename = "clusterIP")]
    pub cluster_ip: Text,
    /// The primary family first.
    pub ip_families: Vec<AddressType>,
    pub ports: Vec<ServicePort>,
    pub publish_not_ready_addresses: bool,
    pub traffic_distribution: Text,
    pub internal_traffic_policy: Text,
    pub external_traffic_policy: Text,
    pub session_affinity: Text,
    pub allocate_load_balancer_node_ports: Option<bool>,
    pub load_balancer_class: Option<Text>,
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: Text,
    pub load_balancer_source_ranges: Vec<Text>,
    pub health_check_node_port: u16,
}

#[derive(Debug, PartialEq)]
pub struct ServiceSelector {
    pub pods: Selector,
    /// The requirements that `pods` ignores.
    pub slot_labels: TextMap,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicePort {
    #[serde(default)]
    pub name: Text,
    pub protocol: Text,
    pub app_protocol: Option<Text>,
    #[serde(default)]
    pub port: u16,
    pub target_port: TargetPort,
    /// Zero if it has none.
    #[serde(default)]
    /// The server takes any number for a Service of type ExternalName.
    pub node_port: i32,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(untagged)]
pub enum TargetPort {
    Number(i32),
    Name(Text),
}

fn plain_selector<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<ServiceSelector>, D::Error> {
    let mut labels = TextMap::deserialize(deserializer)?;
    Ok((!labels.is_empty())
        .then(|| ServiceSelector { slot_labels: labels.extract(is_slot_label), pods: labels.into() }))
}

impl Service {
    /// The selector, if the Service's endpoints are to come from pods.
    pub fn pod_selector(&self) -> Option<&Selector> {
        self.spec.selector.as_ref().filter(|_| self.spec.service_type != "ExternalName").map(|selector| &selector.pods)
    }

    pub fn is_headless(&self) -> bool {
        matches!(self.spec.cluster_ip.as_str(), "None" | "")
    }

    /// Whether it asks the cloud provider for a load balancer. One with a class asks somebody else.
    pub fn wants_load_balancer(&self) -> bool {
        self.spec.service_type == "LoadBalancer" && self.spec.load_balancer_class.is_none()
    }

    /// The term that finds the Services that do.
    pub fn load_balanced() -> Term {
        Term::new("load-balanced", &[])
    }

    pub fn wants_topology_hints(&self) -> bool {
        matches!(TOPOLOGY_ANNOTATIONS.iter().find_map(|key| self.meta.annotations.get(key)), Some("Auto" | "auto"))
    }

    /// The term that finds the Services that want topology-aware hints.
    pub fn topology_aware() -> Term {
        Term::new("topology-aware", &[])
    }

    /// A path is a namespace, then a selector's keys and values in order. This finds the selectors that go on after it.
    pub fn selector_branch(path: &[&str]) -> Term {
        Term::new("selector-branch", path)
    }

    /// Finds the selectors that are exactly `path`.
    pub fn selector_leaf(path: &[&str]) -> Term {
        Term::new("selector", path)
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        terms.extend(self.wants_load_balancer().then(Self::load_balanced));
        let Some(selector) = self.pod_selector() else { return };
        let mut path = vec![self.meta.namespace.as_str()];
        for (key, value) in selector.required_labels().iter() {
            terms.push(Self::selector_branch(&path));
            path.extend([key.as_str(), value.as_str()]);
        }
        terms.push(Self::selector_leaf(&path));
        terms.extend(self.wants_topology_hints().then(Self::topology_aware));
    }
}
