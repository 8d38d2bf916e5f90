//! What a controller remembers of an object between reconciles, for as long as it has been the only one to act on it.

use std::sync::Arc;

use parking_lot::Mutex;

use shoal_seams::HashMap;

use super::Context;
use crate::{Meta, ObjectKey, Uid, authority::Grant};

/// A note about each object. A note is lost when the object is replaced, or its shard leaves this worker for however
/// short a time, so a controller must be safe without it.
#[derive(educe::Educe)]
#[educe(Default(bound(false)))]
pub struct Memory<T>(Mutex<HashMap<ObjectKey, Note<T>>>);

struct Note<T> {
    uid: Uid,
    grant: Grant,
    content: Arc<T>,
}

impl<T> Memory<T> {
    /// The note about an object.
    pub fn recall(&self, about: &Meta) -> Option<Arc<T>> {
        let notes = self.0.lock();
        let note = notes.get(&about.key()).filter(|note| note.uid == about.uid && note.grant.stands())?;
        Some(note.content.clone())
    }

    /// Replaces the note about an object.
    pub fn keep(&self, cx: &Context, about: &Meta, content: T) {
        let mut notes = self.0.lock();
        if notes.len() == notes.capacity() {
            notes.retain(|_, note| note.grant.stands());
            // Room for as many again, so that sweeps stay rare.
            let kept = notes.len();
            notes.reserve(kept);
        }
        notes.insert(about.key(), Note { uid: about.uid.clone(), grant: cx.grant.clone(), content: Arc::new(content) });
    }

    /// Shows `visit` every note that is not lost. Notes cannot be kept meanwhile, so it must be quick.
    pub fn for_each(&self, mut visit: impl FnMut(&ObjectKey, &T)) {
        self.0.lock().iter().filter(|(_, note)| note.grant.stands()).for_each(|(key, note)| visit(key, &note.content));
    }

    /// Drops the note about an object that is gone.
    pub fn forget(&self, key: &ObjectKey) {
        self.0.lock().remove(key);
    }
}
