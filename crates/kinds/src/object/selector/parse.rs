//! Reads a selector from its text, as in `app=web,tier notin (a,b),!canary`.

use std::str::FromStr;

use super::{Expression, LabelSelector, Operator, Selector};
use crate::Text;

/// Text that is no label selector.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("unable to parse requirement {0:?}; write KEY=VALUE, KEY!=VALUE, KEY in (A,B), KEY notin (A,B), KEY or !KEY")]
pub struct InvalidSelector(String);

impl FromStr for Selector {
    type Err = InvalidSelector;

    fn from_str(text: &str) -> Result<Self, InvalidSelector> {
        let mut selector = LabelSelector::default();
        for requirement in requirements(text).filter(|_| !text.trim().is_empty()) {
            let parsed = expression(requirement).ok_or_else(|| InvalidSelector(requirement.to_owned()))?;
            match (parsed.operator, parsed.values.as_slice()) {
                // A second value for one key must not replace the first.
                (Operator::In, [value]) if !selector.match_labels.contains(&parsed.key) => {
                    selector.match_labels.insert(parsed.key.clone(), value.clone());
                }
                _ => selector.match_expressions.push(parsed),
            }
        }
        Ok(selector.into())
    }
}

/// Splits at the commas that are outside parentheses.
fn requirements(text: &str) -> impl Iterator<Item = &str> {
    let mut in_list = false;
    let separates = move |c| {
        in_list = c == '(' || (in_list && c != ')');
        c == ',' && !in_list
    };
    text.split(separates).map(str::trim)
}

fn expression(text: &str) -> Option<Expression> {
    if let Some(absent) = text.strip_prefix('!') {
        return Some(Expression { key: key(absent)?, operator: Operator::DoesNotExist, values: Vec::new() });
    }
    let (name, rest) = text.split_at(text.find(|c| !is_name_char(c) && c != '/').unwrap_or(text.len()));
    let operators = [
        ("==", Operator::In),
        ("=", Operator::In),
        ("!=", Operator::NotIn),
        (">", Operator::Gt),
        ("<", Operator::Lt),
        ("in", Operator::In),
        ("notin", Operator::NotIn),
        ("", Operator::Exists),
    ];
    let (symbol, operator, operand) = operators
        .into_iter()
        .find_map(|(symbol, operator)| Some((symbol, operator, rest.trim().strip_prefix(symbol)?.trim())))?;
    let values = match symbol {
        "" => operand.is_empty().then(Vec::new)?,
        "in" | "notin" => operand.strip_prefix('(')?.strip_suffix(')')?.split(',').map(value).collect::<Option<_>>()?,
        ">" | "<" => vec![value(operand).filter(|number| number.parse::<i64>().is_ok())?],
        _ => vec![value(operand)?],
    };
    Some(Expression { key: key(name)?, operator, values })
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

fn key(text: &str) -> Option<Text> {
    let text = text.trim();
    text.splitn(2, '/').all(|part| !part.is_empty() && part.chars().all(is_name_char)).then(|| text.into())
}

fn value(text: &str) -> Option<Text> {
    let text = text.trim();
    text.chars().all(is_name_char).then(|| text.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{TextMap, testing::seeded};

    #[test]
    fn every_operator_is_read() {
        let labels = TextMap::from([("app", "web"), ("example.com/n", "5"), ("empty", "")]);
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        for text in ["", " app == web ", "app in(db, web),!x", "app!=db,app,empty=", "example.com/n>4", "x notin (a)"] {
            assert!(matches(text), "{text}");
        }
        for text in ["app=db,app=web", "app notin (db,web)", "!app", "x", "example.com/n<5", "app>1", "app in ()"] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in [",", "a,", "=b", "a=b c", "a in b", "a in (b", "!a=b", "a>b", "a b", "a/b/c", "é", "map[a:b]"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn printing_keeps_the_meaning(
            parts in prop::collection::vec(r"![ab]|[ab]((=|==|!=|>|<)[12]| (in|notin) \([12](,[12])?\))?", 0..4),
            labels in prop::collection::vec(("[ab]", "[123]"), 0..3),
        ) {
            let labels: TextMap = labels.into_iter().collect();
            let expected = parts.iter().all(|part| part.parse::<Selector>().unwrap().matches(&labels));
            let selector: Selector = parts.join(",").parse().unwrap();
            prop_assert_eq!(selector.matches(&labels), expected);
            prop_assert_eq!(selector.to_string().parse::<Selector>().unwrap().matches(&labels), expected);
        }

        #[test]
        fn whatever_is_accepted_prints_as_a_selector(text in r"([a1/é ,()=!<>]|in|notin){0,8}") {
            if let Ok(selector) = text.parse::<Selector>() {
                prop_assert!(selector.to_string().parse::<Selector>().is_ok());
            }
        }
    }
}
