//! Faults that the fleet must confine to one namespace or one worker.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use shoal_testbed::fixtures::{self, Json};
use shoal_testbed::{Fault as Mishap, MemberSpec, Requests, eventually, eventually_within};
use tokio::process::Command;
use tokio::time::sleep;

use super::strike::{MOMENT, SPELL, Strike, shards_of};
use crate::chaos::churn;

/// Two would do, but a kill from outside comes late, when the worker may be busy with another namespace.
const MOST_DEATHS_BY_POISON: usize = 5;
/// A worker whose thread is stuck exits after two. The rest is for a busy machine.
const LEASES_UNTIL_EXIT: u32 = 8;
const CANARY: &str = "canary";

impl Strike<'_> {
    /// No write in the namespace gets through, so each of its owners tries to give it a ServiceAccount.
    pub(super) async fn poison(&mut self) -> Result<()> {
        let (rig, name) = (self.rig, format!("poison-{:08x}", self.random.u32(..)));
        let mut holds = Vec::new();
        for worker in rig.fleet.workers() {
            let hold = rig.proxy(worker.name())?.inject(Requests::writes().namespace(&name), Mishap::Hold);
            holds.push((worker.name().to_owned(), hold, 0));
        }
        let objects = rig.cluster.objects(&name);
        objects.create(fixtures::namespace(&name)).await?;
        for deaths in 0.. {
            let next = eventually("a worker writes there, or it is isolated", || async {
                let writer = holds.iter().position(|(_, hold, handled)| hold.hits() > *handled);
                ensure!(writer.is_some() || rig.fleet.status().await?.isolates(&name), "neither has happened");
                Ok(writer)
            });
            let Some(index) = next.await? else { break };
            ensure!(deaths < MOST_DEATHS_BY_POISON, "{name} has killed {deaths} workers, and is not isolated");
            let (worker, hold, handled) = &mut holds[index];
            rig.fleet.kill(worker).await?;
            sleep(MOMENT).await;
            *handled = hold.hits();
            rig.fleet.restart(worker).await?;
        }
        drop(holds);
        rig.fleet.cli().run_args(&["retry", &name]).await?;
        // A write that was held back may have made the first, but only a worker can make another.
        let account = objects.wait_for("serviceaccount", "default", |_| true).await?;
        objects.delete("serviceaccount", "default").await?;
        objects.wait_for("serviceaccount", "default", |new| new.uid() != account.uid()).await.map(drop)
    }

    /// A 401 makes the controllers' thread read the kubeconfig again. Here that is a pipe with no writer, so the read
    /// hangs as it would on a dead NFS mount.
    pub(super) async fn stall(&self) -> Result<()> {
        let (proxy, process) = (self.rig.proxy(self.victim.name())?, self.victim.process());
        let (kubeconfig, saved) = (proxy.kubeconfig(), proxy.kubeconfig().with_extension("saved"));
        fs::rename(kubeconfig, &saved)?;
        make_pipe(kubeconfig).await?;
        let watches = || Requests::to("watch", "nodes");
        let refusal = proxy.inject(watches(), Mishap::Status(401));
        proxy.drop_watches(watches());

        self.wait_replaced(&self.victim).await?;
        let exit = || async { process.exit_status().context("it still runs") };
        eventually_within(self.rig.lease * LEASES_UNTIL_EXIT, "the stalled worker exits", exit).await?;
        let log = process.log_tail("");
        ensure!(log.contains("thread has been stuck"), "{} exited for another reason:\n{log}", self.victim.name());
        refusal.lift();
        fs::rename(&saved, kubeconfig)?;
        // The rig would take its exit for a crash.
        self.rig.fleet.restart(self.victim.name()).await.map(drop)
    }

    pub(super) async fn kill_a_canary(&mut self) -> Result<()> {
        let fleet = &self.rig.fleet;
        let namespaces = format!("--canary-namespaces={}", churn::any_namespace(&mut self.random));
        let canary = fleet
            .add(MemberSpec { args: vec!["--canary-percent=10".into(), namespaces], ..MemberSpec::worker(CANARY) })?;
        self.trust_canary().await?;
        sleep(SPELL).await;
        self.kill(&canary).await?;

        fleet.restart(CANARY).await?;
        // Another fault may delete the plan, or keep the leader from seeing the death.
        if self.is_alone {
            eventually("the canary is back, and gets no shard", || async {
                let status = fleet.status().await?;
                ensure!(status.settled && shards_of(&status, CANARY) == Some(0), "it is {status:?}");
                Ok(())
            })
            .await?;
        }
        self.trust_canary().await?;
        fleet.terminate(CANARY).await.map(drop)
    }

    /// Any failure drains a canary, also one that another fault or an earlier one caused.
    async fn trust_canary(&self) -> Result<()> {
        eventually("the canary serves", || async {
            self.rig.fleet.cli().run_args(&["undrain", CANARY, "--no-wait"]).await?;
            let status = self.rig.fleet.status().await?;
            ensure!(status.unserved == 0 && shards_of(&status, CANARY) > Some(0), "it is {status:?}");
            Ok(())
        })
        .await
    }
}

async fn make_pipe(path: &Path) -> Result<()> {
    let status = Command::new("mkfifo").arg(path).status().await.context("cannot run mkfifo")?;
    ensure!(status.success(), "mkfifo failed for {}", path.display());
    Ok(())
}
