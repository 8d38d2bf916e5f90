//! Attaches disks to the nodes of the pods that use them, and detaches them once nothing does.
//!
//! A key is a namespace and a disk's name. The namespace's home slot attaches the disk for its own pods, and edits
//! only that disk's entry in a Node's status. The storage role detaches the disks that no claim leads to. An inline
//! disk is attached by its pod's own slot, which differs only in a split namespace.
//!
//! No worker sees all pods, and several namespaces can share a disk. So a cache only ever suggests a detach, and live
//! reads decide it. Likewise a cache only suggests that a single-node disk is free, and its `reservation` decides.

mod actual_state;
mod desired_state;
mod flex_volume;
mod holders;
mod plan;
mod reconciler;
mod reservation;

use std::time::Duration;

use shoal_runtime::{
    Context, Controller, ObjectKey, Registration, Resource, Result, Role, Scope,
    kinds::{PersistentVolumeClaim, Pod},
};

use self::{
    actual_state::ActualState,
    desired_state::{DesiredState, inline_key},
    reconciler::Reconciler,
    reservation::Reservation,
};
use crate::{Settings, pods::SlotKey};

const ACCOUNT: &str = "attachdetach-controller";

pub(crate) fn register(settings: &Settings) -> Registration {
    let (for_homes, for_role) = (settings.storage.clone(), settings.storage.clone());
    let features = settings.features;
    let homes = Registration::new(move |setup| {
        setup.widen_for::<PersistentVolumeClaim>(|_| true);
        setup.require(&["get"], Reservation::KIND);
        let pods = setup.cache::<Pod>();
        let actual = ActualState::watch(setup, move |actual, disk, keys| {
            keys.add_all(pods.indexed(Pod::using_disk(disk)).iter().map(|pod| inline_key(pod, disk, keys)));
            let objects = actual.namespaces_claiming(disk).map(|namespace| ObjectKey::new(namespace, disk.clone()));
            keys.add_all(objects.map(SlotKey::at_home));
        });
        let desired = DesiredState::watch(setup, actual.volumes.clone());
        Attacher { reconciler: Reconciler::new(actual, for_homes, features), desired }
    });
    let role = Registration::new(move |setup| {
        let actual = ActualState::watch(setup, |actual, disk, keys| {
            keys.add_all(actual.is_unclaimed(disk).then(|| ObjectKey::cluster_scoped(disk.clone())));
        });
        UnclaimedDetacher { reconciler: Reconciler::new(actual, for_role, features) }
    });
    homes.and(role).and(reservation::register_expiry()).and(flex_volume::register())
}

struct Attacher {
    reconciler: Reconciler,
    desired: DesiredState,
}

impl Controller<SlotKey> for Attacher {
    const NAME: &'static str = "persistentvolume-attach-detach";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const SCOPE: Scope = Scope::Keyed(None);
    /// The longest back-off of stock's volume operations.
    const LONGEST_RETRY: Duration = Duration::from_secs(122);

    async fn reconcile(&self, SlotKey { object: key, .. }: &SlotKey, cx: &Context) -> Result {
        self.reconciler.reconcile(key, self.desired.users(key), cx).await
    }
}

struct UnclaimedDetacher {
    reconciler: Reconciler,
}

impl Controller for UnclaimedDetacher {
    const NAME: &'static str = "persistentvolume-attach-detach-unclaimed";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const SCOPE: Scope = Scope::Role(Role::Storage);
    /// The longest back-off of stock's volume operations.
    const LONGEST_RETRY: Duration = Duration::from_secs(122);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        match self.reconciler.actual.is_unclaimed(&key.name) {
            true => self.reconciler.reconcile(key, Vec::new(), cx).await,
            false => {
                self.reconciler.forget(key);
                Ok(())
            }
        }
    }
}
