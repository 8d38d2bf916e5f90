//! What controllers take from the command line: stock's flags, under stock's names and with its defaults.
//!
//! The exception is the `--concurrent-*-syncs` flags. Stock's defaults suit its limit of 20 requests a second, so a
//! controller keeps its own [`CONCURRENCY`](shoal_runtime::Controller::CONCURRENCY) unless one is given.

mod api;
mod cloud;
mod gates;
pub mod go;
mod identity;
mod lifecycle;
mod network;
mod nodes;
mod policy;
mod storage;
mod workloads;

use std::fmt::Display;

use clap::{Args, Command, FromArgMatches};

pub(crate) use self::identity::is_bundle;
pub use self::{
    api::ApiSettings,
    cloud::CloudSettings,
    gates::{FeatureFlags, Features, Gate, Stage},
    identity::IdentitySettings,
    lifecycle::LifecycleSettings,
    network::NetworkSettings,
    nodes::NodeSettings,
    policy::PolicySettings,
    storage::StorageSettings,
    workloads::WorkloadSettings,
};

/// The flags of every controller.
#[derive(Args, Clone, Debug, PartialEq)]
#[command(mut_args = go::conventions)]
#[allow(missing_docs, reason = "each type says what it holds")]
pub struct Settings {
    #[command(flatten)]
    pub feature_flags: FeatureFlags,
    /// What [`FeatureFlags::resolve`] has made of those.
    #[arg(skip)]
    pub features: Features,
    #[command(flatten, next_help_heading = "Workloads")]
    pub workloads: WorkloadSettings,
    #[command(flatten, next_help_heading = "Network")]
    pub network: NetworkSettings,
    #[command(flatten, next_help_heading = "Autoscaling and quota")]
    pub policy: PolicySettings,
    #[command(flatten, next_help_heading = "Lifecycle")]
    pub lifecycle: LifecycleSettings,
    #[command(flatten, next_help_heading = "Nodes")]
    pub nodes: NodeSettings,
    #[command(flatten, next_help_heading = "Storage")]
    pub storage: StorageSettings,
    #[command(flatten, next_help_heading = "Identity")]
    pub identity: IdentitySettings,
    #[command(flatten, next_help_heading = "API")]
    pub api: ApiSettings,
    #[command(flatten, next_help_heading = "Cloud")]
    pub cloud: CloudSettings,
}

impl Settings {
    /// The settings that these flags give.
    pub fn try_parse<'a>(flags: impl IntoIterator<Item = &'a str>) -> Result<Self, clap::Error> {
        let command = Self::augment_args(Command::new("settings")).no_binary_name(true).args_override_self(true);
        Self::from_arg_matches(&command.try_get_matches_from(flags)?)
    }

    #[cfg(test)]
    pub(crate) fn parse<'a>(flags: impl IntoIterator<Item = &'a str>) -> Self {
        let settings = Self::try_parse(flags).unwrap();
        let servers = settings.feature_flags.emulated_version().unwrap_or(shoal_sharding::KubeVersion::OLDEST);
        Self { features: settings.feature_flags.resolve(servers).unwrap(), ..settings }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::try_parse([]).expect("no flag is required, and every default is a constant that parses")
    }
}

/// A flag's value cannot work, which stops start-up.
#[derive(Debug, thiserror::Error)]
#[error("{problem}; correct --{flag}")]
pub struct FlagError {
    flag: String,
    problem: String,
}

impl FlagError {
    /// `flag` is written without its leading dashes.
    pub fn new(flag: impl Into<String>, problem: impl Display) -> Self {
        Self { flag: flag.into(), problem: problem.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_switch_takes_its_value_only_after_an_equals_sign() {
        let allocates = |flags: &[&str]| Settings::parse(flags.iter().copied()).nodes.allocate_node_cidrs;
        assert!(!allocates(&[]) && allocates(&["--allocate-node-cidrs"]) && allocates(&["--allocate-node-cidrs=T"]));
        assert!(!allocates(&["--allocate-node-cidrs", "--allocate-node-cidrs=0"]));
        assert!(Settings::try_parse(["--allocate-node-cidrs", "false"]).is_err());
        assert!(Settings::default().lifecycle.enable_garbage_collector);
        assert!(!Settings::parse(["--enable-garbage-collector=false"]).lifecycle.enable_garbage_collector);
    }

    #[test]
    fn any_other_flag_takes_the_next_word_whatever_it_is() {
        let settings = Settings::parse(["--terminated-pod-gc-threshold", "-1", "--node-monitor-period", "1m30s"]);
        assert_eq!(settings.lifecycle.terminated_pod_gc_threshold, -1);
        assert_eq!(settings.nodes.node_monitor_period, Duration::from_secs(90));
    }

    #[test]
    fn an_empty_value_unsets_a_file_or_a_range() {
        let settings = Settings::parse(["--root-ca-file=a", "--root-ca-file=", "--cluster-cidr="]);
        assert!(settings.identity.root_ca_file.is_none() && settings.nodes.cluster_cidr.is_empty());
    }
}
