//! Several operators, confined to one namespace.

use plimsoll_tests::server::Signal;
use serde_json::json;

use crate::harness::{Namespace, Pod, TINY, client, list, run, text, until};

fn metrics(operator: &Pod) -> String {
    let url = format!("{}/metrics", operator.url(8080));
    client().get(url).send().and_then(|response| response.text()).unwrap_or_default()
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn one_of_two_operators_leads_and_a_leader_that_freezes_is_replaced_and_stops() {
    let (namespace, elsewhere) = (Namespace::with_tiny("leader"), Namespace::new("elsewhere"));
    // The cluster's own operator watches this namespace too. With the same URL, the two write the same.
    let values = format!(
        "--set=watchNamespace={},installCRD=false,aggregateRoles=false,replicas=2,image.pullPolicy=Never,\
         resources.requests.cpu=5m,gateway.replicas=1,gateway.url=http://plimsoll-gateway.plimsoll-system.svc",
        namespace.name
    );
    run("helm", &["install", "team", "charts/plimsoll", "--namespace", &namespace.name, &values, "--wait"], "")
        .unwrap();
    let asleep = json!({"model": {"uri": TINY}, "replicas": 0});
    elsewhere.deploy("theirs", asleep.clone());
    namespace.deploy("ours", asleep).reaches("Ready=True ScaledToZero");

    let lease = format!("plimsoll-operator-{}", namespace.name);
    let holder = || text(&namespace.get("lease", &lease)["spec"]["holderIdentity"]).to_owned();
    let operators = namespace.get("pods", "--selector=app.kubernetes.io/name=plimsoll-operator");
    let operators = list(&operators["items"])
        .iter()
        .map(|pod| Pod { namespace: &namespace, name: text(&pod["metadata"]["name"]).into() });
    let (leaders, others): (Vec<_>, Vec<_>) = operators.partition(|pod| pod.name == holder());
    let (first, second) = (&leaders[0], &others[0]);

    let told = until(|| metrics(first), |told| told.contains(r#"model="ours""#));
    assert!(told.contains("plimsoll_operator_leader 1") && !told.contains("theirs"), "{told}");
    assert!(metrics(second).contains(r#"plimsoll_operator_reconciles_total{result="ok"} 0"#));

    let process = first.cgroup("operator");
    process.signal_first(Signal::STOP);
    until(holder, |holder| *holder == second.name);
    process.signal_first(Signal::CONT);
    let exit = until(|| first.container("operator")["lastState"]["terminated"].take(), |exit| exit.is_object());
    assert!(text(&exit["message"]).contains("cannot renew the leader's Lease"), "{exit}");
    let told = until(|| metrics(second), |told| !told.contains(r#"{result="ok"} 0"#));
    assert!(told.contains(r#"{result="error"} 0"#), "its Role is not enough: {told}");
}
