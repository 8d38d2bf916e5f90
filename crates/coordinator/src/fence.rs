//! Keeps the admission fence as tight as the plan, and tells the leader once it is in force.
//!
//! Whatever goes wrong here only costs time: a shard that the fence does not free waits out the timer.

use std::{convert::Infallible, time::Duration};

use shoal_api::{ClusterError, FenceHandle};
use shoal_seams::Instant;
use shoal_sharding::{Fence, Timers};
use tokio::time::{sleep, sleep_until, timeout};

use crate::{
    config::{Coordinator, Fencing},
    metrics,
    term::Term,
};

/// An API server takes up edited policies once a second.
const PROBE_INTERVAL: Duration = Duration::from_millis(25);

/// A coordinator that lacks the rights asks this many times less often, to spare the audit log.
const CHECKS_PER_REFUSAL: u32 = 12;

#[derive(Debug, thiserror::Error)]
enum FenceError {
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error("the API server does not enforce policy {0}: enable its ValidatingAdmissionPolicy admission plugin")]
    Ignored(String),
    #[error("under any admission policy, API server {0} can give a false 404 in a new namespace: upgrade it")]
    UnfitServer(String),
    #[error("another epoch has ended")]
    Outdated,
}

pub(crate) async fn keep(coordinator: &Coordinator, term: &Term) -> Infallible {
    if coordinator.directory.is_shadow() {
        term.state().fence_lack = Some("a shadow needs no policy".into());
        return std::future::pending().await;
    }
    let policy = coordinator.directory.fence();
    let Fencing::Admission { margin } = coordinator.fencing else {
        publish(term, Some("the coordinator has --fence=timer".into()));
        return heed(policy, term).await;
    };
    metrics::FENCE_WANTED.set(1);
    let mut keeper = FenceKeeper { policy, term, margin, enforced: None, is_server_fit: false };
    loop {
        let turn = keeper.turn().await;
        let pause = match &turn {
            Ok(()) => term.timers.silence(),
            Err(FenceError::Outdated) => continue,
            Err(FenceError::Cluster(ClusterError::Conflict(_))) => PROBE_INTERVAL,
            Err(FenceError::Cluster(ClusterError::Unavailable(..) | ClusterError::Failed(..))) => {
                term.timers.heartbeat()
            }
            Err(_) => term.timers.silence() * CHECKS_PER_REFUSAL,
        };
        if !matches!(turn, Err(FenceError::Cluster(ClusterError::Conflict(_)))) {
            publish(term, turn.err().map(|trouble| trouble.to_string()));
        }
        timeout(pause, term.epoch_ended.notified()).await.ok();
    }
}

/// A policy that an earlier leader left may bar the epochs that this one gives out.
async fn heed(policy: FenceHandle<'_>, term: &Term) -> Infallible {
    loop {
        match policy.read().await {
            Ok(stored) => term.state().leader.fence_stored(&stored.fence),
            Err(error) => tracing::debug!(%error, "cannot tell whether there is a policy"),
        }
        sleep(term.timers.patience()).await;
    }
}

fn publish(term: &Term, lack: Option<String>) {
    let mut state = term.state();
    match &lack {
        _ if lack == state.fence_lack => {}
        Some(cause) => tracing::warn!(?cause, "no admission fence: a failed worker's shards will wait out the timer"),
        None => tracing::info!("the admission fence is in force"),
    }
    metrics::FENCE.set(lack.is_none().into());
    state.fence_lack = lack;
}

struct FenceKeeper<'a> {
    policy: FenceHandle<'a>,
    term: &'a Term,
    margin: Duration,
    /// What was last confirmed, unless the policy has been written since.
    enforced: Option<Fence>,
    /// Servers are upgraded and not downgraded, so one good answer holds for the term.
    is_server_fit: bool,
}

impl FenceKeeper<'_> {
    async fn turn(&mut self) -> Result<(), FenceError> {
        let stored = self.policy.read().await?;
        let needed = {
            let mut state = self.term.state();
            let asked = state.sessions.values().flat_map(|session| &session.hello.fenced_resources);
            self.policy.cover(asked.map(String::as_str).chain(stored.custom_resources()));
            state.leader.fence_stored(&stored.fence);
            state.leader.plan().fence()
        };
        self.check_server().await?;
        // A join changes nothing that the policy admits, and an edit for it could only delay the next.
        let fence = if stored.fence.covers(&needed) { stored.fence.clone() } else { stored.fence.tightened(&needed) };
        let enforced = self.enforced.take();
        let edited = self.policy.write(&stored, &fence).await?;
        metrics::FENCE_WRITES.inc_by(edited.into());
        if edited {
            metrics::fenced_after(self.confirm(&fence).await?);
        } else if enforced.as_ref() != Some(&fence) {
            // A new leader's check of the policy that it found must not hold up its first revocation.
            tokio::select! {
                confirmed = self.confirm(&fence) => confirmed?,
                () = self.term.epoch_ended.notified() => return Err(FenceError::Outdated),
            };
        }
        self.term.state().leader.fence_enforced(&fence);
        self.term.news.notify_one();
        self.enforced = Some(fence);
        Ok(())
    }

    /// Fails, and leaves no policy in force, on a server where one would refuse other clients.
    async fn check_server(&mut self) -> Result<(), FenceError> {
        if !self.is_server_fit
            && let Some(version) = self.policy.unfit_server().await?
        {
            let trouble = FenceError::UnfitServer(version);
            publish(self.term, Some(trouble.to_string()));
            // An earlier leader may just have freed shards by the fence, whose former owners nothing else stops yet.
            let timer = self.term.state().leader.plan().longest_timer().unwrap_or_default();
            sleep(Timers::outlasting(timer.max(self.term.timers.permit()))).await;
            self.policy.suspend().await?;
            return Err(trouble);
        }
        self.is_server_fit = true;
        Ok(())
    }

    /// Returns how long that took.
    async fn confirm(&self, fence: &Fence) -> Result<Duration, FenceError> {
        let written = Instant::now();
        while !self.policy.is_enforced(fence).await? {
            if written.elapsed() > self.term.timers.permit() {
                return Err(FenceError::Ignored(self.policy.name()));
            }
            sleep(PROBE_INTERVAL.max(written.elapsed() / 20)).await;
        }
        sleep_until(written + self.margin).await;
        Ok(written.elapsed())
    }
}
