//! Binds each PersistentVolumeClaim to one PersistentVolume, or hands it to a provisioner, and releases the volume
//! when its claim is gone.
//!
//! A binding is two writes, and the volume's comes first. As that is a compare-and-swap, no volume is ever given to
//! two claims, and whoever comes next can finish a binding that was cut short.

mod claim;
mod consumers;
mod fit;
mod host_path;
mod migration;
mod recycler;
mod status;
mod volume;
mod writes;

use std::{sync::Arc, time::Duration};

use shoal_runtime::{
    Cache, Change, Context, Controller, Error, EventType, Key, Keys, ObjectKey, Registration, Resource, Result, Role,
    Scope,
    kinds::{
        PersistentVolume, PersistentVolumeClaim, Pod, StorageClass, persistent_volume::VolumePhase,
        persistent_volume_claim::ClaimPhase,
    },
};
use tokio::sync::Mutex;

use self::{
    claim::{Candidates, Decision},
    recycler::Recycler,
    volume::{Reclaim, VolumeState},
};
use crate::Settings;

const ACCOUNT: &str = "persistent-volume-binder";
const COMPONENT: &str = "persistentvolume-controller";

/// On a volume or a claim: the reference to the other is a controller's, and not its author's.
const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";

/// On a volume: who made it, and so who deletes it.
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

/// On a claim: who is to make its volume. Provisioners read one or the other.
const PROVISIONER: [&str; 2] =
    ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"];

/// On a claim: the node that the scheduler has chosen for its pod, so that its volume can be provisioned.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

pub(crate) fn register(settings: &Settings) -> Registration {
    let (provisions, reminder) =
        (settings.storage.enable_dynamic_provisioning, settings.storage.pvclaimbinder_sync_period);
    let provisions_host_paths = settings.storage.enable_hostpath_provisioner;
    let recycler = Recycler::new(settings.storage.clone());
    let binder = Registration::new(move |setup| {
        let inventory = Inventory { claims: setup.cache(), volumes: setup.cache(), classes: setup.cache() };
        setup.watch_with(&inventory, Inventory::on_claim);
        setup.watch_with(&inventory, Inventory::on_volume);
        setup.watch_with(&inventory, |inventory, change: Change<&StorageClass>, keys| {
            keys.add_all(inventory.claims_concerned(change.latest()).map(SyncKey::Claim));
        });
        setup.require(&["get", "list"], Pod::KIND);
        Binder { inventory, recycler, provisions, provisions_host_paths, reminder, choosing: Mutex::default() }
    });
    binder.and(consumers::register(reminder))
}

struct Binder {
    inventory: Inventory,
    recycler: Recycler,
    provisions: bool,
    provisions_host_paths: bool,
    /// Events expire, so a claim that waits is told why again and again.
    reminder: Duration,
    /// Held from choosing a free volume until it is taken. Claims that came together would all choose the same one.
    choosing: Mutex<()>,
}

#[derive(Clone)]
struct Inventory {
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
    classes: Cache<StorageClass>,
}

impl Inventory {
    fn candidates(&self, claim: &PersistentVolumeClaim) -> Candidates {
        if !claim.is_looking() {
            let named = self.volumes.get(&ObjectKey::cluster_scoped(claim.spec.volume_name.clone()));
            return Candidates { volumes: named.into_iter().collect(), ..Candidates::default() };
        }
        let mut volumes = self.volumes.indexed(PersistentVolume::naming_claim(&claim.meta.key()));
        volumes.extend(self.volumes.indexed(PersistentVolume::free_in(claim.storage_class())));
        // A volume that has lost its `claimRef`, as by `kubectl replace`, still holds the data of the claim that names
        // it.
        volumes.retain(|volume| {
            let naming = || self.claims.indexed(PersistentVolumeClaim::naming_volume(&volume.meta.name));
            !volume.is_free() || !naming().iter().any(|owner| owner.was_bound())
        });
        Candidates { volumes, classes: self.classes.all() }
    }

    /// The claims that are of a class, or may become so.
    fn claims_concerned(&self, class: &StorageClass) -> impl Iterator<Item = ObjectKey> {
        let classes = [class.meta.name.as_str()].into_iter().chain(class.is_default().then_some(""));
        classes.flat_map(|class| self.claims.indexed(PersistentVolumeClaim::looking_in(class))).map(|it| it.meta.key())
    }

    fn on_claim(&self, change: Change<&PersistentVolumeClaim>, keys: &Keys<SyncKey>) {
        let claim = change.latest();
        let volumes = self.volumes.indexed(PersistentVolume::naming_claim(&claim.meta.key()));
        keys.add_all(volumes.iter().map(|volume| SyncKey::Volume(volume.meta.key())));
        keys.add(SyncKey::Claim(claim.meta.key()));
    }

