//! A StatefulSet's pods, by ordinal, and the status that they add up to.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use shoal_runtime::{
    Text, Truth,
    kinds::{
        Phase, Pod, WorkloadCondition,
        stateful_set::{StatefulSet, Status, Strategy},
    },
};

use crate::{
    settings::{Features, Gate},
    workloads::new_pod::REVISION_LABEL,
};

/// The condition that follows a Recreate.
const PROGRESSING: &str = "Progressing";

/// Splits the name of a pod or a claim into its stem and its ordinal.
pub(super) fn split_ordinal(name: &str) -> Option<(&str, u32)> {
    let (stem, digits) = name.rsplit_once('-')?;
    let is_plain = digits == "0" || digits.starts_with(|first| matches!(first, '1'..='9'));
    Some((stem, digits.parse().ok().filter(|_| is_plain)?))
}

/// The ordinal that a pod of this name has in `set`, if it can be a member.
pub(super) fn ordinal_in(set: &StatefulSet, pod_name: &str) -> Option<u32> {
    split_ordinal(pod_name).filter(|(stem, _)| *stem == set.meta.name).map(|(_, ordinal)| ordinal)
}

pub(super) fn pod_name(set: &StatefulSet, ordinal: u32) -> Text {
    smol_str::format_smolstr!("{}-{ordinal}", set.meta.name)
}

pub(super) fn revision_of(pod: &Pod) -> &str {
    pod.meta.labels.get(REVISION_LABEL).unwrap_or_default()
}

/// The names of the revisions that a set is moving between. They are equal when it is not.
#[derive(Clone, Copy)]
pub(super) struct Revisions<'a> {
    pub current: &'a str,
    pub update: &'a str,
}

/// How a set's pods come to a new revision, by its strategy and the gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum UpdateMode {
    /// From the top down, each once those above it are steady.
    OneByOne,
    /// From the top down, for as long as fewer than so many are unavailable.
    WithinBudget(usize),
    /// All old pods go before a new one comes.
    AllAtOnce,
    /// Only as somebody deletes them.
    OnDelete,
}

impl UpdateMode {
    pub fn of(set: &StatefulSet, features: Features) -> Self {
        match set.spec.update_strategy {
            Strategy::RollingUpdate { .. } if features.has(Gate::MaxUnavailableStatefulSet) => {
                Self::WithinBudget(set.max_unavailable())
            }
            Strategy::RollingUpdate { .. } => Self::OneByOne,
            Strategy::Recreate if features.has(Gate::StatefulSetRecreateStrategy) => Self::AllAtOnce,
            Strategy::Recreate | Strategy::OnDelete => Self::OnDelete,
        }
    }
}

/// A set and its pods at one moment.
pub(super) struct Members<'a> {
    pub set: &'a StatefulSet,
    pub pods: BTreeMap<u32, Arc<Pod>>,
    pub revisions: Revisions<'a>,
    pub update_mode: UpdateMode,
    now: Timestamp,
}

impl<'a> Members<'a> {
    pub fn new(
        set: &'a StatefulSet,
        pods: Vec<Arc<Pod>>,
        revisions: Revisions<'a>,
        features: Features,
        now: Timestamp,
    ) -> Self {
        let pods = pods.into_iter().filter_map(|pod| Some((ordinal_in(set, &pod.meta.name)?, pod))).collect();
        Self { set, pods, revisions, update_mode: UpdateMode::of(set, features), now }
    }

    pub fn is_outdated(&self, pod: &Pod) -> bool {
        revision_of(pod) != self.revisions.update
    }

    /// Whether a Recreate has yet to see the last of the old pods.
    pub fn is_clearing(&self) -> bool {
        self.update_mode == UpdateMode::AllAtOnce && self.pods.values().any(|pod| self.is_outdated(pod))
    }

    /// Whether other pods may count on this one: it is available, and not on its way out.
    pub fn is_steady(&self, pod: &Pod) -> bool {
        self.is_available(pod) && !pod.meta.is_terminating()
    }

    /// How many pods are at a revision, and staying.
    pub fn count_at(&self, revision: &str) -> i32 {
        self.count(|pod| revision_of(pod) == revision && !pod.meta.is_terminating())
    }

    /// When the next pod becomes available, which no change to an object will announce.
    pub fn next_availability(&self) -> Option<Timestamp> {
        self.pods.values().filter_map(|pod| self.available_at(pod)).filter(|at| *at > self.now).min()
    }

