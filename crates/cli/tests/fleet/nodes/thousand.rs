//! Failures among a thousand nodes in three zones, each with a pod, at stock's eviction rates. In every test the
//! worker that holds the role is killed half-way.

use futures::{StreamExt, TryStreamExt, stream};
use shoal_sharding::{Role, Shard};
use shoal_testbed::{FleetOptions, NodeSpec, Objects, harness::prelude::*};

use super::{evicting_taint, is_deleted, is_ready, is_unknown, second};
use crate::rig::{self, Rig};

static THOUSAND: Profile = Profile { name: "thousand-nodes", ..Profile::PLAIN };

const NODES: usize = 1000;

/// Enough for every worker to have some.
const NAMESPACES: usize = 20;

/// Several grace periods, as a successor starts them again.
const PATIENCE: Duration = Duration::from_secs(180);

pub fn tests() -> Vec<Test> {
    THOUSAND.of(tests![
        #[alone]
        #[slow]
        one_dead_node_has_its_pods_replaced,
        #[alone]
        #[slow]
        a_dead_zone_is_emptied_at_stock_s_rate,
        #[alone]
        #[slow]
        all_nodes_going_silent_evicts_nothing,
    ])
}

struct Scene {
    t: Context,
    rig: Rig,
    everywhere: Objects,
    /// Selects this test's pods.
    selector: String,
}

