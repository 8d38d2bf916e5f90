//! Each figure's median and spread over the runs of each manager, and shoal's ratio to stock.

use std::collections::BTreeMap;
use std::fmt;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use super::{Report, SHOAL, STOCK, figures};

#[derive(Serialize)]
pub struct Summary {
    pub managers: Vec<String>,
    pub phases: Vec<PhaseSummary>,
}

#[derive(Serialize)]
pub struct PhaseSummary {
    pub name: String,
    pub figures: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub key: String,
    pub label: String,
    #[serde(skip)]
    decimals: usize,
    pub managers: BTreeMap<String, Spread>,
    /// Of the medians: shoal's over stock's.
    pub ratio: Option<f64>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub runs: usize,
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let (runs, least, most) = (values.len(), *values.first()?, *values.last()?);
        Some(Self { runs, median: f64::midpoint(values[(runs - 1) / 2], values[runs / 2]), least, most })
    }
}

impl Summary {
    pub fn of(report: &Report) -> Self {
        let mut managers = distinct(report.runs.iter().map(|run| &run.manager));
        managers.sort_by_key(|manager| (manager == SHOAL, manager == STOCK));
        let phases = distinct(report.runs.iter().flat_map(|run| &run.phases).map(|phase| &phase.name));
        let phases = phases.into_iter().map(|name| PhaseSummary { figures: rows(report, &managers, &name), name });
        Self { phases: phases.collect(), managers }
    }

    pub fn header(&self, phase: &PhaseSummary) -> Vec<String> {
        let ratio = self.compares().then(|| format!("{SHOAL} / {STOCK}"));
        std::iter::once(phase.name.clone()).chain(self.managers.iter().cloned()).chain(ratio).collect()
    }

    pub fn cells(&self, Row { label, decimals, managers, ratio, .. }: &Row) -> Vec<String> {
        let show = |manager| match managers.get(manager) {
            None => "-".to_owned(),
            Some(Spread { median, least, most, .. }) if least < most => {
                format!("{median:.decimals$} ({least:.decimals$} to {most:.decimals$})")
            }
            Some(Spread { median, .. }) => format!("{median:.decimals$}"),
        };
        let ratio = self.compares().then(|| ratio.map_or("-".to_owned(), |ratio| format!("{ratio:.2}")));
        std::iter::once(label.clone()).chain(self.managers.iter().map(show)).chain(ratio).collect()
    }

    fn compares(&self) -> bool {
        [STOCK, SHOAL].iter().all(|wanted| self.managers.iter().any(|manager| manager == wanted))
    }
}

fn rows(report: &Report, managers: &[String], phase: &str) -> Vec<Row> {
    let figures_of = |manager: &String| report.measurements(manager, phase).map(figures::of).collect::<Vec<_>>();
    let runs: Vec<_> = managers.iter().map(|manager| (manager, figures_of(manager))).collect();
    let every = runs.iter().flat_map(|(_, runs)| runs).flatten();
    let known: BTreeMap<_, _> = every.map(|figure| ((figures::rank(&figure.key), &figure.key), figure)).collect();
    let row = |figure: &figures::Figure| {
        // A write that a run never sent is not in its tally.
        let absent = figure.key.starts_with("writes.").then_some(0.0);
        let value =
            |run: &Vec<figures::Figure>| run.iter().find(|it| it.key == figure.key).map(|it| it.value).or(absent);
        let spread = |(manager, runs): &(&String, Vec<_>)| {
            Some((manager.to_string(), Spread::of(runs.iter().filter_map(value).collect())?))
        };
        let managers: BTreeMap<_, _> = runs.iter().filter_map(spread).collect();
        let both = managers.get(SHOAL).zip(managers.get(STOCK).filter(|stock| stock.median > 0.0));
        let ratio = both.map(|(shoal, stock)| shoal.median / stock.median);
        Row { key: figure.key.clone(), label: figure.label.clone(), decimals: figure.decimals, managers, ratio }
    };
    known.into_values().map(row).collect()
}

fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    names.filter(|name| seen.insert(*name)).cloned().collect()
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for phase in &self.phases {
            let mut table = Table::new();
            table.load_style(presets::ASCII_MARKDOWN).set_header(self.header(phase));
            // The page and the JSON have these too.
            let is_detail = |row: &&Row| [".mean", ".p95", ".max"].iter().any(|detail| row.key.ends_with(detail));
            table.add_rows(phase.figures.iter().filter(|row| !is_detail(row)).map(|row| self.cells(row)));
            table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
            writeln!(f, "\n{table}")?;
        }
        Ok(())
    }
}

#[test]
fn a_fleet_is_summed_and_its_median_set_against_stocks() {
    let runs: [(_, &[f64]); 4] = [(SHOAL, &[1.5, 0.5]), (STOCK, &[8.0]), (SHOAL, &[1.0, 0.5]), (SHOAL, &[9.0, 0.5])];
    let text = Summary::of(&super::tests::report("create", &runs)).to_string().replace(' ', "");
    for row in ["|create|stock|shoal|", "|CPU,manager(s)|8.00|2.00(1.50to9.50)|0.25|", "|itslargestprocess|1|1|1.00|"] {
        assert!(text.contains(row), "{row} is not in\n{text}");
    }
}
