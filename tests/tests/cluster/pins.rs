//! What a resource serves does not change unasked: through a restore, new files on its claim, or a rival for its name.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use plimsoll_tests::hub::StandInHub;
use plimsoll_tests::models::{LLAMA3_ROPE, TIED, tiny};
use serde_json::{Value, json};

use crate::gateway::url_of;
use crate::harness::{Model, Namespace, Pod, TINY, assert_says, client, eventually, list, run, text, until};
use crate::hub::node_address;

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_backup_that_is_applied_serves_its_commit_and_not_the_branchs() {
    let hub = StandInHub::serve(node_address(), "org/tiny", &tiny(TIED));
    let namespace = Namespace::new("backup");
    let pod = json!({"env": [{"name": "HF_ENDPOINT", "value": hub.url()}]});
    let spec = json!({"model": {"uri": "hf://org/tiny"}, "replicas": 0, "pod": pod});
    let model = namespace.deploy("chat", spec.clone());
    model.reaches("Ready=True ScaledToZero");
    // As it would be had the branch moved on since, and the operator been upgraded.
    let (commit, image) = ("ab".repeat(20), "example.com/plimsoll:then");
    let backup = namespace.kubectl(&["get", "md", "--output=yaml"]);
    let backup = run("grep", &["-vE", "^    (resourceVersion|uid):"], &backup).unwrap();
    let backup = backup.replace(hub.commit(), &commit).replace("localhost/plimsoll:dev", image);

    for how in ["--server-side=false", "--server-side"] {
        namespace.kubectl(&["delete", "md", "chat", "--cascade=foreground"]);
        run("kubectl", &["apply", how, "--filename=-"], &backup).unwrap();
        model.reaches("Ready=True ScaledToZero");
        // The manifest still applies over it, and that takes the backup out of the annotation.
        namespace.deploy("chat", plimsoll_tests::models::merged(spec.clone(), &json!({"limits": {"maxContext": 64}})));
        model.reaches("Ready=True ScaledToZero");
        let sidecar = &namespace.get("deployment", "chat")["spec"]["template"]["spec"]["initContainers"][0];
        assert_eq!((text(&sidecar["args"][1]), text(&sidecar["image"])), (&*format!("hf://org/tiny@{commit}"), image));
    }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn undoing_a_refused_edit_of_the_uri_keeps_the_commit() {
    let hub = StandInHub::serve(node_address(), "org/tiny", &tiny(TIED));
    let namespace = Namespace::new("undone");
    let pod = json!({"env": [{"name": "HF_ENDPOINT", "value": hub.url()}]});
    let model = namespace.deploy("chat", json!({"model": {"uri": "hf://org/tiny"}, "replicas": 0, "pod": pod}));
    let edit = |uri: &str, context: u32, outcome: &str| {
        model.edit(json!({"model": {"uri": uri}, "limits": {"maxContext": context}}));
        model.reaches(outcome);
        let mut deployment = namespace.get("deployment", "chat");
        let deployed = deployment["spec"]["template"]["spec"]["initContainers"][0]["args"][1].take();
        (text(&deployed).rsplit('@').next().unwrap().to_owned(), model.status()["previousModel"]["commit"].take())
    };
    let (applied, refused) = ("Ready=True ScaledToZero", "Stalled=True InvalidSizing");
    model.reaches(applied);
    // As it would be had the branch moved on since.
    let commit = "ab".repeat(20);
    let patch = json!({"status": {"model": {"commit": commit}}}).to_string();
    namespace.kubectl(&["patch", "md", "chat", "--subresource=status", "--type=merge", "--patch", &patch]);
    assert_eq!(edit("hf://org/tiny", 64, applied), (commit.clone(), Value::Null));

    let newer = format!("hf://org/tiny@{}", hub.commit());
    for uri in ["hf://org/tiny@main", &newer] {
        assert_eq!(edit(uri, 99_999, refused), (commit.clone(), json!(commit)));
    }
    assert_eq!(edit("hf://org/tiny", 64, applied), (commit, Value::Null));
    assert_eq!(edit(&newer, 64, applied), (hub.commit().into(), Value::Null));
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn what_the_released_operator_stored_keeps_its_pins_and_its_history() {
    let stored: Value = serde_yaml::from_str(include_str!("../../released/resources-87d105b.yaml")).unwrap();
    let namespace = Namespace::new("stored");
    for (index, mut resource) in list(&stored["items"]).iter().cloned().enumerate() {
        let (model, before) = (Model { namespace: &namespace, name: format!("m{index}") }, resource["status"].clone());
        resource["metadata"] = json!({"name": model.name});
        resource["spec"]["replicas"] = 0.into();
        namespace.apply(&resource);
        model.reaches("Ready=True ScaledToZero");
        let pins = |status: &Value| json!([status["model"], status["engine"]["image"], status["engine"]["interface"]]);
        assert_eq!(pins(&model.status()), pins(&before));

        // As an upgraded operator finds it.
        eventually(|| {
            resource["metadata"] = namespace.get("md", &model.name)["metadata"].take();
            resource["status"]["observedGeneration"] = 0.into();
            run("kubectl", &["replace", "--subresource=status", "--filename=-"], &resource.to_string())
        });
        model.reaches("Ready=True ScaledToZero");
        let after = model.status();
        assert_eq!((pins(&after), &after["oom"], &after["kills"]), (pins(&before), &before["oom"], &before["kills"]));
        assert!(after["apiKey"]["verifier"].is_null());
    }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn files_that_are_replaced_on_a_claim_are_served_only_when_the_spec_asks() {
    let (namespace, folder) = (Namespace::new("replaced"), plimsoll_tests::models::copy_of(LLAMA3_ROPE));
    fs::set_permissions(folder.path(), Permissions::from_mode(0o755)).unwrap();
    namespace.claim("own", folder.path(), "ReadOnlyMany");
    let model = namespace.deploy("chat", json!({"model": {"uri": "pvc://own"}, "limits": {"threads": 1}}));
    model.serves();
    let answer_of = |name| Pod { namespace: &namespace, name }.api("chat").complete(32);
    let before = answer_of(model.pod().name);

    // The same names, sizes and shapes, as in a fine-tune. The bytes are of bf16, so this flips each weight's sign.
    let file = folder.path().join("model.safetensors");
    let mut weights = fs::read(&file).unwrap();
    weights.iter_mut().rev().step_by(2).take(20_000).for_each(|byte| *byte ^= 0x80);
    fs::write(file, weights).unwrap();
    model.scale(2);
    let refusal = model.reaches("Stalled=True ModelChanged");
    assert_says(&refusal, &["spec.model.fingerprint", text(&model.status()["model"]["fingerprint"])]);
    assert_eq!((model.status()["readyReplicas"].take(), model.api().complete(32)), (json!(1), before.clone()));

    let new = refusal.split_once("the fingerprint ").unwrap().1[..32].to_owned();
    model.edit(json!({"model": {"fingerprint": new}}));
    model.serves();
    let after = Vec::from_iter(model.pod_names().into_iter().map(answer_of));
    assert!(after.len() == 2 && after[0] == after[1] && after[0] != before, "{before:?} and {after:?}");
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_name_that_two_serve_means_the_same_in_either_order_and_both_say_so() {
    for order in [["a", "b"], ["b", "a"]] {
        let namespace = Namespace::with_tiny("names");
        let [first, second] = order.map(|name| {
            let limits = json!({"maxContext": if name == "a" { 64 } else { 128 }});
            let spec = json!({"model": {"uri": TINY}, "replicas": 0, "servedNames": ["shared"], "limits": limits});
            let model = namespace.deploy(name, spec);
            model.reaches("Ready=True ScaledToZero");
            model
        });
        for model in [&first, &second] {
            assert_says(&model.events("Warning NameShared").concat(), &["that name means a."]);
        }
        let url = format!("{}v1/models/shared", url_of(&first).trim_end_matches(&first.name));
        let context =
            || client().get(&url).send().and_then(|card| card.json::<Value>()).ok()?["max_model_len"].as_u64();
        until(context, |context| *context == Some(64));

        namespace.kubectl(&["delete", "md", &second.name]);
        until(|| first.status()["warnings"].take(), Value::is_null);
    }
}
