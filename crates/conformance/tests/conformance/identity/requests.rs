//! Makes CertificateSigningRequests, and reads what comes of them.

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{CertificateParams, DnType, KeyPair};
use shoal_testbed::{Certificate, Objects, harness::prelude::*};
use x509_parser::{certificate::X509Certificate, parse_x509_certificate};

use super::decode;

pub const CLIENT: &str = "kubernetes.io/kube-apiserver-client";
pub const KUBELET_CLIENT: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub const KUBELET_SERVING: &str = "kubernetes.io/kubelet-serving";

/// A new key, and a request for its certificate.
pub struct Applicant {
    key: KeyPair,
    pub request: String,
}

impl Applicant {
    pub fn new(user: &str, group: &str, hosts: &[&str]) -> Result<Self> {
        let mut params = CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>())?;
        params.distinguished_name.push(DnType::CommonName, user);
        params.distinguished_name.push(DnType::OrganizationName, group);
        let key = KeyPair::generate()?;
        Ok(Self { request: params.serialize_request(&key)?.pem()?, key })
    }

    pub fn node(name: &str, hosts: &[&str]) -> Result<Self> {
        Self::new(&format!("system:node:{name}"), "system:nodes", hosts)
    }

    /// Waits for the certificate, and returns a client that logs in with it.
    pub async fn log_in(&self, t: &Context, name: &str) -> Result<Objects> {
        let certificate = Certificate { pem: Issued::wait(t, name).await?.pem, key_pem: self.key.serialize_pem() };
        Ok(Objects::new(t.cluster().client_with_certificate(&certificate)?, t.namespace()))
    }
}

/// A CertificateSigningRequest with the usages that its signer expects.
pub fn csr(name: &str, signer: &str, request: &str) -> Value {
    let purpose = if signer == KUBELET_SERVING { "server auth" } else { "client auth" };
    json!({
        "apiVersion": "certificates.k8s.io/v1",
        "kind": "CertificateSigningRequest",
        "metadata": {"name": name},
        "spec": {"signerName": signer, "request": BASE64_STANDARD.encode(request), "usages": ["digital signature", purpose]},
    })
}

/// Creates a request, and approves it as an administrator would.
pub async fn approved(t: &Context, csr: Value) -> Result<String> {
    let name = t.create(csr).await?.name().to_owned();
    t.kubectl(&format!("certificate approve {name}")).await?;
    Ok(name)
}

/// Checks that nothing more becomes of these requests.
pub async fn stay_unsigned(t: &Context, names: &[&str], conditions: usize) -> Result<()> {
    consistently(Duration::from_secs(1), "the requests are left alone", || async {
        for name in names {
            let status = &t.get("csr", name).await?["status"];
            let count = status["conditions"].as_array().map_or(0, Vec::len);
            ensure!(status["certificate"].is_null() && count == conditions, "{name} has {status}");
        }
        Ok(())
    })
    .await
}

/// The certificate that a request was given.
pub struct Issued {
    pem: String,
    der: Vec<u8>,
}

impl Issued {
    pub async fn wait(t: &Context, name: &str) -> Result<Self> {
        let csr = t.wait_for("csr", name, |csr| csr["status"]["certificate"].is_string()).await?;
        let pem = decode(&csr["status"]["certificate"]);
        Ok(Self { der: pem::parse(&pem)?.into_contents(), pem })
    }

    pub fn parse(&self) -> Result<X509Certificate<'_>> {
        Ok(parse_x509_certificate(&self.der)?.1)
    }

    pub fn lifetime(&self) -> Result<Duration> {
        let validity = self.parse()?.validity.clone();
        Ok(Duration::from_secs(validity.not_after.timestamp().abs_diff(validity.not_before.timestamp())))
    }

    /// Checks that it was signed by the sample authority of this name.
    pub fn check_issuer(&self, name: &str) -> Result<()> {
        let root = pem::parse(std::fs::read(super::sample(&format!("{name}.crt")))?)?;
        let (leaf, (_, root)) = (self.parse()?, parse_x509_certificate(root.contents())?);
        ensure!(leaf.issuer().as_raw() == root.subject().as_raw(), "it is from {}", leaf.issuer());
        Ok(leaf.verify_signature(Some(root.public_key()))?)
    }
}
