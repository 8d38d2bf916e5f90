//! Beside the real kube-controller-manager: the two never act together.

use shoal_testbed::{
    Fault, FleetOptions, Identity, MemberSpec, Proxy, Requests, Stock, StockOptions, harness::prelude::*,
};
use tokio::time::Instant;

use crate::rig::{Rig, TIMER, TIMER_FLAGS, expect_repair, options, wait_metric};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        #[long]
        the_fleet_stands_by_while_stock_lives_and_stock_resumes_when_the_fleet_dies,
        #[alone]
        #[long]
        takeover_lifeboat_and_handback_never_overlap_with_stock,
        #[alone]
        #[long]
        a_warm_fleet_lists_only_busy_namespaces_and_sees_all_that_stock_wrote,
        #[alone]
        #[long]
        a_fleet_that_cannot_serve_lets_go,
        #[alone]
        a_takeover_is_refused_by_the_name_of_each_flag_that_would_change_behaviour,
    ]
}

/// A fleet under stock's own Lease.
fn beside_stock(t: &Context, workers: usize) -> FleetOptions {
    FleetOptions { worker_args: TIMER_FLAGS.map(String::from).into(), ..options(t, 1, workers) }
}

fn stock_called(t: &Context, name: &str) -> StockOptions {
    StockOptions { name: t.unique(name), args: TIMER_FLAGS.map(String::from).into(), ..StockOptions::default() }
}

async fn wait_leading(stock: &Stock) -> Result<()> {
    eventually("stock leads", || async { stock.has_led().then_some(()).context("it does not") }).await
}

