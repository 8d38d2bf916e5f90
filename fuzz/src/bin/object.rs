//! No bytes may panic as a slim kind is made from them, or indexed.

#![no_main]

use shoal_kinds::{Decode, Lease, Metadata, Node, Payload, Pod, wire::Encoding};

fn decode<K: Decode>(payload: &Payload) {
    if let Ok(object) = K::decode(payload) {
        object.index(&mut Vec::new());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for encoding in [Encoding::Json, Encoding::Protobuf] {
        let payload = Payload::bare(encoding, bytes.to_vec().into());
        for decode in [decode::<Pod>, decode::<Node>, decode::<Lease>, decode::<Metadata>] {
            decode(&payload);
        }
    }
});
