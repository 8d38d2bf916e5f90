//! What struck, and what the checker found.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use super::checker::{Findings, Harmless};
use super::faults::Fault;
use super::schedule::Round;

#[derive(Default, Serialize)]
pub struct Report {
    seed: u64,
    pub seconds: u64,
    faults: BTreeMap<Fault, Strikes>,
    pub churn: BTreeMap<&'static str, u32>,
    #[serde(flatten)]
    pub findings: Findings,
}

#[derive(Default, Serialize)]
struct Strikes {
    count: u32,
    /// How many of those times another fault struck too.
    overlapped: u32,
    /// From the start of a round with it until every worker served again.
    longest_seconds: f64,
}

impl Report {
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    pub fn count(&mut self, Round { first, second }: Round, time: Duration) {
        for fault in [first].into_iter().chain(second.map(|(fault, _)| fault)) {
            let strikes = self.faults.entry(fault).or_default();
            strikes.count += 1;
            strikes.overlapped += u32::from(second.is_some());
            strikes.longest_seconds = strikes.longest_seconds.max(time.as_secs_f64());
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new();
        table.load_style(presets::ASCII_MARKDOWN).set_header(["Fault", "Times", "With another", "Longest (s)"]);
        for (fault, Strikes { count, overlapped, longest_seconds }) in &self.faults {
            table.add_row([
                fault.to_string(),
                count.to_string(),
                overlapped.to_string(),
                format!("{longest_seconds:.1}"),
            ]);
        }
        table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        writeln!(f, "Seed {}, {} s\n\n{table}\n", self.seed, self.seconds)?;

        let churn: Vec<_> = self.churn.iter().map(|(change, count)| format!("{change} {count}")).collect();
        writeln!(f, "Churn: {}", churn.join(", "))?;
        let Findings { writes, creates, deletes, harmless, violations } = &self.findings;
        writeln!(f, "The fleet sent {writes} writes; {creates} creates and {deletes} deletes were traced to the plan")?;
        let Harmless { fenced, conflicts, late_events, late_updates } = harmless;
        write!(f, "Harmless: {fenced} fenced, {conflicts} in conflict; ")?;
        writeln!(f, "under an epoch that had ended, {late_events} Events and {late_updates} updates")?;
        writeln!(f, "Violations: {}", violations.len())?;
        violations.iter().try_for_each(|violation| writeln!(f, "- {violation}"))
    }
}
