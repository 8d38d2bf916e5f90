//! The Admin service: the leader's view of the fleet.

use std::{collections::BTreeMap, time::Instant};

use shoal_api::{
    Audience,
    v1::{self, admin_server::Admin},
};
use shoal_sharding::{
    Class, Epoch, Identity, Member, OwnerIdentity, Placement, Shard, ShardSet,
    handoff::{Condition, Report},
};
use tonic::{Request, Response, Status};

use crate::{server::Gate, term::State};

const READERS: &[Audience] = &[Audience::Admin, Audience::Viewer];

#[tonic::async_trait]
impl Admin for Gate {
    async fn get_status(&self, request: Request<v1::GetStatusRequest>) -> Result<Response<v1::FleetStatus>, Status> {
        let term = self.admit(&request, READERS)?;
        let (state, now) = (term.state(), Instant::now());
        let (plan, overview) = (state.leader.plan(), state.leader.overview(now));
        let worker = |(epoch, member): (&Epoch, &Member)| worker_status(&state, *epoch, member, overview.served, now);
        let mut workers: Vec<_> = plan.members().iter().map(worker).collect();
        workers.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Response::new(v1::FleetStatus {
            leader: term.leader_name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            term: plan.term(),
            revision: plan.revision(),
            settled: overview.settled,
            unserved: overview.unserved.len() as u32,
            manager_leases: state.manager_leases.clone(),
            workers,
            shards: Shard::all().map(|shard| shard_status(&state, shard, overview.served)).collect(),
            split_namespaces: plan.layout().split_namespaces().map(Into::into).collect(),
            vacant_roles: vacant_roles(&state),
        }))
    }

    async fn locate(&self, request: Request<v1::LocateRequest>) -> Result<Response<v1::Location>, Status> {
        let term = self.admit(&request, READERS)?;
        let v1::LocateRequest { object, namespace, owners } = request.get_ref();
        let object = object.as_ref().filter(|_| !namespace.is_empty());
        let object = object.ok_or_else(|| Status::invalid_argument("an object and its namespace are needed"))?;
        let class = |object: &v1::ObjectName| Class::of(&object.group, &object.kind);
        let owners = owners.iter().filter_map(|owner| {
            let object = owner.object.as_ref()?;
            Some(OwnerIdentity { class: class(object), name: &object.name, controller: owner.controller })
        });
        let state = term.state();
        let layout = state.leader.plan().layout();
        let slot = layout.locate(Identity { class: class(object), namespace, name: &object.name, owners }).slot;
        let status = shard_status(&state, slot.into(), state.leader.overview(Instant::now()).served);
        Ok(Response::new(v1::Location { slot: slot.0.into(), split: layout.is_split(namespace), status: Some(status) }))
    }
}

fn vacant_roles(state: &State) -> Vec<v1::VacantRole> {
    let hellos = || state.sessions.values().map(|session| &session.hello);
    let mut lacks: BTreeMap<_, _> = hellos().flat_map(|hello| &hello.lacks).collect();
    for role in hellos().flat_map(|hello| &hello.offers).flat_map(|offers| &offers.roles) {
        lacks.remove(role);
    }
    lacks.into_iter().map(|(role, reason)| v1::VacantRole { role: role.clone(), reason: reason.clone() }).collect()
}

fn worker_status(state: &State, epoch: Epoch, member: &Member, served: ShardSet, now: Instant) -> v1::WorkerStatus {
    let shards = state.leader.plan().shards_of(epoch);
    let session = state.sessions.get(&member.instance);
    let objects = shards.iter().filter_map(|shard| session?.objects.get(&shard));
    let condition = match state.leader.report(member.instance, now) {
        None => "Unreachable",
        Some(Report { leaving: true, .. }) => "Leaving",
        Some(report) => match report.condition {
            Condition::Starting => "Starting",
            Condition::Standby => "Standby",
            Condition::Active => "Active",
            Condition::Paused | Condition::Revoked => "Paused",
        },
    };
    v1::WorkerStatus {
        name: member.name.clone(),
        epoch: epoch.0,
        state: condition.into(),
        shards: shards.len() as u32,
        serving: (shards & served).len() as u32,
        roles: shards.roles().map(|role| role.name().into()).collect(),
        objects: objects.fold(0, |sum, count| sum.saturating_add(*count)),
        version: session.map(|session| session.hello.version.clone()).unwrap_or_default(),
        controllers: session.map(|session| session.hello.controllers.clone()).unwrap_or_default(),
    }
}

fn shard_status(state: &State, shard: Shard, served: ShardSet) -> v1::ShardStatus {
    let plan = state.leader.plan();
    let member = |epoch: Option<Epoch>| plan.members().get(&epoch?);
    let name = |member: Option<&Member>| member.map(|member| member.name.clone()).unwrap_or_default();
    let placement = plan.placement(shard);
    let (label, to) = match placement {
        Placement::Free => ("Unassigned", None),
        Placement::Owned(_) if served.contains(shard) => ("Serving", None),
        Placement::Owned(_) => ("Granted", None),
        Placement::Moving { to, .. } => ("Moving", to),
        Placement::Waiting(_) => ("Waiting", None),
    };
    let owner = member(placement.owner());
    let objects = owner.and_then(|owner| state.sessions.get(&owner.instance)?.objects.get(&shard));
    v1::ShardStatus {
        shard: shard.to_string(),
        state: label.into(),
        worker: name(owner),
        moving_to: name(member(to)),
        objects: objects.copied().unwrap_or(0),
    }
}
