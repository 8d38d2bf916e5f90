//! Deployments in a namespace that is split over all slots.

use std::collections::BTreeSet;

use shoal_sharding::{Class, Layout, Plan, Slot};
use shoal_testbed::harness::prelude::*;

use crate::{
    labels::slot_label,
    rig::{Rig, options},
};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        deployments_in_a_split_namespace_spread_roll_and_are_collected
    ]
}

const DEPLOYMENTS: usize = 8;
const REPLICAS: usize = 2;

async fn wait_published(t: &Context, count: usize) -> Result<()> {
    eventually("the Service has just the pods of every slot", || async {
        let pods: BTreeSet<_> =
            t.list("pods", "tier=front").await?.iter().map(|pod| pod["metadata"]["uid"].to_string()).collect();
        let slices = t.list("endpointslices", "kubernetes.io/service-name=front").await?;
        let endpoints = slices.iter().filter_map(|slice| slice["endpoints"].as_array()).flatten();
        let published: BTreeSet<_> = endpoints.map(|endpoint| endpoint["targetRef"]["uid"].to_string()).collect();
        ensure!(pods.len() == count && published == pods, "{} pods, {} published", pods.len(), published.len());
        Ok(())
    })
    .await
}

async fn deployments_in_a_split_namespace_spread_roll_and_are_collected(t: Context) -> Result<()> {
    let layout = Layout::splitting([t.namespace()]);
    crate::rig::directory(&t).write_plan(&Plan::new(layout.clone()), None).await?;
    let rig = Rig::start(&t, options(&t, 1, 3)).await?;

    // Names that reach beyond the home slot's worker, whatever the namespace is called.
    let owners = rig.owners().await?;
    let slot = |name: &str| layout.workload_slot(Class::Workload, t.namespace(), name);
    let is_away = |name: &String| owners[&slot(name).into()] != owners[&Slot::home(t.namespace()).into()];
    let (away, at_home): (Vec<_>, Vec<_>) = (0..100).map(|index| format!("web{index}")).partition(is_away);
    let names = [&away[..DEPLOYMENTS - 2], &at_home[..2]].concat();

    t.create(fixtures::service("front").with(json!({"spec": {"selector": {"app": null, "tier": "front"}}}))).await?;
    for name in &names {
        let tier = json!({"spec": {"template": {"metadata": {"labels": {"tier": "front"}}}}});
        t.create(fixtures::deployment(name, REPLICAS as u32).with(tier)).await?;
    }
    for name in &names {
        t.wait_rolled_out(name).await?;
        t.kubectl(&format!("set image deployment/{name} app=app:2")).await?;
    }
    for name in &names {
        t.wait_rolled_out(name).await?;
        let pods = t.wait_count("pods", &format!("app={name}"), REPLICAS).await?;
        ensure!(pods.iter().all(|pod| slot_label(pod) == Some(&slot(name).to_string())), "{name} is not in one slot");
        let location = rig.json(&format!("locate deployment/{name} --in {}", t.namespace())).await?;
        ensure!(location["worker"] == owners[&slot(name).into()], "{location}");
    }
    wait_published(&t, DEPLOYMENTS * REPLICAS).await?;
    ensure!(t.count_writes("create", "pods")? == 2 * DEPLOYMENTS * REPLICAS);

    // A ConfigMap stays in the home slot, whose worker does not see its owner.
    for (name, cascade) in names.iter().zip([Cascade::Background, Cascade::Foreground, Cascade::Orphan]) {
        let owner = fixtures::owner_reference(&t.get("deployment", name).await?);
        t.create(fixtures::config_map(name).with(json!({"metadata": {"ownerReferences": [owner]}}))).await?;
        t.delete_cascading("deployment", name, cascade).await?;
        t.wait_gone("deployment", name).await?;
        match cascade {
            Cascade::Orphan => ensure!(t.get("configmap", name).await?["metadata"]["ownerReferences"].is_null()),
            _ => t.wait_gone("configmap", name).await?,
        }
    }
    wait_published(&t, (DEPLOYMENTS - 2) * REPLICAS).await?;

    // A Deployment of another name, on another worker, adopts what was orphaned, and restarts no pod.
    let heir = &at_home[2];
    let template = json!({"metadata": {"labels": {"tier": "front"}}});
    let mut deployment = fixtures::deployment(&names[2], REPLICAS as u32)
        .with(json!({"metadata": {"name": heir}, "spec": {"template": template}}));
    deployment["spec"]["template"]["spec"]["containers"][0]["image"] = json!("app:2");
    t.create(deployment).await?;
    t.wait_rolled_out(heir).await?;
    ensure!(t.count_writes("create", "pods")? == 2 * DEPLOYMENTS * REPLICAS);
    t.delete("deployment", heir).await?;
    wait_published(&t, (DEPLOYMENTS - 3) * REPLICAS).await?;
    rig.finish()
}
