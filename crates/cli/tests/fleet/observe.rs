//! Metrics, probes, logs and traces, as an operator's tools see them.

use std::{convert::Infallible, sync::Arc};

use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use shoal_testbed::{Fault, Member, Requests, harness::prelude::*};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use crate::rig::{self, NO_CONTROLLERS, Rig, expect_failure, idle_options, wait_metric};

pub fn tests() -> Vec<Test> {
    tests![
        one_process_says_that_it_leads_and_handoffs_are_timed,
        bad_flags_are_refused_by_name,
        #[alone]
        a_reconcile_shows_in_traces_logs_metrics_and_the_probe,
        #[alone]
        the_standard_variables_set_up_traces_and_the_last_are_sent_at_exit,
    ]
}

/// Waits until the sum of a member's samples passes `test`.
async fn wait_sum(member: &Member, name: &str, labels: &[(&str, &str)], test: impl Fn(f64) -> bool) -> Result<()> {
    eventually(&format!("{name}{labels:?} is as it should be on {}", member.name()), || async {
        let sum = member.metrics().await?.sum(name, labels);
        ensure!(sum.is_some_and(&test), "it is {sum:?}");
        Ok(())
    })
    .await
}

async fn one_process_says_that_it_leads_and_handoffs_are_timed(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 2, 3)).await?;
    let leader = rig.leader().await?;
    wait_sum(&leader, "leader_election_master_status", &[("name", t.namespace())], |status| status == 1.0).await?;
    for standby in rig.coordinators().iter().filter(|member| member.name() != leader.name()) {
        wait_metric(standby, "leader_election_master_status", 0.0).await?;
    }

    let shards_of = async |name: &str| {
        let workers = rig.wait_settled().await?.workers;
        workers.iter().find(|worker| worker.name == name).map(|worker| worker.shards as f64).context("it is gone")
    };
    let handoffs = "shoal_handoff_duration_seconds_count";
    let (drained, before) = (shards_of("worker-0").await?, leader.metrics().await?);
    rig.cli().run("drain worker-0").await?;
    let moves = before.sum(handoffs, &[("kind", "move")]).context("it does not start at 0")? + drained;
    wait_sum(&leader, handoffs, &[("kind", "move")], |count| count >= moves).await?;

    let lost = shards_of("worker-1").await?;
    rig.kill("worker-1").await?;
    wait_sum(&leader, handoffs, &[("kind", "failover")], |count| count == lost).await?;
    wait_sum(&leader, "shoal_fence_duration_seconds_sum", &[], |seconds| seconds > 0.0).await?;
    wait_metric(&rig.member("worker-2")?, "shoal_worker_shards_serving", 256.0).await?;

    wait_metric(&leader, "shoal_manager_lease_wanted", 1.0).await?;
    rig.cli().run("handback --no-wait").await?;
    wait_metric(&leader, "shoal_manager_lease_wanted", 0.0).await?;
    wait_metric(&leader, "leader_election_master_status", 0.0).await?;
    rig.finish()
}

async fn bad_flags_are_refused_by_name(t: Context) -> Result<()> {
    for flag in ["--logging-format=xml", "--otlp-endpoint=localhost:4317", "--trace-ratio=2", "--workqueue-names=x"] {
        let worker = rig::spawn(&t, &["worker", "-n", t.namespace(), NO_CONTROLLERS, flag])?;
        expect_failure(&worker, &Vec::from_iter(flag.split('=').take(1))).await?;
    }
    let worker = rig::spawn(&t, &["worker", "--logging-format=json", "--controllers=no\nsuch"])?;
    ensure!(worker.wait().await.code() == Some(1));
    let last: Value = serde_json::from_str(&worker.log())?;
    ensure!(last["level"] == "error" && last["err"].as_str().is_some_and(|error| error.contains("--controllers")));
    Ok(())
}

/// Takes OTLP over HTTP, and keeps the spans, each with its batch's resource and `X-Tenant` header.
struct Collector {
    url: String,
    spans: Arc<Mutex<Vec<Value>>>,
    _server: AbortOnDropHandle<()>,
}

impl Collector {
    async fn start() -> Result<Self> {
        let (listener, spans) = (TcpListener::bind("127.0.0.1:0").await?, Arc::<Mutex<Vec<Value>>>::default());
        let (url, kept) = (format!("http://{}", listener.local_addr()?), spans.clone());
        let service = service_fn(move |request| {
            let kept = kept.clone();
            async move {
                let mut reply = http::Response::new("{}".to_owned());
                match Self::read(request).await {
                    Ok(spans) => kept.lock().extend(spans),
                    Err(_) => *reply.status_mut() = http::StatusCode::BAD_REQUEST,
                }
                Ok::<_, Infallible>(reply)
            }
        });
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service.clone()));
            }
        });
        Ok(Self { url, spans, _server: AbortOnDropHandle::new(server) })
    }

    async fn read(request: http::Request<Incoming>) -> Result<Vec<Value>> {
        ensure!(request.uri() == "/v1/traces" && request.headers()["content-type"] == "application/json");
        let tenant = request.headers().get("x-tenant").map(|value| value.to_str()).transpose()?.map(str::to_owned);
        let body: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
        let batch = &body["resourceSpans"][0];
        let spans = batch["scopeSpans"][0]["spans"].as_array().context("there are no spans")?;
        Ok(spans
            .iter()
            .map(|span| span.clone().with(json!({"resource": batch["resource"], "tenant": tenant})))
            .collect())
    }

    async fn wait_for(&self, what: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
        eventually(what, || async { self.spans.lock().iter().find(|span| test(span)).cloned().context("no such span") })
            .await
    }
}

