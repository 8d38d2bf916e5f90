//! Issues the certificates of approved requests. A worker offers the role of just those signers whose keys it has.

use std::{path::PathBuf, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::SignedDuration;
use shoal_runtime::{Cache, Context, Controller, Error, ObjectKey, Registration, Result, Scope};

use super::{ACCOUNT, APPROVED, Csr, DENIED, FAILED, Status, signer::Signer};
use crate::{
    Settings,
    identity::pki::{AuthorityFiles, FlagFile},
    settings::{FlagError, IdentitySettings},
};

/// The least that a request can ask for, as in stock.
const MIN_LIFETIME: SignedDuration = SignedDuration::from_mins(10);

pub(crate) fn register(settings: &Settings) -> Result<Registration, FlagError> {
    let longest = settings.identity.cluster_signing_duration.try_into().unwrap_or(SignedDuration::MAX);
    if let Some((given, missing)) = KeyFlags::shared(&settings.identity).half() {
        tracing::warn!("--{given} has no effect without --{missing}");
    }
    let mut all = Registration::empty("certificatesigningrequest-signing");
    let parts = [Signing::<0>::register, Signing::<1>::register, Signing::<2>::register, Signing::<3>::register];
    for (signer, register) in Signer::ALL.into_iter().zip(parts) {
        all = match KeyFlags::choose(signer, &settings.identity)? {
            KeyFlags { certificate: (_, Some(certificate)), key: (_, Some(key)) } => {
                all.and(register(AuthorityFiles::open(certificate, key)?, longest))
            }
            KeyFlags { certificate: (certificate, _), key: (key, _) } => {
                all.lacking(signer.role(), format!("no worker has both --{certificate} and --{key}"))
            }
        };
    }
    Ok(all)
}

/// The two flags that name a signer's files, each with its file if it was given.
struct KeyFlags {
    certificate: (String, Option<FlagFile>),
    key: (String, Option<FlagFile>),
}

impl KeyFlags {
    fn new(infix: &str, certificate: &Option<PathBuf>, key: &Option<PathBuf>) -> Self {
        let flag = |part: &str, path: &Option<PathBuf>| {
            let flag = format!("cluster-signing-{infix}{part}-file");
            (flag.clone(), path.clone().map(|path| FlagFile { flag, path }))
        };
        Self { certificate: flag("cert", certificate), key: flag("key", key) }
    }

    fn shared(settings: &IdentitySettings) -> Self {
        Self::new("", &settings.cluster_signing_cert_file, &settings.cluster_signing_key_file)
    }

    #[rustfmt::skip]
    fn own(signer: Signer, it: &IdentitySettings) -> Self {
        match signer {
            Signer::Client => Self::new("kube-apiserver-client-", &it.cluster_signing_kube_apiserver_client_cert_file, &it.cluster_signing_kube_apiserver_client_key_file),
            Signer::KubeletClient => Self::new("kubelet-client-", &it.cluster_signing_kubelet_client_cert_file, &it.cluster_signing_kubelet_client_key_file),
            Signer::KubeletServing => Self::new("kubelet-serving-", &it.cluster_signing_kubelet_serving_cert_file, &it.cluster_signing_kubelet_serving_key_file),
            Signer::Legacy => Self::new("legacy-unknown-", &it.cluster_signing_legacy_unknown_cert_file, &it.cluster_signing_legacy_unknown_key_file),
        }
    }

    /// As in stock, either all signers share one pair, or each has its own or none.
    fn choose(signer: Signer, settings: &IdentitySettings) -> Result<Self, FlagError> {
        let shared = Self::shared(settings);
        let specific = Signer::ALL.into_iter().find_map(|signer| Self::own(signer, settings).given());
        let own = Self::own(signer, settings);
        match (specific, shared.given(), own.half()) {
            (None, ..) => Ok(shared),
            (Some(specific), Some(general), ..) => {
                Err(FlagError::new(specific, format!("a signer cannot have files of its own beside --{general}")))
            }
            (_, _, Some((given, missing))) => {
                Err(FlagError::new(missing, format!("--{given} needs the other file of its pair")))
            }
            _ => Ok(own),
        }
    }

    /// The flag that was given and the one that was not, if it is so.
    fn half(&self) -> Option<(String, String)> {
        match (&self.certificate, &self.key) {
            ((given, Some(_)), (missing, None)) | ((missing, None), (given, Some(_))) => {
                Some((given.clone(), missing.clone()))
            }
            _ => None,
        }
    }

    fn given(&self) -> Option<String> {
        Some(self.certificate.1.as_ref().or(self.key.1.as_ref())?.flag.clone())
    }
}

/// Signs for `Signer::ALL[N]`.
struct Signing<const N: usize> {
    requests: Cache<Csr>,
    files: Arc<AuthorityFiles>,
    longest: SignedDuration,
}

impl<const N: usize> Signing<N> {
    const SIGNER: Signer = Signer::ALL[N];

    fn register(files: AuthorityFiles, longest: SignedDuration) -> Registration {
        Registration::new(move |setup| Self { requests: setup.watch_primary(), files: Arc::new(files), longest })
    }
}

impl<const N: usize> Controller for Signing<N> {
    const NAME: &'static str = Self::SIGNER.queue();
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const SCOPE: Scope = Scope::Role(Self::SIGNER.role());

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(csr) = self.requests.get(key).filter(|csr| awaits(Self::SIGNER, csr)) else { return Ok(()) };
        let Csr { metadata, spec, status } = &*csr;
        let checked = spec.parse_request().and_then(|it| Self::SIGNER.check(&it, &spec.usages).map(|()| it));
        let status = match checked {
            Err(refusal) => status.with(FAILED, "SignerValidationFailure", refusal),
            Ok(request) => {
                let (files, usages) = (self.files.clone(), spec.usages.clone());
                let lifetime = lifetime(spec.expiration_seconds, self.longest);
                let now = cx.now();
                let issue = move || files.current().issue(&request, &usages, lifetime, now);
                let pem = tokio::task::spawn_blocking(issue).await.map_err(Error::failed)?.map_err(Error::failed)?;
                Status { certificate: BASE64_STANDARD.encode(pem), ..status.clone() }
            }
        };
        cx.api::<Csr>().update_status(metadata, &status).await.map(drop)
    }
}

