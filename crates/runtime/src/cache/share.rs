//! Which objects of a kind this worker keeps, and how it asks the server for just those.

use std::{any::TypeId, collections::BTreeSet, sync::Arc};

use shoal_sharding::{Class, Layout, ShardSet, Slot};

use super::Stored;
use crate::{Decode, DecodeError, Kind, Meta, Payload, Query, Resource, Text, Wire, kinds::Metadata};

/// Where nodes send their heartbeats, which would otherwise be most of the traffic of a quiet cluster.
const HEARTBEAT_NAMESPACE: &str = "kube-node-lease";

/// What a cache holds, and in which form.
pub(crate) struct Source {
    pub(crate) kind: Arc<Kind>,
    pub(crate) wire: Wire,
    pub(crate) decode: fn(&Payload) -> Result<Stored, DecodeError>,
    pub(crate) rust_type: TypeId,
    pub(crate) field_selector: Option<&'static str>,
    /// Whether the server may lack the kind.
    pub(crate) optional: bool,
    /// The slot label, if this kind is stamped with it.
    pub(crate) slot_label: Option<Text>,
    /// Whether a slot's last owner may have written objects of this kind.
    written_by_slots: bool,
}

impl Source {
    pub(crate) fn typed<K: Resource>(slot_label: Option<&Text>) -> Self {
        let slot_label = slot_label.filter(|_| K::STAMPED && K::KIND.namespaced).cloned();
        Self {
            field_selector: K::FIELD_SELECTOR,
            optional: K::OPTIONAL,
            slot_label,
            written_by_slots: K::KIND.namespaced || K::WRITTEN_BY_SLOTS,
            ..Self::of::<K>(K::KIND.clone())
        }
    }

    pub(crate) fn metadata(kind: Kind) -> Self {
        Self::of::<Metadata>(kind)
    }

    fn of<K: Decode>(kind: Kind) -> Self {
        Self {
            written_by_slots: kind.namespaced,
            kind: Arc::new(kind),
            wire: K::WIRE,
            decode: |payload| Ok(Arc::new(K::decode(payload)?)),
            rust_type: TypeId::of::<K>(),
            field_selector: None,
            optional: false,
            slot_label: None,
        }
    }

    /// Names the cache in a handoff report.
    pub(crate) fn id(&self) -> String {
        match self.field_selector {
            Some(selector) => format!("{}?{selector}", self.kind),
            None => self.kind.to_string(),
        }
    }

    /// The slot that an object's label claims for it.
    pub(crate) fn claimed_slot(&self, meta: &Meta) -> Option<Slot> {
        Slot::from_label(meta.slot_labels.get(self.slot_label.as_ref()?)?)
    }

    /// Whether an object's label hides it from a slot that must see it.
    pub(crate) fn is_stray(&self, meta: &Meta, layout: &Layout) -> bool {
        self.claimed_slot(meta).is_some_and(|claimed| meta.locate(&self.kind, layout).label() != Some(claimed))
    }
}

/// What the controllers that use a cache need from it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Coverage {
    /// The objects in our slots. For a cluster-scoped kind, all of them, always.
    pub(crate) slots: bool,
    /// All of a split namespace whose home slot is ours.
    pub(crate) homes: bool,
    /// Everything, while we hold one of these roles.
    pub(crate) roles: ShardSet,
}

impl Coverage {
    /// Whether the cache must be listed afresh before `shards` are served.
    pub(crate) fn concerns(&self, source: &Source, shards: ShardSet) -> bool {
        let slots = self.slots && source.written_by_slots && shards.slots().next().is_some();
        slots || !(self.roles & shards).is_empty()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Extent {
    #[default]
    Nothing,
    Slots(ShardSet),
    Everything,
}

/// The part of a kind that this worker keeps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Share {
    extent: Extent,
    pub(crate) layout: Arc<Layout>,
    /// The namespaces that have an unfiltered watch of their own, as their only source.
    widened: BTreeSet<Text>,
}

/// Names one of a cache's watches: a widened namespace's, or the main one.
pub(crate) type FeedId = Option<Text>;

impl Share {
    pub(crate) fn new(source: &Source, coverage: Coverage, held: ShardSet, layout: Arc<Layout>) -> Self {
        let slots = held & ShardSet::all_slots();
        let whole_kind = coverage.slots && (!source.kind.namespaced || slots == ShardSet::all_slots());
        let extent = if whole_kind || !(coverage.roles & held).is_empty() {
            Extent::Everything
        } else if coverage.slots && !slots.is_empty() {
            Extent::Slots(slots)
        } else {
            Extent::Nothing
        };
        let widens = coverage.homes && matches!(extent, Extent::Slots(_)) && source.kind.class() != Class::Other;
        let homes = layout.split_namespaces().filter(|namespace| widens && held.contains(Slot::home(namespace)));
        Self { extent, widened: homes.map(Text::from).collect(), layout }
    }

