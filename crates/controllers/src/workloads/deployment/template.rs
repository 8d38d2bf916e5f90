//! Which ReplicaSet has a Deployment's template. Templates are compared by content and never by hash, so the
//! ReplicaSets that stock made are reused.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use shoal_runtime::{
    Meta, Text,
    kinds::{PodTemplate, Quantity, ReplicaSet},
};

use crate::workloads::templates::{SENT_TEMPLATE, template_hash};

/// Keeps the pods of a Deployment's ReplicaSets apart.
pub(super) const HASH_LABEL: &str = "pod-template-hash";

/// The fields of a pod's spec that hold quantities, or maps of them.
const QUANTITY_FIELDS: [&str; 5] = ["limits", "requests", "overhead", "sizeLimit", "divisor"];

/// The position of the first set that has `template`.
pub(super) fn find(template: &PodTemplate, sets: &[Arc<ReplicaSet>]) -> Option<usize> {
    // The server spells equal values alike, so a rollout's many reconciles rarely get past the first test.
    let by = |matches: fn(&PodTemplate, &PodTemplate) -> bool| {
        sets.iter().position(|set| matches(template, &set.spec.template))
    };
    by(is_spelled_alike).or_else(|| by(means_the_same)).or_else(|| {
        let sent = fingerprint(template);
        sets.iter().position(|set| set.meta.annotations.get(SENT_TEMPLATE) == Some(&sent))
    })
}

/// Whether two templates differ in nothing but the hash label and the units of quantities.
pub(super) fn means_the_same(a: &PodTemplate, b: &PodTemplate) -> bool {
    let spec = |template| serde_json::from_str::<Value>(spec_text(template)).ok();
    same_metadata(&a.meta, &b.meta) && spec(a).zip(spec(b)).is_some_and(|(a, b)| same_value(&a, &b, false))
}

pub(super) fn fingerprint(template: &PodTemplate) -> Text {
    template_hash(template.raw().get(), 0)
}

fn is_spelled_alike(a: &PodTemplate, b: &PodTemplate) -> bool {
    spec_text(a) == spec_text(b) && same_metadata(&a.meta, &b.meta)
}

fn spec_text(template: &PodTemplate) -> &str {
    #[derive(Deserialize)]
    struct Parts<'a> {
        #[serde(borrow)]
        spec: &'a RawValue,
    }
    serde_json::from_str(template.raw().get()).map_or("null", |parts: Parts| parts.spec.get())
}

fn same_metadata(a: &Meta, b: &Meta) -> bool {
    let [a, b] = [a, b].map(|meta| {
        let mut meta = meta.clone();
        meta.labels.remove(HASH_LABEL);
        meta
    });
    a == b
}

fn same_value(a: &Value, b: &Value, is_quantity: bool) -> bool {
    match (a, b) {
        (Value::Object(a), Value::Object(b)) => {
            let same_field = |(name, a): (&String, &Value)| {
                b.get(name).is_some_and(|b| same_value(a, b, is_quantity || QUANTITY_FIELDS.contains(&name.as_str())))
            };
            a.len() == b.len() && a.iter().all(same_field)
        }
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same_value(a, b, false))
        }
        (Value::String(a), Value::String(b)) if is_quantity && a != b => {
            a.parse::<Quantity>().is_ok_and(|a| b.parse::<Quantity>().is_ok_and(|b| a == b))
        }
        _ => a == b,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn template(labels: Value, memory: &str, argument: &str) -> PodTemplate {
        let container = json!({"args": [argument], "resources": {"limits": {"memory": memory}}});
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
        serde_json::from_str(&template.to_string()).unwrap()
    }

    #[test]
    fn only_the_hash_label_and_units_may_differ() {
        let wanted = template(json!({"a": "b"}), "1Ki", "1Ki");
        let is_found = |template| {
            let mut set = ReplicaSet::default();
            set.spec.template = template;
            find(&wanted, &[Arc::new(set)]).is_some()
        };
        assert!(is_found(template(json!({"a": "b", HASH_LABEL: "x"}), "1Ki", "1Ki")));
        assert!(is_found(template(json!({"a": "b"}), "1024", "1Ki")));
        assert!(!is_found(template(json!({"a": "b"}), "1k", "1Ki")));
        assert!(!is_found(template(json!({"a": "b"}), "1Ki", "1024")));
        assert!(!is_found(template(json!({"a": "c"}), "1Ki", "1Ki")));
    }
}
