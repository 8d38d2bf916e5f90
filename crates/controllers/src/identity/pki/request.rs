//! What a PKCS #10 request asks for, as far as a signer grants it.
//!
//! Whoever approved the request read it with Go. So nothing is taken from it that Go would not have shown them, which
//! is why it is read here and not with a more lenient parser. The API server has checked its signature.
//!
//! The fuzzer builds this file alone, so it imports nothing of this crate.

use yasna::{
    ASN1Error, ASN1ErrorKind, ASN1Result, BERReader, DERWriter, PCBit, Tag, TagClass,
    models::{ObjectIdentifier, TaggedDerValue},
    tags,
};

const EXTENSION_REQUEST: &[u64] = &[1, 2, 840, 113_549, 1, 9, 14];
pub(super) const SUBJECT_ALT_NAME: &[u64] = &[2, 5, 29, 17];

/// A subject's attributes are known here by the last number of their identifiers, which all begin with 2.5.4.
const COMMON_NAME: u64 = 3;
const SERIAL_NUMBER: u64 = 5;
const ORGANIZATION: u64 = 10;
/// The ones that stock carries over, in its order: country, province, locality, street, postal code and so on.
const GRANTED: [u64; 9] = [6, 8, 7, 9, 17, ORGANIZATION, 11, COMMON_NAME, SERIAL_NUMBER];

/// A kind of alternative name, numbered by its tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AltName {
    Email = 1,
    Dns = 2,
    Uri = 6,
    Ip = 7,
}

impl AltName {
    /// In the order in which stock checks and writes them.
    pub(crate) const ALL: [Self; 4] = [Self::Dns, Self::Email, Self::Ip, Self::Uri];

