//! A worker's watches and writes meet faults.

use std::collections::BTreeMap;

use shoal_sharding::Slot;
use shoal_testbed::{
    Cluster, ClusterOptions, Fault, Fleet, FleetOptions, Identity, Manager, MemberSpec, Proxy, Requests,
    harness::prelude::*,
};

use crate::{
    exclusion::excluded,
    rig::{Rig, SHOAL, force_away, options, wait_metric},
};

pub fn tests() -> Vec<Test> {
    tests![
        #[alone]
        a_worker_serves_its_own_namespaces_while_it_lists_for_more,
        #[alone]
        an_heir_lists_only_the_namespaces_that_it_gains_and_misses_nothing,
        #[alone]
        what_a_forced_namespace_left_behind_is_served,
        #[alone]
        a_worker_recovers_from_dropped_silent_and_expired_watches,
        #[alone]
        #[long]
        finished_pods_are_watched_only_while_they_pile_up,
        #[alone]
        a_lagging_cache_makes_no_pod_too_many,
        #[alone]
        lost_replies_and_refusals_make_no_pod_too_many,
        #[alone]
        a_worker_that_is_cut_off_pauses_and_resumes,
        #[alone]
        an_object_that_cannot_be_decoded_blocks_no_other,
        #[alone]
        a_namespace_whose_writes_hang_leaves_room_for_another,
    ]
}

fn pod_watches() -> Requests {
    Requests::to("watch", "pods")
}

/// Deletes the one pod of `web`, and waits until it is gone.
async fn lose_the_pod(t: &Context) -> Result<()> {
    let pod = t.wait_count("pods", "app=web", 1).await?.remove(0);
    t.delete("pod", pod.name()).await?;
    t.wait_gone("pod", pod.name()).await
}

async fn a_worker_recovers_from_dropped_silent_and_expired_watches(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &["--watch-silence=3s"]).await?;
    let worker = rig.workers().remove(0);
    let restarts = async |cause| {
        let labels = [("resource", "pods"), ("cause", cause)];
        anyhow::Ok(worker.metrics().await?.sum("shoal_watch_restarts_total", &labels).unwrap_or_default())
    };
    // The pod garbage collector lists finished pods for itself.
    let of_all_pods = || Requests::to("list", "pods").namespace("").when(|it| !it.uri.contains("fieldSelector"));
    let lists = || proxy.seen(of_all_pods()).len();
    t.create(fixtures::replica_set("web", 1)).await?;
    t.wait_count("pods", "app=web", 1).await?;
    let lists_at_start = lists();
    ensure!(lists_at_start > 0);

    eventually("a watch is dropped", || async {
        ensure!(proxy.drop_watches(pod_watches()) > 0);
        Ok(())
    })
    .await?;
    lose_the_pod(&t).await?;
    t.wait_count("pods", "app=web", 1).await?;
    ensure!(restarts("broken").await? >= 1.0);

    let stall = eventually("a watch is stalled", || async {
        Some(proxy.stall_watches(pod_watches())).filter(|stall| stall.hits() > 0).context("none is open")
    })
    .await?;
    lose_the_pod(&t).await?;
    t.wait_count("pods", "app=web", 1).await?;
    ensure!(restarts("silent").await? >= 1.0);
    ensure!(lists() == lists_at_start, "a watch that can go on from where it was needs no list");
    stall.lift();

    // Only a list can tell the worker of this deletion.
    let expired = proxy.inject(pod_watches(), Fault::Status(410));
    proxy.drop_watches(pod_watches());
    expired.wait_hits(1).await?;
    lose_the_pod(&t).await?;
    t.wait_count("pods", "app=web", 1).await?;
    ensure!(restarts("expired").await? >= 1.0 && lists() > lists_at_start);

    ensure!(t.count_writes("create", "pods")? == 4);
    let at_a_version = |watch: &shoal_testbed::SeenRequest| watch.uri.contains("resourceVersion=");
    ensure!(proxy.seen(Requests::all().verb("watch")).iter().all(at_a_version));
    rig.finish()
}

