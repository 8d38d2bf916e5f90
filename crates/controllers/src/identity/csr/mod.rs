//! CertificateSigningRequests, and the controllers that approve, sign and at last delete them.

pub(crate) mod approving;
pub(crate) mod cleaner;
mod signer;
pub(crate) mod signing;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use shoal_runtime::{Meta, Object, Resource, Text, Truth, api_struct, kinds::WorkloadCondition};

use super::pki::Request;

const ACCOUNT: &str = "certificate-controller";

const APPROVED: &str = "Approved";
const DENIED: &str = "Denied";
const FAILED: &str = "Failed";

#[api_struct(derive(Object, Resource))]
#[resource(cluster_scoped("certificates.k8s.io", "v1", "CertificateSigningRequest", "certificatesigningrequests"))]
struct Csr {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[api_struct]
struct Spec {
    /// PEM, in base64.
    request: String,
    signer_name: Text,
    expiration_seconds: Option<i32>,
    usages: Vec<String>,
    username: Text,
    uid: Text,
    groups: Vec<Text>,
    extra: BTreeMap<Text, Vec<Text>>,
}

/// It can be written back without loss.
#[api_struct(derive(Clone, Serialize))]
struct Status {
    conditions: Vec<WorkloadCondition>,
    /// PEM, in base64.
    #[serde(skip_serializing_if = "String::is_empty")]
    certificate: String,
}

impl Spec {
    fn parse_request(&self) -> Result<Request, String> {
        Request::from_pem(&BASE64_STANDARD.decode(&self.request).unwrap_or_default()).map_err(|error| error.to_string())
    }
}

impl Status {
    /// The server lets the conditions that we know be nothing but true.
    fn condition(&self, name: &str) -> Option<&WorkloadCondition> {
        WorkloadCondition::find(&self.conditions, name)
    }

    fn is(&self, name: &str) -> bool {
        self.condition(name).is_some()
    }

    fn is_issued(&self) -> bool {
        !self.certificate.is_empty()
    }

    /// The same with one more condition, whose times the server fills in.
    fn with(&self, name: &str, reason: &str, message: String) -> Self {
        let condition = WorkloadCondition {
            name: name.into(),
            status: Truth::True,
            reason: reason.into(),
            message: message.into(),
            ..WorkloadCondition::default()
        };
        Self { conditions: [&self.conditions[..], &[condition]].concat(), ..self.clone() }
    }
}
