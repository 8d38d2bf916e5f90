//! Finds the fields that a CEL expression selects and its variables' types do not have.
//!
//! This is no type checker. It follows selections, indexing and the variables of macros, and says nothing about a
//! value that it loses track of. The API server has checked the syntax.

use super::schema::{Type, Undefined};

/// The macros whose one variable takes each item of a list.
const MACROS: [&str; 5] = ["all", "exists", "exists_one", "filter", "map"];

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Word(&'a str),
    Mark(char),
    /// A `.`, or the `.?` of an optional selection.
    Dot,
    Literal,
}

type Variable<'a> = (&'a str, Option<Type<'a>>);

/// What to go back to when a bracket closes.
struct Bracket<'a> {
    result: Option<Type<'a>>,
    variables: usize,
}

/// One error for each such field, in the form that stock gives it.
pub(super) fn undefined<'a>(source: &'a str, variables: &[Variable<'a>]) -> Vec<String> {
    use Token::{Dot, Mark, Word};
    let (offsets, tokens): (Vec<_>, Vec<_>) = tokenize(source).into_iter().unzip();
    let (mut variables, mut brackets, mut errors) = (variables.to_vec(), Vec::new(), Vec::new());
    // The type of the value that the tokens so far end in.
    let mut value: Option<Type> = None;
    for at in 0..tokens.len() {
        value = match (&tokens[..at], &tokens[at..]) {
            (_, [Dot, ..]) | ([.., Dot], [Word(_), Mark('('), ..]) => value,
            ([.., Dot], [Word(name), ..]) => value.map_or(Ok(None), |it| it.field(name)).unwrap_or_else(|Undefined| {
                errors.push(describe(source, offsets[at - 1], name));
                None
            }),
            (_, [Word(name), ..]) => variables.iter().rfind(|(known, _)| known == name).and_then(|(_, it)| *it),
            (before, [Mark(open @ ('(' | '[' | '{')), inside @ ..]) => {
                let result = value.filter(|_| *open == '[').and_then(Type::element);
                brackets.push(Bracket { result, variables: variables.len() });
                match (before, inside) {
                    ([.., Dot, Word(_)], [Word(a), Mark(','), Word(b), Mark(','), ..]) if *open == '(' => {
                        variables.extend([(*a, None), (*b, None)]);
                    }
                    ([.., Dot, Word(method)], [Word(name), Mark(','), ..]) if *open == '(' => {
                        variables.push((*name, value.filter(|_| MACROS.contains(method)).and_then(Type::item)));
                    }
                    _ => {}
                }
                None
            }
            (_, [Mark(')' | ']' | '}'), ..]) => brackets.pop().and_then(|bracket| {
                variables.truncate(bracket.variables);
                bracket.result
            }),
            _ => None,
        };
    }
    errors
}

fn describe(source: &str, offset: usize, field: &str) -> String {
    let start = source[..offset].rfind('\n').map_or(0, |newline| newline + 1);
    let (line, indent) = (source[..start].matches('\n').count() + 1, source[start..offset].chars().count());
    let (text, dots) = (source[start..].lines().next().unwrap_or_default(), ".".repeat(indent));
    format!("ERROR: <input>:{line}:{}: undefined field '{field}'\n | {text}\n | {dots}^", indent + 1)
}

/// Each token, with its offset.
fn tokenize(source: &str) -> Vec<(usize, Token<'_>)> {
    let (mut tokens, mut rest) = (Vec::new(), source);
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len());
        let (token, length) = match first {
            _ if rest[word..].starts_with(['"', '\'']) => {
                (Some(Token::Literal), word + quoted_length(&rest[word..], rest[..word].contains(['r', 'R'])))
            }
            _ if word > 0 => (Some(Token::Word(&rest[..word])), word),
            _ if first.is_whitespace() => (None, first.len_utf8()),
            '/' if rest.starts_with("//") => (None, rest.find('\n').unwrap_or(rest.len())),
            '.' => (Some(Token::Dot), if rest.starts_with(".?") { 2 } else { 1 }),
            _ => (Some(Token::Mark(first)), first.len_utf8()),
        };
        tokens.extend(token.map(|token| (source.len() - rest.len(), token)));
        rest = &rest[length..];
    }
    tokens
}

/// The length of the string that `text` begins with, quotes included.
fn quoted_length(text: &str, raw: bool) -> usize {
    let quote = ["\"\"\"", "'''", "\""].into_iter().find(|quote| text.starts_with(quote)).unwrap_or("'");
    let mut characters = text.char_indices().skip(quote.len());
    while let Some((at, character)) = characters.next() {
        if text[at..].starts_with(quote) {
            return at + quote.len();
        } else if character == '\\' && !raw {
            characters.next();
        }
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::schema::OpenApi, *};

    fn undefined_in(source: &str) -> Vec<String> {
        let part = json!({"allOf": [{"$ref": "#/components/schemas/Part"}]});
        let document: OpenApi = serde_json::from_value(json!({"components": {"schemas": {
            "Part": {"properties": {"name": {"type": "string"}}},
            "Toy": {
                "x-kubernetes-group-version-kind": [{"group": "", "version": "v1", "kind": "Toy"}],
                "properties": {"main": part, "list": {"items": part}, "map": {"additionalProperties": part}, "free": {}},
            },
        }}}))
        .unwrap();
        let errors = undefined(source, &[("object", document.root("", "v1", "Toy"))]);
        errors.iter().map(|error| error.split('\'').nth(1).unwrap().to_owned()).collect()
    }

    #[test]
    fn a_field_is_followed_through_lists_maps_and_macros() {
        let source = "object.a.x && has(object.?main.b) && object.list[object.c].d && object.map.any.e \
            && object.map['k'].f && object.list.all(p, p.name != p.g && object.list.exists(q, q.h))";
        assert_eq!(undefined_in(source), ["a", "b", "c", "d", "e", "f", "g", "h"]);
    }

    #[test]
    fn what_is_not_known_for_certain_is_passed_over() {
        let sources = [
            r#"'object.a' + "\" object.b" + r'\' + ''' ' object.c ''' // object.d"#,
            "object.free.a.b && request.object.a && object.main.name.size().a && object.a__dash__b",
            "[1].all(object, object.a) && object.map.all(k, k.a) && object.list.all(i, p, i.a)",
            "object.list.all(p, true) && p.a && (object).a",
        ];
        for source in sources {
            assert_eq!(undefined_in(source), [""; 0], "{source}");
        }
    }

    #[test]
    fn no_text_causes_a_panic() {
        let (pieces, mut random) = (
            ["object", ".", "a", "all", "(", ")", "[", "]", ",", "'", "\\", "é", "\n", "?", "r"],
            shoal_seams::Rng::with_seed(1),
        );
        for _ in 0..2000 {
            let source: String = (0..12).map(|_| pieces[random.usize(..pieces.len())]).collect();
            assert!(undefined_in(&source).len() <= source.matches('.').count());
        }
    }
}
