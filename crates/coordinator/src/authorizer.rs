//! Mutual TLS under the current term's CA, and who may call what.

use std::{io, sync::Arc};

use shoal_api::Audience;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::{Request, Status};

use crate::term::Term;

/// Leads a call to the current term, if the caller's certificate allows it.
#[derive(Clone)]
pub(crate) struct Authorizer(pub watch::Receiver<Option<Arc<Term>>>);

impl Authorizer {
    pub fn admit<T>(&self, request: &Request<T>, allowed: &[Audience]) -> Result<Arc<Term>, Status> {
        let term = self.0.borrow().clone().ok_or_else(|| Status::unavailable("this coordinator no longer leads"))?;
        let tls = term.state().tls.clone();
        // A connection can outlive its certificate, and the CA.
        let audience = request.peer_certs().and_then(|chain| tls.audience(chain.first()?));
        match audience {
            Some(audience) if allowed.contains(&audience) => Ok(term),
            Some(audience) => {
                Err(Status::permission_denied(format!("the {} certificate does not allow this", audience.name())))
            }
            None => Err(Status::unauthenticated("the certificate is no longer valid: read its Secret again")),
        }
    }

    pub async fn handshake<C: AsyncRead + AsyncWrite + Unpin>(mut self, stream: C) -> io::Result<TlsStream<C>> {
        // Workers can find a new leader a moment before it has its certificate.
        let term = self.0.wait_for(Option::is_some).await.ok().and_then(|term| term.clone());
        let config = term.ok_or(io::ErrorKind::ConnectionRefused)?.state().tls.server.clone();
        TlsAcceptor::from(config).accept(stream).await
    }
}
