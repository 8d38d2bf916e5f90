//! The commands that ask the leading coordinator about the fleet.

mod locate;
mod output;
mod views;

use std::time::Duration;

use anyhow::{Result, anyhow};
use shoal_api::{
    Audience, ClusterError, DialError, Directory,
    v1::{self, admin_client::AdminClient},
};
use tonic::{Status, transport::Channel};

use self::views::{ShardView, StatusView, WorkerView};
pub use self::{
    locate::{Target, locate},
    output::{Format, printable},
};
use crate::flags::FleetFlags;

/// An admin command answers within 5 s, even if only to say that there is no fleet.
const COMMAND_TIMEOUT: Duration = Duration::from_millis(4500);

/// Shorter, so that a silent API server is named as the cause.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn status(fleet: &FleetFlags, format: Format) -> Result<()> {
    format.print(&StatusView::new(fleet.fleet.to_string(), fetch_status(fleet).await?))
}

pub async fn workers(fleet: &FleetFlags, format: Format) -> Result<()> {
    format.print(&fetch_status(fleet).await?.workers.into_iter().map(WorkerView::from).collect::<Vec<_>>())
}

pub async fn shards(fleet: &FleetFlags, format: Format) -> Result<()> {
    format.print(&fetch_status(fleet).await?.shards.into_iter().map(ShardView::from).collect::<Vec<_>>())
}

async fn fetch_status(fleet: &FleetFlags) -> Result<v1::FleetStatus> {
    bounded(async {
        let mut admin = connect(&fleet.directory(&fleet.client().await?, REQUEST_TIMEOUT)).await?;
        Ok(admin.get_status(v1::GetStatusRequest {}).await.map_err(refusal)?.into_inner())
    })
    .await
}

/// Connects with the weakest certificate that the user may read.
async fn connect(directory: &Directory) -> Result<AdminClient<Channel>, DialError> {
    let leader = directory.leader().await?;
    let credentials = match directory.credentials(Audience::Viewer).await {
        Err(error @ (DialError::Cluster(ClusterError::Refused(..)) | DialError::NoCredentials(_))) => {
            directory.credentials(Audience::Admin).await.map_err(|_| error)?
        }
        other => other?,
    };
    leader.connect(&credentials).await.map(AdminClient::new)
}

async fn bounded<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let late =
        |_| anyhow!("the fleet did not answer within {COMMAND_TIMEOUT:?}: check the API server and the coordinators");
    tokio::time::timeout(COMMAND_TIMEOUT, command).await.map_err(late)?
}

fn refusal(status: Status) -> anyhow::Error {
    anyhow!("the coordinator could not answer: {}; try again, or see its log", status.message())
}
