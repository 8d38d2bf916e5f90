//! Attaching volumes to nodes, and detaching them.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use sha2::{Digest, Sha256};

use super::*;

pub fn tests() -> Vec<Test> {
    tests![
        a_volume_is_attached_for_its_pod_and_detached_once_unmounted,
        a_driver_s_error_reaches_the_pod,
        an_exclusive_volume_moves_only_after_it_is_detached,
        a_shared_volume_is_attached_to_each_node,
        a_volume_stays_for_a_pod_of_another_namespace,
        a_mounted_volume_leaves_a_dead_node_once_that_is_out_of_service,
        only_a_managed_node_and_an_attaching_driver_get_attachments,
        many_namespaces_edit_one_node_s_status,
        disks_on_a_storage_network_need_only_an_entry,
        a_disk_that_a_deleted_node_had_mounted_goes_to_no_other,
        in_tree_volumes_are_attached_by_their_csi_drivers,
        #[shoal_only]
        a_deleted_attachment_is_made_again,
        #[shoal_only]
        an_inline_cloud_disk_is_left_alone_and_the_limit_named,
    ]
}

/// A node whose kubelet leaves attaching to the manager.
struct Host<'a> {
    t: &'a Context,
    name: String,
}

/// What a kubelet calls a CSI volume.
fn disk(driver: &str, handle: &str) -> String {
    format!("kubernetes.io/csi/{driver}^{handle}")
}

impl<'a> Host<'a> {
    async fn add(t: &'a Context, suffix: &str) -> Result<Self> {
        let name = t.add_node(suffix).await?;
        let managed = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
        t.patch("node", &name, annotated(managed)).await?;
        Ok(Self { t, name })
    }

    async fn run(&self, pod: &str, claim: &str) -> Result<()> {
        self.t.create(on_node(pod_using(pod, claim), &self.name)).await.map(drop)
    }

    /// The name that the kubelet expects an attachment to have.
    fn attachment(&self, driver: &str, handle: &str) -> String {
        format!("csi-{:x}", Sha256::digest(format!("{handle}{driver}{}", self.name)))
    }

    /// Does the driver's part, once it is asked to.
    async fn answer(&self, driver: &str, handle: &str, status: Value) -> Result<Value> {
        let name = self.attachment(driver, handle);
        self.t.wait_for("volumeattachment", &name, |_| true).await?;
        self.t.patch_status("volumeattachment", &name, json!({"status": status})).await
    }

    async fn attach(&self, handle: &str) -> Result<Value> {
        self.answer(DRIVER, handle, json!({"attached": true})).await
    }

    /// Runs a pod, and returns the attachment's name once its volume is attached, listed and mounted.
    async fn run_mounted(&self, pod: &str, claim: &str, handle: &str) -> Result<String> {
        self.run(pod, claim).await?;
        let attachment = self.attach(handle).await?;
        self.wait_listed([disk(DRIVER, handle)]).await?;
        self.set_mounted([disk(DRIVER, handle)]).await?;
        Ok(attachment.name().to_owned())
    }

    async fn set_mounted<const N: usize>(&self, disks: [String; N]) -> Result<()> {
        self.t.patch_status("node", &self.name, json!({"status": {"volumesInUse": disks[..]}})).await.map(drop)
    }

    async fn lists(&self, disks: &BTreeSet<String>) -> Result<()> {
        let node = self.t.get("node", &self.name).await?;
        let mut entries = node["status"]["volumesAttached"].as_array().cloned().unwrap_or_default();
        entries.sort_by_key(|entry| text(&entry["name"]).to_owned());
        let expected: Vec<_> = disks.iter().map(|name| json!({"name": name, "devicePath": ""})).collect();
        ensure!(entries == expected, "it lists {:#}", json!(entries));
        Ok(())
    }

    async fn wait_listed(&self, disks: impl IntoIterator<Item = String>) -> Result<()> {
        let disks = disks.into_iter().collect();
        eventually(&format!("{} lists {disks:?}", self.name), || self.lists(&disks)).await
    }

    async fn keeps_listing(&self, disks: impl IntoIterator<Item = String>) -> Result<()> {
        let disks = disks.into_iter().collect();
        consistently(A_WHILE, &format!("{} lists {disks:?}", self.name), || self.lists(&disks)).await
    }

