//! A small sorted map, for labels and annotations.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Text;

/// A map of text to text, sorted by key. It is one allocation, where a tree would be several.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TextMap(Vec<(Text, Text)>);

impl TextMap {
    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.position(key).ok().map(|at| self.0[at].1.as_str())
    }

    /// Whether `key` has a value.
    pub fn contains(&self, key: &str) -> bool {
        self.position(key).is_ok()
    }

    /// Sets `key`, and says whether that changed the map.
    pub fn insert(&mut self, key: impl Into<Text>, value: impl Into<Text>) -> bool {
        let (key, value) = (key.into(), value.into());
        match self.position(&key) {
            Ok(at) if self.0[at].1 == value => return false,
            Ok(at) => self.0[at].1 = value,
            Err(at) => self.0.insert(at, (key, value)),
        }
        true
    }

    /// Removes `key`, and returns the value that it had.
    pub fn remove(&mut self, key: &str) -> Option<Text> {
        self.position(key).ok().map(|at| self.0.remove(at).1)
    }

    /// Removes the entries whose keys `pick` accepts, and returns them.
    pub fn extract(&mut self, mut pick: impl FnMut(&str) -> bool) -> Self {
        let mut picked: Vec<_> = self.0.extract_if(.., |(key, _)| pick(key)).collect();
        picked.shrink_to_fit();
        self.0.shrink_to_fit();
        Self(picked)
    }

    /// The entries, sorted by key.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Text, &Text)> + Clone {
        self.0.iter().map(|(key, value)| (key, value))
    }

    /// Whether the map has no entry.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn position(&self, key: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(candidate, _)| candidate.as_str().cmp(key))
    }
}

/// Of two entries with one key, the later wins.
impl<K: Into<Text>, V: Into<Text>> FromIterator<(K, V)> for TextMap {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut entries: Vec<(Text, Text)> =
            entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        if !entries.is_sorted_by(|a, b| a.0 < b.0) {
            entries.reverse();
            entries.sort_by(|a, b| a.0.cmp(&b.0));
            entries.dedup_by(|a, b| a.0 == b.0);
        }
        entries.shrink_to_fit();
        Self(entries)
    }
}

impl<const N: usize> From<[(&str, &str); N]> for TextMap {
    fn from(entries: [(&str, &str); N]) -> Self {
        entries.into_iter().collect()
    }
}

impl fmt::Debug for TextMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Serialize for TextMap {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

/// Go writes an absent map as `null`, which reads as an empty one.
impl<'de> Deserialize<'de> for TextMap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Entries;

        impl<'de> de::Visitor<'de> for Entries {
            type Value = TextMap;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map of strings")
            }

            fn visit_unit<E>(self) -> Result<TextMap, E> {
                Ok(TextMap::default())
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<TextMap, A::Error> {
                std::iter::from_fn(|| map.next_entry::<Text, Text>().transpose()).collect()
            }
        }

        deserializer.deserialize_any(Entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_sorted_and_the_last_value_wins() {
        let map = TextMap::from([("b", "1"), ("a", "2"), ("b", "3")]);
        assert_eq!(serde_json::to_string(&map).unwrap(), r#"{"a":"2","b":"3"}"#);
    }

    #[test]
    fn insert_tells_whether_it_changed_anything() {
        let mut map = TextMap::from([("a", "1")]);
        assert_eq!([map.insert("a", "1"), map.insert("a", "2"), map.insert("b", "")], [false, true, true]);
        assert_eq!((map.get("a"), map.get("b"), map.get("c")), (Some("2"), Some(""), None));
    }

    #[test]
    fn null_is_empty() {
        assert!(serde_json::from_str::<TextMap>("null").unwrap().is_empty());
    }
}
