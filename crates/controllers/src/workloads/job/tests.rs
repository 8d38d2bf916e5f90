use jiff::SignedDuration;
use serde_json::{Value, json};
use shoal_runtime::{
    Meta,
    kinds::{Container, Exit, Phase},
};

use super::{backoff::BackoffRecord, indexed::FailureCounts, *};

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_000_000 + second).unwrap()
}

fn job(spec: Value) -> Job {
    serde_json::from_str(&json!({"spec": spec}).to_string()).unwrap()
}

fn running(name: impl ToString, index: Option<u32>) -> Pod {
    let annotation = |index: u32| ("batch.kubernetes.io/job-completion-index", index.to_string());
    let meta = Meta {
        uid: name.to_string().as_str().into(),
        finalizers: vec![FINALIZER.into()],
        annotations: index.map(annotation).into_iter().collect(),
        ..Meta::default()
    };
    Pod { meta, phase: Phase::Running, ..Pod::default() }
}

fn exited(pod: Pod, code: i32, second: i64) -> Pod {
    let container = Container { exit: Some(Exit { code, at: Some(at(second)) }), ..Container::default() };
    Pod { phase: if code == 0 { Phase::Succeeded } else { Phase::Failed }, containers: vec![container], ..pod }
}

fn shared<const N: usize>(pods: [Pod; N]) -> Vec<Arc<Pod>> {
    pods.map(Arc::new).to_vec()
}

/// Pods end and are collected at random, and any write of a reconcile may be its last.
#[test]
fn each_pod_is_counted_once_wherever_a_reconcile_is_cut_short() {
    for seed in 0..300 {
        let mut random = shoal_seams::Rng::with_seed(seed);
        let mode = if random.bool() { "Indexed" } else { "NonIndexed" };
        let mut job = job(json!({"completions": 8, "parallelism": 3, "backoffLimit": 999, "completionMode": mode}));
        let (mut pods, mut created, mut failures) = (Vec::<Arc<Pod>>::new(), 0, 0);
        while !job.is_finished() {
            for pod in pods.iter_mut().filter(|pod| pod.is_active()) {
                if let code @ (0 | 1) = random.i32(0..4) {
                    *pod = Arc::new(exited(Pod::clone(pod), code, 0));
                    failures += code as u32;
                }
            }
            pods.retain(|pod| is_tracked(pod) || random.bool());

            let PodChanges { surplus, to_create, .. } = PodChanges::new(&SyncState::new(&job, &pods), None, at(0));
            assert!(surplus.is_empty(), "seed {seed}");
            for opening in to_create.into_iter().take(random.usize(..4)) {
                created += 1;
                pods.push(Arc::new(running(created, opening.map(|assignment| assignment.index))));
            }
            let state = SyncState::new(&job, &pods);
            let StatusUpdate { status, settled, .. } =
                StatusUpdate::new(&state, FinishedCondition::of(&state, at(0)).as_ref(), Features::default(), at(0));
            let untracked: Vec<_> = settled.iter().filter(|_| random.bool()).map(|pod| pod.meta.uid.clone()).collect();
            if random.bool() {
                job.status = status;
                let pods = pods.iter_mut().filter(|pod| untracked.contains(&pod.meta.uid));
                pods.for_each(|pod| Arc::make_mut(pod).meta.finalizers.clear());
            }
        }
        assert_eq!((job.status.succeeded, job.status.failed, created), (8, failures, 8 + failures), "seed {seed}");
    }
}

#[test]
fn the_status_has_room_for_only_so_many_uids() {
    let job = job(json!({"completions": 900, "parallelism": 900}));
    let pods: Vec<_> = (0..600).map(|name| Arc::new(exited(running(name, None), 0, 0))).collect();
    let StatusUpdate { status, settled, .. } =
        StatusUpdate::new(&SyncState::new(&job, &pods), None, Features::default(), at(0));
    assert_eq!(status.uncounted_terminated_pods.succeeded.len(), 500);
    assert!(settled.iter().map(|pod| &pod.meta.uid).eq(&status.uncounted_terminated_pods.succeeded));
}

#[test]
fn the_back_off_doubles_with_each_failure_since_the_last_success() {
    let job = job(json!({}));
    let after = |backoff_record: BackoffRecord, ends: &[(i32, i64)]| {
        let pod = |&(code, second)| Arc::new(exited(running(second, None), code, second));
        backoff_record.updated(&SyncState::new(&job, &ends.iter().map(pod).collect::<Vec<_>>()))
    };
    let fresh = |ends: &[(i32, i64)]| after(BackoffRecord::default(), ends);
    assert_eq!(fresh(&[(1, 1)]).retry_time(), Some(at(11)));
    assert_eq!(fresh(&[(1, 1), (0, 2), (1, 3), (1, 4)]).retry_time(), Some(at(24)));
    assert_eq!(fresh(&[(1, 1), (0, 2)]).retry_time(), None);
    assert_eq!(after(fresh(&[(1, 1), (1, 2)]), &[(1, 2), (1, 3)]).retry_time(), Some(at(43)), "one is gone");
    assert_eq!(backoff::retry_time(u32::MAX, at(0)), at(0) + SignedDuration::from_mins(10));
}

