//! Real clusters for tests: kubeadm, kubelets, containerd and systemd, in containers on an internal Docker network.
//!
//! A [`Site`] is the network, with a registry and a load balancer. A [`Cluster`] is a set of [`Node`]s on it. Tests drive
//! them as an operator would, with shell commands. Whatever a site starts ends with this process, however that ends.

mod cluster;
mod harness;
mod host;
mod images;
mod node;
mod shell;
mod site;

pub use cluster::Cluster;
pub use harness::{Test, run};
pub use node::Node;
pub use shell::Shell;
pub use site::Site;
