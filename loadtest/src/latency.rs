//! Times the steps of each pod's life, by when this process sees them.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Latencies {
    pub count: usize,
    pub mean_seconds: f64,
    pub median_seconds: f64,
    pub p95_seconds: f64,
    pub p99_seconds: f64,
    pub max_seconds: f64,
}

impl Latencies {
    pub fn of(mut times: Vec<Duration>) -> Self {
        times.sort_unstable();
        let percentile = |percent: usize| {
            times.get((times.len() * percent).div_ceil(100).saturating_sub(1)).map_or(f64::NAN, Duration::as_secs_f64)
        };
        let [median_seconds, p95_seconds, p99_seconds, max_seconds] = [50, 95, 99, 100].map(percentile);
        let mean_seconds = times.iter().sum::<Duration>().as_secs_f64() / times.len() as f64;
        Self { count: times.len(), mean_seconds, median_seconds, p95_seconds, p99_seconds, max_seconds }
    }
}

/// Each latency that is measured, and what it spans.
pub const LATENCIES: [(&str, &str); 5] = [
    ("pod-created", "Request to pod created"),
    ("pod-ready", "Pod created to ready"),
    ("endpoint-published", "Pod ready to endpoint published"),
    ("pod-replaced", "Pod deleted to replaced"),
    ("endpoint-withdrawn", "Pod unready to endpoint withdrawn"),
];

#[derive(Default)]
pub struct Stopwatch(Mutex<Times>);

#[derive(Default)]
struct Times {
    /// When each object was last asked for, by namespace and name.
    requests: HashMap<(String, String), Instant>,
    /// By UID, as is the next. They are kept apart since a slice's watch can be ahead of the pod's.
    pods: HashMap<String, PodTimes>,
    published: HashMap<String, Instant>,
    probes: BTreeMap<&'static str, Vec<Duration>>,
}

struct PodTimes {
    requested: Instant,
    created: Instant,
    ready: Option<Instant>,
}

impl Stopwatch {
    /// Notes that an object is about to be created or changed. Only the pods that bear its name are timed.
    pub fn requesting(&self, namespace: &str, name: &str) {
        self.0.lock().requests.insert((namespace.to_owned(), name.trim_end_matches('-').to_owned()), Instant::now());
    }

    pub fn created(&self, namespace: &str, name: &str, uid: &str) {
        let mut times = self.0.lock();
        // Each controller adds one part to its owner's name.
        let mut owners = std::iter::successors(Some(name), |name| Some(name.rsplit_once('-')?.0));
        if let Some(&requested) = owners.find_map(|it| times.requests.get(&(namespace.to_owned(), it.to_owned()))) {
            times.pods.insert(uid.to_owned(), PodTimes { requested, created: Instant::now(), ready: None });
        }
    }

    pub fn ready(&self, uid: &str) {
        if let Some(pod) = self.0.lock().pods.get_mut(uid) {
            pod.ready.get_or_insert_with(Instant::now);
        }
    }

    pub fn published<'a>(&self, uids: impl Iterator<Item = &'a str>) {
        let (published, now) = (&mut self.0.lock().published, Instant::now());
        for uid in uids {
            if !published.contains_key(uid) {
                published.insert(uid.to_owned(), now);
            }
        }
    }

    /// Records a time that a probe took itself.
    pub fn probed(&self, latency: &'static str, took: Duration) {
        self.0.lock().probes.entry(latency).or_default().push(took);
    }

    /// What was timed since the last call.
    pub fn take(&self) -> BTreeMap<String, Latencies> {
        let Times { pods, published, mut probes, .. } = std::mem::take(&mut *self.0.lock());
        for (uid, PodTimes { requested, created, ready }) in pods {
            let spans = [
                ("pod-created", Some(created - requested)),
                ("pod-ready", ready.map(|ready| ready - created)),
                ("endpoint-published", ready.zip(published.get(&uid)).map(|(ready, &published)| published - ready)),
            ];
            for (latency, span) in spans {
                probes.entry(latency).or_default().extend(span);
            }
        }
        probes.retain(|_, times| !times.is_empty());
        probes.into_iter().map(|(latency, times)| (latency.to_owned(), Latencies::of(times))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_nearest_rank_at_or_above() {
        let latencies = Latencies::of((1..=150).rev().map(Duration::from_secs).collect());
        assert_eq!([latencies.median_seconds, latencies.p99_seconds, latencies.max_seconds], [75.0, 149.0, 150.0]);
    }

    #[test]
    fn only_the_pods_that_were_asked_for_are_timed() {
        let stopwatch = Stopwatch::default();
        stopwatch.requesting("shop", "web");
        stopwatch.published(["1"].into_iter());
        for (namespace, name, uid) in [("shop", "web-5d4-x", "1"), ("shop", "webb-x", "2"), ("other", "web-x", "3")] {
            stopwatch.created(namespace, name, uid);
            stopwatch.ready(uid);
        }
        assert_eq!(stopwatch.take().values().map(|latencies| latencies.count).collect::<Vec<_>>(), [1, 1, 1]);
        assert!(stopwatch.take().is_empty());
    }
}
