//! Workers that stall, and namespaces that kill or stall every worker.

pub mod faulty_worker;

use shoal_sharding::Slot;
use shoal_testbed::{
    Fault, FleetOptions, Identity, MemberSpec, Objects, Proxy, Requests, consistently, harness::prelude::*,
};

use self::faulty_worker::{FAULT, FLEET, ONLY_ON, SEEN_BY};
use crate::rig::{self, Rig, metric, wait_metric};

pub fn tests() -> Vec<Test> {
    tests![
        a_namespace_that_kills_two_workers_is_isolated_and_named,
        #[alone]
        #[long]
        a_namespace_that_does_not_fit_in_memory_is_isolated,
        #[long]
        a_namespace_that_stalls_two_workers_is_isolated_and_retried_later,
        #[long]
        a_worker_whose_controller_hangs_loses_its_shards_until_it_is_undrained,
        #[long]
        a_worker_whose_thread_is_stuck_loses_its_shards_and_exits,
        #[long]
        a_slow_server_a_failing_key_and_a_pause_move_nothing,
    ]
}

fn options(t: &Context, coordinators: usize, workers: usize) -> Result<FleetOptions> {
    let (operator, worker_args) = (Some(std::env::current_exe()?), vec![faulty_worker::FLAG.into()]);
    Ok(FleetOptions { operator, worker_args, ..rig::options(t, coordinators, workers) })
}

/// A name for [`Context::add_namespace`] that has the same home slot as the test's own namespace.
fn neighbour(t: &Context) -> String {
    let mut suffixes = (0..).map(|number: u32| number.to_string());
    suffixes.find(|it| Slot::home(&t.unique(it)) == Slot::home(t.namespace())).expect("the search has no end")
}

/// Makes a ConfigMap for the test's workers, with these further labels.
async fn create(t: &Context, namespace: &Objects, name: &str, labels: Value) -> Result<()> {
    let metadata = json!({"name": name, "labels": labels}).with(json!({"labels": {FLEET: t.namespace()}}));
    namespace.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})).await.map(drop)
}

/// The worker that reconciles a ConfigMap.
async fn seen_by(namespace: &Objects, name: &str) -> Result<String> {
    let worker = |it: &Value| it["metadata"]["labels"][SEEN_BY].as_str().map(String::from);
    worker(&namespace.wait_for("configmap", name, |it| worker(it).is_some()).await?).context("it was there")
}

/// Waits until the test's namespace is isolated, with every shard served.
async fn wait_isolated(t: &Context, rig: &Rig) -> Result<Value> {
    eventually("the namespace is isolated", || async {
        let status = rig.json("status").await?;
        let isolated = status["isolated"].as_array().context("no list")?;
        ensure!(isolated.len() == 1 && isolated[0]["namespace"] == t.namespace(), "{status}");
        ensure!(isolated[0]["retrying"] == false && status["settled"] == true, "{status}");
        Ok(isolated[0].clone())
    })
    .await
}

async fn cure(t: &Context) -> Result<()> {
    t.patch("configmap", "poison", json!({"metadata": {"labels": {FAULT: null}}})).await.map(drop)
}

async fn restart_the_dead(rig: &Rig) -> Result<()> {
    for member in rig.members().iter().filter(|member| !member.process().is_running()) {
        rig.restart(member.name()).await?;
    }
    Ok(())
}

async fn a_namespace_that_kills_two_workers_is_isolated_and_named(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 2, 3)?).await?;
    let mut others = vec![t.add_namespace(&neighbour(&t)).await?];
    for index in 0..12 {
        others.push(t.add_namespace(&format!("n{index}")).await?);
    }
    for namespace in &others {
        create(&t, namespace, "before", json!({})).await?;
    }
    create(&t, &t, "poison", json!({FAULT: "die"})).await?;
    wait_isolated(&t, &rig).await?;
    ensure!(rig.workers().len() == 1, "{} workers are left", rig.workers().len());

    // A new leader knows of it too.
    rig.terminate(rig.leader().await?.name()).await?;
    ensure!(wait_isolated(&t, &rig).await?["stalledController"] == "");
    let (leader, cause) = (rig.leader().await?, format!("namespace {} is isolated", t.namespace()));
    let explain = ["explain", "configmap/poison", "--in", t.namespace()];
    for command in [&["status"][..], &["doctor"], &explain] {
        let output = rig.cli().output(command).await?;
        ensure!(output.stdout.contains(&cause), "`shoal {}` said {output:?}", command[0]);
    }
    ensure!(leader.metrics().await?.sum("shoal_namespace_isolated", &[("name", t.namespace())]) == Some(1.0));
    wait_metric(&leader, "shoal_manager_lease_held", 1.0).await?;
    for namespace in &others {
        create(&t, namespace, "after", json!({})).await?;
        seen_by(namespace, "after").await?;
    }

    rig.expect_refusal("retry default", "is not isolated").await?;
    cure(&t).await?;
    rig.cli().run(&format!("retry {}", t.namespace())).await?;
    ensure!(rig.json("status").await?["isolated"][0]["retrying"] == true);
    seen_by(&t, "poison").await?;
    ensure!(rig.workers().len() == 1);
    restart_the_dead(&rig).await?;
    rig.finish()
}

