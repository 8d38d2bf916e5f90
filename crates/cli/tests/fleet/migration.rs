//! The plan and the orders move from the ConfigMap of commit 8a98d01 into a Lease.

use std::{fs, path::PathBuf, time::Instant};

use shoal_sharding::{Orders, Plan};
use shoal_testbed::{
    Fault, Fleet, FleetOptions, Identity, MemberSpec, Proxy, Release, Requests, Stock, harness::prelude::*,
};

use crate::{
    chart::{OTHER_BUILD, OTHER_CHART, OTHER_IMAGE, OWN_CLUSTER, Site, quick, stock_options},
    rig::{Rig, TIMER, expect_failure, idle_options, metric, options, wait_metric},
};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/plans");
const PLAN: &str = "shoal-plan";

pub fn tests() -> Vec<Test> {
    let mut tests = tests![
        what_was_released_migrates_whole_and_again_only_after_a_rollback,
        a_plan_that_cannot_be_migrated_is_neither_lost_nor_replaced,
        #[long]
        the_former_workers_are_waited_out_as_stock_is,
        #[slow]
        #[alone]
        the_two_builds_never_act_together_through_an_upgrade_and_a_rollback,
    ];
    tests.extend(OWN_CLUSTER.of(tests![
        #[slow]
        #[alone]
        helm_upgrades_and_rolls_back_with_no_step_taken
    ]));
    tests
}

/// Stores the ConfigMap as that build did, and returns it.
async fn store_fixture(t: &Context, name: &str) -> Result<Value> {
    let [plan, orders] = ["plan", "orders"].map(|file| fs::read_to_string(format!("{FIXTURES}/{name}/{file}.json")));
    if t.get_opt("configmap", PLAN).await?.is_some() {
        t.delete("configmap", PLAN).await?;
    }
    t.create(fixtures::config_map(PLAN).with(json!({"data": {"plan.json": plan?, "orders.json": orders?}}))).await
}

fn contents(config_map: &Value) -> Result<(Plan, Orders)> {
    let text = |key: &str| config_map["data"][key].as_str().with_context(|| format!("there is no {key}"));
    Ok((Plan::decode(text("plan.json")?)?, serde_json::from_str(text("orders.json")?)?))
}

/// Waits for the Lease to hold what `config_map` does, and returns its plan.
async fn expect_migrated(rig: &Rig, config_map: &Value) -> Result<Plan> {
    let (former, orders) = contents(config_map)?;
    eventually("the Lease has it all", || async {
        let stored = rig.directory.read_plan().await?.context("there is no plan")?;
        let plan = stored.plan?;
        ensure!(stored.orders.as_ref() == Some(&orders), "{:?}", stored.orders);
        ensure!(plan.layout() == former.layout() && plan.splits().wishes() == former.splits().wishes());
        ensure!(plan.drained() == former.drained() && plan.newest_epoch() >= former.newest_epoch());
        ensure!(plan.term() > former.term() && plan.revision() > former.revision());
        Ok(plan)
    })
    .await
}

async fn what_was_released_migrates_whole_and_again_only_after_a_rollback(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::member("leader")).await?;
    let _down = proxy.inject(Requests::writes().resource("configmaps"), Fault::Status(500));
    // The leader would forget the split namespace, which does not exist.
    let _unknown = proxy.inject(Requests::to("get", "namespaces"), Fault::Status(500));
    let (rig, first) = (Rig::spawn(&t, idle_options(&t, 0, 0)).await?, store_fixture(&t, "format-1").await?);
    rig.expect_refusal("handback", "still keeps its plan in a ConfigMap").await?;
    rig.add(MemberSpec::coordinator("leader").behind(&proxy))?;
    let (plan, former) = (expect_migrated(&rig, &first).await?, contents(&first)?.0);
    ensure!(plan.members() == former.members(), "the former workers were revoked with nobody to take their place");

    rig.add(MemberSpec::worker("new"))?;
    rig.wait_all_serving().await?;
    ensure!(rig.plan().await?.members().keys().all(|epoch| *epoch > former.newest_epoch()));
    rig.cli().run("undrain worker-2").await?;
    rig.restart("leader").await?;
    rig.wait_all_serving().await?;
    ensure!(rig.plan().await?.drained().is_empty(), "it was migrated a second time");
    ensure!(t.get("configmap", PLAN).await? == first);

    // The former release has led again, split every namespace, and handed back.
    rig.terminate("leader").await?;
    let (before, later) = (rig.plan().await?, store_fixture(&t, "format-2").await?);
    let led = contents(&later)?.0.in_next_term().in_next_term().encode();
    let later = t.patch("configmap", PLAN, json!({"data": {"plan.json": led}})).await?;
    rig.restart("leader").await?;
    let plan = expect_migrated(&rig, &later).await?;
    ensure!(plan.revision() > before.revision() && plan.members().keys().all(|it| *it > before.newest_epoch()));
    rig.finish()
}

