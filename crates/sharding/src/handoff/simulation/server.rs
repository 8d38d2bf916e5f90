//! What the API server keeps for the fleet: the plan with its orders, the manager Lease, and the fence.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use shoal_seams::Instant;

use crate::{Epoch, Fence, Instance, Layout, LeaseRecord, Memo, Orders, Plan, Sighting};

pub struct Server {
    pub plan: Option<Rc<Plan>>,
    pub orders: Orders,
    /// Changes with each write of the plan or the orders.
    pub version: u64,
    /// Every plan that was ever stored.
    pub history: Vec<Rc<Plan>>,
    rolled_back: bool,
    /// When each write epoch was last in the stored plan, as of the last write.
    last_live: BTreeMap<(Instance, Epoch), Instant>,
    pub lease: Option<Sighting>,
    pub fence: Fence,
    pub enforced: Fence,
    /// Edits of the fence, with when each takes effect.
    edits: Vec<(Instant, Fence)>,
}

impl Server {
    pub fn new() -> Self {
        Self {
            plan: Some(Plan::new(Layout::default()).into()),
            orders: Orders::default(),
            version: 0,
            history: Vec::new(),
            rolled_back: false,
            last_live: BTreeMap::new(),
            lease: None,
            fence: Fence::default(),
            enforced: Fence::default(),
            edits: Vec::new(),
        }
    }

    /// Returns the new version.
    pub fn store(&mut self, plan: &Plan, now: Instant) -> u64 {
        let plan = Rc::new(plan.clone());
        self.history.push(plan.clone());
        self.replace(Some(plan), now);
        self.version
    }

    pub fn delete_plan(&mut self, now: Instant) {
        self.replace(None, now);
        self.orders = Orders::default();
    }

    pub fn roll_back(&mut self, copy: Rc<Plan>, now: Instant) {
        self.replace(Some(copy), now);
        self.rolled_back = true;
    }

    pub fn is_rolled_back(&self) -> bool {
        self.rolled_back
    }

    fn replace(&mut self, plan: Option<Rc<Plan>>, now: Instant) {
        let members = self.plan.iter().flat_map(|plan| plan.members().values());
        self.last_live.extend(members.map(|member| ((member.instance, member.write_epoch), now)));
        (self.plan, self.rolled_back) = (plan, false);
        self.version += 1;
    }

    /// When the stored plan stopped naming this write epoch, if it has.
    pub fn ended(&self, instance: Instance, epoch: Epoch) -> Option<Instant> {
        let mut members = self.plan.iter().flat_map(|plan| plan.members().values());
        let live = members.any(|member| (member.instance, member.write_epoch) == (instance, epoch));
        self.last_live.get(&(instance, epoch)).copied().filter(|_| !live)
    }

    /// Writes the manager Lease, and returns what it then says.
    pub fn hold(&mut self, holder: &str, duration: Duration, memo: Option<Memo>) -> Sighting {
        let old = self.lease.take().unwrap_or_default();
        let new = Sighting {
            transitions: old.transitions + i32::from(old.record.holder != holder),
            record: LeaseRecord { holder: holder.into(), renewal: old.record.renewal + 1, duration },
            memo: memo.unwrap_or(old.memo),
        };
        self.lease.insert(new).clone()
    }

    pub fn edit_fence(&mut self, fence: Fence, takes_effect: Instant) {
        self.fence = fence.clone();
        self.edits.push((takes_effect, fence));
    }

    /// An edit that takes effect supersedes the earlier ones.
    pub fn enforce(&mut self, now: Instant) {
        if let Some(last) = self.edits.iter().rposition(|(takes_effect, _)| *takes_effect <= now) {
            self.enforced = self.edits[last].1.clone();
            self.edits.drain(..=last);
        }
    }
}
