//! What every namespace is given: its `default` ServiceAccount, and the API server's CA bundle.

use shoal_testbed::harness::prelude::*;

const ROOT_CA: &str = "kube-root-ca.crt";

pub fn tests() -> Vec<Test> {
    tests![a_namespace_keeps_its_default_account, a_namespace_keeps_the_root_ca]
}

async fn a_namespace_keeps_its_default_account(t: Context) -> Result<()> {
    let fresh = t.add_namespace("fresh").await?;
    let first = fresh.wait_for("serviceaccount", "default", |_| true).await?;
    ensure!(first["secrets"].is_null(), "{first}");
    fresh.delete("serviceaccount", "default").await?;
    fresh.wait_for("serviceaccount", "default", |second| second.uid() != first.uid()).await?;
    Ok(())
}

async fn a_namespace_keeps_the_root_ca(t: Context) -> Result<()> {
    let data = json!({"ca.crt": std::fs::read_to_string(t.cluster().ca_file())?});
    let description = |map: &Value| map["metadata"]["annotations"]["kubernetes.io/description"].clone();
    let first = t.wait_for("configmap", ROOT_CA, |map| map["data"] == data).await?;
    ensure!(description(&first).as_str().is_some_and(|text| text.starts_with("Contains a CA bundle")), "{first}");
    let is_intact = |map: &Value| map["data"] == data && description(map) == description(&first);

    let damages = [
        json!({"data": {"ca.crt": "forged"}, "binaryData": {"kept": "AA=="}, "metadata": {"labels": {"kept": "yes"}}}),
        json!({"data": {"extra": "key"}}),
        json!({"metadata": {"annotations": null}}),
    ];
    for damage in damages {
        t.patch("configmap", ROOT_CA, damage).await?;
        let map = t.wait_for("configmap", ROOT_CA, is_intact).await?;
        ensure!(map["binaryData"]["kept"] == "AA==" && map["metadata"]["labels"]["kept"] == "yes", "{map}");
    }

    t.delete("configmap", ROOT_CA).await?;
    t.wait_for("configmap", ROOT_CA, |map| map.uid() != first.uid() && is_intact(map)).await?;
    Ok(())
}
