//! The API server's two encodings: single objects here; lists, watches and request bodies in the submodules.

mod body;
mod list;
mod watch;

pub use body::encode_body;
use bytes::Bytes;
use http::{HeaderMap, header::CONTENT_TYPE};
pub use list::ListDecoder;
use prost::Message;
use serde::{Deserialize, de::DeserializeOwned};
pub use watch::{EventType, WatchDecoder, WatchEvent};

use crate::Text;

/// The messages of `proto/kubernetes.proto`.
#[allow(missing_docs, reason = "generated code")]
pub mod pb {
    include!(concat!(env!("OUT_DIR"), "/shoal.kubernetes.rs"));
}

const MAGIC: &[u8] = b"k8s\0";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// etcd stores no more than 1.5 MiB in one value by default. Far beyond that, a length is corrupt.
const MAX_OBJECT_BYTES: usize = 64 << 20;

/// The form in which objects are asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    /// Whole objects, as JSON.
    Json,
    /// Whole objects, as protobuf, which costs the server a quarter as much.
    Protobuf,
    /// Only the metadata, in whichever encoding the server has.
    Metadata,
}

macro_rules! accept_metadata {
    ($kind:literal) => {
        concat!(
            "application/vnd.kubernetes.protobuf;as=",
            $kind,
            ";g=meta.k8s.io;v=v1,application/json;as=",
            $kind,
            ";g=meta.k8s.io;v=v1,application/json"
        )
    };
}

impl Wire {
    /// The `Accept` header for an object or a watch.
    pub fn accept(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Protobuf => PROTOBUF,
            Self::Metadata => accept_metadata!("PartialObjectMetadata"),
        }
    }

    /// The `Accept` header for a list.
    pub fn accept_list(self) -> &'static str {
        match self {
            Self::Metadata => accept_metadata!("PartialObjectMetadataList"),
            Self::Json | Self::Protobuf => self.accept(),
        }
    }
}

/// The encoding in which the server did answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// JSON.
    Json,
    /// Kubernetes' protobuf.
    Protobuf,
}

impl Encoding {
    /// The encoding that a reply's headers name.
    pub fn of(headers: &HeaderMap) -> Self {
        let protobuf = headers.get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(PROTOBUF.as_bytes()));
        if protobuf { Self::Protobuf } else { Self::Json }
    }
}

/// Bytes from the server are not what they should be.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    /// Bad JSON, or JSON of another shape.
    #[error("{0}")]
    Json(#[from] serde_json::Error),
    /// Bad protobuf.
    #[error("{0}")]
    Protobuf(#[from] prost::DecodeError),
    /// What surrounds the objects is wrong.
    #[error("{0}")]
    Framing(&'static str),
}

/// One encoded object.
#[derive(Clone, Debug)]
pub struct Payload {
    /// How its bytes are to be read.
    pub encoding: Encoding,
    bytes: Bytes,
    /// The kind that a protobuf envelope named.
    declared_kind: Option<Text>,
}

impl Payload {
    /// An object with nothing around it, as in a list.
    pub fn bare(encoding: Encoding, bytes: Bytes) -> Self {
        Self { encoding, bytes, declared_kind: None }
    }

    /// An object that was sent on its own, which for protobuf means in an envelope.
    pub fn unwrap_envelope(encoding: Encoding, bytes: Bytes) -> Result<Self, DecodeError> {
        if encoding == Encoding::Json {
            return Ok(Self::bare(encoding, bytes));
        }
        if !bytes.starts_with(MAGIC) {
            return Err(DecodeError::Framing("a protobuf object lacks its envelope"));
        }
        let envelope = pb::Envelope::decode(bytes.slice(MAGIC.len()..))?;
        Ok(Self { encoding, bytes: envelope.raw, declared_kind: envelope.type_meta.map(|meta| meta.kind.into()) })
    }

    /// The object as a type that serde can read. It must have been asked for as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, DecodeError> {
        match self.encoding {
            Encoding::Json => Ok(serde_json::from_slice(&self.bytes)?),
            Encoding::Protobuf => Err(DecodeError::Framing("the server sent protobuf where JSON was asked for")),
        }
    }

    /// How many bytes it took on the wire.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The object as a protobuf message. It must have been asked for as one.
    pub fn protobuf<T: Message + Default>(&self) -> Result<T, DecodeError> {
        match self.encoding {
            Encoding::Protobuf => Ok(T::decode(self.bytes.clone())?),
            Encoding::Json => Err(DecodeError::Framing("the server sent JSON where protobuf was asked for")),
        }
    }

    /// Whether this is a `Status`, with which most deletions are answered.
    pub fn is_status(&self) -> bool {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct TypeMeta {
            api_version: Text,
            kind: Text,
        }
        match self.encoding {
            Encoding::Protobuf => self.declared_kind.as_deref() == Some("Status"),
            Encoding::Json => self.json().is_ok_and(|meta: TypeMeta| meta.kind == "Status" && meta.api_version == "v1"),
        }
    }
}

#[cfg(test)]
pub(crate) fn envelope(raw: Vec<u8>) -> Vec<u8> {
    let type_meta = Some(pb::TypeMeta { kind: "Test".to_owned() });
    // The server also sends two empty fields after the content.
    [MAGIC, &pb::Envelope { type_meta, raw: raw.into() }.encode_to_vec(), b"\x1a\x00\x22\x00"].concat()
}
