//! Transcodes JSON into the messages of `proto/kubernetes.proto`, and so into just the fields that shoal decodes.

use std::{collections::BTreeMap, sync::LazyLock};

use jiff::Timestamp;
use prost::encoding::{WireType, encode_key, encode_varint};
use protox::file::File;
use serde_json::{Value, json};

/// The fields of each message.
static SCHEMA: LazyLock<BTreeMap<String, Vec<Field>>> = LazyLock::new(|| {
    let source = include_str!("../../../proto/kubernetes.proto");
    let file = File::from_source("kubernetes.proto", source).expect("the build has compiled the same file");
    let messages = file.file_descriptor_proto().message_type.iter().map(|message| {
        let fields = message.field.iter().flat_map(|field| {
            json_names(message.name(), field.name()).into_iter().map(|json_name| Field {
                number: field.number().unsigned_abs(),
                json_name,
                message: hidden_message(field.name()).unwrap_or(field.type_name()).to_owned(),
            })
        });
        (message.name().to_owned(), fields.collect())
    });
    messages.collect()
});

struct Field {
    number: u32,
    /// Empty for a message whose fields JSON has inline.
    json_name: String,
    /// Empty for a scalar, and for a message of which only the presence is read.
    message: String,
}

/// A field has several if its message stands for several of upstream's.
fn json_names(message: &str, field: &str) -> Vec<String> {
    let irregular: &[&str] = match (message, field) {
        ("Volume", "source") => &[""],
        ("AzureDiskVolumeSource", "uri") => &["diskURI"],
        ("VsphereVolumeSource", "path") => &["volumePath"],
        ("NodeSelector", "terms") => &["nodeSelectorTerms"],
        ("WeightedPodAffinityTerm", "term") => &["podAffinityTerm"],
        (_, "id") => &["pdName", "volumeID"],
        (_, "pod_cidrs") => &["podCIDRs"],
        (_, "pod_ips") => &["podIPs"],
        (_, "preferred") => &["preferredDuringSchedulingIgnoredDuringExecution"],
        (_, "required") => &["requiredDuringSchedulingIgnoredDuringExecution"],
        (_, "target_wwns") => &["targetWWNs"],
        _ => {
            let mut words = field.split('_');
            let first = words.next().unwrap_or_default().to_owned();
            return vec![words.fold(first, |name, word| name + &word[..1].to_uppercase() + &word[1..])];
        }
    };
    irregular.iter().map(|&name| name.to_owned()).collect()
}

/// The message in a field that is declared as `bytes`, so that it is decoded only on demand.
fn hidden_message(field: &str) -> Option<&'static str> {
    match field {
        "resources" => Some("Requirements"),
        "allocated_resources" | "limits" | "overhead" | "requests" => Some("Amount"),
        _ => None,
    }
}

pub(crate) fn has_message(name: &str) -> bool {
    SCHEMA.contains_key(name)
}

pub(crate) fn encode(message: &str, json: &Value) -> Vec<u8> {
    let mut out = Vec::new();
    for field in SCHEMA.get(message).into_iter().flatten() {
        field.encode(if field.json_name.is_empty() { json } else { &json[&field.json_name] }, &mut out);
    }
    out
}

/// A message of length-delimited fields.
pub(crate) fn delimited<'a>(fields: impl IntoIterator<Item = (u32, &'a [u8])>) -> Vec<u8> {
    let mut out = Vec::new();
    fields.into_iter().for_each(|(number, content)| put_bytes(number, content, &mut out));
    out
}

impl Field {
    fn encode(&self, value: &Value, out: &mut Vec<u8>) {
        let number = self.number;
        match (value, self.message.as_str()) {
            (Value::Null, _) => {}
            (Value::Array(items), _) => items.iter().for_each(|item| self.encode(item, out)),
            (Value::Bool(flag), _) => put_integer(number, i64::from(*flag), out),
            (Value::Number(integer), _) => put_integer(number, integer.as_i64().unwrap_or_default(), out),
            (Value::String(text), "Time") => {
                let time: Timestamp = text.parse().unwrap_or_default();
                let parts = json!({"seconds": time.as_second(), "nanos": time.subsec_nanosecond()});
                put_bytes(number, &encode("Time", &parts), out);
            }
            (Value::String(text), _) => put_bytes(number, text.as_bytes(), out),
            (Value::Object(map), message @ ("Entry" | "Amount")) => {
                for (key, value) in map {
                    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned).into_bytes();
                    let value = if message == "Amount" { delimited([(1, &*text)]) } else { text };
                    put_bytes(number, &delimited([(1, key.as_bytes()), (2, &value)]), out);
                }
            }
            (Value::Object(_), message) => put_bytes(number, &encode(message, value), out),
        }
    }
}

fn put_integer(number: u32, value: i64, out: &mut Vec<u8>) {
    encode_key(number, WireType::Varint, out);
    encode_varint(value.cast_unsigned(), out);
}

fn put_bytes(number: u32, content: &[u8], out: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, out);
    encode_varint(content.len() as u64, out);
    out.extend_from_slice(content);
}
