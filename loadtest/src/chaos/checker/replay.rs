//! Replays the objects' history, and asks every rule about each write.

use std::collections::HashMap;

use jiff::Timestamp;
use shoal_sharding::Class;

use super::attachments::{self, ATTACHMENT, Attachments};
use super::claims;
use super::garbage::{self, Garbage};
use super::object::{Key, Object, Objects};
use super::workloads::Workloads;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Verb {
    Create,
    /// The start of a graceful deletion, or a removal without one.
    Delete,
}

/// What a write did.
pub enum Effect {
    Created { authors: Authors, surplus: Option<String> },
    Deleted { authors: Authors, objections: Objections },
    Updated { misbound: Option<String> },
}

/// What decides the shards that may create or delete an object.
pub struct Authors {
    /// Its own, or for an attachment that of its volume's claim.
    pub namespace: String,
    /// The workloads whose slots may too, if the namespace is split.
    pub workloads: Vec<(Class, String)>,
    pub is_attachment: bool,
}

/// Why an object should not have been deleted, unless by a user.
#[derive(Default)]
pub struct Objections {
    pub to_any: Option<String>,
    pub to_the_collector: Option<String>,
}

#[derive(Default)]
pub struct Replay {
    pub objects: Objects,
    workloads: Workloads,
    attachments: Attachments,
    garbage: Garbage,
    /// The namespace that each volume was last bound in.
    volume_namespaces: HashMap<String, String>,
}

impl Replay {
    /// Takes in an object's next version, or its removal.
    pub fn apply(&mut self, key: &Key, new: Option<Object>, now: Timestamp) -> Option<Effect> {
        let old = self.objects.replace(key, new.clone());
        let object = new.as_ref().or(old.as_ref())?;
        self.workloads.see(object, new.is_none());
        self.garbage.see(object, new.is_none(), &self.objects, now);
        self.attachments.see(object, now);
        if !object.spec.claim_ref.namespace.is_empty() {
            self.volume_namespaces.insert(key.name.clone(), object.spec.claim_ref.namespace.clone());
        }
        let effect = match &old {
            None => Effect::Created { authors: self.authors(key, object), surplus: self.surplus(object) },
            Some(old) if !old.is_leaving() && new.as_ref().is_none_or(Object::is_leaving) => {
                Effect::Deleted { authors: self.authors(key, object), objections: self.objections(old, now) }
            }
            Some(old) => Effect::Updated { misbound: claims::misbound(old, object, &self.objects) },
        };
        if new.is_none() {
            self.attachments.forget(object);
        }
        Some(effect)
    }

    fn surplus(&self, created: &Object) -> Option<String> {
        match created.kind.as_str() {
            claims::CLAIM => claims::surplus(created, &self.objects, &self.workloads),
            ATTACHMENT => attachments::surplus(created, &self.objects),
            _ => self.workloads.surplus(created, &self.objects),
        }
    }

    fn objections(&self, deleted: &Object, now: Timestamp) -> Objections {
        let of_its_kind = match deleted.kind.as_str() {
            claims::CLAIM => claims::needless(deleted, &self.objects, &self.workloads),
            ATTACHMENT => self.attachments.needless(deleted, &self.objects, now),
            _ => self.workloads.needless(deleted, &self.objects),
        };
        Objections {
            to_any: of_its_kind.or_else(|| self.garbage.needless(deleted)),
            to_the_collector: garbage::live_owner(deleted, &self.objects),
        }
    }

    fn authors(&self, key: &Key, object: &Object) -> Authors {
        let class = |api_version: &str, kind| Class::of(api_version.split_once('/').unwrap_or_default().0, kind);
        let owners = object.metadata.owner_references.iter().map(|it| (class(&it.api_version, &it.kind), &it.name));
        let selves = [Some(object), claims::set_of(object, &self.objects)].into_iter().flatten();
        let selves = selves.map(|it| (class(&it.api_version, &it.kind), &it.metadata.name));
        let workloads =
            owners.chain(selves).filter(|(class, _)| matches!(class, Class::ReplicaSet | Class::Job | Class::Workload));
        let claimed_in = self.volume_namespaces.get(&object.spec.source.persistent_volume_name);
        Authors {
            namespace: claimed_in.unwrap_or(&key.namespace).clone(),
            workloads: workloads.map(|(class, name)| (class, name.clone())).collect(),
            is_attachment: object.kind == ATTACHMENT,
        }
    }
}
