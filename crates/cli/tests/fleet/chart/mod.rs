//! The Helm chart, from `helm install` to `helm uninstall`, beside a real kube-controller-manager.

mod autoscaling;
mod canary;
mod hosted;
mod placement;
mod released;
mod sync;

use std::{cell::Cell, path::PathBuf, sync::Arc};

use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, Patch, PatchParams};
use shoal_testbed::{Fleet, FleetOptions, Kubelet, Objects, Release, Signal, Stock, StockOptions, harness::prelude::*};

use crate::rig::{self, SHOAL, TIMER_FLAGS};

/// These fleets take stock's own Lease.
pub static OWN_CLUSTER: Profile = Profile { name: "chart", ..Profile::PLAIN };

/// A shadow reports on the whole cluster. It would rewrite stock's conditions on another test's namespace, if that is
/// deleted with pods that no kubelet is left to stop.
static UNUSED_CLUSTER: Profile = Profile { name: "chart-shadow", ..Profile::PLAIN };

/// Names another build of shoal to upgrade to and roll back from. Without it, the other image has this build too.
pub const OTHER_BUILD: &str = "SHOAL_OTHER_BIN";
/// Names that build's chart, whose roles it may need.
pub const OTHER_CHART: &str = "SHOAL_OTHER_CHART";
pub const OTHER_IMAGE: &str = "shoal:other";

/// As in `User "…" cannot create resource "pods"`. The fence and a terminating namespace answer with 403 too.
const RBAC_REFUSAL: &str = "\" cannot ";

const STRANGE_SECRET: &str = "not-the-fleets";

pub fn tests() -> Vec<Test> {
    let lives = OWN_CLUSTER.of(tests![
        #[alone]
        #[long]
        a_release_is_installed_upgraded_rolled_back_and_removed,
        #[alone]
        #[slow]
        a_dead_fleet_is_removed,
        #[alone]
        #[slow]
        one_controller_runs_beside_stock,
    ]);
    let shadow = UNUSED_CLUSTER.of(tests![
        #[long]
        a_shadow_reports_what_it_would_write_and_writes_nothing,
    ]);
    [
        lives,
        shadow,
        autoscaling::tests(),
        canary::tests(),
        hosted::tests(),
        placement::tests(),
        released::tests(),
        sync::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// A release that is yet to be installed, and what runs its pods.
pub struct Site {
    pub release: Release,
    pub fleet: Fleet,
    kubelet: Arc<Kubelet>,
    /// The release's namespace.
    home: Objects,
    /// How the names of the fleet's own objects start.
    prefix: String,
}

impl Site {
    /// Two of the three nodes become the control plane's.
    pub async fn new(t: &Context, namespace: &str, name: &str) -> Result<Self> {
        let role = json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}});
        for node in ["node-0", "node-1"] {
            t.patch("node", node, role.clone()).await?;
        }
        let other = std::env::var_os(OTHER_BUILD).map_or(SHOAL.into(), PathBuf::from);
        let images = [(Release::IMAGE.into(), SHOAL.into()), (OTHER_IMAGE.into(), other)].into();
        let kubelet = Arc::new(Kubelet::start(t.cluster(), t.nodes(), namespace, images));
        let options = FleetOptions { namespace: namespace.into(), name: name.into(), ..FleetOptions::new(SHOAL) };
        Ok(Self {
            release: Release::new(t.cluster(), namespace)?,
            fleet: Fleet::of_pods(t.cluster(), kubelet.clone(), options),
            kubelet,
            home: t.within(namespace),
            prefix: format!("{name}-"),
        })
    }

    /// Adds the end of each pod's log to a failure.
    pub fn explain(&self, outcome: Result<()>) -> Result<()> {
        let containers = self.kubelet.containers();
        let tails = containers.iter().map(|it| format!("--- {} ---\n{}\n", it.pod, it.process.log_tail("")));
        outcome.with_context(|| tails.collect::<String>())
    }

    /// Waits until `count` pods are all there is, each with `image`, and the workers among them serve.
    pub async fn wait_serving(&self, count: usize, image: &str) -> Result<()> {
        eventually(&format!("{count} pods run {image}"), || async {
            let running = self.kubelet.containers().into_iter().filter(|it| it.process.is_running());
            let images: Vec<_> = running.map(|it| it.image).collect();
            ensure!(images == vec![image; count], "they run {images:?}");
            Ok(())
        })
        .await?;
        self.fleet.wait_all_serving().await.map(drop)
    }

    async fn holder(&self) -> Result<String> {
        let lease = self.home.within("kube-system").get("lease", "kube-controller-manager").await?;
        Ok(lease["spec"]["holderIdentity"].as_str().unwrap_or_default().into())
    }

    /// Fails if any object of these kinds bears the fleet's name.
    async fn expect_none(&self, kinds: &str) -> Result<()> {
        for kind in kinds.split_whitespace() {
            let objects = self.home.within("").list(kind, "").await?;
            let left: Vec<_> = objects.iter().map(Json::name).filter(|name| name.starts_with(&self.prefix)).collect();
            ensure!(left.is_empty(), "{kind} {left:?} are left");
        }
        Ok(())
    }

    pub async fn uninstall_leaves_only(&self, stock: &Stock) -> Result<()> {
        self.release.uninstall().await?;
        ensure!(stock.has_led() && !self.holder().await?.starts_with("shoal:"), "stock has not resumed");
        self.expect_none(
            "validatingadmissionpolicies validatingadmissionpolicybindings flowschemas secrets configmaps leases \
             deployments poddisruptionbudgets serviceaccounts roles rolebindings clusterroles clusterrolebindings",
        )
        .await
    }
}

