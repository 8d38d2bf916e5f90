//! Planned moves: `drain`, `undrain`, `rebalance`, weights, and rolling restarts.

use futures::future::try_join_all;
use shoal_sharding::Slot;
use shoal_testbed::{MemberSpec, Objects, harness::prelude::*};

use crate::rig::{Rig, idle_options, metric, options};

pub fn tests() -> Vec<Test> {
    tests![
        a_worker_stays_drained_until_it_is_undrained,
        status_shows_weights_and_the_flags_that_differ,
        #[alone]
        #[long]
        a_rolling_restart_under_load_makes_no_extra_pod,
        #[alone]
        rebalancing_does_what_its_dry_run_says,
    ]
}

async fn shares(rig: &Rig) -> Result<Vec<usize>> {
    Ok(rig.status().await?.workers.iter().map(|worker| worker.shards).collect())
}

async fn a_worker_stays_drained_until_it_is_undrained(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    rig.expect_refusal("drain nobody", "no worker named \"nobody\"").await?;
    ensure!(rig.cli().run("drain worker-0").await?.contains("worker-0 is drained"));
    ensure!(shares(&rig).await? == [0, 256]);
    rig.expect_refusal("drain worker-1", "no other worker could take").await?;

    rig.restart("worker-0").await?;
    eventually("it is back, and drained", || async {
        let status = rig.json("status").await?;
        ensure!(status["workers"][0]["state"] == "Drained" && status["settled"] == true, "{status}");
        Ok(())
    })
    .await?;
    ensure!(shares(&rig).await? == [0, 256]);
    rig.cli().run("undrain worker-0").await?;
    ensure!(shares(&rig).await? == [128, 128] && rig.status().await?.settled);
    rig.finish()
}

async fn status_shows_weights_and_the_flags_that_differ(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 1)).await?;
    let args = ["--weight=3", "--node-eviction-rate=0.5"].map(String::from).into();
    rig.add(MemberSpec { args, ..MemberSpec::worker("worker-1") })?;
    rig.wait_all_serving().await?;
    ensure!(shares(&rig).await? == [64, 192]);
    let differences = rig.json("status").await?["differences"].take();
    let difference = |value: Value, worker| json!({"flag": "node-eviction-rate", "value": value, "workers": [worker]});
    ensure!(
        differences == json!([difference(Value::Null, "worker-0"), difference(json!("0.5"), "worker-1")]),
        "{differences}"
    );
    ensure!(rig.cli().run("status").await?.contains("node-eviction-rate is not given on worker-0; 0.5 on worker-1"));
    rig.finish()
}

async fn a_rolling_restart_under_load_makes_no_extra_pod(t: Context) -> Result<()> {
    const REPLICAS: usize = 3;
    let rig = Rig::start(&t, options(&t, 2, 3)).await?;
    let names: Vec<_> = (0..6).map(|index| index.to_string()).collect();
    let namespaces = try_join_all(names.iter().map(|name| t.add_namespace(name))).await?;
    for namespace in &namespaces {
        namespace.wait_for("serviceaccount", "default", |_| true).await?;
        namespace.create(fixtures::deployment("web", REPLICAS as u32)).await?;
    }
    let rolled_out = || try_join_all(namespaces.iter().map(|namespace| namespace.wait_rolled_out("web")));
    rolled_out().await?;

    let members = rig.members();
    for (round, member) in members.iter().enumerate() {
        let change = json!({"spec": {"template": {"metadata": {"annotations": {"round": round.to_string()}}}}});
        try_join_all(namespaces.iter().map(|namespace| namespace.patch("deployment", "web", change.clone()))).await?;
        rig.restart(member.name()).await?;
        rig.wait_all_serving().await?;
        rolled_out().await?;
    }
    let created = t.cluster().audit()?.events(|event| {
        let is_ours = namespaces.iter().any(|namespace| namespace.namespace() == event.namespace);
        is_ours && event.verb == "create" && event.resource == "pods" && event.succeeded()
    })?;
    ensure!(created.len() == namespaces.len() * REPLICAS * (members.len() + 1), "{} pods were made", created.len());
    ensure!(metric(&rig.leader().await?, "shoal_worker_revocations_total").await? == 0.0);
    rig.finish()
}

async fn rebalancing_does_what_its_dry_run_says(t: Context) -> Result<()> {
    const SETS: usize = 100;
    let mut options = options(&t, 1, 2);
    options.worker_args.push("--controllers=replicaset".into());
    // So patient that it relieves nobody of its own accord.
    options.coordinator_args.push("--leader-elect-lease-duration=900s".into());
    let rig = Rig::start(&t, options).await?;
    let before = rig.owners().await?;
    let home = |suffix: &String| Slot::home(&t.unique(suffix));
    let mut suffixes: Vec<_> =
        (0..50).map(|n| n.to_string()).filter(|it| before[&home(it).into()] == "worker-0").collect();
    suffixes.sort_by_key(home);
    suffixes.dedup_by_key(|suffix| home(suffix));
    let mut namespaces: Vec<Objects> = Vec::new();
    for suffix in &suffixes[..4] {
        let namespace = t.add_namespace(suffix).await?;
        try_join_all((0..SETS).map(|n| namespace.create(fixtures::replica_set(&format!("set-{n}"), 0)))).await?;
        namespaces.push(namespace);
    }
    eventually("the hot slots come first, and name their namespaces", || async {
        let table = rig.cli().run("shards").await?;
        let top = table.lines().skip(1).take(4).collect::<String>();
        ensure!(namespaces.iter().all(|namespace| top.contains(namespace.namespace())), "{top}");
        Ok(())
    })
    .await?;

    let preview = rig.json("rebalance --dry-run").await?;
    let heaviest =
        |moves: &Value, when: &str| [0, 1].map(|worker| moves["workers"][worker][when].as_u64()).into_iter().max();
    ensure!(heaviest(&preview, "after") < heaviest(&preview, "before") && rig.owners().await? == before, "{preview}");
    let done = rig.json("rebalance").await?;
    let after = rig.owners().await?;
    let moves = done["moves"].as_array().context("no moves")?;
    ensure!(
        !moves.is_empty() && after.iter().filter(|(shard, owner)| before[shard] != **owner).count() == moves.len(),
        "{done}"
    );
    rig.finish()
}
