//! Makes the ResourceClaims of pods and PodGroups from their templates, and frees the devices of those that will not
//! run again.

mod claim;
mod group;
mod pod;
mod template;

use std::sync::Arc;

use shoal_runtime::{
    Cache, Change, Context, Controller, Key, Keys, ObjectKey, Registration, Resource, Result, Scope,
    kinds::{Pod, ResourceClaim, ResourceClaimTemplate, pod_group::PodGroup},
};
use shoal_sharding::{Shard, Slot};

use crate::{
    Settings,
    pods::SlotKey,
    settings::{Features, Gate},
};

pub(crate) fn register(settings: &Settings) -> Registration {
    let features = settings.features;
    Registration::new(move |setup| {
        setup.widen_for::<ResourceClaim>(|_| true);
        let this = ResourceClaims {
            pods: setup.cache(),
            claims: setup.cache(),
            templates: setup.cache(),
            groups: (group::is_heeded(features) && features.has(Gate::GenericWorkload)).then(|| setup.cache()),
            features,
        };
        setup.watch_with(&this, ResourceClaims::on_pod);
        setup.watch_with(&this, ResourceClaims::on_claim);
        setup.watch_with(&this, ResourceClaims::on_template);
        if this.groups.is_some() {
            setup.watch_with(&this, ResourceClaims::on_group);
        }
        this
    })
}

#[derive(Clone)]
struct ResourceClaims {
    pods: Cache<Pod>,
    claims: Cache<ResourceClaim>,
    templates: Cache<ResourceClaimTemplate>,
    /// Watched only if PodGroups can affect their pods' claims.
    groups: Option<Cache<PodGroup>>,
    features: Features,
}

/// Whether it is certain that none of a pod's containers runs, or ever will.
fn is_done(pod: &Pod) -> bool {
    pod.is_finished() || (pod.meta.is_terminating() && pod.node_name.is_empty())
}

impl ResourceClaims {
    /// The groups, if they can have claims.
    fn sharing_groups(&self) -> Option<&Cache<PodGroup>> {
        self.groups.as_ref().filter(|groups| self.features.has(Gate::DRAWorkloadResourceClaims) && groups.is_offered())
    }

    fn on_pod(&self, change: Change<&Pod>, keys: &Keys<SyncKey>) {
        let pod = change.latest();
        if change.after().is_none_or(is_done) {
            // The scheduler makes claims for a pod that the pod's spec does not name.
            let mut claims = self.claims.indexed(ResourceClaim::reserved_for(&pod.meta.uid));
            claims.extend(self.claims.controlled_by(&pod.meta));
            queue_claims(&claims, keys);
        } else if !pod.resource_claims.is_empty() {
            keys.add(SyncKey::Pod(SlotKey::of_pod(pod, keys.layout())));
        }
    }

    fn on_claim(&self, change: Change<&ResourceClaim>, keys: &Keys<SyncKey>) {
        let claim = &change.latest().meta;
        queue_pods(&self.pods.indexed(Pod::using_resource_claim(&claim.namespace, &claim.name)), keys);
        keys.add_all(change.versions().filter_map(|it| it.meta.controller_key(PodGroup::KIND)).map(SyncKey::Group));
        keys.add(SyncKey::Claim(claim.key()));
    }

    fn on_template(&self, change: Change<&ResourceClaimTemplate>, keys: &Keys<SyncKey>) {
        let Change::Added(ResourceClaimTemplate { meta, .. }) = change else { return };
        queue_pods(&self.pods.indexed(Pod::using_claim_template(&meta.namespace, &meta.name)), keys);
        for group in self.groups.iter().flat_map(|groups| groups.in_namespace(&meta.namespace)) {
            if group.spec.resource_claims.iter().any(|it| it.resource_claim_template_name.as_ref() == Some(&meta.name))
            {
                keys.add(SyncKey::Group(group.meta.key()));
            }
        }
    }

    fn on_group(&self, change: Change<&PodGroup>, keys: &Keys<SyncKey>) {
        match change {
            Change::Deleted(group) | Change::Vanished(group) => {
                queue_claims(&self.claims.indexed(ResourceClaim::reserved_for(&group.meta.uid)), keys);
            }
            Change::Updated { old, new } if group::entries(old).eq(group::entries(new)) => {}
            Change::Existing(group) | Change::Added(group) | Change::Updated { new: group, .. } => {
                keys.add(SyncKey::Group(group.meta.key()));
                queue_pods(&self.pods.indexed(Pod::in_group(&group.meta.namespace, &group.meta.name)), keys);
            }
        }
    }
}

fn queue_pods(pods: &[Arc<Pod>], keys: &Keys<SyncKey>) {
    let claimants = pods.iter().filter(|pod| !pod.resource_claims.is_empty());
    keys.add_all(claimants.map(|pod| SyncKey::Pod(SlotKey::of_pod(pod, keys.layout()))));
}

fn queue_claims(claims: &[Arc<ResourceClaim>], keys: &Keys<SyncKey>) {
    keys.add_all(claims.iter().map(|claim| SyncKey::Claim(claim.meta.key())));
}

impl Controller<SyncKey> for ResourceClaims {
    const NAME: &'static str = "resourceclaim";
    const ACCOUNT: Option<&'static str> = Some("resource-claim-controller");
    const COMPONENT: &'static str = "resource_claim";
    const SCOPE: Scope = Scope::Keyed(None);

    async fn reconcile(&self, subject: &SyncKey, cx: &Context) -> Result {
        match subject {
            SyncKey::Pod(key) => self.equip_pod(&key.object, cx).await,
            SyncKey::Group(key) => self.equip_group(key, cx).await,
            SyncKey::Claim(key) => self.tidy(key, cx).await,
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash, derive_more::Display)]
enum SyncKey {
    /// In the pod's own slot, since no claim need exist yet for which to widen its namespace.
    #[display("pod {_0}")]
    Pod(SlotKey),
    /// In the home slot.
    #[display("podgroup {_0}")]
    Group(ObjectKey),
    /// In the home slot.
    #[display("claim {_0}")]
    Claim(ObjectKey),
}

impl Key for SyncKey {
    fn object(&self) -> &ObjectKey {
        let (Self::Pod(SlotKey { object: key, .. }) | Self::Group(key) | Self::Claim(key)) = self;
        key
    }

    fn shard(&self) -> Option<Shard> {
        match self {
            Self::Pod(key) => key.shard(),
            Self::Group(key) | Self::Claim(key) => Some(Slot::home(&key.namespace).into()),
        }
    }
}
