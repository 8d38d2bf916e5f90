//! Counts the devices of one pool.

mod partitions;

use std::{collections::BTreeMap, sync::Arc};

use shoal_runtime::{
    Text,
    kinds::{
        Quantity, Taint,
        allocated_claim::DeviceShare,
        described_slice::{DescribedDevice, DescribedSlice, DescribedSliceSpec},
        devices::{DeviceId, DeviceTaintRule},
        pool_status_request::{CapacityStatus, PoolStatus, ShareableStatus},
    },
};
use shoal_seams::HashSet;

/// The most entries that the API accepts in a summary.
const MAX_SUMMARY: usize = 32;

/// The most bytes that it accepts in `validationError`.
const MAX_ERROR: usize = 256;

/// How devices are counted.
#[derive(Clone, Copy)]
pub(super) enum Accounting<'a> {
    /// In 1.36, each allocation takes one device, and none is unavailable.
    ByAllocation,
    /// From 1.37, a shared device counts once, a tainted one is unavailable, and there are summaries.
    ByDevice { rules: &'a [Arc<DeviceTaintRule>], partition_attribute: Option<&'a Text> },
}

/// The newest generation of a pool, and what claims hold of it.
#[derive(derive_more::Display)]
#[display("{driver}/{name}")]
pub(super) struct Pool<'a> {
    pub driver: &'a Text,
    name: &'a Text,
    generation: i64,
    pub slices: Vec<&'a DescribedSliceSpec>,
    shares: Vec<&'a DeviceShare>,
}

