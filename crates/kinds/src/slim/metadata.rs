//! An object of any kind, reduced to its identity, owners and finalizers.

use serde::Deserialize;

use crate::{
    Decode, Meta, Object,
    wire::{DecodeError, Encoding, Payload, Wire, pb},
};

/// An object of any kind, with no labels and no annotations. Annotations can hold a copy of a Secret's data.
#[derive(Clone, Debug, Default, PartialEq, Eq, Object)]
pub struct Metadata {
    /// The metadata.
    pub meta: Meta,
}

impl Decode for Metadata {
    const WIRE: Wire = Wire::Metadata;

    /// Also decodes the metadata of a whole object.
    fn decode(payload: &Payload) -> Result<Self, DecodeError> {
        #[derive(Deserialize)]
        struct AnyObject {
            metadata: Meta,
        }
        let meta = match payload.encoding {
            Encoding::Json => payload.json::<AnyObject>()?.metadata,
            Encoding::Protobuf => super::meta(payload.protobuf::<pb::AnyObject>()?.metadata),
        };
        Ok(Self { meta: Meta { labels: Default::default(), annotations: Default::default(), ..meta } })
    }
}
