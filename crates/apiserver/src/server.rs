//! The handle: a tower service for the processes, and direct access for whoever runs the simulation.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use http::{Method, header::CONTENT_TYPE};
use parking_lot::{Mutex, MutexGuard, RwLock};
use serde_json::{Value, json};

use crate::{
    Body, Commit, Object, Snapshot, Status, Verb,
    object::key,
    registry::{MERGE_PATCH, Outcome, Write},
    request::Request,
    status::Result,
    store::Store,
    table::Table,
};

type Observer = Box<dyn Fn(&Commit) + Send + Sync>;

/// An API server with its etcd. Clones share both.
///
/// A `resource` is a plural, such as `replicasets`. The methods that take one panic if it is not served.
#[derive(Clone)]
pub struct ApiServer {
    store: Arc<Mutex<Store>>,
    observers: Arc<RwLock<Vec<Observer>>>,
    user: Arc<str>,
}

impl ApiServer {
    /// A server that holds the Namespaces `default` and `kube-system`. Make it after `shoal_seams::simulate`.
    pub fn new() -> Self {
        let server =
            Self { store: Arc::new(Mutex::new(Store::new())), observers: Arc::default(), user: "admin".into() };
        for name in ["default", "kube-system"] {
            let created = server.send(Method::POST, "/api/v1/namespaces", json!({"metadata": {"name": name}}));
            created.expect("an empty server takes any Namespace");
        }
        server
    }

    /// A handle whose requests come from `user`. Every user may do everything.
    #[must_use]
    pub fn as_user(&self, user: &str) -> Self {
        Self { user: user.into(), ..self.clone() }
    }

    /// A client that sends its requests here.
    pub fn client(&self) -> kube::Client {
        kube::Client::new(self.clone(), "default")
    }

    /// Reads or writes one object at once, with no encoding. A `PATCH` is a merge patch, and a null `body` is none.
    pub fn send(&self, method: Method, path: &str, body: Value) -> Result<Arc<Object>, Status> {
        let request = http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, MERGE_PATCH).body(());
        let request = Request::parse(&request.map_err(Status::bad_request)?.into_parts().0, &self.user)?;
        let Some(verb) = request.verb else { return self.read(&request) };
        let (Outcome::Created(object) | Outcome::Updated(object) | Outcome::Removed(object) | Outcome::Bound(object)) =
            self.write(&request, verb, |write| write.run(body))?;
        Ok(object)
    }

    /// An object as it is in etcd. The namespace of a cluster-scoped one is empty.
    pub fn get(&self, resource: &str, namespace: &str, name: &str) -> Option<Arc<Object>> {
        self.store().table(resource).objects.get(&key(namespace, name)).cloned()
    }

    /// The objects of a kind as they are in etcd, by namespace and name.
    pub fn list(&self, resource: &str) -> Vec<Arc<Object>> {
        self.store().table(resource).objects.values().cloned().collect()
    }

    /// etcd's revision.
    pub fn revision(&self) -> u64 {
        self.store().revision
    }

    /// Shows `observer` every later write, in order, before its reply is sent. It may read from the server.
    pub fn observe(&self, observer: impl Fn(&Commit) + Send + Sync + 'static) {
        self.observers.write().push(Box::new(observer));
    }

    /// Sets how long later writes take to reach the watch cache of one resource, or of all. At first they take no time.
    pub fn set_cache_lag(&self, resource: Option<&str>, lag: Duration) {
        match resource {
            Some(resource) => self.store().table(resource).lag = lag,
            None => self.store().tables().for_each(|table| table.lag = lag),
        }
    }

    /// Sets whether etcd answers requests for progress, as it does from 3.4.31 and 3.5.13, and here at first. If not, a
    /// cache moves only with the writes of its own kind: a list that must be no older than a later revision gets a 504,
    /// and a consistent list goes straight to etcd.
    pub fn set_progress_requests(&self, are_answered: bool) {
        self.store().progress_requests = are_answered;
    }

    /// Sets how long a later write of an admission policy or a binding takes to have effect. At first it takes 1 s.
    pub fn set_policy_lag(&self, lag: Duration) {
        self.store().fences.lag = lag;
    }

    /// Has each watch cache forget its history, so that a watch from an earlier version gets a 410. Open ones go on.
    pub fn compact(&self) {
        self.store().tables().for_each(Table::compact);
    }

    /// Ends every watch, with no error.
    pub fn end_watches(&self) {
        self.store().tables().for_each(|table| table.watchers.clear());
    }

    /// Copies etcd.
    pub fn snapshot(&self) -> Snapshot {
        self.store().snapshot()
    }

    /// Takes etcd back to `snapshot`, adds `bump` to its revision as `etcdutl snapshot restore --bump-revision` does,
    /// and restarts the server: every watch ends, and the caches have no history. Observers are not told.
    pub fn restore(&self, snapshot: &Snapshot, bump: u64) {
        self.store().restore(snapshot, bump);
    }

    pub(crate) fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock()
    }

    pub(crate) fn user(&self) -> &str {
        &self.user
    }

    pub(crate) fn read(&self, request: &Request) -> Result<Arc<Object>> {
        if request.parameter("resourceVersion").is_some() {
            return Err(Status::not_modelled("a get from the watch cache"));
        }
        let Request { kind, namespace, name, .. } = request;
        self.get(kind.resource, namespace, name).ok_or_else(|| Status::not_found(kind, name))
    }

    pub(crate) fn write<T>(&self, request: &Request, verb: Verb, work: impl FnOnce(&mut Write) -> T) -> T {
        let mut store = self.store();
        let dry_run = request.parameter("dryRun").is_some();
        let outcome = work(&mut Write { store: &mut store, request, verb, dry_run });
        let commits = std::mem::take(&mut store.unobserved);
        drop(store);
        for commit in &commits {
            self.observers.read().iter().for_each(|observer| observer(commit));
        }
        outcome
    }
}

impl Default for ApiServer {
    fn default() -> Self {
        Self::new()
    }
}

/// A write is carried out when its future is first polled. Only a read that waits for a cache takes any time.
impl tower::Service<http::Request<kube::client::Body>> for ApiServer {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<kube::client::Body>) -> Self::Future {
        let (server, (head, body)) = (self.clone(), request.into_parts());
        // A body that breaks off is taken as empty.
        async move { Ok(server.serve(&head, &body.collect_bytes().await.unwrap_or_default()).await) }.boxed()
    }
}
