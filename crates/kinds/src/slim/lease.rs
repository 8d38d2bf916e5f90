//! The slim Lease.

use jiff::Timestamp;

use crate::{
    Decode, Meta, Object, Resource,
    wire::{DecodeError, Payload, Wire, pb},
};

/// A Lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Object, Resource)]
#[resource(namespaced("coordination.k8s.io", "v1", "Lease", "leases"))]
pub struct Lease {
    /// The metadata.
    pub meta: Meta,
    /// When it was last renewed, by the holder's clock. Compare it only for equality.
    pub renew_time: Option<Timestamp>,
}

impl Decode for Lease {
    const WIRE: Wire = Wire::Protobuf;

    fn decode(payload: &Payload) -> Result<Self, DecodeError> {
        let lease: pb::Lease = payload.protobuf()?;
        let spec = lease.spec.unwrap_or_default();
        Ok(Self { meta: super::meta(lease.metadata), renew_time: super::time(spec.renew_time) })
    }
}
