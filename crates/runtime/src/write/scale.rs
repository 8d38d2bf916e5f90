//! The `scale` subresource of any kind, and other replies that no cache holds.

use std::time::Duration;

use http::Method;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Api, Priority};
use crate::{
    Decode, Error, Meta, ObjectKey, Result, Text, api_struct,
    client::{JSON, Request},
};

/// Two of an autoscaler's periods. It is below a request's own limit, at which the API server would be blamed.
const READ_PATIENCE: Duration = Duration::from_secs(30);

/// A scale has its object's version, which every change of status moves. So a conflict seldom means a rival.
const RESCALE_ATTEMPTS: usize = 5;

/// How many replicas an object has, and should have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scale {
    /// The object's name, UID and resourceVersion.
    pub meta: Meta,
    /// `spec.replicas`.
    pub wanted: u32,
    /// `status.replicas`.
    pub observed: u32,
    /// The label selector of its pods, which may be empty.
    pub selector: Text,
}

impl<K: Decode> Api<'_, K> {
    /// Reads an object, a subresource or, with an empty name, a collection, as whatever JSON it is.
    ///
    /// This suits aggregated APIs: a slow reply holds up no other request.
    pub async fn read_json<T: DeserializeOwned>(
        &self,
        key: &ObjectKey,
        subresource: &str,
        parameters: &[(&str, &str)],
    ) -> Result<T> {
        let segments = [self.kind.resource.as_str(), key.name.as_str(), subresource];
        if let Some(segment) = segments.iter().find(|it| matches!(**it, "." | "..") || it.contains(['/', '%'])) {
            return Err(Error::failed(format!("{segment:?} is not a valid name")));
        }
        let request = Request::new(Method::GET, self.kind.path(&key.namespace, &key.name, subresource), JSON);
        let given = parameters.iter().filter(|(_, value)| !value.is_empty());
        let request = given.fold(request, |request, (name, value)| request.query(name, value));
        let read = tokio::time::timeout(READ_PATIENCE, self.session.writer.client.exchange(&request));
        let reply = self.session.read_aside(&key.namespace, read).await?;
        Ok(reply.map_err(|_| Error::failed(format!("no reply within {READ_PATIENCE:?}")))??.json()?)
    }

    /// Reads an object's scale as it is now.
    pub async fn scale(&self, key: &ObjectKey) -> Result<Scale> {
        #[api_struct]
        struct Stored {
            metadata: Meta,
            spec: Replicas,
            status: Replicas,
        }
        #[api_struct]
        struct Replicas {
            replicas: u32,
            selector: Text,
        }
        let Stored { metadata, spec, status } = self.read_json(key, "scale", &[]).await?;
        Ok(Scale { meta: metadata, wanted: spec.replicas, observed: status.replicas, selector: status.selector })
    }

    /// Sets how many replicas an object should have, unless someone else has since `scale` was read. Caches learn of
    /// it from their watches.
    pub async fn rescale(&self, scale: &Scale, replicas: u32) -> Result {
        let mut meta = scale.meta.clone();
        for _ in 0..RESCALE_ATTEMPTS {
            match self.put_scale(&meta, replicas).await {
                Err(error) if error.code() == Some(409) => {}
                outcome => return outcome,
            }
            let now = self.scale(&meta.key()).await?;
            if now.meta.uid != meta.uid || ![scale.wanted, replicas].contains(&now.wanted) {
                break;
            } else if now.wanted == replicas {
                // An attempt whose reply was lost has landed.
                return Ok(());
            }
            meta = now.meta;
        }
        Err(Error::stale(format!("{} {} has changed since its scale was read", self.kind, meta.key())))
    }

    async fn put_scale(&self, meta: &Meta, replicas: u32) -> Result {
        let Meta { namespace, name, .. } = meta;
        let body =
            json!({"apiVersion": "autoscaling/v1", "kind": "Scale", "metadata": meta, "spec": {"replicas": replicas}});
        let request = Request::new(Method::PUT, self.kind.path(namespace, name, "scale"), JSON).body(JSON, &body)?;
        let mut write = self.session.begin()?;
        let reply = self.session.send(&mut write, &request, self.priority(Priority::Normal), namespace).await;
        // With the version gone by, an earlier attempt can no longer land.
        write.in_doubt &= !reply.as_ref().is_err_and(|error| matches!(error.code(), Some(404 | 409)));
        reply.map(drop)
    }
}
