//! Containers that are killed and pods that are evicted: what the clients see, what is counted, and what is done.

use plimsoll_tests::server::Signal;
use serde_json::{Value, json};

use crate::harness::{NODE, Namespace, SMOLLM2, TINY, assert_says, kubectl, list, restart_operator, until};

fn kinds(incidents: &Value) -> Vec<&Value> {
    assert_eq!(incidents["count"], list(&incidents["recent"]).len());
    list(&incidents["recent"]).iter().map(|incident| &incident["kind"]).collect()
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_stream_outlives_an_oom_kill_which_is_counted_once_and_raises_the_limit_in_place() {
    let namespace = Namespace::with_smollm2("oom");
    let model = namespace.deploy("chat", json!({"model": {"uri": SMOLLM2}, "limits": {"maxContext": 512}}));
    model.serves();
    let (api, pod) = (model.api(), model.pod());
    let (engine, readiness) = (pod.cgroup("engine"), pod.readiness());
    let (first_limit, first_plan) = (engine.limit().unwrap(), pod.reports(|_| true)["plan"]["limits"].take());

    // The worker is stopped, so that the stream cannot end before the kill.
    let mut stream = api.stream(64);
    let start = stream.next().unwrap();
    engine.signal_worker(Signal::STOP);
    pod.reports(|report| report["requests"]["running"] == 1);
    engine.run_out_of_memory();
    let resumed = start + &stream.collect::<String>();

    assert_says(&model.reaches("OutOfMemory=True HostOOMKilled"), &["engine container", "Raised its memory limit"]);
    // The time moves only when the condition flips, so the pod has been unready in between.
    until(
        || pod.readiness(),
        |now| now["status"] == "True" && now["lastTransitionTime"] != readiness["lastTransitionTime"],
    );
    model.serves();
    assert_eq!(resumed, pod.api("chat").complete(64));

    let raised = model.status()["recovery"]["engineMemoryBytes"].as_u64();
    assert!(raised > Some(first_limit));
    until(|| pod.cgroup("engine").limit(), |limit| *limit == raised);
    assert_eq!(
        engine.parent().limit(),
        raised.zip(pod.cgroup("sidecar").limit()).map(|(engine, sidecar)| engine + sidecar)
    );
    assert_eq!(model.pod_names(), [pod.name.as_str()]);

    // The count and the raise outlive the operator and the pod.
    restart_operator();
    namespace.kubectl(&["delete", "pod", &pod.name, "--grace-period=1"]);
    model.serves();
    until(|| model.pod().cgroup("engine").limit(), |limit| *limit == raised);
    let status = model.status();
    for limit in ["maxContext", "maxSequences", "maxStepTokens", "kvTokens"] {
        assert_eq!(status["plan"]["limits"][limit], first_plan[limit], "the worker has spent the raise");
    }
    assert_eq!(kinds(&status["oom"]), ["Host"]);
    assert_eq!((&status["oom"]["recent"][0]["phase"], &status["kills"]["count"]), (&json!("Serving"), &json!(0)));
    assert_eq!(model.events("Warning HostOOMKilled").len(), 1);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn requests_are_held_through_the_kubelets_back_off_and_an_edit_waits_for_them() {
    let namespace = Namespace::with_tiny("backoff");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}}));
    model.serves();
    let pod = model.pod();
    let api = pod.api("chat");
    let expected = api.complete(32);

    for kills in [1, 2] {
        let engine = pod.cgroup("engine");
        engine.signal_worker(Signal::STOP);
        std::thread::scope(|scope| {
            let held = scope.spawn(|| api.complete(32));
            pod.reports(|report| report["demand"]["wantedTokens"] != 0);
            if kills == 2 {
                // The rollout has begun, and its new pod starts only once the old one holds the request.
                model.edit(json!({"pod": {"nodeSelector": {&namespace.name: "here"}}}));
                until(|| model.pod_names(), |names| names.len() == 2);
            }
            engine.signal_first(Signal::KILL);
            if kills == 2 {
                until(|| namespace.get("deployment", "chat")["spec"]["paused"].take(), |paused| paused == true);
                kubectl(&["label", "node", NODE, &format!("{}=here", namespace.name)]);
            }
            assert_eq!(held.join().unwrap(), expected);
        });
        until(|| model.status()["kills"]["count"].take(), |count| count == kills);
        model.serves();
    }
    assert_ne!(model.pod_names(), [pod.name.as_str()]);
    let back_offs =
        namespace.get("events", &format!("--field-selector=reason=BackOff,involvedObject.name={}", pod.name));
    assert!(!list(&back_offs["items"]).is_empty(), "the kubelet did not back off");
    let status = model.status();
    assert_eq!(kinds(&status["kills"]), ["Unknown", "Unknown"]);
    assert_eq!(status["oom"]["count"], 0);
    assert_says(&model.events("Warning Killed")[0], &["exit code 137"]);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_kill_of_all_the_engines_processes_at_its_limit_is_an_oom_though_the_runtime_says_error() {
    let namespace = Namespace::with_tiny("group");
    let model = namespace.deploy(
        "chat",
        json!({
            "model": {"uri": TINY}, "limits": {"kvTokens": 512},
            "resources": {"requests": {"memory": "256Mi"}}, "memory": {"growTo": "512Mi"},
        }),
    );
    model.serves();
    let (pod, engine) = (model.pod(), model.pod().cgroup("engine"));
    let filler = engine.nearly_fill();
    pod.reports(|report| report["pressure"] == "Critical");
    engine.signal_first(Signal::KILL);
    drop(filler);

    assert_says(&model.reaches("OutOfMemory=True HostOOMKilled"), &["engine container", "Raised its memory limit"]);
    let exit = until(|| pod.container("engine")["lastState"]["terminated"].take(), |exit| exit.is_object());
    assert_eq!((&exit["reason"], &model.status()["kills"]["count"]), (&json!("Error"), &json!(0)));
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn under_the_users_limit_the_plan_steps_down_and_with_nothing_left_it_is_stalled() {
    let namespace = Namespace::with_tiny("limit");
    let deploy = |name, limits| {
        namespace.deploy(
            name,
            json!({"model": {"uri": TINY}, "limits": limits, "resources": {"limits": {"memory": "200Mi"}}}),
        )
    };
    let open = deploy("open", json!({}));
    let fixed = deploy("fixed", json!({"kvTokens": 512, "maxSequences": 4, "maxStepTokens": 64}));
    let cache = || open.status()["plan"]["measured"]["limits"]["kvTokens"].as_u64();
    [&open, &fixed].iter().for_each(|model| model.serves());
    let (first_cache, pod) = (until(cache, Option::is_some), open.pod());
    [&open, &fixed].iter().for_each(|model| model.pod().cgroup("engine").run_out_of_memory());

    assert_says(&open.reaches("OutOfMemory=True HostOOMKilled"), &["Lowered the plan to step 1 of 4"]);
    until(cache, |now| now.is_some() && *now < first_cache);
    assert_eq!((open.pod().name, pod.cgroup("engine").limit()), (pod.name, Some(200 << 20)));
    assert_says(&fixed.reaches("Stalled=True RecoveryExhausted"), &["spec.resources.limits.memory above 200Mi"]);

    // An edit takes it all back, even one that means nothing to the pods.
    [&open, &fixed].iter().for_each(|model| model.edit(json!({"memory": {"unreadyAt": "Critical"}})));
    [&open, &fixed].iter().for_each(|model| model.serves());
    until(cache, |now| *now == first_cache);
    assert_eq!(kinds(&open.status()["oom"]), ["Host"]);
}

/// Plays a cluster without in-place resize, for one namespace.
fn refuse_resizes(namespace: &Namespace) {
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods/resize"]});
    let here = json!({"matchLabels": {"kubernetes.io/metadata.name": namespace.name}});
    let policy = json!({"matchConstraints": {"resourceRules": [rule], "namespaceSelector": here}, "validations": [{"expression": "false"}]});
    let binding = json!({"policyName": namespace.name, "validationActions": ["Deny"]});
    for (kind, spec) in [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)] {
        let metadata = json!({"name": namespace.name});
        namespace.apply(
            &json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}),
        );
    }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_sidecars_limit_is_raised_in_the_template_where_pods_cannot_be_resized_and_an_eviction_is_no_oom() {
    let namespace = Namespace::with_tiny("sidecar");
    refuse_resizes(&namespace);
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}}));
    model.serves();
    let first = model.pod_names();
    model.pod().cgroup("sidecar").run_out_of_memory();
    assert_says(&model.reaches("OutOfMemory=True HostOOMKilled"), &["sidecar container", "Raised"]);
    model.events("Normal CannotResize");
    until(|| model.pod_names(), |names| names.len() == 1 && *names != first);
    assert_eq!(model.pod().cgroup("sidecar").limit(), model.status()["recovery"]["sidecarMemoryBytes"].as_u64());

    model.serves();
    model.pod().evict().unwrap();
    model.events("Warning Evicted");
    let status = model.status();
    assert_eq!(kinds(&status["oom"]), ["Host"]);
    assert_eq!(kinds(&status["kills"]), ["Eviction"]);
    kubectl(&["delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", &namespace.name]);
}
