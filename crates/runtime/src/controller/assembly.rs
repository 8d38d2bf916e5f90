//! Gathers what the controllers of one engine have declared.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::future::BoxFuture;
use shoal_cache::{Coverage, Source};
use shoal_sharding::{Role, ShardSet};

use super::{Inspector, Scope};
use crate::{
    Discovery, Permission, Text,
    authority::ControllerId,
    cache::{Anchor, Needs, Table, Tables},
    write::Writer,
};

/// What one controller has declared, in all of its parts.
pub(crate) struct Installed {
    pub(crate) id: ControllerId,
    /// The shards for which it has a part.
    pub(crate) shards: ShardSet,
    pub(crate) caches: Vec<Arc<Table>>,
    pub(crate) uses_all_kinds: bool,
    pub(crate) permissions: BTreeSet<Permission>,
    /// Each queues a key if its shard is among those that begin to be served.
    pub(crate) starters: Vec<Box<dyn Fn(ShardSet) + Send + Sync>>,
}

/// All that the controllers of one engine have declared.
pub(crate) struct Assembly {
    pub(super) writer: Arc<Writer>,
    pub(super) tables: Arc<Tables>,
    pub(crate) discovery: Discovery,
    /// `None` when labels are turned off.
    pub(super) slot_label: Option<Text>,
    /// The name of the controller whose parts are being set up.
    pub(super) installing: &'static str,
    pub(crate) controllers: BTreeMap<&'static str, Installed>,
    /// Each typed cache, with the anchors that widen it.
    pub(crate) caches: Vec<(Arc<Table>, Vec<Anchor>)>,
    pub(crate) tasks: Vec<BoxFuture<'static, ()>>,
    pub(crate) inspectors: Vec<Inspector>,
    pub(crate) lacks: BTreeMap<Role, String>,
}

impl Assembly {
    pub(super) fn installing(&mut self) -> &mut Installed {
        let id = ControllerId(self.controllers.len() + 1);
        self.controllers.entry(self.installing).or_insert_with(|| {
            let (shards, caches, uses_all_kinds, permissions, starters) = Default::default();
            Installed { id, shards, caches, uses_all_kinds, permissions, starters }
        })
    }

    /// The cache of `source`, which controllers share, grown to `coverage`.
    pub(super) fn table(&mut self, source: Source, coverage: Coverage) -> Arc<Table> {
        self.may_read(&source.kind.group, &source.kind.resource);
        if source.slot_label.is_some() {
            self.need([Permission::new("patch", &source.kind.group, &source.kind.resource)]);
            self.need(["create", "patch"].map(|verb| Permission::new(verb, "", "events")));
        }
        let table = match self.caches.iter().find(|(table, _)| table.source.rust_type == source.rust_type) {
            Some((table, _)) => table.clone(),
            None => self.caches.push_mut((Arc::new(Table::new(source, coverage)), Vec::new())).0.clone(),
        };
        table.cover(coverage);
        self.installing().caches.push(table.clone());
        table
    }

    /// Has the caches widened as one part of a controller needs.
    pub(super) fn provide(&mut self, needs: &Needs, scope: Scope) {
        let controller = self.installing();
        controller.shards = controller.shards | scope.shards();
        needs.widen_for_anchors(controller.id);
        for (table, anchors) in &mut self.caches {
            if needs.spread.iter().any(|needed| Arc::ptr_eq(needed, table)) {
                let (homes, coverage) = (scope == Scope::Home && needs.anchors.is_empty(), table.read().coverage);
                table.cover(Coverage { homes, ..coverage });
                anchors.extend_from_slice(&needs.anchors);
            }
        }
    }

    pub(super) fn may_read(&mut self, group: &str, resource: &str) {
        self.need(["get", "list", "watch"].map(|verb| Permission::new(verb, group, resource)));
    }

    pub(super) fn need(&mut self, permissions: impl IntoIterator<Item = Permission>) {
        self.installing().permissions.extend(permissions);
    }
}
