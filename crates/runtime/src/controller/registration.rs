//! A controller that has yet to be set up, and how an engine's are.

use std::{num::NonZeroUsize, sync::Arc};

use futures::FutureExt;
use shoal_sharding::Role;

use super::{
    Assembly, Controller, Inspector, Key, Setup,
    runner::{Inbox, Runner},
};
use crate::{
    Discovery, Text,
    cache::{Needs, Tables},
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
}
