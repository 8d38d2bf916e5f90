//! Calls to the leading coordinator, and waiting for it to finish a change, even across a change of leader.

use std::{pin::pin, time::Duration};

use anyhow::{Result, anyhow};
use clap::Args;
use futures::future::{Either, select};
use shoal_api::{
    Audience, ClusterError, Credentials, DialError, Directory, LeaderAddress,
    v1::{self, admin_client::AdminClient},
};
use shoal_controllers::settings::go;
use shoal_daemon::FleetFlags;
use shoal_runtime::{Client, ClientOptions};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Response, Status, transport::Channel};

use super::{
    Format,
    cluster::{Cluster, GET_TIMEOUT},
    printable, tunnel,
};

/// An admin command answers within 5 s, even if only to say that there is no fleet.
const COMMAND_TIMEOUT: Duration = Duration::from_millis(4500);

/// A direct connection that has taken this long is raced by a port-forward, since a firewall may never refuse it.
const HEAD_START: Duration = Duration::from_millis(250);

/// Ends in time for the command to say which of the two failed how.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(3);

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
    options: ClientOptions,
    admin: Option<AdminClient<Channel>>,
}

impl Remote {
    pub async fn new(fleet: &FleetFlags) -> Result<Self> {
        let client = fleet.client().await?;
        Ok(Self {
            directory: fleet.directory(&client, GET_TIMEOUT),
            client,
            options: fleet.client_options(),
            admin: None,
        })
    }

    pub fn cluster(&self) -> Cluster {
        Cluster(self.client.kube())
    }

    /// Connects with the weakest certificate that the user may read.
    async fn reader(&self) -> Result<AdminClient<Channel>, DialError> {
        let leader = self.directory.leader().await?;
        let credentials = match self.directory.credentials(Audience::Viewer).await {
            Err(error @ (DialError::Cluster(ClusterError::Refused(..)) | DialError::NoCredentials(_))) => {
                self.directory.credentials(Audience::Admin).await.map_err(|_| error)?
            }
            other => other?,
        };
        self.connect(&leader, &credentials).await
    }

    /// Connects directly or through the API server, whichever works first.
    async fn connect(
        &self,
        leader: &LeaderAddress,
        credentials: &Credentials,
    ) -> Result<AdminClient<Channel>, DialError> {
        let direct = pin!(leader.connect(credentials));
        let forwarded = pin!(async {
            sleep(HEAD_START).await;
            let late = |_| anyhow!("no answer within {TUNNEL_TIMEOUT:?}");
            timeout(TUNNEL_TIMEOUT, self.forward(leader, credentials)).await.map_err(late)?
        });
        let (direct, forwarded) = match select(direct, forwarded).await {
            Either::Left((Ok(channel), _)) | Either::Right((Ok(Some(channel)), _)) => {
                return Ok(AdminClient::new(channel));
            }
            Either::Left((direct, forwarded)) => (direct, forwarded.await),
            Either::Right((forwarded, direct)) => (direct.await, forwarded),
        };
        match (direct, forwarded) {
            (Ok(channel), _) | (_, Ok(Some(channel))) => Ok(AdminClient::new(channel)),
            (Err(DialError::Unreachable { leader, cause }), Err(error)) => {
                Err(DialError::Unreachable { leader, cause: format!("{cause}; nor by port-forward: {error}") })
            }
            (Err(error), _) => Err(error),
        }
    }

    /// Connects to the leader's pod, if it runs in one.
    async fn forward(&self, leader: &LeaderAddress, credentials: &Credentials) -> Result<Option<Channel>> {
        let namespace = self.directory.namespace();
        let Some(pod) = tunnel::find_pod(&self.cluster(), namespace, leader).await? else { return Ok(None) };
        tunnel::connect(&self.options, (namespace, &pod), leader, credentials).await.map(Some)
    }

    /// Makes one call with the admin certificate.
    pub async fn change<T>(&self, call: impl AsyncFnOnce(AdminClient<Channel>) -> Result<T, Status>) -> Result<T> {
        let admin = bounded(async {
            let leader = self.directory.leader().await?;
            Ok(self.connect(&leader, &self.directory.credentials(Audience::Admin).await?).await?)
        });
        call(admin.await?).await.map_err(refusal)
    }

    /// Makes one call that only reads, on a connection that is kept for as long as it works.
    pub async fn ask<T>(
        &mut self,
        call: impl AsyncFnOnce(&mut AdminClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        bounded(async {
            let mut admin = match self.admin.take() {
                Some(admin) => admin,
                None => self.reader().await?,
            };
            let reply = call(&mut admin).await.map_err(refusal)?.into_inner();
            self.admin = Some(admin);
            Ok(reply)
        })
        .await
    }

    pub async fn status(&mut self) -> Result<v1::FleetStatus> {
        self.ask(async |admin| admin.get_status(v1::GetStatusRequest {}).await).await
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

/// The leader was found, or was being looked for, and no answer came.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unanswered(String);

/// Whether a command failed for want of a fleet to talk to.
pub fn is_out_of_reach(error: &anyhow::Error) -> bool {
    error.is::<DialError>() || error.is::<ClusterError>() || error.is::<Unanswered>()
}

pub async fn bounded<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| {
        Unanswered(format!(
            "the fleet did not answer within {COMMAND_TIMEOUT:?}: check the API server and the coordinators"
        ))
    };
    timeout(COMMAND_TIMEOUT, command).await.map_err(late)?
}

fn refusal(status: Status) -> anyhow::Error {
    match status.code() {
        Code::NotFound | Code::FailedPrecondition | Code::InvalidArgument => anyhow!("{}", status.message()),
        _ => Unanswered(format!("the coordinator could not answer: {}; try again, or see its log", status.message()))
            .into(),
    }
}
