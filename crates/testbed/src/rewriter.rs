//! An admission webhook on loopback that rewrites what is stored in one namespace.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::CONTENT_TYPE;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::fixtures::Json;
use crate::{Cluster, Objects, eventually};

/// The webhook also sees this resource, and leaves it as it is. That shows when the API server has begun to call it.
const PROBE: &str = "configmaps";

/// A mutating admission rule in force. It ends when this is dropped.
#[must_use = "the rule ends when this is dropped"]
pub struct Rewriter {
    space: Objects,
    name: String,
    _server: AbortOnDropHandle<()>,
}

struct Rule {
    acceptor: TlsAcceptor,
    patch: String,
    was_probed: AtomicBool,
}

impl Rewriter {
    /// Applies `patch`, a JSON patch, to each `resource` that is created or updated in `namespace` from now on.
    pub async fn install(cluster: &Cluster, namespace: &str, resource: &str, patch: Value) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("https://{}/", listener.local_addr()?);
        let rule = Arc::new(Rule {
            acceptor: Arc::new(cluster.authority().server_tls()?).into(),
            patch: BASE64_STANDARD.encode(patch.to_string()),
            was_probed: AtomicBool::new(false),
        });
        let server = AbortOnDropHandle::new(tokio::spawn(rule.clone().serve(listener)));

        let space = cluster.objects(namespace);
        let webhook = json!({
            "name": "rewriter.example.com",
            "clientConfig": {"url": url, "caBundle": BASE64_STANDARD.encode(cluster.authority().pem())},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [{
                "operations": ["CREATE", "UPDATE"], "apiGroups": ["*"], "apiVersions": ["*"],
                "resources": [resource, PROBE], "scope": "Namespaced",
            }],
            "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": "Ignore",
        });
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
            "metadata": {"generateName": "rewriter-"}, "webhooks": [webhook],
        });
        let name = space.create(configuration).await?.name().to_owned();
        eventually("the API server calls the webhook", || async {
            let probe = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"generateName": "probe-"}});
            space.delete(PROBE, space.create(probe).await?.name()).await?;
            ensure!(rule.was_probed.load(Ordering::Relaxed), "it has not yet");
            Ok(())
        })
        .await?;
        Ok(Self { space, name, _server: server })
    }

    /// Ends the rule, and removes it from the cluster.
    pub async fn remove(self) -> Result<()> {
        self.space.delete("mutatingwebhookconfigurations", &self.name).await
    }
}

impl Rule {
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            connections.spawn(self.clone().serve_connection(stream));
        }
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream) -> Result<()> {
        stream.set_nodelay(true)?;
        let stream = TokioIo::new(self.acceptor.accept(stream).await?);
        let service = service_fn(move |request| self.clone().review(request));
        auto::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await.map_err(|error| anyhow!(error))
    }

    async fn review(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<String>> {
        let review: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
        let mut response = json!({"uid": review["request"]["uid"], "allowed": true});
        if review["request"]["resource"]["resource"] == PROBE {
            self.was_probed.store(true, Ordering::Relaxed);
        } else {
            response = response.with(json!({"patchType": "JSONPatch", "patch": self.patch}));
        }
        let reply = review.with(json!({"request": null, "response": response}));
        Ok(Response::builder().header(CONTENT_TYPE, "application/json").body(reply.to_string())?)
    }
}
