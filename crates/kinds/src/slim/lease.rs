//! The slim Lease.

use jiff::Timestamp;

use crate::{
    Decode, Meta, Object, Resource, Text,
    wire::{DecodeError, Payload, Wire, pb},
};

/// A Lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Object, Resource)]
#[resource(namespaced("coordination.k8s.io", "v1", "Lease", "leases"))]
pub struct Lease {
    /// The metadata.
    pub meta: Meta,
    /// Who holds it. Empty when it is free.
    pub holder: Text,
    /// When it was last renewed, by the holder's clock. Compare it only for equality.
    pub renew_time: Option<Timestamp>,
    /// How long others must see no renewal before they take it.
    pub duration_seconds: Option<i32>,
}

impl Decode for Lease {
    const WIRE: Wire = Wire::Protobuf;

    fn decode(payload: &Payload) -> Result<Self, DecodeError> {
        let lease: pb::Lease = payload.protobuf()?;
        let spec = lease.spec.unwrap_or_default();
        Ok(Self {
            meta: super::meta(lease.metadata),
            holder: super::text(&spec.holder_identity),
            renew_time: super::time(spec.renew_time),
            duration_seconds: spec.lease_duration_seconds,
        })
    }
}
