//! Kubernetes quantities, such as `250m` and `1.5Gi`, with exact sums and stock's canonical text.

use std::{
    fmt,
    iter::Sum,
    ops::{Add, Mul, Sub},
    str::FromStr,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Stock keeps nine decimal places, and rounds anything finer away from zero.
const PLACES: i32 = 9;
const NANOS_PER_UNIT: i128 = 1_000_000_000;
const NANOS_PER_MILLI: i128 = 1_000_000;

/// Successive powers of 1,000, from the smallest amount that there is.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

/// Successive powers of 1,024.
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// An amount of a resource. Two are equal if their amounts are, however they are spelt.
///
/// It is exact up to about 10^29, ten billion times what Kubernetes promises, and saturates there.
#[derive(Clone, Copy, Debug, Default, educe::Educe)]
#[educe(PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity {
    nanos: i128,
    #[educe(PartialEq(ignore), Ord(ignore))]
    format: Format,
}

/// The family of suffixes that a quantity is printed with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// `12M`.
    #[default]
    Decimal,
    /// `12Mi`.
    Binary,
    /// `12e6`.
    Exponent,
}

/// Text that is no quantity.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity; write a number with an optional suffix, such as 250m, 2Gi or 1e3")]
pub struct InvalidQuantity(String);

impl Quantity {
    /// So many thousandths, to be printed in `format`.
    pub fn from_milli(milli: i64, format: Format) -> Self {
        Self { nanos: i128::from(milli) * NANOS_PER_MILLI, format }
    }

    /// The amount in whole units, rounded away from zero.
    pub fn whole(self) -> i64 {
        self.in_units_of(NANOS_PER_UNIT)
    }

    /// The amount in thousandths, rounded away from zero.
    pub fn milli(self) -> i64 {
        self.in_units_of(NANOS_PER_MILLI)
    }

    /// The amount, nearly.
    pub fn to_f64(self) -> f64 {
        self.nanos as f64 / NANOS_PER_UNIT as f64
    }

    /// Whether the amount is nothing.
    pub fn is_zero(self) -> bool {
        self.nanos == 0
    }

    /// The amount in whole units, rounded away from zero, and spelt as before.
    pub fn rounded_up(self) -> Self {
        let missing = (NANOS_PER_UNIT - (self.nanos % NANOS_PER_UNIT).abs()) % NANOS_PER_UNIT;
        self + Self { nanos: missing * self.nanos.signum(), ..self }
    }

    fn in_units_of(self, unit: i128) -> i64 {
        let rounded = self.nanos / unit + (self.nanos % unit).signum();
        rounded.clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }

    fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let (integer, rest) = split_digits(unsigned);
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        let (format, power_of_ten, multiplier) = interpret(suffix).filter(|_| !text.is_empty())?;
        let digits = integer.bytes().chain(fraction.bytes()).map(|digit| digit - b'0');
        let shift = i64::from(power_of_ten) + i64::from(PLACES) - fraction.len() as i64;
        let magnitude = shift_rounding_up(&multiply(digits, multiplier), shift);
        let (magnitude, format) = match format {
            Format::Binary if (1..NANOS_PER_UNIT).contains(&magnitude) => (magnitude, Format::Decimal),
            Format::Binary => (magnitude.min(i128::from(i64::MAX) * NANOS_PER_UNIT), format),
            Format::Decimal | Format::Exponent => (magnitude, format),
        };
        Some(Self { nanos: if text.starts_with('-') { -magnitude } else { magnitude }, format })
    }
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// A suffix's format, the power of ten that it stands for, and the power of two as a multiplier.
fn interpret(suffix: &str) -> Option<(Format, i32, u64)> {
    let among = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
    if let Some(at) = among(&DECIMAL_SUFFIXES) {
        Some((Format::Decimal, 3 * at as i32 - PLACES, 1))
    } else if let Some(at) = among(&BINARY_SUFFIXES) {
        Some((Format::Binary, 0, 1 << (10 * at)))
    } else {
        Some((Format::Exponent, suffix.strip_prefix(['e', 'E'])?.parse().ok()?, 1))
    }
}

