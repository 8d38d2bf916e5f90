//! The fleet's pods, if it runs in any.

use serde_json::Value;
use shoal_api::{ClusterError, Directory};
use shoal_sharding::FleetName;

use super::{Check, Finding, command_line::flag};
use crate::admin::{
    cluster::{Cluster, Filter, Resource, items, text, words},
    output::counted,
};

const PODS: Check = Check("pods");

/// The chart gives them this.
const LABEL: &str = "app.kubernetes.io/name=shoal";

pub(super) struct FleetPod {
    name: String,
    /// The subcommand and the words after it. An operator has none, so its words begin with a flag.
    pub command: Vec<String>,
    pub account: String,
    /// Why it is not ready.
    trouble: Option<String>,
}

pub(super) async fn list(cluster: &Cluster, directory: &Directory) -> Result<Vec<FleetPod>, ClusterError> {
    let filter = Filter { namespace: Some(directory.namespace()), labels: LABEL, ..Filter::default() };
    let default = FleetName::default();
    let is_ours =
        |pod: &FleetPod| flag(&pod.command, "fleet").unwrap_or(default.as_str()) == directory.fleet().as_str();
    cluster.list(Resource::PODS, filter, |pod| FleetPod::of(&pod).filter(is_ours)).await
}

impl FleetPod {
    fn of(pod: &Value) -> Option<Self> {
        let command = items(&pod["spec"]["containers"]).iter().map(words).find_map(|words| {
            let subcommand = words.iter().position(|word| matches!(*word, "coordinator" | "worker" | "standalone"));
            let start = subcommand.or_else(|| words.iter().position(|word| word.starts_with("--fleet=")))?;
            Some(words[start..].iter().map(ToString::to_string).collect())
        })?;
        let (name, account) = (text(&pod["metadata"]["name"]).into(), text(&pod["spec"]["serviceAccountName"]).into());
        pod["metadata"]["deletionTimestamp"].is_null().then(|| Self { name, command, account, trouble: trouble(pod) })
    }
}

fn trouble(pod: &Value) -> Option<String> {
    let condition = |kind: &str| items(&pod["status"]["conditions"]).iter().find(|it| it["type"] == kind);
    if condition("Ready").is_some_and(|ready| ready["status"] == "True") {
        return None;
    }
    let waiting = items(&pod["status"]["containerStatuses"]).iter().map(|it| &it["state"]["waiting"]);
    let unscheduled = condition("PodScheduled").filter(|it| it["status"] == "False");
    let cause = waiting.chain(unscheduled).chain([&pod["status"]]).find(|it| it["reason"].is_string());
    Some(cause.map_or("not ready".into(), |it| format!("{} {}", text(&it["reason"]), text(&it["message"]))))
}

pub(super) fn findings(pods: &Result<Vec<FleetPod>, ClusterError>, directory: &Directory) -> Vec<Finding> {
    let pods = match pods {
        Ok(pods) => pods,
        Err(error) => return vec![PODS.not_made(error)],
    };
    let ailing = pods.iter().filter_map(|FleetPod { name, trouble, .. }| {
        let kubectl = format!("kubectl -n {}", directory.namespace());
        let cure = format!("see `{kubectl} describe pod {name}` and `{kubectl} logs {name}`");
        Some(PODS.warning(format!("{name}: {}", trouble.as_ref()?), cure))
    });
    match ailing.collect::<Vec<_>>() {
        none if none.is_empty() && !pods.is_empty() => vec![PODS.ok(format!("{} ready", counted(pods.len(), "pod")))],
        findings => findings,
    }
}
