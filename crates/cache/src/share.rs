//! Which objects of a kind this worker keeps, and how it asks the server for just those.

use std::{collections::BTreeMap, sync::Arc};

use shoal_kinds::{Meta, Query, Text};
use shoal_sharding::{Layout, Namespaces, ShardSet, Slot};

use crate::{Assignment, Completeness, Coverage, Source};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Extent {
    #[default]
    Nothing,
    Slots(ShardSet),
    Everything,
}

/// The part of a kind that this worker keeps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Share {
    extent: Extent,
    /// Which namespaces are split.
    pub layout: Arc<Layout>,
    /// Where labels may follow an earlier layout, so that no filter can be trusted.
    pub(crate) relabelling: Arc<Namespaces>,
    /// The namespaces that are kept only as part of everything.
    isolated: Arc<Namespaces>,
    /// The namespaces that have an unfiltered watch of their own, as their only source.
    widened: BTreeMap<Text, Completeness>,
}

/// Names one of a cache's watches: a widened namespace's, or the main one.
pub type FeedId = Option<Text>;

impl Share {
    pub(crate) fn new(source: &Source, coverage: Coverage, assignment: &Assignment) -> Self {
        let Assignment { held, layout, relabelling, isolated, .. } = assignment.clone();
        let slots = held & ShardSet::all_slots();
        let homes = coverage.homes && source.is_spread() && !slots.is_empty();
        let has_all = slots == ShardSet::all_slots() && isolated.is_empty();
        let whole_kind = coverage.everywhere || (coverage.slots && (!source.kind.namespaced || has_all));
        let extent = if whole_kind || !(coverage.roles & held).is_empty() || (homes && layout.split().is_all()) {
            Extent::Everything
        } else if coverage.slots && !slots.is_empty() {
            Extent::Slots(slots)
        } else {
            Extent::Nothing
        };
        let mut share =
            Self { extent, layout: layout.clone(), relabelling: relabelling.clone(), isolated, ..Self::default() };
        if share.filter(source, "").is_some() {
            let names = relabelling.names().filter(|name| !assignment.isolated.contains(name));
            share.widened.extend(names.map(|namespace| (namespace.into(), Completeness::Unfiltered)));
        }
        for namespace in layout.split_namespaces().filter(|_| homes) {
            share.widen(source, &namespace.into());
        }
        share
    }

    /// Also keeps all of `namespace`, if its home slot is ours. Says whether that is more than before.
    pub(crate) fn widen(&mut self, source: &Source, namespace: &Text) -> bool {
        self.labelled_slots(source).is_some_and(|slots| slots.contains(Slot::home(namespace)))
            && !self.isolated.contains(namespace)
            && self.widened.insert(namespace.clone(), Completeness::Whole) != Some(Completeness::Whole)
    }

    pub(crate) fn keeps(&self, source: &Source, meta: &Meta) -> bool {
        let Extent::Slots(slots) = self.extent else { return self.extent == Extent::Everything };
        if self.isolated.contains(&meta.namespace) {
            return false;
        }
        let location = meta.locate(&source.kind, &self.layout);
        // In a split namespace, any slot may have use for an object that no filter would keep from it.
        let is_for_all = !source.is_spread() && !source.home_only;
        let whole = || is_for_all || self.widened.get(&meta.namespace) == Some(&Completeness::Whole);
        slots.contains(location.slot) || location.shared || (self.layout.is_split(&meta.namespace) && whole())
    }

    /// Whether all of `namespace` is another worker's or isolated, so that lists and watches may leave it out.
    pub fn is_foreign(&self, namespace: &str) -> bool {
        let Extent::Slots(slots) = self.extent else { return false };
        let is_shared = || self.layout.is_split(namespace) || self.widened.contains_key(namespace);
        self.isolated.contains(namespace) || !(slots.contains(Slot::home(namespace)) || is_shared())
    }

    /// Whether an object's label keeps our watches from showing it.
    pub(crate) fn hides(&self, source: &Source, meta: &Meta) -> bool {
        let slots = self.filter(source, &meta.namespace);
        slots.zip(source.claimed_slot(meta)).is_some_and(|(slots, claimed)| !slots.contains(claimed))
    }

    /// The slots to which the watch that serves `namespace` is filtered, if it is.
    pub(crate) fn filter(&self, source: &Source, namespace: &str) -> Option<ShardSet> {
        let is_filtered = !self.relabelling.is_all() && !self.widened.contains_key(namespace);
        self.labelled_slots(source).filter(|slots| is_filtered && *slots != ShardSet::all_slots())
    }

