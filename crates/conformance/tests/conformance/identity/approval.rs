//! Which requests are approved with no person involved.

use shoal_testbed::{Identity, Objects, harness::prelude::*};

use super::requests::{Applicant, CLIENT, Issued, KUBELET_CLIENT, KUBELET_SERVING, csr, stay_unsigned};

pub const MAY_ASK: &str = "system:node-bootstrapper";
pub const MAY_HAVE_ANY: &str = "system:certificates.k8s.io:certificatesigningrequests:nodeclient";
const MAY_RENEW: &str = "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient";

pub fn tests() -> Vec<Test> {
    tests![a_node_may_renew_only_its_own_certificate, only_a_kubelet_s_client_request_is_approved]
}

/// Binds one of the built-in ClusterRoles to a `User` or a `Group`.
pub async fn grant(t: &Context, role: &str, kind: &str, name: &str) -> Result<()> {
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": t.unique(role)},
        "roleRef": {"kind": "ClusterRole", "name": role},
        "subjects": [{"kind": kind, "name": name}],
    });
    t.create(binding).await.map(drop)
}

async fn wait_approved(t: &Context, name: &str, message: &str) -> Result<()> {
    let csr = t.wait_for("csr", name, |csr| csr.condition("Approved")["status"] == "True").await?;
    let approval = csr.condition("Approved");
    ensure!(approval["reason"] == "AutoApproved" && approval["message"] == message, "{approval}");
    ensure!(approval["lastUpdateTime"].is_string() && approval["lastTransitionTime"].is_string(), "{approval}");
    Issued::wait(t, name).await.map(drop)
}

async fn a_node_may_renew_only_its_own_certificate(t: Context) -> Result<()> {
    let [own, other] = ["own", "other"].map(|suffix| t.unique(suffix));
    let user = format!("system:node:{own}");
    let node = Objects::new(t.cluster().client_for(&Identity::user(&user))?, "");
    grant(&t, MAY_ASK, "User", &user).await?;
    grant(&t, MAY_RENEW, "User", &user).await?;
    for name in [&own, &other] {
        let request = csr(name, KUBELET_CLIENT, &Applicant::node(name, &[])?.request);
        eventually("the right to ask takes effect", || node.create(request.clone())).await?;
    }
    wait_approved(&t, &own, "Auto approving self kubelet client certificate after SubjectAccessReview.").await?;
    stay_unsigned(&t, &[&other], 0).await?;

    grant(&t, MAY_HAVE_ANY, "User", &user).await?;
    wait_approved(&t, &other, "Auto approving kubelet client certificate after SubjectAccessReview.").await
}

/// The sender is an administrator, so it is the request that decides.
async fn only_a_kubelet_s_client_request_is_approved(t: Context) -> Result<()> {
    let (bare, named) = (Applicant::node("a", &[])?, Applicant::node("a", &["a.example.com"])?);
    let master = Applicant::new("system:node:a", "system:masters", &[])?;
    let cases = [
        (CLIENT, &bare),
        (KUBELET_SERVING, &named),
        (KUBELET_CLIENT, &named),
        (KUBELET_CLIENT, &master),
        (KUBELET_CLIENT, &bare),
    ];
    let names = ["client", "serving", "named", "master", "proper"].map(|suffix| t.unique(suffix));
    for (name, (signer, applicant)) in names.iter().zip(cases) {
        t.create(csr(name, signer, &applicant.request)).await?;
    }
    let [improper @ .., proper] = names.each_ref().map(String::as_str);
    Issued::wait(&t, proper).await?;
    stay_unsigned(&t, &improper, 0).await
}
