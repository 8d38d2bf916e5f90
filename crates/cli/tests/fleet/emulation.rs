//! Which version of Kubernetes a fleet behaves as, and gates for which the cluster is not ready.

use shoal_sharding::{KubeVersion, Plan};
use shoal_testbed::{
    Cluster, ClusterOptions, Fault, Fleet, FleetOptions, Identity, MemberSpec, Peer, Requests, harness::prelude::*,
};

use crate::rig::{self, NO_CONTROLLERS, Rig, SHOAL, TIMER_FLAGS, expect_repair, wait_metric};

/// With these a leader asks the API servers for their versions once a second.
pub const TIMERS: [&str; 3] = [TIMER_FLAGS[0], TIMER_FLAGS[1], "--leader-elect-retry-period=200ms"];

/// Somewhat longer than a leader with [`TIMERS`] remembers a version.
pub const MEMORY: Duration = Duration::from_secs(15);

/// Turns on a controller whose API no server has by default.
const GATE: &str = "--feature-gates=StorageVersionAPI=true";
const GATED: &str = "storageversion-garbage-collector";

const SINCE_1_36: &str = "device-taint-eviction-controller";

pub fn tests() -> Vec<Test> {
    tests![
        a_version_beyond_the_servers_stops_start_up_with_the_range,
        a_gated_controller_without_rights_is_left_out,
        #[alone]
        a_gate_without_its_api_idles_one_controller,
        #[alone]
        workers_change_their_controllers_in_place_with_no_coordinator,
        #[slow]
        #[alone]
        a_write_that_keeps_failing_holds_no_worker_back_for_good,
        #[alone]
        #[long]
        the_oldest_server_decides_and_a_skew_is_shown,
    ]
}

/// A fleet with [`TIMERS`], for a cluster of the test's own.
pub fn quick_options(workers: usize) -> FleetOptions {
    let timers = TIMERS.map(String::from);
    FleetOptions { workers, coordinator_args: timers.to_vec(), worker_args: timers.into(), ..FleetOptions::new(SHOAL) }
}

async fn json(fleet: &Fleet, command: &str) -> Result<Value> {
    Ok(serde_json::from_str(&fleet.cli().output(&[command, "-o", "json"]).await?.stdout)?)
}

/// Returns the status if the plan has the minor version `servers`, and every worker behaves as `workers`.
pub async fn behaves_as(fleet: &Fleet, servers: u16, workers: u16) -> Result<Value> {
    let status = json(fleet, "status").await?;
    let versions =
        Vec::from_iter(status["workers"].as_array().into_iter().flatten().map(|it| it["kubernetes"].clone()));
    ensure!(status["kubernetes"]["oldestServer"] == format!("1.{servers}"), "{status}");
    ensure!(versions == vec![json!(format!("1.{workers}")); fleet.workers().len()], "{status}");
    Ok(status)
}

/// Waits for that, and until every shard is served.
pub async fn wait_behaving_as(fleet: &Fleet, servers: u16, workers: u16) -> Result<Value> {
    // A write that was under way as a server stopped holds a worker back for a minute.
    let settled = || async {
        let status = behaves_as(fleet, servers, workers).await?;
        ensure!(status["settled"] == true, "{status}");
        Ok(status)
    };
    eventually_within(Duration::from_secs(120), &format!("the fleet follows 1.{servers}"), settled).await
}

/// Fails unless a warning of the doctor's `check` says `phrase`.
async fn doctor_warns(fleet: &Fleet, check: &str, phrase: &str) -> Result<()> {
    let report = json(fleet, "doctor").await?;
    let says = |it: &Value| it["message"].as_str().is_some_and(|message| message.contains(phrase));
    let mut findings = report["findings"].as_array().into_iter().flatten();
    ensure!(findings.any(|it| it["check"] == check && it["result"] == "warning" && says(it)), "{report:#}");
    Ok(())
}

async fn a_version_beyond_the_servers_stops_start_up_with_the_range(t: Context) -> Result<()> {
    let server = t.cluster().assets().minor()?;
    let flag = format!("--emulated-version=1.{}", server + 1);
    let range = format!("{}..{} is allowed", KubeVersion::OLDEST, KubeVersion::v1(server).min(KubeVersion::NEWEST));
    let worker = rig::spawn(&t, &["worker", "--namespace", t.namespace(), NO_CONTROLLERS, &flag])?;
    rig::expect_failure(&worker, &["--emulated-version", &range]).await
}

