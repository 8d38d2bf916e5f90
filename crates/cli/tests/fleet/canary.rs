//! A worker that tries a new build on a few slots.

use shoal_sharding::{Shard, Slot};
use shoal_testbed::{MemberSpec, harness::prelude::*};

use crate::{
    chart_values::Rendered,
    rig::{self, Rig, expect_failure, idle_options},
};

pub fn tests() -> Vec<Test> {
    tests![
        a_canary_serves_just_its_slots_and_is_drained_if_it_fails,
        a_share_that_makes_no_sense_is_refused,
        the_charts_canary_is_a_worker_with_another_image,
    ]
}

async fn a_canary_serves_just_its_slots_and_is_drained_if_it_fails(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    let (before, args) = (rig.owners().await?, ["--canary-percent=1", "--canary-namespaces=shop,default"]);
    rig.add(MemberSpec { args: args.map(String::from).into(), ..MemberSpec::worker("new") })?;
    let moved = async || -> Result<Vec<Shard>> {
        rig.wait_all_serving().await?;
        Ok(rig.owners().await?.into_iter().filter(|(_, owner)| owner == "new").map(|(shard, _)| shard).collect())
    };
    let share = [26, 217, 253, 254, 255].map(|slot| Shard::Slot(Slot(slot)));
    ensure!(moved().await? == share);
    ensure!(rig.owners().await?.iter().all(|(shard, owner)| share.contains(shard) || before[shard] == *owner));
    let status = rig.cli().run("status").await?;
    ensure!(status.contains("new serves 5 of 5 slots"), "{status}");

    rig.kill("new").await?;
    rig.restart("new").await?;
    eventually("it is back, and drained", || async {
        let status = rig.json("status").await?;
        let canary = &status["workers"][0];
        ensure!(status["settled"] == true && canary["state"] == "Drained" && canary["shards"] == 0, "{status}");
        Ok(())
    })
    .await?;
    rig.cli().run("undrain new").await?;
    ensure!(moved().await? == share);
    rig.finish()
}

async fn a_share_that_makes_no_sense_is_refused(t: Context) -> Result<()> {
    for (flag, value) in [("--canary-percent", "0"), ("--canary-percent", "101"), ("--canary-namespaces", "shop,Big")] {
        expect_failure(&rig::spawn(&t, &["worker", &format!("{flag}={value}")])?, &[flag]).await?;
    }
    Ok(())
}

async fn the_charts_canary_is_a_worker_with_another_image(t: Context) -> Result<()> {
    let values = json!({"canary": {"image": "shoal:next", "namespaces": ["shop", "blog"], "extraArgs": ["--v=4"]}});
    let pods = Rendered::new(&t, &values).await?.pod_specs();
    let mut workers = Vec::from_iter(pods.into_iter().filter(|pod| pod["containers"][0]["name"] == "worker"));
    workers.sort_by_key(|pod| pod["containers"][0]["image"] == "shoal:next");
    let [worker, canary] = &mut workers[..] else { bail!("the workers are {workers:?}") };
    let container = &mut worker["containers"][0];
    container["image"] = json!("shoal:next");
    let args = container["args"].as_array_mut().context("it has no arguments")?;
    args.extend(["--v=4", "--canary-percent=5", "--canary-namespaces=shop,blog"].map(Value::from));
    ensure!(worker == canary, "{worker}\n{canary}");
    Ok(())
}
