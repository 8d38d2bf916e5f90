//! The part of CEL that device selectors are usually written in.
//!
//! It has literals, lists, `device`, `!`, `&&`, `||`, comparisons, `in`, `has`, `quantity`, `semver`, and a few
//! methods. Anything else is [unsupported](Unsupported), and never guessed at. The API server has checked the types.

use std::{cmp::Ordering, collections::BTreeMap};

use shoal_runtime::{
    Text,
    kinds::{
        Quantity,
        described_slice::{Attribute, DescribedDevice},
    },
};

/// Bounds the recursion, far above what anyone writes.
const DEEPEST: usize = 64;

/// The expression uses something that this module lacks.
#[derive(Debug, PartialEq)]
pub(super) struct Unsupported;

type Outcome<T = Value> = Result<T, Unsupported>;

#[derive(Clone, Debug, PartialEq)]
enum Value {
    Bool(bool),
    Int(i64),
    Text(Text),
    Quantity(Quantity),
    Version([u64; 3]),
    List(Vec<Value>),
    Map(BTreeMap<Text, Value>),
    /// A map of maps, in which a missing key gives an empty one.
    Domains(BTreeMap<Text, BTreeMap<Text, Value>>),
    /// A run-time error, such as a missing attribute. `&&` and `||` can absorb it.
    Failed,
    /// A value that no operation here applies to, such as a pre-release version.
    Other,
}

/// Whether `expression` holds for the device. As in stock, one that fails at run time does not.
pub(super) fn selects(expression: &str, driver: &str, device: &DescribedDevice) -> Outcome<bool> {
    let attributes = device.attributes.iter().map(|(name, it)| (name, attribute(it)));
    let capacity = device.capacity.iter().map(|(name, it)| (name, Value::Quantity(it.value)));
    let fields = [
        ("driver", Value::Text(driver.into())),
        ("attributes", by_domain(driver, attributes)),
        ("capacity", by_domain(driver, capacity)),
    ];
    let device = Value::Map(fields.into_iter().map(|(name, value)| (name.into(), value)).collect());
    let mut reader = Reader { rest: expression, device: &device, depth: 0 };
    let value = reader.expression()?;
    if !reader.rest.trim().is_empty() {
        return Err(Unsupported);
    }
    Ok(truth(&value)? == Some(true))
}

fn attribute(it: &Attribute) -> Value {
    let plain = it.bool.map(Value::Bool).or(it.int.map(Value::Int)).or(it.string.clone().map(Value::Text));
    plain.or_else(|| it.version.as_deref().map(version)).unwrap_or(Value::Other)
}

fn version(text: &str) -> Value {
    let numbers: Option<Vec<u64>> = text.split('.').map(|number| number.parse().ok()).collect();
    numbers.and_then(|numbers| numbers.try_into().ok()).map_or(Value::Other, Value::Version)
}

fn by_domain<'a>(driver: &str, entries: impl Iterator<Item = (&'a Text, Value)>) -> Value {
    let mut domains = BTreeMap::<Text, BTreeMap<Text, Value>>::new();
    for (name, value) in entries {
        let (domain, name) = name.split_once('/').unwrap_or((driver, name));
        domains.entry(domain.into()).or_default().insert(name.into(), value);
    }
    Value::Domains(domains)
}

