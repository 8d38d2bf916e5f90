//! A Secret's data.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use shoal_runtime::{Kind, TextMap};

pub(super) const SECRET: &Kind = &Kind::namespaced("", "v1", "Secret", "secrets");

/// It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct SecretData(TextMap);

impl SecretData {
    /// The value under `key`, which is empty if there is none.
    pub(super) fn get(&self, key: &str) -> Vec<u8> {
        self.0.get(key).and_then(|value| BASE64_STANDARD.decode(value).ok()).unwrap_or_default()
    }

    pub(super) fn set(&mut self, key: &str, value: &str) {
        self.0.insert(key, BASE64_STANDARD.encode(value));
    }
}
