//! The functions of Sprig that workloads use. A template that calls another is refused.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use gtmpl_ng::{Func, FuncError, Value};

pub(super) type Outcome = Result<Value, FuncError>;

/// No call makes a longer text or list.
const LONGEST: i64 = 1 << 20;

const LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const DIGITS: &str = "0123456789";

#[rustfmt::skip]
pub const FUNCTIONS: &[(&str, Func)] = &[
    ("add", |args| fold(args, i64::checked_add)),
    ("add1", |args| fold(&[args, &[1.into()]].concat(), i64::checked_add)),
    ("sub", |args| fold(args, i64::checked_sub)),
    ("mul", |args| fold(args, i64::checked_mul)),
    ("div", |args| fold(args, i64::checked_div)),
    ("mod", |args| fold(args, i64::checked_rem)),
    ("max", |args| fold(args, |a, b| Some(a.max(b)))),
    ("min", |args| fold(args, |a, b| Some(a.min(b)))),
    ("addf", |args| Ok(args.iter().map(float).sum::<f64>().into())),
    ("subf", |args| with(args, |[a, b]| float(a) - float(b))),
    ("mulf", |args| Ok(args.iter().map(float).product::<f64>().into())),
    ("divf", |args| with(args, |[a, b]| float(a) / float(b))),
    ("floor", |args| with(args, |[a]| float(a).floor())),
    ("ceil", |args| with(args, |[a]| float(a).ceil())),
    ("int", |args| with(args, |[a]| integer(a))),
    ("int64", |args| with(args, |[a]| integer(a))),
    ("atoi", |args| with(args, |[a]| integer(a))),
    ("float64", |args| with(args, |[a]| float(a))),

    ("toString", |args| with(args, |[a]| a.to_string())),
    ("toJson", |args| with(args, |[a]| json(a).to_string())),
    ("quote", |args| Ok(spaced(args, |text| serde_json::Value::from(text).to_string()))),
    ("squote", |args| Ok(spaced(args, |text| format!("'{text}'")))),
    ("cat", |args| Ok(spaced(args, |text| text))),
    ("upper", |args| texts(args, |[text]| text.to_uppercase())),
    ("lower", |args| texts(args, |[text]| text.to_lowercase())),
    ("trim", |args| texts(args, |[text]| text.trim().to_owned())),
    ("trimPrefix", |args| texts(args, |[part, text]| text.strip_prefix(&part).unwrap_or(&text).to_owned())),
    ("trimSuffix", |args| texts(args, |[part, text]| text.strip_suffix(&part).unwrap_or(&text).to_owned())),
    ("replace", |args| texts(args, |[old, new, text]| text.replace(&old, &new))),
    ("contains", |args| texts(args, |[part, text]| text.contains(&part))),
    ("hasPrefix", |args| texts(args, |[part, text]| text.starts_with(&part))),
    ("hasSuffix", |args| texts(args, |[part, text]| text.ends_with(&part))),
    ("splitList", |args| texts(args, |[separator, text]| text.split(&separator).map(Value::from).collect::<Vec<_>>())),
    ("b64enc", |args| texts(args, |[text]| BASE64_STANDARD.encode(text))),
    ("b64dec", b64dec),
    ("trunc", trunc),
    ("substr", substr),
    ("repeat", repeat),
    ("indent", |args| indent(args).map(Value::from)),
    ("nindent", |args| Ok(format!("\n{}", indent(args)?).into())),

    ("default", |args| Ok(args.get(1).filter(|given| !is_empty(given)).or(args.first()).cloned().into())),
    ("empty", |args| with(args, |[a]| is_empty(a))),
    ("coalesce", |args| Ok(args.iter().find(|arg| !is_empty(arg)).cloned().into())),
    ("ternary", |args| with(args, |[yes, no, test]| if is_empty(test) { no.clone() } else { yes.clone() })),
    ("env", |args| texts(args, |[name]| std::env::var(name).unwrap_or_default())),
    ("fail", |args| Err(fault(spaced(args, |text| text)))),

    ("list", |args| Ok(Value::Array(args.to_vec()))),
    ("first", |args| with(args, |[list]| items(list).first().cloned())),
    ("last", |args| with(args, |[list]| items(list).last().cloned())),
    ("has", |args| with(args, |[item, list]| items(list).contains(item))),
    ("append", |args| with(args, |[list, item]| [items(list), std::slice::from_ref(item)].concat())),
    ("join", |args| with(args, |[separator, list]| joined(items(list), &separator.to_string()))),
    ("until", |args| exactly(args).and_then(|[end]| steps(0, integer(end), integer(end).signum())).map(Value::Array)),
    ("untilStep", |args| exactly(args).and_then(|[a, b, c]| steps(integer(a), integer(b), integer(c))).map(Value::Array)),
    ("seq", seq),
    ("dict", |args| Ok(Value::Map(args.chunks(2).map(|pair| (pair[0].to_string(), pair.get(1).cloned().into())).collect()))),
    ("get", |args| with(args, |[map, key]| field(map, key).cloned().unwrap_or("".into()))),
    ("index", index),
    ("split", |args| texts(args, |[separator, text]| Value::Map(text.split(&separator).enumerate().map(|(at, part)| (format!("_{at}"), part.into())).collect()))),
    ("concat", |args| Ok(Value::Array(args.iter().flat_map(items).cloned().collect()))),
    ("hasKey", |args| with(args, |[map, key]| field(map, key).is_some())),
    ("set", |_| Err(fault("`set` is supported only as `$_ := set $x KEY VALUE`, after `$x := dict`"))),
    ("withEntry", with_entry),

    ("randInt", random_integer),
    ("randAlpha", |args| random_text(args, LETTERS)),
    ("randNumeric", |args| random_text(args, DIGITS)),
    ("randAlphaNum", |args| random_text(args, &[LETTERS, DIGITS].concat())),
    ("randAscii", |args| random_text(args, &(' '..='~').collect::<String>())),
    ("uuidv4", |args| with(args, |[]| uuid())),
];

