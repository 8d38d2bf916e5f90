//! The PersistentVolumeClaim. No role may patch one, so its spec and status are kept whole, to be written back.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::WorkloadCondition;
use crate::{Meta, Object, Opaque, Quantity, Resource, Selector, Term, Text, Truth, api_struct};

/// Older than `storageClassName`, which it overrides. Volumes bear it too.
pub const CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";

/// Marks a claim that has been bound, whatever has happened since.
pub const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";

/// The condition that says since when no pod has used a claim.
pub const UNUSED: &str = "Unused";

#[api_struct(derive(Clone, Debug, Object, Resource))]
#[resource(namespaced("", "v1", "PersistentVolumeClaim", "persistentvolumeclaims"))]
#[object(index = Self::terms)]
pub struct PersistentVolumeClaim {
    pub meta: Meta,
    pub spec: Opaque<ClaimSpec>,
    pub status: Opaque<ClaimStatus>,
}

#[api_struct(derive(Clone, Debug))]
pub struct ClaimSpec {
    pub access_modes: Vec<Text>,
    pub selector: Option<Box<Selector>>,
    pub resources: ClaimResources,
    pub volume_name: Text,
    pub volume_mode: VolumeMode,
    /// `None` asks for the default class, and an empty name for no class.
    pub storage_class_name: Option<Text>,
    pub volume_attributes_class_name: Text,
}

#[api_struct(derive(Clone, Debug))]
pub struct ClaimResources {
    pub requests: Size,
}

/// A list of resources, of which only one means anything for a volume.
#[api_struct(derive(Clone, Copy, Debug, Serialize))]
pub struct Size {
    pub storage: Quantity,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum VolumeMode {
    Block,
    /// Before 1.34, the server took any text in a StatefulSet's claim template.
    #[default]
    #[serde(other)]
    Filesystem,
}

#[api_struct(derive(Clone, Debug))]
pub struct ClaimStatus {
    pub phase: ClaimPhase,
    pub access_modes: Vec<Text>,
    pub capacity: Size,
    pub allocated_resources: Size,
    pub current_volume_attributes_class_name: Text,
    pub modify_volume_status: Modification,
    /// The status of the condition [`UNUSED`].
    #[serde(rename = "conditions", deserialize_with = "unused")]
    pub unused: Truth,
}

fn unused<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Truth, D::Error> {
    let conditions = Vec::<WorkloadCondition>::deserialize(deserializer)?;
    Ok(WorkloadCondition::find(&conditions, UNUSED).map_or(Truth::Unknown, |condition| condition.status))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum ClaimPhase {
    Bound,
    Lost,
    #[default]
    #[serde(other)]
    Pending,
}

#[api_struct(derive(Clone, Debug))]
pub struct Modification {
    pub target_volume_attributes_class_name: Text,
}

impl PersistentVolumeClaim {
    /// The term that finds the claims that name a volume.
    pub fn naming_volume(volume: &str) -> Term {
        Term::new("volume", &[volume])
    }

    /// The term that finds the claims of a class that are [looking](Self::is_looking) for a volume.
    pub fn looking_in(class: &str) -> Term {
        Term::new("looking", &[class])
    }

    /// The term that finds the claims with a class among their [attributes classes](Self::attributes_classes).
    pub fn with_attributes_class(class: &str) -> Term {
        Term::new("attributes-class", &[class])
    }

    /// Empty for none.
    pub fn storage_class(&self) -> &str {
        self.meta.annotations.get(CLASS_ANNOTATION).or(self.spec.storage_class_name.as_deref()).unwrap_or_default()
    }

    /// The VolumeAttributesClasses that it asks for, has, and is changing to.
    pub fn attributes_classes(&self) -> impl Iterator<Item = &str> {
        let classes = [
            &self.spec.volume_attributes_class_name,
            &self.status.current_volume_attributes_class_name,
            &self.status.modify_volume_status.target_volume_attributes_class_name,
        ];
        classes.into_iter().map(Text::as_str).filter(|class| !class.is_empty())
    }

    /// The whole status, to edit and write back.
    pub fn status_fields(&self) -> serde_json::Result<Map<String, Value>> {
        serde_json::from_str::<Option<_>>(self.status.raw().get()).map(Option::unwrap_or_default)
    }

    pub fn was_bound(&self) -> bool {
        self.meta.annotations.contains(BIND_COMPLETED)
    }

    /// Whether any volume that fits will do.
    pub fn is_looking(&self) -> bool {
        self.spec.volume_name.is_empty() && !self.was_bound()
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        terms.extend(self.is_looking().then(|| Self::looking_in(self.storage_class())));
        terms.extend((!self.spec.volume_name.is_empty()).then(|| Self::naming_volume(&self.spec.volume_name)));
        terms.extend(self.attributes_classes().map(Self::with_attributes_class));
    }
}
