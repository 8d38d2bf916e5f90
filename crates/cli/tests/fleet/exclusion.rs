//! Workers ask the server to leave out the namespaces of others. That saves traffic, and changes no outcome.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use shoal_sharding::Slot;
use shoal_testbed::{
    Cluster, ClusterOptions, Fault, Fleet, FleetOptions, Member, MemberSpec, Nodes, NodesOptions, Objects, Proxy,
    Requests, SHORT_TIMERS, SeenRequest, Stock, StockOptions, harness::prelude::*,
};

use crate::{
    labels::{labelled, slot_label},
    rig::{Rig, SHOAL, options},
};

static POD_CERTIFICATES: Profile = Profile {
    name: "pod-certificates",
    feature_gates: &["PodCertificateRequest=true"],
    runtime_config: &["api/all=true"],
    ..Profile::PLAIN
};

pub fn tests() -> Vec<Test> {
    let mut tests = tests![
        #[alone]
        #[long]
        eight_workers_share_the_traffic_of_a_cluster_that_stock_built,
        #[alone]
        #[long]
        an_excluded_namespace_hides_nothing_from_its_owner_or_its_heir,
        #[alone]
        #[long]
        a_selector_that_a_proxy_refuses_is_shortened,
    ];
    tests.extend(POD_CERTIFICATES.of(tests![a_kind_that_cannot_be_selected_by_namespace_is_listed_at_once]));
    tests
}

/// What [`churn`] changes, and what follows from that.
const CHURNED: [&str; 8] = [
    "configmaps",
    "deployments.apps",
    "endpoints",
    "endpointslices.discovery.k8s.io",
    "pods",
    "replicasets.apps",
    "serviceaccounts",
    "services",
];

/// Edits every object that stock or its user has made in a namespace.
async fn churn(namespace: &Objects, rounds: usize) -> Result<()> {
    for kind in CHURNED {
        for object in namespace.list(kind, "").await? {
            for round in 0..rounds {
                let note = json!({"metadata": {"annotations": {"round": round.to_string()}}});
                namespace.patch(kind, object.name(), note).await?;
            }
        }
    }
    Ok(())
}

async fn received(worker: &Member) -> Result<f64> {
    let metrics = worker.metrics().await?;
    let bytes = |name| CHURNED.iter().filter_map(|kind| metrics.sum(name, &[("resource", kind)])).sum::<f64>();
    Ok(bytes("shoal_list_bytes_total") + bytes("shoal_watch_bytes_total"))
}

/// It counts all the traffic of a cluster, so it has one of its own.
async fn eight_workers_share_the_traffic_of_a_cluster_that_stock_built(_: Context) -> Result<()> {
    const WORKERS: usize = 8;
    const NAMESPACES_EACH: usize = 3;
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    let _nodes = Nodes::start(&cluster, NodesOptions::default()).await?;
    let (timers, all) = (SHORT_TIMERS.map(String::from).to_vec(), cluster.objects(""));
    let stock = StockOptions { args: timers.clone(), lift_rate_limit: true, ..StockOptions::default() };
    let stock = Stock::start(&cluster, stock).await?;
    let options = FleetOptions { coordinator_args: timers.clone(), worker_args: timers, ..FleetOptions::new(SHOAL) };
    let fleet = Fleet::spawn(&cluster, FleetOptions { workers: WORKERS, ..options.clone() })?;

    // A shadow of one worker is sent just what a fleet of one would be. It starts now, as workers that stand by watch too.
    all.create(fixtures::namespace("shadow")).await?;
    let mut shadow = FleetOptions { workers: 0, coordinators: 0, namespace: "shadow".into(), ..options };
    shadow.coordinator_args.push("--shadow".into());
    shadow.worker_args.push("--shadow".into());
    let shadow = Fleet::spawn(&cluster, shadow)?;
    shadow.add(MemberSpec::coordinator("shadow-coordinator"))?;
    let alone = shadow.add(MemberSpec::worker("shadow-worker"))?;

    // The fleet stands by. Balance is the planner's job, so the namespaces are chosen to fall evenly.
    let directory =
        shoal_api::Directory::new(cluster.client(), "kube-system".into(), Default::default(), crate::rig::TIMER);
    let plan = eventually("every worker has its slots", || async {
        let plan = directory.read_plan().await?.context("there is no plan")?.plan?;
        let slots: Vec<_> = plan.members().keys().map(|epoch| plan.shards_of(*epoch).slots().count()).collect();
        ensure!(slots.len() == WORKERS && slots.iter().all(|&slots| slots > 16), "they have {slots:?}");
        ensure!(slots.iter().sum::<usize>() == Slot::all().count() && plan.moving().is_empty());
        Ok(plan)
    })
    .await?;
    let names = plan.members().keys().flat_map(|epoch| {
        let slots = plan.shards_of(*epoch);
        (0..)
            .map(|number| format!("shop-{number}"))
            .filter(move |it| slots.contains(Slot::home(it)))
            .take(NAMESPACES_EACH)
    });
    let shops = try_join_all(names.map(async |name| {
        all.create(fixtures::namespace(&name)).await?;
        let shop = cluster.objects(&name);
        shop.create(fixtures::service("web")).await?;
        shop.create(fixtures::deployment("web", 3)).await?;
        shop.wait_rolled_out("web").await?;
        anyhow::Ok(shop)
    }))
    .await?;

    stock.process().kill().await?;
    fleet.wait_all_serving().await?;
    shadow.wait_all_serving().await?;

    try_join_all(shops.iter().map(|shop| churn(shop, 20))).await?;
    for shop in &shops {
        shop.patch("deployment", "web", json!({"spec": {"replicas": 4}})).await?;
    }
    try_join_all(shops.iter().map(|shop| shop.wait_rolled_out("web"))).await?;
    let shares = try_join_all(fleet.workers().iter().map(received)).await?;
    let (busiest, whole) = (shares.iter().copied().fold(0.0, f64::max), received(&alone).await?);
    let share = busiest / whole * WORKERS as f64;
    println!("the busiest worker received {share:.2}/{WORKERS} of {whole} bytes");
    ensure!((0.9..=1.25).contains(&share), "one worker received {whole} bytes, and eight received {shares:?}");
    Ok(())
}

