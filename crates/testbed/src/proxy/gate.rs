//! A TCP relay that can part one process from a server, as a broken network would.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::Injection;
use super::faults::Effect;
use crate::{MemberSpec, Process, free_address};

/// Stands before one server, for any number of clients, and does not look into what it carries.
pub struct Gate {
    address: SocketAddr,
    cuts: Cuts,
    _server: AbortOnDropHandle<()>,
}

/// The id of a process that is cut off, and until when.
type Cut = (u32, Arc<Effect>);

#[derive(Clone, Default)]
struct Cuts(Arc<Mutex<Vec<Cut>>>);

impl Gate {
    /// Listens on loopback, and leads to `server`.
    pub async fn start(server: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (address, cuts) = (listener.local_addr()?, Cuts::default());
        let task = tokio::spawn(serve(listener, server, cuts.clone()));
        Ok(Self { address, cuts, _server: AbortOnDropHandle::new(task) })
    }

    /// Makes a coordinator that has yet to start advertise a new gate as its address.
    pub async fn before_coordinator(spec: &mut MemberSpec) -> Result<Self> {
        let listen = free_address()?;
        let gate = Self::start(listen).await?;
        spec.args.extend([format!("--listen={listen}"), format!("--advertise-address={}", gate.address)]);
        Ok(gate)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Carries nothing to or from `client` until this is lifted. Neither end is told. Needs Linux.
    pub fn cut(&self, client: &Process) -> Injection {
        let effect = Arc::new(Effect::default());
        self.cuts.0.lock().push((client.pid(), effect.clone()));
        Injection(effect)
    }
}

async fn serve(listener: TcpListener, server: SocketAddr, cuts: Cuts) {
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((client, _)) => connections.spawn(relay(client, server, cuts.clone())),
            Err(error) => return tracing::error!("the gate has stopped: {error}"),
        };
        while connections.try_join_next().is_some() {}
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr, cuts: Cuts) -> Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ends = [client.peer_addr()?, client.local_addr()?];
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    tokio::try_join!(carry(from_client, to_server, &cuts, ends), carry(from_server, to_client, &cuts, ends)).map(drop)
}

async fn carry(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, cuts: &Cuts, ends: [SocketAddr; 2]) -> Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let read = from.read(&mut buffer).await;
        while let Some(cut) = cuts.across(ends) {
            cut.hits.fetch_add(1, Ordering::Relaxed);
            cut.lifted.cancelled().await;
        }
        match read? {
            0 => return Ok(to.shutdown().await?),
            length => to.write_all(&buffer[..length]).await?,
        }
    }
}

impl Cuts {
    fn across(&self, ends: [SocketAddr; 2]) -> Option<Arc<Effect>> {
        let mut cuts = self.0.lock();
        cuts.retain(|(_, cut)| !cut.lifted.is_cancelled());
        if cuts.is_empty() {
            return None;
        }
        let socket = socket_name(&std::fs::read_to_string("/proc/net/tcp").ok()?, ends)?;
        let has_it_open = |pid: u32| {
            let mut files = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            files.any(|file| std::fs::read_link(file.path()).is_ok_and(|target| target == socket))
        };
        cuts.iter().find(|(pid, _)| has_it_open(*pid)).map(|(_, cut)| cut.clone())
    }
}

/// What a descriptor of the socket between these local and remote ends links to, given the kernel's table.
fn socket_name(table: &str, ends: [SocketAddr; 2]) -> Option<PathBuf> {
    let [local, remote] = ends.map(|end| format!(":{:04X}", end.port()));
    table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, from, to, _, _, _, _, _, _, inode, ..] if from.ends_with(&local) && to.ends_with(&remote) => {
            Some(format!("socket:[{inode}]").into())
        }
        _ => None,
    })
}
