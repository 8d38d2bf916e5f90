//! Spreads endpoints over slices so that few slices change. Every change to one is sent to every node.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use serde::Serialize;
use shoal_runtime::kinds::{
    endpoint_slice::{AddressType, Endpoint, EndpointSlice},
    endpoints::Port,
};
use shoal_seams::HashMap;

/// The endpoints that are wanted, by what those in one slice must share. The ports are sorted.
pub(in crate::network) type Groups = BTreeMap<(AddressType, Vec<Port>), Vec<Endpoint>>;

/// A slice as it should be.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::network) struct Draft {
    /// The slice that it is to replace, if any.
    #[serde(skip)]
    pub base: Option<Arc<EndpointSlice>>,
    pub address_type: AddressType,
    pub ports: Vec<Port>,
    pub endpoints: Vec<Endpoint>,
}

impl Draft {
    /// Whether the slice's content is right already.
    pub fn is_unchanged(&self) -> bool {
        self.base.as_ref().is_some_and(|base| base.endpoints == self.endpoints && self.has_ports_of(base))
    }

    /// Whether traffic that the slice now directs somewhere must stop.
    pub fn withdraws(&self, fallback: Fallback) -> bool {
        let Some(base) = &self.base else { return false };
        let offers_the_ports = base.ports.iter().all(|port| self.ports.contains(port));
        let kept: HashMap<_, _> = self.endpoints.iter().map(|endpoint| (endpoint.identity(), endpoint)).collect();
        base.endpoints
            .iter()
            .any(|old| loses_traffic(old, kept.get(&old.identity()).copied().filter(|_| offers_the_ports), fallback))
    }

    fn has_ports_of(&self, slice: &EndpointSlice) -> bool {
        slice.ports.len() == self.ports.len() && self.ports.iter().all(|port| slice.ports.contains(port))
    }
}

/// How many endpoints some writes change.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::network) struct Churn {
    pub added: usize,
    pub updated: usize,
    pub removed: usize,
}

/// How much a packing holds, and how tightly.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::network) struct Size {
    pub endpoints: usize,
    pub slices: usize,
    pub fewest_slices: usize,
}

/// Whether an endpoint that is serving but not ready may be getting traffic, as it does when no other is ready.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::network) enum Fallback {
    Possible,
    RuledOut,
}

pub(super) fn loses_traffic(old: &Endpoint, new: Option<&Endpoint>, fallback: Fallback) -> bool {
    (old.is_ready() && !new.is_some_and(Endpoint::is_ready))
        || (fallback == Fallback::Possible && old.is_serving() && !new.is_some_and(Endpoint::is_serving))
}

/// All the slices that a Service should have, and those that it should not.
#[derive(Debug, Default)]
pub(in crate::network) struct Packing {
    pub drafts: Vec<Draft>,
    pub surplus: Vec<Arc<EndpointSlice>>,
    /// How many drafts there would be if endpoints could move freely.
    fewest_slices: usize,
    /// How many endpoints stay in their slices. As stock counts, one with another hostname is new.
    kept: usize,
    /// How many of those change.
    updated: usize,
}

impl Packing {
    /// An endpoint stays in the slice that it is in, and keeps its hints unless it changes.
    pub fn new(groups: Groups, existing: Vec<Arc<EndpointSlice>>, capacity: usize) -> Self {
        let mut packing = Self { surplus: existing, ..Self::default() };
        for ((address_type, ports), wanted) in groups {
            packing.fewest_slices += wanted.len().div_ceil(capacity);
            let blank = || Draft { base: None, address_type, ports: ports.clone(), endpoints: Vec::new() };
            let pattern = blank();
            let fits =
                |slice: &mut Arc<EndpointSlice>| slice.address_type == address_type && pattern.has_ports_of(slice);
            let slices: Vec<_> = packing.surplus.extract_if(.., fits).collect();

            let (kept, unplaced) = keep_in_place(&slices, wanted);
            for (slice, row) in slices.iter().zip(&kept) {
                let pairs = slice.endpoints.iter().zip(row).filter_map(|(old, new)| Some((old, new.as_ref()?)));
                for (old, new) in pairs.filter(|(old, new)| old.hostname == new.hostname) {
                    packing.kept += 1;
                    packing.updated += usize::from(old != new);
                }
            }
            let draft = |(slice, row): (_, Row)| Draft {
                base: Some(slice),
                endpoints: row.into_iter().flatten().collect(),
                ..blank()
            };
            let mut drafts: Vec<_> = slices.into_iter().zip(kept).map(draft).collect();
            packing.surplus.extend(drafts.extract_if(.., |it| it.endpoints.is_empty()).filter_map(|it| it.base));
            place(unplaced, &mut drafts, capacity, blank);
            packing.drafts.append(&mut drafts);
        }
        packing.recycle();
        packing
    }