/// A worker behind a proxy, another, and `count` namespaces of that other's.
async fn two_workers(t: &Context, count: usize) -> Result<(Rig, Proxy, Vec<Objects>)> {
    let (rig, proxy) = Rig::behind_proxy(t, &[]).await?;
    rig.add(MemberSpec::worker("other"))?;
    rig.wait_all_serving().await?;
    let owners = rig.owners().await?;
    let suffixes = (0..).map(|n| n.to_string()).filter(|it| owners[&Slot::home(&t.unique(it)).into()] == "other");
    let namespaces = try_join_all(suffixes.take(count).map(async |suffix| t.add_namespace(&suffix).await)).await?;
    Ok((rig, proxy, namespaces))
}

/// The namespaces that a request leaves out.
pub fn excluded(request: &SeenRequest) -> Vec<String> {
    let query = request.uri.split_once('?').unwrap_or_default().1;
    let parameters: BTreeMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
    let requirements = parameters.get("fieldSelector").into_iter().flat_map(|fields| fields.split(','));
    requirements.filter_map(|it| it.strip_prefix("metadata.namespace!=")).map(String::from).collect()
}

/// Keeps changing an object until the proxied worker has had enough of its namespace.
async fn wait_excluded(proxy: &Proxy, namespace: &Objects, kind: &str, name: &str) -> Result<()> {
    let watches = || {
        let name = namespace.namespace().to_owned();
        Requests::to("watch", kind).when(move |watch| excluded(watch).contains(&name))
    };
    eventually(&format!("the watch of {kind} leaves the namespace out"), || async {
        let noise = json!({"metadata": {"annotations": {"noise": format!("{:?}", std::time::Instant::now())}}});
        namespace.patch(kind, name, noise).await?;
        ensure!(proxy.open_watches(watches()) > 0);
        Ok(())
    })
    .await
}

async fn an_excluded_namespace_hides_nothing_from_its_owner_or_its_heir(t: Context) -> Result<()> {
    let (rig, proxy, namespaces) = two_workers(&t, 1).await?;
    let shop = &namespaces[0];
    shop.create(fixtures::deployment("web", 1)).await?;
    shop.wait_rolled_out("web").await?;
    shop.create(fixtures::pod("bare")).await?;
    let lists = || proxy.seen(Requests::to("list", "deployments")).len();
    let lists_before = lists();
    wait_excluded(&proxy, shop, "pods", "bare").await?;
    wait_excluded(&proxy, shop, "deployments", "web").await?;
    ensure!(lists() == lists_before, "a watch that is reopened needs no list");

    // Its label hides this pod from its owner, and its namespace from the worker whose label it bears.
    let owners = rig.owners().await?;
    let theirs = owners.iter().find(|(_, worker)| *worker == "proxied").context("it has no shard")?.0;
    for name in ["first", "second"] {
        shop.create(fixtures::pod(name).with(labelled(json!(theirs)))).await?;
        shop.wait_for("pod", name, |pod| slot_label(pod).is_none()).await?;
    }

    rig.kill("other").await?;
    for replicas in [2, 3] {
        shop.patch("deployment", "web", json!({"spec": {"replicas": replicas}})).await?;
        shop.wait_rolled_out("web").await?;
    }
    ensure!(proxy.seen(Requests::to("create", "pods").namespace(shop.namespace())).len() == 2);
    rig.finish()
}

async fn a_selector_that_a_proxy_refuses_is_shortened(t: Context) -> Result<()> {
    let (rig, proxy, namespaces) = two_workers(&t, 12).await?;
    let refusals = proxy.inject(Requests::all().when(|request| excluded(request).len() > 3), Fault::Status(414));
    // No other test has these, so no other namespace is busier.
    let busy = &namespaces[11];
    let limits =
        json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "noisy"}, "spec": {"limits": []}});
    busy.create(limits).await?;
    wait_excluded(&proxy, busy, "limitranges", "noisy").await?;
    ensure!(refusals.hits() > 0);

    // It lists anew for what it gains, with a third worker's namespaces still to leave out.
    rig.add(MemberSpec::worker("third"))?;
    rig.wait_all_serving().await?;
    rig.terminate("other").await?;
    rig.wait_settled().await?;
    for namespace in &namespaces {
        namespace.create(fixtures::deployment("web", 1)).await?;
    }
    try_join_all(namespaces.iter().map(|namespace| namespace.wait_rolled_out("web"))).await?;
    rig.finish()
}

/// The API server itself refuses `metadata.namespace` for PodCertificateRequests.
async fn a_kind_that_cannot_be_selected_by_namespace_is_listed_at_once(t: Context) -> Result<()> {
    try_join_all((0..12).map(async |number| t.add_namespace(&number.to_string()).await)).await?;
    let mut options = options(&t, 1, 2);
    options.worker_args.push("--feature-gates=PodCertificateRequest=true".into());
    let rig = Rig::start(&t, options).await?;
    rig.add(MemberSpec::worker("heir"))?;
    rig.wait_all_serving().await?;
    for worker in ["worker-0", "worker-1", "heir"] {
        let log = rig.member(worker)?.process().log();
        ensure!(!log.contains("cannot list"), "{log}");
    }
    rig.finish()
}