    async fn has_no_attachment(&self, driver: &str, handle: &str) -> Result<()> {
        ensure!(self.t.get_opt("volumeattachment", &self.attachment(driver, handle)).await?.is_none());
        Ok(())
    }
}

async fn remove_pod(objects: &Objects, pod: &str) -> Result<()> {
    objects.delete("pod", pod).await?;
    objects.wait_gone("pod", pod).await
}

async fn a_volume_is_attached_for_its_pod_and_detached_once_unmounted(t: Context) -> Result<()> {
    let host = Host::add(&t, "a").await?;
    let volume = bound_pair(&t, "data", json!({})).await?;
    host.run("web", "data").await?;
    let attachment = host.answer(DRIVER, &volume, json!({"attached": false})).await?;
    let spec = json!({"attacher": DRIVER, "nodeName": host.name, "source": {"persistentVolumeName": volume}});
    ensure!(attachment["spec"] == spec, "{attachment}");
    host.keeps_listing([]).await?;

    host.attach(&volume).await?;
    host.wait_listed([disk(DRIVER, &volume)]).await?;
    host.set_mounted([disk(DRIVER, &volume)]).await?;
    let event = format!("Normal SuccessfulAttachVolume AttachVolume.Attach succeeded for volume \"{volume}\" ");
    expect_event(&t, "pod", "web", &event).await?;

    t.nodes().succeed_pod(t.namespace(), "web").await?;
    host.keeps_listing([disk(DRIVER, &volume)]).await?;
    host.set_mounted([]).await?;
    t.wait_gone("volumeattachment", attachment.name()).await?;
    host.lists(&BTreeSet::new()).await
}

async fn a_driver_s_error_reaches_the_pod(t: Context) -> Result<()> {
    let host = Host::add(&t, "a").await?;
    let volume = bound_pair(&t, "data", json!({})).await?;
    host.run("web", "data").await?;
    let attachment = host.answer(DRIVER, &volume, json!({"attachError": {"message": "no free slot"}})).await?;
    let event = format!("Warning FailedAttachVolume AttachVolume.Attach failed for volume \"{volume}\" : no free slot");
    expect_event(&t, "pod", "web", &event).await?;
    // A kubelet says that it uses a volume from before that is attached.
    host.set_mounted([disk(DRIVER, &volume)]).await?;
    remove_pod(&t, "web").await?;
    host.set_mounted([]).await?;
    t.wait_gone("volumeattachment", attachment.name()).await
}

async fn an_exclusive_volume_moves_only_after_it_is_detached(t: Context) -> Result<()> {
    let (old, new) = (Host::add(&t, "old").await?, Host::add(&t, "new").await?);
    let volume = bound_pair(&t, "data", json!({})).await?;
    let attachment = old.run_mounted("first", "data", &volume).await?;
    t.patch("volumeattachment", &attachment, json!({"metadata": {"finalizers": ["example.com/attacher"]}})).await?;
    let refusal = format!("Warning FailedAttachVolume Multi-Attach error for volume \"{volume}\" Volume is already");
    new.run("second", "data").await?;
    expect_event(&t, "pod", "second", &format!("{refusal} used by pod(s) first")).await?;

    remove_pod(&t, "second").await?;
    remove_pod(&t, "first").await?;
    new.run("third", "data").await?;
    let event = format!("{refusal} exclusively attached to one node and can't be attached to another");
    expect_event(&t, "pod", "third", &event).await?;

    old.set_mounted([]).await?;
    t.wait_for("volumeattachment", &attachment, |it| !it["metadata"]["deletionTimestamp"].is_null()).await?;
    old.lists(&BTreeSet::new()).await?;
    consistently(A_WHILE, "the driver has not let go", || new.has_no_attachment(DRIVER, &volume)).await?;
    t.patch("volumeattachment", &attachment, json!({"metadata": {"finalizers": null}})).await?;
    new.attach(&volume).await?;
    new.wait_listed([disk(DRIVER, &volume)]).await
}

async fn a_shared_volume_is_attached_to_each_node(t: Context) -> Result<()> {
    let hosts = [Host::add(&t, "a").await?, Host::add(&t, "b").await?];
    let volume = bound_pair(&t, "data", json!({"accessModes": ["ReadWriteMany"]})).await?;
    hosts[0].run_mounted("one", "data", &volume).await?;
    hosts[1].run_mounted("two", "data", &volume).await?;
    hosts[0].lists(&[disk(DRIVER, &volume)].into()).await
}

