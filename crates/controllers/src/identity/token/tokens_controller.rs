//! Fills token Secrets, and deletes them with their ServiceAccounts. It runs only on a worker that has the key.

use shoal_runtime::{
    Cache, Change, Context, Controller, Deletion, Key, ObjectKey, Registration, Resource, Result, Role, Scope,
};

use super::{ACCOUNT_UID, AccountRef, ServiceAccount, TokenSecret, jwt::TokenSigner};
use crate::{
    Settings,
    identity::{
        pki::FlagFile,
        root_ca::{self, RootCa},
    },
    settings::FlagError,
};

const KEY_FLAG: &str = "service-account-private-key-file";

pub(crate) fn register(settings: &Settings) -> Result<Registration, FlagError> {
    let Some(path) = settings.identity.service_account_private_key_file.clone() else {
        return Ok(Registration::empty(TokensController::NAME)
            .lacking(Role::TokenSigner, format!("no worker has --{KEY_FLAG}")));
    };
    let (signer, root_ca) = (TokenSigner::open(&FlagFile { flag: KEY_FLAG.into(), path })?, RootCa::open(settings)?);
    Ok(Registration::new(|setup| {
        setup.require(&["update", "delete"], TokenSecret::KIND);
        setup.require(&["update"], ServiceAccount::KIND);
        let secrets = setup.watch(|change: Change<&TokenSecret>, keys| keys.add(Token::of(change.latest())));
        let accounts = setup.watch_with(&secrets, |held, change: Change<&ServiceAccount>, keys| {
            if let Change::Added(account) | Change::Deleted(account) | Change::Vanished(account) = change {
                let secrets = held.indexed(TokenSecret::held_by(&account.metadata.key()));
                keys.add_all(secrets.iter().map(|secret| Token::of(secret)));
            }
        });
        TokensController { signer, root_ca, secrets, accounts }
    }))
}

/// Names a Secret, and the account that may still list it once it has gone.
#[derive(Clone, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{secret}")]
struct Token {
    secret: ObjectKey,
    account_ref: AccountRef,
}

impl Token {
    fn of(secret: &TokenSecret) -> Self {
        Self { secret: secret.metadata.key(), account_ref: secret.account_ref() }
    }
}

impl Key for Token {
    fn object(&self) -> &ObjectKey {
        &self.secret
    }
}

struct TokensController {
    signer: TokenSigner,
    root_ca: Option<RootCa>,
    secrets: Cache<TokenSecret>,
    accounts: Cache<ServiceAccount>,
}

impl Controller<Token> for TokensController {
    const NAME: &'static str = "serviceaccount-token";
    // Stock has no account for this either: it is the controller that accounts used to depend on.
    const ACCOUNT: Option<&'static str> = None;
    const SCOPE: Scope = Scope::Role(Role::TokenSigner);

    async fn reconcile(&self, token: &Token, cx: &Context) -> Result {
        let cached = self.accounts.get(&token.account_ref.key).filter(|account| token.account_ref.is(account));
        let secret = match self.secrets.get(&token.secret) {
            // A Secret that now names another ServiceAccount is queued under another key.
            Some(secret) if secret.account_ref() != token.account_ref || secret.metadata.is_terminating() => {
                return Ok(());
            }
            Some(secret) if cached.is_some() && !self.needs_filling(&secret) => return Ok(()),
            Some(secret) => secret,
            None => match cached.filter(|account| account.lists(&token.secret.name)) {
                Some(account) => return unlist(&account, &token.secret.name, cx).await,
                None => return Ok(()),
            },
        };
        // Stock cannot ask for an account of such a name, and so never finds it missing.
        if !token.account_ref.key.fits_in_a_path() {
            return Ok(());
        }
        // The cache may lack a new account, or still hold a deleted one of the same name. Either would get the Secret
        // deleted.
        let live = cx.api::<ServiceAccount>().get(&token.account_ref.key).await?;
        let api = cx.api::<TokenSecret>();
        match live.filter(|account| token.account_ref.is(account)) {
            None => api.delete(&secret.metadata, Deletion { only_if_unchanged: true, ..Deletion::default() }).await,
            Some(account) if self.needs_filling(&secret) => {
                let TokenSecret { metadata, content } = self.filled(&secret, &account, cx).await?;
                if content == secret.content { Ok(()) } else { api.update(&metadata, &content).await.map(drop) }
            }
            Some(_) => Ok(()),
        }
    }
}

impl TokensController {
    fn needs_filling(&self, secret: &TokenSecret) -> bool {
        let data = &secret.content.data;
        let doubts_the_ca = self.root_ca.as_ref().is_some_and(|root_ca| !root_ca.accepts(&data.get(root_ca::KEY)));
        doubts_the_ca || data.get("namespace").is_empty() || data.get("token").is_empty()
    }

    /// A token that is there is never replaced, as somebody may be using it.
    async fn filled(&self, secret: &TokenSecret, account: &ServiceAccount, cx: &Context) -> Result<TokenSecret> {
        let TokenSecret { mut metadata, mut content } = secret.clone();
        if let Some(root_ca) = &self.root_ca
            && let Some(bundle) = root_ca.replacement(&content.data.get(root_ca::KEY), cx).await?
        {
            content.data.set(root_ca::KEY, &bundle);
        }
        if content.data.get("namespace").is_empty() {
            content.data.set("namespace", &metadata.namespace);
        }
        if content.data.get("token").is_empty() {
            content.data.set("token", &self.signer.sign(&account.metadata, &metadata.name)?);
        }
        metadata.annotations.insert(ACCOUNT_UID, account.metadata.uid.as_str());
        Ok(TokenSecret { metadata, content })
    }
}

async fn unlist(account: &ServiceAccount, secret: &str, cx: &Context) -> Result {
    let mut content = account.content.clone();
    content.secrets.retain(|reference| reference["name"] != secret);
    cx.api::<ServiceAccount>().update(&account.metadata, &content).await.map(drop)
}
