//! The four built-in signers, and what each refuses to sign. The messages are stock's, as they go into conditions.

use shoal_sharding::Role;

use crate::identity::pki::{AltName, Request};

const SIGNATURE: &str = "digital signature";
/// Only an RSA key can do this, so it is allowed and never required.
const ENCIPHERMENT: &str = "key encipherment";
const CLIENT_AUTH: &str = "client auth";
const SERVER_AUTH: &str = "server auth";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Signer {
    Client,
    KubeletClient,
    KubeletServing,
    Legacy,
}

impl Signer {
    pub(super) const ALL: [Self; 4] = [Self::Client, Self::KubeletClient, Self::KubeletServing, Self::Legacy];

    /// Its `signerName`.
    pub(super) const fn name(self) -> &'static str {
        match self {
            Self::Client => "kubernetes.io/kube-apiserver-client",
            Self::KubeletClient => "kubernetes.io/kube-apiserver-client-kubelet",
            Self::KubeletServing => "kubernetes.io/kubelet-serving",
            Self::Legacy => "kubernetes.io/legacy-unknown",
        }
    }

    /// Stock's name for the queue of its requests.
    pub(super) const fn queue(self) -> &'static str {
        match self {
            Self::Client => "csrsigning-kube-apiserver-client",
            Self::KubeletClient => "csrsigning-kubelet-client",
            Self::KubeletServing => "csrsigning-kubelet-serving",
            Self::Legacy => "csrsigning-legacy-unknown",
        }
    }

    /// Each has a role of its own, as a worker may have the key of one and not of another.
    pub(super) const fn role(self) -> Role {
        match self {
            Self::Client => Role::ClientSigner,
            Self::KubeletClient => Role::KubeletClientSigner,
            Self::KubeletServing => Role::KubeletServingSigner,
            Self::Legacy => Role::LegacySigner,
        }
    }

    pub(super) fn check(self, request: &Request, usages: &[String]) -> Result<(), String> {
        match self {
            Self::Client => {
                if let Some(usage) =
                    usages.iter().find(|it| ![SIGNATURE, ENCIPHERMENT, CLIENT_AUTH].contains(&it.as_str()))
                {
                    return Err(format!("invalid usage for client certificate: {usage}"));
                }
                require(has(usages, CLIENT_AUTH), "missing required usage for client certificate: client auth")
            }
            Self::KubeletClient => {
                in_nodes_group(request)?;
                without(request, &AltName::ALL)?;
                named_as_node(request)?;
                only_for(CLIENT_AUTH, usages)
            }
            Self::KubeletServing => {
                in_nodes_group(request)?;
                require(request.has(AltName::Dns) || request.has(AltName::Ip), "DNS or IP subjectAltName is required")?;
                without(request, &[AltName::Email, AltName::Uri])?;
                only_for(SERVER_AUTH, usages)?;
                named_as_node(request)
            }
            Self::Legacy => Ok(()),
        }
    }
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.to_owned()) }
}

fn has(usages: &[String], usage: &str) -> bool {
    usages.iter().any(|candidate| candidate == usage)
}

fn in_nodes_group(request: &Request) -> Result<(), String> {
    require(request.organizations() == ["system:nodes"], "subject organization is not system:nodes")
}

fn named_as_node(request: &Request) -> Result<(), String> {
    require(request.common_name().starts_with("system:node:"), "subject common name does not begin with system:node:")
}

fn without(request: &Request, kinds: &[AltName]) -> Result<(), String> {
    let kind = match kinds.iter().find(|kind| request.has(**kind)) {
        None => return Ok(()),
        Some(AltName::Dns) => "DNS",
        Some(AltName::Email) => "Email",
        Some(AltName::Ip) => "IP",
        Some(AltName::Uri) => "URI",
    };
    Err(format!("{kind} subjectAltNames are not allowed"))
}

fn only_for(purpose: &str, usages: &[String]) -> Result<(), String> {
    let mut allowed = [SIGNATURE, ENCIPHERMENT, purpose];
    allowed.sort_unstable();
    let exact =
        has(usages, SIGNATURE) && has(usages, purpose) && usages.iter().all(|it| allowed.contains(&it.as_str()));
    require(exact, &format!("usages did not match [{}]", allowed.join(" ")))
}

#[cfg(test)]
mod tests {
    use AltName::{Dns, Email, Ip, Uri};

    use super::*;

    fn verdict(signer: Signer, request: &Request, usages: &[&str]) -> String {
        let usages: Vec<_> = usages.iter().map(|usage| (*usage).to_owned()).collect();
        signer.check(request, &usages).err().unwrap_or("signed".into())
    }

    #[test]
    fn a_kubelet_gets_only_a_node_s_names() {
        let (node, nodes) = ("system:node:a", &["system:nodes"][..]);
        let cases = [
            (Request::named(node, nodes, &[]), "signed", "DNS or IP"),
            (Request::named(node, nodes, &[Dns]), "DNS subjectAltNames", "signed"),
            (Request::named(node, nodes, &[Ip]), "IP subjectAltNames", "signed"),
            (Request::named(node, nodes, &[Ip, Email]), "Email", "Email"),
            (Request::named(node, nodes, &[Uri]), "URI", "DNS or IP"),
            (Request::named(node, nodes, &[Ip, Uri]), "IP subjectAltNames", "URI"),
            (Request::named("admin", nodes, &[]), "subject common name", "DNS or IP"),
            (Request::named("admin", nodes, &[Dns]), "DNS", "subject common name"),
            (Request::named(node, &[], &[Dns]), "subject organization", "subject organization"),
            (
                Request::named(node, &["system:nodes", "system:masters"], &[]),
                "subject organization",
                "subject organization",
            ),
        ];
        for (request, client, serving) in cases {
            assert!(
                verdict(Signer::KubeletClient, &request, &[SIGNATURE, CLIENT_AUTH]).starts_with(client),
                "{request:?}"
            );
            assert!(
                verdict(Signer::KubeletServing, &request, &[SIGNATURE, SERVER_AUTH]).starts_with(serving),
                "{request:?}"
            );
        }
    }

    #[test]
    fn each_signer_has_its_usages() {
        let request = Request::named("system:node:a", &["system:nodes"], &[]);
        let cases: [(&[&str], [bool; 3]); 5] = [
            (&[SIGNATURE, ENCIPHERMENT, CLIENT_AUTH], [true, true, true]),
            (&[SIGNATURE, CLIENT_AUTH], [true, true, true]),
            (&[CLIENT_AUTH], [true, false, true]),
            (&[SIGNATURE], [false, false, true]),
            (&[SIGNATURE, CLIENT_AUTH, SERVER_AUTH], [false, false, true]),
        ];
        for (usages, expected) in cases {
            let signers = [Signer::Client, Signer::KubeletClient, Signer::Legacy];
            assert_eq!(signers.map(|signer| verdict(signer, &request, usages) == "signed"), expected, "{usages:?}");
        }
    }
}
