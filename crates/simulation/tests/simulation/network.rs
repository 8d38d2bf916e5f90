//! Who can reach whom, and how well.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shoal_seams::Instant;
use tokio::{
    io::DuplexStream,
    sync::{mpsc, watch},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

type Listener = (Process, mpsc::UnboundedSender<DuplexStream>);

/// One life of a coordinator or a worker. The next has the same host.
#[derive(Clone)]
pub struct Process {
    pub host: Arc<str>,
    /// Cancelled once it is killed or has exited.
    pub ended: CancellationToken,
}

impl Process {
    pub fn new(host: &str) -> Self {
        Self { host: host.into(), ended: CancellationToken::new() }
    }

    pub fn kill(&self) {
        self.ended.cancel();
    }
}

/// One of a process's connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// To the API server, for the controllers.
    Controllers,
    /// To the API server, for the plan, the Leases and the fleet's other objects.
    Membership,
    /// Between a coordinator and its clients.
    Grpc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Impairment {
    /// Connections break, and no new one can be made.
    Cut(Route),
    /// Nothing passes, and nothing is lost.
    Stall(Route),
    /// The controllers' writes are held up on their way, even if their sender dies.
    HeldWrites,
    /// The events of this resource's watches are held up.
    StalledWatches(&'static str),
    /// This resource cannot be listed.
    FailingLists(&'static str),
    /// The fleet's own requests for this resource get 500.
    FleetObjectsFail(&'static str),
    /// Only its writes do, as when a webhook is down.
    FleetWritesFail(&'static str),
    /// They are held up.
    FleetObjectsHang(&'static str),
    /// Lists of this resource are held up, unless they are of one namespace.
    HeldLists(&'static str),
    /// All of its lists are.
    SlowLists(&'static str),
    /// Half of all requests get this status, and do not reach the server.
    Errors(u16),
    /// Half of all writes lose their replies.
    LostReplies,
    /// A proxy refuses URLs that are longer than this.
    UrlLimit(usize),
}

/// A connection has broken.
pub struct Broken;

/// An impairment of one host, or of all.
type Applied = (Option<String>, Impairment);

#[derive(Default)]
pub struct Network {
    impairments: watch::Sender<Vec<Applied>>,
    /// For each host, until when its connections have led to an API server that has now lost its etcd.
    stranded: Mutex<BTreeMap<String, Instant>>,
    /// The coordinators, by host.
    pub listeners: Mutex<BTreeMap<Arc<str>, Listener>>,
}

impl Network {
    /// Impairs one host, or all, for some `time`.
    pub async fn impair(&self, host: Option<&str>, impairments: &[Impairment], time: Duration) {
        tracing::info!(host, ?impairments, ?time);
        let applied = || impairments.iter().map(|&impairment| (host.map(str::to_owned), impairment));
        self.impairments.send_modify(|all| all.extend(applied()));
        sleep(time).await;
        self.impairments.send_modify(|all| {
            for lifted in applied() {
                all.iter().position(|it| *it == lifted).map(|index| all.remove(index));
            }
        });
    }

    /// The API server of a host's connections loses its etcd for good, and gets its new ones for some `time` more.
    pub fn strand(&self, host: &str, time: Duration) {
        tracing::info!(host, ?time, "its API server has lost etcd");
        self.stranded.lock().insert(host.to_owned(), Instant::now() + time);
    }

    pub fn is_stranded(&self, host: &str, dialled: Instant) -> bool {
        self.stranded.lock().get(host).is_some_and(|until| dialled <= *until)
    }

    pub fn impairments(&self, host: &str) -> Vec<Impairment> {
        of(host, &self.impairments.borrow()).collect()
    }

    /// Waits while `route` is stalled, or an impairment `holds` this one message.
    pub async fn pass(&self, host: &str, route: Route, holds: impl Fn(Impairment) -> bool) -> Result<(), Broken> {
        let is_cut = |all: &[Applied]| of(host, all).any(|it| it == Impairment::Cut(route));
        let is_held = |all: &[Applied]| of(host, all).any(|it| it == Impairment::Stall(route) || holds(it));
        match self.impairments.subscribe().wait_for(|all| is_cut(all) || !is_held(all)).await {
            Ok(all) if !is_cut(&all) => Ok(()),
            _ => Err(Broken),
        }
    }

    /// Returns when `route` is cut, or the process ends.
    pub async fn broken(&self, process: &Process, route: Route) {
        let mut changes = self.impairments.subscribe();
        let cut = changes.wait_for(|all| of(&process.host, all).any(|it| it == Impairment::Cut(route)));
        process.ended.run_until_cancelled(cut).await;
    }
}

fn of<'a>(host: &'a str, all: &'a [Applied]) -> impl Iterator<Item = Impairment> + 'a {
    all.iter().filter(move |(target, _)| target.as_deref().is_none_or(|target| target == host)).map(|(_, it)| *it)
}