    /// The watch that is the source for `namespace`.
    pub(crate) fn feed_of(&self, namespace: &str) -> FeedId {
        self.widened.get_key_value(namespace).map(|(namespace, _)| namespace.clone())
    }

    /// The watches that together show everything that we keep.
    pub(crate) fn feeds(&self) -> impl Iterator<Item = FeedId> {
        (self.extent != Extent::Nothing).then_some(None).into_iter().chain(self.widened.keys().cloned().map(Some))
    }

    /// How much a watch shows, and how much of that is kept.
    pub(crate) fn width(&self, source: &Source, feed: &FeedId) -> Completeness {
        match (feed, self.extent) {
            (Some(namespace), _) => self.widened.get(namespace).copied().unwrap_or_default(),
            (None, Extent::Nothing) => Completeness::Unlisted,
            (None, Extent::Slots(_)) if self.filter(source, "").is_some() => Completeness::Filtered,
            (None, Extent::Slots(_)) => Completeness::Unfiltered,
            (None, Extent::Everything) => Completeness::Whole,
        }
    }

    /// How complete a list of just `namespace` makes its partition.
    pub(crate) fn listable(&self, source: &Source, namespace: &str) -> Completeness {
        match self.width(source, &self.feed_of(namespace)) {
            Completeness::Filtered => Completeness::Unfiltered,
            width => width,
        }
    }

    /// Whether the two differ in nothing but which namespaces are widened.
    pub(crate) fn has_same_basis(&self, other: &Self) -> bool {
        (self.extent, &self.layout, &self.isolated, self.relabelling.is_all())
            == (other.extent, &other.layout, &other.isolated, other.relabelling.is_all())
    }

    /// What one of its watches asks for.
    pub(crate) fn query(&self, source: &Source, feed: &FeedId) -> Query {
        let heartbeats = source
            .kind
            .heartbeat_namespace()
            .filter(|namespace| matches!(self.extent, Extent::Slots(slots) if !slots.contains(Slot::home(namespace))));
        let heartbeats = heartbeats.map(|namespace| format!("metadata.namespace!={namespace}"));
        let fields = source.field_selector.map(str::to_owned).into_iter().chain(heartbeats).reduce(|a, b| a + "," + &b);
        match feed {
            Some(namespace) => Query { fields, ..Query::in_namespace(namespace.clone()) },
            None => Query { labels: self.label_filter(source), fields, ..Query::default() },
        }
    }

    /// Our slots, if labels are what keeps the objects of other slots away.
    fn labelled_slots(&self, source: &Source) -> Option<ShardSet> {
        match self.extent {
            Extent::Slots(slots) if source.slot_label.is_some() => Some(slots),
            _ => None,
        }
    }

    fn label_filter(&self, source: &Source) -> Option<String> {
        let foreign = ShardSet::all_slots() - self.filter(source, "")?;
        Some(format!("{} notin ({})", source.slot_label.as_ref()?, slot_list(foreign)))
    }
}

