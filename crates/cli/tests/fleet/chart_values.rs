//! What the Helm chart makes of its values, with nothing installed.

use std::collections::BTreeSet;

use shoal_controllers::CONTROLLERS;
use shoal_testbed::{Release, harness::prelude::*};

pub fn tests() -> Vec<Test> {
    tests![
        bad_values_fail_by_name,
        every_controller_can_be_named,
        every_option_gives_objects_that_the_server_accepts,
        names_and_common_labels_reach_every_object_and_no_selector,
        accounts_and_roles_can_be_left_out,
        a_registry_replaces_the_repositorys,
        only_the_default_user_becomes_root_for_the_hosts_keys,
        each_term_of_an_affinity_is_kept_to_the_control_plane,
        on_the_hosts_network_no_pod_needs_a_service_or_anothers_port,
        a_shadow_mounts_no_volume_that_holds_a_key,
        the_uninstall_hooks_can_be_left_out,
        a_tenants_pods_and_metrics_lead_to_that_tenant,
        the_readme_names_every_value,
    ]
}

/// The objects that some values give, hooks included.
pub struct Rendered(Vec<Value>);

impl Rendered {
    pub async fn new(t: &Context, values: &Value) -> Result<Self> {
        let output = Release::new(t.cluster(), t.namespace())?.render(values).await?;
        ensure!(output.status.success(), "{}", output.stderr);
        Ok(Self(serde_saphyr::from_multiple(&output.stdout)?))
    }

    fn of_kind(&self, kind: &'static str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |object| object["kind"] == kind)
    }

    /// The coordinators' template, the workers', and then the hooks.
    fn pods(&self) -> impl Iterator<Item = &Value> {
        self.of_kind("Deployment").map(|it| &it["spec"]["template"]).chain(self.of_kind("Pod"))
    }

    pub fn pod_specs(&self) -> Vec<Value> {
        self.pods().map(|pod| pod["spec"].clone()).collect()
    }
}

async fn bad_values_fail_by_name(t: Context) -> Result<()> {
    let release = Release::new(t.cluster(), t.namespace())?;
    for (values, name) in [
        (json!({"takeOver": true}), "takeOver"),
        (json!({"serviceAccount": {"names": {"hook": "default"}}}), "would delete the ServiceAccount default"),
        (json!({"fleet": "Big_Fleet"}), "fleet"),
        (json!({"worker": {"replicas": 0}}), "replicas"),
        (json!({"worker": {"resources": {"limits": {"memory": "1GB"}}}}), "memory"),
        (json!({"coordinator": {"fence": "none"}}), "fence"),
        (json!({"worker": {"extraArgs": ["cluster-cidr=10.0.0.0/8"]}}), "extraArgs"),
        (json!({"worker": {"extraArgs": ["--leader_elect=false"]}}), "worker.extraArgs must not have --leader-elect"),
        (json!({"worker": {"autoscaling": {"minReplicas": 9}}}), "worker.autoscaling.minReplicas"),
        (json!({"leaderElection": {"renewDeadline": "15000ms"}}), "renewDeadline"),
        (json!({"leaderElection": {"resourceName": "beside"}}), "leaderElection.resourceName"),
        (json!({"signingKeys": {"source": "secret"}}), "signingKeys.secretName"),
        (json!({"signingKeys": {"clusterSigningKeyFile": ""}}), "signingKeys.clusterSigningKeyFile"),
        (json!({"controllers": ["*", "-jobs"]}), "controllers has \"-jobs\""),
        (json!({"worker": {"extraArgs": ["--controllers=*"]}}), "set controllers"),
        (json!({"leaderElection": {"retryPeriod": "5ms"}}), "retryPeriod"),
        (json!({"takeover": true}), "signingKeys.source"),
        (json!({"operator": {"image": "sites:1"}}), "set fleet"),
        (json!({"operator": {"image": "sites:1"}, "fleet": "sites"}), "operator.rules"),
        (json!({"takeover": true, "shadow": true}), "a shadow cannot take over"),
        (json!({"fullnameOverride": "Big"}), "fullnameOverride"),
        (json!({"apiServer": {"host": "https://api.example"}}), "host"),
        (json!({"apiServer": {"host": "10.0.0.1:6443"}}), "host"),
        (json!({"serviceAccount": {"names": {"hook": "shoal-worker"}}}), "serviceAccount.names"),
        (json!({"worker": {"extraArgs": ["--kubeconfig=/a"]}}), "set kubeconfig.secretName"),
        (json!({"kubeconfig": {"secretName": "a"}, "signingKeys": {"source": "host"}}), "another cluster's keys"),
        (json!({"kubeconfig": {"secretName": "a"}, "shadow": true}), "set kubeconfig.namespace"),
        (json!({"hostNetwork": true, "networkPolicy": {"enabled": true}}), "networkPolicy"),
        (json!({"hostNetwork": true, "hostPorts": {"workerMetrics": 10360}}), "the port of hostPorts.grpc"),
        (json!({"hostNetwork": true, "worker": {"extraArgs": ["--secure-port=10257"]}}), "kube-controller-manager"),
    ] {
        let output = release.render(&values).await?;
        ensure!(!output.status.success() && output.stderr.contains(name), "{values} gave: {}", output.stderr);
    }
    Ok(())
}

