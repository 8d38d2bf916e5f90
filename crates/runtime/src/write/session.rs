//! Sends the requests of one reconcile: in turn, as the right account, and again where that is safe.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, Response};
use shoal_sharding::FENCE_REFUSAL;
use tokio::{sync::oneshot, time::Instant};

use super::{
    Priority, Sink, Writer,
    throttle::{Admission, Origin, Parked},
};
use crate::{
    ApiError, Error, ExternalWait, ObjectKey, Payload, Permission, Result, Text, Version,
    authority::{Grant, Tracked},
    backoff::Backoff,
    cache::Needs,
    client::{Reply, Request},
    metrics,
};

const IMPERSONATE_USER: HeaderName = HeaderName::from_static("impersonate-user");

/// Where stock's controllers have their ServiceAccounts, and their RBAC bindings.
const ACCOUNT_NAMESPACE: &str = "kube-system";

/// How often one write is sent, at most. Beyond that the reconcile fails, and starts over from the cache.
const ATTEMPTS: u32 = 4;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// Who writes.
pub(crate) struct Actor {
    /// The name by which it is paused.
    pub(crate) controller: &'static str,
    pub(super) component: &'static str,
    account: Option<&'static str>,
    user: Option<HeaderValue>,
    needs: Needs,
}

impl Actor {
    pub(crate) fn new(controller: &'static str, component: &'static str, account: Option<&'static str>) -> Self {
        // A name that no header can carry must fail, and not fall back to the worker's own rights.
        let user = |account| {
            HeaderValue::try_from(format!("system:serviceaccount:{ACCOUNT_NAMESPACE}:{account}"))
                .unwrap_or(HeaderValue::from_static("system:anonymous"))
        };
        Self { controller, component, account, user: account.map(user), needs: Needs::default() }
    }

    /// Says which partitions must be complete for its writes to be right.
    pub(crate) fn needing(self, needs: Needs) -> Self {
        Self { needs, ..self }
    }

    pub(crate) fn permissions(&self, writer: &Writer) -> Vec<Permission> {
        let Some(account) = self.account else { return Vec::new() };
        vec![
            Permission::new("impersonate", "", "serviceaccounts").in_namespace(ACCOUNT_NAMESPACE).named(account),
            Permission::new("impersonate", "authentication.k8s.io", &format!("userextras/{}", writer.epoch_key)),
        ]
    }
}

pub(crate) struct Session {
    pub(crate) writer: Arc<Writer>,
    pub(crate) actor: Arc<Actor>,
    /// The key that it acts for. Events and labels need none, and no shard.
    grant: Option<(ObjectKey, Grant)>,
    origin: Origin,
    pub(crate) started: Instant,
    /// The first write that went into a shadow's report.
    pub(crate) withheld: OnceLock<String>,
}

impl Session {
    pub(crate) fn new(writer: Arc<Writer>, actor: Arc<Actor>, grant: Option<(ObjectKey, Grant)>) -> Self {
        static SESSIONS: AtomicUsize = AtomicUsize::new(0);
        let origin = Origin(SESSIONS.fetch_add(1, Ordering::Relaxed));
        Self { writer, actor, grant, origin, started: Instant::now(), withheld: OnceLock::new() }
    }

    /// Another session for the same key, under the same grant.
    pub(crate) fn sibling(&self) -> Self {
        Self::new(self.writer.clone(), self.actor.clone(), self.grant.clone())
    }

    /// Asks for the partitions that its key lacks. Unless there are none, the result fires when one has been listed.
    pub(crate) fn require_partitions(&self) -> Option<oneshot::Receiver<()>> {
        self.grant.as_ref().and_then(|(key, grant)| self.actor.needs.require(key, grant.is_split_home))
    }

    /// Lets others have its room among the requests in flight. Hold the result while its reconcile is not polled.
    pub(crate) fn park(&self) -> Parked {
        self.writer.throttle.park(self.origin)
    }

    /// Makes a live read, under the worker's own identity.
    pub(crate) async fn read<T>(&self, namespace: &Text, read: impl Future<Output = Result<T, ApiError>>) -> Result<T> {
        let _wait = ExternalWait::begin();
        Ok(self.admit(&Method::GET, Priority::Normal, namespace).await?.read(read).await?)
    }

    /// Makes a live list, and gives `take` each item as it arrives.
    pub(super) async fn list(&self, namespace: &Text, list: &Request, take: impl FnMut(Payload)) -> Result<Version> {
        self.read(namespace, async { self.writer.client.send(list).await?.items(take).await }).await
    }

    /// Like [`Session::read`], but gives up its place among the requests in flight as soon as it starts.
    pub(super) async fn read_aside<T>(&self, namespace: &Text, read: impl Future<Output = T>) -> Result<T> {
        drop(self.admit(&Method::GET, Priority::Normal, namespace).await?);
        self.while_granted(read).await
    }

