//! Which namespaces have been searched for strays since the last list. To forget one costs only another search.

use std::sync::Arc;

use shoal_seams::HashMap;
use tokio::{sync::OnceCell, time::Instant};

use crate::Text;

/// How many namespaces are taken in between two sweeps.
const SWEEP_INTERVAL: usize = 512;

/// The search for strays in one namespace: when it found some, if it did.
pub(crate) type StraySearch = Arc<OnceCell<Option<Instant>>>;

#[derive(Default)]
pub(super) struct Searches {
    by_namespace: HashMap<Text, StraySearch>,
    left_by_last_sweep: usize,
}

impl Searches {
    /// The search in `namespace`, which may have yet to begin.
    pub(super) fn of(&mut self, namespace: &Text) -> StraySearch {
        self.by_namespace.entry(namespace.clone()).or_default().clone()
    }

    pub(super) fn is_done(&self, namespace: &Text) -> bool {
        self.by_namespace.get(namespace).is_some_and(|search| search.initialized())
    }

    /// Notes that `namespace` has been listed unfiltered, which leaves no stray to search for.
    pub(super) fn skip(&mut self, namespace: &Text) {
        self.by_namespace.insert(namespace.clone(), Arc::new(OnceCell::new_with(Some(None))));
    }

    pub(super) fn forget(&mut self, namespace: &Text) {
        self.by_namespace.remove(namespace);
    }

    /// Now and then forgets the namespaces in which nothing is cached, since no event says that one is gone.
    pub(super) fn sweep(&mut self, has_objects: impl Fn(&Text) -> bool) {
        if self.by_namespace.len() >= self.left_by_last_sweep + SWEEP_INTERVAL {
            self.by_namespace.retain(|namespace, _| has_objects(namespace));
            self.left_by_last_sweep = self.by_namespace.len();
        }
    }
}

#[test]
fn namespaces_that_come_and_go_are_forgotten_and_those_with_objects_are_not() {
    let (mut searches, shop) = (Searches::default(), Text::from("shop"));
    searches.skip(&shop);
    for number in 0..10 * SWEEP_INTERVAL {
        searches.sweep(|namespace| *namespace == shop);
        searches.of(&number.to_string().into());
        assert!(searches.by_namespace.len() <= SWEEP_INTERVAL + 1);
    }
    assert!(searches.is_done(&shop));
}
