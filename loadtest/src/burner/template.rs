//! Go templates, with Sprig's functions, whose output is YAML.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use gtmpl_ng::{Context, ExecError, Limits, ParseError, Value};
use serde::de::DeserializeOwned;

use super::source::{self, Dialect};
use super::{additions, sprig};

const LARGEST_OUTPUT: usize = 4 << 20;
/// The parser recurses for each.
const DEEPEST_NESTING: usize = 64;

pub type Variables = serde_json::Map<String, serde_json::Value>;

/// What becomes of a variable that nobody has set.
#[derive(Clone, Copy, PartialEq)]
pub enum Missing {
    Error,
    NoValue,
}

pub struct Template {
    pub file: String,
    lines: usize,
    parsed: gtmpl_ng::Template,
}

impl Template {
    /// `libraries` are files of `define` blocks.
    pub fn load(path: &Path, libraries: &[impl AsRef<Path>]) -> Result<Self> {
        let mut template = Self::parse(path.display().to_string(), &source::read(path)?)?;
        for library in libraries.iter().map(AsRef::as_ref) {
            let added = template
                .parsed
                .add_template(library.display().to_string(), sets_as_assignments(&source::read(library)?));
            added.map_err(|error| anyhow!("{}: {error}", library.display()))?;
        }
        Ok(template)
    }

    pub fn parse(file: String, text: &str) -> Result<Self> {
        let mut parsed = gtmpl_ng::Template::with_limits(Limits::default().with_output_bytes(LARGEST_OUTPUT));
        parsed.name.clone_from(&file);
        parsed.add_funcs(sprig::FUNCTIONS);
        parsed.add_funcs(additions::FUNCTIONS);
        ensure!(
            nesting(text) <= DEEPEST_NESTING,
            "{file}: parentheses nest deeper than the limit of {DEEPEST_NESTING}"
        );
        parsed.parse(sets_as_assignments(text)).map_err(|error| match error {
            ParseError::WithContext(at, message) => anyhow!("{file}:{}: {message}", at.line),
            other => anyhow!("{file}: {other}"),
        })?;
        Ok(Self { file, lines: text.lines().count(), parsed })
    }

    pub fn render(&self, variables: &Variables, missing: Missing) -> Result<String> {
        self.parsed.render(&Context::from(map(variables, missing))).map_err(|error| self.explain(&error))
    }

    pub fn documents<T: DeserializeOwned>(
        &self,
        variables: &Variables,
        missing: Missing,
        dialect: Dialect,
    ) -> Result<Vec<T>> {
        let text = self.render(variables, missing)?;
        source::documents(&text, &self.file, dialect).map_err(|error| match text.lines().count() == self.lines {
            true => error,
            false => anyhow!("{error} (lines are counted after the template is filled in)"),
        })
    }

    fn explain(&self, error: &ExecError) -> anyhow::Error {
        let (file, message) = match error.as_structured() {
            Some(error) => (format!("{}:{}", error.context.name, error.context.line), error.message.clone()),
            None => (self.file.clone(), error.to_string()),
        };
        // The library goes on to print every variable, and those of a configuration are the user's environment.
        match message.strip_prefix("no field `").and_then(|rest| rest.split_once('`')) {
            Some((name, _)) => anyhow!("{file}: the variable {name} is not set"),
            None => anyhow!("{file}: {}", message.split(" map[").next().unwrap_or_default()),
        }
    }
}

/// The most parentheses that are open at once in any one action.
fn nesting(text: &str) -> usize {
    let step = |depth: &mut usize, c| {
        *depth = (*depth + usize::from(c == '(')).saturating_sub(usize::from(c == ')'));
        Some(*depth)
    };
    let actions = text.split("{{").skip(1).filter_map(|rest| rest.split("}}").next());
    actions.flat_map(|action| action.chars().scan(0, step)).max().unwrap_or(0)
}

/// Sprig's `set` changes a dict in place, which no function of this engine can. Where the dict is the template's own,
/// to assign its variable anew has the same effect.
fn sets_as_assignments(text: &str) -> String {
    const SET: &str = "$_ := set ";
    let dicts: HashSet<_> =
        text.match_indices(" := dict").filter_map(|(at, _)| text[..at].rsplit([' ', '{']).next()).collect();
    let mut parts = text.split(SET);
    let mut result = parts.next().unwrap_or_default().to_owned();
    for rest in parts {
        let call = rest.split("}}").next().unwrap_or_default();
        let is_whole_action = result.trim_end_matches([' ', '-']).ends_with("{{")
            && !call.rsplit(')').next().is_some_and(|end| end.contains('|'));
        match call.split(' ').next().filter(|name| is_whole_action && dicts.contains(name)) {
            Some(name) => result.extend([name, " = withEntry ", rest]),
            None => result.extend([SET, rest]),
        }
    }
    result
}

fn map(variables: &Variables, missing: Missing) -> Value {
    let fields: HashMap<_, _> = variables.iter().map(|(name, json)| (name.clone(), value(json, missing))).collect();
    if missing == Missing::Error { Value::Object(fields) } else { Value::Map(fields) }
}

fn value(json: &serde_json::Value, missing: Missing) -> Value {
    match json {
        serde_json::Value::Null => Value::Nil,
        serde_json::Value::Bool(holds) => Value::Bool(*holds),
        serde_json::Value::Number(number) => number.as_i64().map_or_else(|| Value::from(number.as_f64()), Value::from),
        serde_json::Value::String(text) => Value::from(text),
        serde_json::Value::Array(items) => Value::Array(items.iter().map(|item| value(item, missing)).collect()),
        serde_json::Value::Object(fields) => map(fields, missing),
    }
}

#[cfg(test)]
pub(super) fn fill(text: &str) -> Result<String> {
    let variables = serde_json::json!({"Replica": 3, "count": "12", "secret": "hunter2", "labels": {"a": "b"}});
    Template::parse("t.yml".into(), text)?.render(&serde_json::from_value(variables)?, Missing::Error)
}

#[test]
fn a_fault_is_given_with_its_line_and_no_variable_leaks() {
    let fault = |text: &str| fill(text).unwrap_err().to_string();
    assert_eq!(fault("a\nb: {{ .Replicas }}"), "t.yml:2: the variable Replicas is not set");
    assert!(fault("a\n\n{{ sparkle 1 }}").starts_with("t.yml:3: "));
    assert!(!fault("{{ range . }}{{ slice $ 1 }}{{ end }}").contains("hunter2"));
    assert!(fault(&format!("{{{{ {}1 }}}}", "(".repeat(9999))).contains("limit of 64"));
    assert!(fault("{{ div 1 0 }}").starts_with("t.yml:1: "));
}

#[test]
fn set_changes_a_dict_of_the_templates_own_and_is_otherwise_refused() {
    let filled = |set: &str| {
        fill(&format!(r#"{{{{ $d := dict "0" 9 }}}}{{{{ range until 2 }}}}{set}{{{{ end }}}}{{{{ toJson $d }}}}"#))
    };
    assert_eq!(filled("{{- $_ := set $d (. | toString) . }}").unwrap(), r#"{"0":0,"1":1}"#);
    assert_eq!(filled("$_ := set $d ").unwrap(), r#"$_ := set $d $_ := set $d {"0":9}"#);
    for set in ["{{ $_ := set $.labels 1 2 }}", "{{ $e := $d }}{{ $_ := set $e 1 2 }}", "{{ $_ := set $d 1 2 | len }}"]
    {
        assert!(filled(set).unwrap_err().to_string().contains("`set` is supported only as"), "{set}");
    }
}
