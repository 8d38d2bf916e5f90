//! Live reads, updates and deletions of one kind. Each write is conditional, and its reply goes into the cache.

use std::{marker::PhantomData, sync::Arc};

use http::Method;
use serde::Serialize;
use serde_json::{Value, json};
use shoal_cache::Input;
use shoal_sharding::Class;

use super::{Priority, Session};
use crate::{
    Decode, Error, Kind, Meta, ObjectKey, OwnerReference, Payload, Query, Result, Text, Version, Wire,
    cache::Table,
    client::{JSON, Request},
    error::Remedy,
    kinds::{Freshness, downcast},
};

/// A change to part of an object. The object's UID and resourceVersion are added to it as preconditions.
#[derive(Clone, Debug)]
pub enum Patch {
    /// A JSON merge patch, which replaces lists whole.
    Merge(Value),
    /// A strategic merge patch, which only built-in kinds take.
    Strategic(Value),
    /// A server-side apply, which takes these fields from whoever owns them, and removes the manager's others.
    Apply {
        /// The field manager.
        manager: &'static str,
        /// Everything beside the type and the metadata, such as `{"status": ...}`.
        fields: Value,
    },
}

/// What becomes of a deleted object's dependents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Propagation {
    /// They are deleted after it.
    Background,
    /// They are deleted before it.
    Foreground,
    /// They stay, and lose their reference to it.
    Orphan,
}

/// How to delete. The object's UID is always a precondition.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deletion {
    /// Without one, the object's finalizers or its kind's default decide.
    pub propagation: Option<Propagation>,
    /// Without one, the object's own applies.
    pub grace_seconds: Option<i64>,
    /// Makes the resourceVersion a precondition too.
    pub only_if_unchanged: bool,
}

/// One reconcile's access to one kind on the API server.
///
/// A write that finds its object changed, taken or gone returns an error that is no [failure](Error::is_failure).
/// Passed up, it has the key run again as soon as the cache shows why.
pub struct Api<'a, K> {
    pub(super) session: &'a Session,
    pub(super) kind: &'a Kind,
    pub(super) table: Option<Arc<Table>>,
    priority: Option<Priority>,
    dry_run: bool,
    object: PhantomData<fn() -> K>,
}

/// An object's JSON: `fields` holds everything beside the type and the metadata, such as `{"spec": ...}`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Body<'a, F> {
    api_version: Text,
    kind: &'a str,
    metadata: &'a Meta,
    #[serde(flatten)]
    fields: &'a F,
}

impl<'a, K: Decode> Api<'a, K> {
    pub(crate) fn new(session: &'a Session, kind: &'a Kind, table: Option<Arc<Table>>) -> Self {
        Self { session, kind, table, priority: None, dry_run: false, object: PhantomData }
    }

    /// Overrides the priority of writes. By default a pod's creation is urgent, and a status waits for other writes.
    pub fn with_priority(self, priority: Priority) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// Has updates and patches go through admission, and reach neither storage nor the cache.
    pub(crate) fn dry_run(self) -> Self {
        Self { dry_run: true, table: None, ..self }
    }

    /// Reads an object as it is now, past the cache.
    pub async fn get(&self, key: &ObjectKey) -> Result<Option<K>> {
        match self.find(key).await {
            Err(error) if error.code() == Some(404) => Ok(None),
            found => found,
        }
    }

    /// Lists objects as they are now, past the cache and whatever their slot labels.
    pub async fn list(&self, query: &Query) -> Result<Vec<K>> {
        Ok(self.list_with_version(query).await?.0)
    }

    /// Like [`Api::list`], with the version as of which the list is complete.
    pub async fn list_with_version(&self, query: &Query) -> Result<(Vec<K>, Version)> {
        let mut objects = Vec::new();
        let request = Request::list(self.kind, query, K::WIRE, Freshness::Consistent);
        let version = self.session.list(&query.namespace, &request, |item| objects.push(K::decode(&item))).await?;
        Ok((objects.into_iter().collect::<Result<_, _>>()?, version))
    }

    /// Sends a review, such as a SubjectAccessReview, which the server answers and does not store.
    pub async fn submit(&self, fields: &(impl Serialize + Sync)) -> Result<K> {
        let meta = Meta::default();
        let request = self.request(Method::POST, &meta, "").body(JSON, &self.body(&meta, fields))?;
        let mut write = self.session.begin()?;
        let reply = self.session.send(&mut write, &request, self.priority(Priority::Normal), &meta.namespace).await;
        write.in_doubt = false;
        Ok(K::decode(&reply?)?)
    }

    /// Replaces an object. `fields` must hold all of it beside its metadata, or the rest is lost: use
    /// [`Opaque`](crate::Opaque) for what is not ours, or patch.
    pub async fn update(&self, meta: &Meta, fields: &(impl Serialize + Sync)) -> Result<Arc<K>> {
        self.update_subresource(meta, "", fields).await
    }

