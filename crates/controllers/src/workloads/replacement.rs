//! Slows the replacement of pods that keep ending as soon as they are made, as when a kubelet rejects each one.
//!
//! Stock has only its limit of 20 requests a second for that. Here each replica has a back-off of its own, which a pod
//! inherits from the one that it replaces. So a pod that has run for a while is replaced at once, however the others
//! fare. Losing this state only makes a retry come sooner.

use std::{sync::Arc, time::Duration};

use shoal_runtime::{Text, Uid, kinds::Pod};
use shoal_seams::{HashMap, Instant};

/// The least time from a short-lived pod's creation to its replacement's. It doubles with each in a row.
const FIRST_WAIT: Duration = Duration::from_millis(100);

/// Nothing tells when the cause has gone, so this is also the longest that a recovery is held up.
const MAX_WAIT: Duration = Duration::from_secs(30);

/// A pod that finishes sooner was short-lived. It exceeds the longest wait, so that slow failures still count as
/// consecutive.
const SHORT_LIFE: Duration = Duration::from_secs(60);

/// A pod that is deleted or released sooner than this counts as short-lived too, as when it is evicted from a tainted
/// node. It may also have been deleted by a test that times replacements, so this also caps the wait after it.
const MIN_STAY: Duration = Duration::from_secs(1);

/// Stock's rate limit, which a large workload would exceed even at the longest wait.
const PACE: Duration = Duration::from_millis(50);

/// What has become of one workload's recent pods. A *place* is what a replacement shares with its predecessor: see
/// [`Workload::place_of`](super::Workload::place_of).
#[derive(Default)]
pub(super) struct ReplacementBackoff {
    young: HashMap<Uid, Replica>,
    vacancies: HashMap<Text, Vec<PendingReplacement>>,
}

struct Replica {
    place: Text,
    created: Instant,
    /// How many short-lived pods came just before it.
    failures: u32,
}

/// The replacement of a short-lived pod, which is waiting for its back-off.
struct PendingReplacement {
    failures: u32,
    opens: Instant,
}

impl ReplacementBackoff {
    pub fn record_creation(&mut self, pod: Uid, place: Text, now: Instant) {
        let predecessor = self.vacancies.get_mut(&place).and_then(|vacancies| {
            let open = vacancies.iter().position(|vacancy| vacancy.opens <= now)?;
            Some(vacancies.swap_remove(open))
        });
        self.young.insert(pod, Replica { place, created: now, failures: predecessor.map_or(0, |it| it.failures) });
    }

    /// Finds the recent pods that have ended. `pods` gives all that the workload controls.
    pub fn observe(&mut self, pods: impl FnOnce() -> Vec<Arc<Pod>>, now: Instant) {
        self.young.retain(|_, replica| now < replica.created + SHORT_LIFE);
        self.vacancies.retain(|_, vacancies| {
            vacancies.retain(|vacancy| now < vacancy.opens + SHORT_LIFE);
            !vacancies.is_empty()
        });
        if self.young.is_empty() {
            return self.young.shrink_to_fit();
        }
        let pods = pods();
        let staying: HashMap<_, _> =
            pods.iter().filter(|pod| !pod.meta.is_terminating()).map(|pod| (&pod.meta.uid, pod)).collect();
        let mut waiting = self.vacancies.values().map(Vec::len).sum::<usize>() as u32;
        for (uid, replica) in self.young.extract_if(|uid, _| staying.get(uid).is_none_or(|pod| pod.is_finished())) {
            let longest = match staying.get(&uid) {
                Some(_) => MAX_WAIT,
                None if now < replica.created + MIN_STAY => MIN_STAY,
                None => continue,
            };
            let wait = FIRST_WAIT.saturating_mul(2_u32.saturating_pow(replica.failures)).min(longest);
            let opens = replica.created + wait.max(PACE * waiting);
            let vacancy = PendingReplacement { failures: replica.failures.saturating_add(1), opens };
            self.vacancies.entry(replica.place).or_default().push(vacancy);
            waiting += 1;
        }
    }

    /// How long each of the pods that are missing in `place` must still wait, if it must.
    pub fn waits(&self, place: &str, now: Instant) -> impl Iterator<Item = Duration> {
        let vacancies = self.vacancies.get(place).into_iter().flatten();
        vacancies.filter(move |vacancy| now < vacancy.opens).map(move |vacancy| vacancy.opens - now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workloads::testing::pod_in_state;

    /// Creates pods one after another, each as soon as it may be. Each lives so many milliseconds and is then in this
    /// state. Returns the wait after each, in milliseconds.
    fn waits(lives: &[(u64, &str)]) -> Vec<u128> {
        let (mut backoff, mut now) = (ReplacementBackoff::default(), Instant::now());
        let live = |&(life, state): &(u64, &str)| {
            backoff.record_creation(Uid::default(), "a".into(), now);
            now += Duration::from_millis(life);
            backoff.observe(|| vec![Arc::new(pod_in_state("web", state))], now);
            assert_eq!(backoff.waits("b", now).count(), 0);
            let wait = backoff.waits("a", now).sum::<Duration>();
            now += wait;
            wait.as_millis()
        };
        lives.iter().map(live).collect()
    }

    #[test]
    fn the_wait_doubles_while_pods_fail_and_ends_with_one_that_lasts() {
        assert_eq!(waits(&[(0, "new!"); 11]), [100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 30_000, 30_000]);
        assert_eq!(waits(&[(0, "new!"), (150, "new!"), (60_000, "new!"), (0, "new!")]), [100, 50, 0, 100]);
        assert_eq!(waits(&[(0, "new")]), [0]);
    }

    #[test]
    fn a_deleted_pod_counts_only_if_it_went_at_once() {
        assert_eq!(waits(&[(0, "new!~"); 6]), [100, 200, 400, 800, 1000, 1000]);
        assert_eq!(waits(&[(0, "new~"), (1000, "new~"), (0, "new~")]), [100, 0, 100]);
    }

    #[test]
    fn many_replicas_are_replaced_no_faster_than_under_stock() {
        let (mut backoff, now) = (ReplacementBackoff::default(), Instant::now());
        (0..1000).for_each(|pod| backoff.record_creation(pod.to_string().as_str().into(), Text::default(), now));
        backoff.observe(Vec::new, now);
        assert_eq!([0, 10].map(|seconds| backoff.waits("", now + Duration::from_secs(seconds)).count()), [1000, 799]);
    }
}
