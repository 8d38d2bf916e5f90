//! The values that come from where stock runs, and not from its flags.

use serde_json::json;
use shoal_runtime::kinds::Taint;

use super::{Translation, push};
use crate::admin::{
    cluster::{items, words},
    doctor::{
        StockPod,
        chart::Chart,
        command_line::flag,
        mounts::{Mount, Origin},
        nodes::Node,
    },
};

/// Gardener's network policies let a pod reach DNS and the API server by labels that start like this.
const NETWORK_LABELS: &str = "networking.";

impl Translation {
    /// If stock's `kubeconfig` is in a Secret, it manages another cluster than its own. The fleet then does the same
    /// from beside it, and this returns true.
    pub(super) fn host_beside(&mut self, stock: &StockPod, kubeconfig: &str) -> bool {
        let Some(mount) = Mount::holding(&stock.mounts(), kubeconfig) else { return false };
        let Some(Origin::Secret { name, key }) = mount.origin(kubeconfig) else { return false };
        self.values["kubeconfig"] = json!({"secretName": name, "key": key});
        // The kubeconfig names the volume's other files by their paths, as Gardener's does its token.
        if mount.sources().len() > 1 {
            self.copy_mount("coordinator", mount);
            self.copy_mount("worker", mount);
        }

        // Beside its API server, as under Kamaji, stock uses loopback. Other pods need the Service of the same name.
        let mut commands = items(&stock.spec()["containers"]).iter().map(words);
        if let Some(server) = commands.find(|words| words.first().is_some_and(|it| it.ends_with("kube-apiserver"))) {
            let server = Vec::from_iter(server.into_iter().map(String::from));
            let port = flag(&server, "secure-port").and_then(|port| port.parse::<u16>().ok()).unwrap_or(6443);
            self.values["apiServer"] =
                json!({"host": format!("{}.{}.svc", stock.name, stock.namespace()), "port": port});
        }

        // The chart's own class would rank one tenant with the management cluster's system.
        self.values["priorityClassName"] = json!(stock.spec()["priorityClassName"].as_str().unwrap_or_default());
        for field in ["nodeSelector", "tolerations"].into_iter().filter(|field| !stock.spec()[field].is_null()) {
            self.values[field] = stock.spec()[field].clone();
        }
        let labels = stock.labels().as_object().into_iter().flatten();
        for (key, value) in labels.filter(|(key, _)| key.starts_with(NETWORK_LABELS)) {
            self.values["commonLabels"][key] = value.clone();
        }
        true
    }

    /// Suits the pods to the control-plane nodes among `nodes`.
    pub(in crate::admin::doctor) fn suit(&mut self, nodes: &[Node]) {
        let nodes = Vec::from_iter(nodes.iter().filter(|node| node.is_control_plane()));
        // Cluster API drains a node until no pod is left, and the fleet's would come back to it.
        if nodes.iter().any(|node| node.is_cluster_api_machine) {
            self.values["commonLabels"]["cluster.x-k8s.io/drain"] = json!("skip");
        }
        // No taint keeps a static pod off its node. One that every such node has is taken to mark the role.
        let chart = Chart::with(&self.values);
        let marks_the_role = |taint: &&Taint| {
            let has_it = |node: &&Node| node.taints.iter().any(|it| it.key == taint.key && it.effect == taint.effect);
            !taint.key.starts_with("node.kubernetes.io/") && nodes.iter().all(has_it)
        };
        for taint in nodes.iter().take(1).flat_map(|node| &node.taints).filter(marks_the_role) {
            if !chart.tolerates(taint) {
                let toleration = json!({"key": taint.key, "operator": "Exists", "effect": taint.effect});
                push(&mut self.values["tolerations"], toleration);
            }
        }
    }
}