    /// Begins a write. Hold the result until the reply is in the cache.
    pub(super) fn begin(&self) -> Result<Tracked<'_>> {
        // A write that cannot leave must not unsettle a shard that has come to rest.
        self.clearance()?;
        Ok(self.writer.authority.track(self.grant()))
    }

    /// Sends a write of our own making. Each is safe to repeat, as it carries a name, a UID or a resourceVersion.
    pub(super) async fn send(
        &self,
        write: &mut Tracked<'_>,
        request: &Request,
        priority: Priority,
        namespace: &Text,
    ) -> Result<Payload> {
        let (mut backoff, mut attempts) = (Backoff::new(FIRST_RETRY, LONGEST_RETRY), 0);
        loop {
            let error = match self.send_once(write, request, priority, namespace).await? {
                Ok(reply) => match (Reply::refusal(&reply), Reply::payload(&reply)) {
                    (Some(status), _) => ApiError::Refused(status),
                    (None, Ok(payload)) => return Ok(payload),
                    (None, Err(error)) => error.into(),
                },
                Err(error) => error,
            };
            write.in_doubt |= error.leaves_outcome_unknown();
            attempts += 1;
            if attempts == ATTEMPTS || !(error.leaves_outcome_unknown() || error.code() == Some(429)) {
                return Err(Error::from(error).with_doubt(write.in_doubt));
            }
            self.writer.client.metrics().retried(&request.method, error.code());
            match error.status().and_then(|status| status.retry_after) {
                Some(wait) => self.while_granted(tokio::time::sleep(wait.min(LONGEST_RETRY))).await?,
                None => self.while_granted(backoff.wait()).await?,
            }
        }
    }

    /// Gets a write past the fence once. The outer error says that it may not leave, and the inner that it got no reply.
    pub(super) async fn send_once(
        &self,
        write: &mut Tracked<'_>,
        request: &Request,
        priority: Priority,
        namespace: &Text,
    ) -> Result<Result<Response<Bytes>, ApiError>> {
        if let Some((key, grant)) = &self.grant {
            self.actor.needs.check(key, grant.is_split_home, namespace, self.started)?;
        }
        self.withhold(|| request.outline())?;
        let _wait = ExternalWait::begin();
        loop {
            let admission = self.admit(&request.method, priority, namespace).await?;
            let epoch = self.clearance()?;
            let signed = self.sign(request, &epoch)?;
            // Set while the request is out, in case this future is dropped.
            let was_in_doubt = std::mem::replace(&mut write.in_doubt, true);
            let exchange = async { self.writer.client.transmit(&signed).await?.whole().await };
            let reply = admission.write(exchange, |reply| reply.as_ref().is_ok_and(|it| it.status() == 429)).await;

            let refusal = reply.as_ref().ok().and_then(Reply::refusal).map(ApiError::Refused);
            let error = reply.as_ref().err().or(refusal.as_ref());
            write.in_doubt = error.is_some_and(|error| was_in_doubt || error.leaves_outcome_unknown());
            if !error.and_then(ApiError::status).is_some_and(|it| it.code == 403 && it.message.contains(FENCE_REFUSAL))
            {
                return Ok(reply);
            }
            metrics::FENCED_WRITES.inc();
            if self.clearance()? == epoch {
                tracing::warn!(epoch, "the fence has refused a write: this worker's epoch is barred");
                return Err(Error::stale("the fence does not admit this worker's epoch"));
            }
        }
    }

    /// Has something changed outside the cluster, as a write would be: only while there is the right to.
    pub(crate) async fn act<T>(&self, what: &str, action: impl Future<Output = T>) -> Result<T> {
        self.withhold(|| what.to_owned())?;
        self.clearance()?;
        self.while_granted(action).await
    }

    /// Ends a shadow's reconcile at its first write, as the rest would depend on the reply.
    fn withhold(&self, what: impl FnOnce() -> String) -> Result {
        match self.writer.sink {
            Sink::Server => Ok(()),
            Sink::Report => Err(Error::stale(format!("a shadow does not send {}", self.withheld.get_or_init(what)))),
        }
    }

    fn grant(&self) -> Option<&Grant> {
        self.grant.as_ref().map(|(_, grant)| grant)
    }

    fn clearance(&self) -> Result<String> {
        self.writer.authority.clearance(self.grant(), self.actor.controller)
    }

    /// Only a request that impersonates can carry an epoch.
    fn sign(&self, request: &Request, epoch: &str) -> Result<Request> {
        let request =
            self.actor.user.iter().fold(request.clone(), |it, user| it.header(IMPERSONATE_USER, user.clone()));
        if !request.has_header(&IMPERSONATE_USER) {
            return Ok(request);
        }
        let epoch = HeaderValue::from_str(epoch).map_err(|_| Error::failed("the epoch's prefix fits no header"))?;
        Ok(request.header(self.writer.epoch_header.clone(), epoch))
    }

    async fn admit(&self, method: &Method, priority: Priority, namespace: &Text) -> Result<Admission> {
        let asked = Instant::now();
        let admission = self.while_granted(self.writer.throttle.admit(priority, namespace, self.origin)).await?;
        // A label waits for idle time by design, and that is no sign of overload.
        if priority != Priority::Idle {
            self.writer.client.metrics().waited(method, asked.elapsed());
        }
        admission.ok_or_else(Error::revoked)
    }

    pub(crate) async fn while_granted<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        let _wait = ExternalWait::begin();
        match self.grant() {
            Some(grant) => grant.ended.run_until_cancelled(wait).await.ok_or_else(Error::revoked),
            None => Ok(wait.await),
        }
    }
}
