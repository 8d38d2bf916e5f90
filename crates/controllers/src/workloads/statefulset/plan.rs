//! Decides what to do to a StatefulSet's pods next.
//!
//! Bringing up comes before scaling down, and that before updating. An ordered set stops at the first pod that is not
//! steady. A parallel one waits for nothing, except to update. A Recreate comes before all else.

use std::{ops::Range, sync::Arc};

use shoal_runtime::kinds::{
    Phase, Pod,
    stateful_set::{StatefulSet, Strategy},
};

use super::members::{Members, UpdateMode};

/// Bounds one reconcile of a parallel set, so that its status keeps up and a change of mind is noticed.
const MAX_CREATIONS: usize = 500;

/// Which of the set's two revisions a new pod gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TargetRevision {
    Current,
    Update,
}

/// How much of an existing pod to check and correct.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PodCheck {
    /// Its labels and its claims.
    Whole,
    /// It is on its way out, so only whether its claims are to go with it.
    Retention,
}

/// The steps, in the order in which to take them.
#[derive(Debug, Default)]
pub(super) struct Plan<'a> {
    /// Pods that have ended. Each is deleted to free its name.
    pub finished: Vec<&'a Arc<Pod>>,
    pub tended: Vec<(u32, &'a Arc<Pod>, PodCheck)>,
    pub missing: Vec<(u32, TargetRevision)>,
    /// Pods that are surplus or out of date. An outdated one is deleted only if all the other steps succeed.
    pub retired: Vec<&'a Arc<Pod>>,
}

pub(super) fn plan<'a>(members: &'a Members) -> Plan<'a> {
    let mut planner = Planner { members, is_ordered: members.set.is_ordered(), plan: Plan::default() };
    if members.is_clearing() {
        planner.clear();
    } else if planner.bring_up() {
        if planner.scale_down() {
            planner.update();
        }
    } else if !planner.is_ordered {
        planner.scale_down();
    }
    planner.plan
}

struct Planner<'a> {
    members: &'a Members<'a>,
    is_ordered: bool,
    plan: Plan<'a>,
}

impl Planner<'_> {
    /// Retires all outdated pods at once.
    fn clear(&mut self) {
        let members = self.members;
        for (ordinal, pod) in members.pods.iter().filter(|(_, pod)| members.is_outdated(pod)) {
            self.plan.tended.push((*ordinal, pod, PodCheck::Retention));
            self.plan.retired.extend((!pod.meta.is_terminating()).then_some(pod));
        }
    }

    /// Says whether it got through all the wanted ordinals.
    fn bring_up(&mut self) -> bool {
        let first_updated = first_updated_ordinal(self.members);
        for ordinal in self.members.set.ordinals() {
            let pod = self.members.pods.get(&ordinal);
            let is_steady = pod.is_some_and(|pod| self.members.is_steady(pod));
            match pod {
                None if ordinal < first_updated => self.plan.missing.push((ordinal, TargetRevision::Current)),
                None => self.plan.missing.push((ordinal, TargetRevision::Update)),
                Some(pod) if pod.is_finished() => {
                    self.plan.finished.extend((!pod.meta.is_terminating()).then_some(pod))
                }
                Some(pod) if is_steady || pod.phase == Phase::Pending || !self.is_ordered => {
                    self.plan.tended.push((ordinal, pod, PodCheck::Whole));
                }
                Some(_) => {}
            }
            if (self.is_ordered && !is_steady) || self.plan.missing.len() == MAX_CREATIONS {
                return false;
            }
        }
        true
    }

    /// Says whether the set may go on to update.
    fn scale_down(&mut self) -> bool {
        let wanted = self.members.set.ordinals();
        let surplus = || self.members.pods.iter().filter(|(ordinal, _)| !wanted.contains(ordinal));
        self.plan.tended.extend(surplus().map(|(ordinal, pod)| (*ordinal, pod, PodCheck::Retention)));

        let mut highest_first = surplus().rev().map(|(_, pod)| pod);
        if !self.is_ordered {
            self.plan.retired.extend(highest_first.filter(|pod| !pod.meta.is_terminating()));
            return true;
        }
        let Some(highest) = highest_first.next() else { return true };
        // An unsteady pod must not block its own removal, but it does wait for any other.
        let may_go = self.members.is_steady(highest) || highest_first.all(|pod| self.members.is_steady(pod));
        self.plan.retired.extend((may_go && !highest.meta.is_terminating()).then_some(highest));
        false
    }

    fn update(&mut self) {
        let outdated = match self.members.update_mode {
            UpdateMode::OneByOne => Vec::from_iter(next_to_update(self.members)),
            UpdateMode::WithinBudget(budget) => affordable_to_update(self.members, budget),
            UpdateMode::AllAtOnce | UpdateMode::OnDelete => Vec::new(),
        };
        self.plan.retired.extend(outdated.into_iter().filter(|pod| !pod.is_finished()));
    }
}

