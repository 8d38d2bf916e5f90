//! No text may panic, and a quantity, a sum or a product prints as text that reads as the same amount.

#![no_main]

use shoal_kinds::Quantity;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let terms: Vec<Quantity> = text.split(' ').filter_map(|word| word.parse().ok()).collect();
    for &term in &terms {
        assert_eq!(term.to_string().parse(), Ok(term));
        assert_eq!(term.milli().signum(), term.whole().signum());
    }
    let [first, second, ..] = terms[..] else { return };
    for result in [first + second, first - second, first * second.whole(), first.rounded_up()] {
        let read: Quantity = result.to_string().parse().unwrap();
        // As in stock, text with a binary suffix reads as no more than 2^63 - 1.
        assert!(read == result || read.whole().abs() == i64::MAX, "{result} reads as {read}");
    }
});