async fn every_controller_can_be_named(t: Context) -> Result<()> {
    let names = CONTROLLERS.iter().flat_map(|it| it.alias.into_iter().chain([it.name]));
    let choices = names.flat_map(|name| [name.to_string(), format!("-{name}-controller")]);
    let values = json!({"controllers": Vec::from_iter(choices), "takeover": true, "forceTakeover": true});
    let output = Release::new(t.cluster(), t.namespace())?.render(&values).await?;
    ensure!(output.stdout.contains("- --force"), "{}", output.stderr);
    Ok(())
}

async fn every_option_gives_objects_that_the_server_accepts(t: Context) -> Result<()> {
    let peers = json!([{"namespaceSelector": {"matchLabels": {"team": "operations"}}}]);
    let digest = format!("sha256:{}", "0".repeat(64));
    let values = json!({
        "image": {"digest": digest},
        "imagePullSecrets": [{"name": "registry"}],
        "takeover": true,
        "controllers": ["job", "cronjob"],
        "leaderElection": {"resourceName": "beside"},
        "signingKeys": {"source": "host"},
        "coordinator": {"fence": "timer", "splitAbove": 2_000_000, "extraEnv": [{"name": "SHOAL_LOG", "value": "debug"}]},
        "worker": {
            "autoscaling": {"enabled": true},
            "podLabels": {"team": "platform"},
            "podAnnotations": {"note": "a: b"},
            "podDisruptionBudget": {"maxUnavailable": "50%"},
            "extraVolumes": [{"name": "more", "emptyDir": {}}],
            "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
        },
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"key": "system", "operator": "Exists"}],
        "ipFamily": "IPv6",
        "apiServer": {"host": "fd00::1"},
        "commonLabels": {"release": "common"},
        "commonAnnotations": {"note": "a: b"},
        "extraObjects": [
            fixtures::config_map("{{ .Release.Name }}-map"),
            "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {{ .Release.Name }}-text",
        ],
        "networkPolicy": {"enabled": true, "adminFrom": peers, "metricsFrom": peers},
        "monitoring": {
            "serviceMonitor": {
                "enabled": true,
                "job": "stock",
                "labels": {"release": "prometheus"},
                "relabelings": [{"action": "labeldrop", "regex": "pod"}],
                "metricRelabelings": [{"action": "labeldrop", "regex": "name"}],
            },
            "prometheusRule": {"enabled": true},
            "dashboard": {"enabled": true},
        },
    });
    let output = Release::new(t.cluster(), t.namespace())?.render(&values).await?;
    ensure!(output.status.success(), "{}", output.stderr);
    for text in ["--split-above=2000000", "--listen=[::]:7443", &format!("shoal@{digest}")] {
        ensure!(output.stdout.contains(text), "nothing says {text}");
    }

    // Admission wants a pod's account to exist, and this server has none of the Prometheus Operator's kinds.
    t.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "shoal-hook"}})).await?;
    let objects: Vec<Value> = serde_saphyr::from_multiple(&output.stdout)?;
    let (foreign, native): (Vec<_>, Vec<_>) =
        objects.into_iter().partition(|object| object["apiVersion"] == "monitoring.coreos.com/v1");
    let monitor = foreign.iter().find(|object| object["kind"] == "ServiceMonitor").context("no ServiceMonitor")?;
    ensure!(monitor["metadata"]["labels"]["release"] == "prometheus", "{monitor}");
    ensure!(monitor["spec"]["endpoints"][0]["relabelings"][0]["replacement"] == "stock", "{monitor}");
    let endpoint = &monitor["spec"]["endpoints"][0];
    ensure!(endpoint["relabelings"][1]["regex"] == "pod" && endpoint["metricRelabelings"][0]["regex"] == "name");
    for name in ["shoal-map", "shoal-text"] {
        ensure!(native.iter().any(|object| object.name() == name), "extraObjects did not give {name}");
    }
    ensure!(foreign.iter().any(|object| object["spec"]["groups"][0]["rules"].is_array()), "there are no alerts");

    let file = t.cluster().dir().join(t.unique("chart.json"));
    std::fs::write(&file, json!({"apiVersion": "v1", "kind": "List", "items": native}).to_string())?;
    let apply = ["apply", "--server-side", "--dry-run=server", "--filename", &file.to_string_lossy()];
    // With no namespace of its own, kubectl takes each object's.
    t.cluster().kubectl("").run_args(&apply).await.map(drop)
}

