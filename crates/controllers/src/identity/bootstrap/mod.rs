//! The tokens with which nodes join. One controller signs `cluster-info` with them, and one deletes the expired.

pub(crate) mod signer;

use jiff::Timestamp;
use shoal_runtime::{Meta, Object, Registration, Resource, api_struct};

use super::{
    expiry_cleaner::{self, Expiring},
    secret::{SECRET, SecretData},
};

pub(crate) fn register_cleaner() -> Registration {
    expiry_cleaner::register::<BootstrapToken>()
}

#[api_struct(derive(Object, Resource))]
#[resource(kind = SECRET, field_selector = "metadata.namespace=kube-system,type=bootstrap.kubernetes.io/token")]
struct BootstrapToken {
    metadata: Meta,
    data: SecretData,
}

impl Expiring for BootstrapToken {
    const CLEANER: &'static str = "token-cleaner";
    const ACCOUNT: &'static str = "token-cleaner";

    /// The API server counts a token as expired if it cannot read its expiration, and so do we.
    fn expiry(&self) -> Option<Timestamp> {
        let text = self.data.get("expiration");
        (!text.is_empty()).then(|| rfc_3339(&text).unwrap_or(Timestamp::UNIX_EPOCH))
    }
}

/// Go takes just this one of the many forms that jiff does.
fn rfc_3339(text: &[u8]) -> Option<Timestamp> {
    // Go also takes an hour of one digit.
    if text.get(12) == Some(&b':') && text[11].is_ascii_digit() {
        return rfc_3339(&[&text[..11], b"0", &text[11..]].concat());
    }
    let has = |at: usize, separator: u8| text.get(at) == Some(&separator);
    let zoned = text.ends_with(b"Z") || matches!(text, [.., b'+' | b'-', _, _, b':', _, _]);
    let text = str::from_utf8(text).ok().filter(|_| has(10, b'T') && has(13, b':') && has(16, b':') && zoned)?;
    // The last day of the year 9999, which people write for never, is past the last timestamp.
    text.parse().ok().or(text.starts_with("9999-12-3").then_some(Timestamp::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expiration_is_read_as_go_reads_it() {
        let expiry = |text: &str| {
            let mut token = BootstrapToken::default();
            token.data.set("expiration", text);
            token.expiry().map(|time| time.as_second())
        };
        assert_eq!(expiry(""), None);
        for text in ["1970-01-02T00:00:00Z", "1970-01-02T0:00:00Z", "1970-01-02T01:00:00.5+01:00"] {
            assert_eq!(expiry(text), Some(86_400), "{text}");
        }
        for text in ["soon", "2999-01-01", "2999-01-01 00:00:00Z", "2999-01-01T00:00Z", "2999-01-01T00:00:00+0100"] {
            assert_eq!(expiry(text), Some(0), "{text}");
        }
        assert_eq!(expiry("9999-12-31T23:59:59Z"), Some(Timestamp::MAX.as_second()));
    }
}
