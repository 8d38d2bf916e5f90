//! How far towards a recommendation to go now: stabilisation windows, limits on the rate, and the bounds.
//!
//! The history is lost when the shard moves. A new one assumes the worst for scaling down: that the present size was
//! recommended just now, and that the last change used up all that its policies allowed.

use std::{cmp::Ordering, time::Duration};

use jiff::Timestamp;
use shoal_runtime::kinds::autoscaler::{
    AutoscalerSpec, Behavior, PolicyChoice, PolicyUnit, ScalingPolicy, ScalingRules,
};

/// The longest period that the API server accepts in a policy.
const MAX_PERIOD: Duration = Duration::from_secs(1800);

/// Without a behaviour, stock lets one step double a target, or take it to this size.
const SMALLEST_STEP_UP: u32 = 4;

#[derive(Clone, Debug)]
pub(super) struct History {
    recommendations: Vec<(Timestamp, u32)>,
    /// By how much each rescale changed the target.
    changes: Vec<(Timestamp, i64)>,
    /// When the target was last rescaled before this history began.
    unknown_change: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Step {
    pub replicas: u32,
    pub hold: Stabilization,
    pub bound: Bound,
}

/// Which way earlier recommendations keep the target from going.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stabilization {
    None,
    Up,
    Down,
}

/// What cut the step short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bound {
    None,
    Most,
    Least,
    RateUp,
    RateDown,
}

impl Stabilization {
    /// A condition's reason and message.
    pub(super) fn explain(self) -> (&'static str, &'static str) {
        match self {
            Self::None => ("ReadyForNewScale", "recommended size matches current size"),
            Self::Up => (
                "ScaleUpStabilized",
                "recent recommendations were lower than current one, applying the lowest recent recommendation",
            ),
            Self::Down => (
                "ScaleDownStabilized",
                "recent recommendations were higher than current one, applying the highest recent recommendation",
            ),
        }
    }
}

impl Bound {
    /// A condition's reason and message.
    pub(super) fn explain(self) -> (&'static str, &'static str) {
        match self {
            Self::None => ("DesiredWithinRange", "the desired count is within the acceptable range"),
            Self::Most => ("TooManyReplicas", "the desired replica count is more than the maximum replica count"),
            Self::Least => ("TooFewReplicas", "the desired replica count is less than the minimum replica count"),
            Self::RateUp => {
                ("ScaleUpLimit", "the desired replica count is increasing faster than the maximum scale rate")
            }
            Self::RateDown => {
                ("ScaleDownLimit", "the desired replica count is decreasing faster than the maximum scale rate")
            }
        }
    }
}

impl History {
    pub(super) fn begin(current: u32, last_scale_time: Option<Timestamp>, now: Timestamp) -> Self {
        // A status drops the fraction of a second.
        let unknown_change = last_scale_time.and_then(|time| time.checked_add(seconds(1)).ok());
        Self { recommendations: vec![(now, current)], changes: Vec::new(), unknown_change }
    }

    /// When the target was last rescaled, in the whole seconds that a status keeps.
    pub(super) fn last_change(&self) -> Option<Timestamp> {
        Timestamp::from_second(self.changes.last()?.0.as_second()).ok()
    }

    pub(super) fn note_change(&mut self, from: u32, to: u32, now: Timestamp) {
        self.changes.retain(|&(at, _)| is_within(at, MAX_PERIOD, now));
        self.changes.extend((from != to).then_some((now, i64::from(to) - i64::from(from))));
    }

