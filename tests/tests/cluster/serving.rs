//! A model's life, from apply to delete.

use serde_json::json;

use crate::harness::{Namespace, SMOLLM2, assert_says, list, until};

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_model_on_a_claim_answers_and_its_deletion_leaves_nothing_behind() {
    let namespace = Namespace::with_smollm2("claim");
    let model = namespace.deploy("chat", json!({"model": {"uri": SMOLLM2}}));
    model.serves();
    model.answers_as("chat");

    model.reaches("Ready=True Serving");
    model.reaches("Scheduled=True Scheduled");
    assert_says(&model.reaches("Fits=True Planned"), &["a context of 8,192 tokens"]);
    assert_eq!(model.events("Normal Serving").len(), 1);
    let status = until(|| model.status(), |status| status["plan"]["measured"].is_object());
    assert_eq!(status["url"], format!("http://plimsoll-gateway.plimsoll-system.svc/{}/chat", namespace.name));
    for figure in ["limits", "host"] {
        assert_eq!(status["plan"]["measured"][figure], status["plan"]["planned"][figure]);
    }
    let table = namespace.kubectl(&["get", "md", "--no-headers"]);
    assert_eq!(
        table.split_whitespace().take(9).collect::<Vec<_>>(),
        ["chat", "True", "Serving", "True", "1", "1", "8192", "False", "0"]
    );
    let pod = model.pods().remove(0);
    assert!(list(&pod["spec"]["volumes"]).iter().all(|volume| volume["projected"].is_null()), "it has an API token");

    namespace.kubectl(&["delete", "md", "chat", "--cascade=foreground", "--timeout=60s"]);
    assert!(namespace.names("pods").is_empty());
    until(|| namespace.names("deployments,replicasets,pods,services,endpointslices,jobs"), Vec::is_empty);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn an_edit_rolls_out_and_one_that_does_not_fit_leaves_the_pods_serving() {
    let namespace = Namespace::with_smollm2("edit");
    let model = namespace.deploy("chat", json!({"model": {"uri": SMOLLM2}, "limits": {"maxContext": 512}}));
    model.serves();
    let first = model.pod_names();

    // If the kubelet expanded this name, the model would not answer to it.
    let name = "$(NVIDIA_VISIBLE_DEVICES)";
    model.edit(
        json!({"limits": {"maxContext": 1024}, "servedNames": [name], "resources": {"limits": {"memory": "400Mi"}}}),
    );
    model.serves();
    let second = model.pod_names();
    assert!(second.len() == 1 && second != first, "{first:?} became {second:?}");
    until(|| namespace.all("pods").iter().any(|pod| pod["metadata"]["name"] == *first[0]), |remains| !remains);
    model.answers_as(name);
    let plan = model.status()["plan"].take();
    assert_eq!(plan["measured"]["limits"]["maxContext"], 1024);
    assert_eq!(plan["measured"]["host"], plan["planned"]["host"]);

    model.edit(json!({"resources": {"limits": {"memory": "100Mi"}}}));
    model.reaches("Stalled=True DoesNotFit");
    model.reaches("Ready=True Serving");
    assert_eq!(model.pod_names(), second);
    model.answers_as(name);

    model.scale(0);
    until(|| model.pod_names(), Vec::is_empty);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn kubectl_scale_sets_the_replicas_and_a_claim_for_one_node_is_warned_of() {
    let namespace = Namespace::new("scale");
    namespace.claim_smollm2("ReadWriteOnce");
    let model =
        namespace.deploy("chat", json!({"model": {"uri": SMOLLM2}, "replicas": 0, "limits": {"kvTokens": 512}}));
    model.reaches("Ready=True ScaledToZero");
    assert!(model.status()["warnings"].is_null());

    model.scale(2);
    model.serves();
    assert_eq!(model.status()["readyReplicas"], 2);
    let scale = namespace.get("md/chat", "--subresource=scale");
    assert_eq!(scale["status"], json!({"replicas": 2, "selector": "plimsoll.dev/model=chat"}));
    let warnings = model.events("Warning ReadWriteOnceClaim");
    assert_eq!(warnings.len(), 1);
    assert_says(&warnings[0], &["models is ReadWriteOnce", "spec.replicas is 2"]);

    model.scale(0);
    model.reaches("Ready=True ScaledToZero");
    assert!(model.status()["warnings"].is_null());
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn an_edit_rolls_out_on_a_claim_for_one_pod() {
    let namespace = Namespace::new("once");
    namespace.claim_smollm2("ReadWriteOncePod");
    let model = namespace.deploy("chat", json!({"model": {"uri": SMOLLM2}, "limits": {"kvTokens": 512}}));
    model.serves();
    model.edit(json!({"servedNames": ["renamed"]}));
    model.serves();
    model.answers_as("renamed");
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn children_that_are_edited_or_deleted_are_put_back() {
    let namespace = Namespace::with_smollm2("drift");
    namespace.deploy("chat", json!({"model": {"uri": SMOLLM2}, "replicas": 0})).reaches("Ready=True ScaledToZero");

    namespace.kubectl(&["set", "image", "deployment/chat", "engine=localhost/other"]);
    let image = || namespace.get("deployment", "chat")["spec"]["template"]["spec"]["containers"][0]["image"].take();
    until(image, |image| image != "localhost/other");

    namespace.kubectl(&["delete", "service", "chat", "--wait=false"]);
    until(|| namespace.names("services"), |services| *services == ["Service/chat"]);
}
