//! The StorageVersionMigration, with the fields of all its API versions.

use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;
use shoal_runtime::{Meta, Object, ObjectKey, Resource, Text, Truth, Version, api_struct};

pub(super) const RUNNING: &str = "Running";
pub(super) const SUCCEEDED: &str = "Succeeded";
pub(super) const FAILED: &str = "Failed";

#[api_struct(derive(Object, Resource))]
#[resource(cluster_scoped("storagemigration.k8s.io", "v1", "StorageVersionMigration", "storageversionmigrations"))]
#[resource(older_versions = &["v1beta1", "v1alpha1"], optional)]
pub(super) struct Migration {
    pub metadata: Meta,
    pub spec: Spec,
    pub status: Status,
}

#[api_struct]
pub(super) struct Spec {
    pub resource: Target,
}

#[api_struct]
pub(super) struct Target {
    pub group: Text,
    /// Only `v1alpha1` names one.
    pub version: Text,
    pub resource: Text,
}

/// It can be written back without loss.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub(super) struct Status {
    pub conditions: Vec<Condition>,
    /// The checkpoint: what was written after it needs no migration. The server lets it be set only once.
    pub resource_version: Option<Version>,
}

/// A condition of a migration or of a CustomResourceDefinition.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize), omit_none)]
pub(super) struct Condition {
    #[serde(rename = "type")]
    pub name: Text,
    pub status: Truth,
    pub reason: Text,
    pub message: String,
    pub observed_generation: Option<i64>,
    pub last_transition_time: Option<Timestamp>,
    /// `v1alpha1` has this time instead.
    pub last_update_time: Option<Timestamp>,
}

/// In the order in which a resource's migrations are seen to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// It has its outcome, and is still `Running`. From 1.36, stock passes through this.
    Ending,
    Running,
    Waiting,
    Over,
}

impl Target {
    /// The resource, as in `widgets.example.com`. That is also the name of its definition, if it has one.
    pub(super) fn key(&self) -> ObjectKey {
        ObjectKey::cluster_scoped(match self.group.as_str() {
            "" => self.resource.clone(),
            group => format!("{}.{group}", self.resource).into(),
        })
    }
}

impl Condition {
    /// The condition of this type, if it is true.
    pub(super) fn holding<'a>(conditions: &'a [Self], name: &str) -> Option<&'a Self> {
        conditions.iter().find(|condition| condition.name == name && condition.status == Truth::True)
    }
}

impl Status {
    pub(super) fn phase(&self) -> Phase {
        match (self.is(RUNNING), self.is(SUCCEEDED) || self.is(FAILED)) {
            (true, true) => Phase::Ending,
            (true, false) => Phase::Running,
            (false, false) => Phase::Waiting,
            (false, true) => Phase::Over,
        }
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.is(SUCCEEDED)
    }

    fn is(&self, name: &str) -> bool {
        Condition::holding(&self.conditions, name).is_some()
    }
}

/// The migration of `resource` whose turn it is: one that has begun, or else the oldest.
pub(super) fn next(all: Vec<Arc<Migration>>, resource: &ObjectKey) -> Option<Arc<Migration>> {
    let open = all.into_iter().filter(|it| it.status.phase() != Phase::Over && it.spec.resource.key() == *resource);
    open.min_by_key(|it| (it.status.phase(), it.metadata.creation_timestamp, it.metadata.name.clone()))
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[test]
    fn what_has_begun_is_finished_first_and_then_the_oldest() {
        let migration = |(name, resource, second, conditions): (&str, &str, i64, &[&str])| {
            let conditions: Vec<_> = conditions.iter().map(|name| json!({"type": name, "status": "True"})).collect();
            let migration = json!({
                "metadata": {"name": name, "creationTimestamp": Timestamp::from_second(second).unwrap()},
                "spec": {"resource": {"resource": resource}},
                "status": {"conditions": conditions},
            });
            Arc::new(Migration::deserialize(migration).unwrap())
        };
        let mut all = Vec::from(
            [
                ("over", "secrets", 1, &[FAILED][..]),
                ("other", "pods", 1, &[RUNNING]),
                ("c", "secrets", 3, &[]),
                ("b", "secrets", 3, &[]),
                ("oldest", "secrets", 2, &[]),
                ("running", "secrets", 4, &[RUNNING]),
                ("ending", "secrets", 5, &[RUNNING, SUCCEEDED]),
            ]
            .map(migration),
        );
        let mut order = Vec::new();
        while let Some(chosen) = next(all.clone(), &ObjectKey::cluster_scoped("secrets")) {
            all.retain(|it| !Arc::ptr_eq(it, &chosen));
            order.push(chosen.metadata.name.clone());
        }
        assert_eq!(order, ["ending", "running", "oldest", "b", "c"]);
    }
}
