//! How the cluster would behave differently under the fleet's flags than under stock's.
//!
//! Values are compared as the worker reads them, so `1m` equals `60s`, and a default equals no flag.

use std::collections::{BTreeMap, BTreeSet};

use clap::{Args, Command};
use shoal_api::v1;
use shoal_controllers::{
    chosen_without_a_cloud,
    settings::{CloudSettings, Gate, NodeSettings, Settings},
};
use shoal_coordinator::STOCK_LEASE;
use shoal_sharding::KubeVersion;

use super::{StockPod, command_line::pairs, from_stock};

const CONTROLLERS: &str = "controllers";
const GATES: &str = "feature-gates";
const VERSION: &str = "emulated-version";

/// Only the allocator of pod ranges reads these.
const RANGES: [&str; 5] = [
    "cluster-cidr",
    "service-cluster-ip-range",
    "node-cidr-mask-size",
    "node-cidr-mask-size-ipv4",
    "node-cidr-mask-size-ipv6",
];

/// The flags that a manager was given, by name.
struct Flags(BTreeMap<String, String>);

/// A sentence for each change that a takeover from these pods would bring.
pub(in crate::admin) fn changes(stock: &[StockPod], status: &v1::FleetStatus) -> BTreeSet<String> {
    let mut changes = BTreeSet::new();
    for pod in stock.iter().filter(|_| replaces_stock(status)) {
        changes.extend(from_stock::refusals(&pod.flags));
        let theirs = Flags::of_stock(&pod.flags);
        for worker in status.workers.iter().filter(|worker| worker.state != "Unreachable") {
            let ours = Flags(worker.flags.clone());
            changes.extend(controllers(&theirs, &ours).into_iter().chain(settings(&theirs, &ours)));
            changes.extend(worker.kubernetes.parse().map(|version| gates(&theirs, &ours, version)).unwrap_or_default());
        }
    }
    changes
}

/// Under a Lease of its own the fleet is meant to run only some controllers, and displaces nobody.
pub(in crate::admin) fn replaces_stock(status: &v1::FleetStatus) -> bool {
    status.manager_leases.iter().any(|lease| lease.name == STOCK_LEASE)
}

