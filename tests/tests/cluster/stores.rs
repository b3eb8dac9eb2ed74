//! Models from a real S3 server and a real registry, which run beside the node.

use std::net::IpAddr;

use plimsoll_tests::models::{LLAMA3_ROPE, tiny};
use plimsoll_tests::stores::{Bucket, Layer, Registry, files_of};
use serde_json::{Value, json};

use crate::harness::{NODE, Namespace, assert_says, kubectl, text};

/// A registry's name cannot hold an IPv6 address.
fn node_ipv4() -> Option<IpAddr> {
    let addresses = kubectl(&["get", "node", NODE, "--output=jsonpath={.status.addresses[*].address}"]);
    addresses.split(' ').filter_map(|it| it.parse().ok()).find(IpAddr::is_ipv4)
}

fn half_of_the_model() -> u64 {
    files_of(&tiny(LLAMA3_ROPE)).iter().map(|(_, contents)| contents.len() as u64).sum::<u64>() / 2
}

fn secret(name: &str, kind: &str, entries: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "type": kind, "stringData": entries})
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_model_in_a_bucket_answers_through_a_cut_and_its_faults_are_named() {
    let (bucket, namespace) = (Bucket::start(crate::hub::node_address()), Namespace::new("bucket"));
    let (uri, mut keys) = (bucket.upload("tiny", &tiny(LLAMA3_ROPE)), Value::from_iter(bucket.env()));
    namespace.apply(&secret("right", "Opaque", keys.clone()));
    keys["AWS_SECRET_ACCESS_KEY"] = "wrong".into();
    namespace.apply(&secret("wrong", "Opaque", keys));
    let model = namespace.deploy("chat", json!({"model": {"uri": uri, "credentialsSecret": {"name": "wrong"}}}));
    assert_says(&model.reaches("Stalled=True ModelAccessDenied"), &["SignatureDoesNotMatch", "credentialsSecret"]);

    bucket.link.cut_after(half_of_the_model());
    model.edit(json!({"model": {"credentialsSecret": {"name": "right"}}}));
    model.serves();
    let answer = model.api().complete(8);
    assert!(!bucket.link.mend());

    std::thread::sleep(std::time::Duration::from_secs(1));
    bucket.put("tiny/generation_config.json", "{}");
    model.scale(2);
    let message = model.reaches("Stalled=True ModelChanged");
    assert_says(&message, &["generation_config.json", "spec.model.fingerprint"]);
    let fingerprint = &message.split_once("have the fingerprint ").expect("it gives theirs").1[..32];
    model.edit(json!({"model": {"fingerprint": fingerprint}, "replicas": 1}));
    model.serves();
    assert_eq!((text(&model.status()["model"]["commit"]), model.api().complete(8)), (fingerprint, answer));
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_modelcar_answers_through_a_cut_with_the_pods_pull_secret_and_stays_pinned() {
    let Some(address) = node_ipv4() else { return plimsoll_tests::skip("the cluster has no IPv4") };
    let (registry, namespace) = (Registry::start(address), Namespace::new("registry"));
    let (uri, digest) =
        registry.push("tiny", "v1", &[Layer::of_image("models/", &files_of(&tiny(LLAMA3_ROPE)), "tar")]);
    let config = json!({".dockerconfigjson": registry.docker_config()});
    namespace.apply(&secret("pull", "kubernetes.io/dockerconfigjson", config));
    let plain_http = json!({"name": "PLIMSOLL_INSECURE_REGISTRIES", "value": registry.link.address});
    let pod = json!({"env": [plain_http], "imagePullSecrets": [{"name": "pull"}]});
    let model = namespace.deploy("chat", json!({"model": {"uri": uri}, "replicas": 0, "pod": pod}));
    model.reaches("Ready=True ScaledToZero");

    registry.push("tiny", "v1", &[]);
    registry.link.cut_after(half_of_the_model());
    model.scale(1);
    model.serves();
    assert!(!model.api().complete(8).is_empty() && !registry.link.mend());
    assert_eq!(model.status()["model"]["commit"], digest);
}
