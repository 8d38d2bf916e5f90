//! Between the messages on the wire and the protocol's own types. Whatever arrives is checked here.

use std::time::Duration;

use shoal_sharding::{
    Arrangement, Epoch, Instance, Layout, MAX_COUNTER, Shard, ShardSet, Slot, Timers,
    handoff::{
        Baseline, Condition, FailingKind, Grant, Handoff, LoadReport, NamespaceLoad, Obstacle, Probation, Profile,
        Report, ShardLoad, Stall, Working,
    },
};

use crate::v1;

/// The version of the Fleet protocol. Adding a field or a message does not change it.
pub const PROTOCOL: u32 = 2;

/// A shadow in a real fleet would hold shards and do nothing for them. So it claims a protocol of its own.
pub const SHADOW_PROTOCOL: u32 = 1000 + PROTOCOL;

/// As long as the name of a Pod or a host can be.
const MAX_NAME: usize = 253;

/// More than any worker holds, and so little that no sum or product of loads can overflow.
const MAX_LOAD: u64 = 1 << 32;

/// The heaviest that a worker can be.
pub const MAX_WEIGHT: u32 = 1000;

/// A message makes no sense.
#[derive(Debug, thiserror::Error)]
#[error("malformed message: {0}")]
pub struct Malformed(String);

impl From<Malformed> for tonic::Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

fn counter(value: u64) -> Result<u64, Malformed> {
    // Leaves room to count on from it.
    if value <= MAX_COUNTER / 2 { Ok(value) } else { Err(Malformed(format!("counter {value} is out of range"))) }
}

fn encode_shards(shards: ShardSet) -> v1::Shards {
    let roles = shards.roles().map(|role| role.name().to_owned()).collect();
    v1::Shards { slots: shards.slots().map(|slot| slot.0.into()).collect(), roles }
}

fn decode_shards(shards: Option<v1::Shards>) -> Result<ShardSet, Malformed> {
    let v1::Shards { slots, roles } = shards.unwrap_or_default();
    let slot = |slot: u32| u8::try_from(slot).map(Slot).map_err(|_| Malformed(format!("there is no slot {slot}")));
    let roles: ShardSet = roles.iter().filter_map(|role| role.parse::<Shard>().ok()).collect();
    Ok(slots.into_iter().map(slot).collect::<Result<ShardSet, _>>()? | roles)
}

impl v1::Hello {
    /// The greeting of a worker.
    pub fn new(profile: &Profile, controllers: Vec<String>) -> Self {
        let millis = |time: Duration| time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u32::MAX);
        Self {
            protocol: PROTOCOL,
            name: profile.name.clone(),
            instance: profile.instance.0,
            version: env!("CARGO_PKG_VERSION").into(),
            offers: Some(encode_shards(profile.offers)),
            controllers,
            manager_lease: profile.manager_lease.clone(),
            weight: profile.weight,
            canary: Some(encode_shards(profile.canary)),
            lease_duration_ms: millis(profile.timers.lease()),
            timer_ms: millis(profile.timers.permit()),
            period_ms: millis(profile.timers.period()),
            ..Self::default()
        }
    }

    /// The worker that it describes.
    pub fn profile(&self) -> Result<Profile, Malformed> {
        if !(1..=MAX_NAME).contains(&self.name.len()) {
            return Err(Malformed(format!("a worker's name has 1 to {MAX_NAME} bytes")));
        }
        // It becomes part of a URL.
        let plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
        let is_name = |part: &str| part.starts_with(char::is_alphanumeric) && part.bytes().all(plain);
        if !self.manager_lease.splitn(2, '/').all(is_name) {
            return Err(Malformed("the manager Lease has no valid name".into()));
        }
        let [lease, timer, period] =
            [self.lease_duration_ms, self.timer_ms, self.period_ms].map(|millis| Duration::from_millis(millis.into()));
        Ok(Profile {
            name: self.name.clone(),
            instance: Instance(self.instance),
            offers: decode_shards(self.offers.clone())?,
            timers: Timers::new(lease, timer, period).map_err(|error| Malformed(error.to_string()))?,
            weight: self.weight.clamp(1, MAX_WEIGHT),
            canary: decode_shards(self.canary.clone())? & ShardSet::all_slots(),
            manager_lease: self.manager_lease.clone(),
        })
    }
}

