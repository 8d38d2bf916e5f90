//! One version of one object. It never changes, so every list, watch and reply shares its encodings.

use std::{fmt, ops::Deref, sync::OnceLock};

use bytes::Bytes;
use jiff::Timestamp;
use serde_json::Value;

use crate::{encoding::Form, kinds::Kind};

/// One version of an object. It dereferences to its JSON.
pub struct Object {
    pub(crate) kind: &'static Kind,
    /// See [`key`].
    pub(crate) key: String,
    version: u64,
    json: Value,
    encodings: [OnceLock<Bytes>; Form::COUNT],
}

/// Where an object is kept within its kind. Lists come in this order.
pub(crate) fn key(namespace: &str, name: &str) -> String {
    [namespace, "/", name].concat()
}

/// A string, which is empty if it is missing.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// An array, which is empty if it is missing.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A `metav1.Time`, which has whole seconds.
pub(crate) fn time(second: i64) -> Value {
    Timestamp::from_second(second).unwrap_or(Timestamp::MAX).to_string().into()
}

impl Object {
    /// A `version` of 0 is none, as after a dry run of a creation.
    pub(crate) fn new(kind: &'static Kind, mut json: Value, version: u64) -> Self {
        let meta = &mut json["metadata"];
        if version > 0 {
            meta["resourceVersion"] = version.to_string().into();
        }
        let key = key(text(&meta["namespace"]), text(&meta["name"]));
        Self { kind, key, version, json, encodings: Default::default() }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.key.split_once('/').unwrap_or_default().1
    }

    /// Its namespace, which is empty for a cluster-scoped kind.
    pub fn namespace(&self) -> &str {
        self.key.split_once('/').unwrap_or_default().0
    }

    /// Its UID.
    pub fn uid(&self) -> &str {
        text(&self.json["metadata"]["uid"])
    }

    /// Its resourceVersion.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The value of one of its labels.
    pub fn label(&self, key: &str) -> Option<&str> {
        self.json["metadata"]["labels"][key].as_str()
    }

    /// Whether it has a deletion timestamp.
    pub fn is_terminating(&self) -> bool {
        !self.json["metadata"]["deletionTimestamp"].is_null()
    }

    /// A copy to edit.
    pub fn to_json(&self) -> Value {
        self.json.clone()
    }

    /// As an item of a list, which does not name its type.
    pub(crate) fn encoded(&self, form: Form) -> &Bytes {
        self.encodings[form.index()].get_or_init(|| form.item(self.kind, &self.json))
    }
}

impl Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.json
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.json, f)
    }
}
