//! Shared by the controllers that keep one object in every namespace. Their keys name Namespaces.

use std::sync::Arc;

use serde::Serialize;
use shoal_runtime::{Cache, Change, Context, Meta, ObjectKey, Resource, Result, Setup, kinds::Namespace};

/// The object of kind `R` that every namespace must have. `R`'s field selector must match just its name.
pub(super) struct PerNamespace<R> {
    name: &'static str,
    namespaces: Cache<Namespace>,
    objects: Cache<R>,
}

impl<R: Resource> PerNamespace<R> {
    pub(super) fn watch(setup: &mut Setup, name: &'static str) -> Self {
        let namespaces = setup.watch_primary();
        let objects = setup.watch(|change: Change<&R>, keys| {
            keys.add(ObjectKey::cluster_scoped(change.latest().meta().namespace.clone()));
        });
        Self { name, namespaces, objects }
    }

    pub(super) fn get(&self, namespace: &ObjectKey) -> Option<Arc<R>> {
        self.objects.get(&ObjectKey::new(namespace.name.clone(), self.name))
    }

    /// Creates the object from `meta` and `fields`, unless the namespace is on its way out.
    pub(super) async fn create(
        &self,
        namespace: &ObjectKey,
        meta: Meta,
        fields: &(impl Serialize + Sync),
        cx: &Context,
    ) -> Result {
        if self.namespaces.get(namespace).is_none_or(|namespace| namespace.meta.is_terminating()) {
            return Ok(());
        }
        let meta = Meta { namespace: namespace.name.clone(), name: self.name.into(), ..meta };
        match cx.api::<R>().create(meta, fields).await {
            Err(error) if !error.is_namespace_terminating() && !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }
}
