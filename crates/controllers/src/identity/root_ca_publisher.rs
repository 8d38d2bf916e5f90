//! Keeps the API server's CA bundle in the ConfigMap `kube-root-ca.crt` of every namespace, which pods mount.

use serde::Deserialize;
use shoal_runtime::{Context, Controller, Kind, Meta, Object, ObjectKey, Registration, Resource, Result, Scope};

use super::{
    config_map::{CONFIG_MAP, Content},
    furnish::Furnishing,
};
use crate::settings::{FlagError, Settings};

const DESCRIPTION_KEY: &str = "kubernetes.io/description";
const DESCRIPTION: &str = "Contains a CA bundle that can be used to verify the kube-apiserver when using internal \
    endpoints such as the internal service IP or kubernetes.default.svc. No other usage is guaranteed across \
    distributions of Kubernetes clusters.";

pub(crate) fn register(settings: &Settings) -> Result<Registration, FlagError> {
    let bundle = settings.identity.root_ca()?;
    if bundle.is_none() {
        tracing::warn!("the kubeconfig has no CA, so new namespaces get an empty kube-root-ca.crt; set --root-ca-file");
    }
    Ok(Registration::new(|setup| RootCaPublisher { bundle, published: Furnishing::watch(setup, "kube-root-ca.crt") }))
}

struct RootCaPublisher {
    bundle: Option<String>,
    published: Furnishing<RootCaMap>,
}

impl Controller for RootCaPublisher {
    const NAME: &'static str = "root-ca-certificate-publisher";
    const ACCOUNT: Option<&'static str> = Some("root-ca-cert-publisher");
    const SCOPE: Scope = Scope::Home;
    type Key = ObjectKey;

    async fn reconcile(&self, namespace: &ObjectKey, cx: &Context) -> Result {
        let bundle = self.bundle.as_deref();
        match self.published.get(namespace) {
            None => {
                let RootCaMap { meta, content } = RootCaMap::default().holding(bundle.unwrap_or_default());
                self.published.create(namespace, meta, &content, cx).await
            }
            Some(map) => match map.repaired(bundle) {
                Some(RootCaMap { meta, content }) => cx.api::<RootCaMap>().update(&meta, &content).await.map(drop),
                None => Ok(()),
            },
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
struct RootCaMap {
    #[serde(rename = "metadata")]
    meta: Meta,
    #[serde(flatten)]
    content: Content,
}

impl RootCaMap {
    fn holding(mut self, bundle: &str) -> Self {
        self.meta.annotations.insert(DESCRIPTION_KEY, DESCRIPTION);
        self.content.data = [("ca.crt", bundle)].into();
        self
    }

    /// What to write over this one, if it is wrong. With no bundle of our own we cannot tell, and to empty it would
    /// cut every pod off from the API server.
    fn repaired(&self, bundle: Option<&str>) -> Option<Self> {
        let (bundle, data) = (bundle?, &self.content.data);
        let described = self.meta.annotations.get(DESCRIPTION_KEY).is_some_and(|text| !text.is_empty());
        let intact = described && data.iter().len() == 1 && data.get("ca.crt") == Some(bundle);
        (!intact).then(|| self.clone().holding(bundle))
    }
}

impl Object for RootCaMap {
    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Resource for RootCaMap {
    const KIND: &'static Kind = CONFIG_MAP;
    const FIELD_SELECTOR: Option<&'static str> = Some("metadata.name=kube-root-ca.crt");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wrong_map_is_repaired() {
        let right = RootCaMap::default().holding("new");
        assert_eq!(right.repaired(Some("new")), None);
        assert_eq!(RootCaMap::default().holding("old").repaired(Some("new")), Some(right));
    }

    #[test]
    fn without_a_bundle_nothing_is_overwritten() {
        assert_eq!(RootCaMap::default().holding("old").repaired(None), None);
    }
}
