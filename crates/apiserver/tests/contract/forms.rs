//! Discovery and the encodings, as shoal's own client and decoders read them.

use std::fmt::Debug;

use http::Method;
use serde_json::{Value, json};
use shoal_client::{Client, Discovery};
use shoal_kinds::{
    Decode, Lease, Metadata, Node, Payload, Pod, Wire,
    wire::{Encoding, EventType, ListDecoder, WatchDecoder, pb},
};
use shoal_sharding::KubeVersion;

use crate::{context::*, fixtures::*, server::Server, tests};

tests![
    discovery_describes_each_kind_alike,
    discovery_is_not_sent_twice,
    an_administrator_may_do_everything,
    a_pod_is_the_same_in_protobuf,
    a_node_is_the_same_in_protobuf,
    a_lease_is_the_same_in_protobuf,
    lists_and_watches_come_in_every_form,
    metadata_comes_alone_in_json_too,
    a_status_comes_in_protobuf_too,
    a_status_says_what_is_missing,
];

fn shoals_client(server: &Server) -> Client {
    let client = server.client();
    Client::from_service(tower::service_fn(move |request| {
        let client = client.clone();
        async move { client.send(request).await }
    }))
}

async fn payload(t: &Context, method: Method, target: &str, wire: Wire) -> Payload {
    let response = t.with("accept", wire.accept()).send(method, target, Value::Null).await;
    assert_eq!(Encoding::of(response.headers()), Encoding::Protobuf);
    Payload::unwrap_envelope(Encoding::Protobuf, whole(response).await).unwrap()
}

/// Stores `object` with its status, and decodes it. A copy of it in a new server in memory must decode alike: where the
/// server under test is the real one, that compares the two encoders on every field that shoal reads.
async fn decode_twins<K: Decode + PartialEq + Debug>(
    t: &Context,
    resource: &str,
    object: Value,
    meta: fn(&mut K) -> &mut shoal_kinds::Meta,
) -> K {
    let target = format!("{resource}/{}", name(&object));
    let store = async |t: &Context, object: Value| {
        let mut stored = t.create(resource, object.clone()).await.unwrap();
        if !object["status"].is_null() {
            stored = t.patch(MERGE, &format!("{target}/status"), json!({"status": object["status"]})).await.unwrap();
        }
        let mut decoded = K::decode(&payload(t, Method::GET, &target, K::WIRE).await).unwrap();
        let meta = meta(&mut decoded);
        let identity = json!({"uid": std::mem::take(&mut meta.uid), "resourceVersion": std::mem::take(&mut meta.resource_version)});
        assert_has(&stored["metadata"], identity);
        assert_eq!(stored["metadata"]["creationTimestamp"], json!(meta.creation_timestamp.take()));
        (with(stored, json!({"metadata": {"resourceVersion": null}})), decoded)
    };
    let (stored, decoded) = store(t, object).await;
    assert_eq!(store(&t.beside(Server::in_memory(true), "").await, stored).await.1, decoded);
    decoded
}

async fn discovery_describes_each_kind_alike(t: Context) {
    let client = shoals_client(&t.server);
    let version = client.version().await.unwrap();
    assert!(KubeVersion::supported().any(|supported| supported == version));

    let discovery = Discovery::new(client);
    let served = discovery.refresh().await.unwrap();
    let in_memory = Discovery::new(shoals_client(&Server::in_memory(true))).refresh().await.unwrap();
    assert!(in_memory.resolve("apps", "Deployment").is_some() && in_memory.resolve("", "Pod").is_some());
    for resource in &in_memory.resources {
        let kind = &resource.kind;
        let found = served.resolve(&kind.group, &kind.name).unwrap();
        assert_eq!((&found.kind, &found.verbs), (kind, &resource.verbs));
        assert!(discovery.kinds_in(&kind.group, &kind.version).await.unwrap().contains(kind));
    }
}

async fn discovery_is_not_sent_twice(t: Context) {
    let t = t.with("accept", "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList");
    let first = t.send(Method::GET, "/api", Value::Null).await;
    let again = t.with("if-none-match", first.headers()["etag"].to_str().unwrap());
    assert_eq!(again.send(Method::GET, "/api", Value::Null).await.status(), 304);
}

