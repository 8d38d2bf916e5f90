//! The worker's one stream to the leading coordinator, opened again whenever it ends.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{Fuse, FusedFuture},
};
use shoal_api::{
    Audience, ClusterError, DialError, LeaderAddress, Malformed,
    v1::{self, coordinator_message, fleet_client::FleetClient, worker_message::Body},
};
use shoal_seams::Instant;
use shoal_sharding::handoff::{Contact, Grant, Profile, Report, Working};
use tokio::{
    sync::{Notify, mpsc, watch},
    time::{sleep, sleep_until, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::{Error, Worker, driver::Driver, inquiry, load::LoadReporter};

/// Several tries fit in the quarter second for which a coordinator forgives a closed stream.
const FIRST_RETRY: Duration = Duration::from_millis(25);

/// A worker that has just started tries this often, so that those which start with their coordinator join it together.
const EAGER_RETRY: Duration = Duration::from_millis(100);

/// A coordinator that is this many messages behind is not reading.
const OUTBOX: usize = 64;

/// Counting has a cost, and the planner wants no more. While a split waits for a count, one goes with each heartbeat.
const HEARTBEATS_PER_LOAD: u32 = 5;

#[derive(Debug, thiserror::Error)]
enum Disconnect {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("{}", .0.message())]
    Status(#[from] Status),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("the coordinator closed the stream")]
    Closed,
    #[error("the coordinator is not reading")]
    Stuck,
    #[error("another coordinator leads")]
    Succeeded,
}

pub(crate) struct Link<'a> {
    worker: &'a Worker,
    driver: &'a Arc<Driver>,
    profile: Profile,
    fenced_resources: Vec<String>,
    /// Whether a coordinator has answered on the present stream.
    answered: watch::Sender<bool>,
    /// It has sent something.
    heard: Notify,
}

impl<'a> Link<'a> {
    pub fn new(worker: &'a Worker, driver: &'a Arc<Driver>, profile: Profile, fenced_resources: Vec<String>) -> Self {
        Self { worker, driver, profile, fenced_resources, answered: watch::Sender::new(false), heard: Notify::new() }
    }

    /// Returns once a coordinator is listening.
    pub async fn reached(&self) {
        self.answered.subscribe().wait_for(|answered| *answered).await.ok();
    }

    /// Returns when the coordinator bids farewell, or keeps refusing a worker that it never admitted.
    pub async fn run(&self) -> Result<(), Error> {
        let (timers, started) = (self.worker.timers, Instant::now());
        let (mut pause, mut logged) = (FIRST_RETRY, String::new());
        let (mut ever_admitted, mut refused_since) = (false, None);
        loop {
            let Err(cause) = self.serve_leader().await else { return Ok(()) };
            if self.answered.send_replace(false) {
                (ever_admitted, pause, logged) = (true, FIRST_RETRY, String::new());
            }
            if matches!(cause, Disconnect::Succeeded) {
                pause = FIRST_RETRY;
            }
            let is_unfit = matches!(&cause, Disconnect::Status(status) if status.code() == Code::FailedPrecondition);
            self.driver.is_refused.send_replace(is_unfit);
            let message = cause.to_string();
            let refusal = [Code::AlreadyExists, Code::FailedPrecondition, Code::InvalidArgument];
            if matches!(&cause, Disconnect::Status(status) if refusal.contains(&status.code())) {
                self.worker.health.set("membership", Err(message.clone()));
                // By then a dead namesake has been found out.
                if !ever_admitted && refused_since.get_or_insert_with(Instant::now).elapsed() > timers.permit() {
                    return Err(Error::Refused(message));
                }
            }
            if message != logged {
                tracing::info!(cause = ?message, "waiting for a coordinator");
                logged = message;
            }
            sleep(pause.mul_f64(0.5 + shoal_seams::rng().f64() / 2.0)).await;
            let is_eager = !ever_admitted && started.elapsed() < timers.silence();
            pause = (pause * 2).min(if is_eager { EAGER_RETRY } else { timers.leader_poll() });
        }
    }

    async fn serve_leader(&self) -> Result<(), Disconnect> {
        let leader = self.worker.directory.leader().await?;
        tokio::select! {
            biased;
            result = self.converse(&leader) => result,
            () = self.await_successor(&leader) => Err(Disconnect::Succeeded),
        }
    }

    /// A leader whose host has died closes no connection, and refuses none. So the Lease is read while it is silent.
    async fn await_successor(&self, leader: &LeaderAddress) {
        let timers = self.worker.timers;
        let mut wait = timers.leader_poll();
        loop {
            if timeout(wait, self.heard.notified()).await.is_ok() {
                wait = timers.heartbeat() * 2;
                continue;
            }
            wait = match self.worker.directory.leader().await {
                Ok(holder) if holder != *leader => return,
                Err(DialError::Cluster(_)) => timers.period(),
                Ok(_) | Err(_) => timers.leader_poll(),
            };
        }
    }

    async fn converse(&self, leader: &LeaderAddress) -> Result<(), Disconnect> {
        let channel = self.worker.directory.dial_leader(leader, Audience::Worker).await?;
        let (outbox, messages) = mpsc::channel(OUTBOX);
        let send = |body| outbox.try_send(v1::WorkerMessage { body: Some(body) }).map_err(|_| Disconnect::Stuck);
        let mut greeted = self.hello();
        send(Body::Hello(greeted.clone()))?;
        let mut inbox = FleetClient::new(channel).join(ReceiverStream::new(messages)).await?.into_inner();

        let heartbeat = self.worker.timers.heartbeat();
        let (mut sent, mut report_due, mut load_due) = (Report::default(), Instant::now(), Instant::now());
        let (mut loads, mut announced) = (LoadReporter::default(), Working::default());
        let (mut contact, mut ping) = (Contact::new(self.worker.timers), pin!(Fuse::terminated()));
        loop {
            let engine = self.driver.engine();
            let (mut status, mut working) = (engine.status(), engine.monitor().suspects.working());
            let (hello, mut report, now) = (self.hello(), self.driver.report(), Instant::now());
            report.cut_off |= contact.is_cut_off();
            if hello != greeted && !outbox.is_closed() {
                send(Body::Revised(hello.clone()))?;
                (greeted, report_due) = (hello, now);
            }
            sent.sequence = report.sequence;
            if report != sent || report_due <= now {
                // A closed outbox is explained by the inbox, which has the coordinator's reason.
                if !outbox.is_closed() {
                    send(Body::Report(report.clone().into()))?;
                    if report.serving != sent.serving || load_due <= now {
                        let (revision, arrangement) = self.driver.ask(|follower| follower.arrangement());
                        send(Body::Load(loads.take(&self.driver.engine(), revision, &arrangement.layout)))?;
                        load_due =
                            now + heartbeat * if arrangement.relabelling.is_empty() { HEARTBEATS_PER_LOAD } else { 1 };
                    }
                }
                (sent, report_due) = (report, now + heartbeat);
            }
            // Reports must always find room.
            if *working.borrow() != announced && outbox.capacity() >= OUTBOX / 2 {
                announced.clone_from(&working.borrow());
                send(Body::Working(announced.clone().into())).ok();
            }
            tokio::select! {
                message = inbox.message().inspect(|_| self.heard.notify_waiters()) => match message?.ok_or(Disconnect::Closed)?.body {
                    Some(coordinator_message::Body::Grant(grant)) => self.follow(grant.try_into()?),
                    Some(coordinator_message::Body::Recheck(_)) => self.driver.recheck.notify_one(),
                    Some(coordinator_message::Body::Renewed(_)) => {
                        contact.leader_renewed(Instant::now());
                        if ping.is_terminated() {
                            ping.set(self.ping().fuse());
                        }
                    }
                    Some(coordinator_message::Body::Farewell(_)) => return Ok(()),
                    Some(coordinator_message::Body::Noted(serial)) => engine.monitor().suspects.noted(serial),
                    Some(coordinator_message::Body::Question(_)) if outbox.capacity() < OUTBOX / 2 => {}
                    Some(coordinator_message::Body::Question(question)) => {
                        send(Body::Answer(inquiry::answer(&self.driver.engine(), question))).ok();
                    }
                    None => {}
                },
                () = &mut ping => contact.answered(),
                Ok(()) = status.changed() => {}
                Ok(()) = working.changed() => {}
                () = self.driver.changed.notified() => {}
                () = sleep_until(report_due) => {}
            }
        }
    }

    /// Returns once the API server answers, if only with an error.
    async fn ping(&self) {
        while let Err(ClusterError::Unavailable(..)) = self.worker.directory.coordinator_lease().read().await {
            sleep(self.worker.timers.leader_poll()).await;
        }
    }

    fn hello(&self) -> v1::Hello {
        let controllers = self.worker.controllers.borrow().clone();
        v1::Hello {
            protocol: self.worker.directory.protocol(),
            flags: self.worker.flags.clone().into_iter().collect(),
            fenced_resources: self.fenced_resources.clone(),
            held_back: self.driver.held_back().unwrap_or_default(),
            ..controllers.hello(&self.profile)
        }
    }

    fn follow(&self, grant: Grant) {
        if !self.answered.send_replace(true) {
            self.worker.health.set("membership", Ok(()));
            self.driver.is_refused.send_replace(false);
        }
        self.driver.step(|follower| follower.follow(grant));
    }
}
