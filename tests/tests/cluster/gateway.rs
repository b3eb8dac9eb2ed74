//! The gateway in front of real pods: nothing fails while they come and go.

use serde_json::{Value, json};

use crate::harness::{
    Api, GKE_LIBRARIES, Model, Namespace, NodesGpus, OPERATOR_NAMESPACE, Pod, SimulatedGpu, TINY, eventually, kubectl,
    run, text, until, url_at,
};

pub const GATEWAYS: &str = "--selector=app.kubernetes.io/name=plimsoll-gateway";

/// The model's `status.url`, with the address that the cluster's DNS would give.
pub fn url_of(model: &Model) -> String {
    let url = until(|| model.status()["url"].take(), Value::is_string);
    let path = format!("/{}/{}", model.namespace.name, model.name);
    assert_eq!(text(&url), format!("http://plimsoll-gateway.{OPERATOR_NAMESPACE}.svc{path}"));
    url_at(&system(&["get", "service/plimsoll-gateway", "--output=jsonpath={.spec.clusterIP}"]), 80) + &path
}

pub fn system(args: &[&str]) -> String {
    kubectl(&[&["--namespace", OPERATOR_NAMESPACE], args].concat())
}

/// With SIGKILL, so that it gives up nothing that it holds.
fn kill_operator() -> Result<String, String> {
    let container = "--output=jsonpath={.items[*].status.containerStatuses[0].containerID}";
    let id = system(&["get", "pods", "--selector=app.kubernetes.io/name=plimsoll-operator", container]);
    run("ctr", &["--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL", id.trim_start_matches("containerd://")], "")
}

/// Waits until the pods that are ending have gone too, so that the whole of their drain was under load.
pub fn settles(model: &Model, replicas: usize) {
    model.serves();
    let pods = || model.namespace.get("pods", &format!("--selector=plimsoll.dev/model={}", model.name))["items"].take();
    until(|| pods().as_array().map(Vec::len), |count| *count == Some(replicas));
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn no_request_fails_through_scaling_a_rollout_an_eviction_or_a_kill_of_the_operator() {
    let namespace = Namespace::with_tiny("steady");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}, "limits": {"threads": 1}}));
    model.serves();
    let (service, gateway) = (model.api(), Api::new(url_of(&model), "chat"));
    let disturb = || {
        model.scale(2);
        settles(&model, 2);

        let before = model.pod_names();
        model.edit(json!({"pod": {"annotations": {"rollout": "1"}}}));
        settles(&model, 2);
        assert!(model.pod_names().iter().all(|name| !before.contains(name)));

        let evicted = Pod { namespace: &namespace, name: model.pod_names().remove(0) };
        eventually(|| evicted.evict());
        until(|| model.pod_names(), |names| names.len() == 2 && !names.contains(&evicted.name));
        settles(&model, 2);

        // The next operator does the scaling.
        eventually(kill_operator);
        model.scale(1);
        settles(&model, 1);
    };
    service.under_load(1, 300, || gateway.under_load(2, 300, disturb));
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn no_request_fails_through_an_edit_or_a_restart_of_one_replica_with_no_spare_gpu() {
    let _gpus = NodesGpus::take(1);
    let namespace = Namespace::with_tiny("nospare");
    let gpu = SimulatedGpu::claim(&namespace);
    let model =
        namespace.deploy("chat", json!({"model": {"uri": TINY}, "gpu": {}, "pod": gpu.pod(GKE_LIBRARIES, "12080")}));
    model.serves();
    let replaces_its_pod = |change: &dyn Fn()| {
        let old = model.pod().name;
        change();
        let name = until(|| model.pod_names().into_iter().find(|name| *name != old), Option::is_some).unwrap();
        model.reaches("Reconciling=True InsufficientGpu");
        // With no word from one, the operator would wait a minute for it.
        let new = Pod { namespace: &namespace, name };
        new.hears_from_an_autoscaler("cluster-autoscaler", "NotTriggerScaleUp", "1 max node group size reached");
        settles(&model, 1);
        assert_eq!(model.pod_names(), [new.name]);
    };
    Api::new(url_of(&model), "chat").under_load(2, 100, || {
        replaces_its_pod(&|| model.edit(json!({"limits": {"maxContext": 256}})));
        replaces_its_pod(&|| _ = namespace.kubectl(&["rollout", "restart", "deployment/chat"]));
    });
    // Or the node would still count its GPU as taken.
    model.scale(0);
}
