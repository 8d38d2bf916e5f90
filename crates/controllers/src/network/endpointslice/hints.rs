//! Says which zone or node each endpoint should serve: by `trafficDistribution`, or in proportion to the zones' CPU.

use std::collections::BTreeMap;

use shoal_runtime::{
    EventType, Text,
    kinds::{
        endpoint_slice::{AddressType, Endpoint, Hint, Hints},
        service::Service,
    },
};

use super::zones::{Capacity, NoHintsReason, ZoneAllocation};
use crate::network::slices::Draft;

/// An Event about a Service's topology-aware hints.
pub(super) struct HintsEvent {
    pub event_type: EventType,
    pub reason: &'static str,
    pub message: String,
}

/// How many endpoints serve each zone.
type Tally = BTreeMap<Text, usize>;

/// Sets the hints in all the slices of one family.
///
/// `capacity` is given if the Service asks for topology-aware hints, which overrides its `trafficDistribution`.
/// `toggled` says that it has just begun or ceased to ask.
pub(super) fn assign(
    service: &Service,
    family: AddressType,
    mut drafts: Vec<&mut Draft>,
    capacity: Option<&Capacity>,
    toggled: bool,
) -> Option<HintsEvent> {
    let hints_event = |event_type, reason, text: &str| HintsEvent {
        event_type,
        reason,
        message: format!("{text}, addressType: {family:?}"),
    };
    let disabled = |text: &str| hints_event(EventType::Warning, "TopologyAwareHintsDisabled", text);
    let mut published = drafts.iter().flat_map(|draft| &draft.base).flat_map(|base| &base.endpoints);
    let had_hints = published.any(|endpoint| endpoint.hints.is_some());

    let Some(capacity) = capacity else {
        prefer(&service.spec.traffic_distribution, &mut drafts);
        return (toggled && had_hints).then(|| disabled("Topology Aware Hints has been disabled"));
    };
    match balance(capacity, &mut drafts) {
        Ok(()) => (toggled || !had_hints).then(|| {
            hints_event(EventType::Normal, "TopologyAwareHintsEnabled", "Topology Aware Hints has been enabled")
        }),
        Err(obstacle) => {
            endpoints(&mut drafts).for_each(|endpoint| endpoint.hints = None);
            Some(disabled(&obstacle.to_string()))
        }
    }
}

fn endpoints<'a>(drafts: &'a mut [&mut Draft]) -> impl Iterator<Item = &'a mut Endpoint> {
    drafts.iter_mut().flat_map(|draft| &mut draft.endpoints)
}

fn hints(zone: Option<&Text>, node: Option<&Text>) -> Option<Hints> {
    let list = |name: Option<&Text>| name.map(|name| Hint { name: name.clone() }).into_iter().collect();
    zone.or(node).map(|_| Hints { for_zones: list(zone), for_nodes: list(node) })
}

fn prefer(distribution: &str, drafts: &mut [&mut Draft]) {
    for endpoint in endpoints(drafts) {
        endpoint.hints = match distribution {
            _ if !endpoint.is_ready() => None,
            "PreferClose" | "PreferSameZone" => hints(endpoint.zone.as_ref(), None),
            "PreferSameNode" => hints(endpoint.zone.as_ref(), endpoint.node_name.as_ref()),
            _ => None,
        };
    }
}

/// Gives each zone its allocation of endpoints. Slices that need no other write keep their hints if that is possible.
fn balance(capacity: &Capacity, drafts: &mut [&mut Draft]) -> Result<(), NoHintsReason> {
    let allocations = capacity.allocations(endpoints(drafts).filter(|endpoint| endpoint.is_ready()).count())?;
    if endpoints(drafts).any(|endpoint| endpoint.is_ready() && endpoint.zone.is_none()) {
        return Err(NoHintsReason::EndpointWithoutZone);
    }

    let mut tally = Tally::new();
    let mut open = Vec::new();
    for draft in drafts.iter_mut() {
        match tally_with(&tally, draft, &allocations) {
            Some(grown) => tally = grown,
            None => open.push(&mut **draft),
        }
    }
    let tally = deal(&mut open, tally, &allocations);
    if allocations.iter().any(|(zone, allocation)| tally.get(zone).is_none_or(|&count| count < allocation.least)) {
        deal(drafts, Tally::new(), &allocations);
    }
    Ok(())
}

/// `tally` plus the hints of a slice, if that can stay as it is.
fn tally_with(tally: &Tally, draft: &Draft, allocations: &BTreeMap<Text, ZoneAllocation>) -> Option<Tally> {
    let mut tally = draft.is_unchanged().then(|| tally.clone())?;
    for endpoint in draft.endpoints.iter().filter(|endpoint| endpoint.is_ready()) {
        let [Hint { name: zone }] = endpoint.hints.as_ref()?.for_zones.as_slice() else { return None };
        let count = tally.entry(zone.clone()).or_default();
        *count += 1;
        // A zone with no allocation neither gives nor receives endpoints.
        if !allocations.get(zone).map_or(endpoint.zone.as_ref() == Some(zone), |allocation| *count <= allocation.most) {
            return None;
        }
    }
    Some(tally)
}

