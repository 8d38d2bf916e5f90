//! Which taints a device bears, and how long a claim puts up with them.

use jiff::Timestamp;
use shoal_runtime::kinds::{Taint, Toleration};

use super::cel::{self, Unsupported};
use crate::{
    kinds::devices::{Device, DeviceClass, DeviceFilter, ResourceSliceSpec},
    nodes::eviction::expiry,
};

/// Whether a rule's filter takes in the device. `class` is the one that it names, if that exists.
pub(super) fn applies(
    filter: &DeviceFilter,
    class: Option<&DeviceClass>,
    slice: &ResourceSliceSpec,
    device: &Device,
) -> Result<bool, Unsupported> {
    let names = [(&filter.driver, &slice.driver), (&filter.pool, &slice.pool.name), (&filter.device, &device.name)];
    let is_named = names.into_iter().all(|(wanted, name)| wanted.as_ref().is_none_or(|wanted| wanted == name));
    if !is_named || (filter.device_class_name.is_some() && class.is_none()) {
        return Ok(false);
    }
    let selectors = class.into_iter().flat_map(|class| &class.spec.selectors).chain(&filter.selectors);
    let verdicts: Vec<_> = selectors.map(|it| cel::selects(&it.cel.expression, &slice.driver, device)).collect();
    if verdicts.contains(&Ok(false)) {
        Ok(false)
    } else {
        verdicts.into_iter().find(Result::is_err).unwrap_or(Ok(true))
    }
}

/// When the taint drives a claim's pods away, if ever. Unlike with a Node's, a toleration must name the effect, one
/// that lasts for ever wins, and otherwise the shortest does.
pub(super) fn deadline(taint: &Taint, tolerations: &[Toleration]) -> Option<Timestamp> {
    let matching = tolerations.iter().filter(|it| it.effect == Taint::NO_EXECUTE && it.tolerates(taint));
    let seconds: Vec<_> = matching.map(|toleration| toleration.toleration_seconds).collect::<Option<_>>()?;
    let added = taint.time_added.filter(|_| taint.evicts())?;
    // A taint can be dated ahead, to announce maintenance.
    Some(expiry(added, seconds.into_iter().min().unwrap_or(0)).max(added))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::nodes::testing::{second, taint};

    #[test]
    fn a_lasting_toleration_wins_and_then_the_shortest() {
        let deadline = |effect, tolerations: &[(&str, Option<i64>)]| {
            let toleration = |&(effect, seconds): &(&str, Option<i64>)| {
                from_value(json!({"operator": "Exists", "effect": effect, "tolerationSeconds": seconds})).unwrap()
            };
            deadline(&taint("k", effect, Some(100)), &tolerations.iter().map(toleration).collect::<Vec<_>>())
        };
        assert_eq!(deadline("NoExecute", &[("", None)]), Some(second(100)));
        assert_eq!(deadline("NoExecute", &[("NoExecute", Some(60)), ("NoExecute", Some(9))]), Some(second(110)));
        assert_eq!(deadline("NoExecute", &[("NoExecute", Some(60)), ("NoExecute", None)]), None);
        assert_eq!(deadline("NoSchedule", &[]), None);
    }

    #[test]
    fn a_device_must_pass_every_part_of_a_filter() {
        let slice: ResourceSliceSpec =
            from_value(json!({"driver": "gpu", "pool": {"name": "a"}, "devices": [{"name": "0"}]})).unwrap();
        let judge = |filter: Value| applies(&from_value(filter).unwrap(), None, &slice, &slice.devices[0]);
        let cel = |expression: &str| json!({"cel": {"expression": expression}});
        assert_eq!(judge(json!({"driver": "gpu", "pool": "a", "device": "0"})), Ok(true));
        assert_eq!(judge(json!({"driver": "gpu", "pool": "b"})), Ok(false));
        assert_eq!(judge(json!({"deviceClassName": "missing"})), Ok(false));
        assert_eq!(judge(json!({"selectors": [cel("true"), cel("1 + 1 == 2")]})), Err(Unsupported));
        assert_eq!(judge(json!({"selectors": [cel("1 + 1 == 2"), cel("false")]})), Ok(false));
    }
}
