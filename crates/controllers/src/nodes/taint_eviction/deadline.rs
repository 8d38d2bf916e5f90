//! When a pod must leave its Node. It follows from times stored in the two, so every worker finds the same, except for
//! the grace period on a failed Node.

use std::time::Duration;

use jiff::Timestamp;
use shoal_runtime::{
    Text, Truth,
    kinds::{Node, Operators, Pod, Taint},
};

use crate::nodes::eviction::{expiry, is_for_failure};

/// The taints that pods must leave for. One of failure does not count on a Node that has recovered, however long it
/// takes to be lifted.
pub(super) fn evicting_taints(node: &Node) -> impl Iterator<Item = &Taint> {
    node.taints.iter().filter(|taint| taint.evicts() && !(is_for_failure(taint) && node.is_ready()))
}

/// What the flags say about tolerations.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub operators: Operators,
    /// A toleration may have run out while the control plane was down, and no kubelet could report. So one for a failed
    /// Node goes on for this long after the count begins, or for its own length if that is less.
    pub grace: Duration,
}

/// The time left to a pod whose toleration has `tolerationSeconds`.
#[derive(Debug, PartialEq)]
pub(super) struct Countdown {
    pub deadline: Timestamp,
    /// When this worker began to count.
    began: Timestamp,
    /// The date that was taken for each taint that is tolerated for a while, by its key.
    dates: Vec<(Text, Timestamp)>,
}

impl Countdown {
    /// `earlier` and then `now` supply the date of a taint that has none, or one in the future.
    pub fn of(pod: &Pod, node: &Node, earlier: Option<&Self>, rules: Rules, now: Timestamp) -> Option<Self> {
        let Rules { operators, grace } = rules;
        let began = earlier.map_or(now, |earlier| earlier.began);
        let (mut deadlines, mut dates) = (Vec::new(), Vec::new());
        for taint in evicting_taints(node) {
            let Some(seconds) = toleration_seconds(pod, taint, operators) else { continue };
            let remembered = || earlier?.date_of(taint);
            let date = taint.time_added.filter(|added| *added <= now).or_else(remembered).unwrap_or(now);
            let later = [arrival(pod), swap_time(pod, node, taint, seconds, operators)].into_iter().flatten();
            let mut deadline = expiry(later.fold(date, Timestamp::max), seconds);
            if seconds > 0 && is_for_failure(taint) {
                let grace = grace.min(Duration::from_secs(seconds.unsigned_abs()));
                deadline = deadline.max(began.checked_add(grace).unwrap_or(Timestamp::MAX));
            }
            deadlines.push(deadline);
            dates.extend((seconds > 0).then(|| (taint.key.clone(), date)));
        }
        Some(Self { deadline: deadlines.into_iter().min()?, began, dates })
    }

    /// The Node's taints with this countdown's dates filled in, if it has had to make one up since `earlier`.
    pub fn dated_taints(&self, node: &Node, earlier: Option<&Self>) -> Option<Vec<Taint>> {
        let is_new = |taint: &Taint| earlier.is_none_or(|earlier| earlier.date_of(taint).is_none());
        let dated = |taint: &Taint| Taint {
            time_added: taint.time_added.or_else(|| self.date_of(taint).filter(|_| is_new(taint))),
            ..taint.clone()
        };
        Some(node.taints.iter().map(dated).collect()).filter(|taints| *taints != node.taints)
    }

    fn date_of(&self, taint: &Taint) -> Option<Timestamp> {
        self.dates.iter().find(|(key, _)| taint.evicts() && *key == taint.key).map(|&(_, date)| date)
    }
}

/// For how many seconds the pod tolerates the taint; `None` is for ever. As in stock, the first toleration to match
/// counts.
fn toleration_seconds(pod: &Pod, taint: &Taint, operators: Operators) -> Option<i64> {
    let toleration = pod.eviction_tolerations.iter().find(|toleration| toleration.tolerates_by(operators, taint));
    toleration.map_or(Some(0), |toleration| toleration.toleration_seconds)
}

fn arrival(pod: &Pod) -> Option<Timestamp> {
    let scheduled = pod.condition("PodScheduled").filter(|scheduled| scheduled.status == Truth::True);
    scheduled.and_then(|scheduled| scheduled.since).max(pod.meta.creation_timestamp)
}

/// The not-ready and unreachable taints hand their date on to each other, so that a flapping node is emptied too. Time
/// spent under the other one must not count for a pod that tolerates that one longer.
fn swap_time(pod: &Pod, node: &Node, taint: &Taint, seconds: i64, operators: Operators) -> Option<Timestamp> {
    let other = match taint.key.as_str() {
        Taint::NOT_READY => Taint::UNREACHABLE,
        Taint::UNREACHABLE => Taint::NOT_READY,
        _ => return None,
    };
    let other = Taint { key: Text::new_static(other), ..taint.clone() };
    node.condition("Ready")?
        .since
        .filter(|_| toleration_seconds(pod, &other, operators).is_none_or(|longer| longer > seconds))
}

#[cfg(test)]
mod tests {
    use shoal_runtime::kinds::Toleration;

    use super::*;
    use crate::nodes::testing::{node, second, taint};

    const NOW: i64 = 1000;
    const RULES: Rules = Rules { operators: Operators::Basic, grace: Duration::from_secs(50) };

    fn pod(tolerations: &[(&str, Option<i64>)]) -> Pod {
        let toleration = |&(key, toleration_seconds): &(&str, Option<i64>)| Toleration {
            key: key.into(),
            operator: "Exists".into(),
            toleration_seconds,
            ..Toleration::default()
        };
        Pod { eviction_tolerations: tolerations.iter().map(toleration).collect(), ..Pod::default() }
    }