    pub(crate) fn keeps(&self, source: &Source, meta: &Meta) -> bool {
        let Extent::Slots(slots) = self.extent else { return self.extent == Extent::Everything };
        let location = meta.locate(&source.kind, &self.layout);
        // In a split namespace, any slot may have use for an object that no filter would keep from it.
        let unfiltered = || source.slot_label.is_none() || self.widened.contains(&meta.namespace);
        slots.contains(location.slot) || location.shared || (self.layout.is_split(&meta.namespace) && unfiltered())
    }

    /// Whether an object's label keeps our watches from showing it.
    pub(crate) fn hides(&self, source: &Source, meta: &Meta) -> bool {
        let slots = self.filter(source, &meta.namespace);
        slots.zip(source.claimed_slot(meta)).is_some_and(|(slots, claimed)| !slots.contains(claimed))
    }

    /// The slots to which the watch that serves `namespace` is filtered, if it is.
    pub(crate) fn filter(&self, source: &Source, namespace: &str) -> Option<ShardSet> {
        match self.extent {
            Extent::Slots(slots) if source.slot_label.is_some() && !self.widened.contains(namespace) => Some(slots),
            _ => None,
        }
    }

    /// The watch that is the source for `namespace`.
    pub(crate) fn feed_of(&self, namespace: &str) -> FeedId {
        self.widened.get(namespace).cloned()
    }

    /// Whether the same watches serve the same namespaces, so that they can go on from where they are.
    pub(super) fn has_same_feeds(&self, other: &Self) -> bool {
        let idle = |share: &Self| share.extent == Extent::Nothing;
        (idle(self), &self.layout, &self.widened) == (idle(other), &other.layout, &other.widened)
    }

    /// The watches that together show everything that we keep.
    pub(crate) fn feeds(&self, source: &Source) -> Vec<(FeedId, Query)> {
        if self.extent == Extent::Nothing {
            return Vec::new();
        }
        let spare_heartbeats = source.kind.is("coordination.k8s.io", "leases")
            && matches!(self.extent, Extent::Slots(slots) if !slots.contains(Slot::home(HEARTBEAT_NAMESPACE)));
        let heartbeats = spare_heartbeats.then(|| format!("metadata.namespace!={HEARTBEAT_NAMESPACE}"));
        let fields = source.field_selector.map(str::to_owned).into_iter().chain(heartbeats).reduce(|a, b| a + "," + &b);

        let main =
            Query { labels: self.foreign_labels(source, "", "notin"), fields: fields.clone(), ..Query::default() };
        let widened = |namespace: &Text| Query { fields: fields.clone(), ..Query::in_namespace(namespace.clone()) };
        let widened = self.widened.iter().map(|namespace| (Some(namespace.clone()), widened(namespace)));
        std::iter::once((None, main)).chain(widened).collect()
    }

    /// The query for what the filter hides in `namespace`, if it hides anything.
    pub(crate) fn blind_spot(&self, source: &Source, namespace: &Text) -> Option<Query> {
        let labels = self.foreign_labels(source, namespace, "in")?;
        Some(Query { labels: Some(labels), ..Query::in_namespace(namespace.clone()) })
    }

    fn foreign_labels(&self, source: &Source, namespace: &str, operator: &str) -> Option<String> {
        let foreign = ShardSet::all_slots() - self.filter(source, namespace)?;
        let values: Vec<_> = foreign.slots().map(|slot| slot.to_string()).collect();
        Some(format!("{} {operator} ({})", source.slot_label.as_ref()?, values.join(",")))
    }
}

#[cfg(test)]
mod tests {
    use shoal_sharding::Role;

    use super::*;
    use crate::{
        OwnerReference,
        kinds::{Lease, Node, Pod},
    };

