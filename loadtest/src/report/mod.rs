//! The results of `run` and `compare`: a table, JSON, and a page with plots.

mod figures;
mod html;
mod plots;
mod summary;
mod threshold;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::figures::MEBIBYTE;
use self::summary::Summary;
pub use self::threshold::{Threshold, Unmet};
use crate::measure::Measurement;
use crate::output;
use crate::workload::Workload;

const SHOAL: &str = "shoal";
const STOCK: &str = "stock";

#[derive(Serialize, Deserialize)]
pub struct Report {
    title: String,
    workload: Workload,
    pub runs: Vec<Run>,
    /// Why the last run lacks phases, if it does.
    pub cut_short: Option<String>,
    #[serde(skip)]
    pub thresholds: Vec<Threshold>,
}

/// All the phases under one manager, on one cluster.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub manager: String,
    pub phases: Vec<Phase>,
}

#[derive(Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    #[serde(flatten)]
    pub measurement: Measurement,
}

impl Report {
    pub fn new(title: String, workload: Workload) -> Self {
        Self { title, workload, runs: Vec::new(), cut_short: None, thresholds: Vec::new() }
    }

    /// Each run's measurement of one phase under one manager.
    fn measurements(&self, manager: &str, phase: &str) -> impl Iterator<Item = &Measurement> {
        let runs = self.runs.iter().filter(move |run| run.manager == manager);
        runs.flat_map(|run| &run.phases).filter(move |it| it.name == phase).map(|it| &it.measurement)
    }

    fn first_run(&self, manager: &str) -> Option<BTreeMap<&str, &Measurement>> {
        let run = self.runs.iter().find(|run| run.manager == manager)?;
        Some(run.phases.iter().map(|phase| (phase.name.as_str(), &phase.measurement)).collect())
    }

    /// Where the figures come from.
    fn setting(&self) -> String {
        match self.runs.iter().any(|run| run.phases.iter().any(|phase| phase.measurement.api_server.is_some())) {
            true => format!("{} simulated nodes, with every process on one machine", self.workload.nodes),
            false => "A real cluster, of which only times are known".to_owned(),
        }
    }
}

#[derive(clap::Args)]
pub struct Outputs {
    /// Also write the results to this file, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also write them to this file, as a page with plots that needs no other
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write each plot into this folder, as SVG
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
    /// Exit with 3 if a median is higher, as in roll:wall=60; may be repeated
    #[arg(long, value_name = "PHASE:FIGURE=LIMIT", value_parser = Threshold::absolute)]
    at_most: Vec<Threshold>,
    /// The same for shoal's median divided by stock's, as in create:cpu=0.2
    #[arg(long, value_name = "PHASE:FIGURE=LIMIT", value_parser = Threshold::relative)]
    ratio_at_most: Vec<Threshold>,
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    report: &'a Report,
    summary: &'a Summary,
    unmet: &'a [String],
    /// The first run of each, by phase.
    stock: Option<BTreeMap<&'a str, &'a Measurement>>,
    shoal: Option<BTreeMap<&'a str, &'a Measurement>>,
}

impl Outputs {
    pub fn check(&self) -> Result<()> {
        if let Some(folder) = &self.plots {
            std::fs::create_dir_all(folder).with_context(|| format!("cannot write into {}", folder.display()))?;
        }
        [&self.json, &self.html].into_iter().try_for_each(|path| output::check(path.as_deref()))
    }

    /// Prints and writes the report, and fails if it misses a threshold.
    pub fn publish(&self, report: Report) -> Result<()> {
        let summary = Summary::of(&report);
        let thresholds = report.thresholds.iter().chain(&self.at_most).chain(&self.ratio_at_most);
        let unmet: Vec<_> = thresholds.filter_map(|threshold| threshold.miss(&summary)).collect();
        if !summary.phases.is_empty() {
            let text = output::printable(&format!("{}\n{}\n{summary}", report.title, report.setting()));
            // The files matter more than a pipe that has closed.
            std::io::stdout().write_all(text.as_bytes()).ok();
        }
        let (stock, shoal) = (report.first_run(STOCK), report.first_run(SHOAL));
        output::write(self.json.as_deref(), &Json { report: &report, summary: &summary, unmet: &unmet, stock, shoal })?;
        if let Some(path) = &self.html {
            output::write_text(path, &html::page(&report, &summary, &unmet)?)?;
        }
        if let Some(folder) = &self.plots {
            for phase in &summary.phases {
                for plot in plots::of(&report, &summary, phase)? {
                    let name = format!("{}-{}.svg", phase.name.replace('/', "-"), plot.name);
                    output::write_text(&folder.join(name), &plot.svg)?;
                }
            }
        }
        ensure!(unmet.is_empty(), Unmet(unmet));
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct MergeOptions {
    /// What --json wrote, for runs of one size
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    outputs: Outputs,
}

pub fn merge(MergeOptions { files, outputs }: &MergeOptions) -> Result<()> {
    let mut merged: Option<Report> = None;
    for path in files {
        let read = || anyhow::Ok(serde_json::from_slice::<Report>(&std::fs::read(path)?)?);
        let report = read().with_context(|| format!("cannot read the results in {}", path.display()))?;
        match &mut merged {
            Some(merged) => {
                ensure!(merged.workload == report.workload, "{} is of a run of another size", path.display());
                merged.runs.extend(report.runs);
                merged.cut_short = merged.cut_short.take().or(report.cut_short);
            }
            None => merged = Some(report),
        }
    }
    outputs.check()?;
    merged.map_or(Ok(()), |report| outputs.publish(report))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// One phase, with a run for each list of its processes' CPU times.
    pub fn report(phase: &str, runs: &[(&str, &[f64])]) -> Report {
        let run = |(manager, cpu): &(&str, &[f64])| {
            let cost = |(at, cpu)| (format!("p{at}"), json!({"cpu_seconds": cpu, "peak_memory_bytes": 1 << 20}));
            let costs: serde_json::Value = cpu.iter().enumerate().map(cost).collect();
            let timeline =
                [0, 1].map(|at| json!({"seconds": at, "ready_pods": at, "cpu_seconds": at, "memory_bytes": 1}));
            let phase = json!({"name": phase, "wall_seconds": 1, "manager": costs, "timeline": timeline});
            json!({"manager": manager, "phases": [phase]})
        };
        let workload = json!({"nodes": 1, "pods": 1, "replicas": 1, "namespaces": 1});
        let runs: Vec<_> = runs.iter().map(run).collect();
        serde_json::from_value(json!({"title": phase, "workload": workload, "runs": runs})).unwrap()
    }
}
