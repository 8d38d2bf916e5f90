//! No text may panic, and a selector prints as text that reads as the same selector.

#![no_main]

use shoal_kinds::Selector;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(selector) = text.parse::<Selector>() else { return };
    selector.matches(selector.required_labels());
    assert_eq!(selector.to_string().parse(), Ok(selector));
});