pub fn stock_options() -> StockOptions {
    StockOptions { args: TIMER_FLAGS.map(String::from).into(), lift_rate_limit: true, ..StockOptions::default() }
}

/// The values of [`TIMER_FLAGS`], and no needless wait.
pub fn quick() -> Value {
    json!({
        "leaderElection": {"leaseDuration": "6s", "renewDeadline": "4s", "retryPeriod": "400ms"},
        "worker": {"replicas": 2, "minReadySeconds": 0},
    })
}

async fn a_release_is_installed_upgraded_rolled_back_and_removed(t: Context) -> Result<()> {
    let site = Site::new(&t, "kube-system", "shoal").await?;
    site.explain(live_a_life(&t, &site).await)
}

async fn live_a_life(t: &Context, site: &Site) -> Result<()> {
    let (cluster, Site { release, fleet, home, .. }) = (t.cluster(), site);
    let stock = Stock::start(cluster, stock_options()).await?;
    t.create(fixtures::deployment("web", 3)).await?;
    t.create(fixtures::deployment("churn", 0)).await?;
    t.wait_rolled_out("web").await?;
    let users_pods = async || {
        let pods = t.list("pods", "app=web").await?;
        anyhow::Ok(pods.iter().map(|pod| (pod.uid().to_owned(), pod["status"].clone())).collect::<Vec<_>>())
    };
    let before = users_pods().await?;

    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    t.patch("namespace", home.namespace(), restricted).await?;
    release.install(&quick()).await?;
    let pods = home.wait_count("pods", "app.kubernetes.io/name=shoal", 4).await?;
    ensure!(pods.iter().all(|pod| pod["spec"]["nodeName"] != "node-2"), "a pod is off the control plane");
    ensure!(stock.process().is_running() && !site.holder().await?.starts_with("shoal:"), "it did not stand by");
    rights_are_narrow(t).await?;
    a_coordinator_creates_only_its_own_opaque_secrets(t).await?;
    requests_have_stocks_priority(t).await?;

    let [certificate, key, token_key] =
        [cluster.ca_file(), cluster.ca_key_file(), cluster.service_account_key_file()].map(std::fs::read_to_string);
    let files = json!({"ca.crt": certificate?, "ca.key": key?, "sa.key": token_key?});
    home.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": files}))
        .await?;
    let with_keys = quick().with(json!({"signingKeys": {"source": "secret", "secretName": "keys"}}));
    release.upgrade(&with_keys.clone().with(json!({"takeover": true}))).await?;
    ensure!(site.holder().await? == "shoal:kube-system/shoal-plan", "it did not take over");
    site.wait_serving(4, Release::IMAGE).await?;
    home.get("validatingadmissionpolicy", "shoal-fence").await?;
    let findings = fleet.cli().run("doctor").await?;
    let beside = fleet.cli().run("coordinator --shadow").await;
    ensure!(beside.is_err_and(|error| format!("{error:#}").contains("--namespace")), "a shadow could lead this fleet");
    ensure!(findings.contains("shoal-worker has the") && findings.contains("shoal-coordinator has the"), "{findings}");
    drop(stock);

    let standby = Stock::spawn(cluster, stock_options())?;
    expect_no_refusal_of(t, ":shoal-")?;
    let other_chart = std::env::var(OTHER_CHART).ok();
    let other = other_chart.iter().cloned().fold(Release::new(cluster, home.namespace())?, Release::with_chart);
    under_load(t, async {
        other.upgrade(&with_keys.with(json!({"image": {"tag": "other"}}))).await?;
        site.wait_serving(4, OTHER_IMAGE).await?;
        release.roll_back(2).await?;
        site.wait_serving(4, Release::IMAGE).await
    })
    .await?;
    ensure!(!standby.has_led(), "the fleet lost the Lease while it rolled itself");
    // With two charts, each build runs under the other's roles for a while.
    if other_chart.is_none() {
        expect_no_refusal_of(t, ":shoal-")?;
    }
    drop(standby);

    ensure!(release.uninstall().await.is_err(), "the only manager was uninstalled");
    let hook = site.kubelet.containers().into_iter().find(|it| it.name == "handback").context("no hook ran")?;
    ensure!(hook.process.log().contains("no kube-controller-manager has taken Lease"), "the hook did not say why");
    fleet.wait_all_serving().await?;
    rig::expect_repair(t).await?;
    // For one who now wants to keep it: Helm has marked the release as uninstalling.
    release.roll_back(4).await?;

    let stock = Stock::spawn(cluster, stock_options())?;
    site.uninstall_leaves_only(&stock).await?;
    eventually("the fleet's pods are gone", || site.expect_none("pods")).await?;
    ensure!(users_pods().await? == before, "a user's pod was disturbed");
    Ok(())
}

