//! Creations and updates, with their checks in the order of upstream's `registry.Store`.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::{
    Object, Status, Verb, defaults,
    fence::{Attributes, Policy},
    kinds::POLICIES,
    object::{items, key, text, time},
    patch,
    request::Request,
    status::Result,
    store::Store,
};

pub(crate) const MERGE_PATCH: &str = "application/merge-patch+json";
const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";
const APPLY_PATCH: &str = "application/apply-patch+yaml";

/// The metadata that no client can set.
const SYSTEM_FIELDS: [&str; 6] =
    ["uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"];

/// One request that writes.
pub(crate) struct Write<'a> {
    pub store: &'a mut Store,
    pub request: &'a Request,
    pub verb: Verb,
    pub dry_run: bool,
}

/// What a write did, which decides the form of its reply.
pub(crate) enum Outcome {
    Created(Arc<Object>),
    Updated(Arc<Object>),
    Removed(Arc<Object>),
    Bound(Arc<Object>),
}

impl Write<'_> {
    /// Carries out a write of one object.
    pub fn run(&mut self, body: Value) -> Result<Outcome> {
        let Request { name, subresource, .. } = self.request;
        match (self.verb, name.is_empty(), *subresource) {
            (Verb::Create, true, None) => self.create(body),
            (Verb::Create, false, Some("binding")) => self.bind(&body),
            (_, _, Some("binding")) => Err(Status::method_not_allowed()),
            (Verb::Update, false, _) => self.update(body),
            (Verb::Patch, false, _) => self.patch(body),
            (Verb::Delete, false, None) => self.delete(&body),
            _ => Err(Status::method_not_allowed()),
        }
    }

    fn create(&mut self, mut object: Value) -> Result<Outcome> {
        let Request { kind, namespace, .. } = self.request;
        self.normalize(&mut object)?;
        let meta = &mut object["metadata"];
        if text(&meta["name"]).is_empty() && meta["generateName"].is_string() {
            meta["name"] = generate_name(text(&meta["generateName"])).into();
        }
        let name = text(&meta["name"]).to_owned();
        self.admit_to_namespace(&name)?;

        // An apply that creates drops the version, which was only its precondition.
        let has_version = self.verb == Verb::Create && !text(&meta["resourceVersion"]).is_empty();
        copy(meta, &Value::Null, &SYSTEM_FIELDS);
        meta["uid"] = generate_uid().into();
        meta["creationTimestamp"] = time(shoal_seams::now().as_second());
        if !kind.generation.is_empty() {
            meta["generation"] = 1.into();
        }
        defaults::initialize(kind, &mut object, self.store.revision);
        defaults::apply(kind, &mut object);
        self.validate(&object)?;
        self.admit("CREATE", &name)?;
        if has_version {
            return Err(Status::new(500, "", "resourceVersion should not be set on objects to be created"));
        }
        if self.store.table(kind.resource).objects.contains_key(&key(namespace, &name)) {
            return Err(Status::new(409, "AlreadyExists", format_args!("{kind} {name:?} already exists")));
        }
        Ok(Outcome::Created(self.put(None, object)))
    }

    fn update(&mut self, object: Value) -> Result<Outcome> {
        let (stored, uid) = (self.stored()?, text(&object["metadata"]["uid"]));
        if !uid.is_empty() && uid != stored.uid() {
            return Err(self.conflict(format_args!("Precondition failed: UID in precondition: {uid}")));
        }
        self.replace(&stored, object)
    }

    fn patch(&mut self, patch: Value) -> Result<Outcome> {
        let content_type = self.request.content_type.as_str();
        let stored = match self.stored() {
            Err(_) if content_type == APPLY_PATCH && self.request.subresource.is_none() => return self.create(patch),
            stored => stored?,
        };
        let mut object = stored.to_json();
        match content_type {
            MERGE_PATCH => json_patch::merge(&mut object, &patch),
            // With no managed fields, an apply neither removes a field nor conflicts over one.
            STRATEGIC_PATCH | APPLY_PATCH => patch::strategic(&mut object, &patch)?,
            other => return Err(Status::not_modelled(format_args!("a patch of type {other:?}"))),
        }
        self.replace(&stored, object)
    }

    fn bind(&mut self, binding: &Value) -> Result<Outcome> {
        let stored = self.stored()?;
        if stored.is_terminating() || !text(&stored["spec"]["nodeName"]).is_empty() {
            return Err(self.conflict("the pod is being deleted, or is already assigned to a node"));
        }
        let (mut pod, now) = (stored.to_json(), time(shoal_seams::now().as_second()));
        let scheduled = json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": now});
        let change = json!({"spec": {"nodeName": binding["target"]["name"]}, "status": {"conditions": [scheduled]}});
        patch::strategic(&mut pod, &change)?;
        Ok(Outcome::Bound(self.put(Some(&stored), pod)))
    }

    fn replace(&mut self, stored: &Arc<Object>, mut object: Value) -> Result<Outcome> {
        let Request { kind, name, subresource, .. } = self.request;
        self.normalize(&mut object)?;
        if kind.namespaced
            && !self.store.table("namespaces").objects.contains_key(&key("", self.request.namespace.as_str()))
        {
            return Err(Status::not_found("namespaces", &self.request.namespace));
        }
        let (meta, old) = (&object["metadata"], &stored["metadata"]);
        let differs = |field| !text(&meta[field]).is_empty() && meta[field] != old[field];
        if differs("resourceVersion") {
            let why = "the object has been modified; please apply your changes to the latest version and try again";
            return Err(self.conflict(why));
        }
        if differs("uid") {
            return Err(Status::invalid(kind, name, "metadata.uid: field is immutable"));
        }
        if stored.is_terminating()
            && items(&meta["finalizers"]).iter().any(|it| !items(&old["finalizers"]).contains(it))
        {
            return Err(Status::invalid(kind, name, "no new finalizers can be added if the object is being deleted"));
        }

        self.keep_what_is_read_only(&mut object, stored);
        defaults::apply(kind, &mut object);
        if subresource.is_none() && kind.generation.iter().any(|part| object.pointer(part) != stored.pointer(part)) {
            raise_generation(&mut object["metadata"]);
        }
        self.validate(&object)?;
        self.admit("UPDATE", name)?;
        if self.is_finalized(&object) {
            // The update itself is never stored: watches see the object go with its last finalizer still on it.
            self.remove(stored);
            return Ok(Outcome::Updated(Arc::new(Object::new(kind, object, stored.version()))));
        }
        Ok(Outcome::Updated(self.put(Some(stored), object)))
    }

    /// Undoes the changes that this subresource, or the object's own path, does not take.
    fn keep_what_is_read_only(&self, object: &mut Value, stored: &Value) {
        let Request { kind, subresource, .. } = self.request;
        let (parts, metadata): (&[_], &[_]) = match (kind.resource, *subresource) {
            ("deployments", Some("status")) => (&["spec"], &["labels"]),
            ("pods", Some("status")) => (&["spec"], &["ownerReferences"]),
            (_, Some("status")) => (&["spec"], &[]),
            ("namespaces", None) => (&["spec", "status"], &[]),
            _ if kind.has_status() => (&["status"], &[]),
            _ => (&[], &[]),
        };
        copy(object, stored, parts);
        copy(&mut object["metadata"], &stored["metadata"], metadata);
        copy(&mut object["metadata"], &stored["metadata"], &SYSTEM_FIELDS);
    }

    /// Makes sure that the body is the object that the path names.
    fn normalize(&self, object: &mut Value) -> Result<()> {
        let Request { kind, namespace, name, .. } = self.request;
        defaults::prune(object);
        let is_object = |part| object.get(part).is_none_or(Value::is_object);
        if !object.is_object() || !["metadata", "spec", "status"].into_iter().all(is_object) {
            return Err(Status::bad_request(format_args!("the body is no {}", kind.name)));
        }
        let meta = &mut object["metadata"];
        if !name.is_empty() && meta["name"] != **name {
            return Err(Status::bad_request("the name of the object does not match the name on the URL"));
        }
        if kind.namespaced {
            if !["", namespace].contains(&text(&meta["namespace"])) {
                return Err(Status::bad_request("the namespace of the object does not match the one on the URL"));
            }
            meta["namespace"] = namespace.as_str().into();
        } else {
            copy(meta, &Value::Null, &["namespace"]);
        }
        object["apiVersion"] = kind.api_version().into();
        object["kind"] = kind.name.into();
        Ok(())
    }

    fn validate(&self, object: &Value) -> Result<()> {
        let (kind, meta) = (self.request.kind, &object["metadata"]);
        let name = text(&meta["name"]);
        if name.is_empty() || name.contains(['/', '%']) {
            return Err(Status::invalid(kind, name, "metadata.name: a valid name or generateName is required"));
        }
        if items(&meta["ownerReferences"]).iter().filter(|owner| owner["controller"] == true).count() > 1 {
            return Err(Status::invalid(kind, name, "only one reference can have Controller set to true"));
        }
        if kind.resource == POLICIES && Policy::parse(object).is_none() {
            return Err(Status::not_modelled("a policy that is not shoal's fence"));
        }
        Ok(())
    }

    /// The `NamespaceLifecycle` admission plugin.
    fn admit_to_namespace(&mut self, name: &str) -> Result<()> {
        let Request { kind, namespace, .. } = self.request;
        match self.store.table("namespaces").objects.get(&key("", namespace)) {
            None if kind.namespaced => Err(Status::not_found("namespaces", namespace)),
            Some(found) if found.is_terminating() => {
                let why =
                    format!("unable to create new content in namespace {namespace} because it is being terminated");
                Err(Status::forbidden(kind, name, why).caused_by("NamespaceTerminating"))
            }
            _ => Ok(()),
        }
    }

    pub fn admit(&mut self, operation: &'static str, name: &str) -> Result<()> {
        self.store.fences.admit(&Attributes { request: self.request, operation, name, dry_run: self.dry_run })
    }

    pub fn stored(&mut self) -> Result<Arc<Object>> {
        let Request { kind, name, .. } = self.request;
        let stored = self.store.table(kind.resource).objects.get(&self.request.key());
        stored.cloned().ok_or_else(|| Status::not_found(kind, name))
    }

    /// Stores `object`, unless that would change nothing.
    pub fn put(&mut self, stored: Option<&Arc<Object>>, object: Value) -> Arc<Object> {
        if let Some(unchanged) = stored.filter(|stored| object == ****stored) {
            return unchanged.clone();
        }
        if self.dry_run {
            return Arc::new(Object::new(self.request.kind, object, stored.map_or(0, |stored| stored.version())));
        }
        let object = Arc::new(Object::new(self.request.kind, object, self.store.revision + 1));
        self.store.commit(self.request, self.verb, stored.cloned(), Some(object.clone()));
        object
    }

    /// Takes `stored` out of etcd, and returns it with the version of its removal.
    pub fn remove(&mut self, stored: &Arc<Object>) -> Arc<Object> {
        if self.dry_run {
            return stored.clone();
        }
        self.store.commit(self.request, self.verb, Some(stored.clone()), None).departed().unwrap_or(stored).clone()
    }

    fn conflict(&self, why: impl std::fmt::Display) -> Status {
        Status::conflict(self.request.kind, &self.request.name, why)
    }
}

pub(crate) fn raise_generation(meta: &mut Value) {
    if let Some(generation) = meta["generation"].as_i64() {
        meta["generation"] = (generation + 1).into();
    }
}

/// Makes these fields of `target` as they are in `source`, present or not.
pub(crate) fn copy(target: &mut Value, source: &Value, fields: &[&str]) {
    let Value::Object(target) = target else { return };
    for &field in fields {
        match source.get(field) {
            Some(value) if target.get(field) == Some(value) => None,
            Some(value) => target.insert(field.to_owned(), value.clone()),
            None => target.remove(field),
        };
    }
}

fn generate_name(prefix: &str) -> String {
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let mut rng = shoal_seams::rng();
    let suffix = std::iter::repeat_with(|| char::from(ALPHABET[rng.usize(..ALPHABET.len())]));
    prefix.chars().take(58).chain(suffix.take(5)).collect()
}

fn generate_uid() -> String {
    let hex = format!("{:032x}", shoal_seams::rng().u128(..));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
