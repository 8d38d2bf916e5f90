//! Empties a released NFS or hostPath volume whose policy is `Recycle`, with a pod like stock's, and frees it again.
//!
//! The pod is the record of how far that has come, so a handoff loses nothing. The role caches no pods, so it reads
//! them live.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use shoal_runtime::{
    Context, Deletion, Error, EventType, Memory, Meta, Object, ObjectKey, Query, Resource, Result, Text, api_struct,
    kinds::{
        PersistentVolume, Pod,
        persistent_volume::{Backend, ClaimReference},
    },
};
use smol_str::format_smolstr;

use super::{confirm_release, writes};
use crate::{requests::WithSpec, settings::StorageSettings, storage::has_stopped};

/// The UID of the claim whose data a pod removes. A pod that ended for an earlier claim proves nothing of this one.
const CLAIM_ANNOTATION: &str = "shoal.dev/recycles-claim";

const IMAGE: &str = "registry.k8s.io/build-image/debian-base:bookworm-v1.0.6";
const SCRIPT: &str = r#"test -e /scrub && find /scrub -mindepth 1 -delete && test -z "$(ls -A /scrub)" || exit 1"#;

/// How often a running pod is read. Starting one takes about as long.
const POLL: Duration = Duration::from_secs(2);

const FAILED: &str = "VolumeFailedRecycle";

pub(super) struct Recycler {
    settings: StorageSettings,
    /// The pod of each volume, so that it can be deleted if the volume no longer needs recycling.
    pods: Memory<Meta>,
}

/// The slim Pod lacks the message and our annotation.
#[api_struct(derive(Object, Resource))]
#[resource(kind = Pod::KIND)]
struct RecyclerPod {
    meta: Meta,
    status: RecyclerStatus,
}

#[api_struct]
struct RecyclerStatus {
    phase: Text,
    message: Option<Text>,
}

/// The key under which a volume's pod is remembered. It has no UID, so that it is still found when the volume is gone.
fn subject(volume: &Text) -> Meta {
    Meta { name: volume.clone(), ..Meta::default() }
}

impl Recycler {
    pub(super) fn new(settings: StorageSettings) -> Self {
        Self { settings, pods: Memory::default() }
    }

    /// Takes the next step.
    pub(super) async fn recycle(&self, volume: Arc<PersistentVolume>, cx: &Context) -> Result {
        let Some(claim) = &volume.spec.claim_ref else { return Ok(()) };
        let key = ObjectKey::new("default", format_smolstr!("recycler-for-{}", volume.meta.name));
        let api = cx.api::<RecyclerPod>();
        let Some(RecyclerPod { meta: pod, status }) = api.get(&key).await? else {
            return self.start(&volume, claim, key, cx).await;
        };
        self.pods.keep(cx, &subject(&volume.meta.name), pod.clone());
        if pod.annotations.get(CLAIM_ANNOTATION) != Some(claim.uid.as_str()) && !pod.is_terminating() {
            cx.wake_after(POLL);
            return self.stop(&volume.meta.name, cx).await;
        }
        match status.phase.as_str() {
            "Succeeded" if !pod.is_terminating() => {
                self.stop(&volume.meta.name, cx).await?;
                writes::unbind(&volume, cx).await?;
                cx.event(PersistentVolume::KIND, &volume.meta, EventType::Normal, "VolumeRecycled", "Volume recycled");
                Ok(())
            }
            "Failed" if !pod.is_terminating() => {
                self.stop(&volume.meta.name, cx).await?;
                let cause = status.message.as_deref().unwrap_or("pod failed, pod.Status.Message unknown");
                self.fail(&volume, &format!("failed to recycle volume: {cause}"), cx).await
            }
            _ => {
                cx.wake_after(POLL);
                Ok(())
            }
        }
    }

