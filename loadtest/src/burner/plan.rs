//! A configuration with its templates, checked as far as that can be done without a cluster.

use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use serde_saphyr::Spanned;

use super::config::{self, Churn, ChurnMode, Document, Global, JobType, Lack, Measurement};
use super::readiness::Readiness;
use super::source::{self, Dialect};
use super::template::{Missing, Template, Variables};
use crate::output::warn;
use crate::report::Threshold;

/// A template is filled in for this many iterations and replicas beforehand, and for the last of each.
const REHEARSALS: u32 = 32;

/// Stands for the run's own mark until there is a run.
const NO_RUN: &str = "dry-run";

#[derive(clap::Args)]
pub struct PlanOptions {
    /// A kube-burner configuration, to run instead of built-in workloads
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// YAML with variables for the configuration, which come before the environment's
    #[arg(long, value_name = "FILE", requires = "config")]
    user_data: Option<PathBuf>,
    /// The templates' UUID [default: a random one]
    #[arg(long, requires = "config")]
    uuid: Option<String>,
}

pub struct Plan {
    path: PathBuf,
    pub(super) uuid: String,
    pub(super) global: Global,
    pub(super) jobs: Vec<Job>,
    thresholds: Vec<Threshold>,
}

pub(super) struct Job {
    pub settings: config::Job,
    pub items: Vec<Item>,
    pub churn: Option<Churn>,
}

/// One entry of a job's `objects`.
pub(super) struct Item {
    pub settings: config::Object,
    /// The file and line.
    origin: String,
    template: Option<Template>,
    /// What its `waitOptions` ask for.
    pub readiness: Option<Readiness>,
    /// The `apiVersion` and `kind` of what it creates or selects.
    kinds: BTreeSet<(String, String)>,
    /// The group and kind that it defines.
    defines: BTreeSet<(String, String)>,
}

impl Plan {
    pub fn load(PlanOptions { config, user_data, uuid }: &PlanOptions) -> Result<Option<Self>> {
        let Some(path) = config else { return Ok(None) };
        let uuid = uuid.clone().unwrap_or_else(super::sprig::uuid);
        let environment =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let given = [("UUID".to_owned(), uuid.clone())].into_iter().chain(environment);
        let mut variables: Variables = given.map(|(name, value)| (name, value.into())).collect();
        if let Some(path) = user_data {
            let given = source::documents(&source::read(path)?, &path.display().to_string(), Dialect::Configuration)?;
            variables.extend(given.into_iter().flat_map(|document: Variables| document));
        }
        let documents =
            Template::load(path, &[""; 0])?.documents(&variables, Missing::Error, Dialect::Configuration)?;

        ensure!(is_name(&uuid.to_lowercase()), "--uuid must be fit for a label");
        let mut plan =
            Self { path: path.clone(), uuid, global: Global::default(), jobs: Vec::new(), thresholds: Vec::new() };
        let (mut globals, mut jobs) = (Vec::new(), Vec::new());
        for document in documents {
            plan.heed(Document::lacks(&document))?;
            globals.extend(document.global);
            jobs.extend(document.jobs);
        }
        if let Some(second) = globals.get(1) {
            bail!("{}: there is a `global` already", plan.at(second));
        }
        plan.global = globals.pop().map(|global| global.value).unwrap_or_default();
        plan.heed(plan.global.lacks())?;
        ensure!(!jobs.is_empty(), "{} has no `jobs`", path.display());
        jobs.into_iter().try_for_each(|job| plan.add_job(job))?;
        plan.add_thresholds()?;
        Ok(Some(plan))
    }

    pub fn title(&self) -> String {
        self.path.display().to_string()
    }

    pub fn collects_garbage(&self) -> bool {
        self.global.gc
    }

    pub fn thresholds(&self) -> Vec<Threshold> {
        self.thresholds.clone()
    }

