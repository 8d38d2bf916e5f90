//! A coordinator's life: it stands for election, and while it leads it runs the tasks of a term.

use std::{convert::Infallible, io, pin::pin, sync::Arc};

use futures::Stream;
use tokio::{net::TcpListener, sync::watch};
use tonic::transport::server::TcpIncoming;

use crate::{
    config::Coordinator,
    election::Election,
    error::Error,
    fence, manager_lease, metrics, namespaces,
    pki::Pki,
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
        let mut election = Election::new(self);
        let candidacy = async {
            loop {
                let leadership = election.campaign().await?;
                tracing::info!("leading the fleet");
                metrics::LEADER.set(1);
                tokio::select! {
                    Err(error) = self.lead(leadership.first_ever, &current) => return Err::<Infallible, _>(error),
                    () = election.keep(leadership) => tracing::warn!("lost the coordinator Lease"),
                }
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

    async fn lead(&self, first_ever: bool, current: &watch::Sender<Option<Arc<Term>>>) -> Result<Infallible, Error> {
        let (mut store, mut pki) = (PlanStore::new(self), Pki::new(self));
        // The plan goes first: if it is a newer release's, so are the certificates.
        let plan = store.take_up(first_ever).await?;
        let tls = pki.establish().await?;
        let fence = if self.directory.is_shadow() { None } else { self.directory.fence().read().await.ok() };
        let term = Arc::new(Term::new(self, plan, store.orders().clone(), tls));
        // Also with the timer: an earlier leader's policy may bar the epochs that this one would give out.
        fence.iter().for_each(|stored| term.state().leader.fence_stored(&stored.fence));
        current.send_replace(Some(term.clone()));
        tokio::select! {
            result = planning::run(&term, &mut store) => result,
            result = pki.rotate(|tls| term.set_tls(tls)) => result,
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
