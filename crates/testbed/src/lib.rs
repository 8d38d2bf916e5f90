//! A real etcd and kube-apiserver on loopback, and what it takes to run a controller manager against them.
//!
//! The testbed is a black box around the manager: it starts it as processes and sees it through the API server alone.
//! Whatever it starts ends when its handle is dropped, or when this process does, however that happens.
//!
//! ```no_run
//! use shoal_testbed::{Cluster, ClusterOptions, Nodes, NodesOptions, Stock, StockOptions};
//!
//! # async fn example() -> anyhow::Result<()> {
//! let cluster = Cluster::start(ClusterOptions::default()).await?;
//! let _nodes = Nodes::start(&cluster, NodesOptions::default()).await?;
//! let _stock = Stock::start(&cluster, StockOptions::default()).await?;
//! let kubectl = cluster.kubectl("default");
//! kubectl.run("create deployment web --image=web:1").await?;
//! kubectl.run("rollout status deployment/web").await?;
//! # Ok(())
//! # }
//! ```

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "it works with real processes, in real time")]

mod assets;
mod audit;
mod chart;
mod cluster;
mod command;
pub mod fixtures;
mod follow;
mod gates;
pub mod harness;
mod kubelet;
mod manager;
mod metrics_api;
mod nodes;
mod objects;
mod page;
mod ports;
mod process;
mod proxy;
mod rewriter;
mod sandbox;
mod wait;

pub use assets::Assets;
pub use audit::{Audit, AuditEvent, AuditLog, AuditMark};
pub use chart::Release;
pub use cluster::{Certificate, Cluster, ClusterOptions, History, Identity, Laggard, Peer, Snapshot, Stored};
pub use command::{Cli, Output};
pub use follow::{Change, follow};
pub use gates::Gates;
pub use kubelet::{Container, Kubelet};
pub use manager::{
    Fleet, FleetOptions, FleetStatus, IsolatedNamespace, Location, Manager, ManagerKind, Member, MemberRole,
    MemberSpec, Metrics, SHORT_TIMERS, Stock, StockOptions, WorkerStatus, shoal_binary, workspace_binary,
};
pub use metrics_api::{MetricsApi, Outage};
pub use nodes::{BEHAVIOR_ANNOTATION, NodeSpec, Nodes, NodesOptions};
pub use objects::{Cascade, Kind, Objects, status_code};
pub use ports::free_address;
pub use process::{Process, Signal, Usage};
pub use proxy::{Fault, Gate, Injection, Proxy, Requests, SeenRequest};
pub use rewriter::Rewriter;
pub use sandbox::Sandbox;
pub use wait::{consistently, eventually, eventually_within};