async fn takeover_lifeboat_and_handback_never_overlap_with_stock(t: Context) -> Result<()> {
    let mut options = beside_stock(&t, 2);
    options.coordinator_args.push("--standby".into());
    let (rig, mark) = (Rig::spawn(&t, options).await?, t.cluster().audit()?.mark()?);
    let standing_by = || async {
        let status = rig.json("status").await?;
        ensure!([0, 1].map(|worker| &status["workers"][worker]["state"]) == ["Standby"; 2], "{status}");
        Ok(())
    };
    eventually("the fleet stands by", standing_by).await?;
    consistently(TIMER * 2, "it stays out though no stock runs", standing_by).await?;
    let (status, top) = (rig.cli().run("status").await?, rig.cli().run("top --interval=100ms").await?);
    ensure!([&status, &top].iter().all(|it| it.contains("standing by") && !it.contains("unserved")), "{status}{top}");

    let leader = Stock::start(t.cluster(), stock_called(&t, "leader")).await?;
    let lifeboat = Stock::spawn(t.cluster(), stock_called(&t, "lifeboat"))?;
    t.create(fixtures::deployment("web", 2)).await?;
    t.wait_rolled_out("web").await?;
    let pods = t.list("pods", "").await?;

    // Gives whoever acts something to do all the time.
    let churn = async {
        t.create(fixtures::replica_set("churn", 0)).await?;
        for replicas in [1, 0].into_iter().cycle() {
            t.patch("replicaset", "churn", json!({"spec": {"replicas": replicas}})).await?;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        anyhow::Ok(())
    };
    let story = async {
        rig.expect_refusal("takeover", "--cluster-signing-cert-file").await?;
        rig.cli().run("takeover --force").await?;
        ensure!(rig.status().await?.settled && !leader.process().is_running() && !lifeboat.has_led());
        expect_repair(&t).await?;

        for member in rig.members() {
            rig.kill(member.name()).await?;
        }
        wait_leading(&lifeboat).await?;
        expect_repair(&t).await?;
        let successor = Stock::spawn(t.cluster(), stock_called(&t, "successor"))?;
        for member in rig.members() {
            rig.restart(member.name()).await?;
        }
        rig.wait_all_serving().await?;
        expect_repair(&t).await?;

        rig.kill("coordinator-0").await?;
        ensure!(rig.json("handback").await?["holder"].is_string());
        wait_leading(&successor).await?;
        expect_repair(&t).await?;
        rig.restart("coordinator-0").await?;
        eventually("the fleet stands by", standing_by).await
    };
    tokio::select! {
        result = churn => result?,
        result = story => result?,
    }

    let writes = t
        .cluster()
        .audit()?
        .events_since(mark, |event| event.is_write() && event.is_from_manager() && event.namespace == t.namespace());
    let mut writes: Vec<_> = writes?.into_iter().filter(|write| !write.user.contains("coordinator")).collect();
    writes.sort_by_key(|write| write.received);
    let mut spells: Vec<bool> = writes.iter().map(|write| write.user.contains("worker-")).collect();
    spells.dedup();
    ensure!(spells == [false, true, false, true, false], "the fleet wrote in these spells: {spells:?}");
    let survivors = t.list("pods", "app=web").await?;
    ensure!(survivors.iter().map(Json::uid).eq(pods.iter().map(Json::uid)), "a pod was replaced");
    rig.finish()
}

async fn a_warm_fleet_lists_only_busy_namespaces_and_sees_all_that_stock_wrote(t: Context) -> Result<()> {
    let (stock, quiet) = (Stock::start(t.cluster(), stock_called(&t, "stock")).await?, t.add_namespace("quiet").await?);
    quiet.create(fixtures::deployment("web", 2)).await?;
    t.create(fixtures::replica_set("growing", 0)).await?;
    quiet.wait_rolled_out("web").await?;

    let (rig, mut proxies) = (Rig::spawn(&t, beside_stock(&t, 0)).await?, Vec::new());
    for name in ["a", "b"] {
        let proxy = Proxy::start(t.cluster(), &Identity::member(name)).await?;
        rig.add(MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), ..MemberSpec::worker(name) })?;
        proxies.push(proxy);
    }
    let seen = |among: &dyn Fn() -> Requests| Vec::from_iter(proxies.iter().flat_map(|proxy| proxy.seen(among())));
    let watches = || Requests::to("watch", "pods");
    eventually("both workers watch pods", || async {
        ensure!(proxies.iter().all(|proxy| proxy.open_watches(watches()) > 0));
        Ok(())
    })
    .await?;
    consistently(TIMER * 2, "a fleet that stands by writes nothing", || async {
        let writes = seen(&|| Requests::writes().when(|it| !it.resource.ends_with("reviews")));
        ensure!(writes.is_empty(), "{writes:?}");
        Ok(())
    })
    .await?;

    // The workers see the ReplicaSet grow, and none of the pods that stock makes for it.
    let stall = |proxy: &Proxy| [proxy.inject(watches(), Fault::Stall), proxy.stall_watches(watches())];
    let (stalls, began, mut replicas) = (Vec::from_iter(proxies.iter().map(stall)), Instant::now(), 0);
    rig.cli().run("takeover --force --no-wait").await?;
    let mut grow = async || {
        replicas += 1;
        t.patch("replicaset", "growing", json!({"spec": {"replicas": replicas}})).await
    };
    while stock.process().is_running() {
        grow().await?;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let by_stock = t.list("pods", "").await?.len();
    grow().await?;
    t.wait_for("replicaset", "growing", |set| set["status"]["replicas"] == replicas).await?;
    drop(stalls);
    // With an etcd that answers no progress request, only a change to some pod moves the server's bookmarks on.
    let changes = async {
        let pod = t.list("pods", "").await?.pop().context("there is no pod")?;
        for round in 0_u64.. {
            t.patch("pod", pod.name(), json!({"metadata": {"annotations": {"round": round.to_string()}}})).await?;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        result = changes => result?,
        result = rig.wait_all_serving() => result.map(drop)?,
    }

    let created = seen(&|| Requests::to("create", "pods").namespace(t.namespace())).len();
    ensure!(by_stock > 0 && by_stock + created == replicas, "{by_stock} + {created} pods for {replicas} replicas");
    // One list only asks for the present version, and another counts the finished pods from time to time.
    let lists = seen(&|| {
        let fills_a_cache = |uri: &str| !uri.contains("limit=1") && !uri.contains("status.phase");
        Requests::to("list", "pods").when(move |it| it.received > began && fills_a_cache(&it.uri))
    });
    ensure!(!lists.iter().any(|list| ["", quiet.namespace()].contains(&&*list.namespace)), "{lists:#?}");

    let pod = quiet.list("pods", "").await?.pop().context("there is no pod")?;
    quiet.delete("pod", pod.name()).await?;
    eventually("the quiet namespace is served", || async {
        ensure!(seen(&|| Requests::to("create", "pods").namespace(quiet.namespace())).len() == 1);
        Ok(())
    })
    .await?;
    rig.finish()
}

async fn a_fleet_that_cannot_serve_lets_go(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::member("broken")).await?;
    let _broken = proxy.inject(Requests::to("list", "pods"), Fault::Status(500));
    let rig = Rig::spawn(&t, beside_stock(&t, 0)).await?;
    let leader = rig.member("coordinator-0")?;
    rig.add(MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), ..MemberSpec::worker("broken") })?;
    wait_metric(&leader, "shoal_manager_lease_held", 1.0).await?;
    let lifeboat = Stock::spawn(t.cluster(), stock_called(&t, "lifeboat"))?;
    wait_leading(&lifeboat).await?;
    ensure!(leader.process().log().contains("unserved for too long"));
    expect_repair(&t).await?;
    rig.finish()
}

