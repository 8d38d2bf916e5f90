//! Who may call the coordinator, and the life of the certificates that decide it.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, stream};
use rcgen::{CertificateParams, DnType, Issuer, KeyPair};
use shoal_api::{
    Audience, Credentials, Directory, SERVER_NAME,
    v1::{self, admin_client::AdminClient, fleet_client::FleetClient, worker_message::Body},
};
use shoal_sharding::{Instance, ShardSet, handoff::Profile};
use shoal_testbed::{FleetOptions, harness::prelude::*};
use tonic::{
    Code, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

use crate::rig::{Rig, idle_options};

pub fn tests() -> Vec<Test> {
    tests![
        each_certificate_opens_only_its_own_service,
        a_viewer_changes_nothing,
        a_caller_without_the_fleets_certificate_is_refused,
        a_bad_message_ends_only_its_own_stream,
        certificates_are_rotated_and_repaired_under_a_running_fleet,
    ]
}

async fn get_status(channel: Channel) -> Result<(), Status> {
    AdminClient::new(channel).get_status(v1::GetStatusRequest {}).await.map(drop)
}

/// How the coordinator ends a stream that sends `bodies` and stays open.
async fn join(channel: Channel, bodies: Vec<Body>) -> Result<Status> {
    let messages = stream::iter(bodies).map(|body| v1::WorkerMessage { body: Some(body) }).chain(stream::pending());
    let first = async { FleetClient::new(channel).join(messages).await?.into_inner().message().await };
    first.await.err().context("the stream was accepted")
}

fn hello() -> v1::Hello {
    v1::Hello::new(
        &Profile { offers: ShardSet::EMPTY, manager_lease: "guest".into(), ..Profile::new("guest", Instance(1)) },
        Vec::new(),
    )
}

async fn accepts(directory: &Directory, credentials: &Credentials) -> Result<bool> {
    let Ok(channel) = directory.leader().await?.connect(credentials).await else { return Ok(false) };
    Ok(get_status(channel).await.is_ok())
}

async fn each_certificate_opens_only_its_own_service(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 1)).await?;
    for audience in [Audience::Admin, Audience::Viewer] {
        let channel = rig.directory.dial(audience).await?;
        get_status(channel.clone()).await?;
        ensure!(join(channel, vec![Body::Hello(hello())]).await?.code() == Code::PermissionDenied);
    }
    let refusal =
        get_status(rig.directory.dial(Audience::Worker).await?).await.err().context("a worker may not ask")?;
    ensure!(refusal.code() == Code::PermissionDenied, "{refusal}");
    rig.finish()
}

async fn a_viewer_changes_nothing(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    let before = rig.plan().await?;
    let (worker, namespace) =
        (v1::WorkerName { name: "worker-0".into() }, v1::NamespaceName { name: "default".into() });
    for audience in [Audience::Viewer, Audience::Worker] {
        let mut admin = AdminClient::new(rig.directory.dial(audience).await?);
        let refusals = [
            admin.drain(worker.clone()).await.err(),
            admin.undrain(worker.clone()).await.err(),
            admin.split(namespace.clone()).await.err(),
            admin.merge(namespace.clone()).await.err(),
            admin.retry(namespace.clone()).await.err(),
            admin.rebalance(v1::RebalanceRequest { dry_run: false }).await.err(),
        ];
        ensure!(
            refusals.iter().all(|it| it.as_ref().map(Status::code) == Some(Code::PermissionDenied)),
            "{refusals:?}"
        );
        ensure!(
            admin.rebalance(v1::RebalanceRequest { dry_run: true }).await.is_ok() == (audience == Audience::Viewer)
        );
    }
    ensure!(rig.plan().await? == before);
    rig.finish()
}

