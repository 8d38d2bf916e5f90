//! The forms in which objects, lists, watch events and statuses are sent.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream::BoxStream};
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use http_body::Frame;
use serde::Serializer;
use serde_json::{Value, json};

use crate::{
    Object, Status,
    kinds::Kind,
    protobuf::{self, delimited},
    status::Result,
};

const JSON: &str = "application/json";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// The body of a reply. That of a watch has a frame for each event.
pub struct Body(BoxStream<'static, Bytes>);

impl Body {
    pub(crate) fn streaming(frames: impl Stream<Item = Bytes> + Send + 'static) -> Self {
        Self(frames.boxed())
    }
}

impl From<Bytes> for Body {
    fn from(whole: Bytes) -> Self {
        Self::streaming(futures::stream::iter([whole]))
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_next_unpin(cx).map(|frame| frame.map(|bytes| Ok(Frame::data(bytes))))
    }
}

/// The default is whole objects as JSON.
#[derive(Clone, Copy, Default)]
pub(crate) struct Form {
    protobuf: bool,
    metadata_only: bool,
}

impl Form {
    pub const COUNT: usize = 4;

    pub fn index(self) -> usize {
        2 * usize::from(self.protobuf) + usize::from(self.metadata_only)
    }

    /// The first form in an `Accept` header that is known.
    pub fn negotiate(accept: Option<&str>) -> Result<Self> {
        let offer = |clause: &str| {
            let metadata_only = clause.contains(";as=PartialObjectMetadata");
            match clause.trim().split(';').next()? {
                _ if clause.contains(";as=") && !metadata_only => None,
                JSON | "*/*" => Some(Self { protobuf: false, metadata_only }),
                PROTOBUF => Some(Self { protobuf: true, metadata_only }),
                _ => None,
            }
        };
        let accept = accept.unwrap_or(JSON);
        accept.split(',').find_map(offer).ok_or_else(|| Status::not_modelled(accept))
    }

    pub fn reply(self, code: u16, body: impl Into<Body>) -> Response<Body> {
        let mut response = Response::new(body.into());
        *response.status_mut() = StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let content_type = HeaderValue::from_static(if self.protobuf { PROTOBUF } else { JSON });
        response.headers_mut().insert(CONTENT_TYPE, content_type);
        response
    }

    /// An object without its type. [`Object::encoded`] keeps the result.
    pub fn item(self, kind: &Kind, object: &Value) -> Bytes {
        if self.protobuf {
            let is_whole = !self.metadata_only && protobuf::has_message(kind.name);
            return protobuf::encode(if is_whole { kind.name } else { "AnyObject" }, object).into();
        }
        let is_sent =
            |name: &str| if self.metadata_only { name == "metadata" } else { !matches!(name, "apiVersion" | "kind") };
        let fields = object.as_object().into_iter().flatten().filter(|(name, _)| is_sent(name));
        let mut out = Vec::new();
        serde_json::Serializer::new(&mut out).collect_map(fields).expect("a Value is JSON, and a Vec takes it all");
        out.into()
    }

    pub fn object(self, object: &Object) -> Bytes {
        let (api_version, name) = self.type_of(object.kind);
        self.with_type(&api_version, name, object.encoded(self))
    }

    /// `next` is the token for the page after this one, if there is one.
    pub fn list(self, kind: &Kind, objects: &[Arc<Object>], revision: u64, next: Option<String>) -> Bytes {
        let (revision, items) = (revision.to_string(), objects.iter().map(|object| &**object.encoded(self)));
        let list = if self.protobuf {
            let meta = delimited([(2, revision.as_bytes()), (3, next.unwrap_or_default().as_bytes())]);
            delimited([(1, &*meta)].into_iter().chain(items.map(|item| (2, item))))
        } else {
            let mut meta = json!({"resourceVersion": revision});
            next.into_iter().for_each(|next| meta["continue"] = next.into());
            let head = format!(r#"{{"metadata":{meta},"items":["#);
            [head.as_bytes(), &Vec::from_iter(items).join(&b','), b"]}"].concat()
        };
        let (api_version, name) = self.type_of(kind);
        self.with_type(&api_version, &format!("{name}List"), &list)
    }

    pub fn status(self, status: &Value) -> Bytes {
        let content = if self.protobuf { protobuf::encode("Status", status) } else { status.to_string().into_bytes() };
        self.with_type("v1", "Status", &content)
    }

    /// A watch event about an encoded object or status.
    pub fn event(self, event_type: &str, object: &[u8]) -> Bytes {
        if self.protobuf {
            let event = delimited([(1, event_type.as_bytes()), (2, &delimited([(1, object)]))]);
            [&(event.len() as u32).to_be_bytes(), &*event].concat().into()
        } else {
            [br#"{"type":""#, event_type.as_bytes(), br#"","object":"#, object, b"}\n"].concat().into()
        }
    }

    fn type_of(self, kind: &Kind) -> (String, &'static str) {
        if self.metadata_only {
            ("meta.k8s.io/v1".into(), "PartialObjectMetadata")
        } else {
            (kind.api_version(), kind.name)
        }
    }

    fn with_type(self, api_version: &str, kind: &str, content: &[u8]) -> Bytes {
        if self.protobuf {
            let type_meta = delimited([(1, api_version.as_bytes()), (2, kind.as_bytes())]);
            [b"k8s\0", &*delimited([(1, &*type_meta), (2, content)])].concat().into()
        } else {
            // The content is an object with at least one field, and loses its opening brace.
            [format!(r#"{{"kind":"{kind}","apiVersion":"{api_version}","#).as_bytes(), &content[1..]].concat().into()
        }
    }
}