    /// Deletes a volume's pod, if it is known to have one.
    pub(super) async fn stop(&self, volume: &Text, cx: &Context) -> Result {
        let subject = subject(volume);
        if let Some(pod) = self.pods.recall(&subject) {
            cx.api::<RecyclerPod>().delete(&pod, Deletion::default()).await?;
            self.pods.forget(&subject.key());
        }
        Ok(())
    }

    /// The pod destroys data, so each reason for it is read live.
    async fn start(
        &self,
        volume: &Arc<PersistentVolume>,
        claim: &ClaimReference,
        key: ObjectKey,
        cx: &Context,
    ) -> Result {
        let live = cx.api::<PersistentVolume>().get(&volume.meta.key()).await?;
        if live.is_none_or(|live| live.meta.resource_version != volume.meta.resource_version) {
            return Err(Error::stale("the volume has changed"));
        }
        // The pods that name a newer claim of the same name use another volume.
        let namesake = confirm_release(volume, cx).await?;
        let users = if namesake.is_some() { Vec::new() } else { users_of(claim, cx).await? };
        if !users.is_empty() {
            let message = format!("Volume is used by pods: {}", users.join(","));
            cx.event(PersistentVolume::KIND, &volume.meta, EventType::Normal, FAILED, message);
            cx.wake_after(self.settings.pvclaimbinder_sync_period);
            return Ok(());
        }

        let annotations = [(CLAIM_ANNOTATION, claim.uid.as_str())].into();
        let meta = Meta { namespace: key.namespace, name: key.name, annotations, ..Meta::default() };
        match cx.api::<RecyclerPod>().create(meta, &WithSpec { spec: pod_spec(volume, &self.settings)? }).await {
            Err(error) if error.is_failure() => {
                self.fail(volume, &format!("unexpected error creating recycler pod:  {error}"), cx).await
            }
            created => {
                self.pods.keep(cx, &subject(&volume.meta.name), created?.meta.clone());
                cx.wake_after(POLL);
                Ok(())
            }
        }
    }

    /// As in stock, the next attempt comes after a period.
    async fn fail(&self, volume: &Arc<PersistentVolume>, cause: &str, cx: &Context) -> Result {
        cx.wake_after(self.settings.pvclaimbinder_sync_period);
        writes::fail(volume.clone(), FAILED, format!("Recycle failed: {cause}"), cx).await
    }
}

/// The pods that still run with a claim that was deleted from under them.
async fn users_of(claim: &ClaimReference, cx: &Context) -> Result<Vec<String>> {
    let pods = cx.api::<Pod>().list(&Query::in_namespace(claim.namespace.clone())).await?;
    let users = pods.iter().filter(|pod| !has_stopped(pod) && pod.volume_claims().any(|name| name == claim.name));
    Ok(users.map(|pod| pod.meta.key().to_string()).collect())
}

fn pod_spec(volume: &PersistentVolume, settings: &StorageSettings) -> Result<Value> {
    let spec = volume.spec.to_value()?;
    let (source, least, per_gibibyte) = match &volume.backend {
        Backend::HostPath(path) => (
            json!({"name": "vol", "hostPath": {"path": path}}),
            settings.pv_recycler_minimum_timeout_hostpath,
            settings.pv_recycler_timeout_increment_hostpath,
        ),
        _ => (
            json!({"name": "vol", "nfs": {"server": spec["nfs"]["server"], "path": spec["nfs"]["path"]}}),
            settings.pv_recycler_minimum_timeout_nfs,
            settings.pv_recycler_increment_timeout_nfs,
        ),
    };
    let gibibytes = volume.spec.capacity.storage.whole() >> 30;
    Ok(json!({
        "activeDeadlineSeconds": gibibytes.saturating_mul(per_gibibyte.into()).clamp(least.into(), i32::MAX.into()),
        "restartPolicy": "Never",
        "volumes": [source],
        "containers": [{
            "name": "pv-recycler",
            "image": IMAGE,
            "command": ["/bin/sh"],
            "args": ["-c", SCRIPT],
            "volumeMounts": [{"name": "vol", "mountPath": "/scrub"}],
        }],
    }))
}
