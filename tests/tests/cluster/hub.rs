//! Models from a hub, which a stand-in plays on the node's address.

use std::net::{IpAddr, Ipv4Addr};

use plimsoll_tests::hub::StandInHub;
use serde_json::json;

use crate::harness::{Namespace, assert_says, model_folder, restart_operator, text};

const NODE_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 99, 0, 1));

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_gated_model_answers_once_it_has_its_token_and_its_commit_stays_pinned() {
    let hub = StandInHub::serve(NODE_ADDRESS, "org/smollm2", &model_folder());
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
