//! One owner: who may write for each slot, by the plans that were stored, and for how long.
//!
//! A plan is stored before any worker hears of it. So a slot's last owner may act until a plan names the next one. After
//! that, only what `docs/failover.md` leaves to neither the fence nor the timer is excused.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use http::StatusCode;
use shoal_apiserver::{ApiServer, Commit, Verb};
use shoal_seams::Instant;
use shoal_sharding::{Class, Epoch, FleetName, Layout, Slot, Timers};

use super::Verdict;
use crate::{
    objects::{PLAN, class, owners, slot, stored_plan, subject, text},
    request::{self, Request},
};

/// The timer allows a request this long to arrive.
const MARGIN: Duration = Duration::from_secs(1);

/// The resources of the simulation whose creation and deletion the fence covers.
const FENCED: [&str; 5] = ["pods", "replicasets", "controllerrevisions", "jobs", "endpointslices"];

pub enum Standing {
    /// The write is the owner's, so it must be right.
    Owner,
    /// It rests on a view that nothing promises to be current.
    Excused,
}

#[derive(Default)]
pub struct Ownership {
    layout: Layout,
    tenures: BTreeMap<Slot, Tenure>,
    /// The epochs that writes may carry under the stored plan.
    live: BTreeSet<Epoch>,
    /// When each of the others left it.
    ended: BTreeMap<Epoch, Instant>,
    /// For each host, when the last read of the plan that was answered began.
    confirmed: BTreeMap<Arc<str>, Instant>,
    /// When the policy was last deleted. It takes seconds to be put back.
    fence_deleted: Option<Instant>,
    restored: Option<Instant>,
}

#[derive(Default)]
struct Tenure {
    owner: Epoch,
    /// Those that its writes have carried: a worker can be given a new one and keep its shards.
    write_epochs: BTreeSet<Epoch>,
}

impl Ownership {
    pub fn answered(&mut self, request: &Request, status: StatusCode) {
        if request.verb == request::Verb::Get && request.uri.path().ends_with(PLAN) && status.is_success() {
            let confirmed = self.confirmed.entry(request.process.host.clone()).or_insert(request.sent);
            *confirmed = request.sent.max(*confirmed);
        }
    }

    /// A controller starts a write only within one timer of a read of the plan.
    pub fn check_timer(&self, request: &Request) -> Verdict {
        let is_confirmed = || self.confirmed.get(&request.process.host).is_some_and(|read| read.elapsed() <= timer());
        if request.impersonates && request.changes_the_cluster() && !is_confirmed() {
            return Err(format!("a write has started after its worker's timer ran out: {request}"));
        }
        Ok(())
    }

    pub fn committed(&mut self, commit: &Commit, server: &ApiServer) {
        match commit.resource {
            "leases" if subject(commit).name() == PLAN => self.read_plan(server),
            "validatingadmissionpolicies" if commit.after.is_none() => self.fence_deleted = Some(Instant::now()),
            _ => {}
        }
    }

    pub fn restored(&mut self, server: &ApiServer) {
        self.restored = Some(Instant::now());
        self.read_plan(server);
    }

    fn read_plan(&mut self, server: &ApiServer) {
        let Some(plan) = stored_plan(server) else { return };
        let former = std::mem::replace(&mut self.live, plan.fence().live);
        self.ended.extend(former.difference(&self.live).map(|&epoch| (epoch, Instant::now())));
        // A rebuilt plan may have lost the splits, under which the last owners may still act.
        if Slot::all().any(|slot| plan.placement(slot.into()).owner().is_some()) {
            self.layout = plan.layout().clone();
        }
        for slot in Slot::all() {
            let Some(owner) = plan.placement(slot.into()).owner() else { continue };
            let tenure = self.tenures.entry(slot).or_default();
            if tenure.owner != owner {
                *tenure = Tenure { owner, write_epochs: BTreeSet::new() };
            }
            tenure.write_epochs.insert(plan.members()[&owner].write_epoch);
        }
    }

    pub fn check_write(&self, commit: &Commit, request: &Request, server: &ApiServer) -> Result<Standing, String> {
        // Any worker may correct a slot label.
        if !request.impersonates {
            return check_only_labels_change(commit).map(|()| Standing::Owner);
        }
        let epoch = commit.sender.extra.get(&FleetName::default().epoch_key()).and_then(|epoch| epoch.parse().ok());
        let epoch = Epoch(epoch.ok_or("a controller's write carries no epoch")?);
        let within_a_timer = |since: Option<Instant>| since.is_some_and(|since| since.elapsed() <= timer());
        // Until its next read of the plan, a worker cannot know of a restore.
        if within_a_timer(self.restored) {
            return Ok(Standing::Excused);
        }

        let was_held = request.sent.elapsed() > MARGIN;
        let holds = |slot| self.tenures.get(&slot).is_some_and(|tenure| tenure.write_epochs.contains(&epoch));
        if self.slots(commit).into_iter().any(holds) {
            // Its worker may have paused meanwhile, and listed anew.
            return Ok(if request.sent.elapsed() > Timers::default().silence() {
                Standing::Excused
            } else {
                Standing::Owner
            });
        }
        let ended = self.ended.get(&epoch).copied().filter(|_| !self.live.contains(&epoch));
        let ended = ended.ok_or_else(|| format!("epoch {epoch} has written for a shard that it does not own"))?;
        let is_fenced = server.get("namespaces", "", subject(commit).namespace()).is_some()
            && FENCED.contains(&commit.resource)
            && matches!(commit.verb, Verb::Create | Verb::Delete);
        let had_fence = self.fence_deleted.is_none_or(|deleted| deleted + timer() < ended);
        if is_fenced && had_fence && !(was_held && ended.elapsed() >= timer()) {
            return Err(format!("epoch {epoch} has ended, its shard has a new owner, and its write was admitted"));
        }
        Ok(Standing::Excused)
    }

    /// The slots that may write to an object: its own, its namespace's home, and those of its owners.
    fn slots(&self, commit: &Commit) -> Vec<Slot> {
        let namespace =
            if commit.resource == "namespaces" { subject(commit).name() } else { subject(commit).namespace() };
        let mut slots = vec![Slot::home(namespace)];
        for object in commit.before.iter().chain(&commit.after).filter(|_| self.layout.is_split(namespace)) {
            let workloads = owners(object).iter().filter(|owner| class(owner) != Class::Other);
            slots.extend(
                workloads.map(|owner| self.layout.workload_slot(class(owner), namespace, text(&owner["name"]))),
            );
            slots.push(slot(object, &self.layout));
        }
        slots
    }
}

fn check_only_labels_change(commit: &Commit) -> Verdict {
    match (&commit.before, &commit.after) {
        (Some(before), Some(after)) if ["spec", "status"].iter().all(|part| before[part] == after[part]) => Ok(()),
        _ => Err("a write with no epoch has changed more than metadata".into()),
    }
}

fn timer() -> Duration {
    Timers::default().permit()
}
