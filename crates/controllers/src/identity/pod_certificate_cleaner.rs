//! Deletes old PodCertificateRequests. A kubelet that still wants its certificate makes another.

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use shoal_runtime::{Kind, Meta, Object, Registration, Resource};

use super::expiry_cleaner::{self, Expiring};
use crate::Settings;

/// Stock's limit, whatever has become of the request.
const LIFETIME: SignedDuration = SignedDuration::from_mins(15);

pub(crate) fn register(_: &Settings) -> Registration {
    expiry_cleaner::register::<PodCertificateRequest>()
}

#[derive(Deserialize)]
struct PodCertificateRequest {
    metadata: Meta,
}

impl Expiring for PodCertificateRequest {
    const CLEANER: &'static str = "podcertificaterequest-cleaner";
    const ACCOUNT: &'static str = "podcertificaterequestcleaner";

    fn expiry(&self) -> Option<Timestamp> {
        self.metadata.creation_timestamp?.checked_add(LIFETIME).ok()
    }
}

impl Object for PodCertificateRequest {
    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

impl Resource for PodCertificateRequest {
    const KIND: &'static Kind =
        &Kind::namespaced("certificates.k8s.io", "v1", "PodCertificateRequest", "podcertificaterequests");
    const OLDER_VERSIONS: &'static [&'static str] = &["v1beta1", "v1alpha1"];
    const OPTIONAL: bool = true;
}
