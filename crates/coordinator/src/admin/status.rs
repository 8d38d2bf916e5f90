//! The leader's state, as the Admin service shows it.

use std::collections::{BTreeMap, BTreeSet};

use shoal_api::v1;
use shoal_seams::Instant;
use shoal_sharding::{
    Epoch, Isolation, LeaseOrder, Member, Namespaces, Placement, Plan, Shard,
    handoff::{Condition, NamespaceLoad, Overview, Report, Stall},
};

use crate::term::{State, Term};

/// The state at one instant.
pub(super) struct View<'a> {
    state: &'a State,
    plan: &'a Plan,
    overview: Overview,
    namespaces: BTreeMap<&'a str, NamespaceLoad>,
    now: Instant,
}

impl<'a> View<'a> {
    pub fn of(state: &'a State) -> Self {
        let (plan, namespaces, now) = (state.leader.plan(), state.leader.namespaces(), Instant::now());
        Self { state, plan, overview: state.leader.overview(now), namespaces, now }
    }

    pub fn fleet(&self, term: &Term) -> v1::FleetStatus {
        let Self { state, plan, overview, .. } = self;
        let mut workers: Vec<_> = plan.members().iter().map(|(epoch, member)| self.worker(*epoch, member)).collect();
        workers.sort_by(|a, b| a.name.cmp(&b.name));
        let lease_order = match state.orders.lease {
            Some(LeaseOrder::Takeover(_)) => "takeover",
            Some(LeaseOrder::Handback) => "handback",
            None if term.standby => "standby",
            None => "",
        };
        v1::FleetStatus {
            leader: term.policy.coordinator.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            term: plan.term(),
            revision: plan.revision(),
            settled: overview.settled,
            unserved: overview.unserved.len() as u32,
            manager_leases: state.manager_leases.clone(),
            workers,
            shards: Shard::all().map(|shard| self.shard(shard)).collect(),
            split_namespaces: plan.layout().split_namespaces().map(Into::into).collect(),
            fence: if state.fence_lack.is_none() { "admission" } else { "timer" }.into(),
            fence_reason: state.fence_lack.clone().unwrap_or_default(),
            orders: state.orders_followed,
            paused: state.orders.paused.iter().cloned().collect(),
            lease_order: lease_order.into(),
            shadow: term.directory.is_shadow(),
            drained: plan.drained().iter().cloned().collect(),
            reshaping: self.reshaping(),
            differences: self.differences(),
            vacant_roles: self.vacant_roles(),
            oldest_server: plan.kubernetes().map(String::from).unwrap_or_default(),
            newest_server: state.observed_versions.newest.map(String::from).unwrap_or_default(),
            servers_blind_spot: state.observed_versions.blind_spot.clone().unwrap_or_default(),
            shortfalls: self.shortfalls(),
            isolated: plan.quarantine().isolations().iter().map(|(name, it)| self.isolated(name, it)).collect(),
            stalled: plan.members().values().filter_map(|member| self.stalled(member)).collect(),
            failing_kinds: state.failing_kinds(self.now),
        }
    }

    pub fn shard(&self, shard: Shard) -> v1::ShardStatus {
        let placement = self.plan.placement(shard);
        let (label, to) = match placement {
            Placement::Free => ("Unassigned", None),
            Placement::Owned(_) if self.overview.served.contains(shard) => ("Serving", None),
            Placement::Owned(_) => ("Granted", None),
            Placement::Moving { to, .. } => ("Moving", to),
            Placement::Waiting(_) => ("Waiting", None),
        };
        let owner = placement.owner().and_then(|owner| self.plan.members().get(&owner));
        let residents = owner.and_then(|it| self.state.sessions.get(&it.instance)?.residents.get(&shard.to_string()));
        v1::ShardStatus {
            shard: shard.to_string(),
            state: label.into(),
            worker: self.name(placement.owner()),
            moving_to: self.name(to),
            objects: self.state.leader.objects(shard),
            load: self.state.leader.loads().of(shard),
            namespaces: residents.map(|it| it.namespaces.clone()).unwrap_or_default(),
        }
    }

    pub fn rebalancing(&self) -> v1::Rebalancing {
        let (moves, loads) = (self.state.leader.relief(self.now), self.state.leader.loads());
        let change = |(epoch, member): (&Epoch, &Member)| {
            let before = self.plan.shards_of(*epoch);
            let gone = moves.iter().filter(|it| it.from == *epoch).map(|it| it.shard).collect();
            let come = moves.iter().filter(|it| it.to == *epoch).map(|it| it.shard).collect();
            let [before, after] = [before, (before - gone) | come].map(|shards| loads.total(shards));
            v1::LoadChange { name: member.name.clone(), before, after }
        };
        let mut workers: Vec<_> = self.plan.members().iter().map(change).collect();
        workers.sort_by(|a, b| a.name.cmp(&b.name));
        let moves =
            moves.iter().map(|it| v1::ShardStatus { moving_to: self.name(Some(it.to)), ..self.shard(it.shard) });
        v1::Rebalancing { moves: moves.collect(), workers }
    }

    fn name(&self, epoch: Option<Epoch>) -> String {
        epoch.and_then(|epoch| self.plan.members().get(&epoch)).map(|member| member.name.clone()).unwrap_or_default()
    }

