//! One IP family's part of `--cluster-cidr`, cut into equal blocks that are known by number.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::Range,
};

use ipnet::IpNet;

use crate::settings::{FlagError, NodeSettings};

/// Stock's bound on the number of IPv6 blocks, as a power of two. A cluster must be able to go back to it.
const MAX_IPV6_BITS: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, derive_more::Display)]
#[display("{range}")]
pub(super) struct Pool {
    range: IpNet,
    /// The prefix length of a block.
    mask: u8,
    /// The Services' range of this family. It may overlap the pool, and no Node gets a block that it touches.
    services: Option<IpNet>,
}

impl NodeSettings {
    /// Whether Nodes get the same ranges under `other`, however its flags spell them.
    pub fn allocates_as(&self, other: &Self) -> bool {
        matches!((pools(self), pools(other)), (Ok(ours), Ok(theirs)) if ours == theirs)
    }
}

/// The pools that the flags give, in their order.
pub(super) fn pools(settings: &NodeSettings) -> Result<Vec<Pool>, FlagError> {
    let NodeSettings { cluster_cidr: pods, service_cluster_ip_range: services, .. } = settings;
    if pods.is_empty() {
        return Err(FlagError::new("cluster-cidr", "--allocate-node-cidrs needs a range to allocate from"));
    }
    for (flag, ranges) in [("cluster-cidr", pods), ("service-cluster-ip-range", services)] {
        if let Some((a, b)) = two_of_a_family(ranges) {
            let fault = if overlap(a, b) { "overlap" } else { "are of one IP family" };
            return Err(FlagError::new(flag, format!("{a} and {b} {fault}; give at most one range for each family")));
        }
    }

    let general = ("node-cidr-mask-size", settings.node_cidr_mask_size);
    let ipv4 = ("node-cidr-mask-size-ipv4", settings.node_cidr_mask_size_ipv4);
    let ipv6 = ("node-cidr-mask-size-ipv6", settings.node_cidr_mask_size_ipv6);
    // To stock, 0 means unset.
    let given = |(flag, mask): (&'static str, Option<u8>)| Some((flag, mask.filter(|&mask| mask > 0)?));
    if given(general).is_some() && (pods.len() > 1 || given(ipv4).or(given(ipv6)).is_some()) {
        return Err(FlagError::new(general.0, "it goes with neither a second range nor a family's own mask size"));
    }
    let pool = |range: &IpNet| {
        let (own, other, default) = if is_ipv4(range) { (ipv4, ipv6, 24) } else { (ipv6, ipv4, 64) };
        if pods.len() == 1 && given(other).is_some() {
            return Err(FlagError::new(other.0, "--cluster-cidr has no range of that IP family"));
        }
        let (flag, mask) = given(general).or(given(own)).unwrap_or((own.0, default));
        let shortest = range.prefix_len();
        let longest = if is_ipv4(range) { 32 } else { (shortest + MAX_IPV6_BITS).min(128) };
        if !(shortest..=longest).contains(&mask) {
            let problem =
                format!("--cluster-cidr's {range} takes a mask size from {shortest} to {longest}, not {mask}");
            return Err(FlagError::new(flag, problem));
        }
        Ok(Pool { range: *range, mask, services: services.iter().find(|it| is_ipv4(it) == is_ipv4(range)).copied() })
    };
    pods.iter().map(pool).collect()
}

fn two_of_a_family(ranges: &[IpNet]) -> Option<(&IpNet, &IpNet)> {
    let mut pairs = ranges.iter().enumerate().flat_map(|(at, a)| ranges[at + 1..].iter().map(move |b| (a, b)));
    pairs.find(|(a, b)| is_ipv4(a) == is_ipv4(b))
}

fn is_ipv4(range: &IpNet) -> bool {
    range.addr().is_ipv4()
}

fn overlap(a: &IpNet, b: &IpNet) -> bool {
    a.contains(b) || b.contains(a)
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl Pool {
    /// How many blocks it has.
    pub fn size(&self) -> u128 {
        self.span(&self.range).end
    }

    /// How many blocks `taken` or the Services' range touches.
    pub fn used(&self, taken: &[IpNet]) -> u128 {
        self.size() - self.gaps(taken).iter().map(|gap| gap.end.saturating_sub(gap.start)).sum::<u128>()
    }

    /// The blocks that neither `taken` nor the Services' range touches: those from `start` on, and then those before
    /// it.
    pub fn free(&self, taken: &[IpNet], start: u128) -> impl Iterator<Item = u128> + use<> {
        let gaps = self.gaps(taken);
        let later = gaps.clone().into_iter().flat_map(move |gap| gap.start.max(start)..gap.end);
        later.chain(gaps.into_iter().flat_map(move |gap| gap.start..gap.end.min(start)))
    }

    /// The runs of free blocks, in order. Some are empty.
    fn gaps(&self, taken: &[IpNet]) -> Vec<Range<u128>> {
        let taken = taken.iter().chain(&self.services).filter(|it| overlap(it, &self.range));
        let mut spans: Vec<_> = taken.map(|it| self.span(it)).collect();
        spans.sort_unstable_by_key(|span| span.start);
        let (mut gaps, mut next, end) = (Vec::new(), 0, self.size());
        for span in spans.into_iter().chain(std::iter::once(end..end)) {
            gaps.push(next..span.start);
            next = next.max(span.end);
        }
        gaps
    }

    pub fn block(&self, number: u128) -> IpNet {
        let first = bits(self.range.network()) + (number << self.host_bits());
        let address = match self.range {
            IpNet::V4(_) => IpAddr::V4(Ipv4Addr::from_bits(first as u32)),
            IpNet::V6(_) => IpAddr::V6(Ipv6Addr::from_bits(first)),
        };
        IpNet::new_assert(address, self.mask)
    }

    /// The blocks that an overlapping range touches. A Node's may date from another mask size.
    fn span(&self, range: &IpNet) -> Range<u128> {
        let inner = if range.contains(&self.range) { &self.range } else { range };
        let number = |address| (bits(address) - bits(self.range.network())) >> self.host_bits();
        number(inner.network())..number(inner.broadcast()) + 1
    }

    fn host_bits(&self) -> u8 {
        self.range.max_prefix_len() - self.mask
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    fn parse(flags: &str) -> Result<Vec<Pool>, FlagError> {
        pools(&Settings::parse(flags.split(' ')).nodes)
    }

    #[test]
    fn each_family_has_its_own_mask_size() {
        let second_blocks = |flags| parse(flags).unwrap().iter().map(|it| it.block(1).to_string()).collect::<Vec<_>>();
        assert_eq!(second_blocks("--cluster-cidr=fd00::/56,10.0.0.0/8"), ["fd00:0:0:1::/64", "10.0.1.0/24"]);
        assert_eq!(second_blocks("--cluster-cidr=10.0.0.0/8 --node-cidr-mask-size=32"), ["10.0.0.1/32"]);
        assert_eq!(second_blocks("--cluster-cidr=fd00::/112 --node-cidr-mask-size-ipv6=120"), ["fd00::100/120"]);
    }

    #[test]
    fn the_blocks_of_the_services_range_are_never_free() {
        let free = |services: &str| {
            let flags = format!("--cluster-cidr=10.0.0.0/22 --service-cluster-ip-range=fd00::/108,{services}");
            parse(&flags).unwrap()[0].free(&[], 0).collect::<Vec<_>>()
        };
        assert_eq!(["10.0.1.16/28", "10.0.0.0/23", "10.0.0.0/8"].map(free), [vec![0, 2, 3], vec![2, 3], vec![]]);
    }

    #[test]
    fn a_bad_flag_is_named() {
        for (cluster, more, flag) in [
            ("", "", "cluster-cidr"),
            ("10.0.0.0/8,10.1.0.0/16", "", "cluster-cidr"),
            ("10.0.0.0/8,fd00::/56,fd01::/56", "", "cluster-cidr"),
            ("10.0.0.0/16", " --service-cluster-ip-range=10.1.0.0/16,10.1.0.0/16", "service-cluster-ip-range"),
            ("10.0.0.0/8,fd00::/56", " --node-cidr-mask-size=24", "node-cidr-mask-size"),
            ("10.0.0.0/8", " --node-cidr-mask-size=24 --node-cidr-mask-size-ipv4=24", "node-cidr-mask-size"),
            ("10.0.0.0/8", " --node-cidr-mask-size=33", "node-cidr-mask-size"),
            ("10.0.0.0/8", " --node-cidr-mask-size-ipv6=64", "node-cidr-mask-size-ipv6"),
            ("10.0.0.0/25", "", "node-cidr-mask-size-ipv4"),
            ("fd00::/47", "", "node-cidr-mask-size-ipv6"),
        ] {
            let error = parse(&format!("--cluster-cidr={cluster}{more}")).unwrap_err().to_string();
            assert!(error.ends_with(&format!("--{flag}")), "{cluster}{more}: {error}");
        }
    }

    #[test]
    fn the_free_blocks_are_just_those_that_nothing_overlaps() {
        let pool = parse("--cluster-cidr=10.0.4.0/22 --node-cidr-mask-size=26").unwrap()[0];
        let mut random = shoal_seams::Rng::with_seed(1);
        for _ in 0..500 {
            let (count, start) = (random.usize(..6), random.u128(..=16));
            let mut range = || IpNet::new_assert([10, 0, random.u8(3..9), random.u8(..)].into(), random.u8(21..=32));
            let taken: Vec<_> = (0..count).map(|_| range()).chain("::/0".parse::<IpNet>()).collect();
            let is_free = |number: &u128| !taken.iter().any(|range| overlap(range, &pool.block(*number)));
            let expected: Vec<_> = (start..16).chain(0..start).filter(is_free).collect();
            assert_eq!(pool.free(&taken, start).collect::<Vec<_>>(), expected, "{taken:?} from {start}");
            assert_eq!(pool.used(&taken), 16 - expected.len() as u128, "{taken:?}");
        }
    }
}
