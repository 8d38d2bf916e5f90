//! The fleet itself: its leader, its plan, its workers, their keys, and the fence.

use std::collections::BTreeSet;

use shoal_api::{ClusterError, DialError, Directory, StoredPlan, v1};
use shoal_sharding::{Orders, Plan};

use super::{Check, Finding, Severity, coverage::missing_controllers, some_of};
use crate::admin::{
    Remote,
    cluster::{Filter, Resource, items, text},
    containment, failing,
    output::counted,
    skew::{self, Skew},
};

const FLEET: Check = Check("fleet");
const WORKERS: Check = Check("workers");
const CONTROLLERS: Check = Check("controllers");
const VERSIONS: Check = Check("versions");
const KEYS: Check = Check("keys");
const FENCE: Check = Check("fence");

/// What the API server and the leader say of the fleet.
pub(super) struct FleetSnapshot {
    stored: Result<Option<StoredPlan>, ClusterError>,
    status: anyhow::Result<v1::FleetStatus>,
}

impl FleetSnapshot {
    pub async fn take(remote: &mut Remote) -> Self {
        let directory = remote.directory.clone();
        let (stored, status) = tokio::join!(directory.read_plan(), remote.status());
        Self { stored, status }
    }

    /// True also if the plan could not be read, since the fleet may then exist.
    pub fn is_installed(&self) -> bool {
        let error = self.status.as_ref().err().and_then(|error| error.downcast_ref());
        !matches!((&self.stored, error), (Ok(None), Some(DialError::NoLeader { .. })))
    }

    fn stored(&self) -> Option<&StoredPlan> {
        self.stored.as_ref().ok()?.as_ref()
    }

    pub fn status(&self) -> Option<&v1::FleetStatus> {
        self.status.as_ref().ok()
    }

    pub fn plan(&self) -> Option<&Plan> {
        self.stored()?.plan.as_ref().ok()
    }

    /// Whether it was told not to take the manager Lease, even if that is free.
    pub fn stands_by(&self) -> bool {
        self.status.as_ref().is_ok_and(|status| matches!(status.lease_order.as_str(), "standby" | "handback"))
    }

    pub fn findings(&self, directory: &Directory) -> Vec<Finding> {
        let plan = format!("Lease {}/{}", directory.namespace(), directory.plan_name());
        let mut findings = vec![match &self.status {
            Ok(status) => FLEET.ok(format!("{} leads, with release {}", status.leader, status.version)),
            Err(error) => self.unreachable(error),
        }];
        if let Some(StoredPlan { plan: Err(error), .. }) = self.stored() {
            findings.push(FLEET.fault(format!("{plan}: {error}"), "run a coordinator of the newest release in use"));
        }
        if let Some(StoredPlan { orders: None, .. }) = self.stored() {
            findings.push(FLEET.fault(format!("the orders in {plan} are damaged"), "`shoal resume` replaces them"));
        }
        if let Ok(status) = &self.status {
            findings.extend(
                [workers(status), versions(status), controllers(status), keys(status), vec![fence(status)]]
                    .into_iter()
                    .flatten(),
            );
        }
        findings
    }

    fn unreachable(&self, error: &anyhow::Error) -> Finding {
        let has_retired = self.stored().and_then(|it| it.orders.as_ref()).is_some_and(Orders::hand_back);
        match error.downcast_ref() {
            Some(DialError::Cluster(error @ ClusterError::Failed(..))) => {
                FLEET.fault(error.to_string(), "see the API server's log: the fleet may be unable to read that too")
            }
            Some(DialError::Cluster(error)) => FLEET.not_made(error),
            Some(DialError::NoLeader { .. }) => FLEET.finds(
                if has_retired { Severity::Warning } else { Severity::Fault },
                "no coordinator leads, so no shard can move",
                "start a coordinator, or see its log for why it stopped",
            ),
            Some(DialError::NoCredentials(_)) => FLEET.fault(error.to_string(), "wait, or see the leader's log"),
            _ => FLEET.fault(
                error.to_string(),
                "start a coordinator; from outside its network you need `get` on its pod and on pods/portforward",
            ),
        }
    }
}

