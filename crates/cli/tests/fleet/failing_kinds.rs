//! Kinds that cannot be listed, or only slowly. Each holds up what needs it, and nothing else.

use shoal_sharding::Slot;
use shoal_testbed::{
    Cluster, ClusterOptions, Fault, Fleet, Identity, Injection, MemberSpec, Objects, Proxy, Requests, Stock,
    StockOptions, harness::prelude::*,
};

use crate::{
    emulation::quick_options,
    rig::{Rig, TIMER, expect_repair, options},
};

/// Longer than a fleet with short timers leaves shards unserved before it gives up the Lease.
const BEYOND_PATIENCE: Duration = Duration::from_secs(28);

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        a_throttled_kind_is_named_and_left_alone_for_as_long_as_asked,
        #[alone]
        a_busy_namespace_is_served_while_the_rest_of_its_gain_is_listed,
        #[alone]
        garbage_is_collected_when_discovery_answers_after_the_lists,
        #[alone]
        #[long]
        a_kind_that_hangs_or_is_forbidden_holds_up_only_its_controllers,
        #[alone]
        #[long]
        slow_lists_are_waited_for,
        #[alone]
        #[long]
        a_dropped_encryption_key_stops_no_more_than_under_stock,
    ]
}

/// A fleet whose only worker has met `fault` in each list of `resource` since it started.
async fn start_with(t: &Context, resource: &str, fault: Fault) -> Result<(Rig, Proxy, Injection)> {
    let proxy = Proxy::start(t.cluster(), &Identity::member("proxied")).await?;
    let injection = proxy.inject(Requests::to("list", resource), fault);
    let rig = Rig::spawn(t, options(t, 1, 0)).await?;
    rig.add(MemberSpec::worker("proxied").behind(&proxy))?;
    Ok((rig, proxy, injection))
}

/// Waits until `status` has every shard served, and `controller` waiting for `resource`.
async fn wait_named(fleet: &Fleet, resource: &str, obstacle: &str, controller: &str) -> Result<Value> {
    eventually("the kind is named", || async {
        let status: Value = serde_json::from_str(&fleet.cli().run("status -o json").await?)?;
        let kind = status["failingKinds"].as_array().into_iter().flatten().find(|it| it["resource"] == resource);
        let kind = kind.filter(|it| it["obstacle"] == obstacle).with_context(|| status.to_string())?;
        ensure!(kind["waiting"].as_array().is_some_and(|all| all.contains(&controller.into())), "{kind}");
        ensure!(status["unserved"] == 0 && status["settled"] == false, "{status}");
        Ok(kind.clone())
    })
    .await
}

/// The workload controllers and the garbage collector work.
async fn expect_pods(namespace: &Objects, name: &str) -> Result<()> {
    namespace.create(fixtures::deployment(name, 2)).await?;
    namespace.wait_count("pods", &format!("app={name}"), 2).await?;
    namespace.delete("deployment", name).await?;
    namespace.wait_count("pods", &format!("app={name}"), 0).await.map(drop)
}

async fn a_throttled_kind_is_named_and_left_alone_for_as_long_as_asked(t: Context) -> Result<()> {
    t.create(fixtures::replica_set("db", 1).with(json!({"kind": "StatefulSet"}))).await?;
    let (rig, proxy, throttled) = start_with(&t, "statefulsets", Fault::Status(429)).await?;
    wait_named(&rig, "statefulsets.apps", "slow", "statefulset").await?;
    expect_pods(&t, "web").await?;

    for line in ["status", "doctor", &format!("explain statefulset/db --in {}", t.namespace())] {
        let said = rig.cli().output(&Vec::from_iter(line.split(' '))).await?.stdout;
        let names_all = |row: &str| row.contains("statefulsets.apps") && row.contains("statefulset controller");
        ensure!(said.lines().any(names_all), "`shoal {line}` said: {said}");
    }
    let metrics = rig.leader().await?.metrics().await?;
    ensure!(metrics.sum("shoal_kind_failing", &[("resource", "statefulsets.apps"), ("obstacle", "slow")]) == Some(1.0));
    throttled.wait_hits(3).await?;
    let tries = proxy.seen(Requests::to("list", "statefulsets"));
    let pauses = Vec::from_iter(tries.windows(2).map(|pair| pair[1].received - pair[0].received));
    ensure!(pauses.iter().all(|pause| *pause >= Duration::from_secs(1)), "it paused for {pauses:?}");

    throttled.lift();
    t.wait_count("pods", "app=db", 1).await?;
    rig.wait_all_serving().await?;
    ensure!(rig.json("status").await?["failingKinds"] == json!([]));
    rig.finish()
}

async fn a_kind_that_hangs_or_is_forbidden_holds_up_only_its_controllers(t: Context) -> Result<()> {
    let cases = [
        ("nodes", Fault::Hold, "slow", "daemonset"),
        ("namespaces", Fault::Status(500), "failed", "namespace"),
        ("services", Fault::Status(403), "refused", "endpointslice"),
        ("endpoints", Fault::Status(404), "refused", "endpoints"),
    ];
    for (resource, fault, obstacle, controller) in cases {
        let (rig, _proxy, injection) = start_with(&t, resource, fault).await?;
        wait_named(&rig, resource, obstacle, controller).await?;
        expect_pods(&t, resource).await?;
        injection.lift();
        rig.wait_all_serving().await?;
        rig.terminate("proxied").await?;
        rig.finish()?;
    }
    Ok(())
}

