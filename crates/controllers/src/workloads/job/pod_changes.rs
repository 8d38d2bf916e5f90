//! Which pods a running Job lacks, and which it has too many of.

use std::cmp::Reverse;

use jiff::Timestamp;
use shoal_runtime::kinds::{Container, Phase, Pod};
use shoal_seams::HashSet;

use super::{
    backoff::retry_time,
    indexed::{Assignment, FailureCounts, index_of},
    state::{SyncState, end_time},
};

/// Stock's bound on one reconcile, after which the status is brought up to date.
pub(super) const BATCH: usize = 500;

#[derive(Debug, Default)]
pub(super) struct PodChanges<'a> {
    /// To be deleted, without counting as failures.
    pub surplus: Vec<&'a Pod>,
    /// One entry for each pod to create.
    pub to_create: Vec<Option<Assignment>>,
    /// When a back-off ends that holds a pod back.
    pub retry_at: Option<Timestamp>,
}

impl<'a> PodChanges<'a> {
    /// `backoff` is when the Job as a whole may create pods again.
    pub fn new(state: &SyncState<'a>, backoff: Option<Timestamp>, now: Timestamp) -> Self {
        let (job, wanted) = (state.job, wanted(state));
        let surplus = surplus(state, wanted);
        let leaving = if job.waits_for_terminating_pods() { &state.terminating[..] } else { &[] };
        let lacking = wanted.saturating_sub(state.active.len() + leaving.len()).min(BATCH);
        if !surplus.is_empty() || lacking == 0 {
            return Self { surplus, ..Self::default() };
        }
        let is_per_index = job.spec.backoff_limit_per_index.is_some();
        if let Some(time) = backoff.filter(|&time| time > now && !is_per_index) {
            return Self { retry_at: Some(time), ..Self::default() };
        }
        let Some(count) = job.index_count() else { return Self { to_create: vec![None; lacking], ..Self::default() } };

        let occupied = state.active.iter().chain(leaving).filter_map(|pod| index_of(job, pod));
        let taken = state.completed_indexes.union(&state.failed_indexes).with(occupied);
        let mut pod_changes = Self::default();
        for index in taken.missing(count).take(lacking) {
            let predecessor = state.awaiting_replacement.get(&index);
            let failures = predecessor.map(|pod| FailureCounts::including(job, pod)).unwrap_or_default();
            match predecessor.map(|pod| retry_time(failures.total(), end_time(pod))).filter(|&time| time > now) {
                Some(time) => pod_changes.retry_at = Some(pod_changes.retry_at.map_or(time, |other| other.min(time))),
                None => {
                    pod_changes.to_create.push(Some(Assignment { index, failures: is_per_index.then_some(failures) }))
                }
            }
        }
        pod_changes
    }
}

fn wanted(state: &SyncState) -> usize {
    let spec = &state.job.spec;
    match spec.completions {
        _ if spec.suspend => 0,
        Some(completions) => completions.saturating_sub(state.succeeded).min(spec.parallelism) as usize,
        // The work queue is empty: the pods finish what they have, and none is replaced.
        None if state.succeeded > 0 => state.active.len(),
        None => spec.parallelism as usize,
    }
}

/// The pods with no index of their own, and then those that have come least far.
fn surplus<'a>(state: &SyncState<'a>, wanted: usize) -> Vec<&'a Pod> {
    let job = state.job;
    let spare = |pods: &[&'a Pod]| -> (Vec<&'a Pod>, Vec<&'a Pod>) {
        let mut seen = HashSet::default();
        pods.iter()
            .partition(|pod| job.index_count().is_some() && !index_of(job, pod).is_some_and(|it| seen.insert(it)))
    };
    if state.active.len() <= wanted && spare(&state.active).0.is_empty() {
        return Vec::new();
    }
    let mut best_first = state.active.clone();
    best_first.sort_by_cached_key(|pod| Reverse(progress(pod)));
    let (mut surplus, rest) = spare(&best_first);
    surplus.extend(rest.into_iter().skip(wanted).rev());
    surplus.truncate(BATCH);
    surplus
}

/// How much would be lost with a pod. This is the order of stock's `ActivePods`, which unlike a ReplicaSet's compares
/// times exactly and ignores deletion costs.
fn progress(pod: &Pod) -> impl Ord + use<> {
    let older = |time: Option<Timestamp>| time.map(Reverse);
    let restarts = |containers: &mut dyn Iterator<Item = &Container>| {
        Reverse(containers.map(|container| container.restart_count).max().unwrap_or(0))
    };
    (
        !pod.node_name.is_empty(),
        (pod.phase == Phase::Running, pod.phase == Phase::Unknown),
        pod.ready_condition().map(|ready| older(ready.since)),
        (restarts(&mut pod.containers.iter()), restarts(&mut pod.sidecars())),
        older(pod.meta.creation_timestamp),
    )
}