/// Long multiplication, because a number may have any count of digits and each can decide the rounding.
/// The product's digits come lowest first.
fn multiply(digits: impl DoubleEndedIterator<Item = u8>, multiplier: u64) -> Vec<u8> {
    let (mut digits, mut product, mut carry) = (digits.rev().peekable(), Vec::new(), 0);
    while digits.peek().is_some() || carry > 0 {
        carry += u64::from(digits.next().unwrap_or(0)) * multiplier;
        product.push((carry % 10) as u8);
        carry /= 10;
    }
    product
}

/// The number with these digits, lowest first, times ten to the power of `shift`.
fn shift_rounding_up(digits: &[u8], shift: i64) -> i128 {
    let (dropped, kept) = digits.split_at((-shift).clamp(0, digits.len() as i64) as usize);
    let number = kept.iter().rfold(0_i128, |number, &digit| number.saturating_mul(10).saturating_add(digit.into()));
    let scale = 10_i128.saturating_pow(shift.clamp(0, u32::MAX.into()) as u32);
    number.saturating_mul(scale).saturating_add(dropped.iter().any(|&digit| digit != 0).into())
}

/// Divides by `base` for as long as that is exact, and fewer than `limit` times. Also returns how often.
fn factor_out(mut number: i128, base: i128, limit: usize) -> (i128, usize) {
    let mut times = 0;
    while number % base == 0 && times + 1 < limit {
        (number, times) = (number / base, times + 1);
    }
    (number, times)
}

/// The canonical text: a whole number with the largest suffix that loses nothing.
impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (units, is_whole) = (self.nanos / NANOS_PER_UNIT, self.nanos % NANOS_PER_UNIT == 0);
        match self.format {
            _ if self.is_zero() => f.write_str("0"),
            Format::Binary if is_whole && units.abs() >= 1024 => {
                let (number, at) = factor_out(units, 1024, BINARY_SUFFIXES.len());
                write!(f, "{number}{}", BINARY_SUFFIXES[at])
            }
            Format::Binary | Format::Decimal => {
                let (number, at) = factor_out(self.nanos, 1000, DECIMAL_SUFFIXES.len());
                write!(f, "{number}{}", DECIMAL_SUFFIXES[at])
            }
            Format::Exponent => {
                let (number, at) = factor_out(self.nanos, 1000, usize::MAX);
                match 3 * at as i32 - PLACES {
                    0 => write!(f, "{number}"),
                    exponent => write!(f, "{number}e{exponent}"),
                }
            }
        }
    }
}

impl FromStr for Quantity {
    type Err = InvalidQuantity;

    fn from_str(text: &str) -> Result<Self, InvalidQuantity> {
        Self::parse(text).ok_or_else(|| InvalidQuantity(text.to_owned()))
    }
}

impl From<i64> for Quantity {
    fn from(whole: i64) -> Self {
        Self { nanos: i128::from(whole) * NANOS_PER_UNIT, format: Format::Decimal }
    }
}

/// A sum has the format of its first term that is not zero.
impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let format = if self.is_zero() { other.format } else { self.format };
        Self { nanos: self.nanos.saturating_add(other.nanos).max(-i128::MAX), format }
    }
}

impl Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.add(Self { nanos: -other.nanos, ..other })
    }
}

impl Mul<i64> for Quantity {
    type Output = Self;

