//! A control plane with no controllers: etcd and kube-apiserver, with RBAC and the default admission plugins.

mod etcd;
mod laggard;
mod peer;
mod pki;
mod servers;
pub(crate) mod transport;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use tokio::net::TcpStream;

pub use self::etcd::{History, Snapshot, Stored};
pub use self::laggard::Laggard;
pub use self::peer::Peer;
use self::pki::Authority;
pub use self::pki::{Certificate, Identity};
use self::servers::Servers;
pub(crate) use self::servers::path_flag;
use crate::sandbox::Sandbox;
use crate::{Assets, Audit, AuditLog, Cli, Gate, Objects, Process, eventually_within};

const API_SERVER: &str = "kube-apiserver";
/// A server needs a few seconds. The rest is for a machine that is busy with other clusters.
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// How to start a [`Cluster`].
#[derive(Clone, Debug, Default)]
pub struct ClusterOptions {
    /// Which requests go into the audit log.
    pub audit: Audit,
    /// More flags for kube-apiserver.
    pub api_server_args: Vec<String>,
    /// More flags for etcd.
    pub etcd_args: Vec<String>,
}

/// A running control plane. Clones share it, and it ends when the last one is dropped.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    api_server: Mutex<Arc<Process>>,
    etcd: Mutex<Arc<Process>>,
    options: ClusterOptions,
    servers: Servers,
    assets: Assets,
    authority: Authority,
    url: String,
    kubeconfig: PathBuf,
    kubectl: PathBuf,
    objects: Objects,
    audit: Option<AuditLog>,
    sandbox: Arc<Sandbox>,
}

impl Cluster {
    /// Starts both servers, fetching them first if need be, and waits until the API server is ready.
    pub async fn start(options: ClusterOptions) -> Result<Self> {
        let assets = Assets::find().await?;
        Self::start_from(assets.clone(), &assets, options).await
    }

    /// The same with the programs in `assets`, except that the first API server is that of another `release`.
    pub async fn start_from(assets: Assets, release: &Assets, mut options: ClusterOptions) -> Result<Self> {
        let sandbox = Arc::new(Sandbox::new()?);
        let authority = Authority::new()?;
        let servers = Servers::prepare(&sandbox, &authority)?;
        let url = format!("https://{}", servers.api_server);
        let admin = Identity::superuser("admin");
        let client = transport::kube_client(&url, authority.client_tls(&admin)?)?;
        let audit = AuditLog::prepare(&sandbox, options.audit)?;
        options.api_server_args.splice(..0, audit.iter().flat_map(AuditLog::flags));

        let etcd = start_etcd(&sandbox, &assets, &servers, &options).await?;
        let api_server = start_api_server(API_SERVER, &sandbox, release, &servers, &options, &client).await?;
        Ok(Self(Arc::new(Shared {
            api_server: Mutex::new(api_server),
            etcd: Mutex::new(etcd),
            kubeconfig: sandbox.write("kubeconfig", &authority.kubeconfig(&url, &admin)?)?,
            kubectl: assets.program("kubectl")?,
            objects: Objects::new(client, "default"),
            options,
            servers,
            assets,
            authority,
            url,
            audit,
            sandbox,
        })))
    }

    /// The API server's address.
    pub fn url(&self) -> &str {
        &self.0.url
    }

    /// A directory that is removed with the cluster.
    pub fn dir(&self) -> &Path {
        self.0.sandbox.dir()
    }

    /// The programs that the cluster runs, and their kin.
    pub fn assets(&self) -> &Assets {
        &self.0.assets
    }

    /// The certificate of the authority that signs for the API server and its clients.
    pub fn ca_file(&self) -> &Path {
        &self.0.servers.ca_file
    }

    /// That authority's key.
    pub fn ca_key_file(&self) -> &Path {
        &self.0.servers.ca_key_file
    }

    /// The key that signs ServiceAccount tokens.
    pub fn service_account_key_file(&self) -> &Path {
        &self.0.servers.service_account_key
    }

    /// A certificate from the cluster's authority for a server on loopback, such as a webhook.
    pub fn server_certificate(&self, extra_names: &[&str]) -> Result<Certificate> {
        self.0.authority.server_certificate(extra_names)
    }

    /// A certificate from the cluster's authority for a client.
    pub fn client_certificate(&self, identity: &Identity) -> Result<Certificate> {
        self.0.authority.client_certificate(identity)
    }

