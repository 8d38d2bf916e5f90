//! A queue in which namespaces take turns.

use std::collections::{VecDeque, hash_map::Entry};

use shoal_seams::HashMap;

use crate::Text;

/// First in, first out within a namespace, and round robin between namespaces.
#[derive(educe::Educe)]
#[educe(Default(bound(false)))]
pub(crate) struct FairQueue<T> {
    turns: VecDeque<Text>,
    lines: HashMap<Text, VecDeque<T>>,
    len: usize,
}

impl<T> FairQueue<T> {
    pub(crate) fn push(&mut self, namespace: Text, item: T) {
        self.len += 1;
        match self.lines.entry(namespace) {
            Entry::Occupied(line) => line.into_mut().push_back(item),
            Entry::Vacant(line) => {
                self.turns.push_back(line.key().clone());
                line.insert(VecDeque::from([item]));
            }
        }
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        self.pop_where(|_| true)
    }

    /// A namespace that is not `eligible` keeps its turn.
    pub(crate) fn pop_where(&mut self, eligible: impl Fn(&Text) -> bool) -> Option<T> {
        let namespace = self.turns.remove(self.turns.iter().position(eligible)?)?;
        self.len -= 1;
        let line = self.lines.get_mut(&namespace)?;
        let item = line.pop_front();
        if line.is_empty() {
            self.lines.remove(&namespace);
        } else {
            self.turns.push_back(namespace);
        }
        item
    }

    /// The item at the head of one namespace's line, if it is `wanted`. The namespace keeps its turn.
    pub(crate) fn pop_out_of_turn(&mut self, namespace: &Text, wanted: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let line = self.lines.get_mut(namespace)?;
        let item = line.pop_front_if(wanted)?;
        self.len -= 1;
        if line.is_empty() {
            self.close(namespace);
        }
        Some(item)
    }

    /// The items that wait in one namespace's line, the newest first.
    pub(crate) fn newest_first(&mut self, namespace: &Text) -> impl Iterator<Item = &mut T> {
        self.lines.get_mut(namespace).into_iter().flatten().rev()
    }

    /// Drops the newest item of the namespace that has the most.
    pub(crate) fn shed(&mut self) {
        let Some((namespace, line)) = self.lines.iter_mut().max_by_key(|(_, line)| line.len()) else { return };
        line.pop_back();
        self.len -= 1;
        if line.is_empty() {
            let namespace = namespace.clone();
            self.close(&namespace);
        }
    }

    fn close(&mut self, namespace: &Text) {
        self.lines.remove(namespace);
        self.turns.retain(|waiting| waiting != namespace);
    }

    pub(crate) fn len(&self) -> usize {
        self.len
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

    #[test]
    fn a_flood_can_be_passed_over_and_is_the_first_to_be_shed() {
        let mut queue = FairQueue::default();
        (1..=3).for_each(|item| queue.push("loud".into(), item));
        queue.push("quiet".into(), 9);
        queue.shed();
        assert_eq!([(); 2].map(|()| queue.pop_where(|namespace| namespace != "loud")), [Some(9), None]);
        assert_eq!((queue.len(), queue.pop()), (2, Some(1)));
        queue.shed();
        assert_eq!((queue.is_empty(), queue.lines.len(), queue.len()), (true, 0, 0));
    }
}