impl Scene {
    async fn start(t: Context) -> Result<Self> {
        let spec = |n| NodeSpec { zone: Some(format!("zone-{}", n % 3)), ..NodeSpec::new(format!("node-{n}")) };
        let missing = stream::iter(t.nodes().names().len()..NODES).map(Ok);
        missing.try_for_each_concurrent(16, |n| t.nodes().add(spec(n))).await?;

        let lease = format!("--leader-elect-resource-name={}", t.namespace());
        let worker_args = vec![lease, "--node-monitor-grace-period=30s".into()];
        let options = FleetOptions { coordinator_args: Vec::new(), worker_args, ..rig::options(&t, 1, 3) };
        let rig = Rig::start(&t, options).await?;
        let scene = Self { rig, everywhere: t.within(""), selector: format!("app={}", t.namespace()), t };
        scene
            .wait_nodes("every node takes pods", |nodes| nodes.iter().all(|it| it["spec"]["taints"].is_null()))
            .await?;

        // With no time to spare, a single taint too many costs a pod.
        let toleration = json!({"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0});
        let mut set = fixtures::replica_set(scene.t.namespace(), (NODES / NAMESPACES) as u32);
        set["spec"]["template"]["spec"]["tolerations"] = json!([toleration]);
        for number in 0..NAMESPACES {
            scene.t.add_namespace(&number.to_string()).await?.create(set.clone()).await?;
        }
        scene.wait_full_strength().await?;
        Ok(scene)
    }

    async fn pods(&self) -> Result<Vec<Value>> {
        self.everywhere.list("pods", &self.selector).await
    }

    /// A list of a thousand is dear, so this looks seldom.
    async fn wait(
        &self,
        what: &str,
        kind: &str,
        selector: &str,
        done: impl Fn(&[Value]) -> bool,
    ) -> Result<Vec<Value>> {
        eventually_within(PATIENCE, what, || async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            Some(self.everywhere.list(kind, selector).await?).filter(|objects| done(objects)).context("not yet")
        })
        .await
    }

    async fn wait_nodes(&self, what: &str, done: impl Fn(&[Value]) -> bool) -> Result<Vec<Value>> {
        self.wait(what, "nodes", "", done).await
    }

    async fn wait_pods(&self, what: &str, done: impl Fn(&[Value]) -> bool) -> Result<Vec<Value>> {
        self.wait(what, "pods", &self.selector, done).await
    }

    async fn wait_full_strength(&self) -> Result<Vec<Value>> {
        let serving = |pods: &[Value]| pods.iter().filter(|pod| is_ready(pod) && !is_deleted(pod)).count();
        self.wait_pods("every replica is ready", |pods| serving(pods) == NODES).await
    }

    async fn kill_the_role_s_worker(&self) -> Result<()> {
        let owners = self.rig.owners().await?;
        self.rig.kill(owners.get(&Shard::Role(Role::NodeLifecycle)).context("nobody holds the role")?).await
    }

    async fn finish(self, silenced: &[String]) -> Result<()> {
        let nodes = self.t.nodes();
        stream::iter(silenced).map(Ok).try_for_each_concurrent(16, |node| nodes.resume(node)).await?;
        self.rig.finish()
    }
}

fn node_of(pod: &Value) -> &str {
    pod["spec"]["nodeName"].as_str().unwrap_or_default()
}

async fn one_dead_node_has_its_pods_replaced(t: Context) -> Result<()> {
    let scene = Scene::start(t).await?;
    let dead = node_of(&scene.pods().await?[0]).to_owned();
    scene.t.nodes().silence(&dead)?;
    scene.t.wait_for("node", &dead, is_unknown).await?;
    scene.kill_the_role_s_worker().await?;

    scene
        .wait_pods("just its pods are evicted", |pods| pods.iter().all(|it| is_deleted(it) == (node_of(it) == dead)))
        .await?;
    scene.wait_full_strength().await?;
    let nodes = scene.t.list("nodes", "").await?;
    ensure!(nodes.iter().filter(|node| is_unknown(node)).map(Json::name).eq([dead.as_str()]));
    scene.finish(&[dead]).await
}

async fn a_dead_zone_is_emptied_at_stock_s_rate(t: Context) -> Result<()> {
    let scene = Scene::start(t).await?;
    let zone = scene.t.list("nodes", "topology.kubernetes.io/zone=zone-1").await?;
    let zone: Vec<_> = zone.iter().map(|node| node.name().to_owned()).collect();
    zone.iter().try_for_each(|node| scene.t.nodes().silence(node))?;

    let tainted = |nodes: &[Value]| nodes.iter().filter_map(evicting_taint).count();
    scene.wait_nodes("three nodes are being emptied", |nodes| tainted(nodes) >= 3).await?;
    scene.kill_the_role_s_worker().await?;
    scene.wait_nodes("six nodes are being emptied", |nodes| tainted(nodes) >= 6).await?;

    let (pods, nodes) = (scene.pods().await?, scene.t.list("nodes", "").await?);
    let added = |taint: &Value| second(&taint["timeAdded"]);
    let mut seconds = nodes.iter().filter_map(evicting_taint).map(added).collect::<Result<Vec<_>>>()?;
    seconds.sort_unstable();
    let gaps: Vec<_> = seconds.windows(2).map(|pair| pair[1] - pair[0]).collect();
    println!("seconds between evictions: {gaps:?}");
    // Times are cut to whole seconds.
    ensure!(gaps.iter().min().is_some_and(|gap| (9..=11).contains(gap)), "one node in 10 s, not {gaps:?}");

    let emptied: Vec<_> = nodes.iter().filter(|node| evicting_taint(node).is_some()).map(Json::name).collect();
    ensure!(pods.iter().any(is_deleted) && pods.iter().all(|pod| !is_deleted(pod) || emptied.contains(&node_of(pod))));
    ensure!(pods.iter().all(|pod| !is_ready(pod) || !zone.iter().any(|node| node == node_of(pod))));
    scene.finish(&zone).await
}

async fn all_nodes_going_silent_evicts_nothing(t: Context) -> Result<()> {
    let scene = Scene::start(t).await?;
    let names = scene.t.nodes().names();
    names.iter().try_for_each(|node| scene.t.nodes().silence(node))?;
    scene.wait_nodes("the marking begins", |nodes| nodes.iter().any(is_unknown)).await?;
    scene.kill_the_role_s_worker().await?;

    scene.wait_nodes("every node is marked", |nodes| nodes.iter().all(is_unknown)).await?;
    scene.wait_pods("every pod is marked", |pods| !pods.iter().any(is_ready)).await?;
    scene.rig.wait_settled().await?;
    // The successor's first turn comes after 10 s.
    tokio::time::sleep(Duration::from_secs(15)).await;
    ensure!(scene.t.list("nodes", "").await?.iter().find_map(evicting_taint).is_none(), "a node is being emptied");
    // A silent node ends no pod, so one that was deleted would still show.
    let pods = scene.pods().await?;
    ensure!(pods.len() == NODES && !pods.iter().any(is_deleted), "a pod was evicted");
    scene.finish(&names).await
}
