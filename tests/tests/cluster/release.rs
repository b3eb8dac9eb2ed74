//! What `scripts/release` builds and writes, with stand-ins for docker and for Helm's push.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::chart::objects_in;
use crate::harness::{assert_says, run};

/// The arguments that docker was given, a line for each call, and the objects of the install without Helm.
fn release(architecture: &str) -> (String, Vec<Value>) {
    let tools = tempfile::tempdir().expect("a temporary folder");
    let calls = tools.path().join("calls");
    let path = std::env::var("PATH").expect("there is one");
    for (tool, script) in [
        ("docker", format!(r#"echo "$*" >>'{}'"#, calls.display())),
        ("helm", format!(r#"[ "$1" = push ] || PATH='{path}' exec helm "$@""#)),
    ] {
        let file = tools.path().join(tool);
        fs::write(&file, format!("#!/bin/sh\n{script}\n")).expect("the folder is ours");
        fs::set_permissions(file, Permissions::from_mode(0o755)).expect("it is ours");
    }
    let (path, architecture) =
        (format!("PATH={}:{path}", tools.path().display()), format!("ARCHITECTURE={architecture}"));
    let dist = format!("DIST={}", tools.path().display());
    run("env", &[&path, &architecture, &dist, "scripts/release", "registry.invalid/plimsoll", "push"], "")
        .expect("it succeeds");
    let read = |file| fs::read_to_string(file).expect("it was written");
    assert_says(&read(tools.path().join("crd.yaml")), &["kind: CustomResourceDefinition"]);
    (read(calls), objects_in(&read(tools.path().join("install.yaml"))))
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_release_is_for_both_architectures_or_keeps_its_pods_to_the_one() {
    for (architecture, platforms, selector) in
        [("", "linux/amd64,linux/arm64", Value::Null), ("arm64", "linux/arm64", json!({"kubernetes.io/arch": "arm64"}))]
    {
        let (calls, objects) = release(architecture);
        assert_eq!(calls.matches(&format!("--platform {platforms} --push")).count(), 2, "{calls}");
        assert!(objects.iter().all(|it| it["kind"] != "CustomResourceDefinition"));
        let pods = objects.iter().filter(|it| it["kind"] == "Deployment").map(|it| &it["spec"]["template"]["spec"]);
        let pods: Vec<_> = pods.inspect(|pod| assert_says(&pod.to_string(), &["registry.invalid/plimsoll:"])).collect();
        assert_eq!([&pods[0]["nodeSelector"], &pods[1]["nodeSelector"]], [&selector; 2]);
        assert_eq!(pods[0].to_string().contains("--engine-architecture=arm64"), !selector.is_null());
    }
}
