//! The admission fence, and the timer where there is none.

use kube::core::params::PostParams;
use shoal_sharding::FENCE_REFUSAL;
use shoal_testbed::{Fault, FleetOptions, Identity, Laggard, MemberSpec, Proxy, Requests, harness::prelude::*};

use crate::rig::{Rig, idle_options, metric, wait_metric};

pub fn tests() -> Vec<Test> {
    tests![
        the_fence_frees_a_crashed_workers_shards_and_bars_only_its_epoch,
        a_policy_that_is_deleted_or_loosened_comes_back,
        a_new_fleet_starts_above_the_policy_of_an_old_one,
        without_the_right_to_edit_policies_the_timer_is_the_fence,
        #[alone]
        #[long]
        a_pod_can_be_deleted_after_its_namespace_also_under_an_inherited_policy,
        #[alone]
        #[slow]
        a_lagging_server_accepts_an_object_in_a_new_namespace,
        #[alone]
        a_create_that_is_held_back_past_a_planned_move_is_refused,
    ]
}

const POLICY: &str = "validatingadmissionpolicies";
const BINDING: &str = "validatingadmissionpolicybindings";

/// A timer that outlasts any test, so that only the fence can free a shard.
const ENDLESS_TIMER: [&str; 2] = ["--leader-elect-lease-duration=900s", "--leader-elect-renew-deadline=600s"];

fn with_endless_timer(mut options: FleetOptions) -> FleetOptions {
    options.worker_args.extend(ENDLESS_TIMER.map(String::from));
    options
}

async fn wait_fence(rig: &Rig, kind: &str, reason: &str) -> Result<()> {
    eventually(&format!("the fence is {kind}"), || async {
        let status = rig.json("status").await?;
        ensure!(status["fence"] == kind && status["fenceReason"].to_string().contains(reason), "{status}");
        Ok(())
    })
    .await
}

/// Whether the ReplicaSet controller could create a pod with this as its epoch.
async fn admits(t: &Context, epoch: Option<String>) -> Result<bool> {
    let pods = kube::core::Request::new(format!("/api/v1/namespaces/{}/pods", t.namespace()));
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let mut request = pods.create(&dry_run, serde_json::to_vec(&fixtures::pod("probe"))?)?;
    request
        .headers_mut()
        .insert("impersonate-user", "system:serviceaccount:kube-system:replicaset-controller".parse()?);
    if let Some(epoch) = epoch {
        request.headers_mut().insert("impersonate-extra-shoal.dev%2fepoch", epoch.parse()?);
    }
    match t.client().request::<Value>(request).await {
        Err(kube::Error::Api(status)) if status.code == 403 && status.message.contains(FENCE_REFUSAL) => Ok(false),
        other => Ok(other.map(|_| true)?),
    }
}

/// Kills a worker, and returns what its writes carried once others serve its shards.
async fn crash(rig: &Rig, name: &str) -> Result<String> {
    let epoch = metric(&rig.member(name)?, "shoal_worker_epoch").await?;
    rig.kill(name).await?;
    rig.wait_settled().await?;
    Ok(format!("{}{epoch}", rig.directory.epoch_prefix()))
}

async fn the_fence_frees_a_crashed_workers_shards_and_bars_only_its_epoch(t: Context) -> Result<()> {
    let rig = Rig::start(&t, with_endless_timer(idle_options(&t, 1, 2))).await?;
    wait_fence(&rig, "admission", "").await?;
    let (prefix, live) = (rig.directory.epoch_prefix(), metric(&rig.member("worker-0")?, "shoal_worker_epoch").await?);
    let ended = crash(&rig, "worker-1").await?;
    ensure!(!admits(&t, Some(ended.clone())).await?);
    let of_another_fleet = ended.replace(&prefix, "elsewhere/");
    for epoch in [format!("{prefix}{live}"), format!("{prefix}99"), of_another_fleet, format!("{prefix}junk")] {
        ensure!(admits(&t, Some(epoch.clone())).await?, "{epoch} is barred");
    }
    ensure!(admits(&t, None).await?);
    ensure!(metric(&rig.leader().await?, "shoal_fence_writes_total").await? == 2.0, "one to make it, one to bar");
    rig.finish()
}

async fn a_policy_that_is_deleted_or_loosened_comes_back(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    let (ended, name) = (crash(&rig, "worker-1").await?, rig.directory.fence().name());
    for (kind, patch) in
        [(POLICY, None), (BINDING, None), (POLICY, Some(json!({"spec": {"validations": [{"expression": "true"}]}})))]
    {
        let sound = t.get(kind, &name).await?["spec"].take();
        match patch {
            Some(patch) => drop(t.patch(kind, &name, patch).await?),
            None => t.delete(kind, &name).await?,
        }
        t.wait_for(kind, &name, |it| it["spec"] == sound).await?;
    }
    eventually("the epoch is barred", || async {
        (!admits(&t, Some(ended.clone())).await?).then_some(()).context("it is admitted")
    })
    .await?;
    rig.finish()
}

async fn a_new_fleet_starts_above_the_policy_of_an_old_one(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    crash(&rig, "worker-1").await?;
    let old = rig.plan().await?.newest_epoch();
    rig.finish()?;
    t.delete("lease", "shoal-plan").await?;

    let mut options = idle_options(&t, 1, 2);
    options.coordinator_args.push("--fence=timer".into());
    let rig = Rig::start(&t, options).await?;
    ensure!(rig.plan().await?.members().keys().all(|epoch| *epoch > old));
    wait_fence(&rig, "timer", "--fence=timer").await?;
    rig.finish()
}

