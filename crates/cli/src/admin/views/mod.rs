//! What the admin commands print. Scripts rely on the JSON, so its fields may be added to but never changed.

mod changes;
mod status;

use serde::Serialize;
use shoal_api::v1;

pub use self::{
    changes::{Outcome, RebalanceView},
    status::StatusView,
};
use super::output::{Row, Show, rows};

impl Row for v1::WorkerStatus {
    const COLUMNS: &[&str] = &[
        "NAME",
        "STATE",
        "SHARDS",
        "SERVING",
        "OBJECTS",
        "LOAD",
        "ROLES",
        "EPOCH",
        "VERSION",
        "CONTROLLERS",
        "WEIGHT",
        "KUBERNETES",
    ];
    const NARROW: usize = 7;

    fn cells(&self) -> Vec<String> {
        let Self { name, state, shards, serving, objects, roles, epoch, version, controllers, load, weight, .. } = self;
        let cells: [&dyn ToString; 12] = [
            name,
            state,
            shards,
            serving,
            objects,
            load,
            &roles.join(","),
            epoch,
            version,
            &controllers.len(),
            weight,
            &self.kubernetes,
        ];
        cells.map(ToString::to_string).into()
    }
}

impl Row for v1::ShardStatus {
    const COLUMNS: &[&str] = &["SHARD", "STATE", "WORKER", "OBJECTS", "LOAD", "NAMESPACES", "MOVING-TO"];
    const NARROW: usize = 6;

    fn cells(&self) -> Vec<String> {
        let Self { shard, state, worker, objects, moving_to, load, namespaces } = self;
        vec![
            shard.clone(),
            state.clone(),
            worker.clone(),
            objects.to_string(),
            load.to_string(),
            namespaces.join(","),
            moving_to.clone(),
        ]
    }
}

#[derive(Serialize)]
pub struct LocationView {
    pub object: String,
    pub namespace: String,
    pub slot: u32,
    pub worker: String,
    pub state: String,
    pub split: bool,
    pub reason: String,
}

impl Row for LocationView {
    const COLUMNS: &[&str] = &["OBJECT", "NAMESPACE", "SLOT", "WORKER", "STATE", "WHY", "SPLIT"];
    const NARROW: usize = 6;

    fn cells(&self) -> Vec<String> {
        let Self { object, namespace, slot, worker, state, split, reason } = self;
        let cells: [&dyn ToString; 7] = [object, namespace, slot, worker, state, reason, split];
        cells.map(ToString::to_string).into()
    }
}

impl Show for LocationView {
    fn show(&self, wide: bool) -> String {
        rows(std::slice::from_ref(self), wide)
    }
}