#[test]
fn an_index_backs_off_alone_and_hands_on_its_failure_count() {
    let job = job(json!({"completions": 2, "parallelism": 2, "completionMode": "Indexed", "backoffLimitPerIndex": 5}));
    let mut failed = exited(running("a", Some(0)), 1, 0);
    failed.meta.annotations.insert("batch.kubernetes.io/job-index-failure-count", "1");
    let pods = shared([failed]);
    let state = SyncState::new(&job, &pods);
    let opening = |index, counted| Some(Assignment { index, failures: Some(FailureCounts { counted, ignored: 0 }) });

    let early = PodChanges::new(&state, None, at(19));
    assert_eq!((early.to_create, early.retry_at), (vec![opening(1, 0)], Some(at(20))));
    assert_eq!(PodChanges::new(&state, Some(at(99)), at(20)).to_create, [opening(0, 2), opening(1, 0)]);
    assert!(StatusUpdate::new(&state, None, Features::default(), at(0)).settled.is_empty());
}

#[test]
fn an_index_is_never_both_completed_and_failed() {
    let mut job = job(json!({"completions": 3, "completionMode": "Indexed", "backoffLimitPerIndex": 0}));
    job.status.failed_indexes = Some("0".into());
    let pods = shared(
        [("a", 0, 0), ("b", 1, 0), ("c", 1, 1)].map(|(name, index, code)| exited(running(name, Some(index)), code, 0)),
    );
    let status = StatusUpdate::new(&SyncState::new(&job, &pods), None, Features::default(), at(0)).status;
    assert_eq!((status.completed_indexes.as_str(), status.failed_indexes.as_deref()), ("1", Some("0")));
}

#[test]
fn the_surplus_is_the_pods_without_an_index_and_then_the_least_advanced() {
    let job = job(json!({"completions": 3, "parallelism": 2, "completionMode": "Indexed"}));
    let pending = |name, index| Pod { phase: Phase::Pending, ..running(name, Some(index)) };
    let pods = shared([
        pending("twin", 0),
        running("a", Some(0)),
        pending("late", 1),
        running("b", Some(2)),
        pending("out", 3),
    ]);
    let surplus = PodChanges::new(&SyncState::new(&job, &pods), None, at(0)).surplus;
    assert_eq!(surplus.iter().map(|pod| pod.meta.uid.as_str()).collect::<Vec<_>>(), ["twin", "out", "late"]);
}

#[test]
fn a_success_rule_needs_its_count_among_its_indexes() {
    let rules =
        json!([{"succeededIndexes": "0,1"}, {"succeededIndexes": "3-6", "succeededCount": 2}, {"succeededCount": 4}]);
    let job = job(json!({"completions": 9, "completionMode": "Indexed", "successPolicy": {"rules": rules}}));
    for (completed, expected) in [("", None), ("0,2,3", None), ("0,1", Some(0)), ("3,6", Some(1)), ("1-3,8", Some(2))] {
        assert_eq!(policy::success_rule_met(&job, &indexes::Indexes::parse(completed, 9)), expected, "{completed}");
    }
}

#[test]
fn a_pod_that_the_job_dismissed_triggers_no_failure_rule() {
    let rule = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [143]}});
    let job = job(json!({"suspend": true, "backoffLimit": 6, "podFailurePolicy": {"rules": [rule]}}));
    let finished_condition =
        |pod: &Pod| FinishedCondition::of(&SyncState::new(&job, &shared([pod.clone()])), at(0)).map(|it| it.reason);
    let mut pod = exited(running("a", None), 143, 0);
    assert_eq!(finished_condition(&pod).as_deref(), Some("PodFailurePolicy"));
    pod.meta.finalizers.clear();
    assert_eq!(finished_condition(&pod), None);
}

#[test]
fn the_write_that_finishes_a_job_counts_its_last_pods() {
    let job = job(json!({"completions": 1}));
    let pods = shared([exited(running("a", None), 0, 0)]);
    let state = SyncState::new(&job, &pods);
    let status =
        StatusUpdate::new(&state, FinishedCondition::of(&state, at(0)).as_ref(), Features::default(), at(0)).status;
    assert!(status.holding(Job::COMPLETE).is_some() && status.uncounted_terminated_pods.succeeded.is_empty());
    assert_eq!((status.succeeded, status.completion_time), (1, Some(at(0))));
}

#[test]
fn managed_by_counts_only_while_its_gate_is_on() {
    let job = job(json!({"managedBy": "example.com/queue"}));
    assert_eq!([true, false].map(|honours_managed_by| JobFilter { honours_managed_by }.runs(&job)), [false, true]);
}

#[test]
fn an_index_that_a_successful_job_has_stopped_has_not_failed() {
    let mut job = job(json!({"completions": 2, "completionMode": "Indexed", "backoffLimitPerIndex": 0}));
    job.status.conditions =
        serde_json::from_value(json!([{"type": Job::SUCCESS_CRITERIA_MET, "status": "True"}])).unwrap();
    let mut stopped = exited(running("a", Some(1)), 143, 0);
    stopped.meta.deletion_timestamp = Some(at(0));
    assert!(!SyncState::new(&job, &shared([stopped])).failed_indexes.contains(1));
}

#[test]
fn suspending_clears_the_start_time_only_with_its_gate() {
    let mut job = job(json!({"suspend": true}));
    job.status.start_time = Some(at(0));
    let start_time = |on| {
        let features = Features::default().with(Gate::MutableSchedulingDirectivesForSuspendedJobs, on);
        StatusUpdate::new(&SyncState::new(&job, &[]), None, features, at(5)).status.start_time
    };
    assert_eq!([false, true].map(start_time), [Some(at(0)), None]);
}
