//! `/configz`: a worker's settings, laid out as stock's KubeControllerManagerConfiguration.

use serde_json::{Value, json};
use shoal_sharding::KubeVersion;

use super::FlagValues;

const GROUP: &str = "kubecontrollermanager.config.k8s.io";

/// Stock's fields up to 1.34. A value such as `"--cluster-name"` stands for that flag's. The others say what shoal does
/// whatever its flags are.
const TEMPLATE: &str = include_str!("configz.json");

/// The parts whose fields begin in lower case from 1.36, when the page became a versioned object.
const TAGGED: [&str; 4] = ["ClientConnection", "LeaderElection", "Debugging", "LeaderMigration"];

pub(super) fn page(flags: &FlagValues, version: KubeVersion) -> Value {
    let mut config: Value = serde_json::from_str(TEMPLATE).expect("the template is a constant, and valid");
    if version >= KubeVersion::v1(35) {
        config["DeviceTaintEvictionController"] =
            json!({"ConcurrentSyncs": "--concurrent-device-taint-eviction-syncs"});
    }
    if version >= KubeVersion::v1(36) {
        config["ResourceClaimController"] = json!({"ConcurrentSyncs": "--concurrent-resourceclaim-syncs"});
        make_versioned(&mut config);
    }
    fill(&mut config, flags);

    let ranges = flags.get("service-cluster-ip-range").and_then(Value::as_str).unwrap_or_default();
    let (primary, secondary) = ranges.split_once(',').unwrap_or((ranges, ""));
    config["NodeIPAMController"]["ServiceCIDR"] = primary.into();
    config["NodeIPAMController"]["SecondaryServiceCIDR"] = secondary.into();
    json!({GROUP: config})
}

fn fill(template: &mut Value, flags: &FlagValues) {
    if let Some(fields) = template.as_object_mut() {
        fields.values_mut().for_each(|field| fill(field, flags));
    } else if let Some(value) = template.as_str().and_then(|text| flags.get(text.strip_prefix("--")?)) {
        // Only numbers lack a default, and leave the choice to shoal.
        *template = if value.is_null() { 0.into() } else { value.clone() };
    }
}

fn make_versioned(config: &mut Value) {
    config["kind"] = "KubeControllerManagerConfiguration".into();
    config["apiVersion"] = format!("{GROUP}/v1alpha1").into();
    for part in TAGGED {
        lower_initials(&mut config["Generic"][part], |_| true);
    }
    lower_initials(&mut config["AttachDetachController"], |name| name == "DisableForceDetachOnTimeout");
}

fn lower_initials(part: &mut Value, is_chosen: fn(&str) -> bool) {
    let Value::Object(fields) = part.take() else { return };
    let respell = |name: String| match name.as_str() {
        other if !is_chosen(other) => name,
        "QPS" => "qps".into(),
        _ => name[..1].to_lowercase() + &name[1..],
    };
    *part = fields.into_iter().map(|(name, value)| (respell(name), value)).collect();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(flags: &str, minor: u16) -> Value {
        page(&FlagValues::of_worker(flags), KubeVersion::v1(minor))[GROUP].take()
    }

    #[test]
    fn every_flag_in_the_template_exists() {
        let text = config("", 37).to_string();
        assert!(!text.contains("\"--"), "{text}");
    }

    #[test]
    fn the_layout_follows_the_version() {
        let [old, new] = [34, 36].map(|minor| config("--kube-api-qps=7 --concurrent-resourceclaim-syncs=3", minor));
        assert_eq!([&old["Generic"]["ClientConnection"]["QPS"], &new["Generic"]["ClientConnection"]["qps"]], [7, 7]);
        assert_eq!(new["Generic"]["LeaderElection"]["leaseDuration"], "15s");
        assert_eq!(new["ResourceClaimController"]["ConcurrentSyncs"], 3);
        assert!(old["kind"].is_null() && new["kind"] == "KubeControllerManagerConfiguration");
    }
}
