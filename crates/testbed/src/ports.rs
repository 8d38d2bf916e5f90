//! Loopback ports for child processes to listen on.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;

use anyhow::{Context, Result};
use parking_lot::Mutex;

/// Below the kernel's ephemeral range, so that no outgoing connection takes a port before its server has bound it, or
/// while the server restarts.
const PORTS: Range<u16> = 12_000..32_000;
/// Enough to find a port even when nearly all are taken.
const ATTEMPTS: usize = 1000;

/// A loopback address that nothing listens on, and that this process has not handed out before.
pub fn free_address() -> Result<SocketAddr> {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    std::iter::repeat_with(|| SocketAddr::from((Ipv4Addr::LOCALHOST, fastrand::u16(PORTS))))
        .take(ATTEMPTS)
        .find(|address| GIVEN.lock().insert(address.port()) && TcpListener::bind(address).is_ok())
        .with_context(|| format!("found no free loopback port from {} to {}", PORTS.start, PORTS.end))
}
