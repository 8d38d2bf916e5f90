//! Taints and tolerations. Those of devices have the same form as those of Nodes and Pods.

use std::{
    cmp::Ordering,
    sync::{Arc, LazyLock},
};

use jiff::Timestamp;
use serde::Serialize;

use crate::{Text, api_struct, wire::pb};

/// What admission gives nearly every pod, and so what nearly all of them can share.
static USUAL_TOLERATIONS: LazyLock<Arc<[Toleration]>> = LazyLock::new(|| {
    let for_five_minutes = |key: &str| Toleration {
        key: key.into(),
        operator: "Exists".into(),
        effect: Taint::NO_EXECUTE.into(),
        toleration_seconds: Some(300),
        ..Toleration::default()
    };
    [Taint::NOT_READY, Taint::UNREACHABLE].map(for_five_minutes).into()
});

/// A taint. It can be written back without loss.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize), omit_none)]
pub struct Taint {
    /// The key.
    pub key: Text,
    /// The value, often empty.
    #[serde(skip_serializing_if = "Text::is_empty")]
    pub value: Text,
    /// `NoSchedule`, `PreferNoSchedule` or `NoExecute`.
    pub effect: Text,
    /// When the taint was added.
    pub time_added: Option<Timestamp>,
}

impl Taint {
    /// The effect that drives running pods away.
    pub const NO_EXECUTE: &str = "NoExecute";
    /// The key for a Node whose kubelet says that it is not ready.
    pub const NOT_READY: &str = "node.kubernetes.io/not-ready";
    /// The key for a Node whose kubelet says nothing.
    pub const UNREACHABLE: &str = "node.kubernetes.io/unreachable";

    /// Whether its effect is `NoExecute`.
    pub fn evicts(&self) -> bool {
        self.effect == Self::NO_EXECUTE
    }
}

/// A toleration. It can be written back without loss.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Serialize))]
pub struct Toleration {
    /// The key of the taints that it applies to.
    pub key: Text,
    /// `Exists`, `Lt`, `Gt`, or else `Equal`.
    pub operator: Text,
    /// The value that `Equal` asks for, or the bound of `Lt` and `Gt`.
    pub value: Text,
    /// The effect of the taints that it applies to.
    pub effect: Text,
    /// How long it holds off a `NoExecute` taint. `None` is for ever.
    pub toleration_seconds: Option<i64>,
}

/// The operators that count in a toleration. One with any other tolerates nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operators {
    /// `Exists` and `Equal`.
    Basic,
    /// `Lt` and `Gt` as well.
    WithComparisons,
}

impl Toleration {
    /// Whether it applies to `taint`, by the basic operators.
    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerates_by(Operators::Basic, taint)
    }

    /// Whether it applies to `taint`. An empty key or effect applies to all.
    pub fn tolerates_by(&self, operators: Operators, taint: &Taint) -> bool {
        let order = || Some(integer(&taint.value)?.cmp(&integer(&self.value)?));
        let accepts_value = match (self.operator.as_str(), operators) {
            ("Exists", _) => true,
            ("Equal" | "", _) => self.value == taint.value,
            ("Lt", Operators::WithComparisons) => order() == Some(Ordering::Less),
            ("Gt", Operators::WithComparisons) => order() == Some(Ordering::Greater),
            _ => false,
        };
        (self.key.is_empty() || self.key == taint.key)
            && (self.effect.is_empty() || self.effect == taint.effect)
            && accepts_value
    }
}

/// Only the shortest spelling is a number, so `007`, `+7` and `-0` are not.
fn integer(text: &str) -> Option<i64> {
    text.parse().ok().filter(|number: &i64| number.to_string() == text)
}

pub(super) fn eviction_tolerations(all: &[pb::Toleration]) -> Arc<[Toleration]> {
    let kept = all.iter().filter(|it| it.effect.is_empty() || it.effect == Taint::NO_EXECUTE);
    let decode = |it: &pb::Toleration| Toleration {
        key: super::text(&it.key),
        operator: super::text(&it.operator),
        value: super::text(&it.value),
        effect: super::text(&it.effect),
        toleration_seconds: it.toleration_seconds,
    };
    let kept: Vec<_> = kept.map(decode).collect();
    if kept[..] == USUAL_TOLERATIONS[..] { USUAL_TOLERATIONS.clone() } else { kept.into() }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_toleration_matches_on_key_value_and_effect() {
        let taint = Taint { key: "k".into(), value: "v".into(), effect: "NoSchedule".into(), time_added: None };
        for (toleration, expected) in [
            (json!({"operator": "Exists"}), true),
            (json!({"key": "k", "value": "v"}), true),
            (json!({"key": "k", "operator": "Equal"}), false),
            (json!({"key": "other", "operator": "Exists"}), false),
            (json!({"operator": "Exists", "effect": "NoExecute"}), false),
        ] {
            assert_eq!(Toleration::deserialize(&toleration).unwrap().tolerates(&taint), expected, "{toleration}");
        }
    }

    #[test]
    fn a_comparison_holds_the_taint_s_number_against_the_bound() {
        for (value, operator, bound, expected) in [
            ("1000", "Gt", "950", true),
            ("950", "Gt", "950", false),
            ("950", "Lt", "950", false),
            ("0", "Gt", "-1", true),
            ("9", "Lt", "10", true),
            ("09", "Lt", "10", false),
            ("9", "Lt", "+10", false),
            ("", "Lt", "10", false),
            ("9223372036854775808", "Gt", "0", false),
        ] {
            let taint = Taint { value: value.into(), ..Taint::default() };
            let toleration = Toleration { operator: operator.into(), value: bound.into(), ..Toleration::default() };
            let verdicts = [Operators::WithComparisons, Operators::Basic].map(|it| toleration.tolerates_by(it, &taint));
            assert_eq!(verdicts, [expected, false], "{value} {operator} {bound}");
        }
    }

    #[test]
    fn pods_with_the_usual_tolerations_share_one_copy() {
        let toleration = |key: &'static str, effect: &'static str| pb::Toleration {
            key: key.into(),
            operator: "Exists".into(),
            effect: effect.into(),
            toleration_seconds: Some(300),
            ..Default::default()
        };
        let mut all = [("gpu", "NoSchedule"), (Taint::NOT_READY, "NoExecute"), (Taint::UNREACHABLE, "NoExecute")]
            .map(|(key, effect)| toleration(key, effect));
        assert!(Arc::ptr_eq(&eviction_tolerations(&all), &USUAL_TOLERATIONS));
        all[0] = toleration("gpu", "");
        assert_eq!(eviction_tolerations(&all).len(), 3);
    }
}
