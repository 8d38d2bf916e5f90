//! What a cache is of, and what its controllers need of it.

use std::{
    any::TypeId,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use shoal_kinds::{Decode, DecodeError, Kind, Meta, Metadata, Payload, Resource, Text, Wire};
use shoal_sharding::{Layout, ShardSet, Slot};

use crate::Stored;

/// What a cache holds, and in which form.
pub struct Source {
    /// In its newest version. Requests use the one that is [served](Self::served).
    pub kind: Arc<Kind>,
    /// The versions to try if the server lacks that one, newest first.
    pub older_versions: Vec<Arc<Kind>>,
    /// How many versions back the last list had to go.
    pub(crate) served: AtomicUsize,
    /// The form to ask for.
    pub wire: Wire,
    /// Reads that form.
    pub decode: fn(&Payload) -> Result<Stored, DecodeError>,
    /// What `decode` makes.
    pub rust_type: TypeId,
    /// What narrows every request.
    pub field_selector: Option<&'static str>,
    /// Whether the server may lack the kind.
    pub optional: bool,
    /// The slot label, if this kind is created with it, and filtered by it.
    pub slot_label: Option<Text>,
    /// Whether only the home slot's controllers read this kind.
    pub(crate) home_only: bool,
    /// Whether a slot's last owner may have written objects of this kind.
    pub(crate) written_by_slots: bool,
}

impl Source {
    /// For a kind that a Rust type stands for.
    pub fn typed<K: Resource>(slot_label: Option<&Text>) -> Self {
        let in_version = |version: &&str| Arc::new(Kind { version: (*version).into(), ..K::KIND.clone() });
        Self {
            older_versions: K::OLDER_VERSIONS.iter().map(in_version).collect(),
            field_selector: K::FIELD_SELECTOR,
            optional: K::OPTIONAL,
            slot_label: slot_label.filter(|_| K::LABELLED).cloned(),
            home_only: K::HOME_ONLY,
            written_by_slots: K::KIND.namespaced || K::WRITTEN_BY_SLOTS,
            ..Self::of::<K>(K::KIND.clone())
        }
    }

    /// For a kind that is known only at run time, and that any slot may write.
    pub fn late<K: Decode>(kind: Kind) -> Self {
        Self { written_by_slots: true, ..Self::of::<K>(kind) }
    }

    /// For any kind, of which only the metadata is kept.
    pub fn metadata(kind: Kind) -> Self {
        Self::of::<Metadata>(kind)
    }

    fn of<K: Decode>(kind: Kind) -> Self {
        Self {
            written_by_slots: kind.namespaced,
            kind: Arc::new(kind),
            older_versions: Vec::new(),
            served: AtomicUsize::new(0),
            wire: K::WIRE,
            decode: |payload| Ok(Arc::new(K::decode(payload)?)),
            rust_type: TypeId::of::<K>(),
            field_selector: None,
            optional: false,
            slot_label: None,
            home_only: false,
        }
    }

    /// The kind in the version that the server was last found to have.
    pub fn served(&self) -> &Arc<Kind> {
        self.served
            .load(Ordering::Relaxed)
            .checked_sub(1)
            .and_then(|at| self.older_versions.get(at))
            .unwrap_or(&self.kind)
    }

    /// Notes how many versions back a list had to go.
    pub fn set_served(&self, version: usize) {
        self.served.store(version, Ordering::Relaxed);
    }

    /// Names the cache in a handoff report.
    pub fn id(&self) -> String {
        match self.field_selector {
            Some(selector) => format!("{}?{selector}", self.kind),
            None => self.kind.to_string(),
        }
    }

    /// Whether a worker is sent only some of these objects in a split namespace, even if it holds the home slot.
    pub fn is_spread(&self) -> bool {
        self.slot_label.is_some()
    }

    /// The slot that an object's label claims for it.
    pub(crate) fn claimed_slot(&self, meta: &Meta) -> Option<Slot> {
        Slot::from_label(meta.slot_labels.get(self.slot_label.as_ref()?)?)
    }

    /// Whether an object's label hides it from a slot that must see it.
    pub fn is_stray(&self, meta: &Meta, layout: &Layout) -> bool {
        self.claimed_slot(meta).is_some_and(|claimed| meta.locate(&self.kind, layout).label() != Some(claimed))
    }
}

/// What the controllers that use a cache need from it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coverage {
    /// The objects in our slots. For a cluster-scoped kind, all of them, always.
    pub slots: bool,
    /// All of a split namespace whose home slot is ours, even if it has no anchor.
    pub homes: bool,
    /// Everything, always.
    pub everywhere: bool,
    /// Everything, while we hold one of these roles.
    pub roles: ShardSet,
    /// None of that, unless a key has asked for it.
    pub on_demand: bool,
}

impl Coverage {
    /// What meets both needs.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self {
            slots: self.slots || other.slots,
            homes: self.homes || other.homes,
            everywhere: self.everywhere || other.everywhere,
            roles: self.roles | other.roles,
            on_demand: self.on_demand && other.on_demand,
        }
    }

    /// Whether the cache must be listed afresh before `shards` are served.
    pub(crate) fn concerns(&self, source: &Source, shards: ShardSet) -> bool {
        let slots = self.slots && source.written_by_slots && shards.slots().next().is_some();
        slots || !(self.roles & shards).is_empty()
    }
}
