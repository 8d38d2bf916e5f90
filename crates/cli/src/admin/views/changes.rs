//! What the commands that change something print when they are done.

use serde::Serialize;
use shoal_api::v1;

use crate::admin::{
    output::{Column, Row, Show, rows},
    printable,
};

#[derive(Serialize)]
pub struct Outcome {
    message: String,
    /// After a handback, who has the Lease now.
    #[serde(skip_serializing_if = "Option::is_none")]
    holder: Option<String>,
}

impl Outcome {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), holder: None }
    }

    pub fn with_holder(self, lease: &str, holder: String) -> Self {
        Self { message: format!("{}, and {holder} has Lease {lease}", self.message), holder: Some(holder) }
    }
}

impl Show for Outcome {
    fn show(&self, _wide: bool) -> String {
        printable(&self.message)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RebalanceView {
    dry_run: bool,
    moves: Vec<MoveView>,
    workers: Vec<v1::LoadChange>,
}

#[derive(Serialize)]
struct MoveView {
    shard: String,
    from: String,
    to: String,
    load: u64,
    namespaces: Vec<String>,
}

impl RebalanceView {
    pub fn new(v1::Rebalancing { moves, workers }: v1::Rebalancing, dry_run: bool) -> Self {
        let a_move = |v1::ShardStatus { shard, worker, moving_to, load, namespaces, .. }| MoveView {
            shard,
            from: worker,
            to: moving_to,
            load,
            namespaces,
        };
        Self { dry_run, moves: moves.into_iter().map(a_move).collect(), workers }
    }
}

impl Show for RebalanceView {
    fn show(&self, wide: bool) -> String {
        let moves = if self.moves.is_empty() { "No move would help.".to_owned() } else { rows(&self.moves, wide) };
        let note = if self.dry_run && !self.moves.is_empty() { "\n\nThis was a dry run." } else { "" };
        format!("{moves}\n\n{}{note}", rows(&self.workers, wide))
    }
}

impl Row for MoveView {
    const COLUMNS: &[Column<Self>] = &[
        ("SHARD", |it| it.shard.clone()),
        ("FROM", |it| it.from.clone()),
        ("TO", |it| it.to.clone()),
        ("LOAD", |it| it.load.to_string()),
        ("NAMESPACES", |it| it.namespaces.join(",")),
    ];
}

impl Row for v1::LoadChange {
    const COLUMNS: &[Column<Self>] = &[
        ("WORKER", |it| it.name.clone()),
        ("LOAD-BEFORE", |it| it.before.to_string()),
        ("LOAD-AFTER", |it| it.after.to_string()),
    ];
}
