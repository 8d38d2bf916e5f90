//! Label selectors.

mod parse;

use std::{cmp::Ordering, fmt};

pub use parse::InvalidSelector;
use serde::Deserialize;
use shoal_sharding::is_slot_label;

use super::{Text, TextMap};
use crate::api_struct;

/// A label selector. It deserialises from a `LabelSelector`, parses from text, and converts from the plain map of a
/// Service.
///
/// Requirements on a slot label are dropped: `kubectl expose pod` copies one in, and labels are only an index.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "LabelSelector")]
pub struct Selector {
    equal: TextMap,
    expressions: Vec<Expression>,
}

#[api_struct]
struct LabelSelector {
    match_labels: TextMap,
    match_expressions: Vec<Expression>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
struct Expression {
    key: Text,
    operator: Operator,
    #[serde(default)]
    values: Vec<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

impl Selector {
    /// Whether `labels` meet every requirement.
    pub fn matches(&self, labels: &TextMap) -> bool {
        self.equal.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.expressions.iter().all(|expression| expression.matches(labels))
    }

    /// Whether there is no requirement, so that everything matches.
    pub fn is_empty(&self) -> bool {
        self.equal.is_empty() && self.expressions.is_empty()
    }

    /// The labels that every match bears.
    pub fn required_labels(&self) -> &TextMap {
        &self.equal
    }
}

impl Expression {
    fn matches(&self, labels: &TextMap) -> bool {
        let value = labels.get(&self.key);
        let listed = || value.is_some_and(|value| self.values.iter().any(|candidate| candidate == value));
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => order() == Some(Ordering::Greater),
            Operator::Lt => order() == Some(Ordering::Less),
        }
    }
}

impl From<TextMap> for Selector {
    fn from(match_labels: TextMap) -> Self {
        LabelSelector { match_labels, match_expressions: Vec::new() }.into()
    }
}

impl From<LabelSelector> for Selector {
    fn from(LabelSelector { match_labels: mut equal, match_expressions: mut expressions }: LabelSelector) -> Self {
        equal.extract(is_slot_label);
        expressions.retain(|expression| !is_slot_label(&expression.key));
        Self { equal, expressions }
    }
}

/// The form that a `labelSelector` parameter takes.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equalities = self.equal.iter().map(|(key, value)| format!("{key}={value}"));
        let expressions = self.expressions.iter().map(|Expression { key, operator, values }| match operator {
            Operator::In => format!("{key} in ({})", values.join(",")),
            Operator::NotIn => format!("{key} notin ({})", values.join(",")),
            Operator::Exists => key.to_string(),
            Operator::DoesNotExist => format!("!{key}"),
            Operator::Gt => format!("{key}>{}", values.concat()),
            Operator::Lt => format!("{key}<{}", values.concat()),
        });
        f.write_str(&equalities.chain(expressions).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn selector(operator: &str, values: &[&str]) -> Selector {
        let expression = json!({"key": "tier", "operator": operator, "values": values});
        serde_json::from_value(json!({"matchLabels": {"app": "web"}, "matchExpressions": [expression]})).unwrap()
    }

    #[test]
    fn each_operator_matches_and_prints() {
        let candidates: [TextMap; 4] = [
            [("app", "web"), ("tier", "a")].into(),
            [("app", "web"), ("tier", "c")].into(),
            [("app", "web")].into(),
            [("app", "db"), ("tier", "a")].into(),
        ];
        for (selector, text, expected) in [
            (selector("In", &["a", "b"]), "app=web,tier in (a,b)", [true, false, false, false]),
            (selector("NotIn", &["a"]), "app=web,tier notin (a)", [false, true, true, false]),
            (selector("Exists", &[]), "app=web,tier", [true, true, false, false]),
            (selector("DoesNotExist", &[]), "app=web,!tier", [false, false, true, false]),
        ] {
            assert_eq!(selector.to_string(), text);
            assert_eq!(candidates.each_ref().map(|labels| selector.matches(labels)), expected, "{text}");
        }
    }

    #[test]
    fn the_slot_label_is_ignored() {
        let selector = Selector::from(TextMap::from([("app", "web"), ("shoal.dev/slot", "9")]));
        assert!(selector.matches(&[("app", "web")].into()));
    }
}
