//! Which kinds the API server has, from its aggregated discovery.

use std::{sync::Arc, time::Duration};

use http::{
    HeaderValue, Method, StatusCode,
    header::{ETAG, IF_NONE_MATCH},
};
use parking_lot::RwLock;
use serde::{Deserialize, de::DeserializeOwned};
use shoal_kinds::{Kind, Meta, Text};
use shoal_seams::Instant;
use tokio::sync::{Mutex, Notify};

use crate::{ApiError, Client, JSON, Request};

const ACCEPT: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

/// Discovery shows a change of a CustomResourceDefinition or an APIService within this time.
const LAG: Duration = Duration::from_secs(2);

/// A kind that the server has, in its preferred version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiResource {
    /// The kind.
    pub kind: Kind,
    /// What can be done with it.
    pub verbs: Vec<Text>,
    /// Every version in which it is served.
    pub versions: Vec<Text>,
}

impl ApiResource {
    /// Whether it supports every one of `verbs`.
    pub fn allows(&self, verbs: &[&str]) -> bool {
        verbs.iter().all(|verb| self.verbs.iter().any(|allowed| allowed == verb))
    }
}

/// All that discovery knows at one time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalog {
    /// Each kind, once.
    pub resources: Vec<ApiResource>,
    /// The API versions, such as `metrics.k8s.io/v1beta1`, whose kinds the server could not find out.
    pub failed: Vec<Text>,
}

impl Catalog {
    /// The kind called `name` in `group`.
    pub fn resolve(&self, group: &str, name: &str) -> Option<&ApiResource> {
        self.resources.iter().find(|resource| resource.kind.group == group && resource.kind.name == name)
    }

    /// The kinds that can be listed, watched and deleted, except Events: those are many, own nothing, and expire.
    pub fn collectable(&self) -> impl Iterator<Item = &Kind> {
        let resources = self.resources.iter().filter(|resource| resource.allows(&["list", "watch", "delete"]));
        resources.map(|it| &it.kind).filter(|kind| !kind.is("", "events") && !kind.is("events.k8s.io", "events"))
    }

    fn extend(&mut self, document: &Document) {
        for group in &document.items {
            let first = self.resources.len();
            // Versions come in the server's order of preference.
            for version in &group.versions {
                let kind = |resource: &Resource| Kind {
                    group: group.metadata.name.clone(),
                    version: version.version.clone(),
                    name: resource.response_kind.as_ref().map(|it| it.kind.clone()).unwrap_or_default(),
                    resource: resource.resource.clone(),
                    namespaced: resource.scope == "Namespaced",
                };
                if version.freshness == "Stale" {
                    self.failed.push(kind(&Resource::default()).api_version());
                    continue;
                }
                for resource in &version.resources {
                    match self.resources[first..].iter_mut().find(|known| known.kind.resource == resource.resource) {
                        Some(known) => known.versions.push(version.version.clone()),
                        None => self.resources.push(ApiResource {
                            kind: kind(resource),
                            verbs: resource.verbs.clone().unwrap_or_default(),
                            versions: vec![version.version.clone()],
                        }),
                    }
                }
            }
        }
    }
}

/// A shared, cached view of the server's kinds.
#[derive(Clone)]
pub struct Discovery(Arc<Inner>);

struct Inner {
    client: Client,
    /// The core group's document and the named groups', each with its ETag.
    documents: Mutex<[(Option<HeaderValue>, Document); 2]>,
    catalog: RwLock<Arc<Catalog>>,
    doubt: Notify,
    doubted_at: RwLock<Option<Instant>>,
}

impl Discovery {
    /// It knows no kind until its first refresh.
    pub fn new(client: Client) -> Self {
        let (documents, catalog, doubt, doubted_at) = Default::default();
        Self(Arc::new(Inner { client, documents, catalog, doubt, doubted_at }))
    }

    /// What the last refresh found. Empty before the first.
    pub fn current(&self) -> Arc<Catalog> {
        self.0.catalog.read().clone()
    }

    /// What the last refresh found, unless there was none or a kind's definition has just changed. It then asks.
    pub async fn settled(&self) -> Result<Arc<Catalog>, ApiError> {
        let (catalog, is_changing) = (self.current(), self.0.doubted_at.read().is_some_and(|at| at.elapsed() < LAG));
        if is_changing || catalog.resources.is_empty() { self.refresh().await } else { Ok(catalog) }
    }

