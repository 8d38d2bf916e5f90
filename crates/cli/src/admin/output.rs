//! Printing in the format that `-o` asks for. Text from the cluster never reaches a terminal as control codes.
//!
//! Views are always rendered in colour, and lose it on their way to anything but a terminal.

use std::{
    fmt::Write as _,
    io::{ErrorKind, Write},
    time::Duration,
};

use anstream::{AutoStream, ColorChoice, adapter::strip_str};
use anstyle::{AnsiColor, Style};
use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;

const GAP: usize = 3;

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

    /// What `--watch` adds once `before` has been shown, if people would see a difference.
    fn show_since(&self, before: &Self, wide: bool) -> Option<String> {
        let now = self.show(wide);
        (now != before.show(wide)).then(|| format!("\n{now}"))
    }
}

/// A column's heading, and how a row fills it.
pub type Column<R> = (&'static str, fn(&R) -> String);

/// A line of a table.
pub trait Row: Serialize + Sized + 'static {
    const COLUMNS: &[Column<Self>];
    /// How many of them are shown without `-o wide`.
    const NARROW: usize = Self::COLUMNS.len();
}

/// The first cell names a row, and the second is its state.
impl<R: Row> Show for Vec<R> {
    fn show(&self, wide: bool) -> String {
        rows(self, wide)
    }

    fn show_since(&self, before: &Self, wide: bool) -> Option<String> {
        let [now, before] = [self, before].map(|rows| rows.iter().map(|row| visible(row, wide)).collect::<Vec<_>>());
        let gone = before.iter().filter(|old| now.iter().all(|row| row[0] != old[0]));
        let gone = gone.map(|old| vec![old[0].clone(), "Gone".to_owned()]);
        let news: Vec<_> = now.iter().filter(|row| !before.contains(row)).cloned().chain(gone).collect();
        // The earlier rows take part in the layout, so that the columns stay under their headings.
        let table = headed(&headings::<R>(wide), before.iter().chain(&news).cloned());
        (!news.is_empty()).then(|| table.lines().skip(1 + before.len()).collect::<Vec<_>>().join("\n"))
    }
}

fn columns<R: Row>(wide: bool) -> &'static [Column<R>] {
    if wide { R::COLUMNS } else { &R::COLUMNS[..R::NARROW] }
}

fn headings<R: Row>(wide: bool) -> Vec<&'static str> {
    columns::<R>(wide).iter().map(|(heading, _)| *heading).collect()
}

fn visible<R: Row>(row: &R, wide: bool) -> Vec<String> {
    columns(wide).iter().map(|(_, cell)| cell(row)).collect()
}

pub fn rows<R: Row>(rows: &[R], wide: bool) -> String {
    headed(&headings::<R>(wide), rows.iter().map(|row| visible(row, wide)))
}

/// A table with headings, whose states are in colour.
pub fn headed(columns: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let headings = columns.iter().map(|column| Cell::new(column, Style::new().bold())).collect();
    let cell = |(text, column): (String, &&str)| match *column {
        "STATE" | "RESULT" | "OUTCOME" => Cell::new(&text, style_of(&text)),
        _ => text.into(),
    };
    let rows = rows.into_iter().map(|row| row.into_iter().zip(columns).map(cell).collect::<Vec<_>>());
    table(std::iter::once(headings).chain(rows))
}

/// Green for what is well, red for what needs somebody, and yellow for what should pass by itself or was asked for.
pub fn style_of(state: &str) -> Style {
    match state {
        "" | "Unassigned" | "Idle" | "Scheduled" | "Queued" | "Running" | "Note" => Style::new(),
        "Active" | "Serving" | "OK" | "done" | "settled" => AnsiColor::Green.on_default(),
        "Unreachable" | "Paused" | "Stalled" | "Waiting" | "Fault" | "failed" | "no workers" => {
            AnsiColor::Red.on_default()
        }
        _ => AnsiColor::Yellow.on_default(),
    }
}

pub struct Cell {
    text: String,
    style: Style,
}

impl Cell {
    pub fn new(text: &str, style: Style) -> Self {
        Self { text: if text.is_empty() { "-".to_owned() } else { printable(text) }, style }
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self::new(&text, Style::new())
    }
}

/// Aligned columns in kubectl's manner.
pub fn table(lines: impl IntoIterator<Item = impl IntoIterator<Item = impl Into<Cell>>>) -> String {
    let lines: Vec<Vec<Cell>> = lines.into_iter().map(|line| line.into_iter().map(Into::into).collect()).collect();
    let length = |cell: &Cell| cell.text.chars().count();
    let widest = |column| lines.iter().filter_map(|line| line.get(column)).map(length).max().unwrap_or(0);
    let widths: Vec<usize> = (0..lines.iter().map(Vec::len).max().unwrap_or(0)).map(widest).collect();
    let render = |line: &Vec<Cell>| {
        let cells = line.iter().zip(&widths).map(|(cell @ Cell { text, style }, width)| {
            format!("{style}{text}{style:#}{}", " ".repeat(width + GAP - length(cell)))
        });
        cells.collect::<String>().trim_end().to_owned()
    };
    lines.iter().map(render).collect::<Vec<_>>().join("\n")
}

