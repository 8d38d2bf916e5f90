//! What struck, and what the checker found.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use super::checker::{Findings, Harmless};
use super::faults::Fault;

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
    /// From its start until every worker served again.
    longest_seconds: f64,
}

impl Report {
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    pub fn count(&mut self, fault: Fault, time: Duration) {
        let strikes = self.faults.entry(fault).or_default();
        strikes.count += 1;
        strikes.longest_seconds = strikes.longest_seconds.max(time.as_secs_f64());
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new();
        table.load_style(presets::ASCII_MARKDOWN).set_header(["Fault", "Times", "Longest (s)"]);
        for (fault, Strikes { count, longest_seconds }) in &self.faults {
            table.add_row([fault.to_string(), count.to_string(), format!("{longest_seconds:.1}")]);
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