impl From<LoadReport> for v1::Load {
    fn from(LoadReport { revision, shards, namespaces }: LoadReport) -> Self {
        let by_shard =
            |figure: fn(&ShardLoad) -> u64| shards.iter().map(move |(shard, load)| (shard.to_string(), figure(load)));
        let namespace = |(name, NamespaceLoad { pods, objects, mislabelled })| {
            (name, v1::NamespaceLoad { pods, objects, mislabelled })
        };
        Self {
            objects: by_shard(|load| load.objects).collect(),
            reconciles_per_minute: by_shard(|load| load.reconciles_per_minute).filter(|(_, rate)| *rate > 0).collect(),
            namespaces: namespaces.into_iter().map(namespace).collect(),
            revision,
            ..Self::default()
        }
    }
}

impl From<v1::Load> for LoadReport {
    fn from(load: v1::Load) -> Self {
        let shard = |(name, objects): (&String, &u64)| {
            let reconciles_per_minute = load.reconciles_per_minute.get(name).map_or(0, |rate| MAX_LOAD.min(*rate));
            Some((name.parse().ok()?, ShardLoad { objects: MAX_LOAD.min(*objects), reconciles_per_minute }))
        };
        let shards = load.objects.iter().filter_map(shard).collect();
        // A name may get into the plan, and from there into a URL.
        let namespaces = load.namespaces.into_iter().filter(|(name, _)| is_namespace(name));
        let namespace = |(name, v1::NamespaceLoad { pods, objects, mislabelled })| {
            (name, NamespaceLoad { pods, objects, mislabelled })
        };
        Self { revision: load.revision, shards, namespaces: namespaces.map(namespace).collect() }
    }
}

/// Whether a Namespace can have this name.
pub fn is_namespace(name: &str) -> bool {
    let plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    (1..=63).contains(&name.len()) && name.bytes().all(plain) && name.trim_matches('-') == name
}

impl From<Working> for v1::Working {
    fn from(Working { serial, namespaces }: Working) -> Self {
        Self { serial, namespaces }
    }
}

/// A name may get into the plan, and from there into a URL.
impl From<v1::Working> for Working {
    fn from(v1::Working { serial, mut namespaces }: v1::Working) -> Self {
        namespaces.retain(|name| is_namespace(name));
        Self { serial, namespaces }
    }
}

impl From<Stall> for v1::Stall {
    fn from(Stall { controller, shard, namespace, blocks_thread }: Stall) -> Self {
        Self { controller, shard: shard.map(|shard| shard.to_string()).unwrap_or_default(), namespace, blocks_thread }
    }
}

impl From<v1::Stall> for Stall {
    fn from(v1::Stall { controller, shard, namespace, blocks_thread }: v1::Stall) -> Self {
        let namespace = if is_namespace(&namespace) { namespace } else { String::new() };
        let controller = controller.chars().take(MAX_NAME).collect();
        Self { controller, shard: shard.parse().ok(), namespace, blocks_thread }
    }
}

impl From<Baseline> for v1::Baseline {
    fn from(baseline: Baseline) -> Self {
        Self { shards: Some(encode_shards(baseline.shards)), versions: baseline.versions }
    }
}

impl TryFrom<v1::Baseline> for Baseline {
    type Error = Malformed;

    fn try_from(baseline: v1::Baseline) -> Result<Self, Malformed> {
        Ok(Self { shards: decode_shards(baseline.shards)?, versions: baseline.versions })
    }
}

impl From<FailingKind> for v1::FailingKind {
    fn from(FailingKind { resource, obstacle, cause, waiting }: FailingKind) -> Self {
        Self { resource, obstacle: obstacle.name().into(), cause, waiting: Vec::from_iter(waiting), workers: vec![] }
    }
}

impl From<v1::FailingKind> for FailingKind {
    fn from(v1::FailingKind { resource, obstacle, cause, waiting, .. }: v1::FailingKind) -> Self {
        let known = [Obstacle::Slow, Obstacle::Refused].into_iter().find(|it| it.name() == obstacle);
        Self { resource, obstacle: known.unwrap_or(Obstacle::Failed), cause, waiting: waiting.into_iter().collect() }
    }
}

