//! The Secrets that hold long-lived ServiceAccount tokens, and the controllers that fill and retire them.

pub(crate) mod cleaner;
mod jwt;
pub(crate) mod tokens_controller;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shoal_runtime::{Meta, Object, ObjectKey, Resource, Term, Text, api_struct};

use super::secret::{SECRET, SecretData};

const ACCOUNT_NAME: &str = "kubernetes.io/service-account.name";
const ACCOUNT_UID: &str = "kubernetes.io/service-account.uid";

/// A whole Secret of type `kubernetes.io/service-account-token`.
#[derive(Clone, Deserialize, Object, Resource)]
#[resource(kind = SECRET, field_selector = "type=kubernetes.io/service-account-token")]
#[object(index = Self::terms)]
struct TokenSecret {
    metadata: Meta,
    #[serde(flatten)]
    content: SecretContent,
}

#[api_struct(derive(Clone, PartialEq, Serialize))]
struct SecretContent {
    #[serde(rename = "type")]
    secret_type: Text,
    data: SecretData,
    immutable: Option<bool>,
}

/// The ServiceAccount that a token is for.
#[derive(Clone, PartialEq, Eq, Hash)]
struct AccountRef {
    key: ObjectKey,
    /// Empty until the Secret is filled, unless its author gave one.
    uid: Text,
}

impl AccountRef {
    fn is(&self, account: &ServiceAccount) -> bool {
        self.uid.is_empty() || self.uid == account.metadata.uid.0
    }
}

impl TokenSecret {
    fn account_ref(&self) -> AccountRef {
        let annotation = |key| self.metadata.annotations.get(key).unwrap_or_default();
        let key = ObjectKey::new(self.metadata.namespace.clone(), annotation(ACCOUNT_NAME));
        AccountRef { key, uid: annotation(ACCOUNT_UID).into() }
    }

    fn held_by(account: &ObjectKey) -> Term {
        Term::new("holder", &[&account.namespace, &account.name])
    }

    fn terms(&self, terms: &mut Vec<Term>) {
        terms.push(Self::held_by(&self.account_ref().key));
    }
}

/// A whole ServiceAccount.
#[derive(Deserialize, Object, Resource)]
#[resource(namespaced("", "v1", "ServiceAccount", "serviceaccounts"))]
struct ServiceAccount {
    metadata: Meta,
    #[serde(flatten)]
    content: AccountContent,
}

#[api_struct(derive(Clone, Serialize))]
struct AccountContent {
    secrets: Vec<Value>,
    image_pull_secrets: Vec<Value>,
    automount_service_account_token: Option<bool>,
}

impl ServiceAccount {
    /// Kubernetes used to list the tokens that it generated, so this tells those from the ones that people made.
    fn lists(&self, secret: &str) -> bool {
        self.content.secrets.iter().any(|reference| reference["name"] == secret)
    }
}
