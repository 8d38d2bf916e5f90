//! How a Rust type stands for a kind: how it is decoded, and how it is watched.

use serde::de::DeserializeOwned;

use crate::{
    Kind, Object,
    wire::{DecodeError, Payload, Wire},
};

/// An object that can be read off the wire. Every [`Object`] that serde can deserialise is one, and comes as JSON.
pub trait Decode: Object + Sized {
    /// The form to ask the server for.
    const WIRE: Wire;

    /// Decodes one object.
    fn decode(payload: &Payload) -> Result<Self, DecodeError>;
}

impl<T: Object + DeserializeOwned> Decode for T {
    const WIRE: Wire = Wire::Json;

    fn decode(payload: &Payload) -> Result<Self, DecodeError> {
        payload.json()
    }
}

/// A Rust type that stands for one kind. It needs only the fields that controllers read.
pub trait Resource: Decode {
    /// The kind.
    const KIND: &'static Kind;

    /// Older versions of an [optional](Self::OPTIONAL) kind that this type reads and writes too, newest first. Its cache
    /// and its writes use the newest that the server has at each list. `Cache::kind` says which.
    const OLDER_VERSIONS: &'static [&'static str] = &[];

    /// Whether objects of this kind get the slot label as controllers create them, and are watched by it. It is for
    /// the kinds that workloads make, which spread over all slots in a split namespace.
    const LABELLED: bool = false;

    /// Whether only the home slot's controllers read this kind. Other workers then drop it in a split namespace too.
    const HOME_ONLY: bool = false;

    /// Whether the owners of slots write this cluster-scoped kind. A worker that gains slots then lists it again, so as
    /// to see their last owner's writes.
    const WRITTEN_BY_SLOTS: bool = false;

    /// Narrows the cache to the objects that match this field selector.
    const FIELD_SELECTOR: Option<&'static str> = None;

    /// Whether the server may lack this kind, as it does an alpha one by default. The cache is then empty, and holds
    /// up no shard.
    const OPTIONAL: bool = false;
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use crate::{Kind, Meta, Object, Pod, Resource, Term};

    #[derive(Deserialize, Object, Resource)]
    #[resource(kind = Pod::KIND)]
    struct Plain {
        metadata: Meta,
    }

    #[derive(Deserialize, Object, Resource)]
    #[resource(cluster_scoped("example.com", "v2", "Fancy", "fancies"), older_versions = &["v1"])]
    #[resource(field_selector = "a=b", labelled, home_only, written_by_slots, optional)]
    #[object(index = Self::terms)]
    struct Fancy {
        meta: Meta,
    }

    impl Fancy {
        fn terms(&self, terms: &mut Vec<Term>) {
            terms.push(Term::new("name", &[&self.meta.name]));
        }
    }

    #[test]
    fn each_option_sets_its_constant_and_the_rest_keep_their_defaults() {
        fn options<R: Resource>() -> (&'static [&'static str], Option<&'static str>, [bool; 4]) {
            (R::OLDER_VERSIONS, R::FIELD_SELECTOR, [R::LABELLED, R::HOME_ONLY, R::WRITTEN_BY_SLOTS, R::OPTIONAL])
        }
        assert_eq!(Plain::KIND, &Kind::namespaced("", "v1", "Pod", "pods"));
        assert_eq!(options::<Plain>(), (&[][..], None, [false; 4]));
        assert_eq!(options::<Pod>().2, [true, false, false, false]);
        assert_eq!(Fancy::KIND, &Kind::cluster_scoped("example.com", "v2", "Fancy", "fancies"));
        assert_eq!(options::<Fancy>(), (&["v1"][..], Some("a=b"), [true; 4]));
    }

    #[test]
    fn a_derived_object_has_its_metadata_and_only_the_terms_that_it_names() {
        let (meta, mut terms) = (Meta { name: "web".into(), ..Meta::default() }, Vec::new());
        let objects: [&dyn Object; 2] = [&Plain { metadata: meta.clone() }, &Fancy { meta: meta.clone() }];
        for object in objects {
            assert_eq!(object.meta(), &meta);
            object.index(&mut terms);
        }
        assert_eq!(terms, [Term::new("name", &["web"])]);
    }
}