/// New pods below this ordinal get the current revision.
fn first_updated_ordinal(members: &Members) -> u32 {
    // Such a set retires any outdated pod that is unavailable, as a new one at the current revision would be.
    let is_eager = !members.set.is_ordered() && matches!(members.update_mode, UpdateMode::WithinBudget(_));
    let held_back = match members.set.spec.update_strategy {
        // An update goes from the top down, so those that it has not reached are the lowest.
        Strategy::RollingUpdate { rolling_update: None } if !is_eager => {
            members.count_at(members.revisions.current).unsigned_abs()
        }
        _ => members.set.partition(),
    };
    members.set.ordinals().start.saturating_add(held_back)
}

/// The ordinals that a rolling update covers.
fn rolled_ordinals(set: &StatefulSet) -> Range<u32> {
    let wanted = set.ordinals();
    wanted.start.saturating_add(set.partition()).min(wanted.end)..wanted.end
}

/// The highest pod that is out of date, once all above it are steady.
fn next_to_update<'a>(members: &'a Members) -> Option<&'a Arc<Pod>> {
    for ordinal in rolled_ordinals(members.set).rev() {
        let pod = members.pods.get(&ordinal).filter(|pod| !pod.meta.is_terminating())?;
        if members.is_outdated(pod) {
            return Some(pod);
        }
        if !members.is_steady(pod) {
            break;
        }
    }
    None
}