/// More namespaces, each with a pod on `host` and a volume with the handle that `handle` gives for its name.
async fn tenants(host: &Host<'_>, count: usize, handle: impl Fn(&str) -> String) -> Result<Vec<Objects>> {
    let t = host.t;
    try_join_all((0..count).map(async |n| {
        let name = format!("n{n}");
        let tenant = t.add_namespace(&name).await?;
        bound_pair_in(t, &tenant, &name, json!({"csi": {"volumeHandle": handle(&name)}})).await?;
        tenant.wait_for("serviceaccount", "default", |_| true).await?;
        tenant.create(on_node(pod_using("web", &name), &host.name)).await?;
        Ok(tenant)
    }))
    .await
}

async fn a_volume_stays_for_a_pod_of_another_namespace(t: Context) -> Result<()> {
    let (host, handle) = (Host::add(&t, "a").await?, t.unique("shared"));
    let tenants = tenants(&host, 4, |_| handle.clone()).await?;
    let attachment = host.attach(&handle).await?;
    host.wait_listed([disk(DRIVER, &handle)]).await?;
    try_join_all(tenants[1..].iter().map(|tenant| remove_pod(tenant, "web"))).await?;
    host.keeps_listing([disk(DRIVER, &handle)]).await?;
    ensure!(t.get("volumeattachment", attachment.name()).await?.uid() == attachment.uid());
    remove_pod(&tenants[0], "web").await?;
    t.wait_gone("volumeattachment", attachment.name()).await
}

async fn many_namespaces_edit_one_node_s_status(t: Context) -> Result<()> {
    let host = Host::add(&t, "a").await?;
    let tenants = tenants(&host, 8, |name| t.unique(name)).await?;
    let handles: Vec<_> = (0..8).map(|n| t.unique(&format!("n{n}"))).collect();
    try_join_all(handles.iter().map(|handle| host.attach(handle))).await?;
    host.wait_listed(handles.iter().map(|handle| disk(DRIVER, handle))).await?;
    try_join_all(tenants[4..].iter().map(|tenant| remove_pod(tenant, "web"))).await?;
    host.wait_listed(handles[..4].iter().map(|handle| disk(DRIVER, handle))).await
}

async fn a_mounted_volume_leaves_a_dead_node_once_that_is_out_of_service(t: Context) -> Result<()> {
    let host = Host::add(&t, "dead").await?;
    let volume = bound_pair(&t, "data", json!({})).await?;
    let attachment = host.run_mounted("web", "data", &volume).await?;
    t.nodes().set_condition(&host.name, "Ready", false).await?;
    t.nodes().silence(&host.name)?;
    t.kubectl("delete pod web --force --wait=false").await?;
    host.keeps_listing([disk(DRIVER, &volume)]).await?;
    t.kubectl(&format!("taint node {} node.kubernetes.io/out-of-service=:NoExecute", host.name)).await?;
    t.wait_gone("volumeattachment", &attachment).await?;
    host.lists(&BTreeSet::new()).await
}

async fn only_a_managed_node_and_an_attaching_driver_get_attachments(t: Context) -> Result<()> {
    let (managed, driver) = (Host::add(&t, "a").await?, format!("{}.example.com", t.namespace()));
    let unmanaged = Host { t: &t, name: t.add_node("b").await? };
    t.create(csi_driver(&driver, json!({"attachRequired": false}))).await?;
    let share = bound_pair(&t, "share", json!({"csi": {"driver": driver}})).await?;
    let volume = bound_pair(&t, "data", json!({})).await?;
    managed.run("one", "share").await?;
    unmanaged.run("two", "data").await?;
    consistently(A_WHILE, "nothing is attached", || async {
        managed.has_no_attachment(&driver, &share).await?;
        unmanaged.has_no_attachment(DRIVER, &volume).await
    })
    .await?;
    managed.lists(&BTreeSet::new()).await
}

