//! What a budget's status should be.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use shoal_runtime::kinds::{
    IntOrPercent, Pod, StandardCondition,
    disruption_budget::{BudgetSpec, BudgetStatus, DisruptionBudget},
};

/// Stock's time for an evicted pod to be deleted. After it, the eviction is taken to have failed.
const DELETION_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);

const DISRUPTION_ALLOWED: &str = "DisruptionAllowed";

/// Whether the budget is relative to the number of pods that there should be.
pub(super) fn needs_scale(spec: &BudgetSpec) -> bool {
    spec.max_unavailable.is_some() || matches!(spec.min_available, Some(IntOrPercent::Percent(_)))
}

pub(super) fn calculate(budget: &DisruptionBudget, pods: &[Arc<Pod>], expected: u32, now: Timestamp) -> BudgetStatus {
    let share = |amount: IntOrPercent| u32::try_from(amount.ceil(expected as usize)).unwrap_or(u32::MAX);
    let (expected_pods, desired_healthy) = match (budget.spec.max_unavailable, budget.spec.min_available) {
        (Some(most), _) => (expected, expected.saturating_sub(share(most))),
        (None, Some(least)) => (expected, share(least)),
        (None, None) => (0, 0),
    };
    let (mut disrupted_pods, mut current_healthy) = (BTreeMap::new(), 0_u32);
    for pod in pods.iter().filter(|pod| !pod.meta.is_terminating()) {
        match budget.status.disrupted_pods.get(&pod.meta.name) {
            Some(&evicted) if now < expiry(evicted) => drop(disrupted_pods.insert(pod.meta.name.clone(), evicted)),
            _ => current_healthy += u32::from(pod.is_ready()),
        }
    }
    // With none expected, the first pods could be evicted before they have been counted.
    let disruptions_allowed = if expected_pods == 0 { 0 } else { current_healthy.saturating_sub(desired_healthy) };
    let status = BudgetStatus {
        observed_generation: budget.meta.generation,
        disrupted_pods,
        disruptions_allowed,
        current_healthy,
        desired_healthy,
        expected_pods,
        conditions: budget.status.conditions.clone(),
    };
    explained(status, if disruptions_allowed > 0 { "SufficientPods" } else { "InsufficientPods" }, "", now)
}

/// The status of a budget that could not be calculated.
pub(super) fn failed(stored: &BudgetStatus, message: &str, now: Timestamp) -> BudgetStatus {
    explained(BudgetStatus { disruptions_allowed: 0, ..stored.clone() }, "SyncFailed", message, now)
}

fn explained(mut status: BudgetStatus, reason: &str, message: &str, now: Timestamp) -> BudgetStatus {
    let mut condition = StandardCondition {
        name: DISRUPTION_ALLOWED.into(),
        status: (status.disruptions_allowed > 0).into(),
        observed_generation: status.observed_generation,
        last_transition_time: Some(now),
        reason: reason.into(),
        message: message.to_owned(),
    };
    match status.conditions.iter_mut().find(|stored| stored.name == DISRUPTION_ALLOWED) {
        Some(stored) => {
            if stored.status == condition.status {
                condition.last_transition_time = stored.last_transition_time;
            }
            *stored = condition;
        }
        None => status.conditions.push(condition),
    }
    status
}

/// When the first granted eviction is given up.
pub(super) fn next_expiry(status: &BudgetStatus) -> Option<Timestamp> {
    status.disrupted_pods.values().copied().min().map(expiry)
}

fn expiry(evicted: Timestamp) -> Timestamp {
    evicted.checked_add(DELETION_TIMEOUT).unwrap_or(Timestamp::MAX)
}

/// Whether more pods are about to turn healthy, and the stored status meanwhile allows no eviction that the new one
/// would refuse, and blocks no drain that it would let go on.
pub(super) fn can_wait(stored: &BudgetStatus, new: &BudgetStatus) -> bool {
    new.current_healthy < new.expected_pods
        && new.current_healthy >= stored.current_healthy
        && new.desired_healthy == stored.desired_healthy
        && new.disruptions_allowed >= stored.disruptions_allowed
        && new.conditions == stored.conditions
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use shoal_runtime::{Condition, Meta, Truth};

    use super::*;

    fn second(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn budget(spec: Value) -> DisruptionBudget {
        serde_json::from_str(&json!({"spec": spec}).to_string()).unwrap()
    }

    fn ready_pods(count: u32) -> Vec<Arc<Pod>> {
        let ready = Condition { name: "Ready".into(), status: Truth::True, ..Condition::default() };
        let meta = |at| Meta { name: format!("web-{at}").into(), ..Meta::default() };
        (0..count)
            .map(|at| Arc::new(Pod { meta: meta(at), conditions: vec![ready.clone()], ..Pod::default() }))
            .collect()
    }

    #[test]
    fn percentages_round_up_and_nothing_expected_allows_nothing() {
        for (spec, expected, outcome) in [
            (json!({"minAvailable": "50%"}), 7, (4, 3)),
            (json!({"maxUnavailable": "50%"}), 7, (3, 4)),
            (json!({"maxUnavailable": 9}), 7, (0, 7)),
            (json!({"minAvailable": 9}), 7, (9, 0)),
            (json!({"maxUnavailable": 1}), 0, (0, 0)),
            (json!({}), 7, (0, 0)),
        ] {
            let status = calculate(&budget(spec.clone()), &ready_pods(7), expected, second(0));
            assert_eq!((status.desired_healthy, status.disruptions_allowed), outcome, "{spec}");
        }
    }

    #[test]
    fn an_evicted_pod_is_unhealthy_for_two_minutes() {
        let mut budget = budget(json!({"minAvailable": 1}));
        budget.status.disrupted_pods = [("web-0".into(), second(0)), ("gone".into(), second(0))].into();
        let [during, after] = [119, 120].map(|now| calculate(&budget, &ready_pods(2), 2, second(now)));
        assert_eq!((during.current_healthy, during.disrupted_pods.len()), (1, 1));
        assert_eq!((after.current_healthy, next_expiry(&during), next_expiry(&after)), (2, Some(second(120)), None));
    }

    #[test]
    fn only_a_harmless_step_on_the_way_can_wait() {
        let mut budget = budget(json!({"minAvailable": 2}));
        let mut waits = |from, to| {
            budget.status = calculate(&budget, &ready_pods(from), 5, second(0));
            can_wait(&budget.status, &calculate(&budget, &ready_pods(to), 5, second(1)))
        };
        assert_eq!([waits(0, 1), waits(3, 4)], [true; 2]);
        assert_eq!([waits(2, 3), waits(4, 3), waits(2, 1), waits(4, 5)], [false; 4]);
    }
}
