//! Which objects a list, a watch or a `deletecollection` is about.

use crate::{Object, Status, kinds::Kind, object::text, request::Request, status::Result};

pub(crate) struct Filter {
    /// What the keys of its objects begin with.
    pub prefix: String,
    requirements: Vec<Requirement>,
}

struct Requirement {
    subject: Subject,
    /// With none, the subject need only exist.
    values: Option<Vec<String>>,
    negated: bool,
}

enum Subject {
    Label(String),
    Namespace,
    Field(&'static str),
}

impl Filter {
    pub fn of(request: &Request) -> Result<Self> {
        let terms = |name| split(request.parameter(name).unwrap_or_default());
        let fields = terms("fieldSelector").map(|term| Requirement::on_field(request.kind, term));
        let requirements = fields.chain(terms("labelSelector").map(Requirement::on_label)).collect::<Result<_>>()?;
        let prefix = if request.namespace.is_empty() { String::new() } else { format!("{}/", request.namespace) };
        Ok(Self { prefix, requirements })
    }

    pub fn matches(&self, object: &Object) -> bool {
        if !object.key.starts_with(&self.prefix) {
            return false;
        }
        // A selector may exclude many namespaces.
        let namespace = object.namespace();
        self.requirements.iter().all(|Requirement { subject, values, negated }| {
            let found = match subject {
                Subject::Label(key) => object.label(key),
                Subject::Namespace => Some(namespace),
                Subject::Field(path) => Some(text(path.split('.').fold(object, |value, field| &value[field]))),
            };
            let is_wanted = |found| values.as_ref().is_none_or(|values| values.iter().any(|value| value == found));
            found.is_some_and(is_wanted) != *negated
        })
    }
}

impl Requirement {
    fn on_field(kind: &Kind, term: &str) -> Result<Self> {
        let (field, value, negated) = comparison(term).ok_or_else(|| malformed(term))?;
        let subject = match kind.fields.iter().chain(&["metadata.name"]).find(|known| **known == field) {
            Some(path) => Subject::Field(path),
            None if field == "metadata.namespace" && kind.namespaced => Subject::Namespace,
            None => return Err(Status::bad_request(format_args!("field label not supported: {field}"))),
        };
        Ok(Self { subject, values: Some(vec![value.to_owned()]), negated })
    }

    fn on_label(term: &str) -> Result<Self> {
        let (key, values, negated) = if let Some((head, set)) = term.split_once('(') {
            let set = set.strip_suffix(')').ok_or_else(|| malformed(term))?;
            let values = Some(set.split(',').map(|value| value.trim().to_owned()).collect());
            match head.trim().rsplit_once(' ') {
                Some((key, "in")) => (key.trim(), values, false),
                Some((key, "notin")) => (key.trim(), values, true),
                _ => return Err(malformed(term)),
            }
        } else if let Some((key, value, negated)) = comparison(term) {
            (key, Some(vec![value.to_owned()]), negated)
        } else {
            term.strip_prefix('!').map_or((term, None, false), |key| (key, None, true))
        };
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte)) {
            return Err(malformed(term));
        }
        Ok(Self { subject: Subject::Label(key.to_owned()), values, negated })
    }
}

/// Splits at the commas outside parentheses.
fn split(selector: &str) -> impl Iterator<Item = &str> {
    let mut in_set = false;
    let separates = move |character| {
        in_set = character == '(' || (in_set && character != ')');
        character == ',' && !in_set
    };
    selector.split(separates).map(str::trim).filter(|term| !term.is_empty())
}

/// The two sides of `=`, `==` or `!=`, and whether it is the last.
fn comparison(term: &str) -> Option<(&str, &str, bool)> {
    let (left, right) = term.split_once('=')?;
    Some((left.trim_end_matches('!').trim(), right.trim_start_matches('=').trim(), left.ends_with('!')))
}

fn malformed(term: &str) -> Status {
    Status::bad_request(format_args!("unable to parse requirement: {term:?}"))
}
