//! The plan as JSON.
//!
//! A release may add fields and roles without raising the format, since older releases keep them. It raises the format
//! only when an older release must not touch the plan at all.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    Entry, Epoch, Instance, Isolation, MAX_COUNTER, Member, Placement, Plan, Quarantine, SplitRequest, SplitState,
    Unknown, quarantine::Failure,
};
use crate::{KubeVersion, Layout, Namespaces, Shard};

const FORMAT: u64 = 2;

/// Format 2 differs only in that `split` may stand for every namespace, and is written only when it does.
const FIRST_FORMAT: u64 = 1;

/// The text is not a plan that this release can use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodePlanError {
    /// It must be left alone.
    #[error("it is in format {0}, and this release knows none past {FORMAT}: run the newer release that wrote it")]
    Newer(u64),
    /// It can be replaced.
    #[error("it is damaged: {0}")]
    Damaged(String),
}

#[derive(Deserialize)]
struct Header {
    format: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredPlan {
    format: u64,
    term: u64,
    revision: u64,
    newest_epoch: Epoch,
    workers: Vec<StoredMember>,
    split: Layout,
    /// Left out while they are just that what is split should be.
    #[serde(skip_serializing_if = "Option::is_none")]
    wishes: Option<BTreeMap<String, SplitRequest>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    halted_since: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    split_changed_at: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    relabelling: Namespaces,
    #[serde(default, skip_serializing_if = "is_default")]
    drained: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    failures: Vec<Failure>,
    #[serde(default, skip_serializing_if = "is_default")]
    isolated: BTreeMap<String, Isolation>,
    /// The oldest API server's version.
    #[serde(skip_serializing_if = "Option::is_none")]
    kubernetes: Option<KubeVersion>,
    /// The term of the plan in the ConfigMap that this one was made from. If that ConfigMap gets another term, an older
    /// release has led again, and the next leader migrates it again.
    #[serde(skip_serializing_if = "Option::is_none")]
    migrated_term: Option<u64>,
    shards: BTreeMap<String, StoredEntry>,
    #[serde(flatten)]
    unknown: Unknown,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredMember {
    epoch: Epoch,
    name: String,
    instance: Instance,
    timer_ms: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    write_epoch: Option<Epoch>,
    #[serde(default, skip_serializing_if = "is_default")]
    manager_lease: String,
    #[serde(flatten)]
    unknown: Unknown,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<Epoch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    moving_since: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<Epoch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    wait_ms: Option<u32>,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Plan {
    /// The text to store.
    pub fn encode(&self) -> String {
        let known = Shard::all().zip(&self.shards).filter(|(_, entry)| **entry != Entry::default());
        let entries = known.map(|(shard, entry)| (shard.to_string(), entry.into()));
        let newer = self.newer_roles.iter().map(|(name, entry)| (name.clone(), entry.into()));
        let workers = self.members.iter().map(|(epoch, member)| StoredMember {
            epoch: *epoch,
            name: member.name.clone(),
            instance: member.instance,
            timer_ms: millis(member.timer),
            write_epoch: Some(member.write_epoch).filter(|write_epoch| write_epoch != epoch),
            manager_lease: member.manager_lease.clone(),
            unknown: member.unknown.clone(),
        });
        let SplitState { layout, wishes, halted_since, changed_at, relabelling } = self.splits.clone();
        let stored = StoredPlan {
            format: if layout.split().is_all() { FORMAT } else { FIRST_FORMAT },
            term: self.term,
            revision: self.revision,
            newest_epoch: self.newest_epoch,
            workers: workers.collect(),
            wishes: Some(wishes).filter(|wishes| *wishes != SplitState::of(layout.clone()).wishes),
            split: layout,
            halted_since,
            split_changed_at: changed_at,
            relabelling,
            drained: self.drained.clone(),
            failures: self.quarantine.failures.clone(),
            isolated: self.quarantine.isolations.clone(),
            kubernetes: self.kubernetes,
            migrated_term: self.migrated_term,
            shards: entries.chain(newer).collect(),
            unknown: self.unknown.clone(),
        };
        serde_json::to_string(&stored).expect("every key of a plan is a string")
    }

    /// Reads stored text, and checks that it makes sense.
    pub fn decode(text: &str) -> Result<Self, DecodePlanError> {
        let damaged = |error: serde_json::Error| DecodePlanError::Damaged(error.to_string());
        match serde_json::from_str::<Header>(text).map_err(damaged)?.format {
            0 => Err(DecodePlanError::Damaged("there is no format 0".into())),
            FIRST_FORMAT..=FORMAT => {
                serde_json::from_str::<StoredPlan>(text).map_err(damaged)?.check().map_err(DecodePlanError::Damaged)
            }
            newer => Err(DecodePlanError::Newer(newer)),
        }
    }
}

impl StoredPlan {
    fn check(self) -> Result<Plan, String> {
        let Self { term, revision, newest_epoch, workers, shards, drained, kubernetes, unknown, .. } = self;
        if term.max(revision).max(newest_epoch.0) > MAX_COUNTER {
            return Err("a counter is out of range".into());
        }
        if self.halted_since.unwrap_or(0).max(self.split_changed_at) > revision {
            return Err("a split is dated in the future".into());
        }
        let mut plan = Plan { term, revision, newest_epoch, drained, kubernetes, unknown, ..Plan::new(self.split) };
        plan.migrated_term = self.migrated_term;
        if self.isolated.keys().any(|name| name.is_empty() || name == Namespaces::ALL) {
            return Err("an isolated namespace has no name".into());
        }
        plan.quarantine = Quarantine { failures: self.failures, isolations: self.isolated };
        let wishes = self.wishes.unwrap_or(plan.splits.wishes);
        let (halted_since, changed_at, relabelling) = (self.halted_since, self.split_changed_at, self.relabelling);
        plan.splits = SplitState { layout: plan.splits.layout, wishes, halted_since, changed_at, relabelling };
        for StoredMember { epoch, name, instance, timer_ms, write_epoch, manager_lease, unknown } in workers {
            let write_epoch = write_epoch.unwrap_or(epoch);
            let repeated = plan.members.contains_key(&epoch) || plan.epoch_of(instance).is_some();
            if repeated || epoch == Epoch(0) || !(epoch..=newest_epoch).contains(&write_epoch) {
                return Err(format!("the worker with epoch {epoch} is repeated, or was never admitted"));
            }
            let timer = Duration::from_millis(timer_ms.into());
            plan.members.insert(epoch, Member { name, instance, timer, write_epoch, manager_lease, unknown });
        }
        for (name, StoredEntry { owner, moving_since, to, wait_ms, unknown }) in shards {
            let placement = match (owner, moving_since, wait_ms) {
                (Some(owner), ..) if !plan.members.contains_key(&owner) => {
                    return Err(format!("shard {name:?} belongs to epoch {owner}, which is no worker's"));
                }
                (None, None, None) => Placement::Free,
                (Some(owner), None, None) => Placement::Owned(owner),
                (Some(from), Some(since), None) if since <= revision => Placement::Moving { from, to, since },
                (None, None, Some(wait)) => Placement::Waiting(Duration::from_millis(wait.into())),
                _ => return Err(format!("shard {name:?} is in no possible state")),
            };
            let entry = Entry { placement, unknown };
            match name.parse::<Shard>() {
                Ok(shard) => plan.shards[shard.index()] = entry,
                Err(_) => drop(plan.newer_roles.insert(name, entry)),
            }
        }
        Ok(plan)
    }
}

impl From<&Entry> for StoredEntry {
    fn from(entry: &Entry) -> Self {
        let base = Self { owner: entry.placement.owner(), unknown: entry.unknown.clone(), ..Self::default() };
        match entry.placement {
            Placement::Free | Placement::Owned(_) => base,
            Placement::Moving { to, since, .. } => Self { moving_since: Some(since), to, ..base },
            Placement::Waiting(wait) => Self { wait_ms: Some(millis(wait)), ..base },
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Rounds up, as a timer must never be understated.
fn millis(duration: Duration) -> u32 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{LeaseOrder, Orders, Role, Slot, handoff::Profile};

    const TIMER: Duration = Duration::from_secs(10);
    const PINNED: &str = concat!(
        r#"{"format":1,"term":1,"revision":1,"newestEpoch":8,"workers":["#,
        r#"{"epoch":1,"name":"a","instance":11,"timerMs":10000,"managerLease":"kube-controller-manager"},"#,
        r#"{"epoch":8,"name":"b","instance":22,"timerMs":10000,"managerLease":"kube-controller-manager"}],"#,
        r#""split":["shop"],"shards":{"0":{"owner":1},"1":{"owner":1,"movingSince":1,"to":8},"2":{"waitMs":10000},"#,
        r#""node-lifecycle":{"owner":8}}}"#
    );

    fn edited(edit: impl FnOnce(&mut Value)) -> String {
        let mut plan = serde_json::from_str(PINNED).unwrap();
        edit(&mut plan);
        plan.to_string()
    }

    #[test]
    fn the_stored_form_is_pinned() {
        let mut plan = Plan::new(Layout::splitting(["shop"])).in_next_term();
        plan.admit(&Profile::new("a", Instance(11)), Epoch(0));
        plan.admit(&Profile::new("b", Instance(22)), Epoch(7));
        plan.place(Slot(0).into(), Placement::Owned(Epoch(1)));
        plan.place(Slot(1).into(), Placement::Moving { from: Epoch(1), to: Some(Epoch(8)), since: 1 });
        plan.place(Slot(2).into(), Placement::Waiting(TIMER));
        plan.place(Role::NodeLifecycle.into(), Placement::Owned(Epoch(8)));
        assert_eq!(plan.encode(), PINNED);
        assert_eq!(Plan::decode(PINNED).unwrap(), plan);
    }

    #[test]
    fn optional_fields_are_pinned_and_only_splitting_everything_raises_the_format() {
        let text = edited(|plan| {
            plan["workers"][0]["writeEpoch"] = json!(5);
            plan["wishes"] = json!({"*": {"by": "c"}, "big": {"above": 9}, "blog": "whole", "shop": "split"});
            (plan["haltedSince"], plan["splitChangedAt"]) = (json!(1), json!(1));
            (plan["relabelling"], plan["drained"]) = (json!(["shop"]), json!(["a"]));
            plan["kubernetes"] = json!("1.36");
            plan["failures"] = json!([{"epoch": 3, "shards": ["2", "storage"], "dead": 33, "blamed": "wiki"}]);
            plan["isolated"] =
                json!({"wiki": {"worker": "c", "stalledController": "job", "times": 2, "retrying": false}});
        });
        let mut plan = Plan::decode(&text).unwrap();
        assert!(plan.unknown.is_empty() && plan.members.values().all(|member| member.unknown.is_empty()));
        assert_eq!(serde_json::from_str::<Value>(&plan.encode()).unwrap().to_string(), text);
        plan.splits.change(1);
        assert!(plan.encode().starts_with(r#"{"format":2,"#));
        assert_eq!(Plan::decode(&plan.encode()).unwrap(), plan);
    }

    /// Opens what a released build stored, and checks that to store it again would lose nothing.
    fn open_fixture(name: &str) -> (Plan, Orders) {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/plans").join(name);
        let texts = ["plan.json", "orders.json"].map(|file| std::fs::read_to_string(folder.join(file)).unwrap());
        let (plan, orders) = (Plan::decode(&texts[0]).unwrap(), serde_json::from_str::<Orders>(&texts[1]).unwrap());
        let parse = |text: String| serde_json::from_str::<Value>(&text).unwrap();
        assert_eq!([parse(plan.encode()), json!(orders)], texts.map(parse));
        assert!(plan.unknown.is_empty() && plan.newer_roles.is_empty());
        assert!(plan.members().values().map(|it| &it.name).eq(["worker-0", "worker-1", "worker-2"]));
        assert!(plan.drained().iter().eq(["worker-2"]) && orders.paused.iter().eq(["job"]));
        assert_eq!(plan.fence().live, [1, 2, 4].map(Epoch).into());
        (plan, orders)
    }

    #[test]
    fn a_released_plan_in_format_1_opens_whole() {
        let (plan, orders) = open_fixture("format-1");
        assert_eq!(*plan.layout(), Layout::splitting(["shop"]));
        assert_eq!(
            [plan.shards_of(Epoch(1)), plan.shards_of(Epoch(2)), plan.waiting()].map(|it| it.len()),
            [85, 86, 85]
        );
        assert_eq!(orders.lease, Some(LeaseOrder::Takeover(919)));
    }

    #[test]
    fn a_released_plan_in_format_2_opens_whole() {
        let (plan, orders) = open_fixture("format-2");
        assert!(plan.layout().split().is_all() && plan.splits().relabelling().is_all());
        assert_eq!(plan.splits().wishes()[Namespaces::ALL], SplitRequest::By("coordinator-1".into()));
        assert_eq!([1, 2, 4].map(|epoch| plan.shards_of(Epoch(epoch)).len()), [128, 128, 0]);
        assert!(orders.hand_back());
    }

    #[test]
    fn a_migration_is_repeated_only_after_the_former_release_has_led_and_sets_no_counter_back() {
        let (former, _) = open_fixture("format-1");
        let mut present = Plan::decode(&former.migrated(None).in_next_term().in_next_term().encode()).unwrap();
        present.admit(&Profile::new("new", Instance(1)), Epoch(0));
        assert!(present.rebuilt(TIMER).is_migrated_from(&former.successor()));

        let former = former.in_next_term();
        assert!(!present.is_migrated_from(&former));
        let again = former.migrated(Some(&present));
        assert!(again.is_migrated_from(&former) && again.members == former.members);
        let counters = |plan: &Plan| (plan.term, plan.revision, plan.newest_epoch);
        assert_eq!(counters(&again), counters(&present));
    }

    #[test]
    fn what_a_newer_release_added_survives() {
        let text = edited(|plan| {
            plan["paused"] = json!(["job"]);
            plan["workers"][0]["weight"] = json!(2);
            plan["shards"]["0"]["load"] = json!(7);
            plan["shards"]["time-travel"] = json!({"owner": 8});
        });
        let rewritten: Value = serde_json::from_str(&Plan::decode(&text).unwrap().encode()).unwrap();
        assert_eq!(rewritten, serde_json::from_str::<Value>(&text).unwrap());
    }

    #[test]
    fn a_newer_role_stays_with_its_worker_and_waits_when_that_is_revoked() {
        let mut plan = Plan::decode(&edited(|plan| plan["shards"]["time-travel"] = json!({"owner": 8}))).unwrap();
        assert_eq!(plan.newer_roles_of(Epoch(8)), ["time-travel"]);
        plan.revoke(Epoch(8));
        assert!(plan.encode().contains(r#""time-travel":{"waitMs":10000}"#));
    }

    #[test]
    fn a_newer_format_is_recognised_whatever_else_it_holds() {
        assert_eq!(Plan::decode(r#"{"format":3,"shards":7}"#), Err(DecodePlanError::Newer(3)));
    }

    #[test]
    fn damage_is_recognised() {
        let edits: [fn(&mut Value); 9] = [
            |plan| plan["isolated"] = json!({"*": {}}),
            |plan| plan["kubernetes"] = json!("latest"),
            |plan| plan["format"] = json!(0),
            |plan| plan["newestEpoch"] = json!(3),
            |plan| plan["revision"] = json!(u64::MAX),
            |plan| plan["workers"][1]["instance"] = json!(11),
            |plan| plan["shards"]["0"]["owner"] = json!(5),
            |plan| plan["shards"]["0"]["waitMs"] = json!(1),
            |plan| plan["shards"]["1"]["movingSince"] = json!(2),
        ];
        let broken = ["", "{}", "[]", r#"{"format":1}"#, &PINNED[..PINNED.len() - 1]].map(String::from);
        for text in broken.into_iter().chain(edits.map(edited)) {
            assert!(matches!(Plan::decode(&text), Err(DecodePlanError::Damaged(_))), "{text}");
        }
    }

    #[test]
    fn a_rebuilt_plan_keeps_its_counters_and_makes_every_shard_wait() {
        let plan = Plan::decode(PINNED).unwrap().rebuilt(Duration::from_secs(1));
        assert!(plan.members().is_empty() && plan.layout().is_split("shop"));
        assert_eq!((plan.newest_epoch(), plan.revision()), (Epoch(8), 2));
        assert_eq!(plan.select(|placement| placement == Placement::Waiting(TIMER)).len(), Shard::COUNT);
    }
}