fn awaits(signer: Signer, Csr { spec, status, .. }: &Csr) -> bool {
    let closed = status.is_issued() || status.is(DENIED) || status.is(FAILED);
    spec.signer_name == signer.name() && status.is(APPROVED) && !closed
}

fn lifetime(requested_seconds: Option<i32>, longest: SignedDuration) -> SignedDuration {
    let requested = requested_seconds.map(|seconds| SignedDuration::from_secs(seconds.into()));
    requested.filter(|requested| *requested <= longest).map_or(longest, |requested| requested.max(MIN_LIFETIME))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::pki::sample_path;

    fn refusal(files: &[(&str, &str)]) -> Option<String> {
        let flag =
            |(part, file): &(&str, &str)| format!("--cluster-signing-{part}-file={}", sample_path(file).display());
        let flags: Vec<_> = files.iter().map(flag).collect();
        register(&Settings::parse(flags.iter().map(String::as_str))).err().map(|error| error.to_string())
    }

    #[test]
    fn a_bad_pair_is_refused_by_its_flag() {
        let (own_certificate, own_key) = ("kubelet-serving-cert", "kubelet-serving-key");
        let cases: [(&[_], &str, &str); 6] = [
            (&[("cert", "missing"), ("key", "rsa.pkcs1.key")], "cannot be read", "cert"),
            (&[("cert", "rsa.pkcs1.key"), ("key", "rsa.crt")], "0 PEM certificates", "cert"),
            (&[("cert", "rsa.crt"), ("key", "rsa.crt")], "no PEM private key", "key"),
            (&[(own_certificate, "rsa.crt"), (own_key, "p256.sec1.key")], "does not belong", own_key),
            (&[(own_certificate, "rsa.crt")], "other file of its pair", own_key),
            (&[("key", "rsa.pkcs1.key"), (own_key, "rsa.pkcs1.key")], "beside --cluster-signing-key-file", own_key),
        ];
        for (files, cause, flag) in cases {
            let refusal = refusal(files).unwrap();
            assert!(
                refusal.contains(cause) && refusal.ends_with(&format!("--cluster-signing-{flag}-file")),
                "{refusal}"
            );
        }
        assert_eq!(refusal(&[(own_certificate, "rsa.crt"), (own_key, "rsa.pkcs8.key")]), None);
    }

    #[test]
    fn a_request_can_only_shorten_the_lifetime() {
        let seconds = |requested| lifetime(requested, SignedDuration::from_hours(1)).as_secs();
        assert_eq!([None, Some(7200), Some(1200), Some(1), Some(-1)].map(seconds), [3600, 3600, 1200, 600, 600]);
    }
}
