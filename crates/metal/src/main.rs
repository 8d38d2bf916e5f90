//! A cloud provider for bare metal behind a Linux gateway. It runs on the gateway, and programs its routes.

mod inventory;
mod kernel;
mod ledger;
mod pool;
mod provider;

use std::{
    net::SocketAddr,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use shoal_cloud::v1::cloud_provider_server::CloudProviderServer;
use tokio::{
    net::{UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};

use crate::{inventory::Inventory, kernel::Kernel, ledger::Ledger, pool::Range, provider::Metal};

const REPAIR_PERIOD: Duration = Duration::from_secs(5);

/// A cloud provider for shoal, for bare metal behind this Linux gateway. It needs CAP_NET_ADMIN.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The machines, as YAML; it is read again for each call
    #[arg(long, value_name = "FILE")]
    inventory: PathBuf,
    /// Where to keep which Service has which address, and which routes were made
    #[arg(long, value_name = "FILE")]
    state: PathBuf,
    /// The load balancers' addresses, as CIDRs or as FIRST-LAST
    #[arg(long, value_name = "RANGES", value_delimiter = ',')]
    pool: Vec<Range>,
    /// The number that marks its routes, as in `ip route show proto NUMBER`
    #[arg(long, value_name = "NUMBER", default_value = "83", value_parser = clap::value_parser!(u8).range(5..))]
    route_protocol: u8,
    /// Serve on this Unix socket, which only its owner and group may use
    #[arg(long, value_name = "PATH", required_unless_present = "listen", conflicts_with = "listen")]
    socket: Option<PathBuf>,
    /// Serve on this address instead, with mutual TLS
    #[arg(long, value_name = "ADDR", requires_all = ["tls_cert_file", "tls_key_file", "client_ca_file"])]
    listen: Option<SocketAddr>,
    /// Its certificate
    #[arg(long, value_name = "FILE", requires = "listen")]
    tls_cert_file: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "listen")]
    tls_key_file: Option<PathBuf>,
    /// Whoever has a certificate from this authority may change the routes
    #[arg(long, value_name = "FILE", requires = "listen")]
    client_ca_file: Option<PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let Err(error) = serve(arguments).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

async fn serve(arguments: Arguments) -> Result<()> {
    // The routes that exist need no inventory.
    if let Err(error) = Inventory::read(&arguments.inventory) {
        tracing::warn!("{error:#}");
    }
    let (ledger, kernel) = (Ledger::open(arguments.state)?, Kernel::connect(arguments.route_protocol)?);
    let metal = Arc::new(Metal::new(arguments.inventory, arguments.pool, ledger, kernel));
    tokio::spawn(keep_repairing(metal.clone()));

    let mut terminate = signal(SignalKind::terminate())?;
    // The routes stay, so that a restart drops no packet.
    let stop = async move { terminate.recv().await.unwrap_or(()) };
    let service = CloudProviderServer::from_arc(metal);
    if let Some(address) = arguments.listen {
        let read = |path: Option<PathBuf>| {
            let path = path.unwrap_or_default();
            std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let identity = Identity::from_pem(read(arguments.tls_cert_file)?, read(arguments.tls_key_file)?);
        let tls = ServerTlsConfig::new()
            .identity(identity)
            .client_ca_root(Certificate::from_pem(read(arguments.client_ca_file)?));
        let mut server = Server::builder().tls_config(tls).context("cannot use the certificates")?;
        server
            .add_service(service)
            .serve_with_shutdown(address, stop)
            .await
            .with_context(|| format!("cannot serve on {address}"))
    } else {
        let path = arguments.socket.unwrap_or_default();
        let listener = bind(&path).await.with_context(|| format!("cannot serve on {}", path.display()))?;
        Ok(Server::builder()
            .add_service(service)
            .serve_with_incoming_shutdown(UnixListenerStream::new(listener), stop)
            .await?)
    }
}

async fn keep_repairing(metal: Arc<Metal>) {
    loop {
        if let Err(error) = metal.repair().await {
            tracing::warn!("{error:#}");
        }
        tokio::time::sleep(REPAIR_PERIOD).await;
    }
}

/// Replaces a socket that an earlier process has left.
async fn bind(path: &Path) -> Result<UnixListener> {
    if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
        ensure!(UnixStream::connect(path).await.is_err(), "another process serves there");
        std::fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o660))?;
    Ok(listener)
}