/// Fails if RBAC has refused a user whose name has `part`.
fn expect_no_refusal_of(t: &Context, part: &str) -> Result<()> {
    let refused = t.cluster().audit()?.events(|event| {
        let is_fleets = event.user.contains(part) && event.name != STRANGE_SECRET;
        is_fleets && event.code == 403 && event.message.contains(RBAC_REFUSAL)
    })?;
    ensure!(refused.is_empty(), "the chart's roles are too narrow for {refused:?}");
    Ok(())
}

/// Scales a Deployment up and down for as long as `work` takes. Each step must be carried out.
async fn under_load(t: &Context, work: impl Future<Output = Result<()>>) -> Result<()> {
    let is_done = Cell::new(false);
    let load = async {
        for replicas in [4, 1].into_iter().cycle().take_while(|_| !is_done.get()) {
            t.patch("deployment", "churn", json!({"spec": {"replicas": replicas}})).await?;
            t.wait_rolled_out("churn").await?;
        }
        anyhow::Ok(())
    };
    tokio::try_join!(load, async { work.await.map(|()| is_done.set(true)) }).map(drop)
}

/// What RBAC says of an account's right in its own namespace.
async fn expect_answer(t: &Context, namespace: &str, account: &str, right: &str, answer: &str) -> Result<()> {
    let line = format!("auth can-i {right} --as=system:serviceaccount:{namespace}:{account}");
    let said = t.cluster().kubectl(namespace).output(&line.split(' ').collect::<Vec<_>>()).await?;
    ensure!(said.stdout.trim() == answer, "{line}: {said:?}");
    Ok(())
}

async fn rights_are_narrow(t: &Context) -> Result<()> {
    for (account, right, answer) in [
        ("worker", "impersonate serviceaccounts/job-controller", "yes"),
        ("worker", "impersonate serviceaccounts/shoal-coordinator", "no"),
        ("worker", "create pods", "no"),
        ("coordinator", "get secrets/shoal-ca", "yes"),
        ("coordinator", "get secrets/keys", "no"),
        ("coordinator", "patch secrets/keys", "no"),
        ("coordinator", "create secrets", "no"),
        ("coordinator", "patch configmaps/coredns", "no"),
        ("coordinator", "patch leases/kube-scheduler", "no"),
    ] {
        expect_answer(t, "kube-system", &format!("shoal-{account}"), right, answer).await?;
    }
    Ok(())
}