    fn on_volume(&self, change: Change<&PersistentVolume>, keys: &Keys<SyncKey>) {
        let volume = change.latest();
        keys.add(SyncKey::Volume(volume.meta.key()));
        if matches!(change, Change::Existing(_)) {
            return;
        }
        let mut claims = self.claims.indexed(PersistentVolumeClaim::naming_volume(&volume.meta.name));
        if volume.is_free() {
            let looking = self.claims.indexed(PersistentVolumeClaim::looking_in(volume.storage_class()));
            claims.extend(looking.into_iter().filter(|claim| fit::mismatch(volume, claim).is_none()));
        }
        let named = change.versions().filter_map(|volume| volume.spec.claim_ref.as_ref()).map(|claim| claim.key());
        keys.add_all(claims.iter().map(|claim| claim.meta.key()).chain(named).map(SyncKey::Claim));
    }
}

impl Binder {
    async fn tend_claim(&self, mut claim: Arc<PersistentVolumeClaim>, cx: &Context) -> Result {
        if let Some(meta) = migration::corrected_claim(&claim.meta) {
            claim = writes::save(&meta, &claim.spec, cx).await?;
        }
        let judge = || claim::judge(&claim, &self.inventory.candidates(&claim));
        let (mut verdict, mut turn) = (judge(), None);
        if matches!(&verdict, Decision::Bind(volume) if volume.is_free()) {
            turn = Some(cx.while_served(self.choosing.lock()).await?);
            verdict = judge();
        }
        if let Decision::Bind(volume) = &verdict {
            verdict = Decision::Bind(writes::take(volume.clone(), &claim.meta, cx).await?);
        }
        drop(turn);

        let remind = |event_type, reason, message: String| {
            cx.event(PersistentVolumeClaim::KIND, &claim.meta, event_type, reason, message);
            cx.wake_after(self.reminder);
        };
        match verdict {
            Decision::Bind(volume) => return writes::complete_binding(volume, claim, cx).await,
            Decision::Lost { reason, message } => return self.declare_lost(&claim, reason, message, cx).await,
            Decision::JoinClass(class) => return writes::set_class(&claim, &class, cx).await,
            Decision::Provision(_) | Decision::MakeHostPath(_) | Decision::CannotProvision(_) if !self.provisions => {
                return Ok(());
            }
            Decision::MakeHostPath(class) => {
                if let Some(why) = host_path::provision(claim.clone(), &class, self.provisions_host_paths, cx).await? {
                    remind(EventType::Warning, "ProvisioningFailed", why);
                }
                return Ok(());
            }
            Decision::Provision(provisioner) => {
                writes::hand_over(claim.clone(), &provisioner, cx).await?;
                let message = format!(
                    "Waiting for a volume to be created either by the external provisioner '{provisioner}' or manually \
                     by the system administrator. If volume creation is delayed, please verify that the provisioner is \
                     running and correctly registered."
                );
                remind(EventType::Normal, "ExternalProvisioning", message);
                return Ok(());
            }
            Decision::CannotProvision(why) => remind(EventType::Warning, "ProvisioningFailed", why),
            Decision::Wait(event_type, reason, message) => remind(event_type, reason, message),
            Decision::AwaitConsumer | Decision::AwaitVolume => {}
        }
        writes::set_unbound_phase(&claim, ClaimPhase::Pending, cx).await
    }

    async fn declare_lost(
        &self,
        claim: &PersistentVolumeClaim,
        reason: &'static str,
        message: &'static str,
        cx: &Context,
    ) -> Result {
        if claim.status.phase == ClaimPhase::Lost {
            return Ok(());
        }
        // A restore from a backup creates both objects at once, and the claim's watch may be ahead.
        if !claim.spec.volume_name.is_empty() {
            let live =
                cx.api::<PersistentVolume>().get(&ObjectKey::cluster_scoped(claim.spec.volume_name.clone())).await?;
            if live.is_some_and(|volume| claim::is_still_its_own(&volume, claim)) {
                return Err(Error::stale("the claim's volume is not lost"));
            }
        }
        writes::set_unbound_phase(claim, ClaimPhase::Lost, cx).await?;
        cx.event(PersistentVolumeClaim::KIND, &claim.meta, EventType::Warning, reason, message);
        Ok(())
    }

