//! Stock's flags for pace and for leader election do what they say.

use shoal_testbed::{Fault, Identity, MemberSpec, Proxy, Requests, harness::prelude::*};

use crate::rig::{self, NO_CONTROLLERS, Rig, expect_failure, idle_options};

pub fn tests() -> Vec<Test> {
    tests![
        the_manager_lease_is_where_and_as_long_as_the_flags_say,
        with_no_election_the_fleet_acts_whoever_holds_the_lease,
        a_flag_is_warned_of_once_or_refused,
        the_master_flag_replaces_the_kubeconfigs_server,
        #[alone]
        #[long]
        no_more_keys_run_at_once_than_the_syncs_flag_allows,
        #[alone]
        writes_keep_to_the_rate_that_the_flags_allow,
    ]
}

/// How many Services the tests of pace make.
const SERVICES: usize = 5;

async fn the_manager_lease_is_where_and_as_long_as_the_flags_say(t: Context) -> Result<()> {
    let mut options = idle_options(&t, 1, 1);
    options.worker_args.push(format!("--leader-elect-resource-namespace={}", t.namespace()));
    options.worker_args.extend(["--leader_elect_resource_name", "lock"].map(String::from));
    options.worker_args.push("--leader-elect-lease-duration=1m1s".into());
    let rig = Rig::start(&t, options).await?;
    let lease = &t.get("lease", "lock").await?["spec"];
    ensure!(lease["holderIdentity"] == rig.directory.identity() && lease["leaseDurationSeconds"] == 61, "{lease}");
    rig.finish()
}

async fn with_no_election_the_fleet_acts_whoever_holds_the_lease(t: Context) -> Result<()> {
    let lease = rig::directory(&t).manager_lease(t.namespace());
    let held = lease.hold(None, "another", Duration::from_secs(3600)).await?;
    let mut options = idle_options(&t, 1, 1);
    options.worker_args.push("--leader-elect=false".into());
    let rig = Rig::start(&t, options).await?;
    ensure!(lease.read().await?.is_some_and(|lease| lease.record == held.record));
    rig.finish()
}

async fn a_flag_is_warned_of_once_or_refused(t: Context) -> Result<()> {
    let flags = ["worker", "-n", t.namespace(), NO_CONTROLLERS, "--cloud-config=a", "--cloud_config", "b"];
    let worker = rig::spawn(&t, &flags)?;
    eventually("it starts", || async { worker.log().find("starting").with_context(|| worker.log()) }).await?;
    ensure!(worker.log().matches("--cloud-config has no effect").count() == 1, "{}", worker.log());
    expect_failure(&rig::spawn(&t, &["worker", "--cloud-provider", "gce"])?, &["--cloud-provider=gce is refused"]).await
}

async fn the_master_flag_replaces_the_kubeconfigs_server(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::member("direct")).await?;
    let _cut = proxy.cut();
    let kubeconfig = format!("--kubeconfig={}", proxy.kubeconfig().display());
    let status = rig::spawn(&t, &["status", "-n", t.namespace(), &kubeconfig, "--master", t.cluster().url()])?;
    expect_failure(&status, &["no coordinator leads"]).await?;
    expect_failure(&rig::spawn(&t, &["worker", "--master=nowhere"])?, &["\"nowhere\" is not a URL", "--master"]).await
}

/// Starts the endpoints controller behind `proxy`, and gives it work.
async fn publish_services(t: &Context, proxy: &Proxy, flags: &[&str]) -> Result<Rig> {
    for n in 0..SERVICES {
        t.create(fixtures::service(&format!("web-{n}"))).await?;
    }
    let rig = Rig::spawn(t, rig::options(t, 1, 0)).await?;
    let args = flags.iter().chain(&["--controllers=endpoints"]).map(ToString::to_string).collect();
    rig.add(MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), args, ..MemberSpec::worker("worker") })?;
    Ok(rig)
}

fn creations(t: &Context) -> Requests {
    Requests::to("create", "endpoints").namespace(t.namespace())
}

async fn no_more_keys_run_at_once_than_the_syncs_flag_allows(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::member("worker")).await?;
    let held = proxy.inject(creations(&t), Fault::Hold);
    let rig = publish_services(&t, &proxy, &["--concurrent-endpoint-syncs=2"]).await?;
    held.wait_hits(2).await?;
    consistently(Duration::from_secs(2), "only two are in flight", || async {
        ensure!(held.hits() == 2, "{} are", held.hits());
        Ok(())
    })
    .await?;
    held.lift();
    t.wait_count("endpoints", "", SERVICES).await?;
    rig.finish()
}

async fn writes_keep_to_the_rate_that_the_flags_allow(t: Context) -> Result<()> {
    let proxy = Proxy::start(t.cluster(), &Identity::member("worker")).await?;
    let rig = publish_services(&t, &proxy, &["--kube-api-qps=1.5", "--kube-api-burst=1"]).await?;
    t.wait_count("endpoints", "", SERVICES).await?;
    let sent = proxy.seen(creations(&t));
    // They leave over 2.7 s. The margin is for the first to be slow on its way.
    let span = sent[SERVICES - 1].received - sent[0].received;
    ensure!(span > Duration::from_millis(1500), "they took {span:?}");
    rig.finish()
}