/// Has each endpoint of `drafts` serve its own zone, then lends some from the zones that have too many.
fn deal(drafts: &mut [&mut Draft], mut tally: Tally, allocations: &BTreeMap<Text, ZoneAllocation>) -> Tally {
    let mut at_home: BTreeMap<Text, Vec<&mut Endpoint>> = BTreeMap::new();
    for endpoint in endpoints(drafts) {
        let zone = endpoint.zone.clone().filter(|_| endpoint.is_ready());
        endpoint.hints = hints(zone.as_ref(), None);
        if let Some(zone) = zone {
            *tally.entry(zone.clone()).or_default() += 1;
            at_home.entry(zone).or_default().push(endpoint);
        }
    }
    while let Some((lender, borrower)) = next_loan(&tally, allocations)
        && let Some(endpoint) = at_home.get_mut(lender).and_then(Vec::pop)
    {
        endpoint.hints = hints(Some(borrower), None);
        tally.entry(lender.clone()).and_modify(|count| *count -= 1);
        *tally.entry(borrower.clone()).or_default() += 1;
    }
    tally
}

/// The zones furthest above and below their ideals. As in stock, traffic crosses zones only if one of the two is off
/// by a whole endpoint, and the other by at least half.
fn next_loan<'a>(tally: &Tally, allocations: &'a BTreeMap<Text, ZoneAllocation>) -> Option<(&'a Text, &'a Text)> {
    let excesses =
        allocations.iter().map(|(zone, allocation)| (zone, *tally.get(zone).unwrap_or(&0) as f64 - allocation.ideal));
    let (lender, excess) = excesses.clone().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let (borrower, lack) = excesses.map(|(zone, excess)| (zone, -excess)).max_by(|a, b| a.1.total_cmp(&b.1))?;
    (excess.max(lack) >= 1.0 && excess.min(lack) >= 0.5).then_some((lender, borrower))
}

#[cfg(test)]
mod tests {
    use super::{super::zones::tests::capacity, *};
    use crate::network::testing::{endpoint, slice};

    /// A new slice with an endpoint in each of these zones, named by one letter.
    fn draft(zones: &str) -> Draft {
        let zoned =
            |(number, zone): (usize, char)| Endpoint { zone: Some(zone.to_string().into()), ..endpoint(number) };
        let endpoints = zones.chars().enumerate().map(zoned).collect();
        Draft { base: None, address_type: AddressType::IPv4, ports: vec![], endpoints }
    }

    fn stored(draft: Draft) -> Draft {
        Draft { base: Some(slice(0, vec![], draft.endpoints.clone())), ..draft }
    }

    fn served(draft: &Draft) -> String {
        draft.endpoints.iter().map(|it| it.hints.as_ref().map_or("-", |it| &it.for_zones[0].name)).collect()
    }

    fn even() -> Capacity {
        capacity(&[("a", "1"), ("b", "1"), ("c", "1")])
    }

    #[test]
    fn a_zone_with_too_many_endpoints_lends_them() {
        for (zones, expected) in [("abc", "abc"), ("aaaabc", "aabcbc"), ("aaabbcc", "aaabbcc")] {
            let mut draft = draft(zones);
            balance(&even(), &mut [&mut draft]).unwrap();
            assert_eq!(served(&draft), expected);
        }
    }

    #[test]
    fn valid_hints_stay_whoever_chose_them() {
        let mut theirs = draft("aaa");
        for (endpoint, zone) in theirs.endpoints.iter_mut().zip(["c", "a", "b"]) {
            endpoint.hints = hints(Some(&zone.into()), None);
        }
        let (mut theirs, mut added) = (stored(theirs), draft("abc"));
        balance(&even(), &mut [&mut theirs, &mut added]).unwrap();
        assert_eq!([served(&theirs), served(&added)], ["cab", "abc"]);
    }

    #[test]
    fn hints_follow_a_change_in_capacity() {
        let mut slice = draft("aabbcc");
        balance(&even(), &mut [&mut slice]).unwrap();
        let mut slice = stored(slice);
        balance(&capacity(&[("a", "4"), ("b", "1"), ("c", "1")]), &mut [&mut slice]).unwrap();
        assert_eq!(served(&slice), "aabaca");
    }

    #[test]
    fn an_endpoint_with_no_zone_prevents_hints() {
        let mut slice = draft("abc");
        slice.endpoints[0].zone = None;
        assert_eq!(balance(&even(), &mut [&mut slice]), Err(NoHintsReason::EndpointWithoutZone));
    }

    #[test]
    fn balancing_twice_changes_nothing() {
        let mut random = shoal_seams::Rng::with_seed(1);
        for _ in 0..500 {
            let cpus = [(); 3].map(|()| random.u8(1..9).to_string());
            let capacity = capacity(&[("a", &cpus[0]), ("b", &cpus[1]), ("c", &cpus[2])]);
            let mut zones = || (0..random.usize(1..20)).map(|_| random.char('a'..='d')).collect::<String>();
            let mut drafts = [(); 3].map(|()| draft(&zones()));
            if balance(&capacity, &mut drafts.each_mut()).is_ok() {
                let mut drafts = drafts.map(stored);
                balance(&capacity, &mut drafts.each_mut()).unwrap();
                assert!(drafts.iter().all(Draft::is_unchanged), "{cpus:?} {:?}", drafts.each_ref().map(served));
            }
        }
    }
}