    /// Asks the server. That costs two empty replies when nothing has changed.
    pub async fn refresh(&self) -> Result<Arc<Catalog>, ApiError> {
        let _wait = crate::ExternalWait::begin();
        let mut documents = self.0.documents.lock().await;
        let mut catalog = Catalog::default();
        for (path, (etag, document)) in ["/api", "/apis"].into_iter().zip(documents.iter_mut()) {
            let request = Request::new(Method::GET, path.to_owned(), ACCEPT);
            let request = etag.iter().fold(request, |request, etag| request.header(IF_NONE_MATCH, etag.clone()));
            let reply = self.0.client.send(&request).await?;
            if reply.code != StatusCode::NOT_MODIFIED {
                let new_etag = reply.headers.get(ETAG).cloned();
                *document = reply.object().await?.json()?;
                *etag = new_etag;
            }
            catalog.extend(document);
        }
        let catalog = Arc::new(catalog);
        *self.0.catalog.write() = catalog.clone();
        Ok(catalog)
    }

    /// Asks the server for the kinds of one version of a group, which need not be the preferred one.
    pub async fn kinds_in(&self, group: &Text, version: &Text) -> Result<Vec<Kind>, ApiError> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct List {
            resources: Vec<Listed>,
        }
        #[derive(Deserialize)]
        struct Listed {
            name: Text,
            kind: Text,
            namespaced: bool,
        }
        let list: List = self.describe("", group, version).await?.unwrap_or_default();
        let kind = |Listed { name: resource, kind: name, namespaced }| Kind {
            group: group.clone(),
            version: version.clone(),
            name,
            resource,
            namespaced,
        };
        Ok(list.resources.into_iter().filter(|listed| !listed.name.contains('/')).map(kind).collect())
    }

    /// Asks the server for the OpenAPI v3 document of one version of a group, which can run to megabytes.
    pub async fn open_api<T: DeserializeOwned>(&self, group: &Text, version: &Text) -> Result<Option<T>, ApiError> {
        self.describe("/openapi/v3", group, version).await
    }

    async fn describe<T: DeserializeOwned>(
        &self,
        root: &str,
        group: &Text,
        version: &Text,
    ) -> Result<Option<T>, ApiError> {
        // The names may be anybody's text, and these would lead to another path.
        if version.is_empty() || group.starts_with('.') || version.starts_with('.') {
            return Ok(None);
        }
        let api = Kind { group: group.clone(), version: version.clone(), ..Kind::cluster_scoped("", "", "", "") };
        let _wait = crate::ExternalWait::begin();
        match self.0.client.exchange(&Request::new(Method::GET, root.to_owned() + &api.path("", "", ""), JSON)).await {
            Err(error) if error.code() == Some(404) => Ok(None),
            reply => Ok(Some(reply?.json()?)),
        }
    }

    /// Says that the catalog may be out of date, so that it is refreshed soon.
    pub fn doubt(&self) {
        *self.0.doubted_at.write() = Some(Instant::now());
        self.0.doubt.notify_one();
    }

    /// Waits until the catalog is [doubted](Self::doubt).
    pub async fn doubted(&self) {
        self.0.doubt.notified().await;
    }
}

/// `items` is required, so that a reply in the older format is an error and not a cluster with no kinds.
#[derive(Default, Deserialize)]
struct Document {
    items: Vec<Group>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Group {
    metadata: Meta,
    versions: Vec<GroupVersion>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GroupVersion {
    version: Text,
    freshness: Text,
    resources: Vec<Resource>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Resource {
    resource: Text,
    response_kind: Option<ResponseKind>,
    scope: Text,
    verbs: Option<Vec<Text>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseKind {
    kind: Text,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_appears_once_in_its_best_working_version() {
        let resource = |plural, kind| json!({"resource": plural, "responseKind": {"kind": kind}, "scope": "Namespaced", "verbs": ["list"]});
        let document = json!({"items": [{"metadata": {"name": "example.com"}, "versions": [
            {"version": "v3", "freshness": "Stale"},
            {"version": "v2", "freshness": "Current", "resources": [resource("cats", "Cat")]},
            {"version": "v1", "freshness": "Current", "resources": [resource("cats", "Cat"), resource("dogs", "Dog")]},
        ]}]});
        let mut catalog = Catalog::default();
        catalog.extend(&serde_json::from_value(document).unwrap());

        let kinds: Vec<_> = catalog.resources.iter().map(|resource| resource.kind.clone()).collect();
        assert_eq!(
            kinds,
            [
                Kind::namespaced("example.com", "v2", "Cat", "cats"),
                Kind::namespaced("example.com", "v1", "Dog", "dogs")
            ]
        );
        assert_eq!(catalog.resources[0].versions, ["v2", "v1"]);
        assert_eq!(catalog.failed, ["example.com/v3"]);
        assert!(catalog.resolve("example.com", "Dog").unwrap().allows(&["list"]));
    }
}