/// Control codes, and the characters that break a line or reorder the text around them.
fn acts_on_a_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with all that could act on a terminal spelled out.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if acts_on_a_terminal(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Escapes what a serialiser has left bare. In JSON that is always within a string, so the meaning stays.
fn escaped(document: &str) -> String {
    document.chars().fold(String::new(), |mut text, c| {
        match acts_on_a_terminal(c) && c != '\n' {
            true => _ = write!(text, "\\u{:04x}", u32::from(c)),
            false => text.push(c),
        }
        text
    })
}

/// `1 worker`, `2 workers`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A length of time in its two largest units.
pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// `text`, less its colours unless standard output is a terminal and `NO_COLOR` is not set.
pub fn fit_for_stdout(text: String) -> String {
    if AutoStream::choice(&std::io::stdout()) == ColorChoice::Never { strip_str(&text).to_string() } else { text }
}

/// Prints a line, and returns whether anybody still reads. A reader such as `head` leaves when it has had enough.
pub fn emit(text: &str) -> Result<bool> {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}

pub fn yaml(value: &impl Serialize) -> Result<String> {
    Ok(escaped(&serde_saphyr::to_string(value)?))
}

impl Format {
    pub fn is_for_people(self) -> bool {
        matches!(self.output, Output::Table | Output::Wide)
    }

    pub fn is_wide(self) -> bool {
        self.output == Output::Wide
    }

    pub fn print(self, value: &impl Show) -> Result<()> {
        emit(&self.render(value)?).map(drop)
    }

    pub fn render(self, value: &impl Show) -> Result<String> {
        Ok(match self.output {
            Output::Table | Output::Wide => fit_for_stdout(value.show(self.is_wide())),
            Output::Json => escaped(&serde_json::to_string_pretty(value)?),
            Output::Yaml => yaml(value)?,
        })
    }

    /// What to print after `before`, if anything has changed. Scripts get the whole document again.
    pub fn render_since<S: Show>(self, value: &S, before: &S) -> Result<Option<String>> {
        if self.is_for_people() {
            return Ok(value.show_since(before, self.is_wide()).map(fit_for_stdout));
        }
        let (now, separator) = (self.render(value)?, if self.output == Output::Yaml { "---\n" } else { "" });
        Ok((now != self.render(before)?).then(|| format!("{separator}{now}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Serialize)]
    struct Pair(&'static str, &'static str);

    impl Row for Pair {
        const COLUMNS: &[Column<Self>] = &[("NAME", |it| it.0.into()), ("STATE", |it| it.1.into())];
    }

    #[test]
    fn tables_are_aligned_and_hold_no_control_codes() {
        let lines = [["NAME", "ROLES"], ["a\u{1b}[2J\n", ""]].map(|line| line.map(String::from));
        assert_eq!(table(lines), "NAME           ROLES\na\\u{1b}[2J\\n   -");
    }

    #[test]
    fn colour_takes_no_room() {
        let table = rows(&[Pair("worker-0", "Active")], false);
        assert!(table.contains("\u{1b}[32mActive\u{1b}[0m"), "{table:?}");
        assert_eq!(strip_str(&table).to_string(), "NAME       STATE\nworker-0   Active");
    }

    #[test]
    fn a_watch_adds_the_rows_that_changed_or_went() {
        let before = vec![Pair("a", "Active"), Pair("b", "Active"), Pair("longest", "Active")];
        let news = vec![Pair("a", "Active"), Pair("b", "Paused")].show_since(&before, false).unwrap();
        assert_eq!(strip_str(&news).to_string(), "b         Paused\nlongest   Gone");
        assert_eq!(before.show_since(&before, false), None);
    }

    #[test]
    fn documents_keep_their_meaning_and_hold_nothing_that_acts() {
        const TEXT: &str = "a\u{1b}[2J\u{9b}2J\u{7f}\u{202e}\r";
        let [json, yaml] =
            [Output::Json, Output::Yaml].map(|output| Format { output }.render(&vec![Pair(TEXT, "x")]).unwrap());
        assert!(!json.chars().chain(yaml.chars()).any(|c| c != '\n' && acts_on_a_terminal(c)), "{json:?} {yaml:?}");
        assert_eq!(serde_json::from_str::<Vec<Vec<String>>>(&json).unwrap(), [[TEXT, "x"]]);
        assert_eq!(serde_saphyr::from_str::<Vec<Vec<String>>>(&yaml).unwrap(), [[TEXT, "x"]]);
    }

    #[test]
    fn spans_are_short() {
        let spans = [7, 59_999, 61_000, 3_720_000, 90_000_000].map(|millis| span(Duration::from_millis(millis)));
        assert_eq!(spans, ["7ms", "59s", "1m1s", "1h2m", "1d1h"]);
    }
}
