//! What goes wrong round a resource reaches its conditions, and stays with that resource.

use serde_json::json;

use crate::harness::{Namespace, SMOLLM2, TINY, assert_says, until};

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn bad_resources_are_each_told_why_while_a_good_one_serves() {
    let namespace = Namespace::with_smollm2("bad");
    let as_root = json!({"securityContext": {"runAsUser": 0}});
    let cases = [
        ("card", json!({"gpu": {"type": "x9"}}), "InvalidSpec", "spec.gpu.type"),
        ("long", json!({"limits": {"maxContext": 9000}}), "InvalidSizing", "at most 8,192"),
        ("label", json!({"pod": {"labels": {"a": "not a value"}}}), "ApiRefused", "not a value"),
        ("image", json!({"pod": {"image": "localhost/absent:1"}}), "ImageUnavailable", "localhost/absent:1"),
        ("root", json!({"pod": as_root}), "PodSecurityViolation", "runAsUser=0"),
    ];
    let bad = cases.map(|(name, mut spec, reason, detail)| {
        spec["model"] = json!({"uri": SMOLLM2});
        (namespace.deploy(name, spec), reason, detail)
    });
    let limits = json!({"kvTokens": 512, "quantize": "int8"});
    let good = namespace.deploy("good", json!({"model": {"uri": SMOLLM2}, "limits": limits}));
    good.serves();
    good.answers_as("good");
    for (model, reason, detail) in bad {
        assert_says(&model.reaches(&format!("Stalled=True {reason}")), &[detail]);
    }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_quota_and_a_missing_volume_are_named() {
    let namespace = Namespace::with_smollm2("quota");
    namespace.kubectl(&["create", "quota", "none", "--hard=pods=0"]);
    let trust = json!({
        "volumes": [{"name": "trust", "configMap": {"name": "trust"}}],
        "volumeMounts": [{"name": "trust", "mountPath": "/trust"}],
    });
    let model = namespace.deploy("chat", json!({"model": {"uri": SMOLLM2}, "replicas": 0, "pod": trust}));
    assert_says(&model.reaches("Stalled=True QuotaExceeded"), &["inspect Job", "quota: none"]);

    namespace.kubectl(&["delete", "quota", "none"]);
    assert_says(&model.reaches("Reconciling=True VolumeUnavailable"), &["configmap \"trust\" not found"]);
    namespace.kubectl(&["create", "configmap", "trust"]);
    model.reaches("Ready=True ScaledToZero");
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_strangers_service_is_left_alone() {
    let namespace = Namespace::with_smollm2("taken");
    namespace.kubectl(&["create", "service", "clusterip", "chat", "--tcp=5432"]);
    let before = namespace.get("service", "chat");
    let model = namespace.deploy("chat", json!({"model": {"uri": SMOLLM2}, "replicas": 0}));
    assert_says(&model.reaches("Stalled=True NameTaken"), &["Service named chat"]);
    assert_eq!(namespace.get("service", "chat"), before);
    assert!(namespace.names("deployments").is_empty());

    namespace.kubectl(&["delete", "service", "chat", "--wait=false"]);
    model.reaches("Ready=True ScaledToZero");
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_status_quotes_what_a_limit_range_refuses_now_and_not_what_it_refused_first() {
    let namespace = Namespace::with_tiny("range");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}, "replicas": 0}));
    model.reaches("Ready=True ScaledToZero");
    let allow = |cpu: &str, memory: &str| {
        let limits = json!([{"type": "Container", "max": {"cpu": cpu, "memory": memory}}]);
        namespace.apply(
            &json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "r"}, "spec": {"limits": limits}}),
        );
    };
    let is_refused_for =
        |why: &str| until(|| model.reaches("Stalled=True ApiRefused"), |message| message.contains(why));
    allow("200m", "8Gi");
    model.edit(json!({"replicas": 1, "resources": {"requests": {"cpu": null}}}));
    is_refused_for("300m");

    // The edit makes a new ReplicaSet, and the change of the range a new error of the same one.
    model.edit(json!({"resources": {"requests": {"cpu": "10m"}, "limits": {"memory": "9Gi"}}}));
    assert_says(&is_refused_for("per Container is 8Gi"), &["LimitRange"]);
    allow("200m", "7Gi");
    is_refused_for("per Container is 7Gi");
}
