//! `shoal locate`: from a kind, spelled in any way that kubectl accepts, and a name, to a slot and its worker.
//!
//! The object need not exist. Only in a split namespace is it read, since its owners can then decide its slot.

use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use shoal_api::{root_cause, v1};

use super::{
    Format, Remote,
    remote::{bounded, refusal},
    views::LocationView,
};
use crate::flags::{self, FleetFlags};

#[derive(Clone)]
pub struct Target {
    kind: String,
    name: String,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The name may become part of a URL.
        let plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c));
        match text.split_once('/') {
            Some((kind, name)) if !kind.is_empty() && !name.trim_matches('.').is_empty() && plain(name) => {
                Ok(Self { kind: kind.to_lowercase(), name: name.into() })
            }
            _ => Err("use KIND/NAME, such as namespace/shop or deployment/web"),
        }
    }
}

pub async fn locate(fleet: &FleetFlags, target: &Target, within: &str, format: Format) -> Result<()> {
    format.print(&bounded(find(fleet, target, within)).await?)
}

async fn find(fleet: &FleetFlags, Target { kind, name }: &Target, within: &str) -> Result<LocationView> {
    let remote = Remote::new(fleet).await?;
    let (client, mut admin) = (&remote.client, remote.reader().await?);
    let resource = match kind.as_str() {
        "namespace" | "namespaces" | "ns" => None,
        _ => Some(resolve(&client.kube(), kind).await?),
    };
    let (group, kind, namespace) = match &resource {
        Some(resource) => (resource.group.as_str(), resource.kind.as_str(), within.to_owned()),
        None => (
            "",
            "Namespace",
            flags::namespace(name).map_err(|cure| anyhow!("{name:?} is no namespace's name: {cure}"))?,
        ),
    };
    let object = v1::ObjectName { group: group.into(), kind: kind.into(), name: name.clone() };
    let mut request = v1::LocateRequest { object: Some(object), namespace, owners: Vec::new() };
    let mut location = admin.locate(request.clone()).await.map_err(refusal)?.into_inner();
    if let Some(resource) = resource.as_ref().filter(|_| location.split) {
        request.owners = owners(Api::namespaced_with(client.kube(), within, resource), name).await?;
        location = admin.locate(request.clone()).await.map_err(refusal)?.into_inner();
    }
    let v1::ShardStatus { worker, state, .. } = location.status.unwrap_or_default();
    let object = format!("{}/{name}", kind.to_lowercase());
    Ok(LocationView {
        object,
        namespace: request.namespace,
        slot: location.slot,
        worker,
        state,
        split: location.split,
        reason: location.reason,
    })
}

/// The namespaced resource that `wanted` names, which is `NAME` or `NAME.GROUP`.
async fn resolve(client: &kube::Client, wanted: &str) -> Result<ApiResource> {
    let (core, others) =
        tokio::try_join!(client.list_core_api_versions_aggregated(), client.list_api_groups_aggregated()).map_err(
            |error| anyhow!("cannot list the cluster's kinds: {}; check the API server", root_cause(&error)),
        )?;
    let (name, wanted_group) = wanted.split_once('.').map_or((wanted, None), |(name, group)| (name, Some(group)));
    for api in core.items.into_iter().chain(others.items) {
        let group = api.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
        for version in api.versions.into_iter().filter(|_| wanted_group.is_none_or(|wanted| wanted == group)) {
            for resource in version.resources {
                let kind = resource.response_kind.and_then(|kind| kind.kind).unwrap_or_default();
                let plural = resource.resource.unwrap_or_default();
                if [&plural, &kind.to_lowercase()].into_iter().chain(&resource.short_names).any(|known| known == name) {
                    let namespaced = resource.scope.as_deref() == Some("Namespaced");
                    ensure!(namespaced, "{plural} are in no namespace, so roles serve them: see `shoal workers`");
                    let gvk = GroupVersionKind::gvk(&group, version.version.as_deref().unwrap_or_default(), &kind);
                    return Ok(ApiResource::from_gvk_with_plural(&gvk, &plural));
                }
            }
        }
    }
    Err(anyhow!("the cluster has no kind called {wanted:?}: see `kubectl api-resources`"))
}

async fn owners(api: Api<DynamicObject>, name: &str) -> Result<Vec<v1::Owner>> {
    let object = api.get_metadata_opt(name).await.map_err(|error| {
        anyhow!("cannot read {name:?}, whose owners decide its slot: {}; check your rights", root_cause(&error))
    })?;
    let references = object.and_then(|object| object.metadata.owner_references).unwrap_or_default();
    let owners = references.into_iter().map(|owner| {
        let group = owner.api_version.split_once('/').map_or("", |(group, _)| group).to_owned();
        let object = v1::ObjectName { group, kind: owner.kind, name: owner.name };
        v1::Owner { object: Some(object), controller: owner.controller == Some(true) }
    });
    Ok(owners.collect())
}
