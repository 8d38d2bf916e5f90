//! How many replicas would bring a metric to its target. Amounts are in thousandths, and round as stock's do.

use std::sync::Arc;

use jiff::Timestamp;
use shoal_runtime::{
    Text, Truth,
    kinds::{
        Phase, Pod, Quantity, Stage,
        autoscaler::{Behavior, ScalingRules},
    },
};
use shoal_seams::HashMap;

use super::sources::{Sample, Samples};
use crate::{
    policy::pod_resources::{
        ResizeBasis, ResourceField, {self},
    },
    settings::PolicySettings,
};

const NO_PODS: &str = "no pods returned by selector while calculating replica count";

/// How far the ratio of a metric to its target may be from 1 without a change.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tolerance {
    down: f64,
    up: f64,
}

impl Tolerance {
    pub(super) fn of(behavior: Option<&Behavior>, default: f64) -> Self {
        let of = |rules: Option<&ScalingRules>| rules.and_then(|it| it.tolerance).map_or(default, Quantity::to_f64);
        Self { down: of(behavior.map(|it| &it.scale_down)), up: of(behavior.map(|it| &it.scale_up)) }
    }

    fn covers(self, ratio: f64) -> bool {
        (1.0 - self.down..=1.0 + self.up).contains(&ratio)
    }
}

/// What each pod's value should be on average.
#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    Average(i64),
    /// A share of what one container requests, or with an empty name the pod.
    Utilization {
        percent: i32,
        resource: &'a str,
        container: &'a str,
    },
}

/// What the pods that count are using.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Usage {
    pub average: i64,
    pub percent: Option<i32>,
}

/// A target's pods, sorted by whether their samples can be believed, as by upstream's `groupPods`.
pub(super) struct GroupedPods<'a> {
    pods: &'a [Arc<Pod>],
    /// It may have pods that the cache does not.
    values: HashMap<Text, i64>,
    ready: usize,
    unready: Vec<&'a Text>,
    missing: Vec<&'a Text>,
}

impl<'a> GroupedPods<'a> {
    /// With `warm_up`, a sample that may come from a pod's start is set aside.
    pub(super) fn new(pods: &'a [Arc<Pod>], samples: Samples, warm_up: Option<(&PolicySettings, Timestamp)>) -> Self {
        let values = samples.iter().map(|(pod, sample)| (pod.clone(), sample.value)).collect();
        let mut grouped = Self { pods, values, ready: 0, unready: Vec::new(), missing: Vec::new() };
        for pod in pods {
            let name = &pod.meta.name;
            let is_starting = |sample| warm_up.is_some_and(|(settings, now)| is_starting(pod, sample, settings, now));
            if pod.meta.is_terminating() || pod.is_finished() {
                grouped.values.remove(name);
            } else if pod.phase == Phase::Pending || samples.get(name).is_some_and(is_starting) {
                grouped.values.remove(name);
                grouped.unready.push(name);
            } else if samples.contains_key(name) {
                grouped.ready += 1;
            } else {
                grouped.missing.push(name);
            }
        }
        grouped
    }

    /// Pods that gave no usable sample are assumed to be on the side that damps the change.
    pub(super) fn replicas(&self, target: Target, current: u32, tolerance: Tolerance) -> Result<(u32, Usage), String> {
        if self.pods.is_empty() {
            return Err(NO_PODS.to_owned());
        } else if self.values.is_empty() {
            return Err("did not receive metrics for targeted pods (pods might be unready)".to_owned());
        }
        let requests = self.requests(target)?;
        let (ratio, usage) = measure(&self.values, &requests, target)?;
        if self.missing.is_empty() && (self.unready.is_empty() || ratio <= 1.0) {
            return Ok((if tolerance.covers(ratio) { current } else { times(ratio, self.ready) }, usage));
        }

        let mut assumed = self.values.clone();
        if ratio > 1.0 {
            assumed.extend(self.missing.iter().chain(&self.unready).map(|&pod| (pod.clone(), 0)));
        } else if ratio < 1.0 {
            let busy = |pod| match target {
                Target::Average(value) => value,
                Target::Utilization { percent, .. } => {
                    requests.get(pod).map_or(0, |request| request.saturating_mul(percent.max(100).into()) / 100)
                }
            };
            assumed.extend(self.missing.iter().map(|&pod| (pod.clone(), busy(pod))));
        }
        let (damped, _) = measure(&assumed, &requests, target)?;
        let replicas = times(damped, assumed.len());
        let reverses = if damped > 1.0 { ratio < 1.0 || replicas < current } else { ratio > 1.0 || replicas > current };
        Ok((if reverses || tolerance.covers(damped) { current } else { replicas }, usage))
    }

