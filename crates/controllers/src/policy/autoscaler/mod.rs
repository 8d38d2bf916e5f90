//! Scales the target of each HorizontalPodAutoscaler by its metrics, once in every period.
//!
//! `sources` reads the metrics APIs, `metric` and `replicas` turn each metric into a number of replicas, and
//! `stabilization` decides how far towards the greatest of those to go now. `zero` says whether a target with no
//! replicas is left alone.

mod metric;
mod monitor;
mod replicas;
mod report;
mod sources;
mod stabilization;
mod target;
mod zero;

use std::{cmp::Ordering, sync::Arc, time::Duration};

use futures::future::join_all;
use shoal_runtime::{
    Cache, Change, Context, Controller, Discovery, Memory, ObjectKey, Registration, Result, Scope, Selector,
    kinds::{
        Pod,
        autoscaler::{Autoscaler, AutoscalerSpec},
    },
};
use shoal_seams::Instant;

use self::{
    metric::{Evaluation, Proposal},
    monitor::{Monitor, Sizes},
    replicas::Tolerance,
    report::{ABLE_TO_SCALE, Report, SCALED_TO_ZERO, SCALING_ACTIVE, SCALING_LIMITED},
    sources::Sources,
    stabilization::History,
    target::{Rescale, ScaleTarget},
    zero::Idleness,
};
use crate::settings::{Features, Gate, PolicySettings, Settings};

const BELOW_MINIMUM: &str = "Current number of replicas below Spec.MinReplicas";

pub(crate) fn register(settings: &Settings) -> Registration {
    let (features, settings) = (settings.features, settings.policy.clone());
    Registration::new(move |setup| {
        setup.widen_for::<Autoscaler>(|_| true);
        Autoscalers {
            autoscalers: setup.watch_primary_if(
                |change: Change<&Autoscaler>| !matches!(change, Change::Updated { old, new } if old.spec == new.spec),
            ),
            pods: setup.cache(),
            discovery: setup.discovery(),
            histories: Memory::default(),
            selectors: Memory::default(),
            first_passes: Memory::default(),
            monitor: Monitor::publish(),
            settings,
            features,
            idleness: Idleness::of(features),
        }
    })
}

struct Autoscalers {
    autoscalers: Cache<Autoscaler>,
    pods: Cache<Pod>,
    discovery: Discovery,
    histories: Memory<History>,
    /// The selector that each autoscaler's target had when it was last read.
    selectors: Memory<Selector>,
    /// When each autoscaler that has no status yet was first looked at.
    first_passes: Memory<Instant>,
    monitor: Arc<Monitor>,
    settings: PolicySettings,
    features: Features,
    idleness: Idleness,
}

impl Controller for Autoscalers {
    const NAME: &'static str = "horizontal-pod-autoscaler";
    const ACCOUNT: Option<&'static str> = Some("horizontal-pod-autoscaler");
    const SCOPE: Scope = Scope::Home;
    const CONCURRENCY: usize = super::CONCURRENT_PASSES;

    /// What goes wrong with the target or its metrics is told in the status, and tried again in the next period.
    async fn reconcile(&self, key: &ObjectKey, cx: &Context) -> Result {
        let Some(autoscaler) = self.autoscalers.get(key) else {
            self.histories.forget(key);
            self.selectors.forget(key);
            self.first_passes.forget(key);
            self.monitor.forget(key);
            return Ok(());
        };
        let (started, grace) = (Instant::now(), self.grace(cx, &autoscaler));
        let mut report = Report::new(cx, &autoscaler);
        let outcome = self.autoscale(cx, &autoscaler, &mut report).await;
        cx.wake_after(self.settings.horizontal_pod_autoscaler_sync_period);
        outcome?;
        match grace {
            Some(rest) if report.is_fruitless() => cx.wake_after(rest),
            _ => report.write().await,
        }
        self.monitor.passed(cx, &autoscaler, report.outcome, started.elapsed());
        Ok(())
    }
}

impl Autoscalers {
    /// What is left of a new autoscaler's first period. After that, a target that was applied with the autoscaler
    /// exists. Deployment tools take an earlier failure for a failed release, and before 1.37 stock reports none.
    fn grace(&self, cx: &Context, Autoscaler { meta, status, .. }: &Autoscaler) -> Option<Duration> {
        if !status.conditions.is_empty() {
            self.first_passes.forget(&meta.key());
            return None;
        }
        let first_pass = self.first_passes.recall(meta).map_or_else(Instant::now, |at| *at);
        self.first_passes.keep(cx, meta, first_pass);
        self.settings.horizontal_pod_autoscaler_sync_period.checked_sub(first_pass.elapsed())
    }

