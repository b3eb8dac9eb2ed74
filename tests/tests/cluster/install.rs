//! The chart, the install without it, and what the operator is allowed to do.

use crate::harness::{Namespace, OPERATOR_NAMESPACE, kubectl, repository, run};

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_install_without_helm_is_what_the_chart_renders() {
    let template =
        ["template", "plimsoll", "charts/plimsoll", "--set=installCRD=false", "--namespace", OPERATOR_NAMESPACE];
    let rendered = run("helm", &template, "");
    let checked_in = std::fs::read_to_string(repository().join("manifests/install.yaml")).unwrap();
    let is_current = checked_in.trim_end().ends_with(rendered.unwrap().trim_end());
    assert!(is_current, "manifests/install.yaml is out of date: run make crds");
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn deleting_the_install_leaves_the_definition_and_so_the_models() {
    let deleted =
        kubectl(&["delete", "--dry-run=server", "--wait=false", "--output=name", "--filename=manifests/install.yaml"]);
    assert!(deleted.contains("deployment.apps/plimsoll-operator"), "{deleted}");
    assert!(!deleted.contains("customresourcedefinition"), "{deleted}");
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_api_server_accepts_every_manifest() {
    kubectl(&["apply", "--dry-run=server", "--filename=crds", "--filename=manifests"]);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_operators_pod_is_at_the_restricted_level() {
    let namespace = Namespace::new("chart");
    let template = ["template", "plimsoll", "charts/plimsoll", "--show-only=templates/deployment.yaml", "--namespace"];
    let deployment = run("helm", &[&template[..], &[&namespace.name]].concat(), "").unwrap();
    // A Deployment whose pods would be refused draws a warning.
    run("kubectl", &["apply", "--dry-run=server", "--warnings-as-errors", "--filename=-"], &deployment).unwrap();
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_operator_cannot_read_secrets_or_write_a_spec() {
    let account = format!("--as=system:serviceaccount:{OPERATOR_NAMESPACE}:plimsoll-operator");
    let may = |request: &[&str]| run("kubectl", &[&["auth", "can-i", &account], request].concat(), "").is_ok();
    assert!(may(&["update", "modeldeployments", "--subresource=status"]));
    for request in [
        &["get", "secrets"][..],
        &["list", "secrets"],
        &["watch", "secrets"],
        &["get", "secrets", "--namespace", OPERATOR_NAMESPACE],
        &["update", "modeldeployments"],
        &["patch", "modeldeployments"],
        &["patch", "modeldeployments", "--subresource=scale"],
        &["create", "pods", "--subresource=exec"],
        &["delete", "deployments"],
    ] {
        assert!(!may(request), "it may {request:?}");
    }
}
