//! What admission has just charged to each quota.
//!
//! A charge shows in the quota before its object shows in a cache. A count made in between is too low, and writing it
//! would admit more than the limit. So recent charges are not given back yet.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use parking_lot::Mutex;
use shoal_runtime::{ObjectKey, Text, kinds::Quantity};
use shoal_seams::Instant;

/// How long an admitted object may take to reach a cache. That is one write to etcd and one watch event, and usually
/// a few milliseconds. Twice this is still within the second by which a write may be delayed.
pub(super) const IN_FLIGHT: Duration = Duration::from_millis(500);

/// The charges of all quotas, oldest first.
#[derive(Default)]
pub(super) struct Charges(Mutex<VecDeque<Charge>>);

struct Charge {
    at: Instant,
    quota: ObjectKey,
    name: Text,
    amount: Quantity,
}

type Used = BTreeMap<Text, Quantity>;

impl Charges {
    /// Takes whatever has grown between two statuses for a charge.
    pub(super) fn note(&self, quota: ObjectKey, old: &Used, new: &Used, now: Instant) {
        let mut charges = self.0.lock();
        while charges.pop_front_if(|charge| charge.at + IN_FLIGHT <= now).is_some() {}
        for (name, &used) in new {
            if let Some(&before) = old.get(name).filter(|&&before| before < used) {
                charges.push_back(Charge { at: now, quota: quota.clone(), name: name.clone(), amount: used - before });
            }
        }
    }

    /// The sum of the charges whose objects may not have reached the caches.
    pub(super) fn recent(&self, quota: &ObjectKey, name: &str, now: Instant) -> Quantity {
        let is_recent = |charge: &&Charge| now < charge.at + IN_FLIGHT && charge.quota == *quota && charge.name == name;
        self.0.lock().iter().filter(is_recent).map(|charge| charge.amount).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recent_growth_is_held_back() {
        let (charges, quota, start) = (Charges::default(), ObjectKey::new("shop", "limits"), Instant::now());
        let pods = |count: i64| Used::from([("pods".into(), count.into())]);
        charges.note(quota.clone(), &pods(5), &pods(7), start);
        charges.note(quota.clone(), &pods(7), &pods(3), start);
        charges.note(quota.clone(), &pods(3), &pods(4), start + IN_FLIGHT / 2);

        let held = |quota, after| charges.recent(quota, "pods", start + after).whole();
        assert_eq!([IN_FLIGHT / 2, IN_FLIGHT, IN_FLIGHT * 2].map(|after| held(&quota, after)), [3, 1, 0]);
        assert_eq!(held(&ObjectKey::new("blog", "limits"), IN_FLIGHT / 2), 0);
    }
}
