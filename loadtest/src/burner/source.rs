//! Reads a user's files, within limits, and says where in them a fault is.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_saphyr::{DuplicateKeyPolicy, Options};

/// etcd takes no object much larger. The parser itself refuses nesting deeper than 64.
const LARGEST_FILE: u64 = 1 << 20;

pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    let size = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(size as u64 <= LARGEST_FILE, "{} is larger than the limit of 1 MiB", path.display());
    let text = String::from_utf8(bytes).with_context(|| format!("{} must be saved as UTF-8", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// kube-burner and Kubernetes read YAML with different libraries.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// Only `true` and `false` are booleans, and no key may repeat.
    Configuration,
    /// So are `yes` and `off`, and of two equal keys the last counts.
    Manifest,
}

/// Each document that is not empty. `file` is what to call the text in an error.
pub fn documents<T: DeserializeOwned>(text: &str, file: &str, dialect: Dialect) -> Result<Vec<T>> {
    let mut options = Options::default();
    options.legacy_octal_numbers = true;
    options.strict_booleans = dialect == Dialect::Configuration;
    if dialect == Dialect::Manifest {
        options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    }
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| {
        let line = error.location().map(|location| format!(":{}", location.line())).unwrap_or_default();
        anyhow!("{file}{line}: {}", error.without_snippet())
    })
}
