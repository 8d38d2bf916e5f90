//! The fault proxy, between real clients and the real API server.

use std::time::Instant;

use futures::StreamExt;
use futures::stream::LocalBoxStream;
use http::Version;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};
use shoal_testbed::harness::prelude::*;
use shoal_testbed::{Fault, Identity, Objects, Proxy, Requests, Stock, StockOptions};
use tokio::time::timeout;

/// Many times what a request or an event takes to get through.
const A_WHILE: Duration = Duration::from_secs(1);

pub fn tests() -> Vec<Test> {
    let mut tests = tests![
        faults_can_pick_the_impersonated_user,
        #[alone]
        stock_works_through_it_with_its_own_accounts,
    ];
    macro_rules! over_both_protocols {
        ($($test:ident),* $(,)?) => {
            for (protocol, version) in [("http1", Version::HTTP_11), ("http2", Version::HTTP_2)] {$(
                let name = format!("{}::{protocol}::{}", module_path!(), stringify!($test));
                tests.push(Test::new(&name, move |t| async move { $test(Scene::new(t, version).await?).await }));
            )*}
        };
    }
    over_both_protocols![
        only_the_chosen_request_is_refused,
        a_delayed_request_is_late,
        a_held_request_goes_out_after_its_client_has_gone,
        a_write_whose_reply_is_lost_is_stored,
        a_dropped_watch_ends,
        a_stalled_watch_catches_up,
        a_cut_stops_everything_until_it_is_lifted,
    ];
    tests
}

struct Scene {
    direct: Context,
    proxied: Objects,
    proxy: Proxy,
    version: Version,
}