async fn the_fleet_stands_by_while_stock_lives_and_stock_resumes_when_the_fleet_dies(t: Context) -> Result<()> {
    let stock_options = stock_called(&t, "stock");
    let stock = Stock::start(t.cluster(), stock_options.clone()).await?;
    let rig = Rig::spawn(&t, beside_stock(&t, 2)).await?;
    let standing_by = || async {
        let status = rig.json("status").await?;
        let states = [0, 1].map(|worker| &status["workers"][worker]["state"]);
        ensure!(
            states == ["Standby"; 2] && status["served"] == 0 && status["managerLeases"][0]["held"] == false,
            "{status}"
        );
        Ok(())
    };
    eventually("the fleet stands by", standing_by).await?;
    ensure!(rig.cli().run("status").await?.contains("standing by"));
    let mark = t.cluster().audit()?.mark()?;
    t.create(fixtures::deployment("web", 2)).await?;
    t.wait_rolled_out("web").await?;
    consistently(TIMER * 2, "the fleet stands by", standing_by).await?;
    let by_workers =
        t.cluster().audit()?.events_since(mark, |event| event.is_write() && event.user.contains("worker-"))?;
    ensure!(by_workers.is_empty(), "{by_workers:?}");

    stock.process().kill().await?;
    rig.wait_all_serving().await?;
    let holder =
        t.within("kube-system").get("lease", "kube-controller-manager").await?["spec"]["holderIdentity"].take();
    ensure!(holder == rig.directory.identity(), "{holder}");
    let stock = Stock::spawn(t.cluster(), stock_options)?;
    expect_repair(&t).await?;
    consistently(TIMER * 2, "stock stands by", || async { (!stock.has_led()).then_some(()).context("it leads") })
        .await?;

    // The coordinator lives on, but with no worker it must let the Lease run out.
    for worker in rig.workers() {
        rig.kill(worker.name()).await?;
    }
    t.kubectl("scale deployment/web --replicas=3").await?;
    t.wait_count("pods", "app=web", 3).await?;
    ensure!(stock.has_led() && t.count_writes("create", "pods")? == 3, "a change of manager made a pod");
    rig.finish()
}

async fn a_takeover_is_refused_by_the_name_of_each_flag_that_would_change_behaviour(t: Context) -> Result<()> {
    let (cluster, system, name) = (t.cluster(), t.within("kube-system"), t.unique("stock"));
    let mut options = beside_stock(&t, 1);
    options.coordinator_args.push("--standby".into());
    options.worker_args.extend([
        format!("--cluster-signing-cert-file={}", cluster.ca_file().display()),
        format!("--cluster-signing-key-file={}", cluster.ca_key_file().display()),
        format!("--service-account-private-key-file={}", cluster.service_account_key_file().display()),
        "--controllers=*,tokencleaner".into(),
        "--node-monitor-grace-period=60s".into(),
    ]);
    let rig = Rig::spawn(&t, options).await?;
    system.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})).await?;
    // As kOps labels it, and wraps its command.
    let mirror = |flags: [&str; 2]| {
        let args = ["--log-file=/var/log/kube-controller-manager.log", "/usr/local/bin/kube-controller-manager"];
        let container =
            json!({"name": "manager", "image": "stock", "command": ["/go-runner"], "args": ([args, flags].concat())});
        let spec = json!({"containers": [container], "serviceAccountName": name, "schedulingGates": [{"name": "example.com/hold"}]});
        fixtures::pod(&name).with(json!({"metadata": {"labels": {"k8s-app": "kube-controller-manager"}}, "spec": spec}))
    };

    system.create(mirror(["--controllers=*,bootstrapsigner,tokencleaner", "--node-monitor-grace-period=2m"])).await?;
    for change in ["bootstrap-signer on in stock", "--node-monitor-grace-period is 2m in stock, and 60s in the fleet"] {
        eventually("it is refused", || rig.expect_refusal("takeover", change)).await?;
        let report = rig.cli().output(&["doctor"]).await?.stdout;
        ensure!(report.contains(change), "{report}");
    }
    ensure!(rig.json("status").await?["leaseOrder"] == "standby");

    system.delete("pod", &name).await?;
    system.wait_gone("pod", &name).await?;
    system.create(mirror(["--controllers=token-cleaner-controller,*", "--node-monitor-grace-period=1m"])).await?;
    rig.cli().run("takeover").await?;
    system.delete("pod", &name).await?;
    rig.finish()
}