    async fn autoscale(&self, cx: &Context, autoscaler: &Autoscaler, report: &mut Report<'_>) -> Result {
        let target = match ScaleTarget::read(cx, &self.discovery, autoscaler).await {
            Ok(target) => target,
            Err(error) if error.is_failure() => {
                let message = format!("the HPA controller was unable to get the target's current scale: {error}");
                report.set(ABLE_TO_SCALE, false, "FailedGetScale", message);
                report.warn("FailedGetScale", error.to_string());
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        let message = "the HPA controller was able to get the target's current scale";
        report.set(ABLE_TO_SCALE, true, "SucceededGetScale", message);
        let current = target.scale.wanted;
        report.status.current_replicas = current;
        report.status.observed_generation =
            self.features.has(Gate::HPAGeneration).then_some(autoscaler.meta.generation);
        // The scale to zero may have failed after `ScaledToZero` was set. Left in place, that would scale up a target
        // that a user later sets to zero.
        if current > 0 && zero::is_marked(autoscaler) {
            self.idleness.mark(&autoscaler.spec, current, report);
        }

        let mut history = match self.histories.recall(&autoscaler.meta) {
            Some(history) => Arc::unwrap_or_clone(history),
            None => History::begin(current, autoscaler.status.last_scale_time, cx.now()),
        };
        if let Some(time) = autoscaler.status.last_scale_time.filter(|_| cx.is_shadow())
            && Some(time) > history.last_change()
        {
            // Stock's rescales use up the allowance of a scaling policy, as our own would have.
            history.note_change(autoscaler.status.current_replicas, autoscaler.status.desired_replicas, time);
        }
        if history.last_change() > autoscaler.status.last_scale_time {
            // The status that told of that change was refused, and without metrics nothing below would replace it.
            report.status.desired_replicas = current;
        }
        let outcome = async {
            let Some((desired, reason)) = self.decide(cx, autoscaler, &target, &mut history, report).await? else {
                return Ok(());
            };
            if desired == current || self.rescale(cx, &autoscaler.spec, &target, desired, &reason, report).await? {
                history.note_change(current, desired, cx.now());
                report.status.desired_replicas = desired;
                report.outcome.sizes = Some(Sizes { current, desired });
            }
            Ok(())
        };
        let outcome = outcome.await;
        // This also makes up for a status that could not be written at the time.
        report.status.last_scale_time = report.status.last_scale_time.max(history.last_change());
        self.histories.keep(cx, &autoscaler.meta, history);
        outcome
    }

    /// Says whether the target was scaled.
    async fn rescale(
        &self,
        cx: &Context,
        spec: &AutoscalerSpec,
        target: &ScaleTarget,
        size: u32,
        reason: &str,
        report: &mut Report<'_>,
    ) -> Result<bool> {
        // Stock writes the condition afterwards, and a conflict or a crash then leaves the target at zero for good.
        if self.idleness.needs_mark(spec, size) {
            self.idleness.mark(spec, size, report);
            if !report.write_ahead().await? {
                report.revert(SCALED_TO_ZERO);
                return Ok(false);
            }
        }
        let outcome = target.rescale(cx, size, reason, report).await?;
        match outcome {
            Rescale::Done => self.idleness.mark(spec, size, report),
            Rescale::Refused => report.revert(SCALED_TO_ZERO),
            Rescale::InDoubt => {}
        }
        Ok(outcome == Rescale::Done)
    }

    /// The number of replicas to have now, and why. `None` if the metrics do not say.
    async fn decide(
        &self,
        cx: &Context,
        autoscaler: &Autoscaler,
        target: &ScaleTarget,
        history: &mut History,
        report: &mut Report<'_>,
    ) -> Result<Option<(u32, String)>> {
        let (spec, current) = (&autoscaler.spec, target.scale.wanted);
        let least = spec.min_replicas.unwrap_or(1);
        report.status.current_metrics.clear();
        if current == 0 && !self.idleness.holds(autoscaler) {
            let message = "scaling is disabled since the replica count of the target is zero";
            report.set(SCALING_ACTIVE, false, "ScalingDisabled", message);
            if self.idleness != Idleness::ByCondition {
                report.remove(SCALED_TO_ZERO);
            }
            return Ok(Some((0, String::new())));
        } else if current > spec.max_replicas {
            return Ok(Some((spec.max_replicas, "Current number of replicas above Spec.MaxReplicas".to_owned())));
        } else if current > 0 && current < least {
            return Ok(Some((least, BELOW_MINIMUM.to_owned())));
        }

        let proposal = match self.propose(cx, autoscaler, target, report).await? {
            Ok(proposal) => proposal,
            Err(why_not) => {
                report.warn("FailedComputeMetricsReplicas", why_not);
                return Ok(None);
            }
        };
        let message = format!("the HPA was able to successfully calculate a replica count from {}", proposal.basis);
        report.set(SCALING_ACTIVE, true, "ValidMetricFound", message);

        let window = self.settings.horizontal_pod_autoscaler_downscale_stabilization;
        let step = history.step(spec, window, current, proposal.replicas, cx.now());
        let ((held, why_held), (bound, why_bound)) = (step.hold.explain(), step.bound.explain());
        report.set(ABLE_TO_SCALE, true, held, why_held);
        report.set(SCALING_LIMITED, step.bound != stabilization::Bound::None, bound, why_bound);
        let reason = match proposal.replicas.cmp(&current) {
            Ordering::Greater => format!("{} above target", proposal.basis),
            Ordering::Equal if current < least => BELOW_MINIMUM.to_owned(),
            Ordering::Equal => String::new(),
            Ordering::Less => "All metrics below target".to_owned(),
        };
        // From zero, a limit on the rate may not even reach the minimum.
        Ok(Some((step.replicas.max(least), reason)))
    }

    /// The greatest proposal of any metric, or why there is none to go by.
    async fn propose(
        &self,
        cx: &Context,
        autoscaler: &Autoscaler,
        target: &ScaleTarget,
        report: &mut Report<'_>,
    ) -> Result<Result<Proposal, String>> {
        let (selector, pods) = match self.pods_of(cx, autoscaler, target, report) {
            Ok(selected) => selected,
            Err(why_not) => return Ok(Err(why_not)),
        };
        let behavior = autoscaler.spec.behavior.as_ref().filter(|_| self.features.has(Gate::HPAConfigurableTolerance));
        let evaluation = Evaluation {
            sources: Sources { cx, discovery: &self.discovery, namespace: &autoscaler.meta.namespace },
            selector,
            pods: &pods,
            scale: &target.scale,
            tolerance: Tolerance::of(behavior, self.settings.horizontal_pod_autoscaler_tolerance),
            settings: &self.settings,
            features: self.features,
        };
        let metrics = &autoscaler.spec.metrics;
        let (mut best, mut failures) = (None::<Proposal>, Vec::new());
        let evaluation = &evaluation;
        let outcomes = metrics.iter().map(|metric| async move {
            let (started, outcome) = (Instant::now(), evaluation.of(metric).await);
            monitor::computed(autoscaler, metric, &outcome, started.elapsed());
            outcome
        });
        for outcome in join_all(outcomes).await {
            report.status.current_metrics.push(outcome.as_ref().map(|it| it.reading.clone()).unwrap_or_default());
            match outcome {
                Ok(proposal) => {
                    best = best.filter(|it| it.replicas > 0 && it.replicas >= proposal.replicas).or(Some(proposal));
                }
                Err(failure) if failure.cause.is_failure() => {
                    report.warn(failure.reason, failure.cause.to_string());
                    failures.push(failure);
                }
                Err(failure) => return Err(failure.cause),
            }
        }
        Ok(match (best, failures.first()) {
            (Some(best), None) => Ok(best),
            // The failed metric could only have raised the result, so scaling up is safe.
            (Some(best), Some(_)) if best.replicas >= target.scale.wanted => Ok(best),
            (_, Some(first)) => {
                let message = format!("the HPA was unable to compute the replica count: {}", first.cause);
                report.set(SCALING_ACTIVE, false, first.reason, message);
                let (invalid, all) = (failures.len(), metrics.len());
                Err(format!("invalid metrics ({invalid} invalid out of {all}), first error is: {first}"))
            }
            (None, None) => Err("the autoscaler has no metrics".to_owned()),
        })
    }

    /// The target's pods, provided that no other autoscaler scales by any of them.
    fn pods_of<'t>(
        &self,
        cx: &Context,
        autoscaler: &Autoscaler,
        target: &'t ScaleTarget,
        report: &mut Report<'_>,
    ) -> Result<(&'t Selector, Vec<Arc<Pod>>), String> {
        let Some(selector) = &target.selector else {
            report.warn("SelectorRequired", "selector is required".to_owned());
            report.set(SCALING_ACTIVE, false, "InvalidSelector", "the HPA target's scale is missing a selector");
            return Err("selector is required".to_owned());
        };
        self.selectors.keep(cx, &autoscaler.meta, selector.clone());

        let namespace = &autoscaler.meta.namespace;
        let pods = self.pods.matching(namespace, selector);
        let shares_a_pod = |other: &Arc<Autoscaler>| {
            let mut unfinished = pods.iter().filter(|pod| !pod.is_finished());
            self.selectors.recall(&other.meta).is_some_and(|it| unfinished.any(|pod| it.matches(&pod.meta.labels)))
        };
        let rivals = self.autoscalers.in_namespace(namespace).into_iter().filter(shares_a_pod);
        let mut rivals: Vec<_> = rivals.map(|rival| rival.meta.key().to_string()).collect();
        if rivals.len() > 1 {
            rivals.sort();
            let message =
                format!("pods by selector {selector} are controlled by multiple HPAs: [{}]", rivals.join(" "));
            report.warn("AmbiguousSelector", message.clone());
            report.set(SCALING_ACTIVE, false, "AmbiguousSelector", message.clone());
            return Err(message);
        }
        Ok((selector, pods))
    }
}
