//! `shoal doctor --from-stock`: stock's command line, as values for the chart.
//!
//! Each flag becomes a value, is passed on to the workers, or is left out with the reason. The worker's own parser is
//! the judge, so what is passed on is known to start.

mod files;
mod surroundings;

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use shoal_api::MANAGER_NAMESPACE;
use shoal_controllers::settings::go;
use shoal_coordinator::STOCK_LEASE;
use shoal_daemon::{FleetFlags, stock};

use super::{
    StockPod,
    command_line::{flag, pairs},
    nodes::Node,
};
use crate::admin::{
    Format, Remote, Unmet,
    output::{Show, yaml},
    printable,
};

/// Stands for the pods in the cluster, in the place of a file.
pub const CLUSTER: &str = "";

#[derive(Default, Serialize)]
#[serde(transparent)]
pub(super) struct Translation {
    pub values: Value,
    /// From a reason to the flags that are left out for it.
    #[serde(skip)]
    left_out: BTreeMap<String, Vec<String>>,
    /// What stock does and the fleet would not.
    #[serde(skip)]
    pub obstacles: Vec<String>,
}

pub(super) async fn run(fleet: &FleetFlags, source: &str, format: Format) -> Result<()> {
    let translation = match source {
        CLUSTER => from_cluster(fleet).await?,
        "-" => from_text(std::io::read_to_string(std::io::stdin()), "standard input")?,
        path => from_text(std::fs::read_to_string(path), path)?,
    };
    format.print(&translation)?;
    let obstacles = translation.obstacles.join("\n");
    ensure!(obstacles.is_empty(), Unmet(format!("the values leave out what cannot be carried over:\n{obstacles}")));
    Ok(())
}

async fn from_cluster(fleet: &FleetFlags) -> Result<Translation> {
    let cluster = Remote::new(fleet).await?.cluster();
    cluster.get("/version").await?;
    let pods = StockPod::list(&cluster).await?;
    let nodes = Node::list(&cluster).await.unwrap_or_else(|error| {
        eprintln!("warning: the values are not suited to the nodes: {}", printable(&error.to_string()));
        Vec::new()
    });
    let Some(first) = pods.first() else {
        ensure!(
            !nodes.iter().any(|node| node.is_k3s),
            "k3s runs kube-controller-manager in no pod, and logs its flags: on a server, run \
             `journalctl --unit k3s | shoal doctor --from-stock -`"
        );
        bail!(
            "no pod of kube-controller-manager is to be seen: name a file that has its Pod, its Deployment or its \
             command line, as --from-stock=FILE"
        );
    };
    for other in pods.iter().filter(|pod| pod.flags != first.flags) {
        eprintln!(
            "warning: these are the flags of {}, and {} has others",
            printable(&first.name),
            printable(&other.name)
        );
    }
    let mut translation = Translation::of(first);
    translation.suit(&nodes);
    Ok(translation)
}

fn from_text(text: std::io::Result<String>, source: &str) -> Result<Translation> {
    let text = text.map_err(|error| anyhow!("cannot read {source}: {error}"))?;
    Ok(Translation::of(&StockPod::read(&text)?))
}

/// What stock does with these `words`, and no fleet can.
pub(super) fn refusals(words: &[String]) -> Vec<String> {
    Translation::of_flags(words).0.obstacles
}

impl Translation {
    pub(super) fn of(stock: &StockPod) -> Self {
        let (mut this, files) = Self::of_flags(&stock.flags);
        let is_hosted = flag(&stock.flags, "kubeconfig").is_some_and(|path| this.host_beside(stock, path));
        for name in ["kubeconfig", "master"].into_iter().filter(|name| flag(&stock.flags, name).is_some()) {
            let reason = if is_hosted {
                "kubeconfig and apiServer lead to the API server"
            } else {
                "the pods use their ServiceAccounts"
            };
            this.leave_out(name.into(), reason);
        }
        this.mount(stock, files);
        this
    }

