//! The cluster under load, and what this run has made in it. Nothing else is ever deleted.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use kube::core::Request;
use kube::core::params::{DeleteParams, GetParams, ListParams, PostParams, Preconditions};
use parking_lot::Mutex;
use serde_json::{Value, json};
use shoal_testbed::fixtures::{self, Json};
use shoal_testbed::{Kind, Objects, status_code};
use tokio::time::{sleep, timeout};

use crate::workload::REQUESTS_IN_FLIGHT;

/// Marks what one run made. It is kube-burner's, and no flag or template can set it.
pub const RUN_LABEL: &str = "kube-burner.io/runid";

/// Each look costs the API server a request.
const POLL: Duration = Duration::from_millis(250);
/// How long a request is repeated while the server is overloaded, or not yet ready for it.
const PATIENCE: Duration = Duration::from_secs(60);
/// kube-burner's default for `requestTimeout`.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a create that was given up is given to land, so that the clean-up finds it.
const STRAGGLERS: Duration = Duration::from_secs(1);
/// kube-burner's default for `gcTimeout`.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Target {
    objects: Objects,
    run: String,
    request_timeout: Mutex<Duration>,
    /// The kinds of which a create was sent outside `namespaces`.
    loose_kinds: Mutex<Vec<Kind>>,
    namespaces: Mutex<BTreeSet<String>>,
}

impl Target {
    pub(super) fn new(client: kube::Client) -> Self {
        Self {
            objects: Objects::new(client, ""),
            run: format!("{:016x}", fastrand::u64(..)),
            request_timeout: Mutex::new(REQUEST_TIMEOUT),
            loose_kinds: Mutex::default(),
            namespaces: Mutex::default(),
        }
    }

    pub(super) fn client(&self) -> kube::Client {
        self.objects.client()
    }

    pub(super) async fn reach(&self) -> Result<()> {
        let version = timeout(Duration::from_secs(10), self.client().apiserver_version()).await;
        version.context("the API server does not answer")?.context("cannot reach the API server").map(drop)
    }

    pub fn objects(&self, namespace: &str) -> Objects {
        self.objects.within(namespace)
    }

    pub fn run_id(&self) -> &str {
        &self.run
    }

    pub fn set_request_timeout(&self, limit: Duration) {
        *self.request_timeout.lock() = limit;
    }

    /// Selects what this run created itself.
    pub fn selector(&self) -> String {
        format!("{RUN_LABEL}={}", self.run)
    }

    /// Whether this run made an object, or the namespace that it is in.
    pub fn made(&self, object: &Value) -> bool {
        object["metadata"]["labels"][RUN_LABEL] == self.run || self.made_namespace(namespace_of(object))
    }

    pub fn made_namespace(&self, name: &str) -> bool {
        self.namespaces.lock().contains(name)
    }

    /// Creates an object, in `namespace` unless it names its own. Says whether its name was free.
    pub async fn create(&self, namespace: &str, mut object: Value) -> Result<bool> {
        let kind = self.objects.kind_of(&object).await?;
        let namespace = Some(namespace_of(&object)).filter(|own| !own.is_empty()).unwrap_or(namespace).to_owned();
        if !(kind.namespaced && self.namespaces.lock().contains(&namespace)) {
            let mut kinds = self.loose_kinds.lock();
            if !kinds.contains(&kind) {
                kinds.push(kind.clone());
            }
        }
        object = object.with(json!({"metadata": {"labels": {RUN_LABEL: self.run}}}));
        let collection = Request::new(kind.collection(&namespace));
        match self.send(collection.create(&PostParams::default(), serde_json::to_vec(&object)?)?).await {
            Err(error) if status_code(&error) == Some(409) => Ok(false),
            Ok(created) if created["kind"] == "Namespace" => {
                self.namespaces.lock().insert(created.name().to_owned());
                Ok(true)
            }
            other => other.map(|_| true),
        }
    }

    /// Creates a namespace that must not exist, and waits until it is fit for pods.
    pub async fn create_namespace(&self, name: &str) -> Result<()> {
        if !self.create("", fixtures::namespace(name)).await? {
            bail!("namespace {name} exists already, and is not this run's to use");
        }
        self.objects(name).wait_for("serviceaccount", "default", |_| true).await.map(drop)
    }

    pub async fn list(&self, kind: &Kind, namespace: &str, selector: &str) -> Result<Vec<Value>> {
        let request = Request::new(kind.collection(namespace)).list(&ListParams::default().labels(selector))?;
        Ok(serde_json::from_value::<Option<_>>(self.send(request).await?["items"].take())?.unwrap_or_default())
    }