impl Flags {
    fn of_stock(words: &[String]) -> Self {
        let mut flags = BTreeMap::<String, String>::new();
        for (name, value) in pairs(words).0 {
            let earlier = flags.get(&name).filter(|_| [CONTROLLERS, GATES].contains(&name.as_str()));
            let value = earlier.map_or(value.clone(), |earlier| format!("{earlier},{value}"));
            flags.insert(name, value);
        }
        Self(flags)
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The settings that just these flags give, unless a value is refused.
    fn only(&self, names: &[&str]) -> Option<Settings> {
        let words = Vec::from_iter(names.iter().filter_map(|name| Some(format!("--{name}={}", self.get(name)?))));
        Settings::try_parse(words.iter().map(String::as_str)).ok()
    }

    /// How it allocates pod ranges, if it does.
    fn allocation(&self) -> Option<NodeSettings> {
        let nodes = self.only(&[&RANGES[..], &["allocate-node-cidrs"]].concat())?.nodes;
        nodes.allocate_node_cidrs.then_some(nodes)
    }
}

fn controllers(stock: &Flags, fleet: &Flags) -> Vec<String> {
    let chosen = |flags: &Flags| {
        chosen_without_a_cloud(&Vec::from_iter(flags.get(CONTROLLERS).unwrap_or("*").split(',').map(String::from)))
    };
    let (theirs, ours) = match (chosen(stock), chosen(fleet)) {
        (Ok(theirs), Ok(ours)) => (theirs, ours),
        (Err(error), _) | (_, Err(error)) => return vec![error.to_string()],
    };
    let only = |one: &BTreeSet<&str>, other, verdict| {
        let names = Vec::from_iter(one.difference(other).copied()).join(", ");
        (!names.is_empty()).then(|| format!("--{CONTROLLERS} has {names} {verdict}"))
    };
    let lost = only(&theirs, &ours, "on in stock, and off in the fleet");
    lost.into_iter().chain(only(&ours, &theirs, "off in stock, and on in the fleet")).collect()
}

fn settings(stock: &Flags, fleet: &Flags) -> Vec<String> {
    let names = |command: Command| {
        BTreeSet::from_iter(command.get_arguments().filter_map(|it| Some(it.get_long()?.to_owned())))
    };
    // Stock has no cloud controllers.
    let (all, cloud) = (Settings::augment_args(Command::new("")), CloudSettings::augment_args(Command::new("")));
    let ranges_differ = stock.allocation().zip(fleet.allocation()).is_some_and(|(a, b)| !a.allocates_as(&b));
    let differs = |name: &&String| match name.as_str() {
        GATES | VERSION => false,
        name if name.ends_with("-syncs") => false,
        name if RANGES.contains(&name) && !ranges_differ => false,
        // It has another path in the fleet's pods.
        name @ "root-ca-file" => {
            let [theirs, ours] = [stock, fleet].map(|flags| flags.get(name).is_some_and(|path| !path.is_empty()));
            theirs && !ours
        }
        // One worker with a key is enough, and a role for which none has it is reported as vacant.
        name if name.ends_with("-file") => false,
        name => stock.only(&[name]).is_some_and(|theirs| Some(theirs) != fleet.only(&[name])),
    };
    let said = |name: &String| {
        let [theirs, ours] = [stock, fleet].map(|flags| flags.get(name).unwrap_or("not given"));
        format!("--{name} is {theirs} in stock, and {ours} in the fleet")
    };
    names(all).difference(&names(cloud)).filter(differs).map(said).collect()
}

/// The fleet may stay one version behind on purpose, so both sets of gates are read as of its `version`.
fn gates(stock: &Flags, fleet: &Flags, version: KubeVersion) -> Vec<String> {
    let emulated = stock.only(&[VERSION]).and_then(|settings| settings.feature_flags.emulated_version());
    if let Some(theirs) = emulated.filter(|theirs| *theirs != version) {
        return vec![format!("--{VERSION} is {theirs} in stock, and the fleet behaves as {version}")];
    }
    let features = |flags: &Flags| {
        let words = [format!("--{GATES}={}", flags.get(GATES).unwrap_or_default()), format!("--{VERSION}={version}")];
        let settings = Settings::try_parse(words.iter().map(String::as_str)).ok()?;
        Some(settings.feature_flags.resolve(version))
    };
    match (features(stock), features(fleet)) {
        (Some(Ok(theirs)), Some(Ok(ours))) => {
            let differing = Gate::ALL.iter().filter(|gate| theirs.has(**gate) != ours.has(**gate));
            let said = |gate: &Gate| {
                format!("--{GATES} has {}={} in stock, and not in the fleet", gate.name(), theirs.has(*gate))
            };
            differing.map(said).collect()
        }
        (Some(Err(error)), _) => vec![error.to_string()],
        // A value that cannot be read is among the obstacles.
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALLOCATING: &str = "--allocate-node-cidrs --cluster-cidr=10.0.0.0/8";

    fn compare(stock: &str, fleet: &str) -> Vec<String> {
        let words = |line: &str| Vec::from_iter(line.split_whitespace().map(String::from));
        let flags = Flags::of_stock(&words(fleet)).0;
        let status = v1::FleetStatus {
            manager_leases: vec![v1::ManagerLease { name: STOCK_LEASE.into(), ..Default::default() }],
            workers: vec![v1::WorkerStatus { flags, kubernetes: "1.35".into(), ..Default::default() }; 2],
            ..Default::default()
        };
        changes(&[StockPod::read(&format!("kube-controller-manager {stock}")).unwrap()], &status).into_iter().collect()
    }

    #[test]
    fn flags_that_come_to_the_same_are_no_change() {
        for (stock, fleet) in [
            ("--node-monitor-grace-period=1m", "--node-monitor-grace-period=60s"),
            ("--node_eviction_rate 0.1 --enable-garbage-collector", ""),
            ("--controllers=* --controllers=tokencleaner", "--controllers=token-cleaner-controller,*"),
            ("--root-ca-file=/pki/ca.crt --cluster-signing-key-file=/pki/ca.key", "--root-ca-file=/keys/ca.crt"),
            (&format!("{ALLOCATING} --node-cidr-mask-size=24"), ALLOCATING),
            ("--concurrent-job-syncs=50 --kube-api-qps=100 --profiling=false --kubeconfig=/a", ""),
            ("--cluster-name=a --cluster-cidr=10.0.0.0/8 --cloud-provider=external", ""),
            ("--feature-gates=HPAConfigurableTolerance=true --emulated-version=1.35", ""),
        ] {
            assert_eq!(compare(stock, fleet), [""; 0], "{stock}");
        }
    }

    #[test]
    fn each_change_is_named_once() {
        for (stock, fleet, said) in [
            ("--controllers=*,bootstrapsigner", "", "--controllers has bootstrap-signer on in stock, and off"),
            ("--controllers=*,-ttl", "", "--controllers has ttl off in stock, and on"),
            (
                &format!("{ALLOCATING} --node-cidr-mask-size=25"),
                ALLOCATING,
                "--node-cidr-mask-size is 25 in stock, and not",
            ),
            (ALLOCATING, "", "--allocate-node-cidrs is true in stock"),
            ("", "--terminated-pod-gc-threshold=10", "is not given in stock, and 10 in the fleet"),
            ("--root-ca-file=/a", "", "--root-ca-file is /a in stock"),
            ("--feature-gates=HPAScaleToZero=true", "", "HPAScaleToZero=true in stock"),
            ("--emulated-version=1.34", "", "--emulated-version is 1.34 in stock"),
            ("--feature-gates=Novelty=true", "", "Novelty"),
            ("--node-monitor-period=soon", "", "--node-monitor-period"),
            ("--cloud-provider=aws", "", "--cloud-provider=aws is refused"),
            ("--leader-elect=false", "", "stock would act together with the fleet"),
        ] {
            let changes = compare(stock, fleet);
            assert!(matches!(&changes[..], [only] if only.contains(said)), "{stock}: {changes:?}");
        }
    }
}
