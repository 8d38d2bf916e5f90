//! Decides what to do to a StatefulSet's pods next.
//!
//! Bringing up comes before scaling down, and that before updating. An ordered set stops at the first pod that is not
//! steady. A parallel one waits for nothing, except that it too updates one pod at a time.

use std::sync::Arc;

use shoal_runtime::kinds::{Phase, Pod};

use super::members::{Members, revision_of};
use crate::kinds::stateful_set::Strategy;

/// Bounds one reconcile of a parallel set, so that its status keeps up and a change of mind is noticed.
const MOST_CREATIONS: usize = 500;

/// Which of the set's two revisions a new pod gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Version {
    Current,
    Update,
}

/// The steps, in the order in which to take them.
#[derive(Debug, Default)]
pub(super) struct Plan<'a> {
    /// Pods that have ended. Each is deleted to free its name.
    pub finished: Vec<&'a Arc<Pod>>,
    /// Pods whose labels and claims are to be checked.
    pub tended: Vec<(u32, &'a Arc<Pod>)>,
    pub missing: Vec<(u32, Version)>,
    /// Pods that are surplus or out of date. They are deleted only if all the other steps succeed.
    pub retired: Vec<&'a Arc<Pod>>,
}

pub(super) fn plan<'a>(members: &'a Members) -> Plan<'a> {
    let mut planner = Planner { members, is_ordered: members.set.is_ordered(), plan: Plan::default() };
    if planner.bring_up() && planner.scale_down() {
        planner.plan.retired.extend(next_to_update(members).filter(|pod| !pod.is_finished()));
    }
    planner.plan
}

struct Planner<'a> {
    members: &'a Members<'a>,
    is_ordered: bool,
    plan: Plan<'a>,
}

impl Planner<'_> {
    /// Says whether the set may go on to scale down.
    fn bring_up(&mut self) -> bool {
        let first_updated = first_updated_ordinal(self.members);
        for ordinal in self.members.set.ordinals() {
            let pod = self.members.pods.get(&ordinal);
            let is_steady = pod.is_some_and(|pod| self.members.is_steady(pod));
            match pod {
                None if ordinal < first_updated => self.plan.missing.push((ordinal, Version::Current)),
                None => self.plan.missing.push((ordinal, Version::Update)),
                Some(pod) if pod.is_finished() => {
                    self.plan.finished.extend((!pod.meta.is_terminating()).then_some(pod))
                }
                Some(pod) if is_steady || pod.phase == Phase::Pending || !self.is_ordered => {
                    self.plan.tended.push((ordinal, pod));
                }
                Some(_) => {}
            }
            if (self.is_ordered && !is_steady) || self.plan.missing.len() == MOST_CREATIONS {
                return false;
            }
        }
        true
    }

    /// Says whether the set may go on to update.
    fn scale_down(&mut self) -> bool {
        let wanted = self.members.set.ordinals();
        let surplus = || self.members.pods.iter().filter(|(ordinal, _)| !wanted.contains(ordinal));
        self.plan.tended.extend(surplus().map(|(ordinal, pod)| (*ordinal, pod)));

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
}

/// New pods below this ordinal get the current revision.
fn first_updated_ordinal(members: &Members) -> u32 {
    let held_back = match members.set.spec.update_strategy {
        Strategy::OnDelete => 0,
        Strategy::RollingUpdate { rolling_update: Some(parameters) } => parameters.partition,
        // An update goes from the top down, so those that it has not reached are the lowest.
        Strategy::RollingUpdate { rolling_update: None } => members.count_at(members.revisions.current).unsigned_abs(),
    };
    members.set.ordinals().start.saturating_add(held_back)
}

/// The highest pod that is out of date, once all above it are steady.
fn next_to_update<'a>(members: &'a Members) -> Option<&'a Arc<Pod>> {
    let Strategy::RollingUpdate { rolling_update } = members.set.spec.update_strategy else { return None };
    let wanted = members.set.ordinals();
    let lowest = wanted.start.saturating_add(rolling_update.unwrap_or_default().partition);
    for ordinal in (lowest..wanted.end).rev() {
        let pod = members.pods.get(&ordinal).filter(|pod| !pod.meta.is_terminating())?;
        if revision_of(pod) != members.revisions.update {
            return Some(pod);
        }
        if !members.is_steady(pod) {
            break;
        }
    }
    None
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
    use crate::workloads::testing::pod_in_state;

    /// One state for each ordinal, or `-` for no pod.
    fn pods(states: &str) -> Vec<Arc<Pod>> {
        let present = states.split_whitespace().enumerate().filter(|(_, state)| *state != "-");
        present.map(|(ordinal, state)| Arc::new(pod_in_state(&format!("web-{ordinal}"), state))).collect()
    }

    fn steps(spec: &Value, states: &str) -> Vec<String> {
        let set = serde_json::from_str(&json!({"metadata": {"name": "web"}, "spec": spec}).to_string()).unwrap();
        let revisions = Revisions { current: "old", update: "new" };
        let members = Members::new(&set, pods(states), revisions, Timestamp::UNIX_EPOCH);
        let plan = plan(&members);
        let deleted = plan.finished.iter().chain(&plan.retired).map(|pod| format!("delete {}", pod.meta.name));
        plan.missing.iter().map(|(ordinal, version)| format!("create {ordinal} {version:?}")).chain(deleted).collect()
    }

    fn check(spec: Value, cases: &[(&str, &[&str])]) {
        for (states, expected) in cases {
            assert_eq!(steps(&spec, states), *expected, "{states}");
        }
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
    fn a_huge_set_is_made_in_parts() {
        let spec = json!({"replicas": i32::MAX, "ordinals": {"start": i32::MAX}, "podManagementPolicy": "Parallel"});
        assert_eq!(steps(&spec, "").len(), MOST_CREATIONS);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_set_settles_with_the_pods_above_its_partition_updated(
            mut states in prop::collection::vec(prop::sample::select(&["-", "old", "new", "old?", "new!", "old~"]), 6),
            replicas in 0..6_usize,
            partition in 0..6_usize,
            policy in prop::sample::select(&["OrderedReady", "Parallel"]),
        ) {
            let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"partition": partition}});
            let spec = json!({"replicas": replicas, "podManagementPolicy": policy, "updateStrategy": strategy});
            // As under stock, two failed pods that are surplus keep an ordered set from scaling down.
            states.iter_mut().skip(replicas).for_each(|state| *state = state.trim_end_matches('!'));
            for _ in 0..40 {
                let steps = steps(&spec, &states.join(" "));
                prop_assert!(policy == "Parallel" || steps.len() <= 1, "{steps:?}");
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
