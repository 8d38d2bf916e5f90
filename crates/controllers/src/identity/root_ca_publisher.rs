//! Keeps the API server's CA bundle in the ConfigMap `kube-root-ca.crt` of every namespace, which pods mount.

use shoal_runtime::{Context, Controller, ObjectKey, Registration, Result, Scope};

use super::{
    per_namespace::PerNamespace,
    root_ca::{KEY, MAP_NAME, RootCa, RootCaMap},
};
use crate::settings::{FlagError, Settings};

const DESCRIPTION_KEY: &str = "kubernetes.io/description";
const DESCRIPTION: &str = "Contains a CA bundle that can be used to verify the kube-apiserver when using internal \
    endpoints such as the internal service IP or kubernetes.default.svc. No other usage is guaranteed across \
    distributions of Kubernetes clusters.";

pub(crate) fn register(settings: &Settings) -> Result<Registration, FlagError> {
    let root_ca = RootCa::open(settings)?;
    if root_ca.is_none() {
        tracing::warn!("the kubeconfig has no CA, so new namespaces get an empty kube-root-ca.crt; set --root-ca-file");
    }
    Ok(Registration::new(|setup| RootCaPublisher { root_ca, published: PerNamespace::watch(setup, MAP_NAME) }))
}

struct RootCaPublisher {
    root_ca: Option<RootCa>,
    published: PerNamespace<RootCaMap>,
}

impl Controller for RootCaPublisher {
    const NAME: &'static str = "root-ca-certificate-publisher";
    const ACCOUNT: Option<&'static str> = Some("root-ca-cert-publisher");
    const SCOPE: Scope = Scope::Home;

    async fn reconcile(&self, namespace: &ObjectKey, cx: &Context) -> Result {
        let Some(map) = self.published.get(namespace) else {
            let bundle = match &self.root_ca {
                Some(root_ca) => root_ca.current(cx).await?,
                None => String::new(),
            };
            let RootCaMap { meta, content } = holding(RootCaMap::default(), &bundle);
            return self.published.create(namespace, meta, &content, cx).await;
        };
        // With no bundle of our own we cannot tell, and to empty it would cut every pod off from the API server.
        let Some(root_ca) = &self.root_ca else { return Ok(()) };
        let replacement = root_ca.replacement(map.bundle().as_bytes(), cx).await?;
        if replacement.is_none() && is_tidy(&map) {
            return Ok(());
        }
        let bundle = replacement.as_deref().unwrap_or(map.bundle());
        let RootCaMap { meta, content } = holding(RootCaMap::clone(&map), bundle);
        cx.api::<RootCaMap>().update(&meta, &content).await.map(drop)
    }
}

/// Whether all beside the bundle is as it should be.
fn is_tidy(map: &RootCaMap) -> bool {
    map.meta.annotations.get(DESCRIPTION_KEY).is_some_and(|text| !text.is_empty()) && map.content.data.iter().len() == 1
}

fn holding(mut map: RootCaMap, bundle: &str) -> RootCaMap {
    map.meta.annotations.insert(DESCRIPTION_KEY, DESCRIPTION);
    map.content.data = [(KEY, bundle)].into();
    map
}

#[test]
fn a_map_holds_the_bundle_and_nothing_else() {
    let mut map = holding(RootCaMap::default(), "bundle");
    assert!(is_tidy(&map));
    map.content.data.insert("more", "data");
    assert!(!is_tidy(&map) && is_tidy(&holding(map, "bundle")));
}
