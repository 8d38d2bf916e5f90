//! `status`, `workers`, `shards` and `locate`.

use shoal_sharding::{Class, Layout, Plan, Shard};
use shoal_testbed::harness::prelude::*;

use crate::rig::{self, Rig, idle_options};

pub fn tests() -> Vec<Test> {
    tests![the_views_agree_with_the_plan_in_every_format, locate_follows_owners_in_a_split_namespace]
}

fn words(line: Option<&str>) -> Vec<&str> {
    line.unwrap_or_default().split_whitespace().collect()
}

async fn the_views_agree_with_the_plan_in_every_format(t: Context) -> Result<()> {
    let mut options = idle_options(&t, 1, 2);
    options.coordinator_args.push("--advertise-address=localhost".into());
    let rig = Rig::start(&t, options).await?;
    ensure!(rig.directory.leader().await?.address.starts_with("localhost:"));
    let (cli, owners) = (rig.cli(), rig.owners().await?);

    let status = rig.json("status").await?;
    ensure!(status["settled"] == true && status["leader"] == "coordinator-0" && status["served"] == 256, "{status}");
    ensure!(status["managerLeases"][0]["held"] == true && status["workers"][1]["shards"] == 128, "{status}");
    let table = cli.run("status").await?;
    ensure!(table.contains("shoal (settled)") && table.contains("256 served, 0 unserved"), "{table}");

    let workers: Value = serde_saphyr::from_str(&cli.run("workers -o yaml").await?)?;
    ensure!(workers[0]["name"] == "worker-0" && workers[0]["state"] == "Active", "{workers}");
    let (narrow, wide) = (cli.run("workers").await?, cli.run("workers -o wide").await?);
    ensure!(words(narrow.lines().nth(2)).starts_with(&["worker-1", "Active", "128", "128"]), "{narrow}");
    ensure!(wide.contains("EPOCH") && !narrow.contains("EPOCH"), "{wide}");

    let shards = rig.json("shards").await?;
    for (index, shard) in Shard::all().enumerate() {
        let (owner, state) = owners.get(&shard).map_or(("", "Unassigned"), |owner| (owner, "Serving"));
        let row = &shards[index];
        ensure!(row["shard"] == shard.to_string() && row["worker"] == owner && row["state"] == state, "{row}");
    }

    for target in ["namespace/shop", "deploy/web --in shop", "Deployment.apps/web --in shop", "pods/any --in shop"] {
        let location = rig.json(&format!("locate {target}")).await?;
        ensure!(location["slot"] == 217 && location["worker"] == shards[217]["worker"], "{target}: {location}");
    }
    for (target, cause) in [("widget/x", "no kind called"), ("node/x", "in no namespace"), ("ns/A_B", "lower-case")] {
        let output = cli.output(&["locate", target]).await?;
        ensure!(!output.status.success() && output.stderr.contains(cause), "{target}: {}", output.stderr);
    }
    rig.finish()
}

async fn locate_follows_owners_in_a_split_namespace(t: Context) -> Result<()> {
    let layout = Layout::splitting([t.namespace()]);
    rig::directory(&t).write_plan(&Plan::new(layout.clone()), None).await?;
    let rig = Rig::start(&t, idle_options(&t, 1, 1)).await?;
    let set = t.create(fixtures::replica_set("web-5d4f8c7b9", 0)).await?;
    let owner = fixtures::owner_reference(&set).with(json!({"controller": true}));
    t.create(fixtures::pod("one").with(json!({"metadata": {"ownerReferences": [owner]}}))).await?;

    let family = layout.workload_slot(Class::Workload, t.namespace(), "web");
    for target in ["deployment/web", "rs/web-5d4f8c7b9", "pod/one"] {
        let location = rig.json(&format!("locate {target} --in {}", t.namespace())).await?;
        ensure!(
            location["slot"] == family.0
                && location["split"] == true
                && location["reason"].to_string().contains("/web"),
            "{target}: {location}"
        );
    }
    rig.finish()
}
