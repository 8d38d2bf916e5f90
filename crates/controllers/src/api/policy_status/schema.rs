//! The shape of a kind, from the server's OpenAPI document.

use serde::Deserialize;
use serde_json::{Value, json};
use shoal_seams::HashMap;

#[derive(Deserialize)]
pub(super) struct OpenApi {
    components: Components,
}

#[derive(Deserialize)]
struct Components {
    schemas: HashMap<String, Value>,
}

impl OpenApi {
    pub(super) fn root(&self, group: &str, version: &str, kind: &str) -> Option<Type<'_>> {
        let wanted = json!({"group": group, "version": version, "kind": kind});
        let describes = |schema: &&Value| {
            schema["x-kubernetes-group-version-kind"].as_array().is_some_and(|kinds| kinds.contains(&wanted))
        };
        Some(Type { document: self, schema: self.components.schemas.values().find(describes)? })
    }
}

/// The type of a value. Where that is not known for certain, there is none.
#[derive(Clone, Copy)]
pub(super) struct Type<'a> {
    document: &'a OpenApi,
    schema: &'a Value,
}

/// The type has fields, and not that one.
pub(super) struct Undefined;

impl<'a> Type<'a> {
    pub(super) fn field(self, name: &str) -> Result<Option<Self>, Undefined> {
        match self.schema["properties"].as_object() {
            // Underscores in pairs stand for characters that a CEL name cannot have.
            Some(fields) if !name.contains("__") => Ok(self.follow(fields.get(name).ok_or(Undefined)?)),
            _ => Ok(self.follow(&self.schema["additionalProperties"])),
        }
    }

    /// The type of a list's items.
    pub(super) fn item(self) -> Option<Self> {
        self.follow(&self.schema["items"])
    }

    /// The type of what indexing a list or a map gives.
    pub(super) fn element(self) -> Option<Self> {
        self.item().or_else(|| self.follow(&self.schema["additionalProperties"]))
    }

    /// A reference that has a description beside it comes wrapped in `allOf`.
    fn follow(self, schema: &'a Value) -> Option<Self> {
        let schema = match schema["$ref"].as_str().or(schema["allOf"][0]["$ref"].as_str()) {
            Some(path) => self.document.components.schemas.get(path.strip_prefix("#/components/schemas/")?)?,
            None => schema,
        };
        schema.is_object().then_some(Self { schema, ..self })
    }
}
