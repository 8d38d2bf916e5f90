//! The ControllerRevision, and the way in which its data holds a pod template.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json, value::RawValue};
use sha2::{Digest, Sha256};

use super::PodTemplate;
use crate::{Meta, Object, Resource, api_struct};

/// Marks the template in a revision as replacing the whole of a set's, when the data is applied as a patch.
const DIRECTIVE: &str = "$patch";

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced("apps", "v1", "ControllerRevision", "controllerrevisions"), labelled)]
pub struct ControllerRevision {
    pub meta: Meta,
    pub revision: i64,
    /// Other controllers keep revisions too, with anything at all in here.
    pub data: Option<RevisionData>,
}

/// A patch that restores a set's template.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct RevisionData {
    json: Box<RawValue>,
    #[serde(skip)]
    fingerprint: Fingerprint,
}

/// Equal for templates that mean the same, whichever manager or release has spelled them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{_0:032x}")]
pub struct Fingerprint(u128);

impl RevisionData {
    /// The very bytes that stock stores for a DaemonSet's template. Stock compares them, and the server refuses a
    /// strategic merge patch to a revision that is spelled in any other way.
    pub fn of(mut template: Value) -> serde_json::Result<Self> {
        if let Some(fields) = template.as_object_mut() {
            fields.insert(DIRECTIVE.to_owned(), json!("replace"));
        }
        let mut patch = json!({"spec": {"template": template}});
        patch.sort_all_objects();
        let json = RawValue::from_string(escaped_for_html(&patch.to_string()))?;
        Ok(Self { json, fingerprint: Fingerprint::of(patch) })
    }

    /// The same for a StatefulSet, whose numbers stock passes through floats. That changes those beyond 2^53.
    pub fn through_floats(mut template: Value) -> serde_json::Result<Self> {
        round_through_floats(&mut template);
        Self::of(template)
    }

    pub fn json(&self) -> &str {
        self.json.get()
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    /// The template that it holds.
    pub fn template(&self) -> serde_json::Result<PodTemplate> {
        let mut patch: Value = serde_json::from_str(self.json())?;
        let mut template = patch.pointer_mut("/spec/template").map(Value::take).unwrap_or_default();
        template.as_object_mut().and_then(|fields| fields.remove(DIRECTIVE));
        serde_json::from_str(&template.to_string())
    }
}

impl<'de> Deserialize<'de> for RevisionData {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        // What is nested too deeply to be read is no template.
        let patch = serde_json::from_str(json.get()).unwrap_or_default();
        Ok(Self { json, fingerprint: Fingerprint::of(patch) })
    }
}

impl Fingerprint {
    fn of(mut patch: Value) -> Self {
        remove_nulls(&mut patch);
        patch.sort_all_objects();
        let digest = Sha256::digest(patch.to_string());
        Self(digest.iter().take(size_of::<u128>()).fold(0, |bits, &byte| bits << 8 | u128::from(byte)))
    }
}

/// Releases before 1.34 wrote `"creationTimestamp":null` in a template's metadata.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}

fn round_through_floats(value: &mut Value) {
    const EXACT_UP_TO: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Object(fields) => fields.values_mut().for_each(round_through_floats),
        Value::Array(items) => items.iter_mut().for_each(round_through_floats),
        Value::Number(number) => {
            let inexact = number.as_f64().filter(|float| float.abs() >= EXACT_UP_TO);
            if let Some(rounded) = inexact.and_then(|float| float.to_string().parse().ok()) {
                *number = rounded;
            }
        }
        _ => {}
    }
}

/// Adds the escapes that Go's encoder makes and serde's does not. These characters occur only within strings.
fn escaped_for_html(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => escaped += &format!("\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    fn data(template: &str) -> RevisionData {
        RevisionData::through_floats(serde_json::from_str(template).unwrap()).unwrap()
    }

    #[test]
    fn data_is_spelled_as_by_go() {
        let data = data("{\"spec\":{\"z\":9007199254740993,\"a\":\"<&>é\u{2028}\"},\"metadata\":{}}");
        let template =
            r#"{"$patch":"replace","metadata":{},"spec":{"a":"\u003c\u0026\u003eé\u2028","z":9007199254740992}}"#;
        assert_eq!(serde_json::to_string(&data).unwrap(), format!(r#"{{"spec":{{"template":{template}}}}}"#));
    }

    #[test]
    fn a_fingerprint_ignores_spelling_and_nulls_but_not_empty_maps() {
        let ours = data(r#"{"metadata":{},"spec":{"a":"<"}}"#).fingerprint();
        let stored = |spec: &str| {
            let template = format!(r#"{{"spec":{spec}, "metadata":{{"creationTimestamp":null}},"$patch":"replace"}}"#);
            let data: RevisionData = serde_json::from_str(&format!(r#"{{"spec":{{"template":{template}}}}}"#)).unwrap();
            data.fingerprint()
        };
        assert_eq!(stored(r#"{"a":"<"}"#), ours);
        assert_ne!(stored(r#"{"a":"<","emptyDir":{}}"#), ours);
    }

    #[test]
    fn a_template_comes_back_without_the_directive() {
        let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"hostname": "<"}});
        let restored = data(&template.to_string()).template().unwrap();
        assert_eq!(serde_json::to_value(restored).unwrap(), template);
    }

    #[test]
    fn the_revisions_of_other_controllers_decode() {
        for data in ["null", "[1]", r#""text""#, &("[".repeat(500) + &"]".repeat(500))] {
            let revision = format!(r#"{{"metadata":{{}},"data":{data}}}"#);
            assert!(serde_json::from_str::<ControllerRevision>(&revision).is_ok(), "{data}");
        }
    }
}