    /// Gives a family that has no endpoints one empty slice, which tells readers that the Service was looked at.
    pub fn add_placeholder(&mut self, address_type: AddressType) {
        if !self.drafts.iter().any(|draft| draft.address_type == address_type) {
            self.drafts.push(Draft { base: None, address_type, ports: Vec::new(), endpoints: Vec::new() });
            self.fewest_slices += 1;
            self.recycle();
        }
    }

    pub fn size(&self) -> Size {
        let endpoints = self.drafts.iter().map(|draft| draft.endpoints.len()).sum();
        Size { endpoints, slices: self.drafts.len(), fewest_slices: self.fewest_slices }
    }

    /// What writing it does to the Service's endpoints.
    pub fn churn(&self) -> Churn {
        let existing = self.drafts.iter().filter_map(|draft| draft.base.as_ref()).chain(&self.surplus);
        let before: usize = existing.map(|slice| slice.endpoints.len()).sum();
        Churn { added: self.size().endpoints - self.kept, updated: self.updated, removed: before - self.kept }
    }

    /// Turns a creation and a deletion into one update. A slice's family cannot change.
    fn recycle(&mut self) {
        for draft in self.drafts.iter_mut().filter(|draft| draft.base.is_none()) {
            let spare = self.surplus.iter().position(|slice| slice.address_type == draft.address_type);
            draft.base = spare.map(|at| self.surplus.remove(at));
        }
    }
}

/// For each endpoint of a slice, the wanted one that takes its position.
type Row = Vec<Option<Endpoint>>;

/// The wanted endpoints that each of `slices` holds, and those that none holds.
fn keep_in_place(slices: &[Arc<EndpointSlice>], wanted: Vec<Endpoint>) -> (Vec<Row>, Vec<Endpoint>) {
    let mut places = HashMap::with_capacity_and_hasher(wanted.len(), Default::default());
    // Of two slices that hold one endpoint, the first keeps it.
    for (row, slice) in slices.iter().enumerate().rev() {
        places.extend(
            slice.endpoints.iter().enumerate().map(|(position, endpoint)| (endpoint.identity(), (row, position))),
        );
    }
    let mut rows: Vec<Row> = slices.iter().map(|slice| vec![None; slice.endpoints.len()]).collect();
    let mut unplaced = Vec::new();
    for mut endpoint in wanted {
        let Some(&(row, position)) = places.get(&endpoint.identity()) else {
            unplaced.push(endpoint);
            continue;
        };
        let old = &slices[row].endpoints[position];
        if old.conditions == endpoint.conditions && old.zone == endpoint.zone {
            endpoint.hints.clone_from(&old.hints);
        }
        rows[row][position] = Some(endpoint);
    }
    unplaced.sort_unstable_by(|a, b| a.identity().cmp(&b.identity()));
    unplaced.dedup_by(|a, b| a.identity() == b.identity());
    (rows, unplaced)
}

