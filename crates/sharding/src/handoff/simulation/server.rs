//! What the API server keeps for the fleet: the plan with its orders, the manager Lease, and the fence.

use std::{rc::Rc, time::Duration};

use shoal_seams::Instant;

use crate::{Fence, Layout, LeaseRecord, ManagerLeaseRecord, Orders, OutageHistory, Plan};

pub struct Server {
    pub plan: Option<Rc<Plan>>,
    pub orders: Orders,
    /// Changes with each write of the plan or the orders.
    pub version: u64,
    /// Every plan that was ever stored.
    pub history: Vec<Rc<Plan>>,
    rolled_back: bool,
    pub lease: Option<ManagerLeaseRecord>,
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

            lease: None,
            fence: Fence::default(),
            enforced: Fence::default(),
            edits: Vec::new(),
        }
    }

    /// Returns the new version.
    pub fn store(&mut self, plan: &Plan) -> u64 {
        let plan = Rc::new(plan.clone());
        self.history.push(plan.clone());
        self.replace(Some(plan));
        self.version
    }

    pub fn delete_plan(&mut self) {
        self.replace(None);
        self.orders = Orders::default();
    }

    pub fn roll_back(&mut self, copy: Rc<Plan>) {
        self.replace(Some(copy));
        self.rolled_back = true;
    }

    pub fn is_rolled_back(&self) -> bool {
        self.rolled_back
    }

    fn replace(&mut self, plan: Option<Rc<Plan>>) {
        (self.plan, self.rolled_back) = (plan, false);
        self.version += 1;
    }

    /// Writes the manager Lease, and returns what it then says.
    pub fn hold(&mut self, holder: &str, duration: Duration, history: Option<OutageHistory>) -> ManagerLeaseRecord {
        let old = self.lease.take().unwrap_or_default();
        let new = ManagerLeaseRecord {
            transitions: old.transitions + i32::from(old.record.holder != holder),
            record: LeaseRecord { holder: holder.into(), renewal: old.record.renewal + 1, duration },
            history: history.unwrap_or(old.history),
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
