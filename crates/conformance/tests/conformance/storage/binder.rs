//! How claims come by volumes, and are told to wait for bigger ones.

use std::collections::BTreeSet;

use futures::future::try_join_all;

use super::*;

pub fn tests() -> Vec<Test> {
    tests![
        a_claim_takes_the_smallest_volume_that_fits,
        a_waiting_claim_takes_a_volume_that_comes_later,
        racing_claims_in_many_namespaces_get_a_volume_each,
        a_reserved_volume_goes_to_its_claim_alone,
        a_claim_that_names_a_volume_is_told_why_it_waits,
        a_claim_is_handed_to_its_provisioner,
        a_claim_is_told_when_nobody_can_provision_it,
        an_in_tree_class_is_served_by_its_csi_driver,
        a_volume_of_the_wrong_mode_is_not_bound,
        a_claim_that_asks_for_more_waits_for_a_resizer,
        #[shoal_only]
        a_volume_that_loses_its_reference_returns_to_its_claim,
        #[alone]
        a_waiting_claim_joins_a_new_default_class,
        #[alone]
        the_scheduler_decides_delayed_bindings,
    ]
}

const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";

fn sized(size: &str) -> Value {
    json!({"capacity": {"storage": size}})
}

async fn a_claim_takes_the_smallest_volume_that_fits(t: Context) -> Result<()> {
    let volumes = [
        ("small", sized("1G")),
        ("block", json!({"volumeMode": "Block"})),
        ("read-only", json!({"accessModes": ["ReadOnlyMany"]})),
        ("versatile", json!({"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]})),
        ("other-class", json!({"storageClassName": t.unique("other")})),
        ("tuned", json!({"volumeAttributesClassName": "fast"})),
        ("snug", sized("2Gi").with(json!({"mountOptions": ["noatime"]}))),
        ("huge", sized("1Ti")),
    ];
    let labelled = |(name, spec)| volume(&t, name, spec).with(json!({"metadata": {"labels": {"tier": "gold"}}}));
    let volumes = volumes.map(labelled).into_iter().chain([volume(&t, "unlabelled", json!({}))]);
    try_join_all(volumes.map(|volume| available(&t, volume))).await?;
    t.create(claim(&t, "data", json!({"selector": {"matchLabels": {"tier": "gold"}}}))).await?;

    let claim = wait_phase(&t, "pvc", "data", "Bound").await?;
    ensure!(claim["spec"]["volumeName"] == t.unique("snug"), "{claim}");
    let status = json!({"phase": "Bound", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "2Gi"}});
    ensure!(claim["status"] == status, "{claim}");
    let marks = json!({BOUND_BY_CONTROLLER: "yes", "pv.kubernetes.io/bind-completed": "yes"});
    ensure!(claim["metadata"]["annotations"] == marks, "{claim}");

    let volume = t.get("pv", &t.unique("snug")).await?;
    let reference = volume["spec"]["claimRef"].clone().with(json!({"resourceVersion": null}));
    let expected =
        made_for(&claim)["claimRef"].clone().with(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim"}));
    ensure!(reference == expected && annotation(&volume, BOUND_BY_CONTROLLER) == "yes", "{volume}");
    ensure!(volume["status"]["phase"] == "Bound" && volume["spec"]["mountOptions"] == json!(["noatime"]), "{volume}");
    Ok(())
}

async fn a_waiting_claim_takes_a_volume_that_comes_later(t: Context) -> Result<()> {
    // With no class, it is the odd access mode that keeps other tests' claims from this volume.
    let spec = json!({"storageClassName": "", "accessModes": ["ReadWriteOncePod"]});
    t.create(claim(&t, "data", spec.clone())).await?;
    let why = "Normal FailedBinding no persistent volumes available for this claim and no storage class is set";
    expect_event(&t, "pvc", "data", why).await?;
    t.create(volume(&t, "late", spec)).await?;
    wait_phase(&t, "pvc", "data", "Bound").await.map(drop)
}

async fn racing_claims_in_many_namespaces_get_a_volume_each(t: Context) -> Result<()> {
    let namespaces = try_join_all(["a", "b", "c", "d"].map(|suffix| t.add_namespace(suffix))).await?;
    try_join_all((0..10).map(|n| available(&t, volume(&t, &format!("v{n}"), json!({}))))).await?;
    let labels = json!({"metadata": {"labels": {"race": t.namespace()}}});
    let wish = |n: usize| claim(&t, &format!("c{n}"), json!({})).with(labels.clone());
    try_join_all((0..12).map(|n| namespaces[n % 4].create(wish(n)))).await?;

    let ten_are_bound = || async {
        let mut claims = t.within("").list("pvc", &format!("race={}", t.namespace())).await?;
        claims.retain(|claim| claim["status"]["phase"] != "Pending");
        let volumes: BTreeSet<_> = claims.iter().map(|claim| text(&claim["spec"]["volumeName"])).collect();
        ensure!((claims.len(), volumes.len()) == (10, 10), "{} claims have {volumes:?}", claims.len());
        Ok(claims)
    };
    for claim in eventually("ten claims are bound", ten_are_bound).await? {
        ensure!(t.get("pv", text(&claim["spec"]["volumeName"])).await?["spec"]["claimRef"]["uid"] == claim.uid());
    }
    consistently(A_WHILE, "the other two wait", ten_are_bound).await
}

async fn a_reserved_volume_goes_to_its_claim_alone(t: Context) -> Result<()> {
    let reservation = json!({"claimRef": {"namespace": t.namespace(), "name": "heir"}});
    available(&t, volume(&t, "reserved", reservation.with(sized("5Gi")))).await?;
    t.create(claim(&t, "stranger", request("2Gi"))).await?;
    t.wait_event("pvc", "stranger", "ProvisioningFailed").await?;
    available(&t, volume(&t, "snug", json!({}))).await?;
    let heir = t.create(claim(&t, "heir", json!({}))).await?;

    ensure!(wait_phase(&t, "pvc", "heir", "Bound").await?["spec"]["volumeName"] == t.unique("reserved"));
    let volume = t.get("pv", &t.unique("reserved")).await?;
    ensure!(volume["spec"]["claimRef"]["uid"] == heir.uid() && annotation(&volume, BOUND_BY_CONTROLLER).is_null());
    Ok(())
}

async fn a_claim_that_names_a_volume_is_told_why_it_waits(t: Context) -> Result<()> {
    let name = available(&t, volume(&t, "only", json!({}))).await?.name().to_owned();
    let naming = |claim_name, spec: Value| claim(&t, claim_name, spec.with(json!({"volumeName": name})));
    let misfits = [
        ("size", request("2Gi"), "requested PV is too small"),
        ("class", json!({"storageClassName": "other"}), "storageClassName does not match"),
        ("attributes", json!({"volumeAttributesClassName": "fast"}), "volumeAttributesClassName does not match"),
        ("mode", json!({"volumeMode": "Block"}), "incompatible volumeMode"),
        ("access", json!({"accessModes": ["ReadWriteMany"]}), "incompatible accessMode"),
    ];
    for (claim, spec, why) in misfits {
        t.create(naming(claim, spec)).await?;
        let event = format!("Warning VolumeMismatch Cannot bind to requested volume \"{name}\": {why}");
        expect_event(&t, "pvc", claim, &event).await?;
    }
    t.create(naming("first", json!({}))).await?;
    ensure!(annotation(&wait_phase(&t, "pvc", "first", "Bound").await?, BOUND_BY_CONTROLLER).is_null());
    t.create(naming("second", json!({}))).await?;
    let event = format!("Warning FailedBinding volume \"{name}\" already bound to a different claim.");
    expect_event(&t, "pvc", "second", &event).await
}

/// Creates a claim of the test's class, and returns it once it is handed to `provisioner`.
async fn handed_over(t: &Context, name: &str, provisioner: &str) -> Result<Value> {
    t.create(claim(t, name, json!({}))).await?;
    let event = format!(
        "Normal ExternalProvisioning Waiting for a volume to be created either by the external provisioner \
         '{provisioner}' or manually by the system administrator. If volume creation is delayed, please verify that \
         the provisioner is running and correctly registered."
    );
    expect_event(t, "pvc", name, &event).await?;
    let claim = t.get("pvc", name).await?;
    let named = [PROVISIONER, "volume.beta.kubernetes.io/storage-provisioner"].map(|key| annotation(&claim, key));
    ensure!(named == [provisioner; 2], "{claim}");
    Ok(claim)
}

async fn a_claim_is_handed_to_its_provisioner(t: Context) -> Result<()> {
    t.create(class(&t, json!({}))).await?;
    let claim = handed_over(&t, "data", DRIVER).await?;
    t.create(volume(&t, "made", made_for(&claim))).await?;
    ensure!(wait_phase(&t, "pvc", "data", "Bound").await?["spec"]["volumeName"] == t.unique("made"));
    Ok(())
}

async fn a_claim_is_told_when_nobody_can_provision_it(t: Context) -> Result<()> {
    t.create(class(&t, json!({"provisioner": "kubernetes.io/no-provisioner"}))).await?;
    t.create(claim(&t, "lost", json!({"storageClassName": "missing"}))).await?;
    expect_event(&t, "pvc", "lost", "Warning ProvisioningFailed storageclass.storage.k8s.io \"missing\" not found")
        .await?;
    t.create(claim(&t, "static", json!({}))).await?;
    let event = "Warning ProvisioningFailed no volume plugin matched name: kubernetes.io/no-provisioner";
    expect_event(&t, "pvc", "static", event).await
}

async fn an_in_tree_class_is_served_by_its_csi_driver(t: Context) -> Result<()> {
    const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";
    let (plugin, driver) = ("kubernetes.io/aws-ebs", "ebs.csi.aws.com");
    t.create(class(&t, json!({"provisioner": plugin, "allowVolumeExpansion": true}))).await?;
    let claim = handed_over(&t, "data", driver).await?;
    ensure!(annotation(&claim, MIGRATED_TO).is_null(), "{claim}");

    let spec = made_for(&claim).with(json!({"awsElasticBlockStore": {"volumeID": "vol-1"}}));
    let mut made = volume(&t, "made", spec).with(json!({"spec": {"csi": null}}));
    made["metadata"]["annotations"] = json!({"pv.kubernetes.io/provisioned-by": plugin});
    made["metadata"]["finalizers"] = json!(["kubernetes.io/pv-controller"]);
    t.create(made).await?;
    let volume = t.wait_for("pv", &t.unique("made"), |volume| annotation(volume, MIGRATED_TO) == driver).await?;
    ensure!(volume["metadata"]["finalizers"] == json!(["kubernetes.io/pv-protection"]), "{volume}");

    wait_phase(&t, "pvc", "data", "Bound").await?;
    t.patch("pvc", "data", json!({"spec": request("2Gi")})).await?;
    t.wait_for("pvc", "data", |claim| annotation(claim, "volume.kubernetes.io/storage-resizer") == driver).await?;
    let event = format!(
        "Normal ExternalExpanding CSI migration enabled for {plugin}; waiting for external resizer to expand the pvc"
    );
    expect_event(&t, "pvc", "data", &event).await
}

async fn a_volume_of_the_wrong_mode_is_not_bound(t: Context) -> Result<()> {
    let claim = t.create(claim(&t, "data", json!({}))).await?;
    let name = t.unique("raw");
    t.create(volume(&t, "raw", made_for(&claim).with(json!({"volumeMode": "Block"})))).await?;
    let (start, end) = ("Warning VolumeMismatch Cannot bind PersistentVolume", "due to incompatible volumeMode.");
    expect_event(&t, "pv", &name, &format!("{start} to requested PersistentVolumeClaim \"data\" {end}")).await?;
    expect_event(&t, "pvc", "data", &format!("{start} \"{name}\" to requested PersistentVolumeClaim {end}")).await?;
    ensure!(t.get("pvc", "data").await?["status"]["phase"] == "Pending");
    Ok(())
}

async fn a_claim_that_asks_for_more_waits_for_a_resizer(t: Context) -> Result<()> {
    t.create(class(&t, json!({"allowVolumeExpansion": true}))).await?;
    let volume = bound_pair(&t, "data", json!({})).await?;
    t.patch("pvc", "data", json!({"spec": request("2Gi")})).await?;
    expect_event(&t, "pvc", "data", "Normal ExternalExpanding waiting for an external controller to expand this PVC")
        .await?;
    t.patch("pv", &volume, json!({"spec": sized("2Gi")})).await?;
    consistently(A_WHILE, "the claim's capacity is the resizer's to change", || async {
        ensure!(t.get("pvc", "data").await?["status"]["capacity"]["storage"] == "1Gi");
        Ok(())
    })
    .await
}

async fn a_waiting_claim_joins_a_new_default_class(t: Context) -> Result<()> {
    t.create(claim(&t, "easy", json!({"storageClassName": null}))).await?;
    t.create(claim(&t, "classless", json!({"storageClassName": ""}))).await?;
    t.wait_event("pvc", "easy", "FailedBinding").await?;
    t.create(class(&t, annotated(json!({"storageclass.kubernetes.io/is-default-class": "true"})))).await?;
    let joined = t.wait_for("pvc", "easy", |claim| annotation(claim, PROVISIONER) == DRIVER).await;
    t.delete("storageclass", t.namespace()).await?;
    ensure!(joined?["spec"]["storageClassName"] == t.namespace());
    ensure!(t.get("pvc", "classless").await?["spec"]["storageClassName"] == "");
    Ok(())
}

async fn the_scheduler_decides_delayed_bindings(t: Context) -> Result<()> {
    t.create(class(&t, json!({"volumeBindingMode": "WaitForFirstConsumer"}))).await?;
    for (name, node, size) in [("near", "node-1", "2Gi"), ("far", "node-2", "1Gi")] {
        let on_node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
        let affinity = json!({"nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}}});
        available(&t, volume(&t, name, affinity.with(sized(size)))).await?;
    }
    let pod = |name| {
        unscheduled(pod_using(name, name)).with(json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "node-1"}}}))
    };
    t.create(pod("static")).await?;
    t.create(claim(&t, "dynamic", request("9Gi"))).await?;
    let event = "Normal WaitForFirstConsumer waiting for first consumer to be created before binding";
    expect_event(&t, "pvc", "dynamic", event).await?;
    t.create(claim(&t, "static", json!({}))).await?;
    expect_event(&t, "pvc", "static", "Normal WaitForPodScheduled waiting for pod static to be scheduled").await?;
    ensure!(annotation(&t.get("pvc", "dynamic").await?, PROVISIONER).is_null());

    let _scheduler = t.cluster().spawn_scheduler()?;
    t.create(pod("dynamic")).await?;
    ensure!(wait_phase(&t, "pvc", "static", "Bound").await?["spec"]["volumeName"] == t.unique("near"));
    let claim = t.wait_for("pvc", "dynamic", |claim| annotation(claim, PROVISIONER) == DRIVER).await?;
    ensure!(annotation(&claim, "volume.kubernetes.io/selected-node") == "node-1", "{claim}");
    t.create(volume(&t, "made", made_for(&claim).with(sized("9Gi")))).await?;
    let scheduled = ["static", "dynamic"].map(|pod| t.wait_for("pod", pod, |pod| pod["spec"]["nodeName"] == "node-1"));
    try_join_all(scheduled).await.map(drop)
}

async fn a_volume_that_loses_its_reference_returns_to_its_claim(t: Context) -> Result<()> {
    let volume = bound_pair(&t, "owner", json!({})).await?;
    t.create(claim(&t, "rival", json!({}))).await?;
    for _ in 0..5 {
        t.patch("pv", &volume, json!({"spec": {"claimRef": null}})).await?;
        let bound = t.wait_for("pv", &volume, |it| it["spec"]["claimRef"].is_object()).await?;
        ensure!(bound["spec"]["claimRef"]["name"] == "owner", "{bound}");
    }
    Ok(())
}
