//! A Node as a provider sees it. The slim Node has no addresses, and clusters with no provider should not pay for them.

use shoal_cloud::v1;
use shoal_runtime::{
    Meta, Object, Resource, Text, Truth, api_struct,
    kinds::{Node, Taint},
};

#[api_struct(derive(Object, Resource))]
// The selector matches every Node, and keeps this cache apart from the slim Nodes' in a handoff report.
#[resource(kind = Node::KIND, field_selector = "metadata.name!=")]
pub(super) struct CloudNode {
    pub meta: Meta,
    pub spec: Spec,
    status: Status,
}

#[api_struct]
pub(super) struct Spec {
    #[serde(rename = "providerID")]
    provider_id: Text,
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<Text>,
    pub taints: Vec<Taint>,
}

#[api_struct]
struct Status {
    addresses: Vec<Address>,
    conditions: Vec<Condition>,
}

#[api_struct]
struct Address {
    r#type: Text,
    address: Text,
}

#[api_struct]
pub(super) struct Condition {
    r#type: Text,
    pub status: Truth,
    pub reason: Text,
}

impl CloudNode {
    pub fn condition(&self, name: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.r#type == name)
    }

    pub fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status == Truth::True)
    }

    pub fn describe(&self) -> v1::Node {
        let of_type = |wanted| self.status.addresses.iter().filter(move |it| it.r#type == wanted);
        v1::Node {
            name: self.meta.name.to_string(),
            provider_id: self.spec.provider_id.to_string(),
            addresses: ["InternalIP", "ExternalIP"]
                .into_iter()
                .flat_map(of_type)
                .map(|it| it.address.to_string())
                .collect(),
            zone: self.meta.labels.get("topology.kubernetes.io/zone").unwrap_or_default().to_owned(),
            is_ready: self.is_ready(),
        }
    }
}