    /// Prints each job's pace, and then each object that it would create or each request that it would repeat.
    pub fn print(&self) -> Result<()> {
        let mut out = std::io::stdout().lock();
        for job in &self.jobs {
            let settings = &job.settings;
            let (name, iterations, qps, burst) =
                (&settings.name, settings.job_iterations, settings.qps(), settings.burst());
            writeln!(out, "{}", json!({"job": name, "iterations": iterations, "qps": qps, "burst": burst}))?;
            for (iteration, item) in (0..iterations).flat_map(|at| job.items.iter().map(move |item| (at, item))) {
                let (kind, selector) = (&item.settings.kind, &item.settings.label_selector);
                for replica in item.replicas(job, iteration) {
                    let objects = self.fill(job, item, iteration, replica, NO_RUN)?;
                    let line = match settings.job_type {
                        JobType::Create => json!({"namespace": settings.namespace_of(iteration), "create": objects}),
                        _ => {
                            json!({"kind": kind, "selector": selector, "patch": objects.first().filter(|_| settings.job_type == JobType::Patch)})
                        }
                    };
                    writeln!(out, "{line}")?;
                }
            }
        }
        Ok(())
    }

    /// The documents of an item's template.
    pub(super) fn fill(&self, job: &Job, item: &Item, iteration: u32, replica: u32, run: &str) -> Result<Vec<Value>> {
        let Some(template) = &item.template else { return Ok(Vec::new()) };
        let settings = &job.settings;
        let given = json!({"JobName": settings.name, "Iteration": iteration, "Replica": replica, "UUID": self.uuid, "RunID": run});
        let mut variables: Variables = serde_json::from_value(given)?;
        variables.extend(item.settings.input_vars.clone().unwrap_or_default());
        let missing = if settings.default_missing_keys_with_zero { Missing::NoValue } else { Missing::Error };
        template.documents(&variables, missing, Dialect::Manifest)
    }

    /// The kinds that the server must have already, each with the line that needs it.
    pub(super) fn kinds_needed(&self) -> impl Iterator<Item = (&String, &String, &String)> {
        let items = || self.jobs.iter().flat_map(|job| &job.items);
        let defined: HashSet<_> =
            items().flat_map(|item| &item.defines).map(|(group, kind)| (group.as_str(), kind)).collect();
        let used = items().flat_map(|item| item.kinds.iter().map(move |(version, kind)| (&item.origin, version, kind)));
        used.filter(move |(_, version, kind)| {
            !defined.contains(&(version.split('/').next().unwrap_or_default(), *kind))
        })
    }

    fn at<T>(&self, part: &Spanned<T>) -> String {
        format!("{}:{}", self.path.display(), part.referenced.line())
    }

    fn heed(&self, lacks: impl Iterator<Item = Lack>) -> Result<()> {
        for lack in lacks {
            let what = format!("{}:{}: `{}`", self.path.display(), lack.line, lack.name());
            ensure!(!lack.changes_the_load, "{what} is not supported, and the load would not be the same without it");
            warn(format!("{what} is not supported, and is ignored"));
        }
        Ok(())
    }

    fn add_job(&mut self, job: Spanned<config::Job>) -> Result<()> {
        let (origin, mut settings) = (self.at(&job), job.value);
        self.heed(settings.lacks())?;
        if matches!(settings.job_type, JobType::Patch | JobType::Delete) {
            let most = if settings.job_type == JobType::Delete { 1 } else { u32::MAX };
            settings.job_iterations = settings.job_iterations.clamp(1, most);
        }
        if self.global.wait_when_finished {
            (settings.pod_wait, settings.wait_when_finished) = (false, false);
        }
        self.check_job(&settings).context(origin)?;

        let objects = std::mem::take(&mut settings.objects);
        let mut job = Job { churn: settings.churn(), settings, items: Vec::new() };
        for object in objects {
            let item = self.item(&job, object)?;
            job.items.push(item);
        }
        self.jobs.push(job);
        Ok(())
    }

