//! How long kubelets are told to cache objects.

use futures::future::try_join_all;
use shoal_testbed::harness::prelude::*;

use super::{bare_node, delete_nodes};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        the_ttl_follows_the_size_of_the_cluster
    ]
}

async fn the_ttl_follows_the_size_of_the_cluster(t: Context) -> Result<()> {
    const TTL: &str = "node.alpha.kubernetes.io/ttl";
    // Stock looks at a node only when it changes.
    let expect = async |seconds: &str| {
        t.patch("node", "node-0", json!({"metadata": {"annotations": {TTL: "soon"}}})).await?;
        t.wait_for("node", "node-0", |node| node["metadata"]["annotations"][TTL] == seconds).await
    };
    expect("0").await?;
    let names = t.list("nodes", "").await?.len()..101;
    let nodes = try_join_all(names.map(|name| t.create(bare_node(&t.unique(&name.to_string()))))).await?;
    expect("15").await?;
    delete_nodes(&t, &nodes[..11]).await?;
    expect("15").await?;
    delete_nodes(&t, &nodes[11..]).await?;
    expect("0").await.map(drop)
}
