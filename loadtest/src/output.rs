//! The files that results go to, and text that is safe for a terminal.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

/// Finds out now, and not after minutes of measuring, if a file cannot be written.
pub fn check(path: Option<&Path>) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    let opened = std::fs::File::options().create(true).append(true).open(path);
    opened.map(drop).with_context(|| format!("cannot write {}", path.display()))
}

pub fn write(path: Option<&Path>, report: &impl Serialize) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    write_text(path, &(serde_json::to_string_pretty(report)? + "\n"))
}

pub fn write_text(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

/// Spells out the characters with which a file or a cluster could steer the terminal.
pub fn printable(text: &str) -> String {
    let spell = |c: char| if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(spell).collect()
}

pub fn warn(message: impl AsRef<str>) {
    say(format!("warning: {}", message.as_ref()));
}

/// Does not panic when the terminal or the pipe has gone, as the clean-up is then still to do.
pub fn say(message: impl AsRef<str>) {
    writeln!(std::io::stderr(), "{}", printable(message.as_ref())).ok();
}