/// The threshold holds for a whole cluster, so this test has its own.
async fn finished_pods_are_watched_only_while_they_pile_up(_: Context) -> Result<()> {
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    let objects = cluster.objects("default");
    objects.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})).await?;
    let finish = async |names: [&str; 2]| {
        for name in names {
            objects.create(fixtures::pod(name)).await?;
            objects.patch_status("pod", name, json!({"status": {"phase": "Succeeded"}})).await?;
        }
        anyhow::Ok(())
    };
    let of_finished = |verb| Requests::to(verb, "pods").when(|it| it.uri.contains("Running"));

    // This surplus is there before anybody has the role.
    finish(["a", "b"]).await?;
    let proxy = Proxy::start(&cluster, &Identity::member("proxied")).await?;
    let fleet = Fleet::spawn(&cluster, FleetOptions { workers: 0, ..FleetOptions::new(SHOAL) })?;
    let args = ["--controllers=podgc", "--terminated-pod-gc-threshold=1"].map(String::from).to_vec();
    fleet.add(MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), args, ..MemberSpec::worker("proxied") })?;
    objects.wait_gone("pod", "a").await?;

    objects.delete("pod", "b").await?;
    let lists = proxy.seen(of_finished("list")).len();
    eventually("a count takes the place of the next watch", || async {
        proxy.drop_watches(of_finished("watch"));
        ensure!(proxy.seen(of_finished("list")).len() > lists);
        Ok(())
    })
    .await?;
    consistently(Duration::from_secs(1), "nothing is watched", || async {
        ensure!(proxy.open_watches(of_finished("watch")) == 0);
        Ok(())
    })
    .await?;

    finish(["c", "d"]).await?;
    objects.wait_gone("pod", "c").await?;
    objects.get("pod", "d").await?;
    Manager::Shoal(fleet).check()
}

async fn a_lagging_cache_makes_no_pod_too_many(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[]).await?;
    let lag = (proxy.inject(pod_watches(), Fault::Stall), proxy.stall_watches(pod_watches()));
    t.create(fixtures::replica_set("web", 3)).await?;
    for replicas in [5, 2, 4] {
        t.patch("replicaset", "web", json!({"spec": {"replicas": replicas}})).await?;
        t.wait_for("replicaset", "web", |set| set["status"]["replicas"] == replicas).await?;
        t.wait_count("pods", "app=web", replicas).await?;
    }
    ensure!(t.get("replicaset", "web").await?["status"]["readyReplicas"].is_null(), "the watch was not held back");

    drop(lag);
    t.wait_for("replicaset", "web", |set| set["status"]["readyReplicas"] == 4).await?;
    ensure!((t.count_writes("create", "pods")?, t.count_writes("delete", "pods")?) == (7, 3));
    rig.finish()
}

async fn lost_replies_and_refusals_make_no_pod_too_many(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[]).await?;
    let creates = || Requests::to("create", "pods").namespace(t.namespace());
    // With no watch to show a new pod, only its name can keep it from being made twice.
    let lag = (proxy.inject(pod_watches(), Fault::Stall), proxy.stall_watches(pod_watches()));
    t.create(fixtures::replica_set("web", 0)).await?;

    // Six faults in a row outlast the retries of one reconcile.
    let faults = [(1, Fault::LoseReply), (6, Fault::LoseReply), (2, Fault::Status(429)), (6, Fault::Status(500))];
    for (replicas, (count, fault)) in (1..).zip(faults) {
        let injection = proxy.inject_first(count, creates(), fault);
        t.patch("replicaset", "web", json!({"spec": {"replicas": replicas}})).await?;
        t.wait_for("replicaset", "web", |set| set["status"]["replicas"] == replicas).await?;
        ensure!(
            injection.hits() == count && t.count_writes("create", "pods")? == replicas,
            "after {count} x {fault:?}"
        );
    }
    drop(lag);
    t.wait_for("replicaset", "web", |set| set["status"]["readyReplicas"] == faults.len()).await?;
    ensure!(t.count_writes("delete", "pods")? == 0);

    let stock_account = Some("system:serviceaccount:kube-system:replicaset-controller");
    ensure!(proxy.seen(creates()).iter().all(|create| create.impersonated_user.as_deref() == stock_account));
    rig.finish()
}

async fn a_worker_that_is_cut_off_pauses_and_resumes(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[]).await?;
    let worker = rig.workers().remove(0);
    t.create(fixtures::replica_set("web", 1)).await?;
    t.wait_count("pods", "app=web", 1).await?;

    let cut = proxy.cut();
    wait_metric(&worker, "shoal_worker_active", 0.0).await?;
    let (code, report) = worker.get("/readyz").await?;
    ensure!(code == 503 && report.contains("[-]api-server failed"), "{report}");
    ensure!(worker.get("/healthz").await?.0 == 200);
    lose_the_pod(&t).await?;

    cut.lift();
    t.wait_count("pods", "app=web", 1).await?;
    eventually("it is ready again", || async {
        ensure!(worker.get("/readyz").await?.0 == 200);
        Ok(())
    })
    .await?;
    ensure!(t.count_writes("create", "pods")? == 2);
    rig.finish()
}

