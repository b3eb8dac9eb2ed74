//! The alerts and the dashboard, against a real Prometheus.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::process::Command;

use plimsoll_tests::server::Process;
use serde_json::{Value, json};

use crate::chart::{EVERYTHING_ON, objects_in, rendered};
use crate::gateway::url_of;
use crate::harness::{
    Api, Namespace, OPERATOR_NAMESPACE, TINY, assert_says, client, eventually, list, repository, run, text,
};

/// The cluster has a network of its own, so the port is free.
const PROMETHEUS: &str = "127.0.0.1:9090";

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn each_alert_fires_when_it_should_and_not_before() {
    run("promtool", &["test", "rules", "tests/monitoring/alerts.yaml"], "").unwrap();
}

/// Fails unless each expression gives its samples after two minutes of `series`.
fn evaluates(series: &[(&str, &str)], expected: &[(&str, Value)]) {
    let series = series.iter().map(|(series, values)| json!({"series": series, "values": values}));
    let checks = expected.iter().map(|(it, samples)| json!({"expr": it, "eval_time": "2m", "exp_samples": samples}));
    let test = json!({"interval": "15s", "input_series": Value::from_iter(series), "promql_expr_test": Value::from_iter(checks)});
    run("promtool", &["test", "rules", "/dev/stdin"], &json!({"tests": [test]}).to_string()).expect("they do");
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn keda_sees_demand_while_a_model_is_busy_or_waited_for_and_none_when_it_is_idle() {
    let scaler = objects_in(&read_to_string(repository().join("manifests/integrations/keda.yaml")).unwrap()).remove(0);
    let [open, ended] = [0, 1].map(|index| text(&scaler["spec"]["triggers"][index]["metadata"]["query"]));
    for (metric, values, demand) in [
        ("plimsoll_gateway_requests_held", "2+0x8", [2, 0]),
        ("plimsoll_requests_running", "3+0x8", [3, 0]),
        ("plimsoll_requests_waiting", "4+0x8", [4, 0]),
        // Requests so short that no scrape finds one open.
        ("plimsoll_request_seconds_sum", "0+15x8", [0, 1]),
        ("plimsoll_request_seconds_sum", "9+0x8", [0, 0]),
    ] {
        let [ours, others] =
            ["chat", "other"].map(|model| format!(r#"{metric}{{namespace="default",model="{model}"}}"#));
        let [of_open, of_ended] = demand.map(|value| json!([{"labels": "{}", "value": value}]));
        evaluates(&[(&ours, values), (&others, "50+50x8")], &[(open, of_open), (ended, of_ended)]);
    }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn on_openshift_no_monitor_or_alert_needs_to_see_past_its_namespace() {
    let on_openshift = "--api-versions=security.openshift.io/v1";
    let objects = rendered(&[EVERYTHING_ON, on_openshift, "--set=monitoring.modelNamespaces={a,b}"]);
    let find = |kind: &str, namespace: &str| {
        let found = objects.iter().find(|it| it["kind"] == kind && it["metadata"]["namespace"] == namespace);
        &found.unwrap_or_else(|| panic!("{namespace} has no {kind}"))["spec"]
    };
    let alerts = |namespace| find("PrometheusRule", namespace).to_string();
    for namespace in ["a", "b"] {
        assert_eq!(find("PodMonitor", namespace)["podMetricsEndpoints"][0]["port"], "admin");
        assert!(alerts(namespace).contains("plimsoll_pressure") && !alerts(namespace).contains("plimsoll_model_"));
    }
    assert!(!alerts(OPERATOR_NAMESPACE).contains("plimsoll_pressure"));

    // Models of one name in two namespaces, as that Prometheus stores them.
    let stalled = &find("PrometheusRule", OPERATOR_NAMESPACE)["groups"][0]["rules"][0];
    let [a, b] = ["a", "b"].map(|it| {
        let labels = format!(r#"namespace="{OPERATOR_NAMESPACE}",exported_namespace="{it}",model="chat""#);
        format!(r#"plimsoll_model_condition{{{labels},type="Stalled"}}"#)
    });
    let only_b = json!([{"labels": r#"{exported_namespace="b",model="chat"}"#, "value": 1}]);
    evaluates(&[(&a, "0+0x8"), (&b, "1+0x8")], &[(text(&stalled["expr"]), only_b)]);
    let dashboard = objects.iter().find(|it| it["kind"] == "ConfigMap").unwrap()["data"].to_string();
    assert_says(&dashboard, &["plimsoll_model_replicas{exported_namespace=", "plimsoll_pressure{namespace="]);
}

/// What the Prometheus Operator makes of a PodMonitor. It is not packaged here, so this plays its part.
fn scrape_config(monitor: &Value) -> Value {
    let (spec, endpoint) = (&monitor["spec"], &monitor["spec"]["podMetricsEndpoints"][0]);
    let meta = |name: &str| [format!("__meta_kubernetes_{}", name.replace(['.', '/', '-'], "_"))];
    let keep = |name: &str, regex: &str| json!({"action": "keep", "source_labels": meta(name), "regex": regex});
    let mut rules = vec![
        keep("pod_container_port_name", text(&endpoint["port"])),
        json!({"source_labels": meta("namespace"), "target_label": "namespace"}),
        json!({"source_labels": meta("pod_name"), "target_label": "pod"}),
    ];
    for (label, value) in spec["selector"]["matchLabels"].as_object().into_iter().flatten() {
        rules.push(keep(&format!("pod_label_{label}"), text(value)));
    }
    for rule in list(&spec["selector"]["matchExpressions"]) {
        let values = list(&rule["values"]).iter().map(text).collect::<Vec<_>>().join("|");
        let regex = if rule["operator"] == "Exists" { ".+" } else { &values };
        rules.push(keep(&format!("pod_label_{}", text(&rule["key"])), regex));
    }
    rules.extend(list(&endpoint["relabelings"]).iter().map(|rule| {
        rule.to_string()
            .replace("sourceLabels", "source_labels")
            .replace("targetLabel", "target_label")
            .parse()
            .expect("it is still JSON")
    }));
    let pods = json!({
        "role": "pod", "kubeconfig_file": std::env::var("KUBECONFIG").expect("scripts/cluster sets it"),
        "namespaces": {"names": list(&spec["namespaceSelector"]["matchNames"])},
    });
    json!({
        "job_name": monitor["metadata"]["name"], "scrape_interval": "1s", "honor_labels": endpoint["honorLabels"] == true,
        "kubernetes_sd_configs": [pods], "relabel_configs": rules,
    })
}

/// Fails unless it gives a series.
fn query(expression: &str) -> Result<(), String> {
    let url = reqwest::Url::parse_with_params(&format!("http://{PROMETHEUS}/api/v1/query"), [("query", expression)]);
    let answer: Value =
        client().get(url.expect("it is a URL")).send().and_then(|it| it.json()).map_err(|it| format!("{it:?}"))?;
    if list(&answer["data"]["result"]).is_empty() { Err(format!("{expression} gives {answer}")) } else { Ok(()) }
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn prometheus_scrapes_every_metric_that_the_dashboard_and_the_alerts_use() {
    let objects = rendered(&[EVERYTHING_ON]);
    let all = |kind: &'static str| objects.iter().filter(move |object| object["kind"] == kind);
    let (rules, dashboard) = (&all("PrometheusRule").next().unwrap()["spec"], all("ConfigMap").next().unwrap());
    let dashboard: Value = text(&dashboard["data"]["plimsoll.json"]).parse().unwrap();

    let folder = tempfile::tempdir().unwrap();
    let config =
        json!({"rule_files": ["rules.yaml"], "scrape_configs": Value::from_iter(all("PodMonitor").map(scrape_config))});
    for (file, content) in [("prometheus.yml", &config), ("rules.yaml", rules)] {
        std::fs::write(folder.path().join(file), content.to_string()).unwrap();
    }
    let _prometheus =
        Process::start(Command::new("prometheus").args(["--web.listen-address", PROMETHEUS]).current_dir(&folder));

    let namespace = Namespace::with_tiny("watched");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}}));
    model.serves();
    let url = url_of(&model);
    // Each time, since another test may be replacing the gateways.
    let finds = |expression: &str| {
        eventually(|| {
            query(expression).inspect_err(|_| {
                Api::new(url.clone(), "chat").complete(4);
                assert_eq!(client().post(format!("{url}/v1/completions")).body("[").send().unwrap().status(), 400);
            })
        })
    };

    let both = format!("{rules}{dashboard}");
    let words = both.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let names: BTreeSet<_> = words.filter(|word| word.starts_with("plimsoll_")).collect();
    assert!(names.len() > 20, "{names:?}");
    let of_the_model = format!(r#"{{namespace="{}", model="chat"}}"#, namespace.name);
    for name in
        names.into_iter().chain(["vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc"])
    {
        let is_of_a_pod = name.starts_with("plimsoll_operator_")
            || ["plimsoll_gateway_buffered_bytes", "plimsoll_gateway_resumable_bytes"].contains(&name);
        finds(&format!("{name}{}", if is_of_a_pod { "" } else { &of_the_model }));
    }
    for target in list(&dashboard["panels"]).iter().flat_map(|panel| list(&panel["targets"])) {
        let expression = text(&target["expr"]).replace("$namespace", &namespace.name).replace("$model", "chat");
        finds(&expression.replace("$__rate_interval", "1m"));
    }
}
