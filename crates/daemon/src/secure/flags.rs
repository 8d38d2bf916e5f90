//! Stock's flags for its secure port.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use clap::{Args, ValueEnum};
use shoal_controllers::settings::go;

#[derive(Args, Clone)]
pub struct SecureFlags {
    /// Serve /metrics and the probes on this port, over HTTPS; 0 is none [default: 10257 for standalone, else 0]
    #[arg(long, value_name = "PORT", value_parser = go::integer::<u16>)]
    pub secure_port: Option<u16>,
    /// The address of --secure-port
    #[arg(long, value_name = "IP", default_value = "0.0.0.0", value_parser = address)]
    pub bind_address: IpAddr,
    /// Let several processes listen on --secure-port
    #[arg(long)]
    pub permit_port_sharing: bool,
    /// The port's certificate chain, which is read again when it changes [default: a self-signed certificate]
    #[arg(long, value_name = "FILE", default_value = "", value_parser = go::file)]
    pub tls_cert_file: go::OptionalFile,
    /// The key of --tls-cert-file
    #[arg(long, value_name = "FILE", default_value = "", value_parser = go::file)]
    pub tls_private_key_file: go::OptionalFile,
    /// Where to keep the self-signed certificate [default: in memory]
    #[arg(long, value_name = "DIR", default_value = "", value_parser = go::file)]
    pub cert_dir: go::OptionalFile,
    /// The oldest version of TLS to accept; none before 1.2 ever is
    #[arg(long, value_name = "VERSION")]
    pub tls_min_version: Option<TlsVersion>,
    /// The cipher suites to accept in TLS 1.2
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub tls_cipher_suites: Vec<String>,
    /// The key exchanges to accept, by their numbers in TLS, such as 29 for X25519
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub tls_curve_preferences: Vec<String>,

    /// The kubeconfig with which to review callers' tokens, and to look up the cluster's client CAs
    #[arg(long, value_name = "FILE", default_value = "", value_parser = go::file)]
    pub authentication_kubeconfig: go::OptionalFile,
    /// Do not look up the cluster's client CAs
    #[arg(long)]
    pub authentication_skip_lookup: bool,
    /// Do without the cluster's client CAs while they cannot be looked up
    #[arg(long)]
    pub authentication_tolerate_lookup_failure: bool,
    /// How long to remember the review of a token
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = go::duration)]
    pub authentication_token_webhook_cache_ttl: Duration,
    /// The CAs whose certificates identify callers [default: the cluster's]
    #[arg(long, value_name = "FILE", default_value = "", value_parser = go::file)]
    pub client_ca_file: go::OptionalFile,
    /// The CAs whose certificates identify proxies, which name the caller in headers [default: the cluster's]
    #[arg(long, value_name = "FILE", default_value = "", value_parser = go::file)]
    pub requestheader_client_ca_file: go::OptionalFile,
    #[command(flatten)]
    pub proxy: ProxyRules,

    /// The kubeconfig with which to review callers' rights
    #[arg(long, value_name = "FILE", default_value = "", value_parser = go::file)]
    pub authorization_kubeconfig: go::OptionalFile,
    /// The paths that anyone may read; a final * matches any ending
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "/healthz,/readyz,/livez")]
    pub authorization_always_allow_paths: Vec<String>,
    /// How long to remember that a request was allowed
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = go::duration)]
    pub authorization_webhook_cache_authorized_ttl: Duration,
    /// How long to remember that a request was denied
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = go::duration)]
    pub authorization_webhook_cache_unauthorized_ttl: Duration,
}

// Which proxies may speak for a caller, and in which headers.
#[derive(Args, Clone)]
pub struct ProxyRules {
    /// The common names that a proxy may have [default: any]
    #[arg(long = "requestheader-allowed-names", value_name = "LIST", value_delimiter = ',')]
    pub allowed_names: Vec<String>,
    /// The headers in which a proxy names the caller
    #[arg(long = "requestheader-username-headers", value_name = "LIST", value_delimiter = ',')]
    #[arg(default_value = "x-remote-user")]
    pub username_headers: Vec<String>,
    /// The headers in which a proxy gives the caller's UID
    #[arg(long = "requestheader-uid-headers", value_name = "LIST", value_delimiter = ',')]
    pub uid_headers: Vec<String>,
    /// The headers in which a proxy lists the caller's groups
    #[arg(long = "requestheader-group-headers", value_name = "LIST", value_delimiter = ',')]
    #[arg(default_value = "x-remote-group")]
    pub group_headers: Vec<String>,
    /// How the headers start in which a proxy says more of the caller
    #[arg(long = "requestheader-extra-headers-prefix", value_name = "LIST", value_delimiter = ',')]
    #[arg(default_value = "x-remote-extra-")]
    pub extra_prefixes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum TlsVersion {
    #[value(name = "VersionTLS12", aliases = ["", "VersionTLS10", "VersionTLS11"])]
    Tls12,
    #[value(name = "VersionTLS13")]
    Tls13,
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    match text.trim() {
        "" => Ok(Ipv4Addr::UNSPECIFIED.into()),
        text => text.parse().map_err(|_| "use an IP address, such as 127.0.0.1"),
    }
}
