//! What the fleet uses besides Leases is broken, and it serves as stock does.

use futures::{StreamExt, TryStreamExt, stream};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use shoal_api::{Audience, Credentials};
use shoal_sharding::FleetName;
use shoal_testbed::{
    Cluster, ClusterOptions, Fault, Fleet, FleetOptions, Identity, Laggard, MemberSpec, Objects, Proxy, Requests,
    SeenRequest, Stock, StockOptions, free_address, harness::prelude::*,
};

use crate::rig::{self, Rig, SHOAL, TIMER, TIMER_FLAGS, expect_repair, idle_options, metric, options, wait_metric};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        #[long]
        a_fleet_starts_fails_over_and_hands_back_with_each_dependency_broken,
        #[alone]
        #[long]
        every_controller_starts_and_pods_are_made_with_all_of_them_broken,
        #[alone]
        #[long]
        a_webhook_that_is_down_stops_neither_a_restart_nor_a_handback,
        #[alone]
        #[long]
        a_secret_that_cannot_be_decrypted_keeps_nothing_from_starting,
        #[alone]
        #[long]
        every_connection_leaves_an_api_server_that_has_lost_its_etcd,
        #[long]
        certificates_outlast_their_secrets_and_a_fleet_that_has_none_lets_go,
        a_ca_that_is_due_serves_until_it_can_be_replaced,
        #[long]
        a_missing_permission_is_named_although_the_server_is_never_ready,
    ]
}