    fn mul(self, times: i64) -> Self {
        Self { nanos: self.nanos.saturating_mul(times.into()).max(-i128::MAX), ..self }
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::default(), Add::add)
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Like stock, this also takes a bare number, `null` for zero, and space around the text.
impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::Null => Ok(Self::default()),
            serde_json::Value::String(text) => text.trim().parse(),
            other => other.to_string().parse(),
        }
        .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn q(text: &str) -> Quantity {
        text.parse().unwrap()
    }

    #[test]
    fn prints_stocks_canonical_text() {
        #[rustfmt::skip]
        let cases = [
            ("0Gi", "0"), (".", "0"), ("+007", "7"), ("1000", "1k"), ("1024", "1024"), ("1.5", "1500m"), ("0.1m", "100u"),
            ("1000000M", "1T"), ("5000E", "5000E"), ("-2.50k", "-2500"), ("1.5Gi", "1536Mi"), ("1024Mi", "1Gi"),
            ("0.5Ki", "512"), ("0.9765625Ki", "1k"), ("1.953125Ki", "2000"), ("1.1Ki", "1126400m"), ("1E3", "1e3"),
            ("1e4", "10e3"), ("12e-1", "1200e-3"), ("1000e-3", "1"), ("1e+21", "1e21"), ("0.1n", "1n"), ("-0.1n", "-1n"),
            ("1e-2147483648", "1e-9"), ("0e2147483647", "0"), ("9Ei", "9223372036854775807"),
            ("1.00000000000000000000000000000000000000000000000001Ki", "1024000000001n"),
        ];
        for (text, canonical) in cases {
            assert_eq!(q(text).to_string(), canonical, "{text}");
        }
    }

    #[test]
    fn refuses_what_stock_refuses() {
        for text in ["", " 1", "1 ", "1.1.M", "1+1", "--1", "1K", "1ki", "1i", "1e", "1e-", "1e1.5", "1Mi3", "one", "١"]
        {
            assert_eq!(text.parse::<Quantity>(), Err(InvalidQuantity(text.to_owned())));
        }
    }

    #[test]
    fn rounds_away_from_zero_and_saturates() {
        assert_eq!([q("1001m").whole(), q("-1001m").whole(), q("2Ki").whole()], [2, -2, 2048]);
        assert_eq!([q("1u").milli(), q("1.5").milli(), q("1e30").milli()], [1, 1500, i64::MAX]);
        assert_eq!(q("1e99") + q("1e99"), q("1e99"));
        assert_eq!(q("50m").to_f64(), 0.05);
    }

    #[test]
    fn a_sum_is_spelt_like_its_first_term_that_is_not_zero() {
        let sum = |terms: &[&str]| terms.iter().map(|term| q(term)).sum::<Quantity>().to_string();
        assert_eq!(sum(&["0", "512Mi", "536870912"]), "1Gi");
        assert_eq!(sum(&["536870912", "512Mi"]), "1073741824");
    }

    #[test]
    fn reads_json_strings_and_numbers() {
        let read: Vec<Quantity> = serde_json::from_str(r#"[" 1Gi ", 2, 0.5, null]"#).unwrap();
        assert_eq!(serde_json::to_string(&read).unwrap(), r#"["1Gi","2","500m","0"]"#);
        assert!(serde_json::from_str::<Quantity>("[]").is_err());
    }

    const SPELLING: &str = r"[+-]?[0-9]{1,7}(\.[0-9]{0,12})?([numkMGT]|[KMGT]i|[eE][+-]?[0-9])?";

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn printing_loses_nothing(text in SPELLING) {
            prop_assert_eq!(q(&q(&text).to_string()), q(&text));
        }

        #[test]
        fn agrees_with_integer_arithmetic(a: i32, b: i32, at in 0_usize..4) {
            let (a, b) = (i64::from(a), i64::from(b));
            let sum = q(&format!("{a}{}", BINARY_SUFFIXES[at])) + q(&format!("{b}000m"));
            prop_assert_eq!(sum.whole(), (a << (10 * at)) + b);
            prop_assert_eq!(q(&format!("{a}m")).cmp(&Quantity::from_milli(b, Format::Binary)), a.cmp(&b));
        }

        #[test]
        fn the_order_of_terms_does_not_change_a_sum(a in SPELLING, b in SPELLING, c in SPELLING) {
            prop_assert_eq!(q(&a) + q(&b) + q(&c), q(&c) + (q(&b) + q(&a)));
        }

        #[test]
        fn the_operations_agree_with_sums(a in SPELLING, b in SPELLING, times in 0_i64..9) {
            let (a, b) = (q(&a), q(&b));
            prop_assert_eq!(a + b - b, a);
            prop_assert_eq!((a * times).to_string(), (0..times).map(|_| a).sum::<Quantity>().to_string());
            prop_assert_eq!(a.rounded_up().whole(), a.whole());
            prop_assert_eq!(a.rounded_up().nanos % NANOS_PER_UNIT, 0);
        }

        #[test]
        fn no_text_panics(text in r"[-+.0-9eEiKm ]{0,8}|-?[0-9]{0,60}\.[0-9]{0,60}(Ei|e-?[0-9]{1,11})|\PC{0,6}") {
            if let Ok(quantity) = text.parse::<Quantity>() {
                let twice = quantity + quantity;
                prop_assert_eq!(twice.milli().signum(), quantity.whole().signum());
                prop_assert!(twice.to_string().parse::<Quantity>().is_ok());
            }
        }
    }
}