/// Its objects are never reconciled. The first worker dies of their events, and the second of their list.
async fn a_namespace_that_does_not_fit_in_memory_is_isolated(t: Context) -> Result<()> {
    const SPARE: usize = 32 << 20;
    const BALLAST: usize = 250 << 10;
    let mut options = options(&t, 1, 3)?;
    options.worker_args.push(format!("--spare-memory={SPARE}"));
    let (rig, neighbour) = (Rig::start(&t, options).await?, t.add_namespace(&neighbour(&t)).await?);
    let ballast = json!({"metadata": {"labels": {"ballast": ""}, "annotations": {"ballast": "x".repeat(BALLAST)}}});
    for index in 0..SPARE * 3 / 2 / BALLAST {
        t.create(fixtures::config_map(&format!("ballast-{index}")).with(ballast.clone())).await?;
    }
    wait_isolated(&t, &rig).await?;
    let dead = Vec::from_iter(rig.members().into_iter().filter(|member| !member.process().is_running()));
    ensure!(dead.len() == 2 && dead.iter().all(|member| member.process().log().contains("memory allocation of")));
    create(&t, &neighbour, "after", json!({})).await?;
    seen_by(&neighbour, "after").await?;

    t.kubectl("delete configmaps --selector=ballast --wait=false").await?;
    restart_the_dead(&rig).await?;
    rig.finish()
}

async fn a_namespace_that_stalls_two_workers_is_isolated_and_retried_later(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 3)?).await?;
    let neighbour = t.add_namespace(&neighbour(&t)).await?;
    create(&t, &t, "poison", json!({FAULT: "hang"})).await?;
    ensure!(wait_isolated(&t, &rig).await?["stalledController"] == "faulty");
    rig.wait_all_serving().await?;
    create(&t, &neighbour, "after", json!({})).await?;
    seen_by(&neighbour, "after").await?;

    cure(&t).await?;
    seen_by(&t, "poison").await?;
    wait_metric(&rig.leader().await?, "shoal_workers_stalled", 0.0).await?;
    ensure!(metric(&rig.leader().await?, "shoal_worker_revocations_total").await? == 0.0);
    rig.finish()
}

/// Has the worker of the test's namespace misbehave, and waits until another has done its work. Returns its name.
async fn stall_one(t: &Context, rig: &Rig, fault: &str) -> Result<String> {
    let sick = rig.locate(t.namespace()).await?.worker;
    create(t, t, "poison", json!({FAULT: fault, ONLY_ON: sick})).await?;
    ensure!(seen_by(t, "poison").await? != sick);
    ensure!(rig.plan().await?.quarantine().isolations().is_empty());
    Ok(sick)
}

async fn a_worker_whose_controller_hangs_loses_its_shards_until_it_is_undrained(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 2)?).await?;
    let sick = stall_one(&t, &rig, "hang").await?;
    let (status, text) = (rig.wait_settled().await?, rig.cli().run("status").await?);
    ensure!(status.workers.iter().all(|worker| (worker.shards == 0) == (worker.name == sick)), "{text}");
    ensure!(text.contains(&format!("faulty controller of worker {sick} has stalled in namespace {}", t.namespace())));
    wait_metric(&rig.leader().await?, "shoal_workers_stalled", 1.0).await?;

    cure(&t).await?;
    rig.cli().run(&format!("undrain {sick}")).await?;
    rig.wait_all_serving().await?;
    rig.finish()
}

async fn a_worker_whose_thread_is_stuck_loses_its_shards_and_exits(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 2)?).await?;
    let sick = rig.member(&stall_one(&t, &rig, "spin").await?)?.process();
    eventually("it exits", || async { sick.exit_status().context("it runs") }).await?;
    ensure!(sick.log().contains("thread has been stuck"), "{}", sick.log());
    cure(&t).await?;
    restart_the_dead(&rig).await?;
    rig.wait_all_serving().await?;
    rig.finish()
}

async fn a_slow_server_a_failing_key_and_a_pause_move_nothing(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::member("proxied")).await?;
    let rig = Rig::spawn(&t, options(&t, 1, 0)?).await?;
    for name in ["a", "b"] {
        rig.add(MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), ..MemberSpec::worker(name) })?;
    }
    rig.wait_all_serving().await?;
    let refused = t.add_namespace("refused").await?;
    let writes = |namespace: &str| Requests::to("patch", "configmaps").namespace(namespace);
    let faults = [
        proxy.inject(writes(t.namespace()), Fault::Hold),
        proxy.inject(writes(refused.namespace()), Fault::Status(403)),
    ];
    for (namespace, fault) in [&*t, &refused].into_iter().zip(&faults) {
        create(&t, namespace, "work", json!({})).await?;
        fault.wait_hits(1).await?;
    }

    let revision = rig.plan().await?.revision();
    for order in ["resume", "pause"] {
        rig.cli().run(&format!("{order} --no-wait")).await?;
        consistently(faulty_worker::timers().stall() * 3 / 2, "nothing moves", || async {
            let status = rig.json("status").await?;
            ensure!(status["revision"] == revision && status["stalled"] == json!([]), "{status}");
            Ok(())
        })
        .await?;
    }
    drop(faults);
    rig.finish()
}