async fn names_and_common_labels_reach_every_object_and_no_selector(t: Context) -> Result<()> {
    let values = json!({
        "commonLabels": {"team": "platform", "app.kubernetes.io/name": "other"},
        "commonAnnotations": {"note": "kept"},
        "networkPolicy": {"enabled": true},
        "monitoring": {"serviceMonitor": {"enabled": true}, "dashboard": {"enabled": true}},
    });
    for (choice, prefix) in [("nameOverride", "shoal-manager-"), ("fullnameOverride", "manager-")] {
        let rendered = Rendered::new(&t, &values.clone().with(json!({choice: "manager"}))).await?;
        for object in &rendered.0 {
            ensure!(object.name().starts_with(prefix), "{object}");
        }
        for metadata in rendered.0.iter().chain(rendered.pods()).map(|it| &it["metadata"]) {
            ensure!(
                metadata["labels"]["team"] == "platform" && metadata["annotations"]["note"] == "kept",
                "{metadata}"
            );
            ensure!(metadata["labels"]["app.kubernetes.io/name"] == "shoal", "{metadata}");
        }
        for (deployment, component) in rendered.of_kind("Deployment").zip(["coordinator", "worker"]) {
            let released = json!({
                "app.kubernetes.io/name": "shoal",
                "app.kubernetes.io/instance": "shoal",
                "app.kubernetes.io/component": component,
            });
            ensure!(deployment["spec"]["selector"] == json!({"matchLabels": released}), "{deployment}");
        }
    }
    Ok(())
}

async fn accounts_and_roles_can_be_left_out(t: Context) -> Result<()> {
    let values = json!({"serviceAccount": {"create": false, "names": {"worker": "mine"}}});
    let rendered = Rendered::new(&t, &values).await?;
    ensure!(rendered.of_kind("ServiceAccount").count() == 0 && rendered.pod_specs()[1]["serviceAccountName"] == "mine");
    ensure!(rendered.of_kind("ClusterRoleBinding").any(|binding| binding["subjects"][0]["name"] == "mine"));
    ensure!(rendered.of_kind("FlowSchema").all(|schema| schema["spec"].to_string().contains("mine")));

    let values = json!({"rbac": {"create": false}, "serviceAccount": {"annotations": {"role": "manager"}}});
    let rendered = Rendered::new(&t, &values).await?;
    ensure!(rendered.0.iter().all(|object| object["apiVersion"] != "rbac.authorization.k8s.io/v1"));
    ensure!(
        rendered.of_kind("ServiceAccount").filter(|it| it["metadata"]["annotations"]["role"] == "manager").count() == 3
    );
    Ok(())
}

async fn a_registry_replaces_the_repositorys(t: Context) -> Result<()> {
    for repository in ["team/shoal", "ghcr.example/team/shoal"] {
        let image = json!({"registry": "mirror:5000", "repository": repository, "tag": "1"});
        for spec in Rendered::new(&t, &json!({"image": image})).await?.pod_specs() {
            ensure!(spec["containers"][0]["image"] == "mirror:5000/team/shoal:1", "{spec}");
        }
    }
    Ok(())
}

async fn only_the_default_user_becomes_root_for_the_hosts_keys(t: Context) -> Result<()> {
    for (given, coordinator, worker) in
        [(json!({}), 65532, 0), (json!({"runAsUser": 65535}), 65535, 65535), (json!({"runAsUser": 0}), 0, 0)]
    {
        let values = json!({"signingKeys": {"source": "host"}, "podSecurityContext": given});
        for (spec, user) in Rendered::new(&t, &values).await?.pod_specs().iter().zip([coordinator, worker]) {
            let context = &spec["securityContext"];
            ensure!(context["runAsUser"] == user && context["runAsNonRoot"] == (user != 0), "{given} gave {context}");
        }
    }
    Ok(())
}