    /// An administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        &self.0.kubeconfig
    }

    /// Writes a kubeconfig for another identity.
    pub fn kubeconfig_for(&self, identity: &Identity) -> Result<PathBuf> {
        self.write_kubeconfig(self.url(), identity)
    }

    /// Starts a gate before the API server, and writes a kubeconfig that leads through it.
    pub async fn gate_for(&self, identity: &Identity) -> Result<(Gate, PathBuf)> {
        let gate = Gate::start(self.0.servers.api_server).await?;
        let kubeconfig = self.write_kubeconfig(&format!("https://{}", gate.address()), identity)?;
        Ok((gate, kubeconfig))
    }

    /// An administrator's client.
    pub fn client(&self) -> kube::Client {
        self.0.objects.client()
    }

    /// A client for another identity, on a connection of its own.
    pub fn client_for(&self, identity: &Identity) -> Result<kube::Client> {
        transport::kube_client(self.url(), self.authority().client_tls(identity)?)
    }

    /// A client that logs in with a certificate.
    pub fn client_with_certificate(&self, certificate: &Certificate) -> Result<kube::Client> {
        transport::kube_client(self.url(), self.authority().presenting_tls(certificate)?)
    }

    /// A client that logs in with a bearer token.
    pub fn client_with_token(&self, token: &str) -> Result<kube::Client> {
        let anonymous = transport::kube_client(self.url(), self.authority().anonymous_tls()?)?;
        let bearer = http::HeaderValue::try_from(format!("Bearer {token}"))?;
        let service = tower::service_fn(move |mut request: http::Request<kube::client::Body>| {
            request.headers_mut().insert(http::header::AUTHORIZATION, bearer.clone());
            let anonymous = anonymous.clone();
            async move { anonymous.send(request).await }
        });
        Ok(kube::Client::new(service, "default"))
    }

    /// Puts an object straight into etcd, under a key such as `pods/NAMESPACE/NAME`. That makes what the API would
    /// not: an object that is old already, or one that only an earlier release accepted.
    pub async fn plant(&self, key: &str, object: &serde_json::Value) -> Result<()> {
        let [key, value] = [format!("/registry/{key}"), object.to_string()].map(|text| BASE64_STANDARD.encode(text));
        etcd::ask(self.0.servers.etcd, "kv/put", serde_json::json!({"key": key, "value": value})).await.map(drop)
    }

    /// An administrator's access to objects of any kind, as JSON.
    pub fn objects(&self, namespace: &str) -> Objects {
        self.0.objects.within(namespace)
    }

    /// The real `kubectl`, as an administrator, with a home and cache of its own.
    pub fn kubectl(&self, namespace: &str) -> Cli {
        self.cli(&self.0.kubectl, &[format!("--namespace={namespace}")])
    }

    /// The audit log. Fails if the cluster was started without one.
    pub fn audit(&self) -> Result<&AuditLog> {
        self.0.audit.as_ref().context("this cluster keeps no audit log; set ClusterOptions::audit")
    }

    /// Starts a process that cannot outlive the cluster's directory, nor this process.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        Process::spawn(&self.0.sandbox, name, command)
    }

    /// Starts the real kube-scheduler. See [`Nodes::set_binding`](crate::Nodes::set_binding).
    pub fn spawn_scheduler(&self) -> Result<Process> {
        let mut command = Command::new(self.assets().program("kube-scheduler")?);
        let kubeconfig = self.kubeconfig_for(&Identity::user("system:kube-scheduler"))?;
        command.arg(path_flag("kubeconfig", &kubeconfig)).args(["--secure-port=0", "--leader-elect=false"]);
        self.spawn("kube-scheduler", &mut command)
    }

    /// The latest kube-apiserver process.
    pub fn api_server(&self) -> Arc<Process> {
        self.0.api_server.lock().clone()
    }

    /// The latest etcd process.
    pub fn etcd(&self) -> Arc<Process> {
        self.0.etcd.lock().clone()
    }

    /// Kills the API server.
    pub async fn stop_api_server(&self) -> Result<()> {
        self.api_server().kill().await
    }

    /// Starts the API server again at the same address, and waits until it is ready.
    pub async fn start_api_server(&self) -> Result<()> {
        ensure!(!self.api_server().is_running(), "the API server is already running");
        self.replace_api_server(self.assets()).await
    }

    /// Kills the API server if it runs, starts that of `release` at the same address, and waits until it is ready.
    pub async fn replace_api_server(&self, release: &Assets) -> Result<()> {
        if self.api_server().is_running() {
            self.stop_api_server().await?;
        }
        let Shared { sandbox, servers, options, .. } = &*self.0;
        let process = start_api_server(API_SERVER, sandbox, release, servers, options, &self.client()).await?;
        *self.0.api_server.lock() = process;
        Ok(())
    }

    /// Leaves an object, under a key such as `secrets/NAMESPACE/NAME`, encrypted with a key that the API server lacks,
    /// and restarts that. Waits until it answers: it may never be ready again.
    pub async fn plant_undecryptable(&self, key: &str) -> Result<()> {
        let Shared { sandbox, assets, servers, options, .. } = &*self.0;
        self.stop_api_server().await?;
        let [key, value] = [&format!("/registry/{key}"), "k8s:enc:aescbc:v1:dropped:0123456789abcdef"]
            .map(|text| BASE64_STANDARD.encode(text));
        etcd::ask(servers.etcd, "kv/put", serde_json::json!({"key": key, "value": value})).await?;
        let process =
            Process::spawn(sandbox, API_SERVER, servers.api_server_command(assets)?.args(&options.api_server_args))?;
        let answers = || self.0.objects.get("namespace", "default");
        process.while_running(eventually_within(START_TIMEOUT, "kube-apiserver answers", answers)).await?;
        *self.0.api_server.lock() = Arc::new(process);
        Ok(())
    }

    /// Stops etcd, and starts it again on the same data.
    pub async fn restart_etcd(&self) -> Result<()> {
        self.etcd().terminate().await?;
        let Shared { sandbox, assets, servers, options, .. } = &*self.0;
        let process = start_etcd(sandbox, assets, servers, options).await?;
        *self.0.etcd.lock() = process;
        Ok(())
    }

    pub(crate) fn authority(&self) -> &Authority {
        &self.0.authority
    }

    pub(crate) fn write_kubeconfig(&self, server: &str, identity: &Identity) -> Result<PathBuf> {
        static WRITTEN: AtomicUsize = AtomicUsize::new(0);
        let name = format!("kubeconfig-{}", WRITTEN.fetch_add(1, Ordering::Relaxed));
        self.0.sandbox.write(&name, &self.0.authority.kubeconfig(server, identity)?)
    }

    /// Any program that takes `--kubeconfig`, as an administrator.
    pub(crate) fn cli(&self, program: &Path, flags: &[String]) -> Cli {
        let kubeconfig = path_flag("kubeconfig", self.kubeconfig());
        let flags = flags.iter().chain([&kubeconfig]).map(Into::into).collect();
        Cli { sandbox: self.0.sandbox.clone(), program: program.to_owned(), flags }
    }
}

