//! Makes the ReplicaSet for a Deployment's template, and keeps it in line with the Deployment.

use std::sync::Arc;

use serde_json::{Value, json};
use shoal_runtime::{
    Cache, Context, Deletion, Error, EventType, Meta, OwnerReference, Patch, Resource, Result, Text, Version,
    kinds::{Deployment, ReplicaSet},
};
use smol_str::format_smolstr;

use super::{
    annotations, progress, record_scaling, rollout,
    state::DeploymentState,
    template::{
        HASH_LABEL, {self},
    },
};
use crate::workloads::{
    holds::Holds,
    templates::{SENT_TEMPLATE, confirm_all_known, template_hash},
};

const MAX_NAME: usize = 253;

/// Gives the new set, if there is one, the highest revision and the Deployment's annotations and `minReadySeconds`.
pub(super) async fn align(state: &mut DeploymentState<'_>, cx: &Context) -> Result {
    let (Some(new), deployment) = (&state.new, state.deployment) else { return Ok(()) };
    let missing = annotations::missing_from_newest(&deployment.meta, &new.meta, state.next_revision());
    let min_ready = deployment.spec.min_ready_seconds;
    if !missing.is_empty() || new.spec.min_ready_seconds != min_ready {
        let patch = json!({"metadata": {"annotations": missing}, "spec": {"minReadySeconds": min_ready}});
        state.new = Some(cx.api().patch(&new.meta, Patch::Merge(patch)).await?);
    }
    Ok(())
}

/// Creates the new set under the first name that is free.
pub(super) async fn create(
    state: &mut DeploymentState<'_>,
    sets: &Cache<ReplicaSet>,
    holds: &Holds,
    cx: &Context,
) -> Result {
    let deployment = state.deployment;
    if let Some(wait) = holds.remaining(&deployment.meta) {
        cx.wake_after(wait);
        return Err(disowned());
    }
    // A match that the cache does not show yet may have another name, and a second one would restart every pod.
    confirm_all_known(cx, deployment, &state.old).await?;

    loop {
        let hash = template_hash(deployment.spec.template.raw().get(), state.collision_count.unwrap_or(0));
        let meta = metadata(state, &hash);
        let key = meta.key();
        let holder = match sets.get(&key) {
            Some(holder) => holder,
            None => match create_as(state, meta, &hash, holds, cx).await {
                Ok(new) => {
                    state.new = Some(new);
                    return Ok(());
                }
                Err(error) if error.is_already_exists() => cx.api().get(&key).await?.map(Arc::new).ok_or(error)?,
                Err(error) if error.is_namespace_terminating() => return Ok(()),
                Err(error) => return Err(report_failure(deployment, &key.name, error, cx).await),
            },
        };
        if holder.meta.is_controlled_by(&deployment.meta.uid)
            && state.old.iter().all(|it| it.meta.uid != holder.meta.uid)
        {
            return Err(Error::stale("an earlier attempt has made the new ReplicaSet"));
        }
        let next = state.collision_count.unwrap_or(0).checked_add(1);
        state.collision_count =
            Some(next.ok_or_else(|| Error::failed("no name is left; lower status.collisionCount"))?);
    }
}

async fn create_as(
    state: &DeploymentState<'_>,
    meta: Meta,
    hash: &str,
    holds: &Holds,
    cx: &Context,
) -> Result<Arc<ReplicaSet>> {
    let (deployment, api, replicas) = (state.deployment, cx.api::<ReplicaSet>(), rollout::new_size(state));
    let mut new = api.create(meta, &json!({"spec": spec(deployment, hash, replicas)?})).await?;
    let sent = &deployment.spec.template;
    if !template::means_the_same(sent, &new.spec.template) {
        let patch = json!({"metadata": {"annotations": {SENT_TEMPLATE: template::fingerprint(sent)}}});
        // With no version, since its status is being written already, and a conflict would leave it unmarked.
        new = api.patch(&Meta { resource_version: Version::NONE, ..new.meta.clone() }, Patch::Merge(patch)).await?;
    }

    let is_taken = new.meta.controller().is_some_and(|controller| controller.uid != deployment.meta.uid);
    let is_recognisable = template::find(sent, std::slice::from_ref(&new)).is_some();
    if is_taken || !is_recognisable || !deployment.spec.selector.matches(&new.meta.labels) {
        holds.begin(cx, &deployment.meta);
        api.delete(&new.meta, Deletion::default()).await?;
        return Err(disowned());
    }
    record_scaling(deployment, &new.meta.name, 0, replicas, cx);
    Ok(new)
}

fn disowned() -> Error {
    Error::failed(
        "an admission rule rewrote the new ReplicaSet's metadata, so that its Deployment would not know \
         it, and it was deleted; correct the rule or the selector",
    )
}

/// Tells the user of a refusal, and returns it.
async fn report_failure(deployment: &Deployment, name: &str, error: Error, cx: &Context) -> Error {
    if error.is_failure() {
        let message = format!("Failed to create new replica set \"{name}\": {error}");
        let status = progress::with_create_failure(deployment, &message, cx.now());
        cx.event(Deployment::KIND, &deployment.meta, EventType::Warning, progress::CREATE_FAILED, message);
        if status != deployment.status
            && let Err(error) = cx.api::<Deployment>().update_status(&deployment.meta, &status).await
        {
            tracing::debug!(%error, "the refusal is not in the status, until the retry");
        }
    }
    error
}

fn metadata(state: &DeploymentState, hash: &str) -> Meta {
    let deployment = state.deployment;
    let mut labels = deployment.spec.template.meta.labels.clone();
    labels.insert(HASH_LABEL, hash);
    let own = annotations::missing_from_newest(&deployment.meta, &Meta::default(), state.next_revision());
    let sizes = annotations::sizes(deployment);
    Meta {
        name: name(&deployment.meta.name, hash),
        namespace: deployment.meta.namespace.clone(),
        labels,
        annotations: own.iter().chain(sizes.iter()).map(|(key, value)| (key.clone(), value.clone())).collect(),
        owner_references: vec![OwnerReference::controlling(Deployment::KIND, &deployment.meta)],
        ..Meta::default()
    }
}

fn name(deployment: &str, hash: &str) -> Text {
    let stem = deployment.get(..MAX_NAME - 1 - hash.len()).unwrap_or(deployment);
    // No label of a name may begin with a hyphen.
    format_smolstr!("{}-{hash}", stem.trim_end_matches('.'))
}

fn spec(deployment: &Deployment, hash: &str, replicas: u32) -> Result<Value> {
    let spec = &deployment.spec;
    let (mut selector, mut template) = (spec.selector.to_value()?, spec.template.to_value()?);
    // The server has validated both as objects.
    selector["matchLabels"][HASH_LABEL] = json!(hash);
    template["metadata"]["labels"][HASH_LABEL] = json!(hash);
    Ok(
        json!({"replicas": replicas, "minReadySeconds": spec.min_ready_seconds, "selector": selector, "template": template}),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_is_cut_to_fit() {
        assert_eq!(name("web", "abc"), "web-abc");
        assert_eq!(name(&"a".repeat(253), "0123456789").len(), MAX_NAME);
        assert!(name(&"a.".repeat(126), "0123456789").ends_with(".a-0123456789"));
    }
}
