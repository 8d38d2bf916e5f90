//! Object metadata.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser::SerializeMap};
use shoal_sharding::{Class, Identity, Layout, Location, OwnerIdentity, Slot, is_slot_label};

use super::{Kind, Text, TextMap};
use crate::api_struct;

/// Tells an object from every other that has had, or will have, its name.
#[derive(
    Clone,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    derive_more::Display,
    derive_more::From,
)]
#[serde(transparent)]
#[from(&str)]
pub struct Uid(pub Text);

impl Uid {
    /// The UID as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// A resourceVersion. Within one kind, a later write has a greater one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
pub struct Version(pub u64);

impl Version {
    /// The version of an object that is not stored yet, or whose aggregated server does not count in numbers.
    pub const NONE: Self = Self(0);

    pub(crate) fn parse(text: &str) -> Self {
        Self(text.parse().unwrap_or(0))
    }

    /// `None` for [`Version::NONE`].
    pub fn known(self) -> Option<Self> {
        (self != Self::NONE).then_some(self)
    }
}

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Text::deserialize(deserializer).map(|text| Self::parse(&text))
    }
}

/// Names an object within its kind.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectKey {
    /// Empty for a cluster-scoped object.
    pub namespace: Text,
    /// The object's name.
    pub name: Text,
}

impl ObjectKey {
    /// The key of a namespaced object.
    pub fn new(namespace: impl Into<Text>, name: impl Into<Text>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    /// The key of a cluster-scoped object.
    pub fn cluster_scoped(name: impl Into<Text>) -> Self {
        Self::new("", name)
    }

    /// No object has a name that does not, and its path would be that of something else.
    pub fn fits_in_a_path(&self) -> bool {
        !matches!(self.name.as_str(), "" | "." | "..") && !self.name.contains(['/', '%'])
    }

    /// The namespace that the object is in, or that it is.
    pub fn territory(&self) -> &Text {
        if self.namespace.is_empty() { &self.name } else { &self.namespace }
    }

    /// The home slot of that namespace.
    pub fn home(&self) -> Slot {
        Slot::home(self.territory())
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => self.name.fmt(f),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}

/// An entry of `metadata.ownerReferences`. It can be written back without loss.
#[api_struct(derive(Clone, Debug, PartialEq, Eq, Hash, Serialize), omit_none)]
pub struct OwnerReference {
    /// The owner's `apiVersion`.
    pub api_version: Text,
    /// The owner's kind.
    pub kind: Text,
    /// The owner's name.
    pub name: Text,
    /// The owner's UID.
    pub uid: Uid,
    /// Whether this owner is the one that manages the object.
    pub controller: Option<bool>,
    /// Whether a foreground deletion of the owner waits for the object.
    pub block_owner_deletion: Option<bool>,
}

impl OwnerReference {
    /// The reference that makes `owner` an object's controller.
    pub fn controlling(kind: &Kind, owner: &Meta) -> Self {
        Self {
            api_version: kind.api_version(),
            kind: kind.name.clone(),
            name: owner.name.clone(),
            uid: owner.uid.clone(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        }
    }

    /// The owner's API group.
    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    /// Whether the owner is of `kind`, in any version.
    pub fn is(&self, kind: &Kind) -> bool {
        self.kind == kind.name && self.group() == kind.group
    }

    fn identity(&self) -> OwnerIdentity<'_> {
        let class = Class::of(self.group(), &self.kind);
        OwnerIdentity { class, name: &self.name, controller: self.controller == Some(true) }
    }
}

/// An object's `metadata`, less `managedFields`, which the server keeps when a write leaves them out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(remote = "Self", default, rename_all = "camelCase")]
pub struct Meta {
    /// The name.
    pub name: Text,
    /// The prefix from which the name was, or is to be, generated.
    pub generate_name: Text,
    /// Empty for a cluster-scoped object.
    pub namespace: Text,
    /// The UID.
    pub uid: Uid,
    /// The version of the last write.
    pub resource_version: Version,
    /// Counts the changes to the spec.
    pub generation: i64,
    /// When the object was created.
    #[serde(with = "super::time")]
    pub creation_timestamp: Option<Timestamp>,
    /// Set once deletion was asked for: the time at which the grace period ends.
    #[serde(with = "super::time")]
    pub deletion_timestamp: Option<Timestamp>,
    /// The grace period of that deletion.
    pub deletion_grace_period_seconds: Option<i64>,
    /// The labels, less any slot label. So no controller can act on one, or copy it, by accident.
    pub labels: TextMap,
    /// The slot labels of all fleets. They belong to the runtime, and are kept so that an update preserves them.
    #[serde(skip)]
    pub slot_labels: TextMap,
    /// The annotations. The slim kinds keep only Kubernetes' own.
    pub annotations: TextMap,
    /// The owners.
    pub owner_references: Vec<OwnerReference>,
    /// What must be done before the object can go.
    pub finalizers: Vec<Text>,
}

impl Meta {
    /// The object's key.
    pub fn key(&self) -> ObjectKey {
        ObjectKey { namespace: self.namespace.clone(), name: self.name.clone() }
    }

    /// The reference to the object's controller.
    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller == Some(true))
    }

