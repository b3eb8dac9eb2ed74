//! Who decides the replicas, and how many a drain may take.

use serde_json::json;

use crate::harness::{Namespace, Pod, TINY, assert_says, list, restart_operator, until};

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn load_scales_one_replica_to_two_and_back_and_no_request_fails() {
    let namespace = Namespace::with_tiny("load");
    let scaling = json!({"minReplicas": 1, "maxReplicas": 2, "idleSeconds": 4});
    let limits = json!({"maxSequences": 2, "threads": 1});
    let model = namespace
        .deploy("chat", json!({"model": {"uri": TINY}, "replicas": 5, "autoscaling": scaling, "limits": limits}));
    model.serves();
    model.events("Warning ReplicasIgnored");
    let replicas = || ["desiredReplicas", "readyReplicas"].map(|field| model.status()[field].as_u64().unwrap());
    assert_eq!(replicas(), [1, 1]);

    let api = model.api();
    api.under_load(1, 100, || {
        api.under_load(8, 400, || {
            until(replicas, |now| *now == [2, 2]);
            restart_operator();
            assert_eq!(replicas()[0], 2);
        });
        until(replicas, |now| *now == [1, 1]);
        until(|| namespace.get("pods", "--selector=plimsoll.dev/model")["items"].take(), |pods| list(pods).len() == 1);
    });
    assert_says(&model.events("Normal ScaledUp")[0], &["From 1 replicas to 2"]);
    assert_eq!(namespace.get("md", "chat")["metadata"]["generation"], 1, "the operator has written the spec");

    model.edit(json!({"autoscaling": {"minReplicas": 0}}));
    assert_says(&model.reaches("Ready=True ScaledToZero"), &["sleeps"]);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_real_hpa_scales_it_and_a_drain_takes_one_replica_at_a_time() {
    let namespace = Namespace::with_tiny("hpa");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}}));
    model.reaches("Fits=True Planned");
    let target = json!({"apiVersion": "plimsoll.dev/v1alpha1", "kind": "ModelDeployment", "name": "chat"});
    namespace.apply(&json!({
        "apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "chat"},
        "spec": {"scaleTargetRef": target, "minReplicas": 2, "maxReplicas": 3},
    }));
    until(|| model.status()["readyReplicas"].take(), |ready| ready == 2);
    // It has accepted the selector, and got as far as asking for metrics, which this cluster does not serve.
    let reasons = || namespace.get("hpa", "chat")["status"]["conditions"].to_string();
    until(reasons, |reasons| reasons.contains("SucceededGetScale") && reasons.contains("FailedGetResourceMetric"));

    let allowed = || namespace.get("pdb", "chat")["status"]["disruptionsAllowed"].take();
    until(allowed, |allowed| allowed == 1);
    // With no replacement, the budget stays spent.
    namespace.kubectl(&["create", "quota", "none", "--hard=pods=0"]);
    let pods: Vec<_> = model.pod_names().into_iter().map(|name| Pod { namespace: &namespace, name }).collect();
    pods[0].evict().unwrap();
    assert_says(&pods[1].evict().unwrap_err(), &["disruption budget"]);

    // A lone replica does not block a drain.
    namespace.kubectl(&["delete", "hpa", "chat"]);
    model.scale(1);
    until(allowed, |allowed| allowed == 1);
    model.edit(json!({"disruptionBudget": false}));
    until(|| namespace.names("pdb"), Vec::is_empty);
    assert_eq!(model.pod_names(), [pods[1].name.as_str()]);
}
