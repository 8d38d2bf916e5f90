//! ReplicaSets, and the ReplicationControllers that came before them.

use serde::{Deserialize, Deserializer, Serialize};

use super::{PodTemplate, WorkloadCondition};
use crate::{Meta, Object, Resource, Selector, TextMap, api_struct};

/// The condition of a set that cannot create or delete its pods.
pub const REPLICA_FAILURE: &str = "ReplicaFailure";

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced("apps", "v1", "ReplicaSet", "replicasets"), labelled)]
pub struct ReplicaSet {
    pub meta: Meta,
    pub spec: ReplicaSetSpec,
    pub status: ReplicaSetStatus,
}

#[api_struct(derive(Clone, Debug))]
pub struct ReplicaSetSpec<S = Selector> {
    pub replicas: u32,
    pub min_ready_seconds: u32,
    pub selector: S,
    pub template: PodTemplate,
}

#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize), omit_none)]
pub struct ReplicaSetStatus {
    pub observed_generation: i64,
    pub replicas: u32,
    pub fully_labeled_replicas: u32,
    pub ready_replicas: u32,
    pub available_replicas: u32,
    /// `None` if they are not counted, as a ReplicationController's never are.
    pub terminating_replicas: Option<u32>,
    pub conditions: Vec<WorkloadCondition>,
}

/// It differs from a ReplicaSet only in the spelling of its selector, so it is read as one.
#[derive(Debug, Resource)]
#[resource(namespaced("", "v1", "ReplicationController", "replicationcontrollers"))]
pub struct ReplicationController(pub ReplicaSet);

impl<'de> Deserialize<'de> for ReplicationController {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[api_struct]
        struct Stored {
            metadata: Meta,
            spec: ReplicaSetSpec<TextMap>,
            status: ReplicaSetStatus,
        }
        let Stored { metadata, spec, status } = Stored::deserialize(deserializer)?;
        let ReplicaSetSpec { replicas, min_ready_seconds, selector, template } = spec;
        let spec = ReplicaSetSpec { replicas, min_ready_seconds, selector: selector.into(), template };
        Ok(Self(ReplicaSet { meta: metadata, spec, status }))
    }
}

impl Object for ReplicationController {
    fn meta(&self) -> &Meta {
        &self.0.meta
    }
}