    /// Takes in a recommendation. `default_window` is for scaling down, where the spec gives none.
    pub(super) fn step(
        &mut self,
        spec: &AutoscalerSpec,
        default_window: Duration,
        current: u32,
        recommended: u32,
        now: Timestamp,
    ) -> Step {
        let window = |rules: &ScalingRules| rules.stabilization_window_seconds.map(seconds);
        let up_window = spec.behavior.as_ref().and_then(|it| window(&it.scale_up)).unwrap_or_default();
        let down_window = spec.behavior.as_ref().and_then(|it| window(&it.scale_down)).unwrap_or(default_window);
        self.recommendations.retain(|&(at, _)| is_within(at, up_window.max(down_window), now));
        let recent = |window| self.recommendations.iter().filter(move |it| is_within(it.0, window, now)).map(|it| it.1);
        let (lowest, highest) =
            (recent(up_window).fold(recommended, u32::min), recent(down_window).fold(recommended, u32::max));
        self.recommendations.push((now, recommended));

        let (stable, floor, ceiling) = match &spec.behavior {
            None => (highest, 0, current.saturating_mul(2).max(SMALLEST_STEP_UP)),
            Some(behavior) => {
                let (floor, ceiling) = self.reach(behavior, current, now);
                (current.max(lowest).min(highest), floor, ceiling)
            }
        };
        let hold = match stable.cmp(&recommended) {
            Ordering::Less => Stabilization::Up,
            Ordering::Equal => Stabilization::None,
            Ordering::Greater => Stabilization::Down,
        };
        let (least, most) = (spec.min_replicas.unwrap_or(1), spec.max_replicas);
        let (replicas, bound) = if stable > ceiling.min(most) {
            (ceiling.min(most), if ceiling < most { Bound::RateUp } else { Bound::Most })
        } else if stable < floor.max(least) {
            (floor.max(least), if floor > least { Bound::RateDown } else { Bound::Least })
        } else {
            (stable, Bound::None)
        };
        Step { replicas, hold, bound }
    }

    /// The fewest and the most replicas that the policies allow now.
    fn reach(&self, behavior: &Behavior, current: u32, now: Timestamp) -> (u32, u32) {
        let at_start_of = |policy: &ScalingPolicy| {
            let since = self.changes.iter().filter(|it| is_within(it.0, seconds(policy.period_seconds), now));
            (i64::from(current) - since.map(|it| it.1).sum::<i64>()) as f64
        };
        let room_above = |policy: &ScalingPolicy| {
            let limit = match policy.unit {
                PolicyUnit::Pods => at_start_of(policy) + f64::from(policy.value),
                PolicyUnit::Percent => (at_start_of(policy) * (1.0 + f64::from(policy.value) / 100.0)).ceil(),
            };
            (limit as u32).saturating_sub(current)
        };
        let room_below = |policy: &ScalingPolicy| {
            let limit = match policy.unit {
                _ if self.unknown_change.is_some_and(|at| is_within(at, seconds(policy.period_seconds), now)) => {
                    return 0;
                }
                PolicyUnit::Pods => at_start_of(policy) - f64::from(policy.value),
                PolicyUnit::Percent => at_start_of(policy) * (1.0 - f64::from(policy.value) / 100.0),
            };
            current.saturating_sub(limit as u32)
        };
        (current - room(&behavior.scale_down, room_below), current + room(&behavior.scale_up, room_above))
    }
}

/// By how many replicas the chosen policy lets the target change.
fn room(rules: &ScalingRules, under: impl Fn(&ScalingPolicy) -> u32) -> u32 {
    let rooms = rules.policies.iter().map(under);
    match rules.select_policy {
        PolicyChoice::Max => rooms.max(),
        PolicyChoice::Min => rooms.min(),
        PolicyChoice::Disabled => None,
    }
    .unwrap_or(0)
}

fn seconds(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into())
}

