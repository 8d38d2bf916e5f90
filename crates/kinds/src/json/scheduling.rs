//! The parts of a pod's spec that say which nodes it may run on, and what they mean.

use std::cmp::Ordering;

use serde::Deserialize;

use crate::{Node, Text, TextMap, Toleration, api_struct};

#[api_struct(derive(Clone, Debug))]
pub struct Constraints {
    node_name: Text,
    node_selector: TextMap,
    affinity: Affinity,
    pub tolerations: Vec<Toleration>,
    pub host_network: bool,
}

#[api_struct(derive(Clone, Debug))]
struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

#[derive(Clone, Debug, Deserialize)]
struct NodeSelector {
    #[serde(rename = "nodeSelectorTerms")]
    alternatives: Option<Vec<NodeTerm>>,
}

#[api_struct(derive(Clone, Debug))]
struct NodeTerm {
    match_expressions: Vec<Requirement>,
    /// The server admits only `metadata.name` here.
    match_fields: Vec<Requirement>,
}

#[api_struct(derive(Clone, Debug))]
struct Requirement {
    key: Text,
    operator: Text,
    values: Vec<Text>,
}

impl Constraints {
    /// Whether the node name, the node selector and the required affinity all allow `node`. Taints are another matter.
    pub fn select(&self, node: &Node) -> bool {
        let required = self.affinity.node_affinity.required.as_ref();
        (self.node_name.is_empty() || self.node_name == node.meta.name)
            && self.node_selector.iter().all(|(key, value)| node.meta.labels.get(key) == Some(value))
            && required.is_none_or(|required| required.alternatives.iter().flatten().any(|term| term.selects(node)))
    }
}

impl NodeTerm {
    /// An empty term selects nothing.
    fn selects(&self, node: &Node) -> bool {
        !(self.match_expressions.is_empty() && self.match_fields.is_empty())
            && self.match_expressions.iter().all(|rule| rule.admits(node.meta.labels.get(&rule.key)))
            && self.match_fields.iter().all(|rule| rule.admits(Some(&node.meta.name)))
    }
}

impl Requirement {
    fn admits(&self, value: Option<&str>) -> bool {
        let is_listed = || value.is_some_and(|value| self.values.iter().any(|listed| listed == value));
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator.as_str() {
            "In" => is_listed(),
            "NotIn" => !is_listed(),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => order() == Some(Ordering::Greater),
            "Lt" => order() == Some(Ordering::Less),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::Meta;

    fn selects(terms: Value) -> bool {
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        let spec: Constraints = serde_json::from_value(json!({"affinity": {"nodeAffinity": required}})).unwrap();
        let meta = Meta { name: "a".into(), labels: [("cores", "16"), ("os", "linux")].into(), ..Meta::default() };
        spec.select(&Node { meta, ..Node::default() })
    }

    #[test]
    fn each_operator_judges_a_label() {
        for (key, operator, values, expected) in [
            ("os", "In", &["bsd", "linux"][..], true),
            ("gpu", "In", &[""], false),
            ("os", "NotIn", &["linux"], false),
            ("gpu", "NotIn", &["x"], true),
            ("gpu", "Exists", &[], false),
            ("gpu", "DoesNotExist", &[], true),
            ("cores", "Gt", &["9"], true),
            ("cores", "Lt", &["16"], false),
            ("os", "Lt", &["1"], false),
            ("cores", "Near", &["16"], false),
        ] {
            let term = json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
            assert_eq!(selects(json!([term])), expected, "{term}");
        }
    }

    #[test]
    fn one_term_suffices_but_not_an_empty_one() {
        let named = |name: &str| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
        assert!(selects(json!([named("b"), named("a")])));
        assert!(!selects(json!([named("b"), {}])) && !selects(Value::Null));
    }
}
