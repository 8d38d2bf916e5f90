//! Sets of completion indexes, and their spelling in a Job's status: `1,2,5-9`.

use std::{fmt, ops::Range};

/// Ranges in ascending order, with a gap between each two.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Indexes(Vec<Range<u32>>);

impl Indexes {
    /// Reads the indexes below `count`, as an elastic Job may have shrunk. What is not an index is skipped.
    pub fn parse(text: &str, count: u32) -> Self {
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(first.parse().ok()?..last.parse::<u32>().ok()?.saturating_add(1).min(count))
        };
        Self::merging(text.split(',').filter_map(range).collect())
    }

    pub fn with(&self, indexes: impl IntoIterator<Item = u32>) -> Self {
        Self::merging(self.0.iter().cloned().chain(indexes.into_iter().map(|index| index..index + 1)).collect())
    }

    pub fn union(&self, other: &Self) -> Self {
        Self::merging([&self.0[..], &other.0[..]].concat())
    }

    pub fn len(&self) -> u32 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    pub fn contains(&self, index: u32) -> bool {
        self.0.get(self.0.partition_point(|range| range.end <= index)).is_some_and(|range| range.contains(&index))
    }

    /// How many indexes are in both sets.
    pub fn overlap(&self, other: &Self) -> u32 {
        self.len() + other.len() - self.union(other).len()
    }

    /// The indexes below `count` that are not in the set, in order.
    pub fn missing(&self, count: u32) -> impl Iterator<Item = u32> {
        let starts = std::iter::once(0).chain(self.0.iter().map(|range| range.end));
        let ends = self.0.iter().map(|range| range.start).chain([count]);
        starts.zip(ends).flat_map(move |(start, end)| start..end.min(count))
    }

    fn merging(mut ranges: Vec<Range<u32>>) -> Self {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(ranges)
    }
}

impl fmt::Display for Indexes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, range) in self.0.iter().enumerate() {
            let (comma, first, last) = (if position == 0 { "" } else { "," }, range.start, range.end - 1);
            match last - first {
                0 => write!(f, "{comma}{first}")?,
                1 => write!(f, "{comma}{first},{last}")?,
                _ => write!(f, "{comma}{first}-{last}")?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_spelling_is_stock_s() {
        assert_eq!(Indexes::default().with([9, 0, 2, 3, 7, 8, 3]).to_string(), "0,2,3,7-9");
        assert_eq!(Indexes::parse("0,x,2-1,3-8,11", 6).to_string(), "0,3-5");
    }

    #[test]
    fn it_behaves_as_a_set() {
        let mut random = shoal_seams::Rng::with_seed(1);
        for _ in 0..200 {
            let [a, b] = [(); 2].map(|()| (0..random.u32(..30)).map(|_| random.u32(..30)).collect::<BTreeSet<_>>());
            let [set, other] = [&a, &b].map(|model| Indexes::default().with(model.iter().copied()));
            assert_eq!(Indexes::parse(&set.to_string(), 30), set);
            assert_eq!([set.len(), set.overlap(&other)], [a.len(), a.intersection(&b).count()].map(|n| n as u32));
            assert!((0..31).all(|index| set.contains(index) == a.contains(&index)));
            assert!(set.missing(20).eq((0..20).filter(|index| !a.contains(index))));
        }
    }
}
