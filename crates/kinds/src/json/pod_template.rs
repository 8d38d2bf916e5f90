//! The pod template of any workload.

use serde::Deserialize;

use crate::{Meta, Opaque};

/// A pod template, kept whole. `Spec` is the part of the pod's spec that a controller reads.
pub type PodTemplate<Spec = Unread> = Opaque<TemplateView<Spec>>;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct TemplateView<Spec> {
    #[serde(default, rename = "metadata")]
    pub meta: Meta,
    #[serde(default)]
    pub spec: Spec,
}

/// A pod's spec, for a controller that only copies it.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Unread {}