impl From<Report> for v1::Report {
    fn from(report: Report) -> Self {
        let condition = match report.condition {
            Condition::Starting => v1::Condition::Starting,
            Condition::Standby => v1::Condition::Standby,
            Condition::Active => v1::Condition::Active,
            Condition::Paused => v1::Condition::Paused,
            Condition::Revoked => v1::Condition::Revoked,
        };
        let handoff = |Handoff { revision, clean, unsettled }| v1::Handoff {
            revision,
            clean: Some(clean.into()),
            unsettled: Some(encode_shards(unsettled)),
        };
        Self {
            sequence: report.sequence,
            epoch: report.epoch.0,
            revision: report.revision,
            condition: condition.into(),
            leaving: report.leaving,
            holding: Some(encode_shards(report.holding)),
            serving: Some(encode_shards(report.serving)),
            failing: report.failing.into_iter().map(Into::into).collect(),
            handoffs: report.handoffs.into_iter().map(handoff).collect(),
            halted: Some(encode_shards(report.halted)),
            cut_off: report.cut_off,
            orders: report.orders,
            stalls: report.stalls.into_iter().map(Into::into).collect(),
        }
    }
}

impl TryFrom<v1::Report> for Report {
    type Error = Malformed;

    fn try_from(report: v1::Report) -> Result<Self, Malformed> {
        let condition = match report.condition() {
            v1::Condition::Starting => Condition::Starting,
            v1::Condition::Standby => Condition::Standby,
            v1::Condition::Active => Condition::Active,
            v1::Condition::Paused | v1::Condition::Unspecified => Condition::Paused,
            v1::Condition::Revoked => Condition::Revoked,
        };
        let handoff = |v1::Handoff { revision, clean, unsettled }| {
            Ok(Handoff { revision, clean: clean.unwrap_or_default().try_into()?, unsettled: decode_shards(unsettled)? })
        };
        Ok(Self {
            sequence: report.sequence,
            epoch: Epoch(counter(report.epoch)?),
            revision: report.revision,
            condition,
            leaving: report.leaving,
            holding: decode_shards(report.holding)?,
            serving: decode_shards(report.serving)?,
            failing: report.failing.into_iter().take(FailingKind::MOST).map(Into::into).collect(),
            handoffs: report.handoffs.into_iter().map(handoff).collect::<Result<_, Malformed>>()?,
            halted: decode_shards(report.halted)?,
            cut_off: report.cut_off,
            orders: report.orders,
            stalls: report.stalls.into_iter().map(Into::into).collect(),
        })
    }
}

impl From<Grant> for v1::Grant {
    fn from(grant: Grant) -> Self {
        let mut shards = encode_shards(grant.shards);
        shards.roles.extend(grant.newer_roles);
        Self {
            epoch: grant.epoch.0,
            revision: grant.revision,
            shards: Some(shards),
            releasing: Some(encode_shards(grant.releasing)),
            baselines: grant.baselines.into_iter().map(Into::into).collect(),
            split_namespaces: grant.arrangement.layout.split_namespaces().map(Into::into).collect(),
            write_epoch: grant.write_epoch.0,
            halted: Some(encode_shards(grant.arrangement.halted)),
            relabelling_namespaces: grant.arrangement.relabelling.names().map(Into::into).collect(),
            isolated_namespaces: grant.arrangement.isolated.names().map(Into::into).collect(),
            probation: Some(v1::Probation {
                slots: Some(encode_shards(grant.probation.slots)),
                thorough: grant.probation.thorough,
                namespaces: grant.probation.namespaces.names().map(Into::into).collect(),
            }),
        }
    }
}

impl TryFrom<v1::Grant> for Grant {
    type Error = Malformed;