async fn garbage_is_collected_when_discovery_answers_after_the_lists(t: Context) -> Result<()> {
    let gone = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "gone", "uid": "gone"});
    t.create(fixtures::pod("garbage").with(json!({"metadata": {"ownerReferences": [gone]}}))).await?;
    let proxy = Proxy::start(t.cluster(), &Identity::member("proxied")).await?;
    let held = proxy.inject(Requests::all().when(|it| ["/api", "/apis"].contains(&it.uri.as_str())), Fault::Hold);
    let rig = Rig::spawn(&t, options(&t, 1, 0)).await?;
    rig.add(MemberSpec::worker("proxied").behind(&proxy))?;
    rig.wait_all_serving().await?;
    expect_repair(&t).await?;
    held.wait_hits(1).await?;
    held.lift();
    t.wait_gone("pod", "garbage").await?;
    rig.finish()
}

async fn slow_lists_are_waited_for(t: Context) -> Result<()> {
    t.create(fixtures::replica_set("web", 1)).await?;
    let (rig, _proxy, slow) = start_with(&t, "pods", Fault::Hold).await?;
    wait_named(&rig, "pods", "slow", "replicaset").await?;
    expect_repair(&t).await?;
    consistently(BEYOND_PATIENCE, "the fleet keeps the Lease", || async {
        let status = rig.json("status").await?;
        ensure!(status["managerLeases"][0]["held"] == true, "{status}");
        Ok(())
    })
    .await?;
    slow.lift();
    t.wait_count("pods", "app=web", 1).await?;
    rig.finish()
}

async fn a_dropped_encryption_key_stops_no_more_than_under_stock(t: Context) -> Result<()> {
    let path = t.cluster().dir().join(t.unique("encryption.json"));
    let configure = |providers: Value| {
        let resources = json!([{"resources": ["configmaps"], "providers": providers}]);
        let version = "apiserver.config.k8s.io/v1";
        std::fs::write(
            &path,
            json!({"apiVersion": version, "kind": "EncryptionConfiguration", "resources": resources}).to_string(),
        )
    };
    let key = |name: &str| json!({"aescbc": {"keys": [{"name": name, "secret": "MDEyMzQ1Njc4OWFiY2RlZg=="}]}});
    configure(json!([key("kept")]))?;
    let api_server_args = vec![format!("--encryption-provider-config={}", path.display())];
    let cluster = Cluster::start(ClusterOptions { api_server_args, ..ClusterOptions::default() }).await?;
    let shop = cluster.objects("default");
    for (providers, name) in [(json!([key("dropped"), key("kept")]), "lost"), (json!([key("kept")]), "readable")] {
        configure(providers)?;
        cluster.stop_api_server().await?;
        cluster.start_api_server().await?;
        shop.create(fixtures::config_map(name)).await?;
    }
    ensure!(shop.list("configmaps", "").await.is_err(), "ConfigMaps can still be listed");

    let fleet = Fleet::spawn(&cluster, quick_options(2))?;
    wait_named(&fleet, "configmaps", "failed", "root-ca-certificate-publisher").await?;
    expect_pods(&shop, "under-shoal").await?;
    let worker = fleet.workers().remove(0);
    worker.process().kill().await?;
    expect_pods(&shop, "after-a-failover").await?;
    consistently(BEYOND_PATIENCE, "the fleet keeps the Lease", || expect_repair(&shop)).await?;
    ensure!(!fleet.leader().await?.process().log().contains("unserved for too long"));

    fleet.cli().run("handback").await?;
    let _stock = Stock::spawn(&cluster, StockOptions::default())?;
    shop.create(fixtures::deployment("under-stock", 2)).await?;
    shop.wait_count("pods", "app=under-stock", 2).await.map(drop)
}

async fn a_busy_namespace_is_served_while_the_rest_of_its_gain_is_listed(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[]).await?;
    let doomed = rig.add(MemberSpec::worker("doomed"))?;
    rig.wait_all_serving().await?;
    let owners = rig.owners().await?;
    let mut suffixes =
        (0..100).map(|n| n.to_string()).filter(|it| owners[&Slot::home(&t.unique(it)).into()] == "doomed");
    let mut next = async || t.add_namespace(&suffixes.next().context("it has no slots")?).await;
    let (slow, busy) = (next().await?, next().await?);
    for namespace in [&slow, &busy] {
        namespace.create(fixtures::replica_set("web", 1)).await?;
        namespace.wait_for("replicaset", "web", |set| set["status"]["readyReplicas"] == 1).await?;
    }

    let spared = busy.namespace().to_owned();
    let held = proxy.inject(Requests::to("list", "pods").when(move |it| it.namespace != spared), Fault::Hold);
    doomed.process().kill().await?;
    // The first goes before the heir watches, and the second after.
    for namespace in [&busy, &busy, &slow] {
        let pod = namespace.wait_count("pods", "app=web", 1).await?.remove(0);
        namespace.delete("pod", pod.name()).await?;
        namespace.wait_gone("pod", pod.name()).await?;
    }
    held.wait_hits(1).await?;
    busy.wait_count("pods", "app=web", 1).await?;
    let creates =
        |namespace: &Objects| proxy.seen(Requests::to("create", "pods").namespace(namespace.namespace())).len();
    consistently(TIMER / 4, "only the busy one is served", || async {
        ensure!([&busy, &slow].map(creates) == [2, 0], "{:?} pods were created", [&busy, &slow].map(creates));
        Ok(())
    })
    .await?;
    held.lift();
    slow.wait_count("pods", "app=web", 1).await?;
    rig.finish()
}
