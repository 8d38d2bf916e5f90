//! Faults of what the fleet depends on, through which it must serve as stock would.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use shoal_testbed::fixtures::Json;
use shoal_testbed::{Fault as Mishap, Injection, Laggard, Proxy, Requests, SeenRequest, eventually};
use tokio::time::sleep;

use super::strike::{FLEET_NAMESPACE, SPELL, Strike, shards_of};

/// One more than shards may be unserved before the fleet gives up the manager Lease.
const SLOW_LIST_LEASES: u32 = 5;
const UNDECRYPTABLE: &str = "undecryptable";

impl Strike<'_> {
    pub(super) async fn lose_etcd(&self) -> Result<()> {
        let cluster = &self.rig.cluster;
        let (server, leader) = (Laggard::start(cluster, Duration::ZERO).await?, self.leader().await?);
        let proxies = [self.rig.proxy(self.victim.name())?, self.rig.proxy(leader.name())?];
        proxies.iter().for_each(|proxy| proxy.route_to(server.url()));
        sleep(SPELL).await;
        proxies.iter().for_each(|proxy| proxy.route_new_connections_to(cluster.url()));
        server.lose_etcd();
        sleep(self.rig.lease).await;
        eventually(&format!("{} serves again", self.victim.name()), || async {
            let status = self.rig.fleet.status().await?;
            ensure!(status.unserved == 0 && shards_of(&status, self.victim.name()) > Some(0), "it is {status:?}");
            Ok(())
        })
        .await
    }

    pub(super) async fn break_webhook(&self) -> Result<()> {
        let _down = self.fail_fleet_objects(|request| request.is_write() && request.resource != "leases");
        self.kill_everything().await?;
        self.rig.heal().await
    }

    pub(super) async fn hide_secrets(&self) -> Result<()> {
        let _unreadable = self.fail_fleet_objects(|request| request.resource == "secrets");
        self.leader().await?.process().kill().await?;
        self.kill(&self.victim).await
    }

    pub(super) async fn break_config_maps(&self) -> Result<()> {
        self.while_undecryptable("ConfigMap", async {
            self.kill(&self.victim).await?;
            eventually("the kind is named", || async {
                let status = self.rig.fleet.cli().run("status").await?;
                ensure!(status.contains("configmaps cannot be read"), "{status}");
                Ok(())
            })
            .await?;
            self.wait_for_pods().await
        })
        .await?;
        self.pardon_workers().await
    }

    pub(super) async fn break_readyz(&self) -> Result<()> {
        self.while_undecryptable("Secret", async {
            self.kill_everything().await?;
            self.rig.restart_ended().await?;
            self.wait_for_pods().await?;
            let readyz = self.rig.cluster.kubectl("default").run("get --raw=/readyz").await;
            ensure!(readyz.is_err(), "the API server is ready all the same");
            Ok(())
        })
        .await?;
        self.pardon_workers().await
    }

    pub(super) async fn slow_lists(&mut self) -> Result<()> {
        let resources = ["pods", "pods", "replicasets", "statefulsets", "persistentvolumeclaims", "services"];
        let (rig, resource) = (self.rig, self.random.choice(resources).unwrap_or_default());
        let hold = |proxy: &Proxy| proxy.inject(Requests::to("list", resource), Mishap::Hold);
        let holds = Vec::from_iter(rig.proxies.values().map(hold));
        self.victim.process().kill().await?;
        sleep(rig.lease * SLOW_LIST_LEASES).await;
        if self.is_alone {
            ensure!(holds.iter().any(|hold| hold.hits() > 0), "no worker has listed {resource}");
            let lease = rig.cluster.objects(FLEET_NAMESPACE).get("lease", "kube-controller-manager").await?;
            let holder = &lease["spec"]["holderIdentity"];
            ensure!(
                holder == "shoal:kube-system/shoal-plan",
                "lists of {resource} are slow, and the Lease is {holder}'s"
            );
        }
        drop(holds);
        self.pardon_workers().await
    }

    /// A worker that could not list gets no shards for minutes, if another seemed to be able to.
    async fn pardon_workers(&self) -> Result<()> {
        for worker in self.rig.fleet.workers() {
            let undrain = || async {
                let status = self.rig.fleet.status().await?;
                if shards_of(&status, worker.name()) == Some(0) {
                    self.rig.fleet.cli().run_args(&["undrain", worker.name(), "--no-wait"]).await?;
                }
                Ok(())
            };
            eventually("the leader answers", undrain).await?;
        }
        Ok(())
    }

    /// Restarts the API server with one object of `kind` that it cannot read, and mends that after `work`.
    async fn while_undecryptable(&self, kind: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
        let key = format!("{}s/default/{UNDECRYPTABLE}", kind.to_lowercase());
        self.rig.cluster.plant_undecryptable(&key).await?;
        work.await?;
        let metadata = json!({"namespace": "default", "name": UNDECRYPTABLE, "uid": key});
        self.rig.cluster.store(&key, &json!({"apiVersion": "v1", "kind": kind, "metadata": metadata})).await
    }

    /// Fails the requests that every member makes for the fleet's own objects, as far as `among` picks them.
    fn fail_fleet_objects(&self, among: fn(&SeenRequest) -> bool) -> Vec<Injection> {
        let requests = || Requests::all().when(move |request| request.name.starts_with("shoal-") && among(request));
        self.rig.proxies.values().map(|proxy| proxy.inject(requests(), Mishap::Status(500))).collect()
    }

    pub(super) async fn delete_until_back(&self, kind: &str, names: &[&str]) -> Result<()> {
        for old in self.delete(kind, names).await? {
            let objects = self.rig.cluster.objects(FLEET_NAMESPACE);
            objects.wait_for(kind, old.name(), |new| new.uid() != old.uid()).await?;
        }
        Ok(())
    }

    /// Deletes some of the fleet's objects, and returns them.
    pub(super) async fn delete(&self, kind: &str, names: &[&str]) -> Result<Vec<Value>> {
        let (objects, mut deleted) = (self.rig.cluster.objects(FLEET_NAMESPACE), Vec::new());
        for name in names {
            let delete = || async {
                let old = objects.get(kind, name).await?;
                objects.delete(kind, name).await.map(|()| old)
            };
            deleted.push(self.insist(&format!("{kind} {name} is deleted"), delete).await?);
        }
        Ok(deleted)
    }
}
