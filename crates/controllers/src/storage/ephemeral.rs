//! Makes the claims for pods' ephemeral volumes. The garbage collector deletes them with their pods.

use serde::Deserialize;
use shoal_runtime::{
    Cache, Change, Context, Controller, Error, EventType, Meta, Object, Registration, Resource, Result, Scope, Text,
    kinds::{ClaimTemplate, PersistentVolumeClaim, Pod},
};

use super::beside;
use crate::{
    pods::{SlotKey, has_moved},
    requests::WithSpec,
};

pub(crate) fn register() -> Registration {
    Registration::new(|setup| {
        // A pod's volumes never change.
        let pods = setup.watch(|change: Change<&Pod>, keys| {
            let new = change.after().filter(|_| change.before().is_none() || has_moved(change, keys.layout()));
            keys.add_all(
                new.filter(|pod| pod.ephemeral_volumes().next().is_some())
                    .map(|pod| SlotKey::of_pod(pod, keys.layout())),
            );
        });
        let claims = setup.watch_with(&pods, |pods, change: Change<&PersistentVolumeClaim>, keys| {
            if let Some(old) = change.before()
                && change.after().is_none_or(|new| new.meta.controller() != old.meta.controller())
            {
                let pods = pods.indexed(Pod::using_volume_claim(&old.meta.namespace, &old.meta.name));
                keys.add_all(pods.iter().map(|pod| SlotKey::of_pod(pod, keys.layout())));
            }
        });
        EphemeralVolumes { pods, claims }
    })
}

struct EphemeralVolumes {
    pods: Cache<Pod>,
    claims: Cache<PersistentVolumeClaim>,
}

impl Controller<SlotKey> for EphemeralVolumes {
    const NAME: &'static str = "ephemeral-volume";
    const ACCOUNT: Option<&'static str> = Some("ephemeral-volume-controller");
    const COMPONENT: &'static str = "ephemeral_volume";
    const SCOPE: Scope = Scope::Keyed(None);

    async fn reconcile(&self, SlotKey { object: key, .. }: &SlotKey, cx: &Context) -> Result {
        let Some(pod) = self.pods.get(key).filter(|pod| !pod.meta.is_terminating()) else { return Ok(()) };
        let warn = |volume: &Text, problem: String| {
            let message = format!("ephemeral volume {volume}: {problem}");
            cx.event(Pod::KIND, &pod.meta, EventType::Warning, "FailedBinding", message);
        };
        let mut missing = Vec::new();
        for (volume, name) in pod.ephemeral_volumes() {
            let claim_key = beside(&pod.meta, &name);
            match self.claims.get(&claim_key) {
                None => missing.push((volume, name)),
                Some(claim) if claim.meta.is_controlled_by(&pod.meta.uid) => {}
                Some(_) => warn(volume, format!("PVC {claim_key} was not created for pod {key} (pod is not owner)")),
            }
        }
        if missing.is_empty() {
            return Ok(());
        }

        let live = cx.api::<PodWithTemplates>().get(key).await?;
        let Some(live) = live.filter(|live| live.meta.uid == pod.meta.uid && !live.meta.is_terminating()) else {
            return Ok(());
        };
        for (volume, name) in missing {
            let template = live.template(volume).ok_or_else(|| Error::failed(format!("{volume} has no template")))?;
            let meta = Meta { name: name.clone(), ..template.meta_for(&pod.meta) };
            match cx.api::<PersistentVolumeClaim>().create(meta, &WithSpec { spec: &template.spec }).await {
                Err(error) if error.is_namespace_terminating() => break,
                Err(error) if error.is_failure() => {
                    warn(volume, format!("create PVC {name}: {error}"));
                    return Err(error);
                }
                created => drop(created?),
            }
        }
        Ok(())
    }
}

/// A pod as JSON, read when its templates are needed. That is once, so the slim Pod does not keep them.
#[derive(Deserialize, Object, Resource)]
#[resource(kind = Pod::KIND)]
struct PodWithTemplates {
    #[serde(rename = "metadata")]
    meta: Meta,
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    #[serde(default)]
    volumes: Vec<Volume>,
}

#[derive(Deserialize)]
struct Volume {
    name: Text,
    ephemeral: Option<Ephemeral>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ephemeral {
    volume_claim_template: ClaimTemplate,
}

impl PodWithTemplates {
    fn template(&self, name: &str) -> Option<&ClaimTemplate> {
        let volume = self.spec.volumes.iter().find(|volume| volume.name == name)?;
        Some(&volume.ephemeral.as_ref()?.volume_claim_template)
    }
}
