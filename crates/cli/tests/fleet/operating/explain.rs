//! `shoal explain`, and the queues in `shoal top`.

use shoal_testbed::{Fault, Requests, Signal, harness::prelude::*};

use super::{items, shoal};
use crate::rig::Rig;

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        explain_follows_a_deployment_from_stuck_to_done
    ]
}

async fn explain_follows_a_deployment_from_stuck_to_done(t: Context) -> Result<()> {
    let (rig, proxy) =
        Rig::behind_proxy(&t, &["--controllers=deployment,replicaset,endpointslice,clusterrole-aggregation"]).await?;
    let line = format!("explain deployment/web --in {}", t.namespace());
    let says = async |phrases: &[&str]| {
        eventually("it says why", || async { shoal(&t, &line).await?.expect(0, phrases) }).await
    };
    says(&["does not exist", "proxied"]).await?;

    let refusal = proxy.inject(Requests::to("create", "pods").namespace(t.namespace()), Fault::Status(403));
    t.create(fixtures::deployment("web", 1)).await?;
    t.create(fixtures::service("web")).await?;
    says(&["replicaset has failed", "tries again in", "Last error:", "ReplicaFailure"]).await?;
    let report = rig.json(&line).await?;
    let controllers: Vec<_> = items(&report["keys"]).map(|key| &key["controller"]).collect();
    ensure!(controllers == ["deployment", "replicaset"] && report["worker"] == "proxied", "{report:#}");
    ensure!(report["keys"][1]["lastFailure"]["error"].as_str().is_some_and(|error| !error.is_empty()), "{report:#}");
    let top = rig.json("top --interval=100ms").await?;
    ensure!(items(&top["queues"]).any(|queue| queue["name"] == "replicaset" && queue["work"]["failing"] == 1), "{top}");

    rig.cli().run("pause deployment").await?;
    t.kubectl("scale deployment/web --replicas=2").await?;
    says(&["shoal resume deployment", "is in the queue of deployment"]).await?;
    refusal.lift();
    rig.cli().run("resume").await?;
    t.wait_rolled_out("web").await?;
    says(&["nothing holds it up", "Last error:"]).await?;

    let role = rig.json("explain clusterrole/admin").await?;
    ensure!(role["slot"].is_null() && role["keys"][0]["controller"] == "clusterrole-aggregation", "{role:#}");

    rig.member("proxied")?.process().signal(Signal::STOP)?;
    shoal(&t, &line).await?.expect(0, &["worker proxied did not say"])?;
    rig.finish()
}
