//! API keys: no pod answers without them, a revoked one stops working, and only a right one wakes a model.

use std::thread;

use serde_json::{Value, json};

use crate::gateway::{GATEWAYS, url_of};
use crate::harness::{Model, Namespace, OPERATOR_NAMESPACE, TINY, assert_says, client, run, text, until, url_at};

pub fn set_secret(namespace: &Namespace, name: &str, entries: Value) {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries});
    // An apply would keep the entries that are left out.
    let replace = ["replace", "--namespace", &namespace.name, "--filename=-"];
    run("kubectl", &replace, &secret.to_string()).or_else(|_| namespace.try_apply(&secret, &[])).expect("it is stored");
}

/// The status of a completion, or 0 if nothing answers.
pub fn ask(url: &str, key: &str) -> u16 {
    let question = json!({"prompt": "A confidential tide", "max_tokens": 4});
    let response = client().post(format!("{url}/v1/completions")).bearer_auth(key).json(&question).send();
    response.map_or(0, |response| response.status().as_u16())
}

fn service_of(model: &Model) -> String {
    url_at(text(&model.namespace.get("service", &model.name)["spec"]["clusterIP"]), 80)
}

/// Waits until no pod that is not ending is one of `old`, and neither way in takes `key`.
#[track_caller]
fn locks_out(model: &Model, old: &[String], key: &str) {
    until(|| model.pod_names(), |now| old.iter().all(|pod| !now.contains(pod)));
    until(|| ask(&service_of(model), key), |status| *status != 200);
    assert!([401, 503].contains(&ask(&url_of(model), key)));
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn no_pod_answers_without_the_specs_keys_whatever_stalls_the_rollout() {
    let namespace = Namespace::with_tiny("closed");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}, "limits": {"threads": 1}}));
    model.serves();
    let (gateway, service) = (url_of(&model), service_of(&model));
    let answers = |key: &str| until(|| [ask(&gateway, key), ask(&service, key)], |seen| *seen == [200; 2]);
    answers("");

    let open = model.pod_names();
    model.edit(json!({"apiKeySecret": {"name": "misspelt"}}));
    assert_says(&model.reaches("Ready=False SecretNotFound"), &["misspelt/key"]);
    locks_out(&model, &open, "any");
    model.events("Warning KeysNotEnforced");

    set_secret(&namespace, "first", json!({"key": "one"}));
    model.edit(json!({"apiKeySecret": {"name": "first"}}));
    model.serves();
    answers("one");

    // An edit that cannot be applied at all.
    set_secret(&namespace, "second", json!({"key": "two"}));
    let with_first = model.pod_names();
    let first_label = model.pods()[0]["metadata"]["labels"]["plimsoll.dev/keys"].take();
    model.edit(json!({"apiKeySecret": {"name": "second"}, "limits": {"maxContext": 99_999}}));
    model.reaches("Ready=False InvalidSizing");
    // An ending pod still takes requests for a moment, so stopping it is not enough.
    let selected = namespace.get("service", "chat")["spec"]["selector"]["plimsoll.dev/keys"].take();
    assert!(selected.is_string() && selected != first_label, "{selected}");
    locks_out(&model, &with_first, "one");
    model.edit(json!({"limits": {"maxContext": null}}));
    model.serves();
    answers("two");

    // No room for a second pod.
    let quota = json!({"hard": {"pods": "1"}, "scopes": ["NotTerminating"]});
    namespace.apply(&json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": quota}));
    until(|| namespace.get("resourcequota", "q")["status"]["used"]["pods"].take(), |used| used == "1");
    let with_second = model.pod_names();
    model.edit(json!({"apiKeySecret": null, "apiKeysSecret": {"name": "first"}}));
    until(|| model.pod_names(), |now| with_second.iter().all(|pod| !now.contains(pod)));
    model.serves();
    answers("one");
    assert_eq!([ask(&gateway, "two"), ask(&service, "two")], [401; 2]);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_change_to_the_secret_reaches_every_replica_with_no_restart() {
    let namespace = Namespace::with_tiny("revoke");
    set_secret(&namespace, "named", json!({"alice": "a-1", "bob": "b-1"}));
    set_secret(&namespace, "single", json!({"key": "s-1"}));
    let spec = |field: &str, name: &str, replicas: u32| {
        let limits = json!({"threads": 1});
        json!({"model": {"uri": TINY}, field: {"name": name}, "replicas": replicas, "limits": limits})
    };
    let named = namespace.deploy("named", spec("apiKeysSecret", "named", 2));
    let single = namespace.deploy("single", spec("apiKeySecret", "single", 1));
    let addresses = |model: &Model| {
        model.serves();
        Vec::from_iter(model.pods().iter().map(|pod| url_at(text(&pod["status"]["podIP"]), 8000)))
    };
    let (replicas, only) = (addresses(&named), addresses(&single).remove(0));
    let statuses = || Vec::from_iter(replicas.iter().map(|url| ["a-1", "a-2", "b-1"].map(|key| ask(url, key))));
    assert_eq!((statuses(), ask(&only, "s-1")), (vec![[200, 401, 200]; 2], 200));

    set_secret(&namespace, "named", json!({"alice": "a-1", "alice-next": "a-2"}));
    namespace.kubectl(&["delete", "secret", "single"]);
    until(statuses, |seen| *seen == [[200, 200, 401]; 2]);
    until(|| ask(&only, "s-1"), |status| *status == 401);
    single.reaches("Ready=False SecretNotFound");
    assert!(named.pods().iter().all(|pod| pod["status"]["initContainerStatuses"][0]["restartCount"] == 0));
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn only_the_current_key_wakes_a_model_and_each_waking_request_is_answered() {
    let namespace = Namespace::with_tiny("wake");
    set_secret(&namespace, "keys", json!({"key": "first\n"}));
    let autoscaling = json!({"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 2});
    let model = namespace
        .deploy("chat", json!({"model": {"uri": TINY}, "apiKeySecret": {"name": "keys"}, "autoscaling": autoscaling}));
    let url = url_of(&model);
    let ask = |key: &str| ask(&url, key);
    // Each change of the Deployment's replicas makes a new generation of it.
    let scalings = || namespace.get("deployment", "chat")["metadata"]["generation"].take();
    let sleeps = || {
        model.reaches("Ready=True ScaledToZero");
        until(|| model.pod_names(), Vec::is_empty);
        scalings()
    };

    let asleep = sleeps();
    assert_eq!([ask(""), ask("wrong")], [401; 2]);
    assert_eq!(scalings(), asleep);

    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| assert_eq!(ask("first"), 200))));
    // Wrong keys, whether the replica or the gateway refuses them, do not keep it awake.
    until(|| (ask("wrong"), model.status()["desiredReplicas"].take()), |seen| *seen == (401, json!(0)));

    set_secret(&namespace, "keys", json!({"key": "the second"}));
    sleeps();
    until(|| ask("the second"), |status| *status != 401);
    assert_eq!([ask("the second"), ask("first")], [200, 401]);

    // Nothing that the `view` role can read depends on the key.
    let checked = until(|| model.status()["apiKey"].take(), Value::is_object);
    assert_eq!(Vec::from_iter(checked.as_object().unwrap().keys()), ["checkTime", "secret"]);
    for pod in namespace.all("pods").iter().filter(|pod| pod["spec"]["containers"][0]["name"] == "check-keys") {
        assert!(pod["status"]["containerStatuses"][0]["state"]["terminated"]["message"].is_null(), "{pod:#}");
    }

    // Again, if another test is replacing the gateways.
    let read = || (ask(""), run("kubectl", &["logs", GATEWAYS, "--tail=-1", "--namespace", OPERATOR_NAMESPACE], ""));
    let logs = until(read, |(_, logs)| logs.as_ref().is_ok_and(|logs| logs.contains(&namespace.name))).1.unwrap();
    assert!(logs.lines().all(|line| line.parse::<Value>().is_ok()), "{logs}");
    assert!(!logs.contains("confidential") && !logs.contains("the second"), "{logs}");
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_model_whose_secret_is_missing_is_not_woken_and_says_why() {
    let namespace = Namespace::with_tiny("nokey");
    let model =
        namespace.deploy("chat", json!({"model": {"uri": TINY}, "apiKeySecret": {"name": "keys"}, "replicas": 0}));
    let url = format!("{}/v1/completions", url_of(&model));
    let response = client().post(url).bearer_auth("any").body("{}").send().unwrap();
    assert_eq!(response.status(), 503);
    assert_says(&response.text().unwrap(), &["key_unchecked", "status.apiKey"]);
    assert_says(text(&model.status()["apiKey"]["failure"]), &["keys/key", "there is no API key"]);
}
