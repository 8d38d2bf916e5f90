//! A ReplicaSet's status.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use shoal_runtime::{
    Result, Truth,
    kinds::{Pod, REPLICA_FAILURE, ReplicaSet, ReplicaSetStatus, WorkloadCondition},
};

/// What a reconcile tried to do to the number of pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scaling {
    None,
    Up,
    Down,
}

/// The status of a set with these active pods, and the time at which the next of them becomes available.
pub(super) fn of(
    set: &ReplicaSet,
    pods: &[Arc<Pod>],
    scaling: Scaling,
    outcome: &Result,
    now: Timestamp,
) -> (ReplicaSetStatus, Option<Timestamp>) {
    let min_ready = Duration::from_secs(set.spec.min_ready_seconds.into());
    let count = |holds: &dyn Fn(&Pod) -> bool| pods.iter().filter(|pod| holds(pod)).count() as u32;
    let labels = &set.spec.template.meta.labels;
    let status = ReplicaSetStatus {
        observed_generation: set.meta.generation,
        replicas: count(&|_| true),
        fully_labeled_replicas: count(&|pod| labels.iter().all(|(key, value)| pod.meta.labels.get(key) == Some(value))),
        ready_replicas: count(&Pod::is_ready),
        available_replicas: count(&|pod| pod.available_at(min_ready).is_some_and(|time| time <= now)),
        terminating_replicas: None,
        conditions: conditions(set.status.conditions.clone(), scaling, outcome, now),
    };
    (status, pods.iter().filter_map(|pod| pod.available_at(min_ready)).filter(|&time| time > now).min())
}

/// How many of `pods` are the set's, and deleted but not yet ended.
pub(super) fn terminating(set: &ReplicaSet, pods: &[Arc<Pod>]) -> u32 {
    let is_ours = |pod: &Pod| pod.meta.is_controlled_by(&set.meta.uid) && set.spec.selector.matches(&pod.meta.labels);
    pods.iter().filter(|pod| pod.meta.is_terminating() && !pod.is_finished() && is_ours(pod)).count() as u32
}

/// Whether `status` is about to be outdated, and no Deployment could be misled by the stored one.
pub(super) fn may_wait(set: &ReplicaSet, status: &ReplicaSetStatus) -> bool {
    let is_final = status.replicas == set.spec.replicas && status.available_replicas == set.spec.replicas;
    // No rollout waits for the count of terminating pods, and those go in droves.
    let is_news =
        ReplicaSetStatus { terminating_replicas: set.status.terminating_replicas, ..status.clone() } != set.status;
    let is_setback =
        status.available_replicas < set.status.available_replicas || status.conditions != set.status.conditions;
    !is_news || !(is_final || is_setback)
}

/// The first failure's message stays for as long as failures last, so that retries write nothing.
fn conditions(
    mut conditions: Vec<WorkloadCondition>,
    scaling: Scaling,
    outcome: &Result,
    now: Timestamp,
) -> Vec<WorkloadCondition> {
    match outcome {
        Ok(()) => conditions.retain(|condition| condition.name != REPLICA_FAILURE),
        Err(error) if error.is_failure() && WorkloadCondition::find(&conditions, REPLICA_FAILURE).is_none() => {
            let reason = if scaling == Scaling::Up { "FailedCreate" } else { "FailedDelete" };
            conditions.push(WorkloadCondition::new(REPLICA_FAILURE, Truth::True, reason, error.to_string(), now));
        }
        Err(_) => {}
    }
    conditions
}

#[cfg(test)]
mod tests {
    use shoal_runtime::{Condition, Error, OwnerReference, Resource, TextMap};

    use super::*;
    use crate::workloads::testing::pod_in_state;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn a_pod_is_available_once_it_has_been_ready_for_long_enough() {
        let ready_since = |second| {
            let ready =
                Condition { name: "Ready".into(), status: Truth::True, since: Some(at(second)), ..<_>::default() };
            Arc::new(Pod { conditions: vec![ready], ..Pod::default() })
        };
        let mut set = ReplicaSet::default();
        set.spec.min_ready_seconds = 10;
        let pods = [ready_since(90), ready_since(97), ready_since(95), Arc::default()];
        let (status, next) = of(&set, &pods, Scaling::None, &Ok(()), at(100));
        assert_eq!((status.replicas, status.ready_replicas, status.available_replicas), (4, 3, 1));
        assert_eq!(next, Some(at(105)));
    }

    #[test]
    fn only_a_real_failure_sets_the_condition_and_only_success_clears_it() {
        assert_eq!(conditions(Vec::new(), Scaling::Up, &Err(Error::stale("lag")), at(0)), []);
        let failed = conditions(Vec::new(), Scaling::Up, &Err(Error::failed("quota")), at(0));
        assert_eq!((failed[0].reason.as_str(), failed[0].message.as_str()), ("FailedCreate", "quota"));
        for error in [Error::failed("another"), Error::stale("lag")] {
            assert_eq!(conditions(failed.clone(), Scaling::Up, &Err(error), at(1)), failed);
        }
        assert_eq!(conditions(failed, Scaling::None, &Ok(()), at(1)), []);
    }

    #[test]
    fn no_final_status_loss_or_failure_waits() {
        let mut set = ReplicaSet::default();
        (set.spec.replicas, set.status.available_replicas) = (3, 2);
        let status = |available_replicas| ReplicaSetStatus { replicas: 3, available_replicas, ..<_>::default() };
        assert_eq!([1, 2, 3].map(|available| may_wait(&set, &status(available))), [false, true, false]);
        let conditions = conditions(Vec::new(), Scaling::Up, &Err(Error::failed("quota")), at(0));
        assert!(!may_wait(&set, &ReplicaSetStatus { conditions, ..status(2) }));
    }

    #[test]
    fn a_change_in_terminating_pods_alone_waits() {
        let mut set = ReplicaSet::default();
        (set.spec.replicas, set.status.replicas, set.status.available_replicas) = (3, 3, 3);
        let status = ReplicaSetStatus { terminating_replicas: Some(2), ..set.status.clone() };
        assert!(may_wait(&set, &status));
        assert!(!may_wait(&set, &ReplicaSetStatus { observed_generation: 2, ..status }));
    }

    #[test]
    fn a_terminating_pod_counts_while_it_is_the_set_s_and_has_not_ended() {
        let mut set = ReplicaSet::default();
        set.meta.uid = "set".into();
        set.spec.selector = TextMap::from([("controller-revision-hash", "new")]).into();
        let count = |state, is_controlled: bool| {
            let mut pod = pod_in_state("a", state);
            pod.meta
                .owner_references
                .extend(is_controlled.then(|| OwnerReference::controlling(ReplicaSet::KIND, &set.meta)));
            terminating(&set, &[Arc::new(pod)])
        };
        assert_eq!(["new~", "new", "new!~", "old~"].map(|state| count(state, true)), [1, 0, 0, 0]);
        assert_eq!(count("new~", false), 0);
    }
}