async fn an_object_that_cannot_be_decoded_blocks_no_other(t: Context) -> Result<()> {
    let odd = t.create(fixtures::replica_set("odd", 1)).await?;
    let odd = odd.with(json!({"metadata": {"resourceVersion": null}, "spec": {"replicas": -1}}));
    t.cluster().store(&format!("replicasets/{}/odd", t.namespace()), &odd).await?;
    t.create(fixtures::replica_set("web", 1)).await?;

    let rig = Rig::start(&t, options(&t, 1, 1)).await?;
    let worker = rig.workers().remove(0);
    t.wait_count("pods", "app=web", 1).await?;
    let undecodable =
        worker.metrics().await?.sum("shoal_undecodable_objects_total", &[("resource", "replicasets.apps")]);
    ensure!(undecodable >= Some(1.0) && worker.process().log().contains("/odd"), "it is not reported");

    t.patch("replicaset", "odd", json!({"spec": {"replicas": 1}})).await?;
    t.wait_count("pods", "app=odd", 1).await?;
    rig.finish()
}

async fn a_worker_serves_its_own_namespaces_while_it_lists_for_more(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &[]).await?;
    let other = rig.add(MemberSpec::worker("other"))?;
    rig.wait_all_serving().await?;
    let owners = rig.owners().await?;
    let is_proxied = |suffix: &String| owners[&Slot::home(&t.unique(suffix)).into()] == "proxied";
    let shop = t.add_namespace(&(0..100).map(|n| n.to_string()).find(is_proxied).context("it has no slot")?).await?;
    shop.create(fixtures::replica_set("web", 1)).await?;
    let pod = shop.wait_count("pods", "app=web", 1).await?.remove(0);

    let slow = proxy.inject(Requests::to("list", "pods").namespace(""), Fault::Hold);
    other.process().kill().await?;
    slow.wait_hits(1).await?;
    shop.delete("pod", pod.name()).await?;
    shop.wait_gone("pod", pod.name()).await?;
    shop.wait_count("pods", "app=web", 1).await?;

    slow.lift();
    shop.patch("replicaset", "web", json!({"spec": {"replicas": 2}})).await?;
    shop.wait_for("replicaset", "web", |set| set["status"]["readyReplicas"] == 2).await?;
    let creates = proxy.seen(Requests::to("create", "pods").namespace(shop.namespace())).len();
    ensure!(creates == 3, "{creates} pods were created");
    rig.finish()
}

