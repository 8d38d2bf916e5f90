//! Which partitions one controller's keys need, and how complete. A key waits for those, and for no others.

use std::{collections::BTreeSet, sync::Arc};

use shoal_cache::{Change, Completeness, Input};
use shoal_seams::Instant;
use tokio::sync::oneshot;

use super::Table;
use crate::{Error, Object, ObjectKey, Result, Text, authority::ControllerId, error::Remedy};

type Test = dyn Fn(&dyn Object) -> bool + Send + Sync;

/// Those objects of one kind that need the whole of their namespace, as a Service needs all of its pods.
#[derive(Clone)]
pub(crate) struct Anchor {
    pub(crate) table: Arc<Table>,
    pub(crate) test: Arc<Test>,
}

impl Anchor {
    /// The split namespaces that have one.
    pub(crate) fn namespaces(&self) -> BTreeSet<Text> {
        let reflector = self.table.read();
        let layout = &reflector.share().layout;
        if layout.split().is_empty() {
            return BTreeSet::new();
        }
        let anchors = reflector.store().all().filter(|it| layout.is_split(&it.meta().namespace) && (self.test)(&***it));
        anchors.map(|object| object.meta().namespace.clone()).collect()
    }

    fn is_in(&self, namespace: &str) -> bool {
        self.table.read().store().in_namespace(namespace).any(|object| (self.test)(&**object))
    }
}

#[derive(Default)]
pub(crate) struct Needs {
    /// The pod cache, if the controller's decisions rest on it. A pod that a wrong label hides would be replaced.
    pub(crate) pods: Option<Arc<Table>>,
    /// Its caches of the kinds that spread over all slots in a split namespace, and what makes it need them whole.
    pub(crate) spread: Vec<Arc<Table>>,
    pub(crate) anchors: Vec<Anchor>,
}

impl Needs {
    /// Asks for what `key` lacks in order to run. Unless that is nothing, the result fires when it is worth asking again.
    ///
    /// Where a filtered list has brought pods, most keys find nothing to do. To list them all again would double the cost
    /// of a handoff, so that is left until some key is about to write.
    pub(crate) fn require(&self, key: &ObjectKey, is_split_home: bool) -> Option<oneshot::Receiver<()>> {
        let is_empty = |pods: &Arc<Table>| pods.read().store().in_namespace(&key.namespace).next().is_none();
        let pods_of = self.pods.as_ref().is_some_and(is_empty).then_some(&key.namespace);
        let unmet =
            self.of(key, is_split_home, pods_of).map(|(table, namespace, needed)| table.require(namespace, needed));
        unmet.fold(None, Option::or)
    }

    /// Has a reconcile start over, unless it has had all that a write in `namespace` needs ever since it `started`.
    pub(crate) fn check(&self, key: &ObjectKey, is_split_home: bool, namespace: &Text, started: Instant) -> Result {
        self.of(key, is_split_home, Some(namespace)).try_for_each(|(table, namespace, needed)| {
            if table.read().complete_since(namespace, needed).is_some_and(|since| since <= started) {
                return Ok(());
            }
            Err(Error::stale("a cache may lack objects").with_remedy(Remedy::CatchUp(table.require(namespace, needed))))
        })
    }

    /// Has a split namespace widened as soon as it gets an anchor, so that triggers see all of it.
    pub(crate) fn widen_for_anchors(&self, controller: ControllerId) {
        for Anchor { table, test } in &self.anchors {
            let (test, spread) = (test.clone(), Vec::from_iter(self.spread.iter().map(Arc::downgrade)));
            let trigger = move |table: &Table, change: &Change<Arc<dyn Object>>, _| {
                if let Change::Existing(new) | Change::Added(new) | Change::Updated { new, .. } = change
                    && table.read().share().layout.is_split(&new.meta().namespace)
                    && test(&**new)
                    && !matches!(change, Change::Updated { old, .. } if test(&**old))
                {
                    let tables = spread.iter().filter_map(|table| table.upgrade());
                    tables.for_each(|table| table.step(Input::Needed(&new.meta().namespace, Completeness::Whole)));
                }
            };
            table.add_trigger(controller, Arc::new(trigger));
        }
    }

    fn of<'a>(
        &'a self,
        key: &'a ObjectKey,
        is_split_home: bool,
        pods_of: Option<&'a Text>,
    ) -> impl Iterator<Item = (&'a Table, &'a Text, Completeness)> {
        let is_anchored = is_split_home && self.anchors.iter().any(|anchor| anchor.is_in(key.territory()));
        let whole = if is_anchored { &self.spread[..] } else { &[] };
        let whole = whole.iter().map(|table| (&**table, key.territory(), Completeness::Whole));
        let pods = self.pods.as_deref().zip(pods_of.filter(|namespace| !namespace.is_empty()));
        whole.chain(pods.map(|(table, namespace)| (table, namespace, Completeness::Unfiltered)))
    }
}
