//! The dashboard and the alerts, under a real Prometheus. The slow tests need `prometheus` and `promtool` on the PATH.

use std::{collections::BTreeSet, net::SocketAddr, path::Path, process::Command};

use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use shoal_testbed::{Fault, Member, MemberSpec, Process, Requests, free_address, harness::prelude::*};

use crate::rig::Rig;

pub fn tests() -> Vec<Test> {
    tests![
        each_alert_has_a_test_and_a_section_in_the_runbook,
        #[slow]
        promtool_passes_the_alerts,
        #[slow]
        #[alone]
        every_query_of_the_dashboard_returns_data,
    ]
}

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const ALERTS: &str = "helm/files/alerts.yaml";
const ALERT_TESTS: &str = "testdata/alerts.yaml";

/// These have no series in a sound fleet. The tests of `containment` and `failing_kinds` see them.
const ONLY_IN_TROUBLE: [&str; 2] = ["shoal_namespace_isolated", "shoal_kind_failing"];

fn read(file: &str) -> Result<String> {
    std::fs::read_to_string(Path::new(ROOT).join(file)).with_context(|| format!("cannot read {file}"))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn rules(file: &Value) -> impl Iterator<Item = &Value> {
    items(&file["groups"]).flat_map(|group| items(&group["rules"]))
}

async fn each_alert_has_a_test_and_a_section_in_the_runbook(_: Context) -> Result<()> {
    let (alerts, tests): (Value, Value) =
        (serde_saphyr::from_str(&read(ALERTS)?)?, serde_saphyr::from_str(&read(ALERT_TESTS)?)?);
    let (runbook, names) = (read("docs/runbook.md")?, Vec::from_iter(rules(&alerts).map(|rule| text(&rule["alert"]))));
    ensure!(!names.is_empty() && runbook.lines().filter_map(|line| line.strip_prefix("## ")).eq(names.iter().copied()));
    for (rule, name) in rules(&alerts).zip(names) {
        ensure!(rule["annotations"]["runbook"] == format!("docs/runbook.md#{}", name.to_lowercase()), "{name}");
        let cases = items(&tests["tests"]).flat_map(|test| items(&test["alert_rule_test"]));
        let fires =
            BTreeSet::from_iter(cases.filter(|it| it["alertname"] == name).map(|it| it["exp_alerts"].is_array()));
        ensure!(fires.len() == 2, "{name} must be tested both quiet and firing");
    }
    Ok(())
}

async fn promtool_passes_the_alerts(t: Context) -> Result<()> {
    for arguments in [["check", "rules", ALERTS], ["test", "rules", ALERT_TESTS]] {
        let promtool = t.cluster().spawn("promtool", Command::new("promtool").current_dir(ROOT).args(arguments))?;
        ensure!(promtool.wait().await.success(), "{}", promtool.log());
    }
    Ok(())
}

struct Prometheus {
    address: SocketAddr,
    process: Process,
}

impl Prometheus {
    fn start(t: &Context, members: &[Member]) -> Result<Self> {
        let (address, dir) = (free_address()?, t.cluster().dir().join(t.unique("prometheus")));
        let job = |member: &Member| json!({"targets": [member.metrics_address()], "labels": {"job": format!("{:?}", member.role())}});
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [Path::new(ROOT).join(ALERTS)],
            "scrape_configs": [{"job_name": "fleet", "static_configs": Vec::from_iter(members.iter().map(job))}],
        });
        std::fs::create_dir(&dir)?;
        std::fs::write(dir.join("prometheus.yml"), config.to_string())?;
        let mut command = Command::new("prometheus");
        command.current_dir(dir).args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        let process = t.cluster().spawn("prometheus", command.arg(format!("--web.listen-address={address}")))?;
        Ok(Self { address, process })
    }

    async fn get(&self, path: &str, parameter: &str, value: &str) -> Result<Value> {
        self.process.check()?;
        let value = utf8_percent_encode(value, NON_ALPHANUMERIC);
        let url = format!("http://{}/api/v1/{path}?{parameter}={value}", self.address);
        let reply = Client::builder(TokioExecutor::new()).build_http::<String>().get(url.parse()?).await?;
        let mut reply: Value = serde_json::from_slice(&reply.into_body().collect().await?.to_bytes())?;
        ensure!(reply["status"] == "success", "{reply}");
        Ok(reply["data"].take())
    }

    async fn wait_for_data(&self, query: &str) -> Result<()> {
        eventually(&format!("there is data for {query}"), || async {
            let data = self.get("query", "query", query).await?;
            let is_number = |series: &Value| text(&series["value"][1]).parse().is_ok_and(f64::is_finite);
            ensure!(items(&data["result"]).any(is_number), "it gives {data}");
            Ok(())
        })
        .await
    }

    /// The dashboard's queries, with its variables filled in as Grafana would for "All".
    async fn queries(&self, dashboard: &Value) -> Result<Vec<String>> {
        let mut values = vec![("$__rate_interval".to_owned(), "5m".to_owned())];
        let fill = |query: &str, values: &[(String, String)]| {
            values.iter().fold(query.to_owned(), |query, (name, value)| query.replace(name, value))
        };
        for variable in items(&dashboard["templating"]["list"]).filter(|variable| variable["type"] == "query") {
            let query = fill(text(&variable["query"]), &values);
            let arguments =
                query.strip_prefix("label_values(").and_then(|rest| rest.strip_suffix(')')?.rsplit_once(", "));
            let (series, label) = arguments.with_context(|| format!("cannot read {query}"))?;
            let found = self.get(&format!("label/{label}/values"), "match[]", series).await?;
            values.push((format!("${}", text(&variable["name"])), Vec::from_iter(items(&found).map(text)).join("|")));
        }
        let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
        Ok(targets.map(|target| fill(text(&target["expr"]), &values)).collect())
    }
}

