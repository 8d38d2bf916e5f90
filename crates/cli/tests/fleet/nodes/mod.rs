//! The node controllers under lagging watches, lost writes and dying workers.

mod faults;
mod thousand;

use shoal_testbed::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    faults::tests().into_iter().chain(thousand::tests()).collect()
}

fn is_unknown(node: &Value) -> bool {
    node.condition("Ready")["status"] == "Unknown"
}

fn evicting_taint(node: &Value) -> Option<&Value> {
    node["spec"]["taints"].as_array()?.iter().find(|taint| taint["effect"] == "NoExecute")
}

fn is_deleted(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
}

fn is_ready(pod: &Value) -> bool {
    pod.condition("Ready")["status"] == "True"
}

/// A stored time, in seconds since 1970.
fn second(time: &Value) -> Result<i64> {
    Ok(serde_json::from_value::<jiff::Timestamp>(time.clone())?.as_second())
}
