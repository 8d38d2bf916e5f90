//! `shoal status`.

use anstyle::Style;
use serde::Serialize;
use shoal_api::v1;

use crate::admin::{
    containment, failing,
    output::{Cell, Show, rows, style_of, table},
    skew::{self, Skew},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusView {
    fleet: String,
    leader: String,
    version: String,
    term: u64,
    revision: u64,
    pub settled: bool,
    shadow: bool,
    served: usize,
    unserved: u32,
    manager_leases: Vec<v1::ManagerLease>,
    lease_order: String,
    fence: String,
    fence_reason: String,
    paused: Vec<String>,
    drained: Vec<String>,
    split_namespaces: Vec<String>,
    reshaping: Vec<v1::Reshaping>,
    differences: Vec<v1::FlagDifference>,
    vacant_roles: Vec<v1::VacantRole>,
    kubernetes: KubernetesView,
    shortfalls: Vec<v1::Shortfall>,
    isolated: Vec<v1::IsolatedNamespace>,
    stalled: Vec<v1::StalledWorker>,
    failing_kinds: Vec<v1::FailingKind>,
    workers: Vec<v1::WorkerStatus>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct KubernetesView {
    oldest_server: String,
    newest_server: String,
    blind_spot: String,
    skewed: bool,
    /// The same for people, each with its label.
    #[serde(skip)]
    facts: Vec<(&'static str, String)>,
}

impl KubernetesView {
    fn new(status: &v1::FleetStatus) -> Self {
        let skew = Skew::of(status);
        let mut facts = Vec::from_iter(skew::summary(status).map(|summary| ("Versions:", summary)));
        facts.extend(skew.iter().map(|skew| ("Skew:", format!("{skew}, which is not supported"))));
        let held_back = skew::held_back(status).into_iter();
        facts.extend(held_back.map(|(reason, workers)| ("Held back:", format!("{}: {reason}", workers.join(", ")))));
        Self {
            oldest_server: status.oldest_server.clone(),
            newest_server: status.newest_server.clone(),
            blind_spot: status.servers_blind_spot.clone(),
            skewed: skew.is_some(),
            facts,
        }
    }
}

impl StatusView {
    pub fn new(fleet: String, status: v1::FleetStatus) -> Self {
        Self {
            fleet,
            kubernetes: KubernetesView::new(&status),
            shortfalls: status.shortfalls,
            failing_kinds: status.failing_kinds,
            leader: status.leader,
            version: status.version,
            term: status.term,
            revision: status.revision,
            settled: status.settled,
            shadow: status.shadow,
            served: status.workers.iter().map(|worker| worker.serving as usize).sum(),
            unserved: status.unserved,
            manager_leases: status.manager_leases,
            lease_order: status.lease_order,
            fence: status.fence,
            fence_reason: status.fence_reason,
            paused: status.paused,
            drained: status.drained,
            split_namespaces: status.split_namespaces,
            reshaping: status.reshaping,
            differences: status.differences,
            vacant_roles: status.vacant_roles,
            isolated: status.isolated,
            stalled: status.stalled,
            workers: status.workers,
        }
    }

    pub fn summary(&self) -> &'static str {
        if self.settled && self.paused.iter().any(|name| name == "*") {
            "paused"
        } else if self.settled {
            "settled"
        } else if self.workers.is_empty() {
            "no workers"
        } else if self.stands_by() {
            "standing by"
        } else {
            "not settled"
        }
    }

    /// Whether it has workers, and is not meant to serve anything.
    pub fn stands_by(&self) -> bool {
        let is_out = !self.manager_leases.is_empty() && self.manager_leases.iter().all(|lease| !lease.held);
        !self.settled && !self.workers.is_empty() && (self.lease_order == "handback" || is_out)
    }
}

impl Show for StatusView {
    fn show(&self, wide: bool) -> String {
        let shards = match self.served {
            0 if self.stands_by() => format!("{} standing by", self.unserved),
            served => format!("{served} served, {} unserved", self.unserved),
        };
        let mut facts = vec![
            ("Fleet:", format!("{} ({})", self.fleet, self.summary())),
            ("Leader:", format!("{} (term {})", self.leader, self.term)),
            ("Shards:", shards),
        ];
        facts.extend(self.isolated.iter().map(|it| ("Isolated:", containment::isolation(it))));
        facts.extend(self.stalled.iter().map(|it| ("Stalled:", containment::stall(it))));
        facts.extend(self.workers.iter().filter(|it| it.canary_slots > 0).map(|it| {
            let v1::WorkerStatus { name, serving, canary_slots, version, .. } = it;
            let cure = if it.state == "Drained" { "; it is drained, as a canary is when it fails" } else { "" };
            ("Canary:", format!("{name} serves {serving} of {canary_slots} slots, with release {version}{cure}"))
        }));
        facts.extend(self.shadow.then(|| ("Shadow:", "it writes nothing; see `shoal shadow`".into())));
        facts.extend(self.manager_leases.iter().map(|v1::ManagerLease { name, holder, held }| match holder.as_str() {
            _ if *held => ("Lease:", format!("{name} is held by the fleet")),
            "" => ("Lease:", format!("{name} is not held yet")),
            _ => ("Lease:", format!("{name} is held by {holder}")),
        }));
        match self.lease_order.as_str() {
            "takeover" => facts.push(("Order:", "take over, also from a live manager".into())),
            "handback" => facts.push(("Order:", "handed back; stand by until `shoal takeover`".into())),
            "standby" => facts.push(("Order:", "take no Lease until `shoal takeover`".into())),
            _ => {}
        }
        facts.push((
            "Fence:",
            match self.fence_reason.as_str() {
                "" => self.fence.clone(),
                reason => format!("{} ({reason})", self.fence),
            },
        ));
        facts.extend(self.kubernetes.facts.iter().cloned());
        let lists = [("Paused:", &self.paused), ("Drained:", &self.drained), ("Split:", &self.split_namespaces)];
        for (label, names) in lists.into_iter().filter(|(_, names)| !names.is_empty()) {
            facts.push((label, if names.iter().any(|name| name == "*") { "all".into() } else { names.join(", ") }));
        }
        facts.extend(self.reshaping.iter().map(|v1::Reshaping { namespace, split, step, mislabelled }| {
            (
                if *split { "Splitting:" } else { "Merging:" },
                format!("{namespace} ({step}, {mislabelled} labels to correct)"),
            )
        }));
        for values in self.differences.chunk_by(|a, b| a.flag == b.flag) {
            let said = |it: &v1::FlagDifference| {
                format!("{} on {}", it.value.as_deref().unwrap_or("not given"), it.workers.join(", "))
            };
            facts.push((
                "Differs:",
                format!("{} is {}", values[0].flag, values.iter().map(said).collect::<Vec<_>>().join("; ")),
            ));
        }
        for alike in self.vacant_roles.chunk_by(|a, b| a.reason == b.reason) {
            let roles: Vec<_> = alike.iter().map(|vacancy| vacancy.role.as_str()).collect();
            facts.push(("Vacant:", format!("{}: {}", roles.join(", "), alike[0].reason)));
        }
        facts.extend(self.shortfalls.iter().map(|it| ("Lacking:", format!("{}: {}", it.controller, it.reason))));
        facts.extend(self.failing_kinds.iter().map(|kind| ("Failing:", failing::describe(kind))));
        let style = |label| if label == "Fleet:" { style_of(self.summary()) } else { Style::new() };
        let facts =
            table(facts.into_iter().map(|(label, fact)| [label.to_owned().into(), Cell::new(&fact, style(label))]));
        format!("{facts}\n\n{}", rows(&self.workers, wide))
    }
}