/// What there is to say while nothing is installed.
pub(super) async fn absence(remote: &Remote) -> Vec<Finding> {
    let (cluster, directory) = (remote.cluster(), &remote.directory);
    let fields = format!("metadata.name={}", directory.fleet().object_name("coordinator"));
    let leases = Resource::new("coordination.k8s.io/v1", "leases");
    let elsewhere = cluster.list(leases, Filter { fields: &fields, ..Filter::default() }, |lease| {
        Some(text(&lease["metadata"]["namespace"]).to_owned()).filter(|it| it != directory.namespace())
    });
    let none = format!("there is no fleet {} in namespace {}", directory.fleet(), directory.namespace());
    let fleet = match some_of(elsewhere.await.unwrap_or_default()).as_str() {
        "" => FLEET.note(none, "install one with the Helm chart, or name yours with --fleet and --namespace"),
        others => FLEET.note(format!("{none}, but there is in {others}"), "name that namespace with --namespace"),
    };

    const API: &str = "/apis/admissionregistration.k8s.io/v1";
    let name = directory.fence().name();
    let policy = format!("{API}/validatingadmissionpolicies/{name}");
    let serves_policies =
        |api: &serde_json::Value| items(&api["resources"]).iter().any(|it| it["name"] == "validatingadmissionpolicies");
    let fence = match tokio::try_join!(cluster.get(API), cluster.get(&policy)) {
        Ok((_, Some(_))) => FENCE.warning(
            format!("policy {name} is left from an earlier fleet, and slows the writes that it matches"),
            format!("kubectl delete validatingadmissionpolicybinding,validatingadmissionpolicy {name}"),
        ),
        Ok((Some(api), None)) if serves_policies(&api) => FENCE.ok("the server has ValidatingAdmissionPolicies"),
        Ok(_) => FENCE.warning(
            "the server has no ValidatingAdmissionPolicies, so a failed worker's shards will wait out the timer",
            "serve admissionregistration.k8s.io/v1, or give the coordinators --fence=timer",
        ),
        Err(error) => FENCE.not_made(&error),
    };
    vec![fleet, fence]
}

fn workers(status: &v1::FleetStatus) -> Vec<Finding> {
    if status.workers.is_empty() {
        return vec![WORKERS.fault("none has joined", "start a worker, or see its log for why it cannot join")];
    }
    let ailments = [
        ("Unreachable", Severity::Fault, "see its log, and whether it can reach the leader's --advertise-address"),
        ("Paused", Severity::Fault, "see whether it can reach the API server, and read the plan and the Lease"),
        ("Starting", Severity::Warning, "wait for its caches; its /readyz says what is missing"),
        ("Drained", Severity::Note, "`shoal undrain WORKER` gives it shards again"),
    ];
    let mut findings = Vec::new();
    for (state, verdict, cure) in ailments {
        let names = some_of(status.workers.iter().filter(|it| it.state == state).map(|it| &it.name));
        findings.extend((!names.is_empty()).then(|| WORKERS.finds(verdict, format!("{state}: {names}"), cure)));
    }
    let acts = status.manager_leases.iter().any(|lease| lease.held) && status.lease_order != "handback";
    if acts && status.unserved > 0 {
        let unserved = format!("nobody serves {}", counted(status.unserved as usize, "shard"));
        findings.push(WORKERS.fault(unserved, "a move or a takeover ends by itself: follow it with `shoal top`"));
    }
    for stalled in &status.stalled {
        let cure = "others have its shards, if they can: restart it, or `shoal undrain WORKER` tries it again";
        findings.push(WORKERS.warning(containment::stall(stalled), cure));
    }
    if !status.differences.is_empty() {
        let flags = some_of(status.differences.iter().map(|it| &it.flag).collect::<BTreeSet<_>>());
        findings.push(
            WORKERS.warning(format!("they differ in {flags}"), "give all the same: `shoal status` has the values"),
        );
    }
    if findings.is_empty() {
        findings.push(WORKERS.ok(format!("{} ready", counted(status.workers.len(), "worker"))));
    }
    findings
}

