//! Finds the selectors that name the slot label, as that of a Service made by `kubectl expose pod` does.
//!
//! shoal ignores such a requirement, and a fleet at work takes it out of a Service. Stock and network plugins
//! heed it, and the label changes or goes.

use futures::future::try_join_all;
use serde_json::Value;
use shoal_api::ClusterError;

use super::cluster::{Cluster, Filter, Resource, items, text};

const SELECTING: [Resource; 10] = [
    Resource::new("v1", "services"),
    Resource::new("v1", "replicationcontrollers"),
    Resource::new("apps/v1", "deployments"),
    Resource::new("apps/v1", "replicasets"),
    Resource::new("apps/v1", "statefulsets"),
    Resource::new("apps/v1", "daemonsets"),
    Resource::new("batch/v1", "jobs"),
    Resource::new("batch/v1", "cronjobs"),
    Resource::new("policy/v1", "poddisruptionbudgets"),
    Resource::new("networking.k8s.io/v1", "networkpolicies"),
];

/// An object with such a selector.
#[derive(derive_more::Display)]
#[display("{plural}/{name} in {namespace}")]
pub struct Dependent {
    plural: &'static str,
    namespace: String,
    name: String,
}

impl Dependent {
    pub fn cure(&self, label: &str) -> String {
        let Self { plural, namespace, name } = self;
        match *plural {
            "services" => {
                let patch = format!(r#"{{"spec":{{"selector":{{"{label}":null}}}}}}"#);
                format!("kubectl -n {namespace} patch service {name} --type=merge -p '{patch}'")
            }
            "poddisruptionbudgets" | "networkpolicies" | "replicationcontrollers" | "cronjobs" => {
                format!("take {label} out with `kubectl -n {namespace} edit {plural}/{name}`")
            }
            _ => format!("take {label} out of its manifest; if it is in spec.selector, delete and create the object"),
        }
    }
}

pub async fn dependents(
    cluster: &Cluster,
    label: &str,
    namespace: Option<&str>,
) -> Result<Vec<Dependent>, ClusterError> {
    let lists = SELECTING.map(|resource| {
        cluster.list(resource, Filter { namespace, ..Filter::default() }, move |object| {
            let [namespace, name] = ["namespace", "name"].map(|field| text(&object["metadata"][field]).to_owned());
            selects_by(&object["spec"], label).then_some(Dependent { plural: resource.plural, namespace, name })
        })
    });
    Ok(try_join_all(lists).await?.into_iter().flatten().collect())
}

/// Whether any selector within `value` names `label`, be it that of an affinity in a template.
fn selects_by(value: &Value, label: &str) -> bool {
    let names_it = |selector: &Value| {
        let mut expressions = items(&selector["matchExpressions"]).iter();
        selector.get(label).or(selector["matchLabels"].get(label)).is_some() || expressions.any(|it| it["key"] == label)
    };
    match value {
        Value::Object(fields) => fields.iter().any(|(name, field)| match name.as_str() {
            "selector" | "podSelector" | "labelSelector" => names_it(field),
            _ => selects_by(field, label),
        }),
        other => items(other).iter().any(|item| selects_by(item, label)),
    }
}

#[test]
fn every_form_of_selector_counts_and_a_label_does_not() {
    use serde_json::json;
    let selecting = [
        json!({"selector": {"app": "web", "slot": "7"}}),
        json!({"selector": {"matchLabels": {"slot": "7"}}}),
        json!({"ingress": [{"from": [{"podSelector": {"matchExpressions": [{"key": "slot", "operator": "Exists"}]}}]}]}),
    ];
    assert!(selecting.iter().all(|spec| selects_by(spec, "slot")));
    let labelled = json!({"selector": {"app": "slot"}, "template": {"metadata": {"labels": {"slot": "7"}}}});
    assert!(!selects_by(&labelled, "slot") && !selects_by(&json!({"selector": null}), "slot"));
}