async fn start_etcd(
    sandbox: &Arc<Sandbox>,
    assets: &Assets,
    servers: &Servers,
    options: &ClusterOptions,
) -> Result<Arc<Process>> {
    let process = Process::spawn(sandbox, "etcd", servers.etcd_command(assets)?.args(&options.etcd_args))?;
    let listens = || async { Ok(TcpStream::connect(servers.etcd).await?) };
    process.while_running(eventually_within(START_TIMEOUT, "etcd listens", listens)).await?;
    Ok(Arc::new(process))
}

async fn start_api_server(
    name: &str,
    sandbox: &Arc<Sandbox>,
    assets: &Assets,
    servers: &Servers,
    options: &ClusterOptions,
    client: &kube::Client,
) -> Result<Arc<Process>> {
    let mut command = servers.api_server_command(assets)?;
    let process = Process::spawn(sandbox, name, command.args(&options.api_server_args))?;
    let is_ready = || async {
        // The system namespaces are made in the background, and `/readyz` does not wait for them.
        for path in ["/readyz", "/api/v1/namespaces/kube-node-lease", "/api/v1/namespaces/default"] {
            client.request_text(http::Request::get(path).body(Vec::new())?).await?;
        }
        Ok(())
    };
    process.while_running(eventually_within(START_TIMEOUT, "kube-apiserver is ready", is_ready)).await?;
    Ok(Arc::new(process))
}
