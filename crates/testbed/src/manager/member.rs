//! One process of a shoal fleet.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::{FleetOptions, Metrics};
use crate::cluster::path_flag;
use crate::{Cluster, Container, Identity, Process, Proxy, free_address, page};

/// The subcommand that a member runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberRole {
    /// `shoal coordinator`.
    Coordinator,
    /// `shoal worker`.
    Worker,
}

/// A member to start.
#[derive(Clone, Debug)]
pub struct MemberSpec {
    /// What it runs.
    pub role: MemberRole,
    /// Its `--name`.
    pub name: String,
    /// A kubeconfig to use instead of one for [`Identity::member`].
    pub kubeconfig: Option<PathBuf>,
    /// More flags, after the fleet's.
    pub args: Vec<String>,
}

impl MemberSpec {
    /// A coordinator with the fleet's settings.
    pub fn coordinator(name: impl Into<String>) -> Self {
        Self { role: MemberRole::Coordinator, name: name.into(), kubeconfig: None, args: Vec::new() }
    }

    /// A worker with the fleet's settings.
    pub fn worker(name: impl Into<String>) -> Self {
        Self { role: MemberRole::Worker, ..Self::coordinator(name) }
    }

    /// The same, reaching the API server through `proxy`.
    #[must_use]
    pub fn behind(self, proxy: &Proxy) -> Self {
        Self { kubeconfig: Some(proxy.kubeconfig().into()), ..self }
    }
}

/// A member that was started. It may have ended since.
#[derive(Clone)]
pub struct Member {
    pub(super) spec: MemberSpec,
    metrics_address: SocketAddr,
    process: Arc<Process>,
}

impl Member {
    pub(super) fn spawn(cluster: &Cluster, fleet: &FleetOptions, spec: MemberSpec) -> Result<Self> {
        let kubeconfig =
            spec.kubeconfig.clone().map_or_else(|| cluster.kubeconfig_for(&Identity::member(&spec.name)), Ok)?;
        let metrics_address = free_address()?;
        let operator = fleet.operator.as_ref().filter(|_| spec.role == MemberRole::Worker);
        let mut command = Command::new(operator.unwrap_or(&fleet.binary));
        match spec.role {
            MemberRole::Coordinator => {
                command.arg("coordinator").arg(format!("--listen={}", free_address()?)).args(&fleet.coordinator_args)
            }
            MemberRole::Worker if operator.is_some() => command.args(&fleet.worker_args),
            MemberRole::Worker => command
                .arg("worker")
                .arg(path_flag("root-ca-file", cluster.ca_file()))
                .arg(path_flag("service-account-private-key-file", cluster.service_account_key_file()))
                .args(&fleet.worker_args),
        };
        command
            .arg(path_flag("kubeconfig", &kubeconfig))
            .arg(format!("--name={}", spec.name))
            .arg(format!("--metrics-listen={metrics_address}"))
            .args(fleet.identifying_flags())
            .args(&spec.args);
        // Fleets that share a cluster must not share logs.
        let log = match fleet.identifying_flags().is_empty() {
            true => spec.name.clone(),
            false => format!("{}.{}.{}", fleet.namespace, fleet.name, spec.name),
        };
        Ok(Self { process: Arc::new(cluster.spawn(&log, &mut command)?), spec, metrics_address })
    }

    /// The member that a pod of the chart is, unless it is a hook's.
    pub(super) fn in_pod(container: Container) -> Option<Self> {
        let spec = match container.name.as_str() {
            "coordinator" => MemberSpec::coordinator(container.pod),
            "worker" => MemberSpec::worker(container.pod),
            _ => return None,
        };
        Some(Self { spec, metrics_address: *container.ports.get("metrics")?, process: container.process })
    }

    /// Its `--name`.
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// What it runs.
    pub fn role(&self) -> MemberRole {
        self.spec.role
    }

    /// Its process, to signal, measure or read the log of.
    pub fn process(&self) -> Arc<Process> {
        self.process.clone()
    }

    /// Where it serves `/metrics`, `/healthz` and `/readyz`.
    pub fn metrics_address(&self) -> SocketAddr {
        self.metrics_address
    }

    /// Scrapes its metrics.
    pub async fn metrics(&self) -> Result<Metrics> {
        let (code, page) = self.get("/metrics").await?;
        ensure!(code == 200, "{} answered /metrics with {code}: {page}", self.name());
        Ok(Metrics::new(page))
    }

    /// The status and text of one of its pages, such as `/readyz`.
    pub async fn get(&self, path: &str) -> Result<(u16, String)> {
        let fetched = page::get(self.metrics_address, path).await;
        fetched.with_context(|| format!("cannot read {path} of {}", self.name()))
    }
}
