//! The chart's canary, from its installation to its removal.

use std::collections::BTreeSet;

use shoal_sharding::Slot;
use shoal_testbed::{Release, Stock, harness::prelude::*};

use super::{OTHER_IMAGE, OWN_CLUSTER, Site, quick, stock_options};
use crate::rig;

pub fn tests() -> Vec<Test> {
    OWN_CLUSTER.of(tests![
        #[alone]
        #[long]
        a_canary_serves_only_its_named_namespace
    ])
}

async fn a_canary_serves_only_its_named_namespace(t: Context) -> Result<()> {
    let site = Site::new(&t, t.namespace(), "tried").await?;
    site.explain(try_a_canary(&t, &site).await)
}

async fn try_a_canary(t: &Context, site: &Site) -> Result<()> {
    let (stock, staging) = (Stock::start(t.cluster(), stock_options()).await?, t.add_namespace("staging").await?);
    let other = ["default", "kube-public"].into_iter().find(|it| Slot::home(it) != Slot::home(staging.namespace()));
    let other = t.within(other.context("those two have different slots")?);
    let values = quick().with(json!({"fleet": "tried", "takeover": true, "forceTakeover": true}));
    let canary = json!({"canary": {"image": OTHER_IMAGE, "percent": 0, "namespaces": [staging.namespace()]}});
    site.release.install(&values.clone().with(canary)).await?;
    drop(stock);

    let status = site.fleet.wait_all_serving().await?;
    let canary = site.kubelet.containers().into_iter().find(|it| it.image == OTHER_IMAGE).context("no canary runs")?;
    let shares = BTreeSet::from_iter(status.workers.iter().map(|it| (it.name == canary.pod, it.shards == 1)));
    ensure!(shares == [(false, false), (true, true)].into(), "{}", site.fleet.cli().run("status").await?);
    ensure!(site.fleet.locate(staging.namespace()).await?.worker == canary.pod);

    let canary = site.fleet.member(&canary.pod)?;
    let job_runs = async || anyhow::Ok(canary.metrics().await?.sum("shoal_reconciles_total", &[("controller", "job")]));
    for (namespace, is_its) in [(&other, false), (&staging, true)] {
        t.cluster().kubectl(namespace.namespace()).run("create job once --image=sim/exit-0").await?;
        namespace.wait_count("pods", "job-name=once", 1).await?;
        eventually("the canary reconciles only its own Job", || async {
            ensure!((job_runs().await? > Some(0.0)) == is_its);
            Ok(())
        })
        .await?;
    }
    other.delete("job", "once").await?;

    site.release.upgrade(&values).await?;
    site.wait_serving(4, Release::IMAGE).await?;
    rig::expect_repair(&staging).await?;
    site.uninstall_leaves_only(&Stock::spawn(t.cluster(), stock_options())?).await
}