async fn every_query_of_the_dashboard_returns_data(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[]).await?;
    for spec in [MemberSpec::coordinator("standby"), MemberSpec::worker("doomed")] {
        rig.add(spec)?;
    }
    rig.wait_all_serving().await?;
    t.create(fixtures::deployment("web", 1)).await?;
    t.wait_rolled_out("web").await?;
    let prometheus = Prometheus::start(&t, &rig.members())?;
    prometheus.wait_for_data("count(count_over_time(shoal_build_info[1m]) > 2) == 4").await?;

    // Each rule runs, rests on metrics that exist, and finds nothing wrong with a sound fleet.
    eventually("every alert is quiet", || async {
        let loaded = prometheus.get("rules", "type", "alert").await?;
        ensure!(rules(&loaded).count() > 0);
        let unwell = rules(&loaded).find(|rule| rule["health"] != "ok" || rule["state"] != "inactive");
        unwell.map_or(Ok(()), |rule| bail!("{rule}"))
    })
    .await?;
    let alerts = read(ALERTS)?;
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for metric in BTreeSet::from_iter(words.filter(|word| word.contains('_') && !word.ends_with("_over_time"))) {
        if !ONLY_IN_TROUBLE.contains(&metric) {
            prometheus.wait_for_data(metric).await?;
        }
    }

    // Something for every panel: moves, a failover, broken watches, failures and a rollout.
    rig.cli().run("drain doomed").await?;
    rig.cli().run("undrain doomed").await?;
    rig.kill("doomed").await?;
    rig.wait_settled().await?;
    proxy.drop_watches(Requests::all());
    let _refusal = proxy.inject_first(2, Requests::to("create", "pods").namespace(t.namespace()), Fault::Status(403));
    let churn = async {
        for replicas in (1..=3).cycle() {
            t.patch("deployment", "web", json!({"spec": {"replicas": replicas}})).await?;
            t.wait_rolled_out("web").await?;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        anyhow::Ok(())
    };
    let check = async {
        let queries = prometheus.queries(&serde_json::from_str(&read("helm/files/dashboard.json")?)?).await?;
        ensure!(queries.len() > 30 && queries.iter().all(|query| !query.contains('$')), "{queries:#?}");
        for query in &queries {
            prometheus.wait_for_data(query).await?;
        }
        prometheus.wait_for_data(r#"shoal_handoff_duration_seconds_count{kind="failover"} > 0"#).await
    };
    tokio::select! {
        result = churn => result?,
        result = check => result?,
    }
    rig.finish()
}