async fn each_term_of_an_affinity_is_kept_to_the_control_plane(t: Context) -> Result<()> {
    let affinity = |terms: Value| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    let [zone, role] =
        ["zone", "node-role.kubernetes.io/control-plane"].map(|key| json!({"key": key, "operator": "Exists"}));
    let fields = json!([{"key": "metadata.name", "operator": "In", "values": ["a"]}]);
    let given = affinity(json!([{"matchExpressions": [zone]}, {"matchFields": fields}]));
    let kept =
        affinity(json!([{"matchExpressions": [zone, role]}, {"matchFields": fields, "matchExpressions": [role]}]));
    for (on_control_plane, expected) in [(true, &kept), (false, &given)] {
        let values = json!({"runOnControlPlane": on_control_plane, "worker": {"affinity": given}});
        let worker = &Rendered::new(&t, &values).await?.pod_specs()[1];
        ensure!(worker["affinity"] == *expected, "{worker}");
    }
    Ok(())
}

async fn on_the_hosts_network_no_pod_needs_a_service_or_anothers_port(t: Context) -> Result<()> {
    let values = json!({"hostNetwork": true, "apiServer": {"host": "$(HOST_IP)", "port": 8443}});
    let mut ports = Vec::new();
    for spec in Rendered::new(&t, &values).await?.pod_specs() {
        ensure!(spec["hostNetwork"] == true && spec["dnsPolicy"] == "Default", "{spec}");
        let container = &spec["containers"][0];
        // A variable can refer only to an earlier one.
        let address = [
            json!({"name": "HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}),
            json!({"name": "KUBERNETES_SERVICE_HOST", "value": "$(HOST_IP)"}),
            json!({"name": "KUBERNETES_SERVICE_PORT", "value": "8443"}),
        ];
        ensure!(container["env"].as_array().is_some_and(|env| env.ends_with(&address)), "{container}");
        for port in container["ports"].as_array().into_iter().flatten().map(|port| &port["hostPort"]) {
            ensure!(container["args"].to_string().contains(&format!("listen=0.0.0.0:{port}")), "{container}");
            ports.push(port.clone());
        }
    }
    ensure!(ports == [10361, 10360, 10362], "{ports:?}");
    Ok(())
}

async fn a_shadow_mounts_no_volume_that_holds_a_key(t: Context) -> Result<()> {
    let secret = |name| json!({"name": name, "secret": {"secretName": name}});
    let worker = json!({
        "extraArgs": ["--service_account_private_key_file=/etc/keys/sa/tls.key"],
        "extraVolumes": [secret("keys"), secret("other")],
        "extraVolumeMounts": [{"name": "keys", "mountPath": "/etc/keys/"}, {"name": "other", "mountPath": "/etc/key"}],
    });
    let pods = Rendered::new(&t, &json!({"shadow": true, "worker": worker})).await?.pod_specs();
    let spec = pods[1].to_string();
    ensure!(!spec.contains("keys") && spec.matches(r#""name":"other""#).count() == 2, "{spec}");
    Ok(())
}

async fn the_uninstall_hooks_can_be_left_out(t: Context) -> Result<()> {
    for (takeover, expected) in [(false, &[][..]), (true, &["post-install,post-upgrade"])] {
        let Rendered(objects) =
            Rendered::new(&t, &json!({"skipUninstallHooks": true, "takeover": takeover, "forceTakeover": true}))
                .await?;
        let events = objects.iter().filter_map(|object| object["metadata"]["annotations"]["helm.sh/hook"].as_str());
        let events = BTreeSet::from_iter(events);
        ensure!(events.iter().eq(expected), "{events:?}");
    }
    Ok(())
}

async fn a_tenants_pods_and_metrics_lead_to_that_tenant(t: Context) -> Result<()> {
    let values = json!({
        "kubeconfig": {"secretName": "tenant"},
        "apiServer": {"host": "tenant.svc"},
        "monitoring": {"serviceMonitor": {"enabled": true}},
    });
    let rendered = Rendered::new(&t, &values).await?;
    for spec in rendered.pod_specs() {
        let server = json!({"name": "SHOAL_MASTER", "value": "https://tenant.svc:6443"});
        ensure!(spec["containers"][0]["env"].as_array().is_some_and(|env| env.contains(&server)), "{spec}");
    }
    let monitor = rendered.of_kind("ServiceMonitor").next().context("there is no ServiceMonitor")?;
    let rule = &monitor["spec"]["endpoints"][0]["metricRelabelings"][0];
    ensure!(rule["targetLabel"] == "fleet" && rule["replacement"] == format!("{}/shoal", t.namespace()), "{rule}");
    Ok(())
}

async fn the_readme_names_every_value(_: Context) -> Result<()> {
    let values: Value = serde_saphyr::from_str(include_str!("../../../../helm/values.yaml"))?;
    let readme = include_str!("../../../../helm/README.md");
    for name in values.as_object().context("the values are no map")?.keys() {
        ensure!(readme.contains(&format!("`{name}`")) || readme.contains(&format!("`{name}.")), "it lacks {name}");
    }
    Ok(())
}