async fn an_administrator_may_do_everything(t: Context) {
    let review = async |resource, spec| {
        t.create(&format!("/apis/authorization.k8s.io/v1/{resource}"), json!({"spec": spec})).await.unwrap()
    };
    let access = review("selfsubjectaccessreviews", json!({"resourceAttributes": {"verb": "get", "resource": "pods"}}));
    assert_eq!(access.await["status"]["allowed"], true);
    let rules = review("selfsubjectrulesreviews", json!({"namespace": "*"})).await;
    let everything = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"]});
    assert!(rules["status"]["resourceRules"].as_array().unwrap().contains(&everything), "{rules}");
    assert_eq!(whole(t.send(Method::GET, "/readyz", Value::Null).await).await, "ok");
}

async fn a_pod_is_the_same_in_protobuf(t: Context) {
    let at = "2026-01-02T03:04:05Z";
    let resources = json!({"requests": {"cpu": "100m"}, "limits": {"memory": "1Gi"}});
    let ports = json!([{"name": "http", "containerPort": 80}]);
    let on_node = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n2"]}]});
    let term = json!({"topologyKey": "zone", "namespaceSelector": {}});
    let spec = json!({
        "nodeName": "n1",
        "hostname": "h",
        "subdomain": "s",
        "restartPolicy": "OnFailure",
        "activeDeadlineSeconds": 9,
        "containers": [{"name": "main", "image": "web:1", "ports": ports, "resources": resources}],
        "initContainers": [{"name": "side", "image": "web:1", "restartPolicy": "Always"}],
        "tolerations": [{"key": "k", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": -1}],
        "volumes": [
            {"name": "claim", "persistentVolumeClaim": {"claimName": "data"}},
            {"name": "ebs", "awsElasticBlockStore": {"volumeID": "vol-1", "readOnly": true}},
            {"name": "gce", "gcePersistentDisk": {"pdName": "disk", "partition": 2}},
            {"name": "fc", "fc": {"targetWWNs": ["500a0982991b8dc5"], "lun": 1}},
        ],
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}},
            "podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": term}]},
        },
    });
    let status = json!({
        "phase": "Running",
        "startTime": at,
        "podIP": "10.0.0.1",
        "podIPs": [{"ip": "10.0.0.1"}],
        "conditions": [{"type": "Ready", "status": "True", "reason": "Fine", "lastTransitionTime": at}],
        "containerStatuses": [{"name": "main", "restartCount": 2, "state": {"terminated": {"exitCode": 3, "finishedAt": at}}}],
        "initContainerStatuses": [{"name": "side", "state": {"running": {}}}],
    });
    let meta = json!({"name": "a", "labels": {"k": "v"}, "finalizers": ["x.io/a"], "ownerReferences": [owner("x")]});
    let object = json!({"metadata": meta, "spec": spec, "status": status});
    let pod = decode_twins(&t, "pods", object, |pod: &mut Pod| &mut pod.meta).await;
    assert!(pod.is_ready() && pod.has_running_container && pod.meta.controller().is_some());
    assert_eq!((&*pod.node_name, &*pod.ips[0], &*pod.claim_volumes[0].claim), ("n1", "10.0.0.1", "data"));
    assert_eq!((pod.containers[0].restart_count, pod.start_time), (2, at.parse().ok()));
}

async fn a_node_is_the_same_in_protobuf(t: Context) {
    let at = "2026-01-02T03:04:05Z";
    let taints = json!([{"key": "k", "value": "v", "effect": "NoExecute", "timeAdded": at}]);
    let spec = json!({"unschedulable": true, "podCIDR": "10.1.0.0/24", "podCIDRs": ["10.1.0.0/24"], "taints": taints});
    let status = json!({
        "allocatable": {"cpu": "4"},
        "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": at, "lastTransitionTime": at}],
        "volumesInUse": ["disk"],
        "volumesAttached": [{"name": "disk", "devicePath": "/dev/a"}],
    });
    let object = with(named(&t.namespace), json!({"spec": spec, "status": status}));
    let node = decode_twins(&t, "nodes", object, |node: &mut Node| &mut node.meta).await;
    assert!(node.is_ready() && node.unschedulable);
    assert_eq!((&*node.pod_cidrs[0], &*node.allocatable_cpu, node.heartbeat), ("10.1.0.0/24", "4", at.parse().ok()));
}