struct Watch(LocalBoxStream<'static, kube::Result<WatchEvent<ConfigMap>>>);

impl Scene {
    async fn new(t: Context, version: Version) -> Result<Self> {
        let proxy = Proxy::start(t.cluster(), &Identity::superuser("proxied")).await?;
        let client = match version {
            Version::HTTP_2 => proxy.client()?,
            _ => Client::try_from(kube_config(&proxy).await?)?,
        };
        Ok(Self { proxied: Objects::new(client, t.namespace()), direct: t, proxy, version })
    }

    async fn create(&self, name: &str) -> Result<Value> {
        self.proxied.create(fixtures::config_map(name)).await
    }

    async fn watch(&self) -> Result<Watch> {
        let api = Api::<ConfigMap>::namespaced(self.proxied.client(), self.direct.namespace());
        let version = api.list(&ListParams::default()).await?.metadata.resource_version.unwrap_or_default();
        Ok(Watch(api.watch(&WatchParams::default(), &version).await?.boxed_local()))
    }
}

impl Watch {
    /// The name of the next object to be added, or none once the watch has ended.
    async fn added(&mut self) -> Option<String> {
        loop {
            if let WatchEvent::Added(object) = self.0.next().await?.ok()? {
                return object.metadata.name;
            }
        }
    }
}

/// For kube's own client, which speaks HTTP/1.1.
async fn kube_config(proxy: &Proxy) -> Result<Config> {
    let file = Kubeconfig::read_from(proxy.kubeconfig())?;
    let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    config.default_retry = false;
    config.proxy_url = None;
    Ok(config)
}

fn creates() -> Requests {
    Requests::to("create", "configmaps")
}

async fn only_the_chosen_request_is_refused(s: Scene) -> Result<()> {
    let elsewhere = s.proxy.inject(creates().namespace("elsewhere"), Fault::Status(500));
    let second = s.proxy.inject_nth(2, creates().namespace(s.direct.namespace()), Fault::Status(429));
    s.create("a").await?;
    assert_eq!(s.create("b").await.err().as_ref().and_then(status_code), Some(429));
    s.create("b").await?;

    assert_eq!((elsewhere.hits(), second.hits()), (0, 1));
    let seen: Vec<_> = s.proxy.seen(Requests::writes()).iter().map(|seen| (seen.version, seen.upstream_code)).collect();
    assert_eq!(seen, [Some(201), None, Some(201)].map(|code| (s.version, code)));
    Ok(())
}

async fn a_delayed_request_is_late(s: Scene) -> Result<()> {
    s.create("a").await?;
    let _slow = s.proxy.inject(creates(), Fault::Delay(A_WHILE));
    let start = Instant::now();
    s.create("b").await?;
    assert!(start.elapsed() >= A_WHILE);
    Ok(())
}

async fn a_held_request_goes_out_after_its_client_has_gone(s: Scene) -> Result<()> {
    let held = s.proxy.inject(creates(), Fault::Hold);
    tokio::select! {
        answer = s.create("late") => bail!("it was answered: {answer:?}"),
        hit = held.wait_hits(1) => hit?,
    }
    s.proxy.cut().lift();
    tokio::time::sleep(A_WHILE).await;
    assert_eq!(s.direct.get_opt("configmap", "late").await?, None);
    held.lift();
    s.direct.wait_for("configmap", "late", |_| true).await.map(drop)
}

async fn a_write_whose_reply_is_lost_is_stored(s: Scene) -> Result<()> {
    let _lost = s.proxy.inject_first(1, creates(), Fault::LoseReply);
    let error = s.create("a").await.err().context("the reply came")?;
    assert_eq!(status_code(&error), None);
    assert_eq!(s.create("a").await.err().as_ref().and_then(status_code), Some(409));
    Ok(())
}

async fn a_dropped_watch_ends(s: Scene) -> Result<()> {
    let mut watch = s.watch().await?;
    assert_eq!(s.proxy.drop_watches(Requests::all().resource("pods")), 0);
    s.create("a").await?;
    assert_eq!(watch.added().await.as_deref(), Some("a"));
    assert_eq!(s.proxy.drop_watches(Requests::all().resource("configmaps")), 1);
    s.create("b").await?;
    assert_eq!(watch.added().await, None);
    assert_eq!(s.proxy.open_watches(Requests::all()), 0);
    Ok(())
}

async fn a_stalled_watch_catches_up(s: Scene) -> Result<()> {
    let mut old = s.watch().await?;
    let stall_open = s.proxy.stall_watches(Requests::all());
    let stall_next = s.proxy.inject_first(1, Requests::all(), Fault::Stall);
    let (mut next, mut free) = (s.watch().await?, s.watch().await?);
    s.create("a").await?;
    assert_eq!(free.added().await.as_deref(), Some("a"));

    for (watch, stall) in [(&mut old, stall_open), (&mut next, stall_next)] {
        assert!(timeout(A_WHILE, watch.added()).await.is_err());
        stall.lift();
        assert_eq!(watch.added().await.as_deref(), Some("a"));
    }
    Ok(())
}

async fn a_cut_stops_everything_until_it_is_lifted(s: Scene) -> Result<()> {
    let mut watch = s.watch().await?;
    let cut = s.proxy.cut();
    assert_eq!(watch.added().await, None);
    consistently(A_WHILE, "requests fail", || async { s.create("a").await.err().context("one got through") }).await?;
    cut.lift();
    s.create("a").await.map(drop)
}

async fn faults_can_pick_the_impersonated_user(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::member("worker")).await?;
    let _broken = proxy.inject(Requests::writes().impersonating("a"), Fault::Status(500));
    // The API server refuses the other, so the header reached it.
    for (user, code) in [("a", 500), ("b", 403)] {
        let mut config = kube_config(&proxy).await?;
        config.auth_info.impersonate = Some(user.into());
        let refusal = Objects::new(config.try_into()?, t.namespace()).create(fixtures::config_map("c")).await;
        assert_eq!(refusal.err().as_ref().and_then(status_code), Some(code));
    }
    Ok(())
}

async fn stock_works_through_it_with_its_own_accounts(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::stock()).await?;
    let lost = proxy.inject_nth(1, Requests::to("create", "pods"), Fault::LoseReply);
    let options = StockOptions {
        kubeconfig: Some(proxy.kubeconfig().into()),
        args: vec!["--controllers=replicaset".into()],
        ..StockOptions::default()
    };
    let _stock = Stock::start(t.cluster(), options).await?;
    t.create(fixtures::replica_set("web", 2)).await?;
    t.wait_for("replicaset", "web", |set| set["status"]["readyReplicas"] == 2).await?;

    assert_eq!(lost.hits(), 1);
    assert_eq!(t.manager_writes()?[0].user, "system:serviceaccount:kube-system:replicaset-controller");
    Ok(())
}
