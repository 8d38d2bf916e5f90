//! Deployments under a fleet that is being broken.

use std::collections::BTreeMap;

use shoal_sharding::Slot;
use shoal_testbed::{MemberSpec, harness::prelude::*};

use crate::rig::{Rig, options};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        #[long]
        stopping_any_process_in_mid_rollout_makes_no_pod_too_many,
        #[alone]
        each_worker_caches_only_its_share,
    ]
}

const REPLICAS: usize = 3;

#[derive(Clone, Copy, Debug)]
enum Blow {
    KillOwner,
    KillBystander,
    KillLeader,
    TerminateOwner,
}

async fn stopping_any_process_in_mid_rollout_makes_no_pod_too_many(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 2, 3)).await?;
    // One pod at a time, and a second for each, so that the blow lands in the middle.
    let slowly = json!({"minReadySeconds": 1, "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}});
    t.create(fixtures::deployment("web", REPLICAS as u32).with(json!({"spec": slowly}))).await?;
    t.wait_rolled_out("web").await?;

    for (done, blow) in
        [Blow::KillOwner, Blow::KillBystander, Blow::KillLeader, Blow::TerminateOwner].into_iter().enumerate()
    {
        let (owner, image) = (rig.locate(t.namespace()).await?.worker, format!("app:{}", done + 2));
        let victim = match blow {
            Blow::KillOwner | Blow::TerminateOwner => rig.member(&owner)?,
            Blow::KillBystander => rig.workers().into_iter().find(|worker| worker.name() != owner).context("alone")?,
            Blow::KillLeader => rig.leader().await?,
        };
        let updated = async || {
            let pods = t.list("pods", "app=web").await?;
            anyhow::Ok(pods.iter().filter(|pod| pod["spec"]["containers"][0]["image"] == image).count())
        };
        t.kubectl(&format!("set image deployment/web app={image}")).await?;
        eventually("the rollout begins", || async { (updated().await? > 0).then_some(()).context("no new pod") })
            .await?;
        match blow {
            Blow::TerminateOwner => drop(rig.terminate(victim.name()).await?),
            _ => rig.kill(victim.name()).await?,
        }

        t.wait_rolled_out("web").await?;
        t.wait_count("pods", "app=web", REPLICAS).await?;
        rig.restart(victim.name()).await?;
        rig.wait_all_serving().await?;
        let created = t.count_writes("create", "pods")?;
        ensure!(updated().await? == REPLICAS && created == (done + 2) * REPLICAS, "{created} pods made by {blow:?}");
        ensure!(t.count_writes("create", "replicasets")? == done + 2, "{blow:?}");
    }
    rig.finish()
}

async fn each_worker_caches_only_its_share(t: Context) -> Result<()> {
    let rig = Rig::start(&t, options(&t, 1, 2)).await?;
    let mut namespaces = Vec::new();
    for index in 0..18 {
        let namespace = t.add_namespace(&index.to_string()).await?;
        namespace.wait_for("serviceaccount", "default", |_| true).await?;
        namespace.create(fixtures::deployment("web", 2)).await?;
        namespaces.push(namespace);
    }
    for namespace in &namespaces {
        namespace.wait_rolled_out("web").await?;
    }
    // The others must also let go of what the third takes.
    rig.add(MemberSpec::worker("worker-2"))?;
    rig.wait_all_serving().await?;

    let owners = rig.owners().await?;
    eventually("each worker caches the pods of its own slots", || async {
        let mut shares = BTreeMap::<&str, f64>::new();
        for pod in t.within("").list("pods", "").await? {
            let slot = Slot::home(pod["metadata"]["namespace"].as_str().unwrap_or_default());
            *shares.entry(&owners[&slot.into()]).or_default() += 1.0;
        }
        ensure!(shares.len() > 1, "every pod is on one worker: {shares:?}");
        for worker in rig.workers() {
            let cached = worker.metrics().await?.sum("shoal_cache_objects", &[("resource", "pods")]);
            let share = shares.get(worker.name()).copied().unwrap_or_default();
            ensure!(cached == Some(share), "{} caches {cached:?} pods, and the shares are {shares:?}", worker.name());
        }
        Ok(())
    })
    .await?;
    rig.finish()
}
