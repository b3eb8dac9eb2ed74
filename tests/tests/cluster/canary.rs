//! A canary, as docs/guides/canaries.md runs one.

use serde_json::json;

use crate::gateway::url_of;
use crate::harness::{Api, Namespace, TINY, client, until};

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_canary_gets_its_share_and_is_promoted_and_rolled_back_with_no_failed_request() {
    let namespace = Namespace::with_tiny("canary");
    let [stable, canary] = [("chat", 90), ("next", 10)].map(|(name, weight)| {
        let limits = json!({"threads": 1});
        namespace.deploy(
            name,
            json!({"model": {"uri": TINY}, "limits": limits, "servedNames": ["chat"], "trafficWeight": weight}),
        )
    });
    stable.serves();
    canary.serves();
    let (pods, client) = ([stable.pod_names(), canary.pod_names()], client());
    let url = url_of(&stable).strip_suffix("/chat").unwrap().to_owned();
    let of_canary = |requests| {
        let is_canarys = |_: &usize| {
            let request = json!({"model": "chat", "prompt": "a", "max_tokens": 1});
            let response = client.post(format!("{url}/v1/completions")).json(&request).send().unwrap();
            response.error_for_status().unwrap().headers()["x-plimsoll-replica"] == pods[1][0]
        };
        (0..requests).filter(is_canarys).count()
    };
    // Five standard deviations.
    let count = of_canary(400);
    assert!((10..=70).contains(&count), "{count}");
    assert!(stable.status()["warnings"].is_null() && canary.status()["warnings"].is_null());

    Api::new(url.clone(), "chat").under_load(1, 100, || {
        stable.edit(json!({"trafficWeight": 0}));
        until(|| of_canary(30), |&count| count == 30);
        stable.edit(json!({"trafficWeight": 90}));
        until(|| of_canary(30), |&count| count < 15);
        assert_eq!([stable.pod_names(), canary.pod_names()], pods);
        namespace.kubectl(&["delete", "pmd", "next", "--cascade=foreground"]);
        assert_eq!(of_canary(30), 0);
    });
}
