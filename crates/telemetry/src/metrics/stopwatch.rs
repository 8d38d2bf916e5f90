//! Gauges of how long things have been under way. They are read for each scrape, so they grow while nothing moves.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use slab::Slab;
use tokio::time::Instant;

/// The stopwatches of one metric, by the value of its label.
#[derive(Clone, Default)]
pub struct Stopwatches(Arc<Mutex<BTreeMap<String, Series>>>);

/// When each running stopwatch of one series was started.
#[derive(Clone, Default)]
pub struct Series(Arc<Mutex<Slab<Instant>>>);

/// Counts in its series until it is dropped.
pub struct Stopwatch {
    series: Series,
    at: usize,
}

impl Stopwatches {
    /// Exports a gauge that folds the seconds on each series' stopwatches with `combine`, starting from 0.
    pub fn export(self, name: &'static str, help: &str, label: &'static str, combine: fn(f64, f64) -> f64) -> Self {
        let all = self.clone();
        super::sampled_gauges(name, help, &[label], move |gauges| {
            for (value, series) in all.0.lock().iter() {
                let seconds = series.0.lock().iter().map(|(_, start)| start.elapsed().as_secs_f64()).fold(0.0, combine);
                gauges.with_label_values(&[value]).set(seconds);
            }
        });
        self
    }

    /// The series whose label has this value.
    pub fn series(&self, value: &str) -> Series {
        self.0.lock().entry(value.to_owned()).or_default().clone()
    }

    /// Stops exporting that series.
    pub fn remove(&self, value: &str) {
        self.0.lock().remove(value);
    }
}

impl Series {
    /// Starts a stopwatch in this series.
    pub fn start(&self) -> Stopwatch {
        Stopwatch { series: self.clone(), at: self.0.lock().insert(Instant::now()) }
    }
}

impl Stopwatch {
    /// How long it has run.
    pub fn elapsed(&self) -> Duration {
        self.series.0.lock()[self.at].elapsed()
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        self.series.0.lock().remove(self.at);
    }
}