    fn tag(self) -> Tag {
        Tag::context(self as u64)
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Malformed {
    /// With several, Go might have passed over the one that we read.
    #[error("the request must be exactly one PEM block, of type CERTIFICATE REQUEST")]
    Pem,
    #[error("the request is not valid PKCS #10")]
    Der,
}

#[derive(Debug, Default)]
pub(crate) struct Request {
    subject: Vec<(u64, String)>,
    alt_names: Vec<TaggedDerValue>,
    /// A DER `SubjectPublicKeyInfo`, of any algorithm.
    pub(super) public_key_info: Vec<u8>,
}

impl Request {
    pub(super) fn from_der(der: &[u8]) -> Result<Self, Malformed> {
        yasna::parse_der(der, Self::read).map_err(|_| Malformed::Der)
    }

    pub(crate) fn common_name(&self) -> &str {
        self.values(COMMON_NAME).first().copied().unwrap_or_default()
    }

    pub(crate) fn organizations(&self) -> Vec<&str> {
        self.values(ORGANIZATION)
    }

    pub(crate) fn has(&self, kind: AltName) -> bool {
        self.alt_names.iter().any(|name| name.tag() == kind.tag())
    }

    pub(super) fn has_subject(&self) -> bool {
        GRANTED.into_iter().any(|attribute| !self.values(attribute).is_empty())
    }

    pub(super) fn write_subject(&self, der: DERWriter) {
        der.write_sequence(|name| {
            for (attribute, values) in GRANTED.map(|attribute| (attribute, self.values(attribute))) {
                if !values.is_empty() {
                    name.next().write_set_of(|set| {
                        values.iter().for_each(|value| write_attribute(set.next(), attribute, value));
                    });
                }
            }
        });
    }

    pub(super) fn write_alt_names(&self, der: DERWriter) {
        der.write_sequence(|names| {
            for kind in AltName::ALL {
                let alike = self.alt_names.iter().filter(|name| name.tag() == kind.tag());
                alike.for_each(|name| names.next().write_tagged_der(name));
            }
        });
    }

    /// Of an attribute that can have only one value, the last counts.
    fn values(&self, attribute: u64) -> Vec<&str> {
        let mut values = self.subject.iter().filter(|(id, _)| *id == attribute).map(|(_, value)| value.as_str());
        match attribute {
            COMMON_NAME | SERIAL_NUMBER => values.next_back().into_iter().filter(|value| !value.is_empty()).collect(),
            _ => values.collect(),
        }
    }

    fn read(der: BERReader) -> ASN1Result<Self> {
        der.read_sequence(|signed| {
            let request = signed.next().read_sequence(|info| {
                info.next().read_i64()?;
                let subject = info.next().collect_sequence_of(|part| read_set(part, tags::TAG_SET, read_attribute))?;
                let public_key_info = info.next().read_der()?;
                let attributes = read_set(info.next(), Tag::context(0), |attribute| attribute.read_der())?;
                let alt_names = read_alt_names(&attributes)?;
                let subject = subject.into_iter().flatten().flatten().collect();
                Ok(Self { subject, alt_names, public_key_info })
            })?;
            let (_algorithm, _signature) = (signed.next().read_der()?, signed.next().read_der()?);
            Ok(request)
        })
    }
}

/// Reads a set in whatever order it is, as Go does.
fn read_set<T>(der: BERReader, tag: Tag, read: impl FnMut(BERReader) -> ASN1Result<T>) -> ASN1Result<Vec<T>> {
    der.read_tagged_implicit(tag, |set| set.collect_sequence_of(read))
}

fn read_attribute(der: BERReader) -> ASN1Result<Option<(u64, String)>> {
    let (id, value) = der.read_sequence(|pair| Ok((pair.next().read_oid()?, pair.next().read_tagged_der()?)))?;
    let (&[2, 5, 4, attribute], PCBit::Primitive) = (id.components().as_slice(), value.pcbit()) else {
        return Ok(None);
    };
    let bytes = value.value();
    let text = match value.tag() {
        tags::TAG_UTF8STRING | tags::TAG_PRINTABLESTRING | tags::TAG_IA5STRING | tags::TAG_NUMERICSTRING => {
            String::from_utf8(bytes.to_vec()).ok()
        }
        tags::TAG_TELETEXSTRING => Some(bytes.iter().copied().map(char::from).collect()),
        tags::TAG_BMPSTRING => {
            let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(u16::from_be_bytes).collect();
            String::from_utf16(units.strip_suffix(&[0]).unwrap_or(&units)).ok()
        }
        _ => None,
    };
    Ok(text.map(|text| (attribute, text)))
}

/// The list of extensions that an attribute asks for, as DER, if it is one that does.
///
/// Go passes over an attribute that is not in its shortest encoding, which our parser would read.
fn read_extension_request(attribute: &[u8]) -> ASN1Result<Option<Vec<u8>>> {
    let (id, values) = yasna::parse_der(attribute, |der| {
        der.read_sequence(|pair| Ok((pair.next().read_oid()?, pair.next().read_der()?)))
    })?;
    if id.components() != EXTENSION_REQUEST {
        return Ok(None);
    }
    let values = yasna::parse_der(&values, |set| read_set(set, tags::TAG_SET, |value| value.read_tagged_der()))?;
    let shortest = yasna::construct_der(|der| {
        der.write_sequence(|pair| {
            pair.next().write_oid(&id);
            pair.next().write_set_of(|set| values.iter().for_each(|value| set.next().write_tagged_der(value)));
        });
    });
    if shortest != attribute {
        return Err(ASN1Error::new(ASN1ErrorKind::Invalid));
    }
    Ok(values.first().map(|value| yasna::construct_der(|der| der.write_tagged_der(value))))
}

fn read_alt_names(attributes: &[Vec<u8>]) -> ASN1Result<Vec<TaggedDerValue>> {
    let read_extension = |extension: BERReader| {
        extension.read_sequence(|fields| {
            let id = fields.next().read_oid()?;
            let _critical = fields.read_optional(|field| field.read_bool())?;
            Ok((id, fields.next().read_bytes()?))
        })
    };
    let requests = attributes.iter().filter_map(|attribute| read_extension_request(attribute).transpose());
    let extensions = match requests.collect::<ASN1Result<Vec<_>>>()?.as_slice() {
        [] => Vec::new(),
        [list] => yasna::parse_der(list, |list| list.collect_sequence_of(read_extension))?,
        _ => return Err(ASN1Error::new(ASN1ErrorKind::Extra)),
    };
    let Some((_, names)) = extensions.iter().find(|(id, _)| id.components() == SUBJECT_ALT_NAME) else {
        return Ok(Vec::new());
    };
    let mut names = yasna::parse_der(names, |names| names.collect_sequence_of(|name| name.read_tagged_der()))?;
    names.retain(|name| name.pcbit() == PCBit::Primitive && name.tag().tag_class == TagClass::ContextSpecific);
    Ok(names)
}

fn write_attribute(der: DERWriter, attribute: u64, value: &str) {
    let printable = value.chars().all(|c| c.is_ascii_alphanumeric() || " '()+,-./:=?".contains(c));
    let tag = if printable { tags::TAG_PRINTABLESTRING } else { tags::TAG_UTF8STRING };
    der.write_sequence(|pair| {
        pair.next().write_oid(&ObjectIdentifier::from_slice(&[2, 5, 4, attribute]));
        pair.next().write_tagged_der(&TaggedDerValue::from_tag_and_bytes(tag, value.into()));
    });
}

#[cfg(test)]
impl Request {
    pub(crate) fn named(common_name: &str, organizations: &[&str], alt_names: &[AltName]) -> Self {
        let organizations = organizations.iter().map(|name| (ORGANIZATION, (*name).to_owned()));
        Self {
            subject: organizations.chain([(COMMON_NAME, common_name.to_owned())]).collect(),
            alt_names: alt_names
                .iter()
                .map(|kind| TaggedDerValue::from_tag_and_bytes(kind.tag(), vec![1; 4]))
                .collect(),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::sample, *};

    /// The sample, with the byte that stands `before` bytes ahead of `phrase` replaced.
    fn altered(phrase: &str, before: usize, byte: u8) -> Request {
        let block = pem::parse(sample("greedy.csr")).unwrap();
        let mut der = block.contents().to_vec();
        let at = der.windows(phrase.len()).position(|window| window == phrase.as_bytes()).unwrap();
        der[at - before] = byte;
        Request::from_pem(pem::encode(&pem::Pem::new(block.tag(), der)).as_bytes()).unwrap()
    }

    #[test]
    fn every_group_and_the_last_common_name_are_read() {
        let request = Request::from_pem(&sample("greedy.csr")).unwrap();
        assert_eq!((request.common_name(), request.organizations()), ("zoë", vec!["ops", "dev"]));
        assert!(AltName::ALL.into_iter().all(|kind| request.has(kind)));
    }

    #[test]
    fn what_go_passes_over_is_not_granted() {
        let (context_specific_12, constructed_2) = (0x8c, 0xa2);
        assert_eq!(altered("ops", 2, context_specific_12).organizations(), ["dev"]);
        assert!(!altered("zoe.example.com", 2, constructed_2).has(AltName::Dns));
        let hidden = [b"#", &sample("greedy.csr")[..], &sample("greedy.csr")].concat();
        assert_eq!(Request::from_pem(&hidden).unwrap_err(), Malformed::Pem);
    }

    #[test]
    fn extensions_that_go_might_read_otherwise_fail_the_request() {
        let wrap = |header: &[u8], content: &[u8]| [header, &[content.len() as u8], content].concat();
        let oid = |id| yasna::construct_der(|der| der.write_oid(&ObjectIdentifier::from_slice(id)));
        let attribute = |id, set: &[u8], value: &[u8]| wrap(&[0x30], &[oid(id), wrap(set, value)].concat());
        let names = wrap(&[0x04], &wrap(&[0x30], &wrap(&[0x82], b"a.example.com")));
        let list = wrap(&[0x30], &wrap(&[0x30], &[oid(SUBJECT_ALT_NAME), names].concat()));
        let count = |attributes: &[Vec<u8>]| read_alt_names(attributes).ok().map(|names| names.len());

        let plain = attribute(EXTENSION_REQUEST, &[0x31], &list);
        assert_eq!(count(&[attribute(&[1, 2, 3], &[0x31], &[0x05, 0]), plain.clone()]), Some(1));
        assert_eq!(count(&[plain.clone(), plain]), None);
        assert_eq!(count(&[attribute(EXTENSION_REQUEST, &[0x31], &[0x05, 0])]), None);

        // Our parser takes a padded length only from 128 up.
        let filler = [&[0x30, 0x81, 0x80][..], &[0x05, 0].repeat(0x40)].concat();
        let long = |set: &[u8]| {
            wrap(&[0x30, 0x81], &[oid(EXTENSION_REQUEST), wrap(set, &[&list[..], &filler].concat())].concat())
        };
        assert_eq!((count(&[long(&[0x31, 0x81])]), count(&[long(&[0x31, 0x82, 0])])), (Some(1), None));
    }

    #[test]
    fn no_damage_causes_a_panic() {
        let block = pem::parse(sample("greedy.csr")).unwrap();
        let parse = |der: &[u8]| Request::from_pem(pem::encode(&pem::Pem::new(block.tag(), der)).as_bytes());
        let mut random = shoal_seams::Rng::with_seed(1);
        for at in 1..block.contents().len() {
            assert_eq!(parse(&block.contents()[..at]).unwrap_err(), Malformed::Der);
            let mut der = block.contents().to_vec();
            der[at] = random.u8(..);
            if let Ok(request) = parse(&der) {
                yasna::construct_der(|der| request.write_subject(der));
                yasna::construct_der(|der| request.write_alt_names(der));
            }
        }
    }
}
