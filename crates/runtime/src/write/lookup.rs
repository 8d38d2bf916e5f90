//! Live reads of one object, and of the few that matter among many.
//!
//! A shadow reads one object by listing its name. It may not `get` every kind, as RBAC's wildcard for that would also open
//! `pods/exec` and `nodes/proxy`.

use http::Method;

use super::{Api, Sink};
use crate::{
    ApiError, Decode, DecodeError, ObjectKey, Payload, Query, Result, Status, Wire, client::Request, kinds::Freshness,
};

impl<K: Decode> Api<'_, K> {
    /// Like [`Api::get`], but `None` is the server's word on this very object. It is an error if the kind is not served
    /// in this version.
    pub async fn find(&self, key: &ObjectKey) -> Result<Option<K>> {
        let payload = self.session.read(&key.namespace, self.read_one(key)).await?;
        Ok(payload.as_ref().map(K::decode).transpose()?)
    }

    /// Like [`Api::list`], but drops the objects that are not `wanted` as they arrive.
    pub async fn list_where(&self, query: &Query, wanted: impl Fn(&K) -> bool) -> Result<Vec<K>> {
        let mut kept = Vec::new();
        let keep = |payload| kept.extend(K::decode(&payload).map(|it| wanted(&it).then_some(it)).transpose());
        let request = Request::list(self.kind, query, K::WIRE, Freshness::Consistent);
        self.session.list(&query.namespace, &request, keep).await?;
        Ok(kept.into_iter().collect::<Result<_, DecodeError>>()?)
    }

    /// How many objects match, by the server's cache.
    pub async fn count(&self, query: &Query) -> Result<usize> {
        let (request, mut count) = (Request::list(self.kind, query, Wire::Metadata, Freshness::ANY), 0);
        self.session.list(&query.namespace, &request, |_| count += 1).await?;
        Ok(count)
    }

    async fn read_one(&self, key: &ObjectKey) -> Result<Option<Payload>, ApiError> {
        if !key.fits_in_a_path() {
            return Ok(None);
        }
        if self.session.writer.sink == Sink::Report {
            return self.list_by_name(key).await;
        }
        let request = Request::new(Method::GET, self.kind.path(&key.namespace, &key.name, ""), K::WIRE.accept());
        match self.session.writer.client.exchange(&request).await {
            Err(error) if error.status().is_some_and(is_missing_object) => Ok(None),
            reply => reply.map(Some),
        }
    }

    async fn list_by_name(&self, key: &ObjectKey) -> Result<Option<Payload>, ApiError> {
        let name = key.name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        let query =
            Query { fields: Some(format!("metadata.name={name}")), ..Query::in_namespace(key.namespace.clone()) };
        let request = Request::list(self.kind, &query, K::WIRE, Freshness::Consistent);
        let reply = self.session.writer.client.send(&request).await?;
        let mut found = None;
        // An aggregated API may ignore the selector.
        let keep = |payload: Payload| {
            if !K::decode(&payload).is_ok_and(|object| object.meta().name != key.name) {
                found = Some(payload);
            }
        };
        reply.items(keep).await?;
        Ok(found)
    }
}

/// A path that is not served is a 404 too: in plain text, or with this general message.
fn is_missing_object(status: &Status) -> bool {
    status.reason == "NotFound" && !status.message.starts_with("the server could not find the requested resource")
}

#[test]
fn a_path_that_is_not_served_says_nothing_of_the_object() {
    let not_found = |reason: &str, message: &str| {
        is_missing_object(&Status { code: 404, reason: reason.into(), message: message.into(), ..Status::default() })
    };
    assert!(not_found("NotFound", r#"widgets.example.com "a" not found"#));
    assert!(!not_found("NotFound", "the server could not find the requested resource") && !not_found("", ""));
}
