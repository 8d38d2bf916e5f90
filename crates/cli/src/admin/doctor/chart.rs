//! The pods that the chart would make from a set of values, as far as where they can run and what they can read.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_runtime::kinds::{Taint, Toleration};

use super::{command_line::pairs, nodes::CONTROL_PLANE};
use crate::admin::cluster::{items, text};

/// The flags for which `signingKeys` has a file's name, in the groups that must be in its directory together.
pub(super) const KEY_FILES: [&[(&str, &str)]; 3] = [
    &[("service-account-private-key-file", "serviceAccountPrivateKeyFile")],
    &[("cluster-signing-cert-file", "clusterSigningCertFile"), ("cluster-signing-key-file", "clusterSigningKeyFile")],
    &[("root-ca-file", "rootCAFile")],
];

const IMAGE_USER: u64 = 65532;

/// Values for the chart, with its defaults filled in.
pub(super) struct Chart(Value);

/// A worker's files.
pub(super) struct Files {
    /// The path in the container that each flag names.
    pub paths: BTreeMap<String, String>,
    pub mounts: Value,
    pub volumes: Value,
}

/// The part of `values.yaml` that matters here.
fn defaults() -> Value {
    let conditions = ["unschedulable", "not-ready", "disk-pressure", "memory-pressure", "pid-pressure"];
    let mut taints = Vec::from(conditions.map(|condition| format!("node.kubernetes.io/{condition}")));
    taints.push("node.cloudprovider.kubernetes.io/uninitialized".into());
    json!({
        "image": {"repository": "shoal"},
        "signingKeys": {
            "source": "none", "hostPath": "/etc/kubernetes/pki", "rootCAFile": "ca.crt",
            "clusterSigningCertFile": "ca.crt", "clusterSigningKeyFile": "ca.key",
            "serviceAccountPrivateKeyFile": "sa.key",
        },
        "kubeconfig": {"key": "kubeconfig"},
        "hostNetwork": false,
        "coordinator": {"replicas": 2},
        "worker": {"replicas": 3},
        "runOnControlPlane": true,
        "toleratedTaints": taints,
        "priorityClassName": "system-cluster-critical",
        "podSecurityContext": {
            "runAsNonRoot": true, "runAsUser": IMAGE_USER, "runAsGroup": IMAGE_USER, "fsGroup": IMAGE_USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "securityContext": {
            "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]},
        },
    })
}

/// As Helm does it: maps merge, null removes, and anything else replaces.
fn overlay(base: &mut Value, given: &Value) {
    let (Some(fields), Some(changes)) = (base.as_object_mut(), given.as_object()) else {
        return base.clone_from(given);
    };
    for (key, value) in changes {
        match value {
            Value::Null => drop(fields.remove(key)),
            _ => overlay(fields.entry(key).or_insert(Value::Null), value),
        }
    }
}

impl Chart {
    pub fn with(values: &Value) -> Self {
        let mut all = defaults();
        if values.is_object() {
            overlay(&mut all, values);
        }
        Self(all)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let yaml = std::fs::read_to_string(path).map_err(|error| anyhow!("cannot read {name}: {error}"))?;
        let values: Value =
            serde_saphyr::from_str(&yaml).map_err(|error| anyhow!("{name} is not valid YAML: {error}"))?;
        ensure!(
            values.is_null() || (values.is_object() && values["kind"].is_null()),
            "{name} holds no values for the chart"
        );
        Ok(Self::with(&values))
    }

    /// Whether the fleet manages another cluster than the one that runs its pods.
    pub fn is_hosted(&self) -> bool {
        !text(&self.0["kubeconfig"]["secretName"]).is_empty()
    }

    fn is_shadow(&self) -> bool {
        self.0["shadow"] == true
    }

    pub fn wants_control_plane(&self) -> bool {
        self.0["runOnControlPlane"] == true && !self.is_hosted()
    }

    pub fn node_selector(&self) -> BTreeMap<String, String> {
        let mut selector = BTreeMap::<String, String>::deserialize(&self.0["nodeSelector"]).unwrap_or_default();
        selector.entry("kubernetes.io/os".into()).or_insert("linux".into());
        selector
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        let (key, blocks_only_new_pods) = (taint.key.as_str(), !taint.evicts());
        let is_of_a_role = match key {
            CONTROL_PLANE | "node-role.kubernetes.io/master" => blocks_only_new_pods,
            "node-role.kubernetes.io/etcd" | "CriticalAddonsOnly" => true,
            _ => false,
        };
        let is_listed = items(&self.0["toleratedTaints"]).iter().any(|listed| listed == key);
        let given = Vec::<Toleration>::deserialize(&self.0["tolerations"]).unwrap_or_default();
        let lacks_pod_network = [Taint::NOT_READY, "node.kubernetes.io/network-unavailable"].contains(&key);
        (lacks_pod_network && self.0["hostNetwork"] == true)
            || (is_of_a_role && self.wants_control_plane())
            || (is_listed && blocks_only_new_pods && !self.is_shadow())
            || given.iter().any(|toleration| toleration.tolerates(taint))
    }

    /// On the nodes' network, two pods of one component would want the same port.
    pub fn nodes_needed(&self) -> u64 {
        let (coordinator, worker) = (&self.0["coordinator"], &self.0["worker"]);
        let workers = match worker["autoscaling"]["enabled"] == true {
            true => worker["autoscaling"]["maxReplicas"].as_u64().unwrap_or(8),
            false => worker["replicas"].as_u64().unwrap_or(1),
        };
        if self.0["hostNetwork"] == true { workers.max(coordinator["replicas"].as_u64().unwrap_or(1)) } else { 1 }
    }

    /// The security context of a worker's pod.
    pub fn security(&self) -> Value {
        let mut security = Value::Object(self.0["podSecurityContext"].as_object().cloned().unwrap_or_default());
        let user = security["runAsUser"].as_u64().unwrap_or(IMAGE_USER);
        let reads_host_keys = self.0["signingKeys"]["source"] == "host" && !self.is_shadow();
        security["runAsUser"] = json!(if reads_host_keys && user == IMAGE_USER { 0 } else { user });
        if security["runAsUser"] == 0 {
            security["runAsNonRoot"] = json!(false);
        }
        security
    }

    pub fn files(&self) -> Files {
        let (worker, keys, kubeconfig) = (&self.0["worker"], &self.0["signingKeys"], &self.0["kubeconfig"]);
        let (mut paths, mut mounts, mut volumes) = (BTreeMap::new(), Vec::new(), Vec::new());
        let mut add = |flag: &str, file: &str, mut volume: Value| {
            let (name, directory) = (format!("shoal-{flag}"), format!("/etc/shoal/{flag}"));
            let path = format!("{directory}/{file}");
            mounts.push(
                json!({"name": name, "mountPath": if volume["hostPath"].is_null() { &directory } else { &path }}),
            );
            volume["name"] = json!(name);
            volumes.push(volume);
            paths.insert(flag.to_owned(), path);
        };
        let secret = |name: &Value| json!({"secret": {"secretName": name, "defaultMode": 0o440}});
        if self.is_hosted() {
            add("kubeconfig", text(&kubeconfig["key"]), secret(&kubeconfig["secretName"]));
        }
        // A shadow gets no key.
        if !self.is_shadow() {
            let named = KEY_FILES.into_iter().flatten().map(|(flag, value)| (*flag, text(&keys[*value])));
            for (flag, file) in named.filter(|(_, file)| !file.is_empty()) {
                match text(&keys["source"]) {
                    "host" => {
                        add(flag, file, json!({"hostPath": {"path": Path::new(text(&keys["hostPath"])).join(file)}}))
                    }
                    "secret" => add(flag, file, secret(&keys["secretName"])),
                    _ => {}
                }
            }
            let words = Vec::from_iter(items(&worker["extraArgs"]).iter().map(|word| text(word).to_owned()));
            paths
                .extend(pairs(&words).0.into_iter().filter(|(flag, path)| flag.ends_with("-file") && !path.is_empty()));
            mounts.extend_from_slice(items(&worker["extraVolumeMounts"]));
            volumes.extend_from_slice(items(&worker["extraVolumes"]));
        }
        Files { paths, mounts: mounts.into(), volumes: volumes.into() }
    }

    /// A pod that admission judges as it would a worker's, which asks for more than the others.
    pub fn worker_pod(&self) -> Value {
        let Files { mounts, volumes, .. } = self.files();
        let container = json!({
            "name": "worker",
            "image": self.0["image"]["repository"],
            "securityContext": self.0["securityContext"],
            "volumeMounts": mounts,
        });
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"generateName": "shoal-worker-"},
            "spec": {
                "containers": [container],
                "hostNetwork": self.0["hostNetwork"],
                "priorityClassName": if self.is_shadow() { "" } else { text(&self.0["priorityClassName"]) },
                "securityContext": self.security(),
                "volumes": volumes,
            },
        })
    }
}

#[test]
fn the_defaults_are_the_chart_s() {
    let chart: Value = serde_saphyr::from_str(include_str!("../../../../../helm/values.yaml")).unwrap();
    let mut overlaid = chart.clone();
    overlay(&mut overlaid, &defaults());
    assert_eq!(overlaid, chart);
}