    fn requests(&self, target: Target) -> Result<HashMap<&'a Text, i64>, String> {
        let Target::Utilization { resource, container, .. } = target else { return Ok(HashMap::default()) };
        // A finished pod may stay for ever, with the containers and requests of an old template.
        let mut pods: Vec<_> = self.pods.iter().filter(|pod| !pod.is_finished()).collect();
        // A failure must name the same pod each time, or each pass would write a new status.
        pods.sort_unstable_by_key(|pod| &pod.meta.name);
        pods.into_iter().map(|pod| Ok((&pod.meta.name, request(pod, resource, container)?))).collect()
    }
}

fn is_starting(pod: &Pod, sample: &Sample, settings: &PolicySettings, now: Timestamp) -> bool {
    let (Some(ready), Some(start)) = (pod.condition("Ready"), pod.start_time) else { return true };
    let (is_unready, changed) = (ready.status == Truth::False, ready.since.unwrap_or_default());
    let after_start = |delay| start.checked_add(delay).unwrap_or(Timestamp::MAX);
    if now < after_start(settings.horizontal_pod_autoscaler_cpu_initialization_period) {
        is_unready || sample.since < changed
    } else {
        is_unready && changed < after_start(settings.horizontal_pod_autoscaler_initial_readiness_delay)
    }
}

fn request(pod: &Pod, resource: &str, container: &str) -> Result<i64, String> {
    let (name, demands) = (&pod.meta.name, &pod.demands);
    if container.is_empty() && !demands.pod.requests.is_empty() {
        // The samples are of containers, so they lack the overhead too.
        let request = pod_resources::without_overhead(demands, ResourceField::Request, resource, ResizeBasis::Wanted);
        return request
            .map(Quantity::milli)
            .ok_or_else(|| format!("missing pod-level request for {resource} in Pod {name}"));
    }
    let at = |stage| demands.containers.iter().filter(move |it| it.stage == stage);
    let mut counted = at(Stage::Regular)
        .chain(at(Stage::Sidecar))
        .filter(|it| container.is_empty() || it.name == container)
        .peekable();
    if counted.peek().is_none() {
        return Err(format!("container {container} not found in Pod {name}"));
    }
    counted.try_fold(0_i64, |sum, it| match pod_resources::amount(&it.wanted.requests, resource) {
        Some(request) => Ok(sum.saturating_add(request.milli())),
        None => Err(format!("missing request for {resource} in container {} of Pod {name}", it.name)),
    })
}

/// The ratio of the values to the target, and what they come to.
fn measure(
    values: &HashMap<Text, i64>,
    requests: &HashMap<&Text, i64>,
    target: Target,
) -> Result<(f64, Usage), String> {
    let (mut total, mut requested, mut count) = (0_i128, 0_i128, 0_i128);
    for (pod, &value) in values {
        let request = if matches!(target, Target::Average(_)) { Some(&0) } else { requests.get(pod) };
        if let Some(&request) = request {
            (total, requested, count) = (total + i128::from(value), requested + i128::from(request), count + 1);
        }
    }
    let average = (total / count.max(1)) as i64;
    match target {
        Target::Average(target) => Ok((average as f64 / target as f64, Usage { average, percent: None })),
        Target::Utilization { .. } if requested == 0 => Err("no metrics returned matched known pods".to_owned()),
        Target::Utilization { percent: target, .. } => {
            let percent = (total * 100 / requested).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
            Ok((f64::from(percent) / f64::from(target), Usage { average, percent: Some(percent) }))
        }
    }
}

/// For a value that falls as ready pods are added, and is at `ratio` times its target.
pub(super) fn for_ratio(ratio: f64, current: u32, pods: &[Arc<Pod>], tolerance: Tolerance) -> Result<u32, String> {
    if current == 0 {
        Ok(times(ratio, 1))
    } else if tolerance.covers(ratio) {
        Ok(current)
    } else if pods.is_empty() {
        Err(format!("unable to calculate ready pods: {NO_PODS}"))
    } else {
        Ok(times(ratio, pods.iter().filter(|pod| pod.phase == Phase::Running && pod.is_ready()).count()))
    }
}

/// For a value that replicas share, `target` to each.
///
/// It is held against the `current` replicas that the target should have. Stock goes by those that exist, and so takes
/// a rollout's surge for a size to keep.
pub(super) fn for_share(value: i64, target: i64, current: u32, tolerance: Tolerance) -> u32 {
    let needed = value as f64 / target as f64;
    if tolerance.covers(needed / f64::from(current)) { current } else { times(needed, 1) }
}

/// The cast saturates, so no value of a metric can wrap around.
fn times(ratio: f64, pods: usize) -> u32 {
    (ratio * pods as f64).ceil() as u32
}

#[cfg(test)]
mod tests {
    use shoal_runtime::{
        Condition, Meta,
        kinds::{ContainerDemands, Demands, Requirements},
    };

    use super::*;
    use crate::Settings;

    const TOLERANCE: Tolerance = Tolerance { down: 0.1, up: 0.1 };

