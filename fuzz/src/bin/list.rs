//! No list may panic, and it gives the same items however it is cut into chunks. One that ends early is an error
//! unless it lacks nothing, because its missing items would pass for deleted.

#![no_main]

use shoal_kinds::{
    Version,
    wire::{Encoding, ListDecoder},
};

fn decode(encoding: Encoding, list: &[u8], chunk: usize) -> Option<(Vec<String>, Version)> {
    let (mut decoder, mut items) = (ListDecoder::new(encoding), Vec::new());
    for chunk in list.chunks(chunk) {
        decoder.push(chunk);
        while let Some(item) = decoder.next_item().ok()? {
            items.push(format!("{item:?}"));
        }
    }
    Some((items, decoder.finish().ok()?))
}

libfuzzer_sys::fuzz_target!(|list: &[u8]| {
    for encoding in [Encoding::Json, Encoding::Protobuf] {
        let whole = decode(encoding, list, usize::MAX);
        for chunk in [1, 7] {
            assert_eq!(decode(encoding, list, chunk), whole);
        }
        for length in (0..list.len()).filter(|_| whole.is_some()) {
            let start = decode(encoding, &list[..length], usize::MAX);
            assert!(start.is_none() || start == whole);
        }
    }
});