/// A random UUID, of version 4.
pub fn uuid() -> String {
    let digits = format!("{:032x}", fastrand::u128(..) & !(0xf000_c000 << 48) | 0x4000_8000 << 48);
    [&digits[..8], &digits[8..12], &digits[12..16], &digits[16..20], &digits[20..]].join("-")
}

pub(super) fn fault(message: impl ToString) -> FuncError {
    FuncError::Generic(message.to_string())
}

pub(super) fn exactly<const N: usize>(args: &[Value]) -> Result<&[Value; N], FuncError> {
    args.try_into().map_err(|_| fault(format!("the function takes {N} arguments, and was given {}", args.len())))
}

pub(super) fn with<const N: usize, T: Into<Value>>(args: &[Value], function: impl Fn(&[Value; N]) -> T) -> Outcome {
    Ok(function(exactly(args)?).into())
}

fn texts<const N: usize, T: Into<Value>>(args: &[Value], function: impl Fn([String; N]) -> T) -> Outcome {
    with(args, |args: &[Value; N]| function(args.each_ref().map(Value::to_string)))
}

/// As in Sprig, what is no number counts as zero.
fn float(value: &Value) -> f64 {
    if let Value::Bool(holds) = value { f64::from(*holds) } else { value.to_string().parse().unwrap_or(0.0) }
}

pub(super) fn integer(value: &Value) -> i64 {
    value.to_string().parse().unwrap_or_else(|_| float(value) as i64)
}

pub(super) fn length(count: i64) -> Result<usize, FuncError> {
    if (0..=LONGEST).contains(&count) {
        Ok(count as usize)
    } else {
        Err(fault(format!("{count} is not in 0..{LONGEST}")))
    }
}

fn fold(args: &[Value], step: fn(i64, i64) -> Option<i64>) -> Outcome {
    let mut numbers = args.iter().map(integer);
    let result = numbers.next().and_then(|first| numbers.try_fold(first, step));
    result.map(Value::from).ok_or_else(|| fault("the result is undefined, or too large"))
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::NoValue | Value::Nil => true,
        Value::Bool(_) | Value::Number(_) => float(value) == 0.0,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) | Value::Map(fields) => fields.is_empty(),
        Value::Function(_) => false,
    }
}

fn items(list: &Value) -> &[Value] {
    if let Value::Array(items) = list { items } else { std::slice::from_ref(list) }
}

fn field<'a>(map: &'a Value, key: &Value) -> Option<&'a Value> {
    let (Value::Object(fields) | Value::Map(fields)) = map else { return None };
    fields.get(&key.to_string())
}

/// Go's own, for which a missing key is no error. That is how a template asks for an optional variable.
fn index(args: &[Value]) -> Outcome {
    let (collection, keys) = args.split_first().ok_or_else(|| fault("index needs something to look into"))?;
    let step = |within: Value, key: &Value| match &within {
        Value::Array(items) => {
            let item = usize::try_from(integer(key)).ok().and_then(|at| items.get(at));
            item.cloned().ok_or_else(|| fault(format!("the index {key} is out of range")))
        }
        _ => Ok(field(&within, key).cloned().unwrap_or(Value::NoValue)),
    };
    keys.iter().try_fold(collection.clone(), step)
}

fn joined(items: &[Value], separator: &str) -> String {
    items.iter().map(Value::to_string).collect::<Vec<_>>().join(separator)
}

fn spaced(args: &[Value], spell: fn(String) -> String) -> Value {
    let given = args.iter().filter(|arg| !matches!(arg, Value::Nil | Value::NoValue));
    given.map(|arg| spell(arg.to_string())).collect::<Vec<_>>().join(" ").into()
}

fn json(value: &Value) -> serde_json::Value {
    let object = |fields: &HashMap<String, Value>| fields.iter().map(|(key, it)| (key.clone(), json(it))).collect();
    match value {
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(json).collect(),
        Value::Object(fields) | Value::Map(fields) => object(fields),
        scalar => scalar.to_string().parse().unwrap_or_default(),
    }
}

