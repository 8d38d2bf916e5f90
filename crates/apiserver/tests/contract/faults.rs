//! Lag, restarts and restores. Each of these has the real control plane to itself.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{context::*, fixtures::*, tests};

tests![
    a_cache_that_lags_serves_only_what_may_be_stale,
    a_restart_ends_watches_and_expires_their_versions,
    a_restore_takes_objects_and_versions_back,
];

async fn a_cache_that_lags_serves_only_what_may_be_stale(mut t: Context) {
    // Longer than the 3 s for which a read waits for the cache.
    const LAG: Duration = Duration::from_secs(5);
    t.create("configmaps", named("old")).await.unwrap();
    let _process;
    (t.client, _process) = t.server.lagging(LAG).await;
    let cached = t.get("configmaps?resourceVersion=0").await.unwrap();
    let (mut watch, sent) = (t.watch_after("configmaps", &cached).await, Instant::now());
    let new = t.create("configmaps", named("new")).await.unwrap();

    let fresh = format!("configmaps?resourceVersionMatch=NotOlderThan&resourceVersion={}", version(&new));
    let (stale, got, consistent, refused, unversioned) = tokio::join!(
        t.names("configmaps?resourceVersion=0"),
        t.get("configmaps/new"),
        t.names("configmaps"),
        t.get(&fresh),
        async { t.watch("configmaps", "").await.expect("ERROR").await },
    );
    assert_eq!((stale.join(" "), got, consistent.join(" ")), ("old".into(), Ok(new), "new old".into()));
    assert_eq!([refused, Err(unversioned)].map(refusal), ["504 Timeout ResourceVersionTooLarge"; 2]);

    assert_eq!(t.names(&fresh).await, ["new", "old"]);
    watch.expect("ADDED new").await;
    assert!(sent.elapsed() >= LAG);
}

async fn a_restart_ends_watches_and_expires_their_versions(t: Context) {
    let first = t.create("configmaps", named("a")).await.unwrap();
    let mut open = t.watch_after("configmaps", &t.create("configmaps", named("b")).await.unwrap()).await;
    t.server.restart().await;
    assert_eq!(open.next().await, None);

    let list = t.get("configmaps").await.unwrap();
    let mut expired = t.watch_after("configmaps", &first).await;
    assert_has(&expired.expect("ERROR").await, json!({"kind": "Status", "code": 410, "reason": "Expired"}));
    assert_eq!(expired.next().await, None);
    let mut relisted = t.watch_after("configmaps", &list).await;
    t.create("configmaps", named("c")).await.unwrap();
    relisted.expect("ADDED c").await;
}

async fn a_restore_takes_objects_and_versions_back(t: Context) {
    let kept = t.create("configmaps", named("kept")).await.unwrap();
    let work = async {
        t.delete("configmaps/kept", Value::Null).await.unwrap();
        let mut lost = t.create("configmaps", named("lost")).await.unwrap();
        // More revisions than the real server makes for itself as it starts.
        for count in 0..50 {
            lost = t.patch(MERGE, "configmaps/lost", json!({"data": {"count": count.to_string()}})).await.unwrap();
        }
        (t.watch_after("configmaps", &lost).await, lost)
    };
    let (mut open, lost) = t.server.undoing(work).await;
    assert_eq!(open.next().await, None);
    assert_eq!((t.names("configmaps").await, t.get("configmaps/kept").await), (vec!["kept".to_owned()], Ok(kept)));

    // Nothing tells a client that its version is from a history that is gone: it just misses what comes before it.
    let mut resumed = t.watch_after("configmaps", &lost).await;
    let mut latest = t.create("configmaps", named("new")).await.unwrap();
    assert!(version(&latest) < version(&lost));
    while version(&latest) <= version(&lost) {
        latest = t.patch(MERGE, "configmaps/new", json!({"data": {"at": version(&latest).to_string()}})).await.unwrap();
    }
    assert_eq!(resumed.expect("MODIFIED new").await, latest);
}
