//! Times a watch by our own writes, which needs no clock but ours. One write is timed at a time.

use shoal_cache::{Reflector, Stored};

use crate::metrics::{Stopwatch, caches::CacheMetrics};

#[derive(Default)]
pub(super) struct Lag(Option<(Stored, Stopwatch)>);

impl Lag {
    /// Follows a step, which may have taken in a write of ours.
    pub(super) fn review(&mut self, written: Option<Stored>, reflector: &Reflector, metrics: &CacheMetrics) {
        let is_owed = |object: &Stored| reflector.owes(&object.meta().namespace, object.meta().resource_version);
        if let Some((_, stopwatch)) = self.0.take_if(|(object, _)| !is_owed(object)) {
            metrics.saw_event(Some(stopwatch));
        }
        match written.filter(|object| self.0.is_none() && !reflector.share().is_foreign(&object.meta().namespace)) {
            Some(object) if is_owed(&object) => self.0 = Some((object, metrics.await_event())),
            Some(_) => metrics.saw_event(None),
            None => {}
        }
    }
}