    fn tainted(taints: &[(&str, Option<i64>)]) -> Node {
        let taints = taints.iter().map(|&(key, added)| taint(key, "NoExecute", added)).collect();
        Node { taints, ..node("a", Truth::Unknown) }
    }

    fn deadline(pod: &Pod, node: &Node) -> Option<Timestamp> {
        Countdown::of(pod, node, None, Rules { grace: Duration::ZERO, ..RULES }, second(NOW))
            .map(|countdown| countdown.deadline)
    }

    #[test]
    fn each_taint_counts_from_its_own_date_and_the_first_to_run_out_decides() {
        let node = tainted(&[("a", Some(100)), ("b", Some(500))]);
        assert_eq!(deadline(&pod(&[("a", Some(600)), ("b", Some(60))]), &node), Some(second(561)));
        assert_eq!(deadline(&pod(&[("a", None), ("b", Some(60)), ("b", None)]), &node), Some(second(561)));
        assert_eq!(deadline(&pod(&[("", None), ("b", Some(60))]), &node), None);
        assert_eq!(deadline(&pod(&[("a", None)]), &node), Some(Timestamp::MIN));
        assert_eq!(deadline(&pod(&[("", Some(-5))]), &node), Some(Timestamp::MIN));
        assert_eq!(deadline(&pod(&[("", Some(i64::MAX))]), &node), Some(Timestamp::MAX));
        assert_eq!(deadline(&pod(&[]), &Node { taints: vec![taint("a", "NoSchedule", None)], ..node }), None);
    }

    #[test]
    fn a_comparison_counts_only_where_it_is_turned_on() {
        let mut node = tainted(&[("sla", Some(100))]);
        node.taints[0].value = "990".into();
        let toleration = Toleration {
            operator: "Gt".into(),
            value: "950".into(),
            toleration_seconds: Some(60),
            ..Toleration::default()
        };
        let pod = Pod { eviction_tolerations: [toleration].into(), ..Pod::default() };
        let deadline =
            |operators| Countdown::of(&pod, &node, None, Rules { operators, ..RULES }, second(NOW)).unwrap().deadline;
        assert_eq!([Operators::WithComparisons, Operators::Basic].map(deadline), [second(161), Timestamp::MIN]);
    }

    #[test]
    fn a_pod_that_came_after_the_taint_gets_all_of_its_time() {
        let mut pod = pod(&[("a", Some(60))]);
        pod.meta.creation_timestamp = Some(second(900));
        assert_eq!(deadline(&pod, &tainted(&[("a", Some(100))])), Some(second(961)));
    }

    #[test]
    fn a_swap_of_taints_restarts_only_a_shorter_toleration() {
        let mut node = tainted(&[(Taint::UNREACHABLE, Some(800))]);
        node.conditions[0].since = Some(second(900));
        let bearing = |not_ready| pod(&[(Taint::NOT_READY, not_ready), (Taint::UNREACHABLE, Some(300))]);
        assert_eq!(deadline(&bearing(Some(300)), &node), Some(second(1101)));
        assert_eq!(deadline(&bearing(None), &node), Some(second(1201)));
    }

    #[test]
    fn a_missing_date_is_written_once_and_then_serves_a_successor() {
        let (pod, undated) = (pod(&[("a", Some(60)), ("b", None)]), tainted(&[("a", None), ("b", None)]));
        let first = Countdown::of(&pod, &undated, None, RULES, second(NOW)).unwrap();
        let dated = tainted(&[("a", Some(NOW)), ("b", None)]);
        assert_eq!(first.dated_taints(&undated, None).as_ref(), Some(&dated.taints));
        assert_eq!(Countdown::of(&pod, &dated, None, RULES, second(NOW + 30)).unwrap().deadline, first.deadline);

        let stripped = Countdown::of(&pod, &undated, Some(&first), RULES, second(NOW + 30)).unwrap();
        assert_eq!((stripped.deadline, stripped.dated_taints(&undated, Some(&first))), (first.deadline, None));
    }

    #[test]
    fn a_date_in_the_future_puts_nothing_off() {
        assert_eq!(deadline(&pod(&[("a", Some(60))]), &tainted(&[("a", Some(NOW * 9))])), Some(second(NOW + 61)));
    }

    #[test]
    fn an_overdue_pod_waits_for_its_kubelet_to_report() {
        let count = |key, seconds, earlier: Option<&Countdown>, now| {
            let node = tainted(&[(key, Some(100))]);
            Countdown::of(&pod(&[("", Some(seconds))]), &node, earlier, RULES, second(now)).unwrap()
        };
        let first = count(Taint::UNREACHABLE, 300, None, NOW);
        assert_eq!(first.deadline, second(NOW + 50));
        assert_eq!(count(Taint::UNREACHABLE, 300, Some(&first), NOW + 40).deadline, first.deadline);
        assert_eq!(count(Taint::NOT_READY, 5, None, NOW).deadline, second(NOW + 5));
        assert_eq!(count(Taint::NOT_READY, 0, None, NOW).deadline, Timestamp::MIN);
        assert_eq!(count("drain", 300, None, NOW).deadline, second(401));
    }

    #[test]
    fn a_recovered_node_keeps_its_pods_before_its_taint_is_lifted() {
        let recovered = |key| Node { taints: tainted(&[(key, Some(100))]).taints, ..node("a", Truth::True) };
        assert_eq!(deadline(&pod(&[]), &recovered(Taint::UNREACHABLE)), None);
        assert_eq!(deadline(&pod(&[]), &recovered("drain")), Some(Timestamp::MIN));
    }
}
