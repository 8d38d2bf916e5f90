//! `shoal status`, `workers` and `shards`: once, or for as long as somebody watches.

use std::{cmp::Reverse, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use shoal_api::v1;
use shoal_daemon::FleetFlags;
use tokio::time::sleep;

use super::{Format, Remote, Unmet, emit, output::Show, printable, views::StatusView};

/// The leader answers from memory.
const POLL: Duration = Duration::from_millis(250);

/// Finding a leader takes requests to the API server.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Args, Clone, Copy)]
pub struct Watching {
    /// Then print each change, until interrupted
    #[arg(long, short)]
    watch: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn status(fleet: &FleetFlags, watching: Watching, check: bool) -> Result<()> {
    let shown = show(fleet, watching, |status| StatusView::new(fleet.fleet.to_string(), status)).await?;
    ensure!(shown.settled || !check, Unmet("the fleet is not settled".into()));
    Ok(())
}

pub async fn workers(fleet: &FleetFlags, watching: Watching) -> Result<()> {
    show(fleet, watching, |status| status.workers).await.map(drop)
}

pub async fn shards(fleet: &FleetFlags, watching: Watching) -> Result<()> {
    let view = |v1::FleetStatus { mut shards, .. }| {
        // Scripts find a slot by its position.
        if watching.format.is_for_people() {
            shards.sort_by_key(|shard| Reverse(shard.load));
        }
        shards
    };
    show(fleet, watching, view).await.map(drop)
}

/// Returns what it showed last. Once a watch has begun, it outlasts any loss of the leader.
async fn show<S: Show>(fleet: &FleetFlags, watching: Watching, view: impl Fn(v1::FleetStatus) -> S) -> Result<S> {
    let (mut remote, Watching { watch, format }) = (Remote::new(fleet).await?, watching);
    let (mut shown, mut complaint) = (view(remote.status().await?), None);
    let mut goes_on = emit(&format.render(&shown)?)? && watch;
    while goes_on {
        sleep(if complaint.is_some() { RETRY } else { POLL }).await;
        match remote.status().await.map(&view) {
            Ok(now) => {
                goes_on = format.render_since(&now, &shown)?.map_or(Ok(true), |news| emit(&news))?;
                (shown, complaint) = (now, None);
            }
            Err(error) => {
                let said = printable(&error.to_string());
                if complaint.as_ref() != Some(&said) {
                    eprintln!("warning: {said}");
                }
                complaint = Some(said);
            }
        }
    }
    Ok(shown)
}
