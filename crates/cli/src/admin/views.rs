//! What the admin commands print. Scripts rely on the JSON, so its fields may be added to but never changed.

use serde::Serialize;
use shoal_api::v1;

use super::output::{Row, Show, rows, table};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusView {
    fleet: String,
    leader: String,
    version: String,
    term: u64,
    revision: u64,
    settled: bool,
    served: usize,
    unserved: u32,
    manager_leases: Vec<LeaseView>,
    split_namespaces: Vec<String>,
    vacant_roles: Vec<VacancyView>,
    workers: Vec<WorkerView>,
}

#[derive(Serialize)]
struct LeaseView {
    name: String,
    holder: String,
    held: bool,
}

#[derive(Serialize)]
struct VacancyView {
    role: String,
    reason: String,
}

impl StatusView {
    pub fn new(fleet: String, status: v1::FleetStatus) -> Self {
        let lease = |v1::ManagerLease { name, holder, held }| LeaseView { name, holder, held };
        let vacancy = |v1::VacantRole { role, reason }| VacancyView { role, reason };
        Self {
            fleet,
            leader: status.leader,
            version: status.version,
            term: status.term,
            revision: status.revision,
            settled: status.settled,
            served: status.workers.iter().map(|worker| worker.serving as usize).sum(),
            unserved: status.unserved,
            manager_leases: status.manager_leases.into_iter().map(lease).collect(),
            split_namespaces: status.split_namespaces,
            vacant_roles: status.vacant_roles.into_iter().map(vacancy).collect(),
            workers: status.workers.into_iter().map(WorkerView::from).collect(),
        }
    }

    fn summary(&self) -> &'static str {
        if self.settled {
            "settled"
        } else if self.workers.is_empty() {
            "no workers"
        } else if !self.manager_leases.is_empty() && self.manager_leases.iter().all(|lease| !lease.held) {
            "standing by"
        } else {
            "not settled"
        }
    }
}

impl Show for StatusView {
    fn show(&self, wide: bool) -> String {
        let mut facts = vec![
            ("Fleet:", format!("{} ({})", self.fleet, self.summary())),
            ("Leader:", format!("{} (term {})", self.leader, self.term)),
            ("Shards:", format!("{} served, {} unserved", self.served, self.unserved)),
        ];
        facts.extend(self.manager_leases.iter().map(|LeaseView { name, holder, held }| match holder.as_str() {
            _ if *held => ("Lease:", format!("{name} is held by the fleet")),
            "" => ("Lease:", format!("{name} is not held yet")),
            _ => ("Lease:", format!("{name} is held by {holder}")),
        }));
        if !self.split_namespaces.is_empty() {
            facts.push(("Split:", self.split_namespaces.join(", ")));
        }
        for alike in self.vacant_roles.chunk_by(|a, b| a.reason == b.reason) {
            let roles: Vec<_> = alike.iter().map(|vacancy| vacancy.role.as_str()).collect();
            facts.push(("Vacant:", format!("{}: {}", roles.join(", "), alike[0].reason)));
        }
        let facts = table(facts.into_iter().map(|(label, fact)| [label.to_owned(), fact]));
        format!("{facts}\n\n{}", rows(&self.workers, wide))
    }
}

#[derive(Serialize)]
pub struct WorkerView {
    name: String,
    state: String,
    shards: u32,
    serving: u32,
    objects: u64,
    roles: Vec<String>,
    epoch: u64,
    version: String,
    controllers: Vec<String>,
}

impl From<v1::WorkerStatus> for WorkerView {
    fn from(worker: v1::WorkerStatus) -> Self {
        let v1::WorkerStatus { name, epoch, state, shards, serving, roles, objects, version, controllers } = worker;
        Self { name, state, shards, serving, objects, roles, epoch, version, controllers }
    }
}

impl Row for WorkerView {
    const COLUMNS: &[&str] =
        &["NAME", "STATE", "SHARDS", "SERVING", "OBJECTS", "ROLES", "EPOCH", "VERSION", "CONTROLLERS"];
    const NARROW: usize = 6;

    fn cells(&self) -> Vec<String> {
        let Self { name, state, shards, serving, objects, roles, epoch, version, controllers } = self;
        let cells: [&dyn ToString; 9] =
            [name, state, shards, serving, objects, &roles.join(","), epoch, version, &controllers.len()];
        cells.map(ToString::to_string).into()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ShardView {
    shard: String,
    state: String,
    worker: String,
    objects: u64,
    moving_to: String,
}

impl From<v1::ShardStatus> for ShardView {
    fn from(v1::ShardStatus { shard, state, worker, moving_to, objects }: v1::ShardStatus) -> Self {
        Self { shard, state, worker, objects, moving_to }
    }
}

impl Row for ShardView {
    const COLUMNS: &[&str] = &["SHARD", "STATE", "WORKER", "OBJECTS", "MOVING-TO"];
    const NARROW: usize = 4;

    fn cells(&self) -> Vec<String> {
        let Self { shard, state, worker, objects, moving_to } = self;
        vec![shard.clone(), state.clone(), worker.clone(), objects.to_string(), moving_to.clone()]
    }
}

#[derive(Serialize)]
pub struct LocationView {
    pub object: String,
    pub namespace: String,
    pub slot: u32,
    pub worker: String,
    pub state: String,
    pub split: bool,
}

impl Row for LocationView {
    const COLUMNS: &[&str] = &["OBJECT", "NAMESPACE", "SLOT", "WORKER", "STATE", "SPLIT"];
    const NARROW: usize = 5;

    fn cells(&self) -> Vec<String> {
        let Self { object, namespace, slot, worker, state, split } = self;
        let cells: [&dyn ToString; 6] = [object, namespace, slot, worker, state, split];
        cells.map(ToString::to_string).into()
    }
}

impl Show for LocationView {
    fn show(&self, wide: bool) -> String {
        rows(std::slice::from_ref(self), wide)
    }
}
