//! The results, beside their targets.

use comfy_table::{Table, presets};
use serde::Serialize;

use super::flood::Flood;
use super::skew::Skew;
use super::uneven::{Scale, Steady, Uneven};

/// A workload that was not run is absent.
#[derive(Default, Serialize)]
pub struct Report {
    pub skew: Option<Skew>,
    pub uneven: Option<Uneven>,
    pub scale: Vec<Scale>,
    pub steady: Option<Steady>,
    pub flood: Option<Flood>,
}

impl Report {
    pub fn table(&self) -> Table {
        let mut table = Table::new();
        table.load_style(presets::ASCII_MARKDOWN).set_header(["Workload", "Figure", "Result", "Target"]);
        let mut add = |case: String, rows: &[(&str, String, &str)]| {
            for (index, (figure, result, target)) in rows.iter().enumerate() {
                table.add_row([if index == 0 { case.as_str() } else { "" }, figure, result, target]);
            }
        };
        let show = |figure: f64| format!("{figure:.2}");

        if let Some(Skew { pods, pods_in_one_namespace, unsplit, split }) = &self.skew {
            let rows = [
                ("Most workload reconciles / mean, unsplit", show(unsplit.imbalance()), ""),
                ("Most workload reconciles / mean, split", show(split.imbalance()), "at most 1.3"),
                ("Most CPU, unsplit (s)", show(unsplit.peak_cpu()), ""),
                ("Most CPU, split (s)", show(split.peak_cpu()), ""),
                ("Most CPU, split / unsplit", show(split.peak_cpu() / unsplit.peak_cpu()), "at most 0.6"),
            ];
            add(format!("skew: {pods_in_one_namespace} of {pods} pods"), &rows);
        }
        if let Some(Uneven { namespaces, pods, workers }) = &self.uneven {
            let heaviest = |fewest_shards| {
                let burdens = workers.values().filter(|burden| burden.shards >= fewest_shards);
                show(burdens.map(|burden| burden.of_mean).fold(0.0, f64::max))
            };
            let rows = [
                ("Heaviest load / mean", heaviest(1), ""),
                ("The same, of workers with several shards", heaviest(2), "at most 1.15"),
            ];
            add(format!("uneven: {pods} pods in {namespaces} namespaces"), &rows);
        }
        for Scale { workers, newcomer_shards, newcomer_of_mean, other_moves, writes } in &self.scale {
            let rows = [
                ("Newcomer's load / mean", show(*newcomer_of_mean), "0.85 to 1.15"),
                ("Newcomer's shards", newcomer_shards.to_string(), ""),
                ("Other moves", other_moves.to_string(), "0"),
                ("Objects written", writes.len().to_string(), "0"),
            ];
            add(format!("scale: {workers} to {} and back", workers + 1), &rows);
        }
        if let Some(Steady { seconds, moves, .. }) = &self.steady {
            add(format!("steady: {seconds} s"), &[("Moves", moves.to_string(), "0")]);
        }
        if let Some(Flood { pods, seconds, replacement, deletion }) = &self.flood {
            let rows = [
                ("Quiet pods deleted", replacement.count.to_string(), ""),
                ("Replaced after, median (s)", show(replacement.median_seconds), ""),
                ("Replaced after, p99 (s)", show(replacement.p99_seconds), "at most 1"),
                ("The DELETE alone, p99 (s)", show(deletion.p99_seconds), ""),
            ];
            add(format!("flood: {pods} pods in {seconds:.0} s"), &rows);
        }
        table
    }
}