async fn a_gate_without_its_api_idles_one_controller(t: Context) -> Result<()> {
    let mut options = rig::options(&t, 1, 2);
    options.worker_args.push(GATE.into());
    let rig = Rig::start(&t, options).await?;
    expect_repair(&t).await?;
    let reason =
        "the API server does not serve storageversions.internal.apiserver.k8s.io, so the work that needs it is idle";
    eventually("the status names it, and nothing else", || async {
        let shortfalls = rig.json("status").await?["shortfalls"].take();
        ensure!(shortfalls == json!([{"controller": GATED, "reason": reason}]), "{shortfalls}");
        Ok(())
    })
    .await?;
    ensure!(rig.cli().run("status").await?.contains(&format!("{GATED}: {reason}")));
    doctor_warns(&rig, "controllers", reason).await?;
    rig.finish()
}

async fn a_gated_controller_without_rights_is_left_out(t: Context) -> Result<()> {
    let user = t.unique("worker");
    t.kubectl("create role member --verb=get,patch --resource=leases,configmaps,secrets").await?;
    t.kubectl(&format!("create rolebinding member --role=member --user={user}")).await?;
    let may_read = format!("auth can-i get secrets --as={user}");
    eventually("the role is in force", || t.kubectl(&may_read)).await?;

    let rig = Rig::spawn(&t, rig::options(&t, 1, 0)).await?;
    let kubeconfig = Some(t.cluster().kubeconfig_for(&Identity::user(&user))?);
    let args = vec![GATE.into(), format!("--controllers={GATED}"), "--leader-elect=false".into()];
    rig.add(MemberSpec { kubeconfig, args, ..MemberSpec::worker("limited") })?;
    rig.wait_all_serving().await?;
    let status = rig.json("status").await?;
    ensure!(
        status["workers"][0]["controllers"] == json!([]) && status["shortfalls"][0]["controller"] == GATED,
        "{status}"
    );
    doctor_warns(&rig, "controllers", "list storageversions").await?;
    rig.finish()
}

/// Kills the coordinator, which would correct the plan, and crosses the border between 1.35 and 1.36.
async fn plan_another_version(t: &Context, rig: &Rig) -> Result<&'static str> {
    rig.kill("coordinator-0").await?;
    let other = if t.since(36) { "1.35" } else { "1.36" };
    let stored = rig.directory.read_plan().await?.context("there is no plan")?;
    let edited = serde_json::from_str::<Value>(&stored.plan?.encode())?.with(json!({"kubernetes": other}));
    rig.directory.write_plan(&Plan::decode(&edited.to_string())?, Some(&stored.version)).await?;
    Ok(other)
}

async fn a_write_that_keeps_failing_holds_no_worker_back_for_good(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[]).await?;
    let failure = proxy.inject(Requests::to("create", "pods").namespace(t.namespace()), Fault::Status(500));
    t.create(fixtures::replica_set("doomed", 1)).await?;
    failure.wait_hits(1).await?;
    plan_another_version(&t, &rig).await?;
    let worker = rig.member("proxied")?;
    eventually_within(Duration::from_secs(280), "the worker has other controllers", || async {
        let (_, checks) = worker.get("/readyz?verbose").await?;
        ensure!(checks.contains(SINCE_1_36) != t.since(36), "{checks}");
        Ok(())
    })
    .await?;
    failure.lift();
    t.wait_count("pods", "app=doomed", 1).await.map(drop)
}

