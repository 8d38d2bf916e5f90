//! The longest waits, side by side.

use std::collections::BTreeSet;
use std::fmt;

use clap::ValueEnum;
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use super::Event;
use super::probes::Wait;
use crate::workload::Workload;

#[derive(Serialize)]
pub struct Report {
    pub workload: Workload,
    pub workers: u16,
    pub shoal: Vec<Trial>,
    pub stock: Vec<Trial>,
}

/// One event, once.
#[derive(Serialize)]
pub struct Trial {
    event: Event,
    /// The namespaces that changed hands.
    affected: Waits,
    /// The rest, among them those that the heirs had already.
    others: Waits,
}

#[derive(Serialize)]
struct Waits {
    namespaces: usize,
    probes: usize,
    longest_seconds: Option<f64>,
}

impl Trial {
    pub fn new(event: Event, waits: &[Wait], is_affected: impl Fn(&str) -> bool) -> Self {
        let summarize = |waits: Vec<&Wait>| Waits {
            namespaces: waits.iter().map(|wait| &wait.namespace).collect::<BTreeSet<_>>().len(),
            probes: waits.len(),
            longest_seconds: waits.iter().map(|wait| wait.time.as_secs_f64()).reduce(f64::max),
        };
        let (affected, others) = waits.iter().partition(|wait| is_affected(&wait.namespace));
        Self { event, affected: summarize(affected), others: summarize(others) }
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [affected, others] = [&self.affected, &self.others].map(|waits| show(waits.longest_seconds));
        write!(f, "{}: affected {affected}, others {others}", self.event.label())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { workload: Workload { nodes, pods, namespaces, .. }, workers, .. } = self;
        writeln!(f, "{nodes} simulated nodes; {pods} pods in {namespaces} namespaces; {workers} workers")?;
        writeln!(f, "The longest that a deleted pod waited for its replacement, in seconds, over all repeats:\n")?;
        let mut table = Table::new();
        let header = ["Event", "shoal, affected", "shoal, others", "stock", "affected / stock"];
        table.load_style(presets::ASCII_MARKDOWN).set_header(header);
        for &event in Event::value_variants() {
            let longest = |trials: &[Trial], waits: fn(&Trial) -> &Waits| {
                let repeats = trials.iter().filter(|trial| trial.event == event);
                repeats.filter_map(|trial| waits(trial).longest_seconds).reduce(f64::max)
            };
            let (affected, others) = (longest(&self.shoal, |t| &t.affected), longest(&self.shoal, |t| &t.others));
            let stock = longest(&self.stock, |t| &t.affected).or(longest(&self.stock, |t| &t.others));
            let figures = [affected, others, stock, affected.zip(stock).map(|(shoal, stock)| shoal / stock)];
            if figures.iter().any(Option::is_some) {
                table.add_row([event.label().to_owned()].into_iter().chain(figures.map(show)));
            }
        }
        table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        writeln!(f, "{table}")
    }
}

fn show(figure: Option<f64>) -> String {
    figure.map_or("-".into(), |figure| format!("{figure:.2}"))
}