async fn a_caller_without_the_fleets_certificate_is_refused(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 1)).await?;
    let (ours, address) = (rig.directory.credentials(Audience::Admin).await?, rig.directory.leader().await?.address);
    ensure!(accepts(&rig.directory, &ours).await?);

    let tls = ClientTlsConfig::new().domain_name(SERVER_NAME).ca_certificate(Certificate::from_pem(&ours.ca));
    let anonymous = Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls)?;
    ensure!(get_status(anonymous.connect_lazy()).await.is_err(), "no certificate");
    ensure!(get_status(Endpoint::from_shared(format!("http://{address}"))?.connect_lazy()).await.is_err(), "no TLS");

    let authority = t.get("secret", "shoal-ca").await?;
    let key = BASE64_STANDARD.decode(authority["data"]["tls.key"].as_str().context("the CA has no key")?)?;
    let issuer = Issuer::from_ca_cert_pem(&ours.ca, KeyPair::from_pem(std::str::from_utf8(&key)?)?)?;
    for (last_year, accepted) in [(2999, true), (2020, false)] {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate()?);
        params.distinguished_name.push(DnType::CommonName, Audience::Admin.name());
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let (certificate, key) = (params.signed_by(&key, &issuer)?.pem(), key.serialize_pem());
        let credentials = Credentials { ca: ours.ca.clone(), certificate, key };
        ensure!(accepts(&rig.directory, &credentials).await? == accepted, "a certificate that ends in {last_year}");
    }

    let other = FleetOptions { name: "other".into(), ..idle_options(&t, 1, 0) };
    let _other_fleet = shoal_testbed::Fleet::spawn(t.cluster(), other)?;
    let other = Directory::new(t.client(), t.namespace().into(), "other".parse()?, Duration::from_secs(30));
    let theirs =
        eventually("the other fleet has a CA", || async { Ok(other.credentials(Audience::Admin).await?) }).await?;
    ensure!(!accepts(&rig.directory, &Credentials { ca: ours.ca, ..theirs }).await?, "another fleet's certificate");
    rig.finish()
}

async fn a_bad_message_ends_only_its_own_stream(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 1)).await?;
    let before = rig.plan().await?;
    let no_such_slot =
        v1::Report { holding: Some(v1::Shards { slots: vec![256], roles: vec![] }), ..Default::default() };
    let cases = [
        (vec![Body::Report(v1::Report::default())], "Hello"),
        (vec![Body::Hello(v1::Hello { protocol: 99, ..hello() })], "protocol 99"),
        (vec![Body::Hello(v1::Hello { version: "x".repeat(2 << 20), ..hello() })], "too large"),
        (vec![Body::Hello(hello()), Body::Report(no_such_slot)], "slot 256"),
    ];
    for (bodies, cause) in cases {
        let end = join(rig.directory.dial(Audience::Worker).await?, bodies).await?;
        ensure!(end.message().contains(cause), "no {cause:?} in {end}");
    }
    ensure!(rig.status().await?.settled && rig.plan().await? == before);
    rig.finish()
}

async fn certificates_are_rotated_and_repaired_under_a_running_fleet(t: Context) -> Result<()> {
    let mut options = idle_options(&t, 1, 2);
    options.coordinator_args.push("--certificate-lifetime=12s".into());
    let rig = Rig::start(&t, options).await?;
    let (before, directory) = (rig.plan().await?, &rig.directory);
    let replaced = async |old: &Credentials| {
        let check = || async {
            let new = directory.credentials(Audience::Viewer).await?;
            ensure!(new != *old && accepts(directory, &new).await?, "there is no new one that works");
            Ok(new)
        };
        eventually("the certificate is replaced", check).await
    };

    let first = directory.credentials(Audience::Viewer).await?;
    let rotated = replaced(&first).await?;
    ensure!(rotated.ca != first.ca && !accepts(directory, &Credentials { ca: rotated.ca.clone(), ..first }).await?);

    t.patch("secret", "shoal-viewer-tls", json!({"stringData": {"tls.key": "junk"}})).await?;
    let repaired = replaced(&rotated).await?;
    t.delete("secret", "shoal-ca").await?;
    ensure!(replaced(&repaired).await?.ca != repaired.ca);

    rig.wait_all_serving().await?;
    ensure!(rig.plan().await? == before, "the workers should only have reconnected");
    ensure!(rig.members().iter().all(|member| !member.process().log().contains("PRIVATE KEY")));
    rig.finish()
}
