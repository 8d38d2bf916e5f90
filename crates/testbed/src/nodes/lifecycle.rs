//! Decides what a kubelet would do next for one pod that is bound to its node.

use std::time::Duration;

use tokio::time::Instant;

use super::behavior::{Behavior, Delay};
use super::pod::{Phase, Pod, RestartPolicy};
use super::status::State;

/// What a shell reports of a process that SIGTERM ended.
const TERMINATED: i32 = 143;
/// A kubelet starts at ten times this. Tests of restart limits should not have to wait for that.
const FIRST_RESTART_DELAY: Duration = Duration::from_secs(1);
/// A kubelet's own limit.
const LONGEST_RESTART_DELAY: Duration = Duration::from_secs(300);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Report(State),
    /// Finish a graceful deletion.
    Remove,
    /// Nothing, until the pod changes or this time comes.
    Wait(Option<Instant>),
}

/// What a kubelet remembers about a pod. The API's own timestamps are too coarse to time anything by.
#[derive(Default)]
pub(super) struct Lifecycle {
    /// The restart count, and since when the pod has run with it.
    running: Option<(u32, Instant)>,
    terminating_since: Option<Instant>,
    /// From then on only a test decides whether the containers are ready.
    has_been_ready: bool,
}

impl Lifecycle {
    pub fn next(&mut self, pod: &Pod, now: Instant) -> Step {
        let behavior = Behavior::of(pod);
        if let Some(grace_period) = pod.metadata.deletion_grace_period_seconds {
            if pod.has_ended() {
                return if grace_period > 0 { Step::Remove } else { Step::Wait(None) };
            }
            let since = *self.terminating_since.get_or_insert(now);
            let linger = behavior.map_or(Delay::NONE, |behavior| behavior.linger);
            return first_due(now, [(after(since, linger), State::Ended(TERMINATED))]);
        }
        match (pod.status.phase, behavior) {
            (Phase::Pending, Ok(behavior)) if behavior.starts => {
                Step::Report(State::Running { ready: behavior.ready == Delay::NONE })
            }
            (Phase::Pending, behavior) if pod.status.start_time.is_none() => {
                let why = behavior.map_or_else(|error| format!("{error:#}"), |_| "told to stay pending".into());
                Step::Report(State::Waiting(why))
            }
            (Phase::Running, behavior) => self.run(pod, behavior.unwrap_or_default(), now),
            _ => Step::Wait(None),
        }
    }

    fn run(&mut self, pod: &Pod, behavior: Behavior, now: Instant) -> Step {
        let restarts = pod.restarts();
        self.running.take_if(|(seen, _)| *seen != restarts);
        let (_, since) = *self.running.get_or_insert((restarts, now));
        let containers_ready = pod.has("ContainersReady");
        self.has_been_ready |= containers_ready;

        // A readiness gate has moved, or the node lifecycle controller marked the pod while its node was away.
        if containers_ready && pod.has("Ready") != pod.gates_are_open() {
            return Step::Report(State::Running { ready: true });
        }
        let is_starting = !self.has_been_ready && restarts == 0 && behavior.ready != Delay::NONE;
        let ready = is_starting.then(|| (after(since, behavior.ready), State::Running { ready: true }));
        let exit = behavior.exit.map(|(code, delay)| {
            let state = match (pod.spec.restart_policy, code) {
                (RestartPolicy::Never, _) | (RestartPolicy::OnFailure, 0) => State::Ended(code),
                _ => State::Crashed(code),
            };
            (since.checked_add(delay.saturating_add(restart_delay(restarts))), state)
        });
        first_due(now, ready.into_iter().chain(exit))
    }
}

fn after(start: Instant, delay: Delay) -> Option<Instant> {
    match delay {
        Delay::For(delay) => start.checked_add(delay),
        Delay::Forever => None,
    }
}

fn first_due(now: Instant, plans: impl IntoIterator<Item = (Option<Instant>, State)>) -> Step {
    match plans.into_iter().filter_map(|(due, state)| Some((due?, state))).min_by_key(|(due, _)| *due) {
        Some((due, state)) if due <= now => Step::Report(state),
        next => Step::Wait(next.map(|(due, _)| due)),
    }
}

fn restart_delay(restarts: u32) -> Duration {
    restarts.checked_sub(1).map_or(Duration::ZERO, |doublings| {
        FIRST_RESTART_DELAY.saturating_mul(2u32.saturating_pow(doublings)).min(LONGEST_RESTART_DELAY)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::Json;

    const SECOND: Duration = Duration::from_secs(1);

    fn running(image: &str, patch: Value) -> Pod {
        let pod = json!({"spec": {"containers": [{"image": image}]}, "status": {"phase": "Running"}});
        serde_json::from_value(pod.with(patch)).unwrap()
    }

    #[test]
    fn a_pod_that_a_test_made_unready_stays_so() {
        let (mut life, start) = (Lifecycle::default(), Instant::now());
        let unready = running("sim/ready-after:1s", json!({}));
        assert_eq!(life.next(&unready, start), Step::Wait(Some(start + SECOND)));
        assert_eq!(life.next(&unready, start + SECOND), Step::Report(State::Running { ready: true }));

        let conditions = json!([{"type": "Ready", "status": "True"}, {"type": "ContainersReady", "status": "True"}]);
        let ready = running("sim/ready-after:1s", json!({"status": {"conditions": conditions}}));
        assert_eq!(life.next(&ready, start + SECOND), Step::Wait(None));
        assert_eq!(life.next(&unready, start + 2 * SECOND), Step::Wait(None));
    }

    #[test]
    fn the_restart_policy_decides_what_follows_an_exit() {
        for (policy, code, expected) in [
            ("Never", 1, State::Ended(1)),
            ("OnFailure", 0, State::Ended(0)),
            ("OnFailure", 1, State::Crashed(1)),
            ("Always", 0, State::Crashed(0)),
        ] {
            let pod = running(&format!("sim/exit-{code}"), json!({"spec": {"restartPolicy": policy}}));
            assert_eq!(Lifecycle::default().next(&pod, Instant::now()), Step::Report(expected));
        }
    }

    #[test]
    fn restarts_back_off() {
        let now = Instant::now();
        let pod = running("sim/exit-1", json!({"status": {"containerStatuses": [{"restartCount": 3}]}}));
        assert_eq!(Lifecycle::default().next(&pod, now), Step::Wait(Some(now + 4 * SECOND)));
    }
}
