//! The ResourceQuota.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Meta, Object, Quantity, Resource, Text, TextMap};

#[derive(Clone, Debug, Default, Deserialize, Object, Resource)]
#[serde(default)]
#[resource(namespaced("", "v1", "ResourceQuota", "resourcequotas"))]
pub struct ResourceQuota {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: QuotaSpec,
    pub status: QuotaStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QuotaSpec {
    /// Kept as text, so that the status spells each limit as the spec does.
    pub hard: TextMap,
    pub scopes: Vec<Text>,
    pub scope_selector: ScopeSelector,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ScopeSelector {
    pub match_expressions: Vec<ScopeRequirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ScopeRequirement {
    pub scope_name: Text,
    pub operator: Text,
    pub values: Vec<Text>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct QuotaStatus {
    pub hard: TextMap,
    pub used: BTreeMap<Text, Quantity>,
}
