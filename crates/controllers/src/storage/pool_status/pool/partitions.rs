//! How many partitions of each type a pool could still give. They overlap, so each draws on counters that all share.

use std::collections::BTreeMap;

use shoal_runtime::{
    Text,
    kinds::{
        Quantity,
        described_slice::{CounterSet, DescribedDevice},
        pool_status_request::PartitionStatus,
    },
};
use shoal_seams::HashSet;

use super::{MAX_SUMMARY, Pool};

/// Amounts, by the names of their set and their counter.
type Counters<'a> = BTreeMap<(&'a Text, &'a Text), Quantity>;

/// The partitions of one type.
struct Partitions<'a> {
    cost: Counters<'a>,
    total: usize,
    unused: usize,
}

/// The summary, or why there can be none. `default` is the attribute to go by if no slice names one.
pub(super) fn summarize(
    pool: &Pool,
    default: Option<&Text>,
    in_use: &HashSet<&Text>,
) -> Result<Vec<PartitionStatus>, String> {
    let slices = || pool.slices.iter().filter(|slice| !slice.devices.is_empty());
    let default = if slices().any(|slice| slice.partition_type_attribute.is_some()) { None } else { default };
    let typed: Vec<_> = slices()
        .filter_map(|slice| Some((slice.partition_type_attribute.as_ref().or(default)?, &slice.devices)))
        .collect();
    if !typed.is_empty() && pool.slices.iter().all(|slice| slice.shared_counters.is_empty()) {
        return Err(format!(
            "PartitionTypeMissing: pool {pool} declares partitionTypeAttribute but publishes no sharedCounters"
        ));
    }

    let mut types = BTreeMap::new();
    for (attribute, devices) in typed {
        for device in devices.iter().filter(|device| !device.consumes_counters.is_empty()) {
            let Some(name) = type_of(device, attribute, pool.driver) else {
                return Err(format!(
                    "PartitionTypeMissing: device {:?} in pool {pool} does not carry partition type attribute {attribute:?}",
                    device.name
                ));
            };
            let cost = counters(&device.consumes_counters);
            let alike = types.entry((attribute, name)).or_insert_with(|| Partitions {
                cost: cost.clone(),
                total: 0,
                unused: 0,
            });
            if alike.cost != cost {
                return Err(format!(
                    "PartitionCostMismatch: devices of partition type {name:?} in pool {pool} consume different counters"
                ));
            }
            alike.total += 1;
            alike.unused += usize::from(!in_use.contains(&device.name));
        }
    }
    if types.len() > MAX_SUMMARY {
        return Err(format!(
            "PartitionSummaryOverCap: pool {pool} has {} partition types, exceeding the maximum of {MAX_SUMMARY}",
            types.len()
        ));
    }

    let left = left_over(pool, in_use);
    let status = |((attribute, name), partitions): ((&Text, &Text), Partitions)| PartitionStatus {
        attribute: attribute.clone(),
        name: name.clone(),
        total: partitions.total,
        allocatable: partitions.fitting(&left),
    };
    Ok(types.into_iter().map(status).collect())
}

impl Partitions<'_> {
    /// How many of the unused ones fit at once.
    fn fitting(&self, left: &Counters) -> usize {
        let fit =
            |count: &i64| self.cost.iter().all(|(key, cost)| left.get(key).is_some_and(|left| *cost * *count <= *left));
        (1..).take(self.unused).take_while(fit).count()
    }
}

/// An attribute in the driver's own domain may be given without it.
fn type_of<'a>(device: &'a DescribedDevice, attribute: &str, driver: &str) -> Option<&'a Text> {
    let bare = || device.attributes.get(attribute.strip_prefix(driver)?.strip_prefix('/')?);
    device.attributes.get(attribute).or_else(bare)?.string.as_ref()
}

/// What the pool's counters hold beyond what its devices in use take.
fn left_over<'a>(pool: &Pool<'a>, in_use: &HashSet<&Text>) -> Counters<'a> {
    let mut left = counters(pool.slices.iter().flat_map(|slice| &slice.shared_counters));
    for device in pool.devices().filter(|device| in_use.contains(&device.name)) {
        for (key, cost) in counters(&device.consumes_counters) {
            left.entry(key).and_modify(|left| *left = *left - cost);
        }
    }
    left
}

fn counters<'a>(sets: impl IntoIterator<Item = &'a CounterSet>) -> Counters<'a> {
    let of_set = |set: &'a CounterSet| set.counters.iter().map(move |(name, amount)| ((&set.name, name), amount.value));
    sets.into_iter().flat_map(of_set).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::storage::pool_status::pool::{
        Accounting,
        tests::{BY_DEVICE, status},
    };

    fn partition(name: &str, size: Option<&str>, memory: &str) -> Value {
        let cost = json!({"counterSet": "card", "counters": {"memory": {"value": memory}}});
        json!({"name": name, "attributes": {"size": {"string": size}}, "consumesCounters": [cost]})
    }

    fn card() -> Value {
        json!({"sharedCounters": [{"name": "card", "counters": {"memory": {"value": "8Gi"}}}]})
    }

    #[test]
    fn a_partition_in_use_leaves_less_room_for_every_type() {
        let half = |name| partition(name, Some("half"), "4Gi");
        let slices =
            [card(), json!({"devices": [partition("all", Some("full"), "8Gi"), half("0"), half("1"), half("2")]})];
        let attribute = "gpu/size".into();
        let by_size = Accounting::ByDevice { rules: &[], partition_attribute: Some(&attribute) };
        let summary = |[full, half]: [u8; 2]| {
            json!([
                {"attribute": "gpu/size", "type": "full", "total": 1, "allocatable": full},
                {"attribute": "gpu/size", "type": "half", "total": 3, "allocatable": half},
            ])
        };
        assert_eq!(status(&slices, &[], by_size)["partitionSummary"], summary([1, 2]));
        assert_eq!(status(&slices, &[json!({"device": "0"})], by_size)["partitionSummary"], summary([0, 1]));
        assert_eq!(status(&slices, &[], BY_DEVICE).get("partitionSummary"), None);
    }

    #[test]
    fn a_pool_that_contradicts_itself_is_still_counted() {
        let slice = |second| json!({"partitionTypeAttribute": "gpu/size", "devices": [partition("0", Some("half"), "4Gi"), second]});
        for (slices, error) in [
            (vec![slice(partition("1", Some("half"), "4Gi"))], "PartitionTypeMissing: pool gpu/a declares"),
            (vec![card(), slice(partition("1", None, "4Gi"))], "PartitionTypeMissing: device \"1\" in pool gpu/a"),
            (
                vec![card(), slice(partition("1", Some("half"), "2Gi"))],
                "PartitionCostMismatch: devices of partition type \"half\"",
            ),
        ] {
            let status = status(&slices, &[], BY_DEVICE);
            assert!(status["validationError"].as_str().unwrap().starts_with(error), "{status}");
            assert_eq!((status.get("partitionSummary"), &status["availableDevices"]), (None, &json!(2)));
        }
    }
}
