//! Turns the names that `kubectl` accepts for a kind into paths, by asking the API server.

use anyhow::{Context, Result};
use futures::future::join_all;
use parking_lot::Mutex;

/// A kind that the API server has.
#[derive(Clone, PartialEq, Eq)]
pub struct Kind {
    api_version: String,
    pub(super) kind: String,
    plural: String,
    short_names: Vec<String>,
    /// Whether its objects live in namespaces.
    pub namespaced: bool,
}

impl Kind {
    /// The path of its objects in a namespace, or in all if that is empty.
    pub fn collection(&self, namespace: &str) -> String {
        let Self { api_version, plural, .. } = self;
        let root = if api_version.contains('/') { "apis" } else { "api" };
        if self.namespaced && !namespace.is_empty() {
            format!("/{root}/{api_version}/namespaces/{namespace}/{plural}")
        } else {
            format!("/{root}/{api_version}/{plural}")
        }
    }

    /// Lists leave the type out of their items, and callers need it to name an item as an owner.
    pub(super) fn label(&self, object: &mut serde_json::Value) {
        object["apiVersion"] = self.api_version.as_str().into();
        object["kind"] = self.kind.as_str().into();
    }

    fn is_called(&self, name: &str) -> bool {
        let (name, group) = name.split_once('.').map_or((name, None), |(name, group)| (name, Some(group)));
        group.is_none_or(|group| self.api_version.split_once('/').is_some_and(|(own, _)| own == group))
            && [&self.kind, &self.plural].into_iter().chain(&self.short_names).any(|own| own.eq_ignore_ascii_case(name))
    }
}

/// What the server offered when last asked: the core group first, and each group's preferred version first.
#[derive(Default)]
pub(super) struct Kinds(Mutex<Vec<Kind>>);

impl Kinds {
    pub async fn named(&self, client: &kube::Client, name: &str) -> Result<Kind> {
        let found = self.find(client, |kind| kind.is_called(name)).await?;
        found.with_context(|| format!("the API server has no kind called {name:?}"))
    }

    pub async fn of(&self, client: &kube::Client, object: &serde_json::Value) -> Result<Kind> {
        let (api_version, name) = (&object["apiVersion"], &object["kind"]);
        let found = self.find(client, |kind| *api_version == kind.api_version && *name == kind.kind).await?;
        found.with_context(|| format!("the API server has no kind {name} in apiVersion {api_version}"))
    }

    async fn find(&self, client: &kube::Client, wanted: impl Fn(&Kind) -> bool) -> Result<Option<Kind>> {
        let look = || self.0.lock().iter().find(|kind| wanted(kind)).cloned();
        if let Some(kind) = look() {
            return Ok(Some(kind));
        }
        let offered = discover(client).await?;
        let found = offered.iter().find(|kind| wanted(kind)).cloned();
        *self.0.lock() = offered;
        Ok(found)
    }
}

async fn discover(client: &kube::Client) -> Result<Vec<Kind>> {
    let core = client.list_core_api_resources("v1").await?;
    let groups = client.list_api_groups().await?.groups;
    let versions = groups.iter().flat_map(|group| &group.versions);
    let others = join_all(versions.map(|version| client.list_api_group_resources(&version.group_version))).await;

    let mut kinds = Vec::new();
    // A group that does not answer, as when a test breaks an aggregated API, must not hide the others.
    for list in std::iter::once(core).chain(others.into_iter().flatten()) {
        kinds.extend(list.resources.into_iter().filter(|resource| !resource.name.contains('/')).map(|resource| Kind {
            api_version: list.group_version.clone(),
            kind: resource.kind,
            plural: resource.name,
            short_names: resource.short_names.unwrap_or_default(),
            namespaced: resource.namespaced,
        }));
    }
    Ok(kinds)
}