async fn a_plan_that_cannot_be_migrated_is_neither_lost_nor_replaced(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::member("leader")).await?;
    let (rig, stored) = (Rig::spawn(&t, idle_options(&t, 0, 0)).await?, store_fixture(&t, "format-2").await?);
    let elected = rig.directory.coordinator_lease().hold(None, "former@127.0.0.1:1", TIMER).await?;
    rig.directory.coordinator_lease().release(&elected).await?;
    let unreadable = proxy.inject(Requests::to("get", "configmaps"), Fault::Status(500));
    let leader = rig.add(MemberSpec::coordinator("leader").behind(&proxy))?;
    let waits_for = async |cause: &str| {
        eventually(cause, || async {
            let (code, text) = leader.get("/readyz").await?;
            ensure!(code == 503 && text.contains(cause), "{text}");
            Ok(())
        })
        .await?;
        ensure!(rig.directory.read_plan().await?.is_none());
        Ok(())
    };
    waits_for("may be waiting to be migrated").await?;
    t.patch("configmap", PLAN, json!({"data": {"orders.json": "{"}})).await?;
    unreadable.lift();
    waits_for("are damaged").await?;

    let huge: Value = serde_json::from_str(&contents(&stored)?.0.encode())?;
    let huge = huge.with(json!({"relabelling": Vec::from_iter((0..5000).map(|number| format!("team-{number}")))}));
    t.patch("configmap", PLAN, json!({"data": {"plan.json": huge.to_string(), "orders.json": "{}"}})).await?;
    expect_failure(&leader.process(), &["cannot be migrated", "120 KiB"]).await?;
    t.patch("configmap", PLAN, json!({"data": stored["data"]})).await?;
    rig.restart("leader").await?;
    expect_migrated(&rig, &stored).await?;
    rig.finish()
}

/// With no order, and although a former worker keeps renewing the Lease.
async fn the_former_workers_are_waited_out_as_stock_is(t: Context) -> Result<()> {
    let mut options = idle_options(&t, 1, 1);
    options.coordinator_args.push("--standby".into());
    let directory = crate::rig::directory(&t);
    let (lease, former, duration) =
        (directory.manager_lease(t.namespace()), directory.former_identity(), TIMER * 3 / 2);
    lease.hold(None, &former, duration).await?;
    let rig = Rig::spawn(&t, options).await?;
    let mut renewed = Instant::now();
    let displaced = async {
        while let Some(seen) = lease.read().await?.filter(|seen| seen.record.holder == former) {
            let began = Instant::now();
            if lease.hold(Some(&seen), &former, duration).await.is_ok() {
                renewed = began;
            }
            tokio::time::sleep(TIMER / 10).await;
        }
        anyhow::Ok(())
    };
    tokio::time::timeout(Duration::from_secs(60), displaced).await.context("the Lease was never claimed")??;
    wait_metric(&rig.member("worker-0")?, "shoal_worker_active", 1.0).await?;
    ensure!(renewed.elapsed() > duration, "a worker was active while a former one could still write");
    rig.wait_all_serving().await?;
    rig.finish()
}

