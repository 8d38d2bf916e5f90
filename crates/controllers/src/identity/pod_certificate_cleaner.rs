//! Deletes old PodCertificateRequests. A kubelet that still wants its certificate makes another.

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use shoal_runtime::{Meta, Object, Registration, Resource};

use super::expiry_cleaner::{self, Expiring};

/// Stock's limit, whatever has become of the request.
const LIFETIME: SignedDuration = SignedDuration::from_mins(15);

pub(crate) fn register() -> Registration {
    expiry_cleaner::register::<PodCertificateRequest>()
}

#[derive(Deserialize, Object, Resource)]
#[resource(namespaced("certificates.k8s.io", "v1", "PodCertificateRequest", "podcertificaterequests"))]
#[resource(older_versions = &["v1beta1", "v1alpha1"], optional)]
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
