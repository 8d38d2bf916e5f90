//! Cuts a list into its items as the bytes arrive, so that no more than one chunk of it is held at a time.

use bytes::{Buf, Bytes, BytesMut};
use prost::Message;
use serde::Deserialize;

use super::{DecodeError, Encoding, MAGIC, MAX_OBJECT_BYTES, Payload, pb};
use crate::Version;

/// Cuts a list into its items as it arrives.
pub struct ListDecoder {
    buffer: BytesMut,
    state: State,
}

enum State {
    Json(JsonList),
    Protobuf(ProtobufList),
}

impl ListDecoder {
    /// For a list in this encoding.
    pub fn new(encoding: Encoding) -> Self {
        let state = match encoding {
            Encoding::Json => State::Json(JsonList::default()),
            Encoding::Protobuf => State::Protobuf(ProtobufList::default()),
        };
        Self { buffer: BytesMut::new(), state }
    }

    /// Takes the next bytes.
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next whole item, if it has arrived.
    pub fn next_item(&mut self) -> Result<Option<Payload>, DecodeError> {
        let (encoding, item) = match &mut self.state {
            State::Json(list) => (Encoding::Json, list.next_item(&mut self.buffer)),
            State::Protobuf(list) => (Encoding::Protobuf, list.next_item(&mut self.buffer)?),
        };
        if item.is_none() && self.buffer.len() > MAX_OBJECT_BYTES {
            return Err(DecodeError::Framing("an item of a list is impossibly large"));
        }
        Ok(item.map(|item| Payload::bare(encoding, item)))
    }

    /// The list's version. A list that was cut short is an error, as its missing items would pass for deleted.
    pub fn finish(self) -> Result<Version, DecodeError> {
        match self.state {
            State::Json(list) => list.finish(),
            State::Protobuf(ProtobufList { place: Place::After, version }) => Ok(version),
            State::Protobuf(_) => Err(DecodeError::Framing("a list was cut short")),
        }
    }
}

/// Finds the objects inside the list's only array, by counting brackets outside strings.
#[derive(Default)]
struct JsonList {
    /// How much of the buffer was looked at.
    scanned: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
    in_items: bool,
    /// All that lies outside the array.
    shell: Vec<u8>,
}

impl JsonList {
    fn next_item(&mut self, buffer: &mut BytesMut) -> Option<Bytes> {
        while let Some(&byte) = buffer.get(self.scanned) {
            self.scanned += 1;
            if !self.in_items {
                self.shell.push(byte);
            }
            if self.in_string {
                self.in_string = self.escaped || byte != b'"';
                self.escaped = !self.escaped && byte == b'\\';
                continue;
            }
            match byte {
                b'"' => self.in_string = true,
                b'[' | b'{' => {
                    self.depth += 1;
                    self.in_items |= self.depth == 2 && byte == b'[';
                    if self.in_items && self.depth == 3 {
                        buffer.advance(std::mem::replace(&mut self.scanned, 1) - 1);
                    }
                }
                b']' | b'}' => {
                    self.depth = self.depth.saturating_sub(1);
                    if self.in_items && self.depth == 2 {
                        return Some(buffer.split_to(std::mem::take(&mut self.scanned)).freeze());
                    } else if self.in_items && self.depth == 1 {
                        self.in_items = false;
                        self.shell.push(byte);
                    }
                }
                _ => {}
            }
        }
        None
    }

