//! The new Nodes that are yet to be announced. A handoff adds none.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use shoal_runtime::Meta;
use shoal_seams::Instant;

/// Every worker records new Nodes, but only the one with the role removes them. So entries also expire.
pub(super) struct Arrivals {
    lifetime: Duration,
    queue: Mutex<VecDeque<(Instant, Meta)>>,
}

impl Arrivals {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, queue: Mutex::default() }
    }

    pub fn add(&self, node: Meta) {
        let mut queue = self.queue.lock();
        let expired = queue.partition_point(|(came, _)| came.elapsed() > self.lifetime);
        queue.drain(..expired);
        queue.push_back((Instant::now(), node));
    }

    pub fn take(&self) -> Vec<Meta> {
        let queue = std::mem::take(&mut *self.queue.lock());
        queue.into_iter().filter(|(came, _)| came.elapsed() <= self.lifetime).map(|(_, node)| node).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn arrivals_that_nobody_takes_are_dropped() {
    let arrivals = Arrivals::new(Duration::from_secs(3));
    for _ in 0..10 {
        arrivals.add(Meta::default());
        tokio::time::advance(Duration::from_secs(2)).await;
    }
    assert_eq!(arrivals.queue.lock().len(), 2);
    assert_eq!((arrivals.take().len(), arrivals.take().len()), (1, 0));
}
