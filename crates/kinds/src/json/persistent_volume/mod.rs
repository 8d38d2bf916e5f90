//! The PersistentVolume. The binder may not patch one, so its spec is kept whole, to be written back.

mod backend;

pub use backend::{Backend, Disk, driver_replacing};
use serde::{Deserialize, Serialize};

use super::persistent_volume_claim::{CLASS_ANNOTATION, Size, VolumeMode};
use crate::{Meta, Object, ObjectKey, Opaque, Resource, Term, Text, Uid, api_struct};

#[derive(Debug, Deserialize, Object, Resource)]
#[serde(try_from = "Stored")]
#[resource(cluster_scoped("", "v1", "PersistentVolume", "persistentvolumes"))]
#[object(index = Self::terms)]
pub struct PersistentVolume {
    pub meta: Meta,
    pub spec: Opaque<VolumeSpec>,
    pub status: VolumeStatus,
    pub backend: Backend,
}

#[derive(Deserialize)]
struct Stored {
    metadata: Meta,
    spec: Opaque<VolumeSpec>,
    #[serde(default)]
    status: VolumeStatus,
}

impl TryFrom<Stored> for PersistentVolume {
    type Error = serde_json::Error;

    fn try_from(Stored { metadata, spec, status }: Stored) -> serde_json::Result<Self> {
        Ok(Self { backend: Backend::of(&metadata, &spec)?, meta: metadata, spec, status })
    }
}

#[api_struct(derive(Debug))]
pub struct VolumeSpec {
    pub capacity: Size,
    pub access_modes: Vec<Text>,
    pub claim_ref: Option<ClaimReference>,
    #[serde(rename = "persistentVolumeReclaimPolicy")]
    pub reclaim_policy: ReclaimPolicy,
    pub storage_class_name: Text,
    pub volume_mode: VolumeMode,
    pub volume_attributes_class_name: Text,
}

#[api_struct(derive(Debug, PartialEq))]
pub struct ClaimReference {
    pub namespace: Text,
    pub name: Text,
    /// Empty while the volume is only reserved for whichever claim has the name.
    pub uid: Uid,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum ReclaimPolicy {
    Delete,
    Recycle,
    #[default]
    #[serde(other)]
    Retain,
}

#[api_struct(derive(Debug))]
pub struct VolumeStatus {
    pub phase: VolumePhase,
    pub reason: Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum VolumePhase {
    Available,
    Bound,
    Released,
    Failed,
    #[default]
    #[serde(other)]
    Pending,
}

impl ClaimReference {
    pub fn key(&self) -> ObjectKey {
        ObjectKey::new(self.namespace.clone(), self.name.clone())
    }

    pub fn is_reservation(&self) -> bool {
        self.uid.as_str().is_empty()
    }
}

impl PersistentVolume {
    /// The term that finds the volumes of a class that are [free](Self::is_free).
    pub fn free_in(class: &str) -> Term {
        Term::new("free", &[class])
    }

    /// The term that finds the volumes that name a claim, or an earlier one of that name.
    pub fn naming_claim(claim: &ObjectKey) -> Term {
        Term::new("claim", &[claim.namespace.as_str(), claim.name.as_str()])
    }

    /// The term that finds the volumes that stand for a [`Disk`]. There may be several, in several namespaces.
    pub fn on_disk(disk: &str) -> Term {
        Term::new("disk", &[disk])
    }

    /// The term that finds the volumes of a VolumeAttributesClass.
    pub fn with_attributes_class(class: &str) -> Term {
        Term::new("attributes-class", &[class])
    }

    /// Empty for none.
    pub fn storage_class(&self) -> &str {
        self.meta.annotations.get(CLASS_ANNOTATION).unwrap_or(&self.spec.storage_class_name)
    }

    /// Whether any claim may take it.
    pub fn is_free(&self) -> bool {
        self.spec.claim_ref.is_none() && self.status.phase == VolumePhase::Available
    }

    /// Whether it is bound to this very claim.
    pub fn is_bound_to(&self, claim: &Meta) -> bool {
        self.spec.claim_ref.as_ref().is_some_and(|it| it.uid == claim.uid && it.key() == claim.key())
    }

    /// Whether it is bound to this claim, or reserved for it.
    pub fn is_meant_for(&self, claim: &Meta) -> bool {
        let is_reserved = |it: &ClaimReference| it.is_reservation() && it.key() == claim.key();
        self.is_bound_to(claim) || self.spec.claim_ref.as_ref().is_some_and(is_reserved)
    }

    pub fn disk(&self) -> Option<&Disk> {
        match &self.backend {
            Backend::Disk(disk) => Some(disk),
            Backend::HostPath(_) | Backend::Nfs | Backend::Flex | Backend::Other => None,
        }
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        let attributes = &self.spec.volume_attributes_class_name;
        terms.extend(self.is_free().then(|| Self::free_in(self.storage_class())));
        terms.extend(self.spec.claim_ref.as_ref().map(|claim| Self::naming_claim(&claim.key())));
        terms.extend(self.disk().map(|disk| Self::on_disk(&disk.name)));
        terms.extend((!attributes.is_empty()).then(|| Self::with_attributes_class(attributes)));
    }
}
