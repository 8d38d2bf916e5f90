//! `shoal demo`: a tour of a real fleet on a local cluster. Every time that it prints was measured just then.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use shoal_daemon::stop_on_signal;
use shoal_testbed::{
    Cluster, ClusterOptions, Fleet, FleetOptions, Nodes, NodesOptions, Objects, eventually,
    fixtures::{self, Json},
};
use tokio::time::Instant;

/// The first is the one that the tour breaks.
const NAMESPACES: [&str; 6] = ["shop", "blog", "search", "billing", "chat", "maps"];
const APP: &str = "web";
const SELECTOR: &str = "app=web";
const REPLICAS: u32 = 3;

pub async fn run(exit: bool) -> Result<()> {
    let stop = stop_on_signal()?;
    let demo = async {
        let demo = Demo::start().await?;
        demo.tour().await?;
        if !exit {
            demo.invite();
            std::future::pending::<()>().await;
        }
        anyhow::Ok(())
    };
    // The testbed's errors keep their causes in a chain.
    stop.run_until_cancelled(demo).await.unwrap_or(Ok(())).map_err(|error| anyhow::anyhow!("{error:#}"))
}

/// Dropping it stops every process, the fleet's first.
struct Demo {
    fleet: Fleet,
    _nodes: Nodes,
    cluster: Cluster,
}

impl Demo {
    async fn start() -> Result<Self> {
        heading("Starting etcd, kube-apiserver and three simulated nodes");
        let cluster = Cluster::start(ClusterOptions::default()).await?;
        let nodes = Nodes::start(&cluster, NodesOptions::default()).await?;

        heading("Starting two coordinators and three workers");
        let options = FleetOptions { coordinators: 2, ..FleetOptions::new(std::env::current_exe()?) };
        let started = Instant::now();
        let fleet = Fleet::start(&cluster, options).await?;
        took(started, "every shard is served");
        Ok(Self { fleet, _nodes: nodes, cluster })
    }

    async fn tour(&self) -> Result<()> {
        let shop = self.cluster.objects(NAMESPACES[0]);
        self.deploy().await?;

        heading("Deleting a pod in shop");
        took(replace_a_pod(&shop).await?, "it is replaced and ready");

        heading("Rolling out a new image in shop");
        let started = Instant::now();
        let mut template = fixtures::template(APP);
        template["spec"]["containers"][0]["image"] = json!("app:2");
        shop.patch("deployment", APP, json!({"spec": {"template": template}})).await?;
        shop.wait_rolled_out(APP).await?;
        took(started, "the rollout is complete");

        self.kill_a_worker(&shop).await?;
        self.kill_the_leader(&shop).await?;
        self.show_status().await
    }

    async fn deploy(&self) -> Result<()> {
        heading("Deploying into six namespaces");
        let started = Instant::now();
        for name in NAMESPACES {
            let namespace = self.cluster.objects(name);
            namespace.create(fixtures::namespace(name)).await?;
            namespace.wait_for("serviceaccount", "default", |_| true).await?;
            namespace.create(fixtures::deployment(APP, REPLICAS)).await?;
            namespace.create(fixtures::service(APP)).await?;
        }
        for name in NAMESPACES {
            self.cluster.objects(name).wait_rolled_out(APP).await?;
        }
        took(started, "every Deployment is available");
        for name in NAMESPACES {
            let location = self.fleet.locate(name).await?;
            println!("    {name:<8} slot {:<4} {}", location.slot, location.worker);
        }
        self.show_status().await
    }

    async fn kill_a_worker(&self, shop: &Objects) -> Result<()> {
        let victim = self.fleet.locate(shop.namespace()).await?.worker;
        let mut elsewhere = None;
        for name in NAMESPACES {
            if self.fleet.locate(name).await?.worker != victim {
                elsewhere = Some(name);
            }
        }
        heading(&format!("Killing {victim}, which serves shop; the fence bars its writes, and its shards move"));
        let killed = Instant::now();
        self.fleet.kill(&victim).await?;
        if let Some(name) = elsewhere {
            let started = replace_a_pod(&self.cluster.objects(name)).await?;
            took(started, &format!("a pod deleted in {name}, on another worker, is replaced"));
        }
        replace_a_pod(shop).await?;
        took(killed, "a pod deleted in shop is replaced");
        println!("    {} serves shop now", self.fleet.locate(shop.namespace()).await?.worker);
        Ok(())
    }

    async fn kill_the_leader(&self, shop: &Objects) -> Result<()> {
        let leader = self.fleet.leader().await?;
        heading(&format!("Killing {}, the leading coordinator; the workers carry on", leader.name()));
        let killed = Instant::now();
        self.fleet.kill(leader.name()).await?;
        took(replace_a_pod(shop).await?, "a pod deleted in shop is replaced");
        let successor = eventually("another coordinator leads", || self.fleet.leader()).await?;
        self.fleet.wait_settled().await?;
        took(killed, &format!("{} leads, now that the Lease has expired", successor.name()));
        Ok(())
    }

    async fn show_status(&self) -> Result<()> {
        heading("shoal status");
        self.fleet.cli().run("status").await?.lines().for_each(|line| println!("{}", format!("    {line}").trim_end()));
        Ok(())
    }

    fn invite(&self) {
        heading("The cluster stays up until you press Ctrl-C. In another terminal:");
        println!("    export KUBECONFIG={}", self.cluster.kubeconfig().display());
        let kubectl = self.cluster.assets().program("kubectl").unwrap_or_else(|_| "kubectl".into());
        println!("    {} get pods --all-namespaces", kubectl.display());
        println!("    {} status", std::env::current_exe().unwrap_or_else(|_| "shoal".into()).display());
    }
}

/// Deletes a pod and waits until the Deployment is whole again. Returns when the deletion was sent.
async fn replace_a_pod(namespace: &Objects) -> Result<Instant> {
    let pods = namespace.wait_count("pods", SELECTOR, REPLICAS as usize).await?;
    let victim = pods.first().context("the Deployment has no pods")?.name();
    let deleted = Instant::now();
    namespace.delete("pod", victim).await?;
    eventually("the pod is replaced", || async {
        let pods = namespace.list("pods", SELECTOR).await?;
        let ready =
            pods.iter().filter(|pod| pod.name() != victim && pod.condition("Ready")["status"] == "True").count();
        ensure!(ready == REPLICAS as usize, "{ready} pods are ready");
        Ok(deleted)
    })
    .await
}

fn heading(text: &str) {
    println!("\n==> {text}");
}

fn took(since: Instant, outcome: &str) {
    println!("    after {:.2} s, {outcome}", since.elapsed().as_secs_f64());
}
