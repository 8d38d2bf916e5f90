//! Sends the requests of one reconcile: in turn, as the right account, and again where that is safe.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::{HeaderName, HeaderValue, Method};
use shoal_sharding::FENCE_REFUSAL;
use tokio::time::Instant;

use super::{
    Grant, Priority,
    authority::Tracked,
    throttle::{Admission, Origin},
};
use crate::{
    ApiError, Error, Meta, Payload, Permission, Query, Result, Text, backoff::Backoff, cache::Table, client::Request,
    controller::Vantage, engine::Env, metrics,
};

pub(super) const IMPERSONATE_USER: HeaderName = HeaderName::from_static("impersonate-user");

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
    /// The pod cache, if the actor's decisions rest on it.
    pods: Option<Arc<Table>>,
    vantage: Vantage,
}

impl Actor {
    pub(crate) fn new(controller: &'static str, component: &'static str, account: Option<&'static str>) -> Self {
        // A name that no header can carry must fail, and not fall back to the worker's own rights.
        let user = |account| {
            HeaderValue::try_from(format!("system:serviceaccount:{ACCOUNT_NAMESPACE}:{account}"))
                .unwrap_or(HeaderValue::from_static("system:anonymous"))
        };
        Self { controller, component, account, user: account.map(user), pods: None, vantage: Vantage::default() }
    }

    /// Names the caches that must be complete for its writes to be right.
    pub(crate) fn relying_on(self, pods: Option<Arc<Table>>, vantage: Vantage) -> Self {
        Self { pods, vantage, ..self }
    }

    pub(crate) fn permissions(&self, env: &Env) -> Vec<Permission> {
        let Some(account) = self.account else { return Vec::new() };
        vec![
            Permission::new("impersonate", "", "serviceaccounts").in_namespace(ACCOUNT_NAMESPACE).named(account),
            Permission::new("impersonate", "authentication.k8s.io", &format!("userextras/{}", env.epoch_key)),
        ]
    }
}

pub(crate) struct Session {
    pub(crate) env: Arc<Env>,
    pub(crate) actor: Arc<Actor>,
    /// `None` for Events and labels, which need no shard.
    grant: Option<Grant>,
    pub(crate) started: Instant,
    /// The first write that a shadow did not send.
    pub(crate) withheld: OnceLock<String>,
}

impl Session {
    pub(crate) fn new(env: Arc<Env>, actor: Arc<Actor>, grant: Option<Grant>) -> Self {
        Self { env, actor, grant, started: Instant::now(), withheld: OnceLock::new() }
    }

    /// Fails, with no failure, if the key needs all of its split namespace and the caches may have lacked some.
    pub(crate) fn check_vantage(&self) -> Result {
        match self.grant.as_ref().and_then(|grant| grant.split_home.as_ref()) {
            Some(namespace) => self.actor.vantage.check(namespace, self.started),
            None => Ok(()),
        }
    }

    /// Makes a live read, under the worker's own identity.
    pub(super) async fn read<T>(&self, namespace: &Text, read: impl Future<Output = Result<T, ApiError>>) -> Result<T> {
        Ok(self.admit(&Method::GET, Priority::Normal, namespace).await?.read(read).await?)
    }

    /// Like [`Session::read`], but gives up its place among the requests in flight as soon as it starts.
    pub(super) async fn read_aside<T>(&self, namespace: &Text, read: impl Future<Output = T>) -> Result<T> {
        drop(self.admit(&Method::GET, Priority::Normal, namespace).await?);
        self.while_granted(read).await
    }

