//! Turns one metric of a spec into the number of replicas that it asks for, and into its entry in the status.

use std::sync::Arc;

use shoal_runtime::{
    Error, Result, Scale, Selector,
    kinds::{
        Pod, Quantity,
        autoscaler::{Metric, MetricSource, MetricValue, Reference},
        quantity::Format,
    },
};

use super::{
    replicas::{
        GroupedPods, Target, Tolerance, {self},
    },
    sources::Sources,
};
use crate::{
    policy::in_go_syntax,
    settings::{Features, PolicySettings},
};

/// The reason of a [`Failure`] that no metrics API is to blame for.
pub(super) const UNKNOWN_SOURCE: &str = "InvalidMetricSourceType";

/// All that one pass knows of its target.
pub(super) struct Evaluation<'a> {
    pub sources: Sources<'a>,
    pub selector: &'a Selector,
    pub pods: &'a [Arc<Pod>],
    pub scale: &'a Scale,
    pub tolerance: Tolerance,
    pub settings: &'a PolicySettings,
    pub features: Features,
}

pub(super) struct Proposal {
    pub replicas: u32,
    /// The metric, as messages name it.
    pub basis: String,
    pub reading: Metric,
}

#[derive(derive_more::Display)]
#[display("{preamble}{cause}")]
pub(super) struct Failure {
    pub reason: &'static str,
    pub cause: Error,
    /// What the summary of all failures says before the cause.
    preamble: String,
}

/// What a source of any type comes to.
struct Measured {
    replicas: u32,
    basis: String,
    current: MetricValue,
}