    fn try_from(grant: v1::Grant) -> Result<Self, Malformed> {
        if grant.write_epoch < grant.epoch {
            return Err(Malformed("the write epoch is below the worker's own".into()));
        }
        let v1::Probation { slots, thorough, namespaces } = grant.probation.unwrap_or_default();
        Ok(Self {
            epoch: Epoch(grant.epoch),
            revision: grant.revision,
            shards: decode_shards(grant.shards)?,
            newer_roles: Vec::new(),
            releasing: decode_shards(grant.releasing)?,
            baselines: grant.baselines.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?,
            write_epoch: Epoch(grant.write_epoch),
            arrangement: Arrangement {
                layout: Layout::splitting(grant.split_namespaces),
                halted: decode_shards(grant.halted)?,
                relabelling: grant.relabelling_namespaces.into_iter().collect(),
                isolated: grant.isolated_namespaces.into_iter().collect(),
            },
            probation: Probation {
                slots: decode_shards(slots)?,
                thorough,
                namespaces: namespaces.into_iter().collect(),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use shoal_sharding::Role;

    use super::*;

    fn profile() -> Profile {
        Profile { weight: 3, canary: Profile::canary_slots(5, &[]), ..Profile::new("a", Instance(7)) }
    }

    #[test]
    fn messages_survive_the_wire() {
        let (some, role): (ShardSet, ShardSet) = (ShardSet::all_slots(), [Role::NodeLifecycle].into_iter().collect());
        let clean = Baseline { shards: some, versions: [("pods".into(), 9)].into() };
        let handoffs = vec![Handoff { revision: 2, clean: clean.clone(), unsettled: role }];
        let (epoch, condition) = (Epoch(3), Condition::Standby);
        let report = Report {
            failing: vec![FailingKind {
                resource: "pods".into(),
                obstacle: Obstacle::Refused,
                cause: "forbidden".into(),
                waiting: ["job".into()].into(),
            }],
            sequence: 1,
            epoch,
            revision: 4,
            condition,
            leaving: true,
            holding: some,
            serving: role,
            handoffs,
            halted: some,
            orders: 6,
            cut_off: true,
            stalls: vec![Stall {
                controller: "job".into(),
                shard: Some(Slot(1).into()),
                namespace: "shop".into(),
                blocks_thread: true,
            }],
        };
        assert_eq!(Report::try_from(v1::Report::from(report.clone())).unwrap(), report);

        let (baselines, layout) = (vec![clean], Layout::splitting(["shop"]));
        let [relabelling, isolated, namespaces] = ["blog", "wiki", "bank"].map(|name| [name].into_iter().collect());
        let arrangement = Arrangement { layout, halted: some, relabelling, isolated };
        let grant = Grant {
            epoch,
            write_epoch: Epoch(5),
            revision: 4,
            shards: some,
            newer_roles: Vec::new(),
            releasing: role,
            baselines,
            arrangement,
            probation: Probation { slots: some, thorough: true, namespaces },
        };
        let shards = [(Slot(1).into(), ShardLoad { objects: 2, reconciles_per_minute: 3 })].into();
        let namespaces = [("shop".into(), NamespaceLoad { pods: 4, objects: 5, mislabelled: 6 })].into();
        let load_report = LoadReport { revision: 7, shards, namespaces };
        assert_eq!(LoadReport::from(v1::Load::from(load_report.clone())), load_report);
        assert_eq!(Grant::try_from(v1::Grant::from(grant.clone())).unwrap(), grant);
        assert_eq!(v1::Hello::new(&profile(), Vec::new()).profile().unwrap(), profile());
    }

    #[test]
    fn a_role_reaches_a_worker_that_knows_it_through_a_coordinator_that_does_not() {
        let sent = Grant { newer_roles: vec!["node-lifecycle".into(), "time-travel".into()], ..Grant::default() };
        let received = Grant::try_from(v1::Grant::from(sent)).unwrap();
        assert_eq!(received.shards.iter().collect::<Vec<_>>(), [Shard::Role(Role::NodeLifecycle)]);
    }

    #[test]
    fn nonsense_is_refused() {
        let edits: [fn(&mut v1::Hello); 4] = [
            |hello| hello.name.clear(),
            |hello| hello.manager_lease = "../secrets/x".into(),
            |hello| hello.period_ms = 0,
            |hello| hello.offers = Some(v1::Shards { slots: vec![256], roles: Vec::new() }),
        ];
        for edit in edits {
            let mut hello = v1::Hello::new(&profile(), Vec::new());
            edit(&mut hello);
            assert!(hello.profile().is_err(), "{hello:?}");
        }
        assert!(Grant::try_from(v1::Grant { epoch: 2, write_epoch: 1, ..Default::default() }).is_err());
        assert!(Report::try_from(v1::Report { epoch: u64::MAX, ..Default::default() }).is_err());
    }
}
