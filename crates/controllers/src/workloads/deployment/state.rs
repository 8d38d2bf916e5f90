//! A Deployment with its ReplicaSets, sorted into the new one and the old ones.

use std::sync::Arc;

use shoal_runtime::kinds::{Deployment, ReplicaSet};

use super::{annotations, template};
use crate::workloads::templates::lost_collisions;

pub(super) struct DeploymentState<'a> {
    pub deployment: &'a Deployment,
    /// Has the Deployment's template.
    pub new: Option<Arc<ReplicaSet>>,
    /// The rest, oldest first.
    pub old: Vec<Arc<ReplicaSet>>,
    /// For the status.
    pub collision_count: Option<i32>,
}

/// Gives a ReplicaSet a size, and records the Deployment's own size on it.
pub(super) struct Resize {
    pub set: Arc<ReplicaSet>,
    pub replicas: u32,
}

impl Resize {
    /// `None` if the set has that size.
    pub fn to(set: &Arc<ReplicaSet>, replicas: u32) -> Option<Self> {
        (set.spec.replicas != replicas).then(|| Self { set: set.clone(), replicas })
    }
}

impl<'a> DeploymentState<'a> {
    pub fn new(deployment: &'a Deployment, mut sets: Vec<Arc<ReplicaSet>>) -> Self {
        sets.sort_by(|a, b| age(a).cmp(&age(b)));
        let new = template::find(&deployment.spec.template, &sets).map(|at| sets.remove(at));
        let stored = deployment.status.collision_count;
        let mut state = Self { deployment, new, old: sets, collision_count: stored };
        if let Some(new) = state.new.as_ref().filter(|_| state.unrecorded_revision().is_some()) {
            let template = deployment.spec.template.raw().get();
            state.collision_count = lost_collisions(template, stored.unwrap_or(0), &new.meta).or(stored);
        }
        state
    }

    /// The old sets, oldest first, and then the new one.
    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Arc<ReplicaSet>> + Clone {
        self.old.iter().chain(&self.new)
    }

    /// The sets that ask for any pod.
    pub fn active(&self) -> impl Iterator<Item = &Arc<ReplicaSet>> + Clone {
        self.all().filter(|set| set.spec.replicas > 0)
    }

    pub fn total(&self, count: impl Fn(&ReplicaSet) -> u32) -> u32 {
        self.all().map(|set| count(set)).fold(0, u32::saturating_add)
    }

    /// The terminating pods of all the sets. It is unknown while one that has a status does not count them.
    pub fn terminating(&self) -> Option<u32> {
        let is_known =
            |set: &ReplicaSet| set.status.terminating_replicas.is_some() || set.status.observed_generation == 0;
        self.all().all(|set| is_known(set)).then(|| self.total(|set| set.status.terminating_replicas.unwrap_or(0)))
    }

    /// Takes in a set's newer version.
    pub fn replace(&mut self, updated: Arc<ReplicaSet>) {
        if let Some(set) = self.old.iter_mut().chain(&mut self.new).find(|set| set.meta.uid == updated.meta.uid) {
            *set = updated;
        }
    }

    /// Whether there are just the pods that the Deployment asks for, all of them new and available.
    pub fn is_complete(&self) -> bool {
        let updated = self.new.as_ref().map_or(0, |new| new.status.replicas);
        [updated, self.total(|set| set.status.replicas), self.total(|set| set.status.available_replicas)]
            == [self.deployment.spec.replicas; 3]
    }

    /// The least revision that puts the new set after all the old ones.
    pub fn next_revision(&self) -> i64 {
        self.old.iter().map(|set| annotations::revision(&set.meta)).fold(0, i64::max).saturating_add(1)
    }

    /// The new set's revision, unless the Deployment already bears it.
    pub fn unrecorded_revision(&self) -> Option<&str> {
        let revision = self.new.as_ref()?.meta.annotations.get(annotations::REVISION)?;
        (self.deployment.meta.annotations.get(annotations::REVISION) != Some(revision)).then_some(revision)
    }

