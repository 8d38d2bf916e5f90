//! From what the object, the fleet and the queues show, to sentences: the causes first, in the order to deal with them.

use std::time::Duration;

use serde_json::Value;
use shoal_api::v1;
use shoal_sharding::Orders;

use super::{KeyView, concerns};
use crate::admin::{
    cluster::{items, text},
    containment, failing,
    output::{counted, span},
    views::LocationView,
};

pub struct Evidence<'a> {
    pub resource: &'a str,
    /// The object if it exists, or why it could not be read.
    pub stored: &'a Result<Option<Value>, String>,
    pub status: &'a v1::FleetStatus,
    pub location: Option<&'a LocationView>,
    pub keys: &'a [KeyView],
    /// The workers that did not say what their queues hold.
    pub silent: &'a [String],
}

impl Evidence<'_> {
    /// Never empty.
    pub fn diagnosis(&self) -> Vec<String> {
        let mut causes = [self.in_the_fleet(), self.in_the_queues(), self.in_the_object()].concat();
        if causes.is_empty() {
            causes.push(if !self.keys.is_empty() {
                "nothing holds it up in the fleet: its controllers have done what they can".into()
            } else if concerns::controllers(self.resource).is_empty() {
                format!("no controller of the fleet acts on {}, but to collect them as garbage", self.resource)
            } else {
                "nothing holds it up in the fleet: it is not queued, and was not reconciled lately".into()
            });
        }
        causes
    }

    fn in_the_fleet(&self) -> Vec<String> {
        let Self { status, location, .. } = self;
        let (mut causes, controllers) = (Vec::new(), concerns::controllers(self.resource));
        causes.extend(status.shadow.then(|| "the fleet is a shadow, and writes nothing: see `shoal shadow`".into()));
        if status.workers.is_empty() {
            causes.push("the fleet has no worker".into());
        } else if status.lease_order == "handback" || status.manager_leases.iter().all(|lease| !lease.held) {
            let holder = status.manager_leases.iter().map(|it| it.holder.as_str()).find(|it| !it.is_empty());
            let holder = holder.unwrap_or("nobody");
            causes.push(format!("the fleet stands by, and {holder} holds the Lease: see `shoal takeover`"));
        } else if let Some(LocationView { slot, state, .. }) = location.filter(|it| it.state != "Serving") {
            causes.push(format!("slot {slot} is {state}, and so not served: see `shoal doctor` if that lasts"));
        }
        let is_its = |it: &&v1::IsolatedNamespace| location.is_some_and(|at| at.namespace == it.namespace);
        for isolated in status.isolated.iter().filter(is_its).filter(|it| !it.retrying) {
            causes.push(format!(
                "{}; `shoal retry {}` does not wait",
                containment::isolation(isolated),
                isolated.namespace
            ));
        }
        for name in &status.paused {
            if name == Orders::ALL {
                causes.push("every controller is paused: run `shoal resume`".into());
            } else if controllers.contains(&name.as_str()) || self.keys.iter().any(|key| key.controller == *name) {
                causes.push(format!("the {name} controller is paused: run `shoal resume {name}`"));
            }
        }
        let may_serve = |name: &String| location.is_none_or(|location| location.worker == *name);
        causes.extend(status.stalled.iter().filter(|it| may_serve(&it.worker)).map(containment::stall));
        let concerns_it = |kind: &&v1::FailingKind| {
            (kind.resource == self.resource || kind.waiting.iter().any(|name| controllers.contains(&name.as_str())))
                && kind.workers.iter().any(may_serve)
        };
        causes.extend(status.failing_kinds.iter().filter(concerns_it).map(failing::describe));
        let servers: Vec<_> =
            status.workers.iter().filter(|it| may_serve(&it.name) && it.state != "Unreachable").collect();
        if let Some(main) = controllers.first().filter(|_| !servers.is_empty())
            && !servers.iter().any(|worker| worker.controllers.iter().any(|name| name == main))
        {
            causes.push(format!("its worker does not run the {main} controller: see --controllers"));
        }
        if self.resource.starts_with("certificatesigningrequests.") {
            let signers =
                status.vacant_roles.iter().filter(|it| it.role.ends_with("signer") && it.role != "token-signer");
            causes.extend(signers.map(|vacancy| format!("nobody is {}: {}", vacancy.role, vacancy.reason)));
        }
        causes.extend(
            self.silent
                .iter()
                .filter(|name| may_serve(name))
                .map(|name| format!("worker {name} did not say what its queues hold: it is stalled")),
        );
        causes
    }

    fn in_the_queues(&self) -> Vec<String> {
        let cause = |key @ KeyView { queue, key: name, failures, .. }: &KeyView| {
            let next =
                key.next_run_ms.map(|wait| format!(", and tries again in {}", span(Duration::from_millis(wait))));
            let next = next.unwrap_or_default();
            match (key.state.as_str(), &key.last) {
                _ if *failures > 0 => {
                    Some(format!("{queue} has failed {} on {name}{next}", counted(*failures as usize, "time")))
                }
                ("Queued", _) => Some(format!("{name} is in the queue of {queue}, which holds {}", key.queue_length)),
                ("Running", _) => Some(format!("{queue} is reconciling {name} now")),
                (_, Some(last)) if last.outcome == "stale" && self.status.shadow => {
                    Some(format!("{queue} stopped short: {}", last.error))
                }
                (_, Some(last)) if last.outcome == "stale" => {
                    Some(format!("{queue} waits for a cache{next}: {}", last.error))
                }
                _ => None,
            }
        };
        self.keys.iter().filter_map(cause).collect()
    }

    fn in_the_object(&self) -> Vec<String> {
        let object = match self.stored {
            Ok(Some(object)) => object,
            Ok(None) => return vec!["it does not exist; -n or --in names its namespace".into()],
            Err(cause) => return vec![format!("it could not be read: {cause}")],
        };
        let (metadata, spec, mut causes) = (&object["metadata"], &object["spec"], Vec::new());
        if metadata["deletionTimestamp"].is_string() {
            let finalizers = items(&metadata["finalizers"]).iter().chain(items(&spec["finalizers"])).map(text);
            causes.push(match finalizers.collect::<Vec<_>>().join(", ").as_str() {
                "" => "it is being deleted".into(),
                finalizers => format!("it is being deleted, and waits for the finalizers {finalizers}"),
            });
        }
        causes.extend(
            ["paused", "suspend"].iter().filter(|it| spec[**it] == true).map(|it| format!("its spec.{it} is true")),
        );
        if let Some(manager) = spec["managedBy"].as_str().filter(|it| *it != "kubernetes.io/job-controller") {
            causes.push(format!("it is managed by {manager}"));
        }
        for condition in items(&object["status"]["conditions"]) {
            let [kind, state, message] = ["type", "status", "message"].map(|field| text(&condition[field]));
            let is_bad = match kind {
                "Available" | "Progressing" | "Ready" | "PodScheduled" | "AbleToScale" | "ScalingActive" => {
                    state != "True"
                }
                _ => {
                    state == "True" && ["Failure", "Failed", "Remaining", "Denied"].iter().any(|it| kind.ends_with(it))
                }
            };
            causes.extend(is_bad.then(|| {
                format!("its condition {kind} is {state}: {message}").trim_end_matches([':', ' ']).to_owned()
            }));
        }
        causes
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn working() -> v1::FleetStatus {
        v1::FleetStatus {
            workers: vec![v1::WorkerStatus { controllers: vec!["deployment".into()], ..Default::default() }],
            manager_leases: vec![v1::ManagerLease { held: true, ..Default::default() }],
            ..Default::default()
        }
    }

    fn diagnosis(resource: &str, status: &v1::FleetStatus, object: Value) -> String {
        let stored = Ok(Some(object));
        Evidence { resource, stored: &stored, status, location: None, keys: &[], silent: &[] }.diagnosis().join("\n")
    }

    #[test]
    fn causes_in_the_fleet_are_named() {
        let mut status = working();
        assert!(diagnosis("deployments.apps", &status, json!({})).starts_with("nothing holds it up"));
        assert!(diagnosis("configmaps", &status, json!({})).starts_with("no controller"));
        assert!(diagnosis("jobs.batch", &status, json!({})).contains("does not run the job controller"));
        status.manager_leases = vec![v1::ManagerLease { holder: "stock".into(), ..Default::default() }];
        assert!(diagnosis("deployments.apps", &status, json!({})).contains("stock holds the Lease"));
    }

    #[test]
    fn causes_in_the_object_are_named() {
        let object = json!({
            "metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z", "finalizers": ["example.com/hold"]},
            "spec": {"paused": true},
            "status": {"conditions": [{"type": "Available", "status": "True"}, {"type": "ReplicaFailure", "status": "True"}]},
        });
        assert_eq!(
            diagnosis("deployments.apps", &working(), object),
            "it is being deleted, and waits for the finalizers example.com/hold\n\
             its spec.paused is true\n\
             its condition ReplicaFailure is True"
        );
    }
}
