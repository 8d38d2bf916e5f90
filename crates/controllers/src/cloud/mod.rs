//! The controllers that need a cloud. They are off unless a provider is given.

mod cloud_node;
pub(crate) mod node_lifecycle;
pub(crate) mod routes;
pub(crate) mod service_lb;

use std::path::PathBuf;

use shoal_cloud::{Provider, Tls};

use crate::settings::{CloudSettings, FlagError};

/// Each controller has a connection of its own, so that calls which hang hold up no other's.
fn provider(settings: &CloudSettings) -> Result<Option<Provider>, FlagError> {
    let Some(address) = &settings.cloud_provider_endpoint else { return Ok(None) };
    let read = |flag: &str, path: &Option<PathBuf>| {
        let failure = |path: &PathBuf, error| FlagError::new(flag, format!("cannot read {}: {error}", path.display()));
        path.as_ref().map(|path| std::fs::read(path).map_err(|error| failure(path, error))).transpose()
    };
    let authority = read("cloud-provider-ca-file", &settings.cloud_provider_ca_file)?;
    let certificate = read("cloud-provider-cert-file", &settings.cloud_provider_cert_file)?;
    let key = read("cloud-provider-key-file", &settings.cloud_provider_key_file)?;
    if certificate.is_some() != key.is_some() || (key.is_some() && authority.is_none()) {
        return Err(FlagError::new(
            "cloud-provider-cert-file",
            "a certificate needs its key, and --cloud-provider-ca-file",
        ));
    }
    let tls = authority.map(|authority| Tls { authority, identity: certificate.zip(key) });
    let provider = Provider::new(address, tls, settings.cloud_provider_timeout);
    provider.map(Some).map_err(|problem| FlagError::new("cloud-provider-endpoint", problem))
}
