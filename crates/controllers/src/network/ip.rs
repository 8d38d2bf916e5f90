//! IP addresses, in every spelling that the API server has ever accepted.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use shoal_runtime::{Text, kinds::endpoint_slice::AddressType};
use smol_str::ToSmolStr;

/// The family of an address, and its usual spelling. An IPv4 address mapped into IPv6 counts as IPv4.
pub(super) fn canonical(text: &Text) -> Option<(AddressType, Text)> {
    // The strict parser takes only the usual spelling of IPv4, which spares nearly every address the formatting.
    if text.parse::<Ipv4Addr>().is_ok() {
        return Some((AddressType::IPv4, text.clone()));
    }
    let ip = text.parse().ok().or_else(|| without_padding(text).parse::<IpAddr>().ok())?;
    let ip = ip.to_canonical();
    Some((if ip.is_ipv4() { AddressType::IPv4 } else { AddressType::IPv6 }, ip.to_smolstr()))
}

/// A range in CIDR notation.
pub(crate) fn parse_range(text: &str) -> Option<IpNet> {
    text.parse().or_else(|_| without_padding(text).parse()).ok()
}

/// Drops each number's leading zeros, which to Kubernetes never mean octal.
fn without_padding(text: &str) -> String {
    fn unpadded(part: &str) -> &str {
        let digits = part.trim_end_matches(['.', ':']).len();
        let zeros = part.len() - part.trim_start_matches('0').len();
        &part[zeros.min(digits.saturating_sub(1))..]
    }
    text.split_inclusive(['.', ':']).map(unpadded).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn irregular_spellings_are_corrected() {
        for (text, family, usual) in [
            ("10.0.0.1", AddressType::IPv4, "10.0.0.1"),
            ("010.000.0.001", AddressType::IPv4, "10.0.0.1"),
            ("::ffff:10.0.0.1", AddressType::IPv4, "10.0.0.1"),
            ("::ffff:010.0.0.1", AddressType::IPv4, "10.0.0.1"),
            ("FD00:0:0::00001", AddressType::IPv6, "fd00::1"),
        ] {
            assert_eq!(canonical(&text.into()), Some((family, usual.into())), "{text}");
        }
    }

    #[test]
    fn other_text_is_no_address() {
        for text in ["", "example.com", "10.0.0", "10.0.0.256", "0é.1", "fe80::1%eth0"] {
            assert_eq!(canonical(&text.into()), None, "{text}");
        }
    }
}