async fn a_lease_is_the_same_in_protobuf(t: Context) {
    let at = "2026-01-02T03:04:05.678901Z";
    let object =
        with(named("a"), json!({"spec": {"holderIdentity": "h", "leaseDurationSeconds": 15, "renewTime": at}}));
    let lease = decode_twins(&t, "leases", object, |lease: &mut Lease| &mut lease.meta).await;
    assert_eq!(lease.renew_time, at.parse().ok());
}

async fn lists_and_watches_come_in_every_form(t: Context) {
    let first = version(&t.create("pods", pod("a")).await.unwrap());
    t.create("pods", pod("b")).await.unwrap();
    let last = version(&t.delete("pods/b", Value::Null).await.unwrap());
    let name = |payload: &Payload| Metadata::decode(payload).unwrap().meta.name.to_string();

    for (wire, encoding) in
        [(Wire::Json, Encoding::Json), (Wire::Protobuf, Encoding::Protobuf), (Wire::Metadata, Encoding::Protobuf)]
    {
        let response = t.with("accept", wire.accept_list()).send(Method::GET, "pods", Value::Null).await;
        assert_eq!(Encoding::of(response.headers()), encoding);
        let mut list = ListDecoder::new(encoding);
        list.push(&whole(response).await);
        let items: Vec<_> = std::iter::from_fn(|| list.next_item().unwrap()).collect();
        assert_eq!(Vec::from_iter(items.iter().map(name)), ["a"]);
        assert!(list.finish().unwrap().0 >= last);
        if encoding == Encoding::Protobuf {
            assert_eq!(items[0].protobuf::<pb::Pod>().unwrap().spec.is_some(), wire == Wire::Protobuf);
        }

        let target = format!("pods?watch=true&timeoutSeconds=1&resourceVersion={first}");
        let response = t.with("accept", wire.accept()).send(Method::GET, &target, Value::Null).await;
        let mut watch = WatchDecoder::new(Encoding::of(response.headers()));
        watch.push(&whole(response).await);
        let events = std::iter::from_fn(|| watch.next_event().unwrap()).map(|it| (it.event_type, name(&it.object)));
        let wanted = [EventType::Applied, EventType::Applied, EventType::Deleted].map(|it| (it, "b".to_owned()));
        assert_eq!(Vec::from_iter(events), wanted);
    }
}

async fn metadata_comes_alone_in_json_too(t: Context) {
    let created = t.create("pods", pod("a")).await.unwrap();
    let partial = t.with("accept", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1").get("pods/a").await;
    let wanted =
        json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": created["metadata"]});
    assert_eq!(partial, Ok(wanted));
}

async fn a_status_comes_in_protobuf_too(t: Context) {
    t.create("configmaps", named("a")).await.unwrap();
    assert!(!payload(&t, Method::GET, "configmaps/a", Wire::Protobuf).await.is_status());
    assert!(payload(&t, Method::DELETE, "configmaps/a", Wire::Metadata).await.is_status());

    let too_large = "pods?resourceVersion=1000000000&resourceVersionMatch=NotOlderThan";
    let status: pb::Status = payload(&t, Method::GET, too_large, Wire::Protobuf).await.protobuf().unwrap();
    assert_eq!((status.code, &*status.reason), (504, "Timeout"));
    assert_eq!(status.details.unwrap().causes[0].reason, "ResourceVersionTooLarge");
}

async fn a_status_says_what_is_missing(t: Context) {
    for accept in [Wire::Json.accept(), Pod::WIRE.accept()] {
        for (method, target, body, missing) in [
            (Method::GET, "replicasets/a", Value::Null, "replicasets.apps"),
            (Method::POST, "/api/v1/namespaces/missing/configmaps", named("a"), "namespaces"),
        ] {
            let response = t.with("accept", accept).send(method, target, body).await;
            let payload = Payload::unwrap_envelope(Encoding::of(response.headers()), whole(response).await).unwrap();
            assert_eq!(&*shoal_client::Status::decode(&payload).unwrap().resource, missing);
        }
    }
}
