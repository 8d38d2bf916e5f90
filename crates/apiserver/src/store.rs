//! etcd: the tables of all kinds under one revision, and the fences that they define.

use std::{collections::BTreeMap, sync::Arc};

use shoal_seams::Instant;

use crate::{
    Object, Sender, Verb,
    fence::Fences,
    kinds::{BINDINGS, KINDS, POLICIES},
    request::Request,
    table::{Change, Objects, Table},
};

pub(crate) struct Store {
    pub revision: u64,
    /// See [`ApiServer::set_progress_requests`](crate::ApiServer::set_progress_requests).
    pub progress_requests: bool,
    pub fences: Fences,
    /// The writes that observers have yet to see.
    pub unobserved: Vec<Commit>,
    tables: BTreeMap<&'static str, Table>,
}

/// One write to etcd. A dry run is none, nor is an update that changes nothing.
#[derive(Clone, Debug)]
pub struct Commit {
    /// The revision that it made.
    pub revision: u64,
    /// The plural of the kind.
    pub resource: &'static str,
    /// Such as `status`.
    pub subresource: Option<String>,
    /// How it was asked for. One `Delete` of a pod may both mark it and remove it, in two writes.
    pub verb: Verb,
    /// Who asked.
    pub sender: Arc<Sender>,
    /// None for a creation.
    pub before: Option<Arc<Object>>,
    /// None for a removal.
    pub after: Option<Arc<Object>>,
}

/// A copy of etcd.
#[derive(Clone)]
pub struct Snapshot {
    revision: u64,
    objects: Vec<Objects>,
}

impl Store {
    pub fn new() -> Self {
        let tables = KINDS.iter().map(|kind| (kind.resource, Table::default())).collect();
        let mut store =
            Self { revision: 0, progress_requests: true, fences: Fences::default(), unobserved: Vec::new(), tables };
        // An empty etcd is at revision 1, so no object has that version.
        store.restore(&store.snapshot(), 1);
        store
    }

    /// Panics if there is no such resource, which is a mistake in a test.
    pub fn table(&mut self, resource: &str) -> &mut Table {
        self.tables.get_mut(resource).unwrap_or_else(|| panic!("the in-memory API server has no {resource}"))
    }

    pub fn tables(&mut self) -> impl Iterator<Item = &mut Table> {
        self.tables.values_mut()
    }

    /// Makes the next revision, which must be the version of `after`.
    pub fn commit(
        &mut self,
        request: &Request,
        verb: Verb,
        before: Option<Arc<Object>>,
        after: Option<Arc<Object>>,
    ) -> Arc<Change> {
        self.revision += 1;
        let (revision, resource) = (self.revision, request.kind.resource);
        let change = self.table(resource).record(revision, before.clone(), after.clone());
        if matches!(resource, POLICIES | BINDINGS) {
            self.fences.reload_later(&self.tables[POLICIES].objects, &self.tables[BINDINGS].objects);
        }
        let (subresource, sender) = (request.subresource.map(str::to_owned), request.sender.clone());
        self.unobserved.push(Commit { revision, resource, subresource, verb, sender, before, after });
        change
    }

    /// When the cache of `resource` reaches `wanted`, if it is going to. While a read waits, the real cache asks etcd
    /// for a progress notice, which takes it past the writes of other kinds.
    pub fn catch_up(&mut self, resource: &str, wanted: u64) -> Option<Instant> {
        let (current, is_notified) = (self.revision, self.progress_requests && wanted <= self.revision);
        let table = self.table(resource);
        table.arrival_of(wanted).or_else(|| is_notified.then(|| table.record(current, None, None).arrival))
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot { revision: self.revision, objects: self.tables.values().map(|table| table.objects.clone()).collect() }
    }

    pub fn restore(&mut self, snapshot: &Snapshot, bump: u64) {
        self.revision = snapshot.revision + bump;
        for (table, objects) in self.tables.values_mut().zip(&snapshot.objects) {
            table.reset(objects.clone(), self.revision);
        }
        self.fences.reload_now(&self.tables[POLICIES].objects, &self.tables[BINDINGS].objects);
    }
}
