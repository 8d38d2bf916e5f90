//! Calls to the leading coordinator, and waiting for it to finish a change, even across a change of leader.

use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use shoal_api::{
    Audience, ClusterError, DialError, Directory,
    v1::{self, admin_client::AdminClient},
};
use shoal_controllers::settings::go;
use shoal_runtime::Client;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status, transport::Channel};

use super::{Format, printable};
use crate::flags::FleetFlags;

/// An admin command answers within 5 s, even if only to say that there is no fleet.
const COMMAND_TIMEOUT: Duration = Duration::from_millis(4500);

/// Shorter, so that a silent API server is named as the cause.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

/// Short beside a planned move. It grows with the wait, up to [`PROGRESS_INTERVAL`].
const POLL: Duration = Duration::from_millis(50);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// What every command that changes something takes.
#[derive(Args, Clone, Copy)]
pub struct Waiting {
    /// Give up waiting after this long; the change goes on
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = go::period)]
    timeout: Duration,
    /// Return once the change is recorded, and not when it is done
    #[arg(long)]
    pub no_wait: bool,
    #[command(flatten)]
    pub format: Format,
}

/// A fleet, as an admin command reaches it.
pub struct Remote {
    pub client: Client,
    pub directory: Directory,
    admin: Option<AdminClient<Channel>>,
}

impl Remote {
    pub async fn new(fleet: &FleetFlags) -> Result<Self> {
        let client = fleet.client().await?;
        Ok(Self { directory: fleet.directory(&client, REQUEST_TIMEOUT), client, admin: None })
    }

    /// Connects with the weakest certificate that the user may read.
    pub async fn reader(&self) -> Result<AdminClient<Channel>, DialError> {
        let leader = self.directory.leader().await?;
        let credentials = match self.directory.credentials(Audience::Viewer).await {
            Err(error @ (DialError::Cluster(ClusterError::Refused(..)) | DialError::NoCredentials(_))) => {
                self.directory.credentials(Audience::Admin).await.map_err(|_| error)?
            }
            other => other?,
        };
        leader.connect(&credentials).await.map(AdminClient::new)
    }

    /// Makes one call with the admin certificate.
    pub async fn change<T>(&self, call: impl AsyncFnOnce(AdminClient<Channel>) -> Result<T, Status>) -> Result<T> {
        let channel = bounded(async { Ok(self.directory.dial(Audience::Admin).await?) }).await?;
        call(AdminClient::new(channel)).await.map_err(refusal)
    }

    pub async fn status(&mut self) -> Result<v1::FleetStatus> {
        bounded(async {
            let mut admin = match self.admin.take() {
                Some(admin) => admin,
                None => self.reader().await?,
            };
            let status = admin.get_status(v1::GetStatusRequest {}).await.map_err(refusal)?.into_inner();
            self.admin = Some(admin);
            Ok(status)
        })
        .await
    }

    /// Waits until `outstanding` finds nothing left to wait for, and prints what it does find. Returns the last status.
    pub async fn until(
        &mut self,
        waiting: Waiting,
        outstanding: impl Fn(&v1::FleetStatus) -> Result<Option<String>>,
    ) -> Result<v1::FleetStatus> {
        let (started, mut said) = (Instant::now(), (String::new(), Instant::now()));
        loop {
            let news = match self.status().await {
                Ok(status) => match outstanding(&status)?.filter(|_| !waiting.no_wait) {
                    Some(news) => news,
                    None => return Ok(status),
                },
                Err(error) => error.to_string(),
            };
            if started.elapsed() > waiting.timeout {
                return Err(anyhow!("not done at --timeout, though the change stands: {news}"));
            }
            if news != said.0 && said.1.elapsed() > PROGRESS_INTERVAL {
                eprintln!("{}", printable(&news));
                said = (news, Instant::now());
            }
            sleep((started.elapsed() / 20).clamp(POLL, PROGRESS_INTERVAL)).await;
        }
    }
}

pub async fn bounded<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let late =
        |_| anyhow!("the fleet did not answer within {COMMAND_TIMEOUT:?}: check the API server and the coordinators");
    timeout(COMMAND_TIMEOUT, command).await.map_err(late)?
}

pub fn refusal(status: Status) -> anyhow::Error {
    match status.code() {
        Code::NotFound | Code::FailedPrecondition | Code::InvalidArgument => anyhow!("{}", status.message()),
        Code::Unimplemented => anyhow!("the leading coordinator runs a release that lacks this command: upgrade it"),
        _ => anyhow!("the coordinator could not answer: {}; try again, or see its log", status.message()),
    }
}