    /// Asks for the deletion of an object as it was listed, if this run made it.
    pub async fn delete(&self, kind: &Kind, object: &Value) -> Result<()> {
        if !self.made(object) {
            bail!("{} is not this run's to delete", object.name());
        }
        let same = Preconditions { uid: Some(object.uid().to_owned()), resource_version: None };
        let request =
            collection_of(kind, object).delete(object.name(), &DeleteParams::background().preconditions(same));
        if !kind.namespaced && kind.collection("").ends_with("/v1/namespaces") {
            self.namespaces.lock().remove(object.name());
        }
        match self.send(request?).await {
            Err(error) if !matches!(status_code(&error), Some(404 | 409)) => Err(error),
            _ => Ok(()),
        }
    }

    /// An object as it is now, unless it is gone.
    pub async fn refresh(&self, kind: &Kind, object: &Value) -> Result<Option<Value>> {
        match self.send(collection_of(kind, object).get(object.name(), &GetParams::default())?).await {
            Err(error) if status_code(&error) == Some(404) => Ok(None),
            found => Ok(Some(found?).filter(|found| found.uid() == object.uid())),
        }
    }

    /// Waits until `objects` are gone.
    pub async fn wait_gone(&self, kind: &Kind, objects: &[Value], limit: Duration) -> Result<()> {
        let start = Instant::now();
        // The last to be deleted is likely the last to go.
        for object in objects.iter().rev() {
            while self.refresh(kind, object).await?.is_some() {
                ensure!(start.elapsed() < limit, "{} is still there after {limit:?}", object.name());
                sleep(POLL).await;
            }
        }
        Ok(())
    }

    /// Deletes the namespaces that this run made and that are `wanted`, and waits until they are gone.
    pub async fn remove_namespaces(&self, wanted: impl Fn(&str) -> bool) -> Result<()> {
        self.remove(&[self.objects.kind_of(&fixtures::namespace("")).await?], |_, it| wanted(it.name())).await
    }

    /// Deletes all that this run made and that is `wanted`.
    pub async fn clean_up(&self, wanted: impl Fn(&Value) -> bool) -> Result<()> {
        let kinds = self.loose_kinds.lock().clone();
        self.remove(&kinds, |_, it| wanted(it)).await
    }

    /// The same for some kinds. It asks for every deletion before it waits for any, as one object may keep another. A
    /// failure keeps no other.
    pub async fn remove(&self, kinds: &[Kind], wanted: impl Fn(&Kind, &Value) -> bool) -> Result<()> {
        let (mut outcomes, mut doomed) = (Vec::new(), Vec::new());
        for kind in kinds.iter().rev() {
            match self.list(kind, "", &self.selector()).await {
                Ok(objects) => {
                    doomed.push((kind, objects.into_iter().filter(|it| wanted(kind, it)).collect::<Vec<_>>()))
                }
                Err(error) if status_code(&error) == Some(404) => {}
                Err(error) => outcomes.push(Err(error)),
            }
        }
        let each = doomed.iter().flat_map(|(kind, objects)| objects.iter().map(|object| self.delete(kind, object)));
        outcomes.extend(stream::iter(each).buffer_unordered(REQUESTS_IN_FLIGHT).collect::<Vec<_>>().await);
        outcomes.into_iter().collect::<Result<()>>()?;
        for (kind, objects) in &doomed {
            self.wait_gone(kind, objects, CLEAN_UP_TIMEOUT).await?;
        }
        Ok(())
    }

    pub(super) async fn clean_up_after_a_stop(&self) -> Result<()> {
        sleep(STRAGGLERS).await;
        self.clean_up(|_| true).await
    }

    /// Sends a request, and again if it was turned down for a reason that passes.
    pub async fn send(&self, request: http::Request<Vec<u8>>) -> Result<Value> {
        let (start, limit) = (Instant::now(), *self.request_timeout.lock());
        let what = format!("{} {}", request.method(), request.uri().path());
        loop {
            match timeout(limit, self.client().request(request.clone())).await {
                Err(_) => bail!("{what}: no answer within {limit:?}"),
                Ok(Err(error)) if passes(&error) && start.elapsed() < PATIENCE => sleep(POLL).await,
                Ok(reply) => return reply.context(what),
            }
        }
    }
}

/// A new namespace takes no pod until the manager has given it a ServiceAccount.
fn passes(error: &kube::Error) -> bool {
    match error {
        kube::Error::Api(status) if status.code == 403 => status.message.contains("error looking up service account"),
        kube::Error::Api(status) => status.code == 429 || status.code >= 500,
        kube::Error::Service(_) | kube::Error::HyperError(_) => true,
        _ => false,
    }
}

pub fn namespace_of(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().unwrap_or_default()
}

pub fn collection_of(kind: &Kind, object: &Value) -> Request {
    Request::new(kind.collection(namespace_of(object)))
}