    const SLOTS: Coverage = Coverage { slots: true, homes: false, roles: ShardSet::EMPTY };

    fn source<K: Resource>() -> Source {
        Source::typed::<K>(Some(&"shoal.dev/slot".into()))
    }

    fn all_but(slots: &[Slot]) -> ShardSet {
        ShardSet::all_slots() - slots.iter().copied().collect()
    }

    fn pod(namespace: &str, label: &str) -> Meta {
        let set = Meta { name: "web-5d4f8c7b9".into(), ..Meta::default() };
        let owner = OwnerReference::controlling(&Kind::namespaced("apps", "v1", "ReplicaSet", "replicasets"), &set);
        let slot_labels = [("shoal.dev/slot", label)].into();
        Meta { namespace: namespace.into(), slot_labels, owner_references: vec![owner], ..Meta::default() }
    }

    #[test]
    fn the_filter_names_the_slots_of_others() {
        let share = Share::new(&source::<Pod>(), SLOTS, all_but(&[Slot(3), Slot(200)]), Arc::default());
        let [(None, query)] = &share.feeds(&source::<Pod>())[..] else { panic!("one main feed") };
        assert_eq!(query.labels.as_deref(), Some("shoal.dev/slot notin (3,200)"));
    }

    #[test]
    fn a_label_never_decides_what_is_kept() {
        let (pods, blog) = (source::<Pod>(), Slot::home("blog"));
        let share = Share::new(&pods, SLOTS, all_but(&[blog]), Arc::default());
        let (ours, theirs) = (pod("shop", &blog.to_string()), pod("blog", &Slot::home("shop").to_string()));
        assert!(share.keeps(&pods, &ours) && share.hides(&pods, &ours) && pods.is_stray(&ours, &share.layout));
        assert!(!share.keeps(&pods, &theirs) && !share.hides(&pods, &theirs) && pods.is_stray(&theirs, &share.layout));
        assert!(!pods.is_stray(&pod("shop", "nonsense"), &share.layout));
    }

    #[test]
    fn the_home_slot_widens_a_split_namespace_only_on_demand() {
        let (pods, layout) = (source::<Pod>(), Arc::new(Layout::splitting(["shop"])));
        let home = ShardSet::from_iter([Slot::home("shop")]);
        let narrow = Share::new(&pods, SLOTS, home, layout.clone());
        let wide = Share::new(&pods, Coverage { homes: true, ..SLOTS }, home, layout);
        assert_eq!((narrow.keeps(&pods, &pod("shop", "")), narrow.feeds(&pods).len()), (false, 1));
        assert!(wide.keeps(&pods, &pod("shop", "")));
        assert_eq!(wide.feeds(&pods)[1], (Some("shop".into()), Query::in_namespace("shop")));
    }

    #[test]
    fn heartbeats_go_only_to_their_home_slot() {
        let fields = |held| {
            Share::new(&source::<Lease>(), SLOTS, held, Arc::default()).feeds(&source::<Lease>()).remove(0).1.fields
        };
        assert_eq!(fields(all_but(&[Slot::home(HEARTBEAT_NAMESPACE)])).unwrap(), "metadata.namespace!=kube-node-lease");
        assert_eq!(fields(all_but(&[Slot::home("shop")])), None);
    }

    #[test]
    fn a_gain_of_slots_lists_a_cluster_scoped_kind_only_if_slots_write_it() {
        let gained = ShardSet::from_iter([Slot(3)]);
        assert!(!SLOTS.concerns(&source::<Node>(), gained));
        assert!(SLOTS.concerns(&Source { written_by_slots: true, ..source::<Node>() }, gained));
    }

    #[test]
    fn nothing_is_watched_without_a_use_for_it() {
        let feeds =
            |source: Source, coverage, held| Share::new(&source, coverage, held, Arc::default()).feeds(&source).len();
        let role = ShardSet::from_iter([Role::NodeLifecycle]);
        let for_role = Coverage { roles: role, ..Coverage::default() };
        assert_eq!(feeds(source::<Pod>(), SLOTS, ShardSet::EMPTY), 0);
        assert_eq!(feeds(source::<Node>(), SLOTS, ShardSet::EMPTY), 1);
        assert_eq!(feeds(source::<Lease>(), for_role, ShardSet::all_slots()), 0);
        assert_eq!(feeds(source::<Lease>(), for_role, role), 1);
    }
}
