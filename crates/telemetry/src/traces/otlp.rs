//! OTLP's JSON encoding of spans. Ids are hexadecimal, 64-bit numbers are strings, and enums are numbers.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde_json::json;

use super::Record;

const KIND_INTERNAL: u8 = 1;
const KIND_CLIENT: u8 = 3;
const STATUS_ERROR: u8 = 2;

/// The value of an attribute.
#[derive(Serialize)]
pub enum Value {
    #[serde(rename = "stringValue")]
    Text(String),
    #[serde(rename = "intValue")]
    Integer(String),
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<u16> for Value {
    fn from(number: u16) -> Self {
        Self::Integer(number.to_string())
    }
}

/// An `ExportTraceServiceRequest`.
pub(super) fn request<'a>(resource: &[(&str, Value)], spans: impl Iterator<Item = &'a Record>) -> String {
    let scope = json!({"name": env!("CARGO_PKG_NAME"), "version": env!("CARGO_PKG_VERSION")});
    let spans: Vec<_> = spans.map(span).collect();
    json!({"resourceSpans": [{
        "resource": {"attributes": attributes(resource)},
        "scopeSpans": [{"scope": scope, "spans": spans}],
    }]})
    .to_string()
}

fn span(record: &Record) -> serde_json::Value {
    let nanos = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string();
    json!({
        "traceId": record.ids.trace.to_string(),
        "spanId": format!("{:016x}", record.ids.span),
        "parentSpanId": record.parent.map(|parent| format!("{parent:016x}")).unwrap_or_default(),
        "name": record.name,
        "kind": if record.parent.is_some() { KIND_CLIENT } else { KIND_INTERNAL },
        "startTimeUnixNano": nanos(record.start),
        "endTimeUnixNano": nanos(record.end),
        "attributes": attributes(&record.attributes),
        "status": record.error.as_ref().map_or(json!({}), |error| json!({"code": STATUS_ERROR, "message": error})),
    })
}

fn attributes(attributes: &[(&str, Value)]) -> serde_json::Value {
    attributes.iter().map(|(key, value)| json!({"key": key, "value": value})).collect()
}
