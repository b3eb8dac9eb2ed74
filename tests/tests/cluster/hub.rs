//! Models from a hub, which a stand-in plays on the node's address.

use std::fs::Permissions;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;

use plimsoll_tests::hub::StandInHub;
use plimsoll_tests::models::{LLAMA3_ROPE, tiny};
use serde_json::json;

use crate::harness::{NODE, Namespace, assert_says, kubectl, model_folder, restart_operator, text};

pub fn node_address() -> IpAddr {
    kubectl(&["get", "node", NODE, "--output=jsonpath={.status.addresses[0].address}"])
        .parse()
        .expect("it is an address")
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_gated_model_answers_once_it_has_its_token_and_its_commit_stays_pinned() {
    let hub = StandInHub::serve(node_address(), "org/smollm2", &model_folder());
    hub.require_token("sesame");
    let namespace = Namespace::new("hub");
    let endpoint = json!({"name": "HF_ENDPOINT", "value": hub.url()});
    let model = namespace.deploy("chat", json!({"model": {"uri": "hf://org/smollm2"}, "pod": {"env": [endpoint]}}));
    assert_says(&model.reaches("Stalled=True ModelAccessDenied"), &["spec.model.tokenSecret"]);

    model.edit(json!({"model": {"tokenSecret": {"name": "hf"}}}));
    assert_says(&model.reaches("Stalled=True SecretNotFound"), &["\"hf\" not found"]);
    namespace.kubectl(&["create", "secret", "generic", "hf", "--from-literal=token=sesame"]);
    model.serves();
    model.answers_as("chat");
    model.answers_as("org/smollm2");

    assert_eq!(model.status()["model"]["commit"], json!(hub.commit()));
    let pod = model.pods().remove(0);
    let weights = model_folder().join("model.safetensors").metadata().unwrap().len();
    assert!(model.status()["plan"]["planned"]["diskBytes"].as_u64().unwrap() >= weights);
    assert!(pod["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"].is_string());

    // With no Job to read and no hub to ask, a new operator has only the status to go by.
    namespace.kubectl(&["delete", "jobs", "--all"]);
    restart_operator();
    model.edit(json!({"replicas": 0, "pod": {"env": [{"name": "HF_ENDPOINT", "value": "http://127.0.0.1:1"}]}}));
    model.reaches("Ready=True ScaledToZero");
    let deployment = namespace.get("deployment", "chat");
    let sidecar = &deployment["spec"]["template"]["spec"]["initContainers"][0];
    assert_eq!(text(&sidecar["args"][1]), format!("hf://org/smollm2@{}", hub.commit()));
    assert!(namespace.names("jobs").is_empty());
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn replicas_that_share_a_cache_download_once_and_later_ones_do_not_ask_the_hub() {
    let hub = StandInHub::serve(node_address(), "org/tiny", &tiny(LLAMA3_ROPE));
    let (namespace, cache) = (Namespace::new("cache"), tempfile::tempdir().unwrap());
    // The kubelet does not apply fsGroup to a hostPath, nor do many drivers to a shared volume.
    let set_mode = |mode| std::fs::set_permissions(cache.path(), Permissions::from_mode(mode)).unwrap();
    set_mode(0o755);
    namespace.claim("cache", cache.path(), "ReadWriteMany");
    let source = json!({"uri": "hf://org/tiny", "cacheClaim": "cache"});
    let pod = json!({"env": [{"name": "HF_ENDPOINT", "value": hub.url()}]});
    let model = namespace.deploy("chat", json!({"model": source, "replicas": 2, "pod": pod}));
    assert_says(&model.reaches("Reconciling=True VolumeUnavailable"), &["spec.model.cacheClaim", "supplementalGroups"]);
    set_mode(0o777);
    model.serves();
    assert_eq!(hub.take_download_starts(), [0]);
    assert!(model.pods()[0]["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"].is_null());

    let asked = hub.requests();
    model.scale(3);
    model.serves();
    assert_eq!(hub.requests(), asked);
}
