//! The Fleet service: one stream for each worker. Whatever goes wrong on a stream ends only that stream.

use std::sync::Arc;

use shoal_api::{
    Audience, PROTOCOL, SHADOW_PROTOCOL,
    v1::{self, coordinator_message, fleet_server::Fleet, worker_message},
};
use shoal_seams::Instant;
use shoal_sharding::handoff::{Condition, Profile, Report, Working};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

use crate::{
    authorizer::Authorizer,
    session::{OUTBOX, Outbox, Session},
    term::Term,
};

#[tonic::async_trait]
impl Fleet for Authorizer {
    type JoinStream = ReceiverStream<Result<v1::CoordinatorMessage, Status>>;

    async fn join(&self, request: Request<Streaming<v1::WorkerMessage>>) -> Result<Response<Self::JoinStream>, Status> {
        let term = self.admit(&request, &[Audience::Worker])?;
        let mut inbox = request.into_inner();
        let first = timeout(term.timers.silence(), inbox.message()).await.unwrap_or(Ok(None))?;
        let Some(worker_message::Body::Hello(hello)) = first.and_then(|message| message.body) else {
            return Err(Status::invalid_argument("a stream must open with a Hello"));
        };
        check_protocol(hello.protocol, term.directory.protocol()).map_err(Status::failed_precondition)?;
        let profile = hello.profile()?;
        let room = term.state().leader.plan().has_room_for(&profile);
        room.map_err(|full| Status::failed_precondition(full.to_string()))?;
        let (outbox, messages) = mpsc::channel(OUTBOX);
        let closed = term.ended.child_token();
        let mut stream = Stream { term: term.clone(), profile: profile.clone(), outbox: outbox.clone() };
        let session = Session::new(hello, profile, outbox, closed.clone());
        if let Some(replaced) = term.state().sessions.insert(session.profile.instance, session) {
            replaced.close();
        }
        tokio::spawn(async move {
            let end = closed.run_until_cancelled(stream.listen(inbox)).await;
            stream.finish(end.and_then(Result::err));
        });
        Ok(Response::new(ReceiverStream::new(messages)))
    }
}

fn check_protocol(theirs: u32, ours: u32) -> Result<(), String> {
    match (theirs, ours) {
        _ if theirs == ours => Ok(()),
        (SHADOW_PROTOCOL, PROTOCOL) | (PROTOCOL, SHADOW_PROTOCOL) => {
            Err("only one of the worker and the coordinator has --shadow: give a shadow a --namespace of its own"
                .into())
        }
        _ => Err(format!(
            "the worker speaks protocol {theirs}, and the coordinator {ours}: run adjacent releases of shoal"
        )),
    }
}

/// The reading side of a session.
struct Stream {
    term: Arc<Term>,
    profile: Profile,
    outbox: Outbox,
}

impl Stream {
    async fn listen(&mut self, mut inbox: Streaming<v1::WorkerMessage>) -> Result<(), Status> {
        while let Some(message) = inbox.message().await? {
            match message.body {
                Some(worker_message::Body::Report(report)) => self.hear(report.try_into()?)?,
                Some(worker_message::Body::Load(load)) => self.count(load),
                Some(worker_message::Body::Revised(hello)) => self.revise(hello)?,
                Some(worker_message::Body::Answer(answer)) => self.pass_on(answer),
                Some(worker_message::Body::Working(working)) => self.note(working.into()),
                Some(worker_message::Body::Hello(_)) => return Err(Status::invalid_argument("a second Hello")),
                None => {}
            }
        }
        Ok(())
    }

    fn hear(&self, report: Report) -> Result<(), Status> {
        let (state, now, condition) = (&mut *self.term.state(), Instant::now(), report.condition);
        let before = state.leader.report(self.profile.instance, now).map(|report| report.condition);
        let news = state.leader.hear(&self.profile, report, now);
        if news.map_err(|taken| Status::already_exists(taken.to_string()))? {
            self.term.news.notify_one();
        }
        if before != Some(condition) && matches!(condition, Condition::Paused | Condition::Standby) {
            self.term.lease_wanted.notify_one();
        }
        if let Some(session) = state.sessions.get_mut(&self.profile.instance) {
            session.update(&state.leader);
        }
        Ok(())
    }

    /// The leader learns of new offers with the next report.
    fn revise(&mut self, hello: v1::Hello) -> Result<(), Status> {
        let profile = hello.profile()?;
        if profile != (Profile { offers: profile.offers, ..self.profile.clone() }) {
            return Err(Status::invalid_argument("a revised Hello describes another worker"));
        }
        self.profile.offers = profile.offers;
        let mut state = self.term.state();
        if let Some(session) = state.sessions.get_mut(&profile.instance).filter(|it| it.has(&self.outbox)) {
            (session.hello, session.profile) = (hello, profile);
        }
        Ok(())
    }

    fn count(&self, mut load: v1::Load) {
        let mut state = self.term.state();
        if let Some(session) = state.sessions.get_mut(&self.profile.instance) {
            session.residents = std::mem::take(&mut load.residents).into_iter().collect();
        }
        state.leader.count(self.profile.instance, load.into());
        self.term.news.notify_one();
    }

    fn note(&self, Working { serial, namespaces }: Working) {
        let mut state = self.term.state();
        state.leader.working(self.profile.instance, namespaces);
        if let Some(session) = state.sessions.get(&self.profile.instance) {
            session.offer(coordinator_message::Body::Noted(serial));
        }
    }

    fn pass_on(&self, answer: v1::Answer) {
        if let Some(session) = self.term.state().sessions.get_mut(&self.profile.instance) {
            session.answered(answer);
        }
    }

    fn finish(&self, error: Option<Status>) {
        // A connection that drops has no code, and shows in what becomes of the worker.
        if let Some(error) = error.filter(|error| error.code() != Code::Unknown) {
            tracing::info!(worker = ?self.profile.name, cause = ?error.message(), "ending a worker's stream");
            self.outbox.try_send(Err(error)).ok();
        }
        let (mut state, instance) = (self.term.state(), self.profile.instance);
        if state.sessions.get(&instance).is_some_and(|session| session.has(&self.outbox)) {
            state.sessions.remove(&instance);
            state.leader.closed(instance, Instant::now());
            self.term.news.notify_one();
        }
    }
}
