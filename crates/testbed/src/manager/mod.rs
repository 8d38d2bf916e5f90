//! The controller managers that a cluster can run: stock, or a shoal fleet.

mod binary;
mod fleet;
mod member;
mod metrics;
mod stock;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Result, bail};

pub use self::binary::{shoal_binary, workspace_binary};
pub use self::fleet::{Fleet, FleetOptions, FleetStatus, IsolatedNamespace, Location, WorkerStatus};
pub use self::member::{Member, MemberRole, MemberSpec};
pub use self::metrics::Metrics;
pub use self::stock::{Stock, StockOptions};

/// Flags for either manager that give a Lease of 6 s and a timer of 4 s: as short as a busy machine can keep up with.
pub const SHORT_TIMERS: [&str; 3] =
    ["--leader-elect-lease-duration=6s", "--leader-elect-renew-deadline=4s", "--leader-elect-retry-period=400ms"];
use crate::Process;

/// Which manager to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ManagerKind {
    /// A shoal fleet.
    Shoal,
    /// kube-controller-manager.
    Stock,
}

impl FromStr for ManagerKind {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "shoal" => Ok(Self::Shoal),
            "stock" => Ok(Self::Stock),
            _ => bail!("there is no manager called {name:?}; use shoal or stock"),
        }
    }
}

impl fmt::Display for ManagerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shoal => "shoal",
            Self::Stock => "stock",
        })
    }
}

/// A running manager of either kind.
pub enum Manager {
    /// A shoal fleet.
    Shoal(Fleet),
    /// kube-controller-manager.
    Stock(Stock),
}

impl Manager {
    /// Which one it is.
    pub fn kind(&self) -> ManagerKind {
        match self {
            Self::Shoal(_) => ManagerKind::Shoal,
            Self::Stock(_) => ManagerKind::Stock,
        }
    }

    /// Its processes, including any that have ended.
    pub fn processes(&self) -> Vec<Arc<Process>> {
        match self {
            Self::Shoal(fleet) => fleet.members().iter().map(Member::process).collect(),
            Self::Stock(stock) => vec![stock.process()],
        }
    }

    /// Fails if any of its processes ended without being told to.
    pub fn check(&self) -> Result<()> {
        self.processes().iter().try_for_each(|process| process.check())
    }
}
