//! The object that an autoscaler scales, which may be of any kind that has a scale.

use shoal_runtime::{
    Context, Discovery, Error, EventType, Kind, ObjectKey, Result, Scale, Selector, kinds::autoscaler::Autoscaler,
};

use super::{
    report::{ABLE_TO_SCALE, Report},
    sources::{is_unserved, kind_of},
};

pub(super) struct ScaleTarget {
    kind: Kind,
    pub scale: Scale,
    /// What selects its pods, if its scale says.
    pub selector: Option<Selector>,
}

/// What came of an attempt to resize a target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rescale {
    Done,
    Refused,
    /// It failed in a way that may have left the new size stored.
    InDoubt,
}

impl ScaleTarget {
    pub(super) async fn read(cx: &Context, discovery: &Discovery, autoscaler: &Autoscaler) -> Result<Self> {
        let reference = &autoscaler.spec.scale_target_ref;
        let kind = kind_of(discovery, reference).await?;
        let key = ObjectKey::new(autoscaler.meta.namespace.clone(), reference.name.clone());
        let scale = match cx.api_for(&kind).scale(&key).await {
            Err(error) if is_unserved(&error) => {
                // The kind may have moved to another version.
                discovery.refresh().await?;
                return Err(Error::failed("the server could not find the requested resource"));
            }
            scale => scale?,
        };
        let text = &scale.selector;
        let selector = (!text.is_empty()).then(|| text.parse()).transpose().map_err(|error| {
            Error::failed(format!(
                "received an object from a /scale endpoint which was not convertible to autoscaling Scale: failed to \
                 parse target selector: couldn't parse the selector string {text:?}: {error}"
            ))
        })?;
        Ok(Self { kind, scale, selector })
    }

    pub(super) async fn rescale(
        &self,
        cx: &Context,
        size: u32,
        reason: &str,
        report: &mut Report<'_>,
    ) -> Result<Rescale> {
        let summary = format!("New size: {size}; reason: {reason}");
        match cx.api_for(&self.kind).rescale(&self.scale, size).await {
            Ok(()) => {
                let message = format!("the HPA controller was able to update the target scale to {size}");
                report.set(ABLE_TO_SCALE, true, "SucceededRescale", message);
                report.event(EventType::Normal, "SuccessfulRescale", summary);
                Ok(Rescale::Done)
            }
            Err(error) if error.is_failure() => {
                let message = format!("the HPA controller was unable to update the target scale: {error}");
                report.set(ABLE_TO_SCALE, false, "FailedUpdateScale", message);
                report.warn("FailedRescale", format!("{summary}; error: {error}"));
                Ok(if error.is_refusal() { Rescale::Refused } else { Rescale::InDoubt })
            }
            Err(error) => Err(error),
        }
    }
}
