//! Before an install: whether the chart's pods would be admitted, find a node, and read their keys.

mod keys;
mod placement;

use serde_json::Value;
use shoal_api::ClusterError;

use super::{Check, Finding, Severity, StockPod, chart::Chart, from_stock::Translation, nodes::Node};
use crate::admin::{
    Remote,
    cluster::{Cluster, Resource},
};

const VALUES: Check = Check("values");
const ADMISSION: Check = Check("admission");

/// Checks the `given` values, or else those that `--from-stock` would print.
pub(super) async fn findings(remote: &Remote, given: Option<&Chart>) -> Vec<Finding> {
    let (cluster, namespace) = (remote.cluster(), remote.directory.namespace());
    let (stock, nodes) = tokio::join!(StockPod::list(&cluster), Node::list(&cluster));
    // The check of stock reports a failure to list it.
    let stock = stock.unwrap_or_default();
    let target = InstallTarget { cluster: &cluster, namespace, nodes: &nodes, stock: &stock };
    match (given, stock.first()) {
        (Some(chart), _) => target.examine(chart).await,
        (None, Some(first)) => {
            let mut translation = Translation::of(first);
            translation.suit(nodes.as_deref().unwrap_or_default());
            let cure = "take that flag from stock; `shoal takeover` otherwise needs --force";
            let obstacles = translation.obstacles.iter().map(|obstacle| VALUES.warning(obstacle, cure));
            obstacles.chain(target.examine(&Chart::with(&translation.values)).await).collect()
        }
        (None, None) => {
            let unknown = VALUES.note(
                "with no pod of stock's to take values from, the chart's defaults are checked",
                "check your own with --values FILE",
            );
            // The values that get installed may well differ.
            let soften = |finding: Finding| match finding.result {
                Severity::Fault => Finding { result: Severity::Warning, ..finding },
                _ => finding,
            };
            [unknown]
                .into_iter()
                .chain(target.examine(&Chart::with(&Value::Null)).await.into_iter().map(soften))
                .collect()
        }
    }
}

/// Where the chart would be installed.
struct InstallTarget<'a> {
    cluster: &'a Cluster,
    namespace: &'a str,
    nodes: &'a Result<Vec<Node>, ClusterError>,
    stock: &'a [StockPod],
}

impl InstallTarget<'_> {
    async fn examine(&self, chart: &Chart) -> Vec<Finding> {
        let nodes = self.nodes.as_deref().unwrap_or_default();
        let suitable = Vec::from_iter(nodes.iter().filter(|node| placement::suits(chart, node)));
        let (admission, keys) = tokio::join!(self.admission(chart), keys::findings(self, chart, &suitable));
        [placement::finding(chart, self.nodes), admission].into_iter().chain(keys).collect()
    }

    /// Asks by a dry run, as a namespace's labels do not show the API server's own default for Pod Security.
    async fn admission(&self, chart: &Chart) -> Finding {
        let namespace = self.namespace;
        let path = format!("{}?dryRun=All", Resource::PODS.path(Some(namespace)));
        match self.cluster.post(&path, &chart.worker_pod()).await {
            Ok(Some(_)) => ADMISSION.ok(format!("namespace {namespace} admits a pod like a worker's")),
            Ok(None) => ADMISSION.note(format!("there is no namespace {namespace} yet"), "create it, and check again"),
            Err(ClusterError::Refused(_, said)) => match said.split_once("violates PodSecurity") {
                Some((_, why)) => ADMISSION.fault(
                    format!("namespace {namespace} refuses a worker, which violates PodSecurity{why}"),
                    "label the namespace pod-security.kubernetes.io/enforce=privileged, or keep the keys in a Secret",
                ),
                None => ADMISSION.warning(
                    format!("a dry run of a pod like a worker's was refused: {said}"),
                    "make sure that this would not hold for the chart's own pods",
                ),
            },
            Err(error) => ADMISSION.not_made(&error),
        }
    }
}