    async fn tend_volume(&self, mut volume: Arc<PersistentVolume>, cx: &Context) -> Result {
        if let Some(meta) = migration::corrected_volume(&volume) {
            volume = writes::save(&meta, &volume.spec, cx).await?;
        }
        let claim_key = volume.spec.claim_ref.as_ref().map(|claim| claim.key());
        let claim = claim_key.as_ref().and_then(|key| self.inventory.claims.get(key));
        let volume_state = volume::volume_state(&volume, claim.as_deref());
        if volume_state != VolumeState::Release || volume::reclaim(&volume) != Reclaim::Recycle {
            self.recycler.stop(&volume.meta.name, cx).await?;
        }
        match (volume_state, claim) {
            // The claim is likely to take it in an instant.
            (VolumeState::Available, Some(_)) if volume.status.phase != VolumePhase::Available && cx.defer() => Ok(()),
            (VolumeState::Available, _) => writes::set_phase(volume, VolumePhase::Available, "", cx).await.map(drop),
            (VolumeState::WrongMode, Some(claim)) => {
                warn_of_wrong_mode(&volume, &claim, cx);
                Ok(())
            }
            (VolumeState::Taken | VolumeState::WrongMode, _) => Ok(()),
            (VolumeState::Unbind, _) => writes::unbind(&volume, cx).await,
            (VolumeState::Release, _) => self.release(volume, cx).await,
        }
    }

    async fn release(&self, mut volume: Arc<PersistentVolume>, cx: &Context) -> Result {
        let reclaim = volume::reclaim(&volume);
        let is_released = matches!(volume.status.phase, VolumePhase::Released | VolumePhase::Failed);
        if !is_released || reclaim == Reclaim::Delete {
            confirm_release(&volume, cx).await?;
        }
        if !is_released {
            volume = writes::set_phase(volume, VolumePhase::Released, "", cx).await?;
        }
        match reclaim {
            Reclaim::Leave => Ok(()),
            Reclaim::Recycle => self.recycler.recycle(volume, cx).await,
            Reclaim::Delete => host_path::delete(volume, cx).await,
            Reclaim::Fail(reason, message) => writes::fail(volume, reason, message, cx).await,
        }
    }
}

/// Reads live whichever claim has the name that a volume gives, and fails if that keeps the volume. A released volume's
/// data is destroyed, and the claim may only be newer than our cache.
async fn confirm_release(volume: &PersistentVolume, cx: &Context) -> Result<Option<PersistentVolumeClaim>> {
    let claim = volume.spec.claim_ref.as_ref().filter(|it| !it.namespace.is_empty() && !it.name.is_empty());
    let Some(claim) = claim else { return Ok(None) };
    let live = cx.api::<PersistentVolumeClaim>().get(&claim.key()).await?;
    match volume::volume_state(volume, live.as_ref()) {
        VolumeState::Release => Ok(live),
        _ => Err(Error::stale("the volume's claim exists")),
    }
}

fn warn_of_wrong_mode(volume: &PersistentVolume, claim: &PersistentVolumeClaim, cx: &Context) {
    let message = |volume: &str, claim: &str| {
        format!(
            "Cannot bind PersistentVolume {volume}to requested PersistentVolumeClaim {claim}due to incompatible \
             volumeMode."
        )
    };
    let [volume_name, claim_name] = [&volume.meta, &claim.meta].map(|meta| format!("\"{}\" ", meta.name));
    cx.event(PersistentVolume::KIND, &volume.meta, EventType::Warning, "VolumeMismatch", message("", &claim_name));
    cx.event(PersistentVolumeClaim::KIND, &claim.meta, EventType::Warning, "VolumeMismatch", message(&volume_name, ""));
}

impl Controller<SyncKey> for Binder {
    const NAME: &'static str = "persistentvolume-binder";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const COMPONENT: &'static str = COMPONENT;
    const SCOPE: Scope = Scope::Role(Role::Storage);
    /// Stock's period.
    const LONGEST_RETRY: Duration = Duration::from_secs(15);

    async fn reconcile(&self, subject: &SyncKey, cx: &Context) -> Result {
        match subject {
            SyncKey::Claim(key) => match self.inventory.claims.get(key) {
                Some(claim) => self.tend_claim(claim, cx).await,
                None => Ok(()),
            },
            SyncKey::Volume(key) => match self.inventory.volumes.get(key) {
                Some(volume) => self.tend_volume(volume, cx).await,
                None => self.recycler.stop(&key.name, cx).await,
            },
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash, derive_more::Display)]
enum SyncKey {
    Claim(ObjectKey),
    Volume(ObjectKey),
}

impl Key for SyncKey {
    fn object(&self) -> &ObjectKey {
        let (Self::Claim(key) | Self::Volume(key)) = self;
        key
    }
}
