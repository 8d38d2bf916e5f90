use std::io;

use hyper_util::rt::TokioIo;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::Value;
use shoal_api::{Connector, DialError};
use tokio_rustls::TlsAcceptor;

use super::*;
use crate::{
    election::Election,
    testing::{CALL_TIMEOUT, Cluster, Fault},
};

/// Longer than either a leader or a worker waits when it has a copy, and within a call's time.
const SLOW: Fault = Fault::Delay(CALL_TIMEOUT.checked_div(2).unwrap());

/// Waits out any leader, and begins a term.
async fn take_over(pki: &mut Pki<'_>) -> Certificates {
    pki.drop_if_superseded(&Election::new(pki.coordinator).campaign().await.unwrap().lease);
    pki.establish().await.unwrap()
}

async fn standby(coordinator: &Coordinator) -> Pki<'_> {
    let mut pki = Pki::new(coordinator);
    timeout(Duration::from_secs(1), pki.follow()).await.unwrap_err();
    pki
}

async fn revoke(cluster: &Cluster, leader: &mut Pki<'_>) -> Certificates {
    let path = "/api/v1/namespaces/kube-system/secrets/shoal-ca";
    cluster.server.send(http::Method::DELETE, path, Value::Null).unwrap();
    leader.check().await.unwrap()
}

fn admits(certificates: &Certificates, client: &Credentials) -> bool {
    certificates.tls.audience(&CertificateDer::from_pem_slice(client.certificate.as_bytes()).unwrap()).is_some()
}

#[tokio::test(start_paused = true)]
async fn a_standby_never_serves_a_copy_that_has_been_revoked() {
    for fault in [Fault::Fail, SLOW] {
        let cluster = Cluster::default();
        let [first, second] = ["first", "second"].map(|name| cluster.coordinator(name));
        let mut leader = Pki::new(&first);
        take_over(&mut leader).await;
        let (revoked, mut heir) = (first.directory.credentials(Audience::Admin).await.unwrap(), standby(&second).await);
        revoke(&cluster, &mut leader).await;
        let current = first.directory.credentials(Audience::Admin).await.unwrap();

        cluster.inject("/secrets/", fault);
        let served = take_over(&mut heir).await;
        assert!(!admits(&served, &revoked), "{fault:?}");
        assert_eq!(admits(&served, &current), matches!(fault, Fault::Delay(_)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_sound_copy_is_served_even_after_a_leader_that_had_none() {
    let cluster = Cluster::default();
    let [first, blind, third] = ["first", "blind", "third"].map(|name| cluster.coordinator(name));
    take_over(&mut Pki::new(&first)).await;
    let (worker, mut heir) = (first.directory.credentials(Audience::Worker).await.unwrap(), standby(&third).await);

    cluster.inject("/secrets/", Fault::Fail);
    assert!(!admits(&take_over(&mut Pki::new(&blind)).await, &worker));
    assert!(admits(&take_over(&mut heir).await, &worker));
}

#[tokio::test(start_paused = true)]
async fn a_fingerprint_that_cannot_be_recorded_holds_up_no_revocation_and_is_recorded_later() {
    let cluster = Cluster::default();
    let first = cluster.coordinator("first");
    let mut leader = Pki::new(&first);
    take_over(&mut leader).await;
    let revoked = first.directory.credentials(Audience::Admin).await.unwrap();

    cluster.inject("/leases/", Fault::Fail);
    let served = revoke(&cluster, &mut leader).await;
    assert!(served.is_stuck && !admits(&served, &revoked));
    cluster.heal();
    assert!(!leader.check().await.unwrap().is_stuck);
    let lease = first.directory.coordinator_lease().read().await.unwrap().unwrap();
    assert_eq!(lease.ca(), Some(leader.authority.unwrap().fingerprint.as_str()));
}

/// The directory of a worker whose connections end at a server with these certificates.
fn calling(worker: &Directory, Certificates { tls, .. }: Certificates) -> Directory {
    worker.clone().with_connector(Connector::new(tower::service_fn(move |_| {
        let (near, far) = tokio::io::duplex(1 << 16);
        let accept = TlsAcceptor::from(tls.server.clone()).accept(far);
        tokio::spawn(async { tokio::io::copy(&mut accept.await?, &mut tokio::io::sink()).await });
        async { io::Result::Ok(TokioIo::new(near)) }
    })))
}

#[tokio::test(start_paused = true)]
async fn a_worker_waits_for_a_slow_secret_only_once_its_certificate_has_failed() {
    let cluster = Cluster::default();
    let (first, worker) = (cluster.coordinator("first"), cluster.coordinator("worker").directory);
    let mut leader = Pki::new(&first);
    calling(&worker, take_over(&mut leader).await).dial(Audience::Worker).await.unwrap();
    let renewed = calling(&worker, revoke(&cluster, &mut leader).await);
    cluster.inject("/secrets/", SLOW);

    // No text can make another failure pass for a certificate's.
    let refuse = tower::service_fn(|_| async { Err(io::Error::other("no route to certificate-host")) });
    let dialled = worker.clone().with_connector(Connector::new(refuse)).dial(Audience::Worker).await;
    assert!(matches!(dialled, Err(DialError::Unreachable { .. })), "{dialled:?}");
    let dialled = renewed.dial(Audience::Worker).await;
    assert!(matches!(dialled, Err(DialError::Untrusted { .. })), "{dialled:?}");
    renewed.dial(Audience::Worker).await.unwrap();
}
