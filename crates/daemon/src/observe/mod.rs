//! What a process tells its operators: logs, traces, and the metrics that no single part of it can give.

mod json;
mod logs;
mod queue_names;
mod release;
mod traces;

use std::fmt::Write;

use anyhow::Result;
use clap::{Args, ValueEnum};
pub use logs::{LogFlags, logs_are_json};
pub use release::Release;
use shoal_api::Directory;
use shoal_controllers::CONTROLLERS;
use shoal_runtime::{ControllerStatus, Health, metrics};
use shoal_worker::ControllerSet;
use tokio::sync::watch;

use self::traces::{TraceFlags, Traces};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A worker's flags for metrics and traces.
#[derive(Args)]
pub struct ObserveFlags {
    /// What the name label of the workqueue_* metrics calls each queue
    #[arg(long, value_enum, value_name = "NAMES", default_value_t = QueueNames::Controller)]
    workqueue_names: QueueNames,
    #[command(flatten)]
    traces: TraceFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum QueueNames {
    /// As its controller is called, such as endpointslice
    Controller,
    /// As kube-controller-manager calls it, such as endpoint_slice
    Stock,
}

impl ObserveFlags {
    /// Follows the flags, before any controller is set up. Returns the traces, if they are wanted.
    pub fn start(&self, directory: &Directory, name: &str) -> Result<Option<Traces>> {
        if self.workqueue_names == QueueNames::Stock {
            metrics::rename_queues(queue_names::STOCK);
        }
        self.traces.start(fleet(directory), name.into())
    }
}

/// Whether a character would end a line, drive a terminal or reorder the text around it.
fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn fleet(directory: &Directory) -> String {
    format!("{}/{}", directory.namespace(), directory.fleet())
}

/// Exports the series by which queries tell shoal's processes from others that have stock's metrics.
pub fn identify(directory: &Directory, name: &str, coordinates: bool, works: bool) {
    let role = match (coordinates, works) {
        (true, true) => "standalone",
        (true, false) => "coordinator",
        (false, _) => "worker",
    };
    metrics::gauges("shoal_build_info", "1, with what the process is.", &["fleet", "member", "role", "version"])
        .with_label_values(&[&fleet(directory), name, role, VERSION])
        .set(1);
}

/// Shows what each controller is doing, in `/readyz?verbose` and in stock's metric.
pub fn show_controllers(controllers: watch::Receiver<ControllerSet>, health: &Health) {
    let controllers = move || controllers.borrow().engine.controllers();
    let for_probe = controllers.clone();
    health.detail_with(move || describe(&for_probe()));

    let help = "[BETA] 1 while the controller runs for some shard on this worker.";
    metrics::sampled_gauges("running_managed_controllers", help, &["manager", "name"], move |gauges| {
        for ControllerStatus { name, serving, paused, .. } in controllers() {
            let alias = CONTROLLERS.iter().find(|it| it.name == name).and_then(|it| it.alias);
            let runs = !paused && !serving.is_empty();
            gauges.with_label_values(&["kube-controller-manager", alias.unwrap_or(name)]).set(u8::from(runs).into());
        }
    });
}

fn describe(controllers: &[ControllerStatus]) -> String {
    controllers.iter().fold(String::new(), |mut text, controller| {
        let state = match controller.serving.len() {
            _ if controller.paused => "paused".into(),
            0 => "idle".into(),
            1 => "serving 1 shard".into(),
            shards => format!("serving {shards} shards"),
        };
        // Writing to a `String` cannot fail.
        let _ = writeln!(text, "[+]{}-controller ok: {state}", controller.name);
        text
    })
}