async fn an_heir_lists_only_the_namespaces_that_it_gains_and_misses_nothing(t: Context) -> Result<()> {
    let flags = ["--controllers=replicaset,serviceaccount"];
    let (rig, proxy) = Rig::behind_proxy(&t, &flags).await?;
    for name in ["doomed", "other"] {
        rig.add(MemberSpec { args: flags.map(String::from).into(), ..MemberSpec::worker(name) })?;
    }
    rig.wait_all_serving().await?;
    let before = rig.owners().await?;
    let is_inherited = |owners: &BTreeMap<_, String>, suffix: &String| {
        let slot = Slot::home(&t.unique(suffix)).into();
        before[&slot] == "doomed" && owners[&slot] == "proxied"
    };
    let mut shops = Vec::new();
    for suffix in
        (0..200).map(|n| n.to_string()).filter(|it| before[&Slot::home(&t.unique(it)).into()] == "doomed").take(12)
    {
        let shop = t.add_namespace(&suffix).await?;
        shop.create(fixtures::replica_set("web", 2)).await?;
        shops.push((suffix, shop));
    }
    for (_, shop) in &shops {
        shop.wait_for("replicaset", "web", |set| set["status"]["readyReplicas"] == 2).await?;
    }
    let elsewhere = (2000..3000).map(|n| n.to_string()).find(|it| before[&Slot::home(&t.unique(it)).into()] == "other");
    let bystander = t.add_namespace(&elsewhere.context("no name")?).await?;
    let spread: Vec<_> = (0..12).map(|index| format!("spread{index}")).collect();
    for name in &spread {
        t.create(fixtures::replica_set(name, 1)).await?;
    }
    t.wait_count("pods", "", spread.len()).await?;
    rig.cli().run(&format!("split {}", t.namespace())).await?;

    // The searches for strays and for leftovers list too, but only metadata: by the worker's labels, and with no namespace
    // that exists.
    let lists = || {
        let split = t.namespace().to_owned();
        Requests::to("list", "pods").when(move |list| !list.uri.contains("+in+") && !excluded(list).contains(&split))
    };
    let whole_lists = || proxy.seen(lists().namespace("")).len();
    let (lists_before, slow) = (whole_lists(), proxy.inject(lists(), Fault::Hold));
    rig.kill("doomed").await?;
    // No watch shows this one, and those of the heirs then move past it.
    let unwatched = Slot::home(shops[0].1.namespace()).to_string();
    bystander
        .create(fixtures::pod("stray").with(json!({"metadata": {"labels": {"shoal.dev/slot": unwatched}}})))
        .await?;
    bystander.wait_for("pod", "stray", |pod| pod["status"]["phase"] == "Running").await?;
    bystander.create(fixtures::pod("later")).await?;
    let after = eventually("the heirs have their shards", || async {
        let owners = rig.owners().await?;
        ensure!(owners.len() == before.len() && owners.values().all(|worker| worker != "doomed"));
        Ok(owners)
    })
    .await?;
    slow.wait_hits(1).await?;
    shops.retain(|(suffix, _)| is_inherited(&after, suffix));
    ensure!(!shops.is_empty(), "the other worker has inherited every namespace");
    // The namespaces have been listed by now, so only the watch can tell of this one.
    let late = t
        .add_namespace(&(200..2000).map(|n| n.to_string()).find(|it| is_inherited(&after, it)).context("no name")?)
        .await?;
    late.create(fixtures::replica_set("web", 2)).await?;
    for (_, shop) in &shops {
        shop.delete("pod", shop.list("pods", "").await?[0].name()).await?;
    }
    for name in &spread {
        t.patch("replicaset", name, json!({"spec": {"replicas": 2}})).await?;
    }
    slow.lift();

    for name in &spread {
        t.wait_for("replicaset", name, |set| set["status"]["readyReplicas"] == 2).await?;
    }
    ensure!(t.count_writes("create", "pods")? == 2 * spread.len());
    for (shop, created) in shops.iter().map(|(_, shop)| (shop, 1)).chain([(&late, 2)]) {
        shop.wait_count("pods", "app=web", 2).await?;
        shop.wait_for("replicaset", "web", |set| set["status"]["readyReplicas"] == 2).await?;
        ensure!(proxy.seen(Requests::to("create", "pods").namespace(shop.namespace())).len() == created);
    }
    bystander.wait_event("pod", "stray", "WrongSlotLabel").await?;
    ensure!(whole_lists() == lists_before);
    rig.finish()
}

async fn what_a_forced_namespace_left_behind_is_served(t: Context) -> Result<()> {
    let gone = t.add_namespace("gone").await?;
    t.cluster().kubectl(gone.namespace()).run("create serviceaccount default").await?;
    let owner = fixtures::owner_reference(&gone.create(fixtures::config_map("owner")).await?);
    let unscheduled = json!({"metadata": {"ownerReferences": [owner]}, "spec": {"nodeSelector": {"no": "node"}}});
    gone.create(fixtures::pod("left").with(unscheduled)).await?;
    force_away(&t, gone.namespace()).await?;

    // Each of two workers lists its pods by namespace.
    let rig = Rig::start(&t, options(&t, 1, 2)).await?;
    gone.delete("configmap", "owner").await?;
    gone.wait_gone("pod", "left").await?;
    rig.finish()
}

async fn a_namespace_whose_writes_hang_leaves_room_for_another(t: Context) -> Result<()> {
    let (rig, proxy) = Rig::behind_proxy(&t, &["--concurrent-replicaset-syncs=4"]).await?;
    let quiet = t.add_namespace("quiet").await?;
    let hung = proxy.inject(Requests::to("create", "pods").namespace(t.namespace()), Fault::Hold);
    for index in 0..8 {
        t.create(fixtures::replica_set(&format!("flood{index}"), 1)).await?;
    }
    hung.wait_hits(3).await?;
    quiet.create(fixtures::replica_set("web", 1)).await?;
    quiet.wait_count("pods", "app=web", 1).await?;
    ensure!(hung.hits() == 3, "the flood has taken {} of 4 places", hung.hits());
    hung.lift();
    t.wait_count("pods", "", 8).await?;
    rig.finish()
}
