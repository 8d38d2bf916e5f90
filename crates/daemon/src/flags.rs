//! The flags that several commands share, and the checks on their values. Those that stock has keep its spelling.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use anyhow::anyhow;
use clap::{ArgMatches, Args, Command, ValueEnum, parser::ValueSource};
use shoal_api::{Directory, MANAGER_NAMESPACE, MAX_WEIGHT, is_namespace, manager_lease_key};
use shoal_controllers::settings::{Settings, go};
use shoal_coordinator::{Fencing, STOCK_LEASE};
use shoal_runtime::{Client, ClientOptions, ConnectError};
use shoal_sharding::{FleetName, Timers};

use crate::{
    observe::{LogFlags, ObserveFlags},
    secure::{FlagValues, SecureFlags},
    stock,
};

/// Where a fleet is, unless `--namespace` says otherwise.
pub const USUAL_NAMESPACE: &str = "kube-system";

/// Which fleet, in which cluster.
#[derive(Args)]
#[command(mut_args = go::conventions)]
pub struct FleetFlags {
    /// The kubeconfig [default: $KUBECONFIG, then in-cluster, then ~/.kube/config]
    #[arg(long, global = true, env = "SHOAL_KUBECONFIG", value_name = "FILE", default_value = "", value_parser = go::file)]
    kubeconfig: go::OptionalFile,
    /// The API server's URL, in place of the kubeconfig's
    #[arg(long, global = true, env = "SHOAL_MASTER", hide_env_values = true, value_name = "URL")]
    master: Option<String>,
    /// The kubeconfig's context
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The fleet's own namespace; for explain and locate it may be the object's [default: kube-system]
    #[arg(long, short, global = true, value_parser = namespace)]
    namespace: Option<String>,
    /// The fleet's name
    #[arg(long, global = true, value_name = "NAME", default_value_t)]
    pub fleet: FleetName,
}

impl FleetFlags {
    /// Loads the kubeconfig. It sends no request.
    pub async fn client(&self) -> Result<Client, ConnectError> {
        Client::connect(&self.client_options()).await
    }

    /// How to reach the API server.
    pub fn client_options(&self) -> ClientOptions {
        ClientOptions {
            kubeconfig: self.kubeconfig.clone(),
            context: self.context.clone(),
            server: self.master.clone().filter(|server| !server.is_empty()),
            user_agent: crate::USER_AGENT.into(),
        }
    }

    /// The fleet's own objects. Each call for one may take `timeout`.
    pub fn directory(&self, client: &Client, timeout: Duration) -> Directory {
        self.directory_in(self.namespace().unwrap_or(USUAL_NAMESPACE), client, timeout)
    }

    /// The same, whatever `--namespace` says.
    pub fn directory_in(&self, namespace: &str, client: &Client, timeout: Duration) -> Directory {
        Directory::new(client.kube(), namespace.into(), self.fleet.clone(), timeout)
    }

    /// What `--namespace` says, if it is given.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }
}

/// What every long-running process takes.
#[derive(Args)]
pub struct ProcessFlags {
    /// This process's name in the fleet [default: the host's name and the process id]
    #[arg(long, value_parser = object_name)]
    name: Option<String>,
    /// Serve /metrics, /healthz and /readyz here, over plain HTTP
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    pub metrics_listen: Option<SocketAddr>,
    /// Run beside kube-controller-manager and only read; `shoal shadow` reports what the fleet would write
    #[arg(long)]
    pub shadow: bool,
    /// How long a Lease must go unrenewed before another may take it
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = go::period)]
    leader_elect_lease_duration: Duration,
    /// How long a process goes on acting after it last confirmed its right to
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = go::period)]
    leader_elect_renew_deadline: Duration,
    /// How often Leases are read and renewed
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = go::period)]
    leader_elect_retry_period: Duration,
    #[command(flatten)]
    pub logs: LogFlags,
}

impl ProcessFlags {
    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| {
            let host = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
            let host = host.and_then(|host| object_name(&host.trim().to_lowercase()).ok());
            format!("{}-{}", host.as_deref().unwrap_or("shoal"), std::process::id())
        })
    }

    pub fn timers(&self) -> anyhow::Result<Timers> {
        Timers::new(self.leader_elect_lease_duration, self.leader_elect_renew_deadline, self.leader_elect_retry_period)
            .map_err(|error| anyhow!("{error}; correct the --leader-elect-* flags"))
    }
}

