//! Gathers what the controllers of one engine have declared.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroUsize,
    sync::Arc,
};

use futures::{FutureExt, future::BoxFuture};
use shoal_cache::{Coverage, Source};
use shoal_sharding::{Role, ShardSet};

use super::{
    Controller, Inspector, Key, Scope, Setup,
    runner::{Inbox, Runner},
};
use crate::{
    Discovery, Permission, Text,
    authority::ControllerId,
    cache::{Anchor, Needs, Table, Tables},
    write::{Actor, Writer},
};

/// A controller that is ready to be given to an engine.
pub struct Registration {
    name: &'static str,
    concurrency: Option<NonZeroUsize>,
    install: Install,
}

type Install = Box<dyn FnOnce(&mut Assembly, Option<NonZeroUsize>) + Send>;

impl Registration {
    /// `build` makes the controller, and declares its caches and triggers.
    pub fn new<K: Key, C: Controller<K>>(build: impl FnOnce(&mut Setup<K>) -> C + Send + 'static) -> Self {
        Self::named(C::NAME, build)
    }

    /// The same under a name that replaces [`Controller::NAME`], for a type that serves several kinds.
    pub fn named<K: Key, C: Controller<K>>(
        name: &'static str,
        build: impl FnOnce(&mut Setup<K>) -> C + Send + 'static,
    ) -> Self {
        let install = move |assembly: &mut Assembly, concurrency: Option<NonZeroUsize>| {
            let (id, own_name) = (assembly.installing().id, assembly.installing);
            let inbox = Arc::new(Inbox::new(id, name, C::SCOPE, C::LONGEST_RETRY));
            let mut setup = Setup { assembly, inbox: inbox.clone(), needs: Needs::default() };
            let (controller, needs) = (build(&mut setup), setup.needs);
            assembly.provide(&needs, C::SCOPE);
            let actor = Arc::new(Actor::new(own_name, C::COMPONENT, C::ACCOUNT).needing(needs));
            assembly.need(actor.permissions(&assembly.writer));
            assembly.inspectors.push(Inspector::new(own_name, name, inbox.clone()));
            let (writer, tables) = (assembly.writer.clone(), assembly.tables.clone());
            let runner = Runner { name, controller, writer, tables, actor, inbox };
            assembly.tasks.push(runner.run(concurrency.map_or(C::CONCURRENCY, NonZeroUsize::get)).boxed());
        };
        Self { name, concurrency: None, install: Box::new(install) }
    }

    /// A controller with no part yet.
    pub fn empty(name: &'static str) -> Self {
        Self { name, concurrency: None, install: Box::new(|_, _| {}) }
    }

    /// Says why this worker does not offer `role`, though it was asked to run the controller.
    #[must_use]
    pub fn lacking(self, role: Role, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        let install = move |assembly: &mut Assembly, _| assembly.lacks.extend([(role, reason)]);
        self.and(Self { install: Box::new(install), ..Self::empty("") })
    }

    /// Adds a part that runs in another scope. The two are turned on and off together, under this one's name.
    #[must_use]
    pub fn and(self, part: Self) -> Self {
        let install = |assembly: &mut Assembly, concurrency| {
            (self.install)(assembly, concurrency);
            (part.install)(assembly, concurrency);
        };
        Self { name: self.name, concurrency: self.concurrency, install: Box::new(install) }
    }

    /// Replaces [`Controller::CONCURRENCY`] in each of its parts, unless `concurrency` is `None`.
    #[must_use]
    pub fn with_concurrency(self, concurrency: Option<NonZeroUsize>) -> Self {
        Self { concurrency, ..self }
    }

    /// The controller's name.
    pub fn name(&self) -> &'static str {
        self.name
    }
}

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
    installing: &'static str,
    pub(crate) controllers: BTreeMap<&'static str, Installed>,
    /// Each typed cache, with the anchors that widen it.
    pub(crate) caches: Vec<(Arc<Table>, Vec<Anchor>)>,
    pub(crate) tasks: Vec<BoxFuture<'static, ()>>,
    pub(crate) inspectors: Vec<Inspector>,
    pub(crate) lacks: BTreeMap<Role, String>,
}

impl Assembly {
    pub(crate) fn of(
        registrations: Vec<Registration>,
        writer: Arc<Writer>,
        tables: Arc<Tables>,
        slot_label: Option<Text>,
    ) -> Self {
        let (installing, controllers, caches, tasks, inspectors, lacks) = Default::default();
        let discovery = Discovery::new(writer.client.clone());
        let mut assembly =
            Self { writer, tables, discovery, slot_label, installing, controllers, caches, tasks, inspectors, lacks };
        for registration in registrations {
            assembly.installing = registration.name;
            assembly.installing();
            (registration.install)(&mut assembly, registration.concurrency);
        }
        assembly
    }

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
    fn provide(&mut self, needs: &Needs, scope: Scope) {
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
