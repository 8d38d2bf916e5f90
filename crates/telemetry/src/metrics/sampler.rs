//! Gauges that each scrape works out from a controller's own state, so that keeping them costs a reconcile nothing.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use prometheus::GaugeVec;

/// Families of gauges, and the sources that they are read from.
///
/// A worker builds new controllers for each version of Kubernetes. So a source counts only while its controller keeps
/// it, and the gauges keep none alive.
#[derive(educe::Educe)]
#[educe(Default(bound(false)))]
pub struct Sampler<S>(Arc<Mutex<Vec<Weak<S>>>>);

impl<S: Send + Sync + 'static> Sampler<S> {
    /// Exports a family that starts each scrape empty, and to which `sample` adds what one source holds. Call it once
    /// for each name.
    #[must_use]
    pub fn export(self, name: &str, help: &str, labels: &[&str], sample: fn(&S, &GaugeVec)) -> Self {
        let sources = self.0.clone();
        super::sampled_gauges(name, help, labels, move |gauges| {
            let live = Vec::from_iter(sources.lock().iter().filter_map(Weak::upgrade));
            live.iter().for_each(|source| sample(source, gauges));
        });
        self
    }

    /// Has `source` read for as long as the caller keeps it.
    pub fn add(&self, source: S) -> Arc<S> {
        let (source, mut sources) = (Arc::new(source), self.0.lock());
        sources.retain(|other| other.strong_count() > 0);
        sources.push(Arc::downgrade(&source));
        source
    }
}

#[test]
fn a_source_counts_while_it_is_kept() {
    let sampler = Sampler::default()
        .export("test_sampled", "Sampled.", &["of"], |size: &f64, gauges| gauges.with_label_values(&["a"]).add(*size));
    let [first, second] = [1.0, 2.0].map(|size| sampler.add(size));
    assert_eq!(super::lines_with("test_sampled{"), ["test_sampled{of=\"a\"} 3"]);
    drop(first);
    assert_eq!(super::lines_with("test_sampled{"), ["test_sampled{of=\"a\"} 2"]);
    drop(second);
    assert_eq!(super::lines_with("test_sampled"), [""; 0]);
}
