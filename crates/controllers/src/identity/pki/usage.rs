//! Turns the usages that the API names into those of X.509.

use yasna::{DERWriter, models::ObjectIdentifier};

/// The names for each bit of the key usage, from the first.
const KEY_USAGES: [&[&str]; 9] = [
    &["signing", "digital signature"],
    &["content commitment"],
    &["key encipherment"],
    &["data encipherment"],
    &["key agreement"],
    &["cert sign"],
    &["crl sign"],
    &["encipher only"],
    &["decipher only"],
];

/// The names for each extended key usage, in the order in which stock writes them.
const PURPOSES: [(&[&str], &[u64]); 12] = [
    (&["any"], &[2, 5, 29, 37, 0]),
    (&["server auth"], &[1, 3, 6, 1, 5, 5, 7, 3, 1]),
    (&["client auth"], &[1, 3, 6, 1, 5, 5, 7, 3, 2]),
    (&["code signing"], &[1, 3, 6, 1, 5, 5, 7, 3, 3]),
    (&["email protection", "s/mime"], &[1, 3, 6, 1, 5, 5, 7, 3, 4]),
    (&["ipsec end system"], &[1, 3, 6, 1, 5, 5, 7, 3, 5]),
    (&["ipsec tunnel"], &[1, 3, 6, 1, 5, 5, 7, 3, 6]),
    (&["ipsec user"], &[1, 3, 6, 1, 5, 5, 7, 3, 7]),
    (&["timestamping"], &[1, 3, 6, 1, 5, 5, 7, 3, 8]),
    (&["ocsp signing"], &[1, 3, 6, 1, 5, 5, 7, 3, 9]),
    (&["microsoft sgc"], &[1, 3, 6, 1, 4, 1, 311, 10, 3, 3]),
    (&["netscape sgc"], &[2, 16, 840, 1, 113_730, 4, 1]),
];

pub(super) struct Usages {
    /// The first bit is the highest.
    bits: u16,
    purposes: Vec<&'static [u64]>,
}

impl Usages {
    /// Fails with a name that it does not know. To pass over that could leave the certificate with no restriction.
    pub(super) fn named(names: &[String]) -> Result<Self, &str> {
        let mut known = KEY_USAGES.concat();
        known.extend(PURPOSES.iter().flat_map(|(aliases, _)| *aliases));
        if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
            return Err(unknown);
        }
        let wanted = |aliases: &[&str]| names.iter().any(|name| aliases.contains(&name.as_str()));
        let bits = KEY_USAGES.iter().enumerate().filter(|(_, aliases)| wanted(aliases)).map(|(at, _)| 0x8000_u16 >> at);
        let purposes = PURPOSES.iter().filter(|(aliases, _)| wanted(aliases)).map(|(_, id)| *id);
        Ok(Self { bits: bits.sum(), purposes: purposes.collect() })
    }

    pub(super) fn has_key_usage(&self) -> bool {
        self.bits != 0
    }

    pub(super) fn has_purposes(&self) -> bool {
        !self.purposes.is_empty()
    }

    /// DER leaves out the zeros at the end.
    pub(super) fn write_key_usage(&self, der: DERWriter) {
        let length = (u16::BITS - self.bits.trailing_zeros()) as usize;
        der.write_bitvec_bytes(&self.bits.to_be_bytes()[..length.div_ceil(8)], length);
    }

    pub(super) fn write_purposes(&self, der: DERWriter) {
        der.write_sequence(|ids| {
            self.purposes.iter().for_each(|id| ids.next().write_oid(&ObjectIdentifier::from_slice(id)));
        });
    }
}
