//! The shards that have lately been on a worker that failed, and the namespaces that are isolated for causing that.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Epoch, Instance, Unknown};
use crate::{Namespaces, ShardSet};

/// What the plan sets aside for this: about 30 isolations, or failures that name every shard four times. A fleet
/// in a crash loop serves nothing long enough to forget a failure, so the oldest make room.
pub(super) const MAX_QUARANTINE_BYTES: usize = 8 * 1024;

/// A worker has died or stalled, and one of these shards may be why.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub epoch: Epoch,
    pub shards: ShardSet,
    /// The process, if it is taken for dead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dead: Option<Instance>,
    /// The namespace that was isolated for its death.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blamed: Option<String>,
    #[serde(flatten)]
    unknown: Unknown,
}

/// Why a namespace is not served, or is served on trial.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Isolation {
    /// The worker that it last killed or stalled.
    pub worker: String,
    /// The controller that stalled. Empty if the worker died.
    pub stalled_controller: String,
    /// How often in a row it has been isolated.
    pub times: u32,
    /// It is served again, and one more failure isolates it.
    pub retrying: bool,
    #[serde(flatten)]
    unknown: Unknown,
}

/// What a plan remembers of failures.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Quarantine {
    /// The oldest first, and one for each epoch.
    pub(crate) failures: Vec<Failure>,
    pub(crate) isolations: BTreeMap<String, Isolation>,
}

impl Quarantine {
    /// The namespaces that are isolated or being retried.
    pub fn isolations(&self) -> &BTreeMap<String, Isolation> {
        &self.isolations
    }

    /// The namespaces that no slot may list or reconcile.
    pub fn isolated(&self) -> Namespaces {
        self.isolations.iter().filter(|(_, it)| !it.retrying).map(|(name, _)| name).collect()
    }

    pub(crate) fn retrying(&self) -> Namespaces {
        self.isolations.iter().filter(|(_, it)| it.retrying).map(|(name, _)| name).collect()
    }

    /// The shards that have been in at least one failure, and in at least two.
    pub(crate) fn suspects(&self) -> [ShardSet; 2] {
        let count = |[once, twice]: [ShardSet; 2], it: &Failure| [once | it.shards, twice | (once & it.shards)];
        self.failures.iter().fold([ShardSet::EMPTY; 2], count)
    }

    pub(crate) fn record(&mut self, epoch: Epoch, shards: ShardSet, dead: Option<Instance>) {
        match self.failures.iter_mut().find(|failure| failure.epoch == epoch) {
            Some(failure) => (failure.shards, failure.dead) = (failure.shards | shards, dead),
            None => self.failures.push(Failure { epoch, shards, dead, blamed: None, unknown: Unknown::default() }),
        }
        self.make_room();
    }

    fn make_room(&mut self) {
        while !self.failures.is_empty() && encoded_len(&(&self.failures, &self.isolations)) > MAX_QUARANTINE_BYTES {
            self.failures.remove(0);
        }
    }

    pub(crate) fn isolate(&mut self, namespace: &str, epoch: Epoch, worker: &str, stalled_controller: &str) {
        // The rest is for one more isolation, and the failures that lead to it.
        if !self.isolations.contains_key(namespace) && encoded_len(&self.isolations) > MAX_QUARANTINE_BYTES / 2 {
            return;
        }
        let isolation = self.isolations.entry(namespace.into()).or_default();
        if std::mem::take(&mut isolation.retrying) || isolation.times == 0 {
            (isolation.worker, isolation.stalled_controller) = (worker.into(), stalled_controller.into());
            isolation.times = isolation.times.saturating_add(1);
            let death = self.failures.iter_mut().find(|it| it.epoch == epoch && it.dead.is_some());
            death.into_iter().for_each(|failure| failure.blamed = Some(namespace.into()));
            self.make_room();
        }
    }

    /// Undoes what was made of the death of a process that has turned out to be alive.
    pub(crate) fn acquit(&mut self, instance: Instance) {
        for namespace in self.failures.extract_if(.., |it| it.dead == Some(instance)).filter_map(|it| it.blamed) {
            match self.isolations.get_mut(&namespace) {
                Some(isolation) if isolation.times > 1 => {
                    (isolation.times, isolation.retrying) = (isolation.times - 1, true)
                }
                _ => drop(self.isolations.remove(&namespace)),
            }
        }
    }

    pub(crate) fn retry(&mut self, namespace: &str) {
        self.isolations.entry(namespace.into()).and_modify(|isolation| isolation.retrying = true);
    }
}

fn encoded_len(value: &impl Serialize) -> usize {
    serde_json::to_string(value).map_or(0, |text| text.len())
}

#[test]
fn it_stays_within_its_part_of_the_plan_and_keeps_the_latest_failure() {
    let mut quarantine = Quarantine::default();
    for epoch in (1..100).map(Epoch) {
        quarantine.record(epoch, ShardSet::ALL, Some(Instance(epoch.0)));
        quarantine.isolate(&format!("namespace-{epoch:017}"), epoch, "shoal-worker-0123456789-abcde", "");
        assert!(encoded_len(&(&quarantine.failures, &quarantine.isolations)) <= MAX_QUARANTINE_BYTES);
        assert_eq!(quarantine.failures.last().map(|failure| failure.epoch), Some(epoch));
    }
    assert!(quarantine.isolations.len() >= 30, "{}", quarantine.isolations.len());
}