    fn finish(self) -> Result<Version, DecodeError> {
        #[derive(Deserialize)]
        struct Shell {
            metadata: ListMeta,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct ListMeta {
            #[serde(default)]
            resource_version: Version,
        }
        Ok(serde_json::from_slice::<Shell>(&self.shell)?.metadata.resource_version)
    }
}

/// Walks the fields of the envelope, and steps into the one that holds the list.
#[derive(Default)]
struct ProtobufList {
    place: Place,
    version: Version,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Magic,
    Envelope,
    List {
        remaining: usize,
    },
    After,
}

/// The tags of length-delimited fields 1 and 2.
const FIRST_FIELD: u8 = 0x0a;
const SECOND_FIELD: u8 = 0x12;

impl ProtobufList {
    fn next_item(&mut self, buffer: &mut BytesMut) -> Result<Option<Bytes>, DecodeError> {
        loop {
            match self.place {
                Place::Magic if buffer.len() < MAGIC.len() => return Ok(None),
                Place::Magic if buffer.split_to(MAGIC.len()) == MAGIC => self.place = Place::Envelope,
                Place::Magic => return Err(DecodeError::Framing("a protobuf list lacks its envelope")),
                Place::List { remaining: 0 } => self.place = Place::After,
                Place::After => return Ok(None),
                Place::Envelope | Place::List { .. } => {
                    let Some(Field { tag, header, length }) = Field::peek(buffer)? else { return Ok(None) };
                    if matches!((self.place, tag), (Place::Envelope, SECOND_FIELD)) {
                        buffer.advance(header);
                        self.place = Place::List { remaining: length };
                        continue;
                    }
                    if buffer.len() - header < length {
                        return Ok(None);
                    }
                    let content = buffer.split_to(header + length).split_off(header).freeze();
                    let Place::List { remaining } = &mut self.place else { continue };
                    *remaining = remaining
                        .checked_sub(header + length)
                        .ok_or(DecodeError::Framing("an item overruns its list"))?;
                    match tag {
                        FIRST_FIELD => self.version = Version::parse(&pb::ListMeta::decode(content)?.resource_version),
                        SECOND_FIELD => return Ok(Some(content)),
                        _ => {}
                    }
                }
            }
        }
    }
}

/// The start of a length-delimited field with a one-byte tag, which is all that envelopes and lists have.
struct Field {
    tag: u8,
    header: usize,
    length: usize,
}

impl Field {
    fn peek(buffer: &[u8]) -> Result<Option<Self>, DecodeError> {
        let Some((&tag, rest)) = buffer.split_first() else { return Ok(None) };
        if tag & 0x87 != 2 {
            return Err(DecodeError::Framing("a protobuf list has an unexpected field"));
        }
        let Some(last) = rest.iter().position(|byte| byte & 0x80 == 0) else { return Ok(None) };
        Ok(Some(Self { tag, header: last + 2, length: prost::decode_length_delimiter(rest)? }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{testing::seeded, wire::envelope};

    fn decode(encoding: Encoding, body: &[u8], chunk: usize) -> Result<(Vec<Bytes>, Version), DecodeError> {
        let (mut decoder, mut items) = (ListDecoder::new(encoding), Vec::new());
        for chunk in body.chunks(chunk) {
            decoder.push(chunk);
            while let Some(item) = decoder.next_item()? {
                items.push(item.bytes);
            }
        }
        Ok((items, decoder.finish()?))
    }

    fn protobuf_list(items: &[Vec<u8>]) -> Vec<u8> {
        let mut list = Vec::new();
        prost::encoding::message::encode(1, &pb::ListMeta { resource_version: "42".to_owned() }, &mut list);
        prost::encoding::bytes::encode_repeated(2, items, &mut list);
        envelope(list)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn json_items_survive_any_chunking(texts in prop::collection::vec(r#"[\[\]{}"\\a,é]{0,8}"#, 0..5), chunk in 1..40usize) {
            let items: Vec<_> = texts.iter().map(|text| json!({"a": [text, {"b": []}]})).collect();
            let body = json!({"apiVersion": "v[1", "items": items, "metadata": {"resourceVersion": "42"}}).to_string();
            let expected: Vec<Bytes> = items.iter().map(|item| item.to_string().into()).collect();
            prop_assert_eq!(decode(Encoding::Json, body.as_bytes(), chunk).unwrap(), (expected, Version(42)));
        }

        #[test]
        fn protobuf_items_survive_any_chunking(items in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..300), 0..5), chunk in 1..40usize) {
            let (decoded, version) = decode(Encoding::Protobuf, &protobuf_list(&items), chunk).unwrap();
            prop_assert_eq!(decoded, items);
            prop_assert_eq!(version, Version(42));
        }

        #[test]
        fn garbage_is_an_error_or_a_list_but_no_panic(garbage in prop::collection::vec(any::<u8>(), 0..64)) {
            prop_assert!(decode(Encoding::Json, &garbage, 7).is_err());
            let items = decode(Encoding::Protobuf, &[MAGIC, &garbage].concat(), 7).map_or(0, |(items, _)| items.len());
            prop_assert!(items <= garbage.len());
        }
    }

    #[test]
    fn a_list_that_is_cut_short_is_an_error() {
        let json = br#"{"metadata":{"resourceVersion":"1"},"items":[{"a":1},{"a":2}]}"#;
        for end in 0..json.len() {
            assert!(decode(Encoding::Json, &json[..end], 5).is_err(), "{end}");
        }
        let protobuf = protobuf_list(&[vec![1; 9], vec![2; 9]]);
        for end in 0..protobuf.len() - 4 {
            assert!(decode(Encoding::Protobuf, &protobuf[..end], 5).is_err(), "{end}");
        }
    }

    #[test]
    fn null_items_are_none() {
        let body = br#"{"metadata":{"resourceVersion":"3"},"items":null}"#;
        assert_eq!(decode(Encoding::Json, body, 9).unwrap(), (vec![], Version(3)));
    }
}
