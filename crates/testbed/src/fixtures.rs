//! Small objects to start a test from, and ways to read the ones that come back.
//!
//! Each fixture called `NAME` has, selects or stamps out the label `app=NAME`. Change one by indexing, or with
//! [`Json::with`].

use serde_json::{Value, json};

/// The image of every fixture. The simulated nodes start it at once.
pub const IMAGE: &str = "app:1";

/// A Namespace.
pub fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

/// A ConfigMap: the simplest thing that can own or be owned.
pub fn config_map(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata(name)})
}

/// A pod template with one container, `app`, whose port 8080 is named `http`.
pub fn template(name: &str) -> Value {
    json!({
        "metadata": {"labels": {"app": name}},
        "spec": {"containers": [{"name": "app", "image": IMAGE, "ports": [{"name": "http", "containerPort": 8080}]}]},
    })
}

/// A Pod like those of [`template`].
pub fn pod(name: &str) -> Value {
    template(name).with(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}))
}

/// A Deployment of [`template`].
pub fn deployment(name: &str, replicas: u32) -> Value {
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": metadata(name),
        "spec": {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template(name)},
    })
}

/// A ReplicaSet of [`template`].
pub fn replica_set(name: &str, replicas: u32) -> Value {
    deployment(name, replicas).with(json!({"kind": "ReplicaSet"}))
}

/// A Service whose port 80, `http`, leads to port 8080.
pub fn service(name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata(name),
        "spec": {"selector": {"app": name}, "ports": [{"name": "http", "port": 80, "targetPort": 8080}]},
    })
}

/// A reference that makes a stored object an owner, though not the controller, and blocks its foreground deletion.
pub fn owner_reference(owner: &Value) -> Value {
    json!({
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner.name(),
        "uid": owner.uid(),
        "blockOwnerDeletion": true,
    })
}

fn metadata(name: &str) -> Value {
    json!({"name": name, "labels": {"app": name}})
}

/// Shorthands for a Kubernetes object held as JSON.
pub trait Json {
    /// The object after a JSON merge patch: lists are replaced whole, and `null` removes a field.
    #[must_use]
    fn with(self, patch: Value) -> Self;
    /// Its name, or nothing.
    fn name(&self) -> &str;
    /// Its UID, or nothing.
    fn uid(&self) -> &str;
    /// Its condition of one type, or `null`.
    fn condition(&self, kind: &str) -> &Value;
}

impl Json for Value {
    fn with(self, patch: Value) -> Self {
        let Value::Object(changes) = patch else { return patch };
        let mut fields = if let Value::Object(fields) = self { fields } else { serde_json::Map::new() };
        for (key, change) in changes {
            let old = fields.remove(&key).unwrap_or_default();
            if !change.is_null() {
                fields.insert(key, old.with(change));
            }
        }
        Value::Object(fields)
    }

    fn name(&self) -> &str {
        self["metadata"]["name"].as_str().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self["metadata"]["uid"].as_str().unwrap_or_default()
    }

    fn condition(&self, kind: &str) -> &Value {
        let mut conditions = self["status"]["conditions"].as_array().into_iter().flatten();
        conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_merges_maps_replaces_lists_and_removes_nulls() {
        let merged = json!({"a": {"b": 1, "c": 2}, "d": [1, 2]}).with(json!({"a": {"b": null, "e": 3}, "d": [4]}));
        assert_eq!(merged, json!({"a": {"c": 2, "e": 3}, "d": [4]}));
    }
}