    /// Begins a write in `namespace`. Hold the result until the reply is in the cache.
    pub(super) async fn begin(&self, namespace: &Text) -> Result<Tracked<'_>> {
        // An anchor may have come since the reconcile began.
        self.check_vantage()?;
        if let Some(pods) = self.actor.pods.as_ref().filter(|_| self.grant.is_some() && !namespace.is_empty()) {
            self.rule_out_strays(pods, namespace).await?;
        }
        // A write that cannot leave must not unsettle a shard that has come to rest.
        self.clearance()?;
        Ok(self.env.authority.track(self.grant.as_ref()))
    }

    /// Sends a write. Every write that we make is safe to repeat, as it carries a name, a UID or a resourceVersion.
    pub(super) async fn send(
        &self,
        write: &mut Tracked<'_>,
        request: &Request,
        priority: Priority,
        namespace: &Text,
    ) -> Result<Payload> {
        if self.env.is_shadow {
            let outline = self.withheld.get_or_init(|| request.outline());
            return Err(Error::stale(format!("a shadow does not send {outline}")));
        }
        let (mut backoff, mut attempts) = (Backoff::new(FIRST_RETRY, LONGEST_RETRY), 0);
        loop {
            let admission = self.admit(&request.method, priority, namespace).await?;
            let epoch = self.clearance()?;

            let signed = self.sign(request, &epoch)?;
            // Set while the request is out, in case this future is dropped.
            let was_in_doubt = std::mem::replace(&mut write.in_doubt, true);
            let is_refused = |reply: &Result<_, ApiError>| reply.as_ref().is_err_and(|error| error.code() == Some(429));
            let reply = admission.write(self.env.client.exchange(&signed), is_refused).await;
            let error = match reply {
                Ok(payload) => {
                    write.in_doubt = false;
                    return Ok(payload);
                }
                Err(error) => error,
            };
            write.in_doubt = was_in_doubt || error.leaves_outcome_unknown();
            if error.status().is_some_and(|status| status.code == 403 && status.message.contains(FENCE_REFUSAL)) {
                metrics::FENCED_WRITES.inc();
                if self.clearance()? == epoch {
                    tracing::warn!(epoch, "the fence has refused a write: this worker's epoch is barred");
                    return Err(Error::stale("the fence does not admit this worker's epoch"));
                }
                continue;
            }

            attempts += 1;
            if attempts == ATTEMPTS || !(error.leaves_outcome_unknown() || error.code() == Some(429)) {
                return Err(Error::from(error).with_doubt(write.in_doubt));
            }
            self.env.client.metrics().retried(&request.method, error.code());
            match error.status().and_then(|status| status.retry_after) {
                Some(wait) => self.while_granted(tokio::time::sleep(wait.min(LONGEST_RETRY))).await?,
                None => self.while_granted(backoff.wait()).await?,
            }
        }
    }

    /// Has something changed outside the cluster, as a write would be: only while there is the right to.
    pub(crate) async fn act<T>(&self, what: &str, action: impl Future<Output = T>) -> Result<T> {
        if self.env.is_shadow {
            let what = self.withheld.get_or_init(|| what.to_owned());
            return Err(Error::stale(format!("a shadow does not send {what}")));
        }
        self.clearance()?;
        self.while_granted(action).await
    }

    pub(super) fn clearance(&self) -> Result<String> {
        self.env.authority.clearance(self.grant.as_ref(), self.actor.controller)
    }

    fn sign(&self, request: &Request, epoch: &str) -> Result<Request> {
        let Some(user) = &self.actor.user else { return Ok(request.clone()) };
        let epoch = HeaderValue::from_str(epoch).map_err(|_| Error::failed("the epoch's prefix fits no header"))?;
        Ok(request.clone().header(IMPERSONATE_USER, user.clone()).header(self.env.epoch_header.clone(), epoch))
    }

    pub(super) async fn admit(&self, method: &Method, priority: Priority, namespace: &Text) -> Result<Admission> {
        let (asked, origin) = (Instant::now(), Origin(std::ptr::from_ref(self).addr()));
        let admission = self.while_granted(self.env.throttle.admit(priority, namespace, origin)).await?;
        // A label waits for idle time by design, and that is no sign of overload.
        if priority != Priority::Idle {
            self.env.client.metrics().waited(method, asked.elapsed());
        }
        admission.ok_or_else(Error::revoked)
    }

    pub(crate) async fn while_granted<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        match &self.grant {
            Some(grant) => grant.ended.run_until_cancelled(wait).await.ok_or_else(Error::revoked),
            None => Ok(wait.await),
        }
    }

    /// A list does not show a pod that bears another worker's label, and it would be replaced as missing. So after
    /// each filtered list, the first write in a namespace waits for a look at all of its pods.
    async fn rule_out_strays(&self, pods: &Arc<Table>, namespace: &Text) -> Result {
        let unfiltered_since = {
            let state = pods.read();
            state.progress.unfiltered_since(&state.share.feed_of(namespace))
        };
        let complete_since = match unfiltered_since {
            Some(since) if since < self.started || !pods.is_searched(namespace) => Some(since),
            _ => *pods.stray_search(namespace).get_or_try_init(|| self.adopt_strays(pods, namespace)).await?,
        };
        match complete_since {
            Some(since) if since >= self.started => Err(Error::stale("a slot label may have hidden pods")),
            _ => Ok(()),
        }
    }

    /// Says when it was done, if the cache may have lacked a pod until then. One that has changed since the list may
    /// have been hidden from that, and have lost its label since.
    async fn adopt_strays(&self, pods: &Arc<Table>, namespace: &Text) -> Result<Option<Instant>> {
        let source = &pods.source;
        let (share, floor, listed) = {
            let state = pods.read();
            (state.share.clone(), state.progress.floor(), state.progress.listed_at(&state.share.feed_of(namespace)))
        };
        let is_suspect = |meta: &Meta| {
            share.keeps(source, meta) && (source.is_stray(meta, &share.layout) || Some(meta.resource_version) > listed)
        };
        let mut suspects = Vec::new();
        let collect = |payload| suspects.extend((source.decode)(&payload).ok().filter(|pod| is_suspect(pod.meta())));
        let request = crate::client::Request::list(
            source.served(),
            &Query::in_namespace(namespace.clone()),
            source.wire,
            floor.map_or(shoal_kinds::Freshness::Consistent, shoal_kinds::Freshness::NotOlderThan),
        );
        let list = async { self.env.client.send(&request).await?.items(collect).await };
        // Urgent writes may be waiting for this.
        self.admit(&Method::GET, Priority::Urgent, namespace).await?.read(list).await?;
        for suspect in &suspects {
            pods.adopt(suspect.clone());
            self.env.labeler.inspect(pods, suspect);
        }
        Ok((!suspects.is_empty()).then(Instant::now))
    }
}
