//! What becomes of a volume without its claim, and of a claim without its volume.

use futures::future::try_join_all;

use super::*;

pub fn tests() -> Vec<Test> {
    tests![
        a_retained_volume_is_reused_only_once_it_is_cleared,
        a_csi_volume_is_released_to_its_provisioner,
        a_volume_that_nobody_can_reclaim_fails,
        a_spare_volume_is_freed_or_released,
        a_claim_without_its_volume_is_lost,
        #[shoal_only]
        what_stock_reclaims_by_itself_fails_and_names_the_limit,
    ]
}

fn policy(policy: &str) -> Value {
    json!({"persistentVolumeReclaimPolicy": policy})
}

async fn a_retained_volume_is_reused_only_once_it_is_cleared(t: Context) -> Result<()> {
    let name = bound_pair(&t, "data", policy("Retain")).await?;
    t.delete("pvc", "data").await?;
    wait_phase(&t, "pv", &name, "Released").await?;
    t.create(claim(&t, "data", json!({}))).await?;
    t.wait_event("pvc", "data", "ProvisioningFailed").await?;
    ensure!(t.get("pv", &name).await?["status"]["phase"] == "Released");
    t.patch("pv", &name, json!({"spec": {"claimRef": null}})).await?;
    ensure!(wait_phase(&t, "pvc", "data", "Bound").await?["spec"]["volumeName"] == name);
    Ok(())
}

async fn a_csi_volume_is_released_to_its_provisioner(t: Context) -> Result<()> {
    let name = bound_pair(&t, "data", policy("Delete")).await?;
    t.delete("pvc", "data").await?;
    wait_phase(&t, "pv", &name, "Released").await?;
    consistently(A_WHILE, "it stays released", || async {
        ensure!(t.get("pv", &name).await?["status"]["phase"] == "Released");
        Ok(())
    })
    .await
}

/// Creates a volume whose claim is gone, and returns the message with which it fails.
async fn failed(t: &Context, suffix: &str, source: Value, reclaim: &str) -> Result<String> {
    let orphaned = json!({"claimRef": {"namespace": t.namespace(), "name": "gone", "uid": "gone"}});
    let spec = source.with(orphaned).with(policy(reclaim));
    let volume = t.create(volume(t, suffix, spec).with(json!({"spec": {"csi": null}}))).await?;
    let message = text(&wait_phase(t, "pv", volume.name(), "Failed").await?["status"]["message"]).to_owned();
    expect_event(t, "pv", volume.name(), &format!("Warning VolumeFailed{reclaim} {message}")).await?;
    Ok(message)
}

fn nfs() -> Value {
    json!({"nfs": {"server": "nfs.invalid", "path": "/"}})
}

async fn a_volume_that_nobody_can_reclaim_fails(t: Context) -> Result<()> {
    let fc = || json!({"fc": {"wwids": ["1"]}});
    let no_deleter = |suffix| format!("error getting deleter volume plugin for volume \"{}\"", t.unique(suffix));
    let cases = [
        ("nfs", nfs(), "Delete", format!("{}: no deletable volume plugin matched", no_deleter("nfs"))),
        ("fc", fc(), "Delete", format!("{}: no volume plugin matched", no_deleter("fc"))),
        ("recycled", fc(), "Recycle", "No recycler plugin found for the volume!".to_owned()),
    ];
    for (suffix, source, reclaim, expected) in cases {
        let message = failed(&t, suffix, source, reclaim).await?;
        ensure!(message == expected, "{suffix}: {message}");
    }
    Ok(())
}

async fn what_stock_reclaims_by_itself_fails_and_names_the_limit(t: Context) -> Result<()> {
    ensure!(failed(&t, "nfs", nfs(), "Recycle").await?.starts_with("shoal does not run the deprecated recycler"));
    let host_path = json!({"hostPath": {"path": "/nowhere"}});
    ensure!(failed(&t, "host", host_path, "Delete").await?.starts_with("shoal does not delete hostPath volumes"));
    Ok(())
}

async fn a_spare_volume_is_freed_or_released(t: Context) -> Result<()> {
    bound_pair(&t, "data", json!({})).await?;
    let for_claim = made_for(&t.get("pvc", "data").await?).with(policy("Delete"));
    let spares = [
        ("chosen", json!({"pv.kubernetes.io/bound-by-controller": "yes"}), "Available"),
        ("reserved", json!({}), "Available"),
        ("made", json!({"pv.kubernetes.io/provisioned-by": DRIVER}), "Released"),
    ];
    let settled = try_join_all(spares.map(async |(suffix, annotations, phase)| {
        let spare = t.create(volume(&t, suffix, for_claim.clone()).with(annotated(annotations))).await?;
        wait_phase(&t, "pv", spare.name(), phase).await
    }));
    let [chosen, reserved, made] = &settled.await?[..] else { bail!("there are three") };
    ensure!(chosen["spec"]["claimRef"].is_null() && chosen["metadata"]["annotations"].is_null(), "{chosen}");
    ensure!(reserved["spec"]["claimRef"] == json!({"namespace": t.namespace(), "name": "data"}), "{reserved}");
    ensure!(made["spec"]["claimRef"] == for_claim["claimRef"], "{made}");
    Ok(())
}

async fn a_claim_without_its_volume_is_lost(t: Context) -> Result<()> {
    let name = bound_pair(&t, "data", json!({})).await?;
    let impostor = claim(&t, "copy", json!({"volumeName": name}));
    t.create(impostor.with(annotated(json!({"pv.kubernetes.io/bind-completed": "yes"})))).await?;
    wait_phase(&t, "pvc", "copy", "Lost").await?;
    let event = "Warning ClaimMisbound Two claims are bound to the same volume, this one is bound incorrectly";
    expect_event(&t, "pvc", "copy", event).await?;

    t.delete("pv", &name).await?;
    t.patch("pv", &name, json!({"metadata": {"finalizers": null}})).await?;
    ensure!(wait_phase(&t, "pvc", "data", "Lost").await?["status"] == json!({"phase": "Lost"}));
    let event = "Warning ClaimLost Bound claim has lost its PersistentVolume. Data on the volume is lost!";
    expect_event(&t, "pvc", "data", event).await
}
