//! The loop that turns workers' reports into stored plans.

use std::convert::Infallible;

use shoal_api::v1::{self, coordinator_message::Body};
use shoal_seams::Instant;
use shoal_sharding::{Isolation, Orders, Plan, handoff::Leader};
use tokio::time::timeout_at;

use crate::{
    error::Error,
    metrics,
    session::Session,
    store::{PlanStore, Verification},
    term::{State, Term},
};

/// Stores each plan that the leader proposes, and only then tells the workers.
pub(crate) async fn run(term: &Term, store: &mut PlanStore<'_>) -> Result<Infallible, Error> {
    let mut verify_at = Instant::now() + term.timers.period();
    let mut handoffs = metrics::Handoffs::default();
    loop {
        let proposal = term.state().leader.propose(Instant::now());
        let doubtful = match proposal {
            Some(plan) if store.write(&plan).await => {
                adopt(term, plan);
                // The next plan may follow at once, and a handoff is timed from this one.
                metrics::publish(&term.state(), &mut handoffs, Instant::now());
                continue;
            }
            doubtful => doubtful,
        };
        if doubtful.is_some() || verify_at <= Instant::now() {
            let retry = doubtful.is_some();
            verify(term, store, doubtful).await?;
            follow(term, store.orders());
            verify_at = Instant::now() + term.timers.period();
            if retry {
                continue;
            }
        }
        term.turns.send_replace(());
        let wake = {
            let (state, now) = (term.state(), Instant::now());
            metrics::publish(&state, &mut handoffs, now);
            metrics::publish_orders(&state.orders, term.standby);
            state.leader.next_turn(now).min(verify_at)
        };
        timeout_at(wake, term.news.notified()).await.ok();
    }
}

/// Returns once the leader's plan is known to be the stored one.
async fn verify(term: &Term, store: &mut PlanStore<'_>, proposal: Option<Plan>) -> Result<(), Error> {
    let known = term.state().leader.plan().clone();
    loop {
        match (store.verify(&known, proposal.as_ref()).await?, &proposal) {
            (Verification::Proposal, Some(proposal)) => adopt(term, proposal.clone()),
            // The write was refused, and the next would be too if it followed at once.
            (Verification::Unchanged, Some(_)) => tokio::time::sleep(term.timers.heartbeat()).await,
            (Verification::Touched, _) | (Verification::Unchanged | Verification::Proposal, None) => {}
            (Verification::Replaced(plan), _) => {
                let mut state = term.state();
                state.leader = Leader::new(*plan, term.timers, Instant::now()).with_policy(term.policy.clone());
                state.replacements += 1;
                term.epoch_ended.notify_one();
                state.sessions.values().for_each(Session::close);
            }
            (Verification::Unknown, _) => {
                tokio::time::sleep(term.timers.period()).await;
                term.state().leader.disturbed(Instant::now());
                continue;
            }
        }
        return Ok(());
    }
}

fn adopt(term: &Term, plan: Plan) {
    let State { leader, sessions, .. } = &mut *term.state();
    log_changes(leader.plan(), &plan);
    if !leader.plan().fence().covers(&plan.fence()) {
        term.epoch_ended.notify_one();
    }
    leader.stored(plan, Instant::now());
    sessions.values_mut().for_each(|session| session.update(leader));
}

fn follow(term: &Term, orders: &Orders) {
    let mut state = term.state();
    if state.orders != *orders {
        tracing::info!(lease = ?orders.lease, paused = ?orders.paused, "following new orders");
        state.orders.clone_from(orders);
        state.sessions.values().for_each(|session| session.send(Body::Recheck(v1::Recheck {})));
        term.lease_wanted.notify_one();
    }
}

fn log_changes(before: &Plan, after: &Plan) {
    metrics::MOVES.inc_by((after.moving() - before.moving()).len() as u64);
    if let Some(version) = after.kubernetes().filter(|version| before.kubernetes() != Some(*version)) {
        tracing::info!(%version, "the API servers' oldest version is in the plan");
    }
    for namespace in before.layout().split().differences(after.layout().split()).names() {
        tracing::info!(namespace, split = after.layout().is_split(namespace), "the layout has changed");
    }
    for namespace in before.quarantine().isolated().differences(&after.quarantine().isolated()).names() {
        match after.quarantine().isolations().get(namespace).filter(|isolation| !isolation.retrying) {
            Some(Isolation { worker, stalled_controller, .. }) => {
                tracing::error!(
                    namespace,
                    ?worker,
                    ?stalled_controller,
                    "isolating a namespace that has killed or stalled its worker"
                );
            }
            None => tracing::info!(namespace, "retrying an isolated namespace"),
        }
    }
    for (epoch, member) in before.members().iter().filter(|(epoch, _)| !after.members().contains_key(epoch)) {
        match (before.shards_of(*epoch) & after.waiting()).len() {
            0 => tracing::info!(worker = ?member.name, %epoch, "a worker left"),
            shards => {
                tracing::warn!(worker = ?member.name, %epoch, shards, "a worker failed: its shards wait until it can no longer write");
                metrics::REVOCATIONS.inc();
            }
        }
    }
    for (epoch, member) in after.members().iter().filter(|(epoch, _)| !before.members().contains_key(epoch)) {
        tracing::info!(worker = ?member.name, %epoch, "a worker joined");
    }
}
