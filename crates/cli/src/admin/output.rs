//! Printing in the format that `-o` asks for. Text from the cluster never reaches a terminal as control codes.

use std::io::{ErrorKind, Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use comfy_table::{Table, presets};
use serde::Serialize;

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// The format of the output
    #[arg(long, short, value_enum, value_name = "FORMAT", default_value_t = Output::Table)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Output {
    Table,
    Wide,
    Json,
    Yaml,
}

/// Something that can be shown to people as well as to scripts.
pub trait Show: Serialize {
    fn show(&self, wide: bool) -> String;
}

/// A line of a table.
pub trait Row: Serialize {
    const COLUMNS: &[&str];
    /// How many of them are shown without `-o wide`.
    const NARROW: usize;

    fn cells(&self) -> Vec<String>;
}

impl<R: Row> Show for Vec<R> {
    fn show(&self, wide: bool) -> String {
        rows(self, wide)
    }
}

pub fn rows<R: Row>(rows: &[R], wide: bool) -> String {
    let width = if wide { R::COLUMNS.len() } else { R::NARROW };
    let header = R::COLUMNS.iter().map(|column| (*column).to_owned()).collect();
    table(std::iter::once(header).chain(rows.iter().map(R::cells)).map(|cells: Vec<_>| cells.into_iter().take(width)))
}

/// Aligned columns in kubectl's manner.
pub fn table(lines: impl IntoIterator<Item = impl IntoIterator<Item = String>>) -> String {
    let cell = |text: String| if text.is_empty() { "-".to_owned() } else { printable(&text) };
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .add_rows(lines.into_iter().map(|line| line.into_iter().map(cell).collect::<Vec<_>>()));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt()
}

/// `text` with its control characters spelled out.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

impl Format {
    pub fn is_for_people(self) -> bool {
        matches!(self.output, Output::Table | Output::Wide)
    }

    pub fn print(self, value: &impl Show) -> Result<()> {
        let text = match self.output {
            Output::Table | Output::Wide => value.show(self.output == Output::Wide),
            Output::Json => serde_json::to_string_pretty(value)?,
            Output::Yaml => serde_saphyr::to_string(value)?,
        };
        match writeln!(std::io::stdout(), "{}", text.trim_end()) {
            // The reader, such as `head`, has had enough.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            other => Ok(other?),
        }
    }
}

#[test]
fn tables_are_aligned_and_hold_no_control_codes() {
    let lines = [["NAME", "ROLES"], ["a\u{1b}[2J\n", ""]].map(|line| line.map(String::from));
    assert_eq!(table(lines), "NAME           ROLES\na\\u{1b}[2J\\n   -");
}
