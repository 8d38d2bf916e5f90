//! The example operator as real processes, and the library under reconciles that misbehave.

use std::{collections::BTreeMap, sync::Arc};

use clap::Parser;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::controller::Action,
};
use parking_lot::Mutex;
use shoal_operator::{Controller, Options};
use shoal_testbed::{
    Fleet, FleetOptions, Kubelet, MemberSpec, Objects, Release, SHORT_TIMERS,
    harness::{self, prelude::*},
    shoal_binary, status_code,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

const OPERATOR: &str = env!("CARGO_BIN_EXE_website-operator");
/// Names another build of it, such as one from outside the checkout.
const OTHER_BUILD: &str = "SHOAL_OPERATOR_BIN";
const NAMESPACES: usize = 12;

fn main() -> std::process::ExitCode {
    let tests = tests![
        #[alone]
        three_workers_share_the_sites_and_survive_the_loss_of_one,
        #[alone]
        the_chart_runs_it_with_only_the_rights_that_it_names,
        a_reconcile_that_panics_hangs_or_fails_holds_up_nothing,
        the_manual_has_the_example_as_it_is,
    ];
    harness::run(Setup::default(), [tests])
}

/// A fleet beside the built-in one, in the same namespace.
async fn fleet(t: &Context, name: &str) -> Result<Fleet> {
    let timers = SHORT_TIMERS.map(String::from).to_vec();
    let options = FleetOptions {
        operator: Some(std::env::var_os(OTHER_BUILD).map_or(OPERATOR.into(), Into::into)),
        name: name.into(),
        workers: 0,
        coordinator_args: timers.clone(),
        worker_args: timers,
        ..FleetOptions::new(shoal_binary().await?)
    };
    Fleet::spawn(t.cluster(), options)
}

async fn define_websites(t: &Context) -> Result<()> {
    match t.create_crd(serde_saphyr::from_str(include_str!("../crd.yaml"))?).await {
        Err(error) if status_code(&error) != Some(409) => Err(error),
        _ => Ok(()),
    }
}

fn website(replicas: u32) -> Value {
    let spec = json!({"image": fixtures::IMAGE, "replicas": replicas});
    json!({"apiVersion": "example.com/v1", "kind": "Website", "metadata": {"name": "web"}, "spec": spec})
}

async fn wait_ready(namespace: &Objects, replicas: u32) -> Result<Value> {
    namespace.wait_for("website", "web", |site| site["status"]["readyReplicas"] == replicas).await
}

async fn three_workers_share_the_sites_and_survive_the_loss_of_one(t: Context) -> Result<()> {
    define_websites(&t).await?;
    let fleet = fleet(&t, "sites").await?;
    let workers = [0, 1, 2].map(|index| fleet.add(MemberSpec::worker(format!("sites-{index}"))));
    let workers: Vec<_> = workers.into_iter().collect::<Result<_>>()?;
    fleet.wait_all_serving().await?;
    let mark = t.cluster().audit()?.mark()?;
    let mut namespaces = Vec::new();
    for index in 0..NAMESPACES {
        let namespace = t.add_namespace(&index.to_string()).await?;
        namespace.create(website(1)).await?;
        namespaces.push(namespace);
    }
    for namespace in &namespaces {
        wait_ready(namespace, 1).await?;
        for kind in ["website", "deployment", "service"] {
            let object = namespace.get(kind, "web").await?;
            ensure!(!object.to_string().contains("shoal.dev/slot"), "{object}");
        }
    }
    // Another test's site may be there too, until its namespace has gone.
    eventually("each worker caches just its own sites", || async {
        let mut shares = BTreeMap::<_, f64>::new();
        for site in t.cluster().objects("").list("websites", "").await? {
            let location = fleet.locate(site["metadata"]["namespace"].as_str().unwrap_or_default()).await?;
            *shares.entry(location.worker).or_default() += 1.0;
        }
        for worker in &workers {
            let cached = worker.metrics().await?.sum("shoal_cache_objects", &[("resource", "websites.example.com")]);
            let share = shares.get(worker.name()).copied();
            ensure!(cached.unwrap_or(0.0) == share.unwrap_or(0.0), "{cached:?}, of {shares:?}");
        }
        Ok(())
    })
    .await?;
    let lease = t.within("kube-system").get("lease", "kube-controller-manager").await?;
    ensure!(lease["spec"]["holderIdentity"] == "shoal:kube-system/shoal-plan", "{lease}");

    let (first, victim) = (&namespaces[0], fleet.locate(namespaces[0].namespace()).await?.worker);
    let epoch = fleet.member(&victim)?.metrics().await?.sum("shoal_worker_epoch", &[]).context("it has no epoch")?;
    fleet.kill(&victim).await?;
    for namespace in &namespaces {
        namespace.patch("website", "web", json!({"spec": {"replicas": 2}})).await?;
    }
    for namespace in &namespaces {
        wait_ready(namespace, 2).await?;
    }
    t.cluster().audit()?.check_turns(mark, |user| user.contains("sites-"))?;
    let late = http::Request::delete(format!("/api/v1/namespaces/{}/services/web", first.namespace()))
        .header("impersonate-user", "admin")
        .header("impersonate-group", "system:masters")
        .header("impersonate-extra-sites.shoal.dev%2fepoch", epoch.to_string());
    let refusal = t.client().request_text(late.body(Vec::new())?).await.err().context("a late write has passed")?;
    ensure!(refusal.to_string().contains("shoal's fence"), "{refusal}");

    let explained = fleet.cli().run(&format!("explain website/web --in {}", first.namespace())).await?;
    ensure!(explained.contains("website"), "{explained}");
    ensure!(fleet.cli().run("pause webiste").await.is_err());
    fleet.cli().run("pause website").await?;
    first.delete("service", "web").await?;
    consistently(Duration::from_secs(1), "the Service stays away", || async {
        ensure!(first.get_opt("service", "web").await?.is_none());
        Ok(())
    })
    .await?;
    fleet.cli().run("resume website").await?;
    first.wait_for("service", "web", |_| true).await?;
    fleet.workers().iter().try_for_each(|worker| worker.process().check())
}

async fn the_chart_runs_it_with_only_the_rights_that_it_names(t: Context) -> Result<()> {
    define_websites(&t).await?;
    let values: Value = serde_saphyr::from_str(include_str!("../values.yaml"))?;
    let image = values["operator"]["image"].as_str().unwrap_or_default().to_owned();
    let images = [(Release::IMAGE.to_owned(), shoal_binary().await?), (image, OPERATOR.into())];
    let kubelet = Arc::new(Kubelet::start(t.cluster(), t.nodes(), t.namespace(), images.into()));
    let release = Release::new(t.cluster(), t.namespace())?;
    let small = json!({"coordinator": {"replicas": 1}, "worker": {"replicas": 2, "minReadySeconds": 0}});
    let outcome = async {
        release.install(&values.with(small)).await?;
        let shop = t.add_namespace("shop").await?;
        shop.create(website(2)).await?;
        wait_ready(&shop, 2).await?;
        let options = FleetOptions {
            name: "websites".into(),
            namespace: t.namespace().into(),
            ..FleetOptions::new(shoal_binary().await?)
        };
        let cli = Fleet::of_pods(t.cluster(), kubelet.clone(), options).cli();
        let findings = cli.run("doctor").await?;
        ensure!(findings.contains("3 pods ready"), "{findings}");
        release.uninstall().await?;
        shop.patch("website", "web", json!({"metadata": {"labels": {"websites.shoal.dev/slot": "7"}}})).await?;
        cli.run("unlabel --kind=websites").await?;
        ensure!(shop.list("websites", "").await?.len() > shop.list("websites", "websites.shoal.dev/slot").await?.len());
        ensure!(
            t.list("validatingadmissionpolicies", "shoal.dev/fleet=websites").await?.is_empty(),
            "the fence is left"
        );
        Ok(())
    };
    let tails = || {
        kubelet.containers().iter().map(|it| format!("{}:\n{}\n", it.pod, it.process.log_tail(""))).collect::<String>()
    };
    outcome.await.with_context(tails)
}

/// One worker's view: its client, and the names that it has reconciled.
struct Witness {
    client: kube::Client,
    namespace: String,
    seen: Mutex<Vec<String>>,
}

impl Witness {
    async fn wait_seen(&self, name: &str, times: usize) -> Result<()> {
        eventually(&format!("{name} is reconciled {times} times"), || async {
            ensure!(self.count(name) >= times);
            Ok(())
        })
        .await
    }

    fn count(&self, name: &str) -> usize {
        self.seen.lock().iter().filter(|seen| *seen == name).count()
    }
}

async fn misbehave(object: Arc<ConfigMap>, witness: Arc<Witness>) -> Result<Action> {
    let name = object.name_any();
    if object.namespace().as_ref() != Some(&witness.namespace) {
        return Ok(Action::await_change());
    }
    witness.seen.lock().push(name.clone());
    match name.as_str() {
        "panics" => std::panic::resume_unwind(Box::new("on purpose")),
        "hangs" => std::future::pending().await,
        "fails" => bail!("on purpose"),
        "repeats" => Ok(Action::requeue(Duration::from_millis(50))),
        _ => {
            let patch = Patch::Merge(json!({"data": {"labels": format!("{:?}", object.labels())}}));
            let maps = Api::<ConfigMap>::namespaced(witness.client.clone(), &witness.namespace);
            maps.patch(&name, &PatchParams::default(), &patch).await?;
            Ok(Action::await_change())
        }
    }
}

async fn a_reconcile_that_panics_hangs_or_fails_holds_up_nothing(t: Context) -> Result<()> {
    let fleet = fleet(&t, "maps").await?;
    let join = async |name: &str, stop: CancellationToken| {
        let own = [
            "worker".to_owned(),
            "--fleet=maps".into(),
            format!("--name={name}"),
            format!("--kubeconfig={}", t.cluster().kubeconfig().display()),
        ];
        let member = shoal_operator::Fleet::connect(Options::try_parse_from(
            own.into_iter().chain(SHORT_TIMERS.map(String::from)),
        )?)
        .await?;
        let witness =
            Arc::new(Witness { client: member.client(), namespace: t.namespace().into(), seen: Mutex::default() });
        // The one that hangs takes a place for good.
        let controller = Controller::<ConfigMap>::new().concurrency(4.try_into()?);
        let member = member.with(controller, misbehave, |_, _, _| Action::await_change(), witness.clone());
        anyhow::Ok((witness, AbortOnDropHandle::new(tokio::spawn(member.run_until(stop.cancelled_owned())))))
    };
    let stop = CancellationToken::new();
    let (first, running) = join("first", stop.clone()).await?;
    for name in ["panics", "hangs", "fails", "repeats", "works"] {
        t.create(fixtures::config_map(name).with(json!({"metadata": {"labels": {"maps.shoal.dev/slot": "7"}}})))
            .await?;
    }
    first.wait_seen("panics", 3).await?;
    first.wait_seen("repeats", 5).await?;
    let works = t.wait_for("configmap", "works", |map| map["data"]["labels"].is_string()).await?;
    ensure!(works["data"]["labels"] == r#"{"app": "works"}"#, "{works}");
    // Its error policy asks for no retry.
    ensure!(first.count("fails") == 1 && first.count("hangs") == 1, "{:?}", first.seen.lock());

    let (second, _running) = join("second", CancellationToken::new()).await?;
    eventually("both have joined", || async {
        ensure!(fleet.status().await?.workers.len() == 2);
        Ok(())
    })
    .await?;
    stop.cancel();
    running.await??;
    second.wait_seen("hangs", 1).await
}

async fn the_manual_has_the_example_as_it_is(_: Context) -> Result<()> {
    let manual = include_str!("../../../docs/operators.md");
    for file in [include_str!("../src/main.rs"), include_str!("../src/website.rs"), include_str!("../values.yaml")] {
        ensure!(manual.contains(file), "docs/operators.md lacks:\n{file}");
    }
    Ok(())
}