#[derive(Args)]
#[command(mut_args = go::conventions)]
pub struct CoordinatorFlags {
    /// Serve gRPC here; the default suits only a fleet on one machine
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0", value_parser = listen_address)]
    pub listen: SocketAddr,
    /// The HOST or HOST:PORT at which others reach --listen [default: its address, or else the one that leads to the
    /// API server, or else the host's]
    #[arg(long, value_name = "ADDR", value_parser = advertised)]
    pub advertise_address: Option<Advertised>,
    /// How long the fleet's certificates last
    #[arg(long, hide = true, default_value = "2160h", value_parser = certificate_lifetime)]
    pub certificate_lifetime: Duration,
    /// How a failed worker is stopped before its shards get a new owner
    #[arg(long, value_enum, value_name = "KIND", default_value_t = FenceKind::Admission)]
    fence: FenceKind,
    /// How long every API server is given to take up an edit of the fence; 0s suits a cluster that has only one
    #[arg(long, value_name = "DURATION", default_value = "1250ms", value_parser = fence_margin)]
    fence_margin: Duration,
    /// Do not take the manager Lease, even if it is free, until `shoal takeover`
    #[arg(long, conflicts_with = "shadow")]
    pub standby: bool,
    /// What a slot holds
    #[arg(long, value_enum, value_name = "UNIT", default_value_t = ShardBy::Namespace)]
    pub shard_by: ShardBy,
    /// Split a namespace that has more pods than this, and merge it again below half as many
    #[arg(long, value_name = "PODS", value_parser = clap::value_parser!(u64).range(1..))]
    pub split_above: Option<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum FenceKind {
    /// An admission policy refuses its writes; without the right to edit policies, the timer
    Admission,
    /// Its timer runs out
    Timer,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ShardBy {
    /// Whole namespaces, but for those that are split
    Namespace,
    /// Workloads: every namespace is split
    Object,
}

impl CoordinatorFlags {
    pub fn fencing(&self) -> Fencing {
        match self.fence {
            FenceKind::Admission => Fencing::Admission { margin: self.fence_margin },
            FenceKind::Timer => Fencing::Timer,
        }
    }
}

#[derive(Args)]
#[command(args = stock::foreign_flags(), mut_args = go::conventions)]
pub struct WorkerFlags {
    /// The controllers to run: * for those that are on by default, NAME to add one, -NAME to leave one out
    #[arg(long, value_name = "LIST", default_value = "*", value_delimiter = ',')]
    pub controllers: Vec<String>,
    /// Give the pods, ReplicaSets, ControllerRevisions and Jobs that it creates their slot label, to filter watches by
    #[arg(long, default_value = "true")]
    pub label_objects: bool,
    /// This worker's share of the load, against the weights of the others
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_WEIGHT)))]
    pub weight: u32,
    /// Be a canary: serve only this percentage of the slots, and take no more shards after a failure
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(1..=100))]
    pub canary_percent: Option<u8>,
    /// Be a canary for the slots of these namespaces
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = namespace)]
    pub canary_namespaces: Vec<String>,
    /// Limit this worker's controllers to so many requests a second [default: adapt to the API server]
    #[arg(long, value_name = "RATE", value_parser = rate)]
    pub kube_api_qps: Option<f64>,
    /// How many requests may exceed --kube-api-qps in a burst
    #[arg(long, value_name = "COUNT", default_value = "30", value_parser = burst)]
    pub kube_api_burst: u32,
    /// Act only while the fleet holds the Lease that stock would; with false, act whether or not stock does
    #[arg(long, default_value = "true")]
    leader_elect: bool,
    /// The Lease that the fleet must hold to act
    #[arg(long, value_name = "NAME", default_value = STOCK_LEASE, value_parser = object_name)]
    leader_elect_resource_name: String,
    /// That Lease's namespace
    #[arg(long, value_name = "NAMESPACE", default_value = MANAGER_NAMESPACE, value_parser = namespace)]
    leader_elect_resource_namespace: String,
    /// How long a watch may be silent before it is opened again
    #[arg(long, hide = true, value_parser = go::period)]
    pub watch_silence: Option<Duration>,
    #[command(flatten)]
    pub settings: Settings,
    #[command(flatten, next_help_heading = "Metrics and traces")]
    pub observe: ObserveFlags,
    #[command(flatten, next_help_heading = "Secure port")]
    pub secure: SecureFlags,
    /// See [`shared_by_workers`].
    #[arg(skip)]
    pub given: BTreeMap<String, String>,
    /// The whole command line with its defaults, for the secure port to show.
    #[arg(skip)]
    pub values: FlagValues,
}

