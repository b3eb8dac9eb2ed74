//! Tokens by key and adapter.

use plimsoll_tests::adapters::{self, MIXED};
use plimsoll_tests::metrics::metric;
use plimsoll_tests::models::{MISTRAL, tiny};
use serde_json::json;

use crate::front::{COMPLETIONS, Front, real_of};
use crate::resuming::events;
use crate::wire::{Fault, Wire};

#[test]
fn tokens_are_counted_by_key_and_adapter_and_once_across_a_resume() {
    let keys = tempfile::tempdir().unwrap();
    ["alice", "bob"].iter().for_each(|name| std::fs::write(keys.path().join(name), format!("key-of-{name}")).unwrap());
    let flags = format!("--api-keys-dir {} {}", keys.path().display(), adapters::flags(&MIXED[..1]));
    let [(_first, endpoint), (next, other)] = [(); 2].map(|()| real_of(&tiny(MISTRAL), &flags));
    let (front, wire) = (Front::start(""), Wire::to(&endpoint));
    front.add("first", wire.endpoint.clone());
    let ask = |key: &str, model: Option<&str>, is_streamed: bool| {
        let request =
            json!({"model": model, "prompt": vec![9; 40], "max_tokens": 12, "ignore_eos": true, "stream": is_streamed});
        front.request(COMPLETIONS, &request).bearer_auth(format!("key-of-{key}")).send().unwrap()
    };
    for _ in 0..2 {
        let response = ask("alice", None, false);
        assert!(response.status() == 200 && !response.headers().contains_key("x-plimsoll-key-name"));
    }
    wire.fail_after(5, Fault::Cut);
    let response = ask("bob", Some(MIXED[0]), true);
    front.gateway.directory.set_replica(&crate::front::id("team/chat"), "first", None);
    front.add("next", other);
    events(response);

    for (labels, counts) in
        [(r#"adapter="",key="alice""#, [80, 32, 24]), (r#"adapter="all-linear",key="bob""#, [40, 0, 12])]
    {
        for (kind, count) in ["prompt", "cached", "output"].into_iter().zip(counts) {
            front.await_metric(&format!(r#"usage_tokens_total{{{labels},kind="{kind}"}} {count}"#));
        }
    }
    let own = |kind| metric(&next, &format!(r#"usage_tokens_total{{adapter="all-linear",key="bob",kind="{kind}"}}"#));
    assert_eq!(["prompt", "output"].map(own), [45, 7], "a journal that a client forges saves it nothing");
}