    /// Also returns the path that each flag for a file names, which is yet to be mounted.
    fn of_flags(words: &[String]) -> (Self, BTreeMap<String, String>) {
        let (mut this, mut files) = (Self { values: json!({}), ..Self::default() }, BTreeMap::new());
        let (pairs, rest) = pairs(words);
        // A shell's redirection, or the rest of a unit, is no loss.
        if let Some(word) = rest.iter().find(|word| word.starts_with("--") || word.starts_with('$')) {
            this.obstacles.push(format!("{word} and what follows are unread: give the command line as `ps` shows it"));
        }
        for (name, value) in pairs {
            let flag = format!("--{name}={value}");
            let warnings = match shoal_daemon::check_worker_flag(&flag) {
                Ok(warnings) => warnings,
                Err(refusal) => {
                    let said = refusal.to_string();
                    this.obstacles.push(said.lines().next().unwrap_or_default().trim_start_matches("error: ").into());
                    continue;
                }
            };
            match name.as_str() {
                "kubeconfig" | "master" => {}
                "kube-api-qps" | "kube-api-burst" => this.leave_out(name, "shoal adapts its rate to the API server"),
                _ if stock::is_for_the_secure_port(&name) => {
                    this.leave_out(name, "the chart's pods serve probes and metrics on a port of their own");
                }
                "controllers" => value.split(',').for_each(|it| push(&mut this.values["controllers"], json!(it))),
                "leader-elect" | "leader-elect-resource-name" | "leader-elect-resource-namespace" => {
                    if go::boolean(&value) != Ok(true) && ![STOCK_LEASE, MANAGER_NAMESPACE].contains(&value.as_str()) {
                        this.obstacles.push(format!("with {flag}, stock would act together with the fleet: remove it"));
                    }
                }
                "leader-elect-lease-duration" => this.set_timer("leaseDuration", &value),
                "leader-elect-renew-deadline" => this.set_timer("renewDeadline", &value),
                "leader-elect-retry-period" => this.set_timer("retryPeriod", &value),
                _ if stock::foreign_flags().any(|arg| arg.get_id() == name.as_str()) => {
                    let reason = warnings.first().and_then(|warning| warning.split_once(": "));
                    this.leave_out(name, reason.map_or("shoal does that anyway", |(_, reason)| reason));
                }
                _ if name.ends_with("-file") => drop(files.insert(name, value)),
                _ => this.pass_on(&name, &value),
            }
        }
        files.retain(|_, path| !path.is_empty());
        (this, files)
    }

    fn pass_on(&mut self, name: &str, value: &str) {
        push(&mut self.values["worker"]["extraArgs"], json!(format!("--{name}={value}")));
    }

    fn leave_out(&mut self, name: String, reason: &str) {
        self.left_out.entry(reason.into()).or_default().push(format!("--{name}"));
    }

    /// The chart takes only seconds and milliseconds.
    fn set_timer(&mut self, key: &str, value: &str) {
        let millis = go::period(value).unwrap_or_default().as_millis();
        let text = if millis.is_multiple_of(1000) { format!("{}s", millis / 1000) } else { format!("{millis}ms") };
        self.values["leaderElection"][key] = json!(text);
    }
}

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    }
}