/// Evaluates as it reads.
struct Reader<'a> {
    rest: &'a str,
    device: &'a Value,
    depth: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, symbol: &str) -> bool {
        self.rest.trim_start().strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, symbol: &str) -> Outcome<()> {
        self.take(symbol).then_some(()).ok_or(Unsupported)
    }

    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        self.rest = text.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        &text[..text.len() - self.rest.len()]
    }

    fn expression(&mut self) -> Outcome {
        self.depth += 1;
        if self.depth > DEEPEST {
            return Err(Unsupported);
        }
        let value = self.chain("||", true, |this| this.chain("&&", false, Self::relation));
        self.depth -= 1;
        value
    }

    /// Operands joined by `symbol`. One that is `decisive` settles it, even beside an error.
    fn chain(&mut self, symbol: &str, decisive: bool, operand: fn(&mut Self) -> Outcome) -> Outcome {
        let mut value = operand(self)?;
        while self.take(symbol) {
            value = match [truth(&value)?, truth(&operand(self)?)?] {
                sides if sides.contains(&Some(decisive)) => Value::Bool(decisive),
                sides if sides.contains(&None) => Value::Failed,
                _ => Value::Bool(!decisive),
            };
        }
        Ok(value)
    }

    fn relation(&mut self) -> Outcome {
        let left = self.negation()?;
        match ["==", "!=", "<=", ">=", "<", ">", "in"].into_iter().find(|operator| self.take(operator)) {
            Some(operator) => apply(operator, &[left, self.negation()?]),
            None => Ok(left),
        }
    }

    fn negation(&mut self) -> Outcome {
        if self.take("!") { apply("!", &[self.member()?]) } else { self.member() }
    }

    fn member(&mut self) -> Outcome {
        let mut value = self.primary()?;
        loop {
            value = if self.take("[") {
                apply("[]", &[vec![value], self.items("]")?].concat())?
            } else if self.take(".") {
                match (self.word(), self.take("(")) {
                    (method, true) => apply(method, &[vec![value], self.items(")")?].concat())?,
                    ("", false) => return Err(Unsupported),
                    // Reading a field of `device` that is not modelled must not pass for a missing attribute.
                    (field, false)
                        if value == *self.device && !matches!(field, "driver" | "attributes" | "capacity") =>
                    {
                        return Err(Unsupported);
                    }
                    (field, false) => apply("[]", &[value, Value::Text(field.into())])?,
                }
            } else {
                return Ok(value);
            };
        }
    }

    fn primary(&mut self) -> Outcome {
        if self.take("(") {
            let value = self.expression()?;
            return self.expect(")").map(|()| value);
        }
        if self.take("[") {
            let items = self.items("]")?;
            return Ok(if items.contains(&Value::Failed) { Value::Failed } else { Value::List(items) });
        }
        if let Some(quote) = ["\"", "'"].into_iter().find(|quote| self.take(quote)) {
            let (text, rest) =
                self.rest.split_once(quote).filter(|(text, _)| !text.contains('\\')).ok_or(Unsupported)?;
            self.rest = rest;
            return Ok(Value::Text(text.into()));
        }
        match (self.word(), self.take("(")) {
            ("has", true) => Ok(Value::Bool(self.items(")")? != [Value::Failed])),
            (function, true) => apply(function, &self.items(")")?),
            ("device", false) => Ok(self.device.clone()),
            (word, false) => word.parse().map(Value::Bool).or(word.parse().map(Value::Int)).or(Err(Unsupported)),
        }
    }

    fn items(&mut self, end: &str) -> Outcome<Vec<Value>> {
        let mut items = Vec::new();
        while !self.take(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(self.expression()?);
        }
        Ok(items)
    }
}

/// `None` for an error.
fn truth(value: &Value) -> Outcome<Option<bool>> {
    match value {
        Value::Bool(holds) => Ok(Some(*holds)),
        Value::Failed => Ok(None),
        _ => Err(Unsupported),
    }
}

fn compare(a: &Value, b: &Value) -> Outcome<Ordering> {
    match (a, b) {
        (Value::Bool(a), Value::Bool(b)) => Ok(a.cmp(b)),
        (Value::Int(a), Value::Int(b)) => Ok(a.cmp(b)),
        (Value::Text(a), Value::Text(b)) => Ok(a.cmp(b)),
        (Value::Quantity(a), Value::Quantity(b)) => Ok(a.cmp(b)),
        (Value::Version(a), Value::Version(b)) => Ok(a.cmp(b)),
        _ => Err(Unsupported),
    }
}

