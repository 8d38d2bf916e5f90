//! No request may panic, and what a certificate takes from one is well-formed DER.

#![no_main]

// The file itself, which spares building all the controllers.
#[path = "../../../crates/controllers/src/identity/pki/request.rs"]
#[allow(dead_code, reason = "the signers use the rest")]
mod request;

libfuzzer_sys::fuzz_target!(|der: &[u8]| {
    let Ok(request) = request::Request::from_der(der) else { return };
    let subject = yasna::construct_der(|der| request.write_subject(der));
    let alt_names = yasna::construct_der(|der| request.write_alt_names(der));
    for list in [subject, alt_names] {
        yasna::parse_der(&list, |list| list.collect_sequence_of(|item| item.read_der())).unwrap();
    }
});
