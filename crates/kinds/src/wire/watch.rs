//! Cuts a watch's stream into events: lines of JSON, or protobuf messages that each follow their length.

use bytes::{Buf, Bytes, BytesMut};
use prost::Message;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{DecodeError, Encoding, MAX_OBJECT_BYTES, Payload, pb};

/// What a watch event says of its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventType {
    /// Added or modified: a cache treats both alike.
    Applied,
    /// It is gone, or no longer matches.
    Deleted,
    /// The watch has come as far as its version.
    Bookmark,
    /// The watch has failed.
    Error,
}

impl EventType {
    fn parse(name: &str) -> Result<Self, DecodeError> {
        match name {
            "ADDED" | "MODIFIED" => Ok(Self::Applied),
            "DELETED" => Ok(Self::Deleted),
            "BOOKMARK" => Ok(Self::Bookmark),
            "ERROR" => Ok(Self::Error),
            _ => Err(DecodeError::Framing("a watch event has an unknown type")),
        }
    }
}

/// One event of a watch.
pub struct WatchEvent {
    /// What has happened.
    pub event_type: EventType,
    /// The object, or for an error a `Status`.
    pub object: Payload,
}

/// Cuts a watch into its events as it arrives.
pub struct WatchDecoder {
    encoding: Encoding,
    buffer: BytesMut,
    /// How much of the buffer is known to have no end of line.
    scanned: usize,
}

impl WatchDecoder {
    /// For a watch in this encoding.
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, buffer: BytesMut::new(), scanned: 0 }
    }

    /// Takes the next bytes.
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next whole event, if it has arrived.
    pub fn next_event(&mut self) -> Result<Option<WatchEvent>, DecodeError> {
        let event = match self.encoding {
            Encoding::Json => self.next_line().map(|line| json_event(&line)),
            Encoding::Protobuf => self.next_message().map(protobuf_event),
        };
        if event.is_none() && self.buffer.len() > MAX_OBJECT_BYTES {
            return Err(DecodeError::Framing("a watch event is impossibly large"));
        }
        event.transpose()
    }

    fn next_line(&mut self) -> Option<Bytes> {
        let start = std::mem::replace(&mut self.scanned, self.buffer.len());
        let end = start + self.buffer[start..].iter().position(|&byte| byte == b'\n')?;
        self.scanned = 0;
        Some(self.buffer.split_to(end + 1).freeze())
    }

    fn next_message(&mut self) -> Option<Bytes> {
        let (length, rest) = self.buffer.split_first_chunk()?;
        let length = u32::from_be_bytes(*length) as usize;
        if rest.len() < length {
            return None;
        }
        self.buffer.advance(size_of::<u32>());
        Some(self.buffer.split_to(length).freeze())
    }
}

fn json_event(line: &Bytes) -> Result<WatchEvent, DecodeError> {
    #[derive(Deserialize)]
    struct Line<'a> {
        r#type: &'a str,
        #[serde(borrow)]
        object: &'a RawValue,
    }
    let Line { r#type, object } = serde_json::from_slice(line)?;
    let object = Payload::bare(Encoding::Json, line.slice_ref(object.get().as_bytes()));
    Ok(WatchEvent { event_type: EventType::parse(r#type)?, object })
}

fn protobuf_event(message: Bytes) -> Result<WatchEvent, DecodeError> {
    let event = pb::WatchEvent::decode(message)?;
    let object = Payload::unwrap_envelope(Encoding::Protobuf, event.object.unwrap_or_default().raw)?;
    Ok(WatchEvent { event_type: EventType::parse(&event.r#type)?, object })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::envelope;

    fn assert_events_survive_any_chunking(encoding: Encoding, stream: &[u8]) {
        for chunk in 1..stream.len() {
            let (mut decoder, mut events) = (WatchDecoder::new(encoding), Vec::new());
            for chunk in stream.chunks(chunk) {
                decoder.push(chunk);
                while let Some(event) = decoder.next_event().unwrap() {
                    events.push((event.event_type, event.object.bytes));
                }
            }
            assert_eq!(events, [(EventType::Applied, "{}".into()), (EventType::Deleted, "[1]".into())]);
        }
    }

    #[test]
    fn json_events() {
        let stream = b"{\"type\":\"ADDED\",\"object\":{}}\n{\"object\":[1],\"type\":\"DELETED\"}\n";
        assert_events_survive_any_chunking(Encoding::Json, stream);
    }

    #[test]
    fn protobuf_events() {
        let stream = [("MODIFIED", "{}"), ("DELETED", "[1]")].map(|(name, object)| {
            let object = Some(pb::RawExtension { raw: envelope(object.into()).into() });
            let message = pb::WatchEvent { r#type: name.to_owned(), object }.encode_to_vec();
            [&u32::try_from(message.len()).unwrap().to_be_bytes()[..], &message].concat()
        });
        assert_events_survive_any_chunking(Encoding::Protobuf, &stream.concat());
    }
}
