//! When an object counts as ready, and waiting for that.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use shoal_testbed::Kind;
use shoal_testbed::fixtures::Json;
use tokio::time::sleep;

use super::config::WaitOptions;
use crate::bench::Target;

/// Each look reads one object.
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq)]
pub enum Readiness {
    Always,
    /// It has just the pods that it wants, all of them current and ready.
    Replicas,
    Daemons,
    Pod,
    /// The text of a part of its status.
    Field {
        pointer: String,
        value: String,
    },
    Condition {
        name: String,
        status: String,
    },
    All(Vec<Readiness>),
}

impl Readiness {
    pub fn of_kind(kind: &str) -> Self {
        match kind {
            "Deployment" | "ReplicaSet" | "ReplicationController" | "StatefulSet" => Self::Replicas,
            "DaemonSet" => Self::Daemons,
            "Pod" => Self::Pod,
            "Job" => Self::holds("Complete"),
            "CustomResourceDefinition" => Self::holds("Established"),
            "VirtualMachine" | "VirtualMachineInstance" | "DataVolume" => Self::holds("Ready"),
            "PersistentVolumeClaim" => Self::Field { pointer: "/phase".to_owned(), value: "Bound".to_owned() },
            _ => Self::Always,
        }
    }

    fn holds(condition: &str) -> Self {
        Self::Condition { name: condition.to_owned(), status: "True".to_owned() }
    }

    pub(super) fn asked_by(options: &WaitOptions) -> Result<Option<Self>> {
        let paths = options.custom_status_paths.iter().map(|path| Self::from_jq(&path.key, &path.value));
        let all: Vec<_> = paths
            .chain(options.for_condition.iter().filter(|it| !it.is_empty()).map(|it| Ok(Self::holds(it))))
            .collect::<Result<_>>()?;
        Ok((!all.is_empty()).then_some(Self::All(all)))
    }

    /// The two forms of jq that workloads use: a plain path, and the status of one condition.
    fn from_jq(program: &str, value: &str) -> Result<Self> {
        let compact: String = program.replace(".[]", "[]").chars().filter(|c| !" ()".contains(*c)).collect();
        let is_plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '.');
        let selected = compact.strip_prefix(".conditions[]|select.type==\"").and_then(|rest| rest.split_once('"'));
        match selected.filter(|(_, rest)| [".status", "|.status"].contains(rest)) {
            Some((name, _)) => Ok(Self::Condition { name: name.to_owned(), status: value.to_owned() }),
            None if compact.starts_with('.') && is_plain(&compact) => {
                Ok(Self::Field { pointer: compact.replace('.', "/"), value: value.to_owned() })
            }
            None => bail!(
                "of jq, only `.a.b` and `(.conditions[] | select(.type == \"T\")).status` are supported, not {program}"
            ),
        }
    }

    fn is_met_by(&self, object: &Value) -> bool {
        let status = &object["status"];
        let count = |field: &str| status[field].as_u64().unwrap_or(0);
        let is_current = status["observedGeneration"] == object["metadata"]["generation"];
        let (spec, strategy) = (&object["spec"], &object["spec"]["updateStrategy"]);
        // Whether every pod will come to have the present template.
        let rolls = (spec["strategy"].is_object() && spec["paused"] != true)
            || (strategy["type"] == "RollingUpdate"
                && strategy["rollingUpdate"]["partition"].as_u64().unwrap_or(0) == 0);
        match self {
            Self::Always => true,
            Self::Replicas => {
                let wanted = object["spec"]["replicas"].as_u64().unwrap_or(1);
                let is_updated = !rolls || count("updatedReplicas") == wanted;
                is_current && is_updated && [count("replicas"), count("readyReplicas")] == [wanted; 2]
            }
            Self::Daemons => {
                let wanted = count("desiredNumberScheduled");
                is_current && count("numberReady") == wanted && (!rolls || count("updatedNumberScheduled") == wanted)
            }
            Self::Pod => status["phase"] == "Succeeded" || object.condition("Ready")["status"] == "True",
            Self::Field { pointer, value } => status
                .pointer(pointer)
                .is_some_and(|found| found.as_str().map_or(found.to_string(), str::to_owned) == *value),
            Self::Condition { name, status } => object.condition(name)["status"] == *status,
            Self::All(parts) => parts.iter().all(|part| part.is_met_by(object)),
        }
    }
}

/// Waits until every object that `selector` matches in a namespace is ready.
pub async fn wait_until_ready(
    target: &Target,
    kind: &Kind,
    namespace: &str,
    selector: &str,
    readiness: &Readiness,
    limit: Duration,
) -> Result<()> {
    let start = Instant::now();
    loop {
        let objects = target.list(kind, namespace, selector).await.context("cannot see what is ready")?;
        // The last is likely to be the last to get ready. To list them all at each look would be a load of its own.
        let Some(mut unready) = objects.into_iter().rfind(|object| !readiness.is_met_by(object)) else { return Ok(()) };
        while !readiness.is_met_by(&unready) {
            if start.elapsed() > limit {
                bail!(
                    "{}/{} is not ready after {limit:?}: {}",
                    kind.collection(namespace),
                    unready.name(),
                    unready["status"]
                );
            }
            sleep(POLL).await;
            let Some(now) = target.refresh(kind, &unready).await? else { break };
            unready = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_deployment_is_not_ready_while_it_has_only_old_pods() {
        let deployment = |updated: Value| {
            let status =
                json!({"observedGeneration": 2, "replicas": 1, "readyReplicas": 1, "updatedReplicas": updated});
            json!({"metadata": {"generation": 2}, "spec": {"replicas": 1, "strategy": {}}, "status": status})
        };
        assert_eq!([Value::Null, json!(1)].map(|it| Readiness::Replicas.is_met_by(&deployment(it))), [false, true]);
    }

    #[test]
    fn two_forms_of_jq_are_understood_and_others_refused() {
        let object = json!({"status": {"a": {"b": 3}, "conditions": [{"type": "Up", "status": "True"}]}});
        let is_met = |program, value| Readiness::from_jq(program, value).map(|it| it.is_met_by(&object)).ok();
        assert_eq!(is_met(r#"(.conditions.[] | select(.type == "Up")).status"#, "True"), Some(true));
        assert_eq!(
            [is_met(".a.b", "3"), is_met(".a.b", "4"), is_met(".a | length", "1")],
            [Some(true), Some(false), None]
        );
    }
}
