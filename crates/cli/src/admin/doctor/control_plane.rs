//! The API server, stock, and who holds the Lease between stock and the fleet.

use shoal_api::{MANAGER_NAMESPACE, v1};
use shoal_controllers::settings::go;
use shoal_coordinator::STOCK_LEASE;
use shoal_daemon::FleetFlags;
use shoal_sharding::KubeVersion;

use super::{
    Check, Finding, FleetSnapshot, Severity, StockPod, command_line::flag, parity, some_of, stock_pod::PROGRAM,
};
use crate::admin::{
    Remote,
    cluster::text,
    lease::{self, Holder},
    output::{counted, span},
};

const SERVER: Check = Check("api-server");
const STOCK: Check = Check("stock");
const FLAGS: Check = Check("flags");
const LEASE: Check = Check("lease");

/// Connects, and judges the server's version. Without a server nothing else can be checked.
pub(super) async fn reach(flags: &FleetFlags) -> Result<(Remote, Finding), Finding> {
    const CURE: &str = "name a working kubeconfig with --kubeconfig and --context: `kubectl version` must work with it";
    let remote = Remote::new(flags).await.map_err(|error| SERVER.fault(error.to_string(), CURE))?;
    let server = remote.client.server().to_string();
    let version = match remote.cluster().get("/version").await {
        Ok(Some(version)) => version,
        Ok(None) => return Err(SERVER.fault(format!("{server} is no Kubernetes API server"), CURE)),
        Err(error) => return Err(SERVER.fault(format!("{server}: {error}"), CURE)),
    };
    let Some(emulated) = KubeVersion::of_server(&version) else {
        return Err(SERVER.fault(format!("{server} names no version of Kubernetes"), CURE));
    };
    Ok((remote, support(emulated, &format!("{} at {server}", text(&version["gitVersion"])))))
}

fn support(version: KubeVersion, server: &str) -> Finding {
    let followed = version.followed();
    let apart = format!("{server} behaves as {version}, and shoal by default as {followed}");
    if followed == version {
        SERVER.ok(server)
    } else if followed.suits(version) {
        SERVER.note(apart, "that skew is allowed; --emulated-version chooses another")
    } else {
        SERVER.warning(apart, "try shoal on a copy of the cluster first; `shoal takeover` needs --force")
    }
}

pub(super) async fn managers(remote: &Remote, sighting: &FleetSnapshot, installed: bool) -> Vec<Finding> {
    let leases = lease::manager_leases(sighting.plan());
    let mut findings = Vec::new();
    // Under a Lease of its own the fleet is meant to work beside stock.
    if leases.contains(STOCK_LEASE) {
        match StockPod::list(&remote.cluster()).await {
            Ok(pods) => {
                findings.push(stock(&pods));
                findings.extend(sighting.status().into_iter().flat_map(|status| flags(&pods, status)));
            }
            Err(error) => findings.push(STOCK.not_made(&error)),
        }
    }
    for key in leases {
        findings.push(match lease::observe(&remote.directory, key).await {
            Ok(holder) => takeover(key, holder, installed, sighting.stands_by()),
            Err(error) => LEASE.not_made(&error),
        });
    }
    findings
}

fn stock(pods: &[StockPod]) -> Finding {
    let is_deaf = |pod: &&StockPod| {
        flag(&pod.flags, "leader-elect").is_some_and(|on| go::boolean(on) == Ok(false))
            || flag(&pod.flags, "leader-elect-resource-name").is_some_and(|name| name != STOCK_LEASE)
            || flag(&pod.flags, "leader-elect-resource-namespace").is_some_and(|name| name != MANAGER_NAMESPACE)
    };
    let deaf = some_of(pods.iter().filter(is_deaf).map(|pod| &pod.name));
    if !deaf.is_empty() {
        STOCK.fault(
            format!("{deaf} does not heed Lease {STOCK_LEASE}, and would act together with the fleet"),
            "give it --leader-elect=true, and the same --leader-elect-resource-* flags as the fleet",
        )
    } else if pods.is_empty() {
        STOCK.note(
            format!("no pod of {PROGRAM} is to be seen"),
            "make sure that any that runs has leader election on; on a managed cluster it may not be yours to displace",
        )
    } else {
        STOCK.ok(format!("{}, with leader election", counted(pods.len(), "pod")))
    }
}

fn flags(pods: &[StockPod], status: &v1::FleetStatus) -> Vec<Finding> {
    const CURE: &str = "`shoal doctor --from-stock` gives values that match; `shoal takeover` otherwise needs --force";
    let changes = parity::changes(pods, status);
    let were_compared = !pods.is_empty() && parity::replaces_stock(status);
    let agreement = (were_compared && changes.is_empty()).then(|| FLAGS.ok("the workers' come to the same as stock's"));
    changes.into_iter().map(|change| FLAGS.warning(change, CURE)).chain(agreement).collect()
}

fn takeover(key: &str, holder: Holder, installed: bool, stands_by: bool) -> Finding {
    let lack = match holder {
        Holder::Fleet => return LEASE.ok(format!("the fleet holds Lease {key}")),
        Holder::Other(name) if installed => {
            return LEASE
                .note(format!("{name} holds Lease {key}, so the fleet stands by"), "`shoal takeover` takes it");
        }
        Holder::Other(name) => return LEASE.ok(format!("{name} holds Lease {key}, and renews it")),
        Holder::Nobody => format!("nobody holds Lease {key}"),
        Holder::Silent(name, waited) => format!("{name} holds Lease {key}, but did not renew it in {}", span(waited)),
    };
    let (verdict, cure) = match (installed, stands_by) {
        (false, _) => (Severity::Warning, format!("start {PROGRAM}: without it nothing starts the fleet's pods")),
        (true, true) => (Severity::Fault, format!("run `shoal takeover`, or start {PROGRAM}")),
        (true, false) => (Severity::Fault, format!("start a coordinator and a worker, or {PROGRAM}")),
    };
    LEASE.finds(verdict, format!("{lack}, so nothing is reconciled"), cure)
}

#[test]
fn a_stock_that_would_act_beside_the_fleet_is_a_fault() {
    let verdict = |flag: &str| {
        let container = serde_json::json!({"command": ["/bin/kube-controller-manager"], "args": [flag]});
        stock(&[StockPod::of(&serde_json::json!({"metadata": {"name": "stock"}, "spec": {"containers": [container]}}))
            .unwrap()])
        .result
    };
    assert_eq!(["--leader-elect=true", "--leader-elect", "--v=2"].map(verdict), [Severity::Ok; 3]);
    assert_eq!(["--leader-elect=false", "--leader-elect-resource-name=mine"].map(verdict), [Severity::Fault; 2]);
}

#[test]
fn a_server_that_shoal_cannot_follow_closely_enough_is_a_warning() {
    let newest = KubeVersion::NEWEST_TESTED;
    let versions = [KubeVersion::v1(33), KubeVersion::OLDEST, newest, KubeVersion::v1(99)];
    let verdicts = versions.map(|version| support(version, "it").result);
    assert_eq!(verdicts, [Severity::Warning, Severity::Ok, Severity::Ok, Severity::Warning]);
}
