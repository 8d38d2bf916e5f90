//! What an administrator may ask of a leader.

use shoal_seams::Instant;

use super::Leader;
use crate::{Namespaces, Plan, PlanFull, SplitRequest};

/// A change to the plan. Each is safe to repeat.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Request {
    /// Give this worker only what no other can serve, even after it restarts.
    Drain(String),
    /// Give it its share again.
    Undrain(String),
    /// Spread this namespace over all slots.
    Split(String),
    /// Bring it back to its home slot. [`Namespaces::ALL`] ends sharding by object.
    Merge(String),
    /// It no longer exists.
    Forget(String),
    /// Relieve overloaded workers now.
    Rebalance,
    /// Serve this isolated namespace again now.
    Retry(String),
}

/// Why a request changes nothing.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error("there is no worker named {0:?}: see `shoal workers`")]
    NoSuchWorker(String),
    #[error("no other worker could take the shards of {0:?}: start or undrain one first")]
    LastWorker(String),
    #[error("namespace {0:?} is not split")]
    NotSplit(String),
    #[error("every namespace is split, as the fleet shards by object: `shoal merge --all` ends that")]
    AllSplit,
    #[error("the fleet does not shard by object")]
    NotAllSplit,
    #[error("the leading coordinator has --shard-by=object: restart the coordinators without it")]
    ShardsByObject,
    #[error(transparent)]
    Full(#[from] PlanFull),
    #[error("namespace {0:?} is not isolated: see `shoal status`")]
    NotIsolated(String),
}

impl Leader {
    /// Has the next plan carry out `request`.
    pub fn request(&mut self, request: Request, now: Instant) -> Result<(), Refusal> {
        // Two requests may each be harmless, and together drain every worker.
        let mut plan = self.plan.clone();
        self.requests.iter().for_each(|earlier| self.carry_out(earlier, &mut plan));
        let wanted = plan.splits().wanted();
        let is_member = |name: &str| plan.members().values().any(|member| member.name == name);
        match &request {
            Request::Drain(name) | Request::Undrain(name) if plan.drained().contains(name) => {}
            Request::Drain(name) | Request::Undrain(name) if !is_member(name) => {
                return Err(Refusal::NoSuchWorker(name.clone()));
            }
            Request::Drain(name) => {
                let mut others = self
                    .fit(&plan, now)
                    .filter(|(_, peer)| !peer.profile.is_canary())
                    .map(|(_, peer)| &peer.profile.name)
                    .filter(|other| *other != name);
                if others.all(|other| plan.drained().contains(other)) {
                    return Err(Refusal::LastWorker(name.clone()));
                }
            }
            Request::Merge(name) if name == Namespaces::ALL && self.policy.by_object => {
                return Err(Refusal::ShardsByObject);
            }
            Request::Merge(name) if name == Namespaces::ALL && !wanted.split().is_all() => {
                return Err(Refusal::NotAllSplit);
            }
            Request::Split(name) | Request::Merge(name) if name != Namespaces::ALL && wanted.split().is_all() => {
                return Err(Refusal::AllSplit);
            }
            Request::Merge(name) if !wanted.is_split(name) && !plan.layout().is_split(name) => {
                return Err(Refusal::NotSplit(name.clone()));
            }
            Request::Retry(name) if !plan.quarantine().isolations().contains_key(name) => {
                return Err(Refusal::NotIsolated(name.clone()));
            }
            Request::Split(_)
            | Request::Merge(_)
            | Request::Undrain(_)
            | Request::Forget(_)
            | Request::Rebalance
            | Request::Retry(_) => {}
        }
        if let Request::Undrain(name) = &request {
            plan.members()
                .iter()
                .filter(|(_, member)| member.name == *name)
                .for_each(|(epoch, _)| self.forgive(*epoch));
        }
        if matches!(request, Request::Drain(_) | Request::Split(_)) {
            self.carry_out(&request, &mut plan);
            plan.fits()?;
        }
        self.requests.push(request);
        Ok(())
    }

    /// Whether the stored plan has yet to show a request.
    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub(super) fn carry_out(&self, request: &Request, plan: &mut Plan) {
        match request {
            Request::Drain(name) => plan.set_drained(name, true),
            Request::Undrain(name) => plan.set_drained(name, false),
            Request::Split(name) => plan.splits_mut().wish(name, Some(SplitRequest::Split)),
            // Recorded whatever this leader's flags, as the next one may have --split-above.
            Request::Merge(name) => {
                plan.splits_mut().wish(name, (name != Namespaces::ALL).then_some(SplitRequest::Whole))
            }
            Request::Forget(name) => plan.splits_mut().wish(name, None),
            Request::Retry(name) => plan.quarantine_mut().retry(name),
            Request::Rebalance => {}
        }
    }
}
