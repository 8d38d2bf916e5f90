//! Deletes objects whose owners are gone, and carries out orphaning and foreground deletions.
//!
//! There is no graph: the caches' owner index stands in for it. An owner in the cache is enough to keep a dependent,
//! but one that is missing from it is not enough to delete one. That takes a recent watch event of the owner's
//! deletion, or a live read. The deletion has the dependent's resourceVersion as a precondition.

mod dependent;
mod dependent_search;
mod finalizers;
mod invalid_namespace;
mod memory;
mod owner_lookup;
mod task;
mod trigger;

use std::sync::Arc;

use shoal_runtime::{
    AllKinds, AnyObject, ApiResource, Catalog, Context, Controller, Discovery, Kind, Meta, ObjectKey, OwnerReference,
    Registration, Result, Role, Scope,
};

use self::{
    dependent_search::DependentSearch,
    invalid_namespace::InvalidNamespaceReporter,
    owner_lookup::OwnerLookup,
    task::{Action, Task},
};
use crate::Settings;

const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";

pub(crate) fn register(settings: &Settings) -> Option<Registration> {
    let registration = Registration::new(|setup| {
        let view = View { objects: setup.all_kinds(), discovery: setup.discovery() };
        let (owners, search) = (Arc::new(OwnerLookup::new(view.clone())), DependentSearch::new(view.clone()));
        setup.watch_all_kinds({
            let (view, owners) = (view.clone(), owners.clone());
            move |change, keys| trigger::on_change(&view, &owners, change, keys)
        });
        GarbageCollector { view, owners, search, invalid_namespaces: InvalidNamespaceReporter::default() }
    });
    settings.lifecycle.enable_garbage_collector.then_some(registration)
}

struct GarbageCollector {
    view: View,
    owners: Arc<OwnerLookup>,
    search: DependentSearch,
    invalid_namespaces: InvalidNamespaceReporter,
}

impl Controller<Task> for GarbageCollector {
    const NAME: &'static str = "garbage-collector";
    const ACCOUNT: Option<&'static str> = Some("generic-garbage-collector");
    const COMPONENT: &'static str = "garbage-collector-controller";
    const SCOPE: Scope = Scope::Keyed(Some(Role::GarbageCollector));
    /// Most reconciles are one deletion, and they come in thousands.
    const CONCURRENCY: usize = 32;

    async fn reconcile(&self, task: &Task, cx: &Context) -> Result {
        let Some(object) = self.view.objects.get(&task.kind, &task.object) else { return Ok(()) };
        match task.action {
            Action::Judge => self.judge(&object.kind, object.meta(), cx).await,
            Action::Finalize => self.finalize(&object.kind, object.meta(), cx).await,
        }
    }
}

/// What this worker knows without asking.
#[derive(Clone)]
struct View {
    objects: AllKinds,
    discovery: Discovery,
}

impl View {
    /// The cached object that `reference`, made from `namespace`, names.
    fn owner(&self, namespace: &str, reference: &OwnerReference) -> Option<AnyObject> {
        let catalog = self.discovery.current();
        let kind = &owner_resource(&catalog, reference)?.kind;
        let key = ObjectKey::new(if kind.namespaced { namespace } else { "" }, reference.name.clone());
        self.objects.get(kind, &key).filter(|owner| owner.meta().uid == reference.uid)
    }

    /// The cached dependents of `owner`.
    fn dependents(&self, owner: &Meta) -> Vec<AnyObject> {
        let mut dependents = self.objects.dependents(&owner.uid);
        dependents.retain(|dependent| can_own(&owner.namespace, dependent.meta()));
        dependents
    }

    /// Whether every kind's cache is filled.
    fn is_synced(&self) -> bool {
        let kinds = self.objects.kinds();
        !kinds.is_empty() && kinds.iter().all(|kind| self.objects.is_synced(kind))
    }
}

/// The resource that `reference` names, in whichever version. Stock accepts a kind in lower case too.
fn owner_resource<'a>(catalog: &'a Catalog, reference: &OwnerReference) -> Option<&'a ApiResource> {
    let group = reference.group();
    let mut resources = catalog.resources.iter().filter(|resource| resource.kind.group == group);
    let exact = resources.clone().find(|resource| resource.kind.name == reference.kind);
    exact.or_else(|| resources.find(|resource| resource.kind.name.to_ascii_lowercase() == reference.kind))
}

/// The kind that `reference` names, if it is served in that version. As in stock, no other is ever found absent.
fn served_kind(catalog: &Catalog, reference: &OwnerReference) -> Option<Kind> {
    let ApiResource { kind, versions, .. } = owner_resource(catalog, reference)?;
    let mut kinds = versions.iter().map(|version| Kind { version: version.clone(), ..kind.clone() });
    kinds.find(|kind| kind.api_version() == reference.api_version)
}

/// Ownership does not reach out of a namespace.
fn can_own(owner_namespace: &str, dependent: &Meta) -> bool {
    owner_namespace.is_empty() || dependent.namespace == owner_namespace
}

/// Whether an object is being deleted, and its dependents are to go first.
fn awaits_dependents(meta: &Meta) -> bool {
    meta.is_terminating() && meta.has_finalizer(FOREGROUND)
}

/// Whether an object is being deleted, and its dependents are to stay.
fn orphans_dependents(meta: &Meta) -> bool {
    meta.is_terminating() && meta.has_finalizer(ORPHAN)
}

fn blocks(reference: &OwnerReference) -> bool {
    reference.block_owner_deletion == Some(true)
}
