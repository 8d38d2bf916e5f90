//! Sends lists, and decodes them as they arrive.

use std::{collections::BTreeSet, time::Duration};

use shoal_cache::{Input, MOST_NAMESPACES, Stored, Ticket};

use super::Informer;
use crate::{
    ApiError, Decode, Kind, Payload, Query, Text, Version, Wire,
    client::{Reply, Request},
    kinds::{Freshness, Metadata},
    metrics,
};

const NAMESPACES: &Kind = &Kind::cluster_scoped("", "v1", "Namespace", "namespaces");

/// A kind that can be listed must not wait for Namespaces that cannot: a list of the cluster needs no names.
const NAMES_TIMEOUT: Duration = Duration::from_secs(5);

/// A server gives up on a list after a minute, unless its `--request-timeout` was raised for a cluster that needs more.
const CLUSTER_TIMEOUT: Duration = Duration::from_secs(600);

impl Informer {
    pub(super) async fn list(&self, ticket: &Ticket, query: &Query, freshness: Freshness) -> Result<(), ApiError> {
        let (reply, mut kept) = (self.patiently(ticket, self.begin_list(query, freshness)).await?, Vec::new());
        if query.namespace.is_empty() {
            self.note_answer();
        }
        let mut intake = self.shared.authority.monitor.suspects.intake();
        let collect = |payload: Payload| {
            if let Some(object) = self.decode(&payload).or_else(|| self.last_known(&payload)) {
                self.count_waste(&object, &payload);
                intake.add(&object.meta().namespace, payload.size());
                kept.extend(self.table.read().sift(object));
            }
        };
        let version = self.items(reply, collect).await?;
        let freshness = if freshness == Freshness::Consistent { "consistent" } else { "not-older-than" };
        metrics::LISTS.with_label_values(&[&self.resource, freshness]).inc();
        self.table.step(Input::Listed(ticket, kept, version));
        Ok(())
    }

    pub(super) async fn list_names(&self, ticket: &Ticket, with_version: bool) -> Result<(), ApiError> {
        let version = if with_version { Some(self.present_version().await?) } else { None };
        let mut names = Vec::new();
        let collect = |payload| names.push(Metadata::decode(&payload).map(|namespace| namespace.meta.name));
        let query = Query { limit: Some(MOST_NAMESPACES), ..Query::default() };
        self.list_briefly(NAMESPACES, &query).await?.items(collect).await?;
        self.table.step(Input::Named(ticket, names.into_iter().collect::<Result<_, _>>()?, version));
        Ok(())
    }

    pub(super) async fn present_version(&self) -> Result<Version, ApiError> {
        let query = Query { limit: Some(1), ..Query::default() };
        self.list_briefly(self.table.source.served(), &query).await?.items(drop).await
    }

    async fn list_briefly(&self, kind: &Kind, query: &Query) -> Result<Reply, ApiError> {
        let list = Request::list(kind, query, Wire::Metadata, Freshness::Consistent);
        self.shared.client.send(&list.timeout(NAMES_TIMEOUT)).await
    }

    pub(super) async fn list_leftovers(
        &self,
        ticket: &Ticket,
        query: &Query,
        existing: &BTreeSet<Text>,
    ) -> Result<(), ApiError> {
        let list = |query: &Query| self.list_of_metadata(query);
        let all = (Some(existing.iter().cloned().collect()), |_: &str| true);
        let ((reply, _), mut found) = (self.send_excluding(query, &self.exclusion, all, list).await?, BTreeSet::new());
        self.items(reply, |payload| found.extend(Metadata::decode(&payload).map(|it| it.meta.namespace))).await?;
        let leftovers = found.difference(existing).filter(|namespace| !self.is_foreign(namespace));
        self.table.step(Input::Leftovers(ticket, leftovers.cloned().collect()));
        Ok(())
    }

    /// A list that fills no cache, so that the server's own cache will do.
    pub(super) fn list_of_metadata(&self, query: &Query) -> Request {
        let freshness = self.table.read().handoff_version().map_or(Freshness::ANY, Freshness::NotOlderThan);
        Request::list(self.table.source.served(), query, Wire::Metadata, freshness)
    }

    /// Shows each object of a list to `visitor`, and returns the list's version.
    pub(super) async fn items(&self, reply: Reply, mut visitor: impl FnMut(Payload)) -> Result<Version, ApiError> {
        let received = metrics::LIST_BYTES.with_label_values(&[&self.resource]);
        let count = |payload: Payload| {
            received.inc_by(payload.size() as u64);
            visitor(payload);
        };
        reply.items(count).await
    }

    /// Begins a list in the newest version of the kind that the server has.
    async fn begin_list(&self, query: &Query, freshness: Freshness) -> Result<Reply, ApiError> {
        let source = &self.table.source;
        let ask = async |kind: &Kind| {
            let list = |query: &Query| {
                let list = Request::list(kind, query, source.wire, freshness);
                if query.namespace.is_empty() { list.timeout(CLUSTER_TIMEOUT) } else { list }
            };
            self.send_excluding(query, &self.exclusion, (None, |it: &str| self.is_foreign(it)), list).await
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

    /// The cached version of an object that no longer decodes. Without it, the object would pass for deleted.
    fn last_known(&self, payload: &Payload) -> Option<Stored> {
        let meta = Metadata::decode(payload).ok()?.meta;
        self.table.read().store().get(&meta.key()).filter(|cached| cached.meta().uid == meta.uid).cloned()
    }
}