async fn without_the_right_to_edit_policies_the_timer_is_the_fence(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::member("restricted")).await?;
    let _forbidden = proxy.inject(Requests::all().resource(POLICY), Fault::Status(403));
    let rig = Rig::spawn(&t, idle_options(&t, 0, 2)).await?;
    let leader =
        rig.add(MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), ..MemberSpec::coordinator("restricted") })?;
    rig.wait_all_serving().await?;
    wait_fence(&rig, "timer", "RBAC").await?;
    wait_metric(&leader, "shoal_fence_in_force", 0.0).await?;
    crash(&rig, "worker-1").await?;
    rig.finish()
}

async fn a_pod_can_be_deleted_after_its_namespace_also_under_an_inherited_policy(t: Context) -> Result<()> {
    let rig = Rig::start(&t, idle_options(&t, 1, 2)).await?;
    wait_fence(&rig, "admission", "").await?;
    let (ended, name) = (crash(&rig, "worker-1").await?, rig.directory.fence().name());
    let gone = t.add_namespace("gone").await?;
    t.cluster().kubectl(gone.namespace()).run("create serviceaccount default").await?;
    for pod in ["first", "second"] {
        gone.create(fixtures::pod(pod).with(json!({"spec": {"nodeSelector": {"no": "node"}}}))).await?;
    }
    crate::rig::force_away(&t, gone.namespace()).await?;
    let kubectl = t.cluster().kubectl(gone.namespace());
    let dry_run = || kubectl.run("delete pod second --dry-run=server");
    consistently(Duration::from_secs(1), "a pod can be deleted", dry_run).await?;
    kubectl.run("delete pod first --wait=false").await?;
    t.create(fixtures::config_map("shoal-fence-probe")).await.context("only a dry run is the fleet's probe")?;

    // A policy that fails closed, and is bound in every namespace.
    rig.terminate("coordinator-0").await?;
    let told = t.patch(POLICY, &name, json!({"spec": {"failurePolicy": "Fail"}})).await?["metadata"].take();
    t.patch(BINDING, &name, json!({"spec": {"matchResources": null}})).await?;
    eventually("it refuses others", || async { dry_run().await.err().context("it does not") }).await?;
    rig.restart("coordinator-0").await?;
    wait_fence(&rig, "admission", "").await?;
    eventually("it no longer does", dry_run).await?;
    ensure!(t.get(POLICY, &name).await?["metadata"]["annotations"] == told["annotations"]);
    ensure!(!admits(&t, Some(ended)).await?);
    kubectl.run("delete pod second --wait=false").await?;
    rig.finish()
}

/// It says most on a server from 1.34.0 to 1.34.2, where the leader must lift the policy that it finds.
async fn a_lagging_server_accepts_an_object_in_a_new_namespace(t: Context) -> Result<()> {
    let directory = crate::rig::directory(&t);
    let fence = directory.fence();
    fence.write(&fence.read().await?, &shoal_sharding::Fence::default()).await?;
    let rig = Rig::start(&t, idle_options(&t, 1, 1)).await?;
    eventually("the policy is confirmed or lifted", || async {
        let is_lifted =
            t.get(BINDING, &fence.name()).await?["spec"]["matchResources"]["excludeResourceRules"].is_array();
        ensure!(is_lifted || rig.json("status").await?["fence"] == "admission");
        Ok(())
    })
    .await?;
    let laggard = Laggard::start(t.cluster(), Duration::from_secs(2)).await?;
    let (name, server) = (t.unique("new"), format!("--server={}", laggard.url()));
    let kubectl = t.cluster().kubectl(&name);
    // This also fills kubectl's cache of the server's kinds, which would otherwise take up the lag.
    kubectl.run(&format!("get jobs {server}")).await?;
    kubectl.run(&format!("create namespace {name} {server}")).await?;
    kubectl.run(&format!("create job once --image=sim/exit-0 {server}")).await?;
    if fence.unfit_server().await?.is_some() {
        wait_fence(&rig, "timer", "false 404").await?;
    }
    rig.finish()
}

async fn a_create_that_is_held_back_past_a_planned_move_is_refused(t: Context) -> Result<()> {
    let flags = [ENDLESS_TIMER[0], ENDLESS_TIMER[1], "--controllers=replicaset"];
    let (rig, proxy) = Rig::behind_proxy(&t, &flags).await?;
    let creates = || Requests::to("create", "pods").namespace(t.namespace());
    let held = proxy.inject(creates(), Fault::Hold);
    t.create(fixtures::replica_set("web", 1)).await?;
    held.wait_hits(1).await?;

    let before = rig.plan().await?;
    rig.add(MemberSpec { args: flags.map(String::from).into(), ..MemberSpec::worker("heir") })?;
    rig.wait_all_serving().await?;
    rig.cli().run("drain proxied").await?;
    t.wait_count("pods", "app=web", 1).await?;
    held.lift();
    let answer = || async { proxy.seen(creates()).first().and_then(|it| it.upstream_code).context("no answer yet") };
    ensure!(eventually("the create arrives", answer).await? == 403);
    ensure!(t.count_writes("create", "pods")? == 1);

    // The worker itself was never revoked, and its later writes pass.
    let after = rig.plan().await?;
    ensure!(before.members().keys().all(|epoch| after.members().contains_key(epoch)));
    ensure!(after.waiting().is_empty());
    rig.cli().run("undrain proxied").await?;
    rig.cli().run("drain heir").await?;
    t.kubectl("scale replicaset/web --replicas=2").await?;
    t.wait_count("pods", "app=web", 2).await?;
    rig.finish()
}