/// Fills the slices that must be written anyway. The rest go into one more slice rather than several: the fullest that
/// can take them all, or a new one.
fn place(unplaced: Vec<Endpoint>, drafts: &mut Vec<Draft>, capacity: usize, blank: impl Fn() -> Draft) {
    if unplaced.is_empty() {
        return;
    }
    let room = |draft: &Draft| capacity.saturating_sub(draft.endpoints.len());
    let mut unplaced = unplaced.into_iter();
    drafts.sort_by_key(|draft| Reverse(draft.endpoints.len()));
    for draft in drafts.iter_mut().filter(|draft| !draft.is_unchanged()) {
        draft.endpoints.extend(unplaced.by_ref().take(room(draft)));
    }
    while unplaced.len() > 0 {
        match drafts.iter_mut().find(|draft| room(draft) >= unplaced.len()) {
            Some(draft) => draft.endpoints.extend(unplaced.by_ref()),
            None => drafts.push(Draft { endpoints: unplaced.by_ref().take(capacity).collect(), ..blank() }),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, ops::Range};

    use super::*;
    use crate::network::testing::{endpoint, port, slice};

    const CAPACITY: usize = 100;

    fn slices(ranges: impl IntoIterator<Item = Range<usize>>) -> Vec<Arc<EndpointSlice>> {
        ranges.into_iter().map(|range| slice(range.start, vec![port(80)], range.map(endpoint).collect())).collect()
    }

    fn pack(wanted: impl IntoIterator<Item = usize>, existing: Vec<Arc<EndpointSlice>>) -> Packing {
        let group = ((AddressType::IPv4, vec![port(80)]), wanted.into_iter().map(endpoint).collect());
        Packing::new([group].into(), existing, CAPACITY)
    }

    /// The sizes of the slices to create and to update, and how many to delete.
    fn writes(packing: &Packing) -> (Vec<usize>, Vec<usize>, usize) {
        let sizes = |new: bool| {
            let drafts = packing.drafts.iter().filter(|draft| !draft.is_unchanged() && draft.base.is_none() == new);
            drafts.map(|draft| draft.endpoints.len()).collect()
        };
        (sizes(true), sizes(false), packing.surplus.len())
    }

    #[test]
    fn new_slices_are_filled() {
        assert_eq!(writes(&pack(0..250, vec![])), (vec![100, 100, 50], vec![], 0));
    }

    #[test]
    fn one_change_among_thousands_writes_one_slice() {
        let existing = slices((0..50).map(|at| at * 100..(at + 1) * 100));
        assert_eq!(writes(&pack((0..5001).filter(|&number| number != 1234), existing)), (vec![], vec![100], 0));
    }

    #[test]
    fn additions_go_to_the_fullest_slice_that_takes_them_all_or_to_a_new_one() {
        let existing = slices([0..95, 95..185, 185..195]);
        assert_eq!(writes(&pack(0..203, existing.clone())), (vec![], vec![98], 0));
        assert_eq!(writes(&pack(0..290, existing)), (vec![95], vec![], 0));
    }

    #[test]
    fn a_slice_of_no_more_use_is_recycled_or_deleted() {
        assert_eq!(writes(&pack(0..2, vec![slice(0, vec![port(81)], vec![endpoint(0)])])), (vec![], vec![2], 0));
        assert_eq!(writes(&pack(0..5, slices([0..5, 5..9, 1..3]))), (vec![], vec![], 2));
    }

    #[test]
    fn the_size_shows_how_loosely_endpoints_are_packed() {
        let size = pack(0..120, slices([0..40, 40..80, 80..120])).size();
        assert_eq!(size, Size { endpoints: 120, slices: 3, fewest_slices: 2 });
    }

    #[test]
    fn churn_tells_endpoints_apart_by_identity_and_ports() {
        let churn = |old_port| {
            let mut old: Vec<_> = (0..3).map(endpoint).collect();
            old[2].node_name = Some("former".into());
            pack(1..5, vec![slice(0, vec![port(old_port)], old)]).churn()
        };
        assert_eq!(churn(80), Churn { added: 2, updated: 1, removed: 1 });
        assert_eq!(churn(81), Churn { added: 4, updated: 0, removed: 3 });
    }

    #[test]
    fn a_placeholder_is_made_once() {
        let placeholder = |existing| {
            let mut packing = Packing::new(Groups::new(), existing, CAPACITY);
            packing.add_placeholder(AddressType::IPv4);
            writes(&packing)
        };
        assert_eq!(placeholder(vec![]), (vec![0], vec![], 0));
        assert_eq!(placeholder(slices([0..1, 1..2])), (vec![], vec![0], 1));
        assert_eq!(placeholder(vec![slice(0, vec![], vec![])]), (vec![], vec![], 0));
    }

    #[test]
    fn an_endpoint_that_stops_being_ready_or_serving_is_withdrawn() {
        let withdraws = |old: (bool, bool), new: Option<(bool, bool)>| {
            let with = |(ready, serving)| {
                let mut endpoint = endpoint(0);
                (endpoint.conditions.ready, endpoint.conditions.serving) = (Some(ready), Some(serving));
                endpoint
            };
            let (base, endpoints) = (Some(slice(0, vec![], vec![with(old)])), new.map(with).into_iter().collect());
            Draft { base, address_type: AddressType::IPv4, ports: vec![], endpoints }.withdraws(Fallback::Possible)
        };
        assert!(withdraws((true, true), Some((false, true))));
        assert!(withdraws((false, true), None));
        assert!(!withdraws((false, false), None));
        assert!(!withdraws((false, false), Some((true, true))));
    }

    #[test]
    fn any_history_packs_each_endpoint_once_and_then_rests() {
        let mut random = shoal_seams::Rng::with_seed(1);
        let (mut existing, mut wanted) = (Vec::new(), BTreeSet::new());
        for _ in 0..100 {
            let doomed = random.u8(..);
            wanted.retain(|_| random.u8(..) >= doomed);
            wanted.extend((0..random.usize(..300)).map(|_| random.usize(..1000)));

            let drafts = pack(wanted.clone(), existing).drafts;
            assert!(drafts.iter().all(|draft| (1..=CAPACITY).contains(&draft.endpoints.len())));
            let mut packed: Vec<_> = drafts.iter().flat_map(|draft| draft.endpoints.clone()).collect();
            packed.sort_by(|a, b| a.addresses.cmp(&b.addresses));
            assert_eq!(packed, wanted.iter().copied().map(endpoint).collect::<Vec<_>>());

            existing = drafts.into_iter().enumerate().map(|(name, it)| slice(name, it.ports, it.endpoints)).collect();
            assert_eq!(writes(&pack(wanted.clone(), existing.clone())), (vec![], vec![], 0));
        }
    }
}