/// Applies an operator, a function or a method, whose receiver comes first.
fn apply(name: &str, operands: &[Value]) -> Outcome {
    use Value::{Bool, Domains, Failed, Int, List, Map, Text};

    Ok(match (name, operands) {
        _ if operands.contains(&Failed) => Failed,
        ("!", [Bool(holds)]) => Bool(!holds),
        ("==", [a, b]) => Bool(compare(a, b)?.is_eq()),
        ("!=", [a, b]) => Bool(compare(a, b)?.is_ne()),
        ("<=", [a, b]) => Bool(compare(a, b)?.is_le()),
        (">=", [a, b]) => Bool(compare(a, b)?.is_ge()),
        ("<" | "isLessThan", [a, b]) => Bool(compare(a, b)?.is_lt()),
        (">" | "isGreaterThan", [a, b]) => Bool(compare(a, b)?.is_gt()),
        ("compareTo", [a, b]) => Int(compare(a, b)? as i64),
        ("in", [item @ (Bool(_) | Int(_) | Text(_)), List(items)]) => Bool(items.contains(item)),
        ("in", [Text(key), Map(map)]) => Bool(map.contains_key(key)),
        ("[]", [Map(map), Text(key)]) => map.get(key).cloned().unwrap_or(Failed),
        ("[]", [Domains(domains), Text(key)]) => Map(domains.get(key).cloned().unwrap_or_default()),
        ("startsWith", [Text(text), Text(part)]) => Bool(text.starts_with(part.as_str())),
        ("endsWith", [Text(text), Text(part)]) => Bool(text.ends_with(part.as_str())),
        ("contains", [Text(text), Text(part)]) => Bool(text.contains(part.as_str())),
        ("quantity", [Text(text)]) => text.parse().map_or(Failed, Value::Quantity),
        ("semver", [Text(text)]) => version(text),
        _ => return Err(Unsupported),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn judge(expression: &str) -> Outcome<bool> {
        let attributes = json!({
            "model": {"string": "a100"}, "pci/lanes": {"int": 16}, "ok": {"bool": true},
            "firmware": {"version": "1.10.0"}, "beta": {"version": "2.0.0-rc.1"},
        });
        let device = json!({"attributes": attributes, "capacity": {"memory": {"value": "40Gi"}}});
        selects(expression, "gpu", &serde_json::from_value(device).unwrap())
    }

    #[test]
    fn usual_selectors_are_evaluated() {
        for (expression, expected) in [
            (r#"device.driver == "gpu" && device.attributes["gpu"].model in ['h100', 'a100']"#, true),
            ("device.attributes['pci'].lanes < 16 || !device.attributes['gpu'].ok", false),
            ("true || false && false", true),
            ("(true || false) && false", false),
            ("device.capacity['gpu'].memory.compareTo(quantity('40G')) >= 1", true),
            ("device.attributes['gpu'].firmware.isLessThan(semver('1.9.0'))", false),
            ("device.attributes['gpu'].model.startsWith('a') && 'lanes' in device.attributes['pci']", true),
            ("!has(device.attributes['nic'].speed)", true),
            ("device.attributes['nic'].speed != 1", false),
            ("!(device.attributes['nic'].speed == 1 && true)", false),
            ("device.attributes['nic'].speed == 1 || true", true),
        ] {
            assert_eq!(judge(expression), Ok(expected), "{expression}");
        }
    }

    #[test]
    fn nothing_else_is_guessed_at() {
        for expression in [
            "",
            "1 + 1 == 2",
            "1.5 > 1",
            "true ? true : false",
            "device.driver.matches('g.*')",
            r"device.driver != 'a\'b'",
            "!device.allowMultipleAllocations",
            "device.attributes['gpu'].beta.isGreaterThan(semver('1.0.0'))",
            "[1].all(x, x > 0)",
            "device.driver == 'é",
            &"(".repeat(10_000),
        ] {
            assert_eq!(judge(expression), Err(Unsupported), "{expression}");
        }
    }
}
