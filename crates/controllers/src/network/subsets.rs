//! The canonical form of an Endpoints object's subsets, and their limit in size.

use std::collections::BTreeMap;

use shoal_runtime::kinds::endpoints::{Address, Port, Subset};

/// Regroups subsets so that each port is in just one, together with the ports that have the very same addresses.
///
/// Everything is sorted, so subsets that mean the same come out equal. An address that is given as both ready and not
/// ready is not ready.
pub(super) fn repack(subsets: &[Subset]) -> Vec<Subset> {
    let mut by_port: BTreeMap<Option<&Port>, Vec<(&Address, bool)>> = BTreeMap::new();
    for subset in subsets {
        // A headless Service may have addresses and no port.
        for port in subset.ports.iter().map(Some).chain(subset.ports.is_empty().then_some(None)) {
            by_port.entry(port).or_default().extend(subset.members());
        }
    }

    let mut groups: Vec<(Vec<_>, Vec<Port>)> = Vec::new();
    for (port, mut members) in by_port.into_iter().filter(|(_, members)| !members.is_empty()) {
        members.sort_by_key(|&(address, ready)| (address.identity(), ready));
        members.dedup_by_key(|&mut (address, _)| address.identity());
        match groups.iter_mut().find(|(others, _)| *others == members) {
            Some((_, ports)) => ports.extend(port.cloned()),
            None => groups.push((members, port.into_iter().cloned().collect())),
        }
    }

    let subset = |(members, ports): (Vec<(&Address, bool)>, _)| {
        let those = |wanted| members.iter().filter(|(_, ready)| *ready == wanted).map(|&(it, _)| it.clone()).collect();
        Subset { addresses: those(true), not_ready_addresses: those(false), ports }
    };
    groups.into_iter().map(subset).collect()
}

/// Cuts subsets down to `capacity` addresses in all, and says whether any had to go. Those that are not ready go
/// first, and each subset loses its share.
pub(super) fn truncate(subsets: &mut Vec<Subset>, capacity: usize) -> bool {
    let total: usize = subsets.iter().map(|subset| subset.addresses.len() + subset.not_ready_addresses.len()).sum();
    if total <= capacity {
        return false;
    }
    let room = share_out(subsets.iter_mut().map(|subset| &mut subset.addresses).collect(), capacity);
    share_out(subsets.iter_mut().map(|subset| &mut subset.not_ready_addresses).collect(), room);
    subsets.retain(|subset| subset.members().next().is_some());
    true
}

/// Shortens the lists in proportion until they fit in `room`, and returns what is left of it.
fn share_out(lists: Vec<&mut Vec<Address>>, room: usize) -> usize {
    let total = lists.iter().map(|list| list.len()).sum::<usize>().max(1);
    lists.into_iter().fold(room, |left, list| {
        list.truncate((list.len() * room).div_ceil(total).min(left));
        left - list.len()
    })
}

/// Whether some address is ready on some port in `old`, but not in `new`, which must be [repacked](repack).
pub(super) fn withdraws(old: &[Subset], new: &[Subset]) -> bool {
    let keeps = |was: &Subset, now: &Subset| {
        was.addresses.iter().all(|it| now.addresses.binary_search_by_key(&it.identity(), Address::identity).is_ok())
    };
    let stays = |was: &Subset| match was.ports.as_slice() {
        [] => new.iter().any(|now| keeps(was, now)),
        ports => ports.iter().all(|port| new.iter().any(|now| now.ports.contains(port) && keeps(was, now))),
    };
    old.iter().any(|was| !was.addresses.is_empty() && !stays(was))
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::{super::testing::port, *};

    fn subset(ready: Range<u32>, not_ready: Range<u32>, ports: &[i32]) -> Subset {
        let addresses = |range: Range<u32>| {
            range.map(|number| Address { ip: format!("{number:05}").into(), ..Address::default() }).collect()
        };
        let ports = ports.iter().copied().map(port).collect();
        Subset { addresses: addresses(ready), not_ready_addresses: addresses(not_ready), ports }
    }

    #[test]
    fn ports_with_the_same_addresses_share_a_subset() {
        let packed = repack(&[subset(1..2, 0..0, &[443, 80]), subset(0..1, 2..3, &[80, 9090, 443])]);
        assert_eq!(packed, [subset(0..2, 2..3, &[80, 443]), subset(0..1, 2..3, &[9090])]);
        assert_eq!(repack(&packed), packed);
    }

    #[test]
    fn addresses_need_no_port_but_ports_need_an_address() {
        assert_eq!(repack(&[subset(0..2, 0..0, &[]), subset(0..0, 0..0, &[80])]), [subset(0..2, 0..0, &[])]);
    }

    #[test]
    fn an_address_in_doubt_is_not_ready() {
        assert_eq!(repack(&[subset(0..2, 0..0, &[80]), subset(0..0, 1..2, &[80])]), [subset(0..1, 1..2, &[80])]);
    }

    #[test]
    fn truncation_prefers_ready_addresses_and_is_proportional() {
        let truncated = |mut subsets: Vec<Subset>| truncate(&mut subsets, 10).then_some(subsets);
        assert_eq!(truncated(vec![subset(0..5, 5..10, &[1])]), None);
        assert_eq!(truncated(vec![subset(0..8, 8..20, &[1])]), Some(vec![subset(0..8, 8..10, &[1])]));
        assert_eq!(
            truncated(vec![subset(0..15, 20..25, &[1]), subset(0..5, 0..0, &[2]), subset(0..0, 0..5, &[3])]),
            Some(vec![subset(0..8, 0..0, &[1]), subset(0..2, 0..0, &[2])])
        );
    }

    #[test]
    fn only_the_loss_of_a_ready_address_or_port_is_a_withdrawal() {
        let old = [subset(0..2, 2..3, &[80])];
        assert!(!withdraws(&old, &[subset(0..2, 0..0, &[80])]));
        assert!(!withdraws(&old, &[subset(0..4, 0..0, &[80, 443])]));
        assert!(withdraws(&old, &[subset(0..1, 1..3, &[80])]));
        assert!(withdraws(&old, &[subset(0..2, 2..3, &[81])]));
        assert!(withdraws(&[subset(0..1, 0..0, &[])], &[]));
    }
}
