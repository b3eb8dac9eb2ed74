//! `helm upgrade` to another image. This changes the release that all the tests share, so it runs after the others.

use serde_json::json;

use crate::gateway::{GATEWAYS, settles, system, url_of};
use crate::harness::{Api, Namespace, OPERATOR_NAMESPACE, TINY, run, text, until};

fn helm(args: &[&str]) {
    run("helm", &[args, &["--wait", "--namespace", OPERATOR_NAMESPACE]].concat(), "").expect("Helm succeeds");
}

/// Upgrades to this checkout's chart, and returns once the old gateways have gone.
pub fn upgrade_to(values: &str) {
    let gateways = system(&["get", "pods", GATEWAYS, "--output=name"]);
    helm(&["upgrade", "plimsoll", "charts/plimsoll", "--reset-then-reuse-values", values]);
    until(|| system(&["get", "pods", "--output=name"]), |now| gateways.lines().all(|old| !now.contains(old)));
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn no_request_fails_and_no_model_pod_restarts_until_its_engine_is_rolled_forward() {
    let (old, new) = ("localhost/plimsoll:dev", "localhost/plimsoll:next");
    run("ctr", &["--namespace=k8s.io", "images", "tag", "--force", old, new], "").unwrap();
    let namespace = Namespace::with_tiny("upgrade");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}, "limits": {"threads": 1}}));
    model.serves();
    let images =
        || (model.status()["engine"]["image"].take(), model.pods()[0]["spec"]["containers"][0]["image"].clone());
    let (service, gateway) = (model.api(), Api::new(url_of(&model), "chat"));

    let upgrade = || {
        let pods = model.pod_names();
        upgrade_to("--set=image.tag=next,gateway.url=https://models.example.com/");
        model.events("Warning EnginePinned");
        assert_eq!(text(&model.status()["url"]), format!("https://models.example.com/{}/chat", namespace.name));
        assert_eq!((model.pod_names(), images()), (pods, (json!(old), json!(old))));

        model.edit(json!({"engineUpdate": "Automatic"}));
        settles(&model, 1);
        assert_eq!(images(), (json!(new), json!(new)));
    };
    service.under_load(1, 300, || gateway.under_load(2, 300, upgrade));
    helm(&["rollback", "plimsoll"]);
}
