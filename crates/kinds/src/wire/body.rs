//! Spells the body of a request.

use serde::Serialize;

/// The largest object that etcd stores by default. Up to here a body keeps its spelling, because stock compares the
/// bytes of a ControllerRevision. Stock cannot have stored a larger one.
const LARGEST_VERBATIM: usize = 3 << 19;

/// `body` as JSON. The server spells each `<`, `>` and `&` in six bytes, and takes no request above 3 MiB, so a large
/// template that is passed on as it came would be refused.
pub fn encode_body(body: &impl Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string(body)?;
    Ok(if json.len() > LARGEST_VERBATIM { without_needless_escapes(&json) } else { json })
}

fn without_needless_escapes(json: &str) -> String {
    let (mut plain, mut rest) = (String::new(), json);
    while let Some((before, escape)) = rest.split_once('\\') {
        plain.push_str(before);
        let code = escape.strip_prefix('u').and_then(|digits| u32::from_str_radix(digits.get(..4)?, 16).ok());
        rest = match code.and_then(char::from_u32) {
            Some(character) if character >= ' ' && !matches!(character, '"' | '\\') => {
                plain.push(character);
                &escape["u0000".len()..]
            }
            _ => {
                // The next character belongs to this escape, even if it is a backslash.
                let mut characters = escape.chars();
                plain.push('\\');
                plain.extend(characters.next());
                characters.as_str()
            }
        };
    }
    plain + rest
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::value::RawValue;

    use super::*;
    use crate::testing::seeded;

    const PARTS: &[&str] =
        &[r"\u003c", r"\u2028", r"\u0001", r"\u0022", r"\u005c", r"\ud83d\ude00", r"\\", r"\n", "u003c", "é"];

    #[test]
    fn only_a_large_body_is_respelled() {
        let encoded = |count| encode_body(&RawValue::from_string(format!("\"{}\"", r"\u003c".repeat(count))).unwrap());
        assert_eq!(encoded(1).unwrap(), r#""\u003c""#);
        assert_eq!(encoded(800_000).unwrap().len(), 800_002);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn respelling_keeps_the_meaning(parts in prop::collection::vec(prop::sample::select(PARTS), 0..8)) {
            let json = format!("\"{}\"", parts.concat());
            let read = |json: &str| serde_json::from_str::<String>(json).unwrap();
            prop_assert_eq!(read(&without_needless_escapes(&json)), read(&json));
        }
    }
}
