//! Keeps a ServiceAccount called `default` in every namespace. Admission refuses most pods until it exists.

use serde::Deserialize;
use serde_json::json;
use shoal_runtime::{Context, Controller, Meta, Object, ObjectKey, Registration, Resource, Result, Scope};

use super::per_namespace::PerNamespace;

pub(crate) fn register() -> Registration {
    Registration::new(|setup| ServiceAccounts(PerNamespace::watch(setup, "default")))
}

struct ServiceAccounts(PerNamespace<DefaultAccount>);

impl Controller for ServiceAccounts {
    const NAME: &'static str = "serviceaccount";
    const ACCOUNT: Option<&'static str> = Some("service-account-controller");
    const SCOPE: Scope = Scope::Home;

    async fn reconcile(&self, namespace: &ObjectKey, cx: &Context) -> Result {
        match self.0.get(namespace) {
            Some(_) => Ok(()),
            None => self.0.create(namespace, Meta::default(), &json!({}), cx).await,
        }
    }
}

#[derive(Deserialize, Object, Resource)]
#[resource(namespaced("", "v1", "ServiceAccount", "serviceaccounts"), field_selector = "metadata.name=default")]
struct DefaultAccount {
    metadata: Meta,
}
