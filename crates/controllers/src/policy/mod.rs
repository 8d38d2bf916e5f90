//! Controllers that hold workloads to rules which span a namespace: quotas, disruption budgets and autoscalers.

pub(crate) mod autoscaler;
pub(crate) mod disruption;
mod pod_resources;
pub(crate) mod resource_quota;

use std::{fmt::Write, sync::Arc};

use serde_json::Value;
use shoal_runtime::{Catalog, Discovery, Kind, Opaque, Result};

/// A pass may wait half a minute on an API that is silent, and must not keep the others waiting.
const CONCURRENT_PASSES: usize = 1024;

/// The kind that a reference names. The server is asked only about one that it was not known to have.
/// As in stock's RESTMapper, its name may also be all in lower case.
///
/// It is always taken as namespaced, so that whoever writes a reference can reach nothing outside their namespace.
async fn resolve(discovery: &Discovery, api_version: &str, name: &str) -> Result<Option<Kind>> {
    let find = |catalog: Arc<Catalog>| {
        let group = group_of(api_version);
        let is_in_lower_case = |kind: &Kind| kind.group == group && kind.name.to_ascii_lowercase() == name;
        let found =
            catalog.resolve(group, name).or_else(|| catalog.resources.iter().find(|it| is_in_lower_case(&it.kind)))?;
        Some(Kind { namespaced: true, ..found.kind.clone() })
    };
    match find(discovery.current()) {
        None => Ok(find(discovery.refresh().await?)),
        known => Ok(known),
    }
}

fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

/// A selector as Go prints it, which is how stock's messages show it.
fn in_go_syntax<View>(selector: Option<&Opaque<View>>) -> String {
    let Some(Ok(selector)) = selector.map(Opaque::to_value) else { return "nil".to_owned() };
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    // Writing to a `String` cannot fail.
    let mut printed = "&LabelSelector{MatchLabels:map[string]string{".to_owned();
    for (key, value) in selector["matchLabels"].as_object().into_iter().flatten() {
        let _ = write!(printed, "{key}: {},", text(value));
    }
    printed += "},MatchExpressions:[]LabelSelectorRequirement{";
    for expression in selector["matchExpressions"].as_array().into_iter().flatten() {
        let (key, operator) = (text(&expression["key"]), text(&expression["operator"]));
        let values = expression["values"].as_array().into_iter().flatten().map(text).collect::<Vec<_>>().join(" ");
        let _ = write!(printed, "LabelSelectorRequirement{{Key:{key},Operator:{operator},Values:[{values}],}},");
    }
    printed + "},}"
}