/// Binds a claim to a volume of another kind than CSI, and returns that as a pod's volume.
async fn in_tree(t: &Context, name: &str, source: Value) -> Result<Value> {
    let mut spec = source;
    spec["csi"] = Value::Null;
    bound_pair(t, name, spec).await?;
    Ok(from_claim(name))
}

async fn disks_on_a_storage_network_need_only_an_entry(t: Context) -> Result<()> {
    let (host, other) = (Host::add(&t, "a").await?, Host::add(&t, "b").await?);
    let iscsi =
        |lun: u8| json!({"iscsi": {"targetPortal": "san.invalid:3260", "iqn": "iqn.2025-01.invalid:a", "lun": lun}});
    let volumes = vec![
        in_tree(&t, "iscsi", iscsi(1)).await?,
        in_tree(&t, "fc", json!({"fc": {"targetWWNs": ["5001", "5002"], "lun": 2}})).await?,
        in_tree(&t, "nfs", json!({"nfs": {"server": "nfs.invalid", "path": "/"}})).await?,
        iscsi(3).with(json!({"name": "inline-iscsi"})),
        json!({"name": "inline-fc", "fc": {"wwids": ["3600"]}}),
    ];
    t.create(on_node(pod_with("web", volumes), &host.name)).await?;
    let lun = |lun: u8| format!("kubernetes.io/iscsi/san.invalid:3260:iqn.2025-01.invalid:a:{lun}");
    host.wait_listed([lun(1), lun(3), "kubernetes.io/fc/[5001 5002]:2".into(), "kubernetes.io/fc/[3600]".into()])
        .await?;
    host.set_mounted([lun(1), lun(3)]).await?;
    other.run("rival", "iscsi").await?;
    t.wait_event("pod", "rival", "FailedAttachVolume").await?;

    remove_pod(&t, "web").await?;
    host.wait_listed([lun(1), lun(3)]).await?;
    other.lists(&BTreeSet::new()).await?;
    host.set_mounted([]).await?;
    host.wait_listed([]).await?;
    other.wait_listed([lun(1)]).await
}

async fn a_disk_that_a_deleted_node_had_mounted_goes_to_no_other(t: Context) -> Result<()> {
    let (host, other) = (Host::add(&t, "a").await?, Host::add(&t, "b").await?);
    let source = json!({"iscsi": {"targetPortal": "san.invalid:3260", "iqn": "iqn.2025-01.invalid:b", "lun": 1}});
    let name = || "kubernetes.io/iscsi/san.invalid:3260:iqn.2025-01.invalid:b:1".to_owned();
    t.create(on_node(pod_with("web", vec![in_tree(&t, "iscsi", source).await?]), &host.name)).await?;
    host.wait_listed([name()]).await?;
    host.set_mounted([name()]).await?;
    other.run("rival", "iscsi").await?;
    t.wait_event("pod", "rival", "FailedAttachVolume").await?;

    t.nodes().silence(&host.name)?;
    t.delete("node", &host.name).await?;
    other.keeps_listing([]).await?;
    t.kubectl("delete pod web --force --grace-period=0").await?;
    other.keeps_listing([]).await
}

