//! The stored plan is damaged, deleted, put back, or written by a newer release.

use std::time::Instant;

use shoal_api::{ClusterError, PLAN_KEY};
use shoal_sharding::{Epoch, Instance, Layout, Member, Plan, handoff::Profile};
use shoal_testbed::{Fault, Identity, MemberSpec, Proxy, Requests, harness::prelude::*};

use crate::rig::{NO_CONTROLLERS, Rig, TIMER, TIMER_FLAGS, expect_failure, idle_options, wait_metric};

pub fn tests() -> Vec<Test> {
    tests![
        a_lost_plan_is_rebuilt_with_new_epochs_and_waits_out_the_timer,
        a_restore_is_noticed_although_no_version_goes_back,
        a_new_leader_rebuilds_a_plan_that_it_never_saw,
        a_plan_in_a_newer_format_is_left_alone,
        what_a_newer_release_added_to_the_plan_survives,
        of_two_first_writes_only_one_is_stored,
        a_full_plan_is_served_and_refuses_to_grow,
    ]
}

const PLAN: &str = "shoal-plan";

async fn overwrite(t: &Context, text: &str) -> Result<()> {
    t.patch("lease", PLAN, json!({"metadata": {"annotations": {PLAN_KEY: text}}})).await.map(drop)
}

async fn stored_text(t: &Context) -> Result<String> {
    Ok(t.get("lease", PLAN).await?["metadata"]["annotations"][PLAN_KEY].as_str().context("no plan")?.into())
}

async fn expect_rebuild(rig: &Rig, lost: &Plan, since: Instant, rebuilds: f64) -> Result<()> {
    wait_metric(&rig.member("coordinator-0")?, "shoal_plan_rebuilds_total", rebuilds).await?;
    let renewed = |(epoch, member): (&Epoch, &Member)| Some(*epoch) > lost.epoch_of(member.instance);
    eventually("every worker has a higher epoch", || async {
        let plan = rig.plan().await?;
        ensure!(plan.members().len() == 2 && plan.members().iter().all(renewed), "{:?}", plan.members());
        Ok(())
    })
    .await?;
    rig.wait_all_serving().await?;
    ensure!(since.elapsed() > TIMER, "shards were granted while a former owner could still write");
    Ok(())
}

async fn a_lost_plan_is_rebuilt_with_new_epochs_and_waits_out_the_timer(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    let old_copy = stored_text(&t).await?;
    for (round, replacement) in [Some("{\"format\":1,"), None, Some(&old_copy)].into_iter().enumerate() {
        let (lost, since) = (rig.plan().await?, Instant::now());
        match replacement {
            Some(text) => overwrite(&t, text).await?,
            None => t.delete("lease", PLAN).await?,
        }
        expect_rebuild(&rig, &lost, since, round as f64 + 1.0).await?;
    }
    rig.finish()
}

/// As with `etcdutl snapshot restore --bump-revision`, when the Lease is renewed before a worker has read it.
async fn a_restore_is_noticed_although_no_version_goes_back(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    let system = t.within("kube-system");
    let writes = |lease: &Value| lease["metadata"]["annotations"]["shoal.dev/writes"].as_str()?.parse::<u64>().ok();
    let snapshot = system.get("lease", t.namespace()).await?;
    // Workers read about as often as it is written, so they have all seen more than it can catch up with.
    system.wait_for("lease", t.namespace(), |lease| writes(lease) > writes(&snapshot).map(|then| then + 8)).await?;

    let lost = rig.plan().await?;
    let restored = json!({"metadata": {"annotations": snapshot["metadata"]["annotations"]}});
    system.patch("lease", t.namespace(), restored).await?;
    eventually("every worker has started afresh", || async {
        let plan = rig.plan().await?;
        let is_new = |epoch| !lost.members().contains_key(epoch);
        ensure!(plan.members().len() == 2 && plan.members().keys().all(is_new), "{:?}", plan.members());
        Ok(())
    })
    .await?;
    rig.wait_all_serving().await?;
    rig.finish()
}

async fn a_new_leader_rebuilds_a_plan_that_it_never_saw(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    let lost = rig.plan().await?;
    rig.terminate("coordinator-0").await?;
    t.delete("lease", PLAN).await?;
    let since = Instant::now();
    rig.restart("coordinator-0").await?;
    expect_rebuild(&rig, &lost, since, 1.0).await?;
    rig.finish()
}