fn versions(status: &v1::FleetStatus) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(skew) = Skew::of(status) {
        let cure = "workers may be one version behind the API servers: upgrade shoal, or correct --emulated-version";
        findings.push(VERSIONS.warning(skew.to_string(), cure));
    }
    for (reason, workers) in skew::held_back(status) {
        let message = format!("{} cannot follow Kubernetes {}: {reason}", some_of(workers), status.oldest_server);
        findings.push(VERSIONS.warning(message, "correct the flag or the right that is named, or else wait"));
    }
    if findings.is_empty() {
        findings.extend(skew::summary(status).map(|summary| VERSIONS.ok(summary)));
    }
    if !status.servers_blind_spot.is_empty() {
        findings.push(VERSIONS.note(
            format!("an upgrade may be followed before every API server has had it: {}", status.servers_blind_spot),
            "let the coordinators get EndpointSlice default/kubernetes, and reach the addresses in it",
        ));
    }
    findings
}

fn controllers(status: &v1::FleetStatus) -> Vec<Finding> {
    let mut findings = Vec::new();
    if status.paused.iter().any(|name| name == Orders::ALL) {
        findings.push(CONTROLLERS.warning("all are paused", "shoal resume"));
    } else if !status.paused.is_empty() {
        findings.push(CONTROLLERS.warning(format!("paused: {}", some_of(&status.paused)), "shoal resume"));
    }
    for isolated in &status.isolated {
        let (severity, cure) = match isolated.retrying {
            true => (Severity::Note, "wait: it is forgotten unless it fails again".to_owned()),
            false => {
                (Severity::Fault, format!("remove what is wrong in it, then `shoal retry {}`", isolated.namespace))
            }
        };
        findings.push(CONTROLLERS.finds(severity, containment::isolation(isolated), cure));
    }
    let missing = missing_controllers(status, false);
    if !missing.is_empty() {
        let names = some_of(missing.iter().map(|(name, _)| name));
        findings
            .push(CONTROLLERS.warning(format!("not on every worker: {names}"), "correct the workers' --controllers"));
    }
    for kind in &status.failing_kinds {
        let severity = if kind.waiting.is_empty() { Severity::Warning } else { Severity::Fault };
        findings.push(CONTROLLERS.finds(severity, failing::describe(kind), failing::cure(kind)));
    }
    for v1::Shortfall { controller, reason } in &status.shortfalls {
        let cure = "provide the API or the right that is named, or turn its feature gate off";
        findings.push(CONTROLLERS.warning(format!("{controller}: {reason}"), cure));
    }
    findings
}

fn keys(status: &v1::FleetStatus) -> Vec<Finding> {
    const CURE: &str = "if stock has that key, give it to a worker: `shoal doctor --from-stock` shows how";
    if status.vacant_roles.is_empty() && !status.workers.is_empty() {
        return vec![KEYS.ok("no role lacks one")];
    }
    let alike = status.vacant_roles.chunk_by(|a, b| a.reason == b.reason);
    let lack = |roles: &[v1::VacantRole]| format!("{}: {}", some_of(roles.iter().map(|it| &it.role)), roles[0].reason);
    alike.map(|roles| KEYS.warning(lack(roles), CURE)).collect()
}

fn fence(status: &v1::FleetStatus) -> Finding {
    let slow = format!("a failed worker's shards will wait out the timer: {}", status.fence_reason);
    match status.fence.as_str() {
        _ if status.shadow => FENCE.ok("a shadow needs none"),
        "admission" => FENCE.ok("the admission policy is in force"),
        _ if status.fence_reason.contains("false 404") => FENCE.warning(slow, "upgrade to a later patch release"),
        _ if status.fence_reason.contains("--fence=timer") => {
            FENCE.note(slow, "leave that flag out for a faster failover")
        }
        _ => FENCE
            .warning(slow, "let the coordinators get, create and update the fleet's admission policy and its binding"),
    }
}

#[test]
fn unserved_shards_are_a_fault_only_while_the_fleet_acts() {
    let verdicts = |state: &str, held| {
        let status = v1::FleetStatus {
            workers: vec![v1::WorkerStatus { name: "a".into(), state: state.into(), ..Default::default() }],
            manager_leases: vec![v1::ManagerLease { held, ..Default::default() }],
            unserved: 256,
            ..Default::default()
        };
        workers(&status).iter().map(|finding| finding.result).collect::<Vec<_>>()
    };
    assert_eq!(verdicts("Standby", false), [Severity::Ok]);
    assert_eq!(verdicts("Active", true), [Severity::Fault]);
    assert_eq!(verdicts("Unreachable", false), [Severity::Fault]);
}