    /// The key of the object's controller, if that is of the namespaced `kind`.
    pub fn controller_key(&self, kind: &Kind) -> Option<ObjectKey> {
        let owner = self.controller().filter(|owner| owner.is(kind))?;
        Some(ObjectKey { namespace: self.namespace.clone(), name: owner.name.clone() })
    }

    /// Whether the object with this UID is the controller.
    pub fn is_controlled_by(&self, owner: &Uid) -> bool {
        self.controller().is_some_and(|controller| controller.uid == *owner)
    }

    /// Whether deletion was asked for.
    pub fn is_terminating(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    /// Whether the object bears `finalizer`.
    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|candidate| candidate == finalizer)
    }

    /// Where this object, of a namespaced `kind`, lives.
    pub fn locate(&self, kind: &Kind, layout: &Layout) -> Location {
        let owners = self.owner_references.iter().map(OwnerReference::identity);
        layout.locate(Identity { class: kind.class(), namespace: &self.namespace, name: &self.name, owners })
    }

    /// Whether nothing is left to keep a terminating object in storage.
    pub fn is_finalized(&self) -> bool {
        self.is_terminating() && self.finalizers.is_empty() && self.deletion_grace_period_seconds.unwrap_or(0) == 0
    }

    pub(crate) fn with_slot_labels_set_apart(mut self) -> Self {
        self.slot_labels = self.labels.extract(is_slot_label);
        self
    }
}

impl<'de> Deserialize<'de> for Meta {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer).map(Self::with_slot_labels_set_apart)
    }
}

/// Writes what a client may set. The server keeps the generation and the timestamps by itself.
impl Serialize for Meta {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        struct AllLabels<'a>(&'a Meta);

        impl Serialize for AllLabels<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let ordinary = self.0.labels.iter().filter(|(key, _)| !is_slot_label(key));
                serializer.collect_map(ordinary.chain(self.0.slot_labels.iter()))
            }
        }

        let mut map = serializer.serialize_map(None)?;
        let texts = [
            ("name", &self.name),
            ("generateName", &self.generate_name),
            ("namespace", &self.namespace),
            ("uid", &self.uid.0),
        ];
        for (field, text) in texts.into_iter().filter(|(_, text)| !text.is_empty()) {
            map.serialize_entry(field, text)?;
        }
        if let Some(version) = self.resource_version.known() {
            map.serialize_entry("resourceVersion", &version)?;
        }
        if !(self.labels.is_empty() && self.slot_labels.is_empty()) {
            map.serialize_entry("labels", &AllLabels(self))?;
        }
        if !self.annotations.is_empty() {
            map.serialize_entry("annotations", &self.annotations)?;
        }
        if !self.owner_references.is_empty() {
            map.serialize_entry("ownerReferences", &self.owner_references)?;
        }
        if !self.finalizers.is_empty() {
            map.serialize_entry("finalizers", &self.finalizers)?;
        }
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_client_may_set_survives_a_round_trip() {
        let written = json!({
            "name": "web-1", "generateName": "web-", "namespace": "shop", "uid": "u", "resourceVersion": "7",
            "labels": {"app": "web", "shoal.dev/slot": "3", "db.shoal.dev/slot": "4"},
            "annotations": {"note": "<é>"},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "o", "controller": false}],
            "finalizers": ["orphan"],
        });
        let meta: Meta = serde_json::from_value(written.clone()).unwrap();
        assert_eq!(meta.labels, TextMap::from([("app", "web")]));
        assert_eq!(serde_json::to_value(&meta).unwrap(), written);
    }

    #[test]
    fn a_template_s_metadata_decodes() {
        let meta: Meta = serde_json::from_value(json!({"creationTimestamp": null, "labels": null})).unwrap();
        assert_eq!(meta, Meta::default());
    }
}
