//! The kernel's main routing table. Only routes that bear our protocol number are ever changed.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::{
    Handle, RouteMessageBuilder, RouteNextHopBuilder,
    packet_route::route::{RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol},
};

/// One netlink attribute holds no more, and the kernel spreads flows no better over more.
const MOST_NEXT_HOPS: usize = 128;

const LOCAL_TABLE: u8 = 255;
/// ESRCH.
const NO_SUCH_ROUTE: i32 = 3;

pub struct Kernel {
    handle: Handle,
    protocol: RouteProtocol,
}

/// Where the kernel's routes lead, by who made them.
#[derive(Default)]
pub struct Table {
    pub ours: BTreeSet<IpNet>,
    /// The gateway's own addresses are among these.
    pub foreign: BTreeSet<IpNet>,
    /// The networks that the gateway is on.
    connected: Vec<IpNet>,
}

impl Table {
    /// The kernel refuses a whole route if one of its next hops is not.
    pub fn is_neighbour(&self, address: IpAddr) -> bool {
        self.connected.iter().any(|network| network.contains(&address))
    }

    pub fn ensure_free(&self, destination: IpNet) -> Result<()> {
        let is_taken = self.foreign.contains(&destination) && !self.ours.contains(&destination);
        ensure!(!is_taken, "the gateway has a route to {destination} that is not this provider's");
        Ok(())
    }
}

impl Kernel {
    pub fn connect(protocol: u8) -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self { handle, protocol: protocol.into() })
    }

    pub async fn table(&self) -> Result<Table> {
        let (mut routes, mut table) = (self.handle.route().get(RouteMessage::default()).execute(), Table::default());
        while let Some(route) = routes.try_next().await.context("cannot read the routing table")? {
            // A clone only remembers a path's MTU, or a redirect.
            let is_clone = route.header.flags.contains(RouteFlags::Cloned);
            let Some(destination) = destination(&route).filter(|_| !is_clone) else { continue };
            let is_indirect =
                |it: &RouteAttribute| matches!(it, RouteAttribute::Gateway(_) | RouteAttribute::MultiPath(_));
            match route.header.table {
                RouteHeader::RT_TABLE_MAIN if route.header.protocol == self.protocol => {
                    _ = table.ours.insert(destination)
                }
                RouteHeader::RT_TABLE_MAIN => {
                    table.foreign.insert(destination);
                    table.connected.extend((!route.attributes.iter().any(is_indirect)).then_some(destination));
                }
                LOCAL_TABLE => _ = table.foreign.insert(destination),
                _ => {}
            }
        }
        Ok(table)
    }

    /// Leads `destination` to `via`, or with none removes our route to it. `table` is what the kernel has now.
    pub async fn set(&self, destination: IpNet, via: &[IpAddr], table: &Table) -> Result<()> {
        // A replacement takes the first route to the destination, whoever made it.
        let replaces = table.ours.contains(&destination) && !table.foreign.contains(&destination) && !via.is_empty();
        if !replaces {
            // The kernel deletes only a route with our protocol number.
            match self.handle.route().del(self.route(destination)?.build()).execute().await {
                Err(rtnetlink::Error::NetlinkError(error)) if error.raw_code() == -NO_SUCH_ROUTE => {}
                deleted => deleted.with_context(|| format!("cannot delete the route to {destination}"))?,
            }
        }
        if via.is_empty() {
            return Ok(());
        }
        let mut route = self.route(destination)?;
        let family = route.get_mut().header.address_family;
        let hop = |address: &IpAddr| RouteNextHopBuilder::new(family).via(*address).map(RouteNextHopBuilder::build);
        let hops = via.iter().take(MOST_NEXT_HOPS).map(hop).collect::<Result<_, _>>()?;
        let request = self.handle.route().add(route.multipath(hops).build());
        let request = if replaces { request.replace() } else { request };
        request.execute().await.with_context(|| format!("cannot route {destination} to {via:?}"))
    }

    fn route(&self, destination: IpNet) -> Result<RouteMessageBuilder> {
        let route = RouteMessageBuilder::<IpAddr>::new().protocol(self.protocol);
        Ok(route.destination_prefix(destination.addr(), destination.prefix_len())?)
    }
}

fn destination(route: &RouteMessage) -> Option<IpNet> {
    let address = route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(address)) => Some(IpAddr::from(*address)),
        RouteAttribute::Destination(RouteAddress::Inet6(address)) => Some(IpAddr::from(*address)),
        _ => None,
    });
    IpNet::new(address?, route.header.destination_prefix_length).ok()
}