    /// The old sets beyond the history limit that can be deleted.
    pub fn surplus(&self) -> Vec<&Arc<ReplicaSet>> {
        let limit = self.deployment.spec.revision_history_limit.unwrap_or(usize::MAX);
        let mut history: Vec<_> = self.old.iter().filter(|set| !set.meta.is_terminating()).collect();
        history.sort_by_key(|set| annotations::revision(&set.meta));
        history.truncate(history.len().saturating_sub(limit));
        history.retain(|set| is_drained(set));
        history
    }
}

pub(super) fn age(set: &ReplicaSet) -> impl Ord {
    (set.meta.creation_timestamp, &set.meta.name)
}

/// Whether a set has no active pod, and its controller knows to make none.
pub(super) fn is_drained(set: &ReplicaSet) -> bool {
    set.spec.replicas == 0 && set.status.replicas == 0 && set.status.observed_generation >= set.meta.generation
}

#[cfg(test)]
pub(super) mod testing {
    use serde_json::{Value, json};

    use super::*;

    /// A Deployment that rolls within these bounds.
    pub fn deployment(replicas: u32, surge: u32, unavailable: u32) -> Deployment {
        let strategy = json!({"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}});
        with_spec(json!({"replicas": replicas, "strategy": strategy, "progressDeadlineSeconds": 600}))
    }

    pub fn with_spec(spec: Value) -> Deployment {
        serde_json::from_str(&json!({"spec": spec}).to_string()).unwrap()
    }

    /// Each set is its size and its available pods. They are named `0`, `1` and so on, and the last is the new one.
    pub fn state<'a>(deployment: &'a Deployment, sets: &[(u32, u32)]) -> DeploymentState<'a> {
        let set = |(at, &(replicas, available)): (usize, &(u32, u32))| {
            let mut set = ReplicaSet::default();
            set.meta.name = at.to_string().into();
            set.meta.uid = set.meta.name.as_str().into();
            (set.spec.replicas, set.status.replicas) = (replicas, replicas);
            (set.status.ready_replicas, set.status.available_replicas) = (available, available);
            Arc::new(set)
        };
        let mut old: Vec<_> = sets.iter().enumerate().map(set).collect();
        DeploymentState { deployment, new: old.pop(), old, collision_count: None }
    }

    impl DeploymentState<'_> {
        pub fn edit(&mut self, edit: impl Fn(&mut ReplicaSet)) {
            self.old.iter_mut().chain(&mut self.new).for_each(|set| edit(Arc::make_mut(set)));
        }

        /// The sets' sizes after `steps`.
        pub fn sizes_after(&self, steps: &[Resize]) -> Vec<u32> {
            let step = |set: &ReplicaSet| steps.iter().find(|step| step.set.meta.uid == set.meta.uid);
            self.all().map(|set| step(set).map_or(set.spec.replicas, |step| step.replicas)).collect()
        }
    }

    #[test]
    fn terminating_pods_add_up_unless_a_set_does_not_count_them() {
        let deployment = with_spec(json!({}));
        let total = |sets: [(i64, Option<u32>); 2]| {
            let mut state = state(&deployment, &[(0, 0), (0, 0)]);
            state.edit(|set| {
                let reported = sets[set.meta.name.parse::<usize>().unwrap()];
                (set.status.observed_generation, set.status.terminating_replicas) = reported;
            });
            state.terminating()
        };
        assert_eq!(
            [(1, Some(3)), (0, None), (1, None)].map(|new| total([(1, Some(2)), new])),
            [Some(5), Some(2), None]
        );
    }

    #[test]
    fn history_is_cut_by_revision_and_spares_sets_with_pods() {
        let deployment = with_spec(json!({"revisionHistoryLimit": 1}));
        let mut state = state(&deployment, &[(0, 0), (0, 0), (1, 1), (0, 0), (1, 1)]);
        state.edit(|set| {
            let revision = ["10", "2", "3", "4", "11"][set.meta.name.parse::<usize>().unwrap()];
            set.meta.annotations.insert(annotations::REVISION, revision);
        });
        assert_eq!(state.surplus().iter().map(|set| set.meta.name.as_str()).collect::<Vec<_>>(), ["1", "3"]);
        assert_eq!(state.next_revision(), 11);
    }
}
