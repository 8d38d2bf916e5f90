//! The one way from a reconcile to the API server, for built-in controllers and operators alike.
//!
//! Each request is admitted by the [`Throttle`], checked against the [`Authority`], sent by a [`Session`] to its
//! [`Sink`], and its reply taken into the cache.

mod api;
mod create;
mod events;
mod lookup;
mod relay;
mod scale;
mod session;
mod throttle;

use std::sync::Arc;

pub use api::{Api, Deletion, Patch, Propagation};
pub use events::EventType;
use events::Recorder;
use http::HeaderName;
pub use relay::Relay;
pub use scale::Scale;
pub(crate) use session::{Actor, Session};
use shoal_sharding::FleetName;
use throttle::Throttle;
pub use throttle::{Priority, RateLimit};

use crate::{Client, authority::Authority};

/// Where writes go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sink {
    Server,
    /// Into the report of a [shadow](crate::Engine::shadow).
    Report,
}

/// What all the sessions of one engine share.
pub(crate) struct Writer {
    pub(crate) client: Client,
    pub(crate) authority: Arc<Authority>,
    pub(crate) throttle: Arc<Throttle>,
    pub(crate) sink: Sink,
    recorder: Recorder,
    epoch_key: String,
    epoch_header: HeaderName,
}

impl Writer {
    pub(crate) fn new(client: Client, fleet: &FleetName, rate_limit: Option<RateLimit>, sink: Sink) -> Self {
        let (epoch_key, throttle) = (fleet.epoch_key(), Arc::new(Throttle::new(rate_limit)));
        let epoch_header = HeaderName::try_from(format!("impersonate-extra-{}", epoch_key.replace('/', "%2f")))
            .expect("a fleet's name has only characters that a header's name may have");
        Self {
            client,
            authority: Arc::default(),
            throttle,
            sink,
            recorder: Recorder::default(),
            epoch_key,
            epoch_header,
        }
    }

    /// Writes Events for ever.
    pub(crate) async fn run(self: Arc<Self>) {
        self.recorder.run(&self).await;
    }
}