fn b64dec(args: &[Value]) -> Outcome {
    let [text] = exactly(args)?;
    Ok(String::from_utf8_lossy(&BASE64_STANDARD.decode(text.to_string()).map_err(fault)?).into())
}

/// A negative count keeps the end.
fn trunc(args: &[Value]) -> Outcome {
    with(args, |[count, text]| {
        let (text, kept) = (text.to_string(), integer(count).unsigned_abs() as usize);
        let skipped = if integer(count) < 0 { text.chars().count().saturating_sub(kept) } else { 0 };
        text.chars().skip(skipped).take(kept).collect::<String>()
    })
}

fn substr(args: &[Value]) -> Outcome {
    with(args, |[start, end, text]| {
        let [start, end] = [start, end].map(|bound| usize::try_from(integer(bound)).ok());
        text.to_string().chars().take(end.unwrap_or(usize::MAX)).skip(start.unwrap_or(0)).collect::<String>()
    })
}

fn repeat(args: &[Value]) -> Outcome {
    let [count, text] = exactly(args)?;
    let text = text.to_string();
    length(integer(count).saturating_mul(text.len() as i64))?;
    Ok(text.repeat(length(integer(count))?).into())
}

fn indent(args: &[Value]) -> Result<String, FuncError> {
    let [width, text] = exactly(args)?;
    let (margin, text) = (" ".repeat(length(integer(width))?), text.to_string());
    length((margin.len() * text.lines().count()) as i64)?;
    Ok(format!("{margin}{}", text.replace('\n', &format!("\n{margin}"))))
}

fn steps(start: i64, end: i64, step: i64) -> Result<Vec<Value>, FuncError> {
    let is_short = |at: &i64| if step > 0 { *at < end } else { step < 0 && *at > end };
    let numbers = std::iter::successors(Some(start), |at| at.checked_add(step)).take_while(is_short);
    let numbers: Vec<_> = numbers.take(LONGEST as usize + 1).map(Value::from).collect();
    length(numbers.len() as i64).map(|_| numbers)
}

/// Like the shell's: the end is included, and the result is text.
fn seq(args: &[Value]) -> Outcome {
    let towards = |start: i64, end: i64| if end < start { -1 } else { 1 };
    let (start, step, end) = match args.iter().map(integer).collect::<Vec<_>>()[..] {
        [end] => (1, towards(1, end), end),
        [start, end] => (start, towards(start, end), end),
        [start, step, end] => (start, step, end),
        _ => return Err(fault("seq takes one to three arguments")),
    };
    Ok(joined(&steps(start, end.saturating_add(step.signum()), step)?, " ").into())
}

fn random_integer(args: &[Value]) -> Outcome {
    let range = exactly(args).map(|[least, bound]| integer(least)..integer(bound))?;
    if range.is_empty() { Err(fault("the range is empty")) } else { Ok(fastrand::i64(range).into()) }
}

fn random_text(args: &[Value], alphabet: &str) -> Outcome {
    let [count] = exactly(args)?;
    let letters = (0..length(integer(count))?).filter_map(|_| fastrand::choice(alphabet.as_bytes()));
    Ok(letters.map(|letter| char::from(*letter)).collect::<String>().into())
}

/// Sprig's `set`, but it returns a copy.
fn with_entry(args: &[Value]) -> Outcome {
    let [Value::Map(entries), key, value] = exactly(args)? else { return Err(fault("`set` needs a dict")) };
    Ok(Value::Map(entries.clone().into_iter().chain([(key.to_string(), value.clone())]).collect()))
}

#[test]
fn functions_give_what_sprig_does() {
    for (call, expected) in [
        ("add .Replica .count 1", "16"),
        ("mod (mul .Replica 5) 4 | add1", "4"),
        (r#"index . "absent" | default (index (list 4 5) 1)"#, "5"),
        ("divf 1 4", "0.25"),
        (r#""" | default "x" | upper | quote"#, r#""X""#),
        (r#"trunc -2 "hello" | repeat 2"#, "lolo"),
        (r#"substr 1 3 "hello""#, "el"),
        (r#""a\nb" | nindent 2"#, "\n  a\n  b"),
        (r#"until 3 | join ",""#, "0,1,2"),
        ("seq 3 1", "3 2 1"),
        (r#"splitList "." "a.b" | last | b64enc"#, "Yg=="),
        (r#"ternary 1 2 (hasKey .labels "a")"#, "1"),
        (r#"dict "k" (list 1 true "x") | toJson"#, r#"{"k":[1,true,"x"]}"#),
        ("randAlphaNum 9 | len", "9"),
        ("randInt 4 5", "4"),
        ("substr 14 15 uuidv4", "4"),
    ] {
        assert_eq!(super::template::fill(&format!("{{{{ {call} }}}}")).unwrap(), expected, "{call}");
    }
    for call in [r#"repeat 99999999999 "x""#, "until 99999999999", "randInt 1 1", "upper"] {
        assert!(super::template::fill(&format!("{{{{ {call} }}}}")).is_err(), "{call}");
    }
}
