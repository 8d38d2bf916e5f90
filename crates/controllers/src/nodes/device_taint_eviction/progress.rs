//! How far a rule's evictions have come, and the words in which its condition says so.

use jiff::Timestamp;
use shoal_runtime::{Text, Truth, Uid};
use shoal_seams::{HashMap, HashSet};

/// Ends the message, after the number of pods.
const EVICTED: &str = "evicted since starting the controller.";

/// How far the eviction of one pod by a rule has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum PodEviction {
    Pending {
        namespace: Text,
        deadline: Timestamp,
    },
    Evicted,
    /// It is going for another reason.
    Deleted,
}

pub(super) type PodEvictions = HashMap<Uid, PodEviction>;

/// What was last seen of a rule's pods. Other workers evict them, so evictions are counted by what has changed.
#[derive(Debug)]
pub(super) struct Progress {
    pod_evictions: PodEvictions,
    evicted: usize,
}

impl Progress {
    /// Carries on from the count in a condition's message, so that a new owner has nothing to rewrite.
    pub(super) fn resume(message: &str, pod_evictions: PodEvictions) -> Self {
        let reported = message.strip_suffix(EVICTED).and_then(|rest| rest.split_whitespace().nth_back(1)?.parse().ok());
        let seen = pod_evictions.values().filter(|pod_eviction| **pod_eviction == PodEviction::Evicted).count();
        Self { evicted: seen.max(reported.unwrap_or(0)), pod_evictions }
    }

    /// A pod that is no longer to be seen, and whose time has come, is taken to have been evicted.
    pub(super) fn advance(&self, pod_evictions: PodEvictions, now: Timestamp) -> Self {
        let was_running = |uid| matches!(self.pod_evictions.get(uid), None | Some(PodEviction::Pending { .. }));
        let seen = pod_evictions
            .iter()
            .filter(|(uid, pod_eviction)| **pod_eviction == PodEviction::Evicted && was_running(*uid))
            .count();
        let missed = (self.pod_evictions.iter())
            .filter(|(uid, pod_eviction)| {
                !pod_evictions.contains_key(*uid)
                    && matches!(pod_eviction, PodEviction::Pending { deadline, .. } if *deadline <= now)
            })
            .count();
        Self { evicted: self.evicted.saturating_add(seen + missed), pod_evictions }
    }

    pub(super) fn next_deadline(&self) -> Option<Timestamp> {
        pending(&self.pod_evictions).map(|(_, deadline)| deadline).min()
    }

    /// The condition of a rule with the effect `NoExecute`.
    pub(super) fn of_eviction(&self) -> EvictionCondition {
        match pending(&self.pod_evictions).count() {
            0 => self.verdict(Truth::False, if self.evicted > 0 { "Completed" } else { "NotStarted" }, ""),
            pods => {
                let (pods, namespaces) = (count(pods, "pod needs", "pods need"), namespaces(&self.pod_evictions));
                self.verdict(Truth::True, "PodsPendingEviction", &format!("{pods} to be evicted in {namespaces}."))
            }
        }
    }

    /// The condition of a rule with the effect `None`.
    pub(super) fn of_dry_run(&self, DryRun { published, allocated, pod_evictions }: &DryRun) -> EvictionCondition {
        let message = format!(
            "{} selected. {} selected. {} would be evicted in {} if the effect was NoExecute. \
             This information will not be updated again. Recreate the DeviceTaintRule to trigger an update.",
            count(*published, "published device", "published devices"),
            count(*allocated, "allocated device", "allocated devices"),
            count(pending(pod_evictions).count(), "pod", "pods"),
            namespaces(pod_evictions),
        );
        self.verdict(Truth::False, "NoEffect", &message)
    }

    pub(super) fn of_other_effect(&self) -> EvictionCondition {
        self.verdict(Truth::False, "OtherEffect", "Eviction only happens for the NoExecute effect.")
    }

    fn verdict(&self, status: Truth, reason: &'static str, message: &str) -> EvictionCondition {
        let message = match self.evicted {
            0 => message.to_owned(),
            pods => format!("{message} {} {EVICTED}", count(pods, "pod", "pods")).trim_start().to_owned(),
        };
        EvictionCondition { status, reason, message }
    }
}

/// What a rule would do if its effect were `NoExecute`.
pub(super) struct DryRun {
    pub published: usize,
    pub allocated: usize,
    pub pod_evictions: PodEvictions,
}

/// What the condition `EvictionInProgress` is to say.
#[derive(Debug)]
pub(super) struct EvictionCondition {
    pub status: Truth,
    pub reason: &'static str,
    pub message: String,
}

fn pending(pod_evictions: &PodEvictions) -> impl Iterator<Item = (&Text, Timestamp)> {
    pod_evictions.values().filter_map(|pod_eviction| match pod_eviction {
        PodEviction::Pending { namespace, deadline } => Some((namespace, *deadline)),
        PodEviction::Evicted | PodEviction::Deleted => None,
    })
}

fn namespaces(pod_evictions: &PodEvictions) -> String {
    let namespaces: HashSet<_> = pending(pod_evictions).map(|(namespace, _)| namespace).collect();
    count(namespaces.len(), "namespace", "different namespaces")
}

fn count(number: usize, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nodes::testing::second;

    fn due(namespace: &str, at: i64) -> PodEviction {
        PodEviction::Pending { namespace: namespace.into(), deadline: second(at) }
    }

    fn pod_evictions<const N: usize>(pod_evictions: [(&str, PodEviction); N]) -> PodEvictions {
        pod_evictions.into_iter().map(|(uid, pod_eviction)| (uid.into(), pod_eviction)).collect()
    }

    #[test]
    fn each_eviction_is_counted_once_whether_or_not_it_is_seen() {
        let all = ["lingers", "goes", "quits", "leaves early"]
            .map(|uid| (uid, due("shop", if uid == "leaves early" { 99 } else { 5 })));
        let first = Progress::resume("", pod_evictions(all));
        let ending = pod_evictions([
            ("lingers", PodEviction::Evicted),
            ("quits", PodEviction::Deleted),
            ("late", PodEviction::Evicted),
        ]);
        let later = first.advance(ending.clone(), second(10));
        let last = later.advance(ending, second(20)).advance(PodEvictions::default(), second(30));
        assert_eq!([first.evicted, later.evicted, last.evicted], [0, 3, 3]);
    }

    #[test]
    fn a_new_owner_says_what_the_last_one_said() {
        for (pod_evictions, reason, message) in [
            (pod_evictions([]), "NotStarted", ""),
            (
                pod_evictions([("a", PodEviction::Evicted)]),
                "Completed",
                "12 pods evicted since starting the controller.",
            ),
            (
                pod_evictions([("a", due("shop", 5))]),
                "PodsPendingEviction",
                "1 pod needs to be evicted in 1 namespace.",
            ),
            (
                pod_evictions([("a", due("shop", 5)), ("b", due("blog", 5))]),
                "PodsPendingEviction",
                "2 pods need to be evicted in 2 different namespaces. 1 pod evicted since starting the controller.",
            ),
        ] {
            let verdict = Progress::resume(message, pod_evictions).of_eviction();
            assert_eq!((verdict.reason, verdict.message.as_str()), (reason, message));
        }
    }
}
