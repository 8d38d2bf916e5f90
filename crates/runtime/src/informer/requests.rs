//! The lists and watches that a feed sends.

use futures::Stream;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Feed,
    exclusion::{Excluded, Exclusion},
};
use crate::{
    ApiError, Kind, Payload, Query, Version, Wire,
    client::{Reply, Request},
    metrics,
    wire::WatchEvent,
};

impl Feed<'_> {
    /// Shows each object of a list to `visitor`, and returns the list's version.
    pub(super) async fn visit(
        &self,
        query: &Query,
        wire: Wire,
        floor: Option<Version>,
        visitor: impl FnMut(Payload),
    ) -> Result<Version, ApiError> {
        let reply = self.ask_each_version(query, wire, floor).await?;
        let version = self.items(reply, visitor).await?;
        let freshness = if floor.is_some() { "not-older-than" } else { "consistent" };
        metrics::LISTS.with_label_values(&[&self.resource, freshness]).inc();
        Ok(version)
    }

    /// Begins a list in the newest version of the kind that the server has.
    async fn ask_each_version(&self, query: &Query, wire: Wire, floor: Option<Version>) -> Result<Reply, ApiError> {
        let (source, share) = (&self.table.source, self.share());
        let ask = async |kind: &Kind| {
            let list = |query: &Query| {
                crate::client::Request::list(
                    kind,
                    &query,
                    wire,
                    floor.map_or(shoal_kinds::Freshness::Consistent, shoal_kinds::Freshness::NotOlderThan),
                )
            };
            self.send_excluding(query, self.exclusion, |it| share.is_foreign(it), list).await
        };
        let (mut version, mut sent) = (0, ask(&source.kind).await);
        while sent.as_ref().is_err_and(|error| self.means_absent(error))
            && let Some(older) = source.older_versions.get(version)
        {
            (version, sent) = (version + 1, ask(older).await);
        }
        let (reply, _) = sent?;
        source.set_served(version);
        Ok(reply)
    }

    /// Sends the `request` for `query`, less as many of the `unwanted` namespaces as a selector can name.
    pub(super) async fn send_excluding(
        &self,
        query: &Query,
        exclusion: &Mutex<Exclusion>,
        unwanted: impl Fn(&str) -> bool,
        request: impl Fn(&Query) -> Request,
    ) -> Result<(Reply, Excluded), ApiError> {
        let spans_namespaces = self.table.source.kind.namespaced && query.namespace.is_empty();
        loop {
            let excluded = if spans_namespaces {
                exclusion.lock().choose(self.env.namespaces(), &unwanted, Instant::now())
            } else {
                Excluded::default()
            };
            let request = request(&Query { fields: excluded.added_to(query.fields.as_deref()), ..query.clone() });
            match self.env.client.send(&request).await {
                Ok(reply) => return Ok((reply, excluded)),
                Err(error) => {
                    let resends = exclusion.lock().failed(&excluded, &error, Instant::now());
                    if !resends {
                        return Err(error);
                    }
                }
            }
        }
    }

    pub(super) fn watch_request(&self, query: &Query, wire: Wire, version: Version) -> Request {
        Request::watch(self.table.source.served(), query, wire, version).timeout(self.env.watch_silence)
    }

    pub(super) async fn items(&self, reply: Reply, mut visitor: impl FnMut(Payload)) -> Result<Version, ApiError> {
        let received = metrics::LIST_BYTES.with_label_values(&[&self.resource]);
        let count = |payload: Payload| {
            received.inc_by(payload.size() as u64);
            visitor(payload);
        };
        reply.items(count).await
    }

    pub(super) fn events(&self, reply: Reply) -> impl Stream<Item = Result<WatchEvent, ApiError>> + use<> {
        reply.events(metrics::WATCH_BYTES.with_label_values(&[&self.resource]))
    }
}
