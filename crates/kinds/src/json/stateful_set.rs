//! The StatefulSet.

use std::{collections::BTreeSet, ops::Range};

use serde::{Deserialize, Deserializer, Serialize};

use super::{IntOrPercent, PersistentVolumeClaim, PodTemplate, WorkloadCondition};
use crate::{Meta, Object, Resource, Selector, Term, Text, api_struct};

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced("apps", "v1", "StatefulSet", "statefulsets"))]
#[object(index = Self::terms)]
pub struct StatefulSet {
    pub meta: Meta,
    pub spec: Spec,
    pub status: Status,
}

#[api_struct(derive(Clone, Debug))]
pub struct Spec {
    pub replicas: u32,
    pub ordinals: Ordinals,
    pub selector: Selector,
    pub template: PodTemplate,
    pub service_name: Text,
    pub pod_management_policy: PodManagement,
    pub update_strategy: Strategy,
    pub min_ready_seconds: u32,
    /// A negative one means no limit.
    pub revision_history_limit: i32,
    #[serde(deserialize_with = "last_of_each_name")]
    pub volume_claim_templates: Vec<PersistentVolumeClaim>,
    #[serde(rename = "persistentVolumeClaimRetentionPolicy")]
    pub retention: RetentionPolicy,
}

/// The server takes two claim templates with one name, but no pod with two such volumes.
fn last_of_each_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PersistentVolumeClaim>, D::Error> {
    let (mut templates, mut names) = (Vec::<PersistentVolumeClaim>::deserialize(deserializer)?, BTreeSet::new());
    templates.reverse();
    templates.retain(|template| names.insert(template.meta.name.clone()));
    templates.reverse();
    Ok(templates)
}

#[api_struct(derive(Clone, Copy, Debug))]
pub struct Ordinals {
    pub start: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum PodManagement {
    #[default]
    OrderedReady,
    Parallel,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(tag = "type", rename_all_fields = "camelCase")]
pub enum Strategy {
    /// The server fills in no parameters when a user gives just the type.
    RollingUpdate { rolling_update: Option<RollingUpdate> },
    /// Every old pod goes before a new one comes.
    Recreate,
    /// A strategy from a later release is safest taken as this one.
    #[serde(other)]
    OnDelete,
}

impl Default for Strategy {
    fn default() -> Self {
        Self::RollingUpdate { rolling_update: Some(RollingUpdate::default()) }
    }
}

#[api_struct(derive(Clone, Copy, Debug))]
pub struct RollingUpdate {
    /// How many pods, from the first ordinal, are left out of an update.
    pub partition: u32,
    pub max_unavailable: Option<IntOrPercent>,
}

#[api_struct(derive(Clone, Copy, Debug, PartialEq, Eq))]
pub struct RetentionPolicy {
    pub when_deleted: Retention,
    pub when_scaled: Retention,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Retention {
    Delete,
    #[default]
    #[serde(other)]
    Retain,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct Status {
    pub observed_generation: i64,
    pub replicas: i32,
    pub ready_replicas: i32,
    pub available_replicas: i32,
    pub current_replicas: i32,
    pub updated_replicas: i32,
    pub current_revision: Text,
    pub update_revision: Text,
    pub collision_count: i32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<WorkloadCondition>,
}

impl StatefulSet {
    /// The ordinals that should have a pod.
    pub fn ordinals(&self) -> Range<u32> {
        let start = self.spec.ordinals.start;
        start..start.saturating_add(self.spec.replicas)
    }

    /// How many pods, from the first ordinal, a rolling update leaves out.
    pub fn partition(&self) -> u32 {
        match self.spec.update_strategy {
            Strategy::RollingUpdate { rolling_update: Some(parameters) } => parameters.partition,
            Strategy::RollingUpdate { rolling_update: None } | Strategy::Recreate | Strategy::OnDelete => 0,
        }
    }

    /// How many pods may be unavailable before a rolling update waits.
    pub fn max_unavailable(&self) -> usize {
        let Strategy::RollingUpdate { rolling_update: Some(parameters) } = self.spec.update_strategy else { return 1 };
        parameters.max_unavailable.map_or(1, |most| most.floor(self.spec.replicas as usize).max(1))
    }

    /// Whether each pod waits for the one before it.
    pub fn is_ordered(&self) -> bool {
        self.spec.pod_management_policy == PodManagement::OrderedReady
    }

    /// What the names of the claims of `template` start with. A hyphen and an ordinal follow.
    pub fn claim_stem(&self, template: &PersistentVolumeClaim) -> String {
        format!("{}-{}", template.meta.name, self.meta.name)
    }

    /// The term that finds the sets with this [`claim_stem`](Self::claim_stem).
    pub fn with_claim_stem(namespace: &str, stem: &str) -> Term {
        Term::new("claim stem", &[namespace, stem])
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        let stems = self.spec.volume_claim_templates.iter().map(|template| self.claim_stem(template));
        terms.extend(stems.map(|stem| Self::with_claim_stem(&self.meta.namespace, &stem)));
    }
}
