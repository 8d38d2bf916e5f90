//! A queue in which namespaces take turns.

use std::collections::{HashMap, VecDeque, hash_map::Entry};

use crate::Text;

/// First in, first out within a namespace, and round robin between namespaces.
pub(crate) struct FairQueue<T> {
    turns: VecDeque<Text>,
    lines: HashMap<Text, VecDeque<T>>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { turns: VecDeque::new(), lines: HashMap::new() }
    }
}

impl<T> FairQueue<T> {
    pub(crate) fn push(&mut self, namespace: Text, item: T) {
        match self.lines.entry(namespace) {
            Entry::Occupied(line) => line.into_mut().push_back(item),
            Entry::Vacant(line) => {
                self.turns.push_back(line.key().clone());
                line.insert(VecDeque::from([item]));
            }
        }
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let namespace = self.turns.pop_front()?;
        let line = self.lines.get_mut(&namespace)?;
        let item = line.pop_front();
        if line.is_empty() {
            self.lines.remove(&namespace);
        } else {
            self.turns.push_back(namespace);
        }
        item
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_delays_another_namespace_by_one_item() {
        let mut queue = FairQueue::default();
        (1..=3).for_each(|item| queue.push("loud".into(), item));
        queue.push("quiet".into(), 9);
        assert_eq!(std::iter::from_fn(|| queue.pop()).collect::<Vec<_>>(), [1, 9, 2, 3]);
        assert!(queue.is_empty() && queue.lines.is_empty());
    }
}