/// The flags on a worker's command line that bear on what its controllers do, with their values. None is a secret.
pub fn shared_by_workers(matches: &ArgMatches) -> BTreeMap<String, String> {
    let settings = Settings::augment_args(Command::new("settings"));
    let settings = settings.get_arguments().filter_map(|arg| Some((arg.get_id().as_str(), arg.get_long()?.to_owned())));
    let others = matches.ids().map(|id| (id.as_str(), id.as_str().replace('_', "-"))).filter(|(_, flag)| {
        ["controllers", "label-objects", "kube-api-qps", "kube-api-burst"].contains(&flag.as_str())
            || flag.starts_with("leader-elect")
    });
    let given = settings.chain(others).filter(|(id, _)| matches.value_source(id) == Some(ValueSource::CommandLine));
    let value =
        |id| matches.get_raw(id).into_iter().flatten().map(|it| it.to_string_lossy()).collect::<Vec<_>>().join(",");
    given.map(|(id, flag)| (flag, value(id))).collect()
}

impl WorkerFlags {
    /// The key of the manager Lease. The timer needs one even with no election, and it is then the fleet's own.
    pub fn manager_lease(&self, directory: &Directory) -> String {
        match self.leader_elect && !directory.is_shadow() {
            true => manager_lease_key(&self.leader_elect_resource_namespace, &self.leader_elect_resource_name),
            false => directory.private_lease(),
        }
    }
}

/// A host, with a port unless it is the listener's.
#[derive(Clone, Debug, PartialEq)]
pub struct Advertised {
    pub host: String,
    pub port: Option<u16>,
}

/// Parses the name of a namespace.
pub fn namespace(text: &str) -> Result<String, &'static str> {
    is_namespace(text).then(|| text.into()).ok_or("use up to 63 lower-case letters, digits and inner hyphens")
}

/// Parses the name of an object, which is a DNS subdomain.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    let inner = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    let valid = (1..=253).contains(&text.len()) && text.chars().all(inner) && text.trim_matches(['-', '.']) == text;
    valid.then(|| text.into()).ok_or("use up to 253 lower-case letters, digits, and inner hyphens and dots")
}

/// Accepts Go's `:8080` too.
fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let any = if text.starts_with(':') { "0.0.0.0" } else { "" };
    let text = format!("{any}{}", text.replace("localhost:", "127.0.0.1:"));
    text.parse().map_err(|_| "use an IP address and a port, such as 127.0.0.1:8080, [::]:8080 or :8080")
}

fn advertised(text: &str) -> Result<Advertised, &'static str> {
    const USAGE: &str = "use a host name or an IP address that others can reach, with or without a port";
    if let Ok(ip) = text.parse::<std::net::Ipv6Addr>() {
        return advertised(&format!("[{ip}]"));
    }
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse::<std::num::NonZeroU16>().map_err(|_| USAGE)?.get())),
        None => (text, None),
    };
    let valid = match format!("{host}:0").parse::<SocketAddr>() {
        Ok(address) => !address.ip().is_unspecified(),
        Err(_) => object_name(&host.to_lowercase()).is_ok(),
    };
    valid.then(|| Advertised { host: host.into(), port }).ok_or(USAGE)
}

fn certificate_lifetime(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(3)..=Duration::from_secs(87_600 * 60 * 60);
    go::period(text).ok().filter(|lifetime| allowed.contains(lifetime)).ok_or("use a duration from 3s to 87600h")
}

fn fence_margin(text: &str) -> Result<Duration, &'static str> {
    go::duration(text).ok().filter(|margin| margin.as_secs() < 3600).ok_or("use a duration below 1h, such as 2s")
}

/// As in stock, a negative rate is no limit.
fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate: &f64| (0.001..=1e9).contains(&rate.abs()));
    rate.ok_or("use a positive number, or leave the flag out for no fixed limit")
}

fn burst(text: &str) -> Result<u32, &'static str> {
    go::integer(text).ok().filter(|burst| *burst > 0).ok_or("use a whole number above 0")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_to_advertise_may_leave_out_the_port() {
        let cases = [
            ("10.0.0.1", "10.0.0.1", None),
            ("node-1.example:7443", "node-1.example", Some(7443)),
            ("fd00::1", "[fd00::1]", None),
            ("[fd00::1]:7443", "[fd00::1]", Some(7443)),
        ];
        for (text, host, port) in cases {
            assert_eq!(advertised(text), Ok(Advertised { host: host.into(), port }));
        }
        for text in ["", ":7443", "0.0.0.0:7443", "::", "a:0", "a:b", "a/b", "a@b"] {
            assert!(advertised(text).is_err(), "{text}");
        }
    }

    #[test]
    fn listen_addresses_take_gos_forms() {
        assert_eq!(listen_address(":80").unwrap().to_string(), "0.0.0.0:80");
        assert_eq!(listen_address("localhost:80").unwrap().to_string(), "127.0.0.1:80");
        assert!(listen_address("80").is_err());
    }

    #[test]
    fn numbers_out_of_range_are_refused() {
        assert!(rate("-1").is_ok() && burst("0").is_err());
        assert!(["0", "NaN", "inf"].into_iter().all(|text| rate(text).is_err()));
    }
}
