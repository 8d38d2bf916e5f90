//! The addresses that load balancers may have.

use std::{net::IpAddr, str::FromStr};

use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv6AddrRange};

/// The addresses from one to another, both included.
#[derive(Clone, Copy, Debug)]
pub struct Range(IpAddrRange);

impl FromStr for Range {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ends = match text.split_once('-') {
            Some((first, last)) => first.parse().ok().zip(last.parse().ok()),
            // They are routed one by one, so the first and the last are as good as any.
            None => {
                text.parse::<IpNet>().ok().filter(|net| net.trunc() == *net).map(|net| (net.network(), net.broadcast()))
            }
        };
        match ends {
            Some((IpAddr::V4(first), IpAddr::V4(last))) if first <= last => {
                Ok(Self(Ipv4AddrRange::new(first, last).into()))
            }
            Some((IpAddr::V6(first), IpAddr::V6(last))) if first <= last => {
                Ok(Self(Ipv6AddrRange::new(first, last).into()))
            }
            _ => Err("use a CIDR such as 192.0.2.0/28, or a range such as 192.0.2.10-192.0.2.20"),
        }
    }
}

impl Range {
    pub fn contains(mut self, address: IpAddr) -> bool {
        let (first, last) = (self.0.clone().next(), self.0.next_back());
        first <= Some(address) && Some(address) <= last
    }

    /// Its addresses, if it is of that family.
    pub fn addresses(self, is_ipv6: bool) -> impl Iterator<Item = IpAddr> {
        self.0.take_while(move |address| address.is_ipv6() == is_ipv6)
    }
}

#[test]
fn a_range_has_both_of_its_ends() {
    let range = |text: &str| text.parse::<Range>();
    assert_eq!(range("192.0.2.0/30").unwrap().addresses(false).count(), 4);
    assert_eq!(range("2001:db8::/32").unwrap().addresses(false).count(), 0);
    let has = |address: &str| range("192.0.2.5-192.0.2.6").unwrap().contains(address.parse().unwrap());
    assert_eq!(["192.0.2.4", "192.0.2.5", "192.0.2.6", "::1"].map(has), [false, true, true, false]);
    assert!(["192.0.2.1/24", "192.0.2.6-192.0.2.5", "192.0.2.1-::1", ""].iter().all(|text| range(text).is_err()));
}
