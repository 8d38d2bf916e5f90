//! Judges the fleet by what it sends and what is stored. Nothing here asks a process what it believes.

mod convergence;
mod ownership;
mod workloads;

use http::StatusCode;
use shoal_apiserver::{ApiServer, Commit};
use shoal_seams::Instant;

use self::{
    ownership::{Ownership, Standing},
    workloads::Workloads,
};
use crate::{
    objects::{LABELLED, SLOT_LABEL, stored_plan, subject},
    request::Request,
};

/// Why a promise is broken, if it is.
pub type Verdict = Result<(), String>;

pub struct Checker {
    server: ApiServer,
    ownership: Ownership,
    workloads: Workloads,
    /// The cluster has converged and the user has left, so only shards still move.
    pub is_settled: bool,
    /// Until when stock may act, by its last renewal of the manager Lease.
    pub stock_acts_until: Option<Instant>,
}

/// What the checker knew when a snapshot of etcd was taken.
pub struct Snapshot(Workloads);

impl Checker {
    pub fn new(server: ApiServer) -> Self {
        Self {
            server,
            ownership: Ownership::default(),
            workloads: Workloads::default(),
            is_settled: false,
            stock_acts_until: None,
        }
    }

    pub fn sent(&mut self, request: &Request) -> Verdict {
        // A namespace may be split for its size at any time.
        let is_relabelling = || stored_plan(&self.server).is_some_and(|plan| !plan.splits().relabelling().is_empty());
        if self.is_settled && request.changes_the_cluster() && (request.impersonates || !is_relabelling()) {
            return Err(format!("a move has caused a write: {request}"));
        }
        if request.changes_the_cluster() && self.stock_acts_until.is_some_and(|until| Instant::now() < until) {
            return Err(format!("a write has started while stock may act: {request}"));
        }
        self.ownership.check_timer(request)
    }

    pub fn answered(&mut self, request: &Request, status: StatusCode) {
        self.ownership.answered(request, status);
    }

    /// Takes in a stored write, with its `request` if that was the fleet's.
    pub fn committed(&mut self, commit: &Commit, request: Option<&Request>) -> Verdict {
        self.ownership.committed(commit, &self.server);
        let Some(request) = request.filter(|request| request.changes_the_cluster()) else {
            self.workloads.record(commit);
            return Ok(());
        };
        let verdict =
            check_label(commit).and_then(|()| match self.ownership.check_write(commit, request, &self.server)? {
                Standing::Owner => self.workloads.check(commit, &self.server),
                Standing::Excused => {
                    self.workloads.excuse(commit);
                    Ok(())
                }
            });
        let object = subject(commit);
        verdict.map_err(|cause| format!("{cause}: {request}, for {} at revision {}", object.name(), commit.revision))
    }

    /// A fleet without `labels` leaves wrong ones as they are.
    pub fn check_convergence(&self, labels: bool) -> Verdict {
        convergence::check(&self.server, &self.workloads, labels)
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot(self.workloads.clone())
    }

    pub fn restore(&mut self, Snapshot(workloads): Snapshot) {
        self.workloads = workloads;
        // The Lease may be the fleet's again, which neither manager can help.
        self.stock_acts_until = None;
        self.ownership.restored(&self.server);
    }
}

/// Only a few kinds get the slot label, and only as they are created.
fn check_label(commit: &Commit) -> Verdict {
    let may_have_it = match &commit.before {
        Some(before) => before.label(SLOT_LABEL).is_some(),
        None => LABELLED.contains(&commit.resource),
    };
    match commit.after.as_ref().and_then(|after| after.label(SLOT_LABEL)) {
        Some(_) if !may_have_it => Err("an object was given the slot label".into()),
        _ => Ok(()),
    }
}