fn attribute<'a>(of: &'a Value, key: &str) -> &'a str {
    let found = of["attributes"].as_array().into_iter().flatten().find(|attribute| attribute["key"] == key);
    found.and_then(|it| it["value"]["stringValue"].as_str().or(it["value"]["intValue"].as_str())).unwrap_or_default()
}

async fn a_reconcile_shows_in_traces_logs_metrics_and_the_probe(t: Context) -> Result<()> {
    let collector = Collector::start().await?;
    let flags = ["--controllers=replicaset,job", "--logging-format=json", "--otlp-endpoint", &collector.url];
    let (rig, proxy) = Rig::behind_proxy(&t, &flags).await?;
    let (worker, creations) = (rig.member("proxied")?, || Requests::to("create", "pods").namespace(t.namespace()));

    // A refusal leads from the log to its trace, and from there to the request.
    let _refusal = proxy.inject_first(1, creations(), Fault::Status(403));
    t.create(fixtures::replica_set("web", 1)).await?;
    t.wait_count("pods", "app=web", 1).await?;
    let entries = worker.process().log().lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let key = format!("{}/web", t.namespace());
    let entry =
        entries.iter().find(|entry| entry["key"] == key && entry["level"] == "warn").context("it is not logged")?;
    let in_trace = |span: &Value| span["traceId"] == entry["trace_id"];
    let root =
        collector.wait_for("the reconcile is exported", |span| in_trace(span) && span["parentSpanId"] == "").await?;
    ensure!(attribute(&root["resource"], "service.name") == "shoal", "{root}");
    ensure!(root["name"] == "reconcile replicaset" && attribute(&root, "shoal.key") == key, "{root}");
    ensure!(
        root["status"] == json!({"code": 2, "message": entry["err"]}) && attribute(&root, "shoal.outcome") == "failed"
    );
    let post = collector.wait_for("its request is", |span| in_trace(span) && span["name"] == "POST").await?;
    ensure!(post["parentSpanId"] == root["spanId"] && attribute(&post, "http.response.status_code") == "403", "{post}");
    ensure!(attribute(&post, "url.path") == format!("/api/v1/namespaces/{}/pods", t.namespace()), "{post}");

    // All goes on with no collector. A request that hangs shows at once, and so does a watch.
    drop(collector);
    let (hold, stall) = (proxy.inject(creations(), Fault::Hold), proxy.stall_watches(Requests::to("watch", "pods")));
    t.patch("replicaset", "web", json!({"spec": {"replicas": 2}})).await?;
    let (queue, pods) = (&[("name", "replicaset")], &[("resource", "pods")]);
    wait_sum(&worker, "workqueue_longest_running_processor_seconds", queue, |age| age > 0.3).await?;
    hold.lift();
    wait_sum(&worker, "shoal_watch_behind_seconds", pods, |lag| lag > 0.3).await?;
    stall.lift();
    wait_sum(&worker, "shoal_watch_behind_seconds", pods, |lag| lag == 0.0).await?;
    wait_sum(&worker, "shoal_watch_lag_seconds_sum", pods, |lag| lag > 0.3).await?;
    wait_sum(&worker, "shoal_trace_spans_total", &[("outcome", "dropped")], |spans| spans > 0.0).await?;

    rig.cli().run("pause job").await?;
    let (code, report) = worker.get("/readyz?verbose").await?;
    let controllers = "[+]job-controller ok: paused\n[+]replicaset-controller ok: serving 256 shards\nready\n";
    ensure!(code == 200 && report.ends_with(controllers), "{report}");
    let running = worker.metrics().await?;
    let running = ["job", "replicaset"].map(|name| running.sum("running_managed_controllers", &[("name", name)]));
    ensure!(running == [Some(0.0), Some(1.0)], "{running:?}");
    rig.finish()
}

async fn the_standard_variables_set_up_traces_and_the_last_are_sent_at_exit(t: Context) -> Result<()> {
    let (collector, mut command) = (Collector::start().await?, std::process::Command::new(rig::SHOAL));
    command.args(["standalone", "--name=traced", "--secure-port=0", "--controllers=replicaset", "-n", t.namespace()]);
    command.args(rig::options(&t, 0, 0).worker_args).arg("--kubeconfig").arg(t.cluster().kubeconfig());
    command.envs([
        ("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url.as_str()),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=blue"),
        ("OTEL_SERVICE_NAME", "manager"),
        ("OTEL_RESOURCE_ATTRIBUTES", "service.name=overruled,service.namespace=prod"),
        ("OTEL_BSP_SCHEDULE_DELAY", "3600000"),
    ]);
    let process = t.cluster().spawn(&t.unique("traced"), &mut command)?;
    t.create(fixtures::replica_set("web", 1)).await?;
    t.wait_count("pods", "app=web", 1).await?;
    ensure!(process.terminate().await?.success());

    let span = collector.wait_for("the reconcile is exported", |span| span["name"] == "reconcile replicaset").await?;
    let resource =
        ["service.name", "service.namespace", "service.instance.id"].map(|it| attribute(&span["resource"], it));
    ensure!(resource == ["manager", "prod", "traced"] && span["tenant"] == "blue", "{span}");
    Ok(())
}
