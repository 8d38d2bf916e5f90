//! Carries out a plan: the writes to a StatefulSet's pods and claims, and their Events.

use std::sync::Arc;

use serde_json::{Value, json};
use shoal_runtime::{
    Context, Error, EventType, Meta, ObjectKey, Patch, Resource, Result, Text,
    kinds::{ClaimVolume, ControllerRevision, PersistentVolumeClaim, Phase, Pod, StatefulSet},
};
use smol_str::format_smolstr;

use super::{
    StatefulSets,
    members::{ordinal_in, pod_name},
    plan::{Plan, PodCheck, TargetRevision},
    retention::ClaimRetention,
};
use crate::{
    requests::WithSpec,
    workloads::{
        controller_ref::confirm_alive,
        new_pod::{NewPod, REVISION_LABEL},
        pod_control::{abridge, delete_each, slow_start},
    },
};

const NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
const INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";

/// Stock's Events for one verb.
struct Verb {
    /// How a message begins, and how it did until 1.35.
    word: &'static str,
    former_word: &'static str,
    success: &'static str,
    failure: &'static str,
}

const CREATE: Verb =
    Verb { word: "Create", former_word: "create", success: "SuccessfulCreate", failure: "FailedCreate" };
const UPDATE: Verb =
    Verb { word: "Update", former_word: "update", success: "SuccessfulUpdate", failure: "FailedUpdate" };
const DELETE: Verb =
    Verb { word: "Delete", former_word: "delete", success: "SuccessfulDelete", failure: "FailedDelete" };

/// A pod's name, and whether a step changed anything for it.
type Outcome = (Text, Result<bool>);

pub(super) struct StatefulPodControl<'a> {
    pub controller: &'a StatefulSets,
    pub set: &'a StatefulSet,
    pub current: &'a ControllerRevision,
    pub update: &'a ControllerRevision,
    pub cx: &'a Context,
}