    fn check_job(&self, job: &config::Job) -> Result<()> {
        const NAME: &str = "up to 63 lower-case letters, digits, hyphens and dots";
        ensure!(is_name(&job.name), "a job's `name` must be {NAME}, which {:?} is not", job.name);
        ensure!(self.jobs.iter().all(|other| other.settings.name != job.name), "two jobs are called {}", job.name);
        ensure!(job.job_iterations > 0, "`jobIterations` must be at least 1");
        ensure!(job.iterations_per_namespace > 0, "`iterationsPerNamespace` must be at least 1");
        ensure!((0.001..=1e9).contains(&job.qps()), "`qps` must be between 0.001 and 1e9");
        ensure!(!job.objects.is_empty(), "the job has no `objects`");
        let last = job.namespace_of(job.job_iterations - 1);
        let is_fit = job.namespace.is_empty() || (is_name(&last) && !last.contains('.'));
        ensure!(is_fit, "{last:?} is no name for a namespace");
        if let Some(churn) = job.churn() {
            ensure!(job.job_type == JobType::Create, "only a job that creates can churn");
            ensure!(churn.percent <= 100, "no more than 100 percent can churn");
            let is_possible = job.namespaced_iterations || churn.mode == ChurnMode::Objects;
            ensure!(is_possible, "to churn namespaces needs `namespacedIterations`");
        }
        Ok(())
    }

    fn item(&self, job: &Job, object: Spanned<config::Object>) -> Result<Item> {
        let (origin, settings, job_type) = (self.at(&object), object.value, job.settings.job_type);
        self.heed(settings.lacks())?;
        let needs = [
            (
                "objectTemplate",
                matches!(job_type, JobType::Create | JobType::Patch),
                settings.object_template.is_some(),
            ),
            ("patchType", job_type == JobType::Patch, settings.patch_type.is_some()),
            ("kind", job_type != JobType::Create, !settings.kind.is_empty()),
            ("labelSelector", job_type != JobType::Create, !settings.label_selector.is_empty()),
        ];
        if let Some((key, ..)) = needs.iter().find(|(_, is_needed, is_given)| *is_needed && !is_given) {
            bail!("{origin}: the object needs `{key}`");
        }
        if job_type == JobType::Create && settings.replicas == 0 {
            warn(format!("{origin}: the object has 0 `replicas`, so none is created"));
        }
        let load = |name: &Spanned<String>| {
            let libraries = self.global.function_templates.iter().map(|name| self.find(name));
            let libraries: Vec<_> = libraries.collect::<Result<_>>()?;
            self.find(&name.value).and_then(|path| Template::load(&path, &libraries)).with_context(|| self.at(name))
        };
        let mut item = Item {
            template: settings.object_template.as_ref().map(load).transpose()?,
            readiness: Readiness::asked_by(&settings.wait_options).with_context(|| origin.clone())?,
            kinds: (job_type != JobType::Create)
                .then(|| (settings.api_version.clone(), settings.kind.clone()))
                .into_iter()
                .collect(),
            defines: BTreeSet::new(),
            settings,
            origin,
        };
        self.rehearse(job, &mut item).with_context(|| item.origin.clone())?;
        ensure!(!item.kinds.is_empty() || item.settings.replicas == 0, "{}: the template is empty", item.origin);
        // An iteration's kinds are looked up before any of its objects is sent.
        let is_used =
            |(group, kind): &(String, String)| item.kinds.iter().any(|it| it.0.starts_with(group) && it.1 == *kind);
        let is_early = job.items.iter().chain([&item]).flat_map(|item| &item.defines).any(is_used);
        ensure!(!is_early, "{}: its kind must be defined by an earlier job, not by its own", item.origin);
        Ok(item)
    }

