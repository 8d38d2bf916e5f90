//! Keeps a PersistentVolume while it is bound.

use serde::Serialize;
use shoal_runtime::{
    Cache, Context, Controller, ObjectKey, Registration, Result, Role, Scope,
    kinds::{PersistentVolume, persistent_volume::VolumePhase},
};

use super::{Protected, settle};
use crate::requests::WithSpec;

pub(crate) fn register() -> Registration {
    Registration::new(|setup| VolumeProtection { volumes: setup.watch_primary() })
}

struct VolumeProtection {
    volumes: Cache<PersistentVolume>,
}

impl Protected for PersistentVolume {
    const FINALIZER: &'static str = "kubernetes.io/pv-protection";

    fn contents(&self) -> impl Serialize + Send + Sync {
        WithSpec { spec: &self.spec }
    }
}

impl Controller for VolumeProtection {
    const NAME: &'static str = "persistentvolume-protection";
    const ACCOUNT: Option<&'static str> = Some("pv-protection-controller");
    const SCOPE: Scope = Scope::Role(Role::Storage);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(volume) = self.volumes.get(key) else { return Ok(()) };
        settle(&*volume, volume.status.phase == VolumePhase::Bound, cx).await
    }
}