impl<'a> Pool<'a> {
    /// The pools that a driver's slices make up, by name.
    pub(super) fn gather(driver: &'a Text, slices: &'a [DescribedSlice]) -> Vec<Self> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for DescribedSlice { spec, .. } in slices {
            by_name.entry(&spec.pool.name).or_default().push(spec);
        }
        let newest = |(name, mut slices): (_, Vec<&'a DescribedSliceSpec>)| {
            let generation = slices.iter().map(|slice| slice.pool.generation).max()?;
            slices.retain(|slice| slice.pool.generation == generation);
            Some(Self { driver, name, generation, slices, shares: Vec::new() })
        };
        by_name.into_iter().filter_map(newest).collect()
    }

    /// Gives each of the pools that were [gathered](Self::gather) its own among `shares`.
    pub(super) fn allocate(pools: &mut [Self], shares: impl Iterator<Item = &'a DeviceShare>) {
        for share in shares {
            if let Ok(at) = pools.binary_search_by_key(&(&share.driver, &share.pool), |pool| (pool.driver, pool.name)) {
                pools[at].shares.push(share);
            }
        }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.slices.iter().all(|slice| slice.pool.resource_slice_count <= self.slices.len())
    }

    pub(super) fn devices(&self) -> impl Iterator<Item = &'a DescribedDevice> {
        self.slices.iter().flat_map(|slice| &slice.devices)
    }

    pub(super) fn status(&self, accounting: Accounting) -> PoolStatus {
        let node = self.slices.first().and_then(|slice| slice.node_name.clone());
        let mut status = PoolStatus {
            driver: self.driver.clone(),
            pool_name: self.name.clone(),
            generation: self.generation,
            node_name: if self.slices.iter().all(|slice| slice.node_name == node) { node } else { None },
            resource_slice_count: self.slices.len(),
            total_devices: self.devices().count(),
            allocated_devices: self.shares.len(),
            ..PoolStatus::default()
        };
        if let Accounting::ByDevice { rules, partition_attribute } = accounting {
            let in_use: HashSet<_> = self.consuming_shares().map(|share| &share.device).collect();
            status.allocated_devices = in_use.len();
            status.unavailable_devices = self.devices().filter(|device| self.is_tainted(device, rules)).count();
            let partitions = partitions::summarize(self, partition_attribute, &in_use);
            let shareable = self.shareable(&in_use);
            status.shareable_summary = shareable.as_ref().ok().cloned().flatten();
            match partitions.and_then(|partitions| shareable.map(|_| partitions)) {
                Ok(partitions) => status.partition_summary = partitions,
                Err(mut error) => {
                    error.truncate(error.floor_char_boundary(MAX_ERROR));
                    status.validation_error = Some(error);
                }
            }
        }
        status.available_devices =
            status.total_devices.saturating_sub(status.allocated_devices + status.unavailable_devices);
        status
    }

    /// All but those with admin access.
    fn consuming_shares(&self) -> impl Iterator<Item = &'a DeviceShare> {
        self.shares.iter().copied().filter(|share| !share.admin_access)
    }

    fn is_tainted(&self, device: &DescribedDevice, rules: &[Arc<DeviceTaintRule>]) -> bool {
        let id = DeviceId { driver: self.driver, pool: self.name, device: &device.name };
        let imposed = rules.iter().filter(|rule| rule.names(id)).map(|rule| &rule.spec.taint);
        device
            .taints
            .iter()
            .chain(imposed)
            .any(|taint| matches!(taint.effect.as_str(), "NoSchedule" | Taint::NO_EXECUTE))
    }

    /// The capacity of the devices that several claims can hold at once, if there are any.
    fn shareable(&self, in_use: &HashSet<&Text>) -> Result<Option<ShareableStatus>, String> {
        let devices: Vec<_> = self.devices().filter(|device| device.allow_multiple_allocations).collect();
        if devices.is_empty() {
            return Ok(None);
        }
        let mut totals = BTreeMap::<&Text, Quantity>::new();
        for (name, amount) in devices.iter().flat_map(|device| &device.capacity) {
            let total = totals.entry(name).or_default();
            *total = *total + amount.value;
        }
        if totals.len() > MAX_SUMMARY {
            return Err(format!(
                "ShareableSummaryOverCap: pool {self} has {} shareable capacity keys, exceeding the maximum of \
                 {MAX_SUMMARY}",
                totals.len()
            ));
        }
        let capacity = |(name, total): (&Text, Quantity)| {
            let consumed = self.consuming_shares().filter_map(|it| it.consumed_capacity.get(name).copied()).sum();
            CapacityStatus {
                name: name.clone(),
                total,
                consumed,
                available: (total - consumed).max(Quantity::default()),
            }
        };
        let used = devices.iter().filter(|device| in_use.contains(&device.name)).count();
        Ok(Some(ShareableStatus {
            fully_available_devices: devices.len() - used,
            partially_available_devices: used,
            capacity: totals.into_iter().map(capacity).collect(),
        }))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    pub const BY_DEVICE: Accounting = Accounting::ByDevice { rules: &[], partition_attribute: None };

    /// The status of the pool `gpu/a`, whose slices have these specs.
    pub fn status(specs: &[Value], shares: &[Value], accounting: Accounting) -> Value {
        let in_pool = |mut value: Value, key: &str, pool: Value| {
            value.as_object_mut().unwrap().entry(key).or_insert(pool);
            value["driver"] = json!("gpu");
            value
        };
        let slice = |spec: &Value| json!({"metadata": {}, "spec": in_pool(spec.clone(), "pool", json!({"name": "a"}))});
        let slices: Vec<_> = specs.iter().map(|spec| from_value(slice(spec)).unwrap()).collect();
        let shares: Vec<_> =
            shares.iter().map(|it| from_value(in_pool(it.clone(), "pool", json!("a"))).unwrap()).collect();
        let driver = "gpu".into();
        let mut pools = Pool::gather(&driver, &slices);
        Pool::allocate(&mut pools, shares.iter());
        json!(pools[0].status(accounting))
    }

    #[test]
    fn from_1_37_a_device_counts_once_and_a_tainted_one_is_unavailable() {
        let tainted = |name, effect| json!({"name": name, "taints": [{"effect": effect}]});
        let devices =
            json!([{"name": "0"}, {"name": "1"}, {"name": "2"}, tainted("3", "NoSchedule"), tainted("4", "None")]);
        let outdated = json!({"pool": {"name": "a", "generation": -1}, "devices": [{"name": "9"}]});
        let shares = [
            json!({"device": "0"}),
            json!({"device": "0"}),
            json!({"device": "1", "adminAccess": true}),
            json!({"device": "1", "pool": "b"}),
        ];
        let rule =
            json!({"metadata": {}, "spec": {"deviceSelector": {"device": "2"}, "taint": {"effect": "NoExecute"}}});
        let rules = [Arc::new(from_value(rule).unwrap())];
        let counts = |accounting| {
            let status = status(&[json!({"devices": devices}), outdated.clone()], &shares, accounting);
            ["total", "allocated", "unavailable", "available"].map(|it| status[format!("{it}Devices")].clone())
        };
        assert_eq!(counts(Accounting::ByAllocation), [5, 3, 0, 2]);
        assert_eq!(counts(Accounting::ByDevice { rules: &rules, partition_attribute: None }), [5, 1, 2, 2]);
    }

    #[test]
    fn shareable_capacity_is_summed() {
        let device =
            |name| json!({"name": name, "allowMultipleAllocations": true, "capacity": {"memory": {"value": "8Gi"}}});
        let slices = [json!({"devices": [device("0"), device("1"), {"name": "whole"}]})];
        let share = json!({"device": "0", "consumedCapacity": {"memory": "3Gi"}});
        let capacity = json!({"name": "memory", "total": "16Gi", "consumed": "6Gi", "available": "10Gi"});
        assert_eq!(
            status(&slices, &[share.clone(), share], BY_DEVICE)["shareableSummary"],
            json!({"fullyAvailableDevices": 1, "partiallyAvailableDevices": 1, "capacity": [capacity]})
        );
        assert_eq!(status(&slices, &[], Accounting::ByAllocation).get("shareableSummary"), None);
    }
}