impl StatefulPodControl<'_> {
    pub async fn carry_out(&self, plan: Plan<'_>) -> Result {
        let cleared = self.delete(&plan.finished).await;
        let mut tending = Vec::new();
        for (ordinal, pod, check) in plan.tended {
            let result = self.tend(ordinal, pod, check).await;
            if !matches!(result, Ok(false)) {
                tending.push((pod.meta.name.clone(), result));
            }
            if tending.last().is_some_and(has_failed) {
                break;
            }
        }
        let tended = self.report(&UPDATE, tending);
        // An ordered set goes no further than a pod that is wrong.
        let mut missing = if tended.is_ok() || !self.set.is_ordered() { plan.missing } else { Vec::new() };
        let is_due =
            |ordinal| self.controller.control.backing_off(self.cx, &self.set.meta, &pod_name(self.set, ordinal)) == 0;
        missing.retain(|&(ordinal, _)| is_due(ordinal));
        // A slow start ends at its first failure, so an ordinal that is always refused must not always come first.
        shoal_seams::rng().shuffle(&mut missing);
        let size =
            [self.current, self.update].map(|revision| revision.data.as_ref().map_or(0, |data| data.json().len()));
        let create = |(ordinal, version)| self.create(ordinal, version);
        let mut outcomes = slow_start(missing, size[0].max(size[1]), create, has_failed).await;
        outcomes.sort_by_key(|(name, _)| ordinal_in(self.set, name));
        let created = self.report(&CREATE, outcomes);
        cleared.and(tended)?;
        // A surplus pod may hold the very quota that the missing ones were refused for.
        let is_surplus =
            |pod: &Pod| ordinal_in(self.set, &pod.meta.name).is_some_and(|it| !self.set.ordinals().contains(&it));
        let retired = Vec::from_iter(plan.retired.into_iter().filter(|pod| created.is_ok() || is_surplus(pod)));
        created.and(self.delete(&retired).await)
    }

    async fn create(&self, ordinal: u32, version: TargetRevision) -> Outcome {
        let (name, claim_retention) =
            (pod_name(self.set, ordinal), ClaimRetention { set: self.set, ordinal, pod: None });
        let is_doomed =
            |volume: ClaimVolume| self.claim(&volume).is_some_and(|claim| claim_retention.is_doomed(&claim.meta));
        // The set is queued again when the pod or the claim is removed.
        if self.controller.pods.get(&self.key(&name)).is_some() || self.volumes(ordinal).any(is_doomed) {
            return (name, Ok(false));
        }
        let creation = async {
            self.provide_claims(&claim_retention).await?;
            self.correct_owners(&claim_retention).await?;
            self.controller.control.create_one(self.cx, self.set, self.new_pod(ordinal, version)?).await
        };
        (name, creation.await.map(|_| true))
    }

    async fn tend(&self, ordinal: u32, pod: &Pod, check: PodCheck) -> Result<bool> {
        let claim_retention = ClaimRetention { set: self.set, ordinal, pod: Some(&pod.meta) };
        if check == PodCheck::Retention {
            return self.correct_owners(&claim_retention).await.map(|_| false);
        }
        let unmounted = self.volumes(ordinal).find(|volume| !pod.claim_volumes.contains(volume));
        if (pod.phase == Phase::Pending || unmounted.is_some()) && !pod.meta.is_terminating() {
            self.provide_claims(&claim_retention).await?;
        }
        if let Some(ClaimVolume { name, claim }) = unmounted {
            return Err(Error::failed(format_args!(
                "the pod has no volume {name} for the claim {claim}, and a pod's volumes cannot be changed; \
                 delete the pod to have it replaced"
            )));
        }
        Ok(self.correct_owners(&claim_retention).await? | self.correct_labels(ordinal, pod).await?)
    }

    async fn delete(&self, pods: &[&Arc<Pod>]) -> Result {
        let pods: Vec<_> = pods.iter().copied().cloned().collect();
        let outcomes = delete_each(self.cx, &pods).await;
        self.report(&DELETE, outcomes.into_iter().map(|(name, result)| (name, result.map(|()| true))).collect())
    }

    fn new_pod(&self, ordinal: u32, version: TargetRevision) -> Result<NewPod> {
        let revision = if version == TargetRevision::Current { self.current } else { self.update };
        let mut pod = match &revision.data {
            Some(data) if revision.meta.name != self.update.meta.name => {
                NewPod::from_template(self.set, &data.template()?)?
            }
            _ => NewPod::from_template(self.set, &self.set.spec.template)?,
        };
        let name = pod_name(self.set, ordinal);
        pod.meta.labels.insert(NAME_LABEL, name.clone());
        pod.meta.labels.insert(INDEX_LABEL, ordinal.to_string());
        pod.meta.labels.insert(REVISION_LABEL, revision.meta.name.clone());
        pod.edit_spec(|spec| {
            spec["hostname"] = json!(name);
            spec["subdomain"] = json!(self.set.spec.service_name);
            let claimed: Vec<_> = self.volumes(ordinal).collect();
            let is_overridden = |volume: &Value| claimed.iter().any(|ours| volume["name"] == ours.name.as_str());
            let others = spec["volumes"].as_array().into_iter().flatten().filter(|volume| !is_overridden(volume));
            let ours =
                claimed.iter().map(|it| json!({"name": it.name, "persistentVolumeClaim": {"claimName": it.claim}}));
            spec["volumes"] = ours.chain(others.cloned()).collect();
        })?;
        pod.meta.name = name;
        Ok(pod)
    }

    async fn correct_labels(&self, ordinal: u32, pod: &Pod) -> Result<bool> {
        if pod.meta.labels.get(NAME_LABEL) == Some(&pod.meta.name) {
            return Ok(false);
        }
        let labels = json!({NAME_LABEL: pod.meta.name, INDEX_LABEL: ordinal.to_string()});
        self.cx.api::<Pod>().patch(&pod.meta, Patch::Merge(json!({"metadata": {"labels": labels}}))).await?;
        Ok(true)
    }

    /// Creates the claims that a pod lacks, with their owners already set.
    async fn provide_claims(&self, claim_retention: &ClaimRetention<'_>) -> Result {
        for (volume, template) in self.volumes(claim_retention.ordinal).zip(&self.set.spec.volume_claim_templates) {
            match self.claim(&volume) {
                Some(claim) if claim.meta.is_terminating() => {
                    return Err(Error::failed(format_args!("pvc {} is being deleted", volume.claim)));
                }
                Some(claim) if claim_retention.pod.is_none() && claim_retention.is_contested(&claim.meta) => {
                    self.warn_of(&claim.meta)
                }
                Some(_) => {}
                None => self.create_claim(volume.claim, template, claim_retention).await?,
            }
        }
        Ok(())
    }

    async fn create_claim(
        &self,
        name: Text,
        template: &PersistentVolumeClaim,
        claim_retention: &ClaimRetention<'_>,
    ) -> Result {
        let what = format!("{} Claim {name}", self.word(&CREATE));
        let whose =
            format!("Pod {} in StatefulSet {}", pod_name(self.set, claim_retention.ordinal), self.set.meta.name);
        let labels = template.meta.labels.iter().chain(self.set.spec.selector.required_labels().iter());
        let mut meta = Meta {
            name,
            namespace: self.set.meta.namespace.clone(),
            labels: labels.map(|(key, value)| (key.clone(), value.clone())).collect(),
            annotations: template.meta.annotations.clone(),
            finalizers: template.meta.finalizers.clone(),
            owner_references: template.meta.owner_references.clone(),
            ..Meta::default()
        };
        if let Some(owners) = claim_retention.corrected_owners(&meta) {
            meta.owner_references = owners;
        }
        let created = self.cx.api::<PersistentVolumeClaim>().create(meta, &WithSpec { spec: &template.spec }).await;
        match &created {
            Ok(_) => self.event(EventType::Normal, CREATE.success, format!("{what} {whose} success")),
            Err(error) if deserves_an_event(error) => {
                self.event(EventType::Warning, CREATE.failure, format!("{what} for {whose} failed error: {error}"));
            }
            Err(_) => {}
        }
        created.map(drop)
    }

    /// Applies the retention policy to a pod's claims, and says whether any changed.
    async fn correct_owners(&self, claim_retention: &ClaimRetention<'_>) -> Result<bool> {
        let mut changed = false;
        for claim in self.volumes(claim_retention.ordinal).filter_map(|volume| self.claim(&volume)) {
            let Some(owner_references) = claim_retention.corrected_owners(&claim.meta) else { continue };
            if claim_retention.is_contested(&claim.meta) {
                self.warn_of(&claim.meta);
            }
            // A claim that the garbage collector has just orphaned would be lost with its data if the set took it back.
            if owner_references.iter().any(|owner| owner.uid == self.set.meta.uid) {
                confirm_alive::<StatefulSet>(self.cx, &self.set.meta).await?;
            }
            let meta = Meta { owner_references, ..claim.meta.clone() };
            self.cx.api::<PersistentVolumeClaim>().update(&meta, &WithSpec { spec: &claim.spec }).await?;
            changed = true;
        }
        Ok(changed)
    }

    /// The volumes that the claim templates call for, in their order.
    fn volumes(&self, ordinal: u32) -> impl Iterator<Item = ClaimVolume> + Send {
        let set = self.set;
        set.spec.volume_claim_templates.iter().map(move |template| ClaimVolume {
            name: template.meta.name.clone(),
            claim: format_smolstr!("{}-{ordinal}", set.claim_stem(template)),
        })
    }

    fn claim(&self, volume: &ClaimVolume) -> Option<Arc<PersistentVolumeClaim>> {
        self.controller.claims.get(&self.key(&volume.claim))
    }

    fn key(&self, name: &Text) -> ObjectKey {
        ObjectKey::new(self.set.meta.namespace.clone(), name.clone())
    }

    /// Records the Events of a batch, and returns the gravest of its errors.
    fn report(&self, verb: &Verb, outcomes: Vec<Outcome>) -> Result {
        let lead = |pods: &str| format!("{} Pod {pods} in StatefulSet {}", self.word(verb), self.set.meta.name);
        let done: Vec<_> = outcomes.iter().filter(|it| matches!(it.1, Ok(true))).map(|it| it.0.clone()).collect();
        if !done.is_empty() {
            self.event(EventType::Normal, verb.success, format!("{} successful", lead(&abridge(&done))));
        }
        let errors = outcomes.into_iter().filter_map(|(name, result)| Some((name, result.err()?)));
        let Some((name, error)) = errors.max_by_key(|(_, error)| error.is_failure()) else { return Ok(()) };
        if deserves_an_event(&error) {
            self.event(EventType::Warning, verb.failure, format!("{} failed error: {error}", lead(&name)));
        }
        if error.is_namespace_terminating() { Ok(()) } else { Err(error) }
    }

    fn word(&self, verb: &Verb) -> &'static str {
        if self.controller.features.since(35) { verb.word } else { verb.former_word }
    }

    fn warn_of(&self, claim: &Meta) {
        // The spelling is stock's.
        let message = format!(
            "PersistentVolumeClaim {} has a conflicting OwnerReference that acts as a manging controller, the \
             retention policy is ignored for this claim",
            claim.name
        );
        self.event(EventType::Warning, "ConflictingController", message);
    }

    fn event(&self, event_type: EventType, reason: &'static str, message: String) {
        self.cx.event(StatefulSet::KIND, &self.set.meta, event_type, reason, message);
    }
}

fn has_failed((_, result): &Outcome) -> bool {
    result.is_err()
}

fn deserves_an_event(error: &Error) -> bool {
    error.is_failure() && !error.is_namespace_terminating()
}
