//! `shoal version`.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Serialize;
use shoal_api::DialError;
use shoal_daemon::FleetFlags;

use super::{
    Format, Remote,
    cluster::text,
    output::{Cell, Show, table},
};

#[derive(Default, Serialize)]
struct Versions {
    client: &'static str,
    server: String,
    leader: String,
    workers: BTreeSet<String>,
}

/// As kubectl does, it prints what it has learnt before it fails.
pub async fn version(fleet: &FleetFlags, only_client: bool, format: Format) -> Result<()> {
    let mut versions = Versions { client: env!("CARGO_PKG_VERSION"), ..Versions::default() };
    let asked = if only_client { Ok(()) } else { versions.ask(fleet).await };
    format.print(&versions)?;
    asked
}

impl Versions {
    async fn ask(&mut self, fleet: &FleetFlags) -> Result<()> {
        let mut remote = Remote::new(fleet).await?;
        self.server = text(&remote.cluster().get("/version").await?.unwrap_or_default()["gitVersion"]).into();
        let status = match remote.status().await {
            // No fleet is no error here: the command is also run before an install.
            Err(error) if matches!(error.downcast_ref(), Some(DialError::NoLeader { .. })) => return Ok(()),
            status => status?,
        };
        self.leader = status.version;
        self.workers = status.workers.into_iter().map(|worker| worker.version).filter(|it| !it.is_empty()).collect();
        Ok(())
    }
}

impl Show for Versions {
    fn show(&self, _wide: bool) -> String {
        let workers = Vec::from_iter(self.workers.iter().map(String::as_str)).join(", ");
        let facts =
            [("Client:", self.client), ("Server:", &self.server), ("Leader:", &self.leader), ("Workers:", &workers)];
        let known = facts.into_iter().filter(|(_, version)| !version.is_empty());
        table(known.map(|(label, version)| [label, version].map(|it| Cell::from(it.to_owned()))))
    }
}
