//! A resource's Deployment, Service and pods, as others see them and change them.

use serde_json::{Value, json};

use crate::harness::{
    Api, Namespace, OPERATOR_NAMESPACE, TINY, assert_says, client, eventually, kubectl, list, text, until, url_at,
};

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_rollout_undo_is_put_back_in_full_and_said_to_be() {
    let namespace = Namespace::with_tiny("undo");
    let env = |name: &str| json!({"pod": {"env": [{"name": name, "value": "1"}]}});
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}, "pod": env("FIRST")["pod"]}));
    model.serves();
    model.edit(env("SECOND"));
    model.serves();
    let template = || namespace.get("deployment", "chat")["spec"]["template"].take();
    let (before, pods) = (template(), model.pod_names());

    namespace.kubectl(&["rollout", "undo", "deployment/chat"]);
    assert_says(&model.events("Warning RollbackReverted")[0], &["apply the earlier ModelDeployment"]);
    assert_eq!(model.status()["warnings"][0]["reason"], "RollbackReverted");
    assert_eq!(template(), before);
    until(|| model.pod_names(), |now| *now == pods);

    namespace.kubectl(&["scale", "deployment/chat", "--replicas=2"]);
    assert_says(&model.events("Warning EditReverted")[0], &["kubectl", ".spec.replicas"]);

    // What was put back is the operator's to remove again.
    model.edit(json!({"replicas": 0, "pod": null}));
    model.reaches("Ready=True ScaledToZero");
    assert!(!template().to_string().contains("SECOND"));
    assert_eq!(list(&model.status()["warnings"]), [] as [Value; 0]);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_resources_labels_reach_its_children_and_leave_them_with_no_pod_replaced() {
    let namespace = Namespace::with_tiny("labels");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}}));
    model.serves();
    let pods = model.pod_names();
    let count =
        |label| list(&namespace.get("deployments,services,pdb,pods", &format!("--selector={label}"))["items"]).len();

    namespace.kubectl(&["label", "pmd", "chat", "team=search", "app.kubernetes.io/instance=shop"]);
    until(|| count("team=search"), |count| *count == 4);
    assert_eq!(count("app.kubernetes.io/instance"), 0);
    namespace.kubectl(&["label", "pmd", "chat", "team-"]);
    until(|| count("team"), |count| *count == 0);
    assert_eq!(model.pod_names(), pods);
    assert_eq!(list(&model.status()["warnings"]), [] as [Value; 0]);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_model_and_the_gateway_answer_on_each_ip_family_of_the_cluster() {
    let namespace = Namespace::with_tiny("families");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}}));
    model.serves();
    let gateway = kubectl(&["get", "service/plimsoll-gateway", "--namespace", OPERATOR_NAMESPACE, "--output=json"]);
    let services = [
        (namespace.get("service", "chat"), String::new()),
        (gateway.parse().unwrap(), format!("/{}/chat", namespace.name)),
    ];
    for (service, path) in services {
        let addresses = list(&service["spec"]["clusterIPs"]);
        assert_eq!(addresses.len(), list(&model.pods()[0]["status"]["podIPs"]).len());
        for url in addresses.iter().map(|address| url_at(text(address), 80) + &path) {
            eventually(|| {
                client()
                    .get(format!("{url}/health"))
                    .send()
                    .and_then(|it| it.error_for_status())
                    .map_err(|it| format!("{it:?}"))
            });
            Api::new(url, "chat").complete(4);
        }
    }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_pod_with_istios_proxy_is_listed_by_a_headless_service_even_while_it_is_not_ready() {
    let namespace = Namespace::with_tiny("mesh");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}, "replicas": 0}));
    model.reaches("Ready=True ScaledToZero");
    assert_eq!(namespace.names("services"), ["Service/chat"]);

    // Istio is not packaged here, so this is the pod that its webhook would leave, with a proxy that only exits.
    let mut pod = namespace.get("deployment", "chat")["spec"]["template"].take();
    let mut proxy = pod["spec"]["containers"][0].clone();
    (proxy["name"], proxy["args"]) = (json!("istio-proxy"), json!(["--version"]));
    pod["spec"]["containers"].as_array_mut().unwrap().push(proxy);
    (pod["apiVersion"], pod["kind"], pod["metadata"]["name"]) = (json!("v1"), json!("Pod"), json!("meshed"));
    namespace.apply(&pod);

    let slices =
        || namespace.get("endpointslices", "--selector=kubernetes.io/service-name=chat-headless")["items"].take();
    until(slices, |slices| slices[0]["endpoints"][0]["conditions"]["ready"] == true);
}
