//! Keeps a VolumeAttributesClass while a claim or a volume names it.

use serde::Serialize;
use shoal_runtime::{
    Cache, Change, Context, Controller, ObjectKey, Registration, Result, Role, Scope,
    kinds::{PersistentVolume, PersistentVolumeClaim, VolumeAttributesClass},
};

use super::{Protected, settle};

pub(crate) fn register() -> Registration {
    Registration::new(|setup| AttributesClassProtection {
        classes: setup.watch_primary(),
        claims: setup.watch(|change: Change<&PersistentVolumeClaim>, keys| {
            let classes = change.before().into_iter().flat_map(PersistentVolumeClaim::attributes_classes);
            keys.add_all(classes.map(ObjectKey::cluster_scoped));
        }),
        volumes: setup.watch(|change: Change<&PersistentVolume>, keys| {
            let class = change.before().map(|volume| volume.spec.volume_attributes_class_name.clone());
            keys.add_all(class.filter(|class| !class.is_empty()).map(ObjectKey::cluster_scoped));
        }),
    })
}

struct AttributesClassProtection {
    classes: Cache<VolumeAttributesClass>,
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
}

impl Protected for VolumeAttributesClass {
    const FINALIZER: &'static str = "kubernetes.io/vac-protection";

    fn contents(&self) -> impl Serialize + Send + Sync {
        self.fields()
    }
}

impl Controller for AttributesClassProtection {
    const NAME: &'static str = "volumeattributesclass-protection";
    const ACCOUNT: Option<&'static str> = Some("volumeattributesclass-protection-controller");
    const SCOPE: Scope = Scope::Role(Role::Storage);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(class) = self.classes.get(key) else { return Ok(()) };
        let in_use = self.claims.has_indexed(PersistentVolumeClaim::with_attributes_class(&key.name))
            || self.volumes.has_indexed(PersistentVolume::with_attributes_class(&key.name));
        settle(&*class, in_use, cx).await
    }
}
