//! Finds and reads the kubeconfig.

use std::{net::SocketAddr, path::PathBuf};

use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

/// Pods reach any API server by this name, so each has a certificate for it.
const SERVICE_NAME: &str = "kubernetes.default.svc";

/// Where the API server is, and who is calling.
#[derive(Clone, Debug, Default)]
pub struct ClientOptions {
    /// The kubeconfig. Without one: `KUBECONFIG`, then the pod's ServiceAccount, then `~/.kube/config`.
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use, instead of its current one.
    pub context: Option<String>,
    /// The API server's URL, instead of the kubeconfig's. With no `kubeconfig`, it is called without credentials.
    pub server: Option<String>,
    /// The `User-Agent` header. What precedes its first slash becomes the field manager of our writes.
    pub user_agent: String,
}

impl ClientOptions {
    /// The configuration that they lead to, for what a [`Client`](crate::Client) does not do, such as a port-forward.
    pub async fn kube_config(&self) -> Result<Config, ConnectError> {
        load(self).await
    }
}

/// There is no usable configuration for reaching the API server.
#[derive(Debug, thiserror::Error)]
#[error("{cause}; {cure}")]
pub struct ConnectError {
    cause: String,
    cure: &'static str,
}

impl ConnectError {
    /// What is wrong, without the advice.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    pub(crate) fn credentials(error: &dyn std::error::Error) -> Self {
        let cause = format!("cannot use the kubeconfig's credentials or server address: {error}");
        Self { cause, cure: "check that kubectl works with the same kubeconfig" }
    }

    fn kubeconfig(source: &str, error: &KubeconfigError) -> Self {
        let cure = match error {
            KubeconfigError::ReadConfig(..) | KubeconfigError::FindPath => {
                "name a readable kubeconfig with --kubeconfig or KUBECONFIG"
            }
            KubeconfigError::CurrentContextNotSet | KubeconfigError::LoadContext(_) => {
                "name one of its contexts with --context (`kubectl config get-contexts` lists them)"
            }
            _ => "correct the file, or name another with --kubeconfig",
        };
        // A parser's later lines quote the file, which holds keys and tokens.
        let error = error.to_string();
        Self { cause: format!("cannot use {source}: {}", error.lines().next().unwrap_or_default()), cure }
    }
}

pub(crate) async fn load(options: &ClientOptions) -> Result<Config, ConnectError> {
    let Some(server) = &options.server else { return find(options).await };
    let url = server.parse::<http::Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("https" | "http")));
    let cluster_url = url.ok_or_else(|| ConnectError {
        cause: format!("{server:?} is not a URL"),
        cure: "write --master as https://HOST:PORT",
    })?;
    match options.kubeconfig {
        Some(_) => {
            let mut config = find(options).await?;
            config.cluster_url = cluster_url;
            Ok(config)
        }
        None => Ok(Config::new(cluster_url)),
    }
}

async fn find(options: &ClientOptions) -> Result<Config, ConnectError> {
    let (source, kubeconfig) = if let Some(path) = &options.kubeconfig {
        (format!("the kubeconfig {}", path.display()), Kubeconfig::read_from(path))
    } else if let Some(kubeconfig) = Kubeconfig::from_env().transpose() {
        ("the kubeconfig that KUBECONFIG names".to_owned(), kubeconfig)
    } else if options.context.is_none() && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        return Config::incluster().map_err(|error| ConnectError {
            cause: format!("cannot use the pod's ServiceAccount: {error}"),
            cure: "mount its token, or name a kubeconfig with --kubeconfig",
        });
    } else {
        ("the default kubeconfig".to_owned(), Kubeconfig::read())
    };
    let explain = |error| ConnectError::kubeconfig(&source, &error);
    let choice = KubeConfigOptions { context: options.context.clone(), ..Default::default() };
    let config = Config::from_custom_kubeconfig(kubeconfig.map_err(explain)?, &choice).await.map_err(explain)?;
    if !matches!(config.cluster_url.scheme_str(), Some("https" | "http")) {
        let cause = format!("cannot use {source}: its server, {}, is not a URL", config.cluster_url);
        return Err(ConnectError { cause, cure: "write it as https://HOST:PORT" });
    }
    if config.proxy_url.is_some() {
        tracing::warn!("a proxy is configured for the API server, but shoal connects directly");
    }
    Ok(config)
}

pub(crate) fn for_server(config: &Config, address: SocketAddr) -> Result<Config, ConnectError> {
    // The address comes from an object in the cluster, so only a certificate shows who would get the credentials.
    if config.accept_invalid_certs {
        let cause = "the kubeconfig verifies no certificate, so only its own server is trusted".to_owned();
        return Err(ConnectError { cause, cure: "give it the cluster's certificate authority" });
    }
    let mut config = config.clone();
    config.cluster_url = format!("https://{address}").parse().map_err(|error| ConnectError::credentials(&error))?;
    config.tls_server_name = Some(SERVICE_NAME.into());
    Ok(config)
}

pub(crate) fn root_ca_pem(config: &Config) -> Option<String> {
    let certificates = config.root_cert.as_ref()?.iter().map(|der| pem::Pem::new("CERTIFICATE", der.as_slice()));
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    Some(pem::encode_many_config(&certificates.collect::<Vec<_>>(), unix))
}

#[test]
fn another_server_gets_the_credentials_only_with_a_certificate_for_the_service() {
    let (mut config, address) = (Config::new(http::Uri::from_static("http://localhost/prefix")), "[::1]:6443");
    let other = for_server(&config, address.parse().unwrap()).unwrap();
    assert_eq!(other.cluster_url, "https://[::1]:6443/");
    assert_eq!(other.tls_server_name.as_deref(), Some(SERVICE_NAME));
    config.accept_invalid_certs = true;
    assert!(for_server(&config, address.parse().unwrap()).is_err());
}
