//! The devices that drivers publish, the classes that they fall into, and the rules that taint them.

use serde::Deserialize;

use super::StandardCondition;
use crate::{Meta, Object, Resource, Taint, Term, Text, api_struct};

const GROUP: &str = "resource.k8s.io";

/// Every worker holds every slice, so this leaves out the bulk of one. See [`super::described_slice`] for that.
#[derive(Debug, Deserialize, Object, Resource)]
#[resource(cluster_scoped(GROUP, "v1", "ResourceSlice", "resourceslices"), optional)]
#[object(index = Self::terms)]
pub struct ResourceSlice {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: ResourceSliceSpec,
}

#[api_struct(derive(Debug))]
pub struct ResourceSliceSpec {
    pub driver: Text,
    pub pool: ResourcePool,
    pub devices: Box<[Device]>,
}

#[api_struct(derive(Debug))]
pub struct ResourcePool {
    pub name: Text,
    /// Only the slices of a pool's highest generation count.
    pub generation: i64,
    /// How many slices that generation has, once all are published.
    pub resource_slice_count: usize,
}

#[api_struct(derive(Debug))]
pub struct Device {
    pub name: Text,
    pub taints: Box<[Taint]>,
}

/// What tells a device from all others.
#[derive(Clone, Copy, Debug)]
pub struct DeviceId<'a> {
    pub driver: &'a str,
    pub pool: &'a str,
    pub device: &'a str,
}

/// The term that finds a pool's slices, and the claims that hold its devices.
pub fn in_pool(driver: &str, pool: &str) -> Term {
    Term::new("pool", &[driver, pool])
}

impl ResourceSlice {
    fn terms(&self, terms: &mut Vec<Term>) {
        terms.push(in_pool(&self.spec.driver, &self.spec.pool.name));
    }
}

#[api_struct(derive(Debug, Object, Resource))]
#[resource(cluster_scoped(GROUP, "v1", "DeviceClass", "deviceclasses"), optional)]
pub struct DeviceClass {
    pub meta: Meta,
    pub spec: DeviceClassSpec,
}

#[api_struct(derive(Debug))]
pub struct DeviceClassSpec {
    pub selectors: Vec<DeviceSelector>,
    pub extended_resource_name: Option<Text>,
}

#[api_struct(derive(Debug, PartialEq))]
pub struct DeviceSelector {
    pub cel: CelSelector,
}

#[api_struct(derive(Debug, PartialEq))]
pub struct CelSelector {
    pub expression: Text,
}

impl DeviceClass {
    /// Before a class's name, it makes an extended resource that every class has.
    pub const RESOURCE_PREFIX: &str = "deviceclass.resource.kubernetes.io/";

    /// Whether a container that asks for this extended resource can be given a device of the class.
    pub fn provides(&self, resource: &str) -> bool {
        self.spec.extended_resource_name.as_deref() == Some(resource)
            || resource.strip_prefix(Self::RESOURCE_PREFIX) == Some(&self.meta.name)
    }
}

#[derive(Debug, Deserialize, Object, Resource)]
#[resource(cluster_scoped(GROUP, "v1", "DeviceTaintRule", "devicetaintrules"))]
#[resource(older_versions = &["v1beta2", "v1alpha3"], optional)]
pub struct DeviceTaintRule {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: DeviceTaintRuleSpec,
    #[serde(default)]
    pub status: DeviceTaintRuleStatus,
}

#[api_struct(derive(Debug, PartialEq))]
pub struct DeviceTaintRuleSpec {
    pub device_selector: Option<DeviceFilter>,
    pub taint: Taint,
}

/// A device must pass all that is set. Only 1.34 has the class and the selectors.
#[api_struct(derive(Debug, PartialEq))]
pub struct DeviceFilter {
    pub driver: Option<Text>,
    pub pool: Option<Text>,
    pub device: Option<Text>,
    pub device_class_name: Option<Text>,
    pub selectors: Vec<DeviceSelector>,
}

#[api_struct(derive(Debug))]
pub struct DeviceTaintRuleStatus {
    pub conditions: Vec<StandardCondition>,
}

impl DeviceTaintRule {
    /// Whether the device has the names that the rule asks for. A rule with no selector names nothing.
    pub fn names(&self, id: DeviceId) -> bool {
        self.spec.device_selector.as_ref().is_some_and(|filter| {
            [(&filter.driver, id.driver), (&filter.pool, id.pool), (&filter.device, id.device)]
                .into_iter()
                .all(|(wanted, name)| wanted.as_ref().is_none_or(|wanted| wanted == name))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_device_must_have_every_name_that_a_rule_gives() {
        let names = |selector: Value| {
            let rule: DeviceTaintRule =
                from_value(json!({"metadata": {}, "spec": {"deviceSelector": selector}})).unwrap();
            rule.names(DeviceId { driver: "gpu", pool: "a", device: "0" })
        };
        assert!(names(json!({})) && names(json!({"driver": "gpu", "pool": "a", "device": "0"})));
        assert!(!names(Value::Null) && !names(json!({"driver": "gpu", "pool": "b"})));
    }
}