    /// Replaces an object's status. `meta` is written too, where the kind allows that.
    pub async fn update_status(&self, meta: &Meta, status: &(impl Serialize + Sync)) -> Result<Arc<K>> {
        #[derive(Serialize)]
        struct Fields<S> {
            status: S,
        }
        self.update_subresource(meta, "status", &Fields { status }).await
    }

    /// Replaces a subresource that takes and returns the object itself, such as a Namespace's `finalize`.
    pub async fn update_subresource(
        &self,
        meta: &Meta,
        subresource: &str,
        fields: &(impl Serialize + Sync),
    ) -> Result<Arc<K>> {
        const { assert!(matches!(K::WIRE, Wire::Json), "a slim kind has lost annotations, and can only be patched") };
        let request = self.request(Method::PUT, meta, subresource).body(JSON, &self.body(meta, fields))?;
        self.modify(meta, subresource, &request).await
    }

    /// Patches an object.
    pub async fn patch(&self, meta: &Meta, patch: Patch) -> Result<Arc<K>> {
        self.patch_subresource(meta, "", patch).await
    }

    /// Patches an object's status. Most of stock's roles do not allow it.
    pub async fn patch_status(&self, meta: &Meta, patch: Patch) -> Result<Arc<K>> {
        self.patch_subresource(meta, "status", patch).await
    }

    /// Replaces an object's owner references, and its slot label with the one that they call for.
    pub async fn set_owners(&self, meta: &Meta, owner_references: Vec<OwnerReference>) -> Result<Arc<K>> {
        self.set_owners_and_finalizers(meta, owner_references, &meta.finalizers).await
    }

    /// Like [`Api::set_owners`], for an owner whose dependents bear a finalizer for just as long as they are its own.
    pub async fn set_owners_and_finalizers(
        &self,
        meta: &Meta,
        owner_references: Vec<OwnerReference>,
        finalizers: &[Text],
    ) -> Result<Arc<K>> {
        let mut patch = json!({"metadata": {"ownerReferences": owner_references}});
        if finalizers != meta.finalizers {
            patch["metadata"]["finalizers"] = json!(finalizers);
        }
        let slot_label = self.table.as_ref().and_then(|table| table.source.slot_label.as_ref());
        if let Some(label) = slot_label.filter(|label| meta.slot_labels.contains(label)) {
            let location =
                Meta { owner_references, ..meta.clone() }.locate(self.kind, &self.session.writer.authority.layout());
            patch["metadata"]["labels"] = json!({label.as_str(): location.label().map(|slot| slot.to_string())});
        }
        self.patch(meta, Patch::Merge(patch)).await
    }

    /// Removes one finalizer, which deletes a terminating object that has no other.
    pub async fn remove_finalizer(&self, meta: &Meta, finalizer: &str) -> Result<Arc<K>> {
        let mut remaining = meta.clone();
        remaining.finalizers.retain(|candidate| candidate != finalizer);
        let _removal =
            self.table.as_ref().filter(|_| self.kind.is_gone(&remaining)).map(|table| table.expect_removal(meta));
        self.patch(meta, Patch::Merge(json!({"metadata": {"finalizers": remaining.finalizers}}))).await
    }

    /// Deletes an object. One that is gone already is no error.
    pub async fn delete(&self, meta: &Meta, how: Deletion) -> Result {
        let options = json!({
            "propagationPolicy": how.propagation,
            "gracePeriodSeconds": how.grace_seconds,
            "preconditions": {"uid": meta.uid, "resourceVersion": meta.resource_version.known().filter(|_| how.only_if_unchanged)},
        });
        let request = self.request(Method::DELETE, meta, "").body(JSON, &options)?;
        let mut write = self.session.begin()?;
        let _removal = self.table.as_ref().map(|table| table.expect_removal(meta));
        let reply = self.session.send(&mut write, &request, self.priority(Priority::Normal), &meta.namespace).await;
        // Until the cache shows whether this pod went, its controller could delete another in its place.
        let is_in_doubt = reply.as_ref().is_err_and(|error| write.in_doubt && !error.is_not_found());
        if let Some(pods) = self.table.as_ref().filter(|_| is_in_doubt && self.kind.class() == Class::Pod) {
            pods.step(Input::InDoubt(&meta.namespace));
        }
        match (reply, &self.table) {
            (Err(error), _) if !error.is_not_found() => return Err(self.explain(error, meta, "")),
            (_, None) => {}
            (Ok(payload), Some(table)) if !payload.is_status() => table.record((table.source.decode)(&payload)?, true),
            (_, Some(table)) => table.step(Input::Removed(meta)),
        }
        Ok(())
    }

