//! JSON that is read in part, and written back whole.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::value::RawValue;

/// A value as the server sent it, with a typed view `T` of the fields that we read. It serialises as the original,
/// so fields that this release has never heard of survive. Pod templates are the main use.
#[derive(Clone, derive_more::Deref)]
pub struct Opaque<T> {
    #[deref]
    view: T,
    raw: Box<RawValue>,
}

impl<T> Opaque<T> {
    /// The original JSON.
    pub fn raw(&self) -> &RawValue {
        &self.raw
    }

    /// The original as a tree, to edit or to compare.
    pub fn to_value(&self) -> serde_json::Result<serde_json::Value> {
        serde_json::from_str(self.raw.get())
    }
}

/// Compares the text, which the server spells the same way for equal values.
impl<T> PartialEq for Opaque<T> {
    fn eq(&self, other: &Self) -> bool {
        self.raw.get() == other.raw.get()
    }
}

impl<T: Default> Default for Opaque<T> {
    fn default() -> Self {
        Self { view: T::default(), raw: RawValue::NULL.to_owned() }
    }
}

impl<T> fmt::Debug for Opaque<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.raw.get())
    }
}

impl<T> Serialize for Opaque<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.raw.serialize(serializer)
    }
}

impl<'de, T: de::DeserializeOwned> Deserialize<'de> for Opaque<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let view = serde_json::from_str(raw.get()).map_err(de::Error::custom)?;
        Ok(Self { view, raw })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_fields_survive() {
        #[derive(Deserialize)]
        struct Spec {
            replicas: i32,
        }
        let text = r#"{"replicas":3,"fromTheFuture":{"a":[1.50,"\u003c"]}}"#;
        let spec: Opaque<Spec> = serde_json::from_str(text).unwrap();
        assert_eq!(spec.replicas, 3);
        assert_eq!(serde_json::to_string(&spec).unwrap(), text);
    }
}