async fn workers_change_their_controllers_in_place_with_no_coordinator(t: Context) -> Result<()> {
    let server = t.cluster().assets().minor()?;
    let options = FleetOptions { coordinator_args: TIMERS.map(String::from).into(), ..rig::options(&t, 1, 2) };
    let rig = Rig::start(&t, options).await?;
    let own = if t.since(36) { 36 } else { server };
    wait_behaving_as(&rig, server, own).await?;
    t.create(fixtures::deployment("web", 2)).await?;
    t.wait_rolled_out("web").await?;
    let transitions = async || {
        anyhow::Ok(t.within("kube-system").get("lease", t.namespace()).await?["spec"]["leaseTransitions"].take())
    };
    let (members, lease, pods) = (rig.plan().await?.members().clone(), transitions().await?, t.list("pods", "").await?);

    let other = plan_another_version(&t, &rig).await?;
    for worker in rig.workers() {
        eventually(&format!("{} has the controllers of {other}", worker.name()), || async {
            let (code, checks) = worker.get("/readyz?verbose").await?;
            // To be unready for a moment must not go unnoticed.
            if code != 200 {
                return Ok(Err(anyhow::anyhow!("it was not ready: {checks}")));
            }
            ensure!(checks.contains(SINCE_1_36) != t.since(36), "{checks}");
            Ok(Ok(()))
        })
        .await??;
    }
    expect_repair(&t).await?;

    rig.restart("coordinator-0").await?;
    wait_behaving_as(&rig, server, own).await?;
    ensure!(*rig.plan().await?.members() == members && transitions().await? == lease, "the fleet was disturbed");
    ensure!(t.list("pods", "").await?.iter().map(Json::uid).eq(pods.iter().map(Json::uid)), "a pod was replaced");
    // Every worker caches each Namespace, once.
    for worker in rig.workers() {
        eventually("the earlier controllers' caches are freed", || async {
            let cached = worker.metrics().await?.sum("shoal_cache_objects", &[("resource", "namespaces")]);
            ensure!(cached == Some(t.list("namespaces", "").await?.len() as f64), "it has {cached:?} Namespaces");
            Ok(())
        })
        .await?;
    }
    rig.finish()
}

async fn the_oldest_server_decides_and_a_skew_is_shown(_: Context) -> Result<()> {
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    let (new, old) = (cluster.assets().minor()?, cluster.assets().minor()? - 1);
    let mut options = quick_options(1);
    options.worker_args.extend([NO_CONTROLLERS.into(), format!("--emulated-version=1.{new}")]);
    let fleet = Fleet::start(&cluster, options).await?;
    let leader = fleet.member("coordinator-0")?;
    wait_behaving_as(&fleet, new, new).await?;

    let peer = Peer::start(&cluster, cluster.assets(), &[format!("--emulated-version=1.{old}")]).await?;
    cluster.list_api_servers(true).await?;
    let reason = format!("1.{new} is newer than the API server, which is 1.{old}");
    eventually("the worker stays as it is, and says why", || async {
        let status = behaves_as(&fleet, old, new).await?;
        let says_why = status["workers"][0]["heldBack"].as_str().is_some_and(|it| it.contains(&reason));
        ensure!(says_why && status["kubernetes"]["skewed"] == true && status["settled"] == true, "{status}");
        Ok(())
    })
    .await?;
    let skew = format!("the API server is 1.{old}, and shoal behaves as 1.{new} on worker-0");
    let (text, refusal) = (fleet.cli().run("status").await?, fleet.cli().output(&["takeover"]).await?);
    ensure!(text.contains(&skew) && text.contains(&reason), "{text}");
    ensure!(!refusal.status.success() && refusal.stderr.contains(&skew), "{refusal:?}");
    doctor_warns(&fleet, "versions", &skew).await?;
    doctor_warns(&fleet, "versions", &reason).await?;
    wait_metric(&leader, "shoal_workers_skewed", 1.0).await?;
    let servers = [("of", "servers"), ("version", &format!("1.{old}"))];
    ensure!(leader.metrics().await?.sum("shoal_kubernetes_version_info", &servers) == Some(1.0));

    peer.process().kill().await?;
    consistently(MEMORY, "a server that is listed counts while it is silent", || behaves_as(&fleet, old, new)).await?;
    ensure!(json(&fleet, "status").await?["kubernetes"]["blindSpot"] != "");
    cluster.list_api_servers(false).await?;
    wait_metric(&leader, "shoal_workers_skewed", 0.0).await?;
    eventually("the worker is held back no more", || async {
        let status = behaves_as(&fleet, new, new).await?;
        ensure!(status["workers"][0]["heldBack"] == "" && status["kubernetes"]["blindSpot"] == "", "{status}");
        Ok(())
    })
    .await
}
