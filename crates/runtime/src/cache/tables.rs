//! Every cache of one engine.

use std::{
    any::TypeId,
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use parking_lot::{Mutex, RwLock};
use shoal_cache::Assignment;
use tokio::sync::watch;

use super::{Table, Trigger};
use crate::{Kind, Text, authority::ControllerId};

pub(crate) struct Tables {
    /// Those that the controllers have declared.
    pub(crate) typed: OnceLock<Vec<Arc<Table>>>,
    /// One for each kind that discovery shows, typed where that will do, and the triggers that each of them gets.
    pub(crate) discovered: RwLock<Vec<Arc<Table>>>,
    pub(crate) triggers: RwLock<Vec<(ControllerId, Trigger)>>,
    pub(crate) assignment: watch::Receiver<Assignment>,
    /// The namespaces that wait for their lists, and that an event has named.
    pub(crate) busy: Mutex<BTreeSet<Text>>,
}

impl Tables {
    pub(crate) fn new(assignment: watch::Receiver<Assignment>) -> Self {
        let (typed, discovered, triggers, busy) = Default::default();
        Self { typed, discovered, triggers, assignment, busy }
    }

    pub(crate) fn typed(&self) -> &[Arc<Table>] {
        self.typed.get().map_or(&[], Vec::as_slice)
    }

    pub(crate) fn is_typed(&self, table: &Table) -> bool {
        self.typed().iter().any(|typed| std::ptr::eq(&**typed, table))
    }

    pub(crate) fn of_type(&self, rust_type: TypeId) -> Option<&Arc<Table>> {
        self.typed().iter().find(|table| table.source.rust_type == rust_type)
    }

    pub(crate) fn of_kind(&self, kind: &Kind) -> Option<Arc<Table>> {
        self.discovered.read().iter().find(|table| table.source.kind.is(&kind.group, &kind.resource)).cloned()
    }

    /// Every cache, once.
    pub(crate) fn all(&self) -> Vec<Arc<Table>> {
        self.those(|_| true)
    }

    /// The caches that pass `test`, each once.
    pub(crate) fn those(&self, test: impl Fn(&Table) -> bool) -> Vec<Arc<Table>> {
        let discovered = self.discovered.read();
        let untyped = discovered.iter().filter(|table| test(table) && !self.is_typed(table));
        untyped.chain(self.typed().iter().filter(|table| test(table))).cloned().collect()
    }

    /// The namespaces that exist, if a controller watches them.
    pub(crate) fn namespaces(&self) -> Option<Vec<Text>> {
        let table = self.typed().iter().find(|table| table.source.kind.is("", "namespaces"))?;
        let names = Vec::from_iter(table.read().store().all().map(|namespace| namespace.meta().name.clone()));
        // Every cluster has some, so an empty cache is one that is not in use.
        (!names.is_empty()).then_some(names)
    }

    /// Triggers hold caches, and caches hold triggers, so neither would ever be freed.
    pub(crate) fn drop_triggers(&self) {
        self.triggers.write().clear();
        self.all().iter().for_each(|table| table.drop_triggers());
    }
}
