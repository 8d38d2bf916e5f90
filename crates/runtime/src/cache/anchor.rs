//! The objects for whose sake a split namespace's home worker sees all of it.

use std::sync::Arc;

use super::Table;
use crate::{Object, Text};

type Test = Arc<dyn Fn(&dyn Object) -> bool + Send + Sync>;

/// Those objects of one kind that need the whole of their namespace, as a Service needs all of its pods.
#[derive(Clone)]
pub(crate) struct Anchor {
    pub(crate) table: Arc<Table>,
    pub(crate) test: Test,
}

impl Anchor {
    pub(crate) fn is_in(&self, namespace: &Text) -> bool {
        self.table.read().store.in_namespace(namespace).any(|object| (self.test)(&**object))
    }

    /// The namespace of each.
    pub(crate) fn namespaces(&self) -> Vec<Text> {
        let state = self.table.read();
        let anchors = state.store.all().filter(|object| (self.test)(&***object));
        anchors.map(|object| object.meta().namespace.clone()).collect()
    }
}