    pub fn status(&self, collision_count: i32) -> Status {
        let mut status = Status {
            observed_generation: self.set.meta.generation,
            replicas: self.count(|_| true),
            ready_replicas: self.count(|pod| pod.phase == Phase::Running && pod.is_ready()),
            available_replicas: self.count(|pod| self.is_available(pod)),
            current_replicas: self.count_at(self.revisions.current),
            updated_replicas: self.count_at(self.revisions.update),
            current_revision: self.revisions.current.into(),
            update_revision: self.revisions.update.into(),
            collision_count,
            conditions: self.set.status.conditions.clone(),
        };
        // Unlike stock's `completeRollingUpdate`, this also ends an update by deletion. And a set with no pods has not
        // updated those that its partition holds back.
        let is_held_back = self.set.spec.replicas == 0 && self.set.partition() > 0;
        let is_complete =
            !is_held_back && self.all_desired([status.replicas, status.ready_replicas, status.updated_replicas]);
        if is_complete {
            status.current_revision = status.update_revision.clone();
            status.current_replicas = status.updated_replicas;
        }
        if let Some(progress) = self.recreate_progress(is_complete) {
            match status.conditions.iter_mut().find(|stored| stored.name == PROGRESSING) {
                Some(stored) if stored.status == progress.status => {
                    (stored.reason, stored.message) = (progress.reason, progress.message);
                }
                Some(stored) => *stored = progress,
                None => status.conditions.push(progress),
            }
        }
        status
    }

    /// What there is to say of a Recreate. A set that has never been updated has no such condition.
    fn recreate_progress(&self, is_complete: bool) -> Option<WorkloadCondition> {
        if self.update_mode != UpdateMode::AllAtOnce || self.set.meta.is_terminating() {
            return None;
        }
        let is_updating = self.revisions.current != self.revisions.update;
        let has_begun = is_updating || WorkloadCondition::find(&self.set.status.conditions, PROGRESSING).is_some();
        let (status, reason, message) = if self.is_clearing() {
            (Truth::True, "RecreateInProgress", "Deleting old revision pods")
        } else if is_complete && has_begun {
            (Truth::False, "RecreateCompleted", "All pods recreated successfully")
        } else if is_updating {
            (Truth::True, "RecreateInProgress", "Waiting for new-revision pods to be created")
        } else {
            return None;
        };
        Some(WorkloadCondition::new(PROGRESSING, status, reason, message, self.now))
    }

    /// Whether `status` shows all done that the set will do by itself.
    pub fn is_rolled_out(&self, status: &Status) -> bool {
        let held_back =
            if self.update_mode == UpdateMode::OnDelete { self.set.spec.replicas } else { self.set.partition() };
        self.all_desired([status.replicas, status.ready_replicas])
            && status.updated_replicas.unsigned_abs() >= self.set.spec.replicas.saturating_sub(held_back)
    }

    /// Whether each of `counts` is the number of replicas that the set asks for.
    fn all_desired<const N: usize>(&self, counts: [i32; N]) -> bool {
        counts.into_iter().all(|count| u32::try_from(count) == Ok(self.set.spec.replicas))
    }

    fn available_at(&self, pod: &Pod) -> Option<Timestamp> {
        let min_ready = Duration::from_secs(self.set.spec.min_ready_seconds.into());
        pod.available_at(min_ready).filter(|_| pod.phase == Phase::Running)
    }

    fn is_available(&self, pod: &Pod) -> bool {
        self.available_at(pod).is_some_and(|at| at <= self.now)
    }

    fn count(&self, wanted: impl Fn(&Pod) -> bool) -> i32 {
        self.pods.values().filter(|pod| wanted(pod)).count().try_into().unwrap_or(i32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::workloads::testing::pod_in_state;

    #[test]
    fn a_recreate_reports_each_stage_and_keeps_other_conditions() {
        let spec = json!({"replicas": 1, "updateStrategy": {"type": "Recreate"}});
        let status = json!({"conditions": [{"type": "Audited", "status": "True"}]});
        let set = json!({"metadata": {"name": "web"}, "spec": spec, "status": status});
        let mut set: StatefulSet = serde_json::from_str(&set.to_string()).unwrap();
        let features = Features::default().with(Gate::StatefulSetRecreateStrategy, true);
        let mut observe = |current, state, second| {
            let (pods, now) = (vec![Arc::new(pod_in_state("web-0", state))], Timestamp::from_second(second).unwrap());
            set.status = Members::new(&set, pods, Revisions { current, update: "new" }, features, now).status(0);
            assert_eq!(set.status.conditions[0].name, "Audited");
            let progress = WorkloadCondition::find(&set.status.conditions, PROGRESSING)?;
            let since = progress.last_transition_time?.as_second();
            Some(format!("{:?} since {since}: {}, {}", progress.status, progress.reason, progress.message))
        };
        assert_eq!(observe("new", "new", 1), None);
        assert_eq!(observe("old", "old~", 2).unwrap(), "True since 2: RecreateInProgress, Deleting old revision pods");
        let waiting = "True since 2: RecreateInProgress, Waiting for new-revision pods to be created";
        assert_eq!(observe("old", "new?", 3).unwrap(), waiting);
        let completed = "False since 4: RecreateCompleted, All pods recreated successfully";
        assert_eq!(observe("old", "new", 4).unwrap(), completed);
        assert_eq!(observe("new", "new?", 5).unwrap(), completed);
    }

    #[test]
    fn an_ordinal_is_a_plain_number_after_the_last_hyphen() {
        assert_eq!(split_ordinal("web-1-20"), Some(("web-1", 20)));
        assert_eq!(split_ordinal("web-0"), Some(("web", 0)));
        for name in ["web", "web-", "web-x", "web-01", "web-+1", "web-99999999999"] {
            assert_eq!(split_ordinal(name), None, "{name}");
        }
    }
}
