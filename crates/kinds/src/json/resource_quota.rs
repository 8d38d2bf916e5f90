//! The ResourceQuota.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{Meta, Object, Quantity, Resource, Text, TextMap, api_struct};

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced("", "v1", "ResourceQuota", "resourcequotas"))]
pub struct ResourceQuota {
    pub meta: Meta,
    pub spec: QuotaSpec,
    pub status: QuotaStatus,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq))]
pub struct QuotaSpec {
    /// Kept as text, so that the status spells each limit as the spec does.
    pub hard: TextMap,
    pub scopes: Vec<Text>,
    pub scope_selector: ScopeSelector,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq))]
pub struct ScopeSelector {
    pub match_expressions: Vec<ScopeRequirement>,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq))]
pub struct ScopeRequirement {
    pub scope_name: Text,
    pub operator: Text,
    pub values: Vec<Text>,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct QuotaStatus {
    pub hard: TextMap,
    pub used: BTreeMap<Text, Quantity>,
}
