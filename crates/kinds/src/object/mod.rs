//! What is known of any object: its kind and its metadata.

mod condition;
mod facts;
mod kind;
mod meta;
mod opaque;
mod selector;
mod term;
mod text_map;
pub mod time;

use std::{any::Any, sync::Arc};

pub use condition::{Condition, Truth};
pub use kind::Kind;
pub use meta::{Meta, ObjectKey, OwnerReference, Uid, Version};
pub use opaque::Opaque;
pub use selector::{InvalidSelector, Selector};
pub use term::Term;
pub use text_map::TextMap;

/// An immutable string that is cheap to clone, and needs no allocation when it is short.
pub type Text = smol_str::SmolStr;

/// Something that a cache can hold.
pub trait Object: Any + Send + Sync {
    /// The object's metadata.
    fn meta(&self) -> &Meta;

    /// Adds the terms under which `Cache::indexed` finds the object. Labels and owners are
    /// always indexed.
    fn index(&self, _terms: &mut Vec<Term>) {}
}

/// The object as a `K`, if it is one.
pub fn downcast<K: Object>(object: Arc<dyn Object>) -> Option<Arc<K>> {
    let object: Arc<dyn Any + Send + Sync> = object;
    object.downcast().ok()
}
