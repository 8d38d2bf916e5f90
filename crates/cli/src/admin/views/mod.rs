//! What the admin commands print. Scripts rely on the JSON, so its fields may be added to but never changed.

mod changes;
mod status;

use serde::Serialize;
use shoal_api::v1;

pub use self::{
    changes::{Outcome, RebalanceView},
    status::StatusView,
};
use super::output::{Column, Row, Show, rows};

impl Row for v1::WorkerStatus {
    const COLUMNS: &[Column<Self>] = &[
        ("NAME", |it| it.name.clone()),
        ("STATE", |it| it.state.clone()),
        ("SHARDS", |it| it.shards.to_string()),
        ("SERVING", |it| it.serving.to_string()),
        ("OBJECTS", |it| it.objects.to_string()),
        ("LOAD", |it| it.load.to_string()),
        ("ROLES", |it| it.roles.join(",")),
        ("EPOCH", |it| it.epoch.to_string()),
        ("VERSION", |it| it.version.clone()),
        ("CONTROLLERS", |it| it.controllers.len().to_string()),
        ("WEIGHT", |it| it.weight.to_string()),
        ("KUBERNETES", |it| it.kubernetes.clone()),
    ];
    const NARROW: usize = 7;
}

impl Row for v1::ShardStatus {
    const COLUMNS: &[Column<Self>] = &[
        ("SHARD", |it| it.shard.clone()),
        ("STATE", |it| it.state.clone()),
        ("WORKER", |it| it.worker.clone()),
        ("OBJECTS", |it| it.objects.to_string()),
        ("LOAD", |it| it.load.to_string()),
        ("NAMESPACES", |it| it.namespaces.join(",")),
        ("MOVING-TO", |it| it.moving_to.clone()),
    ];
    const NARROW: usize = 6;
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
    const COLUMNS: &[Column<Self>] = &[
        ("OBJECT", |it| it.object.clone()),
        ("NAMESPACE", |it| it.namespace.clone()),
        ("SLOT", |it| it.slot.to_string()),
        ("WORKER", |it| it.worker.clone()),
        ("STATE", |it| it.state.clone()),
        ("WHY", |it| it.reason.clone()),
        ("SPLIT", |it| it.split.to_string()),
    ];
    const NARROW: usize = 6;
}

impl Show for LocationView {
    fn show(&self, wide: bool) -> String {
        rows(std::slice::from_ref(self), wide)
    }
}
