//! The commands that show a fleet, and those that change it.

mod custody;
mod locate;
mod moves;
mod orders;
mod output;
mod remote;
mod views;

use std::cmp::Reverse;

use anyhow::Result;

pub use self::{
    custody::{handback, takeover},
    locate::{Target, locate},
    moves::{drain, merge, rebalance, split, undrain},
    orders::{controller, pause, resume},
    output::{Format, printable},
    remote::Waiting,
};
use self::{
    remote::Remote,
    views::{ShardView, StatusView, WorkerView},
};
use crate::flags::FleetFlags;

pub async fn status(fleet: &FleetFlags, format: Format) -> Result<()> {
    format.print(&StatusView::new(fleet.fleet.to_string(), Remote::new(fleet).await?.status().await?))
}

pub async fn workers(fleet: &FleetFlags, format: Format) -> Result<()> {
    let workers = Remote::new(fleet).await?.status().await?.workers;
    format.print(&workers.into_iter().map(WorkerView::from).collect::<Vec<_>>())
}

pub async fn shards(fleet: &FleetFlags, format: Format) -> Result<()> {
    let mut shards = Remote::new(fleet).await?.status().await?.shards;
    // Scripts find a slot by its position.
    if format.is_for_people() {
        shards.sort_by_key(|shard| Reverse(shard.load));
    }
    format.print(&shards.into_iter().map(ShardView::from).collect::<Vec<_>>())
}
