//! The status and the Events of one pass over an autoscaler.

use std::sync::Arc;

use shoal_runtime::{
    Context, Error, EventType, Resource, Result,
    kinds::autoscaler::{Autoscaler, AutoscalerCondition, AutoscalerStatus},
};

use super::monitor::Outcome;

pub(super) const ABLE_TO_SCALE: &str = "AbleToScale";
pub(super) const SCALING_ACTIVE: &str = "ScalingActive";
pub(super) const SCALING_LIMITED: &str = "ScalingLimited";
pub(super) const SCALED_TO_ZERO: &str = "ScaledToZero";

pub(super) struct Report<'a> {
    cx: &'a Context,
    autoscaler: &'a Autoscaler,
    /// As it was when [`Report::write_ahead`] wrote it.
    written: Option<Arc<Autoscaler>>,
    pub status: AutoscalerStatus,
    warnings: Vec<(&'static str, String)>,
    pub outcome: Outcome,
}

impl<'a> Report<'a> {
    pub(super) fn new(cx: &'a Context, autoscaler: &'a Autoscaler) -> Self {
        let status = autoscaler.status.clone();
        Self { cx, autoscaler, written: None, status, warnings: Vec::new(), outcome: Outcome::default() }
    }

    pub(super) fn set(&mut self, name: &str, holds: bool, reason: &str, message: impl Into<String>) {
        let unchanged =
            self.autoscaler.status.conditions.iter().find(|it| it.name == name && it.status == holds.into());
        let condition = AutoscalerCondition {
            name: name.into(),
            status: holds.into(),
            last_transition_time: unchanged.map_or(Some(shoal_seams::now()), |stored| stored.last_transition_time),
            reason: reason.into(),
            message: message.into(),
        };
        match self.status.conditions.iter_mut().find(|it| it.name == name) {
            Some(earlier) => *earlier = condition,
            None => self.status.conditions.push(condition),
        }
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.status.conditions.retain(|it| it.name != name);
    }

    /// Puts a condition back as it was before this pass.
    pub(super) fn revert(&mut self, name: &str) {
        let original = self.autoscaler.status.conditions.iter().find(|it| it.name == name);
        match (self.status.conditions.iter_mut().find(|it| it.name == name), original) {
            (Some(changed), Some(original)) => changed.clone_from(original),
            _ => self.remove(name),
        }
    }

    /// Notes a failure, for an Event that goes with the status.
    pub(super) fn warn(&mut self, reason: &'static str, message: String) {
        self.outcome.has_failed = true;
        self.warnings.push((reason, message));
    }

    /// Whether something failed, and the target was left as it was.
    pub(super) fn is_fruitless(&self) -> bool {
        !self.warnings.is_empty() && self.status.last_scale_time == self.autoscaler.status.last_scale_time
    }

    pub(super) fn event(&self, event_type: EventType, reason: &'static str, message: String) {
        self.cx.event(Autoscaler::KIND, &self.autoscaler.meta, event_type, reason, message);
    }

    /// Writes the status as it is so far, for a step that must not be taken without it. Says whether that worked.
    pub(super) async fn write_ahead(&mut self) -> Result<bool> {
        match self.store().await {
            Err(error) if error.is_failure() => {
                self.warn("FailedUpdateStatus", error.to_string());
                Ok(false)
            }
            stored => stored.map(|()| true),
        }
    }

    /// Records the warnings, and writes the status if it has changed.
    pub(super) async fn write(&mut self) {
        for (reason, message) in std::mem::take(&mut self.warnings) {
            self.event(EventType::Warning, reason, message);
        }
        // Passed up, an error would be retried sooner than a period, and each retry could scale another step.
        if let Some(error) = self.store().await.err().filter(Error::is_failure) {
            self.outcome.has_failed = true;
            tracing::warn!(%error, "cannot write the status");
            self.event(EventType::Warning, "FailedUpdateStatus", error.to_string());
        }
    }

    async fn store(&mut self) -> Result {
        let stored = self.written.as_deref().unwrap_or(self.autoscaler);
        // A shadow reads the metrics at other moments than stock, so its status would nearly always differ.
        if self.status != stored.status && !self.cx.is_shadow() {
            self.written = Some(self.cx.api::<Autoscaler>().update_status(&stored.meta, &self.status).await?);
        }
        Ok(())
    }
}
