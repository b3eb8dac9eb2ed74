//! The chart's options, and what the gateway is allowed to do.

use serde_json::{Value, json};

use crate::harness::{OPERATOR_NAMESPACE, assert_says, list, run, text};

pub const EVERYTHING_ON: &str = "--values=tests/monitoring/values.yaml";

/// The objects that the chart renders with these flags.
pub fn rendered(flags: &[&str]) -> Vec<Value> {
    let template = ["template", "plimsoll", "charts/plimsoll", "--namespace", OPERATOR_NAMESPACE];
    objects_in(&run("helm", &[&template, flags].concat(), "").expect("the chart renders"))
}

pub fn objects_in(yaml: &str) -> Vec<Value> {
    // This only turns them into JSON, and works for kinds that the cluster lacks.
    let json =
        run("kubectl", &["annotate", "--local", "--filename=-", "--output=json", "none-"], yaml).expect("it is YAML");
    serde_json::Deserializer::from_str(&json).into_iter().map(|object| object.expect("kubectl writes JSON")).collect()
}

fn may(account: &str, request: &str) -> bool {
    let request = format!("auth can-i --as=system:serviceaccount:{account} {request}");
    run("kubectl", &request.split(' ').collect::<Vec<_>>(), "").is_ok()
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_schema_names_a_value_that_is_misspelt_or_of_the_wrong_kind() {
    for (value, name) in
        [("gateway.replica=3", "replica"), ("gateway.maxBody=16", "maxBody"), ("logFormat=xml", "logFormat")]
    {
        assert_says(&run("helm", &["template", "charts/plimsoll", "--set", value], "").unwrap_err(), &["schema", name]);
    }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_values_of_a_release_from_before_the_gateway_still_render() {
    let without =
        "--set=gateway=null,monitoring=null,networkPolicy=null,installCRD=null,logFormat=null,watchNamespace=null";
    let objects = rendered(&[without]);
    let count = |kind| objects.iter().filter(|object| object["kind"] == kind).count();
    assert_eq!(["CustomResourceDefinition", "Deployment", "Service"].map(count), [1, 1, 0]);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_api_server_accepts_the_network_policies_and_the_dashboard() {
    let objects = rendered(&[EVERYTHING_ON]);
    let optional: Vec<_> =
        objects.iter().filter(|it| matches!(text(&it["kind"]), "NetworkPolicy" | "ConfigMap")).collect();
    assert_eq!(optional.len(), 5);
    for object in optional {
        run("kubectl", &["apply", "--dry-run=server", "--filename=-"], &object.to_string()).unwrap();
    }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_gateway_reads_no_secret_and_writes_only_leases_beside_it() {
    let account = format!("{OPERATOR_NAMESPACE}:plimsoll-gateway");
    assert!(may(&account, &format!("patch leases --namespace={OPERATOR_NAMESPACE}")));
    for request in [
        "get secrets",
        &format!("list secrets --namespace={OPERATOR_NAMESPACE}"),
        "patch leases --namespace=kube-system",
        "patch modeldeployments",
        "patch modeldeployments --subresource=status",
        "patch modeldeployments --subresource=scale",
        "create pods",
    ] {
        assert!(!may(&account, request), "it may {request}");
    }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_release_for_one_namespace_makes_nothing_outside_it() {
    let objects =
        rendered(&[&format!("--set=watchNamespace={OPERATOR_NAMESPACE},installCRD=false,aggregateRoles=false")]);
    assert!(objects.iter().all(|object| object["metadata"]["namespace"] == OPERATOR_NAMESPACE));
    assert!(objects.iter().any(|object| object["kind"] == "Role"));
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_notes_name_the_gateways_service_and_port() {
    let notes = run("helm", &["get", "notes", "plimsoll", "--namespace", OPERATOR_NAMESPACE], "").unwrap();
    assert_says(&notes, &["kubectl apply", "service/plimsoll-gateway 8000:80", "/default/v1/chat/completions"]);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_digest_names_the_image_and_never_gets_a_suffix() {
    let version = text(&rendered(&[])[0]["metadata"]["labels"]["app.kubernetes.io/version"]).to_owned();
    for (tag, image, cuda) in [
        ("1.2", ":1.2", ":1.2-cuda"),
        ("1.2@sha256:ab", ":1.2@sha256:ab", ":1.2-cuda"),
        ("sha256:ab", "@sha256:ab", &format!(":{version}-cuda")),
    ] {
        let values = format!("--set=image.repository=host:5000/p,image.tag={tag}");
        let operator = rendered(&[&values, "--show-only=templates/deployment.yaml"]).remove(0);
        let container = &operator["spec"]["template"]["spec"]["containers"][0];
        assert_eq!(container["image"], format!("host:5000/p{image}"));
        assert!(list(&container["args"]).contains(&json!(format!("--engine-cuda-image=host:5000/p{cuda}"))), "{tag}");
    }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn only_a_gateway_inside_the_cluster_takes_both_ip_families_unasked() {
    let policy = |values: &str| {
        let service = rendered(&[values]).into_iter().find(|it| it["kind"] == "Service");
        service.expect("the gateway has one")["spec"]["ipFamilyPolicy"].take()
    };
    assert_eq!(policy("--set=gateway.service.type=ClusterIP"), "PreferDualStack");
    assert_eq!(policy("--set=gateway.service.type=LoadBalancer"), Value::Null);
    assert_eq!(policy("--set=gateway.service.type=NodePort,gateway.service.ipFamilyPolicy=SingleStack"), "SingleStack");
}
