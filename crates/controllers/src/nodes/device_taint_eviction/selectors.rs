//! The class and the CEL selectors by which a rule of 1.34 can narrow its devices. Later versions have neither.

use shoal_runtime::{
    Cache, Context, EventType, ObjectKey, Result, Text,
    kinds::{
        described_slice::{DescribedDevice, DescribedSlice},
        devices::{DeviceClass, DeviceSelector, DeviceTaintRule, ResourceSlice},
    },
};

use super::{
    cel::{
        Unsupported, {self},
    },
    confirm,
};

/// Whether a device of `slice` passes the class and the selectors of a rule that names it.
pub(super) async fn admit(
    rule: &DeviceTaintRule,
    slice: &ResourceSlice,
    device: &Text,
    rules: &Cache<DeviceTaintRule>,
    classes: &Cache<DeviceClass>,
    cx: &Context,
) -> Result<bool> {
    let Some(filter) = &rule.spec.device_selector else { return Ok(false) };
    let class = match filter.device_class_name.clone().map(|name| classes.get(&ObjectKey::cluster_scoped(name))) {
        Some(None) => return Ok(false),
        class => class.flatten(),
    };
    confirm(class.as_deref(), cx).await?;
    let selectors: Vec<_> = class.iter().flat_map(|class| &class.spec.selectors).chain(&filter.selectors).collect();
    if selectors.is_empty() {
        return Ok(true);
    }
    let described = cx.api::<DescribedSlice>().get(&slice.meta.key()).await?;
    let device = described.iter().flat_map(|slice| &slice.spec.devices).find(|it| it.name == *device);
    let Some(device) = device else { return Ok(false) };
    Ok(pass_all(&selectors, &slice.spec.driver, device).unwrap_or_else(|Unsupported| {
        let message = "No pod is evicted: shoal cannot evaluate a CEL selector of this rule or its class";
        cx.event(rules.kind(), &rule.meta, EventType::Warning, "CELUnsupported", message);
        false
    }))
}

/// One selector that fails settles it, even beside one that cannot be evaluated.
fn pass_all(selectors: &[&DeviceSelector], driver: &str, device: &DescribedDevice) -> Result<bool, Unsupported> {
    let verdicts: Vec<_> = selectors.iter().map(|it| cel::selects(&it.cel.expression, driver, device)).collect();
    if verdicts.contains(&Ok(false)) {
        Ok(false)
    } else {
        verdicts.into_iter().find(Result::is_err).unwrap_or(Ok(true))
    }
}

#[cfg(test)]
mod tests {
    use shoal_runtime::kinds::devices::CelSelector;

    use super::*;

    #[test]
    fn a_device_must_pass_every_selector() {
        let judge = |expressions: [&str; 2]| {
            let selectors = expressions.map(|it| DeviceSelector { cel: CelSelector { expression: it.into() } });
            pass_all(&selectors.each_ref(), "gpu", &DescribedDevice::default())
        };
        assert_eq!(judge(["true", "device.driver == 'gpu'"]), Ok(true));
        assert_eq!(judge(["true", "1 + 1 == 2"]), Err(Unsupported));
        assert_eq!(judge(["1 + 1 == 2", "false"]), Ok(false));
    }
}
