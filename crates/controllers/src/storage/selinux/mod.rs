//! Warns of pods that share a volume but not an SELinux context, and so could not both mount it on one node.
//!
//! It needs the security contexts of all pods, so it has a watch of its own, and is off unless asked for.
//!
//! It warns as if the kubelets had `SELinuxMount` on, so that gate changes nothing here.

mod conflict;
mod metric;
mod pod;

use std::sync::Arc;

use shoal_runtime::{
    Cache, Change, Context, Controller, EventType, Keys, ObjectKey, Registration, Resource, Result, Role, Scope, Text,
    kinds::{CsiDriver, PersistentVolume, PersistentVolumeClaim, persistent_volume::Disk},
};

use self::{
    conflict::Labelling,
    pod::{SecuredPod, Volume},
};
use super::{beside, volume_of};
use crate::{Settings, settings::Gate};

pub(crate) fn register(settings: &Settings) -> Option<Registration> {
    // Without this gate no volume is mounted with a context, so nothing can conflict.
    settings.features.has(Gate::SELinuxMountReadWriteOncePod).then(registration)
}

fn registration() -> Registration {
    Registration::new(|setup| {
        let pods = setup.watch(|change: Change<&SecuredPod>, keys| {
            let changed = change.after().filter(|new| change.before().is_none_or(|old| old.volumes != new.volumes));
            keys.add_all(changed.map(|pod| pod.meta.key()));
        });
        let this = Mounts { pods, claims: setup.cache(), volumes: setup.cache(), drivers: setup.cache() };
        setup.watch_with(&this, |this, change: Change<&PersistentVolumeClaim>, keys| {
            if is_news(change, |claim| claim.status.phase) {
                this.wake_users(&change.latest().meta.key(), keys);
            }
        });
        setup.watch_with(&this, |this, change: Change<&PersistentVolume>, keys| {
            if is_news(change, |volume| volume.status.phase) {
                change.latest().spec.claim_ref.iter().for_each(|claim| this.wake_users(&claim.key(), keys));
            }
        });
        setup.watch_with(&this, |this, change: Change<&CsiDriver>, keys| {
            if is_news(change, |driver| driver.spec.se_linux_mount) {
                keys.add_all(this.pods.all().iter().map(|pod| pod.meta.key()));
            }
        });
        SeLinuxWarnings { mounts: metric::publish(this) }
    })
}

fn is_news<K, T: PartialEq>(change: Change<&K>, read: impl Fn(&K) -> T) -> bool {
    !matches!(change, Change::Existing(_)) && change.before().map(&read) != change.after().map(&read)
}

/// Which pods mount which disks.
#[derive(Clone)]
struct Mounts {
    pods: Cache<SecuredPod>,
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
    drivers: Cache<CsiDriver>,
}

impl Mounts {
    fn wake_users(&self, claim: &ObjectKey, keys: &Keys) {
        keys.add_all(self.pods.indexed(SecuredPod::using_claim(claim)).iter().map(|pod| pod.meta.key()));
    }

    /// The disks that a pod would have mounted with a context option, each with how it wants them labelled.
    fn labellings(&self, pod: &SecuredPod) -> Vec<(Text, Labelling)> {
        let labelling = |volume: &Volume| {
            let disk = volume.disk.clone().or_else(|| {
                let claim = self.claims.get(&beside(&pod.meta, volume.claim.as_ref()?))?;
                Some(volume_of(&claim, &self.volumes)?.disk()?.name.clone())
            })?;
            let takes_context = Disk::csi_parts(&disk).is_none_or(|(driver, _)| {
                self.drivers.get(&ObjectKey::cluster_scoped(driver)).is_some_and(|driver| driver.spec.se_linux_mount)
            });
            let labelling = Labelling::of(&volume.labels, pod.relabels_recursively).filter(|_| takes_context)?;
            Some((disk, labelling))
        };
        pod.volumes.iter().filter_map(labelling).collect()
    }

    fn users(&self, disk: &str) -> Vec<Arc<SecuredPod>> {
        let volumes = self.volumes.indexed(PersistentVolume::on_disk(disk));
        let claims = volumes.iter().filter_map(|volume| Some(volume.spec.claim_ref.as_ref()?.key()));
        let terms = claims.map(|claim| SecuredPod::using_claim(&claim)).chain([SecuredPod::using_disk(disk)]);
        terms.flat_map(|term| self.pods.indexed(term)).collect()
    }
}

struct SeLinuxWarnings {
    mounts: Arc<Mounts>,
}

impl Controller for SeLinuxWarnings {
    const NAME: &'static str = "selinux-warning";
    const ACCOUNT: Option<&'static str> = Some("selinux-warning-controller");
    const COMPONENT: &'static str = "selinux_warning";
    const SCOPE: Scope = Scope::Role(Role::Storage);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(pod) = self.mounts.pods.get(key) else { return Ok(()) };
        for Volume { name, .. } in pod.volumes.iter().filter(|volume| volume.labels.len() > 1) {
            let message = format!("Volume \"{name}\" is mounted twice with different SELinux labels inside this pod");
            cx.event(SecuredPod::KIND, &pod.meta, EventType::Warning, "MultipleSELinuxLabels", message);
        }
        for (disk, ours) in self.mounts.labellings(&pod) {
            for other in self.mounts.users(&disk).iter().filter(|other| other.meta.uid != pod.meta.uid) {
                for (_, theirs) in self.mounts.labellings(other).iter().filter(|(theirs, _)| *theirs == disk) {
                    let [this, that] = [(&pod.meta, &ours), (&other.meta, theirs)];
                    for ((victim, its), (rival, rivals)) in [(this, that), (that, this)] {
                        for conflict in its.conflicts_with(rivals) {
                            let message =
                                conflict.message((victim.namespace == rival.namespace).then_some(&rival.name));
                            cx.event(SecuredPod::KIND, victim, EventType::Normal, conflict.reason, message);
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
