//! The devices that drivers publish, the classes that they fall into, and the rules that taint them.

use std::collections::BTreeMap;

use serde::Deserialize;
use shoal_runtime::{Kind, Meta, Object, Resource, Term, Text, kinds::Taint};

use crate::quantity::Quantity;

const GROUP: &str = "resource.k8s.io";

#[derive(Debug, Deserialize)]
pub(crate) struct ResourceSlice {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: ResourceSliceSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ResourceSliceSpec {
    pub driver: Text,
    pub pool: ResourcePool,
    pub devices: Vec<Device>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ResourcePool {
    pub name: Text,
    /// Only the slices of a pool's highest generation count.
    pub generation: i64,
}

/// The names of attributes and capacities are `DOMAIN/NAME`, or a bare `NAME` in the driver's domain.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Device {
    pub name: Text,
    pub attributes: BTreeMap<Text, Attribute>,
    pub capacity: BTreeMap<Text, Capacity>,
    pub taints: Vec<Taint>,
}

/// One of these is set.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Attribute {
    pub bool: Option<bool>,
    pub int: Option<i64>,
    pub string: Option<Text>,
    pub version: Option<Text>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Capacity {
    pub value: Quantity,
}

/// The term that finds a pool's slices, and the claims that hold its devices.
pub(crate) fn in_pool(driver: &str, pool: &str) -> Term {
    Term::new("pool", &[driver, pool])
}

impl Object for ResourceSlice {
    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn index(&self, terms: &mut Vec<Term>) {
        terms.push(in_pool(&self.spec.driver, &self.spec.pool.name));
    }
}

impl Resource for ResourceSlice {
    const KIND: &'static Kind = &Kind::cluster_scoped(GROUP, "v1", "ResourceSlice", "resourceslices");
}

#[derive(Debug, Deserialize)]
pub(crate) struct DeviceClass {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    #[serde(default)]
    pub spec: DeviceClassSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct DeviceClassSpec {
    pub selectors: Vec<DeviceSelector>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct DeviceSelector {
    pub cel: CelSelector,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct CelSelector {
    pub expression: Text,
}

impl Object for DeviceClass {
    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Resource for DeviceClass {
    const KIND: &'static Kind = &Kind::cluster_scoped(GROUP, "v1", "DeviceClass", "deviceclasses");
}

#[derive(Debug, Deserialize)]
pub(crate) struct DeviceTaintRule {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: DeviceTaintRuleSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct DeviceTaintRuleSpec {
    pub device_selector: Option<DeviceFilter>,
    pub taint: Taint,
}

/// A device must pass all that is set.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct DeviceFilter {
    pub driver: Option<Text>,
    pub pool: Option<Text>,
    pub device: Option<Text>,
    pub device_class_name: Option<Text>,
    pub selectors: Vec<DeviceSelector>,
}

impl Object for DeviceTaintRule {
    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Resource for DeviceTaintRule {
    const KIND: &'static Kind = &Kind::cluster_scoped(GROUP, "v1alpha3", "DeviceTaintRule", "devicetaintrules");
}