    fn second(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// It requests one CPU, started at 0, and last changed its readiness at `since`.
    fn pod(name: usize, ready: bool, since: i64) -> Pod {
        let wanted = Requirements { requests: [("cpu", "1")].into(), ..Requirements::default() };
        let demands =
            Demands { containers: vec![ContainerDemands { wanted, ..Default::default() }], ..Default::default() };
        let since = Some(second(since));
        Pod {
            meta: Meta { name: name.to_string().into(), ..Meta::default() },
            phase: Phase::Running,
            start_time: Some(second(0)),
            conditions: vec![Condition { name: "Ready".into(), status: ready.into(), since, ..Condition::default() }],
            demands: Arc::new(demands),
            ..Pod::default()
        }
    }

    /// Each word is a pod: its use in thousandths, `?` if it has no sample, `~` if it is pending, `x` if it has
    /// failed, `.` if it has succeeded.
    fn replicas(pods: &str, percent: i32) -> Result<u32, String> {
        let mut samples = Samples::default();
        let pod = |(name, word): (usize, &str)| {
            let phase = [("~", Phase::Pending), ("x", Phase::Failed), (".", Phase::Succeeded)]
                .into_iter()
                .find(|(sign, _)| *sign == word);
            if word != "?" && word != "." {
                samples
                    .insert(name.to_string().into(), Sample { value: word.parse().unwrap_or(9999), since: second(9) });
            }
            Arc::new(Pod { phase: phase.map_or(Phase::Running, |(_, phase)| phase), ..pod(name, true, 0) })
        };
        let pods: Vec<_> = pods.split_whitespace().enumerate().map(pod).collect();
        let target = Target::Utilization { percent, resource: "cpu", container: "" };
        Ok(GroupedPods::new(&pods, samples, None).replicas(target, pods.len() as u32, TOLERANCE)?.0)
    }

    #[test]
    fn pods_without_a_sample_damp_a_change() {
        for (pods, percent, expected) in [
            ("1000 1000", 50, 4),
            ("550 550", 50, 2),
            ("560 560", 50, 3),
            ("100 100 100 100", 50, 1),
            ("100 100 100 ?", 50, 3),
            ("100 100 100 ~", 50, 1),
            ("100 100 100 x", 50, 1),
            ("100 100 100 100 100 ?", 300, 2),
            ("2000 2000 ? ~", 50, 8),
            ("700 700 ? ~", 50, 4),
            ("400 ? ?", 50, 3),
            ("1000 . . .", 50, 2),
            ("100 100 100 .", 50, 1),
        ] {
            assert_eq!(replicas(pods, percent), Ok(expected), "{pods}");
        }
        assert!(replicas("~ ? x", 50).unwrap_err().contains("pods might be unready"));
        assert_eq!(replicas("", 50), Err(NO_PODS.to_owned()));
    }

    #[test]
    fn overhead_is_no_part_of_a_pod_level_request() {
        let wanted = Requirements { requests: [("cpu", "2")].into(), ..Requirements::default() };
        let demands = Demands { pod: wanted, overhead: [("cpu", "250m")].into(), ..Demands::default() };
        assert_eq!(request(&Pod { demands: Arc::new(demands), ..Pod::default() }, "cpu", ""), Ok(2000));
    }

    #[test]
    fn cpu_use_from_a_pods_start_is_set_aside() {
        let starting = |ready, changed, sampled, now| {
            let sample = Sample { value: 0, since: second(sampled) };
            is_starting(&pod(0, ready, changed), &sample, &Settings::default().policy, second(now))
        };
        assert_eq!([starting(true, 20, 19, 60), starting(false, 40, 50, 60), starting(false, 29, 0, 300)], [true; 3]);
        assert_eq!(
            [starting(true, 20, 20, 60), starting(true, 290, 280, 300), starting(false, 30, 0, 300)],
            [false; 3]
        );
    }

    #[test]
    fn a_shared_value_within_the_tolerance_keeps_the_size() {
        assert_eq!([89, 91, 100, 109, 111].map(|value| for_share(value, 10, 10, TOLERANCE)), [9, 10, 10, 10, 12]);
    }

    #[test]
    fn a_pod_without_the_container_has_no_request() {
        assert_eq!(request(&pod(7, true, 0), "cpu", "proxy"), Err("container proxy not found in Pod 7".to_owned()));
    }

    #[test]
    fn absurd_values_saturate() {
        assert_eq!(for_share(i64::MAX, 1, 0, TOLERANCE), u32::MAX);
        assert_eq!(for_share(-5, 1, 1, TOLERANCE), 0);
        assert_eq!(for_ratio(2.5, 0, &[], TOLERANCE), Ok(3));
        assert!(replicas(&format!("{0} {0}", i64::MAX), 1).unwrap() > 1_000_000);
    }
}