    /// Fills in an item's template, to find its faults and its kinds.
    fn rehearse(&self, job: &Job, item: &mut Item) -> Result<()> {
        let Some(file) = item.template.as_ref().map(|template| template.file.clone()) else { return Ok(()) };
        let (iterations, creates) = (job.settings.job_iterations, job.settings.job_type == JobType::Create);
        // Each iteration may define a kind of its own, which a later job uses.
        let is_rehearsed = |at: u32, last: u32, item: &Item| at < REHEARSALS || at == last || !item.defines.is_empty();
        for iteration in 0..iterations {
            for replica in item
                .replicas(job, iteration)
                .take_while(|_| is_rehearsed(iteration, iterations - 1, item))
                .collect::<Vec<_>>()
            {
                if !is_rehearsed(replica, item.settings.replicas, item) {
                    continue;
                }
                let objects = self.fill(job, item, iteration, replica, NO_RUN)?;
                ensure!(creates || objects.len() == 1, "{file} must hold one patch");
                for object in objects.iter().filter(|_| creates) {
                    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).map(str::to_owned);
                    let kind = text("/apiVersion").zip(text("/kind"));
                    item.kinds.insert(kind.with_context(|| format!("{file} must give `apiVersion` and `kind`"))?);
                    let name = text("/metadata/name").or(text("/metadata/generateName"));
                    ensure!(name.is_some(), "{file} must give `metadata.name`, as text");
                    item.defines.extend(text("/spec/group").zip(text("/spec/names/kind")));
                }
            }
        }
        Ok(())
    }

    /// kube-burner looks in the working folder. The configuration's own folder is tried first.
    fn find(&self, name: &str) -> Result<PathBuf> {
        ensure!(!name.contains("://"), "a template cannot be a URL: download it, and name the file");
        let beside = self.path.parent().unwrap_or(Path::new("")).join(name);
        Ok(if !beside.exists() && Path::new(name).exists() { name.into() } else { beside })
    }

    fn add_thresholds(&mut self) -> Result<()> {
        let names = |jobs: &[Job]| jobs.iter().map(|job| job.settings.name.clone()).collect::<Vec<_>>();
        let own = self.jobs.chunks(1).map(|job| (&job[0].settings.measurements, names(job)));
        let mut thresholds = Vec::new();
        for (measurements, phases) in own.chain([(&self.global.measurements, names(&self.jobs))]) {
            for measurement in measurements {
                let limits = limits(&measurement.value, &self.at(measurement))?;
                thresholds.extend(phases.iter().flat_map(|phase| {
                    limits.iter().map(|(figure, limit)| Threshold {
                        phase: phase.clone(),
                        figure: figure.clone(),
                        limit: *limit,
                        is_relative: false,
                        is_optional: true,
                    })
                }));
            }
        }
        self.thresholds = thresholds;
        Ok(())
    }
}

/// The figures that a measurement limits. Pods are always timed, and nothing else can be.
fn limits(Measurement { name, thresholds }: &Measurement, origin: &str) -> Result<Vec<(String, f64)>> {
    if name != "podLatency" {
        warn(format!("{origin}: the measurement {name} is not supported, and is ignored"));
        return Ok(Vec::new());
    }
    let mut limits = Vec::new();
    for config::Limit { condition_type, metric, threshold } in thresholds {
        let quantile = match metric.as_str() {
            "P50" | "P95" | "P99" | "Max" => metric.to_lowercase(),
            "Avg" => "mean".to_owned(),
            _ => bail!("{origin}: a threshold's `metric` is P50, P95, P99, Avg or Max, and not {metric:?}"),
        };
        match condition_type.as_str() {
            "Ready" => limits.push((format!("pod-ready.{quantile}"), threshold.0.as_secs_f64())),
            other => warn(format!("{origin}: only Ready is timed, so the threshold on {other} is ignored")),
        }
    }
    Ok(limits)
}

impl Item {
    /// The numbers of its replicas in one iteration.
    pub fn replicas(&self, job: &Job, iteration: u32) -> std::ops::RangeInclusive<u32> {
        let count = if job.settings.job_type == JobType::Create { self.settings.replicas } else { 1 };
        1..=if self.settings.run_once && iteration > 0 { 0 } else { count }
    }
}

fn is_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let has_plain_ends = text.starts_with(is_plain) && text.ends_with(is_plain);
    has_plain_ends && text.len() <= 63 && text.chars().all(|c| is_plain(c) || c == '-' || c == '.')
}
