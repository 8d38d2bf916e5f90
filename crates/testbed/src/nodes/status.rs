//! The status that a kubelet would report for a pod whose containers are in a given state.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use super::pod::{Container, Pod, RestartPolicy};

/// Pod addresses count up from these. They are only data: nothing listens on them.
const FIRST_IPV4: Ipv4Addr = Ipv4Addr::new(10, 128, 0, 1);
const FIRST_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0x10, 0x128, 0, 0, 0, 0, 1);

/// The state of all of a pod's containers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Not started, for the reason given.
    Waiting(String),
    Running {
        ready: bool,
    },
    /// Exited with this code, and waiting to be restarted.
    Crashed(i32),
    /// Exited with this code, for good.
    Ended(i32),
}

/// A strategic merge patch that applies only to the version of `pod` that it was made from.
pub(super) fn patch(pod: &Pod, state: &State, now: &str) -> Value {
    let start_time = pod.status.start_time.as_deref().unwrap_or(now);
    let report = Report { pod, state, start_time, now };
    let mut status = json!({
        "phase": match state {
            State::Waiting(_) => "Pending",
            State::Running { .. } | State::Crashed(_) => "Running",
            State::Ended(0) => "Succeeded",
            State::Ended(_) => "Failed",
        },
        "startTime": start_time,
        "conditions": report.changed_conditions(),
        "containerStatuses": pod.spec.containers.iter().map(|c| report.container(c, state)).collect::<Value>(),
        "initContainerStatuses": pod.spec.init_containers.iter().map(|c| report.init_container(c)).collect::<Value>(),
    });
    if pod.status.pod_ip.is_none() && !matches!(state, State::Waiting(_)) {
        let (ipv4, ipv6) = next_addresses();
        status["podIP"] = json!(ipv4);
        status["podIPs"] = json!([{"ip": ipv4}, {"ip": ipv6}]);
    }
    json!({"metadata": {"resourceVersion": pod.metadata.resource_version}, "status": status})
}

fn next_addresses() -> (Ipv4Addr, Ipv6Addr) {
    static GIVEN: AtomicU32 = AtomicU32::new(0);
    let offset = GIVEN.fetch_add(1, Ordering::Relaxed);
    (Ipv4Addr::from_bits(FIRST_IPV4.to_bits() + offset), Ipv6Addr::from_bits(FIRST_IPV6.to_bits() + u128::from(offset)))
}

struct Report<'a> {
    pod: &'a Pod,
    state: &'a State,
    start_time: &'a str,
    now: &'a str,
}

impl Report<'_> {
    /// Conditions merge by type, so those left out keep their transition times.
    fn changed_conditions(&self) -> Value {
        let containers_ready = *self.state == State::Running { ready: true };
        let why_not = match self.state {
            State::Ended(0) => "PodCompleted",
            State::Ended(_) => "PodFailed",
            _ if containers_ready => "ReadinessGatesNotReady",
            _ => "ContainersNotReady",
        };
        let initialized = !matches!(self.state, State::Waiting(_)) || self.pod.spec.init_containers.is_empty();
        [
            ("PodScheduled", true, None),
            ("PodReadyToStartContainers", matches!(self.state, State::Running { .. } | State::Crashed(_)), None),
            ("Initialized", initialized, Some("ContainersNotInitialized")),
            ("ContainersReady", containers_ready, Some(why_not)),
            ("Ready", containers_ready && self.pod.gates_are_open(), Some(why_not)),
        ]
        .into_iter()
        .filter(|(kind, holds, _)| self.pod.condition(kind) != Some(*holds))
        .map(|(kind, holds, why_not)| {
            let (status, reason) = if holds { ("True", None) } else { ("False", why_not) };
            json!({"type": kind, "status": status, "reason": reason, "lastTransitionTime": self.now})
        })
        .collect()
    }

    fn init_container(&self, container: &Container) -> Value {
        let is_sidecar = container.restart_policy == Some(RestartPolicy::Always);
        match self.state {
            State::Waiting(_) => self.container(container, self.state),
            State::Running { .. } | State::Crashed(_) if is_sidecar => {
                self.container(container, &State::Running { ready: true })
            }
            _ => self.container(container, &State::Ended(0)),
        }
    }

    fn container(&self, container: &Container, state: &State) -> Value {
        let terminated = |code: i32| {
            let reason = if code == 0 { "Completed" } else { "Error" };
            json!({"terminated": {"exitCode": code, "reason": reason, "startedAt": self.start_time, "finishedAt": self.now}})
        };
        let is_init = self.pod.spec.init_containers.iter().any(|init| init.name == container.name);
        let mut status = json!({
            "name": container.name,
            "image": container.image,
            "imageID": "",
            "ready": *state == State::Running { ready: true },
            "started": matches!(state, State::Running { .. }),
            "restartCount": if is_init { 0 } else { self.pod.restarts() + u32::from(matches!(state, State::Crashed(_))) },
            "state": match state {
                State::Waiting(why) => json!({"waiting": {"reason": "ContainerCreating", "message": why}}),
                State::Running { .. } => json!({"running": {"startedAt": self.start_time}}),
                State::Crashed(_) => json!({"waiting": {"reason": "CrashLoopBackOff"}}),
                State::Ended(code) => terminated(*code),
            },
        });
        if let State::Crashed(code) = state {
            status["lastState"] = terminated(*code);
        }
        status
    }
}
