//! The Admin service: the leader's view of the fleet, and the changes that it takes.

mod inspect;
mod locate;
mod status;

use shoal_api::{
    Audience, is_namespace,
    v1::{self, admin_server::Admin},
};
use shoal_seams::Instant;
use shoal_sharding::{
    Namespaces,
    handoff::{Refusal, Request as Change},
};
use tonic::{Request, Response, Status};

use self::status::View;
use crate::{authorizer::Authorizer, term::Term};

const READERS: &[Audience] = &[Audience::Admin, Audience::Viewer];
const WRITERS: &[Audience] = &[Audience::Admin];

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Admin for Authorizer {
    async fn get_status(&self, request: Request<v1::GetStatusRequest>) -> Reply<v1::FleetStatus> {
        let term = self.admit(&request, READERS)?;
        Ok(Response::new(View::of(&term.state()).fleet(&term)))
    }

    async fn locate(&self, request: Request<v1::LocateRequest>) -> Reply<v1::Location> {
        let term = self.admit(&request, READERS)?;
        locate::locate(&term.state(), request.get_ref()).map(Response::new)
    }

    async fn inspect(&self, request: Request<v1::Inquiry>) -> Reply<v1::Inspection> {
        let term = self.admit(&request, READERS)?;
        inspect::inspect(&term, request.into_inner()).await.map(Response::new)
    }

    async fn drain(&self, request: Request<v1::WorkerName>) -> Reply<v1::Recorded> {
        let term = self.admit(&request, WRITERS)?;
        record(&term, Change::Drain(request.into_inner().name)).await
    }

    async fn undrain(&self, request: Request<v1::WorkerName>) -> Reply<v1::Recorded> {
        let term = self.admit(&request, WRITERS)?;
        record(&term, Change::Undrain(request.into_inner().name)).await
    }

    async fn split(&self, request: Request<v1::NamespaceName>) -> Reply<v1::Recorded> {
        let term = self.admit(&request, WRITERS)?;
        let name = namespace(request.into_inner().name)?;
        match term.directory.has_namespace(&name).await {
            Ok(true) => record(&term, Change::Split(name)).await,
            Ok(false) => Err(Status::not_found(format!("namespace {name:?} does not exist"))),
            Err(error) => Err(Status::failed_precondition(error.to_string())),
        }
    }

    async fn merge(&self, request: Request<v1::NamespaceName>) -> Reply<v1::Recorded> {
        let (term, name) = (self.admit(&request, WRITERS)?, request.into_inner().name);
        record(&term, Change::Merge(if name == Namespaces::ALL { name } else { namespace(name)? })).await
    }

    async fn retry(&self, request: Request<v1::NamespaceName>) -> Reply<v1::Recorded> {
        let term = self.admit(&request, WRITERS)?;
        record(&term, Change::Retry(namespace(request.into_inner().name)?)).await
    }

    async fn rebalance(&self, request: Request<v1::RebalanceRequest>) -> Reply<v1::Rebalancing> {
        let dry_run = request.get_ref().dry_run;
        let term = self.admit(&request, if dry_run { READERS } else { WRITERS })?;
        let rebalancing = View::of(&term.state()).rebalancing();
        if !dry_run {
            record(&term, Change::Rebalance).await?;
        }
        Ok(Response::new(rebalancing))
    }
}

fn namespace(name: String) -> Result<String, Status> {
    if is_namespace(&name) {
        Ok(name)
    } else {
        Err(Status::invalid_argument(format!("{name:?} is no namespace's name")))
    }
}

/// Returns once the stored plan shows `change`.
async fn record(term: &Term, change: Change) -> Reply<v1::Recorded> {
    let (mut turns, replacements) = (term.turns.subscribe(), term.state().replacements);
    tracing::info!(?change, "an administrator asks for a change");
    term.state().leader.request(change, Instant::now()).map_err(|refusal| match refusal {
        Refusal::NoSuchWorker(_) => Status::not_found(refusal.to_string()),
        _ => Status::failed_precondition(refusal.to_string()),
    })?;
    term.news.notify_one();
    let stored = tokio::time::timeout(term.timers.silence(), turns.wait_for(|()| !term.state().leader.has_requests()));
    if stored.await.is_ok() && term.state().replacements == replacements {
        Ok(Response::new(v1::Recorded {}))
    } else {
        Err(Status::unavailable("the plan could not be stored in time, though it still may be"))
    }
}
