//! A worker's command line. The flags are those of `shoal worker`, so the chart can run either.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use shoal_api::{MAX_WEIGHT, is_namespace};
use shoal_sharding::FleetName;

/// The flags of a worker. Parse them alone, or `#[command(flatten)]` them into an operator's own.
#[derive(Clone, Debug, clap::Parser)]
#[command(about = None, long_about = None, args_override_self = true)]
#[group(id = "shoal")]
pub struct Options {
    /// The fleet to join, which must not be that of the built-in controllers
    #[arg(long, value_name = "NAME", value_parser = fleet)]
    pub(crate) fleet: FleetName,
    /// The fleet's own namespace
    #[arg(long, default_value = "kube-system", value_parser = namespace)]
    pub(crate) namespace: String,
    /// The kubeconfig [default: $KUBECONFIG, then in-cluster, then ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, value_name = "NAME")]
    pub(crate) context: Option<String>,
    /// This process's name in the fleet [default: a random one]
    #[arg(long)]
    pub(crate) name: Option<String>,
    /// Serve /metrics, /healthz and /readyz here, over plain HTTP
    #[arg(long, value_name = "ADDR")]
    pub(crate) metrics_listen: Option<SocketAddr>,
    /// This worker's share of the load, against the weights of the others
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_WEIGHT)))]
    pub(crate) weight: u32,
    /// Be a canary: serve only this percentage of the slots, and take no more shards after a failure
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(1..=100))]
    pub(crate) canary_percent: Option<u8>,
    /// Be a canary for the slots of these namespaces
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = namespace)]
    pub(crate) canary_namespaces: Vec<String>,
    /// A reconcile that takes longer is dropped, and counts as failed
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = period)]
    pub(crate) reconcile_timeout: Duration,
    /// How long a Lease must go unrenewed before another may take it
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = period)]
    pub(crate) leader_elect_lease_duration: Duration,
    /// How long a process goes on acting after it last confirmed its right to
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = period)]
    pub(crate) leader_elect_renew_deadline: Duration,
    /// How often Leases are read and renewed
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = period)]
    pub(crate) leader_elect_retry_period: Duration,
}

/// Shards that went to this worker would get none of the built-in controllers.
fn fleet(text: &str) -> Result<FleetName, String> {
    let name = text.parse::<FleetName>().map_err(|error| error.to_string())?;
    if name == FleetName::default() { Err("that is the built-in controllers' fleet".to_owned()) } else { Ok(name) }
}

fn namespace(text: &str) -> Result<String, &'static str> {
    is_namespace(text).then(|| text.into()).ok_or("use up to 63 lower-case letters, digits and inner hyphens")
}

fn period(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse::<jiff::SignedDuration>().ok().filter(|time| time.is_positive());
    time.map(|time| time.unsigned_abs()).ok_or("use a length of time, such as 500ms or 1m30s")
}
