//! No stream may panic, and it gives the same events however it is cut into chunks.

#![no_main]

use shoal_kinds::wire::{Encoding, WatchDecoder};

/// The events, and last the error if there is one.
fn events(encoding: Encoding, stream: &[u8], chunk: usize) -> Vec<String> {
    let (mut decoder, mut events) = (WatchDecoder::new(encoding), Vec::new());
    for chunk in stream.chunks(chunk) {
        decoder.push(chunk);
        while let Some(event) = decoder.next_event().transpose() {
            match event {
                Ok(event) => events.push(format!("{:?} {:?}", event.event_type, event.object)),
                Err(error) => return [events, vec![error.to_string()]].concat(),
            }
        }
    }
    events
}

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    for encoding in [Encoding::Json, Encoding::Protobuf] {
        let whole = events(encoding, stream, usize::MAX);
        for chunk in [1, 7] {
            assert_eq!(events(encoding, stream, chunk), whole);
        }
    }
});