async fn a_coordinator_creates_only_its_own_opaque_secrets(t: &Context) -> Result<()> {
    let token = t.cluster().kubectl("kube-system").run("create token shoal-coordinator").await?;
    let secrets = Api::<Secret>::namespaced(t.cluster().client_with_token(token.trim())?, "kube-system");
    let annotations = json!({"kubernetes.io/service-account.name": "shoal-worker"});
    for (name, kind, refusal) in [
        (STRANGE_SECRET, "Opaque", RBAC_REFUSAL),
        ("shoal-admin-tls", "kubernetes.io/service-account-token", "only Opaque"),
    ] {
        let metadata = json!({"name": name, "annotations": annotations});
        let secret = Patch::Apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind}));
        // The leader may repair the Secret at any time, and the server takes up a new policy within a second.
        eventually(&format!("{name} is refused"), || async {
            t.cluster().kubectl("kube-system").run(&format!("delete secret {name} --ignore-not-found")).await?;
            let tried = secrets.patch(name, &PatchParams::apply("test").dry_run(), &secret).await;
            ensure!(tried.as_ref().is_err_and(|error| error.to_string().contains(refusal)), "{tried:?}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn requests_have_stocks_priority(t: &Context) -> Result<()> {
    let token = t.cluster().kubectl("kube-system").run("create token shoal-worker").await?;
    let worker = t.cluster().client_with_token(token.trim())?;
    let plan = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/shoal-plan";
    for (path, schema, level) in [
        // In this namespace, Kubernetes' own schema takes reads of Leases first.
        (plan, "system-leader-election", "leader-election"),
        ("/api/v1/namespaces/kube-system/secrets/shoal-worker-tls", "shoal-leases", "leader-election"),
        ("/api/v1/pods?limit=1", "shoal-worker", "workload-high"),
    ] {
        let reply = worker.send(http::Request::get(path).body(kube::client::Body::empty())?).await?;
        for (kind, name) in [("flowschema", schema), ("prioritylevel", level)] {
            let expected = t.get(&kind.replace("level", "levelconfiguration"), name).await?;
            let actual = reply.headers().get(format!("x-kubernetes-pf-{kind}-uid"));
            ensure!(actual.is_some_and(|uid| uid == expected.uid()), "{path} is not in the {kind} {name}");
        }
    }
    Ok(())
}

/// It also has another name and namespace, the hosts' keys, and a takeover at once.
async fn a_dead_fleet_is_removed(t: Context) -> Result<()> {
    let site = Site::new(&t, t.namespace(), "other").await?;
    let outcome = async {
        let stock = Stock::start(t.cluster(), stock_options()).await?;
        let keys = json!({"source": "host", "hostPath": t.cluster().dir(), "serviceAccountPrivateKeyFile": "service-account.key"});
        site.release.install(&quick().with(json!({"fleet": "other", "takeover": true, "signingKeys": keys}))).await?;
        site.wait_serving(4, Release::IMAGE).await?;
        t.get("validatingadmissionpolicy", &format!("other-fence.{}", t.namespace())).await?;
        drop(stock);

        // Unlike a killed process, a frozen one is not restarted.
        site.fleet.members().iter().try_for_each(|member| member.process().signal(Signal::STOP))?;
        let stock = Stock::spawn(t.cluster(), stock_options())?;
        site.uninstall_leaves_only(&stock).await?;
        rig::expect_repair(&t).await
    };
    site.explain(outcome.await)
}

async fn one_controller_runs_beside_stock(t: Context) -> Result<()> {
    let site = Site::new(&t, t.namespace(), "trial").await?;
    let outcome = async {
        let mut options = stock_options();
        options.args.push("--controllers=*,-job".into());
        let stock = Stock::start(t.cluster(), options).await?;
        let values = json!({
            "fleet": "trial",
            "controllers": ["job"],
            "leaderElection": {"resourceName": "beside-stock"},
            "takeover": true,
        });
        site.release.install(&quick().with(values)).await?;
        t.kubectl("create job once --image=sim/exit-0").await?;
        t.wait_for("job", "once", |job| job.condition("Complete")["status"] == "True").await?;
        ensure!(stock.process().is_running(), "stock was displaced");
        let beside = site.fleet.cli().run("coordinator --shadow").await;
        ensure!(
            beside.is_err_and(|error| format!("{error:#}").contains("is no shadow")),
            "a shadow could lead this fleet"
        );
        site.uninstall_leaves_only(&stock).await
    };
    site.explain(outcome.await)
}

async fn a_shadow_reports_what_it_would_write_and_writes_nothing(t: Context) -> Result<()> {
    let site = Site::new(&t, t.add_namespace("shadow").await?.namespace(), "shade").await?;
    site.explain(shadow_stock(&t, &site).await)
}

async fn shadow_stock(t: &Context, site: &Site) -> Result<()> {
    let stock = Stock::start(t.cluster(), stock_options()).await?;
    t.create(fixtures::deployment("web", 3)).await?;
    t.create(fixtures::service("web")).await?;
    t.kubectl("create poddisruptionbudget web --selector=app=web --min-available=1").await?;
    t.kubectl("create job once --image=sim/exit-0").await?;
    // Stock can miss a pod that is made while it counts, and is then wrong for five minutes.
    t.wait_rolled_out("web").await?;
    t.wait_for("job", "once", |job| job["status"]["succeeded"] == 1).await?;
    t.kubectl("create quota few --hard=pods=10").await?;
    // No cache has an Event, so the garbage collector must read this owner.
    let about = json!({"kind": "Pod", "namespace": t.namespace(), "name": "none"});
    let event = json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "owner"}, "involvedObject": about});
    let owner = fixtures::owner_reference(&t.create(event).await?).with(json!({"apiVersion": "events.k8s.io/v1"}));
    t.create(fixtures::config_map("owned").with(json!({"metadata": {"ownerReferences": [owner]}}))).await?;
    // These are what `shoal doctor --from-stock` writes for a cluster whose keys are in two directories.
    let keys = json!({
        "signingKeys": {"source": "host"},
        "worker": {
            "extraArgs": ["--cluster-signing-kubelet-client-key-file=/keys/client.key"],
            "extraVolumes": [{"name": "key", "hostPath": {"path": "/keys/client.key", "type": "File"}}],
            "extraVolumeMounts": [{"name": "key", "mountPath": "/keys/client.key", "readOnly": true}],
        },
    });
    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    t.patch("namespace", site.home.namespace(), restricted).await?;
    site.release.install(&quick().with(keys).with(json!({"fleet": "shade", "shadow": true}))).await?;
    site.wait_serving(4, Release::IMAGE).await?;
    for right in
        ["secrets/any", "pods/any --subresource=exec", "pods/any --subresource=log", "nodes/any --subresource=proxy"]
    {
        expect_answer(t, site.home.namespace(), "shade-worker", &format!("get {right}"), "no").await?;
    }

    let cli = site.fleet.cli();
    let report = async || anyhow::Ok(serde_json::from_str::<Value>(&cli.run("shadow -o json").await?)?);
    let would_write_nothing = || async {
        let report = report().await?;
        ensure!(
            report["complete"] == true && report["queued"] == 0 && report["failing"] == 0 && report["wouldWrite"] == 0,
            "it says {report}"
        );
        Ok(report)
    };
    let settled = eventually("the shadow agrees with stock", would_write_nothing).await?;
    for figure in ["cpuMs", "residentBytes", "watchBytes", "ageMs"] {
        ensure!(settled["workers"][0][figure].as_u64() > Some(0), "there is no {figure} in {settled}");
    }
    ensure!(cli.run("takeover").await.is_err_and(|error| format!("{error:#}").contains("a shadow cannot take over")));
    let joined = cli.run("worker --controllers=job").await;
    ensure!(joined.is_err_and(|error| format!("{error:#}").contains("--shadow")), "a real worker was not refused");
    cli.run("doctor").await?;
    let changed = site.release.upgrade(&quick().with(json!({"fleet": "shade"}))).await;
    ensure!(changed.is_err_and(|error| format!("{error:#}").contains("shadow cannot change")));

    drop(stock);
    t.delete("pod", t.list("pods", "app=web").await?[0].name()).await?;
    // A namespace is read live before it is emptied.
    let doomed = t.add_namespace("doomed").await?;
    t.delete("namespace", doomed.namespace()).await?;
    let create = format!("POST /api/v1/namespaces/{}/pods", t.namespace());
    eventually("the shadow would replace the pod, and finish the namespace", || async {
        let said = cli.run("shadow").await?;
        for (controller, request) in [("replicaset", create.as_str()), ("namespace", doomed.namespace())] {
            ensure!(said.lines().any(|line| line.starts_with(controller) && line.contains(request)), "it says {said}");
        }
        Ok(())
    })
    .await?;
    t.wait_count("pods", "app=web", 2).await?;

    let stock = Stock::start(t.cluster(), stock_options()).await?;
    t.wait_count("pods", "app=web", 3).await?;
    t.wait_rolled_out("web").await?;
    // Stock has made that pod while it counted. A new limit has it count again.
    t.patch("resourcequota", "few", json!({"spec": {"hard": {"pods": "11"}}})).await?;
    eventually("the shadow sees that stock has done it", would_write_nothing).await?;
    let oversteps = t.cluster().audit()?.events(|event| {
        let is_write = !matches!(event.verb.as_str(), "get" | "list" | "watch") && !event.resource.ends_with("reviews");
        event.user.contains(":shade-") && (event.code == 403 || (is_write && event.namespace != site.home.namespace()))
    })?;
    ensure!(oversteps.is_empty(), "the shadow sent {oversteps:?}");
    for account in ["worker", "coordinator"] {
        let user = format!("system:serviceaccount:{}:shade-{account}", site.home.namespace());
        let rights = t.cluster().kubectl("kube-system").run(&format!("auth can-i --list --as={user}")).await?;
        let writes =
            |line: &&str| ["create", "patch", "update", "delete", "impersonate"].iter().any(|it| line.contains(it));
        ensure!(rights.lines().filter(writes).all(|line| line.starts_with("selfsubject")), "{account} has {rights}");
    }
    site.uninstall_leaves_only(&stock).await
}
