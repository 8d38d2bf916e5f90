//! Bootstrap tokens.

use shoal_testbed::harness::prelude::*;

use super::KEYED;

pub const SECRET: &str = "0123456789abcdef";

pub fn tests() -> Vec<Test> {
    KEYED.of(tests![cluster_info_is_signed_with_each_signing_token, an_expired_token_is_deleted])
}

/// The Secret of a token with this id of six characters, and with more `data`.
pub fn token(id: &str, data: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"namespace": "kube-system", "name": format!("bootstrap-token-{id}")},
        "type": "bootstrap.kubernetes.io/token",
        "stringData": json!({"token-id": id, "token-secret": SECRET}).with(data),
    })
}

async fn cluster_info_is_signed_with_each_signing_token(t: Context) -> Result<()> {
    let (public, signing) = (t.within("kube-public"), json!({"usage-bootstrap-signing": "true"}));
    let data = json!({"kubeconfig": "first", "other": "kept", "jws-kubeconfig-bygone": "stale"});
    public.create(fixtures::config_map("cluster-info").with(json!({"data": data}))).await?;
    t.create(token("nosign", json!({}))).await?;
    t.create(token("askew1", signing.clone().with(json!({"token-id": "askew2"})))).await?;
    t.create(token("signer", signing)).await?;

    // From `openssl dgst -sha256 -hmac`.
    let signatures = [
        ("first", "6ZM6gAg2FKp3ZGepAF-nwp9ikOV7p1SFG6Rfy-eJ5DY"),
        ("second", "Ql58gqUWy-3_-tuC0enlNR_NEOCmAfo4z-tCTE_sNCk"),
    ];
    for (kubeconfig, signature) in signatures {
        public.patch("configmap", "cluster-info", json!({"data": {"kubeconfig": kubeconfig}})).await?;
        let jws = format!("eyJhbGciOiJIUzI1NiIsImtpZCI6InNpZ25lciJ9..{signature}");
        let data = json!({"kubeconfig": kubeconfig, "other": "kept", "jws-kubeconfig-signer": jws});
        public.wait_for("configmap", "cluster-info", |info| info["data"] == data).await?;
    }
    t.within("kube-system").delete("secret", "bootstrap-token-signer").await?;
    let unsigned = json!({"kubeconfig": "second", "other": "kept"});
    public.wait_for("configmap", "cluster-info", |info| info["data"] == unsigned).await.map(drop)
}

async fn an_expired_token_is_deleted(t: Context) -> Result<()> {
    let (system, soon) = (t.within("kube-system"), jiff::Timestamp::now() + Duration::from_secs(3));
    let past = json!({"expiration": "2020-01-01T00:00:00Z"});
    t.create(token("always", json!({}))).await?;
    t.create(token("future", json!({"expiration": "9999-12-31T23:59:59Z"}))).await?;
    t.create(token("opaque", past.clone()).with(json!({"type": "Opaque"}))).await?;
    t.create(token("astray", past.clone()).with(json!({"metadata": {"namespace": t.namespace()}}))).await?;
    for (id, data) in
        [("bygone", past), ("garble", json!({"expiration": "soon"})), ("fading", json!({"expiration": soon}))]
    {
        t.create(token(id, data)).await?;
        system.wait_gone("secret", &format!("bootstrap-token-{id}")).await?;
    }
    ensure!(jiff::Timestamp::now() >= soon, "a token went before its time");
    for id in ["always", "future", "opaque"] {
        system.get("secret", &format!("bootstrap-token-{id}")).await?;
    }
    t.get("secret", "bootstrap-token-astray").await.map(drop)
}
