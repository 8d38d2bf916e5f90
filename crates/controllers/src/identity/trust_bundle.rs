//! Publishes the API server's CA bundle as the one ClusterTrustBundle of its signer.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use shoal_runtime::{
    Cache, Context, Controller, Deletion, Meta, Object, ObjectKey, Registration, Resource, Result, Role, Scope, Text,
};

use super::root_ca::RootCa;
use crate::{Settings, settings::FlagError, startup::wake_on_grant};

const SIGNER: &str = "kubernetes.io/kube-apiserver-serving";

/// How often to see whether the server has begun to offer the API. It costs no request.
const API_CHECK: Duration = Duration::from_secs(10);

pub(crate) fn register(settings: &Settings) -> Result<Option<Registration>, FlagError> {
    let Some(root_ca) = RootCa::open(settings)? else { return Ok(None) };
    Ok(Some(Registration::new(|setup| {
        // With no bundle yet, something else must start the first reconcile.
        wake_on_grant(setup, SIGNER);
        Publisher { root_ca, bundles: setup.watch(|_, keys| keys.add(ObjectKey::cluster_scoped(SIGNER))) }
    })))
}

struct Publisher {
    root_ca: RootCa,
    bundles: Cache<Bundle>,
}

impl Controller for Publisher {
    const NAME: &'static str = "kube-apiserver-serving-clustertrustbundle-publisher";
    const ACCOUNT: Option<&'static str> = Some(Self::NAME);
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);

    async fn reconcile(&self, _: &ObjectKey, cx: &Context) -> Result {
        if !self.bundles.is_offered() {
            cx.wake_after(API_CHECK);
            return Ok(());
        }
        self.publish(cx).await
    }
}

impl Publisher {
    /// The others go only once ours is there, so that pods are never left with no bundle.
    async fn publish(&self, cx: &Context) -> Result {
        let is_sound = |bundle: &Bundle| {
            let pem = &bundle.spec.trust_bundle;
            bundle.metadata.name == bundle_name(pem) && self.root_ca.accepts(pem.as_bytes())
        };
        let sound = self.bundles.all().into_iter().filter(|bundle| is_sound(bundle));
        let pem = match sound.max_by_key(|bundle| bundle.metadata.creation_timestamp) {
            Some(newest) => newest.spec.trust_bundle.clone(),
            None => self.root_ca.current(cx).await?,
        };
        let (api, name) = (cx.api::<Bundle>(), bundle_name(&pem));
        let fields = json!({"spec": {"signerName": SIGNER, "trustBundle": pem}});
        match self.bundles.get(&ObjectKey::cluster_scoped(name.clone())) {
            Some(ours) if ours.spec.trust_bundle == pem => {}
            Some(ours) => drop(api.update(&ours.metadata, &fields).await?),
            None => drop(api.create(Meta { name: name.clone(), ..Meta::default() }, &fields).await?),
        }
        for other in self.bundles.all() {
            if other.metadata.name != name && !other.metadata.is_terminating() {
                api.delete(&other.metadata, Deletion::default()).await?;
            }
        }
        Ok(())
    }
}

fn bundle_name(pem: &str) -> Text {
    let digest: String = Sha256::digest(pem).iter().take(12).map(|byte| format!("{byte:02x}")).collect();
    format!("{}:{digest}", SIGNER.replace('/', ":")).into()
}

/// A ClusterTrustBundle, which has the same shape in every version.
#[derive(Deserialize, Object, Resource)]
#[resource(cluster_scoped("certificates.k8s.io", "v1", "ClusterTrustBundle", "clustertrustbundles"))]
#[resource(older_versions = &["v1beta1", "v1alpha1"])]
#[resource(field_selector = "spec.signerName=kubernetes.io/kube-apiserver-serving", optional)]
struct Bundle {
    metadata: Meta,
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    trust_bundle: String,
}