    /// Deletes every object that `query` matches, in the background. Caches learn of it from their watches.
    pub async fn delete_collection(&self, query: &Query) -> Result {
        let options = json!({"propagationPolicy": Propagation::Background});
        let request =
            Request::collection(Method::DELETE, self.kind, query, Wire::Metadata.accept_list()).body(JSON, &options)?;
        let mut write = self.session.begin()?;
        self.session.send(&mut write, &request, self.priority(Priority::Normal), &query.namespace).await.map(drop)
    }

    async fn patch_subresource(&self, meta: &Meta, subresource: &str, patch: Patch) -> Result<Arc<K>> {
        let mut request = self.request(Method::PATCH, meta, subresource);
        let (content_type, mut patch) = match patch {
            Patch::Merge(patch) => ("application/merge-patch+json", patch),
            Patch::Strategic(patch) => ("application/strategic-merge-patch+json", patch),
            Patch::Apply { manager, fields } => {
                request = request.query("fieldManager", manager).query("force", true);
                let name = Meta { name: meta.name.clone(), ..Meta::default() };
                ("application/apply-patch+yaml", serde_json::to_value(self.body(&name, &fields))?)
            }
        };
        let metadata =
            patch.as_object_mut().and_then(|patch| patch.entry("metadata").or_insert(json!({})).as_object_mut());
        let metadata = metadata.ok_or_else(|| Error::failed("a patch and its metadata must be JSON objects"))?;
        // The server compares the version first, so a namesake is a conflict too.
        if let Some(version) = meta.resource_version.known() {
            metadata.insert("resourceVersion".to_owned(), json!(version));
            metadata.insert("uid".to_owned(), json!(meta.uid));
        }
        self.modify(meta, subresource, &request.body(content_type, &patch)?).await
    }

    async fn modify(&self, meta: &Meta, subresource: &str, request: &Request) -> Result<Arc<K>> {
        let priority = self.priority(if subresource == "status" { Priority::Status } else { Priority::Normal });
        let mut write = self.session.begin()?;
        match self.session.send(&mut write, request, priority, &meta.namespace).await {
            Ok(payload) => self.take_in(&payload),
            Err(error) => {
                // With the version gone by, an earlier attempt can no longer land.
                write.in_doubt &= !matches!(error.code(), Some(404 | 409));
                Err(self.explain(error, meta, subresource))
            }
        }
    }

    /// Puts the object in a reply into the cache, and returns it.
    pub(super) fn take_in(&self, payload: &Payload) -> Result<Arc<K>> {
        if let Some(table) = &self.table {
            let object = (table.source.decode)(payload)?;
            table.record(object.clone(), false);
            if let Some(object) = downcast(object) {
                return Ok(object);
            }
        }
        Ok(Arc::new(K::decode(payload)?))
    }

    /// Turns the errors that only mean that the cache is behind into a wait for it.
    fn explain(&self, error: Error, meta: &Meta, subresource: &str) -> Error {
        let blames_namespace = self.kind.namespaced && error.status().is_some_and(|it| &*it.resource == "namespaces");
        match (error.code(), &self.table) {
            // Admission says so of each update in a namespace whose finalizer was forced off. The object is still there.
            (Some(404), _) if blames_namespace => error,
            // For a subresource, it may be that which does not exist.
            (Some(404), Some(table)) if subresource.is_empty() => {
                table.step(Input::Removed(meta));
                error.with_remedy(Remedy::CatchUp(None))
            }
            (Some(404 | 409), _) => self.behind(error, meta.key(), Some(meta.resource_version)),
            _ => error,
        }
    }

    pub(super) fn behind(&self, error: Error, key: ObjectKey, seen: Option<Version>) -> Error {
        error.with_remedy(Remedy::CatchUp(self.table.as_ref().map(|table| table.moved_past(key, seen))))
    }

    /// The form that the cache needs replies in. [`Metadata`](crate::kinds::Metadata) can be read from any.
    pub(super) fn wire(&self) -> Wire {
        self.table.as_ref().map_or(K::WIRE, |table| table.source.wire)
    }

    pub(super) fn priority(&self, default: Priority) -> Priority {
        self.priority.unwrap_or(default)
    }

    pub(super) fn body<'b, F>(&'b self, metadata: &'b Meta, fields: &'b F) -> Body<'b, F> {
        Body { api_version: self.kind.api_version(), kind: &self.kind.name, metadata, fields }
    }

    fn request(&self, method: Method, meta: &Meta, subresource: &str) -> Request {
        Request::new(method, self.kind.path(&meta.namespace, &meta.name, subresource), self.wire().accept())
            .query_if("dryRun", self.dry_run.then_some("All"))
    }
}
