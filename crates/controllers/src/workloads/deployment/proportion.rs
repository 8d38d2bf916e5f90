//! Follows a change to a Deployment's size, without moving a rollout on: each set keeps its share of the pods.

use std::{cmp::Ordering, sync::Arc};

use shoal_runtime::kinds::ReplicaSet;

use super::{
    annotations::{
        DESIRED_REPLICAS, MAX_REPLICAS, {self},
    },
    rollout::stop_old,
    state::{DeploymentState, Resize, age},
};

/// The steps that bring the sets to the Deployment's size, if that has changed or the Deployment is paused.
pub(super) fn rescale(state: &DeploymentState) -> Vec<Resize> {
    let spec = &state.deployment.spec;
    let sized_for = |set: &ReplicaSet| annotations::number::<u32>(&set.meta, DESIRED_REPLICAS);
    if !spec.paused && state.active().all(|set| sized_for(set).is_none_or(|size| size == spec.replicas)) {
        return Vec::new();
    }
    let is_saturated = |new: &Arc<ReplicaSet>| {
        [sized_for(new), Some(new.spec.replicas), Some(new.status.available_replicas)] == [Some(spec.replicas); 3]
    };
    match state.active().collect::<Vec<_>>().as_slice() {
        [] => state.all().next_back().and_then(|latest| Resize::to(latest, spec.replicas)).into_iter().collect(),
        [only] => Resize::to(only, spec.replicas).into_iter().collect(),
        _ if state.new.as_ref().is_some_and(is_saturated) => stop_old(state),
        _ if spec.recreates() => Vec::new(),
        several => share_out(state, several.to_vec()),
    }
}

fn share_out(state: &DeploymentState, mut sets: Vec<&Arc<ReplicaSet>>) -> Vec<Resize> {
    let spec = &state.deployment.spec;
    let allowed = if spec.replicas == 0 { 0 } else { spec.max_pods() };
    let mut left = i64::from(allowed) - i64::from(state.total(|set| set.spec.replicas));
    // The largest comes first. Among equals, the newer gains and the older loses.
    let among_equals = |a, b| if left > 0 { age(b).cmp(&age(a)) } else { age(a).cmp(&age(b)) };
    sets.sort_by(|a, b| b.spec.replicas.cmp(&a.spec.replicas).then_with(|| among_equals(a, b)));

    let direction = left.cmp(&0);
    let mut sizes = Vec::with_capacity(sets.len());
    for set in &sets {
        let wanted = fair_size(state, set, allowed) - i64::from(set.spec.replicas);
        let change = match direction {
            _ if left == 0 => 0,
            Ordering::Greater => wanted.min(left),
            Ordering::Less | Ordering::Equal => wanted.max(left),
        };
        left -= change;
        sizes.push(i64::from(set.spec.replicas) + change);
    }
    if let Some(largest) = sizes.first_mut() {
        *largest += left;
    }

    // A set that keeps its size must still learn the Deployment's, or this would count as a change for ever.
    let recorded = annotations::sizes(state.deployment);
    let is_informed = |set: &ReplicaSet| recorded.iter().all(|(key, size)| set.meta.annotations.get(key) == Some(size));
    (sets.into_iter().zip(sizes))
        .map(|(set, size)| Resize { set: set.clone(), replicas: size.try_into().unwrap_or(0) })
        .filter(|step| step.replicas != step.set.spec.replicas || !is_informed(&step.set))
        .collect()
}

/// The set's size, scaled from the Deployment's former limit to `allowed`.
fn fair_size(state: &DeploymentState, set: &ReplicaSet, allowed: u32) -> i64 {
    let recorded = annotations::number::<u32>(&set.meta, MAX_REPLICAS).filter(|&limit| limit > 0);
    match recorded.unwrap_or(state.deployment.status.replicas) {
        _ if allowed == 0 => 0,
        0 => set.spec.replicas.into(),
        former => (f64::from(set.spec.replicas) * f64::from(allowed) / f64::from(former)).round() as i64,
    }
}

#[cfg(test)]
mod tests {
    use super::{super::state::testing::*, *};

    /// The sizes after a Deployment goes from one size to another.
    fn rescaled(from: u32, to: u32, surge: u32, sets: &[u32]) -> Vec<u32> {
        let (before, after) = (deployment(from, surge, 1), deployment(to, surge, 1));
        let mut state = state(&after, &sets.iter().map(|&size| (size, 0)).collect::<Vec<_>>());
        state.edit(|set| set.meta.annotations = annotations::sizes(&before));
        state.sizes_after(&rescale(&state))
    }

    #[test]
    fn each_set_keeps_its_share() {
        assert_eq!(rescaled(10, 30, 3, &[8, 5]), [20, 13]);
        assert_eq!(rescaled(5, 10, 0, &[3, 2]), [6, 4]);
        assert_eq!(rescaled(5, 3, 0, &[3, 2]), [2, 1]);
        assert_eq!(rescaled(6, 0, 2, &[2, 1, 3]), [0, 0, 0]);
    }

    #[test]
    fn among_equals_the_newer_gains_and_the_older_loses() {
        assert_eq!(rescaled(3, 4, 0, &[1, 1, 1]), [1, 1, 2]);
        assert_eq!(rescaled(3, 2, 0, &[1, 1, 1]), [0, 1, 1]);
    }

    #[test]
    fn a_lone_active_set_takes_the_whole_change_even_if_it_is_old() {
        assert_eq!(rescaled(3, 7, 2, &[3, 0]), [7, 0]);
    }

    #[test]
    fn an_unchanged_size_is_left_to_the_rollout() {
        assert_eq!(rescaled(10, 10, 3, &[8, 3]), [8, 3]);
    }
}