impl Evaluation<'_> {
    pub(super) async fn of(&self, metric: &Metric) -> Result<Proposal, Failure> {
        let mut reading = metric.clone();
        let Metric { resource, container_resource, pods, object, external, .. } = &mut reading;
        let (measured, reason, subject, source) = if let Some(it) = resource {
            (self.resource(it).await, "FailedGetResourceMetric", format!("{} resource", it.name), it)
        } else if let Some(it) = container_resource {
            (self.resource(it).await, "FailedGetContainerResourceMetric", format!("{} container", it.container), it)
        } else if let Some(it) = pods {
            (self.pods(it).await, "FailedGetPodsMetric", "pods".to_owned(), it)
        } else if let Some(it) = object {
            (self.object(it).await, "FailedGetObjectMetric", "object".to_owned(), it)
        } else if let Some(it) = external {
            (self.external(it).await, "FailedGetExternalMetric", format!("{} external", it.metric.name), it)
        } else {
            let cause = Error::failed(format!("unknown metric source type {:?}", metric.source_type));
            return Err(Failure { reason: UNKNOWN_SOURCE, cause, preamble: String::new() });
        };
        let fail = |cause| Failure { reason, cause, preamble: preamble(&metric.source_type, &subject, source) };
        let Measured { replicas, basis, current } = measured.map_err(fail)?;
        (source.target, source.current) = (MetricValue::default(), current);
        Ok(Proposal { replicas, basis, reading })
    }

    async fn resource(&self, source: &MetricSource) -> Result<Measured> {
        let MetricSource { name, container, target, .. } = source;
        let (target, measure, basis) = match (target.average_value, target.average_utilization) {
            (Some(value), _) => (Target::Average(value.milli()), "usage", format!("{name} resource")),
            (None, Some(percent)) => {
                let scope = if container.is_empty() { "" } else { " container" };
                let basis = format!("{name}{scope} resource utilization (percentage of request)");
                (Target::Utilization { percent, resource: name, container }, "utilization", basis)
            }
            (None, None) => {
                return Err(Error::failed(
                    "invalid resource metric source: neither an average utilization target nor an average value \
                     (usage) target was set",
                ));
            }
        };
        let measured = async {
            let samples = self.sources.resource(name, container, self.selector).await;
            let samples = samples.map_err(after(format!("unable to get metrics for resource {name}: ")))?;
            let warm_up = (name == "cpu").then(|| (self.settings, shoal_seams::now()));
            let format = if name == "memory" { Format::Binary } else { Format::Decimal };
            self.per_pod(&GroupedPods::new(self.pods, samples, warm_up), target, format, basis)
        };
        measured.await.map_err(after(format!("failed to get {name} {measure}: ")))
    }

    async fn pods(&self, source: &MetricSource) -> Result<Measured> {
        let name = &source.metric.name;
        let samples = self.sources.pods(&source.metric, self.selector).await;
        let samples = samples.map_err(after(format!("unable to get metric {name}: ")))?;
        let target = Target::Average(source.target.average_value.unwrap_or_default().milli());
        self.per_pod(
            &GroupedPods::new(self.pods, samples, None),
            target,
            Format::Decimal,
            format!("pods metric {name}"),
        )
    }

    async fn object(&self, source: &MetricSource) -> Result<Measured> {
        let MetricSource { metric, described_object: object, target, .. } = source;
        let (Reference { kind, name, .. }, namespace) = (object, self.sources.namespace);
        let what = match self.features.since(37) {
            true => format!("unable to get metric {} on {kind} {namespace}/{name}: ", metric.name),
            false => format!("unable to get metric {}: {kind} on {namespace} {name}/", metric.name),
        };
        let value = self.sources.object(metric, object).await.map_err(after(what));
        match (target.target_type.as_str(), target.value, target.average_value) {
            ("Value", Some(target), _) => self.whole(value?, target, format!("{kind} metric {}", metric.name)),
            ("AverageValue", _, Some(target)) => Ok(self.shared(value?, target, external_basis(source))),
            _ => Err(no_target("object")),
        }
    }

    async fn external(&self, source: &MetricSource) -> Result<Measured> {
        let MetricSource { metric, target, .. } = source;
        let (namespace, selector) = (self.sources.namespace, in_go_syntax(metric.selector.as_ref()));
        let value = self.sources.external(metric).await;
        let value =
            value.map_err(after(format!("unable to get external metric {namespace}/{}/{selector}: ", metric.name)));
        match (target.average_value, target.value) {
            (Some(target), _) => Ok(self.shared(value?, target, external_basis(source))),
            (None, Some(target)) => self.whole(value?, target, external_basis(source)),
            (None, None) => Err(no_target("external")),
        }
    }

    fn per_pod(&self, grouped: &GroupedPods, target: Target, format: Format, basis: String) -> Result<Measured> {
        let (replicas, usage) = grouped.replicas(target, self.scale.wanted, self.tolerance).map_err(Error::failed)?;
        let current = MetricValue {
            average_value: Some(Quantity::from_milli(usage.average, format)),
            average_utilization: usage.percent,
            ..Default::default()
        };
        Ok(Measured { replicas, basis, current })
    }

    /// For a value that should stay at `target` as a whole.
    fn whole(&self, value: i64, target: Quantity, basis: String) -> Result<Measured> {
        let ratio = value as f64 / target.milli() as f64;
        let replicas =
            replicas::for_ratio(ratio, self.scale.wanted, self.pods, self.tolerance).map_err(Error::failed)?;
        Ok(Measured { replicas, basis, current: MetricValue { value: milli(value), ..MetricValue::default() } })
    }

    /// For a value of which each replica should take `target`.
    fn shared(&self, value: i64, target: Quantity, basis: String) -> Measured {
        let replicas = replicas::for_share(value, target.milli(), self.scale.wanted, self.tolerance);
        let each = (value as f64 / f64::from(self.scale.observed.max(1))).ceil() as i64;
        Measured { replicas, basis, current: MetricValue { average_value: milli(each), ..MetricValue::default() } }
    }
}

/// Stock names some types of metric twice.
fn preamble(source_type: &str, subject: &str, source: &MetricSource) -> String {
    let name = &source.metric.name;
    let again = match (source_type, source.target.average_value.is_some()) {
        ("Object", true) => format!("failed to get {name} object metric: "),
        ("External", true) => format!("failed to get {name} external metric: "),
        ("External", false) => format!("failed to get external metric {name}: "),
        _ => String::new(),
    };
    format!("failed to get {subject} metric value: {again}")
}

fn milli(value: i64) -> Option<Quantity> {
    Some(Quantity::from_milli(value, Format::Decimal))
}

/// Stock calls an object's metric this too, if its target is an average.
fn external_basis(source: &MetricSource) -> String {
    format!("external metric {}({})", source.metric.name, in_go_syntax(source.metric.selector.as_ref()))
}

fn no_target(source: &str) -> Error {
    Error::failed(format!("invalid {source} metric source: neither a value target nor an average value target was set"))
}

/// Puts `what` before the message of a failure.
fn after(what: String) -> impl FnOnce(Error) -> Error {
    move |error| if error.is_failure() { Error::failed(format!("{what}{error}")) } else { error }
}