/// The slots among `shards`, as a label selector lists values.
pub fn slot_list(shards: ShardSet) -> String {
    shards.slots().map(|slot| slot.to_string()).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use shoal_kinds::{Kind, Lease, Node, OwnerReference, Pod, Resource};
    use shoal_sharding::Role;

    use super::*;

    const SLOTS: Coverage =
        Coverage { slots: true, homes: false, everywhere: false, roles: ShardSet::EMPTY, on_demand: false };

    fn share_of(source: &Source, coverage: Coverage, held: ShardSet, layout: Arc<Layout>) -> Share {
        Share::new(source, coverage, &Assignment { held, layout, ..Assignment::default() })
    }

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
        let share = share_of(&source::<Pod>(), SLOTS, all_but(&[Slot(3), Slot(200)]), Arc::default());
        assert_eq!(share.query(&source::<Pod>(), &None).labels.as_deref(), Some("shoal.dev/slot notin (3,200)"));
    }

    #[test]
    fn a_label_never_decides_what_is_kept() {
        let (pods, blog) = (source::<Pod>(), Slot::home("blog"));
        let share = share_of(&pods, SLOTS, all_but(&[blog]), Arc::default());
        let (ours, theirs) = (pod("shop", &blog.to_string()), pod("blog", &Slot::home("shop").to_string()));
        assert!(share.keeps(&pods, &ours) && share.hides(&pods, &ours) && pods.is_stray(&ours, &share.layout));
        assert!(!share.keeps(&pods, &theirs) && !share.hides(&pods, &theirs) && pods.is_stray(&theirs, &share.layout));
        assert!(!pods.is_stray(&pod("shop", "nonsense"), &share.layout));
    }

    #[test]
    fn the_home_slot_widens_a_split_namespace_only_on_demand() {
        let (pods, layout) = (source::<Pod>(), Arc::new(Layout::splitting(["shop"])));
        let home = ShardSet::from_iter([Slot::home("shop")]);
        let narrow = share_of(&pods, SLOTS, home, layout.clone());
        let wide = share_of(&pods, Coverage { homes: true, ..SLOTS }, home, layout);
        assert_eq!((narrow.keeps(&pods, &pod("shop", "")), narrow.feeds().count()), (false, 1));
        assert!(wide.keeps(&pods, &pod("shop", "")));
        assert_eq!(wide.query(&pods, &wide.feed_of("shop")), Query::in_namespace("shop"));
    }

    #[test]
    fn relabelling_lifts_the_filter_and_keeps_no_more() {
        let (pods, layout) = (source::<Pod>(), Arc::new(Layout::splitting(["shop"])));
        let mut assignment =
            Assignment { held: ShardSet::from_iter([Slot::home("shop")]), layout, ..Assignment::default() };
        for (names, feeds) in [("shop", 2), (Namespaces::ALL, 1)] {
            assignment.relabelling = Arc::new(Namespaces::from_iter([names]));
            let share = Share::new(&pods, SLOTS, &assignment);
            assert_eq!((share.query(&pods, &share.feed_of("shop")).labels, share.feeds().count()), (None, feeds));
            assert!(!share.keeps(&pods, &pod("shop", "")));
        }
    }

    #[test]
    fn only_a_namespace_of_which_nothing_is_kept_is_foreign() {
        let (leases, layout) = (source::<Lease>(), Arc::new(Layout::splitting(["wiki"])));
        let held = all_but(&["blog", "wiki"].map(Slot::home));
        let foreign = |coverage| {
            let share = share_of(&leases, coverage, held, layout.clone());
            ["shop", "blog", "wiki"].map(|namespace| share.is_foreign(namespace))
        };
        assert_eq!(foreign(SLOTS), [false, true, false]);
        assert_eq!(foreign(Coverage { everywhere: true, ..SLOTS }), [false; 3]);
    }

    #[test]
    fn an_isolated_namespace_is_foreign_even_to_a_worker_with_every_slot() {
        let (pods, isolated) = (source::<Pod>(), Arc::new(Namespaces::from_iter(["shop"])));
        for layout in [Layout::default(), Layout::splitting(["shop"])].map(Arc::new) {
            let assignment =
                Assignment { held: ShardSet::all_slots(), layout, isolated: isolated.clone(), ..Assignment::default() };
            let share = Share::new(&pods, Coverage { homes: true, ..SLOTS }, &assignment);
            assert!(share.is_foreign("shop") && !share.keeps(&pods, &pod("shop", "")));
            assert!(!share.is_foreign("blog") && share.keeps(&pods, &pod("blog", "")));
            assert_eq!((share.query(&pods, &None).labels, share.feeds().count()), (None, 1));
        }
    }

    #[test]
    fn heartbeats_go_only_to_their_home_slot() {
        let fields =
            |held| share_of(&source::<Lease>(), SLOTS, held, Arc::default()).query(&source::<Lease>(), &None).fields;
        assert_eq!(fields(all_but(&[Slot::home("kube-node-lease")])).unwrap(), "metadata.namespace!=kube-node-lease");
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
        let feeds = |source: Source, coverage, held| share_of(&source, coverage, held, Arc::default()).feeds().count();
        let role = ShardSet::from_iter([Role::NodeLifecycle]);
        let for_role = Coverage { roles: role, ..Coverage::default() };
        assert_eq!(feeds(source::<Pod>(), SLOTS, ShardSet::EMPTY), 0);
        assert_eq!(feeds(source::<Node>(), SLOTS, ShardSet::EMPTY), 1);
        assert_eq!(feeds(source::<Lease>(), for_role, ShardSet::all_slots()), 0);
        assert_eq!(feeds(source::<Lease>(), for_role, role), 1);
    }
}