impl Show for Translation {
    fn show(&self, _wide: bool) -> String {
        let heading =
            "Values for shoal's chart, from kube-controller-manager's flags. Add image.repository.".to_owned();
        let left_out =
            self.left_out.iter().map(|(reason, flags)| format!("Left out, as {reason}: {}", flags.join(" ")));
        let obstacles = self.obstacles.iter().map(|obstacle| format!("NOT CARRIED OVER: {obstacle}"));
        let comments = [heading].into_iter().chain(left_out).chain(obstacles);
        // JSON is YAML too.
        let values = yaml(&self.values).unwrap_or_else(|_| self.values.to_string());
        comments.map(|comment| format!("# {}\n", printable(&comment))).chain([values]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translate(flags: &str) -> Translation {
        Translation::of(
            &StockPod::read(&format!("ExecStart=/usr/bin/env /bin/kube-controller-manager \\\n {flags}")).unwrap(),
        )
    }

    #[test]
    fn each_flag_is_a_value_an_argument_or_left_out() {
        let translation = translate(
            "--controllers '*,-ttl' --controllers=tokencleaner --allocate_node_cidrs -v 2 --profiling --leader-elect \
             --leader-elect-lease-duration=1m --leader-elect-retry-period=1.5s --bind-address=::1 --kube-api-qps=50",
        );
        let expected = json!({
            "controllers": ["*", "-ttl", "tokencleaner"],
            "leaderElection": {"leaseDuration": "60s", "retryPeriod": "1500ms"},
            "worker": {"extraArgs": ["--allocate-node-cidrs=true", "--v=2"]},
        });
        assert_eq!(serde_saphyr::from_str::<Value>(&translation.show(false)).unwrap(), expected);
        let mut left_out: Vec<_> = translation.left_out.into_values().flatten().collect();
        left_out.sort();
        assert_eq!(left_out, ["--bind-address", "--kube-api-qps", "--profiling"]);
        assert!(translation.obstacles.is_empty());
    }

    #[test]
    fn keys_outside_the_one_directory_are_mounted_one_by_one() {
        let Translation { values, .. } = translate(
            "--service-account-private-key-file=/pki/sa.key --root-ca-file=/ca/ca.crt \
             --cluster-signing-cert-file=/ca/ca.crt --cluster-signing-key-file=/pki/ca.key",
        );
        let keys = json!({
            "source": "host", "hostPath": "/pki", "serviceAccountPrivateKeyFile": "sa.key",
            "rootCAFile": "", "clusterSigningCertFile": "", "clusterSigningKeyFile": "",
        });
        assert_eq!(values["signingKeys"], keys);
        let count = |list: &str| values["worker"][list].as_array().unwrap().len();
        assert_eq!(["extraArgs", "extraVolumes", "extraVolumeMounts"].map(count), [3, 2, 2]);
    }

    #[test]
    fn no_flag_is_lost_in_silence() {
        let whole = translate("-v2 \\\r\n # a comment \n --allocate-node-cidrs > log");
        assert_eq!(whole.values["worker"]["extraArgs"], json!(["--v=2", "--allocate-node-cidrs=true"]));
        assert!(whole.obstacles.is_empty());
        for flags in ["--profiling $MORE", "--v=2 # why --allocate-node-cidrs"] {
            assert!(translate(flags).obstacles[0].contains("are unread"), "{flags}");
        }
    }

    #[test]
    fn what_cannot_be_carried_over_is_named() {
        let Translation { values, obstacles, .. } = translate("--cloud-provider=aws --leader-elect=false --novelty=1");
        assert_eq!(values, json!({}));
        for (obstacle, flag) in obstacles.iter().zip(["--cloud-provider", "--leader-elect", "--novelty"]) {
            assert!(obstacle.contains(flag), "{obstacle}");
        }
        assert_eq!(obstacles.len(), 3);
    }

    #[test]
    fn a_key_is_mounted_from_where_stock_s_volume_has_it() {
        let translate = |volume: Value| {
            let container = json!({
                "command": ["kube-controller-manager", "--service-account-private-key-file=/keys/sa.key"],
                "volumeMounts": [{"name": "keys", "mountPath": "/keys"}],
            });
            Translation::of(&StockPod::of(&json!({"spec": {"containers": [container], "volumes": [volume]}})).unwrap())
        };
        let moved = translate(json!({"name": "keys", "hostPath": {"path": "/srv/pki"}}));
        assert_eq!(moved.values["signingKeys"]["hostPath"], "/srv/pki");
        let unknown = translate(json!({"name": "keys", "emptyDir": {}}));
        assert!(unknown.values == json!({}) && unknown.obstacles[0].contains("/keys/sa.key"));
    }

    #[test]
    fn only_a_taint_that_marks_the_control_plane_is_tolerated() {
        let node = |keys: &[&str]| Node {
            labels: [(super::super::nodes::CONTROL_PLANE.into(), "true".into())].into(),
            taints: keys
                .iter()
                .map(|key| serde_json::from_value(json!({"key": key, "effect": "NoExecute"})).unwrap())
                .collect(),
            ..Node::default()
        };
        let shared = ["dedicated", "CriticalAddonsOnly", "node.kubernetes.io/unreachable"];
        let mut translation = translate("--v=2");
        translation.suit(&[node(&[&shared[..], &["repairs"]].concat()), node(&shared), Node::default()]);
        assert_eq!(
            translation.values["tolerations"],
            json!([{"key": "dedicated", "operator": "Exists", "effect": "NoExecute"}])
        );
    }
}