/// The upgrade step is skipped, no worker ever stops, and there is no fence.
async fn the_two_builds_never_act_together_through_an_upgrade_and_a_rollback(t: Context) -> Result<()> {
    let binary =
        std::env::var_os(OTHER_BUILD).with_context(|| format!("set {OTHER_BUILD}, as .ci/full migration does"))?;
    let mut options = options(&t, 0, 0);
    options.coordinator_args.extend(["--standby", "--fence=timer"].map(String::from));
    options.worker_args.push("--controllers=replicaset,job".into());
    let old = Fleet::spawn(t.cluster(), FleetOptions { binary: PathBuf::from(binary), ..options.clone() })?;
    let (new, mark) = (Rig::spawn(&t, options).await?, t.cluster().audit()?.mark()?);
    old.add(MemberSpec::coordinator("old-leader"))?;
    for name in ["old-0", "old-1", "old-2"] {
        old.add(MemberSpec::worker(name))?;
    }
    eventually("the old build takes over", || async { old.cli().run("takeover --force").await }).await?;
    old.wait_all_serving().await?;
    for order in [&format!("split {}", t.namespace()), "drain old-2", "pause job"] {
        old.cli().run(order).await?;
    }

    let names = Vec::from_iter((0..6).map(|number| format!("churn{number}")));
    let churn = async {
        for name in &names {
            t.create(fixtures::replica_set(name, 0)).await?;
        }
        for (step, name) in names.iter().cycle().enumerate() {
            t.patch("replicaset", name, json!({"spec": {"replicas": (step / names.len() + 1) % 2}})).await?;
            tokio::time::sleep(Duration::from_millis(150)).await;
        }
        anyhow::Ok(())
    };
    let writers = || {
        let audit = t.cluster().audit()?;
        let is_work =
            |it: &shoal_testbed::AuditEvent| ["pods", "replicasets"].iter().any(|kind| it.resource.starts_with(kind));
        let mut writes = audit.events_since(mark, |it| it.is_write() && it.is_from_manager() && is_work(it))?;
        writes.sort_by_key(|write| write.received);
        let mut builds = Vec::from_iter(writes.iter().map(|it| if it.user.contains("old-") { "old" } else { "new" }));
        builds.dedup();
        anyhow::Ok(builds)
    };
    let wait_for_spell = async |count: usize| {
        eventually("the other build writes", || async {
            (writers()?.len() >= count).then_some(()).context("it has not")
        })
        .await?;
        tokio::time::sleep(TIMER).await;
        anyhow::Ok(())
    };
    let story = async {
        wait_for_spell(1).await?;
        for (spell, name) in [(2, "new-0"), (4, "new-1")] {
            old.terminate("old-leader").await?;
            new.add(MemberSpec::coordinator("new-leader"))?;
            expect_migrated(&new, &t.get("configmap", PLAN).await?).await?;
            new.add(MemberSpec::worker(name))?;
            wait_for_spell(spell).await?;
            ensure!(metric(&new.member("new-leader")?, "shoal_plan_rebuilds_total").await? == 0.0);
            if spell == 2 {
                // As the upgrade step leaves the ConfigMap. The new worker must not hold on to the Lease.
                old.cli().run("handback --no-wait").await?;
                new.terminate("new-leader").await?;
                old.restart("old-leader").await?;
                wait_metric(&new.member(name)?, "shoal_worker_active", 0.0).await?;
                eventually("the old build takes over", || async { old.cli().run("takeover --force").await }).await?;
                wait_for_spell(3).await?;
                old.cli().run("undrain old-2").await?;
            }
        }
        anyhow::Ok(())
    };
    tokio::select! {
        result = churn => result?,
        result = story => result?,
    }
    ensure!(writers()? == ["old", "new", "old", "new"], "the builds wrote in these spells: {:?}", writers()?);
    old.members().iter().try_for_each(|member| member.process().check())?;
    new.finish()
}

/// No stock runs, so the two builds must roll each other's pods.
async fn helm_upgrades_and_rolls_back_with_no_step_taken(t: Context) -> Result<()> {
    let chart = std::env::var(OTHER_CHART).with_context(|| format!("set {OTHER_CHART}, as .ci/full migration does"))?;
    let (site, old) = (Site::new(&t, "kube-system", "shoal").await?, Release::new(t.cluster(), "kube-system")?);
    let outcome = async {
        let stock = Stock::start(t.cluster(), stock_options()).await?;
        let values = quick().with(json!({"takeover": true, "forceTakeover": true}));
        old.with_chart(chart).install(&values.clone().with(json!({"image": {"tag": "other"}}))).await?;
        drop(stock);
        site.fleet.cli().run(&format!("split {}", t.namespace())).await?;

        site.release.upgrade(&values).await?;
        site.wait_serving(4, Release::IMAGE).await?;
        let plan = t.within("kube-system").get("lease", PLAN).await?;
        ensure!(plan["metadata"]["annotations"].to_string().contains(t.namespace()), "the split is lost: {plan}");
        site.release.roll_back(1).await?;
        site.wait_serving(4, OTHER_IMAGE).await?;

        site.release.upgrade(&quick()).await?;
        site.wait_serving(4, Release::IMAGE).await?;
        site.uninstall_leaves_only(&Stock::spawn(t.cluster(), stock_options())?).await
    };
    site.explain(outcome.await)
}
