//! The kinds of fault, and which of them can strike together.

mod containment;
mod dependencies;
mod strike;

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

pub use self::strike::{Lingering, Strike};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// A worker gets SIGKILL
    Kill,
    /// A worker gets SIGTERM
    Terminate,
    /// A worker gets SIGSTOP, and SIGCONT after every timeout
    Freeze,
    /// A worker is drained and undrained
    Drain,
    /// Each process is restarted in turn
    RollingRestart,
    /// A worker is killed, and its creates reach the API server after its shards have moved
    HeldCreate,
    /// Each worker that writes in a new namespace is killed, until that is isolated
    Poison,
    /// The thread of a worker's controllers hangs in a read of a file, while its heartbeats go on
    Stall,
    /// A canary joins, and is killed
    CanaryDies,
    /// A worker is cut off from the coordinators
    CutCoordinator,
    /// A worker is cut off from the API server
    CutApi,
    /// A worker is cut off from both
    CutBoth,
    /// The leading coordinator gets SIGKILL
    KillLeader,
    /// The leading coordinator gets SIGSTOP, and SIGCONT after another has taken over
    FreezeLeader,
    /// The leading coordinator and a worker fall silent together, for good
    HostDies,
    /// Every coordinator is down for longer than a Lease lasts
    CoordinatorsDown,
    /// The fleet hands the cluster back to kube-controller-manager, and takes it over again
    Takeover,
    /// The API server is killed and started again
    ApiRestart,
    /// etcd is stopped and started again
    EtcdRestart,
    /// Shards move to and from a worker that uses a second API server, whose caches lag
    LaggingServer,
    /// The leader and a worker use a second API server, which loses its etcd and keeps its connections
    ServerLosesEtcd,
    /// Some of a worker's watches fall silent, while the next faults strike
    LaggingWatches,
    /// etcd is compacted, and watches that were behind cannot resume
    Compaction,
    /// etcd is restored from a snapshot that is older than a handoff
    Restore,
    /// Half of all requests get 429
    #[value(name = "storm-429")]
    #[serde(rename = "storm-429")]
    Storm429,
    /// Half of all requests get 500, and some writes lose their replies
    #[value(name = "storm-500")]
    #[serde(rename = "storm-500")]
    Storm500,
    /// The plan is deleted
    PlanDeleted,
    /// The clients' Secrets are deleted, and a worker restarts
    SecretsDeleted,
    /// The fence's policy and binding are deleted, and a worker is killed
    PolicyDeleted,
    /// The CA is deleted, which replaces every certificate, and a worker restarts
    CertificatesRotated,
    /// The fleet can write no ConfigMap, Secret or policy, and every process is killed and started again
    WebhookDown,
    /// The fleet can read none of its Secrets, and the leader and a worker are killed
    SecretsUnreadable,
    /// A ConfigMap cannot be decrypted, so that none can be listed, and a worker is killed
    Unlistable,
    /// A Secret cannot be decrypted, so that the API server is never ready, and every process is killed
    ServerUnready,
    /// A worker is killed, and the lists of one kind take longer than shards may be unserved
    SlowLists,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// What a fault stops, starts or edits, and so cannot share with another.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    /// Two faults get different ones, which leaves one to serve.
    OneWorker,
    EveryWorker,
    Coordinators,
    /// etcd, the API server, and the second API server.
    Servers,
    /// The plan, the Secrets and the fence.
    FleetObjects,
    /// It counts deaths or turns, or goes to the limit of what the fence covers, which a second fault would upset.
    Everything,
}

impl Fault {
    fn parts(self) -> &'static [Part] {
        use Part::*;
        match self {
            Self::Storm429 | Self::Storm500 => &[],
            Self::Kill
            | Self::Terminate
            | Self::Freeze
            | Self::Drain
            | Self::Stall
            | Self::CanaryDies
            | Self::CutCoordinator
            | Self::CutApi
            | Self::CutBoth
            | Self::LaggingWatches
            | Self::SlowLists => &[OneWorker],
            Self::KillLeader | Self::FreezeLeader | Self::CoordinatorsDown => &[Coordinators],
            Self::HostDies => &[OneWorker, Coordinators],
            Self::RollingRestart => &[EveryWorker, Coordinators],
            Self::ApiRestart | Self::EtcdRestart => &[Servers],
            Self::LaggingServer | Self::Compaction | Self::Unlistable => &[OneWorker, Servers],
            Self::ServerLosesEtcd => &[OneWorker, Coordinators, Servers],
            Self::ServerUnready => &[EveryWorker, Coordinators, Servers],
            Self::PlanDeleted => &[FleetObjects],
            Self::SecretsDeleted | Self::PolicyDeleted | Self::CertificatesRotated => &[OneWorker, FleetObjects],
            Self::SecretsUnreadable => &[OneWorker, Coordinators, FleetObjects],
            Self::WebhookDown => &[EveryWorker, Coordinators, FleetObjects],
            Self::HeldCreate | Self::Poison | Self::Takeover | Self::Restore => &[Everything],
        }
    }

    pub fn can_overlap(self, other: Self) -> bool {
        let excludes = |own: &[Part], others: &[Part]| {
            own.iter().any(|part| match part {
                Part::Everything => true,
                Part::OneWorker => others.contains(&Part::EveryWorker),
                part => others.contains(part),
            })
        };
        self != other && !excludes(self.parts(), other.parts()) && !excludes(other.parts(), self.parts())
    }
}
