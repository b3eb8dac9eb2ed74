//! Inspect Jobs: who shares one, and what follows when one finds nothing.

use std::fs;

use serde_json::json;

use crate::harness::{Namespace, SMOLLM2, assert_says, until};

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn resources_that_name_one_model_share_one_job() {
    let namespace = Namespace::with_smollm2("shared");
    let models = [64, 128, 256].map(|context| {
        let spec = json!({"model": {"uri": SMOLLM2}, "replicas": 0, "limits": {"maxContext": context}});
        namespace.deploy(&format!("chat-{context}"), spec)
    });
    for model in &models {
        model.reaches("Ready=True ScaledToZero");
        assert!(model.status()["model"]["config"].as_str().unwrap().contains(r#""num_hidden_layers":30"#));
    }
    assert_eq!((namespace.names("jobs").len(), namespace.names("pods").len()), (1, 1));
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_job_that_has_no_node_says_so_and_holds_up_nobody() {
    let namespace = Namespace::with_smollm2("placed");
    let nowhere = json!({"nodeSelector": {"pool": "none"}});
    let misplaced = namespace.deploy("misplaced", json!({"model": {"uri": SMOLLM2}, "replicas": 0, "pod": nowhere}));
    assert_says(&misplaced.reaches("Scheduled=False Unschedulable"), &["plimsoll-inspect-", "selector", "spec.pod"]);

    namespace.deploy("good", json!({"model": {"uri": SMOLLM2}, "replicas": 0})).reaches("Ready=True ScaledToZero");
    misplaced.reaches("Fits=True Planned");
    until(|| namespace.names("jobs"), |jobs| jobs.len() == 1);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_missing_model_gets_no_pod_and_is_looked_for_again() {
    let namespace = Namespace::new("missing");
    let spec = json!({"model": {"uri": "pvc://shapes/later"}, "gpu": {"type": "h100"}});
    let model = namespace.deploy("chat", spec);
    assert_says(&model.reaches("Stalled=True ClaimNotFound"), &["\"shapes\" not found"]);

    let shapes = namespace.claim_shapes(&["llama-3-8b-instruct"]);
    assert_says(&model.reaches("Stalled=True ModelNotFound"), &["later", "spec.model.uri"]);
    model.reaches("Ready=False ModelNotFound");

    // The config is enough to plan from, but without weights there is still nothing to serve.
    fs::rename(shapes.path().join("llama-3-8b-instruct"), shapes.path().join("later")).unwrap();
    model.reaches("Fits=True Planned");
    assert_says(&model.reaches("Stalled=True InvalidModel"), &["safetensors"]);
    assert_eq!(model.events("Warning ModelNotFound").len(), 1);
    assert!(namespace.names("deployments,services").is_empty());
}
