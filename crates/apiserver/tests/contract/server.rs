//! The server under test, and what brings about the same fault on either.

use std::{process::Command, time::Duration};

use kube::config::{KubeConfigOptions, Kubeconfig};
use shoal_apiserver::ApiServer;
use shoal_testbed::{Cluster, Laggard};

#[derive(Clone)]
pub enum Server {
    Memory { server: ApiServer, progress_requests: bool },
    Real(Cluster),
}

impl Server {
    pub fn in_memory(progress_requests: bool) -> Self {
        let server = ApiServer::new();
        server.set_progress_requests(progress_requests);
        Self::Memory { server, progress_requests }
    }

    /// Whether its caches can ask etcd for progress. The real one goes by etcd's version.
    pub fn has_progress_requests(&self) -> bool {
        match self {
            Self::Memory { progress_requests, .. } => *progress_requests,
            Self::Real(cluster) => {
                let output = Command::new(cluster.assets().program("etcd").unwrap()).arg("--version").output().unwrap();
                let numbers = str::from_utf8(&output.stdout).unwrap().split([' ', '.', '\n']).flat_map(str::parse);
                let version: Vec<u32> = numbers.take(3).collect();
                !matches!(version[..], [3, 4, ..31] | [3, 5, ..13])
            }
        }
    }

    pub fn client(&self) -> kube::Client {
        match self {
            Self::Memory { server, .. } => server.client(),
            Self::Real(cluster) => cluster.client(),
        }
    }

    /// A client of a server whose caches are `lag` behind etcd, and the process to keep for as long.
    pub async fn lagging(&self, lag: Duration) -> (kube::Client, Option<Laggard>) {
        match self {
            Self::Memory { server, .. } => {
                server.set_cache_lag(None, lag);
                (server.client(), None)
            }
            Self::Real(cluster) => {
                let laggard = Laggard::start(cluster, lag).await.unwrap();
                let (file, options) =
                    (Kubeconfig::read_from(cluster.kubeconfig()).unwrap(), KubeConfigOptions::default());
                let mut config = kube::Config::from_custom_kubeconfig(file, &options).await.unwrap();
                (config.cluster_url, config.proxy_url, config.default_retry) =
                    (laggard.url().parse().unwrap(), None, false);
                (config.try_into().unwrap(), Some(laggard))
            }
        }
    }

    /// Ends the watches, and makes the caches forget their history.
    pub async fn restart(&self) {
        match self {
            Self::Memory { server, .. } => {
                server.end_watches();
                server.compact();
            }
            Self::Real(cluster) => cluster.replace_api_server(cluster.assets()).await.unwrap(),
        }
    }

    /// Takes a snapshot of etcd, runs `work`, and restores the snapshot.
    pub async fn undoing<T>(&self, work: impl Future<Output = T>) -> T {
        match self {
            Self::Memory { server, .. } => {
                let (snapshot, result) = (server.snapshot(), work.await);
                server.restore(&snapshot, 0);
                result
            }
            Self::Real(cluster) => {
                let (snapshot, result) = (cluster.snapshot_etcd().await.unwrap(), work.await);
                cluster.stop_api_server().await.unwrap();
                cluster.restore_etcd(&snapshot).await.unwrap();
                cluster.start_api_server().await.unwrap();
                result
            }
        }
    }
}