type Dependency = (&'static str, fn(&SeenRequest) -> bool);

const DEPENDENCIES: [Dependency; 8] = [
    ("readyz", |it| it.uri.starts_with("/readyz")),
    ("version", |it| it.uri.starts_with("/version")),
    ("discovery", |it| it.resource.is_empty() && it.uri.starts_with("/api")),
    ("reviews", |it| it.resource.ends_with("reviews")),
    ("configmaps", |it| it.resource == "configmaps" && !it.name.is_empty()),
    ("secrets", |it| it.resource == "secrets" && it.is_write()),
    ("fence", |it| it.resource.starts_with("validatingadmissionpolic")),
    ("servers", |it| it.verb == "get" && ["endpointslices", "namespaces"].contains(&it.resource.as_str())),
];

const FAULTS: [(&str, Fault); 4] = [
    ("refused", Fault::Status(500)),
    ("hanging", Fault::Hold),
    ("absent", Fault::Status(404)),
    ("forbidden", Fault::Status(403)),
];

/// Enough to show that a fleet serves, and so light that several fleets can run at once.
const CONTROLLERS: &str = "--controllers=serviceaccount";

async fn a_fleet_starts_fails_over_and_hands_back_with_each_dependency_broken(t: Context) -> Result<()> {
    let cases = DEPENDENCIES.into_iter().flat_map(|dependency| FAULTS.map(|fault| (dependency, fault)));
    let lives = stream::iter(cases).map(async |((dependency, requests), (failure, fault))| {
        let name = format!("{dependency}-{failure}");
        live_without(&t, &name, requests, fault).await.context(name)
    });
    lives.buffer_unordered(4).try_collect().await
}

async fn live_without(t: &Context, name: &str, requests: fn(&SeenRequest) -> bool, fault: Fault) -> Result<()> {
    let mut options = FleetOptions { name: name.into(), ..options(t, 0, 0) };
    options.worker_args.extend([CONTROLLERS.into(), format!("--leader-elect-resource-name={}", t.unique(name))]);
    let (fleet, proxy) =
        (Fleet::spawn(t.cluster(), options)?, Proxy::start(t.cluster(), &Identity::member(name)).await?);
    // No fleet of several processes can begin without its first certificates.
    let is_later = name.starts_with("secrets");
    let _from_the_start = (!is_later).then(|| proxy.inject(Requests::all().when(requests), fault));
    for spec in [MemberSpec::coordinator("leader"), MemberSpec::worker("a"), MemberSpec::worker("b")] {
        fleet.add(spec.behind(&proxy))?;
    }
    fleet.wait_all_serving().await?;

    let _later = proxy.inject(Requests::all().when(requests), fault);
    if is_later {
        t.delete("secret", &format!("{name}-viewer-tls")).await?;
    }
    for member in ["leader", "a"] {
        fleet.kill(member).await?;
    }
    fleet.restart("leader").await?;
    fleet.wait_all_serving().await?;
    fleet.cli().run("handback --no-wait").await?;
    wait_metric(&fleet.member("b")?, "shoal_worker_active", 0.0).await
}

/// Discovery fails by itself: with access reviews failing too, nothing shows that this is an API server.
async fn every_controller_starts_and_pods_are_made_with_all_of_them_broken(t: Context) -> Result<()> {
    let others: fn(&SeenRequest) -> bool = |it| {
        let is_event = it.resource == "events" && it.is_write();
        is_event || DEPENDENCIES.iter().any(|(name, picks)| *name != "discovery" && picks(it))
    };
    let cases = FAULTS.map(|(name, fault)| (name, others, fault));
    // It makes the first certificates.
    Rig::start(&t, idle_options(&t, 1, 1)).await?.finish()?;
    for (name, requests, fault) in cases.into_iter().chain([("discovery", DEPENDENCIES[2].1, Fault::Hold)]) {
        let proxy = Proxy::start(t.cluster(), &Identity::member(name)).await?;
        let _broken = proxy.inject(Requests::all().when(requests), fault);
        let rig = Rig::spawn(&t, options(&t, 0, 0)).await?;
        for spec in [MemberSpec::coordinator("leader"), MemberSpec::worker("worker")] {
            rig.add(spec.behind(&proxy))?;
        }
        t.create(fixtures::deployment(name, 2)).await?;
        t.wait_rolled_out(name).await.context(name)?;
        rig.finish()?;
    }
    Ok(())
}

/// Has every write of a ConfigMap or a Secret in the test's namespace fail.
async fn break_webhook(t: &Context) -> Result<()> {
    let webhook = json!({
        "name": "policy.example.com",
        "clientConfig": {"url": format!("https://{}", free_address()?)},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps", "secrets"], "operations": ["CREATE", "UPDATE"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": t.namespace()}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    let (api, kind) = ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration");
    t.create(json!({"apiVersion": api, "kind": kind, "metadata": {"name": t.namespace()}, "webhooks": [webhook]}))
        .await?;
    eventually("the webhook is called", || async {
        let tried = t.kubectl("create configmap probe --dry-run=server").await;
        ensure!(tried.is_err_and(|error| format!("{error:#}").contains("policy.example.com")));
        Ok(())
    })
    .await
}

async fn expect_pod(namespace: &Objects, name: &str) -> Result<()> {
    namespace.create(fixtures::replica_set(name, 1)).await?;
    namespace.wait_count("pods", &format!("app={name}"), 1).await.map(drop)
}

async fn a_webhook_that_is_down_stops_neither_a_restart_nor_a_handback(t: Context) -> Result<()> {
    let beside_stock = FleetOptions { worker_args: TIMER_FLAGS.map(String::from).into(), ..options(&t, 1, 1) };
    let rig = Rig::start(&t, beside_stock.clone()).await?;
    break_webhook(&t).await?;
    for name in ["worker-0", "coordinator-0"] {
        rig.kill(name).await?;
        rig.restart(name).await?;
    }
    rig.wait_all_serving().await?;
    expect_pod(&t, "by-the-fleet").await?;
    let report = rig.cli().output(&["doctor"]).await?.stdout;
    ensure!(report.contains("policy.example.com") && !report.contains("cannot reach"), "{report}");

    let options =
        StockOptions { name: t.unique("stock"), args: TIMER_FLAGS.map(String::from).into(), ..StockOptions::default() };
    let stock = Stock::spawn(t.cluster(), options)?;
    rig.cli().run("handback").await?;
    expect_pod(&t, "by-stock").await?;
    ensure!(stock.has_led());
    rig.finish()?;
    drop(stock);

    // A new fleet has no certificates. Its workers stay out, and everything says why.
    let fleet = Fleet::spawn(t.cluster(), FleetOptions { name: "new".into(), ..beside_stock })?;
    eventually("the cause is named", || async {
        let (code, text) = fleet.member("coordinator-0")?.get("/readyz").await?;
        ensure!(code == 503 && text.contains("policy.example.com"), "{text}");
        Ok(())
    })
    .await?;
    let report = fleet.cli().output(&["doctor"]).await?.stdout;
    ensure!(report.contains("certificates cannot be issued") && report.contains("policy.example.com"), "{report}");
    ensure!(metric(&fleet.member("coordinator-0")?, "shoal_manager_lease_held").await? == 0.0);
    drop(fleet);

    // Where shoal has replaced stock, one process needs no Secret.
    let listen = format!("--listen={}", free_address()?);
    let arguments = ["standalone", "--fleet=alone", "-n", t.namespace(), "--secure-port=0", &listen];
    let standalone = rig::spawn(&t, &[&arguments[..], &TIMER_FLAGS].concat())?;
    expect_pod(&t, "by-one-process").await.with_context(|| standalone.log())?;
    t.delete("mutatingwebhookconfiguration", t.namespace()).await
}

async fn a_secret_that_cannot_be_decrypted_keeps_nothing_from_starting(_: Context) -> Result<()> {
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    cluster.plant_undecryptable("secrets/default/lost").await?;
    let (kubectl, shop) = (cluster.kubectl("default"), cluster.objects("default"));
    let mut args = Vec::from(TIMER_FLAGS.map(String::from));
    let coordinator_args = args.clone();
    args.push("--controllers=serviceaccount,replicaset".into());

    let options = FleetOptions { workers: 1, coordinator_args, worker_args: args.clone(), ..FleetOptions::new(SHOAL) };
    let fleet = Fleet::spawn(&cluster, options)?;
    let worker = fleet.member("worker-0")?;
    expect_pod(&shop, "by-the-fleet").await.with_context(|| worker.process().log())?;
    drop((fleet, worker));
    let _stock = Stock::spawn(&cluster, StockOptions { args, ..StockOptions::default() })?;
    expect_pod(&shop, "by-stock").await?;
    ensure!(kubectl.run("get --raw=/readyz").await.is_err(), "the server was ready");
    Ok(())
}

async fn every_connection_leaves_an_api_server_that_has_lost_its_etcd(t: Context) -> Result<()> {
    let second = Laggard::start(t.cluster(), Duration::ZERO).await?;
    let balancer = Proxy::start(t.cluster(), &Identity::member("balanced")).await?;
    balancer.route_to(second.url());
    let rig = Rig::spawn(&t, options(&t, 0, 0)).await?;
    let leader = rig.add(MemberSpec::coordinator("leader").behind(&balancer))?;
    let worker = rig.add(MemberSpec::worker("worker").behind(&balancer))?;
    rig.wait_all_serving().await?;
    expect_repair(&t).await?;

    second.lose_etcd();
    wait_metric(&worker, "shoal_worker_active", 0.0).await?;
    let left = |member: &shoal_testbed::Member| member.process().log().matches("leaving a connection").count();
    consistently(TIMER, "no connection is left for one that is no better", || async {
        ensure!(left(&leader) + left(&worker) == 0);
        Ok(())
    })
    .await?;
    balancer.route_new_connections_to(t.cluster().url());
    wait_metric(&worker, "shoal_worker_active", 1.0).await?;
    rig.wait_all_serving().await?;
    expect_pod(&t, "web").await?;
    ensure!(left(&leader) >= 1 && left(&worker) >= 2 && second.process().is_running());
    rig.finish()
}

async fn certificates_outlast_their_secrets_and_a_fleet_that_has_none_lets_go(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::member("proxied")).await?;
    let rig = Rig::spawn(&t, idle_options(&t, 0, 0)).await?;
    for spec in [MemberSpec::coordinator("first"), MemberSpec::worker("a"), MemberSpec::worker("b")] {
        rig.add(spec.behind(&proxy))?;
    }
    rig.wait_all_serving().await?;
    let standby = Proxy::start(t.cluster(), &Identity::member("standby")).await?;
    rig.add(MemberSpec::coordinator("second").behind(&standby))?;
    let secrets = || Requests::all().resource("secrets");
    eventually("the standby reads the CA", || async {
        standby.seen(secrets()).iter().find(|it| it.upstream_code == Some(200)).map(drop).context("it has not")
    })
    .await?;

    // The worker that survives is the one that renews the Lease.
    let survivor = rig.locate(t.namespace()).await?.worker;
    let outage = [proxy.inject(secrets(), Fault::Status(500)), standby.inject(secrets(), Fault::Hold)];
    rig.kill("first").await?;
    rig.kill(if survivor == "a" { "b" } else { "a" }).await?;
    rig.wait_all_serving().await?;

    rig.kill("second").await?;
    let leader = rig.restart("first").await?;
    let system = t.within("kube-system");
    let lets_go =
        |lease: &Value| lease["spec"]["holderIdentity"].as_str().is_some_and(|it| it.ends_with("(letting go)"));
    shoal_testbed::eventually_within(Duration::from_secs(90), "the fleet lets go", || async {
        lets_go(&system.get("lease", t.namespace()).await?).then_some(()).context("it holds on")
    })
    .await?;
    let (code, text) = leader.get("/readyz").await?;
    ensure!(code == 503 && text.contains("shoal-worker-tls"), "{text}");
    drop(outage);
    rig.wait_all_serving().await?;
    rig.finish()
}

async fn a_ca_that_is_due_serves_until_it_can_be_replaced(t: Context) -> Result<()> {
    let params = |name: &str| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        // Far more than two thirds of this life are over.
        params.not_after = rcgen::date_time_ymd(i32::from(jiff::Zoned::now().year()) + 2, 1, 1);
        params
    };
    let store = async |name: &str, credentials: Credentials| {
        t.create(
            credentials.to_secret().with(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}})),
        )
        .await
    };
    let (mut authority, key) = (params("old"), KeyPair::generate()?);
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = authority.self_signed(&key)?.pem();
    store("shoal-ca", Credentials { ca: ca.clone(), certificate: ca.clone(), key: key.serialize_pem() }).await?;
    let issuer = Issuer::new(authority, key);
    for audience in Audience::ALL {
        let key = KeyPair::generate()?;
        let certificate = params(audience.name()).signed_by(&key, &issuer)?.pem();
        let credentials = Credentials { ca: ca.clone(), certificate, key: key.serialize_pem() };
        store(&audience.secret_name(&FleetName::default()), credentials).await?;
    }

    let proxy = Proxy::start(t.cluster(), &Identity::member("leader")).await?;
    let refuse =
        |name: &'static str| proxy.inject(Requests::writes().when(move |it| it.name == name), Fault::Status(403));
    let (of_workers, of_the_ca) = (refuse("shoal-worker-tls"), refuse("shoal-ca"));
    let rig = Rig::spawn(&t, idle_options(&t, 0, 1)).await?;
    let leader = rig.add(MemberSpec::coordinator("leader").behind(&proxy))?;
    let workers_ca = async || anyhow::Ok(rig.directory.credentials(Audience::Worker).await?.ca);
    rig.wait_all_serving().await?;
    ensure!(workers_ca().await? == ca && metric(&leader, "shoal_certificates_stuck").await? == 1.0);

    of_workers.lift();
    of_the_ca.wait_hits(2).await?;
    let replacement = workers_ca().await?;
    rig.add(MemberSpec::worker("joiner"))?;
    rig.wait_all_serving().await?;
    of_the_ca.lift();
    wait_metric(&leader, "shoal_certificates_stuck", 0.0).await?;
    ensure!(replacement != ca && workers_ca().await? == replacement, "it was replaced never, or more than once");
    rig.finish()
}

async fn a_missing_permission_is_named_although_the_server_is_never_ready(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::user("nobody")).await?;
    let unready = proxy.inject(Requests::all().when(|it| it.uri.starts_with("/readyz")), Fault::Status(500));
    let coordinator = rig::spawn(&t, &["coordinator", &format!("--kubeconfig={}", proxy.kubeconfig().display())])?;
    // A server that is starting denies everything for a while.
    unready.wait_hits(2).await?;
    rig::expect_failure(&coordinator, &["missing permission", "leases"]).await
}
