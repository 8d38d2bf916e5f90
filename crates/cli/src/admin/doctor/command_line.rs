//! Reads the flags of another process: stock's, or one of the fleet's.

/// Each flag's name and value, however they were spelled, up to a word that is no flag. Then the words from there on.
pub(super) fn pairs(words: &[String]) -> (Vec<(String, String)>, Vec<&String>) {
    let (mut words, mut pairs) = (words.iter().peekable(), Vec::new());
    let is_flag = |word: &str| word.starts_with("--") || word.starts_with("-v");
    let is_value = |word: &str| !is_flag(word) && !word.starts_with(['$', '#', '>', '|', '&']);
    while let Some(word) = words.next_if(|word| is_flag(word)) {
        let joined = word.strip_prefix("-v").filter(|level| level.parse::<u32>().is_ok()).map(|level| ("v", level));
        let word = word.trim_start_matches('-');
        let (name, value) = (joined.or(word.split_once('=')))
            .unwrap_or_else(|| (word, words.next_if(|next| is_value(next)).map_or("true", String::as_str)));
        pairs.push((name.replace('_', "-"), value.to_owned()));
    }
    (pairs, words.collect())
}

/// The value that `words` last give to a flag. A switch with no value is `true`.
pub(super) fn flag<'a>(words: &'a [String], name: &str) -> Option<&'a str> {
    words.iter().enumerate().rev().find_map(|(at, word)| match word.strip_prefix("--")?.strip_prefix(name)? {
        "" => Some(words.get(at + 1).filter(|next| !next.starts_with("--")).map_or("true", String::as_str)),
        rest => rest.strip_prefix('='),
    })
}

#[test]
fn a_flag_is_found_in_either_spelling() {
    let words = ["--fleet=a", "--fleet", "b", "--fleet-size=3", "--shadow", "--v=2"].map(String::from);
    assert_eq!(
        ["fleet", "shadow", "v", "name"].map(|name| flag(&words, name)),
        [Some("b"), Some("true"), Some("2"), None]
    );
}
