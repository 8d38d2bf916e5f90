//! Claims and volumes for unit tests. Each is `ReadWriteOnce` and 1 GiB, but for the fields that are given.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use shoal_runtime::kinds::{PersistentVolume, PersistentVolumeClaim};

/// The claim `shop/data`, with the UID `mine`.
pub(super) fn claim(changes: Value) -> PersistentVolumeClaim {
    let plain = json!({
        "metadata": {"namespace": "shop", "name": "data", "uid": "mine"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
        "status": {"phase": "Pending"},
    });
    changed(plain, changes)
}

pub(super) fn volume(name: &str, changes: Value) -> PersistentVolume {
    let plain = json!({
        "metadata": {"name": name},
        "spec": {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}},
        "status": {"phase": "Available"},
    });
    changed(plain, changes)
}

/// A reference to a claim called `shop/data`.
pub(super) fn reference(uid: &str) -> Value {
    json!({"namespace": "shop", "name": "data", "uid": uid})
}

fn changed<T: DeserializeOwned>(mut object: Value, changes: Value) -> T {
    for (part, fields) in changes.as_object().unwrap() {
        object[part].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    }
    serde_json::from_str(&object.to_string()).unwrap()
}
