//! Approves kubelets' requests for client certificates, if RBAC lets their senders have one.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use shoal_runtime::{
    Cache, Context, Controller, Kind, Meta, Object, ObjectKey, Registration, Resource, Result, Role, Scope,
};

use super::{ACCOUNT, APPROVED, Csr, DENIED, Spec, signer::Signer};

/// The right may be granted after the request is made, and nothing tells us of that. So we ask again after as long
/// as the request has waited, within these bounds. The longer one is stock's.
const RECHECK: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(1000)];

pub(crate) fn register() -> Registration {
    Registration::new(|setup| Approving(setup.watch_primary()))
}

/// A subresource on which `create` entitles a sender to approval, and the message for that.
type Right = (&'static str, &'static str);

const RENEWAL: Right = ("selfnodeclient", "Auto approving self kubelet client certificate after SubjectAccessReview.");
const ANY_NODE: Right = ("nodeclient", "Auto approving kubelet client certificate after SubjectAccessReview.");

struct Approving(Cache<Csr>);

impl Controller for Approving {
    const NAME: &'static str = "certificatesigningrequest-approving";
    const ACCOUNT: Option<&'static str> = Some(ACCOUNT);
    const SCOPE: Scope = Scope::Role(Role::Housekeeping);

    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(csr) = self.0.get(key) else { return Ok(()) };
        let rights = sufficient_rights(&csr);
        for &(subresource, message) in rights {
            if sender_may(&csr.spec, subresource, cx).await? {
                let fields = json!({"status": csr.status.with(APPROVED, "AutoApproved", message.to_owned())});
                return cx.api::<Csr>().update_subresource(&csr.metadata, "approval", &fields).await.map(drop);
            }
        }
        if !rights.is_empty() {
            let age = cx.now().duration_since(csr.metadata.creation_timestamp.unwrap_or_default());
            cx.wake_after(age.unsigned_abs().clamp(RECHECK[0], RECHECK[1]));
        }
        Ok(())
    }
}

/// The rights of which any one has the request approved. There are none if it is not ours to decide.
fn sufficient_rights(Csr { spec, status, .. }: &Csr) -> &'static [Right] {
    if spec.signer_name != Signer::KubeletClient.name()
        || status.is_issued()
        || status.is(APPROVED)
        || status.is(DENIED)
    {
        return &[];
    }
    match spec.parse_request().ok().filter(|request| Signer::KubeletClient.check(request, &spec.usages).is_ok()) {
        Some(request) if request.common_name() == spec.username.as_str() => &[RENEWAL, ANY_NODE],
        Some(_) => &[ANY_NODE],
        None => &[],
    }
}

async fn sender_may(spec: &Spec, subresource: &str, cx: &Context) -> Result<bool> {
    // A shadow may not create a SubjectAccessReview, and should not report one as a withheld write.
    if cx.is_shadow() {
        return Ok(false);
    }
    let Kind { group, resource, .. } = Csr::KIND;
    let review = json!({"spec": {
        "user": spec.username, "uid": spec.uid, "groups": spec.groups, "extra": spec.extra,
        "resourceAttributes": {
            "verb": "create", "group": group, "version": "*", "resource": resource, "subresource": subresource,
        },
    }});
    Ok(cx.api::<AccessReview>().submit(&review).await?.status.allowed)
}

#[derive(Deserialize, Object, Resource)]
#[resource(cluster_scoped("authorization.k8s.io", "v1", "SubjectAccessReview", "subjectaccessreviews"))]
struct AccessReview {
    #[serde(default)]
    metadata: Meta,
    status: AccessReviewStatus,
}

#[derive(Deserialize)]
struct AccessReviewStatus {
    allowed: bool,
}
