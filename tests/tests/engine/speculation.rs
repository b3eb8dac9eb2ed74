//! Drafts change nothing that a client can see.

use plimsoll_tests::metrics::metric;
use plimsoll_tests::models::{merged, smollm2};
use plimsoll_tests::server::Server;
use serde_json::json;

#[test]
fn real_answers_are_the_same_to_the_bit_with_drafts_and_without() {
    let prompt = "Load the ship to her line, and no deeper. ".repeat(3) + "Load";
    let common = json!({"prompt": prompt, "max_tokens": 16, "temperature": 0, "logprobs": 2});
    let requests = [
        json!({}),
        json!({"temperature": 0.7, "seed": 3, "frequency_penalty": 0.4, "logit_bias": {"260": 1.5}, "min_tokens": 6}),
        json!({"stop": "no deeper"}),
    ];
    let [(with, accepted), (without, none)] = ["", "--draft-tokens 0"].map(|flags| {
        let server = Server::serve(smollm2(), &format!("--kv-tokens 256 {flags}"));
        let answers = requests.each_ref().map(|changes| server.complete(&merged(common.clone(), changes)));
        (answers, metric(&server, "draft_tokens_accepted_total"))
    });
    assert_eq!(with, without);
    assert_eq!(with[2]["finish_reason"], "stop");
    assert!(accepted > 15 && none == 0, "{accepted} and {none} were accepted");
}
