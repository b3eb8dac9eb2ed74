//! What the API server accepts and refuses by itself.

use serde_json::{Value, json};

use crate::harness::{Model, Namespace, SMOLLM2, assert_says};

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_spec_that_can_never_work_is_refused_with_the_reason() {
    let namespace = Namespace::new("refused");
    let refusal = |name: &str, mut spec: Value| {
        spec.as_object_mut().unwrap().entry("model").or_insert(json!({"uri": SMOLLM2}));
        namespace.try_apply(&Model::manifest(name, spec.clone()), &["--dry-run=server"]).expect_err(&spec.to_string())
    };
    for name in ["llama-3.1", "7b", &"a".repeat(51)] {
        assert_says(&refusal(name, json!({})), &["Service's name"]);
    }
    for uri in ["org/name", "hf://name", "hf://org/name@", "gs://bucket/model", "oci://name", "pvc://", "pvc://Claim/x"]
    {
        assert_says(&refusal("chat", json!({"model": {"uri": uri}})), &["must be hf://org/name"]);
    }
    for (spec, reason) in [
        (json!({"model": {}}), "spec.model.uri: Required"),
        (json!({"model": {"uri": "pvc://claim/a/../../b"}}), "inside the claim"),
        (json!({"model": {"uri": "https://huggingface.co/org/name?x=1"}}), "write hf://org/name"),
        (json!({"model": {"uri": "https://hf.co/org/name/tree/v2"}}), "write hf://org/name@v2"),
        (json!({"model": {"uri": "hf://org/name", "fingerprint": "0".repeat(32)}}), "for a model on a claim"),
        (json!({"apiKeySecret": {"name": "a"}, "apiKeysSecret": {"name": "b"}}), "not both"),
        (json!({"replicas": -1}), "spec.replicas"),
        (json!({"gpu": {"count": 0}}), "spec.gpu.count"),
        (json!({"gpu": {"memory": 24}}), "with a unit"),
        (json!({"gpu": {"memory": "0Gi"}}), "at least 1Mi"),
        (json!({"gpu": {"memory": "24GB"}}), "spec.gpu.memory"),
        (json!({"memory": {"growTo": "500m"}}), "with a unit"),
        (json!({"resources": {"limits": {"memory": "512"}}}), "memory must be a size"),
        (json!({"resources": {"limits": {"nvidia.com/gpu": 1}}}), "spec.gpu.count"),
        (json!({"limits": {"maxContext": 0}}), "spec.limits.maxContext"),
        (json!({"limits": {"maxContext": 4096, "kvTokens": 1024}}), "kvTokens must hold one request"),
        (json!({"autoscaling": {"minReplicas": 3, "maxReplicas": 2}}), "more than maxReplicas"),
        (json!({"servedNames": []}), "spec.servedNames"),
    ] {
        assert_says(&refusal("chat", spec), &[reason]);
    }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_new_resource_has_defaults_and_does_not_look_healthy() {
    let namespace = Namespace::new("defaults");
    let spec = json!({"model": {"uri": "hf://org/name", "tokenSecret": {"name": "hf"}}, "gpu": {}});
    let created = namespace.try_apply(&Model::manifest("chat", spec), &["--dry-run=server", "--output=json"]).unwrap();
    let Value::Object(created) = serde_json::from_str(&created).unwrap() else { panic!("{created}") };
    let (spec, status) = (&created["spec"], &created["status"]);
    assert_eq!((&spec["replicas"], &spec["gpu"]["count"]), (&json!(1), &json!(1)));
    assert_eq!(spec["model"]["tokenSecret"]["key"], "token");
    assert_eq!(status["observedGeneration"], -1);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_model_that_may_sleep_starts_asleep_and_is_told_that_its_replicas_are_ignored() {
    let namespace = Namespace::with_smollm2("ignored");
    let model = namespace.deploy(
        "chat",
        json!({
            "model": {"uri": SMOLLM2},
            "replicas": 0,
            "memory": {"unreadyAt": "Critical", "growTo": "8Gi"},
            "autoscaling": {"minReplicas": 0, "maxReplicas": 8, "idleSeconds": 300},
        }),
    );
    model.reaches("Ready=True ScaledToZero");
    assert_says(&model.events("Warning ReplicasIgnored").concat(), &["spec.autoscaling"]);
}