    fn worker(&self, epoch: Epoch, member: &Member) -> v1::WorkerStatus {
        let (leader, shards) = (&self.state.leader, self.plan.shards_of(epoch));
        let (session, report) = (self.state.sessions.get(&member.instance), leader.report(member.instance, self.now));
        let condition = match report {
            None => "Unreachable",
            Some(Report { leaving: true, .. }) => "Leaving",
            Some(report) => match report.condition {
                Condition::Starting => "Starting",
                Condition::Paused | Condition::Revoked => "Paused",
                _ if self.plan.drained().contains(&member.name) => "Drained",
                _ if leader.stall(member.instance, self.now).is_some() => "Stalled",
                Condition::Standby => "Standby",
                Condition::Active => "Active",
            },
        };
        v1::WorkerStatus {
            name: member.name.clone(),
            epoch: epoch.0,
            state: condition.into(),
            shards: shards.len() as u32,
            serving: (shards & self.overview.served).len() as u32,
            roles: shards.roles().map(|role| role.name().into()).collect(),
            objects: shards.iter().map(|shard| leader.objects(shard)).sum(),
            version: session.map(|session| session.hello.version.clone()).unwrap_or_default(),
            controllers: session.map(|session| session.hello.controllers.clone()).unwrap_or_default(),
            load: leader.loads().total(shards),
            weight: session.map_or(1, |session| session.profile.weight),
            canary_slots: session.map_or(0, |session| session.profile.canary.len() as u32),
            orders: report.map_or(0, |report| report.orders),
            flags: session.map(|session| session.hello.flags.clone()).unwrap_or_default(),
            kubernetes: session.map(|session| session.hello.kubernetes.clone()).unwrap_or_default(),
            held_back: session.map(|session| session.hello.held_back.clone()).unwrap_or_default(),
        }
    }

    fn isolated(&self, namespace: &str, isolation: &Isolation) -> v1::IsolatedNamespace {
        let Isolation { worker, stalled_controller, times, retrying, .. } = isolation.clone();
        let wait = self.state.leader.retry_at(namespace).map(|time| time.saturating_duration_since(self.now));
        let retry_in_ms = wait.unwrap_or_default().as_millis() as u64;
        v1::IsolatedNamespace { namespace: namespace.into(), worker, stalled_controller, times, retrying, retry_in_ms }
    }

    fn stalled(&self, member: &Member) -> Option<v1::StalledWorker> {
        let Stall { controller, namespace, blocks_thread, .. } =
            self.state.leader.stall(member.instance, self.now)?.clone();
        Some(v1::StalledWorker { worker: member.name.clone(), controller, namespace, blocks_thread })
    }

    fn reshaping(&self) -> Vec<v1::Reshaping> {
        let (shape, wanted) = (self.plan.splits(), self.plan.splits().wanted());
        let pending = shape.pending();
        let names: BTreeSet<&str> = pending.names().chain(shape.relabelling().names()).collect();
        let reshaping = |name: &str| {
            let step = match shape.halted_since() {
                _ if !pending.contains(name) => "Relabelling",
                Some(_) => "Halting",
                None => "Waiting",
            };
            let concerned = self.namespaces.iter().filter(|(it, _)| name == Namespaces::ALL || name == **it);
            let mislabelled = concerned.fold(0, |sum: u64, (_, load)| sum.saturating_add(load.mislabelled));
            v1::Reshaping { namespace: name.into(), split: wanted.is_split(name), step: step.into(), mislabelled }
        };
        names.into_iter().map(reshaping).collect()
    }

    fn hellos(&self) -> impl Iterator<Item = &'a v1::Hello> + use<'a> {
        self.state.sessions.values().map(|session| &session.hello)
    }

    fn differences(&self) -> Vec<v1::FlagDifference> {
        const VERSION: &str = "version";
        let flags: BTreeSet<&str> = self.hellos().flat_map(|hello| hello.flags.keys()).map(String::as_str).collect();
        let mut differences = Vec::new();
        for flag in flags.into_iter().chain([VERSION]) {
            let mut groups = BTreeMap::<Option<&String>, BTreeSet<String>>::new();
            for hello in self.hellos() {
                let value = if flag == VERSION { Some(&hello.version) } else { hello.flags.get(flag) };
                groups.entry(value).or_default().insert(hello.name.clone());
            }
            if groups.len() > 1 {
                differences.extend(groups.into_iter().map(|(value, workers)| v1::FlagDifference {
                    flag: flag.into(),
                    value: value.cloned(),
                    workers: workers.into_iter().collect(),
                }));
            }
        }
        differences
    }

    fn shortfalls(&self) -> Vec<v1::Shortfall> {
        let all = self.hellos().flat_map(|hello| &hello.shortfalls);
        BTreeMap::from_iter(all.map(|it| ((&it.controller, &it.reason), it))).into_values().cloned().collect()
    }

    fn vacant_roles(&self) -> Vec<v1::VacantRole> {
        let mut lacks: BTreeMap<_, _> = self.hellos().flat_map(|hello| &hello.lacks).collect();
        for role in self.hellos().flat_map(|hello| &hello.offers).flat_map(|offers| &offers.roles) {
            lacks.remove(role);
        }
        lacks.into_iter().map(|(role, reason)| v1::VacantRole { role: role.clone(), reason: reason.clone() }).collect()
    }
}