async fn in_tree_volumes_are_attached_by_their_csi_drivers(t: Context) -> Result<()> {
    let host = Host::add(&t, "a").await?;
    let plugins = ["aws-ebs", "azure-disk", "azure-file", "cinder", "gce-pd", "portworx-volume", "vsphere-volume"];
    let plugins = plugins.map(|plugin| format!("kubernetes.io/{plugin}")).join(",");
    let metadata = json!({"name": host.name, "annotations": {"storage.alpha.kubernetes.io/migrated-plugins": plugins}});
    t.create(
        json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": metadata, "spec": {"drivers": []}}),
    )
    .await?;

    let uri = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d";
    let gce = |disk: &str| json!({"gcePersistentDisk": {"pdName": disk}});
    let in_gce = |path: &str| ("pd.csi.storage.gke.io", format!("projects/UNSPECIFIED/{path}"));
    let cases = [
        (
            "aws",
            json!({"awsElasticBlockStore": {"volumeID": "aws://eu-west-1a/vol-7"}}),
            ("ebs.csi.aws.com", "vol-7".into()),
        ),
        (
            "azure",
            json!({"azureDisk": {"diskName": "d", "diskURI": uri, "kind": "Managed"}}),
            ("disk.csi.azure.com", uri.into()),
        ),
        (
            "share",
            json!({"azureFile": {"secretName": "azure-storage-account-acme-secret", "shareName": "s"}}),
            ("file.csi.azure.com", format!("#acme#s#{}#{}", t.unique("share"), t.namespace())),
        ),
        ("cinder", json!({"cinder": {"volumeID": "c-1"}}), ("cinder.csi.openstack.org", "c-1".into())),
        ("portworx", json!({"portworxVolume": {"volumeID": "p-1"}}), ("pxd.portworx.com", "p-1".into())),
        (
            "vsphere",
            json!({"vsphereVolume": {"volumePath": "[ds] v.vmdk"}}),
            ("csi.vsphere.vmware.com", "[ds] v.vmdk".into()),
        ),
        ("gce", gce("anywhere"), in_gce("zones/UNSPECIFIED/disks/anywhere")),
        ("zonal", gce("zonal"), in_gce("zones/us-east1-b/disks/zonal")),
        ("regional", gce("regional"), in_gce("regions/us-east1/disks/regional")),
    ];
    let volumes = try_join_all(cases.iter().map(|(name, source, _)| in_tree(&t, name, source.clone()))).await?;
    for (name, zones) in [("zonal", "us-east1-b"), ("regional", "us-east1-b__us-east1-c")] {
        t.patch("pv", &t.unique(name), json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zones}}})).await?;
    }
    // The labels are part of these disks' names, so the manager must have seen them before it sees the pod.
    available(&t, volume(&t, "marker", json!({}))).await?;
    t.create(on_node(pod_with("web", volumes), &host.name)).await?;
    let attachments = eventually("each has an attachment", || async {
        let mut attachments = t.list("volumeattachments", "").await?;
        attachments.retain(|attachment| attachment["spec"]["nodeName"] == host.name);
        ensure!(attachments.len() == cases.len(), "there are {}", attachments.len());
        Ok(attachments)
    });
    for attachment in attachments.await? {
        t.patch_status("volumeattachment", attachment.name(), json!({"status": {"attached": true}})).await?;
    }
    host.wait_listed(cases.iter().map(|(_, _, (driver, handle))| disk(driver, handle))).await
}

/// Stock does this too, within a minute.
async fn a_deleted_attachment_is_made_again(t: Context) -> Result<()> {
    let host = Host::add(&t, "a").await?;
    let volume = bound_pair(&t, "data", json!({})).await?;
    t.delete("volumeattachment", &host.run_mounted("web", "data", &volume).await?).await?;
    host.wait_listed([]).await?;
    host.attach(&volume).await?;
    host.wait_listed([disk(DRIVER, &volume)]).await
}

async fn an_inline_cloud_disk_is_left_alone_and_the_limit_named(t: Context) -> Result<()> {
    let host = Host::add(&t, "a").await?;
    let pod = pod_with("web", vec![json!({"name": "data", "awsElasticBlockStore": {"volumeID": "vol-9"}})]);
    t.create(on_node(pod, &host.name).with(annotated(json!({BEHAVIOR_ANNOTATION: "pending"})))).await?;
    let event = t.wait_event("pod", "web", "UnsupportedVolume").await?;
    ensure!(
        text(&event["message"]).starts_with("shoal does not attach inline awsElasticBlockStore volumes"),
        "{event}"
    );

    // As stock would have left it.
    let (driver, name) = ("ebs.csi.aws.com", disk("ebs.csi.aws.com", "vol-9"));
    let inline = json!({"accessModes": ["ReadWriteOnce"], "csi": {"driver": driver, "volumeHandle": "vol-9"}});
    let spec = json!({"attacher": driver, "nodeName": host.name, "source": {"inlineVolumeSpec": inline}});
    let metadata = json!({"name": host.attachment(driver, "vol-9")});
    let attachment =
        json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": metadata, "spec": spec});
    let attachment = t.create(attachment).await?;
    t.patch_status("node", &host.name, json!({"status": {"volumesAttached": [{"name": name, "devicePath": ""}]}}))
        .await?;
    host.keeps_listing([name.clone()]).await?;
    host.set_mounted([name]).await?;
    remove_pod(&t, "web").await?;
    host.set_mounted([]).await?;
    t.wait_gone("volumeattachment", attachment.name()).await
}
