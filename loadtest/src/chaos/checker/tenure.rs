//! Who may act for each shard, by the plans that were stored.
//!
//! A plan is stored before any worker hears of it. So a slot's last owner may act until a plan names the next one, and
//! not a revision longer.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

#[derive(Default)]
pub struct Tenures {
    by_shard: HashMap<String, Tenure>,
    /// When each epoch was first missing from the plan, if it is now.
    ended: HashMap<u64, Option<Timestamp>>,
}

#[derive(Default)]
struct Tenure {
    owner: u64,
    /// Those that its writes have carried meanwhile: a worker can be given a new one and keep its shards.
    epochs: BTreeSet<u64>,
}

#[derive(Deserialize)]
struct Plan {
    workers: Vec<Worker>,
    shards: HashMap<String, Placement>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Worker {
    epoch: u64,
    write_epoch: Option<u64>,
}

#[derive(Deserialize)]
struct Placement {
    owner: Option<u64>,
}

impl Tenures {
    pub fn see(&mut self, lease: &[u8], now: Timestamp) -> Result<()> {
        let lease: Value = serde_json::from_slice(lease)?;
        let text = lease["metadata"]["annotations"]["shoal.dev/plan"].as_str().context("it has no plan")?;
        let plan: Plan = serde_json::from_str(text)?;
        let writing: HashMap<_, _> =
            plan.workers.iter().map(|worker| (worker.epoch, worker.write_epoch.unwrap_or(worker.epoch))).collect();

        for ended in self.ended.values_mut() {
            ended.get_or_insert(now);
        }
        self.ended.extend(writing.values().map(|&epoch| (epoch, None)));
        for (shard, placement) in plan.shards {
            let Some(owner) = placement.owner else { continue };
            let tenure = self.by_shard.entry(shard).or_default();
            if tenure.owner != owner {
                *tenure = Tenure { owner, epochs: BTreeSet::new() };
            }
            tenure.epochs.extend(writing.get(&owner));
        }
        Ok(())
    }

    /// The epochs that may write for a shard, which is named as in the plan.
    pub fn of(&self, shard: &str) -> impl Iterator<Item = u64> + use<'_> {
        self.by_shard.get(shard).into_iter().flat_map(|tenure| &tenure.epochs).copied()
    }

    pub fn had_ended(&self, epoch: u64, time: Timestamp) -> bool {
        self.ended.get(&epoch).copied().flatten().is_some_and(|ended| ended <= time)
    }
}
