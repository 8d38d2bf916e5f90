//! kube-controller-manager, set up as kubeadm would.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::cluster::path_flag;
use crate::{Cluster, Identity, Process, eventually};

/// More requests a second than one API server can answer.
const LIFTED_RATE_LIMIT: u32 = 5000;
/// Its Lease holds a random identity, so only its log tells whether this process is the holder.
const LEADING: &str = "successfully acquired lease";

/// How to start [`Stock`].
#[derive(Clone, Debug)]
pub struct StockOptions {
    /// The name of the process and its log.
    pub name: String,
    /// Lifts the limit of 20 requests a second for each controller.
    pub lift_rate_limit: bool,
    /// A kubeconfig to use instead of its own.
    pub kubeconfig: Option<PathBuf>,
    /// More flags.
    pub args: Vec<String>,
}

impl Default for StockOptions {
    fn default() -> Self {
        Self { name: "kube-controller-manager".into(), lift_rate_limit: false, kubeconfig: None, args: Vec::new() }
    }
}

/// A running kube-controller-manager, with leader election and an account for each controller.
pub struct Stock {
    process: Arc<Process>,
    /// How much of the log is from earlier processes of the same name.
    log_start: usize,
}

impl Stock {
    /// Starts it, and waits until it leads.
    pub async fn start(cluster: &Cluster, options: StockOptions) -> Result<Self> {
        let stock = Self::spawn(cluster, options)?;
        let leads = || async {
            ensure!(stock.has_led(), "its log ends:\n{}", stock.process.log_tail(""));
            Ok(())
        };
        stock.process.while_running(eventually("kube-controller-manager leads", leads)).await?;
        Ok(stock)
    }

    /// Starts it and does not wait, which suits a standby.
    pub fn spawn(cluster: &Cluster, options: StockOptions) -> Result<Self> {
        let kubeconfig = options.kubeconfig.map_or_else(|| cluster.kubeconfig_for(&Identity::stock()), Ok)?;
        let mut command = Command::new(cluster.assets().program("kube-controller-manager")?);
        command
            .arg(path_flag("kubeconfig", &kubeconfig))
            .args(["--secure-port=0", "--use-service-account-credentials"])
            .arg(path_flag("root-ca-file", cluster.ca_file()))
            .arg(path_flag("service-account-private-key-file", cluster.service_account_key_file()))
            // It creates this directory, by default under /usr.
            .arg(path_flag("flex-volume-plugin-dir", &cluster.dir().join("volume-plugins")));
        if options.lift_rate_limit {
            command.args(["qps", "burst"].map(|limit| format!("--kube-api-{limit}={LIFTED_RATE_LIMIT}")));
        }
        let process = Arc::new(cluster.spawn(&options.name, command.args(&options.args))?);
        Ok(Self { log_start: process.log().len(), process })
    }

    /// Whether it has won the election at some time. It exits when it loses the Lease again.
    pub fn has_led(&self) -> bool {
        self.process.log().get(self.log_start..).is_some_and(|log| log.to_lowercase().contains(LEADING))
    }

    /// Its process.
    pub fn process(&self) -> Arc<Process> {
        self.process.clone()
    }
}
