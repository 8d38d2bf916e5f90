//! What only this server has, and so the contract cannot cover: replay, observers, and exact control of time.

#![cfg(test)]

use std::{sync::Arc, time::Duration};

use http::Method;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use shoal_seams::Instant;
use tokio::time::sleep;
use tower::ServiceExt;

use shoal_apiserver::{ApiServer, Body, Object, Verb};

const MAPS: &str = "/api/v1/namespaces/default/configmaps";
const SECRETS: &str = "/api/v1/namespaces/default/secrets";

fn create(server: &ApiServer, collection: &str) -> Arc<Object> {
    server.send(Method::POST, collection, json!({"metadata": {"generateName": "a-"}})).unwrap()
}

async fn watch(server: &ApiServer, collection: &str, from: u64) -> Body {
    let target = format!("{collection}?watch=true&allowWatchBookmarks=true&timeoutSeconds=150&resourceVersion={from}");
    let request = http::Request::get(target).body(kube::client::Body::empty()).unwrap();
    server.clone().oneshot(request).await.unwrap().into_body()
}

/// Each event up to the end, as its second, its type and its version.
async fn timeline(mut watch: Body) -> Vec<String> {
    let (start, mut events) = (Instant::now(), Vec::new());
    while let Some(Ok(frame)) = watch.frame().await {
        let event: Value = serde_json::from_slice(frame.data_ref().unwrap()).unwrap();
        let version = event["object"]["metadata"]["resourceVersion"].as_str().unwrap_or("-");
        events.push(format!("{} {} {version}", start.elapsed().as_secs(), event["type"].as_str().unwrap()));
    }
    events
}

#[tokio::test(start_paused = true)]
async fn a_seed_gives_the_same_objects_again() {
    let run = |seed| {
        shoal_seams::simulate(seed, jiff::Timestamp::UNIX_EPOCH);
        create(&ApiServer::new(), MAPS).to_json()
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[tokio::test(start_paused = true)]
async fn an_observer_sees_each_write_with_its_sender() {
    let (server, seen) = (ApiServer::new(), Arc::new(Mutex::new(Vec::new())));
    let log = seen.clone();
    server.observe(move |commit| log.lock().push(commit.clone()));
    let created = create(&server, MAPS);
    let path = format!("{MAPS}/{}", created.name());
    server.send(Method::PATCH, &path, json!({})).unwrap();
    server.send(Method::DELETE, &format!("{path}?dryRun=All"), Value::Null).unwrap();
    let request = http::Request::delete(path).header("impersonate-user", "gc").header("impersonate-extra-a%2fb", "7");
    server.as_user("worker").oneshot(request.body(kube::client::Body::empty()).unwrap()).await.unwrap();

    let [creation, removal] = &seen.lock().clone()[..] else { panic!("a no-op or a dry run was committed") };
    assert!(creation.verb == Verb::Create && creation.before.is_none() && creation.revision == created.version());
    assert!(removal.verb == Verb::Delete && removal.after.is_none() && removal.revision == server.revision());
    let sender = &removal.sender;
    assert_eq!((&*sender.user, sender.impersonated.as_deref(), &*sender.extra["a/b"]), ("worker", Some("gc"), "7"));
}

#[tokio::test(start_paused = true)]
async fn a_lag_holds_back_one_kind_and_no_bookmark_overtakes_an_event() {
    let server = ApiServer::new();
    let (maps, secrets) = (watch(&server, MAPS, 3).await, watch(&server, SECRETS, 3).await);
    create(&server, MAPS);
    server.set_cache_lag(Some("configmaps"), Duration::from_secs(70));
    create(&server, MAPS);
    create(&server, SECRETS);
    server.set_cache_lag(None, Duration::ZERO);
    create(&server, MAPS);
    server.compact();

    let (maps, secrets) = tokio::join!(timeline(maps), timeline(secrets));
    assert_eq!(maps, ["0 ADDED 4", "60 BOOKMARK 4", "70 ADDED 5", "70 ADDED 7", "120 BOOKMARK 7", "148 BOOKMARK 7"]);
    assert_eq!(secrets[0], "0 ADDED 6");
}

#[tokio::test(start_paused = true)]
async fn a_restore_with_a_bump_expires_every_version_and_drops_events_on_their_way() {
    let server = ApiServer::new();
    let (snapshot, open) = (server.snapshot(), watch(&server, MAPS, server.revision()).await);
    server.set_cache_lag(None, Duration::from_secs(5));
    let lost = create(&server, MAPS);
    sleep(Duration::from_secs(1)).await;
    server.restore(&snapshot, 1000);

    assert!(timeline(open).await.is_empty() && server.list("configmaps").is_empty());
    assert_eq!(timeline(watch(&server, MAPS, lost.version()).await).await, ["0 ERROR -"]);
    assert_eq!(create(&server, MAPS).version(), lost.version() + 1000);
}

#[tokio::test(start_paused = true)]
async fn a_fence_takes_effect_after_the_lag_and_goes_with_a_restore() {
    let server = ApiServer::new();
    let directory = shoal_api::Directory::new(server.client(), "default".into(), "a".parse().unwrap(), Duration::MAX);
    let (handle, fence, snapshot) = (directory.fence(), shoal_sharding::Fence::default(), server.snapshot());
    server.set_policy_lag(Duration::from_secs(10));
    handle.write(&handle.read().await.unwrap(), &fence).await.unwrap();
    for (seconds, is_enforced) in [(9, false), (1, true)] {
        sleep(Duration::from_secs(seconds)).await;
        assert_eq!(handle.is_enforced(&fence).await.unwrap(), is_enforced);
    }
    server.restore(&snapshot, 0);
    assert!(!handle.is_enforced(&fence).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn what_is_not_modelled_is_refused() {
    let policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
    let policy = json!({"metadata": {"name": "a"}, "spec": {"validations": [{"expression": "false"}]}});
    assert_eq!(ApiServer::new().send(Method::POST, policies, policy).unwrap_err().code, 501);
}
