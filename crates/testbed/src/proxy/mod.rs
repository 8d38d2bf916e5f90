//! A proxy before the real API server, which fails the requests that a test picks and forwards the rest.

mod faults;
mod gate;
mod relay;
mod request;

use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use self::faults::{Effect, Rule};
pub use self::faults::{Fault, Injection};
pub use self::gate::Gate;
use self::relay::Relay;
pub use self::request::{Requests, SeenRequest};
use crate::cluster::transport::kube_client;
use crate::{Cluster, Identity};

/// A fault proxy for one identity. It speaks HTTP/2 and HTTP/1.1 over TLS, but does not carry upgraded connections.
///
/// Give each process its own, so that one can be cut off while the others work on.
///
/// ```no_run
/// # use shoal_testbed::{Cluster, Fault, Fleet, Identity, MemberSpec, Proxy, Requests};
/// # async fn example(cluster: Cluster, fleet: Fleet) -> anyhow::Result<()> {
/// let proxy = Proxy::start(&cluster, &Identity::member("flaky")).await?;
/// fleet.add(MemberSpec { kubeconfig: Some(proxy.kubeconfig().into()), ..MemberSpec::worker("flaky") })?;
/// let lost = proxy.inject_nth(2, Requests::to("create", "pods"), Fault::LoseReply);
/// lost.wait_hits(1).await?;
/// # Ok(())
/// # }
/// ```
pub struct Proxy {
    relay: Arc<Relay>,
    url: String,
    kubeconfig: PathBuf,
    _server: AbortOnDropHandle<()>,
}

impl Proxy {
    /// Listens on loopback, and forwards as `identity`.
    pub async fn start(cluster: &Cluster, identity: &Identity) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("https://{}", listener.local_addr()?);
        let authority = cluster.authority();
        let relay = Arc::new(Relay {
            acceptor: Arc::new(authority.server_tls()?).into(),
            upstream_url: cluster.url().to_owned().into(),
            as_identity: authority.client_tls(identity)?,
            as_nobody: authority.anonymous_tls()?,
            faults: Mutex::default(),
        });
        let kubeconfig = cluster.write_kubeconfig(&url, identity)?;
        Ok(Self {
            _server: AbortOnDropHandle::new(tokio::spawn(relay.clone().serve(listener))),
            relay,
            url,
            kubeconfig,
        })
    }

    /// A kubeconfig that leads through the proxy.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// An HTTP/2 client that goes through the proxy, and never retries.
    pub fn client(&self) -> Result<kube::Client> {
        kube_client(&self.url, self.relay.as_identity.clone())
    }

    /// Hits every matching request from now on. Where several faults match, the oldest hits.
    pub fn inject(&self, requests: Requests, fault: Fault) -> Injection {
        self.add_rule(1..usize::MAX, requests, fault)
    }

    /// Hits the next `count` matching requests.
    pub fn inject_first(&self, count: usize, requests: Requests, fault: Fault) -> Injection {
        self.add_rule(1..count.saturating_add(1), requests, fault)
    }

    /// Hits only the `nth` matching request from now, counting from 1.
    pub fn inject_nth(&self, nth: usize, requests: Requests, fault: Fault) -> Injection {
        self.add_rule(nth..nth.saturating_add(1), requests, fault)
    }

    /// How many matching watches are open.
    pub fn open_watches(&self, among: Requests) -> usize {
        self.relay.faults.lock().watches(&among).len()
    }

    /// Breaks off the matching watches that are open, and says how many there were.
    pub fn drop_watches(&self, among: Requests) -> usize {
        let watches = self.relay.faults.lock().watches(&among);
        watches.iter().for_each(|watch| watch.broken.cancel());
        watches.len()
    }

    /// Silences the matching watches that are open. They catch up when this is lifted.
    ///
    /// A watch that is opened later works, unless [`Fault::Stall`] hits it.
    pub fn stall_watches(&self, among: Requests) -> Injection {
        let effect = Arc::new(Effect::default());
        for watch in self.relay.faults.lock().watches(&among) {
            watch.stalls.lock().push(effect.lifted.clone());
            effect.hits.fetch_add(1, Ordering::Relaxed);
        }
        Injection(effect)
    }

    /// Closes every connection, and each new one as it arrives, until this is lifted.
    pub fn cut(&self) -> Injection {
        let effect = Arc::new(Effect::default());
        let mut faults = self.relay.faults.lock();
        faults.cuts.push(effect.clone());
        std::mem::take(&mut faults.connections).cancel();
        Injection(effect)
    }

    /// Closes every connection, and from now on forwards to the API server at `url`.
    pub fn route_to(&self, url: &str) {
        self.route_new_connections_to(url);
        self.cut().lift();
    }

    /// The same, but leaves the open connections where they are, as a load balancer does.
    pub fn route_new_connections_to(&self, url: &str) {
        url.clone_into(&mut self.relay.upstream_url.lock());
    }

    /// The matching requests that have reached the proxy, oldest first.
    pub fn seen(&self, among: Requests) -> Vec<SeenRequest> {
        self.relay.faults.lock().seen.iter().filter(|request| among.include(request)).cloned().collect()
    }

    fn add_rule(&self, turns: Range<usize>, requests: Requests, fault: Fault) -> Injection {
        let effect = Arc::new(Effect::default());
        self.relay.faults.lock().rules.push(Rule { requests, turns, matched: 0, fault, effect: effect.clone() });
        Injection(effect)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.relay.faults.lock().connections.cancel();
    }
}