async fn a_plan_in_a_newer_format_is_left_alone(t: Context) -> Result<()> {
    const NEWER: &str = r#"{"format":3,"anything":[]}"#;
    let rig = Rig::start(&t, idle_options(&t, 1, 1)).await?;
    let (worker, message) = (rig.member("worker-0")?, ["shoal-plan", "format 3", "newer release"]);
    let good = stored_text(&t).await?;
    overwrite(&t, NEWER).await?;
    expect_failure(&rig.member("coordinator-0")?.process(), &message).await?;
    expect_failure(&rig.restart("coordinator-0").await?.process(), &message).await?;
    wait_metric(&worker, "shoal_worker_active", 0.0).await?;
    let (code, text) = worker.get("/readyz").await?;
    ensure!(code == 503 && text.contains("format 3"), "{text}");
    ensure!(stored_text(&t).await? == NEWER);

    overwrite(&t, &good).await?;
    rig.restart("coordinator-0").await?;
    rig.wait_all_serving().await?;
    rig.finish()
}

async fn what_a_newer_release_added_to_the_plan_survives(t: Context) -> Result<()> {
    let seed: Value = serde_json::from_str(&Plan::new(Layout::splitting(["shop"])).encode())?;
    let seed = seed.with(json!({"frozen": ["job"], "shards": {"time-travel": {"waitMs": 1}}}));
    let metadata = json!({"name": PLAN, "annotations": {PLAN_KEY: seed.to_string()}});
    t.create(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata})).await?;
    let rig = Rig::start(&t, idle_options(&t, 1, 1)).await?;
    rig.add(MemberSpec::worker("joiner"))?;
    rig.wait_all_serving().await?;
    let stored: Value = serde_json::from_str(&stored_text(&t).await?)?;
    for path in ["/frozen", "/shards/time-travel", "/split"] {
        ensure!(stored.pointer(path) == seed.pointer(path), "{path} changed: {stored}");
    }
    rig.finish()
}

async fn of_two_first_writes_only_one_is_stored(t: Context) -> Result<()> {
    let (directory, plan) = (crate::rig::directory(&t), Plan::new(Layout::default()));
    let version = directory.write_plan(&plan, None).await?;
    for second in [plan.clone(), plan.in_next_term()] {
        let written = directory.write_plan(&second, None).await;
        ensure!(matches!(written, Err(ClusterError::Conflict(_))), "{written:?}");
    }
    ensure!(directory.read_plan().await?.is_some_and(|stored| stored.version == version));
    Ok(())
}

async fn a_full_plan_is_served_and_refuses_to_grow(t: Context) -> Result<()> {
    let long = "a".repeat(253);
    let newcomer = Profile { manager_lease: long.clone(), ..Profile::new(&long, Instance(1)) };
    let draining = |count: usize| {
        let plan = json!({
            "format": 1, "term": 1, "revision": 1, "newestEpoch": 0, "workers": [], "shards": {},
            "split": Vec::from_iter((0..1920).map(|number| format!("gone{number:04}"))),
            "drained": Vec::from_iter((0..count).map(|number| format!("{number:0253}"))),
        });
        Plan::decode(&plan.to_string()).ok()
    };
    let full = (320..400).filter_map(draining).find(|plan| plan.has_room_for(&newcomer).is_err());
    let rig = Rig::spawn(&t, idle_options(&t, 0, 1)).await?;
    rig.directory.write_plan(&full.context("no plan is full")?, None).await?;
    // The leader would forget the namespaces that do not exist.
    let proxy = Proxy::start(t.cluster(), &Identity::member("leader")).await?;
    let _unknown = proxy.inject(Requests::all().when(|it| it.name.starts_with("gone")), Fault::Status(500));
    rig.add(MemberSpec::coordinator("leader").behind(&proxy))?;
    rig.wait_all_serving().await?;

    rig.expect_refusal(&format!("split {}", t.namespace()), "120 KiB").await?;
    let lease = format!("--leader-elect-resource-name={long}");
    let arguments = [&["worker", "-n", t.namespace(), NO_CONTROLLERS, "--name", &long, &lease][..], &TIMER_FLAGS];
    expect_failure(&crate::rig::spawn(&t, &arguments.concat())?, &["240 KiB", "fewer workers"]).await?;
    ensure!(rig.status().await?.settled);
    rig.finish()
}