fn is_within(time: Timestamp, span: Duration, now: Timestamp) -> bool {
    Duration::try_from(now.duration_since(time)).unwrap_or_default() < span
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };
    use serde_json::{Value, json};

    use super::*;

    fn second(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// The size after each recommendation, given with its time. The history begins at 0.
    fn sizes<const N: usize>(
        behavior: Value,
        mut size: u32,
        rescaled: Option<i64>,
        script: [(i64, u32); N],
    ) -> [u32; N] {
        let spec = json!({"minReplicas": 2, "maxReplicas": 30, "behavior": behavior});
        let spec = serde_json::from_value(spec).unwrap();
        let mut history = History::begin(size, rescaled.map(second), second(0));
        script.map(|(now, recommended)| {
            let next = history.step(&spec, seconds(300), size, recommended, second(now)).replicas;
            history.note_change(std::mem::replace(&mut size, next), next, second(now));
            next
        })
    }

    fn rules(window: u32, choice: &str) -> Value {
        json!({"stabilizationWindowSeconds": window, "selectPolicy": choice, "policies": [
            {"type": "Pods", "value": 2, "periodSeconds": 60},
            {"type": "Percent", "value": 50, "periodSeconds": 60},
        ]})
    }

    #[test]
    fn by_default_it_doubles_at_most_and_shrinks_after_the_window() {
        let script = [(0, 99), (15, 99), (30, 99), (45, 99), (60, 9), (344, 0), (345, 0), (360, 0)];
        assert_eq!(sizes(Value::Null, 2, None, script), [4, 8, 16, 30, 30, 30, 9, 2]);
    }

    #[test]
    fn policies_limit_the_change_in_each_period() {
        let both = |choice| json!({"scaleUp": rules(0, choice), "scaleDown": rules(0, choice)});
        let [up, down] = [99, 0].map(|wanted| [0, 59, 60].map(|now| (now, wanted)));
        assert_eq!(
            ["Max", "Min", "Disabled"].map(|it| sizes(both(it), 9, None, up)),
            [[14, 14, 21], [11, 11, 13], [9; 3]]
        );
        assert_eq!(["Max", "Min", "Disabled"].map(|it| sizes(both(it), 9, None, down)), [[4, 4, 2], [7, 7, 5], [9; 3]]);
    }

    #[test]
    fn a_window_follows_the_most_cautious_recommendation() {
        let behavior = json!({"scaleUp": rules(30, "Max"), "scaleDown": rules(60, "Max")});
        let script = [(10, 12), (20, 14), (30, 14), (40, 14), (50, 8), (99, 8), (100, 8)];
        assert_eq!(sizes(behavior, 10, None, script), [10, 10, 12, 14, 14, 14, 8]);
    }

    #[test]
    fn a_lost_history_never_hastens_a_scale_down() {
        assert_eq!(sizes(Value::Null, 10, None, [(0, 2), (299, 2), (300, 2)]), [10, 10, 2]);
        let behavior = json!({"scaleUp": rules(0, "Min"), "scaleDown": rules(0, "Min")});
        assert_eq!(sizes(behavior.clone(), 10, Some(-20), [(0, 2), (40, 2), (41, 2)]), [10, 10, 8]);
        assert_eq!(sizes(behavior, 10, Some(-20), [(0, 20)]), [12]);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_scale_down_goes_below_a_recommendation_in_the_window_however_often_the_history_is_lost(
            passes in prop::collection::vec((0_u32..40, prop::bool::weighted(0.2)), 1..40),
            has_behavior: bool,
        ) {
            let behavior = has_behavior.then(|| json!({"scaleUp": rules(0, "Max"), "scaleDown": rules(60, "Max")}));
            let spec = serde_json::from_value(json!({"minReplicas": 2, "maxReplicas": 30, "behavior": behavior})).unwrap();
            let (mut size, mut history) = (10, History::begin(10, None, second(0)));
            for (pass, &(recommended, is_lost)) in passes.iter().enumerate() {
                let now = second(15 * pass as i64);
                if is_lost {
                    history = History::begin(size, history.last_change(), now);
                }
                let next = history.step(&spec, seconds(60), size, recommended, now).replicas;
                let highest = passes[pass.saturating_sub(3)..=pass].iter().map(|it| it.0).max().unwrap();
                prop_assert!((2..=30).contains(&next) && next >= highest.min(size));
                history.note_change(std::mem::replace(&mut size, next), next, now);
            }
        }
    }
}
