//! `plimsoll bench`.

use std::collections::HashSet;

use plimsoll_tests::models::{TIED, tiny};
use plimsoll_tests::program::{Outcome, plimsoll, run};
use plimsoll_tests::server::Server;
use serde_json::{Value, json};

use super::{Scripted, events};

fn bench(url: &str, flags: &str) -> Outcome {
    run(plimsoll(&format!("bench --url {url} {flags}")).env("PLIMSOLL_API_KEY", "key\n"))
}

fn results(outcome: &Outcome) -> Vec<Value> {
    serde_json::from_value(outcome.stdout.parse::<Value>().unwrap()["results"].take()).unwrap()
}

#[test]
fn it_measures_exactly_the_work_that_was_asked_for_and_none_of_it_is_cached() {
    let server = Server::serve(&tiny(TIED), "--max-context 128");
    let outcome = bench(&server.api, "--sequence-length 70 --decode-length 9 --batch-size 1 --batch-size 4 --json");
    assert!(outcome.code == 0 && outcome.stderr.contains("12 of 12 requests have ended"), "{outcome:?}");
    assert_eq!(results(&outcome).len(), 2);
    for (result, requests) in results(&outcome).iter().zip([3, 12]) {
        let counts = ["requests", "failed", "promptTokens", "cachedTokens", "outputTokens"].map(|name| &result[name]);
        assert_eq!(json!([counts, result["warnings"]]), json!([[requests, 0, 70 * requests, 0, 9 * requests], []]));
        let mean = |name: &str| result[name]["mean"].as_f64().unwrap();
        // There are 8 gaps, or fewer where a character takes several tokens.
        let gaps = (mean("requestTimeMs") - mean("timeToFirstTokenMs")) / mean("timeBetweenTokensMs");
        assert!((1.0..8.001).contains(&gaps), "{result}");
    }

    let table = bench(&format!("http://{}/v1/", server.api), "-s 5 -d 2 --request-rate 200 --requests 20").success();
    for words in ["200 requests/s", "20 of 20 requests succeeded", "time to first token", "p99", "output tokens/s"] {
        assert!(table.contains(words), "{table}");
    }

    let too_long = bench(&server.api, "-s 128 -d 9 --json");
    too_long.assert_refused(1, "3 of 3 requests failed: the server answered 400 Bad Request: ");
    assert!(too_long.stderr.contains("128") && results(&too_long)[0]["timeToFirstTokenMs"].is_null());
    bench(&server.api, "--model other").assert_refused(1, "\"other\" is not served here");
    bench(&format!("{}/elsewhere", server.api), "").assert_refused(1, "lists no model: check the URL");
    bench(&server.api, "-b 0").assert_refused(2, "--batch-size");
    bench(&server.api, "--request-rate nan").assert_refused(2, "from 0.001");
}

/// It takes only text, adds a BOS, knows nothing of `ignore_eos`, and has an empty finish reason until the end.
fn like_tgi(request: &Value) -> (u16, String) {
    let Some(prompt) = request["prompt"].as_str() else { return (422, "Failed to deserialize the JSON body".into()) };
    let output = request["max_tokens"].as_u64().unwrap().min(3);
    let usage = json!({"prompt_tokens": 1 + prompt.split_whitespace().count(), "completion_tokens": output});
    let earlier = (1..output).map(|_| json!({"choices": [{"text": "a", "finish_reason": ""}]}));
    (200, events(earlier.chain([json!({"choices": [{"text": "a", "finish_reason": "eos_token"}], "usage": usage})])))
}

#[test]
fn a_server_that_takes_only_text_gets_distinct_prompts_of_the_right_length_at_the_rate() {
    let server = Scripted::new(like_tgi);
    let result = results(&bench(&server.url, "-s 40 -d 5 --request-rate 100 --requests 30 --json")).remove(0);
    assert_eq!([&result["promptTokens"], &result["outputTokens"]], [40 * 30, 3 * 30]);
    assert_eq!(result["warnings"], json!(["30 of 30 requests had answers of other than 5 tokens"]));
    // 29 gaps of 10 ms on average. A busy machine can only make it longer.
    assert!(result["seconds"].as_f64().unwrap() > 0.06, "{result}");
    let prompts: HashSet<String> = server.asked().iter().map(|request| request["prompt"].to_string()).collect();
    assert_eq!(prompts.len(), server.asked().len());

    let keyless = run(plimsoll("bench --url").arg(&server.url).env_remove("PLIMSOLL_API_KEY"));
    keyless.assert_refused(1, "401 Unauthorized: who? (give the key with --api-key");
    let url = server.url.clone();
    drop(server);
    bench(&url, "").assert_refused(1, &format!("cannot reach {url}"));
}

#[test]
fn an_answer_that_breaks_off_is_a_failure() {
    let server = Scripted::new(|request| {
        let rest = match request["max_tokens"].as_u64().unwrap() {
            1 => "data: [DONE]",
            2 => "",
            3 => "data: {\"error\": {\"message\": \"it \\u001b[2Jdied\"}}\n\ndata: [DONE]\n\n",
            4 => "error: {\"message\": \"no slot\"}\n\n",
            _ => &"x".repeat(2 << 20),
        };
        (200, events([json!({"choices": [{"text": "a"}]})]) + rest)
    });
    for (length, words) in
        [(2, "closed before its end"), (3, "it \\u{1b}[2Jdied"), (4, "no slot"), (5, "is over 1048576")]
    {
        bench(&server.url, &format!("-d {length}")).assert_refused(1, words);
    }
}