/// The outdated pods that may go with no more than `budget` unavailable. One that is unavailable already costs nothing,
/// and waiting for it would let a broken revision block the update that fixes it.
fn affordable_to_update<'a>(members: &'a Members, budget: usize) -> Vec<&'a Arc<Pod>> {
    let steady = members.pods.range(members.set.ordinals()).filter(|(_, pod)| members.is_steady(pod)).count();
    let room = budget.saturating_sub(members.set.ordinals().len() - steady);
    let highest_first = members.pods.range(rolled_ordinals(members.set)).rev().map(|(_, pod)| pod);
    let outdated = highest_first.filter(|pod| members.is_outdated(pod) && !pod.meta.is_terminating());
    let (serving, mut chosen): (Vec<_>, Vec<_>) = outdated.partition(|pod| members.is_steady(pod));
    chosen.extend(serving.into_iter().take(room));
    chosen
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };
    use serde_json::{Value, json};

    use super::{super::members::Revisions, *};
    use crate::{
        settings::{Features, Gate},
        workloads::testing::pod_in_state,
    };

    /// One state for each ordinal, or `-` for no pod.
    fn pods(states: &str) -> Vec<Arc<Pod>> {
        let present = states.split_whitespace().enumerate().filter(|(_, state)| *state != "-");
        present.map(|(ordinal, state)| Arc::new(pod_in_state(&format!("web-{ordinal}"), state))).collect()
    }

    fn steps(features: Features, spec: &Value, states: &str) -> Vec<String> {
        let set = serde_json::from_str(&json!({"metadata": {"name": "web"}, "spec": spec}).to_string()).unwrap();
        let revisions = Revisions { current: "old", update: "new" };
        let members = Members::new(&set, pods(states), revisions, features, Timestamp::UNIX_EPOCH);
        let plan = plan(&members);
        let deleted = plan.finished.iter().chain(&plan.retired).map(|pod| format!("delete {}", pod.meta.name));
        plan.missing.iter().map(|(ordinal, version)| format!("create {ordinal} {version:?}")).chain(deleted).collect()
    }

    fn check(spec: Value, cases: &[(&str, &[&str])]) {
        check_with(Features::default(), spec, cases);
    }

    fn check_with(features: Features, spec: Value, cases: &[(&str, &[&str])]) {
        for (states, expected) in cases {
            assert_eq!(steps(features, &spec, states), *expected, "{states}");
        }
    }

    fn budgeted(on: bool) -> Features {
        Features::default().with(Gate::MaxUnavailableStatefulSet, on)
    }

    fn rolling(replicas: usize, policy: &str, parameters: Value) -> Value {
        let strategy = json!({"type": "RollingUpdate", "rollingUpdate": parameters});
        json!({"replicas": replicas, "podManagementPolicy": policy, "updateStrategy": strategy})
    }

    #[test]
    fn an_ordered_set_takes_one_step_at_a_time() {
        check(
            json!({"replicas": 2}),
            &[
                ("", &["create 0 Update"]),
                ("new?", &[]),
                ("new~", &[]),
                ("new! new!", &["delete web-0"]),
                ("new - new", &["create 1 Update"]),
                ("old old old old", &["delete web-3"]),
                ("new new new? new", &["delete web-3"]),
                ("new new new new?", &["delete web-3"]),
                ("new new new? new?", &[]),
                ("old old old~", &[]),
                ("old old", &["delete web-1"]),
                ("old new?", &[]),
                ("old old?", &[]),
                ("old new", &["delete web-0"]),
            ],
        );
    }

    #[test]
    fn a_parallel_set_waits_only_to_update() {
        check(
            json!({"replicas": 2, "podManagementPolicy": "Parallel"}),
            &[
                ("- - new? new~ new", &["create 0 Update", "create 1 Update", "delete web-4", "delete web-2"]),
                ("old! old!", &["delete web-0", "delete web-1"]),
                ("old? old?", &["delete web-1"]),
                ("old old~", &[]),
                ("old new?", &[]),
                ("old -", &["create 1 Update"]),
            ],
        );
    }

    #[test]
    fn the_strategy_chooses_the_revision_of_a_new_pod() {
        let spec = |strategy| json!({"replicas": 3, "updateStrategy": strategy});
        check(
            spec(json!({"type": "RollingUpdate", "rollingUpdate": {"partition": 2}})),
            &[("old - new", &["create 1 Current"]), ("old old -", &["create 2 Update"]), ("old old new", &[])],
        );
        check(
            spec(json!({"type": "RollingUpdate"})),
            &[("- old new", &["create 0 Current"]), ("old - new", &["create 1 Update"])],
        );
        check(spec(json!({"type": "OnDelete"})), &[("- old old", &["create 0 Update"]), ("old old old", &[])]);
    }

    #[test]
    fn an_ordered_set_spends_its_whole_budget_once_all_pods_are_steady() {
        let spec = rolling(3, "OrderedReady", json!({"maxUnavailable": 2}));
        check_with(
            budgeted(true),
            spec.clone(),
            &[
                ("old old old", &["delete web-2", "delete web-1"]),
                ("old - -", &["create 1 Update"]),
                ("old new new?", &[]),
                ("old? old old", &[]),
                ("old new new", &["delete web-0"]),
            ],
        );
        check_with(budgeted(false), spec, &[("old old old", &["delete web-2"])]);
    }

    #[test]
    fn a_parallel_set_replaces_broken_old_pods_whatever_its_budget() {
        check_with(
            budgeted(true),
            rolling(4, "Parallel", json!({"maxUnavailable": 2, "partition": 1})),
            &[
                ("old old old new?", &["delete web-2"]),
                ("old old old~ -", &["create 3 Update"]),
                ("old? old old old", &["delete web-3"]),
                ("old old? old old", &["delete web-1", "delete web-3"]),
                ("old? old? old? old", &["delete web-2", "delete web-1"]),
                ("old old old old!", &["delete web-3", "delete web-2"]),
                ("old old old old new?", &["delete web-4", "delete web-3", "delete web-2"]),
            ],
        );
    }

    #[test]
    fn a_broken_old_pod_does_not_come_back_old_only_to_be_deleted_again() {
        let cases: &[(&str, &[&str])] = &[("old? old old", &["delete web-0"]), ("- old old", &["create 0 Update"])];
        check_with(budgeted(true), rolling(3, "Parallel", Value::Null), cases);
    }

    #[test]
    fn a_share_of_unavailable_pods_rounds_down_to_no_less_than_one() {
        let deleted = |share: &str| {
            let spec = rolling(5, "Parallel", json!({"maxUnavailable": share}));
            steps(budgeted(true), &spec, "old old old old old").len()
        };
        assert_eq!(["1%", "59%", "100%"].map(deleted), [1, 2, 5]);
    }

    #[test]
    fn a_recreate_makes_no_pod_until_every_old_one_has_gone() {
        let spec =
            |policy| json!({"replicas": 2, "podManagementPolicy": policy, "updateStrategy": {"type": "Recreate"}});
        let features = Features::default().with(Gate::StatefulSetRecreateStrategy, true);
        let clearing: &[(&str, &[&str])] = &[
            ("old? old! old", &["delete web-0", "delete web-1", "delete web-2"]),
            ("new old", &["delete web-1"]),
            ("- old~", &[]),
            ("- - old~", &[]),
            ("new new", &[]),
        ];
        check_with(features, spec("OrderedReady"), &[clearing, &[("", &["create 0 Update"]), ("new?", &[])]].concat());
        check_with(features, spec("Parallel"), &[clearing, &[("", &["create 0 Update", "create 1 Update"])]].concat());
        check(spec("OrderedReady"), &[("old old", &[]), ("old -", &["create 1 Update"])]);
    }

    #[test]
    fn a_huge_set_is_made_in_parts() {
        let spec = json!({"replicas": i32::MAX, "ordinals": {"start": i32::MAX}, "podManagementPolicy": "Parallel"});
        assert_eq!(steps(Features::default(), &spec, "").len(), MAX_CREATIONS);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_set_settles_with_the_pods_above_its_partition_updated(
            mut states in prop::collection::vec(prop::sample::select(&["-", "old", "new", "old?", "new!", "old~"]), 6),
            replicas in 0..6_usize,
            partition in 0..6_usize,
            policy in prop::sample::select(&["OrderedReady", "Parallel"]),
            budget in prop::option::of(1..4_usize),
        ) {
            let spec = rolling(replicas, policy, json!({"partition": partition, "maxUnavailable": budget}));
            // As under stock, two failed pods that are surplus keep an ordered set from scaling down.
            states.iter_mut().skip(replicas).for_each(|state| *state = state.trim_end_matches('!'));
            for _ in 0..40 {
                let steps = steps(budgeted(budget.is_some()), &spec, &states.join(" "));
                prop_assert!(policy == "Parallel" || steps.len() <= budget.unwrap_or(1), "{steps:?}");
                for state in &mut states {
                    *state = if state.ends_with('~') { "-" } else { state.trim_end_matches('?') };
                }
                for step in steps {
                    let ordinal: usize = step.matches(char::is_numeric).collect::<String>().parse().unwrap();
                    states[ordinal] = match step.rsplit(' ').next() {
                        Some("Current") => "old?",
                        Some("Update") => "new?",
                        _ => "old~",
                    };
                }
            }
            for (ordinal, state) in states.into_iter().enumerate() {
                let is_right = match state {
                    "-" => ordinal >= replicas,
                    "old" => ordinal < replicas.min(partition),
                    _ => state == "new" && ordinal < replicas,
                };
                prop_assert!(is_right, "{ordinal} is {state}");
            }
        }
    }
}
