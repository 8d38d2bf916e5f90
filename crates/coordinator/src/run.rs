//! A coordinator's life: it stands for election, and while it leads it runs the tasks of a term.

use std::{
    convert::Infallible,
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures::Stream;
use tokio::{net::TcpListener, sync::watch, time::timeout};
use tonic::transport::server::TcpIncoming;

use crate::{
    config::{Coordinator, LEADING},
    election::{Election, Leadership},
    error::Error,
    fence, manager_lease, metrics, namespaces,
    pki::{Certificates, Pki},
    planning,
    server::{self, Connection},
    store::PlanStore,
    term::Term,
    versions,
};

impl Coordinator {
    /// Stands for election and leads, again and again, until `shutdown`. It then releases its Lease.
    pub async fn run(&self, listener: TcpListener, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        self.run_on(TcpIncoming::from(listener).with_nodelay(Some(true)), shutdown).await
    }

    /// The same, for connections of any kind.
    pub async fn run_on(
        &self,
        incoming: impl Stream<Item = io::Result<impl Connection>>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        metrics::clear();
        let (current, terms) = watch::channel(None);
        let (mut election, mut pki) = (Election::new(self), Pki::new(self));
        let candidacy = async {
            loop {
                let leadership = tokio::select! {
                    leadership = election.campaign() => leadership?,
                    never = pki.follow() => match never {},
                };
                tracing::info!("leading the fleet");
                metrics::LEADER.set(1);
                pki.drop_if_superseded(&leadership.lease);
                let admits_workers = AtomicBool::new(false);
                let can_serve = || {
                    admits_workers.load(Ordering::Relaxed)
                        || current.borrow().as_ref().is_some_and(|term: &Arc<Term>| !term.state().sessions.is_empty())
                };
                let renewed = || current.borrow().iter().for_each(|term| term.announce_renewal());
                tokio::select! {
                    Err(error) = self.lead(&leadership, &mut pki, &admits_workers, &current) => {
                        return Err::<Infallible, _>(error);
                    }
                    never = manager_lease::stand_down_unless(self, can_serve) => match never {},
                    () = election.keep(&leadership, renewed) => tracing::warn!("lost the coordinator Lease"),
                }
                self.health.set(LEADING, Ok(()));
                end_term(&current);
            }
        };
        let result = tokio::select! {
            Err(error) = candidacy => Err(error),
            error = server::serve(incoming, terms) => Err(error),
            () = pin!(shutdown) => Ok(()),
        };
        // First, so that workers do not come straight back to this process.
        election.resign().await;
        end_term(&current);
        result
    }

    async fn lead(
        &self,
        leadership: &Leadership,
        pki: &mut Pki<'_>,
        admits_workers: &AtomicBool,
        current: &watch::Sender<Option<Arc<Term>>>,
    ) -> Result<Infallible, Error> {
        let mut store = PlanStore::new(self);
        // The plan goes first: if it is a newer release's, so are the certificates.
        let plan = store.take_up(leadership.first_ever).await?;
        // A policy that is slow to read is heeded once it has been read.
        let read_fence = async {
            if self.directory.is_shadow() {
                return None;
            }
            timeout(self.timers.heartbeat(), self.directory.fence().read()).await.ok()?.ok()
        };
        let (certificates, fence) = tokio::join!(pki.establish(), read_fence);
        let note = |Certificates { tls, lockout, is_stuck }| {
            metrics::CERTIFICATES_STUCK.set(is_stuck.into());
            admits_workers.store(lockout.is_none(), Ordering::Relaxed);
            self.health.set(LEADING, lockout.map_or(Ok(()), Err));
            tls
        };
        let term = Arc::new(Term::new(self, plan, store.orders().clone(), note(certificates?)));
        // Also with the timer: an earlier leader's policy may bar the epochs that this one would give out.
        fence.iter().for_each(|stored| term.state().leader.fence_stored(&stored.fence));
        if leadership.was_abandoned {
            term.state().leader.expect_deaths(leadership.at.elapsed());
        }
        current.send_replace(Some(term.clone()));
        tokio::select! {
            result = planning::run(&term, &mut store) => result,
            result = pki.rotate(|certificates| term.set_tls(note(certificates))) => result,
            never = manager_lease::keep(self, &term) => Ok(never),
            never = fence::keep(self, &term) => Ok(never),
            never = versions::follow(self, &term) => Ok(never),
            never = namespaces::prune(&self.directory, &term) => Ok(never),
        }
    }
}

fn end_term(current: &watch::Sender<Option<Arc<Term>>>) {
    if let Some(term) = current.send_replace(None) {
        term.end();
    }
    metrics::clear();
}
