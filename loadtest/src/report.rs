//! The results, side by side.

use std::collections::BTreeSet;
use std::fmt;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use crate::measure::{Cost, Measurement};
use crate::workload::{Phase, Workload};

const MEBIBYTE: f64 = (1 << 20) as f64;

/// A manager that was not run is absent.
#[derive(Serialize)]
pub struct Report {
    pub workload: Workload,
    pub stock: Option<Run>,
    pub shoal: Option<Run>,
}

/// All the phases under one manager.
#[derive(Serialize)]
pub struct Run {
    pub create: Measurement,
    pub roll: Measurement,
}

impl Run {
    fn phase(&self, phase: Phase) -> &Measurement {
        match phase {
            Phase::Create => &self.create,
            Phase::Roll => &self.roll,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Workload { nodes, pods, namespaces, .. } = self.workload;
        let apps = self.workload.apps().len();
        writeln!(
            f,
            "{nodes} simulated nodes; {pods} pods in {apps} Deployments and Services; {namespaces} namespaces"
        )?;
        for phase in [Phase::Create, Phase::Roll] {
            let sides = [&self.stock, &self.shoal].map(|run| Some(run.as_ref()?.phase(phase)));
            writeln!(f, "\n{}", table(phase, sides))?;
        }
        Ok(())
    }
}

fn table(phase: Phase, sides: [Option<&Measurement>; 2]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header([phase.name(), "stock", "shoal", "shoal / stock"]);
    let mut add = |label: &str, decimals, figure: &dyn Fn(&Measurement) -> f64| {
        table.add_row(row(label, decimals, sides.map(|side| side.map(figure))));
    };
    let memory = |cost: &Cost| cost.peak_memory_bytes as f64 / MEBIBYTE;

    add("Wall time (s)", 1, &|m| m.wall_seconds);
    add("CPU, manager (s)", 2, &|m| m.manager.values().map(|cost| cost.cpu_seconds).sum());
    add("CPU, API server (s)", 2, &|m| m.api_server.cpu_seconds);
    add("CPU, etcd (s)", 2, &|m| m.etcd.cpu_seconds);
    add("Peak memory, manager (MiB)", 0, &|m| m.manager.values().map(memory).sum());
    add("  its largest process", 0, &|m| m.manager.values().map(memory).fold(0.0, f64::max));
    add("Peak memory, API server (MiB)", 0, &|m| memory(&m.api_server));
    add("Peak memory, etcd (MiB)", 0, &|m| memory(&m.etcd));
    add("Conflicts", 0, &|m| m.writes.values().map(|writes| f64::from(writes.conflicts)).sum());
    add("Writes", 0, &|m| m.writes.values().map(|writes| f64::from(writes.sent)).sum());

    let kinds = sides.iter().flatten().flat_map(|side| side.writes.keys());
    let by_resource: BTreeSet<_> = kinds.map(|kind| (kind.rsplit(' ').next(), kind)).collect();
    for (_, kind) in by_resource {
        add(&format!("  {kind}"), 0, &|m| m.writes.get(kind).map_or(0.0, |writes| writes.sent.into()));
    }
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}

fn row(label: &str, decimals: usize, [stock, shoal]: [Option<f64>; 2]) -> [String; 4] {
    let show = |figure: Option<f64>, decimals| figure.map_or("-".into(), |figure| format!("{figure:.decimals$}"));
    let ratio = stock.zip(shoal).filter(|(stock, _)| *stock > 0.0).map(|(stock, shoal)| shoal / stock);
    [label.to_owned(), show(stock, decimals), show(shoal, decimals), show(ratio, 2)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::Writes;

    #[test]
    fn a_fleet_is_summed_and_set_against_stock() {
        let side = |cpu: &[f64], kind: &str| {
            let cost = |(index, &cpu_seconds)| (format!("{index}"), Cost { cpu_seconds, peak_memory_bytes: 1 << 20 });
            let writes = [(kind.to_owned(), Writes { sent: 4, conflicts: 0 })].into();
            Measurement { manager: cpu.iter().enumerate().map(cost).collect(), writes, ..Measurement::default() }
        };
        let (stock, shoal) = (side(&[8.0], "update pods"), side(&[1.5, 0.5], "patch pods"));
        let text = table(Phase::Create, [Some(&stock), Some(&shoal)]).to_string().replace(' ', "");
        for row in ["|CPU,manager(s)|8.00|2.00|0.25|", "|itslargestprocess|1|1|1.00|", "|patchpods|0|4|-|"] {
            assert!(text.contains(row), "{row} is not in\n{text}");
        }
    }
}
