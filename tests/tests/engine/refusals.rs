//! Bad requests, and too many requests, get a typed error that names the cause.

use std::io::Cursor;

use plimsoll_tests::models::{RAGGED, copy_of, merged, patch, tiny};
use plimsoll_tests::server::{CHAT, COMPLETIONS, Server, Signal, signal};
use reqwest::blocking::Body;
use serde_json::{Value, json};

#[track_caller]
fn assert_refused((status, answer): (u16, Value), wanted: u16, words: &str) {
    let error = &answer["error"];
    assert!(status == wanted && error["code"] == wanted, "wanted {wanted} and {words:?}, but got {answer}");
    assert!(error["message"].as_str().unwrap().contains(words), "wanted {words:?}, but got {answer}");
}

#[test]
fn each_bad_parameter_is_named() {
    let server = Server::serve(&tiny(RAGGED), "--max-context 100");
    let base = json!({"prompt": [1, 2, 3], "messages": [{"role": "user", "content": "hi"}]});
    for (route, changes, words) in [
        (
            COMPLETIONS,
            json!({"max_tokens": 98}),
            "3 tokens and 98 more were asked for, 101 in all, but the maximum context length is 100",
        ),
        (COMPLETIONS, json!({"max_tokens": 1e30}), "maximum context length"),
        (COMPLETIONS, json!({"prompt": "x ".repeat(500_000)}), "maximum context length is 100"),
        (COMPLETIONS, json!({"max_tokens": -1}), "max_tokens is -1"),
        (COMPLETIONS, json!({"max_tokens": "5"}), "max_tokens: invalid type"),
        (COMPLETIONS, json!({"prompt": null}), "prompt is required"),
        (COMPLETIONS, json!({"prompt": []}), "the prompt is empty"),
        (COMPLETIONS, json!({"prompt": [301]}), "token id 301"),
        (COMPLETIONS, json!({"prompt": [-1]}), "prompt: invalid value"),
        (COMPLETIONS, json!({"prompt": 5}), "a string or a list of token ids"),
        (COMPLETIONS, json!({"prompt": vec!["a"; 1025]}), "1025 items, but must have from 1 to 1024"),
        (COMPLETIONS, json!({"temperature": -0.5}), "temperature is -0.5"),
        (COMPLETIONS, json!({"top_p": 1.5}), "top_p is 1.5"),
        (COMPLETIONS, json!({"top_k": -2}), "top_k is -2"),
        (COMPLETIONS, json!({"presence_penalty": 3}), "presence_penalty is 3"),
        (COMPLETIONS, json!({"seed": 0.5}), "seed is 0.5"),
        (COMPLETIONS, json!({"logprobs": 21}), "the limit is 20"),
        (COMPLETIONS, json!({"stop": "a".repeat(257)}), "a stop string has 257 bytes"),
        (COMPLETIONS, json!({"stop": vec!["a"; 33]}), "the limit is 32"),
        (COMPLETIONS, json!({"n": 0}), "n is 0"),
        (COMPLETIONS, json!({"n": 1e30}), "the limit is 16384"),
        (COMPLETIONS, json!({"n": 16_000, "max_tokens": 90}), "stream them"),
        (COMPLETIONS, json!({"best_of": 2}), "best_of is not supported"),
        (COMPLETIONS, json!({"use_beam_search": true}), "use_beam_search is not supported"),
        (CHAT, json!({"thinking_token_budget": 5}), "thinking_token_budget is not supported"),
        (COMPLETIONS, json!({"structured_outputs": {"disable_any_whitespace": true}}), "disable_any_whitespace is not"),
        ("/tokenize", json!({"chat_template": "other"}), "chat_template is not supported"),
        (COMPLETIONS, json!({"logit_bias": {"the": 1}}), "logit_bias"),
        (COMPLETIONS, json!({"prompt_logprobs": 1, "stream": true}), "cannot be streamed"),
        (COMPLETIONS, json!({"guided_regex": "("}), "guided_regex: "),
        (COMPLETIONS, json!({"guided_regex": "a", "guided_choice": ["a"]}), "give only one"),
        (COMPLETIONS, json!({"guided_json": {"title": "a".repeat(1 << 17)}}), "the limit is 131072"),
        (CHAT, json!({"tools": [{"function": {"name": "f"}}]}), "template has no tools"),
        (CHAT, json!({"tools": [{"function": {"name": "f", "x": vec![0; 20_000]}}]}), "20000 JSON values"),
        (CHAT, json!({"tools": [{"type": "function"}]}), "tools[0] must have a function"),
        (CHAT, json!({"tool_choice": "required"}), "there are no tools"),
        (CHAT, json!({"continue_final_message": true, "add_generation_prompt": true}), "cannot both be true"),
        (CHAT, json!({"response_format": {"type": "json_schema"}}), "response_format has no schema"),
        (CHAT, json!({"messages": []}), "messages has 0 items"),
        (CHAT, json!({"messages": [{"role": "user"}]}), "messages[0]: content is required"),
        (CHAT, json!({"messages": [{"role": "captain", "content": ""}]}), "messages[0]: role must be one of"),
        (CHAT, json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}), "takes only text"),
        (CHAT, json!({"top_logprobs": 2}), "needs logprobs"),
    ] {
        assert_refused(server.post(route, &merged(base.clone(), &changes)), 400, words);
    }
    assert_refused(server.post(COMPLETIONS, &json!({"prompt": "a", "model": "other"})), 404, "\"other\" is not served");
    assert_refused(server.post("/v2/completions", &base), 404, "no route /v2/completions");
    assert_refused(server.post("/v1/models", &base), 405, "POST is not allowed");

    let neutral = json!({"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "stop": "", "echo": null, "top_k": -1, "seed": -7, "user": "u"});
    server.complete(&merged(base, &neutral));
    assert_eq!(server.report()["restarts"], 0);
}

#[test]
fn a_bad_body_gets_an_answer_that_the_client_can_read() {
    let server = Server::serve(&tiny(RAGGED), "");
    let post = |body: Body| {
        let response = server.post_raw(COMPLETIONS, body);
        (response.status().as_u16(), response.json().unwrap())
    };
    for body in [b"".as_slice(), b"[]", b"{\"prompt\": ", b"{\"prompt\": \"\xff\"}"] {
        assert_refused(post(body.into()), 400, "not a JSON object");
    }
    assert_refused(
        post(format!("{{\"stop\": {}{}}}", "[".repeat(9999), "]".repeat(9999)).into()),
        400,
        "the limit is 64",
    );
    assert_refused(post(vec![b' '; 9 << 20].into()), 413, "limit of 2097152 bytes");
    assert_refused(post(Body::new(Cursor::new(vec![b' '; 9 << 20]))), 413, "limit of 2097152 bytes");
    assert_eq!(post("\u{feff}{\"prompt\": \"a\"}\r\n".into()).0, 200);
}

#[test]
fn a_model_with_no_chat_template_still_completes() {
    let model = copy_of(RAGGED);
    std::fs::remove_file(model.path().join("chat_template.jinja")).unwrap();
    let server = Server::serve(model.path(), "");
    assert_refused(
        server.post(CHAT, &json!({"messages": [{"role": "user", "content": "hi"}]})),
        400,
        "no chat template",
    );
    server.complete(&json!({"prompt": "a"}));
}

#[test]
fn past_the_queue_comes_429_and_clients_that_leave_give_their_places_back() {
    let server = Server::serve(&tiny(RAGGED), "--host-memory 110Mi --max-sequences 2 --stall-after 600");
    let most = server.report()["plan"]["requests"]["maxOpen"].as_u64().unwrap();
    signal(server.worker(), Signal::STOP);
    let request = json!({"prompt": [1], "max_tokens": 500, "ignore_eos": true});
    let clients = server.send_unread(COMPLETIONS, &request, most);
    server.await_report("all are waiting", |report| report["requests"]["waiting"] == most);

    let refused = server.post_raw(COMPLETIONS, request.to_string());
    assert_eq!((refused.status().as_u16(), refused.headers()["retry-after"].to_str().unwrap()), (429, "1"));
    assert_eq!(server.get("/health").0, 200);

    drop(clients);
    server.await_report("none is waiting", |report| report["requests"]["waiting"] == 0);
    signal(server.worker(), Signal::CONT);
    server.complete(&request);
    assert!(server.admin("/metrics").1.contains("plimsoll_generations_total{outcome=\"ok\"} 1\n"));
}

#[test]
fn answers_take_memory_as_they_grow_and_a_limit_that_can_never_fit_is_refused() {
    let model = copy_of(RAGGED);
    patch(&model.path().join("config.json"), &json!({"max_position_embeddings": 131_072}));
    let server = Server::serve(model.path(), "");
    let chat = json!({"messages": [{"role": "user", "content": "hi"}], "ignore_eos": true});
    let clients = server.send_unread(CHAT, &chat, 32);
    server.await_report("all of them run", |report| report["requests"]["running"] == 32);
    drop(clients);

    let scored = merged(chat, &json!({"logprobs": true, "top_logprobs": 20, "max_tokens": 20_000}));
    assert_refused(server.post(CHAT, &scored), 400, "fewer logprobs");
    server.await_report("no KV is held", |report| report["kv"]["usedTokens"] == 0);
}
