//! The CA bundle that pods verify the API server with, and when a worker may overwrite another bundle with its own.

use rustls::pki_types::{CertificateDer, pem::PemObject};
use shoal_runtime::{Context, Meta, Object, ObjectKey, Resource, Result, api_struct};

use super::config_map::{CONFIG_MAP, Content};
use crate::settings::{FlagError, Settings, is_bundle};

/// The ConfigMap that holds the bundle in each namespace.
pub(super) const MAP_NAME: &str = "kube-root-ca.crt";
/// The bundle's key there, and in token Secrets.
pub(super) const KEY: &str = "ca.crt";

pub(super) struct RootCa {
    /// As it was when the worker started.
    pem: String,
    /// The ConfigMap that a pod's bundle is only a copy of. To write that copy over other bundles would undo every
    /// change of CA since the pod started.
    original: Option<ObjectKey>,
}

impl RootCa {
    pub(super) fn open(Settings { identity, .. }: &Settings) -> Result<Option<Self>, FlagError> {
        let namespace = identity.pod_namespace.as_deref().filter(|_| identity.root_ca_file.is_none());
        let original = namespace.map(|namespace| ObjectKey::new(namespace, MAP_NAME));
        Ok(identity.root_ca()?.map(|pem| Self { pem, original }))
    }

    /// Whether a bundle that is `found` in the cluster may stay, by the worker's own alone.
    pub(super) fn accepts(&self, found: &[u8]) -> bool {
        self.follows_on(&self.pem, found)
    }

    /// What to write in place of a bundle that is `found` in the cluster, unless that may stay.
    pub(super) async fn replacement(&self, found: &[u8], cx: &Context) -> Result<Option<String>> {
        if self.accepts(found) {
            return Ok(None);
        }
        let current = self.current(cx).await?;
        Ok((!self.follows_on(&current, found)).then_some(current))
    }

    /// A change of CA passes through a bundle of both, so each step shares a certificate with the last. One that shares
    /// none is another cluster's, as after a namespace was copied.
    fn follows_on(&self, known: &str, found: &[u8]) -> bool {
        let certificates = |pem| CertificateDer::pem_slice_iter(pem).flatten();
        let overlaps = || certificates(found).any(|theirs| certificates(known.as_bytes()).any(|ours| ours == theirs));
        found == known.as_bytes() || (self.original.is_some() && is_bundle(found) && overlaps())
    }

    /// The bundle to write where there is none that may stay.
    pub(super) async fn current(&self, cx: &Context) -> Result<String> {
        let Some(original) = &self.original else { return Ok(self.pem.clone()) };
        let map = cx.api::<RootCaMap>().get(original).await?;
        let published = map.as_ref().map(RootCaMap::bundle).filter(|pem| is_bundle(pem.as_bytes()));
        Ok(published.unwrap_or(&self.pem).to_owned())
    }
}

#[api_struct(derive(Clone, Debug, PartialEq, Object, Resource))]
#[resource(kind = CONFIG_MAP, field_selector = "metadata.name=kube-root-ca.crt")]
pub(super) struct RootCaMap {
    pub meta: Meta,
    #[serde(flatten)]
    pub content: Content,
}

impl RootCaMap {
    pub(super) fn bundle(&self) -> &str {
        self.content.data.get(KEY).unwrap_or_default()
    }
}

#[test]
fn a_copied_bundle_gives_way_only_to_one_that_shares_a_certificate() {
    let [ours, other] = ["ed25519.crt", "p256.crt"].map(super::pki::sample);
    let both = [&ours[..], &other].concat();
    let given = RootCa { pem: String::from_utf8(ours.clone()).unwrap(), original: None };
    assert!(given.accepts(&ours) && !given.accepts(&both));
    let copied = RootCa { original: Some(ObjectKey::new("fleet", MAP_NAME)), ..given };
    let damaged = &both[..both.len() - other.len() / 2];
    assert_eq!([&both, &other, damaged, b""].map(|found| copied.accepts(found)), [true, false, false, false]);
}
