//! The next step of a rollout. It keeps the sets' sizes within the surge, and enough pods available.

use std::sync::Arc;

use shoal_runtime::kinds::ReplicaSet;

use super::state::{DeploymentState, Resize};

/// The first step of a Recreate.
pub(super) fn stop_old(state: &DeploymentState) -> Vec<Resize> {
    state.old.iter().filter_map(|set| Resize::to(set, 0)).collect()
}

/// Grows the new set if there is room, and otherwise shrinks the old ones.
pub(super) fn advance(state: &DeploymentState) -> Vec<Resize> {
    let Some(new) = &state.new else { return Vec::new() };
    grow_new(state).map_or_else(|| shrink_old(state, new), |growth| vec![growth])
}

/// Gives the new set the size that there is room for.
pub(super) fn grow_new(state: &DeploymentState) -> Option<Resize> {
    Resize::to(state.new.as_ref()?, new_size(state))
}

/// How many pods the new set may ask for now, whether or not it exists.
pub(super) fn new_size(state: &DeploymentState) -> u32 {
    let spec = &state.deployment.spec;
    if spec.recreates() {
        return spec.replicas;
    }
    let room = spec.max_pods().saturating_sub(state.total(|set| set.spec.replicas));
    state.new.as_ref().map_or(0, |new| new.spec.replicas).saturating_add(room).min(spec.replicas)
}

/// Takes unavailable pods first, since they cost nothing, and the oldest sets first.
fn shrink_old(state: &DeploymentState, new: &ReplicaSet) -> Vec<Resize> {
    let min_available = state.deployment.spec.min_available();
    // As in stock's `reconcileOldReplicaSets`, unavailable new pods do not count towards deleting old ones, which may
    // yet recover.
    let credit = state.total(|set| set.spec.replicas).saturating_sub(new.spec.replicas - available(new));
    let mut spare_unavailable = credit.saturating_sub(min_available);
    let mut spare_available = state.total(available).saturating_sub(min_available);

    let take = |spare: &mut u32, wanted: u32| {
        let taken = wanted.min(*spare);
        *spare -= taken;
        taken
    };
    let shrink = |set: &Arc<ReplicaSet>| {
        let size = set.spec.replicas - take(&mut spare_unavailable, set.spec.replicas - available(set));
        Resize::to(set, size - take(&mut spare_available, size))
    };
    state.old.iter().filter_map(shrink).collect()
}

/// The status of a set that has just shrunk still counts the pods that are about to go.
fn available(set: &ReplicaSet) -> u32 {
    set.status.available_replicas.min(set.spec.replicas)
}

#[cfg(test)]
mod tests {
    use super::{super::state::testing::*, *};

    fn next(replicas: u32, surge: u32, unavailable: u32, sets: &[(u32, u32)]) -> Vec<u32> {
        let deployment = deployment(replicas, surge, unavailable);
        let state = state(&deployment, sets);
        state.sizes_after(&advance(&state))
    }

    #[test]
    fn a_rollout_takes_stock_s_steps() {
        assert_eq!(next(10, 3, 2, &[(10, 10), (0, 0)]), [10, 3]);
        assert_eq!(next(10, 3, 2, &[(10, 10), (3, 0)]), [8, 3]);
        assert_eq!(next(10, 3, 2, &[(8, 8), (3, 0)]), [8, 5]);
        assert_eq!(next(10, 3, 2, &[(8, 8), (5, 0)]), [8, 5]);
        assert_eq!(next(10, 3, 2, &[(8, 8), (5, 5)]), [3, 5]);
    }

    #[test]
    fn unavailable_old_pods_go_first_but_not_for_unavailable_new_ones() {
        assert_eq!(next(10, 3, 2, &[(8, 8), (5, 0), (0, 0)]), [8, 0, 0]);
        assert_eq!(next(10, 3, 2, &[(10, 0), (3, 0)]), [8, 3]);
        assert_eq!(next(10, 3, 2, &[(8, 0), (5, 0)]), [8, 5]);
    }

    #[test]
    fn a_status_that_lags_buys_nothing() {
        assert_eq!(next(10, 3, 2, &[(8, 10), (5, 0)]), [8, 5]);
    }

    #[test]
    fn every_rollout_ends_and_keeps_its_bounds_however_statuses_lag() {
        for seed in 0..500 {
            let mut random = shoal_seams::Rng::with_seed(seed);
            let (older, old) = (random.u32(..6), random.u32(1..12));
            let deployment = deployment(older + old, random.u32(..4), random.u32(..4));
            let (spec, mut sets) = (&deployment.spec, [(older, older), (old, old), (0, 0)]);
            for _ in 0..1000 {
                let state = state(&deployment, &sets);
                sets.iter_mut().zip(state.sizes_after(&advance(&state))).for_each(|(set, size)| set.0 = size);
                assert!(sets.iter().map(|set| set.0).sum::<u32>() <= spec.max_pods(), "seed {seed}");
                assert!(sets.iter().map(|set| set.0.min(set.1)).sum::<u32>() >= spec.min_available(), "seed {seed}");
                let (size, available) = &mut sets[random.usize(..3)];
                *available = (*available + 1).min(*size);
            }
            assert_eq!(sets, [(0, 0), (0, 0), (spec.replicas, spec.replicas)], "seed {seed}");
        }
    }
}
